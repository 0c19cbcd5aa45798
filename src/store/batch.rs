//! What the engine hands to the writer, and what it hears back.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::cache_id::CacheId;
use super::listing::Listed;
use super::modelled::StaleEntry;
use super::rows::{Op, Rows};
use super::space::Space;
use super::state::{Checkpoint, Record, Refusals};
use crate::position::Point;

/// All that goes into one `EXEC`.
#[derive(Default)]
pub(crate) struct Batch {
    pub checkpoint: Checkpoint,
    pub changes: Vec<Change>,
    /// Set when they have changed.
    pub refusals: Option<Refusals>,
    /// For every cache with the chores, and else for those whose record has changed or that are not fresh.
    pub leases: Vec<Lease>,
    /// Also do the chores of each second.
    pub housekeeping: bool,
    /// What its rows weigh, and how much more the `EXEC` could hold.
    pub weight: usize,
    pub spare: usize,
}

pub(crate) struct Lease {
    pub space: Arc<Space>,
    /// `None` if the cache is not known to be right as of any commit.
    pub fresh: Option<Freshness>,
    /// How many columns form its id.
    pub id_parts: usize,
    /// How many it has.
    pub dead_letters: usize,
    /// Its rows may be kept from expiring.
    pub renews: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Freshness {
    /// Up to where the cache is known to be right.
    pub shows: Point,
    /// When its freshness key lapses, in Unix microseconds.
    pub until: i64,
}

/// One cache's part of a batch.
pub(crate) struct Change {
    pub space: Arc<Space>,
    /// Its share of [`Batch::weight`].
    pub weight: usize,
    /// Writes, offers and deletes.
    pub rows: Rows,
    /// Ids that became dead letters, with the reason, or stopped being one.
    pub dead_letters: Vec<(Vec<u8>, Option<String>)>,
    /// On demand, every id that has a row here, or whose entry in the list changes.
    pub listed: BTreeMap<Arc<[u8]>, Listed>,
    /// Entries to remove, unless their rows account for them by now.
    pub stale_entries: Vec<StaleEntry>,
    /// Further keys to delete: the application's, for versions of rows that came and went within the batch, and the
    /// cache's own while it is being removed.
    pub doomed: HashSet<Vec<u8>>,
    pub scrutiny: Scrutiny,
    /// See [`Record::has_moved`].
    pub has_moved: bool,
    /// Send no row events: it is the first fill.
    pub quiet: bool,
    /// Set when it has changed.
    pub record: Option<Record>,
    pub milestone: Option<Milestone>,
}

/// How far the JSON that Redis holds of a row is taken to vouch for its keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scrutiny {
    Trust,
    /// A thorough sync is at work, and a key may have been given a TTL.
    CheckExpiry,
    /// The same where a row has, or had, the keys of a read model: all are written.
    Rewrite,
}

pub(crate) enum Milestone {
    /// A full sync ends here. If it is announced, the event has the rows unless their JSON is longer than `most_bytes`.
    Synced { announce: bool, most_bytes: usize },
    /// The cache is removed.
    Dropped,
}

impl Batch {
    /// Brings each cache's last [`Record::settled`] up to date.
    pub fn note_settled(&self, settled: &mut HashMap<CacheId, u64>) {
        for change in &self.changes {
            if change.is_drop() {
                settled.remove(&change.space.id);
            } else if let Some(fingerprint) = change.record.as_ref().and_then(Record::settled) {
                settled.insert(change.space.id.clone(), fingerprint);
            }
        }
    }
}

impl Change {
    /// Whether it writes or deletes the key of `id`, whatever Redis holds.
    pub fn rewrites(&self, id: &[u8]) -> bool {
        self.rows.get(id).is_some_and(|row| row.op != Op::Offer || self.scrutiny == Scrutiny::Rewrite)
    }

    pub fn is_drop(&self) -> bool {
        matches!(self.milestone, Some(Milestone::Dropped))
    }
}

/// A batch is in Redis.
#[derive(Default)]
pub(crate) struct Outcome {
    /// For each change in order, its cache's rows afterwards.
    pub counts: Vec<u64>,
    /// For each change in order.
    pub written: Vec<Written>,
    /// Caches whose keys someone else has changed.
    pub damaged: Vec<CacheId>,
    /// Ids of on-demand caches whose keys have expired, or were evicted or changed.
    pub lost: Vec<(CacheId, Vec<u8>)>,
    /// Set when the caches that do not fit in `global:config` have changed.
    pub left_out: Option<Vec<String>>,
    /// Set when the writer has looked at it, after the batch.
    pub memory: Option<Memory>,
}

/// What Redis says of its memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    pub used: u64,
    /// `maxmemory`, if it is set.
    pub max: Option<u64>,
    pub evicts: Evicts,
    /// What `global:config` may take at once when it next grows.
    pub global_step: u64,
}

/// What `maxmemory-policy` lets Redis evict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Evicts {
    #[default]
    Nothing,
    KeysWithTtl,
    AllKeys,
}

impl Memory {
    pub fn free(&self) -> u64 {
        self.max.map_or(u64::MAX, |max| max.saturating_sub(self.used))
    }
}

/// What a change came to, without the rows that Redis held already.
#[derive(Clone, Copy, Default)]
pub(crate) struct Written {
    pub rows: u64,
    pub bytes: u64,
    /// Offered rows that Redis lacked, or held with another value.
    pub mended: u64,
}
