//! The full sync, which is the one repair: first fill, a changed plan, a gap, damage, a refresh and the audit.
//!
//! It runs beside the stream, and [`crate::engine::cache::touches`] says why that is safe. Its part is the order of the steps.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use pgwire_replication::Lsn;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::collect::Collector;
use super::survey;
use crate::engine::cache::dead_letters::DeadIds;
use crate::engine::cache::sync_queue::Cause;
use crate::engine::context::Context;
use crate::engine::event::{Event, Job, SyncReport, Synced};
use crate::error::{Result, Scope};
use crate::pgoutput::Decoder;
use crate::plan::{Mode, Plan};
use crate::postgres::pool::Worker;
use crate::postgres::read;
use crate::store::Space;

pub(crate) struct Sync {
    pub context: Arc<Context>,
    pub job: Job,
    pub space: Arc<Space>,
    pub plan: Arc<Plan>,
    pub cause: Cause,
    pub not_before: Option<Instant>,
    pub expected: Duration,
    pub must_await_writers: bool,
    pub unreadable: Unreadable,
}

/// What a sync does about rows whose re-read has failed, and which would fail the whole query.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unreadable {
    LeaveOut,
    /// What has caused the sync may have healed them.
    Try,
}

impl Sync {
    pub async fn run(self) {
        let mut took = Duration::ZERO;
        let outcome = self.steps(&mut took).await;
        _ = self.report(SyncReport::Ended(outcome, took)).await;
    }

    async fn report(&self, report: SyncReport) -> Result<()> {
        self.context.tell(Event::Sync(self.job.clone(), report)).await
    }

    async fn steps(&self, took: &mut Duration) -> Result<Synced> {
        let context = &*self.context;
        if let Some(time) = self.not_before.filter(|&time| time > Instant::now()) {
            sleep_until(time).await;
        }
        let strays = if self.cause.is_thorough() { Some(survey::request(context, &self.space).await?) } else { None };
        if self.must_await_writers {
            self.await_writers().await?;
        }
        if self.plan.mode == Mode::Direct {
            // Its snapshot would otherwise stay open, unused, for as long as the backlog lasts.
            context.stored(context.board.flushed()).await?;
        }
        let expected = if self.cause == Cause::Audit { Duration::MAX } else { self.expected };
        let copy = context.syncs.in_turn(expected, async {
            let worker = context.syncs.pool.lease().await?;
            let outcome =
                read::giving_way(context.control.client(), worker.pid, self.copy_what_can_be_read(&worker)).await;
            worker.finish(outcome).await
        });
        let copied;
        (copied, *took) = copy.await;
        let (mut collector, had_rows) = copied?;

        if had_rows || strays.is_some() && self.space.model.is_some() {
            let reader = &context.reader;
            let mut ids = if strays.is_some() { reader.ids_and_copies(&self.space) } else { reader.ids(&self.space) };
            while let Some(page) = ids.next().await? {
                collector.delete_unseen(&page);
                self.send_full_chunk(&mut collector).await?;
            }
        }
        if let Some(strays) = strays {
            let mut strays = pin!(strays.fuse());
            let found = match timeout(Duration::from_millis(100), &mut strays).await {
                Ok(found) => found,
                // The key space is large. The rows need not wait for the walk through it.
                Err(_) => {
                    self.report(SyncReport::Rows(std::mem::take(&mut collector.rows))).await?;
                    strays.await
                }
            };
            let mut keys = context.reader.cache_keys(if found? { std::slice::from_ref(&self.space) } else { &[] });
            while let Some(page) = keys.next().await? {
                for found in &page {
                    collector.delete_unseen(&found.ids);
                    context
                        .reader
                        .misfits(&self.space, &found.sets, |misfits| self.report(SyncReport::Misfits(misfits)))
                        .await?;
                }
                self.send_full_chunk(&mut collector).await?;
            }
        }
        let Collector { rows: last_rows, count, bytes, skipped, .. } = collector;
        Ok(Synced { last_rows, count, bytes, skipped })
    }

