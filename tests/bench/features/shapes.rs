//! Tables and changes of unusual shapes: a first fill, then one change to all of it.

use super::steps::{oracle, register, seconds, stalls, until_applied};
use crate::report::{Figure, figure};
use crate::support::World;

const ALL_ROWS: &str = "SELECT * FROM t";
const NARROW: &str = "n AS id, 0 AS version, md5(n::text) AS name";
const UPDATE: &str = "UPDATE t SET version = 1";

/// Caches `query` over a table `t` of `columns`, which are made from the row's number `n`.
fn measure(world: &World, rows: u64, columns: &str, query: &str, change: &str) -> Vec<Figure> {
    world.sql(&format!(
        "CREATE TABLE t AS SELECT {columns} FROM generate_series(1, {rows}) n; ALTER TABLE t ADD PRIMARY KEY (id)"
    ));
    world.sql("VACUUM ANALYZE t");
    let (_daemon, oracle) = (world.run(), oracle("t", query));
    stalls(world, &[&oracle], || {
        register(world, "t", &oracle);
        let fill = until_applied(world);
        let write = seconds(|| world.sql(change));
        vec![figure("fill ms", fill), figure("write ms", write * 1e3), figure("then in Redis ms", until_applied(world))]
    })
}

pub fn wide(world: &World, rows: u64) -> Vec<Figure> {
    let kinds = ["n", "'text ' || n", "n / 8.0::float8", "n % 2 = 0", "now()"];
    let columns: String = (3..200).map(|column| format!(", {} AS c{column}", kinds[column % kinds.len()])).collect();
    measure(world, rows, &format!("{NARROW}{columns}"), ALL_ROWS, UPDATE)
}

/// About 100 kB that do not compress.
const DOCUMENT: &str =
    "(SELECT jsonb_object_agg('key' || k, md5(n || ':' || k)) FROM generate_series(1, 2150) k) AS body";

pub fn jsonb(world: &World, rows: u64) -> Vec<Figure> {
    measure(world, rows, &format!("{NARROW}, {DOCUMENT}"), ALL_ROWS, "UPDATE t SET body = body || '{\"key1\": 1}'")
}

pub fn toasted(world: &World, rows: u64) -> Vec<Figure> {
    let body = "(SELECT string_agg(md5(n || ':' || k), '') FROM generate_series(1, 320) k) AS body";
    measure(world, rows, &format!("{NARROW}, {body}"), ALL_ROWS, UPDATE)
}

pub fn hot_row(world: &World, updates: u64) -> Vec<Figure> {
    let change = format!(
        "DO $$ BEGIN FOR n IN 1..{updates} LOOP UPDATE t SET version = n WHERE id = 1; COMMIT; END LOOP; END $$"
    );
    measure(world, 1000, NARROW, ALL_ROWS, &change)
}

pub fn uuid_keys(world: &World, rows: u64) -> Vec<Figure> {
    measure(world, rows, "md5(n::text)::uuid AS id, 0 AS version", ALL_ROWS, UPDATE)
}

pub fn text_keys(world: &World, rows: u64) -> Vec<Figure> {
    measure(world, rows, "'Größe \"' || n || '\": ' || md5(n::text) AS id, 0 AS version", ALL_ROWS, UPDATE)
}

pub fn deletes(world: &World, rows: u64) -> Vec<Figure> {
    measure(world, rows, NARROW, ALL_ROWS, "DELETE FROM t")
}

pub fn truncate(world: &World, rows: u64) -> Vec<Figure> {
    measure(world, rows, NARROW, ALL_ROWS, "TRUNCATE t")
}

pub fn refresh(world: &World, rows: u64) -> Vec<Figure> {
    let ranked = "SELECT *, rank() OVER (ORDER BY name) FROM t";
    let figures = measure(world, rows, NARROW, ranked, "UPDATE t SET version = 1 WHERE id = 1");
    assert_eq!(world.walcache.cache_status("t").unwrap()["mode"], "refresh");
    figures
}
