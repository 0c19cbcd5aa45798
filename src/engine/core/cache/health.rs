//! The one judgement of a cache. The state that users see, the freshness key and `wait` all follow from it.
//!
//! **Once a batch is in Redis, a cache that was judged to show a position has each row as its query gave it at that
//! commit or a later one.** Dead letters are the exception, and are reported as such.

use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;

use super::sync_queue::Cause;
use super::{Cache, LinkTrust};
use crate::plan::{DEFAULT_MAX_STALENESS, Mode};
use crate::position::{Now, Point};
use crate::store::{Freshness, Lease};

pub(crate) enum Health {
    /// It keeps its last good data.
    Failed(Arc<str>),
    /// Rows may be missing or wrong.
    Repairing,
    Follows {
        shows: Point,
        awaits: Awaits,
    },
}

/// What keeps a cache from showing all that the stream has brought.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Awaits {
    Nothing,
    /// A routine refresh, during which it stays `live`.
    Refresh,
    /// A re-read or a sync, until which it is `behind`.
    CatchUp,
}

impl Cache {
    /// `stream` is how far the stream has been read.
    pub fn health(&self, stream: Point, now: Now) -> Health {
        let plan = match (self.error(), self.plan()) {
            (Some(error), _) => return Health::Failed(error.clone()),
            (None, Some(plan)) if !self.needs_repair() => plan,
            _ => return Health::Repairing,
        };
        let mut shows = self.lookups.proved(self.applied(stream), self.lookups_saw());
        // A piece may end between two changes of one row, which then is as no commit has left it.
        if plan.mode == Mode::Direct && self.is_in_pieces(stream) {
            shows = Point::BEGINNING;
        }
        // What the WAL does not show is only as fresh as the last sync.
        if !plan.unobserved.is_empty() {
            shows.as_of = shows.as_of.min(self.record.snapshot_at.unwrap_or(0));
        }
        let awaits = match self.syncs.cause() {
            _ if self.rereads.since().is_some() || self.is_overdue(now) => Awaits::CatchUp,
            Some(Cause::Backlog) => Awaits::CatchUp,
            Some(Cause::Change) => Awaits::Refresh,
            _ => Awaits::Nothing,
        };
        Health::Follows { shows, awaits }
    }

    pub(super) fn lease(&self, stream: Point, now: Now) -> Lease {
        let health = self.health(stream, now);
        // A routine refresh leaves it `live`, however long that takes.
        let is_live = matches!(health, Health::Follows { awaits: Awaits::Nothing | Awaits::Refresh, .. });
        let followed = if is_live { stream } else { self.applied(stream) };
        let fresh = match health {
            Health::Follows { shows, .. } if !shows.lsn.is_zero() => {
                Some(Freshness { shows, until: self.fresh_until(shows, followed) })
            }
            _ => None,
        };
        // Rows with a TTL also outlast a repair, as long as it is likely to end soon.
        let is_recent = |patience: Duration| now.unix - followed.as_of < patience.as_micros() as i64;
        let renews = self.error().is_none()
            && self.syncs.cause() != Some(Cause::Plan)
            && self.syncs.failures < 3
            && self.ttl_patience().is_some_and(is_recent);
        let id_parts = self.plan().map_or(0, |plan| plan.shape.key.len());
        Lease { space: self.space.clone(), fresh, id_parts, dead_letters: self.record.dead_letters, renews }
    }

    /// As a link map: its epoch, while Redis holds all of it as of the last batch.
    pub fn epoch(&self) -> Option<u64> {
        self.syncs.epoch().filter(|_| self.plan().is_some())
    }

    pub fn error(&self) -> Option<&Arc<str>> {
        match &self.link_trust {
            LinkTrust::Failed(error) => Some(error),
            _ => self.own_error.as_ref(),
        }
    }

    /// Whether the last transaction that had a change for it has not been read to its end.
    pub fn is_in_pieces(&self, stream: Point) -> bool {
        self.changed_by >= stream.lsn
    }

