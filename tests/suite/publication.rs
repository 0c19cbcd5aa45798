//! The publication that walcache keeps in step with the registry.

use crate::fixtures::{LINE, MACHINE, line, machine};
use crate::support::World;

const LINE_IS_PUBLISHED: &str = "EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = 'line'::regclass)";

#[test]
fn a_table_that_loses_its_key_is_unpublished_once_a_lock_allows() {
    let world = World::new();
    let daemon = world.mirror(LINE, &[line()]);
    daemon.terminate();
    world.sql("ALTER TABLE line DROP CONSTRAINT line_pkey");
    let mut indexer = world.postgres.begin("LOCK line IN SHARE UPDATE EXCLUSIVE MODE");
    let daemon = world.run();
    daemon.logs("cannot unpublish");
    indexer.batch_execute("COMMIT").unwrap();
    world.postgres.shows(&format!("NOT {LINE_IS_PUBLISHED}"));
    world.sql("UPDATE line SET name = 'east'");
}

#[test]
fn a_locked_table_stays_published_and_holds_up_no_other() {
    let world = World::new();
    world.mirror(&[MACHINE, LINE].concat(), &[machine(), line()]).terminate();
    let mut migration = world.postgres.begin("LOCK line");
    let _daemon = world.run();
    world.follows(&machine(), "ALTER TABLE machine ADD rpm int DEFAULT 7");
    world.postgres.confirms(LINE_IS_PUBLISHED);
    migration.batch_execute("INSERT INTO line VALUES (3, 'east'); COMMIT").unwrap();
    world.settles(&line());
}

#[test]
fn a_removed_cache_leaves_the_publication() {
    let world = World::new();
    let _daemon = world.mirror(LINE, &[line()]);
    world.sql("DELETE FROM kv_cache_table");
    world.postgres.shows(&format!("NOT {LINE_IS_PUBLISHED}"));
}

#[test]
fn a_table_that_was_being_written_while_it_got_published_goes_on_streaming() {
    let world = World::new();
    let _daemon = world.mirror(LINE, &[]);
    let mut writer = world.postgres.begin("INSERT INTO line VALUES (3, 'east')");
    world.register("line");
    world.postgres.shows(LINE_IS_PUBLISHED);
    world.reaches("line", "syncing");
    writer.batch_execute("INSERT INTO line VALUES (4, 'west'); COMMIT").unwrap();
    world.settles(&line());
    world.follows(&line(), "UPDATE line SET name = 'hall'");
}
