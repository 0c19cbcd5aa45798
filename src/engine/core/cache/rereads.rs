//! Leaves changes to a re-read, or to a sync where they are too many, and says when a re-read may start.

use std::sync::Arc;

use super::Cache;
use super::sync_queue::Cause;
use crate::engine::core::job::Target;
use crate::plan::top::Ranking;
use crate::position::Point;
use crate::store::Op;

impl Cache {
    pub fn queue(&mut self, target: Target<'_>, since: Point) {
        let is_wanted = match (target, &self.present) {
            (Target::Id(id), _) => self.note_changed(id),
            // A read that is under way has yet to say what lies beneath its ids.
            (Target::Beneath(row), Some(present)) => {
                self.rereads.job().is_some() || present.resting_on(row).next().is_some()
            }
            _ => true,
        };
        if is_wanted {
            self.queue_wanted(target, since);
        }
    }

    /// Unlike [`Self::queue`] it takes `target` for no change, so it invalidates nothing.
    pub(super) fn queue_wanted(&mut self, target: Target<'_>, since: Point) {
        if !self.syncs.cover(since) {
            self.rereads.add(target, since);
            if self.rereads.is_too_much() {
                self.fall_back_to_sync(since);
            }
        }
    }

    /// A direct cache cannot tell what a change makes of a row.
    pub fn leave_to_reread(&mut self, id: &[u8], since: Point) {
        // A version that is pending, or that an earlier piece has written, may be from the middle of this transaction.
        let is_pending = self.pending.rows.get(id).is_some_and(|row| row.op != Op::Offer);
        if is_pending {
            self.invalidate_pending(Some(id));
            self.pending.withdraw(id);
        }
        self.queue(Target::Id(id), if is_pending || self.record.in_pieces { since.at_no_commit() } else { since });
    }

    /// Whether there is work for a re-read, and none is running.
    pub fn is_reread_due(&self) -> bool {
        self.rereads.job().is_none() && (self.rereads.since().is_some() || self.misses.are_waiting())
    }

    /// Whether a re-read may start. One of a top N goes from a ranking to the next, and a sync brings its own.
    pub fn can_reread(&self) -> bool {
        !self.keeps_rows_of_old_query()
            && self.plan().is_some_and(|plan| plan.top.is_none() || !self.syncs.is_reading())
    }

    /// Unless Redis lacks changes that only a sync will bring.
    pub fn current_ranking(&self) -> Option<Arc<Ranking>> {
        self.ranking.clone().filter(|_| self.syncs.cause() <= Some(Cause::Timer))
    }

    pub(super) fn fall_back_to_sync(&mut self, since: Point) {
        self.syncs.request(Cause::Backlog, Some(since));
        if let Some(since) = self.rereads.abandon() {
            self.syncs.request(Cause::Backlog, Some(since));
        }
    }
}
