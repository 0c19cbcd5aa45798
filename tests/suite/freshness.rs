//! The freshness lease.

use serde_json::Value;

use crate::fixtures::{GATE, LINE, MACHINE, machine};
use crate::support::{Commands, Oracle, Signal, World, equal, eventually, holds};

fn lease(world: &World, cache: &str) -> Option<Value> {
    world.redis.get(&format!("walcache:fresh:{cache}")).map(|text| serde_json::from_str(&text).unwrap())
}

fn held(world: &World, cache: &str) -> Value {
    eventually("a lease", || lease(world, cache).ok_or("none".into()))
}

fn lapses(world: &World, cache: &str) {
    eventually("the lease to lapse", || equal(lease(world, cache), None));
}

#[test]
fn it_holds_on_an_idle_database_and_lapses_with_the_daemon_or_postgres() {
    let world = World::new();
    let mut daemon = world.mirror(MACHINE, &[machine()]);
    let time_left = || world.redis.command::<i64>(&["PTTL", "walcache:fresh:machine"]);
    assert!(eventually("a new lease", || holds(time_left(), |left| *left > 4000)) <= 5000);
    world.sql("UPDATE kv_cache_table SET max_staleness_ms = 1500");
    world.cli(&["wait"]).succeeds("");
    let first = held(&world, "machine");
    world.streams_for("2 s", || assert!((1..=1500).contains(&time_left())));
    let later = held(&world, "machine");
    let (as_of, lsn) = (later["as_of"].as_str().unwrap(), later["lsn"].as_str().unwrap());
    assert!(as_of > first["as_of"].as_str().unwrap());
    world.postgres.confirms(&format!("'{as_of}' <= now() AND '{lsn}' <= pg_current_wal_insert_lsn()"));

    daemon.signal(Signal::SIGSTOP);
    lapses(&world, "machine");
    daemon.signal(Signal::SIGCONT);
    held(&world, "machine");
    world.postgres.stop();
    lapses(&world, "machine");
    world.postgres.start();
    held(&world, "machine");
}

#[test]
fn it_lapses_for_just_the_cache_that_is_behind_or_in_error() {
    let world = World::new();
    let _daemon = world.mirror(&[MACHINE, GATE].concat(), &[machine()]);
    for (name, query, staleness) in
        [("slow", "SELECT id, gated(name) FROM machine", "1000"), ("broken", "SELECT id FROM machine", "600000")]
    {
        world.register_oracle("machine", &Oracle::new(name, query), &[("max_staleness_ms", staleness)]);
        held(&world, name);
    }
    world.close_gate();
    world.sql("INSERT INTO machine VALUES (9, 'saw')");
    world.sql("UPDATE kv_cache_table SET query_source = 'SELECT no' WHERE cache_name = 'broken'");
    lapses(&world, "slow");
    lapses(&world, "broken");
    holds(lease(&world, "machine"), Option::is_some).unwrap();
}

#[test]
fn it_holds_between_two_refreshes_and_lapses_when_one_is_overdue_or_with_the_daemon() {
    let world = World::new();
    let daemon = world.mirror(&[MACHINE, GATE].concat(), &[]);
    let query = "SELECT id, gated(name) FROM machine WHERE now() > '2000-01-01'";
    for (name, seconds) in [("seldom", "3600"), ("often", "1")] {
        world.register_with("machine", &[("cache_name", name), ("query_source", query), ("refresh_seconds", seconds)]);
        held(&world, name);
    }
    world.close_gate();
    lapses(&world, "often");
    world.reaches("often", "behind");
    // Its only refresh is now more than 5 s old.
    holds(lease(&world, "seldom"), Option::is_some).unwrap();
    world.open_gate();
    held(&world, "often");
    daemon.kill();
    lapses(&world, "seldom");
}

#[test]
fn rows_that_expired_while_it_was_stopped_are_back_before_a_wait_ends() {
    let world = World::new();
    let daemon = world.mirror(LINE, &[]);
    world.register_with("line", &[("ttl_seconds", "600")]);
    world.cli(&["wait"]).succeeds("");
    daemon.terminate();
    world.redis.run(&["PEXPIRE", "config.line.1", "0"]);
    // The first chores come while the cache is too far behind to have its rows renewed.
    world.sql("DO $$ BEGIN FOR n IN 1..3000 LOOP UPDATE line SET name = n WHERE id = 2; COMMIT; END LOOP; END $$");
    let then = world.postgres.value("SELECT now()");
    world.postgres.shows(&format!("now() > '{then}'::timestamptz + '5 s'"));
    let _daemon = world.run();
    world.cli(&["wait"]).succeeds("");
    assert_eq!(world.row("line", "1").unwrap()["name"], "north");
}

#[test]
fn rows_do_not_expire_while_a_live_cache_awaits_its_refresh() {
    let world = World::new();
    let _daemon = world.mirror(LINE, &[]);
    let query = "SELECT id, (SELECT max(name) FROM line) FROM line";
    world.register_with("line", &[("query_source", query), ("ttl_seconds", "2"), ("min_refresh_seconds", "600")]);
    assert_eq!(world.full_syncs("line"), 1);
    world.sql("UPDATE line SET name = 'new'");
    world.streams_for("8 s", || ());
    assert_eq!((world.full_syncs("line"), world.row("line", "1").unwrap()["max"].clone()), (1, "south".into()));
}
