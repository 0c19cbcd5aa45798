//! All caches, and the batch that is being built from them.

pub(super) mod barriers;
pub(super) mod deeds;
pub(super) mod install;
pub(super) mod progress;
pub(super) mod route;
pub(super) mod settle;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use self::barriers::{Answers, Barriers};
use self::progress::Progress;
use self::route::Routes;
use super::cache::reread_queue;
use super::cache::sync_queue;
use super::cache::sync_queue::Cause;
use super::cache::{Cache, Tenure};
use super::context::{Context, Event, Job, RereadReport, SyncReport};
use super::jobs::removal;
use super::jobs::reread::Reread;
use super::jobs::sync::Sync;
use super::planning::wanted::Plans;
use crate::error::{Error, Result, Scope};
use crate::observe::{Activity, Deed};
use crate::plan::unknown_cache;
use crate::position::{Point, now_micros};
use crate::postgres::control::Pulse;
use crate::store::{Batch, CacheId, Milestone, Outcome, Refusals};

/// The caches, with a list of those that the next batch must look at.
#[derive(Default)]
pub(super) struct Caches {
    pub all: IndexMap<CacheId, Cache>,
    pub dirty: Vec<usize>,
}

impl Caches {
    /// The cache at `position`, for changing it.
    pub fn edit(&mut self, position: usize) -> &mut Cache {
        let cache = &mut self.all[position];
        if !std::mem::replace(&mut cache.dirty, true) {
            self.dirty.push(position);
        }
        cache
    }

    pub fn edit_where(&mut self, wanted: impl Fn(&Cache) -> bool, mut change: impl FnMut(&mut Cache)) {
        for position in 0..self.all.len() {
            if wanted(&self.all[position]) {
                change(self.edit(position));
            }
        }
    }
}

/// Roughly how much each source has put into the batch. Each has its own allowance, so none starves another.
#[derive(Default)]
pub(super) struct Load {
    pub stream: usize,
    pub rereads: usize,
    pub syncs: usize,
    pub holes: usize,
}

pub(super) struct Mirror {
    pub context: Arc<Context>,
    pub caches: Caches,
    pub routes: Routes,
    pub progress: Progress,
    pub load: Load,
    /// The latest plans, kept while some must wait for a removal to free their name.
    pub deferred: Option<Plans>,
    pub refusals: Option<Refusals>,
    /// For each link map, the caches and sources that rely on it.
    pub dependents: HashMap<usize, Vec<(usize, usize)>>,
    pub barriers: Barriers,
    pub deeds: Vec<(CacheId, Deed)>,
    removal: Option<AbortOnDropHandle<()>>,
    jobs: u64,
}

/// What must happen once a batch is in Redis.
pub(super) struct Receipt {
    pub point: Point,
    /// For each change, since when its cache has work outstanding.
    pub since: Vec<Option<Point>>,
    activity: Activity,
    answers: Answers,
}

impl Mirror {
    pub fn new(context: Arc<Context>, caches: impl Iterator<Item = Cache>, progress: Progress) -> Self {
        let mut caches =
            Caches { all: caches.map(|cache| (cache.space.id.clone(), cache)).collect(), dirty: Vec::new() };
        caches.edit_where(|_| true, |_| ());
        let (routes, load, deferred, refusals, dependents, barriers, deeds, removal, jobs) = Default::default();
        Self { context, caches, routes, progress, load, deferred, refusals, dependents, barriers, deeds, removal, jobs }
    }

