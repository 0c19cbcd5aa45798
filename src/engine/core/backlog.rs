//! Decides when to give up a backlog, because syncing every cache is far quicker than replaying it.
//!
//! A cache needs the present, not the history. Nothing says how many changes the WAL ahead holds for the caches, so that is
//! guessed from the WAL just read. A wrong guess costs only time: the next session starts at the present with every cache
//! `behind`, as if each had lost a change (see [`super::resume`]).

use std::time::Duration;

use pgwire_replication::Lsn;

use super::Core;
use super::cache::Cache;
use crate::error::{Error, Result, Scope};
use crate::pgoutput::Kind;
use crate::plan::Mode;
use crate::store::Checkpoint;

/// About the seconds that it takes to replay a change or a commit, to sync a row, and to miss one on demand.
const MESSAGE: f64 = 4e-6;
const ROW: f64 = 5e-6;
const MISS: f64 = 50e-6;

/// When a backlog is skipped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SkipRule {
    /// A guess rests on at least so many messages, and on this share of the backlog.
    pub messages: u64,
    pub share: f64,
    /// The replay would take longer than this, and so many times as long as the syncs.
    pub replay: Duration,
    pub times_sync: f64,
}

impl SkipRule {
    pub const USUAL: Self = Self { messages: 20_000, share: 0.02, replay: Duration::from_secs(2), times_sync: 3.0 };
}

/// What the stream has brought for the caches since some position.
pub(super) struct Backlog {
    since: Lsn,
    messages: u64,
    /// Each adds a row to a sync.
    inserts: u64,
    /// This session began with a sync of every cache, and some may not have ended. To skip again could starve them.
    is_recovering: bool,
}

impl Backlog {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        Self { since: checkpoint.lsn, messages: 0, inserts: 0, is_recovering: checkpoint.last_commit.lsn.is_zero() }
    }

    pub fn note_change(&mut self, kind: Kind, caches: usize) {
        self.messages += u64::from(caches > 0);
        self.inserts += if kind == Kind::Insert { caches as u64 } else { 0 };
    }
}

impl Core {
    /// Call it after each commit that had a change for a cache. The error ends the session.
    pub(super) fn weigh_backlog(&mut self) -> Result<()> {
        let (rule, backlog, position) = (self.settings.skip, &mut self.backlog, self.progress.checkpoint.lsn);
        backlog.messages += 1;
        let read = position.0.saturating_sub(backlog.since.0).max(1) as f64;
        let ahead = self.progress.flushed.0.saturating_sub(position.0) as f64;
        if backlog.messages < rule.messages || read < ahead * rule.share {
            return Ok(());
        }
        let [messages, inserts] = [backlog.messages, backlog.inserts].map(|count| count as f64 * ahead / read);
        let awaiting = || self.caches.all.values().filter(|cache| !cache.is_trusted() && cache.error().is_none());
        let is_recovering = backlog.is_recovering && awaiting().next().is_some();
        *backlog = Backlog { since: position, messages: 0, inserts: 0, is_recovering };
        let replay = messages * MESSAGE;
        if replay <= rule.replay.as_secs_f64() || is_recovering || awaiting().any(|cache| cache.syncs.is_reading()) {
            return Ok(());
        }
        let cores = self.settings.max_query_load.map_or(1.0, |cores| cores.min(1.0));
        let syncs = self.caches.all.values().map(|cache| cache.seconds_to_sync(cores)).sum::<Option<f64>>();
        match syncs.map(|syncs| syncs + inserts * ROW).filter(|syncs| replay > syncs * rule.times_sync) {
            Some(syncs) => Err(Error::new(
                Scope::Backlog,
                format_args!("replaying the backlog would take about {replay:.0} s, and syncing about {syncs:.1} s"),
            )),
            None => Ok(()),
        }
    }
}

impl Cache {
    /// What a skipped backlog would cost it, with so many `cores` of Postgres. `None` if it must have every change.
    fn seconds_to_sync(&self, cores: f64) -> Option<f64> {
        // The application may have filled a key from a version of a row that only the stream shows.
        if self.space.model.as_ref().is_some_and(|model| model.invalidates()) {
            return None;
        } else if self.needs_repair() && self.plan().is_some() || self.error().is_some() {
            return Some(0.0);
        }
        let is_direct = self.plan()?.mode == Mode::Direct;
        let query =
            self.record.sync_micros.or(is_direct.then_some(0)).filter(|_| self.options.min_refresh.is_zero())?;
        Some(query as f64 / 1e6 / cores + self.rows? as f64 * if self.present.is_some() { MISS } else { ROW })
    }
}
