//! Takes rows in for the next batch, from the stream, a re-read or a sync.

use std::borrow::Cow;
use std::sync::Arc;

use super::Cache;
use super::pending::Pending;
use crate::store::{Answer, Op, Row};

impl Cache {
    /// The one way in for rows, whatever their source.
    pub fn put(&mut self, row: Row<'_>) {
        self.put_resting_on(row, None);
    }

    pub(super) fn put_resting_on(&mut self, row: Row<'_>, beneath: Option<Arc<[u32]>>) {
        let refusal = self.space.refusal(row);
        let answer = match row.op {
            Op::Delete => Answer::NoRow,
            Op::Write | Op::Offer if refusal.is_none() => Answer::Row,
            _ => Answer::DeadLetter,
        };
        if self.present.as_mut().is_some_and(|present| !present.answer(row.id, answer, beneath)) {
            return;
        }
        let reason = refusal.map(Cow::from).or_else(|| (row.op == Op::Dead).then(|| String::from_utf8_lossy(row.json)));
        if let Some(reason) = &reason {
            if let Err(error) = self.dead_letters.add(&self.space.id, row.id, reason) {
                return self.fail_sync(&error);
            }
            self.pending.doomed.extend(self.space.invalidated_by(row));
        } else if !self.dead_letters.is_empty() {
            self.dead_letters.remove(row.id);
        }
        self.invalidate_pending(Some(row.id));
        self.pending.put(if reason.is_some() { Row::deleted(row.id) } else { row }, self.weights());
    }

    /// Call it before the pending version of a row, or of all rows, is replaced. Redis never gets that version, but the
    /// application may have read it from Postgres and filled a key with it.
    pub(super) fn invalidate_pending(&mut self, id: Option<&[u8]>) {
        if self.space.model.as_ref().is_some_and(|model| model.invalidates()) {
            let Pending { rows, doomed, .. } = &mut self.pending;
            let versions = id.and_then(|id| rows.get(id)).into_iter().chain(rows.iter().take_while(|_| id.is_none()));
            doomed.extend(versions.filter(Row::exists).flat_map(|row| self.space.invalidated_by(row)));
        }
    }

    /// `xid` has deleted every row.
    pub fn truncate(&mut self, xid: u32) {
        self.syncs.note_change(None, xid);
        // No row is left to read. One that stayed queued would miss an insert of the same transaction.
        self.rereads.abandon();
        self.invalidate_pending(None);
        self.pending.truncate();
        self.dead_letters.clear();
        self.record.skipped = 0;
    }
}
