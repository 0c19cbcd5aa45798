//! What a session's tasks share, and what they tell the pump.

use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;
use tokio::sync::{Notify, mpsc, oneshot, watch};

use super::cache::sync_queue::Briefing;
use super::jobs::survey::Survey;
use super::jobs::workers::Workers;
use super::mirror::barriers::{Barrier, Until};
use super::planning::wanted::Plans;
use crate::error::{Error, Result};
use crate::observe::Board;
use crate::postgres::Snapshot;
use crate::postgres::control::Control;
use crate::postgres::pool::Pool;
use crate::settings::Config;
use crate::store::{CacheId, Misfit, Reader, Rows};

pub(super) struct Context {
    pub config: Arc<Config>,
    pub board: Arc<Board>,
    pub control: Arc<Control>,
    pub reader: Reader,
    pub catalog: Pool,
    pub rereads: Workers,
    pub syncs: Workers,
    pub events: mpsc::Sender<Event>,
    /// For what full syncs send, so that it never stands in line before a re-read.
    pub bulk: mpsc::Sender<Event>,
    pub surveys: mpsc::Sender<Survey>,
    /// How often the server's pulse is taken.
    pub pace: watch::Sender<Duration>,
    /// Asks for a look at the registry and the catalog now.
    pub replan: Notify,
    /// The same, answered with a position past every commit so far once the pump has the plans.
    pub looks: mpsc::Sender<oneshot::Sender<Lsn>>,
}

pub(super) enum Event {
    Plans(Plans),
    Await(Barrier),
    Reread(Job, RereadReport),
    Sync(Job, SyncReport),
    /// The keys of these caches are gone, but for those listed.
    Purged(Result<Vec<(CacheId, Vec<Vec<u8>>)>>),
    /// Start a full sync of one cache, or of all.
    ForceSync(Option<String>, oneshot::Sender<Result<()>>),
    /// End the session, and give up its slot.
    ResetSlot(oneshot::Sender<()>),
}

/// Names one run, so that word from a run that was abandoned can be told apart.
#[derive(Clone, Debug)]
pub(super) struct Job {
    pub cache: CacheId,
    pub number: u64,
}

pub(super) enum RereadReport {
    /// Rows, and a position past every commit that their snapshot saw.
    Rows(Rows, Lsn),
    Ended(Result<Traced>, Duration),
}

pub(super) enum Traced {
    All,
    /// The changes bear on so many ids that a full sync is cheaper.
    TooMany,
}

pub(super) enum SyncReport {
    /// It is about to take its snapshot.
    Begin(oneshot::Sender<Briefing>),
    Snapshot(Snapshot),
    Misfits(Vec<Misfit>),
    Rows(Rows),
    Ended(Result<Synced>, Duration),
}

pub(super) struct Synced {
    pub last_rows: Rows,
    pub count: u64,
    pub bytes: usize,
    pub skipped: u64,
}

/// The pump has gone, or no longer wants this job.
pub(super) fn abandoned<E>(_: E) -> Error {
    Error::busy("the session has ended")
}

impl Context {
    pub async fn tell(&self, event: Event) -> Result<()> {
        let channel = if matches!(event, Event::Sync(..)) { &self.bulk } else { &self.events };
        channel.send(event).await.map_err(abandoned)
    }

    /// Sends the event that `question` makes, and awaits the answer. The pump's own timeouts bound the wait.
    pub async fn ask<T>(&self, question: impl FnOnce(oneshot::Sender<T>) -> Event) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(question(reply)).await?;
        answer.await.map_err(abandoned)
    }

    pub async fn stored(&self, lsn: Lsn) -> Result<()> {
        self.ask(|reply| Event::Await(Barrier { lsn, until: Until::Stored, reply })).await?.map(drop)
    }
}
