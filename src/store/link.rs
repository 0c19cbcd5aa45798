//! Connections to Redis.

use std::fmt;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionInfo, FromRedisValue, IntoConnectionInfo, Pipeline, ProtocolVersion,
    PushInfo, Value,
};

use crate::error::{Error, Result};

/// How long Redis may take over a small request before the connection counts as dead.
const PATIENCE: Duration = Duration::from_secs(5);
/// A large request gets more time, at this many bytes a second.
const SLOWEST_RATE: u64 = 200_000;

/// Where Redis is. Printing it shows no password.
#[derive(Clone)]
pub(crate) struct Address(ConnectionInfo);

/// One connection. It never reconnects, because that would lose `WATCH` and tracking without a word.
#[derive(Clone)]
pub(super) struct Link(MultiplexedConnection);

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        let url = url.trim();
        let url = if url.starts_with('/') { format!("redis+unix://{url}") } else { url.to_owned() };
        // The crate's own message may quote the URL.
        let info = url.into_connection_info().map_err(|_| {
            Error::session("the Redis URL cannot be read").fix("give one such as redis://user:password@host:6379/0")
        })?;
        let settings = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3).set_skip_set_lib_name();
        Ok(Self(info.set_redis_settings(settings).set_tcp_settings(TcpSettings::default().set_nodelay(true))))
    }

    pub fn database(&self) -> i64 {
        self.0.redis_settings().db()
    }

    /// `on_push` gets published messages, invalidations, and word of a lost connection.
    pub(super) async fn connect(&self, on_push: impl Fn(PushInfo) + Send + Sync + 'static) -> Result<Link> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE))
            .set_push_sender(move |push| {
                on_push(push);
                Ok::<_, ()>(())
            });
        let client = redis::Client::open(self.0.clone())?;
        let connected = client.get_multiplexed_async_connection_with_config(&config).await;
        connected.map(Link).map_err(|error| {
            let denied = matches!(error.code(), Some("NOAUTH" | "WRONGPASS" | "NOPERM"))
                || error.kind() == redis::ErrorKind::AuthenticationFailed;
            Error::from(error).context(format_args!("cannot connect to Redis at {self}")).fix(match denied {
                true => "put the right user and password in REDIS_URL, as in redis://user:password@host",
                false => "start Redis 6.2 or later there, or correct REDIS_URL",
            })
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.addr().fmt(f)
    }
}

impl Link {
    pub async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        let mut pipeline = Pipeline::with_capacity(1);
        pipeline.add_command(command.clone());
        parse(self.send(&pipeline, 0).await?.pop().unwrap_or_default())
    }

    pub async fn subscribe(&self, channel: &str) -> Result<()> {
        Ok(self.0.clone().subscribe(channel).await?)
    }

    /// One reply for each command, errors among them. `bytes` is about how much travels.
    pub async fn send(&self, pipeline: &Pipeline, bytes: usize) -> Result<Vec<Value>> {
        if pipeline.is_empty() {
            return Ok(Vec::new());
        }
        let mut connection = self.0.clone();
        connection.set_response_timeout(PATIENCE + Duration::from_secs(bytes as u64 / SLOWEST_RATE));
        Ok(connection.send_packed_commands(pipeline, 0, pipeline.len()).await?)
    }
}

pub(super) fn parse<T: FromRedisValue>(reply: Value) -> Result<T> {
    Ok(redis::from_redis_value(reply.extract_error()?).map_err(redis::RedisError::from)?)
}

/// Takes a key of the wrong type for an empty one. The next write to it replaces it.
pub(super) fn or_empty<T: Default>(reply: Result<T>) -> Result<T> {
    reply.or_else(|error| if error.is("WRONGTYPE") { Ok(T::default()) } else { Err(error) })
}
