//! Reads a result from Postgres into a [`Collector`]. That of a whole query is the hot loop of a first fill.

use std::collections::HashSet;
use std::pin::pin;
use std::time::Duration;

use super::Collector;
use crate::error::Result;
use crate::pgoutput::Decoder;
use crate::plan::Plan;
use crate::postgres::pool::Worker;
use crate::postgres::read::{self, Statement};
use crate::store::{Reader, Rows, Space};

/// Rows with a repeated or NULL id fill no chunk, so an empty one goes out after this many.
const ROWS_BETWEEN_CHUNKS: u64 = 1 << 16;

impl Collector<'_> {
    /// Runs `select` in the worker's open transaction. `on_chunk` gets each full chunk and how many rows have been read;
    /// the last rows stay here. It fails if no row comes for as long as `patience`.
    pub async fn copy<F: Future<Output = Result<()>>>(
        &mut self,
        worker: &Worker,
        select: &str,
        patience: Duration,
        mut on_chunk: impl FnMut(Rows, u64) -> F,
    ) -> Result<()> {
        let (mut lines, mut decoder) = (pin!(worker.copy(select, patience).await?), Decoder::default());
        let mut count = 0;
        while let Some(line) = read::next(&mut lines, patience).await? {
            let row = decoder.copy_row(&line);
            self.add(|column| row.get(column));
            count += 1;
            if let Some(rows) = self.full_chunk().or_else(|| (count % ROWS_BETWEEN_CHUNKS == 0).then(Rows::default)) {
                on_chunk(rows, count).await?;
            }
        }
        Ok(())
    }

    /// The same for all that an on-demand cache lists but the `skipped` ids.
    pub async fn read_present<F: Future<Output = Result<()>>>(
        &mut self,
        worker: &Worker,
        plan: &Plan,
        (reader, space, skipped): (&Reader, &Space, &[Vec<u8>]),
        patience: Duration,
        mut on_chunk: impl FnMut(Rows, u64) -> F,
    ) -> Result<()> {
        let (mut pages, skipped) = (reader.ids(space), HashSet::<_>::from_iter(skipped));
        while let Some(mut ids) = pages.next().await? {
            // The walk may give an id twice, and its row would then count as a duplicate.
            ids.retain(|id| !self.seen.contains(id) && !skipped.contains(id));
            self.read_ids(worker, (plan, &ids), patience, &mut on_chunk).await?;
            if let Some(rows) = self.full_chunk() {
                on_chunk(rows, self.count).await?;
            }
        }
        Ok(())
    }

    /// The same for some `ids` of an on-demand cache, with a delete for each that has no row.
    pub async fn read_ids<F: Future<Output = Result<()>>>(
        &mut self,
        worker: &Worker,
        (plan, ids): (&Plan, &[Vec<u8>]),
        patience: Duration,
        mut on_chunk: impl FnMut(Rows, u64) -> F,
    ) -> Result<()> {
        let Some((on_demand, query)) = plan.on_demand.as_ref().zip(plan.reread.as_ref()) else { return Ok(()) };
        let [valid, _] = worker.sort_out(ids.to_vec(), plan, on_demand).await?;
        let mut results = worker.execute_here(&Statement::new(&query.sql, query.arguments(&valid)), patience).await?;
        let (asked, mut id) = (HashSet::<_>::from_iter(ids), Vec::new());
        while let Some(row) = results.next().await? {
            // An id that is spelt otherwise finds an equal one's row, which its own page brings too.
            if self.shape.id(|column| read::value(&row, column), &mut id).is_ok() && asked.contains(&id) {
                self.add(|column| read::value(&row, column));
            }
            if let Some(rows) = self.full_chunk() {
                on_chunk(rows, self.count).await?;
            }
        }
        self.delete_unseen(ids);
        Ok(())
    }
}
