//! Drives the real core against small models of Postgres and Redis, in an order that a seed picks.
//!
//! | Part | Stands for |
//! |---|---|
//! | [`tables`], [`postgres`], [`stream`] | the rows; transactions, snapshots and the WAL; the replication stream |
//! | [`clock`] | Postgres's clock |
//! | [`queries`], [`registry`] | what can be cached, with its real plan; what is registered, and the planner |
//! | [`meanings`], [`lookups`], [`ranks`] | Postgres's answers: a query's rows, its lookups, and the order of a top N |
//! | [`replica`] | the read replica, and the choice between it and the primary |
//! | [`redis`] | Redis and the writer |
//! | [`session`], [`reread`], [`jobs`] | the driver; re-reads; syncs and removals |
//! | [`on_demand`] | what on-demand caches add to all of these |
//! | [`world`], [`actions`] | all of them together, and what may happen next |
//! | [`checks`], [`vouched`] | what must hold after every step, and in the end |
//! | [`idle`] | what must hold once all is calm |

mod actions;
mod checks;
mod clock;
mod describe;
mod idle;
mod jobs;
mod lookups;
mod meanings;
mod on_demand;
mod postgres;
mod queries;
mod ranks;
mod redis;
mod registry;
mod replica;
mod reread;
mod session;
mod stream;
mod tables;
mod vouched;
mod world;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use self::world::{World, trace};

/// How many of a failed run's last steps are printed.
const TRACE_LINES: usize = 80;

/// What the runs of one test must meet between them, or the models have stopped reaching a part of the core.
const SITUATIONS: &[&str] = &[
    "a dead letter",
    "a failed job",
    "a fill that does not fit",
    "a gap",
    "a key of the application",
    "a list that is evicted while down",
    "a lookup that needs a recent row",
    "a lookup through a tree",
    "a lost commit",
    "a lost reply",
    "a marker for lookups",
    "a miss of an evicted row",
    "a miss that is answered",
    "a miss that is refused",
    "a moment that passes in the calm",
    "a promoted replica",
    "a ranking that runs out",
    "a read on the replica",
    "a refused batch",
    "a removal",
    "a row that passes the gate",
    "a row that stays behind the gate",
    "a skipped backlog",
    "a steady load",
    "a step back of the clock",
    "a step forward of the clock",
    "a stop",
    "a sweep that finds rows",
    "a wait for the budget",
    "a wait that fails",
    "a wait that passes",
    "an audit",
    "an evicted list",
    "an on-demand cache",
    "an update that is ignored",
    "large values fetched",
    "old links fetched",
    "pieces",
    "rows beneath an id",
];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

/// Gives the world as the run has left it, and whether all its checks held. One that failed ends the trace.
fn run(seed: u64, is_traced: bool) -> (World, bool) {
    let mut world = World::new(seed, is_traced);
    let Err(panic) = catch_unwind(AssertUnwindSafe(|| world.run())) else { return (world, true) };
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    trace!(world, "FAILED: {}", message.unwrap_or_default());
    (world, false)
}

/// Gives how many of the runs have met each situation, or the first seed that fails. It stops once any thread `has_failed`.
fn run_all(seeds: Range<u64>, step: usize, has_failed: &AtomicBool) -> Result<BTreeMap<&'static str, u64>, u64> {
    let mut met = BTreeMap::new();
    for seed in seeds.step_by(step).take_while(|_| !has_failed.load(Relaxed)) {
        let (world, true) = run(seed, false) else {
            has_failed.store(true, Relaxed);
            return Err(seed);
        };
        world.met.into_iter().for_each(|situation| *met.entry(situation).or_default() += 1);
    }
    Ok(met)
}

/// `scripts/simulate` runs this with more seeds.
#[test]
fn whatever_is_vouched_for_is_right() {
    let (first, count) = (setting("WALCACHE_TEST_SEED", 1), setting("WALCACHE_SIMULATED_SEEDS", 1000));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let has_failed = &AtomicBool::new(false);
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let spawn = |offset| scope.spawn(move || run_all(first + offset as u64..first + count, threads, has_failed));
        Vec::from_iter((0..threads).map(spawn)).into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    if let Some(seed) = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).min() {
        let trace = run(*seed, true).0.trace.unwrap_or_default();
        let shown = if count == 1 { &trace } else { &trace[trace.len().saturating_sub(TRACE_LINES)..] };
        panic!("{}\nSeed {seed} fails. For its whole trace: scripts/simulate 1 {seed}", shown.join("\n"));
    }
    let on_demand: u64 = outcomes.iter().flatten().filter_map(|met| met.get("an on-demand cache")).sum();
    if count >= 1000 {
        let met: BTreeSet<_> = outcomes.into_iter().flatten().flat_map(BTreeMap::into_keys).collect();
        assert_eq!(met, BTreeSet::from_iter(SITUATIONS.iter().copied()));
    }
    println!("{count} seeds from {first} on have passed, {on_demand} of them with an on-demand cache");
}

#[test]
fn a_seed_always_takes_the_same_course() {
    for seed in 0..10 {
        assert_eq!(run(seed, true).0.trace, run(seed, true).0.trace, "seed {seed}");
    }
}

/// It met a retry of a dead letter that invalidated a key, which the batch had not weighed.
#[test]
fn a_seed_that_takes_half_a_million_runs_to_reach_passes() {
    assert!(run(486_918, false).1);
}
