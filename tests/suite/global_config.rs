//! `global:config`: one JSON document of all caches, shared with other writers.

use serde_json::json;

use crate::fixtures::{LINE, MACHINE, during, line, machine};
use crate::support::{Commands, World, seed};

#[test]
fn entries_of_other_writers_are_kept() {
    let world = World::new();
    world.redis.run(&["SET", "global:config", r#"{"theirs": {"n": 12345678901234567890.5, "list": []}}"#]);
    let daemon = world.mirror(MACHINE, &[machine()]);
    world.follows(&machine(), "INSERT INTO machine SELECT n, repeat('x', 100) FROM generate_series(10, 500) n");
    daemon.kill();
    let _daemon = world.run();
    world.sql("DELETE FROM kv_cache_table");
    world.vanishes("machine");

    assert_eq!(world.global()["theirs"]["list"], json!([]));
    assert!(world.redis.get("global:config").unwrap().contains("12345678901234567890.5"));
}

#[test]
fn a_foreign_rewrite_is_merged_and_our_entries_are_repaired() {
    let world = World::new();
    let _daemon = world.mirror(MACHINE, &[machine()]);
    world.redis.run(&["SET", "global:config", r#"{"late":true,"machine":{"1":{"id":"damaged"}}}"#]);
    world.follows(&machine(), "UPDATE machine SET name = 'new' WHERE id = 2");
    assert_eq!(world.global()["late"], true);
}

#[test]
fn rows_grow_shrink_come_and_go() {
    let mut rng = fastrand::Rng::with_seed(seed());
    let world = World::new();
    let _daemon = world.mirror(&[MACHINE, LINE].concat(), &[machine(), line()]);
    for _ in 0..100 {
        let (table, id) = (["machine", "line"][rng.usize(..2)], rng.u8(1..6));
        world.sql(&match rng.u8(..3) {
            0 => format!("DELETE FROM {table} WHERE id = {id}"),
            _ => format!(
                "INSERT INTO {table} VALUES ({id}, repeat('é', {})) ON CONFLICT (id) DO UPDATE SET name = excluded.name",
                1 << rng.u8(..13)
            ),
        });
        world.converges(&machine());
        world.converges(&line());
    }
    world.follows(&line(), "DELETE FROM line");
    assert_eq!(world.global()["line"], json!({}));
}

#[test]
fn a_cache_can_stay_out() {
    let world = World::new();
    let _daemon = world.mirror(MACHINE, &[machine()]);
    world.follows(&machine().not_in_global(), "UPDATE kv_cache_table SET in_global = false");
    assert_eq!(world.reaches("machine", "live")["in_global"], false);
    world.follows(&machine().not_in_global(), "UPDATE machine SET name = 'new'");
    world.follows(&machine(), "UPDATE kv_cache_table SET in_global = true");
}

#[test]
fn the_key_can_be_off_or_renamed() {
    for (setting, expected) in [("off", &[][..]), ("site:all", &["site:all"])] {
        let world = World::new().with("WALCACHE_GLOBAL_KEY", setting);
        let _daemon = world.mirror(MACHINE, &[machine()]);
        world.follows(&machine(), "UPDATE machine SET name = 'new'");
        let mut others = world.redis.keys("");
        others.retain(|key| !key.starts_with("config.") && !key.starts_with("walcache:"));
        assert_eq!(others, expected);
    }
}

#[test]
fn a_removed_cache_leaves_it_beside_a_busy_foreign_writer() {
    let world = World::new();
    let _daemon = world.mirror(MACHINE, &[machine()]);
    let mut foreigner = world.redis.connect();
    let touch = || redis::cmd("APPEND").arg("global:config").arg(" ").exec(&mut foreigner).unwrap();
    during(touch, || {
        world.sql("DELETE FROM kv_cache_table");
        world.vanishes("machine");
    });
}
