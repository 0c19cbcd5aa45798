//! A socket that can be taken off the runtime, and read on a timer.
//!
//! A socket that is registered with the runtime wakes the thread for each packet, whether or not a task waits for it, and
//! on one machine the sender pays for that. This sits beneath TLS.

use std::io::{self, ErrorKind::WouldBlock, Read, Write};
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The most of a caller's uninitialized buffer that is zeroed for one read.
const MAX_ZEROED: usize = 64 << 10;

/// Controls a [`Socket`] from above the layers that own it.
#[derive(Clone)]
pub(super) struct Valve {
    socket: Arc<socket2::Socket>,
    is_on_timer: Arc<AtomicBool>,
}

impl Valve {
    /// While this is set, a read that finds nothing is not woken. The reader must come back by itself.
    pub fn set_on_timer(&self, is_on_timer: bool) {
        self.is_on_timer.store(is_on_timer, Relaxed);
    }

    /// Keeps the kernel from growing the receive buffer. That cannot be undone.
    pub fn fix_window(&self, bytes: usize) -> io::Result<()> {
        self.socket.set_recv_buffer_size(bytes)
    }

    pub fn close(&self) {
        // It fails only when the peer has gone already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

pub(super) struct Socket {
    valve: Valve,
    /// The registration with the runtime, made when there is something to wait for.
    watch: Option<AsyncFd<Arc<socket2::Socket>>>,
}

impl Socket {
    /// Takes a connected, non-blocking socket.
    pub fn new(socket: socket2::Socket) -> Self {
        Self { valve: Valve { socket: Arc::new(socket), is_on_timer: Arc::default() }, watch: None }
    }

    pub fn valve(&self) -> Valve {
        self.valve.clone()
    }

    fn watch(&mut self) -> io::Result<&AsyncFd<Arc<socket2::Socket>>> {
        #[allow(deprecated, reason = "its successor is `unsafe`, for the case of a descriptor that is not owned")]
        let watch = self.watch.take().map_or_else(|| AsyncFd::new(self.valve.socket.clone()), Ok)?;
        Ok(self.watch.insert(watch))
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>, room: &mut [u8]) -> Poll<io::Result<usize>> {
        if self.valve.is_on_timer.load(Relaxed) {
            self.watch = None;
            return match (&*self.valve.socket).read(room) {
                Err(error) if error.kind() == WouldBlock => Poll::Pending,
                read => Poll::Ready(read),
            };
        }
        loop {
            let mut readable = ready!(self.watch()?.poll_read_ready(cx))?;
            if let Ok(read) = readable.try_io(|socket| (&**socket.get_ref()).read(room)) {
                // A short read took everything, which spares the call that would be told so.
                if read.as_ref().is_ok_and(|count| (1..room.len()).contains(count)) {
                    readable.clear_ready();
                }
                return Poll::Ready(read);
            }
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let initialized = buf.initialized().len() - buf.filled().len();
        let room = buf.initialize_unfilled_to(initialized.max(MAX_ZEROED).min(buf.remaining()));
        let count = ready!(self.poll_receive(cx, room))?;
        buf.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            match (&*self.valve.socket).write(bytes) {
                Err(error) if error.kind() == WouldBlock => ready!(self.watch()?.poll_write_ready(cx))?.clear_ready(),
                written => return Poll::Ready(written),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.valve.socket.shutdown(Shutdown::Write))
    }
}
