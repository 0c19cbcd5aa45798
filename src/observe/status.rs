//! The report that `status --json` prints.

use serde::{Deserialize, Serialize};

use crate::plan::Mode;
use crate::store::{DeadLetter, Record};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub running: bool,
    /// Why a running daemon is not streaming.
    pub error: Option<String>,
    pub lsn: Option<String>,
    /// The age of the oldest commit not yet applied.
    pub lag_ms: u64,
    pub slot: SlotStatus,
    pub caches: Vec<CacheStatus>,
    /// Published registry rows that do not count.
    pub ignored: Vec<Ignored>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlotStatus {
    pub name: String,
    /// WAL that Postgres keeps for the slot. `None` if there is no slot, or Postgres cannot be asked.
    pub retained_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ignored {
    pub name: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CacheStatus {
    pub name: String,
    pub state: CacheState,
    pub mode: Option<Mode>,
    pub rows: u64,
    pub in_global: bool,
    /// It asks to be in `global:config`, and does not fit.
    pub too_large_for_global: bool,
    /// Its first fill is complete.
    pub filled: bool,
    pub full_syncs: u64,
    /// How many rows the running full sync has read.
    pub synced_rows: Option<u64>,
    /// Rows left out for a NULL id.
    pub skipped_rows: u64,
    pub dead_letters: usize,
    /// The first hundred of them.
    pub dead_letter_list: Vec<DeadLetter>,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CacheState {
    Syncing,
    Live,
    Behind,
    #[default]
    Error,
}

impl CacheState {
    /// `lagging` says that the stream as a whole is not being applied promptly.
    pub(super) fn of(record: &Record, lagging: bool) -> Self {
        match record {
            Record { error: Some(_), .. } => Self::Error,
            Record { needs_sync: true, .. } | Record { filled: false, .. } => Self::Syncing,
            _ if record.behind || record.in_pieces || lagging => Self::Behind,
            _ => Self::Live,
        }
    }

    pub fn name(self) -> &'static str {
        ["syncing", "live", "behind", "error"][self as usize]
    }
}

impl Status {
    pub fn is_healthy(&self) -> bool {
        self.running && self.error.is_none() && self.caches.iter().all(|cache| cache.state != CacheState::Error)
    }
}
