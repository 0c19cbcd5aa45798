//! The full syncs that one cache needs, the one that is under way, and when the next may start.

use std::time::Duration;

use super::changed_since_snapshot::ChangedSinceSnapshot;
use crate::position::Point;
use crate::postgres::Snapshot;

/// Why a sync runs, from the least grave to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    Audit,
    Timer,
    /// A change that cannot be traced to ids.
    Change,
    /// More changes than are worth tracing, a re-read that failed, or a link map that missed a change.
    Backlog,
    Damage,
    Request,
    /// A new or changed plan, DDL, or a gap in the stream.
    Plan,
}

impl Cause {
    /// The cache stays `live` meanwhile.
    pub fn is_routine(self) -> bool {
        self <= Self::Change
    }

    /// Nothing that Redis holds of the cache can be trusted.
    pub fn is_repair(self) -> bool {
        self >= Self::Damage
    }

    /// No change has been missed, so an on-demand cache still knows what lies beneath its rows.
    pub fn keeps_present(self) -> bool {
        self <= Self::Timer
    }

    pub fn name(self) -> &'static str {
        ["audit", "timer", "change", "backlog", "damage", "request", "plan"][self as usize]
    }
}

/// Any number of reasons for one sync.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    /// The gravest of them.
    pub cause: Cause,
    /// One of them is an audit or a repair, so it also checks the keys of read models, and their expiry.
    pub is_thorough: bool,
    /// Redis may have keys of the cache that its index lacks. Only a walk through the whole database finds those.
    pub seeks_strays: bool,
    /// Just before the oldest change that only this sync will bring.
    since: Option<Point>,
    /// When the oldest such change was made, of those whose time is known.
    oldest_commit: Option<i64>,
}

impl Request {
    fn new(cause: Cause, since: Option<Point>) -> Self {
        let oldest_commit = since.map(|since| since.as_of).filter(|&time| time > 0);
        let is_thorough = cause.is_repair() || cause == Cause::Audit;
        Self { cause, is_thorough, seeks_strays: is_thorough, since, oldest_commit }
    }

    fn merge(self, other: Option<Self>) -> Self {
        other.map_or(self, |other| Self {
            cause: self.cause.max(other.cause),
            is_thorough: self.is_thorough || other.is_thorough,
            seeks_strays: self.seeks_strays || other.seeks_strays,
            since: Point::earliest(self.since, other.since),
            oldest_commit: self.oldest_commit.into_iter().chain(other.oldest_commit).min(),
        })
    }

    /// Whether a sync that was started for this does all that `other` needs, if its snapshot is still to come. Not so
    /// for a repair: the search for stray keys starts before the snapshot.
    fn serves(self, other: Self) -> bool {
        self.cause >= other.cause && self.seeks_strays >= other.seeks_strays && !other.cause.is_repair()
    }
}

#[derive(Default)]
enum SyncPhase {
    #[default]
    Idle,
    /// It rests, or waits for writers or a connection. Its snapshot will see every change that comes meanwhile.
    Preparing { job: u64, request: Request },
    /// From just before its snapshot to its last row.
    Reading { job: u64, request: Request, began_at: i64, changed: ChangedSinceSnapshot },
    /// Its last rows are not in Redis yet.
    Landing { cause: Cause },
}

/// What a sync does about rows whose re-read has failed, and which would fail the whole query.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Unreadable {
    #[default]
    LeftOut,
    /// It reads them, as what has caused it may have healed them.
    Tried,
    /// That has just failed, so the next one leaves them out whatever its cause.
    StillFailing,
}

#[derive(Default)]
pub(crate) struct SyncQueue {
    phase: SyncPhase,
    /// What is due after the one that is under way.
    wanted: Option<Request>,
    /// The job that was running, until the driver has been told that it is over.
    dismissed: Option<u64>,
    /// The job of the last sync that was more than routine, or 0 if that was before this session.
    epoch: u64,
    unreadable: Unreadable,
    /// Transactions may be open whose changes the stream will not bring: they began before the tables were published,
    /// or were streamed before this session.
    pub must_await_writers: bool,
    /// How many have failed in a row.
    pub failures: u32,
    /// How long the last one's query took, and that of the one before.
    pub took: Duration,
    took_before: Option<Duration>,
    /// When the last one ended, on the monotonic clock.
    ended: Option<Duration>,
    /// Why the last one that succeeded ran.
    last_cause: Option<Cause>,
}

