//! DDL never makes a key hold another row silently.

use crate::support::{Commands, Oracle, World};

const COUPON: &str = "
    CREATE TABLE coupon (id int PRIMARY KEY, code int NOT NULL, name text);
    INSERT INTO coupon VALUES (1, 2, 'spring'), (2, 1, 'autumn');";
const TO_NATURAL_KEY: &str = "ALTER TABLE coupon DROP id, ADD PRIMARY KEY (code)";

#[track_caller]
fn keeps_its_rows_in_error(world: &World, words: &str) {
    world.cli(&["wait"]).refuses(1, words);
    assert_eq!(world.row("coupon", "2").unwrap()["name"], "autumn");
}

#[test]
fn other_id_columns_are_an_error_until_a_resync_by_name() {
    let world = World::new();
    let daemon = world.mirror(COUPON, &[Oracle::table("coupon")]);
    world.sql(TO_NATURAL_KEY);
    keeps_its_rows_in_error(&world, "the id is code and no longer id");
    world.cli(&["doctor"]).reports(1, "walcache resync coupon");
    world.cli(&["resync"]).refuses(1, "no longer id");

    daemon.terminate();
    let _daemon = world.run();
    keeps_its_rows_in_error(&world, "no longer id");
    world.redis.run(&["FLUSHALL"]);
    world.cli(&["wait"]).refuses(1, "no longer id");

    world.cli(&["resync", "coupon"]).succeeds("Synced");
    world.compare(&Oracle::table("coupon").keyed_by(&["code"])).unwrap();
    world.cli(&["doctor"]).succeeds("");
}

#[test]
fn so_is_a_change_while_it_is_stopped_until_an_edit() {
    let world = World::new();
    world.mirror(COUPON, &[Oracle::table("coupon")]).terminate();
    world.sql(&format!("{TO_NATURAL_KEY}; ALTER TABLE coupon RENAME code TO id"));
    let _daemon = world.run();
    keeps_its_rows_in_error(&world, "another column named id");
    world.sql("UPDATE kv_cache_table SET key_columns = 'id'");
    world.settles(&Oracle::table("coupon"));
}

#[test]
fn a_renamed_or_widened_column_or_a_table_in_its_place_is_the_same_id() {
    let world = World::new();
    let _daemon = world.mirror(COUPON, &[Oracle::table("coupon")]);
    for change in [
        "ALTER TABLE coupon RENAME id TO number",
        "ALTER TABLE coupon ALTER number TYPE bigint, DROP code",
        "CREATE TABLE next AS SELECT upper(name) AS name, number FROM coupon; ALTER TABLE next ADD PRIMARY KEY (number);
         DROP TABLE coupon; ALTER TABLE next RENAME TO coupon",
    ] {
        world.sql(change);
        world.settles(&Oracle::table("coupon").keyed_by(&["number"]));
    }
}

#[test]
fn so_is_another_column_behind_a_view() {
    let world = World::new();
    let _daemon = world.mirror(&format!("{COUPON} CREATE VIEW offer AS SELECT id, name FROM coupon"), &[]);
    world.settles(&world.cache("offer", "coupon", "SELECT * FROM offer"));
    world.sql("CREATE OR REPLACE VIEW offer AS SELECT code AS id, name FROM coupon");
    keeps_its_rows_in_error(&world, "the id is code and no longer id");
}

#[test]
fn so_is_another_column_inside_a_computed_id() {
    let world = World::new();
    let _daemon = world.mirror(COUPON, &[]);
    world.settles(&world.cache("coupon", "coupon", "SELECT id + 0 AS id, name FROM coupon"));
    world.sql("ALTER TABLE coupon RENAME id TO old_id; ALTER TABLE coupon RENAME code TO id");
    keeps_its_rows_in_error(&world, "another column named id");
}

#[test]
fn a_computed_id_may_gain_a_branch_but_not_a_column() {
    let (world, view) = (World::new(), "CREATE OR REPLACE VIEW offer AS SELECT");
    let _daemon = world.mirror(&format!("{COUPON} {view} id + 0 AS id, name FROM coupon"), &[]);
    let offers = world.cache("offer", "coupon", "SELECT * FROM offer");
    world.settles(&offers);
    world.sql(&format!("{view} id + 0 AS id, name FROM coupon UNION ALL SELECT code + 10, name FROM coupon"));
    world.settles(&offers);
    world.sql(&format!("{view} id + code * 10 AS id, name FROM coupon"));
    keeps_its_rows_in_error(&world, "another column named id");
}

#[test]
fn each_branch_keeps_its_own_columns() {
    let (world, view) = (World::new(), "CREATE OR REPLACE VIEW offer AS SELECT");
    let schema = format!("{COUPON} CREATE TABLE gift (id int PRIMARY KEY, code int); INSERT INTO gift VALUES (7, 8);");
    let _daemon = world.mirror(&format!("{schema} {view} code AS id, name FROM coupon"), &[]);
    let offers = world.cache("offer", "coupon", "SELECT * FROM offer");
    let with_gifts = |id| format!("{view} code AS id, name FROM coupon UNION ALL SELECT {id}, 'gift' FROM gift");
    world.settles(&offers);
    world.follows(&offers, &with_gifts("code"));
    for change in [with_gifts("id"), format!("{view} coalesce(id, 0) AS id, name FROM coupon")] {
        world.sql(&change);
        world.cli(&["wait"]).refuses(1, "keys would hold other rows");
    }
}
