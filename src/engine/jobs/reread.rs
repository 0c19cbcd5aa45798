//! A re-read: traces link values to ids, and reads those ids again. An id that does not come back is deleted.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pgwire_replication::Lsn;

use super::meter::Meter;
use super::writers::OpenWriters;
use super::{beneath, catching_panics, naming_lock_holder};
use crate::collect::{Collector, UNREADABLE};
use crate::engine::context::Context;
use crate::engine::core::job::{Instants, MAX_UNREADABLE, RereadOrder, RereadReport, Seen, Traced};
use crate::engine::core::protocol::Input;
use crate::engine::replica::choice::Reader;
use crate::engine::replica::server::Server;
use crate::error::{Error, Result, Scope};
use crate::plan::KeyedQuery;
use crate::postgres::control::Writers;
use crate::postgres::pool::Worker;
use crate::postgres::read::{Moment, Results, Statement, not_visible_yet, value};
use crate::store::{Row, Rows};

/// How many ids or link values go into one query.
pub(super) const IDS_PER_QUERY: usize = 2000;
/// Where each query does the same work again, more ids than this are left to a full sync.
const MAX_SHARING_IDS: usize = 10 * IDS_PER_QUERY;
/// After this long a re-read says what it waits for, and is tried again.
const MAX_WAIT_FOR_COMMITS: Duration = Duration::from_secs(3);

pub(super) struct Reread<'a> {
    context: &'a Context,
    pub order: &'a RereadOrder,
    server: Server<'a>,
    meter: &'a Meter,
    pub instants: Mutex<Instants>,
}

/// How the read of some ids has ended.
enum Read {
    Reported,
    /// Some of them have so many rows beneath them that those of the others were not all read.
    TooMuchBeneath,
    OfNoUse,
}

pub(crate) async fn run(context: Arc<Context>, order: RereadOrder, meter: Meter) {
    let mut took = Duration::ZERO;
    let outcome =
        catching_panics(async { Reread::prepare(&context, &order, &meter).await?.run(&mut took).await }).await;
    let outcome = naming_lock_holder(&context, &order.plan, outcome).await;
    _ = context.tell(Input::Spent(order.job.number, meter.read())).await;
    _ = context.tell(Input::Reread(order.job, RereadReport::Ended(outcome, took))).await;
}

/// See [`RereadOrder::awaits_commits`].
async fn await_commits(context: &Context, order: &RereadOrder) -> Result<()> {
    let mut writers = OpenWriters::find(&context.control, &order.plan, Writers::Committing).await?;
    while !writers.xids.is_empty() {
        if writers.since.elapsed() > MAX_WAIT_FOR_COMMITS {
            return Err(not_visible_yet());
        }
        writers.rest().await?;
    }
    Ok(())
}

impl<'a> Reread<'a> {
    async fn prepare(context: &'a Context, order: &'a RereadOrder, meter: &'a Meter) -> Result<Self> {
        if !order.delay.is_zero() {
            tokio::time::sleep(order.delay).await;
        }
        if order.awaits_commits {
            await_commits(context, order).await?;
        }
        let reader = Reader::Rereads(order.job.cache.clone());
        let server = match order.plan.unobserved.is_empty() {
            true => Server::choose(context, reader, order.must_see.up_to).await,
            // Its rows may mask those of a timer's sync, which vouches for a time and not for a position.
            false => Server::choose_for_present(context, reader, &order.plan).await?,
        };
        Ok(Self { context, order, server, meter, instants: Mutex::new(Instants::after(order.read_between)) })
    }

    async fn run(&self, took: &mut Duration) -> Result<Traced> {
        let (workers, server) = (&self.context.rereads, &self.server);
        let read = workers.in_turn(self.order.expected, async {
            let mut worker = server.lease(workers).await?;
            let outcome = server.giving_way(worker.pid, self.trace_and_read(&mut worker)).await;
            server.finish(worker, outcome).await
        });
        let outcome;
        (outcome, *took) = read.await;
        outcome
    }

    async fn report(&self, report: RereadReport) -> Result<()> {
        self.context.tell(Input::Reread(self.order.job.clone(), report)).await
    }

