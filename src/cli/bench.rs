//! `walcache bench`
//!
//! A pipeline of its own, which shares no table, slot, publication or key with any other. All times come from this
//! machine's clock, so the servers' clocks do not matter.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use comfy_table::{Table, presets};
use futures_util::future::{select_all, try_join_all};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::{Verdict, progress, say, say_json};
use crate::engine::Daemon;
use crate::error::{Error, Result, Scope};
use crate::observe::CacheState;
use crate::postgres::control::{Control, role};
use crate::postgres::{promptly, slot};
use crate::settings::{Config, Settings, duration};
use crate::store::{Events, Reader, Subscription};

const CACHE: &str = "bench";
const SESSION: &str = "walcache bench";
/// Enough that a slow commit does not hold up the next one.
const WRITERS: usize = 8;
/// Bounds the room that the rows take on both servers.
const MOST_COMMITS: f64 = 500_000.0;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(super) struct Args {
    /// Commits a second, each of one row of about 250 bytes
    #[arg(long, default_value_t = 200, value_parser = |text: &str| text.trim().parse::<std::num::NonZeroU32>().map(u32::from))]
    rate: u32,
    /// How long to keep that up
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    duration: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    commits: usize,
    rate: u32,
    achieved_rate: f64,
    /// From Postgres's reply to the commit until a subscriber has the event, which is in the row's `EXEC`.
    #[serde(flatten)]
    from_commit: Latency,
    /// From sending the write, so with the trip to Postgres and its flush.
    from_write: Latency,
}

#[derive(Serialize)]
struct Latency {
    p50_ms: f64,
    p99_ms: f64,
    max_ms: f64,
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

pub(super) async fn run(settings: &Settings, args: &Args) -> Result<Verdict> {
    if f64::from(args.rate) * args.duration.as_secs_f64() > MOST_COMMITS {
        return Err(Error::session(format_args!("that would be more than {MOST_COMMITS} commits"))
            .fix("lower --rate or --duration"));
    }
    let config = Arc::new(scratch(settings)?);
    let name = &config.slot;
    // Both servers answer, and signals are ours, before there is anything to remove.
    Reader::connect(&config.redis, &config.keys).await?;
    let control = Control::connect(&config).await?;
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    let mut signals = kinds.into_iter().map(signal).collect::<Result<Vec<_>, _>>().map_err(Error::session)?;
    create(control.client(), &config).await?;
    drop(control);
    tracing::info!("the scratch schema, publication, slot and prefix are named {name}");

    // On a thread of its own, so that its work delays no reading of the clock.
    let daemon = Daemon::new(config.clone());
    let running = async {
        let runner = daemon.clone();
        let thread = tokio::task::spawn_blocking(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.map_err(Error::session)?.block_on(runner.run())
        });
        let outcome = thread.await;
        daemon.stop.cancel();
        outcome.map_err(Error::session)?
    };
    let measuring = async {
        let _stops = daemon.stop.clone().drop_guard();
        tokio::select! {
            report = measure(&daemon, args) => report,
            _ = select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))) => Err(Error::session("interrupted")),
            () = daemon.stop.cancelled() => Err(Error::session("the pipeline stopped")),
        }
    };
    let (ran, measured) = tokio::join!(running, measuring);

    let (in_postgres, in_redis) =
        tokio::join!(remove(&config), async { Reader::connect(&config.redis, &config.keys).await?.erase().await });
    let leftovers = [
        in_postgres.err().map(|error| {
            error.context("cannot clean up Postgres").fix(format_args!(
                "DROP SCHEMA {name} CASCADE; DROP PUBLICATION {name}; SELECT pg_drop_replication_slot('{name}');"
            ))
        }),
        in_redis
            .err()
            .map(|error| error.context("cannot clean up Redis").fix(format_args!("delete the keys *{name}:*"))),
    ];
    leftovers.iter().flatten().for_each(|error| tracing::error!("{error}"));
    print(&ran.and(measured)?, args);
    Ok(Verdict::fine_if(leftovers.iter().all(Option::is_none)))
}

/// The user's servers with fresh names. The prefix extends theirs, which an ACL or a hash tag may depend on.
fn scratch(settings: &Settings) -> Result<Config> {
    let name = format!("walcache_bench_{:08x}", fastrand::u32(..));
    let mut settings = settings.clone();
    settings.prefix = Some(match settings.prefix.as_deref().map(str::trim) {
        None | Some("") => name.clone(),
        Some(prefix) => format!("{prefix}:{name}"),
    });
    settings.registry = format!("{name}.walcache_bench_registry");
    (settings.slot, settings.publication) = (Some(name), None);
    (settings.global_key, settings.http) = ("off".into(), Some("off".into()));
    (settings.events, settings.audit_interval) = (Events::Pubsub, None);
    Config::new(&settings)
}

