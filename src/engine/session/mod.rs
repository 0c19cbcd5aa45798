//! One session: from taking the lead to the first failure. Start-up and recovery are this same path.

mod connect;
pub(super) mod pulse;
mod pump;
pub(super) mod resume;

use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;
use tokio::sync::{Mutex, Notify, mpsc, watch};
use tokio::task::JoinSet;

use self::connect::connect;
use self::pulse::{Beat, check_retention};
use self::pump::Pump;
use self::resume::{Aftermath, Remedy};
use super::context::Context;
use super::daemon::Daemon;
use super::jobs::survey;
use super::jobs::workers::Workers;
use crate::error::{Error, Result, Scope};
use crate::observe::Phase;
use crate::position::Point;
use crate::postgres::control::Control;
use crate::postgres::pool::Pool;
use crate::postgres::{publication, slot};
use crate::store::Reader;

/// How often a standby asks for the lock.
const STANDBY_POLL: Duration = Duration::from_millis(250);

pub(super) async fn run(daemon: &Daemon, after: Aftermath) -> Result<()> {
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

async fn open(daemon: &Daemon, after: Aftermath, tasks: &mut JoinSet<Result<()>>) -> Result<Pump> {
    let config = &daemon.config;
    let control = Arc::new(lead(daemon).await?);
    // What protects the primary comes before Redis, which may be what is down: too much retained WAL, and published
    // tables that have lost their replica identity.
    let retention = check_retention(slot::find(control.client(), &config.slot).await?, config);
    let is_useless = after.remedy == Remedy::NewSlot && !daemon.board.is_standby();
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
    Ok(Pump { mirror, stream, events, bulk, beats, writer: Arc::new(Mutex::new(writer)), stored: Point::BEGINNING })
}
