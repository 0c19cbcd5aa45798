//! The daemon's state, where anyone can read it without waiting for the engine.
//!
//! It shows only what Redis has confirmed, and judges lag when it is read. So if the engine is stuck, caches turn
//! `behind` by themselves.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use parking_lot::Mutex;
use pgwire_replication::Lsn;

use super::meters::{Activity, Meters};
use super::metrics::{self, RedisFigures};
use super::status::{CacheState, CacheStatus, Ignored, SlotStatus, Status, Totals};
use crate::error::without_values;
use crate::plan::{Plan, REGISTRY_CACHE};
use crate::position::{Point, now_micros};
use crate::postgres::control::Pulse;
use crate::postgres::registry::Note;
use crate::postgres::slot::Slot;
use crate::settings::Config;
use crate::store::{Batch, CacheId, Milestone, Outcome, Record, Refusals, RefusedName, State};

/// With more lag than this, in microseconds, no cache is `live`.
const MAX_LIVE_LAG: i64 = 3_000_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// No daemon: the board shows what one last stored.
    Stopped,
    Starting,
    Standby,
    /// The stream has started, and nothing is written yet.
    Connected,
    Streaming,
    Down(String),
}

pub(crate) struct Board(Mutex<Sheet>);

struct Sheet {
    phase: Phase,
    has_connected: bool,
    atomic: bool,
    slot: SlotStatus,
    /// What Redis holds.
    stored: Point,
    /// What Postgres had flushed at the last pulse.
    flushed: Point,
    caches: BTreeMap<CacheId, Entry>,
    refusals: Refusals,
    left_out: Vec<String>,
    /// The tables that each cache follows.
    tables: HashMap<CacheId, BTreeSet<String>>,
    meters: Meters,
}

#[derive(Default)]
struct Entry {
    record: Record,
    rows: u64,
    /// Just before the oldest change that it does not show yet.
    since: Option<Point>,
    synced_rows: Option<u64>,
}

impl Board {
    pub fn new(config: &Config) -> Self {
        let (stored, flushed, caches, refusals, left_out, tables, meters) = Default::default();
        let slot = SlotStatus { name: config.slot.clone(), retained_bytes: None };
        Self(Mutex::new(Sheet {
            phase: Phase::Starting,
            has_connected: false,
            atomic: true,
            slot,
            stored,
            flushed,
            caches,
            refusals,
            left_out,
            tables,
            meters,
        }))
    }

    pub fn set_phase(&self, phase: Phase) {
        let mut sheet = self.0.lock();
        sheet.has_connected |= matches!(phase, Phase::Standby | Phase::Connected);
        if phase == Phase::Standby {
            // What it knew as the leader goes stale.
            (sheet.caches, sheet.refusals, sheet.stored, sheet.flushed) = Default::default();
            sheet.slot.retained_bytes = None;
        }
        sheet.phase = phase;
    }

    /// Whether the settings have ever proved right.
    pub fn has_connected(&self) -> bool {
        self.0.lock().has_connected
    }

    pub fn is_streaming(&self) -> bool {
        self.0.lock().phase == Phase::Streaming
    }

    pub fn is_standby(&self) -> bool {
        self.0.lock().phase == Phase::Standby
    }

    pub fn lsn(&self) -> Lsn {
        self.0.lock().stored.lsn
    }

    pub fn flushed(&self) -> Lsn {
        self.0.lock().flushed.lsn
    }

    /// Starts from what Redis holds.
    pub fn load(&self, state: &State, atomic: bool) {
        let mut sheet = self.0.lock();
        sheet.atomic = atomic;
        let rows = |id: &CacheId| sheet.caches.get(id).map_or(0, |entry| entry.rows);
        let entry =
            |(id, record): (&CacheId, &Record)| Entry { record: record.clone(), rows: rows(id), ..Entry::default() };
        sheet.caches = state.records.keys().cloned().zip(state.records.iter().map(entry)).collect();
        sheet.stored.lsn = state.checkpoint.unwrap_or_default().lsn;
        (sheet.refusals, sheet.left_out) = (state.refusals.clone(), state.left_out.clone());
        if sheet.phase == Phase::Standby {
            sheet.phase = Phase::Starting;
        }
    }

    pub fn set_rows(&self, id: &CacheId, rows: u64) {
        self.0.lock().caches.entry(id.clone()).and_modify(|entry| entry.rows = rows);
    }

