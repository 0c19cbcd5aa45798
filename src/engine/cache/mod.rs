//! One cache: what is pending for it, what it still needs, and the record that says so.

pub(super) mod pending;
pub(super) mod reread_queue;
pub(super) mod sync_queue;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;
use tokio::time::Instant;

use self::pending::Pending;
use self::reread_queue::RereadQueue;
use self::sync_queue::{Briefing, Cause, SyncQueue, Touches};
use super::context::{RereadReport, SyncReport, Synced, Traced};
use super::jobs::collect::DATA_ERROR;
use super::jobs::reread::MAX_UNREADABLE;
use crate::error::{Error, Scope};
use crate::plan::{Mode, Model, Plan};
use crate::position::{Point, now_micros};
use crate::store::{Change, DeadLetter, Lease, Milestone, Op, Record, Row, Rows, Space};

/// A cache with more is in `error`.
const MAX_DEAD_LETTERS: usize = 100_000;
/// How many dead letters `status` lists.
const DEAD_SAMPLE: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tenure {
    Registered,
    /// No longer registered; its keys have yet to be looked for.
    Leaving,
    Purging,
    /// Its last keys go with the next batch.
    Purged,
}

pub(super) struct Cache {
    pub space: Arc<Space>,
    pub tenure: Tenure,
    /// `None` while it cannot be planned. It then keeps its last good data.
    pub plan: Option<Arc<Plan>>,
    /// Its flags are brought up to date when a batch is cut.
    pub record: Record,
    /// As the last batch had it.
    stored: Option<Record>,
    /// Its first fill was complete before this batch.
    was_filled: bool,
    pub refresh_every: Option<Duration>,
    pub max_staleness: Duration,
    /// The one that it asks for. Its record gets it once its rows are right.
    pub alias: Option<String>,
    pub pending: Pending,
    pub rereads: RereadQueue,
    pub syncs: SyncQueue,
    pub dead_letters: BTreeMap<Vec<u8>, String>,
    /// When dead letters were last read again.
    retried: Instant,
    /// The last commit that had a change for it.
    pub changed_by: Lsn,
    /// It is listed for the next batch.
    pub dirty: bool,
}

impl Cache {
    /// Picks up where `stored` left off.
    pub fn new(space: Arc<Space>, stored: Option<Record>, dead_letters: BTreeMap<Vec<u8>, String>) -> Self {
        let record = stored.unwrap_or_default();
        let mut syncs = SyncQueue::default();
        if record.needs_sync || !record.filled {
            syncs.request(Cause::Plan, Some(Point::BEGINNING));
        } else if record.behind || record.refresh_due {
            syncs.request(Cause::Backlog, Some(Point::BEGINNING));
        }
        // Other modes wrote only what a snapshot had seen, so nothing that they have applied can still be invisible.
        syncs.must_await_writers = syncs.wanted.is_some() || record.mode == Some(Mode::Direct);
        Self {
            tenure: Tenure::Registered,
            plan: None,
            refresh_every: None,
            max_staleness: Duration::ZERO,
            alias: record.alias.clone(),
            pending: Pending::default(),
            rereads: RereadQueue::resuming(Lsn(record.read_ahead)),
            retried: Instant::now(),
            changed_by: Lsn::ZERO,
            dirty: false,
            space,
            was_filled: record.filled,
            stored: None,
            record,
            syncs,
            dead_letters,
        }
    }

    /// Stops all work and wants a full sync, under another plan or none.
    pub fn replan(&mut self, plan: Option<Arc<Plan>>, error: Option<&str>) {
        self.pending.withdraw_incomplete();
        self.rereads.abandon();
        self.syncs = SyncQueue { must_await_writers: true, ..SyncQueue::default() };
        self.syncs.request(Cause::Plan, Some(Point::BEGINNING));
        self.plan = plan;
        self.set_error(error);
    }

    fn set_error(&mut self, error: Option<&str>) {
        if self.record.error.as_deref() != error {
            error.inspect(|error| tracing::error!(cache = %self.space.id, "{}", error.escape_debug()));
            self.record.error = error.map(Arc::from);
        }
    }

