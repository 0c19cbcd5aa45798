//! The full sync, which is the one repair: first fill, a changed plan, a gap, damage, a refresh and the audit.
//!
//! It runs beside the stream. The core says when it may take its snapshot and when it may copy, and picks the rows
//! that are still the latest.

mod present;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::meter::Meter;
use super::writers::OpenWriters;
use super::{catching_panics, naming_lock_holder, ranking, survey};
use crate::collect::{Collector, DeadIds};
use crate::engine::context::{Context, abandoned};
use crate::engine::core::job::{SyncOrder, SyncReport, SyncStep, Synced};
use crate::engine::core::protocol::Input;
use crate::engine::replica::choice::Reader;
use crate::engine::replica::server::Server;
use crate::error::{Error, Result, Scope};
use crate::plan::Mode;
use crate::plan::top::Ranking;
use crate::postgres::control::Writers;
use crate::postgres::locks;
use crate::postgres::pool::Worker;
use crate::store::Size;

/// A `refresh` query that has given this many rows, and still runs after `--query-timeout`, is taken to be endless.
const ENDLESS_ROWS: u64 = 1_000_000;
/// See [`Worker::copy`].
const COPY_ROUND_TRIPS: u32 = 3;

struct Sync<'a> {
    context: &'a Context,
    order: &'a SyncOrder,
    meter: &'a Meter,
}

enum Copied<'a> {
    /// With the last few, whether the cache had any before, and the ranking of a top N.
    Rows(Box<Collector<'a>>, bool, Option<Ranking>),
    /// With the core's word on that.
    DoesNotFit(SyncStep),
}

/// The core's word after each report that asks for it.
type Steps = mpsc::Receiver<SyncStep>;

pub(crate) async fn run(context: Arc<Context>, order: SyncOrder, mut steps: Steps, meter: Meter) {
    let (sync, mut took) = (Sync { context: &context, order: &order, meter: &meter }, Duration::ZERO);
    let outcome = catching_panics(sync.run(&mut steps, &mut took)).await;
    let outcome = naming_lock_holder(&context, &order.plan, outcome).await;
    _ = sync.report(SyncReport::Ended(outcome, took)).await;
}

impl<'a> Sync<'a> {
    async fn report(&self, report: SyncReport) -> Result<()> {
        self.context.tell(Input::Sync(self.order.job.clone(), report)).await
    }

    async fn run(&self, steps: &mut Steps, took: &mut Duration) -> Result<Synced> {
        let Self { context, order, .. } = *self;
        if !order.delay.is_zero() {
            sleep(order.delay).await;
        }
        let is_surveyed = order.seeks_strays && !self.forgets_present();
        let has_strays = if is_surveyed { Some(survey::request(context, &order.space).await?) } else { None };
        if let Some(which) = order.await_writers {
            self.await_writers(which).await?;
        }
        self.report(SyncReport::Rested).await?;
        let Some(SyncStep::Connect) = steps.recv().await else { return Err(abandoned(())) };
        // The re-reads beside it mask its rows. So they too must see its plan's DDL, and the writers it has waited out.
        let server = Server::choose_for_present(context, Reader::Syncs(order.job.cache.clone()), &order.plan).await?;
        let copy = context.syncs.in_turn(order.expected, async {
            let worker = server.lease(&context.syncs).await?;
            let outcome = server.giving_way(worker.pid, self.copy(&server, &worker, steps)).await;
            server.finish(worker, outcome).await
        });
        let copied;
        (copied, *took) = copy.await;
        let (mut collector, had_rows, ranking) = match copied? {
            Copied::Rows(collector, had_rows, ranking) => (*collector, had_rows, ranking),
            Copied::DoesNotFit(SyncStep::Clear(error)) => return self.clear().await.and(Err(error)),
            Copied::DoesNotFit(SyncStep::Fail(error)) => return Err(error),
            Copied::DoesNotFit(_) => return Err(abandoned(())),
        };

        if order.plan.on_demand.is_some() {
            self.forget_unwanted(has_strays, &mut collector).await?;
        } else {
            self.delete_leftovers(had_rows, has_strays, &mut collector).await?;
        }
        let Collector { rows: last_rows, count, bytes, skipped, .. } = collector;
        Ok(Synced { last_rows, count, bytes, skipped, ranking })
    }

