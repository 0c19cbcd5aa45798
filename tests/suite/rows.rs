//! Rows and their ids: changes, large values and keys.

use crate::fixtures::{MACHINE, machine, toasted};
use crate::support::{Commands, Oracle, World};

#[test]
fn changes_reach_the_prefixed_keys() {
    let world = World::new().with("CACHE_PREFIX", "dev");
    let _daemon = world.mirror(MACHINE, &[machine()]);
    for change in [
        "INSERT INTO machine VALUES (42, 'saw')",
        "UPDATE machine SET name = NULL WHERE id = 1",
        "UPDATE machine SET status = 'published' WHERE id = 3",
        "UPDATE machine SET status = 'archived' WHERE id = 2",
        "UPDATE machine SET id = 7 WHERE id = 1",
        "DELETE FROM machine WHERE id = 3",
        "TRUNCATE machine; INSERT INTO machine VALUES (42, 'drill')",
    ] {
        world.follows(&machine(), change);
    }
    assert_eq!(world.redis.keys("dev:config.machine."), ["dev:config.machine.42", "dev:config.machine.index"]);
    assert_eq!(world.redis.command::<i64>(&["TTL", "dev:config.machine.42"]), -1);
    let mut others = world.redis.keys("");
    others.retain(|key| !key.starts_with("dev:config.") && !key.starts_with("dev:walcache:"));
    assert_eq!(others, ["global:config"]);
}

#[test]
fn unchanged_large_values_are_kept() {
    let world = World::new();
    let doc = Oracle::published("doc");
    let schema = format!(
        "CREATE TABLE doc (id int PRIMARY KEY, status text, n int, body text, meta jsonb);
         INSERT INTO doc VALUES (1, 'published', 0, {}, jsonb_build_array({})), (2, 'draft', 0, {}, NULL)",
        toasted(1),
        toasted(2),
        toasted(3)
    );
    let _daemon = world.mirror(&schema, std::slice::from_ref(&doc));
    // The value is in Redis, then there under another id.
    world.follows(&doc, "UPDATE doc SET n = 1 WHERE id = 1");
    world.follows(&doc, "UPDATE doc SET id = 10 WHERE id = 1");
    // It is earlier in the same transaction, and newer than the one in Redis.
    world.follows(&doc, &format!("UPDATE doc SET body = {} WHERE id = 10; UPDATE doc SET n = 2", toasted(4)));
    // It is only in Postgres.
    world.follows(&doc, "UPDATE doc SET status = 'published' WHERE id = 2");
    // Each id's key holds the other row's value.
    world.follows(&doc, "UPDATE doc SET id = -id; UPDATE doc SET id = 12 + id");
}

#[test]
fn the_primary_key_is_the_id_without_an_id_column() {
    let world = World::new();
    let (stock, part) = (Oracle::table("stock").keyed_by(&["hall", "bin"]), Oracle::table("part").keyed_by(&["code"]));
    let schema = r"
        CREATE TABLE stock (bin text, hall text, n int, PRIMARY KEY (hall, bin));
        INSERT INTO stock (hall, bin, n) VALUES ('a:b', 'c', 1), ('a', 'b:c', 2), ('a\', ':', 3), ('', '', 4);
        CREATE TABLE part (code text PRIMARY KEY);
        INSERT INTO part VALUES ('a:b'), ('*'), ('é ü.x');";
    let _daemon = world.mirror(schema, &[stock.clone(), part.clone()]);
    assert_eq!(world.row("stock", r"a\:b:c").unwrap()["n"], 1);
    assert_eq!(world.row("stock", r"a\\:\:").unwrap()["n"], 3);

    world.follows(&stock, r"UPDATE stock SET bin = bin || '\' WHERE n < 3; DELETE FROM stock WHERE n = 3");
    world.follows(&part, r#"INSERT INTO part VALUES ('"q"\'); DELETE FROM part WHERE code = '*'"#);
}

#[test]
fn a_large_transaction_arrives() {
    let world = World::new();
    let _daemon = world.mirror(MACHINE, &[machine()]);
    world.follows(&machine(), "INSERT INTO machine SELECT n, md5(n::text) FROM generate_series(10, 10000) n");
    world.follows(&machine(), "DELETE FROM machine WHERE id % 3 > 0");
}
