//! Time, CPU and memory of a contender and both servers. CPU and memory come from `/proc`, and are left out without it.

use std::fs::{read_dir, read_to_string};
use std::time::Instant;

use crate::report::Figure;
use crate::support::{Process, World};

/// The unit of the times in `/proc/PID/stat`.
const TICK_SECONDS: f64 = 0.01;

const CPU_FIGURES: [&str; 3] = ["own µs/row", "Postgres µs/row", "Redis µs/row"];

pub struct Meter {
    pids: [Vec<u32>; 3],
    started: Instant,
    cpu_before: [Option<f64>; 3],
}

impl Meter {
    /// Starts measuring.
    pub fn new(world: &World, contender: &Process) -> Self {
        let pids = pids(world, contender);
        Self { cpu_before: pids.each_ref().map(|pids| total_cpu_seconds(pids)), pids, started: Instant::now() }
    }

    /// The rate and cost of `rows` since the start, and the contender's peak memory over its whole life.
    pub fn figures(&self, rows: u64) -> Vec<Figure> {
        let rate = Figure { name: "rows/s", value: rows as f64 / self.started.elapsed().as_secs_f64() };
        let cpu = (0..3).filter_map(|index| {
            let seconds = total_cpu_seconds(&self.pids[index])? - self.cpu_before[index]?;
            Some(Figure { name: CPU_FIGURES[index], value: seconds * 1e6 / rows as f64 })
        });
        let memory = peak_kib(self.pids[0][0]).map(|kib| Figure { name: "peak MiB", value: kib / 1024.0 });
        [rate].into_iter().chain(cpu).chain(memory).collect()
    }
}

/// The contender, Postgres and Redis.
pub fn pids(world: &World, contender: &Process) -> [Vec<u32>; 3] {
    let postmaster = read_to_string(world.postgres.data_dir().join("postmaster.pid")).unwrap();
    let redis = world.redis.servers.iter().map(|server| server.info("process_id").unwrap().parse().unwrap());
    [vec![contender.pid()], vec![first_number(&postmaster).unwrap()], redis.collect()]
}

fn first_number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.split_whitespace().next()?.parse().ok()
}

pub fn peak_kib(pid: u32) -> Option<f64> {
    first_number(read_to_string(format!("/proc/{pid}/status")).ok()?.split_once("VmHWM:")?.1)
}

pub fn total_cpu_seconds(pids: &[u32]) -> Option<f64> {
    pids.iter().copied().map(cpu_seconds).sum()
}

/// The CPU time of a process and its children, running or ended.
pub fn cpu_seconds(pid: u32) -> Option<f64> {
    let stat = read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let ticks: Vec<f64> = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(4).flat_map(str::parse).collect();
    let [user, system, ended_user, ended_system] = ticks[..] else { return None };
    let (mut threads, mut children) = (0.0, 0.0);
    for task in read_dir(format!("/proc/{pid}/task")).ok()?.flatten() {
        let read = |file| read_to_string(task.path().join(file)).unwrap_or_default();
        threads += first_number(&read("schedstat")).unwrap_or(0.0) / 1e9;
        children += read("children").split_whitespace().flat_map(str::parse).filter_map(cpu_seconds).sum::<f64>();
    }
    // The threads' clocks are exact but forget a thread that has ended, which the coarse ticks do not.
    Some(f64::max(threads, (user + system) * TICK_SECONDS) + (ended_user + ended_system) * TICK_SECONDS + children)
}
