//! Follows the registry and the catalog, plans what has changed, and keeps the publication in step.

pub(super) mod wanted;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use pgwire_replication::Lsn;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep};

use self::wanted::{Plans, Readiness, Wanted, link_map_id};
use super::context::{Context, Event};
use super::session::pulse::Beat;
use crate::error::{Error, Result, Scope};
use crate::plan::catalog::Oid;
use crate::plan::{self, Names, Plan, REGISTRY_CACHE, Registration};
use crate::postgres::inspect::{self, Inspected};
use crate::postgres::marks::{self, Marks};
use crate::postgres::pool::Worker;
use crate::postgres::publication::{self, Members, Publication};
use crate::postgres::registry::{self, Registry};
use crate::store::{CacheId, Refusals, State};

/// How often a registration that cannot be planned is tried again.
const RETRY: Duration = Duration::from_secs(2);

struct Entry {
    registration: Registration,
    inspected: Result<Inspected>,
    retry_at: Instant,
    /// Rises with each new or edited row.
    number: u64,
}

pub(super) struct Planner {
    context: Arc<Context>,
    registry: Registry,
    /// The registry row that holds each name.
    holders: HashMap<String, String>,
    entries: BTreeMap<String, Entry>,
    /// The names of those that have an alias.
    aliased: Vec<String>,
    marks: Marks,
    /// Some plan is older than `marks`: the catalog changed after it was made, while others were.
    is_outdated: bool,
    publication: Publication,
    members: Members,
    /// Tables that could not be published, and when that was last tried.
    unpublished: (HashMap<Oid, Error>, Instant),
    /// Of the plans that were last sent.
    sent: u64,
    annotate_after: Instant,
}

impl Planner {
    pub fn new(context: Arc<Context>, publication: Publication, state: &State) -> Self {
        let (registry, entries, marks, members, sent) = Default::default();
        let (unpublished, annotate_after) = ((HashMap::new(), Instant::now()), Instant::now());
        Self {
            holders: state.holders(),
            context,
            registry,
            entries,
            aliased: Vec::new(),
            marks,
            is_outdated: false,
            publication,
            members,
            unpublished,
            sent,
            annotate_after,
        }
    }

    pub async fn run(
        mut self,
        mut beats: watch::Receiver<Beat>,
        mut looks: mpsc::Receiver<oneshot::Sender<Lsn>>,
    ) -> Result<()> {
        let context = self.context.clone();
        let (mut looked_at, mut askers) = (None, Vec::new());
        loop {
            tokio::select! {
                changed = beats.changed() => {
                    changed.map_err(Error::session)?;
                    // While no transaction ends, neither registry nor catalog can change.
                    let snapshot = Some(beats.borrow().pulse.snapshot.clone());
                    if snapshot != looked_at || self.is_unfinished() {
                        looked_at = if self.look_and_tell().await? { snapshot } else { None };
                    }
                    [&context.catalog, &context.rereads.pool, &context.syncs.pool].iter().for_each(|pool| pool.close_unused());
                    self.annotate().await;
                }
                () = context.replan.notified() => {
                    // The commit that caused it may not be visible yet. If this is too soon, the next beat finds it.
                    sleep(Duration::from_millis(5)).await;
                    self.look_and_tell().await?;
                }
                1.. = looks.recv_many(&mut askers, usize::MAX) => {
                    // They may just have removed the cause of an error.
                    self.entries.values_mut().for_each(|entry| entry.retry_at = entry.retry_at.min(Instant::now()));
                    let (looked, marker) = tokio::try_join!(self.look_and_tell(), context.control.marker())?;
                    askers.drain(..).filter(|_| looked).for_each(|reply| _ = reply.send(marker));
                }
            }
        }
    }

    fn is_unfinished(&self) -> bool {
        self.is_outdated
            || self.entries.values().any(|entry| entry.inspected.is_err())
            || !self.unpublished.0.is_empty()
    }

