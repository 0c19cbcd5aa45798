//! One run: a calm start, some hundred random steps, and a calm in which everything must converge.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use fastrand::Rng;

use super::actions::{ACTIONS, Kind};
use super::checks::Checker;
use super::idle::Activity;
use super::postgres::Postgres;
use super::queries::{QUERIES, REGISTRABLE_COUNT, Setup};
use super::redis::Redis;
use super::registry::Registry;
use super::session::{Session, Wait};
use crate::engine::core::Settings;
use crate::engine::core::backlog::SkipRule;
use crate::engine::core::demand::DemandLimits;
use crate::engine::core::memory::Refusal;
use crate::engine::core::protocol::Input;
use crate::engine::core::resume::Aftermath;
use crate::plan::MAX_IDS;
use crate::position::Now;
use crate::store::{CacheId, Keys};

const STEPS: usize = 600;
/// How many rounds of half a second everything gets to converge.
const ROUNDS_TO_CONVERGE: usize = 80;

/// Adds a line to the trace, if the run keeps one.
macro_rules! trace {
    ($world:expr, $($text:tt)*) => {
        if let Some(trace) = &mut $world.trace {
            trace.push(format!("{:>9.3} s  {}", $world.clock.as_secs_f64(), format_args!($($text)*)));
        }
    };
}
pub(super) use trace;

pub struct World {
    pub random: Rng,
    pub clock: Duration,
    pub postgres: Postgres,
    pub redis: Redis,
    /// What Redis would restart from.
    pub dump: Redis,
    pub registry: Registry,
    pub session: Option<Session>,
    pub aftermath: Aftermath,
    pub refusal: Option<Refusal>,
    pub settled: HashMap<CacheId, u64>,
    pub settings: Settings,
    /// The queries that this run registers. With few, caches often share link maps.
    pub queries: Vec<usize>,
    /// The cache whose syncs are slow in this phase.
    pub slow_cache: Option<CacheId>,
    pub checker: Checker,
    pub activity: Activity,
    /// The last number that a row or a caller got.
    pub counter: u32,
    pub passed_waits: usize,
    pub met: BTreeSet<&'static str>,
    pub trace: Option<Vec<String>>,
}

/// Some come with the same query for all rows, so that an edit may change only the fill.
fn add_queries_on_demand(queries: &mut Vec<usize>, random: &mut Rng) {
    // Few queries rest on the rows beneath their ids, and those have the most races.
    let weight = |query: usize| QUERIES[query].plan.on_demand.as_ref().map_or(0, |it| 1 + 3 * it.beneath.len());
    let on_demand = Vec::from_iter((0..QUERIES.len()).flat_map(|query| std::iter::repeat_n(query, weight(query))));
    for _ in 0..random.u8(1..4) {
        let query = on_demand[random.usize(..on_demand.len())];
        let for_all_rows = QUERIES.iter().position(|other| other.plan.query == QUERIES[query].plan.query);
        queries.extend(for_all_rows.filter(|_| random.u8(..4) == 0).into_iter().chain([query]));
    }
}

fn random_limits(random: &mut Rng) -> DemandLimits {
    let mut pick = |usual, small: std::ops::Range<usize>| if random.u8(..4) == 0 { random.usize(small) } else { usual };
    let usual = DemandLimits::USUAL;
    DemandLimits {
        bytes: pick(usual.bytes, 300..1500),
        empty_ids: pick(usual.empty_ids, 0..3),
        waiting_ids: pick(usual.waiting_ids, 1..5),
        ids_per_read: pick(usual.ids_per_read, 1..3),
    }
}

impl World {
    pub fn new(seed: u64, is_traced: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        // The small limits are reached with a few rows.
        let mut settings = Settings {
            keys: Keys::new("", None, 0).unwrap(),
            audit_interval: [None, Some(200), Some(1000)][random.usize(..3)].map(Duration::from_millis),
            max_exec_size: [1500, 4000, 12_000, 8 << 20, 8 << 20, 8 << 20][random.usize(..6)],
            max_query_load: [None, Some(0.5), Some(0.5), Some(0.02)][random.usize(..4)],
            event_overhead: random.bool().then_some(0),
            max_queued_ids: if random.u8(..4) == 0 { 2 } else { MAX_IDS },
            demand: DemandLimits::USUAL,
            skip: match seed / 2 % 4 {
                0 => SkipRule { messages: 2, share: 0.0, replay: Duration::from_micros(12), times_sync: 0.0 },
                _ => SkipRule::USUAL,
            },
        };
        let mut queries = Vec::from_iter((0..random.u8(1..5)).map(|_| random.usize(..REGISTRABLE_COUNT)));
        if random.bool() {
            queries.truncate(random.usize(..2));
            add_queries_on_demand(&mut queries, &mut random);
            settings.demand = random_limits(&mut random);
        }
        let has_full_identity = queries.iter().any(|&query| QUERIES[query].setup == Setup::FullIdentity);
        Self {
            clock: Duration::ZERO,
            postgres: Postgres::new(seed % 2 == 1, has_full_identity),
            redis: Redis { is_tracking: random.bool(), ..Redis::default() },
            dump: Redis::default(),
            registry: Registry::default(),
            session: None,
            aftermath: Aftermath::default(),
            refusal: None,
            settled: HashMap::new(),
            settings,
            queries,
            slow_cache: None,
            checker: Checker::default(),
            activity: Activity::default(),
            counter: 0,
            passed_waits: 0,
            met: BTreeSet::new(),
            trace: is_traced.then(Vec::new),
            random,
        }
    }

