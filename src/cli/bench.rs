//! `walcache bench`
//!
//! It runs a pipeline of its own, which shares no table, slot, publication or key with any other.

mod measure;
mod scratch;

use std::time::{Duration, Instant};

use futures_util::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

use self::measure::{Latency, Report, measure};
use super::{Verdict, positive, say, say_json, say_table, while_busy};
use crate::error::{Error, Result, Scope};
use crate::observe::{CacheState, Status};
use crate::pipeline::Pipeline;
use crate::postgres::control::Control;
use crate::settings::{Config, Settings, duration};
use crate::store::Reader;

/// Bounds the room that the rows take on both servers.
const MOST_COMMITS: f64 = 500_000.0;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(super) struct Args {
    /// Commits a second, each of one row of about 250 bytes
    #[arg(long, default_value_t = 200, value_parser = positive)]
    rate: u32,
    /// How long to keep that up
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    duration: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(settings: &Settings, args: &Args) -> Result<Verdict> {
    if f64::from(args.rate) * args.duration.as_secs_f64() > MOST_COMMITS {
        return Err(Error::session(format_args!("that would be more than {MOST_COMMITS} commits"))
            .fix("lower --rate or --duration"));
    }
    let settings = scratch::settings(settings);
    let config = Config::new(&settings)?;
    // Both servers answer, and signals are ours, before there is anything to remove.
    Reader::connect(&config.redis, &config.keys).await?;
    let control = Control::connect(&config).await?;
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    let mut signals = kinds.into_iter().map(signal).collect::<Result<Vec<_>, _>>().map_err(Error::session)?;
    scratch::create(control.client(), &config).await?;
    drop(control);
    tracing::info!("the scratch schema, publication, slot and prefix are named {}", config.slot);

    let interrupted = select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv())));
    let measured = with_pipeline(&settings, interrupted, measure(&config, args)).await;
    let leftovers = scratch::remove(&config).await;
    leftovers.iter().for_each(|error| tracing::error!("{error}"));
    print(&measured?, args);
    Ok(Verdict::fine_if(leftovers.is_empty()))
}

/// Runs `work` once the scratch cache is live. The pipeline has its own thread, so it delays no reading of the clock.
async fn with_pipeline<T>(
    settings: &Settings,
    interrupted: impl Future,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let pipeline = Pipeline::start(settings)?;
    let when_live = async {
        until("the scratch cache", async || is_live(pipeline.status())).await?;
        work.await
    };
    let outcome = tokio::select! {
        outcome = when_live => outcome,
        _ = interrupted => Err(Error::session("interrupted")),
        _ = pipeline.finished() => Err(Error::session("the pipeline stopped")),
    };
    pipeline.stop();
    pipeline.finished().await.and(outcome)
}

/// Repeats `attempt` for as long as it says that a server is busy.
async fn until(what: &str, attempt: impl AsyncFn() -> Result<()>) -> Result<()> {
    let started = Instant::now();
    let pauses = std::iter::repeat(Duration::from_millis(20)).take_while(|_| started.elapsed() < PATIENCE);
    while_busy(pauses, attempt).await.map_err(|error| match error.scope {
        Scope::Busy => error.context(format_args!("waited {PATIENCE:?} for {what}")),
        _ => error,
    })
}

fn is_live(status: Status) -> Result<()> {
    if let Some(ignored) = status.ignored.first() {
        return Err(Error::session(&ignored.reason).fix("create a collection in Directus first"));
    }
    match status.caches.into_iter().find(|cache| cache.name == scratch::CACHE) {
        Some(cache) if cache.state == CacheState::Live => Ok(()),
        cache => Err(Error::busy(cache.and_then(|cache| cache.error).or(status.error).unwrap_or_else(|| {
            "a new slot waits for every open transaction that has written. Fix: end those, or try later".into()
        }))),
    }
}

fn print(report: &Report, args: &Args) {
    if args.json {
        return say_json(report);
    }
    let row = |start: &str, latency: &Latency| {
        let [p50, p99, max] = [latency.p50_ms, latency.p99_ms, latency.max_ms].map(|time| format!("{time:.2} ms"));
        [start.to_owned(), p50, p99, max]
    };
    say(format_args!("{} commits at {} a second ({} asked for)", report.commits, report.achieved_rate, report.rate));
    say_table(
        ["UNTIL IN REDIS", "P50", "P99", "MAX"],
        [row("from the commit's reply", &report.from_commit), row("from sending the write", &report.from_write)],
    );
}
