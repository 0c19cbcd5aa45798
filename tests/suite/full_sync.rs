//! The full sync: first fill and repair, beside the stream.

use std::time::Duration;

use crate::fixtures::{GATE, LINE, MACHINE, during, every_mode, line, machine};
use crate::support::{Commands, Oracle, Proxy, World, equal, eventually, holds, seed};

/// Enough rows for a fill to take many writes.
const BIG: &str = "
    CREATE TABLE big (id int PRIMARY KEY, n int, pad text);
    INSERT INTO big SELECT id, 0, repeat('x', 100) FROM generate_series(1, 30000) id;";

#[test]
fn writes_during_a_fill_are_not_lost_and_a_large_cache_comes_and_goes_in_one_event() {
    let mut rng = fastrand::Rng::with_seed(seed());
    let world = World::new();
    let _daemon = world.mirror(BIG, &[]);
    let mut session = world.postgres.connect();
    let write = || {
        let [updated, deleted, inserted] = [(); 3].map(|()| rng.u32(1..33_000));
        let sql = format!(
            "UPDATE big SET n = n + 1 WHERE id = {updated};
             DELETE FROM big WHERE id = {deleted};
             INSERT INTO big VALUES ({inserted}, -1, '') ON CONFLICT DO NOTHING"
        );
        session.batch_execute(&sql).unwrap();
        std::thread::sleep(Duration::from_millis(1));
    };
    let events = world.subscribe("big");
    during(write, || {
        world.register("big");
        world.reaches("big", "live");
    });
    world.converges(&Oracle::table("big"));
    assert_eq!(events.next()["op"], "snapshot");

    world.cli(&["wait"]).succeeds("");
    let events = world.subscribe("big");
    world.sql("DELETE FROM kv_cache_table");
    assert_eq!(events.next()["op"], "drop");
    world.vanishes("big");
}

#[test]
fn a_transaction_open_at_registration_is_not_lost() {
    let world = World::new();
    let _daemon = world.mirror(MACHINE, &[]);
    let mut session = world.postgres.begin("INSERT INTO machine VALUES (9, 'in neither stream nor snapshot')");
    world.register("machine");
    world.postgres.shows("EXISTS (SELECT FROM pg_publication_tables WHERE tablename = 'machine')");
    world.reaches("machine", "syncing");
    world.streams_for("0 s", || assert_eq!(world.global().get("machine"), None));
    session.batch_execute("COMMIT").unwrap();
    world.converges(&machine());
}

#[test]
fn a_fill_survives_being_killed() {
    let world = World::new();
    let mut daemon = world.mirror(BIG, &[]);
    world.register("big");
    for progress in [1, 15_000] {
        let filled = || world.redis.command::<u32>(&["SCARD", "config.big.index"]);
        eventually("the fill to get under way", || holds(filled(), |rows| *rows >= progress));
        daemon.kill();
        if let Some(entry) = world.global().get("big") {
            assert!(entry.as_object().unwrap().len() > 29_000, "global:config shows part of a first fill");
        }
        world.sql(&format!("DELETE FROM big WHERE id % 100 = {progress} % 7; UPDATE big SET n = n + 1 WHERE id < 50"));
        daemon = world.run();
    }
    world.settles(&Oracle::table("big"));
}

#[test]
fn a_first_fill_removes_strays_from_its_own_namespace_only() {
    let world = World::new();
    let neighbours = ["config.machine", "config.machines.1", "dev:config.machine.1", "session:1"];
    for key in neighbours.iter().chain(&["config.machine.1", "config.machine.3", "config.machine.not.an.id"]) {
        world.redis.run(&["SET", key, "old"]);
    }
    world.redis.run(&["SADD", "config.machine.index", "3", "77"]);
    world.redis.run(&["HSET", "config.machine.hash", "a", "b"]);
    let _daemon = world.mirror(MACHINE, &[machine()]);
    for key in neighbours {
        assert_eq!(world.redis.get(key).as_deref(), Some("old"), "{key}");
    }
}

#[test]
fn a_forced_sync_repairs_damage() {
    let world = World::new().with("CACHE_PREFIX", "dev");
    let _daemon = world.mirror(MACHINE, &[machine()]);
    world.redis.run(&["MSET", "dev:config.machine.1", "{}", "dev:config.machine.9", "{}"]);
    world.redis.run(&["SREM", "dev:config.machine.index", "2"]);
    world.redis.run(&["SADD", "dev:config.machine.index", "8"]);
    world.force_sync("machine");
    world.converges(&machine());
}

#[test]
fn a_forced_sync_covers_the_named_cache_or_all() {
    let world = World::new();
    let _daemon = world.mirror(&[MACHINE, LINE].concat(), &[machine(), line()]);
    let counts = || [world.full_syncs("machine"), world.full_syncs("line")];
    let [machines, lines] = counts();

    world.force_sync("no such cache");
    world.force_sync("machine");
    eventually("one sync", || holds(counts(), |now| *now == [machines + 1, lines]));
    world.force_sync("");
    eventually("a sync of each", || holds(counts(), |now| *now == [machines + 2, lines + 1]));
}

#[test]
fn the_audit_repairs_what_nothing_else_can_notice() {
    let world = World::new().with("WALCACHE_GLOBAL_KEY", "off").with("WALCACHE_AUDIT_INTERVAL", "2s");
    world.mirror_every_mode().terminate();
    for Oracle { cache, .. } in every_mode() {
        world.redis.run(&["MSET", &format!("config.{cache}.2"), "{}", &format!("config.{cache}.77"), "{}"]);
    }
    let _daemon = world.run();
    world.recovers_every_mode();
}

