//! Which ids a running sync must leave alone.
//!
//! A sync writes a snapshot while the stream goes on. An id is *touched* when a transaction that the snapshot does
//! not see changes it, or when a re-read that started later has written it. Every other id is the same in the snapshot
//! as it is at the checkpoint, so writing just those puts nothing stale and nothing from the future into Redis.

use crate::engine::id_set::IdSet;
use crate::postgres::Snapshot;

#[derive(Default)]
pub(crate) struct Touches {
    ids: IdSet,
    snapshot: Option<Snapshot>,
    /// Changes that came before the snapshot was known. `None` stands for every id.
    undecided: Vec<(Option<u64>, u32)>,
    /// Every id is touched, so the sync must start again.
    pub void: bool,
}

impl Touches {
    /// `xid` changed `id`, or every row.
    pub fn changed(&mut self, id: Option<&[u8]>, xid: u32) {
        let hash = id.map(|id| self.ids.hash(id));
        self.note(hash, xid);
    }

    fn note(&mut self, hash: Option<u64>, xid: u32) {
        match (&self.snapshot, hash) {
            (None, _) if self.undecided.len() < 1_000_000 => self.undecided.push((hash, xid)),
            (Some(snapshot), _) if snapshot.sees(xid) => {}
            (Some(_), Some(hash)) => _ = self.ids.insert_hash(hash),
            _ => self.void = true,
        }
    }

    pub fn reread(&mut self, id: &[u8]) {
        self.ids.insert(id);
    }

    pub fn decide(&mut self, snapshot: Snapshot) {
        self.snapshot = Some(snapshot);
        std::mem::take(&mut self.undecided).into_iter().for_each(|(hash, xid)| self.note(hash, xid));
    }

    pub fn contains(&self, id: &[u8]) -> bool {
        self.ids.contains(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_changes_that_the_snapshot_misses_touch_an_id() {
        let mut touches = Touches::default();
        touches.changed(Some(b"seen"), 9);
        touches.changed(Some(b"running"), 11);
        touches.changed(None, 9);
        touches.decide("10:13:11".parse().unwrap());
        touches.changed(Some(b"seen too"), 12);
        touches.changed(Some(b"later"), 13);
        let touched = [&b"seen"[..], b"running", b"seen too", b"later"].map(|id| touches.contains(id));
        assert_eq!((touched, touches.void), ([false, true, false, true], false));
        touches.changed(None, 14);
        assert!(touches.void);
    }
}