    async fn delete_leftovers(
        &self,
        had_rows: bool,
        has_strays: Option<impl Future<Output = Result<bool>>>,
        collector: &mut Collector<'_>,
    ) -> Result<()> {
        let order = self.order;
        if had_rows || order.thorough && (order.space.model.is_some() || order.space.has_names) {
            self.delete_unseen(collector).await?;
        }
        match has_strays {
            Some(has_strays) => self.delete_strays(has_strays, collector).await,
            None => Ok(()),
        }
    }

    async fn await_writers(&self, which: Writers) -> Result<()> {
        if self.order.plan.sources.is_empty() {
            return Ok(());
        }
        let mut writers = OpenWriters::find(&self.context.control, &self.order.plan, which).await?;
        let (mut reported, mut has_warned) = (0, false);
        loop {
            let (xids, waited) = (&writers.xids, writers.since.elapsed());
            // Most end within a moment, and are not worth a word.
            if waited > Duration::from_millis(100) && std::mem::replace(&mut reported, xids.len()) != xids.len() {
                let names = locks::name_transactions(self.context.control.client(), xids).await?;
                self.report(SyncReport::Writers(names.map(|names| format!("{names} to end")))).await?;
            }
            if xids.is_empty() {
                break;
            } else if waited > Duration::from_secs(4) && !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(cache = %self.order.space.id, ?xids, "the sync waits for open transactions that wrote to its tables");
            }
            writers.rest().await?;
        }
        self.context.control.reload_publications().await
    }

    /// Reports the query's rows, but for the last few.
    async fn copy(&self, server: &Server<'_>, worker: &Worker, steps: &mut Steps) -> Result<Copied<'a>> {
        let Self { context, order, .. } = *self;
        self.report(SyncReport::Ready).await?;
        let Some(SyncStep::TakeSnapshot { must_see, dead_letters }) = steps.recv().await else {
            return Err(abandoned(()));
        };
        let moment = server.begin(worker, &order.plan, &must_see).await?;
        let marker = if order.plan.mode == Mode::Direct { Some(context.control.marker().await?) } else { None };
        self.report(SyncReport::Snapshot(moment, marker)).await?;
        let Some(SyncStep::Copy) = steps.recv().await else { return Err(abandoned(())) };

        if !order.is_budgeted {
            worker.allow_parallel_workers().await?;
        }
        if order.plan.on_demand.is_some() {
            let collector = self.read_present(worker, &dead_letters).await?;
            return worker.end().await.map(|()| Copied::Rows(Box::new(collector), false, None));
        }
        let held = context.reader.count(&order.space).await?;
        let select = order.plan.statements.all(&dead_letters.unreadable);
        let mut estimate = match held {
            0 if order.thorough => worker.estimate_rows(&select, context.config.query_timeout).await?,
            _ => Some(held),
        };
        context.host.board.sync_progress(&order.space.id, 0, estimate);
        let mut checked = None;
        if order.check_query_completes {
            let result;
            (checked, result) = self.check_query_completes(worker, &select, &dead_letters, estimate).await?;
            estimate = Some(result.rows);
            if order.must_fit {
                self.report(SyncReport::Measured { result, held: context.reader.size(&order.space).await? }).await?;
                match steps.recv().await.ok_or_else(|| abandoned(()))? {
                    SyncStep::Copy => {}
                    step => return worker.end().await.map(|()| Copied::DoesNotFit(step)),
                }
            }
        }
        let mut collector = match checked {
            Some(collector) => collector,
            None => self.report_rows(worker, &select, &dead_letters, estimate).await?,
        };
        let ranking = self.rank(worker).await?;
        worker.end().await?;
        collector.account_for(&dead_letters);
        Ok(Copied::Rows(Box::new(collector), held > 0, ranking))
    }

    async fn rank(&self, worker: &Worker) -> Result<Option<Ranking>> {
        let Some(top) = &self.order.plan.top else { return Ok(None) };
        let patience = self.context.config.query_timeout;
        let whole = async { ranking::whole(worker.results(&top.whole, patience).await?, top).await };
        match self.meter.count(worker.round_trip, whole).await {
            // A spare row may fail where those of the result do not. Each change then takes a sync.
            Err(error) if error.code.is_some() && matches!(error.scope, Scope::Row | Scope::Cache) => {
                tracing::warn!(cache = %self.order.space.id, "its rows cannot be ranked: {}", error.to_string().escape_debug());
                Ok(None)
            }
            outcome => outcome,
        }
    }

    /// Reads the query to its end and reports nothing. Gives the result's size, and the result itself if it is small, so
    /// that the query need not run again.
    async fn check_query_completes(
        &self,
        worker: &Worker,
        select: &str,
        dead_letters: &DeadIds,
        estimate: Option<u64>,
    ) -> Result<(Option<Collector<'a>>, Size)> {
        let (plan, patience, started) = (&*self.order.plan, self.context.config.query_timeout, Instant::now());
        let (mut collector, mut is_whole) = (Collector::new(&plan.shape, &dead_letters.duplicates), true);
        let discard = |_, count| {
            is_whole = false;
            self.context.host.board.sync_progress(&self.order.space.id, count, estimate);
            let is_endless = plan.mode == Mode::Refresh && count > ENDLESS_ROWS && started.elapsed() > patience;
            let error = || {
                Error::cache(format_args!("the query has given {count} rows in {patience:?}, and does not end"))
                    .fix("make it end sooner, or raise --query-timeout")
            };
            std::future::ready(if is_endless { Err(error()) } else { Ok(()) })
        };
        self.metered(worker, collector.copy(worker, select, patience, discard)).await?;
        let size = Size { rows: collector.count, bytes: collector.bytes as u64, largest: collector.largest };
        Ok((is_whole.then_some(collector), size))
    }

    async fn metered(&self, worker: &Worker, copy: impl Future<Output = Result<()>>) -> Result<()> {
        let round_trip = if self.order.is_budgeted { worker.time_round_trip().await? } else { Duration::ZERO };
        self.meter.count(COPY_ROUND_TRIPS * round_trip, copy).await
    }

    async fn clear(&self) -> Result<()> {
        let mut collector = Collector::new(&self.order.plan.shape, &[]);
        self.delete_unseen(&mut collector).await?;
        self.report(SyncReport::Rows(collector.rows)).await
    }

    /// Adds a delete for each id that Redis holds and the collector has not seen.
    async fn delete_unseen(&self, collector: &mut Collector<'_>) -> Result<()> {
        let (reader, space) = (&self.context.reader, &self.order.space);
        let mut ids = if self.order.thorough { reader.all_listed_ids(space) } else { reader.ids(space) };
        while let Some(page) = ids.next().await? {
            collector.delete_unseen(&page);
            self.report_full_chunk(collector).await?;
        }
        Ok(())
    }

    async fn report_rows(
        &self,
        worker: &Worker,
        select: &str,
        dead_letters: &DeadIds,
        estimate: Option<u64>,
    ) -> Result<Collector<'a>> {
        let (cache, mut logged) = (&self.order.space.id, Instant::now());
        let mut collector = Collector::new(&self.order.plan.shape, &dead_letters.duplicates);
        let report = |rows, count| {
            self.context.host.board.sync_progress(cache, count, estimate);
            if logged.elapsed() > Duration::from_secs(5) {
                tracing::info!(%cache, rows = count, "syncing");
                logged = Instant::now();
            }
            self.meter.excuse(self.report(SyncReport::Rows(rows)))
        };
        let copy = collector.copy(worker, select, self.context.config.query_timeout, report);
        self.metered(worker, copy).await?;
        Ok(collector)
    }

    async fn delete_strays(
        &self,
        has_strays: impl Future<Output = Result<bool>>,
        collector: &mut Collector<'_>,
    ) -> Result<()> {
        let (reader, space) = (&self.context.reader, &self.order.space);
        let mut has_strays = pin!(has_strays.fuse());
        let has_strays = match timeout(Duration::from_millis(100), &mut has_strays).await {
            Ok(found) => found,
            // The key space is large. The rows need not wait for the walk through it.
            Err(_) => {
                self.report(SyncReport::Rows(std::mem::take(&mut collector.rows))).await?;
                has_strays.await
            }
        };
        if !has_strays? {
            return Ok(());
        } else if space.has_names {
            // A row's plain key is a stray once it has moved. Until then it says which sets the row is in.
            self.report(SyncReport::Rows(std::mem::take(&mut collector.rows))).await?;
        }
        let mut keys = reader.cache_keys(std::slice::from_ref(space));
        while let Some(page) = keys.next().await? {
            for found in &page {
                collector.delete_unseen(&found.ids);
                reader
                    .stale_entries(space, &found.sets, |stale_entries| {
                        self.report(SyncReport::StaleEntries(stale_entries))
                    })
                    .await?;
            }
            self.report_full_chunk(collector).await?;
        }
        Ok(())
    }

    async fn report_full_chunk(&self, collector: &mut Collector<'_>) -> Result<()> {
        match collector.full_chunk() {
            Some(rows) => self.report(SyncReport::Rows(rows)).await,
            None => Ok(()),
        }
    }
}