    pub fn needs_repair(&self) -> bool {
        self.syncs.cause().is_some_and(Cause::is_repair)
    }

    /// Whether Redis and the pending rows together hold every row, apart from those that await a re-read or a refresh.
    pub fn is_trusted(&self) -> bool {
        self.syncs.cause().is_none_or(Cause::is_routine)
    }

    /// Just before the oldest change that awaits a re-read or a sync.
    pub fn lacks_since(&self) -> Option<Point> {
        Point::earliest(self.rereads.since(), self.syncs.since())
    }

    /// When the oldest commit was made that it is known to lack. One in error awaits its user, not walcache, and one in
    /// its first fill has no readers to keep waiting.
    pub fn oldest_missing_commit(&self) -> Option<i64> {
        let times = [self.rereads.since().map(|since| since.as_of), self.syncs.oldest_commit()];
        times.into_iter().flatten().filter(|&time| time > 0 && self.record.filled && self.error().is_none()).min()
    }

    /// Up to where every change and every moment has been dealt with.
    fn applied(&self, stream: Point) -> Point {
        let applied = self.lacks_since().map_or(stream, |since| since.meet(stream));
        Point { as_of: applied.as_of.min(self.moment_put_off.unwrap_or(i64::MAX)), ..applied }
    }

    /// If it finds ids through lookups, a position past every commit that they have seen.
    pub fn lookups_saw(&self) -> Option<Lsn> {
        (self.hops() > 0 && !self.needs_repair()).then(|| self.rereads.furthest())
    }

    /// Call it when every change up to `stream` has been queued.
    pub fn prove_lookups(&mut self, stream: Point) {
        if let Some(saw) = self.lookups_saw() {
            let applied = self.applied(stream);
            self.lookups.advance(applied, saw, self.hops());
            self.rereads.forget_recent(self.lookups.proved(applied, Some(saw)).lsn);
        }
    }

    /// A sweep has one more: it misses a row whose moment has passed, and has been changed since.
    fn hops(&self) -> usize {
        self.plan().map_or(0, |plan| plan.hops().max(plan.sweep.as_ref().map_or(0, |sweep| sweep.hops + 1)))
    }

    /// If only its timer shows it some changes: the longest that one refresh should end after the one before.
    fn refresh_cycle(&self) -> Option<Duration> {
        let timer = self.options.timer.filter(|_| self.plan().is_some_and(|plan| !plan.unobserved.is_empty()))?;
        Some(timer.max(self.syncs.took * 3).max(self.options.min_refresh) + self.syncs.took + DEFAULT_MAX_STALENESS)
    }

    pub fn is_overdue(&self, now: Now) -> bool {
        let is_late = |cycle: Duration| now.unix - self.record.synced_at > cycle.as_micros() as i64;
        self.refresh_cycle().is_some_and(is_late) && !self.needs_repair()
    }

    /// Unless `max_staleness_ms` is set, a cache on a timer is fresh for as long as it is `live`: until its refresh is
    /// overdue, or walcache has not `followed` the stream for a while.
    fn fresh_until(&self, shows: Point, followed: Point) -> i64 {
        let after = |time: i64, staleness: Duration| time + staleness.as_micros() as i64;
        match (self.options.max_staleness, self.refresh_cycle()) {
            (None, Some(cycle)) => {
                after(self.record.synced_at, cycle).min(after(followed.as_of, DEFAULT_MAX_STALENESS))
            }
            (staleness, _) => after(shows.as_of, staleness.unwrap_or(DEFAULT_MAX_STALENESS)),
        }
    }

    /// If its rows have a TTL, how far it may fall behind before they are left to expire.
    pub fn ttl_patience(&self) -> Option<Duration> {
        let patience = self.options.max_staleness.unwrap_or_default().max(DEFAULT_MAX_STALENESS);
        self.space.model.as_ref()?.ttl_seconds.map(|_| patience)
    }
}
