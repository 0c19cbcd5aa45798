//! A re-read: traces link values to ids, and reads those ids again. An id that does not come back is deleted.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::collect::Collector;
use crate::engine::cache::dead_letters::DATA_ERROR;
use crate::engine::cache::reread_queue::{MAX_UNREADABLE, Work};
use crate::engine::context::Context;
use crate::engine::event::{Event, Job, RereadReport, Traced};
use crate::error::{Result, Scope};
use crate::plan::{Follow, KeyedQuery, MAX_IDS, Plan, id};
use crate::postgres::pool::Worker;
use crate::postgres::read::{Moment, Results, giving_way, value};
use crate::store::{Row, Rows};

/// How many ids or link values go into one query.
const IDS_PER_QUERY: usize = 2000;

pub(crate) struct Reread {
    pub context: Arc<Context>,
    pub job: Job,
    pub plan: Arc<Plan>,
    pub fingerprint: u64,
    pub work: Arc<Work>,
    /// The streamed transactions that its snapshots must see.
    pub xids: Vec<u32>,
    pub expected: Duration,
    pub pause: bool,
}

impl Reread {
    pub async fn run(self) {
        if self.pause {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let workers = &self.context.rereads;
        let (outcome, took) = workers
            .in_turn(self.expected, async {
                let mut worker = workers.pool.lease().await?;
                let outcome =
                    giving_way(self.context.control.client(), worker.pid, self.trace_and_read(&mut worker)).await;
                worker.finish(outcome).await
            })
            .await;
        _ = self.report(RereadReport::Ended(outcome, took)).await;
    }

    async fn report(&self, report: RereadReport) -> Result<()> {
        self.context.tell(Event::Reread(self.job.clone(), report)).await
    }

    async fn execute(&self, worker: &mut Worker, query: &KeyedQuery, ids: &[Vec<u8>]) -> Result<(Moment, Results)> {
        worker.execute((&self.plan, self.fingerprint), query, ids, &self.xids, self.context.config.query_timeout).await
    }

    async fn trace_and_read(&self, worker: &mut Worker) -> Result<Traced> {
        let Some(query) = &self.plan.reread else { return Ok(Traced::TooMany) };
        let mut ids: HashSet<Vec<u8>> = self.work.ids.clone();
        for (&source, values) in &self.work.links {
            let Some(Follow::Trace(trace)) = self.plan.sources.get(source).map(|source| &source.follow) else {
                continue;
            };
            let Some(lookup) = &trace.lookup else { continue };
            for values in Vec::from_iter(values.iter().cloned()).chunks(IDS_PER_QUERY) {
                let (_, mut found) = self.execute(worker, lookup, values).await?;
                while let Some(row) = found.next().await? {
                    let mut key = Vec::new();
                    if id::join((0..row.len()).map(|column| value(&row, column)), &mut key).is_ok() {
                        ids.insert(key);
                    }
                }
                if ids.len() > MAX_IDS {
                    return Ok(Traced::TooMany);
                }
            }
        }
        // In order, so that neighbouring rows are read together.
        let mut ids = Vec::from_iter(ids);
        ids.sort_unstable_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        let mut stack: Vec<_> = ids.chunks(IDS_PER_QUERY).rev().collect();
        let (mut unreadable, mut failed) = (Rows::default(), 0);
        while let Some(ids) = stack.pop() {
            match self.read(worker, query, ids).await {
                // One row's data is at fault: halve until it is alone.
                Err(error) if error.scope == Scope::Row => {
                    worker.end().await?;
                    match ids {
                        [_] if failed == MAX_UNREADABLE => return Ok(Traced::TooMany),
                        [id] => {
                            failed += 1;
                            unreadable.put(Row::dead(id, format!("{DATA_ERROR}{}", error.raised_by_rows()).as_bytes()));
                        }
                        _ => stack.extend(ids.chunks(ids.len().div_ceil(2))),
                    }
                }
                outcome => outcome?,
            }
        }
        if failed > 0 {
            self.report(RereadReport::Rows(unreadable, self.context.control.pulse().await?.flushed)).await?;
        }
        Ok(Traced::All)
    }

    async fn read(&self, worker: &mut Worker, query: &KeyedQuery, ids: &[Vec<u8>]) -> Result<()> {
        let (moment, mut results) = self.execute(worker, query, ids).await?;
        let mut collector = Collector::new(&self.plan.shape, Vec::new());
        while let Some(row) = results.next().await? {
            collector.add(|column| value(&row, column));
            if let Some(rows) = collector.full_chunk() {
                self.report(RereadReport::Rows(rows, moment.lsn)).await?;
            }
        }
        collector.delete_unseen(ids);
        self.report(RereadReport::Rows(collector.rows, moment.lsn)).await
    }
}
