//! What walcache must never do to the primary, and the audit behind everything else.

use crate::every_mode::every_mode;
use crate::fixtures::{LINE, MACHINE, machine};
use crate::support::{Oracle, Signal, World, eventually, holds};

fn set_synchronous_standbys(world: &World, names: &str) {
    world.sql(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"));
    world.sql("SELECT pg_reload_conf()");
    world.postgres_shows(&format!("current_setting('synchronous_standby_names') = '{names}'"));
    // Commits wait only once the checkpointer has read it too.
    world.sql("CHECKPOINT");
}

/// Waits until the walsender has heard from walcache over several of its beats.
fn some_reports_pass(world: &World) {
    let now = world.postgres.value("SELECT now() + '2.5 s'");
    world.postgres_shows(&format!("SELECT bool_and(reply_time > '{now}') FROM pg_stat_replication"));
}

#[test]
fn it_never_releases_a_commit_that_waits_for_a_synchronous_standby() {
    let world = World::new();
    let _daemon = world.mirror_every_mode();
    set_synchronous_standbys(&world, "*");
    let mut application = world.postgres.connect();
    let commit = std::thread::spawn(move || application.batch_execute("UPDATE machine SET name = 'waiting'"));
    eventually("the commit to be streamed", || {
        holds(world.row("machine", "1").unwrap(), |row| row["name"] == "waiting")
    });
    some_reports_pass(&world);
    assert!(!commit.is_finished());
    set_synchronous_standbys(&world, "");
    commit.join().unwrap().unwrap();
    world.recovers_every_mode();
}

#[test]
fn it_never_takes_the_place_of_a_real_synchronous_standby() {
    let world = World::new();
    let standby = world.postgres.standby();
    // Among equals, Postgres prefers whoever connected first.
    standby.stop();
    world.postgres_shows("NOT EXISTS (SELECT FROM pg_stat_replication)");
    let _daemon = world.mirror_every_mode();
    standby.start();
    set_synchronous_standbys(&world, "*");
    let mut application = world.postgres.connect();
    let commits = std::thread::spawn(move || {
        (0..100).try_for_each(|n| application.batch_execute(&format!("UPDATE machine SET name = '{n}'")))
    });
    eventually("the commits to be released", || holds(commits.is_finished(), |&done| done));
    commits.join().unwrap().unwrap();
    world.slot_catches_up();
    world.recovers_every_mode();
}

#[test]
fn a_sync_gives_way_to_the_applications_ddl() {
    let world = World::new().with("WALCACHE_QUERY_TIMEOUT", "10min");
    let gate = "CREATE FUNCTION gate(id int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
                    WHILE NOT pg_try_advisory_xact_lock_shared(7) LOOP PERFORM pg_sleep(0.02); END LOOP; RETURN id;
                END $$; SELECT pg_advisory_lock(7)";
    let _daemon = world.mirror(&[LINE, gate].concat(), &[]);
    let slow = Oracle::new("slow", "SELECT *, gate(id) FROM line");
    world.register_query("line", &slow.cache, &slow.query);
    world.postgres_shows("SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
    world.sql("SET LOCAL lock_timeout = '10s'; ALTER TABLE line ADD rpm int DEFAULT 7");
    world.sql("SELECT pg_advisory_unlock(7)");
    world.recovers("line", &[slow]);
}

fn with_wal_limit() -> World {
    World::new().with("WALCACHE_MAX_RETAINED_WAL", "40MB")
}

/// Writes past the limit, twice over, and sees the WAL given up each time.
fn outgrow_the_limit(world: &World) {
    for _ in 0..2 {
        world.sql("UPDATE machine SET name = name || '!'");
        world.waste_wal(4);
        world.postgres_shows(
            "NOT EXISTS (SELECT FROM pg_replication_slots WHERE pg_current_wal_lsn() - restart_lsn > 40e6)",
        );
    }
}

#[test]
fn retained_wal_is_given_up_while_redis_is_down() {
    let world = with_wal_limit();
    let _daemon = world.mirror_every_mode();
    world.redis.run(&["SAVE"]);
    world.redis.stop();
    outgrow_the_limit(&world);
    world.redis.start();
    world.recovers_every_mode();
}

#[test]
fn retained_wal_is_given_up_while_redis_hangs() {
    let world = with_wal_limit();
    let daemon = world.mirror_every_mode();
    world.redis.signal(Signal::SIGSTOP);
    outgrow_the_limit(&world);
    world.redis.signal(Signal::SIGCONT);
    world.recovers_every_mode();
    assert!(daemon.log().contains("--max-retained-wal"));
}

#[test]
fn wal_that_a_long_transaction_pins_costs_no_slot() {
    let world = with_wal_limit();
    let _daemon = world.mirror(MACHINE, &[machine()]);
    let syncs = world.full_syncs("machine");
    let mut application = world.postgres.connect();
    application.batch_execute("BEGIN; UPDATE machine SET name = 'at last'").unwrap();
    for _ in 0..4 {
        world.waste_wal(1);
        world.slot_catches_up();
    }
    application.batch_execute("COMMIT").unwrap();
    world.recovers("machine", &[machine()]);
    assert_eq!(world.full_syncs("machine"), syncs);
}

#[test]
fn the_audit_repairs_what_nothing_else_can_notice() {
    let world = World::new().with("WALCACHE_AUDIT_INTERVAL", "2s");
    world.mirror_every_mode().terminate();
    for Oracle { cache, .. } in every_mode() {
        world.redis.run(&["MSET", &format!("config.{cache}.2"), "{}", &format!("config.{cache}.77"), "{}"]);
    }
    let _daemon = world.run();
    world.recovers_every_mode();
}
