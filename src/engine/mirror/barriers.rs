//! Those who wait for Redis to hold something.

use pgwire_replication::Lsn;
use tokio::sync::oneshot;

use super::caches::Caches;
use crate::engine::cache::Cache;
use crate::error::{Error, Result};
use crate::store::Refusals;

pub(crate) struct Barrier {
    pub lsn: Lsn,
    pub until: Until,
    /// Gets the most tables that any lookup of those caches goes through.
    pub reply: oneshot::Sender<Result<usize>>,
}

pub(crate) enum Until {
    /// Redis holds all that the pump has now, and a checkpoint at or past the position.
    Stored,
    /// Also, one cache or all of them have no re-read or sync outstanding for a commit before it.
    Applied(Option<String>),
}

#[derive(Default)]
pub(crate) struct Barriers {
    waiting: Vec<Barrier>,
    /// The registry rows that got no cache.
    pub refusals: Refusals,
}

/// Answers that are due once the batch that is being cut is in Redis.
pub(crate) struct Answers(Vec<(Barrier, Result<usize>)>);

impl Barrier {
    fn concerns(&self, name: Option<&str>) -> bool {
        matches!(&self.until, Until::Applied(only) if name.is_some() && only.as_deref().is_none_or(|only| Some(only) == name))
    }

    fn caches<'a>(&'a self, caches: &'a Caches) -> impl Iterator<Item = &'a Cache> {
        let all = caches.all.values().take(if matches!(self.until, Until::Stored) { 0 } else { usize::MAX });
        all.filter(|cache| self.concerns(cache.space.id.name()))
    }

    fn is_passed(&self, position: Lsn, caches: &Caches) -> bool {
        let is_done =
            |cache: &Cache| cache.record.error.is_some() || cache.since().is_none_or(|since| since.lsn >= self.lsn);
        self.lsn <= position && self.caches(caches).all(is_done)
    }

    fn verdict(&self, caches: &Caches, refusals: &Refusals) -> Result<usize> {
        let failed =
            self.caches(caches).filter_map(|cache| Some((cache.space.id.name()?, cache.record.error.as_deref()?)));
        // Asked for by name, a cache is not at fault for another row that wants its name.
        let is_moot = matches!(self.until, Until::Applied(Some(_))) && self.caches(caches).next().is_some();
        let refused = refusals.names.iter().filter(|refused| !is_moot && self.concerns(Some(&refused.name)));
        let errors = failed.chain(refused.map(|refused| (refused.name.as_str(), refused.error.as_str())));
        let errors: Vec<_> = errors.map(|(name, error)| format!("the cache {name:?} is in error: {error}")).collect();
        if !errors.is_empty() {
            return Err(Error::cache(errors.join("\n")));
        }
        let traces = self.caches(caches).filter_map(|cache| cache.plan.as_ref()).flat_map(|plan| plan.traces());
        Ok(traces.map(|trace| trace.hops).max().unwrap_or(0))
    }
}

impl Barriers {
    pub fn add(&mut self, barrier: Barrier) {
        self.waiting.retain(|barrier| !barrier.reply.is_closed());
        self.waiting.push(barrier);
    }

    pub fn any_passed(&self, position: Lsn, caches: &Caches) -> bool {
        self.waiting.iter().any(|barrier| barrier.is_passed(position, caches))
    }

    pub fn take_passed(&mut self, position: Lsn, caches: &Caches) -> Answers {
        let passed = self.waiting.extract_if(.., |barrier| barrier.is_passed(position, caches));
        let answer = |barrier: Barrier| {
            let verdict = barrier.verdict(caches, &self.refusals);
            (barrier, verdict)
        };
        Answers(passed.map(answer).collect())
    }
}

impl Answers {
    /// Those who wait for caches get no answer if the commit found `damage`, and ask again.
    pub fn send(self, damage: bool) {
        let holds = |(barrier, _): &(Barrier, _)| !damage || matches!(barrier.until, Until::Stored);
        self.0.into_iter().filter(holds).for_each(|(barrier, verdict)| _ = barrier.reply.send(verdict));
    }
}
