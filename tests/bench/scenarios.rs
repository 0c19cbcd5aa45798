//! What is measured. No clock here runs while a contender starts up or connects.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::contenders::{Contender, Job};
use crate::report::Figure;
use crate::support::{DEADLINE, Process, Signal, World, equal};
use crate::usage::Meter;
use crate::workload::{self, KEY_STEM, TABLE, cached};

pub const ALL: &[Scenario] = &[
    Scenario { name: "drain-100", about: "a backlog of 100-row transactions", measure: |run| drain(run, 100) },
    Scenario { name: "drain-1", about: "a backlog of 1-row transactions", measure: |run| drain(run, 1) },
    Scenario { name: "backfill", about: "the first fill of a table", measure: backfill },
    Scenario {
        name: "latency",
        about: "from commit to a reader at 1,000 transactions a second (Postgres's CPU includes the writes)",
        measure: |run| latency(run, 1000),
    },
];

pub struct Scenario {
    pub name: &'static str,
    pub about: &'static str,
    pub measure: fn(&Run) -> Vec<Figure>,
}

#[derive(Clone, Copy)]
pub struct Size {
    pub runs: usize,
    rows: u64,
    /// Of steady load: as many to warm up, then these measured.
    seconds: u64,
}

impl Size {
    /// With more rows the cache would not fit in `global:config`.
    pub const FULL: Self = Self { runs: 5, rows: 200_000, seconds: 5 };
    pub const QUICK: Self = Self { runs: 1, rows: 40_000, seconds: 1 };
}

/// One contender on fresh servers.
pub struct Run<'a> {
    pub world: World,
    pub contender: &'a dyn Contender,
    pub size: Size,
}

impl Run<'_> {
    /// Starts the contender on the empty table.
    fn streaming(&self) -> Process {
        self.contender.prepare(&self.world);
        let mut process = self.contender.start(&self.world, Job::Stream);
        process.wait_until("it streams", || self.contender.is_streaming(&self.world));
        process
    }

    fn await_rows(&self, process: &mut Process, rows: u64) {
        watch(process, || {
            (cached(&self.world) == rows && self.contender.has_finished(&self.world, rows)).then_some(())
        });
    }

    /// Compares once, with no waiting, so that a contender gains nothing by looking finished early.
    fn check(&self) {
        if let Err(difference) = self.world.compare(&self.contender.oracle()) {
            panic!("{} left Redis different from Postgres: {difference}", self.contender.name());
        }
    }
}

/// Polls at a steady pace, unlike the tests' waits, because the moment of success is a measurement.
fn watch<T>(process: &mut Process, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(process.is_running(), "the contender exited");
        assert!(start.elapsed() < 4 * DEADLINE, "the contender did not finish");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// The backlog builds up while the contender is down. Its first quarter warms the contender up, and is not timed.
fn drain(run: &Run, rows_per_transaction: u64) -> Vec<Figure> {
    let (world, rows) = (&run.world, run.size.rows);
    let process = run.streaming();
    let full_syncs = run.contender.full_syncs(world);
    process.stop_with(Signal::SIGTERM);
    workload::load(world, rows, rows_per_transaction);

    let mut process = run.contender.start(world, Job::Stream);
    let mut meter = Meter::new(world, &process);
    let warm = watch(&mut process, || Some(cached(world)).filter(|&count| count >= rows / 4));
    meter.restart();
    assert!(warm < rows, "the backlog was too small to time");
    run.await_rows(&mut process, rows);
    let figures = meter.figures(rows - warm);
    run.check();
    assert_eq!(run.contender.full_syncs(world), full_syncs, "it copied the table instead of draining the backlog");
    figures
}

/// A lock holds the contender at its first touch of the table, and the clock starts when that is released.
fn backfill(run: &Run) -> Vec<Figure> {
    let (world, rows) = (&run.world, run.size.rows);
    workload::load(world, rows, rows);
    run.contender.prepare(world);
    let mut gate = world.postgres.connect();
    gate.batch_execute(&format!("BEGIN; LOCK {TABLE}")).unwrap();

    let mut process = run.contender.start(world, Job::Backfill);
    let is_held = format!("SELECT EXISTS (SELECT FROM pg_locks WHERE relation = '{TABLE}'::regclass AND NOT granted)");
    watch(&mut process, || equal(world.postgres.value(&is_held), "t").ok());
    let meter = Meter::new(world, &process);
    gate.batch_execute("COMMIT").unwrap();
    run.await_rows(&mut process, rows);
    let figures = meter.figures(rows);
    run.check();
    figures
}

/// Open loop: transactions arrive at random, however the contender fares. Each is timed from Postgres's own commit
/// timestamp until a subscriber hears from Redis that its key is set. Polling for the key would take a core.
fn latency(run: &Run, per_second: u64) -> Vec<Figure> {
    let (world, measured) = (&run.world, run.size.seconds * per_second);
    let mut process = run.streaming();
    world.redis.run(&["CONFIG", "SET", "notify-keyspace-events", "E$"]);
    let mut connection = world.redis.connect();
    let mut reader = connection.as_pubsub();
    reader.subscribe("__keyevent@0__:set").unwrap();

    let (seen_at, mut figures) = std::thread::scope(|threads| {
        let reading = threads.spawn(move || {
            let mut seen_at = HashMap::new();
            while (seen_at.len() as u64) < 2 * measured {
                let key: String = reader.get_message().expect("the next row").get_payload().unwrap();
                if let Some(id) = key.strip_prefix(KEY_STEM) {
                    seen_at.entry(id.to_owned()).or_insert_with(SystemTime::now);
                }
            }
            seen_at
        });
        commit_at_random(world, 1..=measured, per_second);
        let meter = Meter::new(world, &process);
        commit_at_random(world, measured + 1..=2 * measured, per_second);
        (reading.join().unwrap(), meter.figures(measured))
    });
    run.await_rows(&mut process, 2 * measured);
    run.check();

    let commits = world.postgres.rows(&format!(
        "SELECT id, extract(epoch FROM pg_xact_commit_timestamp(xmin)) FROM {TABLE} WHERE id > {measured}"
    ));
    let delay = |row: &Vec<Option<String>>| {
        let [Some(id), Some(committed_at)] = &row[..] else { panic!("no commit time in {row:?}") };
        (seen_at[id].duration_since(UNIX_EPOCH).unwrap().as_secs_f64() - committed_at.parse::<f64>().unwrap()) * 1e3
    };
    let mut delays: Vec<_> = commits.iter().map(delay).collect();
    delays.sort_by(f64::total_cmp);
    let percentile = |name, percent: usize| Figure { name, value: delays[(delays.len() - 1) * percent / 100] };
    figures.splice(..0, [percentile("p50 ms", 50), percentile("p99 ms", 99)]);
    figures
}

/// Commits one row for each id, as a Poisson process: a fixed beat could fall in step with a contender's timer.
fn commit_at_random(world: &World, ids: std::ops::RangeInclusive<u64>, per_second: u64) {
    let mut client = world.postgres.connect();
    let insert = client.prepare(&workload::insert("$1::bigint", "$1")).unwrap();
    let (mut random, mut due) = (fastrand::Rng::with_seed(*ids.start()), Instant::now());
    for id in ids {
        due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / per_second as f64);
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        client.execute(&insert, &[&id.cast_signed()]).unwrap();
    }
}
