//! One cache's part of a batch: its pending rows, and the record that says what they amount to.

use super::Cache;
use super::health::{Awaits, Health};
use super::pending::Pending;
use crate::plan::{Model, fingerprint};
use crate::position::{Now, Point};
use crate::store::{Change, Lease, Rows, Scrutiny};

impl Cache {
    /// Hands over what is pending.
    pub fn cut(&mut self, stream: Point, now: Now) -> Change {
        let listed = self.cut_listings(now);
        let weight = self.pending.weight();
        let Pending { rows, holes, stale_entries, doomed, thorough, milestone, .. } = std::mem::take(&mut self.pending);
        debug_assert!(holes.is_empty(), "no row is written with a hole");
        let is_checked = thorough || self.syncs.running().is_some_and(|request| request.is_thorough);
        let scrutiny = match (is_checked, self.space.model.is_some() || self.space.has_names || self.record.has_copies)
        {
            (false, _) => Scrutiny::Trust,
            (true, false) => Scrutiny::CheckExpiry,
            (true, true) => Scrutiny::Rewrite,
        };
        let dead_letters = self.dead_letters.take_news();
        if !dead_letters.is_empty() {
            (self.record.dead_letters, self.record.dead_sample) = self.dead_letters.summary();
        }
        self.record_health(self.health(stream, now));
        self.record.in_pieces = self.is_in_pieces(stream);
        // A position that the stream has passed is not worth a write.
        if self.rereads.furthest().0.max(self.record.read_ahead) > stream.lsn.0 {
            self.record.read_ahead = self.rereads.furthest().0;
        }
        self.record_options();
        self.record_published(&rows);

        let quiet = !self.last_cut.as_ref().unwrap_or(&self.record).filled;
        let is_news = self.last_cut.as_ref() != Some(&self.record);
        let record = is_news.then(|| self.last_cut.insert(self.record.clone()).clone());
        self.dirty = false;
        Change {
            space: self.space.clone(),
            weight,
            rows,
            dead_letters,
            listed,
            stale_entries,
            doomed,
            scrutiny,
            has_moved: self.record.has_moved,
            quiet,
            record,
            milestone,
        }
    }

    /// Its lease, if that is to be `renewed` or has come or gone since the last.
    pub fn cut_lease(&mut self, stream: Point, now: Now, renewed: bool) -> Option<Lease> {
        let lease = self.lease(stream, now);
        let before = std::mem::replace(&mut self.last_lease, (lease.fresh.is_some(), lease.renews));
        (renewed || before != self.last_lease).then_some(lease)
    }

    fn record_health(&mut self, health: Health) {
        let (error, awaits) = match health {
            Health::Failed(error) => (Some(error), None),
            Health::Repairing => (None, None),
            Health::Follows { awaits, .. } => (None, Some(awaits)),
        };
        self.record.error = error;
        self.record.needs_sync = awaits.is_none();
        self.record.behind = awaits == Some(Awaits::CatchUp);
        self.record.refresh_due = awaits == Some(Awaits::Refresh);
    }

    /// The planner looks only now and then, and would miss a row that is published for a moment.
    fn record_published(&mut self, rows: &Rows) {
        let has_rule = self.plan().is_some_and(|plan| plan.published_rule.is_some());
        // During a repair they may be left over from the query before.
        if has_rule
            && self.record.had_published.is_none()
            && !self.needs_repair()
            && rows.iter().any(|row| row.exists())
        {
            self.record.had_published = self.plan().map(|plan| fingerprint(&plan.query));
        }
    }

    /// What an earlier read model has left in Redis is on record until a sync has removed it.
    fn record_options(&mut self) {
        let model = self.plan().map(|plan| plan.model.clone());
        let record = &mut self.record;
        if let Some(model) = model.as_ref().map(Option::as_deref) {
            record.has_copies = model.is_some_and(Model::needs_copy) || record.has_copies && record.needs_sync;
            record.has_sets = model.is_some_and(Model::has_sets) || record.has_sets && record.needs_sync;
            record.has_template =
                model.is_some_and(|it| it.key_template.is_some()) || record.has_template && record.needs_sync;
        }
        record.has_moved |= record.has_template && !record.needs_sync;
        // It enters by being read from Redis, which cannot be done while its JSON moves from one place to another.
        let is_moving = record.filled && record.has_copies && record.needs_sync;
        record.in_global = self.options.in_global && (record.in_global || !is_moving);
        if record.alias != self.options.alias {
            record.alias = self.options.alias.clone().filter(|_| !record.needs_sync);
        }
    }
}
