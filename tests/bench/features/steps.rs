//! The steps that the features' measurements share.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::report::{Figure, figure, median};
use crate::support::{Commands, Oracle, Process, World, equal, eventually_within};
use crate::workload::{self, TABLE};

pub const PATIENCE: Duration = Duration::from_secs(300);
/// How many changes a median is taken of.
pub const SAMPLES: u64 = 300;

pub fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// How long a command of walcache takes to succeed, with the start of its process.
pub fn command_ms(world: &World, arguments: &[&str]) -> f64 {
    let took = seconds(|| {
        let output = world.walcache.command(arguments).output().unwrap();
        assert!(output.status.success(), "{arguments:?}: {output:?}");
    });
    took * 1e3
}

/// The milliseconds until all that is committed shows in Redis.
pub fn until_applied(world: &World) -> f64 {
    command_ms(world, &["wait", "--timeout", &PATIENCE.as_secs().to_string()])
}

/// Adds the longest time for which one command or `EXEC` kept Redis from its other clients during `work`, in whole
/// milliseconds. Then checks the caches, with no waiting.
pub fn stalls(world: &World, oracles: &[&Oracle], work: impl FnOnce() -> Vec<Figure>) -> Vec<Figure> {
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
pub fn register(world: &World, table: &str, oracle: &Oracle) {
    world.register_with(
        table,
        &[("cache_name", &oracle.cache), ("query_source", &oracle.query), ("in_global", "false")],
    );
}

/// Registers queries, and waits for their first fill.
pub fn cache(world: &World, caches: &[(&str, &Oracle)]) {
    caches.iter().for_each(|(table, oracle)| register(world, table, oracle));
    await_live(world, caches.len());
}

/// The same, where each cache is named after its table.
pub fn cache_tables(world: &World, oracles: &[Oracle]) {
    cache(world, &oracles.iter().map(|oracle| (oracle.cache.as_str(), oracle)).collect::<Vec<_>>());
}

pub fn items() -> Oracle {
    Oracle::table(TABLE).not_in_global()
}

/// A daemon that has cached `rows` rows of the usual table.
pub fn filled(world: &World, rows: u64) -> Process {
    workload::load(world, rows, rows);
    let daemon = world.run();
    cache(world, &[(TABLE, &items())]);
    daemon
}

pub fn await_live(world: &World, count: usize) {
    eventually_within(PATIENCE, "every cache to be live", || {
        let status = world.walcache.try_status()?;
        let caches = status["caches"].as_array().into_iter().flatten();
        equal(caches.filter(|cache| cache["state"] == "live" && cache["name"] != "kv_cache_table").count(), count)
    });
}

pub fn oracle(cache: &str, query: &str) -> Oracle {
    Oracle::new(cache, query).not_in_global()
}

pub fn full_syncs(world: &World, cache: &str) -> serde_json::Value {
    world.walcache.cache_status(cache).unwrap()["full_syncs"].take()
}

/// The median milliseconds from the end of each statement until a subscriber has heard `events` events of `cache`.
pub fn change_ms(world: &World, cache: &str, events: u64, statements: impl Iterator<Item = String>) -> f64 {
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
