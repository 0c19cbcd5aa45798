//! Sentinel, Redis Cluster, and a registry split over two pipelines. Faults under load are in `chaos::topologies`.

use crate::fixtures::{LINE, MACHINE, line, machine};
use crate::support::{Model, Oracle, Postgres, Process, Redis, World, eventually, holds};

const PART: &str = "
    CREATE TABLE part (id int PRIMARY KEY, bin int, price int);
    INSERT INTO part SELECT n, n % 7, n FROM generate_series(1, 60) n";
const CHANGE: &str = "UPDATE part SET price = price + 1, bin = (bin + 1) % 9";

/// A cache of each mode, and every kind of key.
fn parts() -> [Oracle; 3] {
    let sets = Model { lookups: vec!["bin"], sorted_by: vec!["price"], ..Model::default() };
    let hashes = Model { hash: true, ttl_seconds: Some(600), ..sets.clone() };
    [
        Oracle::table("part").modelled(sets.clone()),
        Oracle::new("taxed", "SELECT *, price * 2 AS gross FROM part").modelled(hashes),
        Oracle::new("dearest", "SELECT * FROM part ORDER BY price DESC LIMIT 9").modelled(sets),
    ]
}

fn start(redis: Redis, prefix: &str) -> (World, Process) {
    let world = World::on(Postgres::new(&[]), redis).with("CACHE_PREFIX", prefix);
    let daemon = world.mirror(PART, &[]);
    parts().iter().for_each(|oracle| world.register_oracle("part", oracle, &[]));
    parts().iter().zip(["direct", "reread", "refresh"]).for_each(|(oracle, mode)| world.settles_as(oracle, mode));
    (world, daemon)
}

#[track_caller]
fn settles(world: &World) {
    parts().iter().for_each(|oracle| world.settles(oracle));
}

/// When `wait` returns, every node has the commit.
#[track_caller]
fn shows_at_once(world: &World, sql: &str) {
    world.sql(sql);
    world.cli(&["wait"]).succeeds("");
    parts().iter().for_each(|oracle| assert_eq!(world.compare(oracle), Ok(()), "{}", oracle.cache));
}

fn everything_works(redis: Redis, prefix: &str, primaries_with_rows: usize) {
    let (world, daemon) = start(redis, prefix);
    let key = |name: &str| world.walcache.key(name);
    let holders = world.redis.primaries().into_iter().filter(|node| !node.scan(&key("config.")).unwrap().is_empty());
    assert_eq!(holders.count(), primaries_with_rows);
    assert_eq!(world.walcache.status()["atomic"] == false, primaries_with_rows > 1);

    let (events, full_syncs) = (world.subscribe("part"), world.full_syncs("part"));
    shows_at_once(&world, CHANGE);
    shows_at_once(&world, "DELETE FROM part WHERE id = 60");
    let steps: Vec<_> = events.through("delete").iter().map(|event| event["seq"].as_u64().unwrap()).collect();
    assert_eq!(steps, Vec::from_iter(steps[0]..steps[0] + 61));

    daemon.terminate();
    world.sql("DELETE FROM part WHERE id > 50");
    let daemon = world.run();
    shows_at_once(&world, CHANGE);
    assert_eq!(world.full_syncs("part"), full_syncs, "a plain restart needs no full sync");
    world.cli(&["verify"]).succeeds("part: 50 rows, equal");

    daemon.terminate();
    for id in 1..=9 {
        world.redis.run(&["DEL", &key(&format!("config.part.{id}"))]);
        world.redis.run(&["SET", &key(&format!("config.part.10{id}")), "{}"]);
    }
    world
        .cli(&["verify", "part"])
        .reports(1, "9 missing")
        .reports(1, "orphan: 101, 102, 103, 104, 105, 106, 107, 108, 109");
    let _daemon = world.run();
    world.cli(&["resync", "part"]).succeeds("Synced");
    assert_eq!(world.compare(&parts()[0]), Ok(()));
    events.through("snapshot");
    world.force_sync("part");
    events.through("snapshot");

    world.sql("DELETE FROM kv_cache_table");
    events.through("drop");
    world.cli(&["wait"]).succeeds("");
    let mut left = world.redis.keys("");
    left.retain(|name| !name.contains("kv_cache_table") && !name.starts_with(&key("walcache:")));
    assert_eq!(left, ["global:config"]);
    world.vanishes("part");
}

#[test]
fn everything_works_on_sentinel() {
    everything_works(Redis::sentinel_set(), "dev", 1);
}

#[test]
fn everything_works_in_one_slot_of_a_cluster() {
    everything_works(Redis::cluster(), "{dev}", 1);
}

