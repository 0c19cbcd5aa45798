//! The session's main loop: reads the stream, hears from the other tasks, and cuts batches.
//!
//! No timer decides when to write. A batch is sent as soon as Redis is free, so a lone change waits for nothing and
//! batches grow with the load. While one is in flight the next is built, up to a limit that stops the reading.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::pulse::Beat;
use crate::engine::cache::Cache;
use crate::engine::event::Event;
use crate::engine::mirror::settle::MAX_HOLES;
use crate::engine::mirror::{Mirror, Receipt};
use crate::error::{Error, Result, Scope};
use crate::pgoutput::Decoder;
use crate::position::Point;
use crate::postgres::{Frame, Stream};
use crate::store::{Batch, Outcome, Writer};

/// What each source may add to a batch. It keeps an `EXEC` to a few milliseconds where transactions allow.
const BATCH_WEIGHT: usize = 512 << 10;
/// How long a batch waits for its re-reads.
const GRACE: Duration = Duration::from_millis(50);
/// The resolution of timers, and the longest that the checkpoint trails an idle stream.
const TICK: Duration = Duration::from_millis(200);

type InFlight = AbortOnDropHandle<(Batch, Receipt, Result<Outcome>)>;

pub(crate) struct Pump {
    pub mirror: Mirror,
    pub stream: Stream,
    pub events: mpsc::Receiver<Event>,
    pub bulk: mpsc::Receiver<Event>,
    pub beats: watch::Receiver<Beat>,
    /// Locked by the commit that is in flight.
    pub writer: Arc<Mutex<Writer>>,
    /// What Redis holds. Postgres is never told more.
    pub stored: Point,
}

/// Reasons for a commit, other than changed rows.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    #[default]
    Nothing,
    Checkpoint,
    Housekeeping,
}

impl Pump {
    /// Runs until `stop`, or until the session fails.
    pub async fn run(mut self, stop: &CancellationToken) -> Result<()> {
        let mut decoder = Decoder::default();
        let mut in_flight: Option<InFlight> = None;
        let mut due = Due::Housekeeping;
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut stopped, mut deadline) = (std::pin::pin!(stop.cancelled()), None);
        loop {
            if in_flight.is_none() {
                if deadline
                    .is_some_and(|deadline| Instant::now() > deadline || due == Due::Nothing && self.is_at_rest())
                {
                    return self.report(false).await;
                } else if self.mirror.progress.can_cut() && (due > Due::Nothing || self.mirror.has_news()) {
                    in_flight = Some(self.flush(std::mem::take(&mut due) == Due::Housekeeping).await?);
                } else if self.mirror.load.holes >= MAX_HOLES {
                    self.mirror.fill_holes(self.stored).await?;
                }
            }
            let (load, can_cut) = (&self.mirror.load, self.mirror.progress.can_cut());
            let (hears_rereads, hears_bulk) =
                (can_cut && load.rereads < BATCH_WEIGHT, can_cut && load.bulk < BATCH_WEIGHT);
            let reads = !self.is_full() && (deadline.is_none() || !can_cut);
            tokio::select! {
                biased;
                Some(done) = OptionFuture::from(in_flight.as_mut()) => {
                    let (batch, receipt, outcome) = done.map_err(Error::session)?;
                    (in_flight, self.stored) = (None, receipt.point);
                    self.mirror.on_stored(&batch, receipt, &outcome?);
                }
                () = &mut stopped, if deadline.is_none() => (deadline, due) = (Some(Instant::now() + Duration::from_secs(1)), Due::Housekeeping),
                changed = self.beats.changed() => {
                    changed.map_err(Error::session)?;
                    self.on_beat().await?;
                    due = Due::Housekeeping;
                }
                _ = ticks.tick() => {
                    self.mirror.run_timers();
                    if self.mirror.progress.checkpoint.lsn > self.stored.lsn {
                        due = due.max(Due::Checkpoint);
                    }
                }
                Some(event) = self.events.recv(), if hears_rereads => self.mirror.on_event(event)?,
                Some(event) = self.bulk.recv(), if hears_bulk => self.mirror.on_event(event)?,
                filled = self.stream.fill(), if reads => self.consume(filled, &mut decoder).await?,
            }
        }
    }

    /// Whether stopping now would leave the next start nothing to sync that a moment's work could finish.
    fn is_at_rest(&self) -> bool {
        let finishes_soon = |cache: &Cache| cache.since().is_some() && cache.is_trusted();
        !self.mirror.has_news() && !self.mirror.caches.all.values().any(finishes_soon)
    }

    fn is_full(&self) -> bool {
        let load = &self.mirror.load;
        // A transaction that has just passed its limit is cut here too.
        load.holes >= MAX_HOLES || load.stream >= BATCH_WEIGHT && self.mirror.progress.can_cut()
    }

    async fn consume(&mut self, filled: Result<()>, decoder: &mut Decoder) -> Result<()> {
        // Decoding would fail at the same place for ever, as when the publication was dropped.
        filled.map_err(|error| match error.scope {
            Scope::Row | Scope::Cache if !error.is("57014") => Error::new(Scope::Slot, error.raised_by_rows()),
            _ => error,
        })?;
        let mut reply_wanted = false;
        while !self.is_full() {
            match self.stream.next() {
                Some(Frame::Data(bytes)) => self.mirror.on_message(decoder.decode(bytes).map_err(Error::session)?)?,
                Some(Frame::KeepAlive { wal_end, reply }) => {
                    self.mirror.progress.on_keepalive(wal_end)?;
                    reply_wanted |= reply;
                }
                None => break,
            }
        }
        if reply_wanted { self.report(false).await } else { Ok(()) }
    }

    async fn report(&mut self, ping: bool) -> Result<()> {
        let confirmed = self.stored.lsn.min(self.beats.borrow().confirmable);
        self.stream.report(confirmed, self.stored.lsn, ping).await
    }

    async fn on_beat(&mut self) -> Result<()> {
        let pulse = self.beats.borrow_and_update().pulse.clone();
        self.mirror.on_pulse(&pulse);
        // A walsender answers a ping at once, unless it is working through a large transaction.
        let patience = Duration::from_secs(if pulse.sender_idle { 5 } else { 120 });
        if self.stream.silence() > patience {
            return Err(Error::session(format_args!("the replication stream has been silent for {patience:?}")));
        }
        self.report(true).await
    }

    async fn flush(&mut self, housekeeping: bool) -> Result<InFlight> {
        let backlog = self.mirror.load.stream >= BATCH_WEIGHT;
        self.mirror.settle(self.stored).await?;
        let mut awaited = self.mirror.start_jobs();
        let deadline = Instant::now() + GRACE;
        while !backlog && !awaited.is_empty() && self.mirror.load.rereads < BATCH_WEIGHT {
            let Ok(Some(event)) = timeout_at(deadline, self.events.recv()).await else { break };
            self.mirror.on_event(event)?;
            awaited.retain(|job| self.mirror.caches.running(job).is_some());
        }
        // What came meanwhile may need jobs of its own.
        self.mirror.start_jobs();
        let mut writer = self.writer.clone().lock_owned().await;
        let (batch, receipt) = self.mirror.cut(housekeeping);
        let sent = writer.sent.clone().notified_owned();
        let commit = tokio::spawn(async move {
            let outcome = writer.commit(&batch).await;
            (batch, receipt, outcome)
        });
        let commit = AbortOnDropHandle::new(commit);
        // Building the next batch first would leave Redis idle. A commit that takes longer is waiting for Redis anyway.
        _ = timeout(Duration::from_millis(2), sent).await;
        Ok(commit)
    }
}
