//! How far the stream has been read, in the WAL and on the clock.

use std::collections::VecDeque;

use pgwire_replication::Lsn;

use crate::error::{Error, Result, Scope};
use crate::position::Point;
use crate::postgres::control::Pulse;
use crate::store::Checkpoint;

pub(crate) struct Progress {
    /// What Redis will hold once the pending changes are written.
    pub checkpoint: Checkpoint,
    /// Every commit up to this time, on our clock, ends at or before the checkpoint.
    as_of: i64,
    clock_offset: i64,
    /// What the server had flushed at some recent times that the stream has yet to reach.
    ahead: VecDeque<Point>,
    /// The stream must repeat the checkpoint's last commit before anything is written. A server that was restored
    /// to an earlier point, and has since written past our position, shows in no other way.
    unproven: bool,
    pub open: Option<Transaction>,
    /// When the oldest commit was made that has reached a cache since the last batch, on our clock.
    oldest_commit: Option<i64>,
}

pub(crate) struct Transaction {
    pub xid: u32,
    pub commit_lsn: Lsn,
    committed_at: i64,
    /// Just before its commit.
    pub before: Point,
    changes: u64,
    /// How many of its first changes Redis holds already.
    applied: u64,
    /// How many of its changes reached a cache, and what they weigh.
    pub rows: usize,
    pub bytes: usize,
}

impl Transaction {
    /// Counts a change, and says whether it has yet to be applied.
    pub fn advance(&mut self) -> bool {
        self.changes += 1;
        self.changes > self.applied
    }

    /// It is past the limit for one `EXEC`.
    pub fn is_oversize(&self) -> bool {
        self.rows > 100_000 || self.bytes > 64 << 20 || (1..u64::MAX).contains(&self.applied)
    }
}

impl Progress {
    /// `start` is where the stream starts.
    pub fn new(checkpoint: Checkpoint, start: Lsn, pulse: &Pulse) -> Self {
        let unproven = start <= checkpoint.last_commit.0;
        let mut progress = Self {
            checkpoint,
            as_of: 0,
            clock_offset: 0,
            ahead: VecDeque::new(),
            unproven,
            open: None,
            oldest_commit: None,
        };
        progress.on_pulse(pulse);
        progress
    }

    pub fn point(&self) -> Point {
        Point { lsn: self.checkpoint.lsn, as_of: self.as_of }
    }

    /// Whether what is pending may be written: never half a transaction, unless it is oversize.
    pub fn can_cut(&self) -> bool {
        !self.unproven && self.open.as_ref().is_none_or(Transaction::is_oversize)
    }

    pub fn in_pieces(&self) -> bool {
        self.checkpoint.partial.1 > 0
    }

    /// The checkpoint for a batch that ends here.
    pub fn cut(&mut self) -> Checkpoint {
        if let Some(open) = &self.open {
            self.checkpoint.partial = (open.commit_lsn, open.changes.max(open.applied));
        }
        self.checkpoint
    }

    /// When the oldest commit of the batch that ends here was made.
    pub fn take_oldest_commit(&mut self) -> Option<i64> {
        self.oldest_commit.take().or(self.open.as_ref().map(|open| open.before.as_of))
    }

    pub fn begin(&mut self, xid: u32, commit_lsn: Lsn, committed_at: i64) -> Result<()> {
        let repeated = (commit_lsn, committed_at) == self.checkpoint.last_commit;
        if !repeated && (self.unproven || commit_lsn < self.checkpoint.lsn) {
            return Err(other_history());
        }
        let applied = match self.checkpoint.partial {
            _ if repeated => u64::MAX,
            (partial, applied) if partial == commit_lsn => applied,
            (_, 0) => 0,
            (partial, _) if commit_lsn < partial => 0,
            _ => return Err(other_history()),
        };
        self.as_of = self.as_of.max(committed_at + self.clock_offset);
        let before = self.point();
        self.open = Some(Transaction { xid, commit_lsn, committed_at, before, changes: 0, applied, rows: 0, bytes: 0 });
        Ok(())
    }

    pub fn commit(&mut self, end_lsn: Lsn) {
        let Some(open) = self.open.take() else { return };
        self.unproven = false;
        self.oldest_commit = self.oldest_commit.or((open.rows > 0).then_some(open.before.as_of));
        self.checkpoint.last_commit = (open.commit_lsn, open.committed_at);
        if self.checkpoint.partial.0 == open.commit_lsn {
            self.checkpoint.partial = Default::default();
        }
        self.reach(end_lsn);
    }

    /// The server has sent every commit that ends at or before `wal_end`.
    pub fn on_keepalive(&mut self, wal_end: Lsn) -> Result<()> {
        match self.open {
            Some(_) => {}
            None if self.unproven && wal_end > self.checkpoint.last_commit.0 => return Err(other_history()),
            None => self.reach(wal_end),
        }
        Ok(())
    }

    pub fn on_pulse(&mut self, pulse: &Pulse) {
        self.clock_offset = pulse.clock_offset;
        if self.ahead.len() == 64 {
            self.ahead.pop_back();
        }
        self.ahead.push_back(Point { lsn: pulse.flushed, as_of: pulse.at });
        self.reach(Lsn::ZERO);
    }

    fn reach(&mut self, lsn: Lsn) {
        self.checkpoint.lsn = self.checkpoint.lsn.max(lsn);
        while let Some(passed) = self.ahead.front().filter(|point| point.lsn <= self.checkpoint.lsn) {
            self.as_of = self.as_of.max(passed.as_of);
            self.ahead.pop_front();
        }
    }
}

fn other_history() -> Error {
    Error::new(Scope::Gap, "Postgres's history is not the one that Redis was filled from")
}
