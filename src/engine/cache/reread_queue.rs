//! What one cache has yet to read again.
//!
//! One re-read runs at a time, so a later result is never from an earlier snapshot. But a re-read sees past the
//! stream. So in a direct cache an id that was re-read stays on that path until the stream has passed the snapshot,
//! or the stream would take the row back in time.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::plan::MAX_IDS;
use crate::position::Point;

/// When more rows of one re-read fail, the query is likely at fault, and a full sync finds out.
pub(crate) const MAX_UNREADABLE: usize = 200;
/// Past this many bytes of ids and link values, a full sync takes over.
const MAX_BYTES: usize = 16 << 20;

/// The position of rows that were read in another mode, until the next sync's snapshot gives one that is past it.
const UNKNOWN: Lsn = Lsn(u64::MAX);

#[derive(Clone, Default)]
pub(crate) struct Work {
    pub ids: HashSet<Vec<u8>>,
    /// Link values, by the position of their source in the plan.
    pub links: HashMap<usize, HashSet<Vec<u8>>>,
    /// Just before the oldest change that it stands for.
    pub since: Option<Point>,
    count: usize,
    bytes: usize,
}

impl Work {
    /// Adds an id, or with `source` a link value.
    pub fn add(&mut self, source: Option<usize>, value: &[u8], since: Point) {
        let values = source.map_or(&mut self.ids, |source| self.links.entry(source).or_default());
        if !values.contains(value) {
            values.insert(value.to_vec());
            (self.count, self.bytes) = (self.count + 1, self.bytes + value.len());
        }
        self.since = Point::earliest(self.since, Some(since));
    }

    pub fn is_too_much(&self) -> bool {
        self.count > MAX_IDS || self.bytes > MAX_BYTES
    }

    fn absorb(&mut self, other: &Self) {
        let links = other.links.iter().map(|(source, values)| (Some(*source), values));
        for (source, values) in links.chain([(None, &other.ids)]) {
            values.iter().for_each(|value| self.add(source, value, other.since.unwrap_or_default()));
        }
    }
}

pub(crate) struct Running {
    pub number: u64,
    pub work: Arc<Work>,
    pub started: Instant,
    pub _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub(crate) struct RereadQueue {
    pub queued: Work,
    pub running: Option<Running>,
    /// How long the last re-read's queries took.
    pub took: Duration,
    /// The last re-read came too late for its batch, so the next batch does not wait for one.
    pub tardy: bool,
    /// The last re-read could not be served, so the next one pauses first.
    pub refused: bool,
    /// For ids of a direct cache, the position that the stream must pass before it writes them again.
    ahead: HashMap<Vec<u8>, Lsn>,
    /// The same for all ids, where they were too many or a restart forgot them.
    all_ahead: Lsn,
    /// The furthest of those positions.
    pub furthest: Lsn,
}

impl RereadQueue {
    pub fn resuming(read_ahead: Lsn) -> Self {
        Self { all_ahead: read_ahead, furthest: read_ahead, ..Self::default() }
    }

    pub fn since(&self) -> Option<Point> {
        Point::earliest(self.queued.since, self.running.as_ref().and_then(|running| running.work.since))
    }

    /// Whether a direct cache must leave this commit's change of `id` to a re-read.
    pub fn owns(&self, id: &[u8], commit_lsn: Lsn) -> bool {
        let awaits = |work: &Work| work.since.is_some() && work.ids.contains(id);
        commit_lsn < self.all_ahead
            || !self.ahead.is_empty() && self.ahead.get(id).is_some_and(|&until| commit_lsn < until)
            || awaits(&self.queued)
            || self.running.as_ref().is_some_and(|running| awaits(&running.work))
    }

    pub fn note_ahead(&mut self, id: &[u8], lsn: Lsn) {
        self.furthest = self.furthest.max(lsn);
        self.ahead.insert(id.to_vec(), lsn);
        if self.ahead.len() > MAX_IDS {
            (self.all_ahead, self.ahead) = (self.furthest, HashMap::new());
        }
    }

    /// Every row may be from a snapshot that is ahead of the stream.
    pub fn note_all_ahead(&mut self) {
        (self.all_ahead, self.furthest) = (UNKNOWN, UNKNOWN);
    }

    /// A sync has taken its snapshot, at `lsn`.
    pub fn note_snapshot(&mut self, lsn: Lsn) {
        if self.all_ahead == UNKNOWN {
            (self.all_ahead, self.furthest) = (lsn, self.ahead.values().copied().fold(lsn, Lsn::max));
        }
    }

    pub fn forget_passed(&mut self, position: Lsn) {
        self.ahead.retain(|_, until| *until > position);
    }

    /// Stops the running re-read, whose snapshot may be too old, and queues its work again.
    pub fn restart(&mut self) {
        if let Some(running) = self.running.take() {
            self.queued.absorb(&running.work);
        }
    }

    /// Drops all work, for a full sync to cover. Gives the point since which it was due.
    pub fn abandon(&mut self) -> Option<Point> {
        let since = self.since();
        (self.queued, self.running) = Default::default();
        since
    }
}
