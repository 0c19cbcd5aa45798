//! Where Redis is, and how to log in there.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, ClientTlsConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, ProtocolVersion,
    RedisConnectionInfo, TlsCertificates,
};

use super::link::{Node, PATIENCE};
use super::topology::OnPush;
use crate::error::{Error, Result};

/// The parameters of a `rediss://` URL, named as libpq names them.
const TLS_FILES: [&str; 3] = ["sslrootcert", "sslcert", "sslkey"];

/// Where Redis is. Printing it shows no password.
#[derive(Clone)]
pub(crate) struct Address {
    pub(in crate::store) info: ConnectionInfo,
    pub(in crate::store) sentinels: Option<Sentinels>,
    /// The nodes of a cluster, as last seen.
    pub(in crate::store) known_nodes: Arc<Mutex<Vec<ConnectionAddr>>>,
    /// On a cluster, the node that has this key is the one that counts.
    pub state_key: String,
    /// What the URL gives for each of [`TLS_FILES`].
    tls_files: [Option<PathBuf>; 3],
}

#[derive(Clone)]
pub(crate) struct Sentinels {
    pub hosts: Vec<ConnectionAddr>,
    /// Of the primary.
    pub name: String,
    pub login: RedisConnectionInfo,
}

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        let Some((scheme, rest)) = url.trim().split_once("+sentinel://") else { return Self::parse_plain(url) };
        let unreadable = || {
            Error::session("the Sentinel URL cannot be read")
                .fix("give one such as redis+sentinel://host:26379,other:26379/name")
        };
        let (authority, path) = rest.split_once('/').ok_or_else(unreadable)?;
        let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let (name, database) = path.split_once('/').unwrap_or((path, "0"));
        let each = hosts.split(',').map(str::trim).map(|host| {
            let has_port = host.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
            Self::parse_plain(&format!(
                "{scheme}://{login}{host}{}/{database}?{query}",
                if has_port { "" } else { ":26379" }
            ))
        });
        let mut each = each.collect::<Result<Vec<_>>>()?;
        let hosts = each.iter().map(|address| address.info.addr().clone()).collect();
        let mut login = RedisConnectionInfo::default().set_protocol(ProtocolVersion::RESP3).set_skip_set_lib_name();
        for (parameter, value) in url::form_urlencoded::parse(query.as_bytes()) {
            login = match &*parameter {
                "sentinel_username" => login.set_username(value),
                "sentinel_password" => login.set_password(value),
                _ => login,
            };
        }
        let name =
            Some(name.to_owned()).filter(|name| !name.is_empty() && !name.contains('@')).ok_or_else(unreadable)?;
        Ok(Self { sentinels: Some(Sentinels { hosts, name, login }), ..each.swap_remove(0) })
    }

    fn parse_plain(url: &str) -> Result<Self> {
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
        Ok(Self { info, tls_files, sentinels: None, known_nodes: Arc::default(), state_key: String::new() })
    }

    pub fn database(&self) -> i64 {
        self.info.redis_settings().db()
    }

    pub(in crate::store) fn user(&self) -> &str {
        self.info.redis_settings().username().unwrap_or("default")
    }

    /// Another server of the same deployment.
    pub(in crate::store) fn at(&self, host: &str, port: u16) -> ConnectionAddr {
        match self.info.addr() {
            ConnectionAddr::TcpTls { .. } => {
                ConnectionAddr::TcpTls { host: host.into(), port, insecure: false, tls_params: None }
            }
            _ => ConnectionAddr::Tcp(host.into(), port),
        }
    }

    /// Reads the TLS files anew, so that a renewed certificate needs no restart.
    fn client(&self, info: ConnectionInfo) -> Result<redis::Client> {
        if !matches!(self.info.addr(), ConnectionAddr::TcpTls { .. }) {
            return Ok(redis::Client::open(info)?);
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
        Ok(redis::Client::build_with_tls(info, TlsCertificates { client_tls, root_cert: root_cert? })?)
    }

    pub(in crate::store) async fn open(&self, info: ConnectionInfo, on_push: OnPush) -> Result<Node> {
        let server = info.addr().clone();
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE))
            .set_push_sender(move |push| {
                on_push(push);
                Ok::<_, ()>(())
            });
        let connected = self.client(info)?.get_multiplexed_async_connection_with_config(&config).await;
        connected.map(Node).map_err(|error| self.explain(error, &server))
    }

    fn explain(&self, error: redis::RedisError, server: &ConnectionAddr) -> Error {
        let denied = matches!(error.code(), Some("NOAUTH" | "WRONGPASS" | "NOPERM"))
            || error.kind() == redis::ErrorKind::AuthenticationFailed;
        let (text, is_tls) = (error.to_string(), matches!(self.info.addr(), ConnectionAddr::TcpTls { .. }));
        let is_sentinel = self.sentinels.as_ref().is_some_and(|sentinels| sentinels.hosts.contains(server));
        let fix = match () {
            () if denied && is_sentinel => {
                "give the sentinels' own login in REDIS_URL, as ?sentinel_password=... and, if they have users, &sentinel_username=..."
            }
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
        error.context(format_args!("cannot connect to Redis at {server}")).fix(fix)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.sentinels {
            Some(sentinels) => write!(f, "{}, as named by the sentinel at {}", sentinels.name, self.info.addr()),
            None => self.info.addr().fmt(f),
        }
    }
}