impl SyncQueue {
    /// The cache needs a sync before all else, and earlier ones say nothing about its rows. That alone leaves no stray keys.
    pub fn start_over(&mut self) {
        self.restart();
        let wanted = Some(Request { seeks_strays: self.will_seek_strays(), ..Request::new(Cause::Plan, None) });
        *self = Self { wanted, must_await_writers: true, dismissed: self.dismissed, ..Self::default() };
    }

    /// `since` is just before the change that only this sync will bring, if there is one.
    pub fn request(&mut self, cause: Cause, since: Option<Point>) {
        let new = Request::new(cause, since);
        if let SyncPhase::Preparing { request, .. } = &mut self.phase {
            if request.serves(new) {
                *request = new.merge(Some(*request));
                return;
            } else if !request.cause.is_repair() {
                // It was started with too long a rest, in too slow a lane, or to do too little.
                self.restart();
            }
        }
        self.wanted = Some(new.merge(self.wanted));
    }

    /// Leaves a change to a sync that has yet to take its snapshot, if the cache is not `live` until then anyway.
    pub fn cover(&mut self, since: Point) -> bool {
        let preparing = if let SyncPhase::Preparing { request, .. } = &mut self.phase { Some(request) } else { None };
        let covering = preparing.into_iter().chain(&mut self.wanted).find(|request| !request.cause.is_routine());
        covering.map(|request| *request = Request::new(Cause::Change, Some(since)).merge(Some(*request))).is_some()
    }

    /// What the sync that is preparing or reading was asked for.
    pub fn running(&self) -> Option<Request> {
        match self.phase {
            SyncPhase::Preparing { request, .. } | SyncPhase::Reading { request, .. } => Some(request),
            SyncPhase::Idle | SyncPhase::Landing { .. } => None,
        }
    }

    pub fn job(&self) -> Option<u64> {
        match self.phase {
            SyncPhase::Preparing { job, .. } | SyncPhase::Reading { job, .. } => Some(job),
            SyncPhase::Idle | SyncPhase::Landing { .. } => None,
        }
    }

    /// All that is running or wanted, as one request.
    fn pending(&self) -> Option<Request> {
        self.running().map(|request| request.merge(self.wanted)).or(self.wanted)
    }

    pub fn cause(&self) -> Option<Cause> {
        self.pending().map(|request| request.cause)
    }

    pub fn since(&self) -> Option<Point> {
        self.pending()?.since
    }

    pub fn oldest_commit(&self) -> Option<i64> {
        self.pending()?.oldest_commit
    }

    /// An audit that has yet to start does not count: it may queue behind all the others.
    pub fn is_refresh_coming(&self) -> bool {
        self.is_reading() || self.cause() > Some(Cause::Audit)
    }

    /// A repair runs at once, but not over and over.
    pub fn is_budgeted(&self, cause: Cause) -> bool {
        !cause.is_repair() || self.failures > 0
    }

    pub fn will_seek_strays(&self) -> bool {
        self.pending().is_some_and(|request| request.seeks_strays)
    }

    /// `None` from the need for a sync that is more than routine until that sync's last rows are in Redis.
    pub fn epoch(&self) -> Option<u64> {
        let landing = if let SyncPhase::Landing { cause } = self.phase { Some(cause) } else { None };
        self.cause().max(landing).is_none_or(Cause::is_routine).then_some(self.epoch)
    }

    /// What a sync that started now would be for.
    pub fn due(&self) -> Option<Request> {
        self.wanted.filter(|_| matches!(self.phase, SyncPhase::Idle))
    }

    pub fn take_dismissed(&mut self) -> Option<u64> {
        self.dismissed.take()
    }

    pub fn start(&mut self, job: u64) {
        debug_assert!(self.due().is_some() && self.dismissed.is_none(), "one sync runs at a time");
        if let Some(request) = self.wanted.take() {
            self.phase = SyncPhase::Preparing { job, request };
        }
    }

    /// The sync is about to take its snapshot. Says whether it is to try the rows that could not be read.
    pub fn begin(&mut self, changed: ChangedSinceSnapshot, began_at: i64, has_unreadable: bool) -> bool {
        let SyncPhase::Preparing { job, request } = self.phase else { return false };
        self.phase = SyncPhase::Reading { job, request, began_at, changed };
        let tries = has_unreadable && request.cause >= Cause::Request && self.unreadable != Unreadable::StillFailing;
        self.unreadable = if tries { Unreadable::Tried } else { Unreadable::LeftOut };
        tries
    }

    pub fn is_reading(&self) -> bool {
        matches!(self.phase, SyncPhase::Reading { .. })
    }

    pub fn set_snapshot(&mut self, snapshot: Snapshot) {
        self.note(|changed| changed.set_snapshot(snapshot));
    }

