//! A socket that can be read in gulps.
//!
//! The walsender sends each message on its own, and pays in the kernel for waking the reader each time: an eager
//! reader more than halves its speed. Sleeping between reads is not enough, because a socket that is registered with
//! the runtime wakes the thread for each packet whether or not a task waits for it. So under backlog the socket is
//! taken off the runtime and read on a timer. This sits beneath TLS, where a short read means a drained socket.

use std::io::{self, ErrorKind::WouldBlock, Read, Write};
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::Socket;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

/// The runtime's timer rounds this up to about 1 ms. Asking for 1 ms would give 2.
const PAUSE: Duration = Duration::from_micros(200);

/// The most of a caller's uninitialized buffer that is zeroed for one read.
const MAX_ZEROED: usize = 64 << 10;

/// Controls a [`Paced`] socket from above the layers that own it.
#[derive(Clone)]
pub(super) struct Valve {
    socket: Arc<Socket>,
    backlog: Arc<AtomicBool>,
}

impl Valve {
    pub fn set_backlog(&self, backlog: bool) {
        self.backlog.store(backlog, Relaxed);
    }

    pub fn close(&self) {
        // It fails only when the peer has gone already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

pub(super) struct Paced {
    valve: Valve,
    /// The registration with the runtime, made when there is something to wait for.
    watch: Option<AsyncFd<Arc<Socket>>>,
    last_read: LastRead,
    pause: Pin<Box<Sleep>>,
}

#[derive(Clone, Copy)]
enum LastRead {
    /// More is probably waiting.
    Full,
    Drained(Instant),
    /// The sender is idle, so only a wake-up will do.
    Empty,
}

impl Paced {
    /// Takes a connected, non-blocking socket.
    pub fn new(socket: Socket) -> Self {
        let valve = Valve { socket: Arc::new(socket), backlog: Arc::default() };
        Self { valve, watch: None, last_read: LastRead::Empty, pause: Box::pin(sleep(PAUSE)) }
    }

    pub fn valve(&self) -> Valve {
        self.valve.clone()
    }

    fn watch(&mut self) -> io::Result<&AsyncFd<Arc<Socket>>> {
        #[allow(deprecated, reason = "its successor is `unsafe`, for the case of a descriptor that is not owned")]
        let watch = self.watch.take().map_or_else(|| AsyncFd::new(self.valve.socket.clone()), Ok)?;
        Ok(self.watch.insert(watch))
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>, room: &mut [u8]) -> Poll<io::Result<usize>> {
        if self.valve.backlog.load(Relaxed) && !matches!(self.last_read, LastRead::Empty) {
            self.watch = None;
            if let LastRead::Drained(at) = self.last_read {
                if self.pause.deadline() != at + PAUSE {
                    self.pause.as_mut().reset(at + PAUSE);
                }
                ready!(self.pause.as_mut().poll(cx));
            }
            match (&*self.valve.socket).read(room) {
                Err(error) if error.kind() == WouldBlock => {
                    if let LastRead::Full = self.last_read {
                        self.last_read = LastRead::Drained(Instant::now());
                        return self.poll_receive(cx, room);
                    }
                    self.last_read = LastRead::Empty;
                }
                read => return Poll::Ready(read),
            }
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

impl AsyncRead for Paced {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let initialized = buf.initialized().len() - buf.filled().len();
        let room = buf.initialize_unfilled_to(initialized.max(MAX_ZEROED).min(buf.remaining()));
        let count = ready!(self.poll_receive(cx, room))?;
        self.last_read = if count == room.len() { LastRead::Full } else { LastRead::Drained(Instant::now()) };
        buf.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Paced {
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
