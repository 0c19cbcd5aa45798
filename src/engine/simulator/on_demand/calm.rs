//! What must hold of on-demand caches once everything has converged.

use std::time::Duration;

use crate::engine::core::protocol::Input;
use crate::engine::simulator::idle::Activity;
use crate::engine::simulator::redis::id_of;
use crate::engine::simulator::registry::cache_id;
use crate::engine::simulator::tables::{IDS, Row, Table, Toasted};
use crate::engine::simulator::world::{World, trace};
use crate::plan::Mode;
use crate::store::Answer;

/// What the core counts for an entry of the list, at least.
const ENTRY_BYTES: usize = 256;
/// How many re-reads in a row meet a new change. It is more than the rounds that any lookup here needs.
const STEADY_REREADS: usize = 16;

impl World {
    pub fn check_caches_on_demand(&mut self) {
        if !self.caches_on_demand().is_empty() {
            self.check_absent_rows();
            self.check_limits();
            self.check_steady_load();
        }
    }

    fn change_every_row(&mut self) {
        for table in Table::ALL {
            for (id, row) in Vec::from_iter(self.postgres.latest().rows(table)) {
                // No query fails on such a value.
                let n = self.next_n() * 5 + 1;
                self.update(table, id, Row { n, ..row }, Toasted::default());
            }
        }
    }

    /// A change to an absent row writes no row, and causes no query but lookups.
    fn check_absent_rows(&mut self) {
        trace!(self, "every row changes");
        let (caches, before) = (self.caches_on_demand(), self.redis.clone());
        self.activity = Activity::default();
        self.change_every_row();
        self.work_until_idle();
        for (position, query) in caches {
            let cache = cache_id(position);
            let known = &before.caches[&cache].demanded.known;
            for (_, id) in self.activity.ids.iter().filter(|(own, _)| *own == cache) {
                assert!(known.contains(id), "row {} of {cache} is absent, and was read or written", id_of(id));
            }
            let is_stirred = self.activity.stirred.contains(&cache);
            assert!(query.plan.mode != Mode::Direct || !known.is_empty() || !is_stirred, "{cache} has run a query");
        }
    }

    /// Every id is asked for, and what is too much or too old goes within a few ticks.
    fn check_limits(&mut self) {
        let (caches, limits) = (self.caches_on_demand(), self.settings.demand);
        self.ask_for_every_id();
        self.clock += Duration::from_millis(self.random.u64(..1500));
        self.work_until_idle();
        let now = self.now().unix as u64 / 1000;
        // A miss that waits for the budget or for a replica may bring more between the ticks.
        if self.session.as_ref().is_some_and(|session| !session.misses.is_empty()) {
            return;
        }
        for _ in &caches {
            self.feed(Input::Tick);
            self.work_until_idle();
        }
        let mut entries = 0;
        for (position, _) in &caches {
            let list = &self.redis.caches[&cache_id(*position)].demanded.list;
            let empty = list.values().filter(|listing| listing.answer != Answer::Row).count();
            assert!(empty <= limits.empty_ids, "{empty} ids are remembered to have no row");
            assert!(list.values().all(|listing| listing.expires_at > now), "an entry has outlived its time");
            entries += list.len();
        }
        assert!(entries * ENTRY_BYTES <= limits.bytes, "{entries} entries take more memory than they may");
    }

    fn ask_for_every_id(&mut self) {
        for (position, query) in self.caches_on_demand() {
            for id in IDS {
                self.ask_for(position, [query.id_text(id)]);
            }
            self.work_until_idle();
        }
    }

    /// A cache gets ahead although each of its re-reads is followed by another.
    fn check_steady_load(&mut self) {
        let caches = self.caches_on_demand();
        let is_picked = self.random.u8(..4) == 0 && self.settings.max_query_load.is_none();
        let ([(position, query)], true) = (&caches[..], is_picked) else { return };
        // A round does not count while a tree changes.
        if query.plan.lookups.is_empty() || query.plan.lookups.iter().any(|lookup| lookup.is_recursive) {
            return;
        }
        trace!(self, "the load is steady");
        self.ask_for_every_id();
        self.activity = Activity::default();
        let (cache, start) = (cache_id(*position), self.postgres.marker(self.now().unix));
        let last_job = |world: &Self| {
            let mut jobs = world.session.iter().flat_map(|it| &it.rereads).map(|it| &it.order.job);
            jobs.rfind(|job| job.cache == cache).map(|job| job.number)
        };
        for round in 0..4 * STEADY_REREADS {
            // Other caches' re-reads may hold the stream back, and then each round of the lookups takes longer.
            if round >= STEADY_REREADS && self.redis.caches[&cache].furthest_leased > start {
                break;
            }
            let running = last_job(self);
            self.change_every_row();
            // A batch waits for no re-read that is this slow.
            self.clock += Duration::from_millis(60);
            // Leases are renewed with a sample.
            self.sample();
            self.hear_sample();
            while self.wake() || self.apply_batch() || self.reply() || self.read_stream() {}
            self.work_until(|world| last_job(world) > running);
        }
        if last_job(self).is_some() && self.session.as_ref().is_some_and(|session| session.syncs.is_empty()) {
            let shows = self.redis.caches[&cache].furthest_leased;
            let is_unhindered = self.activity.snapshots == 0;
            assert!(shows > start || !is_unhindered, "{cache} stays at {} under a steady load", shows.0);
            self.met.insert("a steady load");
        }
        self.work_until_idle();
    }
}
