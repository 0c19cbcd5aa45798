//! One session: from taking the lead to the first failure. Start-up and recovery are this same path.
//!
//! Postgres is only ever told a position that Redis holds. So if the slot is not past the checkpoint, and the history
//! is the same, nothing was lost and the stream resumes there. Anything else is a gap: every cache gets a full sync,
//! and the stream starts at the present.

pub(super) mod pulse;
pub(super) mod pump;

use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;

use self::pulse::{Beat, check_retention};
use self::pump::Pump;
use super::cache::Cache;
use super::context::Context;
use super::daemon::Daemon;
use super::jobs::removal;
use super::jobs::survey;
use super::jobs::workers::Workers;
use super::mirror::Mirror;
use super::mirror::progress::Progress;
use super::planning::Planner;
use crate::error::{Error, Result, Scope};
use crate::observe::Phase;
use crate::plan::Mode;
use crate::position::Point;
use crate::postgres::control::{Control, session_name};
use crate::postgres::pool::Pool;
use crate::postgres::{Stream, publication, registry, slot};
use crate::store::{Checkpoint, Origin, Reader, State, Writer};

/// How often a standby asks for the lock.
const STANDBY_POLL: Duration = Duration::from_millis(250);

/// `after` is what ended the previous session.
pub(super) async fn run(daemon: &Daemon, after: Option<&Error>) -> Result<()> {
    let mut tasks = JoinSet::new();
    let pump = tokio::select! {
        pump = open(daemon, after, &mut tasks) => pump?,
        () = daemon.stop.cancelled() => return Ok(()),
    };
    *daemon.session.lock() = Arc::downgrade(&pump.mirror.context);
    let context = pump.mirror.context.clone();
    let outcome = tokio::select! {
        biased;
        Some(ended) = tasks.join_next() => ended.map_err(Error::session)?,
        outcome = pump.run(&daemon.stop) => outcome,
    };
    // Before the lock goes, or a standby could resume on that slot. If this fails, the next session tries again.
    if outcome.as_ref().is_err_and(|error| error.scope == Scope::Slot) {
        tasks.shutdown().await;
        _ = context.control.end_earlier_sessions().await;
        _ = slot::remove(context.control.client(), &daemon.config.slot).await;
    }
    outcome
}

async fn lead(daemon: &Daemon) -> Result<Control> {
    let control = Control::connect(&daemon.config).await?;
    if !control.try_to_lead().await? {
        tracing::info!("another walcache leads; waiting as standby");
        daemon.board.set_phase(Phase::Standby);
        while !control.try_to_lead().await? {
            tokio::time::sleep(STANDBY_POLL).await;
        }
        tracing::info!("taking over");
    }
    control.end_earlier_sessions().await?;
    Ok(control)
}

async fn open(daemon: &Daemon, after: Option<&Error>, tasks: &mut JoinSet<Result<()>>) -> Result<Pump> {
    let config = &daemon.config;
    let control = Arc::new(lead(daemon).await?);
    // What protects the primary comes before Redis, which may be what is down: too much retained WAL, and published
    // tables that have lost their replica identity.
    let retention = check_retention(slot::find(control.client(), &config.slot).await?, config);
    let is_useless = after.is_some_and(|error| error.scope == Scope::Slot) && !daemon.board.is_standby();
    if is_useless || retention.inspect_err(|error| tracing::warn!("{error}")).is_err() {
        slot::remove(control.client(), &config.slot).await?;
    }
    if let Some(ours) = publication::find(control.client(), &config.publication).await?.filter(|found| found.ours) {
        ours.keep_in_step(control.client(), &Default::default(), false).await?;
    }
    let (beat_sender, beats) = watch::channel(Beat { pulse: control.pulse().await?, confirmable: Lsn::ZERO });
    let pace = watch::Sender::new(Duration::from_secs(1));
    tasks.spawn(pulse::run(config.clone(), control.clone(), daemon.board.clone(), beat_sender, pace.subscribe()));

    let ((events, event_receiver), (bulk, bulk_receiver)) = (mpsc::channel(4), mpsc::channel(1));
    let ((surveys, survey_receiver), (looks, look_receiver)) = (mpsc::channel(4096), mpsc::channel(4096));
    let context = Arc::new(Context {
        config: config.clone(),
        board: daemon.board.clone(),
        reader: Reader::connect(&config.redis, &config.keys).await?,
        catalog: Pool::new(config.clone(), 4),
        rereads: Workers::new(config.clone()),
        syncs: Workers::new(config.clone()),
        replan: Notify::new(),
        looks,
        pace,
        control,
        events,
        bulk,
        surveys,
    });
    let connecting = connect(daemon, &context, after);
    let (stream, writer, mirror, planner) = tokio::select! {
        connected = connecting => connected?,
        Some(ended) = tasks.join_next() => return Err(ended.map_err(Error::session)?.err().unwrap_or_else(|| Error::busy("stopped"))),
    };
    tasks.spawn(planner.run(beats.clone(), look_receiver));
    tasks.spawn(survey::serve(context, survey_receiver));
    let (events, bulk) = (event_receiver, bulk_receiver);
    Ok(Pump { mirror, stream, events, bulk, beats, writer: Some(Box::new(writer)), stored: Point::BEGINNING })
}