#[test]
fn everything_works_across_a_cluster() {
    everything_works(Redis::cluster(), "dev", 3);
}

/// The checkpoint and the slot have passed the commit that the replica never got, and no later one repeats it.
fn loses_the_last_writes(world: &World, key: &str) {
    let primary = world.redis.primary_of(key);
    world.redis.crash_over(primary, || shows_at_once(world, CHANGE));
    settles(world);
    shows_at_once(world, CHANGE);
    world.redis.rejoin(primary);
}

#[test]
fn sentinel_promotes_a_replica_that_lacks_the_last_writes() {
    let (world, daemon) = start(Redis::sentinel_set(), "");
    world.redis.sentinels()[2].stop();
    shows_at_once(&world, CHANGE);
    world.redis.sentinels()[2].start();
    loses_the_last_writes(&world, "");
    assert!(!daemon.log().contains("secret"), "{}", daemon.log());
}

#[test]
fn a_primary_that_the_sentinels_have_left_gets_no_more_writes() {
    let (world, _daemon) = start(Redis::sentinel_set(), "");
    let old = world.redis.primary_of("");
    // The sentinels cannot demote it, as if they could not reach it.
    old.run(&["ACL", "SETUSER", "default", "-slaveof", "-replicaof"]);
    world.redis.abandon_primary();
    world.sql(CHANGE);
    settles(&world);
    let row = || old.command::<String>(&["GET", "config.part.1"]);
    let before = row();
    shows_at_once(&world, CHANGE);
    assert!(old.is_primary());
    assert_eq!(row(), before);
}

#[test]
fn a_wrong_sentinel_url_is_refused_without_its_passwords() {
    let world = World::on(Postgres::new(&[]), Redis::sentinel_set());
    for (right, wrong, cause) in
        [("/main", "/mian", "mian"), ("watch-", "bad-", "sentinel_password"), ("data-", "bad-", "password")]
    {
        let walcache = world.walcache.with("REDIS_URL", &world.redis.url().replace(right, wrong));
        let outcome = walcache.cli(&["run"]).refuses(1, cause);
        assert!(!outcome.stderr.contains("secret"), "{outcome:?}");
    }
}

#[test]
fn the_flush_of_any_one_node_is_healed_with_no_write_to_show_it() {
    let (world, _daemon) = start(Redis::cluster(), "dev");
    for primary in world.redis.primaries() {
        primary.run(&["FLUSHALL"]);
        settles(&world);
    }
}

#[test]
fn the_flush_of_any_one_node_while_walcache_is_down_is_healed() {
    let (world, mut daemon) = start(Redis::cluster(), "dev");
    for primary in world.redis.primaries() {
        daemon.terminate();
        primary.run(&["FLUSHALL"]);
        daemon = world.run();
        settles(&world);
    }
}

#[test]
fn a_node_without_the_checkpoint_loses_the_last_writes_or_restarts_empty() {
    let (world, _daemon) = start(Redis::cluster(), "dev");
    let home = world.redis.primary_of("dev:walcache:state").port();
    // The first node is the one in the URL.
    let away = |key: &String| ![home, world.redis.port()].contains(&world.redis.primary_of(key).port());
    let key = world.redis.keys("dev:config.part.").into_iter().find(away).unwrap();
    loses_the_last_writes(&world, &key);

    let primary = world.redis.primary_of(&key);
    primary.stop();
    _ = std::fs::remove_file(primary.data_dir().join("dump.rdb"));
    primary.start();
    settles(&world);
}

#[test]
fn the_daemon_outlives_the_node_in_its_url() {
    let (world, _daemon) = start(Redis::cluster(), "dev");
    world.redis.crash_over(&world.redis.servers[0], || ());
    world.sql(CHANGE);
    parts().iter().for_each(|oracle| world.converges(oracle));
}

#[test]
fn rows_follow_while_their_slots_are_moving() {
    let (world, _daemon) = start(Redis::cluster(), "dev");
    let (redis, keys) = (&world.redis, world.redis.keys("dev:config.part."));
    redis.reshard(&keys, redis.primaries()[1], || {
        world.sql(&format!("{CHANGE}; DELETE FROM part WHERE id < 9"));
        parts().iter().for_each(|oracle| world.converges(oracle));
    });
    shows_at_once(&world, CHANGE);
}

