//! Waits for the open transactions that have written to a plan's tables.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::error::Result;
use crate::plan::Plan;
use crate::postgres::control::{Control, Writers};

pub(super) struct OpenWriters<'a> {
    control: &'a Control,
    tables: Vec<u32>,
    which: Writers,
    pub since: Instant,
    /// Those that were open at first, and still are.
    pub xids: Vec<String>,
}

impl<'a> OpenWriters<'a> {
    pub async fn find(control: &'a Control, plan: &Plan, which: Writers) -> Result<Self> {
        let tables = Vec::from_iter(plan.sources.iter().map(|source| source.table));
        let xids = control.writers(&tables, which, Duration::ZERO).await?;
        Ok(Self { control, tables, which, since: Instant::now(), xids })
    }

    /// Rests about as long as it has waited so far, and looks again.
    pub async fn rest(&mut self) -> Result<()> {
        sleep(self.since.elapsed().clamp(Duration::from_millis(2), Duration::from_millis(500))).await;
        let still = self.control.writers(&self.tables, self.which, self.since.elapsed()).await?;
        self.xids.retain(|xid| still.contains(xid));
        Ok(())
    }
}
