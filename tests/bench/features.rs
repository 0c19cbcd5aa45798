//! What only walcache does, each at a small size and a large one. A cost that grows with the size shows at a glance.

mod distance;
mod memory;
mod models;
mod operations;
mod queries;
mod shapes;
mod surroundings;

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::report::{Figure, median};
use crate::support::{Commands, Oracle, Process, World, equal, eventually_within};
use crate::workload::{self, TABLE};

pub const ALL: &[Feature] = &[
    Feature {
        name: "global",
        about: "one update, by kB of global:config",
        sizes: [20, 20_000],
        measure: surroundings::global,
    },
    Feature {
        name: "models",
        about: "rows/s from a backlog under each read model, by rows",
        sizes: [20_000, 100_000],
        measure: models::drain,
    },
    Feature { name: "wide", about: "rows of 200 columns, all updated", sizes: [500, 5000], measure: shapes::wide },
    Feature {
        name: "jsonb",
        about: "rows with 100 kB of jsonb, all changed in it",
        sizes: [20, 200],
        measure: shapes::jsonb,
    },
    Feature {
        name: "toasted",
        about: "rows with 10 kB out of line, all updated beside it",
        sizes: [300, 3000],
        measure: shapes::toasted,
    },
    Feature {
        name: "hot-row",
        about: "transactions that update the same row",
        sizes: [5000, 50_000],
        measure: shapes::hot_row,
    },
    Feature {
        name: "uuid-keys",
        about: "rows keyed by uuid, all updated",
        sizes: [10_000, 100_000],
        measure: shapes::uuid_keys,
    },
    Feature {
        name: "text-keys",
        about: "rows keyed by text, all updated",
        sizes: [10_000, 100_000],
        measure: shapes::text_keys,
    },
    Feature { name: "deletes", about: "rows, all deleted", sizes: [10_000, 100_000], measure: shapes::deletes },
    Feature { name: "truncate", about: "rows, truncated", sizes: [20_000, 200_000], measure: shapes::truncate },
    Feature {
        name: "refresh",
        about: "ranked rows, of which one changes",
        sizes: [10_000, 100_000],
        measure: shapes::refresh,
    },
    Feature {
        name: "subscribers",
        about: "subscribers that each hear of 5,000 updated rows",
        sizes: [5, 50],
        measure: operations::subscribers,
    },
    Feature {
        name: "verify",
        about: "`walcache verify`, by rows",
        sizes: [10_000, 100_000],
        measure: operations::verify,
    },
    Feature {
        name: "resync",
        about: "`walcache resync` with nothing to correct, by rows",
        sizes: [10_000, 100_000],
        measure: operations::resync,
    },
    Feature {
        name: "removal",
        about: "a cache leaves the registry, by rows",
        sizes: [20_000, 200_000],
        measure: operations::removal,
    },
    Feature {
        name: "restart",
        about: "a stop and a start with global:config, by rows",
        sizes: [10_000, 100_000],
        measure: operations::restart,
    },
    Feature {
        name: "wait",
        about: "`walcache wait` after one update, by rows",
        sizes: [10_000, 100_000],
        measure: operations::wait,
    },
    Feature {
        name: "crowded",
        about: "1,000 rows in a Redis with that many keys of other applications",
        sizes: [500_000, 5_000_000],
        measure: surroundings::crowded,
    },
    Feature {
        name: "delay",
        about: "a round trip of 5 ms to each server, by rows",
        sizes: [5000, 50_000],
        measure: distance::delay,
    },
    Feature {
        name: "idle",
        about: "CPU while nothing changes, by caches",
        sizes: [10, 1000],
        measure: surroundings::idle,
    },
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

fn figure(name: &'static str, value: f64) -> Figure {
    Figure { name, value }
}

fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// How long a command of walcache takes to succeed, with the start of its process.
fn command_ms(world: &World, arguments: &[&str]) -> f64 {
    let took = seconds(|| {
        let output = world.walcache.command(arguments).output().unwrap();
        assert!(output.status.success(), "{arguments:?}: {output:?}");
    });
    took * 1e3
}

/// The milliseconds until all that is committed shows in Redis.
fn until_applied(world: &World) -> f64 {
    command_ms(world, &["wait", "--timeout", &PATIENCE.as_secs().to_string()])
}

/// Adds the longest time for which one command or `EXEC` kept Redis from its other clients during `work`, in whole
/// milliseconds. Then checks the caches, with no waiting.
fn stalls(world: &World, oracles: &[&Oracle], work: impl FnOnce() -> Vec<Figure>) -> Vec<Figure> {
    // The slow log leaves `EXEC` out.
    world.redis.run(&["CONFIG", "SET", "latency-monitor-threshold", "1"]);
    let mut figures = work();
    let events: Vec<Vec<String>> = world.redis.command(&["LATENCY", "LATEST"]);
    let longest = events.iter().filter(|event| event[0].ends_with("command")).flat_map(|event| event[3].parse());
    figures.push(figure("longest Redis command ms", longest.fold(0.0, f64::max)));
    oracles.iter().for_each(|oracle| world.compare(oracle).unwrap());
    figures
}

/// Registers a query outside `global:config`.
fn register(world: &World, table: &str, oracle: &Oracle) {
    world.register_with(
        table,
        &[("cache_name", &oracle.cache), ("query_source", &oracle.query), ("in_global", "false")],
    );
}

/// Registers queries, and waits for their first fill.
fn cache(world: &World, caches: &[(&str, &Oracle)]) {
    caches.iter().for_each(|(table, oracle)| register(world, table, oracle));
    await_live(world, caches.len());
}

fn items() -> Oracle {
    Oracle::table(TABLE).not_in_global()
}

/// A daemon that has cached `rows` rows of the usual table.
fn filled(world: &World, rows: u64) -> Process {
    workload::load(world, rows, rows);
    let daemon = world.run();
    cache(world, &[(TABLE, &items())]);
    daemon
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
