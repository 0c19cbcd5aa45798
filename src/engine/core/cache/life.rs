//! Where a cache is in its life: planned or not, leaving, in error, or waiting for its link maps.

use std::sync::Arc;

use super::Cache;
use super::sync_queue::Cause;
use crate::engine::core::wanted::Fingerprint;
use crate::plan::{Keying, Mode, Plan};
use crate::position::Point;

pub(crate) enum Life {
    /// It is registered, and keeps its last good data until it can be planned.
    Unplanned,
    Planned(Arc<Plan>),
    /// It is no longer registered, and its keys have yet to be looked for.
    Leaving,
    /// Its keys are being looked for and deleted.
    Purging,
    /// Its last keys go with the next batch.
    Purged,
}

/// What a cache last heard of its link maps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum LinkTrust {
    /// They can be relied on, and this is the latest of their epochs. A cache without link maps has 0.
    Epoch(u64),
    /// One is being filled or repaired.
    Awaited,
    /// One is in error.
    Failed(Arc<str>),
}

impl Life {
    pub fn is_leaving(&self) -> bool {
        !matches!(self, Self::Unplanned | Self::Planned(_))
    }
}

impl Cache {
    pub fn plan(&self) -> Option<&Arc<Plan>> {
        if let Life::Planned(plan) = &self.life { Some(plan) } else { None }
    }

    /// It needs a full sync, unless Redis was filled under the same fingerprint.
    pub fn set_plan(&mut self, plan: &Arc<Plan>, fingerprint: Fingerprint, stream: Point) {
        let record = &mut self.record;
        let definition = std::mem::replace(&mut record.fingerprint, fingerprint.definition);
        let dependencies = record.dependencies.replace(fingerprint.dependencies).unwrap_or(fingerprint.dependencies);
        if fingerprint != (Fingerprint { definition, dependencies }) {
            if record.mode.replace(plan.mode).is_some_and(|before| before != plan.mode) && plan.mode == Mode::Direct {
                self.rereads.note_all_ahead();
            }
            self.start_over(Life::Planned(plan.clone()), None);
            if !self.space.has_keys_of(plan.model.as_deref()) {
                self.syncs.request(Cause::Plan, None);
            }
            // To a cache of all rows, the few that were asked for are no fill.
            self.record.filled &= !self.record.on_demand || plan.on_demand.is_some();
            self.record.on_demand = plan.on_demand.is_some();
            self.present = self.record.on_demand.then(|| self.present.take().unwrap_or_default());
        } else if self.plan().is_none() {
            self.life = Life::Planned(plan.clone());
            self.expect_moment(i64::MIN);
            // Nothing says when its rows were read, or the recent rows that a spine's lookups need are lost.
            let has_spine = plan.lookups.iter().any(|lookup| !lookup.recent.is_empty());
            if self.follows_clock() && self.record.read_between.is_none()
                || has_spine && self.rereads.furthest() > stream.lsn
            {
                self.syncs.request(Cause::Backlog, Some(Point::BEGINNING));
            }
        }
    }

    pub fn set_keying(&mut self, keying: Option<Keying>) {
        // A dead letter's id would be none that the query could be asked for.
        if keying.as_ref().zip(self.record.keying.as_ref()).is_some_and(|(now, before)| !now.has_columns_of(before)) {
            self.dead_letters.clear();
        }
        self.record.keying = keying;
    }

    /// Without an `error`, it only waits for a lock or a removal.
    pub fn lose_plan(&mut self, error: Option<&str>) {
        self.start_over(Life::Unplanned, error);
        self.record.fingerprint = 0;
    }

    pub fn leave(&mut self) {
        self.start_over(Life::Leaving, None);
        // Its alias moves on before any of its keys go.
        (self.record.fingerprint, self.options.alias, self.present) = (0, None, None);
    }

    /// Stops all work, and wants a full sync before anything else.
    fn start_over(&mut self, life: Life, error: Option<&str>) {
        self.pending.withdraw_incomplete();
        self.rereads.abandon();
        self.syncs.start_over();
        (self.life, self.link_trust) = (life, LinkTrust::Awaited);
        (self.record.missing_memory, self.shortage, self.obstacle) = (None, None, None);
        (self.ranking, self.next_moment, self.moment_put_off, self.record.read_between) = (None, None, None, None);
        self.record.has_moved = false;
        self.set_error(error);
    }

    pub(super) fn set_error(&mut self, error: Option<&str>) {
        if self.own_error.as_deref() != error {
            if let Some(error) = error {
                // Quotes stay as they are, so that SQL in the fix can be copied.
                tracing::error!(cache = %self.space.id, "{}", error.replace(char::is_control, " "));
            }
            self.own_error = error.map(Arc::from);
        }
    }

    /// `misled_since` is the first change that its link maps may have got wrong.
    pub fn set_link_trust(&mut self, trust: LinkTrust, misled_since: Point) {
        if let LinkTrust::Epoch(_) = std::mem::replace(&mut self.link_trust, trust) {
            // A sync that is running relies on the maps from its snapshot on.
            self.syncs.restart();
            self.fall_back_to_sync(misled_since);
        }
        debug_assert!(self.syncs.job().is_none() && !self.is_trusted(), "a sync is due under the next epoch");
    }

    /// Someone else has changed its keys.
    pub fn on_damage(&mut self) {
        if self.is_trusted() {
            tracing::warn!(cache = %self.space.id, "its keys were changed or evicted in Redis; repairing");
        }
        self.syncs.request(Cause::Damage, None);
    }

    /// Whether changes from the stream are applied. A cache in error takes them only while it tries to sync.
    pub fn follows_stream(&self) -> bool {
        self.own_error.is_none() || self.syncs.is_reading()
    }

    /// Until a new query has run to its end, the rows of the old one stay: it may fail on its last row.
    pub fn keeps_rows_of_old_query(&self) -> bool {
        self.record.filled
            && self.present.is_none()
            && self.record.mode != Some(Mode::Direct)
            && self.syncs.cause() == Some(Cause::Plan)
    }
}
