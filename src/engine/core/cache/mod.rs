//! One cache: where it is in its [`life`], the [`rows`] that are pending for it, and the [`rereads`] and syncs that it needs.
//!
//! [`health`] judges from these whether it can be vouched for.

pub(super) mod change;
mod changed_since_snapshot;
mod clock;
mod cut;
mod dead_letters;
pub(super) mod health;
mod life;
mod lookups;
mod misses;
mod on_demand;
pub(super) mod pending;
mod present;
pub(super) mod replaced;
mod reports;
mod reread_queue;
mod rereads;
mod rows;
mod shortage;
pub(super) mod sync_queue;
mod weight;

use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;

use self::dead_letters::DeadLetters;
pub(crate) use self::life::{Life, LinkTrust};
use self::lookups::LookupProof;
use self::misses::Misses;
use self::pending::Pending;
use self::present::Present;
use self::reread_queue::RereadQueue;
use self::shortage::Shortage;
use self::sync_queue::{Cause, SyncQueue};
use super::StoredCache;
use super::job::RowsBeneath;
use crate::plan::Mode;
use crate::plan::top::Ranking;
use crate::position::Point;
use crate::store::{Record, Space};

/// What the registration asks for, beside the rows.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Options {
    /// How often the query runs again, whatever the WAL says.
    pub timer: Option<Duration>,
    /// The least time between two runs of the whole query, other than repairs.
    pub min_refresh: Duration,
    pub max_staleness: Option<Duration>,
    /// The record follows this once the rows can be read.
    pub in_global: bool,
    /// The record follows this once the rows are right.
    pub alias: Option<String>,
    /// See [`Outlets::events`](crate::store::Outlets::events).
    pub event_overhead: Option<usize>,
}

pub(crate) struct Cache {
    pub space: Arc<Space>,
    pub life: Life,
    pub options: Options,
    /// Why it cannot be planned, or why its last sync failed.
    own_error: Option<Arc<str>>,
    /// What has last kept the planner or a job from going on. It completes "it waits for ...".
    pub obstacle: Option<String>,
    pub link_trust: LinkTrust,
    pub pending: Pending,
    pub rereads: RereadQueue,
    pub syncs: SyncQueue,
    /// Set if it is filled on demand.
    pub present: Option<Present>,
    pub misses: Misses,
    /// What lies beneath the ids whose rows the running re-read is about to bring.
    pub beneath: RowsBeneath,
    lookups: LookupProof,
    /// Of a top N: the one whose rows Redis holds, if that is known.
    pub ranking: Option<Arc<Ranking>>,
    /// When the clock next changes a row, on Postgres's clock. `None` if never, or if a sweep is to find out.
    pub next_moment: Option<i64>,
    /// On our clock, just before an earlier moment that has to wait for that one.
    moment_put_off: Option<i64>,
    dead_letters: DeadLetters,
    pub shortage: Option<Shortage>,
    /// How many rows Redis has said that it holds, once it has.
    pub rows: Option<u64>,
    /// The last commit that had a change for it.
    pub changed_by: Lsn,
    /// About how much the last row with holes got from Redis.
    pub hole_bytes: usize,
    /// Its flags and its error are outputs, which each batch derives anew.
    pub record: Record,
    /// The record as the last batch of this session had it.
    last_cut: Option<Record>,
    /// Whether its last lease named a commit that it shows, and whether it kept its rows from expiring.
    last_lease: (bool, bool),
    /// It is listed for the next batch.
    pub dirty: bool,
}

impl Cache {
    /// `max_queued` is how many ids may await a re-read.
    pub fn new(space: Arc<Space>, max_queued: usize) -> Self {
        let (record, dead_letters, listings) = Default::default();
        let stored = StoredCache { id: space.id.clone(), record, dead_letters, listings };
        Self::resume(space, stored, max_queued)
    }

    /// Picks up where its record left off.
    pub fn resume(space: Arc<Space>, stored: StoredCache, max_queued: usize) -> Self {
        let StoredCache { mut record, dead_letters, listings, .. } = stored;
        // Without its list, nothing says which rows Redis holds.
        record.needs_sync |= record.on_demand && listings.is_none();
        let mut syncs = SyncQueue::default();
        if record.needs_sync || !record.filled || record.error.is_some() {
            syncs.request(Cause::Plan, None);
        } else if record.behind || record.refresh_due {
            syncs.request(Cause::Backlog, Some(Point::BEGINNING));
        }
        // Other modes wrote only what a snapshot had seen, so nothing that they have applied can still be invisible.
        syncs.must_await_writers = syncs.cause().is_some() || record.mode == Some(Mode::Direct);
        record.audited_at.get_or_insert(record.synced_at);
        Self {
            space,
            life: Life::Unplanned,
            options: Options { in_global: record.in_global, alias: record.alias.clone(), ..Options::default() },
            own_error: record.error.clone(),
            obstacle: None,
            // A link map that resumes with no need for a sync is in epoch 0.
            link_trust: LinkTrust::Epoch(0),
            pending: Pending::default(),
            rereads: RereadQueue::new(Lsn(record.read_ahead), max_queued),
            syncs,
            present: record.on_demand.then(|| Present::resume(listings.unwrap_or_default())),
            misses: Misses::default(),
            beneath: RowsBeneath::default(),
            lookups: LookupProof::default(),
            ranking: None,
            next_moment: None,
            moment_put_off: None,
            dead_letters: DeadLetters::resume(dead_letters),
            shortage: None,
            rows: None,
            changed_by: Lsn::ZERO,
            hole_bytes: 16 << 10,
            record,
            last_cut: None,
            last_lease: (false, false),
            dirty: false,
        }
    }
}
