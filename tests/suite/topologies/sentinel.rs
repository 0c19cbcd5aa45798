//! Failovers of a Sentinel set.

use super::{CHANGE, loses_the_last_writes, settles, shows_at_once, start};
use crate::support::{Commands, Redis, World};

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
    let world = World::on_redis(Redis::sentinel_set());
    for (right, wrong, cause) in
        [("/main", "/mian", "mian"), ("watch-", "bad-", "sentinel_password"), ("data-", "bad-", "password")]
    {
        let walcache = world.walcache.with("REDIS_URL", &world.redis.url().replace(right, wrong));
        let outcome = walcache.cli(&["run"]).refuses(1, cause);
        assert!(!outcome.stderr.contains("secret"), "{outcome:?}");
    }
}

#[test]
fn the_sentinels_elect_a_primary_by_themselves() {
    let (world, _daemon) = start(Redis::sentinel_set(), "");
    let old = world.redis.primary_of("");
    world.redis.crash_and_elect(old, || world.sql(CHANGE));
    settles(&world);
    world.redis.rejoin(old);
    shows_at_once(&world, CHANGE);
}
