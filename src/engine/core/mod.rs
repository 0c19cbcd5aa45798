//! The engine's decisions, as a state machine: [`Input`]s in, [`Effect`]s out.
//!
//! A cache is right only if syncs, re-reads, the stream and Redis's replies may come in any order. Tests on real
//! servers meet few of those orders. So nothing here does I/O, reads a clock, draws from a shared random source or
//! starts a task, and the simulator can choose the order.
//!
//! The stream's [`messages`] and the jobs' [`reports`] change the [`caches`]. When Redis is free, a [`batch`] is cut in
//! four steps: [`fetch`] what only Redis knows, add the jobs' [`parcels`] as far as its [`load`] allows, [`launch`] the
//! jobs that are due, and commit.

mod awaited;
pub(super) mod backlog;
mod batch;
mod cache;
mod caches;
pub(super) mod demand;
mod fetch;
mod install;
pub(super) mod job;
mod launch;
mod link_maps;
mod load;
pub(super) mod memory;
mod messages;
mod parcels;
mod progress;
pub(super) mod protocol;
mod query_budget;
mod reports;
pub(super) mod resume;
mod routes;
mod sweeps;
mod timers;
mod waiters;
pub(super) mod wanted;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use pgwire_replication::Lsn;

use self::backlog::{Backlog, SkipRule};
use self::batch::{BatchPhase, Chore};
use self::cache::Cache;
use self::cache::change::Scratch;
use self::caches::Caches;
use self::demand::DemandLimits;
use self::load::Load;
use self::memory::{MemoryBudget, Refusal};
use self::parcels::Parcels;
use self::progress::Progress;
use self::protocol::{Effect, Input};
use self::query_budget::QueryBudget;
use self::routes::Routes;
use self::sweeps::ServerClock;
use self::waiters::Waiters;
use self::wanted::Plans;
use crate::error::Result;
use crate::observe::Deed;
use crate::position::{Now, Point};
use crate::postgres::control::ServerSample;
use crate::store::{CacheId, Checkpoint, Keys, Listing, Memory, Record, Refusals};

/// How long a core that is asked to stop may go on with work that would spare the next start a sync.
const TIME_TO_STOP: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub keys: Keys,
    pub audit_interval: Option<Duration>,
    pub max_exec_size: usize,
    pub max_query_load: Option<f64>,
    /// See [`Outlets::events`](crate::store::Outlets::events).
    pub event_overhead: Option<usize>,
    /// When more ids than this await a re-read, a full sync takes over.
    pub max_queued_ids: usize,
    pub demand: DemandLimits,
    pub skip: SkipRule,
}

/// What a session finds in the two servers.
pub(super) struct Start {
    pub checkpoint: Checkpoint,
    /// Where the stream starts, which may be before the checkpoint.
    pub stream_from: Lsn,
    pub caches: Vec<StoredCache>,
    pub sample: ServerSample,
    pub plans: Plans,
    pub memory: Option<Memory>,
    /// The batch that ended the last session, if Redis had no memory for it.
    pub refusal: Option<Refusal>,
    /// See [`Core::settled`]. Redis may have lost these since.
    pub settled: HashMap<CacheId, u64>,
    pub seed: u64,
}

pub(super) struct StoredCache {
    pub id: CacheId,
    pub record: Record,
    /// The reason for each id.
    pub dead_letters: BTreeMap<Vec<u8>, String>,
    /// If it is filled on demand and Redis has the whole list.
    pub listings: Option<Vec<(Vec<u8>, Listing)>>,
}

pub(super) struct Core {
    settings: Settings,
    /// The time of the last input or poll.
    now: Now,
    server_clock: ServerClock,
    random: fastrand::Rng,
    effects: VecDeque<Effect>,

    caches: Caches,
    routes: Routes,
    progress: Progress,
    backlog: Backlog,
    waiters: Waiters,
    /// The latest plans, kept while some must wait for a removal to free their name.
    deferred: Option<Plans>,
    query_budget: QueryBudget,
    /// The fingerprint under which each cache was last right. While it has that one, its tables have stayed published, so
    /// the stream brings every open transaction whole.
    settled: HashMap<CacheId, u64>,
    /// The number of the last job that was started.
    last_job: u64,
    /// A marker has been asked for that takes the stream past this position.
    marked: Lsn,
    /// Set once it has been asked to stop.
    stop_by: Option<Duration>,

