//! The publication as the planner last saw it, kept in step with the plans if it is ours.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use tokio::time::Instant;

use crate::error::{Error, Result, Scope};
use crate::plan::Plan;
use crate::plan::catalog::Oid;
use crate::postgres::pool::Worker;
use crate::postgres::publication::{self, Members, Publication};

/// How often a table that could not be published is tried again.
const RETRY: Duration = Duration::from_millis(500);

pub(super) struct Publishing {
    name: String,
    pub publication: Publication,
    pub members: Members,
    /// The tables that could not be published, and why.
    failures: HashMap<Oid, Error>,
    tried_at: Instant,
}

impl Publishing {
    pub fn new(name: &str, publication: Publication) -> Self {
        let (members, failures) = Default::default();
        Self { name: name.to_owned(), publication, members, failures, tried_at: Instant::now() }
    }

    /// The publication as it is now. It fails if the stream cannot go on under that.
    pub async fn find(&self, worker: &Worker) -> Result<Publication> {
        let found = publication::find_again(worker, &self.name).await?;
        found
            .filter(|found| found.generation == self.publication.generation)
            .ok_or_else(|| Error::new(Scope::Gap, "the publication was dropped, or its partitions changed"))
    }

    pub fn is_unfinished(&self) -> bool {
        !self.failures.is_empty()
    }

    pub fn is_retry_due(&self) -> bool {
        self.is_unfinished() && self.tried_at.elapsed() > RETRY
    }

    /// `current` is what [`Self::find`] gave. Unless `tables` is `complete`, no table is unpublished for being absent.
    pub async fn update(
        &mut self,
        worker: &Worker,
        current: &Publication,
        tables: &BTreeMap<Oid, String>,
        complete: bool,
    ) -> Result<()> {
        if current.ours {
            self.failures = current.keep_in_step(worker, tables, complete).await?;
            self.tried_at = Instant::now();
        }
        self.publication = self.find(worker).await?;
        self.members = self.publication.members(worker, tables).await?;
        Ok(())
    }

    /// Fails unless the stream brings every change that `plan` follows.
    pub fn check(&self, plan: &Plan) -> Result<()> {
        for source in &plan.sources {
            if let Some(problem) = self.publication.problem(&self.members, source.table, &source.sql_name) {
                return Err(self.failures.get(&source.table).cloned().unwrap_or_else(|| Error::cache(problem)));
            }
        }
        Ok(())
    }
}
