//! What operators see.

mod board;
mod meters;
mod metrics;
mod status;

use pgwire_replication::Lsn;

pub(crate) use self::board::{Board, Phase};
pub(crate) use self::meters::{Activity, Deed};
pub(crate) use self::metrics::RedisFigures;
pub use self::status::{CacheState, CacheStatus, Ignored, SlotStatus, Status, Totals};

/// Every commit that ends at or before `lsn`, and every one made up to `as_of`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Point {
    pub lsn: Lsn,
    /// Unix microseconds on our clock; 0 if unknown.
    pub as_of: i64,
}

impl Point {
    pub fn earliest(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        one.into_iter().chain(other).min()
    }
}

pub(crate) fn now_micros() -> i64 {
    jiff::Timestamp::now().as_microsecond()
}
