//! Makes sure of the registry, the publication and the slot, claims Redis, and starts the stream, in that order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pgwire_replication::Lsn;

use super::{restore, sampler};
use crate::engine::context::Context;
use crate::engine::core::resume::{Aftermath, Present, Remedy};
use crate::engine::core::{Start, StoredCache};
use crate::engine::driver::Driver;
use crate::engine::planning::Planner;
use crate::error::{Error, Result, Scope};
use crate::observe::Phase;
use crate::postgres::control::session_name;
use crate::postgres::pool::Worker;
use crate::postgres::{Identity, Stream, publication, registry, slot};
use crate::store::{CacheId, Checkpoint, Commit, Eraser, Origin, State, Writer};

pub(super) async fn connect(
    context: &Arc<Context>,
    after: Aftermath,
    is_slot_new: &AtomicBool,
) -> Result<(Driver, Planner, Identity)> {
    let Context { host, config, control, reader, .. } = &**context;
    let (mut stream, identity) = Stream::connect(&config.postgres, &session_name(&config.slot, "stream")).await?;
    let mut origin = Origin {
        system: identity.system_id.clone(),
        database: config.postgres.database().to_owned(),
        slot: config.slot.clone(),
        publication: 0,
        timeline: identity.timeline,
        crash_epoch: control.crash_epoch().await?,
    };
    let found = reader.state().await?;
    reader.check_neighbours(&found, &origin, &host.process).await?;
    host.board.load(&found, reader.is_atomic());
    host.set_stored(found.checkpoint.unwrap_or_default().lsn);
    restore::wait_out(context, &found).await?;
    let worker = context.catalog.lease().await?;
    let prepared = prepare_registry(context, &worker, &found, after).await;
    worker.finish(prepared).await?;
    // Before the slot, or decoding would fail.
    let publication = publication::find_or_create(control.client(), config).await?;
    origin.publication = publication.generation;
    host.await_mailbox().await;
    let (mut writer, mut state) =
        Writer::claim(&config.redis, reader.clone(), config.events, &host.process, &found).await?;
    writer.set_origin(&origin);

    let confirmed = working_slot(context, &mut stream, is_slot_new).await?;
    let now = control.sample().await?;
    let present =
        Present { origin, nodes: writer.nodes.clone(), confirmed, flushed: now.flushed, remedy: after.remedy };
    let checkpoint = match present.resume(&mut state) {
        Ok(checkpoint) => checkpoint,
        Err(reason) => {
            if !state.records.is_empty() {
                tracing::warn!("cannot resume, as {reason}; every cache gets a full sync");
            }
            // Postgres would still read all of a skipped backlog. A new slot spares it that, but waits for open transactions.
            if confirmed.is_some()
                && after.remedy == Remedy::SkipBacklog
                && control.open_transactions_end_soon().await?
            {
                slot::remove(control.client(), &config.slot).await?;
                working_slot(context, &mut stream, is_slot_new).await?;
            }
            // Past whatever caused the gap, also if that commit was not flushed yet.
            Checkpoint {
                lsn: control.marker().await?,
                last_commit: Commit { lsn: Lsn::ZERO, at: now.at },
                partial: None,
            }
        }
    };
    let start = present.start(&checkpoint);

    let mut planner = Planner::new(context.clone(), publication, &state);
    let plans = planner.look().await?.plans.ok_or_else(|| Error::busy("the registry has not been read"))?;
    let caches = stored_caches(context, state).await?;

    stream.start(&config.slot, &config.publication, start).await.map_err(|error| match error.scope {
        Scope::Cache if !error.is_interruption() => Error::new(Scope::Slot, error),
        _ => error,
    })?;
    // Only now can nobody else move the slot.
    let slot = slot::find(control.client(), &config.slot).await?;
    if slot.and_then(|slot| slot.confirmed) > Some(start) {
        return Err(Error::busy("someone else has advanced the slot"));
    }
    sampler::observe(host, &now, slot);
    host.set_phase(Phase::Connected);
    tracing::info!(postgres = %config.postgres, redis = %config.redis, slot = config.slot, lsn = %checkpoint.lsn, "streaming");
    let (memory, refusal, settled) = (writer.memory(), host.refusal.lock().take(), host.settled.lock().clone());
    let start = Start {
        checkpoint,
        stream_from: start,
        caches,
        sample: now,
        plans,
        memory,
        refusal,
        settled,
        seed: fastrand::u64(..),
    };
    Ok((Driver::new(context.clone(), start, stream, writer), planner, identity))
}

async fn stored_caches(context: &Context, state: State) -> Result<Vec<StoredCache>> {
    let spaces: Vec<_> = state.records.keys().map(|id| context.config.keys.space(id.clone())).collect();
    let (dead_letters, mut caches) = (context.reader.dead_letters(&spaces).await?, Vec::new());
    for (((id, record), dead_letters), space) in state.records.into_iter().zip(dead_letters).zip(&spaces) {
        let listings = if record.on_demand { context.reader.listings(space).await? } else { None };
        caches.push(StoredCache { id, record, dead_letters, listings });
    }
    Ok(caches)
}

async fn prepare_registry(context: &Context, worker: &Worker, state: &State, after: Aftermath) -> Result<()> {
    // Later on, a missing registry is more likely a migration at work, and an empty one would remove every cache.
    if !context.host.has_connected() {
        registry::ensure_exists(worker, &context.config).await?;
    }
    // A full Redis refuses every transaction. So a removal must not wait for one, nor may half a first fill stay.
    // The rows of an on-demand cache can be had again at any time.
    if after.redis_is_full {
        let registered = registry::read(worker, &context.config).await?.registrations;
        let is_removed = |id: &CacheId| id.name().is_some_and(|name| registered.iter().all(|row| row.name != name));
        let useless = state.records.iter().filter(|(id, record)| is_removed(id) || !record.filled || record.on_demand);
        let spaces: Vec<_> = useless.map(|(id, record)| context.config.keys.stored_space(id.clone(), record)).collect();
        Eraser(&context.reader).purge(&spaces).await?;
    }
    Ok(())
}

/// Makes sure of a slot that works. Gives its confirmed position if it was there before.
async fn working_slot(context: &Context, stream: &mut Stream, is_slot_new: &AtomicBool) -> Result<Option<Lsn>> {
    let (client, name) = (context.control.client(), &context.config.slot);
    match slot::find(client, name).await? {
        Some(slot) if slot.confirmed.is_some() => return Ok(slot.confirmed),
        Some(_) => slot::remove(client, name).await?,
        None => {}
    }
    // Beforehand, since Postgres may create it without our hearing of that.
    is_slot_new.store(true, Ordering::Relaxed);
    let mut creating = std::pin::pin!(slot::create(stream, &context.config));
    if let Ok(created) = tokio::time::timeout(Duration::from_secs(2), &mut creating).await {
        return created.map(|()| None);
    }
    let notice =
        "Postgres creates the slot only when its open transactions have ended; see backend_xid in pg_stat_activity";
    tracing::warn!("{notice}");
    context.host.set_phase(Phase::Down(notice.into()));
    // The planner has not started yet, and the watchdog does nothing while we lead.
    let guard_writes = async {
        loop {
            publication::unpublish_unwritable(client, &context.config.publication).await?;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        created = creating => created.map(|()| None),
        failed = guard_writes => failed,
    }
}