    pub fn now(&self) -> Now {
        Now { unix: 1_000_000_000 + self.clock.as_micros() as i64, monotonic: self.clock }
    }

    /// Panics when a check fails.
    pub fn run(&mut self) {
        trace!(self, "{:?}", self.settings);
        for _ in 0..12 {
            self.write_and_commit();
        }
        for _ in 0..self.random.u8(1..4) {
            self.register();
        }
        if self.random.u8(..4) > 0 {
            self.work_until_idle();
        }
        let mut left = STEPS;
        while left > 0 {
            let steps = [15, 40, 100][self.random.usize(..3)].min(left);
            self.run_phase(steps);
            left -= steps;
        }
        self.converge();
        self.check_unused_columns();
        self.check_moments();
        self.check_caches_on_demand();
    }

    /// Each phase has its own mix. A part that is slow throughout one makes the races that an even mix seldom does. And
    /// where the load rests, no later change mends a row before it is checked.
    fn run_phase(&mut self, mut steps: usize) {
        self.slow_cache = self.random.choice(self.redis.state.records.keys()).cloned().filter(|_| self.random.bool());
        let (mut total, mut totals) = (0, Vec::new());
        for &(kind, weight, _) in ACTIONS {
            total += match (kind, self.random.u8(..8)) {
                (Kind::Fault, 0..5) | (Kind::Load | Kind::Time, 0..2) => 0,
                (Kind::Work, 0) => weight.div_ceil(50),
                (_, 7) => weight * 5,
                _ => weight,
            };
            totals.push(total);
        }
        for _ in 0..20 * steps {
            let drawn = self.random.u32(..total);
            self.clock += Duration::from_micros(self.random.u64(1..400));
            steps -= usize::from(ACTIONS[totals.partition_point(|&total| total <= drawn)].2(self));
            if steps == 0 {
                break;
            }
        }
    }

    /// Lets every part work until none can.
    pub fn work_until_idle(&mut self) {
        self.work_until(|_| false);
    }

    pub fn work_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        for _ in 0..10_000 {
            let mut has_worked = false;
            for (_, _, action) in ACTIONS.iter().filter(|(kind, ..)| *kind == Kind::Work) {
                self.clock += Duration::from_micros(1);
                has_worked |= action(self);
                if is_done(self) {
                    return;
                }
            }
            if !has_worked {
                return;
            }
        }
        panic!("walcache does not come to rest");
    }

    fn converge(&mut self) {
        trace!(self, "the faults stop");
        (self.slow_cache, self.redis.max_rows) = (None, None);
        self.remove_all_trouble();
        let mut why = None;
        for _ in 0..ROUNDS_TO_CONVERGE {
            self.work_until_idle();
            let passed_waits = self.passed_waits;
            self.wait_for(None);
            self.work_until_idle();
            self.sample();
            self.work_until_idle();
            why = match self.passed_waits > passed_waits {
                true if self.session.as_ref().is_some_and(|it| !it.misses.is_empty()) => {
                    Some("a miss has no reply".into())
                }
                true => self.checker.why_not_converged(&self.redis, &self.postgres, &self.registry, self.now().unix),
                false => Some("wait does not pass".into()),
            };
            if why.is_none() {
                return;
            }
            self.clock += Duration::from_millis(500);
            self.feed(Input::Tick);
        }
        panic!("it does not converge: {}", why.unwrap());
    }

    pub fn on_answer(&mut self, wait: &Wait, has_passed: bool) {
        self.met.insert(if has_passed { "a wait that passes" } else { "a wait that fails" });
        self.passed_waits += usize::from(has_passed);
        for (position, wanted) in wait.wanted.into_iter().enumerate() {
            // After a later edit, the cache may be of either plan.
            if has_passed
                && wanted.is_some()
                && self.registry.edits[position] == wait.edits[position]
                && wanted == self.registry.wanted(position)
            {
                let Self { redis, postgres, registry, .. } = &*self;
                self.checker.check_wait(position, wait.lsn, redis, postgres, registry, self.now().unix);
            }
        }
    }
}