async fn connect(
    daemon: &Daemon,
    context: &Arc<Context>,
    after: Option<&Error>,
) -> Result<(Stream, Writer, Mirror, Planner)> {
    let Context { config, control, reader, board, .. } = &**context;
    let (mut stream, identity) = Stream::connect(&config.postgres, &session_name(&config.slot, "stream")).await?;
    let mut origin = Origin {
        system: identity.system_id,
        database: config.postgres.database().to_owned(),
        slot: config.slot.clone(),
        publication: 0,
        timeline: identity.timeline,
        crash_epoch: control.crash_epoch().await?,
    };
    let found = reader.state().await?;
    reader.check_neighbours(&found, &origin, &daemon.process).await?;
    board.load(&found, reader.is_atomic());
    let worker = context.catalog.lease().await?;
    let prepared = prepare_registry(daemon, context, &worker, &found, after).await;
    worker.finish(prepared).await?;
    // Before the slot, or decoding would fail.
    let publication = publication::find_or_create(control.client(), config).await?;
    origin.publication = publication.generation;
    daemon.await_mailbox().await;
    let (mut writer, mut state) = Writer::claim(config, reader.clone(), &daemon.process).await?;
    writer.set_origin(&origin);

    let confirmed = working_slot(context, &mut stream).await?;
    let now = control.pulse().await?;
    let distrusted = after.is_some_and(|error| error.scope == Scope::Gap);
    let checkpoint = match resumable(&state, &origin, confirmed, now.flushed)
        .and_then(|found| if distrusted { Err("the stream broke off") } else { Ok(found) })
    {
        Ok(checkpoint) => {
            // A crash or a failover can lose commits that a query had already seen.
            let same_server = state.origin.as_ref() == Some(&origin);
            let read_ahead = |mode, until| mode != Some(Mode::Direct) || until > checkpoint.lsn.0;
            for record in
                state.records.values_mut().filter(|record| !same_server && read_ahead(record.mode, record.read_ahead))
            {
                (record.needs_sync, record.read_ahead) = (true, 0);
            }
            checkpoint
        }
        Err(reason) => {
            if !state.records.is_empty() {
                tracing::warn!("cannot resume, as {reason}; every cache gets a full sync");
            }
            state.records.values_mut().for_each(|record| (record.needs_sync, record.read_ahead) = (true, 0));
            // Past whatever caused the gap, also if that commit was not flushed yet.
            Checkpoint { lsn: control.marker().await?, last_commit: (Lsn::ZERO, now.at), ..Checkpoint::default() }
        }
    };
    let start = match (checkpoint.last_commit.0, confirmed) {
        (last_commit, Some(confirmed)) if last_commit > Lsn::ZERO => last_commit.max(confirmed),
        _ => checkpoint.lsn,
    };

    let mut planner = Planner::new(context.clone(), publication, &state);
    let plans = planner.look().await?;
    let spaces: Vec<_> =
        state.records.iter().map(|(id, record)| config.keys.stored_space(id.clone(), record)).collect();
    let dead_letters = reader.dead_letters(&spaces).await?;
    let caches = spaces.into_iter().zip(state.records.into_values()).zip(dead_letters);
    let caches = caches.map(|((space, record), dead_letters)| Cache::new(space, Some(record), dead_letters));
    let mut mirror = Mirror::new(context.clone(), caches, Progress::new(checkpoint, start, &now));
    plans.into_iter().for_each(|plans| mirror.install(plans));

    stream.start(&config.slot, &config.publication, start).await.map_err(|error| match error.scope {
        Scope::Cache => Error::new(Scope::Slot, error),
        _ => error,
    })?;
    // Only now can nobody else move the slot.
    let slot = slot::find(control.client(), &config.slot).await?;
    if slot.and_then(|slot| slot.confirmed) > Some(start) {
        return Err(Error::busy("someone else has advanced the slot"));
    }
    board.on_pulse(&now, slot);
    board.set_phase(Phase::Connected);
    tracing::info!(postgres = %config.postgres, redis = %config.redis, slot = config.slot, lsn = %checkpoint.lsn, "streaming");
    Ok((stream, writer, mirror, planner))
}

