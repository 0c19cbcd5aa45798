//! Starts the re-reads, full syncs and removals that the caches need, and dismisses those that they no longer do.

use std::time::Duration;

use pgwire_replication::Lsn;

use super::Core;
use super::cache::sync_queue::Cause;
use super::cache::{Cache, Life, LinkTrust};
use super::job::{Job, MustSee, RereadOrder, SyncOrder, SyncStep};
use super::protocol::Effect;
use super::query_budget::{Account, Claim};
use crate::plan::{Mode, fingerprint};
use crate::postgres::control::Writers;

impl Core {
    /// Looks at the caches that have changed. Gives the re-reads that it has started and that are likely to be quick.
    pub(super) fn launch_jobs(&mut self) -> Vec<Job> {
        self.queue_sweeps();
        self.caches.follow_link_maps(self.progress.batch_start());
        let (mut quick, mut some_leave) = (Vec::new(), false);
        for at in 0..self.caches.dirty.len() {
            let position = self.caches.dirty[at];
            let cache = &mut self.caches.all[position];
            cache.prove_lookups(self.progress.point());
            some_leave |= matches!(cache.life, Life::Leaving);
            for number in [cache.rereads.take_dismissed(), cache.syncs.take_dismissed()].into_iter().flatten() {
                self.waiters.forget_job(number);
                self.query_budget.forget_job(number);
                self.effects.push_back(Effect::Dismiss(Job { cache: cache.space.id.clone(), number }));
            }
            self.review_misses(position);
            self.start_sync(position);
            let started = self.start_reread(position);
            // The stream does not wait for misses.
            let rereads = &self.caches.all[position].rereads;
            quick.extend(started.filter(|_| rereads.is_quick() && rereads.running_since().is_some()));
        }
        self.query_budget.withdraw_grants();
        if some_leave {
            self.start_removal();
        }
        quick
    }

    fn next_job(&mut self, position: usize) -> Job {
        self.last_job += 1;
        Job { cache: self.caches.all[position].space.id.clone(), number: self.last_job }
    }

    pub(super) fn start_reread(&mut self, position: usize) -> Option<Job> {
        let cache = &self.caches.all[position];
        let plan = cache.plan().filter(|_| cache.is_reread_due() && cache.can_reread())?.clone();
        let (account, expected, now) =
            (Account::Rereads(cache.space.id.clone()), cache.rereads.took, self.now.monotonic);
        if !self.query_budget.admit(Claim { account: account.clone(), expected, job: None }, now) {
            return None;
        }
        let job = self.next_job(position);
        let cache = &mut self.caches.all[position];
        self.query_budget.start(account, expected, job.number);
        let resting = cache.present.iter().flat_map(|it| cache.rereads.beneath().flat_map(|row| it.resting_on(row)));
        let asked = cache.misses.start(job.number, self.settings.demand.ids_per_read).iter().cloned();
        let more = resting.map(<[u8]>::to_vec).chain(asked).collect();
        self.effects.push_back(Effect::Reread(RereadOrder {
            job: job.clone(),
            plan_version: fingerprint((cache.record.fingerprint, cache.record.dependencies)),
            must_see: MustSee { up_to: self.progress.brought(), xids: self.routes.unseen(&plan) },
            awaits_commits: cache.present.is_some() && !cache.rereads.has_finished_one,
            delay: cache.rereads.delay(),
            expected: cache.rereads.took,
            targets: cache.rereads.start(job.number, more, self.progress.brought(), self.now.monotonic),
            recent: cache.rereads.recent(),
            ranking: cache.current_ranking(),
            may_run_whole: cache.options.min_refresh.is_zero(),
            read_between: cache.record.read_between,
            plan,
        }));
        Some(job)
    }

