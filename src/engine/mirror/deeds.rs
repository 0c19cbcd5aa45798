//! Notes what re-reads and full syncs add to the batch, for the metrics.

use super::Mirror;
use crate::engine::cache::sync_queue::Cause;
use crate::engine::context::{RereadReport, SyncReport};
use crate::observe::Deed;
use crate::store::Op;

impl Mirror {
    pub fn note_reread(&mut self, position: usize, report: &RereadReport) {
        let deed = if let RereadReport::Rows(..) = report { Deed::RereadRows } else { Deed::Reread };
        self.deeds.push((self.caches.all[position].space.id.clone(), deed));
    }

    pub fn note_sync(&mut self, position: usize, report: &SyncReport) {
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
