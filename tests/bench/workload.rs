//! The servers, the table and its rows, which are the same for every contender.

use crate::support::{Postgres, Redis, World};

pub const TABLE: &str = "item";
pub const KEY_STEM: &str = "config.item.";

/// Fresh servers with an empty table. Postgres's background work is kept out of the measurements.
pub fn world() -> World {
    let settings = ["shared_buffers=256MB", "max_wal_size=8GB", "autovacuum=off", "track_commit_timestamp=on"];
    let world = World::on(Postgres::new(&settings), Redis::new(&[]));
    world.sql(
        "CREATE TABLE item (id bigint PRIMARY KEY, status text, name text, line_id int, price numeric(10, 2),
                            weight float8, active bool, serial uuid, spec jsonb, updated_at timestamptz)",
    );
    world
}

/// Inserts the rows with ids from `first` to `last`, which are SQL expressions. Each is about 250 bytes of JSON.
pub fn insert(first: &str, last: &str) -> String {
    format!(
        "INSERT INTO item
         SELECT n, 'published', 'Bearing \"' || n || '\"', n % 97, n % 100000 / 100.0, n % 1000 + 0.25, n % 2 = 0,
                md5(n::text)::uuid, jsonb_build_object('bay', n % 12, 'tag', 'ab'), clock_timestamp()
         FROM generate_series({first}, {last}) n"
    )
}

/// Commits the ids from 1 to `rows`, `each` to a transaction.
pub fn load(world: &World, rows: u64, each: u64) {
    let insert = insert("low", &format!("least(low + {each} - 1, {rows})"));
    world.sql(&format!("DO $$ BEGIN FOR low IN 1..{rows} BY {each} LOOP {insert}; COMMIT; END LOOP; END $$"));
    world.sql("VACUUM ANALYZE item");
    world.sql("CHECKPOINT");
}

/// How many rows the index in Redis lists.
pub fn cached(world: &World) -> u64 {
    world.redis.command(&["SCARD", &format!("{KEY_STEM}index")])
}
