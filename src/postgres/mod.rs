//! Everything that talks to Postgres.

pub(crate) mod checkup;
pub(crate) mod concealed;
mod connection;
pub(crate) mod control;
mod dependencies;
pub(crate) mod directus;
mod handshake;
mod ids;
pub(crate) mod inspect;
pub(crate) mod locks;
pub(crate) mod marks;
pub(crate) mod pool;
mod provider;
pub(crate) mod publication;
pub(crate) mod published;
pub(crate) mod read;
pub(crate) mod registry;
pub(crate) mod replica;
pub(crate) mod restore;
mod server;
mod settings;
pub(crate) mod slot;
mod snapshot;
mod socket;
mod storage;
mod stream;
pub(crate) mod tables;
mod target;
mod tls;
pub(crate) mod watchdog;
pub(crate) mod workers;

use std::time::Duration;

use pgwire_replication::Lsn;

pub(crate) use self::connection::Connection;
pub(crate) use self::snapshot::Snapshot;
pub(crate) use self::stream::{Frame, Identity, Stream};
pub(crate) use self::target::Target;
use crate::error::{Error, Result};

/// How long Postgres may take over walcache's own small queries before the connection counts as dead.
const PATIENCE: Duration = Duration::from_secs(10);

/// Awaits one of walcache's own small queries.
pub(crate) async fn promptly<T, E: Into<Error>>(query: impl Future<Output = Result<T, E>>) -> Result<T> {
    match tokio::time::timeout(PATIENCE, query).await {
        Ok(answer) => answer.map_err(Into::into),
        Err(_) => Err(Error::session(format_args!("Postgres gave no answer for {PATIENCE:?}"))),
    }
}

fn parse_lsn(text: &str) -> Result<Lsn> {
    text.parse().map_err(Error::session)
}

/// Reads a value that a query built as JSON.
fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| Error::session(format_args!("unexpected answer from Postgres: {error}")))
}
