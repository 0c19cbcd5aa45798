//! A role with only `REPLICATION` and `SELECT`, on a publication that someone else owns.

use crate::fixtures::{LIBRARY, LINE, MACHINE, PARTITIONED, REGISTRY, both_modes, line, machine};
use crate::support::{Process, World, eventually, holds};

fn as_reader(schema: &str, published: &str) -> (World, Process) {
    let world = World::new().logged_in_as("reader:secret").with("WALCACHE_PUBLICATION", "theirs");
    let schema = format!(
        "{schema} {REGISTRY} CREATE PUBLICATION theirs FOR {published};
         CREATE ROLE reader LOGIN REPLICATION PASSWORD 'secret'; GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader"
    );
    let daemon = world.mirror(&schema, &[]);
    (world, daemon)
}

fn works_on(published: &str) {
    let (world, _daemon) = as_reader(PARTITIONED, published);
    world.fill_modes("item", &both_modes("item"));
    world.sql("INSERT INTO item VALUES (12, 'd'); UPDATE item SET id = 13 WHERE id = 1; DELETE FROM item WHERE id = 2");
    world.recovers("item", &both_modes("item"));
    assert_eq!(world.cli(&["status"]).code, Some(0));
}

#[test]
fn for_table() {
    works_on("TABLE item");
}

#[test]
fn for_all_tables() {
    works_on("ALL TABLES");
}

#[test]
fn via_the_partition_root() {
    works_on("TABLE item WITH (publish_via_partition_root)");
}

/// Waits until `line` is in `error` for `cause`, and gives the fix that it names.
#[track_caller]
fn fix_for(world: &World, cause: &str) -> String {
    let error = eventually(cause, || {
        holds(world.reaches("line", "error")["error"].as_str().unwrap().to_owned(), |error| error.contains(cause))
    });
    error.split_once("Fix: ").unwrap_or_else(|| panic!("no fix in: {error}")).1.to_owned()
}

#[test]
fn a_partial_publication_is_an_error_whose_fix_works() {
    let (world, _daemon) = as_reader(LINE, "TABLE kv_cache_table");
    world.register("line");
    let fix = fix_for(&world, "omits");
    assert_eq!(world.redis.keys("config.line."), [""; 0]);
    world.sql(&fix);
    world.recovers("line", &[line()]);
    let edits = [
        (14, "SET (publish = 'insert, update')", "omits some operations"),
        (15, "SET TABLE line WHERE (id > 1)", "row filter"),
        (15, "SET TABLE line (id)", "column list"),
    ];
    for (_, edit, cause) in edits.into_iter().filter(|(since, ..)| world.postgres.major_version() >= *since) {
        world.sql(&format!("ALTER PUBLICATION theirs {edit}"));
        let fix = fix_for(&world, cause);
        world.sql("DELETE FROM line WHERE id = 1; INSERT INTO line VALUES (1, random())");
        world.sql(&fix);
        world.recovers("line", &[line()]);
    }
}

#[test]
fn row_security_is_an_error_and_never_a_partial_cache() {
    let (world, _daemon) = as_reader(LINE, "TABLE line");
    world.register("line");
    world.settles(&line());
    world.sql("ALTER TABLE line ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON line USING (id = 1)");
    let fix = fix_for(&world, "security");
    assert!(fix.contains("BYPASSRLS"), "{fix}");
    world.compare(&line()).unwrap();
    world.sql("UPDATE line SET name = 'meanwhile'; ALTER ROLE reader BYPASSRLS");
    world.recovers("line", &[line()]);
}

#[test]
fn it_is_never_altered_even_by_a_role_that_could() {
    let world = World::new();
    let publish = "CREATE PUBLICATION walcache_postgres FOR TABLE machine, shelf;";
    world.sql(&[MACHINE, LINE, LIBRARY, publish].concat());
    let entries = "SELECT p.xmin, r.xmin, prrelid FROM pg_publication p, pg_publication_rel r ORDER BY prrelid";
    let before = world.postgres.rows(entries);
    let _daemon = world.mirror("", &[machine()]);
    world.register("line");
    fix_for(&world, "omits");
    world.sql("DELETE FROM kv_cache_table");
    world.vanishes("machine");
    world.cli(&["slot", "reset"]).succeeds("");
    assert_eq!(world.postgres.rows(entries), before);
}
