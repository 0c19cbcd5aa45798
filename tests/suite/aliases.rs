//! Aliases: one name for the newest of several caches.

use crate::fixtures::{LINE, during};
use crate::support::{Commands, World};

fn named(world: &World, alias: &str) -> Option<String> {
    world.cli(&["wait"]).succeeds("");
    world.redis.get(&format!("alias.{alias}"))
}

#[test]
fn an_alias_switches_when_the_next_version_is_filled_and_back_when_it_goes() {
    let world = World::new();
    let daemon = world.mirror(LINE, &[]);
    let version = |number| {
        let query = format!("SELECT id, {number} AS version FROM line");
        world.register_with(
            "line",
            &[("cache_name", &format!("hall_v{number}")), ("alias", "hall"), ("query_source", &query)],
        );
    };
    version(9);
    assert_eq!(named(&world, "hall").unwrap(), "hall_v9");
    let read = || {
        let script = "local name = redis.call('GET', 'alias.hall')
                      return {name, redis.call('GET', 'config.' .. name .. '.1'), redis.call('GET', 'global:config')}";
        let (name, row, global): (String, String, String) = world.redis.command(&["EVAL", script, "0"]);
        let global: serde_json::Value = serde_json::from_str(&global).unwrap();
        assert_eq!((global["hall"]["1"].to_string(), global.get(&name)), (row, None));
    };
    during(read, || {
        version(10);
        assert_eq!(named(&world, "hall").unwrap(), "hall_v10");
        world.cli(&["verify"]).succeeds("hall_v9: 2 rows, equal");
        daemon.kill();
        let _daemon = world.run();
        assert_eq!(named(&world, "hall").unwrap(), "hall_v10");
        world.sql("UPDATE kv_cache_table SET status = 'draft' WHERE cache_name = 'hall_v10'");
        assert_eq!(named(&world, "hall").unwrap(), "hall_v9");
    });
    world.sql("DELETE FROM kv_cache_table");
    let _daemon = world.run();
    assert_eq!(named(&world, "hall"), None);
    assert_eq!(world.global().as_object().unwrap().keys().collect::<Vec<_>>(), ["kv_cache_table"]);
}

#[test]
fn an_alias_goes_to_no_stale_cache_and_a_newcomer_of_its_name_gives_way() {
    let world = World::new();
    let _daemon = world.mirror(LINE, &[]);
    world.register_with("line", &[("cache_name", "hall_v1"), ("alias", "hall")]);
    world.register_with("line", &[("cache_name", "hall_v2")]);
    assert_eq!(named(&world, "hall").unwrap(), "hall_v1");
    world.sql("UPDATE kv_cache_table SET alias = 'hall', query_source = 'SELECT id, 1 / (id - id) FROM line' WHERE cache_name = 'hall_v2'");
    world.register_with("line", &[("cache_name", "hall")]);
    world.reaches("hall_v2", "error");
    world.reaches("hall", "error");
    world.reaches("hall_v1", "live");
    assert_eq!(world.redis.get("alias.hall").unwrap(), "hall_v1");
}

#[test]
fn add_and_doctor_know_that_an_alias_cannot_be_another_caches_name() {
    let world = World::new();
    world.sql(LINE);
    world.cli(&["add", "line", "--alias", "floor"]).succeeds("Added");
    world.cli(&["add", "line", "--name", "other", "--alias", "line"]).refuses(1, "an alias and a name");
    world.cli(&["add", "line", "--name", "floor"]).refuses(1, "an alias and a name");
    world.cli(&["add", "line", "--name", "floor", "--alias", "floor"]).succeeds("Added");
    world.cli(&["doctor"]).succeeds("No problems");
    world.register_with("line", &[("cache_name", "other"), ("alias", "line")]);
    world.cli(&["doctor"]).reports(1, "cache other: an alias and a name");
}
