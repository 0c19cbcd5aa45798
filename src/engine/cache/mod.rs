//! One cache: what is pending for it, what it still needs, and the record that says so.

pub(super) mod change;
pub(super) mod dead_letters;
pub(super) mod pending;
mod reports;
pub(super) mod reread_queue;
pub(super) mod sync_queue;
pub(super) mod touches;

use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;
use tokio::time::Instant;

use self::dead_letters::DeadLetters;
use self::pending::Pending;
use self::reread_queue::{MAX_UNREADABLE, RereadQueue};
use self::sync_queue::{Cause, SyncQueue};
use crate::plan::{Mode, Model, Plan};
use crate::position::{Point, now_micros};
use crate::store::{Change, Lease, Op, Record, Row, Scrutiny, Space};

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
    /// It asks for that. Its record says so once its rows are plain strings.
    pub in_global: bool,
    /// The one that it asks for. Its record gets it once its rows are right.
    pub alias: Option<String>,
    pub pending: Pending,
    pub rereads: RereadQueue,
    pub syncs: SyncQueue,
    pub dead_letters: DeadLetters,
    /// When dead letters were last read again.
    retried: Instant,
    /// The last commit that had a change for it.
    pub changed_by: Lsn,
    /// It is listed for the next batch.
    pub dirty: bool,
}

impl Cache {
    /// Picks up where `record` left off.
    pub fn new(space: Arc<Space>, record: Record, dead_letters: DeadLetters) -> Self {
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
            in_global: record.in_global,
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
        self.syncs = SyncQueue::unsynced();
        if let Some(mode) = plan.as_ref().map(|plan| plan.mode) {
            let before = self.record.mode.replace(mode);
            if mode == Mode::Direct && before.is_some_and(|before| before != mode) {
                self.rereads.note_all_ahead();
            }
        }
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
        self.record.error.is_none() || self.syncs.touches().is_some()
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
            if let Err(error) = self.dead_letters.add(&self.space.id, row.id, &reason) {
                return self.fail(&error);
            }
        } else if !self.dead_letters.is_empty() {
            self.dead_letters.remove(row.id);
        }
        if is_index || row.op == Op::Dead {
            self.pending.doomed.extend(self.space.invalidated_by(row));
        }
        if !is_index {
            self.supersede(Some(row.id));
            self.pending.put(if row.op == Op::Dead { Row::deleted(row.id) } else { row });
        }
    }

    /// Call it before the pending version of a row, or of all rows, is replaced. Redis never gets that version, but the
    /// application may have read it from Postgres and filled a key with it.
    fn supersede(&mut self, id: Option<&[u8]>) {
        if self.space.model.as_ref().is_some_and(|model| model.invalidates()) {
            let Pending { rows, doomed, .. } = &mut self.pending;
            let versions = id.and_then(|id| rows.get(id)).into_iter().chain(rows.iter().take_while(|_| id.is_none()));
            doomed.extend(versions.filter(Row::exists).flat_map(|row| self.space.invalidated_by(row)));
        }
    }

    /// Queues an id, or with `source` a link value, for a re-read.
    pub fn queue(&mut self, source: Option<usize>, value: &[u8], since: Point) {
        if !self.syncs.cover(since) {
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
        self.syncs.touch(|touches| touches.changed(id, xid));
    }

    /// `xid` deleted every row.
    pub fn truncate(&mut self, xid: u32) {
        self.touch(None, xid);
        self.rereads.restart();
        self.supersede(None);
        self.pending.truncate();
        self.dead_letters.clear();
        self.record.skipped = 0;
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
        for id in fastrand::choose_multiple(self.dead_letters.by_kind().unreadable, MAX_UNREADABLE / 2) {
            self.queue(None, &id, now);
        }
    }

    /// If its rows have a TTL, how far it may fall behind before they are left to expire.
    pub fn patience(&self) -> Option<Duration> {
        self.space.model.as_ref()?.ttl_seconds.map(|_| self.max_staleness.max(Duration::from_secs(5)))
    }

    /// `point` is how far the stream is applied.
    pub fn lease(&self, point: Point) -> Lease {
        let (cause, is_working) = (self.syncs.cause(), self.plan.is_some() && self.record.error.is_none());
        let is_right = is_working && !cause.is_some_and(Cause::is_repair);
        let unapplied =
            Point::earliest(self.rereads.since(), self.syncs.pending().and_then(|request| request.stale_since));
        let mut point = unapplied.map_or(point, |since| since.min(point));
        let is_recent = |patience: Duration| now_micros() - point.as_of < patience.as_micros() as i64;
        let renews = is_working
            && cause != Some(Cause::Plan)
            && self.syncs.failures < 3
            && self.patience().is_some_and(is_recent);
        // What the WAL does not show is only as fresh as the last sync.
        if self.plan.as_ref().is_some_and(|plan| !plan.unobserved.is_empty()) {
            point.as_of = point.as_of.min(self.syncs.as_of);
        }
        Lease { space: self.space.clone(), fresh: is_right.then_some((point, self.max_staleness)), renews }
    }

    /// Hands over what is pending. `in_pieces` says that the batch ends inside a transaction.
    pub fn cut(&mut self, in_pieces: bool) -> Change {
        let (cause, record) = (self.syncs.cause(), &mut self.record);
        let is_checked = self.pending.thorough
            || self.syncs.running.as_ref().is_some_and(|running| running.request.cause.is_thorough());
        let scrutiny = match (is_checked, self.space.model.is_some() || record.has_copies) {
            (false, _) => Scrutiny::Trust,
            (true, false) => Scrutiny::CheckExpiry,
            (true, true) => Scrutiny::Rewrite,
        };
        record.needs_sync = cause.is_some_and(Cause::is_repair);
        if let Some(model) = self.plan.as_ref().map(|plan| plan.model.as_deref()) {
            record.has_copies = model.is_some_and(Model::needs_copy) || record.has_copies && record.needs_sync;
            record.has_sets = model.is_some_and(Model::has_sets) || record.has_sets && record.needs_sync;
        }
        record.in_global = self.in_global && !record.has_copies;
        if record.alias != self.alias {
            record.alias = self.alias.clone().filter(|_| !record.needs_sync);
        }
        record.behind = cause == Some(Cause::Backlog) || self.rereads.since().is_some();
        record.refresh_due = cause == Some(Cause::Change);
        record.in_pieces &= in_pieces;
        record.read_ahead = self.rereads.furthest.0;
        let dead_letters = self.dead_letters.take_news();
        if !dead_letters.is_empty() {
            (record.dead_letters, record.dead_sample) = self.dead_letters.summary();
        }
        let quiet = !std::mem::replace(&mut self.was_filled, record.filled);
        let changed = (self.stored.as_ref() != Some(record)).then(|| self.stored.insert(record.clone()).clone());
        let Pending { rows, misfits, doomed, milestone, .. } = std::mem::take(&mut self.pending);
        self.dirty = false;
        Change {
            space: self.space.clone(),
            rows,
            dead_letters,
            misfits,
            doomed,
            scrutiny,
            quiet,
            record: changed,
            milestone,
        }
    }
}
