//! The full syncs that one cache needs, and which ids a running one must leave alone.
//!
//! A sync writes a snapshot while the stream goes on. An id is *touched* when a transaction that the snapshot does
//! not see changes it, or when a re-read that started later has written it. Every other id is the same in the snapshot
//! as it is at the checkpoint, so writing just those puts nothing stale and nothing from the future into Redis.

use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::engine::id_set::IdSet;
use crate::position::Point;
use crate::postgres::Snapshot;

/// Why a sync runs, from the least grave to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    Audit,
    Timer,
    /// A change that cannot be traced to ids.
    Change,
    /// More changes than are worth tracing, or a re-read that failed.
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

    /// It also looks for stray keys, and checks those of read models.
    pub fn is_thorough(self) -> bool {
        self.is_repair() || self == Self::Audit
    }

    pub fn name(self) -> &'static str {
        ["audit", "timer", "change", "backlog", "damage", "request", "plan"][self as usize]
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub cause: Cause,
    /// Just before the oldest change that waits for it.
    pub since: Option<Point>,
}

impl Request {
    fn merge(self, other: Option<Self>) -> Self {
        other.map_or(self, |other| Self {
            cause: self.cause.max(other.cause),
            since: Point::earliest(self.since, other.since),
        })
    }
}

/// What a sync must know just before it takes its snapshot.
pub(crate) struct Briefing {
    /// The streamed transactions that the snapshot must see.
    pub xids: Vec<u32>,
    /// Each dead letter, with its reason.
    pub dead_letters: Vec<(Vec<u8>, String)>,
}

pub(crate) struct Running {
    pub number: u64,
    pub request: Request,
    /// Set once it is about to take its snapshot.
    pub touches: Option<Touches>,
    pub _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub(crate) struct Touches {
    ids: IdSet,
    snapshot: Option<Snapshot>,
    /// Changes that came before the snapshot was known. `None` stands for every id.
    undecided: Vec<(Option<u64>, u32)>,
    /// Every id is touched, so the sync must start again.
    pub void: bool,
}

impl Touches {
    /// `xid` changed `id`, or every row.
    pub fn changed(&mut self, id: Option<&[u8]>, xid: u32) {
        let hash = id.map(|id| self.ids.hash(id));
        self.note(hash, xid);
    }

    fn note(&mut self, hash: Option<u64>, xid: u32) {
        match (&self.snapshot, hash) {
            (None, _) if self.undecided.len() < 1_000_000 => self.undecided.push((hash, xid)),
            (Some(snapshot), _) if snapshot.sees(xid) => {}
            (Some(_), Some(hash)) => _ = self.ids.insert_hash(hash),
            _ => self.void = true,
        }
    }

    pub fn reread(&mut self, id: &[u8]) {
        self.ids.insert(id);
    }

    pub fn decide(&mut self, snapshot: Snapshot) {
        self.snapshot = Some(snapshot);
        std::mem::take(&mut self.undecided).into_iter().for_each(|(hash, xid)| self.note(hash, xid));
    }

    pub fn contains(&self, id: &[u8]) -> bool {
        self.ids.contains(id)
    }
}

#[derive(Default)]
pub(crate) struct SyncQueue {
    /// Due after the running one, if any.
    pub wanted: Option<Request>,
    pub running: Option<Running>,
    pub took: Duration,
    /// What the one before the last took.
    pub took_before: Option<Duration>,
    /// When the latest one, and the latest that succeeded, was about to take its snapshot, in Unix microseconds.
    pub began_at: (i64, i64),
    /// When the last one ended.
    pub ended: Option<Instant>,
    /// The last one was for damage.
    pub repaired_damage: bool,
    /// Syncs that have failed in a row.
    pub failures: u32,
    /// Transactions may be open whose changes the stream will not bring: they began before the tables were published,
    /// or were streamed before this session.
    pub must_await_writers: bool,
}

impl SyncQueue {
    pub fn request(&mut self, cause: Cause, since: Option<Point>) {
        let request = Request { cause, since };
        match &mut self.running {
            // It has yet to take its snapshot, so it serves this request too, unless it is in the wrong lane for it.
            Some(running) if running.touches.is_none() && running.request.cause >= cause && !cause.is_repair() => {
                running.request = request.merge(Some(running.request));
            }
            Some(running) if running.touches.is_none() && !running.request.cause.is_repair() => {
                self.restart();
                self.wanted = Some(request.merge(self.wanted));
            }
            _ => self.wanted = Some(request.merge(self.wanted)),
        }
    }

    /// Stops the running sync and wants it again.
    pub fn restart(&mut self) {
        self.wanted = self.pending();
        self.running = None;
    }

    /// All that is running or due, as one request.
    pub fn pending(&self) -> Option<Request> {
        self.running.as_ref().map(|running| running.request.merge(self.wanted)).or(self.wanted)
    }

    pub fn cause(&self) -> Option<Cause> {
        self.pending().map(|request| request.cause)
    }

    /// A sync that has yet to take its snapshot will cover any change that is streamed now, and the cache is not
    /// `live` until then.
    pub fn covers_changes(&self) -> bool {
        let waiting = self.running.as_ref().filter(|running| running.touches.is_none()).map(|running| running.request);
        [waiting, self.wanted].into_iter().flatten().any(|request| !request.cause.is_routine())
    }

    pub fn touches(&mut self) -> Option<&mut Touches> {
        self.running.as_mut()?.touches.as_mut()
    }

    pub fn note_duration(&mut self, took: Duration) {
        self.took_before = Some(std::mem::replace(&mut self.took, took)).filter(|before| !before.is_zero());
    }

    /// When a sync for `cause` may start. Resting a few times as long as the last one took spares Postgres.
    pub fn not_before(&self, cause: Cause) -> Option<Instant> {
        // One slow run tells of a stall in the network or in Redis, not of the query's cost.
        let cost = self.took.min(self.took_before.unwrap_or(Duration::MAX));
        let rest = match cause {
            _ if self.failures > 0 => Duration::from_millis(125 << self.failures.min(4)).max(self.took),
            Cause::Plan | Cause::Request => Duration::ZERO,
            // As when each repair makes a Redis that is too small evict other keys.
            Cause::Damage if self.repaired_damage => (cost * 10).max(Duration::from_millis(250)),
            Cause::Damage => (cost * 3).clamp(Duration::from_millis(250), Duration::from_secs(3)),
            _ => cost * 3,
        };
        self.ended.map(|ended| ended + rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stalled_run_does_not_lengthen_the_rest() {
        let ended = Instant::now();
        let mut queue = SyncQueue { ended: Some(ended), ..SyncQueue::default() };
        let rests = [2, 1, 60, 1, 10, 10].map(|seconds| {
            queue.note_duration(Duration::from_secs(seconds));
            (queue.not_before(Cause::Change).unwrap() - ended).as_secs()
        });
        assert_eq!(rests, [6, 3, 3, 3, 3, 30]);
    }

    #[test]
    fn only_changes_that_the_snapshot_misses_touch_an_id() {
        let mut touches = Touches::default();
        touches.changed(Some(b"seen"), 9);
        touches.changed(Some(b"running"), 11);
        touches.changed(None, 9);
        touches.decide("10:13:11".parse().unwrap());
        touches.changed(Some(b"seen too"), 12);
        touches.changed(Some(b"later"), 13);
        let touched = [&b"seen"[..], b"running", b"seen too", b"later"].map(|id| touches.contains(id));
        assert_eq!((touched, touches.void), ([false, true, false, true], false));
        touches.changed(None, 14);
        assert!(touches.void);
    }
}
