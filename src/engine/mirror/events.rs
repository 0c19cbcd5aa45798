//! What the mirror makes of the word of other tasks.

use tokio::sync::oneshot;

use super::Mirror;
use crate::engine::cache::sync_queue::Cause;
use crate::engine::cache::{Cache, Tenure};
use crate::engine::event::{Event, RereadReport, SyncReport};
use crate::error::{Error, Result, Scope};
use crate::observe::Deed;
use crate::position::Point;
use crate::store::{CacheId, Milestone, Op};

/// What a key to delete adds to a batch, in the unit of [`Rows::weight`](crate::store::Rows::weight).
const KEY_WEIGHT: usize = 256;

impl Mirror {
    pub fn on_event(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Plans(plans) => self.install(plans),
            Event::Await(barrier) => self.barriers.add(barrier),
            Event::Reread(job, report) => {
                if let Some(position) = self.caches.running(&job) {
                    self.on_reread(position, report);
                }
            }
            Event::Sync(job, report) => {
                if let Some(position) = self.caches.running(&job) {
                    self.on_sync(position, report);
                }
            }
            Event::Doomed(id, keys) => _ = self.doom(&id, keys),
            Event::Purged(purged) => {
                self.removal = None;
                for (id, keys) in purged? {
                    let Some(cache) = self.doom(&id, keys) else { continue };
                    (cache.tenure, cache.pending.milestone) = (Tenure::Purged, Some(Milestone::Dropped));
                }
            }
            Event::ForceSync(name, reply) => self.force_sync(name.as_deref(), reply),
            Event::ResetSlot(reply) => {
                _ = reply.send(());
                return Err(Error::new(Scope::Slot, "a new slot was asked for"));
            }
        }
        Ok(())
    }

    fn on_reread(&mut self, position: usize, report: RereadReport) {
        let (deed, weight) = match &report {
            RereadReport::Rows(rows, _) => (Deed::RereadRows, rows.weight()),
            RereadReport::Ended(..) => (Deed::Reread, 0),
        };
        self.load.rereads += weight;
        self.deeds.push((self.caches.all[position].space.id.clone(), deed));
        self.caches.edit(position).on_reread(report);
    }

    fn on_sync(&mut self, position: usize, report: SyncReport) {
        match &report {
            SyncReport::Rows(rows) => self.load.bulk += rows.weight(),
            SyncReport::Misfits(misfits) => self.load.bulk += misfits.len() * KEY_WEIGHT,
            SyncReport::Ended(Ok(synced), _) => self.load.bulk += synced.last_rows.weight(),
            SyncReport::Ended(Err(_), _) => self.context.replan.notify_one(),
            SyncReport::Begin(_) | SyncReport::Snapshot(_) => {}
        }
        let ended = matches!(report, SyncReport::Ended(..));
        self.note_sync(position, &report);
        self.caches.edit(position).on_sync(report, |plan| self.routes.unseen(plan), self.progress.point());
        if ended {
            // Their syncs may have been waiting for this one. And a link map in error misses their changes from now on.
            let (follows, now) = (self.caches.all[position].follows(), self.progress.point());
            self.caches.edit_dependents(position, |dependent, _| {
                if !follows {
                    dependent.fall_back_to_sync(now)
                }
            });
        }
    }

    fn doom(&mut self, id: &CacheId, keys: Vec<Vec<u8>>) -> Option<&mut Cache> {
        let cache = self.caches.edit(self.caches.all.get_index_of(id)?);
        self.load.bulk += keys.len() * KEY_WEIGHT;
        cache.pending.doomed.extend(keys);
        Some(cache)
    }

    fn force_sync(&mut self, name: Option<&str>, reply: oneshot::Sender<Result<()>>) {
        let named = |cache: &Cache| cache.space.id.name().is_some_and(|own| name.is_none_or(|name| name == own));
        let unknown = name.filter(|_| !self.caches.all.values().any(named));
        let names = self.caches.all.keys().filter_map(CacheId::name);
        _ = reply.send(unknown.map_or(Ok(()), |name| Err(Error::unknown_cache(name, names))));
        self.caches.edit_where(named, |cache| cache.syncs.request(Cause::Request, Some(Point::BEGINNING)));
    }

    /// For the metrics.
    fn note_sync(&mut self, position: usize, report: &SyncReport) {
        let cache = &self.caches.all[position];
        let Some(running) = &cache.syncs.running else { return };
        let (id, cause) = (&cache.space.id, running.request.cause);
        let rows = match report {
            SyncReport::Rows(rows) => rows,
            SyncReport::Ended(Ok(synced), took) => {
                self.deeds.push((id.clone(), Deed::Synced { cause: cause.name(), took: *took }));
                &synced.last_rows
            }
            _ => return,
        };
        if let (Cause::Audit, Some(touches)) = (cause, &running.touches) {
            let orphans = rows.iter().filter(|row| row.op == Op::Delete && !touches.contains(row.id)).count() as u64;
            self.deeds.push((id.clone(), Deed::AuditRows { orphans }));
        }
    }
}