fn table(config: &Config) -> String {
    format!("{}.walcache_bench_rows", config.slot)
}

async fn create(client: &Client, config: &Config) -> Result<()> {
    // Beside Directus a registry row counts only if it names a collection. Its query need not read that table.
    let directus = "SELECT oid::regclass::text FROM pg_class WHERE relname = 'directus_collections' AND relkind = 'r'
                    ORDER BY pg_table_is_visible(oid) DESC, oid LIMIT 1";
    let table = table(config);
    let named = match promptly(client.query_typed_opt(directus, &[])).await? {
        Some(row) => format!(
            "(SELECT min(collection) FROM {} WHERE to_regclass(quote_ident(collection)) IS NOT NULL)",
            row.try_get::<_, &str>(0)?
        ),
        None => "NULL".into(),
    };
    let sql = format!(
        "CREATE SCHEMA {schema};
         CREATE TABLE {table} (id bigint PRIMARY KEY, at timestamptz DEFAULT now(), filler text DEFAULT repeat('x', 190));
         {create_registry}
         INSERT INTO {registry} (table_name, cache_name, query_source)
         VALUES (coalesce({named}, '{table}'), '{CACHE}', 'SELECT * FROM {table}')",
        schema = config.slot,
        registry = config.registry,
        create_registry = include_str!("../../sql/registry.sql").replace("public.kv_cache_table", &config.registry),
    );
    promptly(client.batch_execute(&sql)).await.map_err(|error| match error.context("cannot create a scratch schema") {
        error if error.is("42501") => error.fix(format_args!("GRANT CREATE on the database TO {};", role(config))),
        error => error,
    })
}

async fn remove(config: &Config) -> Result<()> {
    let (control, name) = (Control::connect(config).await?, &config.slot);
    let drop_all = format!("DROP PUBLICATION IF EXISTS {name}; DROP SCHEMA IF EXISTS {name} CASCADE");
    until("the scratch slot to be free", async || {
        control.end_earlier_sessions().await?;
        slot::remove(control.client(), name).await?;
        promptly(control.client().batch_execute(&drop_all)).await
    })
    .await
}

/// Repeats `attempt` for as long as it says that a server is busy.
async fn until(what: &str, attempt: impl AsyncFn() -> Result<()>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(error) if error.scope != Scope::Busy => return Err(error),
            Err(error) if Instant::now() > deadline => {
                return Err(error.context(format_args!("waited {PATIENCE:?} for {what}")));
            }
            Err(_) => sleep(Duration::from_millis(20)).await,
            Ok(()) => return Ok(()),
        }
    }
}

fn is_live(daemon: &Daemon) -> Result<()> {
    let status = daemon.board.status();
    if let Some(ignored) = status.ignored.first() {
        return Err(Error::session(&ignored.reason).fix("create a collection in Directus first"));
    }
    match status.caches.into_iter().find(|cache| cache.name == CACHE) {
        Some(cache) if cache.state == CacheState::Live => Ok(()),
        cache => Err(Error::busy(cache.and_then(|cache| cache.error).or(status.error).unwrap_or_else(|| {
            "a new slot waits for every open transaction that has written. Fix: end those, or try later".into()
        }))),
    }
}

async fn measure(daemon: &Daemon, args: &Args) -> Result<Report> {
    #[derive(Deserialize)]
    struct Event {
        row: Row,
    }
    #[derive(Deserialize)]
    struct Row {
        id: serde_json::Value,
    }
    until("the scratch cache", async || is_live(daemon)).await?;
    let config = &daemon.config;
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

fn print(report: &Report, args: &Args) {
    if args.json {
        return say_json(report);
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["UNTIL IN REDIS", "P50", "P99", "MAX"]);
    for (start, latency) in
        [("from the commit's reply", &report.from_commit), ("from sending the write", &report.from_write)]
    {
        let times = [latency.p50_ms, latency.p99_ms, latency.max_ms].map(|time| format!("{time:.2} ms"));
        table.add_row([start.to_owned()].into_iter().chain(times));
    }
    say(format_args!("{} commits at {} a second ({} asked for)", report.commits, report.achieved_rate, report.rate));
    say(table.trim_fmt());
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
