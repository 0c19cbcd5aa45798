//! What only walcache does, each at a small size and a large one. A cost that grows with the size shows at a glance.

mod memory;
mod queries;

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::report::Figure;
use crate::support::{Oracle, World, equal, eventually_within};

pub const ALL: &[Feature] = &[
    Feature {
        name: "join",
        about: "a child moves to another parent, beside a direct change and one re-read's query; by parents",
        sizes: [100_000, 1_000_000],
        measure: queries::join,
    },
    Feature {
        name: "fan-out",
        about: "one row changes that many rows join",
        sizes: [10_000, 100_000],
        measure: queries::fan_out,
    },
    Feature {
        name: "caches",
        about: "that many caches, half of them joins, each with its own table",
        sizes: [200, 1000],
        measure: queries::many_caches,
    },
    Feature {
        name: "huge-transaction",
        about: "rows in one transaction",
        sizes: [200_000, 2_000_000],
        measure: memory::transaction,
    },
    Feature {
        name: "huge-fill",
        about: "rows in a first fill and a second sync",
        sizes: [1_000_000, 10_000_000],
        measure: memory::fill,
    },
    Feature {
        name: "huge-rows",
        about: "rows of 8 MiB in one transaction",
        sizes: [10, 100],
        measure: memory::large_rows,
    },
    Feature {
        name: "outage",
        about: "rows written while Redis is frozen",
        sizes: [200_000, 2_000_000],
        measure: memory::outage,
    },
];

pub struct Feature {
    pub name: &'static str,
    pub about: &'static str,
    pub sizes: [u64; 2],
    pub measure: fn(&World, u64) -> Vec<Figure>,
}

const PATIENCE: Duration = Duration::from_secs(300);
/// How many changes a median is taken of.
const SAMPLES: u64 = 300;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// Registers queries outside `global:config`, and waits for their first fill.
fn cache(world: &World, caches: &[(&str, &Oracle)]) {
    for (table, oracle) in caches {
        world.register_with(
            table,
            &[("cache_name", &oracle.cache), ("query_source", &oracle.query), ("in_global", "false")],
        );
    }
    await_live(world, caches.len());
}

fn await_live(world: &World, count: usize) {
    eventually_within(PATIENCE, "every cache to be live", || {
        let status = world.walcache.try_status()?;
        let caches = status["caches"].as_array().into_iter().flatten();
        equal(caches.filter(|cache| cache["state"] == "live" && cache["name"] != "kv_cache_table").count(), count)
    });
}

fn oracle(cache: &str, query: &str) -> Oracle {
    Oracle::new(cache, query).not_in_global()
}

fn full_syncs(world: &World, cache: &str) -> serde_json::Value {
    world.walcache.cache_status(cache).unwrap()["full_syncs"].take()
}

/// The median milliseconds from the end of each statement until a subscriber has heard `events` events of `cache`.
fn change_ms(world: &World, cache: &str, events: u64, statements: impl Iterator<Item = String>) -> f64 {
    let (mut client, mut connection) = (world.postgres.connect(), world.redis.connect());
    let mut subscriber = connection.as_pubsub();
    subscriber.subscribe(format!("config.{cache}")).unwrap();
    let delays = statements.map(|statement| {
        let sql = format!("WITH change AS ({statement} RETURNING 1) SELECT extract(epoch FROM max(clock_timestamp()))::float8 FROM change");
        let ended: f64 = client.query_one(&sql, &[]).unwrap().get(0);
        (0..events).for_each(|_| _ = subscriber.get_message().expect("an event"));
        (SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64() - ended) * 1e3
    });
    median(delays.collect())
}
