//! What walcache must never do to the primary.

use crate::fixtures::{GATE, LIBRARY, LINE, MACHINE, REGISTRY, SHELVES_WITH_BOOKS, during, machine};
use crate::support::{Commands, Oracle, Signal, World, equal, eventually, holds};

fn set_synchronous_standbys(world: &World, names: &str) {
    world.sql(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"));
    world.sql("SELECT pg_reload_conf()");
    world.postgres.shows(&format!("current_setting('synchronous_standby_names') = '{names}'"));
    // Commits wait only once the checkpointer has read it too.
    world.sql("CHECKPOINT");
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
    world.streams_for("2.5 s", || assert!(!commit.is_finished()));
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
    world.postgres.shows("NOT EXISTS (SELECT FROM pg_stat_replication)");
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
    let _daemon = world.mirror(&[LINE, GATE].concat(), &[]);
    world.close_gate();
    let slow = world.cache("line", "slow", "SELECT *, gated(name) FROM line");
    world.stalls_at_gate();
    world.sql("SET LOCAL lock_timeout = '10s'; ALTER TABLE line ADD rpm int DEFAULT 7");
    world.open_gate();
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
        world
            .postgres
            .shows("NOT EXISTS (SELECT FROM pg_replication_slots WHERE pg_current_wal_lsn() - restart_lsn > 40e6)");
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
    let mut application = world.postgres.begin("UPDATE machine SET name = 'at last'");
    for _ in 0..4 {
        world.waste_wal(1);
        world.slot_catches_up();
    }
    let retained = || Ok::<_, String>(world.walcache.try_status()?["slot"]["retained_bytes"].as_u64());
    eventually("status to count the WAL", || {
        holds(retained()?, |bytes| (Some(40 << 20)..Some(90 << 20)).contains(bytes))
    });
    application.batch_execute("COMMIT").unwrap();
    world.recovers("machine", &[machine()]);
    assert_eq!(world.full_syncs("machine"), syncs);
}

#[test]
fn heavy_writes_to_other_tables_keep_no_wal() {
    let world = World::new();
    let _daemon = world.mirror(&[MACHINE, "CREATE TABLE other (n int)"].concat(), &[machine()]);
    let mut application = world.postgres.connect();
    let write = move || {
        let sql = "TRUNCATE other; INSERT INTO other SELECT generate_series(1, 2000); SELECT pg_sleep(0.01)";
        application.batch_execute(sql).unwrap();
    };
    let start = world.postgres.value("SELECT pg_current_wal_lsn()");
    during(write, || {
        eventually("the slot to let go of WAL", || {
            // Postgres moves restart_lsn only to a list of running transactions, which a checkpoint writes.
            world.sql("CHECKPOINT");
            let moved = format!("SELECT restart_lsn - '{start}' > 5e6 FROM pg_replication_slots");
            equal(world.postgres.value(&moved), "t")
        });
    });
    world.recovers("machine", &[machine()]);
}

#[test]
fn it_alters_no_table_and_breaks_no_write_even_to_one_without_a_key() {
    let world = World::new();
    world.sql(&[REGISTRY, LIBRARY, "CREATE TABLE loose AS SELECT 1 AS id"].concat());
    // Any change to a row of a catalog gives it a new `xmin`.
    let definitions = "
        SELECT relname, c.xmin::text, (SELECT array_agg(xmin::text ORDER BY attnum) FROM pg_attribute WHERE attrelid = c.oid),
               (SELECT count(*) FROM pg_trigger WHERE tgrelid = c.oid), (SELECT count(*) FROM pg_rewrite WHERE ev_class = c.oid)
        FROM pg_class c WHERE oid >= 16384 ORDER BY oid";
    let before = world.postgres.rows(definitions);
    let _daemon = world.mirror("", &[Oracle::table("book"), Oracle::table("loose")]);
    let joined =
        world.cache("shelf", "joined", &format!("SELECT q.* FROM ({SHELVES_WITH_BOOKS}) q LEFT JOIN loose USING (id)"));
    world.settles(&joined);
    world.follows(&joined, "UPDATE loose SET id = 2; DELETE FROM loose; UPDATE book SET shelf_id = 3");
    assert_eq!(world.postgres.rows(definitions), before);
}
