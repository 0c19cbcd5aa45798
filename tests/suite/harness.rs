//! The other tests are only as good as their servers and their check.

use crate::support::{Commands, Oracle, World};

#[test]
fn servers_restart_on_the_same_port() {
    let world = World::new();
    world.sql("CREATE TABLE kept AS SELECT 7 AS id");
    world.redis.run(&["SET", "lost", "1"]);
    let events = world.subscribe("kept");
    world.redis.run(&["PUBLISH", "config.kept", "[1]"]);
    assert_eq!(events.next()[0], 1);

    world.postgres.restart();
    world.redis.restart();
    assert_eq!(world.postgres.value("SELECT id FROM kept"), "7");
    assert_eq!(world.redis.get("lost"), None);
}

#[test]
fn the_oracle_notices_each_kind_of_difference() {
    const ROW: &str = r#"{"id": 1, "n": 0.10000000000000000001}"#;
    let world = World::new();
    let oracle = Oracle::new("c", "SELECT 1 AS id, 0.10000000000000000001 AS n");
    let twice = format!(r#"{{"c": {{"1": {ROW}, "1": {ROW}}}}}"#);
    let damages: [&[&str]; 9] = [
        &["SET", "config.c.1", r#"{"id":1,"n":0.1}"#],
        &["DEL", "config.c.1"],
        &["HSET", "config.c.stray", "a", "b"],
        &["SADD", "config.c.index", "2"],
        &["DEL", "config.c.index"],
        &["SET", "global:config", r#"{"c":{"1":{"id":1,"n":0.1}}}"#],
        &["SET", "global:config", &twice],
        &["APPEND", "global:config", ","],
        &["DEL", "global:config"],
    ];
    for damage in damages {
        world.redis.run(&["FLUSHALL"]);
        world.redis.run(&["MSET", "config.c.1", ROW, "global:config", &format!(r#"{{"c": {{"1": {ROW}}} }}"#)]);
        world.redis.run(&["SADD", "config.c.index", "1"]);
        assert_eq!(world.compare(&oracle), Ok(()));
        world.redis.run(damage);
        assert!(world.compare(&oracle).is_err(), "{damage:?} went unnoticed");
    }
}
