//! The promises, checked against the models alone.

use std::collections::BTreeMap;

use pgwire_replication::Lsn;

use super::clock::ALWAYS;
use super::describe::describe_batch;
use super::meanings::Meaning;
use super::on_demand::keys::APPLICATION;
use super::postgres::Postgres;
use super::queries::{QUERIES, Query};
use super::redis::{Redis, id_of, values_of};
use super::registry::{Registry, cache_id, query_of};
use super::tables::{Id, Tables};
use super::vouched::Vouched;
use crate::engine::core::Settings;
use crate::engine::core::wanted::{Plans, Readiness, Wanted, link_map_id};
use crate::plan::Mode;
use crate::plan::top::Window;
use crate::store::{Batch, CacheId, Change, ENTRY_WEIGHT, Freshness, Listed, Row};

#[derive(Default)]
pub struct Checker {
    /// For each row, the earliest change or snapshot that its value in Redis can be from.
    floors: BTreeMap<(CacheId, Id), usize>,
    /// What each name means in the plans that the core has, and whether it is filled on demand.
    meanings: BTreeMap<CacheId, (Meaning, Option<Window>, bool)>,
    /// The caches that have changed their meaning since the last cut, and those that had before it.
    edited: Vec<CacheId>,
    edited_in_flight: Vec<CacheId>,
    /// A server has lost data, and no session has written since.
    is_after_loss: bool,
}

/// No `EXEC` holds more than it may, unless it is one change, which each cache may have made two rows of. In a tree, both
/// versions of a row lead to two ids.
pub fn check_size(batch: &Batch, settings: &Settings, has_tree: bool) {
    let entries = |change: &Change| {
        let is_announced = settings.event_overhead.is_some() && !change.quiet;
        if change.space.is_on_demand {
            return change.rows.iter().count() + change.listed.len() + change.doomed.len() + change.stale_entries.len();
        }
        let per_row = if change.space.id.is_link_map() { 1 } else { 2 + usize::from(is_announced) };
        change.rows.iter().count() * per_row + change.doomed.len()
    };
    let size = batch.changes.iter().map(entries).sum::<usize>() * ENTRY_WEIGHT;
    let most_doomed = |change: &Change| {
        let are_invalidated = change.doomed.iter().all(|key| key.starts_with(APPLICATION.as_bytes()));
        usize::from(are_invalidated) * if has_tree { 4 } else { 2 }
    };
    let is_one_change =
        batch.changes.iter().all(|it| it.rows.iter().count() <= 2 && it.doomed.len() <= most_doomed(it));
    assert!(size <= settings.max_exec_size || is_one_change, "an EXEC holds {size} bytes: {}", describe_batch(batch));
}

impl Checker {
    /// Call it when the core gets them.
    pub fn on_plans(&mut self, plans: &Plans) {
        for Wanted { id, readiness, .. } in &plans.caches {
            let Readiness::Ready { plan, .. } = readiness else { continue };
            let meaning = (Query::of(plan).meaning, Query::of(plan).window(), plan.on_demand.is_some());
            if self.meanings.insert(id.clone(), meaning) != Some(meaning) {
                self.edited.push(id.clone());
            }
        }
    }

    pub fn on_cut(&mut self) {
        self.edited_in_flight.append(&mut self.edited);
    }

    /// "If a server itself loses data, walcache notices and converges on what Postgres has now."
    pub fn on_loss(&mut self) {
        (self.floors, self.is_after_loss) = (BTreeMap::new(), true);
    }

