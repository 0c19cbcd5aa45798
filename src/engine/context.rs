//! What a session's tasks share.

use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;
use tokio::sync::{Notify, mpsc, oneshot, watch};

use super::event::Event;
use super::jobs::survey::Survey;
use super::jobs::workers::Workers;
use super::mirror::barriers::{Barrier, Until};
use crate::error::{Error, Result};
use crate::observe::Board;
use crate::postgres::control::Control;
use crate::postgres::pool::Pool;
use crate::settings::Config;
use crate::store::Reader;

pub(super) struct Context {
    pub config: Arc<Config>,
    pub board: Arc<Board>,
    pub control: Arc<Control>,
    pub reader: Reader,
    pub catalog: Pool,
    pub rereads: Workers,
    pub syncs: Workers,
    pub events: mpsc::Sender<Event>,
    /// For what full syncs and removals send, so that it never stands in line before a re-read.
    pub bulk: mpsc::Sender<Event>,
    pub surveys: mpsc::Sender<Survey>,
    /// How often the server's pulse is taken.
    pub pace: watch::Sender<Duration>,
    /// Asks for a look at the registry and the catalog now.
    pub replan: Notify,
    /// The same, answered with a position past every commit so far once the pump has the plans.
    pub looks: mpsc::Sender<oneshot::Sender<Lsn>>,
}

/// The pump has gone, or no longer wants this job.
pub(super) fn abandoned<E>(_: E) -> Error {
    Error::busy("the session has ended")
}

impl Context {
    pub async fn tell(&self, event: Event) -> Result<()> {
        let channel = if matches!(event, Event::Sync(..) | Event::Doomed(..) | Event::Purged(_)) {
            &self.bulk
        } else {
            &self.events
        };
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
