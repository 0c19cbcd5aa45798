//! Takes each message of the stream to the caches that it bears on. This is the hot path: no allocation for a row.

use hashbrown::HashMap;
use indexmap::IndexMap;

use super::Mirror;
use super::progress::Transaction;
use crate::engine::cache::Cache;
use crate::engine::cache::pending::written;
use crate::engine::cache::sync_queue::Cause;
use crate::error::{Error, Result};
use crate::pgoutput::{Kind, Message, Relation, Tuple, Value};
use crate::plan::catalog::Oid;
use crate::plan::id::{self, NoId};
use crate::plan::{Follow, Input, MAX_ROW_BYTES, Plan, Projection, Shape, TooLarge, Trace};
use crate::position::Point;
use crate::postgres::Snapshot;
use crate::store::{CacheId, Row};

#[derive(Default)]
pub(crate) struct Routes {
    tables: HashMap<Oid, Table>,
    /// A change to it means that the plans may have changed.
    pub registry: Oid,
    scratch: Scratch,
}

#[derive(Default)]
struct Table {
    /// Its columns, as the stream last described them.
    relation: Option<Relation>,
    routes: Vec<Route>,
    /// Streamed transactions that changed it, and that no snapshot has seen yet.
    unseen: Vec<u32>,
}

struct Route {
    cache: usize,
    plan: std::sync::Arc<Plan>,
    source: usize,
    /// Where each of the source's inputs is in a tuple. `None` if the stream's columns are not those of the plan,
    /// because one of the two is from before some DDL.
    positions: Option<Vec<usize>>,
}

#[derive(Default)]
struct Scratch {
    old_id: Vec<u8>,
    new_id: Vec<u8>,
    json: Vec<u8>,
}

#[derive(Clone, Copy)]
struct RowChange<'a> {
    kind: Kind,
    old: Option<Tuple<'a>>,
    new: Option<Tuple<'a>>,
    positions: &'a [usize],
    transaction: &'a Transaction,
}

impl Route {
    fn bind(&mut self, relation: &Relation) {
        // The inputs, and those of them whose old values are needed.
        let (inputs, need_old): (&[Input], Vec<usize>) = match &self.plan.sources[self.source].follow {
            Follow::Project(projection) => (&projection.inputs, self.plan.shape.key.clone()),
            Follow::Trace(trace) if trace.link_map.is_some() => (&trace.link, Vec::new()),
            Follow::Trace(trace) => (&trace.link, (0..trace.link.len()).collect()),
            Follow::Refresh(_) => (&[], Vec::new()),
        };
        let find = |(number, input): (usize, &Input)| {
            let position = relation.columns.iter().position(|column| column.name == input.name)?;
            let column = &relation.columns[position];
            (column.type_oid == input.type_oid && (column.in_identity || !need_old.contains(&number)))
                .then_some(position)
        };
        self.positions = inputs.iter().enumerate().map(find).collect();
    }
}

impl Routes {
    pub fn rebuild(&mut self, caches: &IndexMap<CacheId, Cache>) {
        self.tables.values_mut().for_each(|table| table.routes.clear());
        for (cache, plan) in caches.values().enumerate().filter_map(|(at, cache)| Some((at, cache.plan.as_ref()?))) {
            for (number, source) in plan.sources.iter().enumerate() {
                let table = self.tables.entry(source.table).or_default();
                let mut route = Route { cache, plan: plan.clone(), source: number, positions: None };
                table.relation.iter().for_each(|relation| route.bind(relation));
                table.routes.push(route);
            }
        }
    }

    /// The transactions that a snapshot for `plan` must be checked for.
    pub fn unseen(&self, plan: &Plan) -> Vec<u32> {
        let mut tables: Vec<_> = plan.sources.iter().map(|source| source.table).collect();
        tables.sort_unstable();
        tables.dedup();
        tables.iter().filter_map(|oid| self.tables.get(oid)).flat_map(|table| &table.unseen).copied().collect()
    }

    pub fn forget_seen(&mut self, snapshot: &Snapshot) {
        self.tables.values_mut().for_each(|table| table.unseen.retain(|&xid| !snapshot.sees(xid)));
    }
}

impl Table {
    fn note(&mut self, xid: u32) {
        if self.unseen.last() != Some(&xid) {
            self.unseen.push(xid);
        }
    }
}

