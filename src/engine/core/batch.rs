//! A batch's way to Redis.
//!
//! No timer decides when to write. A batch is cut as soon as Redis is free, so a lone change waits for nothing and
//! batches grow with the load. While one is in flight the next is built, up to a limit that stops the reading.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Core;
use super::fetch::Fetching;
use super::job::Job;
use super::load::Load;
use super::parcels::Lane;
use super::progress::PendingCommit;
use super::protocol::{Effect, Intake};
use super::waiters::Released;
use crate::error::{Error, Result};
use crate::observe::{Activity, Deed, StoredBatch};
use crate::position::Point;
use crate::store::{Batch, CacheId, Commit, Milestone, Outcome};

/// How long a batch waits for its re-reads, so that they land in the same `EXEC` as their cause.
const GRACE: Duration = Duration::from_millis(50);

pub(super) enum BatchPhase {
    Building,
    Fetching(Fetching),
    AwaitingRereads {
        jobs: Vec<Job>,
        until: Duration,
    },
    /// It is on its way, and the next is being built.
    Storing(Receipt),
}

/// A reason for a batch, other than a change.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Chore {
    Checkpoint,
    Housekeeping,
}

/// What becomes true once a batch is in Redis.
pub(super) struct Receipt {
    point: Point,
    cut_at: Duration,
    oldest_commit: Option<PendingCommit>,
    /// For each change, when the oldest commit was made that its cache still lacks.
    lacks_since: Vec<Option<i64>>,
    deeds: Vec<(CacheId, Deed)>,
    released: Released,
}

impl Core {
    pub fn intake(&self) -> Intake {
        let can_cut = self.progress.can_cut();
        let prompt = can_cut && self.parcels.has_room(Lane::Prompt);
        match self.phase {
            BatchPhase::Fetching(_) => Intake::default(),
            BatchPhase::AwaitingRereads { .. } => Intake { prompt, ..Intake::default() },
            BatchPhase::Building | BatchPhase::Storing(_) => Intake {
                stream: !self.is_full() && (self.stop_by.is_none() || !can_cut),
                prompt,
                bulk: can_cut && self.parcels.has_room(Lane::Bulk),
            },
        }
    }

    /// Whether the stream must wait for a fetch or for the next batch.
    pub fn is_full(&self) -> bool {
        self.load.must_fill_holes() || self.is_due_to_close() && self.progress.can_cut()
    }

    fn is_due_to_close(&self) -> bool {
        self.load.has_had_its_share() || self.parcels.is_starved() || self.progress.awaits_room()
    }

    /// Call it when the caches or Redis's memory have changed.
    pub(super) fn size_batch(&mut self) {
        self.load.set_room(self.memory.exec_size(self.settings.max_exec_size), self.caches.all.len());
    }

    /// When to poll again if no input comes, on the monotonic clock.
    pub fn wake_at(&self) -> Option<Duration> {
        let grace = if let BatchPhase::AwaitingRereads { until, .. } = self.phase { Some(until) } else { None };
        grace.into_iter().chain(self.query_budget.wake_at()).chain(self.server_clock.wake_at()).min()
    }

    /// The oldest commit that has reached a cache and not yet Redis, with its time on our clock.
    pub fn oldest_unstored(&self) -> Option<Commit> {
        let in_flight = if let BatchPhase::Storing(receipt) = &self.phase { receipt.oldest_commit } else { None };
        let oldest = in_flight.or(self.progress.oldest_pending())?;
        Some(Commit { lsn: oldest.commit_lsn, at: oldest.before.as_of })
    }

    pub(super) fn advance_batch(&mut self) {
        if matches!(self.phase, BatchPhase::AwaitingRereads { .. }) {
            self.take_parcels();
        }
        match &mut self.phase {
            BatchPhase::Building => self.close_batch_if_due(),
            BatchPhase::AwaitingRereads { jobs, until } => {
                jobs.retain(|job| self.caches.running(job).is_some());
                let is_full = self.load.has_had_its_share() || !self.parcels.is_empty();
                if jobs.is_empty() || is_full || self.now.monotonic >= *until {
                    // What came meanwhile may need jobs of its own.
                    self.launch_jobs();
                    self.cut();
                }
            }
            BatchPhase::Fetching(_) | BatchPhase::Storing(_) => {}
        }
    }

    fn close_batch_if_due(&mut self) {
        self.mark_for_waiters();
        let has_news = self.has_news();
        if self.stop_by.is_some_and(|deadline| self.now.monotonic > deadline || !has_news && self.is_at_rest()) {
            self.effects.push_back(Effect::Exit);
        } else if !has_news || !self.progress.can_cut() {
            if self.load.must_fill_holes() {
                self.fetch_holes();
            }
        } else if !self.fetch_prior_values() {
            self.forget_surplus();
            self.take_parcels();
            let jobs = self.launch_jobs();
            if jobs.is_empty() || self.is_due_to_close() {
                self.cut();
            } else {
                self.phase = BatchPhase::AwaitingRereads { jobs, until: self.now.monotonic + GRACE };
            }
        }
    }

    /// Whether there is anything to write, or anyone waiting for a write.
    fn has_news(&self) -> bool {
        !self.caches.dirty.is_empty()
            || !self.parcels.is_empty()
            || self.is_full()
            || self.chore.is_some()
            || self.new_refusals.is_some()
            || self.waiters.any_passed(self.progress.point(), &self.caches, self.now)
    }

