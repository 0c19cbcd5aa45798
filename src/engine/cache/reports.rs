//! What a cache makes of the reports of its re-reads and full syncs.

use std::time::Duration;

use super::Cache;
use super::sync_queue::{Briefing, Cause};
use super::touches::Touches;
use crate::engine::event::{RereadReport, SyncReport, Synced, Traced};
use crate::error::{Error, Scope};
use crate::plan::{Mode, Plan};
use crate::position::{Point, now_micros};
use crate::store::{Milestone, Rows};

impl Cache {
    pub fn on_reread(&mut self, report: RereadReport) {
        match report {
            RereadReport::Rows(rows, lsn) => {
                for row in rows.iter() {
                    if self.record.mode == Some(Mode::Direct) {
                        self.rereads.note_ahead(row.id, lsn);
                    }
                    self.syncs.touch(|touches| touches.reread(row.id));
                    self.put(row);
                }
            }
            RereadReport::Ended(outcome, took) => {
                let waited = self.rereads.running.as_ref().map(|running| running.started.elapsed());
                self.rereads.tardy = waited > Some(Duration::from_millis(25));
                self.rereads.took = took;
                self.rereads.refused = outcome.is_err();
                match outcome {
                    Ok(Traced::All) => self.rereads.running = None,
                    Err(error) if matches!(error.scope, Scope::Busy | Scope::Session) => {
                        tracing::debug!(cache = %self.space.id, %error, "the re-read will be tried again");
                        self.rereads.restart();
                    }
                    // If the query itself is at fault, the sync will say so.
                    outcome => {
                        outcome.err().inspect(|error| tracing::warn!(cache = %self.space.id, "a re-read failed: {}", error.to_string().escape_debug()));
                        self.fall_back_to_sync(self.rereads.since().unwrap_or_default());
                    }
                }
            }
        }
    }

    /// `xids` are the streamed transactions on its tables that no snapshot has seen yet.
    pub fn on_sync(&mut self, report: SyncReport, xids: impl FnOnce(&Plan) -> Vec<u32>, now: Point) {
        let (Some(running), Some(plan)) = (&mut self.syncs.running, &self.plan) else { return };
        self.pending.thorough |= running.request.cause.is_thorough();
        match report {
            SyncReport::Begin(reply) => {
                running.touches = Some(Touches::default());
                running.began_at = now_micros();
                // Its result would count as touched, though it may predate what the sync is to bring.
                self.rereads.restart();
                _ = reply.send(Briefing { xids: xids(plan), dead_letters: self.dead_letters.by_kind() });
            }
            SyncReport::Snapshot(moment) => {
                // Its result could land after the sync's and be older.
                self.rereads.restart();
                self.rereads.note_snapshot(moment.lsn);
                self.syncs.touch(|touches| touches.decide(moment.snapshot));
            }
            SyncReport::Misfits(misfits) => self.pending.misfits.extend(misfits),
            SyncReport::Rows(rows) => self.take_synced_rows(&rows),
            SyncReport::Ended(outcome, took) => {
                self.syncs.note_end(took);
                match outcome {
                    Ok(synced) => self.finish_sync(&synced, now),
                    Err(error) => self.fail(&error),
                }
            }
        }
    }

    fn take_synced_rows(&mut self, rows: &Rows) {
        for row in rows.iter() {
            if self.syncs.touches().is_some_and(|touches| !touches.contains(row.id)) {
                self.put(row);
            }
        }
    }

    fn finish_sync(&mut self, synced: &Synced, now: Point) {
        self.take_synced_rows(&synced.last_rows);
        let Some(cause) = self.syncs.finish() else { return };
        let announce =
            cause.is_repair() || matches!(self.pending.milestone, Some(Milestone::Synced { announce: true, .. }));
        self.pending.milestone = Some(Milestone::Synced { announce, bytes: synced.bytes });

        self.set_error(None);
        let record = &mut self.record;
        (record.filled, record.skipped, record.synced_at) = (true, synced.skipped, now_micros());
        record.full_syncs += 1;
        let (cache, rows, took) = (&self.space.id, synced.count, self.syncs.took);
        if cause.is_routine() {
            tracing::debug!(%cache, rows, ?took, cause = cause.name(), "synced");
        } else {
            tracing::info!(%cache, rows, ?took, cause = cause.name(), "synced");
        }
        // The sync left these out, and may stand for a change that has healed them.
        self.retry_unreadable(now);
    }

    /// A sync has failed, and is wanted again.
    pub(super) fn fail(&mut self, error: &Error) {
        self.syncs.fail();
        if matches!(error.scope, Scope::Busy | Scope::Session) {
            let since = self.syncs.pending().and_then(|request| request.since);
            if self.syncs.cause() > Some(Cause::Audit) {
                self.syncs.request(Cause::Backlog, since);
            }
            if self.syncs.failures.is_power_of_two() {
                tracing::info!(cache = %self.space.id, %error, "the sync will be tried again");
            }
        } else {
            self.rereads.abandon();
            self.syncs.request(Cause::Plan, Some(Point::BEGINNING));
            self.set_error(Some(&error.clone().raised_by_rows().to_string()));
        }
    }
}
