//! `walcache bench`.

use serde_json::Value;

use crate::fixtures::{MACHINE, machine};
use crate::support::{Signal, World, equal, holds};

const SHORT: &[&str] = &["bench", "--rate", "100", "--duration", "300ms"];

/// Every slot, publication, schema, table and key.
fn inventory(world: &World) -> (String, Vec<String>) {
    let names = "SELECT string_agg(name, ' ' ORDER BY name) FROM (
                     SELECT slot_name FROM pg_replication_slots UNION ALL SELECT pubname FROM pg_publication
                     UNION ALL SELECT nspname FROM pg_namespace
                     UNION ALL SELECT relname FROM pg_class WHERE oid >= 16384) names(name)";
    (world.postgres.value(names), world.redis.keys(""))
}

#[test]
fn it_measures_beside_a_running_daemon_and_leaves_nothing() {
    let world = World::new().with("CACHE_PREFIX", "dev").with("WALCACHE_JSON_STYLE", "node");
    world.sql("CREATE TABLE directus_collections (collection text PRIMARY KEY); INSERT INTO directus_collections VALUES ('machine')");
    let _daemon = world.mirror(MACHINE, &[machine()]);
    world.cli(&["wait"]).succeeds("");
    let before = inventory(&world);
    let report: Value = serde_json::from_str(&world.cli(&[SHORT, &["--json"]].concat()).succeeds("").stdout).unwrap();
    assert_eq!([&report["commits"], &report["rate"]], [30, 100]);
    let ms = |pointer| report.pointer(pointer).and_then(Value::as_f64).unwrap();
    assert!(["/p50_ms", "/p99_ms", "/max_ms", "/from_write/max_ms"].map(ms).is_sorted(), "{report}");
    assert!(ms("/from_write/p50_ms") > ms("/p50_ms"), "{report}");
    assert_eq!(inventory(&world), before);
    world.follows(&machine(), "UPDATE machine SET name = 'saw'");
    assert_eq!(world.full_syncs("machine"), 1);
}

#[test]
fn it_needs_no_daemon_and_refuses_bad_options() {
    let world = World::new();
    let before = inventory(&world);
    world.cli(SHORT).succeeds("30 commits").succeeds("P99");
    world.cli(&["bench", "--rate", "0"]).refuses(2, "--rate");
    world.cli(&["bench", "--duration", "10h"]).refuses(1, "lower --rate or --duration");
    assert_eq!(inventory(&world), before);
}

#[test]
fn it_cleans_up_after_an_interrupt_or_a_failure() {
    let world = World::new();
    let before = inventory(&world);
    let writing = || {
        let mut bench = world.walcache.spawn(&["bench", "--duration", "5m"]);
        let rows = || world.redis.keys("").iter().filter(|key| key.contains(":config.bench.")).count();
        bench.wait_until("it writes", || holds(rows(), |&rows| rows > 0));
        bench
    };
    assert_eq!(writing().stop_with(Signal::SIGINT).code(), Some(1));
    assert_eq!(inventory(&world), before);

    let mut bench = writing();
    world.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'walcache bench'");
    assert_eq!((bench.wait().code(), bench.stdout()), (Some(1), String::new()));
    assert_eq!(inventory(&world), before);

    // An open transaction holds up the creation of the slot.
    let _open = world.postgres.begin("SELECT pg_current_xact_id()");
    let mut bench = world.walcache.spawn(SHORT);
    bench.wait_until("it has a slot", || equal(world.postgres.value("SELECT count(*) FROM pg_replication_slots"), "1"));
    assert_eq!(bench.stop_with(Signal::SIGTERM).code(), Some(1));
    assert_eq!(inventory(&world), before);
}
