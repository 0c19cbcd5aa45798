//! One node of a cluster fails, or its slots move.

use super::{CHANGE, PART, loses_the_last_writes, parts, settles, shows_at_once, start};
use crate::support::{Commands, Oracle, Redis, World, eventually, holds};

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
    primary.stop_and_forget();
    primary.start();
    settles(&world);
}

#[test]
fn the_daemon_outlives_the_node_in_its_url_whose_replica_the_others_elect() {
    let (world, _daemon) = start(Redis::cluster(), "dev");
    world.redis.crash_and_elect(&world.redis.servers[0], || world.sql(CHANGE));
    parts().iter().for_each(|oracle| world.converges(oracle));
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
    let world = World::on_redis(redis).with("CACHE_PREFIX", &prefix);
    let daemon = world.mirror(PART, &[Oracle::table("part")]);
    let (home, state) = (world.redis.primary_of(&prefix), world.walcache.key("walcache:state"));
    // The daemon cannot take the lead back.
    home.run(&["ACL", "SETUSER", "default", "-hgetall"]);
    world.sql("UPDATE part SET bin = 8 WHERE id IN (1, 30, 60)");
    eventually("the change", || holds(world.global(), |global| global["part"]["1"]["bin"] == 8));
    let last = world.row("part", "1");
    home.run(&["HSET", &state, "owner", "another"]);
    world.sql(CHANGE);
    daemon.logs("reconnecting");
    assert_eq!(world.row("part", "1"), last);
}

#[test]
fn the_global_key_the_checkpoint_and_the_events_wait_for_a_node_that_refuses_a_batch() {
    let (world, daemon) = start(Redis::cluster(), "dev");
    let node = |key: &str| world.redis.primary_of(key);
    let others = [node("global:config").port(), node("dev:walcache:state").port()];
    let id = (1..=60).find(|id| !others.contains(&node(&format!("dev:config.part.{id}")).port())).unwrap().to_string();
    let full = node(&format!("dev:config.part.{id}"));
    full.set_full(true);
    world.publishes_nothing("part", || {
        let before_commit = world.postgres.value(&format!("{CHANGE}; SELECT pg_current_wal_insert_lsn()"));
        daemon.logs("maxmemory");
        world.postgres.confirms(&format!("'{}'::pg_lsn <= '{before_commit}'", world.checkpoint()));
    });
    // After a restart it is rebuilt from the rows, so it must never be ahead of them.
    assert_eq!(Some(world.global()["part"][&id].take()), world.row("part", &id));
    full.set_full(false);
    settles(&world);
}
