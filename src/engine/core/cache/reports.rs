//! What a cache makes of the reports of its re-reads and full syncs.

use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;

use super::Cache;
use super::changed_since_snapshot::ChangedSinceSnapshot;
use super::sync_queue::Cause;
use crate::collect::DeadIds;
use crate::engine::core::job::{MAX_UNREADABLE, Seen, Synced, Target, Targets, Traced};
use crate::engine::core::protocol::Caller;
use crate::error::{Error, Result, Scope};
use crate::plan::{Lookup, Mode};
use crate::position::{Now, Point};
use crate::postgres::read::Moment;
use crate::store::{Milestone, Row};

/// Whether the same query may well succeed a moment later.
fn is_transient(error: &Error) -> bool {
    matches!(error.scope, Scope::Busy | Scope::Session)
}

impl Cache {
    pub fn take_reread_rows<'a>(&mut self, rows: impl Iterator<Item = Row<'a>>, seen: Seen, now: Now) {
        self.note_instants(seen.instants);
        // Until the re-read has ended, Redis is between two rankings.
        self.ranking = None;
        for row in rows {
            if self.record.mode == Some(Mode::Direct) {
                self.rereads.note_ahead(row.id, seen.lsn);
            }
            self.syncs.note_reread(row.id);
            let beneath = self.admit_if_asked(row.id, now);
            self.put_resting_on(row, beneath);
        }
    }

    /// Gives the replies that are due once the rows of the re-read that has ended are in Redis.
    pub fn answer_misses(&mut self, outcome: &Result<Traced>) -> Vec<(Caller, Result<()>)> {
        self.beneath.clear();
        let answer = match outcome {
            Ok(Traced::All { .. }) => Ok(()),
            Err(error) if !is_transient(error) => Err(Error::cache(error.clone().raised_by_rows())),
            Ok(Traced::TooMany) if self.rereads.running_since().is_none() => Err(Error::cache("too many rows fail")),
            // The next re-read takes them.
            _ => return Vec::new(),
        };
        self.misses.finish().into_iter().map(|caller| (caller, answer.clone())).collect()
    }

    /// `server_time` is `now` on Postgres's clock.
    pub fn end_reread(&mut self, outcome: Result<Traced>, took: Duration, now: Now, server_time: i64) {
        self.rereads.note_end(took, outcome.is_err(), now.monotonic);
        self.obstacle = outcome.as_ref().err().filter(|error| is_transient(error)).map(Error::awaited);
        match outcome {
            Ok(Traced::All { lookups_saw, instants, ranking }) => {
                self.ranking = ranking.map(Arc::new);
                let has_swept = self.finish_reread(lookups_saw);
                return self.take_instants(instants, has_swept, server_time, now);
            }
            Err(error) if is_transient(&error) => {
                tracing::debug!(cache = %self.space.id, %error, "the re-read will be tried again");
                return self.rereads.restart();
            }
            // If the query itself is at fault, the sync will say so.
            Err(error) => {
                tracing::warn!(cache = %self.space.id, "a re-read failed: {}", error.to_string().escape_debug())
            }
            Ok(Traced::TooMany) => {}
        }
        match self.rereads.running_since() {
            Some(since) => self.fall_back_to_sync(since),
            // Misses that fail leave nothing stale.
            None => self.rereads.restart(),
        }
    }

    /// Says whether it was a sweep.
    fn finish_reread(&mut self, lookups_saw: Lsn) -> bool {
        let plan = self.plan().cloned();
        let any_lookup = |targets: &Targets, test: fn(&Lookup) -> bool| {
            plan.iter().any(|plan| targets.links.keys().any(|&at| plan.lookups.get(at).is_some_and(test)))
        };
        let targets = self.rereads.finish(lookups_saw, |targets| any_lookup(targets, |it| !it.recent.is_empty()));
        if targets.as_ref().is_some_and(|targets| any_lookup(targets, |lookup| lookup.is_recursive)) {
            self.lookups.note_recursion();
        }
        targets.is_some_and(|targets| targets.sweeps)
    }

    /// How long a sync for `cause` must wait before it starts.
    pub fn rest_before(&self, cause: Cause, now: Now) -> Duration {
        self.syncs.rest(cause, self.ttl_patience(), now.monotonic).max(self.rest_asked_for(cause, now))
    }

    /// What is left of `min_refresh_seconds`.
    fn rest_asked_for(&self, cause: Cause, now: Now) -> Duration {
        // A clock that has stepped back must not put it off.
        let since_last = Duration::from_micros(now.unix.abs_diff(self.record.synced_at));
        if cause.is_repair() { Duration::ZERO } else { self.options.min_refresh.saturating_sub(since_last) }
    }

    pub fn is_resting_as_asked(&self, now: Now) -> bool {
        self.syncs.cause().is_some_and(|cause| !self.rest_asked_for(cause, now).is_zero())
    }

    /// The sync is about to take its snapshot. Gives what it must do about the dead letters.
    pub fn begin_sync(&mut self, now: Now, seed: u64) -> DeadIds {
        // A repair's snapshot sees the changes that await a re-read, which may be waiting for the budget.
        if self.syncs.running().is_some_and(|request| request.cause.is_repair())
            && let Some(since) = self.rereads.abandon()
        {
            self.syncs.cover(since);
        }
        // Restart the running re-read: its older rows would mask the sync's.
        self.rereads.restart();
        self.ranking = None;
        // Nobody relies on the rows until it has replaced them all, and the span may have been too long to sweep.
        self.record.read_between.take_if(|_| self.syncs.running().is_some_and(|it| !it.cause.is_routine()));
        let mut dead = self.dead_letters.by_kind();
        let tries_unreadable = self.syncs.begin(ChangedSinceSnapshot::new(seed), now.unix, !dead.unreadable.is_empty());
        // Only a re-read could find out that a row which is left out has healed.
        if tries_unreadable || self.plan().is_some_and(|plan| plan.reread.is_none()) {
            dead.others.append(&mut dead.unreadable);
        }
        dead
    }

    pub fn take_snapshot(&mut self, moment: Moment) {
        // Restart the running re-read: its rows could land after the sync's, and be older.
        self.rereads.restart();
        self.obstacle = None;
        self.rereads.note_snapshot(moment.lsn);
        self.note_sync_instant(moment.at);
        self.syncs.set_snapshot(moment.snapshot);
    }

    /// Call it after the sync's last rows. `room` is what a batch may weigh.
    pub fn finish_sync(&mut self, synced: Synced, room: usize, now: Now) {
        let most_bytes = self.snapshot_event_weight(synced.bytes, room);
        let Some((request, snapshot_at)) = self.syncs.finish() else { return };
        let cause = request.cause;
        self.ranking = synced.ranking.map(Arc::new);
        self.pending.milestone = Some(Milestone::Synced { announce: cause.is_repair(), most_bytes });
        self.pending.rows_weight += most_bytes;
        self.set_error(None);
        let record = &mut self.record;
        (record.filled, record.skipped, record.missing_memory, self.shortage) = (true, synced.skipped, None, None);
        (record.snapshot_at, record.synced_at) = (Some(snapshot_at), now.unix);
        if request.seeks_strays {
            record.audited_at = Some(now.unix);
        }
        (record.full_syncs, record.sync_micros) = (record.full_syncs + 1, Some(self.syncs.took.as_micros() as u64));
        let (cache, rows, took) = (&self.space.id, synced.count, self.syncs.took);
        if cause.is_routine() {
            tracing::debug!(%cache, rows, ?took, cause = cause.name(), "synced");
        } else {
            tracing::info!(%cache, rows, ?took, cause = cause.name(), "synced");
        }
    }

    /// A sync has failed, or the rows cannot be kept without one.
    pub fn fail_sync(&mut self, error: &Error) {
        if error.scope == Scope::Row && self.syncs.retry_without_unreadable() {
            return;
        }
        self.syncs.fail();
        self.obstacle = is_transient(error).then(|| error.awaited());
        if is_transient(error) {
            if self.syncs.cause() > Some(Cause::Audit) {
                self.syncs.request(Cause::Backlog, None);
            }
            if self.syncs.failures.is_power_of_two() {
                tracing::info!(cache = %self.space.id, %error, "the sync will be tried again");
            }
        } else {
            self.rereads.abandon();
            self.syncs.request(Cause::Plan, None);
            self.set_error(Some(&error.clone().raised_by_rows().to_string()));
        }
    }

    pub fn should_retry_unreadable(&self, now: Now) -> bool {
        let rest = (self.rereads.took * 20).max(Duration::from_secs(2));
        !self.dead_letters.is_empty()
            && self.plan().is_some()
            && self.follows_stream()
            && now.monotonic > self.dead_letters.retried_at + rest
    }

    /// Reads again some rows whose re-read failed. The data at fault may be another row's, so their own next change
    /// is not the only thing that can heal them.
    pub fn retry_unreadable(&mut self, stream: Point, now: Now, random: &mut fastrand::Rng) {
        self.dead_letters.retried_at = now.monotonic;
        // More would be left to a sync, which leaves them out.
        let most = self.rereads.room().min(MAX_UNREADABLE / 2);
        for id in random.choose_multiple(self.dead_letters.by_kind().unreadable, most) {
            if self.wants(&id) {
                self.queue_wanted(Target::Id(&id), stream);
            }
        }
    }
}