    /// Whether changes from the stream are applied. A cache in error takes them only while it tries to sync.
    pub fn follows(&self) -> bool {
        self.record.error.is_none() || self.syncs.running.as_ref().is_some_and(|running| running.touches.is_some())
    }

    /// Whether Redis holds its rows as of the last batch.
    pub fn is_trusted(&self) -> bool {
        self.syncs.cause().is_none_or(Cause::is_routine)
    }

    /// Just before the oldest change that it does not show yet.
    pub fn since(&self) -> Option<Point> {
        Point::earliest(self.rereads.since(), self.syncs.pending().and_then(|request| request.since))
    }

    /// The one way in for rows, whatever their source.
    pub fn put(&mut self, row: Row<'_>) {
        let is_index = row.id == b"index" && self.space.id.name().is_some();
        if row.op == Op::Dead || is_index && row.exists() {
            let reason =
                if is_index { "its key would be the cache's index".into() } else { String::from_utf8_lossy(row.json) };
            if self.dead_letters.get(row.id).is_none_or(|known| *known != reason) {
                if self.dead_letters.len() >= MAX_DEAD_LETTERS {
                    self.fail(&Error::cache(format_args!(
                        "more than {MAX_DEAD_LETTERS} rows cannot be cached: {reason}"
                    )));
                    return;
                } else if self.dead_letters.len() < DEAD_SAMPLE {
                    tracing::warn!(cache = %self.space.id, id = ?String::from_utf8_lossy(row.id), ?reason, "dead letter");
                }
                self.dead_letters.insert(row.id.to_vec(), reason.to_string());
                self.pending.dead_letters.push((row.id.to_vec(), Some(reason.into_owned())));
            }
        } else if !self.dead_letters.is_empty() && self.dead_letters.remove(row.id).is_some() {
            self.pending.dead_letters.push((row.id.to_vec(), None));
        }
        if !is_index {
            self.supersede(Some(row.id));
            self.pending.put(if row.op == Op::Dead { Row::deleted(row.id) } else { row });
        }
    }

    /// Call it before the pending version of a row, or of all rows, is replaced. Redis never gets that version, but the
    /// application may have read it from Postgres and filled a key with it.
    pub fn supersede(&mut self, id: Option<&[u8]>) {
        if self.space.model.as_ref().is_some_and(|model| model.invalidates()) {
            let Pending { rows, invalidated, .. } = &mut self.pending;
            let versions = id.and_then(|id| rows.get(id)).into_iter().chain(rows.iter().take_while(|_| id.is_none()));
            invalidated.extend(versions.filter(Row::exists).flat_map(|row| self.space.invalidated_by(row)));
        }
    }

    /// Queues an id, or with `source` a link value, for a re-read.
    pub fn queue(&mut self, source: Option<usize>, value: &[u8], since: Point) {
        if !self.syncs.covers_changes() {
            self.rereads.queued.add(source, value, since);
            if self.rereads.queued.is_too_much() {
                self.fall_back_to_sync(since);
            }
        }
    }

    pub fn fall_back_to_sync(&mut self, since: Point) {
        self.syncs.request(Cause::Backlog, Point::earliest(self.rereads.abandon(), Some(since)));
    }

    /// `xid` changed `id`, or every row.
    pub fn touch(&mut self, id: Option<&[u8]>, xid: u32) {
        if let Some(touches) = self.syncs.touches() {
            touches.changed(id, xid);
            if touches.void {
                self.syncs.restart();
            }
        }
    }

