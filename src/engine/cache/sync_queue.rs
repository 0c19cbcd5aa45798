//! The full syncs that one cache needs, and when the next may start.

use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::dead_letters::DeadIds;
use super::touches::Touches;
use crate::position::Point;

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
    /// From where on `wait` must wait for it.
    pub since: Option<Point>,
    /// Just before the oldest change that only this sync will bring.
    pub stale_since: Option<Point>,
}

impl Request {
    fn new(cause: Cause, since: Option<Point>) -> Self {
        Self { cause, since, stale_since: since.filter(|_| !cause.is_repair()) }
    }

    fn merge(self, other: Option<Self>) -> Self {
        other.map_or(self, |other| Self {
            cause: self.cause.max(other.cause),
            since: Point::earliest(self.since, other.since),
            stale_since: Point::earliest(self.stale_since, other.stale_since),
        })
    }
}

/// What a sync must know just before it takes its snapshot.
pub(crate) struct Briefing {
    /// The streamed transactions that the snapshot must see.
    pub xids: Vec<u32>,
    pub dead_letters: DeadIds,
}

pub(crate) struct Running {
    pub number: u64,
    pub request: Request,
    /// Set once it is about to take its snapshot.
    pub touches: Option<Touches>,
    /// When that was, in Unix microseconds.
    pub began_at: i64,
    pub _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub(crate) struct SyncQueue {
    /// Due after the running one, if any.
    pub wanted: Option<Request>,
    pub running: Option<Running>,
    pub took: Duration,
    /// What the one before the last took.
    took_before: Option<Duration>,
    /// When the last one ended.
    ended: Option<Instant>,
    /// Why the last one that succeeded ran.
    last_cause: Option<Cause>,
    /// Its snapshot is from no earlier than this, in Unix microseconds.
    pub as_of: i64,
    /// Syncs that have failed in a row.
    pub failures: u32,
    /// Transactions may be open whose changes the stream will not bring: they began before the tables were published,
    /// or were streamed before this session.
    pub must_await_writers: bool,
}

impl SyncQueue {
    /// For a cache that needs a sync before all else, and knows nothing of earlier ones.
    pub fn unsynced() -> Self {
        let wanted = Some(Request::new(Cause::Plan, Some(Point::BEGINNING)));
        Self { wanted, must_await_writers: true, ..Self::default() }
    }

    pub fn request(&mut self, cause: Cause, since: Option<Point>) {
        let request = Request::new(cause, since);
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

    /// Leaves a change to a sync that has yet to take its snapshot, if the cache is not `live` until then anyway.
    pub fn cover(&mut self, since: Point) -> bool {
        let waiting =
            self.running.as_mut().filter(|running| running.touches.is_none()).map(|running| &mut running.request);
        let covering = waiting.into_iter().chain(&mut self.wanted).find(|request| !request.cause.is_routine());
        covering.map(|request| *request = Request::new(Cause::Change, Some(since)).merge(Some(*request))).is_some()
    }

    pub fn touches(&self) -> Option<&Touches> {
        self.running.as_ref()?.touches.as_ref()
    }

    /// Adds to the running sync's touches, and starts it again if that leaves it nothing to write.
    pub fn touch(&mut self, add: impl FnOnce(&mut Touches)) {
        if let Some(touches) = self.running.as_mut().and_then(|running| running.touches.as_mut()) {
            add(touches);
            if touches.void {
                self.restart();
            }
        }
    }

    /// The running sync has succeeded. Gives its cause.
    pub fn finish(&mut self) -> Option<Cause> {
        let running = self.running.take()?;
        (self.failures, self.must_await_writers) = (0, false);
        (self.as_of, self.last_cause) = (running.began_at, Some(running.request.cause));
        self.last_cause
    }

    pub fn fail(&mut self) {
        self.restart();
        (self.failures, self.ended) = (self.failures + 1, Some(Instant::now()));
    }

    pub fn note_end(&mut self, took: Duration) {
        self.ended = Some(Instant::now());
        self.took_before = Some(std::mem::replace(&mut self.took, took)).filter(|before| !before.is_zero());
    }

    /// When a sync for `cause` may start. Resting a few times as long as the last one took spares Postgres.
    /// `patience` is how long it may be stale before its rows expire.
    pub fn not_before(&self, cause: Cause, patience: Option<Duration>) -> Option<Instant> {
        // One slow run tells of a stall in the network or in Redis, not of the query's cost.
        let cost = self.took.min(self.took_before.unwrap_or(Duration::MAX));
        let rest = match cause {
            _ if self.failures > 0 => Duration::from_millis(125 << self.failures.min(4)).max(self.took),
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
        self.ended.map(|ended| ended + rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stalled_run_does_not_lengthen_the_rest() {
        let mut queue = SyncQueue::default();
        let rests = [2, 1, 60, 1, 10, 10].map(|seconds| {
            queue.note_end(Duration::from_secs(seconds));
            (queue.not_before(Cause::Change, None).unwrap() - queue.ended.unwrap()).as_secs()
        });
        assert_eq!(rests, [6, 3, 3, 3, 3, 30]);
    }
}
