//! Postgres restarts, loses the slot or the publication, goes back in time, or fails over.

use crate::fixtures::{during, every_mode, machine};
use crate::support::{Postgres, Process, Signal, World, eventually, holds};

const SLOT: &str = "'walcache_postgres'";
const CHANGES: &str = "INSERT INTO machine VALUES (4, 'drill'); UPDATE machine SET name = 'saw' WHERE id = 2;
                       DELETE FROM machine WHERE id = 1";

/// Runs `fault` while the daemon can neither see it nor hold the slot.
fn behind_its_back(world: &World, daemon: &mut Process, fault: impl FnOnce()) {
    daemon.signal(Signal::SIGSTOP);
    world.sql("SELECT pg_terminate_backend(active_pid, 30000) FROM pg_replication_slots WHERE active");
    fault();
    daemon.signal(Signal::SIGCONT);
}

/// Makes changes that the daemon has yet to see, and then lets `fault` take them from the slot.
fn survives_losing_changes(fault: impl FnOnce(&World)) {
    let world = World::new();
    let mut daemon = world.mirror_every_mode();
    behind_its_back(&world, &mut daemon, || {
        world.sql(CHANGES);
        fault(&world);
    });
    world.recovers_every_mode();
}

/// Stops Postgres in the midst of writes, and starts it again. The direct cache must need no full sync.
fn resumes_after(stop: fn(&Postgres)) {
    let world = World::new();
    let _daemon = world.mirror_every_mode();
    let syncs = world.full_syncs("machine");
    let mut application = world.postgres.connect();
    let write = move || {
        _ = application.batch_execute("INSERT INTO machine SELECT max(id) + 1 FROM machine; SELECT pg_sleep(0.002)");
    };
    during(write, || {
        eventually("some writes", || holds(world.row("machine", "20"), Option::is_some));
        stop(&world.postgres);
    });
    world.reaches("machine", "behind");
    world.postgres.start();
    world.recovers_every_mode();
    assert_eq!(world.full_syncs("machine"), syncs);
}

#[test]
fn a_fast_restart_resumes() {
    resumes_after(Postgres::stop);
}

#[test]
fn a_crash_resumes() {
    resumes_after(Postgres::crash);
}

#[test]
fn a_fast_shutdown_does_not_wait_for_redis() {
    let world = World::new();
    let _daemon = world.mirror_every_mode();
    world.redis.signal(Signal::SIGSTOP);
    world.sql(CHANGES);
    world.postgres.restart();
    world.redis.signal(Signal::SIGCONT);
    world.recovers_every_mode();
}

#[test]
fn a_crash_takes_back_commits_that_a_query_had_seen() {
    let world = World::on_postgres(Postgres::new(&["wal_writer_delay=10s"]));
    let _daemon = world.mirror_every_mode();
    // Visible at once, and in the WAL on disk only some time later.
    world.sql(&format!("SET synchronous_commit = off; {CHANGES}"));
    world.force_sync("machine_reread");
    world.converges(&every_mode()[1]);
    world.postgres.crash();
    world.postgres.start();
    world.recovers_every_mode();
}

#[test]
fn the_slot_is_dropped() {
    survives_losing_changes(|world| world.sql(&format!("SELECT pg_drop_replication_slot({SLOT})")));
}

#[test]
fn the_slot_is_recreated() {
    survives_losing_changes(|world| {
        world.sql(&format!("SELECT pg_drop_replication_slot({SLOT})"));
        world.sql(&format!("SELECT pg_create_logical_replication_slot({SLOT}, 'pgoutput')"));
    });
}

#[test]
fn the_slot_is_advanced() {
    survives_losing_changes(|world| {
        world.sql(&format!("SELECT pg_replication_slot_advance({SLOT}, pg_current_wal_flush_lsn())"));
    });
}

#[test]
fn the_slot_is_invalidated() {
    survives_losing_changes(|world| {
        world.sql("ALTER SYSTEM SET max_slot_wal_keep_size = '16MB'");
        world.sql("SELECT pg_reload_conf()");
        eventually("the slot to be lost", || {
            world.waste_wal(2);
            world.sql("CHECKPOINT");
            holds(world.postgres.value("SELECT wal_status FROM pg_replication_slots"), |status| status == "lost")
        });
    });
}

#[test]
fn a_long_transaction_blocks_the_new_slot() {
    let world = World::new();
    let mut daemon = world.mirror_every_mode();
    let mut application = world.postgres.connect();
    behind_its_back(&world, &mut daemon, || {
        world.sql(&format!("SELECT pg_drop_replication_slot({SLOT})"));
        application.batch_execute(&format!("BEGIN; {CHANGES}")).unwrap();
    });
    let status = eventually("status to name the cause", || {
        holds(world.walcache.try_status()?, |status| status["error"].to_string().contains("open transactions"))
    });
    assert!(status["caches"].as_array().unwrap().iter().all(|cache| cache["state"] != "live"), "{status}");
    world.compare(&machine()).unwrap();
    application.batch_execute("COMMIT").unwrap();
    world.recovers_every_mode();
}

