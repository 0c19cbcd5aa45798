//! Peak memory where the work is far larger than it, with walcache's default settings and under a cap.

use std::process::Command;

use super::steps::{PATIENCE, await_live, command_ms, seconds};
use crate::report::{Figure, figure};
use crate::support::{Process, Signal, World, equal, eventually_within};
use crate::usage::peak_memory;
use crate::workload::{self, TABLE, cached};

/// Starts the daemon with its heap capped at 256 MiB, where `prlimit` can do that. Past the cap it would abort.
fn capped(world: &World) -> Process {
    let daemon = world.run();
    let cap =
        Command::new("prlimit").arg(format!("--pid={}", daemon.pid())).arg(format!("--data={}", 256 << 20)).status();
    if !cap.is_ok_and(|status| status.success()) {
        eprintln!("running without a memory cap");
    }
    daemon
}

/// Times `work` and the wait for `rows` rows, and has `verify` check them.
fn figures(world: &World, mut daemon: Process, rows: u64, work: impl FnOnce()) -> Vec<Figure> {
    let took = seconds(|| {
        work();
        eventually_within(PATIENCE, "all rows", || {
            assert!(daemon.is_running(), "the daemon exited");
            equal(cached(world), rows)
        });
        await_live(world, 1);
    });
    let peak = peak_memory(daemon.pid());
    command_ms(world, &["verify", TABLE]);
    [figure("s", took)].into_iter().chain(peak).collect()
}

fn streaming(world: &World) -> Process {
    let daemon = capped(world);
    world.register(TABLE);
    await_live(world, 1);
    daemon
}

pub fn transaction(world: &World, rows: u64) -> Vec<Figure> {
    figures(world, streaming(world), rows, || world.sql(&workload::insert("1", &rows.to_string())))
}

pub fn large_rows(world: &World, rows: u64) -> Vec<Figure> {
    let insert = format!(
        "INSERT INTO item (id, status, name) SELECT n, 'published', repeat(md5(n::text), 262144) FROM generate_series(1, {rows}) n"
    );
    figures(world, streaming(world), rows, || world.sql(&insert))
}

pub fn outage(world: &World, rows: u64) -> Vec<Figure> {
    let daemon = streaming(world);
    world.redis.signal(Signal::SIGSTOP);
    workload::load(world, rows, 100);
    figures(world, daemon, rows, || world.redis.signal(Signal::SIGCONT))
}

pub fn fill(world: &World, rows: u64) -> Vec<Figure> {
    world.sql(&format!("INSERT INTO item (id, status) SELECT generate_series(1, {rows}), 'published'"));
    figures(world, capped(world), rows, || {
        world.register(TABLE);
        await_live(world, 1);
        command_ms(world, &["resync", TABLE]);
    })
}