    pub fn set_plans<'a>(&self, plans: impl Iterator<Item = (&'a CacheId, &'a Plan)>) {
        let tables = |plan: &Plan| plan.sources.iter().map(|source| source.label.clone()).collect();
        self.0.lock().tables = plans.map(|(id, plan)| (id.clone(), tables(plan))).collect();
    }

    pub fn set_slot(&self, slot: Option<Slot>) {
        self.0.lock().slot.retained_bytes = slot.map(|slot| slot.retained_bytes);
    }

    pub fn on_pulse(&self, pulse: &Pulse, slot: Option<Slot>) {
        self.0.lock().flushed = Point { lsn: pulse.flushed, as_of: pulse.at };
        self.set_slot(slot);
    }

    pub fn sync_progress(&self, id: &CacheId, rows: u64) {
        self.0.lock().caches.entry(id.clone()).and_modify(|entry| entry.synced_rows = Some(rows));
    }

    /// `since` has an item for each of the batch's changes.
    pub fn on_stored(
        &self,
        batch: &Batch,
        outcome: &Outcome,
        point: Point,
        since: &[Option<Point>],
        activity: &Activity,
    ) {
        let (sheet, now) = (&mut *self.0.lock(), now_micros());
        sheet.meters.on_batch(activity, &outcome.written);
        (sheet.phase, sheet.stored) = (Phase::Streaming, point);
        for (((change, &rows), &written), &since) in
            batch.changes.iter().zip(&outcome.counts).zip(&outcome.written).zip(since)
        {
            let entry = sheet.caches.entry(change.space.id.clone()).or_default();
            sheet.meters.on_change(change, written, activity, entry.since, now);
            (entry.rows, entry.since) = (rows, since);
            change.record.iter().for_each(|record| entry.record = record.clone());
            match change.milestone {
                Some(Milestone::Dropped) => {
                    sheet.caches.remove(&change.space.id);
                    sheet.meters.caches.remove(&change.space.id);
                }
                Some(Milestone::Synced { .. }) => entry.synced_rows = None,
                None => {}
            }
        }
        batch.refusals.iter().for_each(|refusals| sheet.refusals = refusals.clone());
        outcome.left_out.iter().for_each(|names| sheet.left_out = names.clone());
    }

    pub fn status(&self) -> Status {
        let sheet = self.0.lock();
        let now = now_micros();
        let lagging = sheet.is_lagging(now);
        let listed = |(id, entry): (&CacheId, &Entry)| {
            let (name, record) = (id.name()?.to_owned(), &entry.record);
            let too_large_for_global = sheet.left_out.contains(&name);
            Some(CacheStatus {
                state: CacheState::of(record, lagging),
                mode: record.mode,
                tables: sheet.tables.get(id).into_iter().flatten().cloned().collect(),
                rows: entry.rows,
                in_global: record.in_global && record.filled && !too_large_for_global,
                filled: record.filled,
                full_syncs: record.full_syncs,
                synced_rows: entry.synced_rows,
                skipped_rows: record.skipped,
                dead_letters: record.dead_letters,
                dead_letter_list: record.dead_sample.to_vec(),
                error: record.error.as_deref().map(str::to_owned),
                name,
                too_large_for_global,
            })
        };
        let mut caches: Vec<_> = sheet.caches.iter().filter_map(listed).collect();
        caches.sort_by_key(|cache| cache.name == REGISTRY_CACHE);
        let refused = |RefusedName { name, error, .. }: &RefusedName| CacheStatus {
            name: name.clone(),
            error: Some(error.clone()),
            ..CacheStatus::default()
        };
        caches.extend(sheet.refusals.names.iter().map(refused));
        let ignored = |(name, table): &(String, String)| Ignored {
            name: name.clone(),
            reason: format!("{table:?} is not in directus_collections"),
        };
        let outstanding = sheet.caches.values().filter_map(|entry| entry.since).map(|since| since.as_of);
        let oldest = outstanding.chain(sheet.unapplied_since()).filter(|&time| time > 0).min();
        Status {
            running: sheet.phase != Phase::Stopped,
            streaming: sheet.phase == Phase::Streaming,
            standby: sheet.phase == Phase::Standby,
            error: if let Phase::Down(error) = &sheet.phase { Some(error.clone()) } else { None },
            lsn: Some(sheet.stored.lsn).filter(|lsn| !lsn.is_zero()).map(|lsn| lsn.to_string()),
            lag_ms: oldest.map_or(0, |time| (now - time).max(0) as u64 / 1000),
            lag_bytes: if sheet.stored.lsn.is_zero() {
                0
            } else {
                sheet.flushed.lsn.0.saturating_sub(sheet.stored.lsn.0)
            },
            atomic: sheet.atomic,
            slot: sheet.slot.clone(),
            totals: Totals {
                written_rows: sheet.meters.rows_written,
                changed_rows: sheet.meters.latency.count,
                latency_ms: sheet.meters.latency.sum * 1e3,
            },
            ignored: sheet.refusals.not_in_directus.iter().map(ignored).collect(),
            caches,
        }
    }

    /// `redis` is `None` if it did not answer.
    pub fn metrics(&self, redis: Option<&RedisFigures>) -> String {
        let status = self.status();
        metrics::render(&status, &self.0.lock().meters, redis)
    }

    /// What should stand in `sync_state` and `sync_error`, by registry row. The registry is itself cached, so no
    /// error may quote a row.
    pub fn notes(&self) -> HashMap<String, Note> {
        let sheet = self.0.lock();
        let lagging = sheet.is_lagging(now_micros());
        let note = |state: CacheState, error: Option<&str>| (Some(state.name().to_owned()), error.map(without_values));
        let records = sheet.caches.values().map(|entry| &entry.record);
        let running =
            records.map(|record| (record.row.clone(), note(CacheState::of(record, lagging), record.error.as_deref())));
        running
            .chain(
                sheet
                    .refusals
                    .names
                    .iter()
                    .map(|RefusedName { row, error, .. }| (row.clone(), note(CacheState::Error, Some(error)))),
            )
            .collect()
    }
}

impl Sheet {
    /// If commits may be unapplied, the time since which that is so.
    fn unapplied_since(&self) -> Option<i64> {
        (self.stored.lsn < self.flushed.lsn || matches!(self.phase, Phase::Down(_))).then_some(self.stored.as_of)
    }

    fn is_lagging(&self, now: i64) -> bool {
        match self.phase {
            Phase::Stopped => false,
            // An idle pipeline stores each pulse, so this also notices a Redis that no longer answers.
            Phase::Streaming => now - self.stored.as_of > MAX_LIVE_LAG,
            _ => true,
        }
    }
}
