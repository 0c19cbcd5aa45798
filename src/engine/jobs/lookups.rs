//! Has Postgres find the ids that a re-read's link values and the clock bear on.
//!
//! The lookups go out together, and the read of what they find goes with them. So a lone change takes one round trip.

use std::collections::HashSet;

use pgwire_replication::Lsn;

use super::reread::{IDS_PER_QUERY, Reread};
use crate::error::{Error, Result, Scope};
use crate::plan::{Finds, KeyedQuery, MAX_HANDED_ON, MAX_IDS, id};
use crate::postgres::pool::Worker;
use crate::postgres::read::{Moment, Results, Statement};

/// With more recent rows than this, a lookup through a spine is not worth it.
const MAX_RECENT: usize = 20_000;

#[derive(Default)]
pub(super) struct Found {
    /// Those that have yet to be read.
    pub ids: HashSet<Vec<u8>>,
    /// The lookups saw no commit past this.
    pub saw: Lsn,
    /// A row's id is NULL.
    has_null: bool,
}

/// A lookup with its position in the plan, for some of its values.
struct Asked<'a> {
    number: usize,
    finds: Finds,
    statement: Statement<'a>,
}

impl Reread<'_> {
    /// `None` if it takes a full sync. `query` reads the ids.
    pub(super) async fn look_up(&self, worker: &mut Worker, query: &KeyedQuery) -> Result<Option<Found>> {
        let (plan, targets) = (&self.order.plan, &self.order.targets);
        let Some(mut rounds) = self.rounds() else { return Ok(None) };
        if let Some(sweep) = plan.sweep.as_ref().filter(|_| targets.sweeps) {
            let (moment, mut results) = self.execute(worker, &[Statement::new(&sweep.next, Vec::new())]).await?;
            self.take_moment(&moment, &mut results).await?;
            results.discard().await?;
            let instants = self.instants.lock().start_sweep(moment.at, sweep);
            let Some(arguments) = sweep.argument(instants.with(self.order.read_between)) else { return Ok(None) };
            rounds.resize_with(rounds.len().max(1), Vec::new);
            let statement = Statement::new(&sweep.ids, arguments);
            rounds[0].push(Asked { number: plan.lookups.len(), finds: Finds::Ids, statement });
        }

        // Which ids an on-demand cache wants, only the core knows.
        let is_read = plan.on_demand.is_none();
        let mut found = Found { ids: if is_read { targets.ids.clone() } else { HashSet::new() }, ..Found::default() };
        for round in &rounds {
            // A top N reads only the rows that it has ranked first.
            let reads = rounds.len() == 1 && found.ids.len() <= IDS_PER_QUERY && plan.top.is_none() && is_read;
            match self.ask(worker, round, reads.then_some(query), &mut found).await {
                // If a row is at fault, a read of its own finds out which.
                Err(error) if reads && error.scope == Scope::Row => {
                    worker.end().await?;
                    self.ask(worker, round, None, &mut found).await?;
                }
                outcome => outcome?,
            }
            if found.ids.len() > MAX_IDS {
                return Ok(None);
            }
        }
        // A row with a NULL id takes a place in a top N, and cannot be asked for.
        Ok(Some(found).filter(|found| !(found.has_null && plan.top.is_some())))
    }

    /// The lookups for each round trip, in which each runs once at most. `None` if it takes a full sync.
    fn rounds(&self) -> Option<Vec<Vec<Asked<'_>>>> {
        let mut rounds: Vec<Vec<_>> = Vec::new();
        for (&number, values) in &self.order.targets.links {
            let (lookup, mut recent) = (self.order.plan.lookups.get(number)?, Vec::new());
            for row in &lookup.recent {
                recent.extend(row.arguments(Some(self.order.recent_values(row)).filter(|it| it.len() <= MAX_RECENT)?));
            }
            for (round, values) in Vec::from_iter(values).chunks(IDS_PER_QUERY).enumerate() {
                let arguments = [lookup.row.arguments(values.iter().copied()), recent.clone()].concat();
                rounds.resize_with(rounds.len().max(round + 1), Vec::new);
                rounds[round].push(Asked {
                    number,
                    finds: lookup.finds,
                    statement: Statement::new(&lookup.sql, arguments),
                });
            }
        }
        Some(rounds)
    }

    /// Runs `lookups`, and with a `query` also reads the ids so far and those that they hand on.
    async fn ask(
        &self,
        worker: &mut Worker,
        lookups: &[Asked<'_>],
        query: Option<&KeyedQuery>,
        found: &mut Found,
    ) -> Result<()> {
        let numbers =
            Vec::from_iter(lookups.iter().filter(|asked| asked.finds == Finds::Ids).map(|asked| asked.number));
        let read = query.map(|query| {
            Statement::new(&query.sql, self.order.plan.statements.with_handed_on(query.arguments(&found.ids), &numbers))
        });
        let statements = Vec::from_iter(lookups.iter().map(|asked| asked.statement.clone()).chain(read));
        let (moment, mut results) = self.execute(worker, &statements).await?;
        let mut handed_on = found.ids.clone();
        for asked in lookups {
            if asked.finds == Finds::Moment {
                self.take_moment(&moment, &mut results).await?;
                continue;
            }
            let ids = take_ids(&mut results).await?;
            (found.saw, found.has_null) = (moment.lsn, found.has_null || ids.contains(&None));
            handed_on.extend(ids.iter().flatten().filter(|_| ids.len() <= MAX_HANDED_ON).cloned());
            found.ids.extend(ids.into_iter().flatten());
        }
        if query.is_none() {
            return results.discard().await;
        }
        self.report_results(results, &moment, &Vec::from_iter(handed_on.iter().cloned()), None).await?;
        found.ids.retain(|id| !handed_on.contains(id));
        Ok(())
    }

    /// The next row has the seconds until a moment.
    async fn take_moment(&self, now: &Moment, results: &mut Results) -> Result<()> {
        if let Some(seconds) = answer(results).await?.and_then(|text| text.parse::<f64>().ok()) {
            self.instants.lock().expect(now.at.saturating_add((seconds * 1e6).ceil() as i64));
        }
        Ok(())
    }
}

pub(super) async fn answer(results: &mut Results) -> Result<Option<String>> {
    let row = results.next().await?.ok_or_else(|| Error::session("Postgres gave no answer to a lookup"))?;
    Ok(row.try_get(0)?.map(str::to_owned))
}

/// The next row has some ids, of which those that are NULL are `None`.
async fn take_ids(results: &mut Results) -> Result<Vec<Option<Vec<u8>>>> {
    let json = answer(results).await?.unwrap_or_else(|| "[]".into());
    let ids: Vec<Option<Vec<String>>> = serde_json::from_str(&json).map_err(Error::cache)?;
    Ok(ids.into_iter().map(|parts| Some(id::of_texts(parts?.iter()))).collect())
}
