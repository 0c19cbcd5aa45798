//! Connections to Redis.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, ClientTlsConfig, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, IntoConnectionInfo,
    Pipeline, ProtocolVersion, PushInfo, TlsCertificates, Value,
};

use crate::error::{Error, Result};

/// How long Redis may take over a small request before the connection counts as dead.
const PATIENCE: Duration = Duration::from_secs(5);
/// A large request gets more time, at this many bytes a second.
const SLOWEST_RATE: u64 = 200_000;

/// The parameters of a `rediss://` URL, named as libpq names them.
const TLS_FILES: [&str; 3] = ["sslrootcert", "sslcert", "sslkey"];

/// Where Redis is. Printing it shows no password.
#[derive(Clone)]
pub(crate) struct Address {
    info: ConnectionInfo,
    /// What the URL gives for each of [`TLS_FILES`].
    tls_files: [Option<PathBuf>; 3],
}

/// One connection. It never reconnects, because that would lose `WATCH` and tracking without a word.
#[derive(Clone)]
pub(super) struct Link(MultiplexedConnection);

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        let url = url.trim();
        let url = if url.starts_with('/') { format!("redis+unix://{url}") } else { url.to_owned() };
        // The crate's own message may quote the URL.
        let unreadable = || {
            Error::session("the Redis URL cannot be read")
                .fix("give one such as redis://user:password@host:6379/0, with the password percent-encoded")
        };
        let url = redis::parse_redis_url(&url).ok_or_else(unreadable)?;
        // A bare `?` or `#` in a password would make its first part the port.
        let tail = &url[url::Position::AfterPath..];
        if url.has_host() && url.password().is_none() && tail.contains('@') {
            return Err(unreadable());
        }
        let tls_files =
            TLS_FILES.map(|name| url.query_pairs().find(|pair| pair.0 == name).map(|pair| (*pair.1).into()));
        let info = url.into_connection_info().map_err(|_| unreadable())?;
        match (&tls_files, info.addr()) {
            (_, ConnectionAddr::TcpTls { insecure: true, .. }) => {
                return Err(Error::session("the Redis URL ends in #insecure, and walcache always verifies the server")
                    .fix("end it in ?sslrootcert=<the CA's file>"));
            }
            ([_, Some(_), None] | [_, None, Some(_)], _) => {
                return Err(Error::session("the Redis URL has one of sslcert and sslkey").fix("give both"));
            }
            ([None, None, None], _) | (_, ConnectionAddr::TcpTls { .. }) => {}
            _ => {
                return Err(
                    Error::session("the Redis URL names certificates and no TLS").fix("start it with rediss://")
                );
            }
        }
        let settings = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3).set_skip_set_lib_name();
        let info = info.set_redis_settings(settings).set_tcp_settings(TcpSettings::default().set_nodelay(true));
        Ok(Self { info, tls_files })
    }

    pub fn database(&self) -> i64 {
        self.info.redis_settings().db()
    }

    pub(super) fn user(&self) -> &str {
        self.info.redis_settings().username().unwrap_or("default")
    }

    /// Reads the TLS files anew, so that a renewed certificate needs no restart.
    fn client(&self) -> Result<redis::Client> {
        if !matches!(self.info.addr(), ConnectionAddr::TcpTls { .. }) {
            return Ok(redis::Client::open(self.info.clone())?);
        }
        // The crate takes the process's provider. One that an embedding program has installed stays.
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange, and is much lighter to build")]
        let _already_installed = rustls::crypto::ring::default_provider().install_default();
        let [root_cert, certificate, key] = std::array::from_fn(|index| {
            let Some(path) = &self.tls_files[index] else { return Ok(None) };
            std::fs::read(path).map(Some).map_err(|cause| {
                Error::session(format_args!("cannot use {}: {cause}", path.display()))
                    .fix(format_args!("point {} in the Redis URL at a readable PEM file", TLS_FILES[index]))
            })
        });
        let client_tls =
            certificate?.zip(key?).map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
        Ok(redis::Client::build_with_tls(self.info.clone(), TlsCertificates { client_tls, root_cert: root_cert? })?)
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
        let connected = self.client()?.get_multiplexed_async_connection_with_config(&config).await;
        connected.map(Link).map_err(|error| self.explain(error))
    }

    fn explain(&self, error: redis::RedisError) -> Error {
        let denied = matches!(error.code(), Some("NOAUTH" | "WRONGPASS" | "NOPERM"))
            || error.kind() == redis::ErrorKind::AuthenticationFailed;
        let (text, is_tls) = (error.to_string(), matches!(self.info.addr(), ConnectionAddr::TcpTls { .. }));
        let fix = match () {
            () if denied => "put the right user and password in REDIS_URL, as in redis://user:password@host",
            () if text.contains("not valid for name") => "connect by a host name that the server's certificate lists",
            () if text.contains("peer certificate") => "add ?sslrootcert=<the CA's file> to REDIS_URL",
            () if is_tls && !error.is_connection_refusal() => {
                "check that the port serves TLS; if it asks for a client certificate, add sslcert and sslkey to REDIS_URL"
            }
            () if error.is_connection_refusal() => "start Redis 6.2 or later there, or correct REDIS_URL",
            () => "start Redis 6.2 or later there, or correct REDIS_URL; a port that serves TLS needs rediss://",
        };
        // Redis quotes the arguments of a command that it does not know, and the password is among them.
        let error =
            if text.contains("unknown command") { Error::session("it does not know HELLO") } else { error.into() };
        error.context(format_args!("cannot connect to Redis at {self}")).fix(fix)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info.addr().fmt(f)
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