impl Mirror {
    pub fn on_message(&mut self, message: Message<'_>) -> Result<()> {
        match message {
            Message::Begin { commit_lsn, committed_at, xid } => self.progress.begin(xid, commit_lsn, committed_at)?,
            Message::Commit { end_lsn } => {
                let was_in_pieces = self.progress.in_pieces();
                self.progress.commit(end_lsn);
                if was_in_pieces {
                    self.caches.edit_where(|cache| cache.record.in_pieces, |_| ());
                }
            }
            Message::Relation(relation) => {
                let table = self.routes.tables.entry(relation.oid).or_default();
                if table.relation.as_ref() != Some(&relation) {
                    table.routes.iter_mut().for_each(|route| route.bind(&relation));
                    if table.relation.replace(relation).is_some() {
                        self.context.replan.notify_one();
                    }
                }
            }
            Message::Change { relation, old, new, kind } => self.on_change(relation, kind, old, new)?,
            Message::Truncate { relations } => self.on_truncate(&relations)?,
            Message::Logical { .. } | Message::Ignored => {}
        }
        Ok(())
    }

    fn on_change(&mut self, oid: Oid, kind: Kind, old: Option<Tuple<'_>>, new: Option<Tuple<'_>>) -> Result<()> {
        let transaction = self.progress.open.as_mut().ok_or_else(outside_transaction)?;
        let table = self.routes.tables.entry(oid).or_default();
        table.note(transaction.xid);
        if !transaction.advance() {
            return Ok(());
        }
        if oid == self.routes.registry {
            self.context.replan.notify_one();
        }
        transaction.rows += usize::from(!table.routes.is_empty());
        let mut lost = Vec::new();
        for route in &table.routes {
            if !self.caches.all[route.cache].follows() {
                continue;
            }
            let cache = self.caches.edit(route.cache);
            cache.changed_by = transaction.commit_lsn;
            let Some(positions) = &route.positions else {
                lost.push(route.cache);
                continue;
            };
            let change = RowChange { kind, old, new, positions, transaction };
            let (weight, bytes, holes) =
                (cache.pending.rows.weight(), cache.pending.rows.bytes(), cache.pending.holes.len());
            let followed = match &route.plan.sources[route.source].follow {
                Follow::Project(projection) => {
                    project(cache, &route.plan.shape, projection, change, &mut self.routes.scratch)
                }
                Follow::Trace(link) => trace(cache, route.source, link, change, &mut self.routes.scratch.new_id),
                Follow::Refresh(_) => {
                    cache.syncs.request(Cause::Change, Some(transaction.before));
                    Some(())
                }
            };
            lost.extend(followed.is_none().then_some(route.cache));
            self.load.stream += 16 + cache.pending.rows.weight() - weight;
            self.load.holes += cache.pending.holes.len().saturating_sub(holes);
            transaction.bytes += cache.pending.rows.bytes() - bytes;
        }
        if self.routes.scratch.json.capacity() > 1 << 20 {
            self.routes.scratch.json = Vec::new();
        }
        let (xid, before) = (transaction.xid, transaction.before);
        for position in lost {
            if self.caches.all[position].is_trusted() {
                self.context.replan.notify_one();
            }
            self.lose_change(position, xid, before);
        }
        Ok(())
    }

    fn on_truncate(&mut self, oids: &[Oid]) -> Result<()> {
        let transaction = self.progress.open.as_mut().ok_or_else(outside_transaction)?;
        oids.iter().for_each(|&oid| self.routes.tables.entry(oid).or_default().note(transaction.xid));
        if !transaction.advance() {
            return Ok(());
        }
        let (xid, commit_lsn, before) = (transaction.xid, transaction.commit_lsn, transaction.before);
        let routes = oids.iter().filter_map(|oid| self.routes.tables.get(oid)).flat_map(|table| &table.routes);
        for (position, plan) in routes.map(|route| (route.cache, route.plan.clone())).collect::<Vec<_>>() {
            let cache = self.caches.edit(position);
            cache.changed_by = commit_lsn;
            let projects = plan.sources.iter().all(|source| matches!(source.follow, Follow::Project(_)));
            if !cache.follows() {
            } else if !projects {
                cache.syncs.request(Cause::Change, Some(before));
            } else if plan.sources.iter().all(|source| oids.contains(&source.table))
                && commit_lsn >= cache.rereads.furthest
            {
                cache.touch(None, xid);
                cache.rereads.restart();
                cache.supersede(None);
                cache.pending.truncate();
                cache.dead_letters.clone().keys().for_each(|id| cache.put(Row::deleted(id)));
            } else {
                // Nothing says which rows were in that partition, or some rows are already newer than the truncate.
                self.lose_change(position, xid, before);
            }
        }
        Ok(())
    }

    /// A change cannot be applied, so it takes a snapshot that sees it.
    fn lose_change(&mut self, position: usize, xid: u32, before: Point) {
        self.caches.edit(position).touch(None, xid);
        self.distrust(position, Cause::Backlog, before);
    }
}