#[test]
fn a_foreign_ttl_is_found_and_taken_off_rows_and_the_index() {
    let world = World::new();
    world.mirror(MACHINE, &[machine()]).terminate();
    let keys = ["config.machine.1", "config.machine.index"];
    let expire = || keys.iter().for_each(|key| world.redis.run(&["EXPIRE", key, "5000"]));
    let are_gone = || equal(keys.map(|key| world.redis.command::<i64>(&["TTL", key])), [-1, -1]);
    expire();
    world.cli(&["verify", "machine"]).reports(1, "stale: 1");
    let _daemon = world.run();
    world.cli(&["resync"]).succeeds("");
    assert_eq!(are_gone(), Ok(()));
    expire();
    eventually("the repair", are_gone);
}

#[test]
fn a_row_that_was_overwritten_while_walcache_was_down_is_repaired_at_start() {
    let world = World::new().with("WALCACHE_AUDIT_INTERVAL", "off");
    world.mirror(&format!("{MACHINE} {LINE}"), &[machine(), line()]).terminate();
    let untouched = world.full_syncs("line");
    world.redis.run(&["SET", "config.machine.2", r#"{"id":2}"#]);
    // The first commit rewrites the global key, which is what gives the row away.
    let proxy = Proxy::to(world.redis.port());
    proxy.lose_reply_to(&["origin", "EXEC\r\n"]);
    let daemon = world.walcache.with("REDIS_URL", &proxy.redis_url()).spawn(&["run"]);
    daemon.logs("reconnecting");
    world.settles(&machine());
    assert_eq!(world.full_syncs("line"), untouched);
}

#[test]
fn a_row_does_not_go_back_when_its_cache_turns_direct_during_a_backlog() {
    let world = World::new();
    let proxy = Proxy::to(world.postgres.port());
    let world = world.with("DATABASE_URL", &proxy.postgres_url());
    let schema = "CREATE TABLE t (id int PRIMARY KEY, n int, pad text); INSERT INTO t VALUES (1, 0, repeat('a', 1500))";
    let _daemon = world.mirror(schema, &[]);
    let cache = world.cache("t", "c", "SELECT id, n + 0 AS n FROM t");
    world.settles_as(&cache, "reread");
    proxy.slow_down(Duration::from_millis(10));
    world.sql("DO $$ BEGIN FOR i IN 1..4000 LOOP UPDATE t SET n = i; COMMIT; END LOOP; END $$");
    world.converges(&cache);
    let (events, syncs) = (world.subscribe("c"), world.full_syncs("c"));
    world.sql("UPDATE kv_cache_table SET query_source = 'SELECT id, n FROM t'");
    let values: Vec<_> = events.through("snapshot").iter().filter_map(|event| event["row"]["n"].as_u64()).collect();
    assert!(values.iter().all(|&n| n == 4000), "{values:?}");
    proxy.mend();
    world.settles_as(&cache, "direct");
    world.follows(&cache, "UPDATE t SET n = 0");
    assert_eq!(world.full_syncs("c"), syncs + 1);
}

#[test]
fn a_cache_that_is_refreshed_often_still_gets_its_audit() {
    let world = World::new().with("WALCACHE_AUDIT_INTERVAL", "3s");
    let daemon = world.mirror(MACHINE, &[]);
    world.register_with("machine", &[("format", "hash"), ("refresh_seconds", "1")]);
    world.reaches("machine", "live");
    daemon.terminate();
    world.redis.run(&["HSET", "config.machine.1", "name", "wrong"]);
    let _daemon = world.run();
    let name = || world.redis.command::<String>(&["HGET", "config.machine.1", "name"]);
    eventually("the audit", || equal(name(), "lathe"));
}

#[test]
fn a_timer_goes_on_while_its_audit_queues_behind_a_slow_one() {
    let world = World::new().with("WALCACHE_AUDIT_INTERVAL", "2s");
    let _daemon = world.mirror(&[MACHINE, GATE].concat(), &[]);
    world.settles(&world.cache("machine", "slow", "SELECT id, gated(name) FROM machine"));
    world.close_gate();
    world.stalls_at_gate();
    world.register_with("machine", &[("refresh_seconds", "3")]);
    world.has_synced("machine", 3);
}

#[test]
fn a_new_column_or_query_takes_no_walk_through_the_database_and_new_keys_do() {
    let world = World::new();
    let _daemon = world.mirror(LINE, &[line()]);
    let walks = |change: &str| {
        world.redis.run(&["CONFIG", "RESETSTAT"]);
        let before = world.full_syncs("line");
        world.sql(change);
        world.has_synced("line", before + 1);
        let has_walked = world.redis.command::<String>(&["INFO", "commandstats"]).contains("cmdstat_scan");
        world.cli(&["verify"]).succeeds("equal");
        has_walked
    };
    assert!(!walks("ALTER TABLE line ADD bay int DEFAULT 1"));
    assert!(!walks("UPDATE kv_cache_table SET query_source = 'SELECT * FROM line WHERE id = 1'"));
    assert!(walks("UPDATE kv_cache_table SET lookups = 'name'"));
    assert!(!walks("ALTER TABLE line DROP bay"));
    assert!(walks("UPDATE kv_cache_table SET lookups = NULL"));
    assert_eq!(world.redis.keys("lookup."), Vec::<String>::new());
}
