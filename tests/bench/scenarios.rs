//! What is measured. Only in `catch-up` does the clock run while a contender starts up and connects.

use std::time::{Duration, Instant};

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::contenders::{Contender, Job};
use crate::floors::{self, Floors};
use crate::latency::{Probe, USUAL_RATE};
use crate::report::Figure;
use crate::support::{DEADLINE, Process, Signal, World, equal};
use crate::usage::Meter;
use crate::workload::{self, TABLE, cached};

pub const ALL: &[Scenario] = &[
    Scenario {
        name: "drain-100",
        about: "a backlog of 100-row transactions",
        measure: |run| drain(run, 100),
        floors: |world, size| floors::drain(world, size.rows, 100),
    },
    Scenario {
        name: "drain-1",
        about: "a backlog of 1-row transactions",
        measure: |run| drain(run, 1),
        floors: |world, size| floors::drain(world, size.rows, 1),
    },
    Scenario {
        name: "catch-up",
        about: "from start-up until 1,000,000 updates to 20,000 rows, one to a transaction, are in Redis",
        measure: catch_up,
        floors: |_, _| Vec::new(),
    },
    Scenario { name: "backfill", about: "the first fill of a table", measure: backfill, floors: floors::backfill },
    Scenario {
        name: "latency",
        about: "from commit to a reader at 1,000 transactions a second (Postgres's CPU includes the writes)",
        measure: latency,
        floors: floors::latency,
    },
];

pub struct Scenario {
    pub name: &'static str,
    pub about: &'static str,
    pub measure: fn(&Run) -> Vec<Figure>,
    pub floors: fn(&World, Size) -> Floors,
}

#[derive(Clone, Copy)]
pub struct Size {
    pub runs: usize,
    pub rows: u64,
    /// Of load before latency is measured.
    pub warm_up: Duration,
    /// Of load at the usual rate.
    pub steady: Duration,
    /// Of load at each rate of the curve.
    pub step: Duration,
}

impl Size {
    pub const FULL: Self = Self {
        runs: 3,
        rows: 100_000,
        warm_up: Duration::from_millis(1500),
        steady: Duration::from_millis(2500),
        step: Duration::from_millis(1500),
    };
    pub const QUICK: Self = Self {
        runs: 1,
        rows: 20_000,
        warm_up: Duration::from_millis(500),
        steady: Duration::from_millis(500),
        step: Duration::from_millis(500),
    };
}

/// One contender on fresh servers.
pub struct Run<'a> {
    world: World,
    contender: &'a dyn Contender,
    size: Size,
}

impl<'a> Run<'a> {
    pub fn new(contender: &'a dyn Contender, size: Size) -> Self {
        Self { world: contender.configure(workload::world()), contender, size }
    }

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
pub fn watch<T>(process: &mut Process, mut probe: impl FnMut() -> Option<T>) -> T {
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

/// Holds the process that sends the stream until it is dropped.
struct Dam(Pid);

impl Dam {
    /// Waits until the stream has been sent up to `lsn`.
    fn at(world: &World, process: &mut Process, lsn: &str) -> Self {
        let sender = format!("SELECT pid FROM pg_stat_replication WHERE sent_lsn >= '{lsn}'");
        let pid = watch(process, || world.postgres.rows(&sender).pop()?.pop()??.parse().ok().map(Pid::from_raw));
        kill(pid, Signal::SIGSTOP).unwrap();
        Self(pid)
    }
}

impl Drop for Dam {
    fn drop(&mut self) {
        _ = kill(self.0, Signal::SIGCONT);
    }
}

/// The backlog builds up while the contender is down. Its first fifth warms the contender up, and is not timed.
///
/// The clock runs from one moment with nothing in flight to another, so that no contender gains by what it has read
/// ahead: the stream is held until Redis has all that was sent, and the clock stops when Redis shows the last row.
fn drain(run: &Run, rows_per_transaction: u64) -> Vec<Figure> {
    const AT_REST: Duration = Duration::from_millis(150);
    let (world, rows) = (&run.world, run.size.rows);
    let process = run.streaming();
    let full_syncs = run.contender.full_syncs(world);
    process.stop_with(Signal::SIGTERM);
    workload::commit(world, 1, rows / 5, rows_per_transaction);
    let warm_at = world.postgres.value("SELECT pg_current_wal_insert_lsn()");
    workload::commit(world, rows / 5 + 1, rows, rows_per_transaction);
    workload::come_to_rest(world);

    let mut process = run.contender.start(world, Job::Stream);
    let dam = Dam::at(world, &mut process, &warm_at);
    let warm = watch(&mut process, || {
        let count = Some(cached(world)).filter(|&count| count >= rows / 5)?;
        std::thread::sleep(AT_REST);
        (cached(world) == count).then_some(count)
    });
    assert!(warm < rows, "the backlog was too small to time");
    let meter = Meter::new(world, &process);
    drop(dam);
    run.await_rows(&mut process, rows);
    let figures = meter.figures(rows - warm);
    run.check();
    assert_eq!(run.contender.full_syncs(world), full_syncs, "it copied the table instead of draining the backlog");
    figures
}

/// The updates are made while the contender is down. It may replay them or read the table, as it sees fit.
fn catch_up(run: &Run) -> Vec<Figure> {
    let (world, rows, updates) = (&run.world, run.size.rows / 5, run.size.rows * 10);
    let mut process = run.streaming();
    workload::commit(world, 1, rows, rows);
    run.await_rows(&mut process, rows);
    process.stop_with(Signal::SIGTERM);
    let update = format!("UPDATE {TABLE} SET line_id = n WHERE id = n % {rows} + 1");
    world.sql(&format!("DO $$ BEGIN FOR n IN 1..{updates} LOOP {update}; COMMIT; END LOOP; END $$"));
    workload::come_to_rest(world);
    workload::commit(world, rows + 1, rows + 1, 1);

    let mut process = run.contender.start(world, Job::Stream);
    let meter = Meter::new(world, &process);
    run.await_rows(&mut process, rows + 1);
    watch(&mut process, || run.contender.is_streaming(world).ok());
    let figures = meter.figures(updates);
    run.check();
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

/// Lends a probe of the warm contender, and then checks what it wrote.
fn under_load<T>(run: &Run, work: impl FnOnce(&mut Probe, &Process) -> T) -> T {
    let mut process = run.streaming();
    let mut probe = Probe::on_redis(&run.world);
    probe.load(USUAL_RATE, run.size.warm_up);
    let outcome = work(&mut probe, &process);
    run.await_rows(&mut process, probe.commits());
    run.check();
    outcome
}

fn latency(run: &Run) -> Vec<Figure> {
    under_load(run, |probe, process| {
        let (before, meter) = (probe.commits(), Meter::new(&run.world, process));
        let sample = probe.load(USUAL_RATE, run.size.steady);
        let costs = meter.costs(probe.commits() - before);
        probe.figures(&sample).into_iter().chain(costs).collect()
    })
}

/// The figures at each step of rising load.
pub fn load_curve(run: &Run) -> Vec<Vec<Figure>> {
    under_load(run, |probe, _| probe.climb(run.size.step))
}