fn outside_transaction() -> Error {
    Error::session("Postgres sent a change outside a transaction")
}

/// Applies a change to a direct cache. `None` if the WAL does not say which row it is.
fn project(
    cache: &mut Cache,
    shape: &Shape,
    projection: &Projection,
    change: RowChange<'_>,
    scratch: &mut Scratch,
) -> Option<()> {
    let RowChange { kind, old, new, positions, transaction } = change;
    let id_of = |tuple: Option<Tuple<'_>>, id: &mut Vec<u8>| match tuple
        .map(|tuple| shape.id(|at| tuple.get(positions[at]), id))
    {
        Some(Ok(())) => Some(true),
        Some(Err(NoId::Unchanged)) => None,
        Some(Err(NoId::Null)) | None => Some(false),
    };
    let new_id = id_of(new, &mut scratch.new_id)?.then_some(&scratch.new_id[..]);
    // Without an old tuple, an update kept its key.
    let old_id = match (kind, old) {
        (Kind::Update, None) => new_id,
        _ => id_of(old, &mut scratch.old_id)?.then_some(&scratch.old_id[..]),
    };
    let is_link_map = cache.space.id.name().is_none();
    if let Some(id) = old_id.filter(|id| is_link_map && cache.pending.rows.get(id).is_none()) {
        if cache.rereads.owns(id, transaction.commit_lsn) {
            return None;
        }
        cache.pending.departed.push(id.to_vec());
    }

    let mut outcome = None;
    if let Some(new) = new {
        let value = |at: usize| new.get(positions[at]);
        let passes = projection.filter.as_ref().map_or(Some(true), |filter| filter.passes(&value));
        outcome = match (new_id, passes) {
            (None, passes) => {
                cache.record.skipped += u64::from(passes == Some(true));
                None
            }
            (Some(_), Some(false)) if kind == Kind::Insert => None,
            (Some(id), Some(false)) => Some((id, Outcome::Gone)),
            (Some(id), None) => Some((id, Outcome::Unknown)),
            (Some(id), Some(true)) => Some((
                id,
                match shape.json(value, &mut scratch.json) {
                    Err(TooLarge) => Outcome::TooLarge,
                    Ok(holes) if holes.is_empty() => Outcome::Whole,
                    Ok(holes) => old_id
                        .filter(|earlier| cache.is_trusted() && !cache.rereads.owns(earlier, transaction.commit_lsn))
                        .and_then(|earlier| cache.pending.patch(shape, &scratch.json, holes, earlier))
                        .map_or(Outcome::Unknown, Outcome::Patched),
                },
            )),
        };
    }
    let left = old_id.filter(|&id| Some(id) != new_id).map(|id| (id, Outcome::Gone));
    for (id, outcome) in left.into_iter().chain(outcome) {
        cache.touch(Some(id), transaction.xid);
        match outcome {
            _ if cache.rereads.owns(id, transaction.commit_lsn) => cache.queue(None, id, transaction.before),
            Outcome::Unknown => cache.queue(None, id, transaction.before),
            Outcome::Gone => cache.put(Row::deleted(id)),
            Outcome::Whole => cache.put(written(id, &scratch.json)),
            Outcome::Patched(patched) if patched.json.len() <= MAX_ROW_BYTES => {
                cache.put(written(id, &patched.json));
                cache.pending.holes.extend(patched.holes.map(|holes| (id.to_vec(), holes)));
            }
            Outcome::TooLarge | Outcome::Patched(_) => cache.put(Row::dead(id, TooLarge::REASON)),
        }
    }
    Some(())
}

/// What a change makes of a row in a direct cache.
enum Outcome {
    Gone,
    /// Its JSON is in the scratch buffer.
    Whole,
    Patched(crate::engine::cache::pending::Patched),
    TooLarge,
    /// It takes a re-read to know.
    Unknown,
}

/// Queues a change's link values. `None` if the WAL has only part of one.
fn trace(cache: &mut Cache, source: usize, trace: &Trace, change: RowChange<'_>, link: &mut Vec<u8>) -> Option<()> {
    // With a link map the old values come from there, and the old tuple has only the key.
    let old = change.old.filter(|_| trace.link_map.is_none());
    for tuple in [old, change.new].into_iter().flatten() {
        let values = || change.positions.iter().map(|&position| tuple.get(position));
        match id::join(values(), link) {
            Ok(()) => cache.queue(trace.lookup.as_ref().map(|_| source), link, change.transaction.before),
            Err(NoId::Null) => {}
            Err(NoId::Unchanged) if trace.link_map.is_some() && values().all(|value| value == Value::Unchanged) => {}
            Err(NoId::Unchanged) => return None,
        }
    }
    Some(())
}