    /// Whether stopping now would leave the next start nothing to sync that a moment's work could finish.
    fn is_at_rest(&self) -> bool {
        !self.caches.all.values().any(|cache| cache.lacks_since().is_some() && cache.is_trusted())
    }

    fn cut(&mut self) {
        debug_assert!(self.progress.can_cut(), "a batch ends at a commit, unless it cannot hold the transaction");
        debug_assert!(self.caches.agree_with_link_maps(), "every cache has heard what became of its link maps");
        self.progress.keep_to(self.now.unix);
        let (checkpoint, point, now) = (self.progress.cut(), self.progress.point(), self.now);
        let housekeeping = self.chore.take() == Some(Chore::Housekeeping);
        let (mut changes, mut lacks_since, mut leases) = (Vec::new(), Vec::new(), Vec::new());
        let released = self.waiters.take_passed(point, &self.caches, now);
        // Whoever has waited for a cache reads its freshness key next. As a part of the batch, it has its index checked too.
        let awaited = BTreeSet::from_iter(released.named().filter_map(|id| self.caches.all.get_index_of(id)));
        for &position in &awaited {
            self.caches.edit(position);
        }
        for position in self.caches.dirty.drain(..) {
            let cache = &mut self.caches.all[position];
            let change = cache.cut(point, now);
            if !housekeeping {
                leases.extend(cache.cut_lease(point, now, change.record.is_some() || awaited.contains(&position)));
            }
            changes.push(change);
            lacks_since.push(cache.oldest_missing_commit());
        }
        // The stream alone can prove a cache's lookups, and a `wait` that passes must not be the only one to know.
        if housekeeping || released.has_waits() {
            leases.extend(self.caches.all.values_mut().filter_map(|cache| cache.cut_lease(point, now, housekeeping)));
        }
        let (weight, spare) = (self.load.weight, self.load.room_left());
        self.load = Load { room: self.load.room, ..Load::default() };
        self.phase = BatchPhase::Storing(Receipt {
            point,
            cut_at: now.monotonic,
            oldest_commit: self.progress.take_oldest_pending(),
            lacks_since,
            deeds: std::mem::take(&mut self.deeds),
            released,
        });
        let refusals = self.new_refusals.take();
        self.effects.push_back(Effect::Commit(Batch {
            checkpoint,
            changes,
            leases,
            refusals,
            housekeeping,
            weight,
            spare,
        }));
    }

    pub(super) fn on_stored(&mut self, batch: Batch, mut outcome: Outcome) -> Result<()> {
        let BatchPhase::Storing(receipt) = std::mem::replace(&mut self.phase, BatchPhase::Building) else {
            return Err(Error::session("Redis has confirmed a batch that was not sent"));
        };
        let Receipt { point, cut_at, oldest_commit, lacks_since, deeds, released } = receipt;
        self.stored = point;

        let mut dropped = Vec::new();
        for change in &batch.changes {
            match (&change.milestone, self.caches.all.get_index_of(&change.space.id)) {
                (Some(Milestone::Synced { .. }), Some(position)) => self.on_sync_landed(position),
                (Some(Milestone::Dropped), _) => dropped.push(&change.space.id),
                _ => {}
            }
        }
        for id in &outcome.damaged {
            let is_registered = |&position: &usize| !self.caches.all[position].life.is_leaving();
            if let Some(position) = self.caches.all.get_index_of(id).filter(is_registered) {
                self.caches.edit(position).on_damage();
            }
        }
        self.on_lost(std::mem::take(&mut outcome.lost));
        for (change, count) in batch.changes.iter().zip(&mut outcome.counts) {
            if let Some(cache) = self.caches.all.get_mut(&change.space.id) {
                // The list of an on-demand cache also has the ids without a row.
                if let Some(present) = &cache.present {
                    *count = present.rows();
                }
                cache.rows = Some(*count);
            }
        }
        if !dropped.is_empty() {
            self.forget(&dropped);
        }

        self.memory.on_stored(&batch, outcome.memory, self.now.monotonic);
        self.stop_what_does_not_fit();
        // Misses can bring more between two ticks than one batch can forget.
        if batch.changes.iter().any(|change| !change.listed.is_empty()) {
            self.watch_present_rows();
        }

        let is_damaged = !outcome.damaged.is_empty();
        let (took, oldest_commit) = (self.now.monotonic - cut_at, oldest_commit.map(|oldest| oldest.before.as_of));
        let activity = Activity { took, oldest_commit, deeds };
        let awaited = batch.housekeeping.then(|| self.awaited());
        let stored = StoredBatch { batch, outcome, point, lacks_since, activity, awaited };
        // Whoever gets a reply may look at the status next.
        self.effects.push_back(Effect::Observe(Box::new(stored)));
        self.release(released, is_damaged);
        Ok(())
    }

    fn on_sync_landed(&mut self, position: usize) {
        let cache = &mut self.caches.all[position];
        cache.syncs.land();
        // Its next sync, or those of the caches that rely on it, may have been waiting for this.
        if cache.syncs.cause().is_some() || cache.space.id.is_link_map() {
            self.caches.edit(position);
        }
    }
}
