//! What the passing of time calls for: refreshes, audits, retries, leases and the checkpoint.

use std::time::Duration;

use pgwire_replication::Lsn;

use super::Core;
use super::batch::Chore;
use super::cache::Cache;
use super::cache::sync_queue::Cause;
use super::protocol::Effect;
use crate::postgres::control::ServerSample;

impl Core {
    pub(super) fn on_sample(&mut self, sample: &ServerSample) {
        self.progress.on_sample(sample);
        self.set_server_clock(sample);
        self.routes.forget_seen(&sample.snapshot);
        for cache in self.caches.all.values_mut() {
            cache.rereads.forget_passed(self.progress.checkpoint.lsn);
        }
        self.mark_if_lookups_saw_past(sample.flushed);
        self.chore = Some(Chore::Housekeeping);
    }

    /// A lookup's position may lie in WAL that nothing else will flush soon, and the stream must get past it.
    pub(super) fn mark_if_lookups_saw_past(&mut self, position: Lsn) {
        let furthest = self.caches.all.values().filter_map(Cache::lookups_saw).max();
        if let Some(furthest) = furthest.filter(|&furthest| furthest > position.max(self.marked)) {
            self.marked = furthest;
            self.effects.push_back(Effect::Mark);
        }
    }

    pub(super) fn on_tick(&mut self) {
        let (now, point) = (self.now, self.progress.point());
        // A clock that has stepped back must not put a timer off.
        let has_passed = |time: Duration, since: i64| u128::from(now.unix.abs_diff(since)) >= time.as_micros();

        let is_refresh_due = |cache: &Cache| {
            let is_idle = cache.plan().is_some() && !cache.syncs.is_refresh_coming();
            is_idle && cache.options.timer.is_some_and(|timer| has_passed(timer, cache.record.synced_at))
        };
        self.caches.edit_where(is_refresh_due, |cache| cache.syncs.request(Cause::Timer, None));
        self.caches.edit_where(|cache| cache.is_overdue(now) && !cache.record.behind, |_| ());
        for position in 0..self.caches.all.len() {
            let cache = &self.caches.all[position];
            if cache.shortage.is_some() && cache.syncs.due().is_some() && !self.awaits_memory(cache) {
                self.caches.edit(position);
            }
        }
        self.caches.edit_where(
            |cache| cache.should_retry_unreadable(now),
            |cache| cache.retry_unreadable(point, now, &mut self.random),
        );

        self.watch_present_rows();

        if let Some(interval) = self.settings.audit_interval {
            let is_audit_due = |cache: &Cache, interval| {
                let is_coming = cache.plan().is_none() || cache.syncs.will_seek_strays();
                !is_coming && cache.record.audited_at.is_some_and(|last| has_passed(interval, last))
            };
            if self.caches.all.values().any(|cache| is_audit_due(cache, interval)) {
                // Those that are nearly due join in, and share the walk through the key space.
                let nearly = interval.mul_f32(0.9);
                self.caches
                    .edit_where(|cache| is_audit_due(cache, nearly), |cache| cache.syncs.request(Cause::Audit, None));
            }
        }

        if point.lsn > self.stored.lsn {
            self.chore = self.chore.max(Some(Chore::Checkpoint));
        }
    }
}
