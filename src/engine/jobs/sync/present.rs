//! The full sync of an on-demand cache. An audit or a timer reads the present rows again. After anything graver they are
//! forgotten, which costs Postgres nothing.

use super::Sync;
use crate::collect::{Collector, DeadIds};
use crate::engine::core::job::SyncReport;
use crate::error::Result;
use crate::postgres::pool::Worker;
use crate::store::StaleEntry;

impl<'a> Sync<'a> {
    pub(super) fn forgets_present(&self) -> bool {
        self.order.plan.on_demand.is_some() && !self.order.keeps_present
    }

    /// Reports the present rows, but for the last few. If they are not kept, it only shows that the query runs.
    pub(super) async fn read_present(&self, worker: &Worker, dead_letters: &DeadIds) -> Result<Collector<'a>> {
        let Self { context, order, .. } = *self;
        let (mut collector, patience) = (Collector::new(&order.plan.shape, &[]), context.config.query_timeout);
        let report = |rows, _| self.meter.excuse(self.report(SyncReport::Rows(rows)));
        if order.keeps_present {
            let present = (&context.reader, &*order.space, &dead_letters.unreadable[..]);
            self.metered(worker, collector.read_present(worker, &order.plan, present, patience, report)).await?;
        } else {
            collector.read_ids(worker, (&order.plan, &[]), patience, report).await?;
        }
        Ok(collector)
    }

    /// Has the core forget what Redis holds and should not, and deletes the keys that may have missed their invalidation.
    pub(super) async fn forget_unwanted(
        &self,
        has_strays: Option<impl Future<Output = Result<bool>>>,
        collector: &mut Collector<'_>,
    ) -> Result<()> {
        let (reader, space) = (&self.context.reader, &self.order.space);
        self.report(SyncReport::Rows(std::mem::take(&mut collector.rows))).await?;
        if !self.order.keeps_present {
            let mut listed = reader.all_listed_ids(space);
            while let Some(ids) = listed.next().await? {
                self.report(SyncReport::Unwanted(ids)).await?;
            }
            self.invalidate_all().await?;
        }
        // A repair trusts no earlier survey: Redis may have evicted the list since, and left its rows unaccounted for.
        let has_strays = if let Some(has_strays) = has_strays { has_strays.await? } else { self.order.seeks_strays };
        let mut keys = reader.cache_keys(if has_strays { std::slice::from_ref(space) } else { &[] });
        while let Some(page) = keys.next().await? {
            for found in page {
                let are_listed = reader.indexed(space, &found.ids).await?;
                let strays =
                    found.ids.into_iter().zip(are_listed).filter_map(|(id, is_listed)| (!is_listed).then_some(id));
                self.report(SyncReport::Unwanted(strays.collect())).await?;
                reader.stale_entries(space, &found.sets, |stale| self.report(SyncReport::StaleEntries(stale))).await?;
            }
        }
        Ok(())
    }

    async fn invalidate_all(&self) -> Result<()> {
        let prefix = self.context.config.keys.prefix.len();
        for (head, pattern) in self.order.space.model.iter().flat_map(|model| model.invalidated()) {
            let mut keys = self.context.reader.keys_starting(head);
            while let Some(page) = keys.next().await? {
                let theirs = page.into_iter().filter(|key| key.get(prefix..).is_some_and(|key| pattern.fits(key)));
                let stale = Vec::from_iter(theirs.map(|key| StaleEntry { key, id: None }));
                if !stale.is_empty() {
                    self.report(SyncReport::StaleEntries(stale)).await?;
                }
            }
        }
        Ok(())
    }
}
