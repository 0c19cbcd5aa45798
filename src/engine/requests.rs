//! What commands ask of the running daemon, and both ends of the exchange.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::context::Event;
use super::supervisor::Daemon;
use crate::error::{Error, Result};
use crate::settings::Config;
use crate::store::{Letter, Mailbox, Reader};

/// More requests at once are not answered.
const MAX_OPEN_REQUESTS: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Status,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    from: String,
    request: Request,
}

pub(super) fn process_name() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// Asks the daemon that leads. Gives `None` if none does, or it does not answer in time.
pub(crate) async fn ask<T: DeserializeOwned>(
    config: &Config,
    reader: &Reader,
    request: Request,
    patience: Duration,
) -> Result<Option<T>> {
    let Some(owner) = reader.state().await?.owner else { return Ok(None) };
    if !reader.is_listening(&owner).await? {
        return Ok(None);
    }
    let from = process_name();
    let mut mailbox = Mailbox::open(&config.redis, &config.keys, &from).await?;
    mailbox.postman().send(&owner, &serde_json::to_vec(&Envelope { from, request }).map_err(Error::session)?).await?;
    match timeout(patience, mailbox.receive()).await.ok().transpose()? {
        Some(Letter::Mail(answer)) => serde_json::from_slice(&answer).map(Some).map_err(Error::session),
        _ => Ok(None),
    }
}

/// Listens for as long as the daemon runs, through outages.
pub(super) async fn serve(daemon: &Arc<Daemon>) {
    let mut reported = false;
    loop {
        let Err(error) = listen(daemon).await;
        if error.is("NOPERM") && !std::mem::replace(&mut reported, true) {
            tracing::warn!(%error, "commands cannot reach the daemon; allow its Redis user the channels under its prefix");
        }
        daemon.listening.send_replace(false);
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

async fn listen(daemon: &Arc<Daemon>) -> Result<std::convert::Infallible> {
    let mut mailbox = Mailbox::open(&daemon.config.redis, &daemon.config.keys, &daemon.process).await?;
    mailbox.accept_forced_syncs().await?;
    daemon.listening.send_replace(true);
    let mut answering = JoinSet::new();
    loop {
        let letter = mailbox.receive().await?;
        while answering.try_join_next().is_some() {}
        let (daemon, postman) = (daemon.clone(), mailbox.postman());
        match letter {
            _ if answering.len() >= MAX_OPEN_REQUESTS => {}
            Letter::ForceSync(name) => {
                _ = answering.spawn(async move { daemon.force_sync(Some(name).filter(|name| !name.is_empty())).await })
            }
            Letter::Mail(mail) => {
                let Ok(Envelope { from, request }) = serde_json::from_slice(&mail) else { continue };
                answering.spawn(async move {
                    postman.send(&from, &daemon.answer(request).await.map_err(Error::session)?).await
                });
            }
        }
    }
}

impl Daemon {
    async fn answer(&self, request: Request) -> serde_json::Result<Vec<u8>> {
        match request {
            Request::Status => serde_json::to_vec(&self.board.status()),
        }
    }

    /// Hands the request to the session, or to the next one if it is between two.
    async fn force_sync(&self, name: Option<String>) -> Result<()> {
        for _ in 0..600 {
            let session = self.session.lock().upgrade();
            match session {
                _ if self.board.is_standby() => break,
                Some(context) if context.tell(Event::ForceSync(name.clone())).await.is_ok() => break,
                _ => {}
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }
}