    pub fn on_event(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Plans(plans) => self.install(plans),
            Event::Await(barrier) => self.barriers.add(barrier),
            Event::ResetSlot(reply) => {
                _ = reply.send(());
                return Err(Error::new(Scope::Slot, "a new slot was asked for"));
            }
            Event::Reread(job, report) => {
                if let Some(position) = self.running(&job, |cache| Some(cache.rereads.running.as_ref()?.number)) {
                    self.load.rereads += if let RereadReport::Rows(rows, _) = &report { rows.weight() } else { 0 };
                    self.note_reread(position, &report);
                    self.caches.edit(position).on_reread(report);
                }
            }
            Event::Sync(job, report) => {
                let Some(position) = self.running(&job, |cache| Some(cache.syncs.running.as_ref()?.number)) else {
                    return Ok(());
                };
                let ended = matches!(report, SyncReport::Ended(..));
                self.load.syncs += match &report {
                    SyncReport::Rows(rows) => rows.weight(),
                    SyncReport::Misfits(misfits) => misfits.len() * 256,
                    SyncReport::Ended(Ok(synced), _) => synced.last_rows.weight(),
                    SyncReport::Ended(Err(_), _) => {
                        self.context.replan.notify_one();
                        0
                    }
                    _ => 0,
                };
                self.note_sync(position, &report);
                self.caches.edit(position).on_sync(report, |plan| self.routes.unseen(plan), self.progress.point());
                if ended {
                    self.dependents
                        .get(&position)
                        .into_iter()
                        .flatten()
                        .for_each(|&(cache, _)| _ = self.caches.edit(cache));
                }
            }
            Event::Purged(purged) => {
                self.removal = None;
                for (id, keys) in purged? {
                    let Some(position) = self.caches.all.get_index_of(&id) else { continue };
                    let cache = self.caches.edit(position);
                    (cache.tenure, cache.pending.milestone) = (Tenure::Purged, Some(Milestone::Dropped { keys }));
                }
            }
            Event::ForceSync(name, reply) => {
                let named = |cache: &Cache| {
                    cache.space.id.name().is_some_and(|own| name.as_ref().is_none_or(|name| name == own))
                };
                let unknown = name.as_ref().filter(|_| !self.caches.all.values().any(named));
                _ =
                    reply.send(unknown.map_or(Ok(()), |name| {
                        Err(unknown_cache(name, self.caches.all.keys().filter_map(CacheId::name)))
                    }));
                self.caches.edit_where(named, |cache| cache.syncs.request(Cause::Request, Some(Point::BEGINNING)));
            }
        }
        Ok(())
    }

    /// The position of the job's cache, if the job is the one that it is running.
    fn running(&self, job: &Job, number: impl Fn(&Cache) -> Option<u64>) -> Option<usize> {
        self.caches
            .all
            .get_full(&job.cache)
            .filter(|(_, _, cache)| number(cache) == Some(job.number))
            .map(|found| found.0)
    }

    /// Wants a full sync. A link map that went wrong may have misled those that rely on it, so they get one too.
    pub fn distrust(&mut self, position: usize, cause: Cause, since: Point) {
        self.caches.edit(position).syncs.request(cause, Some(since));
        for &(dependent, _) in self.dependents.get(&position).into_iter().flatten() {
            self.caches.edit(dependent).fall_back_to_sync(since);
        }
    }

    pub fn on_pulse(&mut self, pulse: &Pulse) {
        self.progress.on_pulse(pulse);
        self.routes.forget_seen(&pulse.snapshot);
        let position = self.progress.checkpoint.lsn;
        self.caches.all.values_mut().for_each(|cache| cache.rereads.forget_passed(position));
    }

    pub fn run_timers(&mut self) {
        let now = now_micros();
        let due = |cache: &Cache, every: Option<Duration>| {
            let idle = cache.plan.is_some() && cache.syncs.pending().is_none();
            idle && every.is_some_and(|every| now.abs_diff(cache.record.synced_at) >= every.as_micros() as u64)
        };
        self.caches
            .edit_where(|cache| due(cache, cache.refresh_every), |cache| cache.syncs.request(Cause::Timer, None));
        let now_point = self.progress.point();
        self.caches.edit_where(Cache::should_retry_unreadable, |cache| cache.retry_unreadable(now_point));
        let audit = self.context.config.audit_interval;
        if self.caches.all.values().any(|cache| due(cache, audit)) {
            // Those that are nearly due join in, and share the walk through the key space.
            let nearly = audit.map(|every| every.mul_f32(0.9));
            self.caches.edit_where(|cache| due(cache, nearly), |cache| cache.syncs.request(Cause::Audit, None));
        }
    }

    /// Whether there is anything to write, or anyone waiting for a write.
    pub fn has_news(&self) -> bool {
        let position = self.progress.checkpoint.lsn;
        !self.caches.dirty.is_empty() || self.refusals.is_some() || self.barriers.any_passed(position, &self.caches)
    }

    /// Starts what the changed caches need. Gives the re-reads that are likely to be quick.
    pub fn start_jobs(&mut self) -> Vec<Job> {
        let mut quick = Vec::new();
        for at in 0..self.caches.dirty.len() {
            let position = self.caches.dirty[at];
            self.start_sync(position);
            quick.extend(self.start_reread(position).filter(|_| !self.caches.all[position].rereads.tardy));
        }
        let leaving = |cache: &Cache| cache.tenure == Tenure::Leaving;
        if self.removal.is_none() && self.caches.dirty.iter().any(|&position| leaving(&self.caches.all[position])) {
            let mut spaces = Vec::new();
            self.caches.edit_where(leaving, |cache| {
                cache.tenure = Tenure::Purging;
                spaces.push(cache.space.clone());
            });
            self.removal = Some(AbortOnDropHandle::new(tokio::spawn(removal::run(self.context.clone(), spaces))));
        }
        quick
    }

    pub fn is_rereading(&self, job: &Job) -> bool {
        self.running(job, |cache| Some(cache.rereads.running.as_ref()?.number)).is_some()
    }

    fn start_reread(&mut self, position: usize) -> Option<Job> {
        let cache = &mut self.caches.all[position];
        let queue = &mut cache.rereads;
        let plan = cache.plan.as_ref().filter(|_| queue.running.is_none() && queue.queued.since.is_some())?.clone();
        self.jobs += 1;
        let job = Job { cache: cache.space.id.clone(), number: self.jobs };
        let work = Arc::new(std::mem::take(&mut queue.queued));
        let reread = Reread {
            context: self.context.clone(),
            job: job.clone(),
            xids: self.routes.unseen(&plan),
            fingerprint: cache.record.fingerprint,
            work: work.clone(),
            expected: queue.took,
            pause: queue.refused,
            plan,
        };
        let _task = AbortOnDropHandle::new(tokio::spawn(reread.run()));
        queue.running = Some(reread_queue::Running { number: job.number, work, started: Instant::now(), _task });
        Some(job)
    }

    fn start_sync(&mut self, position: usize) -> Option<()> {
        let cache = &self.caches.all[position];
        let request = cache.syncs.wanted.filter(|_| cache.syncs.running.is_none())?;
        let plan = cache.plan.clone()?;
        // From its snapshot on, the cache needs the old link values of every change.
        let unready = plan
            .link_maps()
            .filter_map(|map| self.caches.all.get(&super::planning::wanted::link_map_id(map)))
            .find(|map| !map.is_trusted());
        if let Some(map) = unready {
            let error = map.record.error.clone();
            self.caches.all[position].record.error = error;
            return None;
        }
        let cache = &mut self.caches.all[position];
        self.jobs += 1;
        let sync = Sync {
            context: self.context.clone(),
            job: Job { cache: cache.space.id.clone(), number: self.jobs },
            space: cache.space.clone(),
            cause: request.cause,
            not_before: cache.syncs.not_before(request.cause),
            expected: cache.syncs.took,
            must_await_writers: cache.syncs.must_await_writers,
            plan,
        };
        let _task = AbortOnDropHandle::new(tokio::spawn(sync.run()));
        cache.syncs.wanted = None;
        cache.syncs.running = Some(sync_queue::Running { number: self.jobs, request, touches: None, _task });
        Some(())
    }

    pub fn cut(&mut self, housekeeping: bool) -> (Batch, Receipt) {
        let checkpoint = self.progress.cut();
        let in_pieces = self.progress.in_pieces();
        let (mut changes, mut since, mut leases, point) = (Vec::new(), Vec::new(), Vec::new(), self.progress.point());
        for position in self.caches.dirty.drain(..) {
            let cache = &mut self.caches.all[position];
            cache.record.in_pieces |=
                self.progress.open.as_ref().is_some_and(|open| open.commit_lsn == cache.changed_by);
            let change = cache.cut(in_pieces);
            leases.extend((change.record.is_some() && !housekeeping).then(|| cache.lease(point)));
            changes.push(change);
            since.push(cache.since());
        }
        if housekeeping {
            leases.extend(self.caches.all.values().map(|cache| cache.lease(point)));
        }
        self.load = Load::default();
        let answers = self.barriers.take_passed(checkpoint.lsn, &self.caches);
        let batch = Batch { checkpoint, changes, leases, refusals: self.refusals.take(), housekeeping };
        let activity = Activity::new(self.progress.take_oldest_commit(), std::mem::take(&mut self.deeds));
        (batch, Receipt { point, since, activity, answers })
    }

    pub fn on_stored(&mut self, batch: &Batch, receipt: Receipt, outcome: &Outcome) {
        self.context.board.on_stored(batch, outcome, receipt.point, &receipt.since, &receipt.activity);
        receipt.answers.send(!outcome.damaged.is_empty());
        for id in &outcome.damaged {
            if let Some((position, _, cache)) =
                self.caches.all.get_full(id).filter(|found| found.2.tenure == Tenure::Registered)
            {
                if cache.is_trusted() {
                    tracing::warn!(cache = %id, "its keys were changed or evicted in Redis; repairing");
                }
                self.distrust(position, Cause::Damage, Point::BEGINNING);
            }
        }
        let dropped = batch.changes.iter().filter(|change| matches!(change.milestone, Some(Milestone::Dropped { .. })));
        let dropped: Vec<_> = dropped.map(|change| &change.space.id).collect();
        if !dropped.is_empty() {
            self.forget(&dropped);
        }
    }
}