    /// `xid` has changed `id`, or every row.
    pub fn note_change(&mut self, id: Option<&[u8]>, xid: u32) {
        self.note(|changed| changed.note_change(id, xid));
    }

    pub fn note_reread(&mut self, id: &[u8]) {
        self.note(|changed| changed.note_reread(id));
    }

    /// Starts the sync again if the news leaves it nothing to write.
    fn note(&mut self, news: impl FnOnce(&mut ChangedSinceSnapshot)) {
        if let SyncPhase::Reading { changed, .. } = &mut self.phase {
            news(changed);
            if changed.everything {
                self.restart();
            }
        }
    }

    /// Whether the running sync's version of a row is still the latest.
    pub fn may_write(&self, id: &[u8]) -> bool {
        matches!(&self.phase, SyncPhase::Reading { changed, .. } if !changed.contains(id))
    }

    /// Stops the running sync, and wants it again.
    pub fn restart(&mut self) {
        if let Some(job) = self.job() {
            (self.wanted, self.phase, self.dismissed) = (self.pending(), SyncPhase::Idle, Some(job));
        }
    }

    /// The running sync has read its last row. Gives what it was for, and a time that its snapshot is no older than.
    pub fn finish(&mut self) -> Option<(Request, i64)> {
        let SyncPhase::Reading { job, request, began_at, .. } = self.phase else { return None };
        (self.phase, self.dismissed) = (SyncPhase::Landing { cause: request.cause }, Some(job));
        (self.failures, self.must_await_writers, self.last_cause) = (0, false, Some(request.cause));
        if !request.cause.is_routine() {
            self.epoch = job;
        }
        Some((request, began_at))
    }

    /// The last rows of a sync are in Redis.
    pub fn land(&mut self) {
        if let SyncPhase::Landing { .. } = self.phase {
            self.phase = SyncPhase::Idle;
        }
    }

    /// If the running sync has tried the rows that could not be read, starts it again without them, and says so.
    pub fn retry_without_unreadable(&mut self) -> bool {
        let has_tried = self.is_reading() && self.unreadable == Unreadable::Tried;
        if has_tried {
            self.unreadable = Unreadable::StillFailing;
            self.restart();
        }
        has_tried
    }

    pub fn fail(&mut self) {
        self.restart();
        self.failures += 1;
    }

    pub fn note_end(&mut self, took: Duration, now: Duration) {
        self.ended = Some(now);
        self.took_before = Some(std::mem::replace(&mut self.took, took)).filter(|before| !before.is_zero());
    }

    /// How long a sync for `cause` must still wait. Resting a few times as long as the last one took spares Postgres.
    /// `patience` is how long the cache may be stale before its rows expire.
    pub fn rest(&self, cause: Cause, patience: Option<Duration>, now: Duration) -> Duration {
        // One slow run tells of a stall in the network or in Redis, not of the query's cost.
        let cost = self.took.min(self.took_before.unwrap_or(Duration::MAX));
        let rest = match cause {
            // Too many dead letters fail a sync before its end is noted, so this counts from now.
            _ if self.failures > 0 => return Duration::from_millis(125 << self.failures.min(4)).max(self.took),
            Cause::Plan | Cause::Request => Duration::ZERO,
            // As when each repair makes a Redis that is too small evict other keys.
            Cause::Damage if self.last_cause == Some(Cause::Damage) => {
                // Rows that expired meanwhile would be damage again, and so on for ever.
                (cost * 10)
                    .min(patience.map_or(Duration::MAX, |patience| cost.max(patience / 2)))
                    .max(Duration::from_millis(250))
            }
            Cause::Damage => (cost * 3).clamp(Duration::from_millis(250), Duration::from_secs(3)),
            _ => cost * 3,
        };
        self.ended.map_or(Duration::ZERO, |ended| (ended + rest).saturating_sub(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stalled_run_does_not_lengthen_the_rest() {
        let (mut queue, now) = (SyncQueue::default(), Duration::from_secs(100));
        let rests = [2, 1, 60, 1, 10, 10].map(|seconds| {
            queue.note_end(Duration::from_secs(seconds), now);
            queue.rest(Cause::Change, None, now).as_secs()
        });
        assert_eq!(rests, [6, 3, 3, 3, 3, 30]);
    }

    #[test]
    fn an_audit_is_not_lost_in_a_refresh() {
        let mut queue = SyncQueue::default();
        queue.request(Cause::Timer, None);
        queue.start(1);
        queue.request(Cause::Audit, None);
        assert_eq!(queue.take_dismissed(), Some(1));
        assert_eq!(queue.due().map(|request| (request.cause, request.is_thorough)), Some((Cause::Timer, true)));
    }
}
