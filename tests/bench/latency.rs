//! Open-loop latency: transactions arrive at random, however the reader fares.
//!
//! Each is timed from Postgres's own commit timestamp until a subscriber hears from Redis that its key is set.
//! Polling for the key would take a core.

use std::collections::HashMap;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use postgres::{Client, Statement};

use crate::report::{Figure, figure, value};
use crate::support::{Commands, DEADLINE, World};
use crate::workload::{self, KEY_STEM, TABLE};

const WRITERS: usize = 8;
/// The transactions a second at which all are compared, and the load curve starts.
pub const USUAL_RATE: u64 = 1000;
const SATURATED_P50_MS: f64 = 100.0;

/// Writers, and a reader that notes when it first sees each id.
pub struct Probe<'a> {
    world: &'a World,
    writers: Vec<(Client, Statement)>,
    last_id: AtomicI64,
    sightings: Receiver<(i64, SystemTime)>,
}

impl<'a> Probe<'a> {
    /// `ids` blocks until it sees the next one, and ends with its server.
    pub fn new(world: &'a World, ids: impl Iterator<Item = i64> + Send + 'static) -> Self {
        let (sender, sightings) = channel();
        std::thread::spawn(move || ids.map(|id| (id, SystemTime::now())).try_for_each(|seen| sender.send(seen)));
        let writer = |_| {
            let mut client = world.postgres.connect();
            let insert = client.prepare(&workload::insert("$1::bigint", "$1")).unwrap();
            (client, insert)
        };
        Self { world, writers: (0..WRITERS).map(writer).collect(), last_id: 0.into(), sightings }
    }

    pub fn on_redis(world: &'a World) -> Self {
        world.redis.run(&["CONFIG", "SET", "notify-keyspace-events", "E$"]);
        let mut connection = world.redis.connect();
        redis::cmd("SUBSCRIBE").arg("__keyevent@0__:set").exec(&mut connection).unwrap();
        let keys = std::iter::from_fn(move || redis::Msg::from_owned_value(connection.recv_response().ok()?));
        Self::new(world, keys.filter_map(|key| key.get_payload::<String>().ok()?.strip_prefix(KEY_STEM)?.parse().ok()))
    }

    pub fn commits(&self) -> u64 {
        self.last_id.load(Ordering::Relaxed).cast_unsigned()
    }

    /// Commits one row at a time, as a Poisson process: a fixed beat could fall in step with a contender's timer.
    /// Returns when the reader has seen them all.
    pub fn load(&mut self, per_second: u64, length: Duration) -> Sample {
        let (before, start, last_id) = (self.commits(), Instant::now(), &self.last_id);
        std::thread::scope(|threads| {
            for (seed, (client, insert)) in (before..).zip(&mut self.writers) {
                threads.spawn(move || {
                    let (mut random, mut due) = (fastrand::Rng::with_seed(seed), start);
                    loop {
                        due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() * WRITERS as f64 / per_second as f64);
                        if due.max(Instant::now()) > start + length {
                            break;
                        }
                        std::thread::sleep(due.saturating_duration_since(Instant::now()));
                        client.execute(&*insert, &[&(last_id.fetch_add(1, Ordering::Relaxed) + 1)]).unwrap();
                    }
                });
            }
        });
        let mut seen_at = HashMap::new();
        while (seen_at.len() as u64) < self.commits() - before {
            let (id, at) = self.sightings.recv_timeout(DEADLINE).expect("the next row");
            if id.cast_unsigned() > before {
                seen_at.entry(id).or_insert(at);
            }
        }
        Sample { seen_at, length }
    }

    pub fn figures(&self, sample: &Sample) -> Vec<Figure> {
        let sql = format!(
            "SELECT id, extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8 FROM {TABLE} WHERE id = ANY($1)"
        );
        let ids: Vec<_> = sample.seen_at.keys().collect();
        let commits = self.world.postgres.connect().query(&sql, &[&ids]).unwrap();
        let seen_at = |id| sample.seen_at[&id].duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
        let mut delays: Vec<_> = commits.iter().map(|row| (seen_at(row.get(0)) - row.get::<_, f64>(1)) * 1e3).collect();
        delays.sort_by(f64::total_cmp);
        let percentile = |name, percent: usize| figure(name, delays[(delays.len() - 1) * percent / 100]);
        let rate = figure("tx/s", delays.len() as f64 / sample.length.as_secs_f64());
        vec![percentile("p50 ms", 50), percentile("p99 ms", 99), rate]
    }

    /// Doubles the load until the reader falls behind, or the machine cannot commit that fast.
    pub fn climb(&mut self, step: Duration) -> Vec<Vec<Figure>> {
        let mut steps = Vec::new();
        for rate in (0..8).map(|doublings| USUAL_RATE << doublings) {
            let sample = self.load(rate, step);
            let mut figures = self.figures(&sample);
            let saturated = value(&figures, "tx/s") < Some(0.85 * rate as f64)
                || value(&figures, "p50 ms") > Some(SATURATED_P50_MS);
            figures.push(figure("offered tx/s", rate as f64));
            steps.push(figures);
            if saturated {
                break;
            }
        }
        steps
    }
}

/// What the reader saw of one spell of load.
pub struct Sample {
    seen_at: HashMap<i64, SystemTime>,
    length: Duration,
}
