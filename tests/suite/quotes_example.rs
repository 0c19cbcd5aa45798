//! The example in the manual's page on read models.

use crate::support::{Commands, Model, Oracle, World};

#[test]
fn the_quotes_example_works_and_a_rebuild_equals_the_stream() {
    let world = World::new();
    world.sql("CREATE TABLE kv_cache_table (id serial PRIMARY KEY, table_name text, cache_name text, query_source text, status text, date_deleted date)");
    let _daemon = world.run();
    world.sql(include_str!("../../sql/read_models.sql"));
    world.sql(include_str!("../../sql/quotes.sql"));
    world.cli(&["wait"]).succeeds("");
    assert_eq!(world.redis.get("alias.summary").unwrap(), "summary_v1");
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