async fn prepare_registry(
    daemon: &Daemon,
    context: &Context,
    worker: &crate::postgres::pool::Worker,
    state: &State,
    after: Option<&Error>,
) -> Result<()> {
    // Later on, a missing registry is more likely a migration at work, and an empty one would remove every cache.
    if !daemon.board.has_connected() {
        registry::create_if_missing(worker, &context.config).await?;
    }
    // A full Redis refuses every transaction, so removing a cache must not wait for one.
    if after.is_some_and(|error| error.is("OOM")) {
        let registered = registry::read(worker, &context.config).await?.registrations;
        let removed = state
            .records
            .keys()
            .filter(|id| id.name().is_some_and(|name| registered.iter().all(|row| row.name != name)));
        let spaces: Vec<_> =
            removed.map(|id| context.config.keys.stored_space(id.clone(), &state.records[id])).collect();
        for space in &spaces {
            context.reader.disown(space).await?;
        }
        removal::purge(&context.reader, &spaces, 0).await?;
    }
    Ok(())
}

/// Makes sure of a slot that works. Gives its confirmed position if it was there before.
async fn working_slot(context: &Context, stream: &mut Stream) -> Result<Option<Lsn>> {
    let (client, name) = (context.control.client(), &context.config.slot);
    match slot::find(client, name).await? {
        Some(slot) if slot.confirmed.is_some() => return Ok(slot.confirmed),
        Some(_) => slot::remove(client, name).await?,
        None => {}
    }
    let mut creating = std::pin::pin!(slot::create(stream, &context.config));
    if let Ok(created) = tokio::time::timeout(Duration::from_secs(2), &mut creating).await {
        return created.map(|()| None);
    }
    let notice =
        "Postgres creates the slot only when its open transactions have ended; see backend_xid in pg_stat_activity";
    tracing::warn!("{notice}");
    context.board.set_phase(Phase::Down(notice.into()));
    creating.await.map(|()| None)
}

/// The checkpoint if the stream can go on from it, or else why not.
fn resumable(state: &State, origin: &Origin, confirmed: Option<Lsn>, flushed: Lsn) -> Result<Checkpoint, &'static str> {
    let (Some(checkpoint), Some(stored)) = (state.checkpoint, &state.origin) else {
        return Err("Redis has no checkpoint");
    };
    match confirmed {
        None => Err("the slot was lost"),
        _ if (&stored.system, &stored.database, &stored.slot) != (&origin.system, &origin.database, &origin.slot) => {
            Err("Redis was filled from another database or slot")
        }
        _ if stored.publication != origin.publication => Err("the publication was replaced, or its partitions changed"),
        Some(confirmed) if confirmed > checkpoint.lsn => Err("the slot is past the checkpoint in Redis"),
        _ if checkpoint.lsn > flushed => Err("Postgres has gone back to an earlier point"),
        Some(_) => Ok(checkpoint),
    }
}
