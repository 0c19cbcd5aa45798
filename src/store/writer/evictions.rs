//! Notices the evictions that client tracking has not reported: all where it is off, and those between sessions.

use crate::error::Result;
use crate::store::connection::link::Link;

pub(super) struct Evictions {
    /// Redis's `evicted_keys` at the last look.
    seen: Option<u64>,
    /// What the state hash holds.
    stored: Option<u64>,
    tracking: Tracking,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Tracking {
    Off,
    /// It began after the last look.
    Begun,
    On,
}

/// What a look has found.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Look {
    pub unreported: bool,
    pub to_store: Option<u64>,
}

/// `evicted_keys` of all servers together, if any tells.
pub(super) async fn count(link: &Link) -> Result<Option<u64>> {
    let mut counts = Vec::new();
    for node in link.nodes() {
        counts.extend(node.info("stats").await?.get::<u64>("evicted_keys"));
    }
    Ok(counts.into_iter().reduce(u64::saturating_add))
}

impl Evictions {
    pub fn resume(stored: Option<u64>, is_tracking: bool) -> Self {
        Self { seen: stored, stored, tracking: if is_tracking { Tracking::Begun } else { Tracking::Off } }
    }

    pub fn look(&mut self, count: Option<u64>) -> Look {
        let before = std::mem::replace(&mut self.seen, count);
        let unreported = self.tracking != Tracking::On && before.is_some() && count != before && count > Some(0);
        if self.tracking == Tracking::Begun {
            self.tracking = Tracking::On;
        }
        // One look late, when the repairs that it called for are on record. A session may end between any two commits.
        let settled = before.or(count);
        let is_news = std::mem::replace(&mut self.stored, settled) != settled;
        Look { unreported, to_store: settled.filter(|_| is_news) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rise_counts_unless_tracking_has_covered_it_and_is_stored_a_look_later() {
        for (is_tracking, expected) in [(true, [true, false, false]), (false, [true, true, false])] {
            let mut evictions = Evictions::resume(Some(1), is_tracking);
            let looks = [2, 3, 3].map(|count| evictions.look(Some(count)));
            assert_eq!(looks.each_ref().map(|look| look.unreported), expected);
            assert_eq!(looks.map(|look| look.to_store), [None, Some(2), Some(3)]);
        }
        assert_eq!(Evictions::resume(None, false).look(Some(7)), Look { unreported: false, to_store: Some(7) });
    }
}
