//! A connected socket, encrypted or not, that tokio-postgres can borrow.
//!
//! tokio-postgres cannot ask for a replication connection, and never gives a socket back. But it knows every way to
//! log in, which should not be written twice. So we send the start-up message and lend it a [`Link`] that discards
//! its own; it then answers the server as usual.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::BytesMut;
use parking_lot::Mutex;
use postgres_protocol::message::frontend;
use socket2::TcpKeepalive;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream};

use super::refusal;
use crate::postgres::socket::{Socket, Valve};
use crate::postgres::tls::{self, SslMode, Tls};
use crate::{Error, Result};

/// Notices a vanished server within half a minute, also during a long query.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5)).with_retries(3);

/// One place where a server may listen.
#[derive(Clone)]
pub(super) enum Address {
    /// With the name that its certificate should bear.
    Tcp(SocketAddr, String),
    Unix(PathBuf),
}

impl Address {
    async fn dial(&self) -> io::Result<Socket> {
        Ok(Socket::new(match self {
            Self::Unix(path) => UnixStream::connect(path).await?.into_std()?.into(),
            Self::Tcp(address, _) => {
                let socket = socket2::Socket::from(TcpStream::connect(address).await?.into_std()?);
                socket.set_tcp_nodelay(true)?;
                socket.set_tcp_keepalive(&KEEPALIVE)?;
                socket
            }
        }))
    }
}

trait Wire: TlsStream + Send + Unpin {}
impl<T: TlsStream + Send + Unpin> Wire for T {}

impl TlsStream for Socket {
    fn channel_binding(&self) -> ChannelBinding {
        ChannelBinding::none()
    }
}

/// A handle on the connection. Only one clone is in use at a time.
#[derive(Clone)]
pub(in crate::postgres) struct Link {
    wire: Arc<Mutex<dyn Wire>>,
    pub valve: Valve,
    pub(super) encrypted: bool,
    /// Discards what is written before the next flush.
    muted: bool,
}

impl Link {
    /// Connects. With `tls` it asks for encryption, and goes on without only if the mode allows that.
    pub(super) async fn open(address: &Address, tls: Option<&Tls>) -> Result<Self> {
        let mut socket = address.dial().await.map_err(refusal::unreachable)?;
        let valve = socket.valve();
        if let (Address::Tcp(_, name), Some(tls)) = (address, tls) {
            if offers_tls(&mut socket).await.map_err(refusal::unreachable)? {
                let Ok(connector) = MakeTlsConnect::<Socket>::make_tls_connect(&mut tls.connector()?, name);
                let stream = connector.connect(socket).await.map_err(|error| tls::failure(&error))?;
                return Ok(Self { wire: Arc::new(Mutex::new(stream)), valve, encrypted: true, muted: false });
            }
            if tls.mode >= SslMode::Require {
                return Err(Error::session("the server does not offer TLS, which sslmode demands")
                    .fix("set ssl = on in postgresql.conf, or use sslmode=prefer"));
            }
        }
        Ok(Self { wire: Arc::new(Mutex::new(socket)), valve, encrypted: false, muted: false })
    }

    /// Sends our start-up message, and gives the handle on which tokio-postgres is to log in.
    pub(super) async fn start_up(&mut self, parameters: &[(&str, &str)]) -> io::Result<Self> {
        let mut message = BytesMut::new();
        frontend::startup_message(parameters.iter().copied(), &mut message)?;
        self.write_all(&message).await?;
        self.flush().await?;
        Ok(Self { muted: true, ..self.clone() })
    }
}

async fn offers_tls(socket: &mut Socket) -> io::Result<bool> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match socket.read_u8().await? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        _ => Err(io::Error::other("what answers there does not speak as Postgres does")),
    }
}

impl AsyncRead for Link {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.wire.lock()).poll_read(cx, buf)
    }
}

impl AsyncWrite for Link {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.muted { Poll::Ready(Ok(bytes.len())) } else { Pin::new(&mut *self.wire.lock()).poll_write(cx, bytes) }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.muted = false;
        Pin::new(&mut *self.wire.lock()).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.wire.lock()).poll_shutdown(cx)
    }
}

impl TlsStream for Link {
    fn channel_binding(&self) -> ChannelBinding {
        self.wire.lock().channel_binding()
    }
}

/// Stands in for tokio-postgres's TLS step, which a [`Link`] has behind it, and lets it see the channel binding.
pub(super) struct Negotiated;

impl TlsConnect<Link> for Negotiated {
    type Stream = Link;
    type Error = Infallible;
    type Future = Ready<Result<Link, Infallible>>;

    fn connect(self, link: Link) -> Self::Future {
        ready(Ok(link))
    }
}
