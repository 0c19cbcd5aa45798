//! An ordinary SQL connection.

use std::ops::Deref;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_postgres::{Client, SimpleQueryMessage};
use tokio_util::task::AbortOnDropHandle;

use super::handshake::{self, Purpose, Route, Session};
use super::promptly;
use super::server::Version;
use super::socket::Valve;
use super::target::Target;
use crate::Result;

const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

/// A client whose socket closes as soon as it is dropped, with no wait for a running query.
pub(crate) struct Connection {
    client: Client,
    pub(super) version: Version,
    /// The database's, as `server_encoding` names it.
    pub(super) encoding: String,
    route: Route,
    _driver: Driver,
}

struct Driver {
    valve: Valve,
    _task: AbortOnDropHandle<()>,
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.valve.close();
    }
}

impl Target {
    /// Connects with walcache's fixed output settings, and then `settings`.
    pub(crate) async fn connect(&self, application_name: &str, settings: &[(&str, &str)]) -> Result<Connection> {
        self.connect_for(&Purpose { application_name, settings, replication: false }).await
    }

    pub(super) async fn connect_for(&self, purpose: &Purpose<'_>) -> Result<Connection> {
        let Session { client, driver, link, route, version, encoding } =
            Box::pin(handshake::open(self, purpose)).await?;
        let task = tokio::spawn(async move {
            if let Err(error) = driver.await {
                tracing::debug!("a Postgres connection ended: {}", crate::Error::from(error));
            }
        });
        let _driver = Driver { valve: link.valve, _task: AbortOnDropHandle::new(task) };
        Ok(Connection { client, version, encoding, route, _driver })
    }
}

impl Connection {
    /// Closes it and asks the server to stop its query, which would otherwise run on until it had something to send.
    pub(crate) fn cancel(self) {
        let Ok(runtime) = Handle::try_current() else { return };
        let (token, route) = (self.client.cancel_token(), self.route);
        runtime.spawn(async move {
            match timeout(CANCEL_TIMEOUT, route.cancel(&token)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => tracing::debug!("cannot cancel a query: {error}"),
                Err(_) => tracing::debug!("cannot cancel a query: Postgres does not answer"),
            }
        });
    }
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// The first row's values, with an empty text for each that is missing. A replication connection takes only such
/// simple queries.
pub(super) async fn ask<const N: usize>(client: &Client, sql: &str) -> Result<[String; N]> {
    let answer = promptly(client.simple_query(sql)).await?;
    let row =
        answer.iter().find_map(|message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None });
    Ok(std::array::from_fn(|column| row.and_then(|row| row.try_get(column).ok()?).unwrap_or_default().to_owned()))
}
