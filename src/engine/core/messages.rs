//! Takes each message of the stream to the caches that it bears on. This is the hot path: no allocation for a row.

use pgwire_replication::Lsn;

use super::Core;
use super::cache::change::RowChange;
use super::cache::sync_queue::Cause;
use super::routes::Route;
use crate::error::{Error, Result};
use crate::pgoutput::{Kind, Message, Tuple};
use crate::plan::catalog::Oid;
use crate::plan::{Follow, Mode};
use crate::position::Point;

/// About what a change takes in our own memory, beside its row.
const CHANGE_BYTES: usize = 64;

impl Core {
    /// Says whether the batch had room for it. If not, it must come again.
    pub fn on_message(&mut self, message: Message<'_>) -> Result<bool> {
        match message {
            Message::Begin { commit_lsn, committed_at, xid } => self.progress.begin(xid, commit_lsn, committed_at)?,
            Message::Commit { end_lsn } => {
                let was_in_pieces = self.progress.in_pieces();
                let has_rows = self.progress.open.as_ref().is_some_and(|open| open.has_rows);
                self.progress.commit(end_lsn);
                if was_in_pieces {
                    self.caches.edit_where(|cache| cache.record.in_pieces, |_| ());
                }
                if has_rows {
                    self.weigh_backlog()?;
                }
            }
            Message::Relation(relation) => {
                if self.routes.describe(relation) {
                    self.replan();
                }
            }
            Message::Change { relation, old, new, kind } => return self.on_change(relation, kind, old, new),
            Message::Truncate { relations } => self.on_truncate(&relations)?,
            Message::Logical { .. } | Message::Ignored => {}
        }
        Ok(true)
    }

    /// The server has sent every commit that ends at or before `wal_end`.
    pub fn on_keepalive(&mut self, wal_end: Lsn) -> Result<()> {
        self.progress.on_keepalive(wal_end)
    }

    fn on_change(&mut self, oid: Oid, kind: Kind, old: Option<Tuple<'_>>, new: Option<Tuple<'_>>) -> Result<bool> {
        let transaction = self.progress.open.as_mut().ok_or_else(outside_transaction)?;
        let is_registry = oid == self.routes.registry;
        let routes = self.routes.changed(oid, transaction.xid);
        let likely_weight = |route: &Route| self.caches.all[route.cache].likely_weight(route, old, new);
        if transaction.is_next_new()
            && !routes.is_empty()
            && !self.load.has_room_for(routes.iter().map(likely_weight).sum())
        {
            transaction.awaits_room = true;
            return Ok(false);
        } else if !transaction.advance() {
            return Ok(true);
        }
        transaction.has_rows |= !routes.is_empty();
        self.backlog.note_change(kind, routes.len());
        let mut lost = Vec::new();
        for route in routes {
            if !self.caches.all[route.cache].follows_stream() {
                continue;
            }
            let cache = self.caches.edit(route.cache);
            cache.changed_by = transaction.commit_lsn;
            let Some(positions) = &route.positions else {
                lost.push(route.cache);
                continue;
            };
            let (xid, commit_lsn, before) = (transaction.xid, transaction.commit_lsn, transaction.before);
            let change = RowChange { kind, old, new, positions, xid, commit_lsn, before };
            let (weight, buffered, holes) =
                (cache.pending.weight(), cache.pending.rows.bytes(), cache.pending.holes.len());
            let followed = cache.on_change(&route.plan, route.source, change, &mut self.scratch);
            lost.extend(followed.is_none().then_some(route.cache));
            self.load.weight = (self.load.weight + cache.pending.weight()).saturating_sub(weight);
            self.load.weight += cache.deferred_weight(route, kind);
            self.load.buffered += CHANGE_BYTES + cache.pending.rows.bytes() - buffered;
            if cache.pending.holes.len() > holes {
                self.load.holes += cache.hole_bytes * cache.weights().copies;
            }
        }

        let (xid, before) = (transaction.xid, transaction.before);
        if is_registry {
            self.replan();
        }
        for position in lost {
            if self.caches.all[position].is_trusted() {
                self.replan();
            }
            self.lose_change(position, xid, before);
        }
        Ok(true)
    }

    fn on_truncate(&mut self, oids: &[Oid]) -> Result<()> {
        let transaction = self.progress.open.as_mut().ok_or_else(outside_transaction)?;
        let mut followers = Vec::new();
        for &oid in oids {
            followers.extend(
                self.routes.changed(oid, transaction.xid).iter().map(|route| (route.cache, route.plan.clone())),
            );
        }
        if !transaction.advance() {
            return Ok(());
        }
        transaction.has_rows |= !followers.is_empty();
        let (xid, commit_lsn, before) = (transaction.xid, transaction.commit_lsn, transaction.before);
        for (position, plan) in followers {
            if !self.caches.all[position].follows_stream() {
                continue;
            }
            let cache = self.caches.edit(position);
            cache.changed_by = commit_lsn;
            if !plan.sources.iter().all(|source| matches!(source.follow, Follow::Project(_))) {
                cache.syncs.request(Cause::Change, Some(before));
            } else if plan.sources.iter().all(|source| oids.contains(&source.table))
                && commit_lsn >= cache.rereads.furthest()
                && cache.present.is_none()
            {
                cache.truncate(xid);
            } else {
                // Nothing says which rows were in that partition or are to be invalidated, or some are newer than the truncate.
                self.lose_change(position, xid, before);
            }
        }
        Ok(())
    }

    /// A change cannot be applied, so it takes a snapshot that sees it.
    fn lose_change(&mut self, position: usize, xid: u32, before: Point) {
        let cache = self.caches.edit(position);
        cache.syncs.note_change(None, xid);
        // A direct cache takes the rest of the transaction, so a row may be as no commit has left it.
        let since = if cache.record.mode == Some(Mode::Direct) { before.at_no_commit() } else { before };
        cache.syncs.request(Cause::Backlog, Some(since));
    }
}

fn outside_transaction() -> Error {
    Error::session("Postgres sent a change outside a transaction")
}