    phase: BatchPhase,
    /// What Redis holds. Postgres is never told more.
    stored: Point,
    load: Load,
    parcels: Parcels,
    memory: MemoryBudget,
    chore: Option<Chore>,
    /// Set when they have changed since the last batch.
    new_refusals: Option<Refusals>,
    deeds: Vec<(CacheId, Deed)>,
    scratch: Scratch,
}

impl Core {
    pub fn new(settings: Settings, start: Start, now: Now) -> Self {
        let resume = |stored: StoredCache| {
            Cache::resume(
                settings.keys.stored_space(stored.id.clone(), &stored.record),
                stored,
                settings.max_queued_ids,
            )
        };
        let mut core = Self {
            now,
            server_clock: ServerClock::default(),
            random: fastrand::Rng::with_seed(start.seed),
            effects: VecDeque::new(),
            caches: Caches::new(start.caches.into_iter().map(resume), start.checkpoint.partial),
            routes: Routes::default(),
            progress: Progress::new(start.checkpoint, start.stream_from),
            backlog: Backlog::new(&start.checkpoint),
            waiters: Waiters::default(),
            deferred: None,
            query_budget: QueryBudget::new(settings.max_query_load),
            settled: start.settled,
            last_job: 0,
            marked: Lsn::ZERO,
            stop_by: None,
            phase: BatchPhase::Building,
            stored: Point::BEGINNING,
            load: Load::default(),
            parcels: Parcels::default(),
            memory: MemoryBudget::new(start.memory, start.refusal),
            chore: None,
            new_refusals: None,
            deeds: Vec::new(),
            scratch: Scratch::default(),
            settings,
        };
        core.settled
            .extend(core.caches.all.iter().filter_map(|(id, cache)| Some((id.clone(), cache.record.settled()?))));
        core.on_sample(&start.sample);
        core.install(start.plans);
        core.stop_what_does_not_fit();
        core
    }

    /// An error ends the session. The stream comes in through [`Self::on_message`] and [`Self::on_keepalive`].
    pub fn handle(&mut self, now: Now, input: Input) -> Result<()> {
        self.now = now;
        match input {
            Input::Sample(sample) => self.on_sample(&sample),
            Input::Tick => self.on_tick(),
            Input::Plans(plans) => self.install(plans),
            Input::Reread(job, report) => self.on_reread(job, report),
            Input::Sync(job, report) => self.on_sync(job, report),
            Input::Removal(report) => self.on_removal(report)?,
            Input::Spent(job, time) => self.query_budget.charge(job, time, now.monotonic),
            Input::Fetched(fetched) => self.on_fetched(fetched)?,
            Input::Stored(batch, outcome) => self.on_stored(batch, outcome)?,
            Input::Command(caller, command) => self.on_command(caller, command),
            Input::Gone(caller) => {
                self.waiters.forget(caller);
                // A sync may have been waiting for its miss.
                self.caches.edit_where(|cache| cache.misses.are_waiting() && cache.syncs.due().is_some(), |_| ());
                self.caches.all.values_mut().for_each(|cache| cache.misses.forget(caller));
            }
            Input::Stop => (self.stop_by, self.chore) = (Some(now.monotonic + TIME_TO_STOP), Some(Chore::Housekeeping)),
        }
        Ok(())
    }

    /// The next thing to do. Call it until it gives `None`, after every input and at [`Self::wake_at`].
    pub fn poll(&mut self, now: Now) -> Option<Effect> {
        self.now = now;
        if self.effects.is_empty() {
            self.admit_queries();
            self.queue_sweeps();
            self.advance_batch();
        }
        self.effects.pop_front()
    }

    /// The position that Redis holds.
    pub fn stored(&self) -> Lsn {
        self.stored.lsn
    }

    #[cfg(test)]
    pub fn waits_for_budget(&self) -> bool {
        self.query_budget.wake_at().is_some()
    }

    /// Asks for a look at the registry and the catalog. A large transaction may give cause with each row.
    fn replan(&mut self) {
        if !matches!(self.effects.back(), Some(Effect::Replan)) {
            self.effects.push_back(Effect::Replan);
        }
    }
}
