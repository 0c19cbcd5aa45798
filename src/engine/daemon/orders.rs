//! What the daemon does on request: wait, sync, and reset the slot. Each outlasts a change of session.

use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::Daemon;
use crate::engine::context::{Context, abandoned};
use crate::engine::event::Event;
use crate::engine::mirror::barriers::{Barrier, Until};
use crate::error::{Error, Result, Scope};

impl Context {
    /// Takes one look at the registry and the catalog, and gives a position past every commit so far.
    async fn present(&self) -> Result<Lsn> {
        let (reply, answer) = oneshot::channel();
        self.looks.send(reply).await.map_err(abandoned)?;
        answer.await.map_err(abandoned)
    }

    async fn wait(&self, lsn: Option<Lsn>, cache: Option<&str>) -> Result<Lsn> {
        let applied = async |lsn| {
            let until = Until::Applied(cache.map(str::to_owned));
            self.ask(|reply| Event::Await(Barrier { lsn, until, reply })).await?
        };
        let mut present = self.present().await?;
        while lsn > Some(present) {
            sleep(Duration::from_millis(100)).await;
            if Some(self.board.flushed()) >= lsn {
                present = self.present().await?;
            }
        }
        // Not at position 0, which stands for "since before all else".
        let target = lsn.unwrap_or(present).max(Lsn(1));
        // A lookup misses a row that has moved since the change. The move is a later commit, which then mends that.
        for _ in 0..applied(target).await? {
            applied(self.present().await?).await?;
        }
        Ok(target)
    }

    async fn resync(&self, cache: Option<&str>) -> Result<()> {
        self.present().await?;
        self.ask(|reply| Event::ForceSync(cache.map(str::to_owned), reply)).await??;
        self.stored(Lsn::ZERO).await
    }
}

impl Daemon {
    /// Tries `order` on one session after another. The caller sets the timeout.
    async fn insist<T, F: Future<Output = Result<T>>>(&self, order: impl Fn(Arc<Context>) -> F) -> Result<T> {
        loop {
            let session = self.session.lock().upgrade();
            if self.board.is_standby() {
                return Err(Error::session("this walcache is a standby").fix("ask the one that leads"));
            } else if let Some(context) = session {
                match order(context).await {
                    Err(error) if error.scope != Scope::Cache => {}
                    outcome => return outcome,
                }
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// Returns when every commit so far, or up to `lsn`, shows in every cache, or in the one named.
    pub(crate) async fn wait(&self, lsn: Option<Lsn>, cache: Option<&str>) -> Result<Lsn> {
        self.insist(|context| async move { context.wait(lsn, cache).await }).await
    }

    /// Like [`Self::wait`] for every cache. The outer error is the timeout.
    pub(crate) async fn wait_within(&self, lsn: Option<Lsn>, patience: Duration) -> Result<Result<Lsn>> {
        timeout(patience, self.wait(lsn, None)).await.map_err(|_| {
            let why = self.board.status().why_not_ready().unwrap_or("not every cache has caught up".into());
            Error::busy(why).context(format_args!("timed out after {}", humantime::format_duration(patience)))
        })
    }

    /// Returns when the full sync is sure to happen.
    pub async fn request_sync(&self, cache: Option<&str>) -> Result<()> {
        self.insist(|context| async move { context.resync(cache).await }).await
    }

    /// Returns when the session that had the old slot has ended.
    pub async fn reset_slot(&self) -> Result<()> {
        self.insist(|context| async move { context.ask(Event::ResetSlot).await }).await
    }
}