    fn start_sync(&mut self, position: usize) {
        let cache = &self.caches.all[position];
        let (Some(request), Some(plan), LinkTrust::Epoch(_)) =
            (cache.syncs.due(), cache.plan().cloned(), &cache.link_trust)
        else {
            return;
        };
        // Each sync restarts the running re-read, so frequent ones could keep it from ever ending.
        if request.cause.is_routine() && cache.rereads.is_retrying(cache.misses.are_waiting())
            || self.awaits_memory(cache)
        {
            return;
        }
        let job = self.next_job(position);
        let cache = &mut self.caches.all[position];
        let may_be_endless = plan.mode == Mode::Refresh && request.cause == Cause::Plan;
        let must_fit = cache.record.missing_memory.is_some();
        let is_settled = self.settled.get(&job.cache) == Some(&cache.record.fingerprint);
        let writers = if is_settled { Writers::Committing } else { Writers::All };
        let order = SyncOrder {
            job: job.clone(),
            space: cache.space.clone(),
            delay: cache.rest_before(request.cause, self.now),
            expected: if request.cause == Cause::Audit { Duration::MAX } else { cache.syncs.took },
            keeps_present: cache.keeps_present(request.cause),
            thorough: request.is_thorough,
            seeks_strays: request.seeks_strays,
            await_writers: cache.syncs.must_await_writers.then_some(writers),
            check_query_completes: may_be_endless || must_fit || cache.keeps_rows_of_old_query(),
            must_fit,
            is_budgeted: self.query_budget.is_limited() && cache.syncs.is_budgeted(request.cause),
            plan,
        };
        cache.syncs.start(job.number);
        self.effects.push_back(Effect::Sync(order));
    }

    /// Whether it is known not to fit in Redis.
    pub(super) fn awaits_memory(&self, cache: &Cache) -> bool {
        let now = self.now.monotonic;
        cache.shortage.is_some_and(|it| {
            now < it.measure_again_at && it.needs.is_none_or(|needs| self.memory.lack(needs).is_some())
        })
    }

    /// The sync has rested, and may connect as soon as the budget allows.
    pub(super) fn admit_sync(&mut self, position: usize, job: Job) {
        let (syncs, now) = (&self.caches.all[position].syncs, self.now.monotonic);
        if let Some(request) = syncs.running().filter(|request| syncs.is_budgeted(request.cause)) {
            let account =
                if request.cause == Cause::Audit { Account::Audits } else { Account::Refreshes(job.cache.clone()) };
            if !self
                .query_budget
                .admit(Claim { account: account.clone(), expected: syncs.took, job: Some(job.clone()) }, now)
            {
                return;
            }
            self.query_budget.start(account, syncs.took, job.number);
        }
        self.connect_sync(position, job);
    }

    /// Goes on with the queries that have waited for the budget.
    pub(super) fn admit_queries(&mut self) {
        for claim in self.query_budget.take_due(self.now.monotonic) {
            match (claim.job, claim.account) {
                (Some(job), _) => _ = self.caches.running(&job).map(|position| self.connect_sync(position, job)),
                (None, Account::Rereads(id)) => _ = self.caches.all.get_index_of(&id).map(|at| self.caches.edit(at)),
                (None, _) => {}
            }
        }
    }

    fn connect_sync(&mut self, position: usize, job: Job) {
        let connect = Effect::Proceed(job, SyncStep::Connect);
        let is_direct = self.caches.all[position].record.mode == Some(Mode::Direct);
        if is_direct && self.progress.checkpoint.lsn < self.progress.flushed {
            // Its snapshot would stay open, unused, for as long as the backlog lasts.
            self.waiters.hold(self.progress.flushed, connect);
        } else {
            self.effects.push_back(connect);
        }
    }

    /// All caches that are leaving share one walk through the key space.
    fn start_removal(&mut self) {
        if self.caches.all.values().any(|cache| matches!(cache.life, Life::Purging)) {
            return;
        }
        let mut spaces = Vec::new();
        let purge = |cache: &mut Cache| {
            cache.life = Life::Purging;
            spaces.push(cache.space.clone());
        };
        self.caches.edit_where(|cache| matches!(cache.life, Life::Leaving), purge);
        // Their records must say that they are incomplete before any key goes.
        self.waiters.hold(Lsn::ZERO, Effect::Remove(spaces));
    }
}