    /// Waits out the transactions that are writing to the tables now: their rows may be in neither stream nor snapshot.
    async fn await_writers(&self) -> Result<()> {
        let tables: Vec<_> = self.plan.sources.iter().map(|source| source.table).collect();
        if tables.is_empty() {
            return Ok(());
        }
        let mut writers = self.context.control.writers(&tables).await?;
        for round in 0.. {
            if writers.is_empty() {
                break;
            } else if round == 15 {
                tracing::warn!(cache = %self.space.id, xids = ?writers, "the sync waits for open transactions that wrote to its tables");
            }
            sleep(Duration::from_millis(2 << round.min(8))).await;
            let still = self.context.control.writers(&tables).await?;
            writers.retain(|writer| still.contains(writer));
        }
        self.context.control.reload_publications().await
    }

    async fn copy_what_can_be_read(&self, worker: &Worker) -> Result<(Collector<'_>, bool)> {
        match self.copy(worker, self.unreadable).await {
            Err(error) if error.scope == Scope::Row && self.unreadable == Unreadable::Try => worker.end().await?,
            outcome => return outcome,
        }
        self.copy(worker, Unreadable::LeaveOut).await
    }

    /// Sends the query's rows. Also says whether the cache had any before.
    async fn copy(&self, worker: &Worker, policy: Unreadable) -> Result<(Collector<'_>, bool)> {
        let (context, plan) = (&*self.context, &*self.plan);
        if plan.mode == Mode::Refresh && self.cause == Cause::Plan {
            worker.rehearse(plan, context.config.query_timeout).await?;
        }
        let briefing = context.ask(|reply| Event::Sync(self.job.clone(), SyncReport::Begin(reply))).await?;
        let moment = worker.begin(plan, &briefing.xids).await?;
        self.report(SyncReport::Snapshot(moment)).await?;
        // A direct cache shows one commit, so it takes no row from the snapshot until the stream has caught up with it.
        context.stored(if plan.mode == Mode::Direct { context.control.marker().await? } else { Lsn::ZERO }).await?;
        let had_rows = context.reader.count(&self.space).await? > 0;

        let DeadIds { unreadable: mut left_out, duplicates, others: mut tried } = briefing.dead_letters;
        // Only a re-read could find out that a row which is left out has healed.
        if plan.reread.is_none() || policy == Unreadable::Try {
            tried.append(&mut left_out);
        }
        let select = plan.statements.all(&left_out);
        let mut collector = Collector::new(&plan.shape, duplicates.clone());
        // A new query may fail on its last row, and the cache must then keep the rows of the old one.
        let may_fail = had_rows && self.cause == Cause::Plan && plan.mode != Mode::Direct;
        if !may_fail || !self.dry_run(worker, &select, &mut collector).await? {
            collector = Collector::new(&plan.shape, duplicates.clone());
            self.send_rows(worker, &select, &mut collector).await?;
        }
        worker.end().await?;
        collector.release_suspects();
        collector.delete_unseen(tried.iter().chain(&duplicates));
        left_out.iter().for_each(|id| _ = collector.seen.insert(id));
        Ok((collector, had_rows))
    }

    /// Reads to the end and sends nothing. Says whether `collector` could hold the whole result.
    async fn dry_run(&self, worker: &Worker, select: &str, collector: &mut Collector<'_>) -> Result<bool> {
        let (patience, mut decoder, mut fits) = (self.context.config.query_timeout, Decoder::default(), true);
        let mut lines = pin!(worker.copy(select, patience).await?);
        while let Some(line) = read::next(&mut lines, patience).await? {
            if fits {
                let row = decoder.copy_row(&line);
                collector.add(|column| row.get(column));
                fits = collector.full_chunk().is_none();
            }
        }
        Ok(fits)
    }

    async fn send_rows(&self, worker: &Worker, select: &str, collector: &mut Collector<'_>) -> Result<()> {
        let patience = self.context.config.query_timeout;
        let mut lines = pin!(worker.copy(select, patience).await?);
        let (mut decoder, mut logged) = (Decoder::default(), Instant::now());
        while let Some(line) = read::next(&mut lines, patience).await? {
            let row = decoder.copy_row(&line);
            collector.add(|column| row.get(column));
            if self.send_full_chunk(collector).await? {
                self.context.board.sync_progress(&self.space.id, collector.count);
                if logged.elapsed() > Duration::from_secs(5) {
                    tracing::info!(cache = %self.space.id, rows = collector.count, "syncing");
                    logged = Instant::now();
                }
            }
        }
        Ok(())
    }

    async fn send_full_chunk(&self, collector: &mut Collector<'_>) -> Result<bool> {
        let Some(rows) = collector.full_chunk() else { return Ok(false) };
        self.report(SyncReport::Rows(rows)).await.map(|()| true)
    }
}