    pub fn on_reread(&mut self, report: RereadReport) {
        match report {
            RereadReport::Rows(rows, lsn) => {
                for row in rows.iter() {
                    if self.record.mode == Some(Mode::Direct) {
                        self.rereads.note_ahead(row.id, lsn);
                    }
                    self.syncs.touches().into_iter().for_each(|touches| touches.reread(row.id));
                    self.put(row);
                }
            }
            RereadReport::Ended(outcome, took) => {
                let waited = self.rereads.running.as_ref().map(|running| running.started.elapsed());
                self.rereads.tardy = waited > Some(Duration::from_millis(25));
                self.rereads.took = took;
                self.rereads.refused = outcome.is_err();
                match outcome {
                    Ok(Traced::All) => self.rereads.running = None,
                    Err(error) if matches!(error.scope, Scope::Busy | Scope::Session) => {
                        tracing::debug!(cache = %self.space.id, %error, "the re-read will be tried again");
                        self.rereads.restart();
                    }
                    // If the query itself is at fault, the sync will say so.
                    outcome => {
                        outcome.err().inspect(|error| tracing::warn!(cache = %self.space.id, "a re-read failed: {}", error.to_string().escape_debug()));
                        self.fall_back_to_sync(self.rereads.since().unwrap_or_default());
                    }
                }
            }
        }
    }

    /// `xids` are the streamed transactions on its tables that no snapshot has seen yet.
    pub fn on_sync(&mut self, report: SyncReport, xids: impl FnOnce(&Plan) -> Vec<u32>, now: Point) {
        let (Some(running), Some(plan)) = (&mut self.syncs.running, &self.plan) else { return };
        self.pending.thorough |= running.request.cause.is_thorough();
        match report {
            SyncReport::Begin(reply) => {
                running.touches = Some(Touches::default());
                self.syncs.began_at.0 = now_micros();
                // Its result would count as touched, though it may predate what the sync is to bring.
                self.rereads.restart();
                let dead_letters = self.dead_letters.clone().into_iter().collect();
                _ = reply.send(Briefing { xids: xids(plan), dead_letters });
            }
            SyncReport::Snapshot(snapshot) => {
                // Its result could land after the sync's and be older.
                self.rereads.restart();
                if running.touches.as_mut().is_some_and(|touches| {
                    touches.decide(snapshot);
                    touches.void
                }) {
                    self.syncs.restart();
                }
            }
            SyncReport::Misfits(misfits) => self.pending.misfits.extend(misfits),
            SyncReport::Rows(rows) => self.take_synced_rows(&rows),
            SyncReport::Ended(outcome, took) => {
                self.syncs.note_duration(took);
                self.syncs.ended = Some(Instant::now());
                match outcome {
                    Ok(synced) => self.finish_sync(&synced, now),
                    Err(error) => self.fail(&error),
                }
            }
        }
    }

    fn take_synced_rows(&mut self, rows: &Rows) {
        for row in rows.iter() {
            if self.syncs.touches().is_some_and(|touches| !touches.contains(row.id)) {
                self.put(row);
            }
        }
    }

    fn finish_sync(&mut self, synced: &Synced, now: Point) {
        self.take_synced_rows(&synced.last_rows);
        let Some(cause) = self.syncs.running.take().map(|running| running.request.cause) else { return };
        let announce =
            cause.is_repair() || matches!(self.pending.milestone, Some(Milestone::Synced { announce: true, .. }));
        self.pending.milestone = Some(Milestone::Synced { announce, bytes: synced.bytes });
        (self.syncs.failures, self.syncs.must_await_writers) = (0, false);
        (self.syncs.began_at.1, self.syncs.repaired_damage) = (self.syncs.began_at.0, cause == Cause::Damage);
        self.set_error(None);
        let record = &mut self.record;
        (record.filled, record.skipped, record.synced_at) = (true, synced.skipped, now_micros());
        record.full_syncs += 1;
        let (cache, rows, took) = (&self.space.id, synced.count, self.syncs.took);
        if cause.is_routine() {
            tracing::debug!(%cache, rows, ?took, cause = cause.name(), "synced");
        } else {
            tracing::info!(%cache, rows, ?took, cause = cause.name(), "synced");
        }
        // The sync left these out, and may stand for a change that has healed them.
        self.retry_unreadable(now);
    }

    pub fn should_retry_unreadable(&self) -> bool {
        !self.dead_letters.is_empty()
            && self.plan.is_some()
            && self.follows()
            && self.retried.elapsed() > (self.rereads.took * 20).max(Duration::from_secs(2))
    }

