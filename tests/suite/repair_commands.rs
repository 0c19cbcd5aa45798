//! `resync`, `slot reset` and `slot drop`.

use crate::fixtures::{GATE, LINE, MACHINE, during, line, machine};
use crate::support::{Commands, Process, Signal, World, eventually, holds, optional_tool};

fn syncs(world: &World) -> [u64; 2] {
    ["machine", "line"].map(|cache| world.walcache.cache_status(cache).unwrap()["full_syncs"].as_u64().unwrap())
}

/// Postgres removes a slot's folder with the slot, and a new one has the same name.
#[track_caller]
fn recreates_the_slot(world: &World) {
    let folder = world.postgres.data_dir().join("pg_replslot/walcache_postgres");
    std::fs::write(folder.join("old"), "").unwrap();
    world.cli(&["slot", "reset"]).succeeds("Recreated the slot");
    assert!(folder.exists() && !folder.join("old").exists());
}

#[test]
fn resync_and_slot_reset_return_when_done_and_never_empty_a_cache() {
    let world = World::new();
    let _daemon = world.mirror(&[MACHINE, LINE].concat(), &[machine(), line()]);
    let script = "return redis.call('SCARD', 'config.machine.index') + redis.call('EXISTS', 'config.machine.1')";
    let read = || assert_eq!(world.redis.command::<u64>(&["EVAL", script, "0"]), 3);
    during(read, || {
        world.cli(&["resync", "machine"]).succeeds("Synced machine");
        assert_eq!(syncs(&world), [2, 1]);
        world.cli(&["resync"]).succeeds("Synced every cache");
        assert_eq!(syncs(&world), [3, 2]);
        recreates_the_slot(&world);
        assert_eq!(syncs(&world), [4, 3]);
    });
    world.follows(&machine(), "UPDATE machine SET name = 'saw'");
    world.cli(&["resync", "machin"]).refuses(1, "did you mean \"machine\"");
}

#[test]
fn slot_reset_backfills_without_a_daemon_and_resync_says_there_is_none() {
    let world = World::new();
    world.mirror(&[MACHINE, LINE].concat(), &[machine(), line()]).terminate();
    world.sql("UPDATE machine SET name = 'saw'; DELETE FROM line WHERE id = 1");
    world.cli(&["resync"]).refuses(1, "not running");
    recreates_the_slot(&world);
    world.compare(&machine()).and(world.compare(&line())).unwrap();
    let _daemon = world.run();
    world.follows(&machine(), "UPDATE machine SET name = 'drill'");
    assert_eq!(syncs(&world), [2, 2]);
}

#[test]
fn slot_drop_removes_what_is_ours_unless_a_daemon_runs() {
    let world = World::new();
    let daemon = world.mirror(MACHINE, &[machine()]);
    let left = || {
        world
            .postgres
            .value("SELECT concat((SELECT count(*) FROM pg_replication_slots), (SELECT count(*) FROM pg_publication))")
    };
    world.cli(&["slot", "drop"]).refuses(1, "is running");
    assert_eq!(left(), "11");
    daemon.terminate();
    world.cli(&["slot", "drop"]).succeeds("Dropped the publication");
    assert_eq!(left(), "00");
    world.sql("CREATE PUBLICATION walcache_postgres");
    world.cli(&["slot", "drop"]).succeeds("Kept the publication");
    assert_eq!(left(), "01");
}

#[test]
fn resync_shows_its_progress_on_a_terminal_and_waits_for_a_slow_query() {
    let Some(mut terminal) = optional_tool("script") else { return };
    let world = World::new();
    let _daemon = world.mirror(&[LINE, GATE].concat(), &[]);
    world.settles(&world.cache("line", "slow", "SELECT id, gated(name) FROM line"));
    world.close_gate();
    let resync = world.walcache.with("TERM", "xterm").command(&[]);
    terminal.env_clear().envs(resync.get_envs().filter_map(|(name, value)| Some((name, value?))));
    terminal.env("WALCACHE", resync.get_program()).args(["-qec", r#""$WALCACHE" resync slow"#, "/dev/null"]);
    let mut terminal = Process::spawn(&mut terminal, Signal::SIGTERM);
    eventually("a progress bar", || holds(terminal.stdout(), |screen| screen.contains("syncing slow")));
    assert!(terminal.is_running());
    world.open_gate();
    assert!(terminal.wait().success() && terminal.stdout().contains("Synced slow"));
}