/// It is what a node that was behind leaves when it takes over.
#[test]
fn a_row_that_only_its_copy_and_its_sets_remember_is_found_and_removed() {
    let (world, daemon) = start(Redis::new(&[]), "");
    daemon.terminate();
    world.redis.run(&["HSET", "walcache:rows:cache:taxed", "99", r#"{"id":99,"bin":1,"price":5,"gross":10}"#]);
    world.redis.run(&["SADD", "lookup.taxed.bin.1", "99"]);
    world.redis.run(&["ZADD", "sorted.taxed.price", "5", "99"]);
    assert_eq!(world.redis.command::<u32>(&["HLEN", "walcache:rows:cache:taxed"]), 61);
    world.cli(&["verify", "taxed"]).reports(1, "orphan: 99");
    let _daemon = world.run();
    world.cli(&["resync", "taxed"]).succeeds("Synced");
    assert_eq!(world.compare(&parts()[1]), Ok(()));
}

#[test]
fn a_deposed_leader_writes_nothing_when_the_global_key_shares_its_node() {
    let redis = Redis::cluster();
    let node = |key: &str| redis.primary_of(key).port();
    let prefix = (0..).map(|n| format!("{{{n}}}")).find(|tag| node(tag) == node("global:config")).unwrap();
    let world = World::on(Postgres::new(&[]), redis).with("CACHE_PREFIX", &prefix);
    let daemon = world.mirror(PART, &[Oracle::table("part")]);
    let (home, state) = (world.redis.primary_of(&prefix), world.walcache.key("walcache:state"));
    // The daemon cannot take the lead back.
    home.run(&["ACL", "SETUSER", "default", "-hgetall"]);
    world.sql("UPDATE part SET bin = 8 WHERE id IN (1, 30, 60)");
    eventually("the change", || holds(world.global(), |global| global["part"]["1"]["bin"] == 8));
    let last = world.row("part", "1");
    home.run(&["HSET", &state, "owner", "another"]);
    world.sql(CHANGE);
    eventually("it to notice", || holds(daemon.log(), |log| log.contains("reconnecting")));
    assert_eq!(world.row("part", "1"), last);
}

#[test]
fn the_global_key_does_not_go_back_after_a_batch_that_one_node_missed() {
    let (world, daemon) = start(Redis::cluster(), "dev");
    let node = |key: &str| world.redis.primary_of(key);
    let others = [node("global:config").port(), node("dev:walcache:state").port()];
    let id = (1..=60).find(|id| !others.contains(&node(&format!("dev:config.part.{id}")).port())).unwrap().to_string();
    let full = node(&format!("dev:config.part.{id}"));
    full.run(&["CONFIG", "SET", "maxmemory", "1"]);
    world.sql(CHANGE);
    eventually("the refusal", || holds(daemon.log(), |log| log.contains("maxmemory")));
    // After a restart it is rebuilt from the rows, so it must never be ahead of them.
    assert_eq!(Some(world.global()["part"][&id].take()), world.row("part", &id));
    full.run(&["CONFIG", "SET", "maxmemory", "0"]);
    settles(&world);
}

#[test]
fn two_pipelines_split_a_registry() {
    let mut world = World::on(Postgres::new(&[]), Redis::cluster());
    world.sql(&format!("{MACHINE}{LINE}"));
    let pipeline = |name: &str, global_key| {
        let own = world.walcache.with("WALCACHE_REGISTRY", &format!("{name}_caches")).with("WALCACHE_SLOT", name);
        own.with("CACHE_PREFIX", &format!("{{{name}}}")).with("WALCACHE_GLOBAL_KEY", global_key)
    };
    let pipelines = [(pipeline("plant", "global:config"), machine()), (pipeline("floor", "off"), line())];
    let mut daemons = Vec::new();
    for (walcache, oracle) in &pipelines {
        world.walcache = walcache.clone();
        daemons.push(world.mirror("", std::slice::from_ref(oracle)));
    }
    let follows = |world: &World, index: usize| {
        let (walcache, oracle) = &pipelines[index];
        world.sql("UPDATE machine SET name = name || '+'; UPDATE line SET name = name || '+'");
        walcache.cli(&["wait"]).succeeds("");
        assert_eq!(oracle.compare(&world.postgres, &world.redis, walcache), Ok(()));
    };
    follows(&world, 0);
    follows(&world, 1);
    assert!(
        world.redis.keys("{plant}:config.line.").is_empty() && world.redis.keys("{floor}:config.machine.").is_empty()
    );
    let published = "SELECT string_agg(pubname || ' ' || tablename, ', ' ORDER BY pubname) FROM pg_publication_tables
                     WHERE tablename IN ('machine', 'line')";
    assert_eq!(world.postgres.value(published), "floor line, plant machine");

    daemons.remove(0).kill();
    follows(&world, 1);
    let _restarted = pipelines[0].0.spawn(&["run"]);
    eventually("the restart", || holds(pipelines[0].0.try_status()?, |status| status["running"] == true));
    follows(&world, 0);
}