    /// Reads again some rows whose re-read failed. The data at fault may be another row's, so their own next change
    /// is not the only thing that can heal them.
    pub fn retry_unreadable(&mut self, now: Point) {
        self.retried = Instant::now();
        let unreadable = self.dead_letters.iter().filter(|(_, reason)| reason.starts_with(DATA_ERROR));
        for id in fastrand::choose_multiple(unreadable.map(|(id, _)| id.clone()), MAX_UNREADABLE / 2) {
            self.queue(None, &id, now);
        }
    }

    /// A sync has failed, and is wanted again.
    fn fail(&mut self, error: &Error) {
        self.syncs.restart();
        (self.syncs.failures, self.syncs.ended) = (self.syncs.failures + 1, Some(Instant::now()));
        if matches!(error.scope, Scope::Busy | Scope::Session) {
            let since = self.syncs.pending().and_then(|request| request.since);
            if self.syncs.cause() > Some(Cause::Audit) {
                self.syncs.request(Cause::Backlog, since);
            }
            if self.syncs.failures.is_power_of_two() {
                tracing::info!(cache = %self.space.id, %error, "the sync will be tried again");
            }
        } else {
            self.rereads.abandon();
            self.syncs.request(Cause::Plan, Some(Point::BEGINNING));
            self.set_error(Some(&error.clone().raised_by_rows().to_string()));
        }
    }

    /// `point` is how far the stream is applied.
    pub fn lease(&self, point: Point) -> Lease {
        let is_right =
            self.plan.is_some() && self.record.error.is_none() && !self.syncs.cause().is_some_and(Cause::is_repair);
        let mut point = self.since().map_or(point, |since| since.min(point));
        let is_healthy = is_right
            && self.syncs.failures < 3
            && now_micros() - point.as_of < self.max_staleness.max(Duration::from_secs(5)).as_micros() as i64;
        // What the WAL does not show is only as fresh as the last sync.
        if self.plan.as_ref().is_some_and(|plan| !plan.unobserved.is_empty()) {
            point.as_of = point.as_of.min(self.syncs.began_at.1);
        }
        Lease { space: self.space.clone(), fresh: is_right.then_some((point, self.max_staleness)), is_healthy }
    }

    /// Hands over what is pending. `in_pieces` says that the batch ends inside a transaction.
    pub fn cut(&mut self, in_pieces: bool) -> Change {
        let (cause, record) = (self.syncs.cause(), &mut self.record);
        let is_checked = self.pending.thorough
            || self.syncs.running.as_ref().is_some_and(|running| running.request.cause.is_thorough());
        let thorough = is_checked && (self.space.model.is_some() || record.has_copies);
        record.needs_sync = cause.is_some_and(Cause::is_repair);
        if let Some(model) = self.plan.as_ref().map(|plan| plan.model.as_deref()) {
            record.has_copies = model.is_some_and(Model::needs_copy) || record.has_copies && record.needs_sync;
            record.has_sets = model.is_some_and(Model::has_sets) || record.has_sets && record.needs_sync;
        }
        if record.alias != self.alias {
            record.alias = self.alias.clone().filter(|_| !record.needs_sync);
        }
        record.behind = cause == Some(Cause::Backlog) || self.rereads.since().is_some();
        record.refresh_due = cause == Some(Cause::Change);
        record.in_pieces &= in_pieces;
        record.read_ahead = self.rereads.furthest.0;
        if !self.pending.dead_letters.is_empty() {
            let sample = self.dead_letters.iter().take(DEAD_SAMPLE);
            let listed = |(id, reason): (&Vec<u8>, &String)| DeadLetter {
                id: String::from_utf8_lossy(id).into(),
                reason: reason.clone(),
            };
            (record.dead_letters, record.dead_sample) = (self.dead_letters.len(), sample.map(listed).collect());
        }
        let quiet = !std::mem::replace(&mut self.was_filled, record.filled);
        let changed = (self.stored.as_ref() != Some(record)).then(|| self.stored.insert(record.clone()).clone());
        let Pending { rows, dead_letters, misfits, invalidated, milestone, .. } = std::mem::take(&mut self.pending);
        self.dirty = false;
        Change {
            space: self.space.clone(),
            rows,
            dead_letters,
            misfits,
            invalidated,
            thorough,
            quiet,
            record: changed,
            milestone,
        }
    }
}
