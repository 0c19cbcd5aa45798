//! Aliases, `walcache diff`, and the quotes example of the manual.

use crate::fixtures::{LINE, during};
use crate::support::{Model, Oracle, World};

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
fn diff_compares_counts_ids_and_values() {
    let world = World::new();
    let _daemon = world.mirror(LINE, &[Oracle::table("line")]);
    world.register_with(
        "line",
        &[("cache_name", "same"), ("query_source", "SELECT name, id FROM line"), ("format", "hash")],
    );
    world.register_query("line", "other", "SELECT id + 1 AS id, name FROM line");
    world.cli(&["wait"]).succeeds("");
    world.cli(&["diff", "line", "same"]).succeeds("equal");
    let report = world.cli(&["diff", "line", "other"]).reports(1, "other: 2 rows").stdout;
    for finding in ["1 only in line: 1", "1 only in other: 3", "1 with other values (name): 2"] {
        assert!(report.contains(finding), "{report}");
    }
    world.cli(&["diff", "line", "sane"]).refuses(1, "did you mean \"same\"");
}

#[test]
fn the_quotes_example_works_and_a_rebuild_equals_the_stream() {
    let world = World::new();
    world.sql("CREATE TABLE kv_cache_table (id serial PRIMARY KEY, table_name text, cache_name text, query_source text, status text, date_deleted date)");
    let _daemon = world.run();
    world.sql(include_str!("../../sql/read_models.sql"));
    world.sql(include_str!("../../sql/quotes.sql"));
    assert_eq!(named(&world, "summary").unwrap(), "summary_v1");
    let ask = |command: &str| world.redis.command::<Vec<String>>(&command.split(' ').collect::<Vec<_>>());
    assert_eq!(world.row("summary_v1", "1").unwrap()["total"], 1500.0);
    assert_eq!(ask("SINTER lookup.worklist.tenant_id.acme lookup.worklist.approver.finance"), ["2"]);
    assert_eq!(ask("HMGET config.worklist.2 customer"), ["Valley Mills"]);
    let open = "ZINTER 3 sorted.recent.updated_at lookup.recent.tenant_id.acme lookup.recent.stage.open WEIGHTS 1 0 0";
    assert_eq!(ask(open), ["1", "2"]);
    let map = world.cli(&["explain"]).succeeds("quote_line -> summary_v1").stdout;
    for pattern in [
        "quote:summary:<tenant_id>:<id>",
        "lookup.worklist.approver.<approver>",
        "sorted.recent.updated_at",
        "alias.summary",
    ] {
        assert!(map.contains(pattern), "{map}");
    }

    world.sql("UPDATE quote_line SET quote_id = 2 WHERE id = 1; UPDATE quote SET updated_at = now(), approver = NULL WHERE id = 1");
    world.sql("DELETE FROM quote WHERE id = 4; UPDATE quote SET stage = 'open', approver = 'finance' WHERE id = 3");
    world.cli(&["wait"]).succeeds("");
    assert_eq!(ask(open), ["2", "3", "1"]);
    world.sql(
        "INSERT INTO kv_cache_table (table_name, status, cache_name, format, lookups, sorted_by, query_source)
         SELECT table_name, status, cache_name || '_rebuilt', format, lookups, sorted_by, query_source FROM kv_cache_table",
    );
    world.cli(&["wait"]).succeeds("");
    for cache in ["summary_v1", "worklist", "recent"] {
        assert_eq!(world.full_syncs(cache), 1);
        world.cli(&["diff", cache, &format!("{cache}_rebuilt")]).succeeds("equal");
    }
    let worklist = Model { lookups: vec!["tenant_id", "approver"], hash: true, ..Model::default() };
    for cache in ["worklist", "worklist_rebuilt"] {
        let query = "SELECT id, tenant_id, customer, approver FROM quote WHERE stage = 'open'";
        world.compare(&Oracle::new(cache, query).modelled(worklist.clone())).unwrap();
    }
}