    pub(super) async fn execute(&self, worker: &mut Worker, statements: &[Statement<'_>]) -> Result<(Moment, Results)> {
        let (RereadOrder { plan, plan_version, must_see, .. }, round_trip) = (self.order, worker.round_trip);
        let query = self.server.execute(worker, (plan, *plan_version), statements, must_see);
        self.meter.count(round_trip, query).await.inspect(|(moment, _)| self.instants.lock().note(moment.at))
    }

    async fn report_rows(&self, rows: Rows, lsn: Lsn) -> Result<()> {
        let instants = self.instants.lock().span;
        self.report(RereadReport::Rows(rows, Seen { lsn, instants })).await
    }

    async fn trace_and_read(&self, worker: &mut Worker) -> Result<Traced> {
        let RereadOrder { plan, targets, .. } = self.order;
        if targets.links.values().flatten().chain(&targets.ids).any(|value| str::from_utf8(value).is_err()) {
            return Err(Error::cache("an id or a link value is not valid UTF-8, so a query cannot ask for it"));
        }
        let Some(query) = &plan.reread else { return Ok(Traced::TooMany) };
        let Some(found) = self.look_up(worker, query).await? else { return Ok(Traced::TooMany) };
        let (mut ids, mut gone, mut ranking) = (Vec::from_iter(found.ids), Vec::new(), None);
        if let Some(on_demand) = &plan.on_demand {
            if !ids.is_empty() {
                self.report(RereadReport::Found(ids)).await?;
            }
            let sorting = worker.sort_out(targets.ids.iter().cloned().collect(), plan, on_demand);
            [ids, gone] = self.meter.count(worker.round_trip, sorting).await?;
        }
        // In order, so that neighbouring rows are read together.
        ids.sort_unstable_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        if let Some(top) = &plan.top
            && (self.order.ranking.is_some() || !ids.is_empty())
        {
            let Some(before) = self.order.ranking.as_deref() else { return Ok(Traced::TooMany) };
            let Some(after) = self.rank(worker, top, before, &ids).await? else { return Ok(Traced::TooMany) };
            [ids, gone] = after.differences(before, &HashSet::from_iter(ids.iter().map(Vec::as_slice)), top.window);
            ranking = Some(after);
        }
        if plan.shares_work && ids.len() > MAX_SHARING_IDS || !self.read_all(worker, query, &ids, &gone).await? {
            return Ok(Traced::TooMany);
        }
        Ok(Traced::All { lookups_saw: found.saw, instants: *self.instants.lock(), ranking })
    }

    /// Reads `ids`, and deletes the `gone` ones along with the last of those. Says whether that was enough.
    async fn read_all(
        &self,
        worker: &mut Worker,
        query: &KeyedQuery,
        ids: &[Vec<u8>],
        gone: &[Vec<u8>],
    ) -> Result<bool> {
        let on_demand = self.order.plan.on_demand.as_ref();
        let mut stack: Vec<_> = ids.chunks(IDS_PER_QUERY).rev().collect();
        let (mut last, mut failed) = (Rows::default(), 0);
        gone.iter().for_each(|id| last.put(Row::deleted(id)));
        while let Some(ids) = stack.pop() {
            let further = (stack.is_empty() && failed == 0).then_some(&mut last);
            match self.read(worker, query, ids, further).await {
                // One row's data is at fault: halve until it is alone.
                Err(error) if error.scope == Scope::Row && self.server.is_primary() => {
                    worker.end().await?;
                    match ids {
                        // On demand, a sync would read no row, and so not find the fault.
                        _ if !self.order.plan.fails_by_row && on_demand.is_none() => return Ok(false),
                        [_] if failed == MAX_UNREADABLE => return Ok(false),
                        [id] => {
                            failed += 1;
                            last.put(Row::dead(id, format!("{UNREADABLE}{}", error.raised_by_rows()).as_bytes()));
                        }
                        _ => stack.extend(ids.chunks(ids.len().div_ceil(2))),
                    }
                }
                Ok(Read::Reported) => {}
                Ok(Read::TooMuchBeneath) => stack.extend(ids.chunks(ids.len().div_ceil(32))),
                Ok(Read::OfNoUse) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        if last.weight() > 0 {
            let lsn = if failed > 0 { self.server.seen_by_failures().await? } else { self.order.must_see.up_to };
            self.report_rows(last, lsn).await?;
        }
        Ok(true)
    }

    /// Reads `ids` in one snapshot, and reports the `further` rows with them.
    async fn read(
        &self,
        worker: &mut Worker,
        query: &KeyedQuery,
        ids: &[Vec<u8>],
        further: Option<&mut Rows>,
    ) -> Result<Read> {
        let on_demand = self.order.plan.on_demand.as_ref();
        let (queries, arguments) = (on_demand.map_or(&[][..], |it| &it.beneath), query.arguments(ids));
        let statements = queries.iter().map(|it| &it.sql).chain([&query.sql]);
        let statements = Vec::from_iter(statements.map(|sql| {
            let statement = Statement::new(sql, arguments.clone());
            if on_demand.is_some() { statement.for_ids(ids.len()) } else { statement }
        }));
        let (moment, mut results) = self.execute(worker, &statements).await?;
        if !queries.is_empty() {
            let Some(rows) = beneath::take(&mut results, queries).await? else {
                return results.discard().await.map(|()| Read::TooMuchBeneath);
            };
            self.report(RereadReport::Beneath(rows)).await?;
        }
        Ok(if self.report_results(results, &moment, ids, further).await? { Read::Reported } else { Read::OfNoUse })
    }

    /// Reports the `results` for `ids`, and the `further` rows with them. Says whether they can be used.
    pub(super) async fn report_results(
        &self,
        mut results: Results,
        moment: &Moment,
        ids: &[Vec<u8>],
        further: Option<&mut Rows>,
    ) -> Result<bool> {
        let (mut collector, mut count) = (Collector::new(&self.order.plan.shape, &[]), 0);
        while let Some(row) = results.next().await? {
            collector.add(|column| value(&row, column));
            count += 1;
            // A top N may hold only some of the rows that have an id.
            if count > collector.count && self.order.plan.top.is_some() {
                return results.discard().await.map(|()| false);
            } else if let Some(rows) = collector.full_chunk() {
                self.report_rows(rows, moment.lsn).await?;
            }
        }
        collector.delete_unseen(ids);
        further.map(std::mem::take).iter().flat_map(Rows::iter).for_each(|row| collector.rows.put(row));
        self.report_rows(collector.rows, moment.lsn).await.map(|()| true)
    }
}
