//! The publication that walcache keeps in step with the registry.

use crate::fixtures::{LINE, MACHINE, line, machine};
use crate::support::{World, equal, eventually, holds};

fn is_published(world: &World, table: &str) -> String {
    world.postgres.value(&format!("SELECT EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = '{table}'::regclass)"))
}

#[test]
fn a_table_that_loses_its_key_is_unpublished_once_a_lock_allows() {
    let world = World::new();
    let daemon = world.mirror(LINE, &[line()]);
    daemon.terminate();
    world.sql("ALTER TABLE line DROP CONSTRAINT line_pkey");
    let mut indexer = world.postgres.connect();
    indexer.batch_execute("BEGIN; LOCK line IN SHARE UPDATE EXCLUSIVE MODE").unwrap();
    let daemon = world.run();
    eventually("a failed attempt", || holds(daemon.log(), |log| log.contains("cannot unpublish")));
    indexer.batch_execute("COMMIT").unwrap();
    eventually("the table to leave the publication", || equal(is_published(&world, "line"), "f"));
    world.sql("UPDATE line SET name = 'east'");
}

#[test]
fn a_locked_table_stays_published_and_holds_up_no_other() {
    let world = World::new();
    world.mirror(&[MACHINE, LINE].concat(), &[machine(), line()]).terminate();
    let mut migration = world.postgres.connect();
    migration.batch_execute("BEGIN; LOCK line").unwrap();
    let _daemon = world.run();
    world.follows(&machine(), "ALTER TABLE machine ADD rpm int DEFAULT 7");
    assert_eq!(is_published(&world, "line"), "t");
    migration.batch_execute("INSERT INTO line VALUES (3, 'east'); COMMIT").unwrap();
    world.settles(&line());
}

#[test]
fn a_removed_cache_leaves_the_publication() {
    let world = World::new();
    let _daemon = world.mirror(LINE, &[line()]);
    world.sql("DELETE FROM kv_cache_table");
    eventually("the table to leave the publication", || equal(is_published(&world, "line"), "f"));
}

#[test]
fn a_table_that_was_being_written_while_it_got_published_goes_on_streaming() {
    let world = World::new();
    let _daemon = world.mirror(LINE, &[]);
    let mut writer = world.postgres.connect();
    writer.batch_execute("BEGIN; INSERT INTO line VALUES (3, 'east')").unwrap();
    world.register("line");
    eventually("the table to be published", || equal(is_published(&world, "line"), "t"));
    world.reaches("line", "syncing");
    writer.batch_execute("INSERT INTO line VALUES (4, 'west'); COMMIT").unwrap();
    world.settles(&line());
    world.follows(&line(), "UPDATE line SET name = 'hall'");
}
