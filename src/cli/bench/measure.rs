//! Commits rows at a steady rate, and times each one's way to Redis. All times come from this machine's clock, so the
//! servers' clocks do not matter.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};
use tokio_postgres::types::Type;

use super::scratch::{CACHE, table};
use super::{Args, until};
use crate::cli::progress;
use crate::error::{Error, Result};
use crate::postgres::promptly;
use crate::settings::Config;
use crate::store::Subscription;

const SESSION: &str = "walcache bench";
/// Enough that a slow commit does not hold up the next one.
const WRITERS: usize = 8;

#[derive(Serialize)]
pub(super) struct Report {
    pub commits: usize,
    pub rate: u32,
    pub achieved_rate: f64,
    /// From Postgres's reply to the commit until a subscriber has the event, which is in the row's `EXEC`.
    #[serde(flatten)]
    pub from_commit: Latency,
    /// From sending the write, so with the trip to Postgres and its flush.
    pub from_write: Latency,
}

#[derive(Serialize)]
pub(super) struct Latency {
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
}

impl Latency {
    fn of(delays: impl Iterator<Item = Duration>) -> Self {
        let mut delays: Vec<_> = delays.collect();
        delays.sort_unstable();
        let at = |percent: usize| {
            let rank = (delays.len() * percent).div_ceil(100).saturating_sub(1);
            delays.get(rank).map_or(0.0, |delay| delay.as_micros() as f64 / 1e3)
        };
        Self { p50_ms: at(50), p99_ms: at(99), max_ms: at(100) }
    }
}

struct Commit {
    id: i64,
    sent: Instant,
    confirmed: Instant,
}

pub(super) async fn measure(config: &Config, args: &Args) -> Result<Report> {
    #[derive(Deserialize)]
    struct Event {
        row: Row,
    }
    #[derive(Deserialize)]
    struct Row {
        id: serde_json::Value,
    }
    let heard = Arc::new(Mutex::new(HashMap::<i64, Instant>::new()));
    let hearing = heard.clone();
    let _subscription = Subscription::open(&config.redis, &config.keys, CACHE, move |event| {
        let now = Instant::now();
        // The node style quotes it.
        let id = serde_json::from_slice(event).map(|event: Event| event.row.id.to_string().trim_matches('"').parse());
        if let Ok(Ok(id)) = id {
            hearing.lock().entry(id).or_insert(now);
        }
    })
    .await?;

    let (commits, took) = write(config, args).await?;
    until("the rows to reach Redis", async || match commits.len().saturating_sub(heard.lock().len()) {
        0 => Ok(()),
        missing => Err(Error::busy(format_args!("{missing} of {} have not", commits.len()))),
    })
    .await?;
    let heard = heard.lock();
    // An event that overtakes the commit's reply counts as no delay.
    let since = |start: fn(&Commit) -> Instant| {
        Latency::of(commits.iter().filter_map(|commit| Some(heard.get(&commit.id)?.duration_since(start(commit)))))
    };
    Ok(Report {
        commits: commits.len(),
        rate: args.rate,
        achieved_rate: (commits.len() as f64 / took.as_secs_f64()).round(),
        from_commit: since(|commit| commit.confirmed),
        from_write: since(|commit| commit.sent),
    })
}

/// Open loop: commits fall due at random, however Redis fares. A fixed beat could fall in step with a timer.
async fn write(config: &Config, args: &Args) -> Result<(Vec<Commit>, Duration)> {
    let sql = format!("INSERT INTO {} (id) VALUES ($1)", table(config));
    let writers = try_join_all((0..WRITERS).map(|_| async {
        let client = config.postgres.connect(SESSION, &[]).await?;
        let insert = promptly(client.prepare_typed(&sql, &[Type::INT8])).await?;
        Ok::<_, Error>((client, insert))
    }))
    .await?;
    let count = (f64::from(args.rate) * args.duration.as_secs_f64()).ceil() as u64;
    let (bar, start) = (progress::rows("measuring", count), Instant::now());
    let mut times: Vec<_> = (0..count).map(|_| start + args.duration.mul_f64(fastrand::f64())).collect();
    times.sort_unstable();
    let schedule = RefCell::new((1..).zip(times));
    // If Postgres cannot keep up, the rest of the schedule is left out.
    let cut_off = start + args.duration + Duration::from_secs(2);
    let next = || schedule.borrow_mut().next().filter(|_| Instant::now() < cut_off);
    let commits = try_join_all(writers.iter().map(async |(client, insert)| {
        let mut commits = Vec::new();
        while let Some((id, due)) = next() {
            sleep_until(due).await;
            let sent = Instant::now();
            promptly(client.execute(insert, &[&id])).await?;
            commits.push(Commit { id, sent, confirmed: Instant::now() });
            bar.inc(1);
        }
        Ok::<_, Error>(commits)
    }));
    Ok((commits.await?.into_iter().flatten().collect(), start.elapsed().max(args.duration)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let latency = Latency::of((1..=200).rev().map(Duration::from_millis));
        assert_eq!([latency.p50_ms, latency.p99_ms, latency.max_ms], [100.0, 198.0, 200.0]);
    }
}
