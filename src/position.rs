//! Places in the database's history, by the WAL and by the clock.

use pgwire_replication::Lsn;

/// Every commit that ends at or before `lsn`, and every one made up to `as_of`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Point {
    pub lsn: Lsn,
    /// Unix microseconds on our clock; 0 if unknown.
    pub as_of: i64,
}

impl Point {
    /// Before all else. Work that is due since then holds up every `wait`.
    pub const BEGINNING: Self = Self { lsn: Lsn::ZERO, as_of: 0 };

    pub fn earliest(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        one.into_iter().chain(other).min()
    }
}

pub(crate) fn now_micros() -> i64 {
    jiff::Timestamp::now().as_microsecond()
}