    /// No row goes back to an older value, and no deleted row returns.
    pub fn on_batch(
        &mut self,
        batch: &Batch,
        redis: &Redis,
        postgres: &Postgres,
        registry: &Registry,
        damaged: &[CacheId],
    ) {
        self.is_after_loss = false;
        for change in &batch.changes {
            let cache = &change.space.id;
            let fingerprint = redis.state.records.get(cache).map_or(0, |record| record.fingerprint);
            let Some(query) = query_of(fingerprint).filter(|_| !self.edited_in_flight.contains(cache)) else {
                continue;
            };
            // A row may lend its large values to its next version before walcache knows that it is damaged or outdated.
            if damaged.contains(cache) || query.plan.mode == Mode::Direct && !registry.is_current(fingerprint) {
                continue;
            }
            // A first fill that does not fit is taken back.
            if !redis.state.records[cache].filled && redis.state.records[cache].missing_memory.is_some() {
                self.edited_in_flight.push(cache.clone());
                continue;
            }
            let moments = if query.meaning.is_row_by_row() { &postgres.changes } else { &postgres.snapshots };
            // On demand, a key also goes when its id is forgotten.
            let is_an_answer = |row: &Row<'_>| match change.listed.get(row.id) {
                None | Some(Listed::Forgotten) => false,
                _ => !redis.caches[cache].demanded.overwritten.contains(&id_of(row.id)),
            };
            for row in
                change.rows.iter().filter(|row| query.is_id(row.id) && (!query.is_on_demand() || is_an_answer(row)))
            {
                let (id, value) = (id_of(row.id), row.exists().then(|| values_of(row.json)));
                // Other rows decide whether one is in a top N, and may be from other snapshots.
                if !redis.caches[cache].is_dead_letter(id) && (row.exists() || query.window().is_none()) {
                    let floor = self.floors.entry((cache.clone(), id)).or_default();
                    let gives_value = |tables: &Tables| {
                        query.meaning.any_during(tables, ALWAYS, |tables| query.meaning.row(tables, id) == value)
                    };
                    let later = moments[*floor..].iter().position(gives_value);
                    *floor += later.unwrap_or_else(|| panic!("row {id} of {cache} goes back to {value:?}"));
                }
            }
        }
        let edited = std::mem::take(&mut self.edited_in_flight);
        self.floors.retain(|(cache, _), _| !edited.contains(cache) && redis.caches.contains_key(cache));
    }

    /// What a record or a lease says of a cache is true. The freshness key and the state `live` both need the lease.
    pub fn check_vouching(&self, batch: &Batch, redis: &Redis, postgres: &Postgres, registry: &Registry, now: i64) {
        let Some(checkpoint) = redis.state.checkpoint else { return };
        let written = Vec::from_iter(batch.changes.iter().map(|change| &change.space.id));
        for (cache, record) in &redis.state.records {
            let Some(cache) = self.vouchable(cache, redis, registry) else { continue };
            let commits = postgres.commits_up_to(checkpoint.lsn);
            if record.shows(checkpoint.lsn) {
                cache.assert_follows(postgres, checkpoint.lsn, now, "its record");
                cache.assert_is_one_ranking(postgres, checkpoint.lsn, now);
                // "All direct caches together show the database as of one commit, the checkpoint."
                if record.mode == Some(Mode::Direct) && record.read_ahead <= checkpoint.lsn.0 {
                    assert_eq!(
                        cache.first_difference(&postgres.history[commits]),
                        None,
                        "{} is not at the checkpoint",
                        cache.id
                    );
                    if written.contains(&cache.id) {
                        cache.assert_digests(&postgres.history[commits]);
                    }
                }
            }
            if let Some(Freshness { shows, .. }) = cache.keys.fresh.filter(|_| cache.id.name().is_some()) {
                cache.assert_follows(postgres, shows.lsn, now, "its lease");
                cache.assert_rows_are_known();
                cache.assert_shows_time(postgres, shows.as_of, now);
            }
        }
    }

    /// After a `wait` has passed, the cache at `position` shows every commit up to `lsn`.
    pub fn check_wait(
        &self,
        position: usize,
        lsn: Lsn,
        redis: &Redis,
        postgres: &Postgres,
        registry: &Registry,
        now: i64,
    ) {
        let id = cache_id(position);
        let stored = redis.state.records.get(&id).map(|record| record.fingerprint);
        assert_eq!(stored, registry.wanted(position), "wait has passed, and {id} is of another plan");
        if let Some(cache) = self.vouchable(&id, redis, registry) {
            cache.assert_follows(postgres, lsn, now, "wait");
            assert!(cache.keys.fresh.is_some(), "wait has passed, and {id} has no lease");
        }
    }

    /// Once all is calm, Redis holds the registered caches, right and `live`, and nothing else.
    pub fn why_not_converged(
        &self,
        redis: &Redis,
        postgres: &Postgres,
        registry: &Registry,
        now: i64,
    ) -> Option<String> {
        let plans = registry.entries.iter().flatten().map(|entry| &QUERIES[entry.query].plan);
        let maps: Vec<_> = plans.flat_map(|plan| plan.link_maps()).map(|map| &map.query).collect();
        let named = (0..3).filter(|&position| registry.entries[position].is_some()).count();
        let wanted = named + std::collections::BTreeSet::from_iter(maps).len();
        if redis.state.records.len() != wanted {
            return Some(format!("Redis has {} caches, not {wanted}", redis.state.records.len()));
        }
        for (id, record) in &redis.state.records {
            let Some(cache) = self.vouchable(id, redis, registry) else { return Some(format!("{id} is out of date")) };
            if !record.shows(redis.state.checkpoint?.lsn) || cache.keys.fresh.is_none_or(|fresh| fresh.until <= now) {
                return Some(format!("{id} is not live: {record:?}"));
            } else if !cache.keys.demanded.overwritten.is_empty() {
                return Some(format!("{id} keeps a row that someone else has written"));
            } else if cache.keys.has_stray || !cache.keys.dead_letters.is_empty() {
                return Some(format!("{id} keeps a stray key or a dead letter"));
            } else if let Some(row) = cache.first_with_other_rows_beneath(postgres.latest()) {
                return Some(format!("row {row} of {id} is listed with other rows beneath it"));
            } else if let Some(row) = cache.first_difference(&postgres.latest().at(postgres.clock.time(now))) {
                let may_be_late = cache.query.is_unobserved() || cache.query.plan.sweep.is_some();
                assert!(may_be_late, "{id} is live, and row {row} is wrong");
                return Some(format!("time has not brought row {row} of {id}"));
            }
        }
        None
    }

    /// Unless walcache cannot know yet what has happened to it: DDL, a loss, or damage to it or to a link map.
    pub fn vouchable<'a>(&self, id: &'a CacheId, redis: &'a Redis, registry: &Registry) -> Option<Vouched<'a>> {
        let (fingerprint, keys) = (redis.state.records.get(id)?.fingerprint, redis.caches.get(id)?);
        let query = query_of(fingerprint).filter(|_| registry.is_current(fingerprint) && !self.is_after_loss)?;
        let is_damaged = |id: &CacheId| redis.caches.get(id).is_some_and(|keys| keys.damage.is_some());
        let is_misled = query.plan.link_maps().any(|map| is_damaged(&link_map_id(map)));
        (keys.damage.is_none() && !is_misled).then_some(Vouched { id, keys, query })
    }
}