#[test]
fn the_publication_is_dropped() {
    let world = World::new();
    let mut daemon = world.mirror_every_mode();
    world.sql("DROP PUBLICATION walcache_postgres");
    world.sql(CHANGES);
    world.recovers_every_mode();
    behind_its_back(&world, &mut daemon, || {
        world.sql("DROP PUBLICATION walcache_postgres");
        world.sql("UPDATE machine SET name = 'while there was none'");
        world.sql("CREATE PUBLICATION walcache_postgres FOR TABLE machine");
    });
    world.recovers_every_mode();
}

#[test]
fn our_publication_is_edited() {
    let world = World::new();
    let _daemon = world.mirror_every_mode();
    let row_filter = (world.postgres.major_version() >= 15).then_some("SET TABLE machine WHERE (id < 0)");
    for edit in ["DROP TABLE machine", "SET (publish = 'insert')"].into_iter().chain(row_filter) {
        world.sql(&format!("ALTER PUBLICATION walcache_postgres {edit}; UPDATE machine SET name = name || '!'"));
        world.recovers_every_mode();
    }
}

#[test]
fn a_restore_to_an_earlier_point() {
    let world = World::new();
    let _daemon = world.mirror_every_mode();
    let backup = world.postgres.back_up();
    world.sql(CHANGES);
    world.waste_wal(1);
    world.recovers_every_mode();
    world.postgres.restore(&backup);
    world.recovers_every_mode();
}

/// Redis holds `lost`, and the restored server gets `instead` and more WAL than before, all before the daemon looks.
fn survives_an_outgrown_restore(lost: &str, instead: &str) {
    let world = World::new();
    let mut daemon = world.mirror_every_mode();
    let backup = world.postgres.back_up();
    world.sql(lost);
    world.slot_catches_up();
    behind_its_back(&world, &mut daemon, || {
        world.postgres.restore(&backup);
        world.sql(instead);
        world.waste_wal(1);
    });
    world.recovers_every_mode();
}

#[test]
fn a_restore_whose_wal_has_grown_past_the_checkpoint() {
    survives_an_outgrown_restore(CHANGES, "CREATE TABLE other AS SELECT generate_series(1, 1000)");
}

#[test]
fn a_restore_with_new_changes_before_the_checkpoint() {
    survives_an_outgrown_restore("CREATE TABLE other AS SELECT generate_series(1, 10000)", CHANGES);
}

/// A running daemon whose URL names both the primary and the standby.
fn with_standby() -> (World, Postgres, Process) {
    let world = World::new();
    let standby = world.postgres.standby();
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", world.postgres.port(), standby.port());
    let world = world.with("DATABASE_URL", &format!("postgres://postgres@{hosts}/postgres"));
    let daemon = world.mirror_every_mode();
    (world, standby, daemon)
}

fn await_replay(world: &World, standby: &Postgres) {
    let end = world.postgres.value("SELECT pg_current_wal_flush_lsn()");
    standby.shows(&format!("pg_last_wal_replay_lsn() >= '{end}'"));
}

/// From Postgres 17 on, copies the slot to the standby. Says whether it did.
fn copy_slot(world: &World, standby: &Postgres) -> bool {
    let can = standby.major_version() >= 17;
    if can {
        eventually("the slot to be copied", || {
            // A copy is refused until the slot is past the last transaction id, so this flushes without taking one.
            world.sql("SELECT pg_log_standby_snapshot(), pg_logical_emit_message(false, 'test', '', flush => true)");
            world.slot_catches_up();
            await_replay(world, standby);
            standby.sql("SELECT pg_sync_replication_slots()");
            holds(standby.rows("SELECT 1 FROM pg_replication_slots WHERE synced AND NOT temporary").len(), |&n| n == 1)
        });
    }
    can
}

fn promote(world: &mut World, standby: Postgres) {
    standby.sql("SELECT pg_promote()");
    world.postgres = standby;
}

#[test]
fn a_failover_resumes_if_the_slot_came_along() {
    let (mut world, standby, _daemon) = with_standby();
    let has_slot = copy_slot(&world, &standby);
    let syncs = world.full_syncs("machine");
    world.follows(&machine(), "UPDATE machine SET name = 'on the old primary'");
    await_replay(&world, &standby);
    world.postgres.crash();
    promote(&mut world, standby);
    world.sql(CHANGES);
    world.recovers_every_mode();
    assert_eq!(world.full_syncs("machine") == syncs, has_slot);
}

#[test]
fn a_failover_loses_commits_that_redis_has() {
    let (mut world, standby, mut daemon) = with_standby();
    await_replay(&world, &standby);
    copy_slot(&world, &standby);
    standby.stop();
    world.follows(&machine(), CHANGES);
    daemon.signal(Signal::SIGSTOP);
    world.postgres.crash();
    standby.start();
    promote(&mut world, standby);
    world.waste_wal(1);
    daemon.signal(Signal::SIGCONT);
    world.recovers_every_mode();
}
