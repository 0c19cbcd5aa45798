//! What commands ask of the running daemon, and both ends of the exchange.

use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Daemon;
use crate::error::{Error, Result};
use crate::settings::Config;
use crate::store::{Letter, Mailbox, Reader};

/// More requests at once are not answered.
const MAX_OPEN_REQUESTS: usize = 4096;
/// The longest that a command waits for a full sync.
pub(crate) const SYNC_PATIENCE: Duration = Duration::from_secs(24 * 3600);

/// All but `Status` are answered, when they are done, with the position that has been applied.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Status,
    Wait { lsn: Option<u64>, cache: Option<String> },
    Resync { cache: Option<String> },
    ResetSlot,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    from: String,
    request: Request,
    patience: Duration,
}

pub(crate) fn process_name() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// Asks the daemon that leads. Gives `None` if none does, if it goes away, or if it does not answer in time.
pub(crate) async fn ask<T: DeserializeOwned>(
    config: &Config,
    reader: &Reader,
    request: Request,
    patience: Duration,
) -> Result<Option<T>> {
    let Some(owner) = reader.leader().await? else { return Ok(None) };
    let from = process_name();
    let mut mailbox = Mailbox::open(&config.redis, &config.keys, &from).await?;
    let envelope = serde_json::to_vec(&Envelope { from, request, patience }).map_err(Error::session)?;
    mailbox.postman().send(&owner, &envelope).await?;
    let gone = async {
        loop {
            sleep(Duration::from_millis(250)).await;
            // After a flush the state names nobody for a moment.
            if !reader.is_listening(&owner).await? || reader.leader().await?.is_some_and(|leader| leader != owner) {
                return Ok(None);
            }
        }
    };
    let letter = tokio::select! {
        letter = timeout(patience, mailbox.receive()) => letter.ok().transpose()?,
        gone = gone => return gone,
    };
    let Some(Letter::Mail(answer)) = letter else { return Ok(None) };
    serde_json::from_slice::<Result<T, String>>(&answer).map_err(Error::session)?.map(Some).map_err(Error::cache)
}

/// Each gives the process to reply to and the reply, if one is due.
type Answering = JoinSet<Option<(String, Vec<u8>)>>;

/// Listens for as long as the daemon runs, through outages.
pub(crate) async fn serve(daemon: &Arc<Daemon>) {
    let (mut reported, mut answering) = (false, Answering::new());
    loop {
        let Err(error) = listen(daemon, &mut answering).await;
        if error.is("NOPERM") && !std::mem::replace(&mut reported, true) {
            tracing::warn!(%error, "commands cannot reach the daemon; allow its Redis user the channels under its prefix");
        }
        daemon.listening.send_replace(false);
        sleep(Duration::from_millis(200)).await;
    }
}

async fn listen(daemon: &Arc<Daemon>, answering: &mut Answering) -> Result<std::convert::Infallible> {
    let mut mailbox = Mailbox::open(&daemon.config.redis, &daemon.config.keys, &daemon.process).await?;
    mailbox.accept_forced_syncs().await?;
    daemon.listening.send_replace(true);
    let postman = mailbox.postman();
    loop {
        tokio::select! {
            letter = mailbox.receive() => {
                let letter = letter?;
                if answering.len() < MAX_OPEN_REQUESTS {
                    answering.spawn(daemon.clone().open(letter));
                }
            }
            Some(answered) = answering.join_next() => {
                if let Ok(Some((process, reply))) = answered {
                    postman.send(&process, &reply).await?;
                }
            }
        }
    }
}

impl Daemon {
    async fn open(self: Arc<Self>, letter: Letter) -> Option<(String, Vec<u8>)> {
        match letter {
            Letter::ForceSync(name) => {
                let requested =
                    timeout(Duration::from_secs(600), self.request_sync(Some(&*name).filter(|name| !name.is_empty())))
                        .await;
                if let (Ok(Err(error)), false) = (requested, self.board.is_standby()) {
                    tracing::warn!("a full sync was asked for, but {error}");
                }
                None
            }
            Letter::Mail(mail) => {
                let Envelope { from, request, patience } = serde_json::from_slice(&mail).ok()?;
                let answer = timeout(patience.min(SYNC_PATIENCE), self.answer(request)).await.ok()?;
                // Having lost the lead, it says nothing. The command will find the new leader.
                if self.board.is_standby() {
                    return None;
                }
                Some((from, serde_json::to_vec(&answer.map_err(|error| error.to_string())).ok()?))
            }
        }
    }

    async fn answer(&self, request: Request) -> Result<Value> {
        let (lsn, cache) = match request {
            Request::Status => return serde_json::to_value(self.board.status()).map_err(Error::session),
            Request::Wait { lsn, cache } => (lsn.map(Lsn), cache),
            Request::Resync { cache } => self.request_sync(cache.as_deref()).await.map(|()| (None, cache))?,
            Request::ResetSlot => self.reset_slot().await.map(|()| (None, None))?,
        };
        Ok(self.wait(lsn, cache.as_deref()).await?.to_string().into())
    }
}