    /// Says whether it got a look.
    async fn look_and_tell(&mut self) -> Result<bool> {
        match self.look().await {
            Ok(Some(plans)) => self.context.tell(Event::Plans(plans)).await.map(|()| true),
            Ok(None) => Ok(true),
            Err(error) if error.scope == Scope::Busy => {
                // It may have stopped halfway.
                self.marks.clear();
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// Gives the plans if they have changed.
    pub async fn look(&mut self) -> Result<Option<Plans>> {
        let context = self.context.clone();
        let worker = context.catalog.lease().await?;
        let plans = self.look_with(&worker).await;
        worker.finish(plans).await
    }

    async fn look_with(&mut self, worker: &Worker) -> Result<Option<Plans>> {
        let config = self.context.config.clone();
        let (marks, publication, same_registry) =
            tokio::join!(self.read_marks(worker), self.find_publication(worker), self.registry.is_current(worker));
        let (mut marks, publication) = (marks?, publication?);
        if same_registry && marks == self.marks && publication == self.publication && !self.is_unfinished() {
            return Ok(None);
        }
        let registry_error = match registry::read(worker, &config).await {
            Ok(registry) => {
                self.registry = registry;
                None
            }
            // A migration may be about to create it again. Until then the caches go on as they were.
            Err(error) if !self.registry.registrations.is_empty() && error.scope != Scope::Session => Some(error),
            Err(error) => return Err(error),
        };
        let refusals = self.assign_names();
        let via_root = publication.streams_via_root();
        let replanned = self.inspect(&marks, via_root, via_root != self.publication.streams_via_root()).await?;
        if let (Some(error), Some(own)) =
            (registry_error.filter(|error| error.scope != Scope::Busy), self.entries.get_mut(REGISTRY_CACHE))
        {
            own.inspected = Err(error);
        }
        if replanned {
            marks = self.read_marks(worker).await?;
        }
        let retry = !self.unpublished.0.is_empty() && self.unpublished.1.elapsed() > RETRY / 4;
        if replanned || retry || publication != self.publication || marks != self.marks {
            let tables = self.tables();
            if publication.ours {
                let is_waiting =
                    |entry: &Entry| entry.inspected.as_ref().is_err_and(|error| error.scope == Scope::Busy);
                let complete = !self.entries.values().any(is_waiting);
                self.unpublished = (publication.keep_in_step(worker, &tables, complete).await?, Instant::now());
            }
            self.publication = self.find_publication(worker).await?;
            self.members = self.publication.members(worker, &tables).await?;
        }
        let is_outdated = self.inspected().any(|inspected| has_moved(inspected, &marks, |_| true));
        (self.marks, self.is_outdated) = (marks, is_outdated);
        let plans = self.compose(refusals);
        let summary = plans.summary();
        Ok((std::mem::replace(&mut self.sent, summary) != summary).then_some(plans))
    }

    fn inspected(&self) -> impl Iterator<Item = &Inspected> {
        self.entries.values().filter_map(|entry| entry.inspected.as_ref().ok())
    }

    async fn read_marks(&self, worker: &Worker) -> Result<Marks> {
        let objects = self.inspected().flat_map(|inspected| inspected.marks.keys()).chain([&self.registry.oid]);
        let objects: Vec<_> = objects.copied().collect();
        marks::read(worker, &objects).await
    }

    async fn find_publication(&self, worker: &Worker) -> Result<Publication> {
        let found = publication::find_again(worker, &self.context.config.publication).await?;
        found
            .filter(|found| found.generation == self.publication.generation)
            .ok_or_else(|| Error::new(Scope::Gap, "the publication was dropped, or its partitions changed"))
    }

    fn assign_names(&mut self) -> Refusals {
        let (holders, refused) = Names::assign(&self.registry.registrations, &self.holders);
        let names = refused.into_iter().map(|(row, error)| (row.row.clone(), row.name.clone(), error)).collect();
        let refusals = Refusals { names, not_in_directus: self.registry.not_in_directus.clone() };
        let mut known = std::mem::take(&mut self.entries);
        let first_number = known.values().map(|entry| entry.number + 1).max().unwrap_or(0);
        self.aliased = holders.iter().filter(|row| row.alias.is_some()).map(|row| row.name.clone()).collect();
        for (registration, number) in holders.into_iter().zip(first_number..) {
            let entry = known.remove(&registration.name).filter(|entry| entry.registration == *registration);
            let new = || Entry {
                registration: registration.clone(),
                inspected: Err(Error::busy("new")),
                retry_at: Instant::now(),
                number,
            };
            self.entries.insert(registration.name.clone(), entry.unwrap_or_else(new));
        }
        self.holders =
            self.entries.iter().map(|(name, entry)| (name.clone(), entry.registration.row.clone())).collect();
        // A removal changes what must be published, as a new plan does.
        if !known.is_empty() {
            self.marks.clear();
        }
        refusals
    }

    /// Plans what is new, has failed before, or rests on something that changed. Says whether any plan changed.
    async fn inspect(&mut self, marks: &Marks, via_root: bool, all: bool) -> Result<bool> {
        let is_due = |entry: &&mut Entry| match &entry.inspected {
            Ok(inspected) => all || has_moved(inspected, marks, |_| true),
            Err(error) => error.scope == Scope::Busy || entry.retry_at <= Instant::now(),
        };
        let due: Vec<_> = self.entries.values_mut().filter(is_due).collect();
        let attempts: Vec<_> =
            due.iter().map(|entry| inspect_one(&self.context, &entry.registration, via_root)).collect();
        let outcomes: Vec<_> = stream::iter(attempts).buffered(3).collect().await;
        let mut changed = false;
        for (entry, outcome) in due.into_iter().zip(outcomes) {
            match (&entry.inspected, outcome) {
                (_, Err(error)) if error.scope == Scope::Session => return Err(error),
                // What has changed does not bear on its rows. It can go on until the lock is gone.
                (Ok(old), Err(error))
                    if error.scope == Scope::Busy
                        && !all
                        && !has_moved(old, marks, |oid| old.plan.rests_on.contains(&oid)) => {}
                (old, outcome) => {
                    let kind = |inspected: &Result<Inspected>| inspected.as_ref().err().map(|error| error.scope);
                    changed |= old.is_ok() || kind(old) != kind(&outcome);
                    (entry.inspected, entry.retry_at) = (outcome, Instant::now() + RETRY);
                }
            }
        }
        Ok(changed)
    }

    /// The tables to publish. The registry is polled anyway; publishing it only makes its changes apply sooner.
    fn tables(&self) -> BTreeMap<Oid, String> {
        let sources = self.inspected().flat_map(|inspected| &inspected.plan.sources);
        let mut tables: BTreeMap<_, _> = sources.map(|source| (source.table, source.sql_name.clone())).collect();
        if self.registry.can_be_published {
            tables.insert(self.registry.oid, self.registry.sql_name.clone());
        }
        tables
    }

    fn compose(&self, refusals: Refusals) -> Plans {
        let (mut caches, mut link_maps) = (Vec::new(), BTreeMap::new());
        for entry @ Entry { registration, inspected, .. } in self.entries.values() {
            let mut refresh_every = None;
            let readiness = match inspected
                .as_ref()
                .map_err(Clone::clone)
                .and_then(|inspected| self.check_alias(entry).and(self.check_published(inspected)))
            {
                Err(error) if error.scope == Scope::Busy => Readiness::Waiting,
                Err(error) => Readiness::Failed(error.to_string()),
                Ok(Inspected { plan, marks }) => {
                    refresh_every = plan.timer(registration);
                    let mut maps = Vec::new();
                    for map in plan.link_maps() {
                        let fingerprint = self.fingerprint(map, marks, ());
                        link_maps.insert(link_map_id(map), Readiness::Ready { plan: map.clone(), fingerprint });
                        maps.push(fingerprint);
                    }
                    let fingerprint = self.fingerprint(plan, marks, (registration, self.context.config.style, maps));
                    Readiness::Ready { plan: plan.clone(), fingerprint }
                }
            };
            caches.push(Wanted {
                id: CacheId::Named(registration.name.as_str().into()),
                registration: registration.clone(),
                revision: if registration.name == REGISTRY_CACHE { self.registry.revision } else { 0 },
                refresh_every,
                readiness,
            });
        }
        let hidden = |(id, readiness)| Wanted {
            id,
            registration: Registration::default(),
            revision: 0,
            refresh_every: None,
            readiness,
        };
        caches.extend(link_maps.into_iter().map(hidden));
        Plans { caches, refusals, registry: self.registry.oid }
    }

    /// `global:config` has no room for both an alias and a cache of that name, unless the cache has the alias too.
    /// The row that came or was edited later gives way.
    fn check_alias(&self, entry: &Entry) -> Result<()> {
        let clashes = |with: &Registration, named: &Registration| {
            with.alias.as_ref() == Some(&named.name) && named.alias != with.alias
        };
        let own = &entry.registration;
        let by_alias = own
            .alias
            .as_ref()
            .and_then(|alias| self.entries.get(alias))
            .filter(|other| clashes(own, &other.registration));
        let by_name = self
            .aliased
            .iter()
            .filter_map(|name| self.entries.get(name))
            .filter(|other| clashes(&other.registration, own));
        match by_alias.into_iter().chain(by_name).find(|other| other.number < entry.number) {
            Some(Entry { registration: other, .. }) => {
                Err(Error::cache(format_args!("an alias and a name are the same in this cache and {:?}", other.name))
                    .fix("choose another, or give both caches that alias"))
            }
            None => Ok(()),
        }
    }

    fn check_published<'a>(&self, inspected: &'a Inspected) -> Result<&'a Inspected> {
        for source in &inspected.plan.sources {
            if let Some(problem) = self.publication.problem(&self.members, source.table, &source.sql_name) {
                return Err(self.unpublished.0.get(&source.table).cloned().unwrap_or_else(|| Error::cache(problem)));
            }
        }
        Ok(inspected)
    }

    /// Changes whenever the rows in Redis may no longer be what `plan` gives.
    fn fingerprint(&self, plan: &Plan, marks: &Marks, more: impl std::hash::Hash) -> u64 {
        let objects = marks.iter().filter(|(oid, _)| plan.rests_on.contains(oid)).map(|(oid, mark)| {
            // The registry's own cache follows no table, so how the registry is published is nothing to it.
            let follows = !plan.sources.is_empty() || !plan.unobserved.is_empty();
            let file = self.marks.get(oid).map_or(0, |current| current.file);
            (oid, mark.structure, follows.then(|| self.publication.continuity(&self.members, *oid, file)))
        });
        plan::fingerprint((&plan.statements, &plan.shape, plan.mode, objects.collect::<Vec<_>>(), more)).max(1)
    }

    /// Writes each cache's state beside its registration, where that differs.
    async fn annotate(&mut self) {
        if self.registry.notes.is_empty() || Instant::now() < self.annotate_after {
            return;
        }
        let mut states = self.context.board.notes();
        states.extend(self.registry.left_out.clone());
        let differs = |(row, note): (_, &registry::Note)| {
            Some((row, states.remove::<String>(row).filter(|state| state != note)?))
        };
        let notes: Vec<_> = self.registry.notes.iter().filter_map(differs).collect();
        if notes.is_empty() {
            return;
        }
        let written = async {
            let worker = self.context.catalog.lease().await?;
            let outcome = registry::annotate(&worker, &self.registry, &notes).await;
            worker.finish(outcome).await
        };
        let pause = match written.await {
            Ok(()) => Duration::from_millis(500),
            Err(error) => {
                tracing::debug!(%error, "cannot write sync_state and sync_error");
                Duration::from_secs(30)
            }
        };
        self.annotate_after = Instant::now() + pause;
    }
}

/// Whether an object that `counts` has changed since it was inspected.
fn has_moved(inspected: &Inspected, marks: &Marks, counts: impl Fn(Oid) -> bool) -> bool {
    let structure = |oid| marks.get(oid).map(|mark| mark.structure);
    inspected.marks.iter().any(|(oid, mark)| counts(*oid) && structure(oid) != Some(mark.structure))
}

async fn inspect_one(context: &Context, registration: &Registration, via_root: bool) -> Result<Inspected> {
    let worker = context.catalog.lease().await?;
    let inspected = inspect::inspect(&worker, &context.config, registration, via_root).await;
    worker.finish(inspected).await
}
