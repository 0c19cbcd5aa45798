//! `walcache diff`

use crate::fixtures::LINE;
use crate::support::{Commands, Oracle, World};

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
fn diff_says_when_it_has_stopped_collecting() {
    let world = World::new();
    world.mirror(LINE, &[Oracle::table("line")]).terminate();
    let many = "for id = 3, 110000 do redis.call('SADD', 'config.line.index', id); redis.call('SET', 'config.line.' .. id, '{}') end";
    world.redis.run(&["EVAL", many, "0"]);
    world.cli(&["diff", "line", "kv_cache_table"]).reports(1, "there may be more");
}
