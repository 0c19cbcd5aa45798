//! A loopback TCP proxy in front of a test's own server, for network faults.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use super::Port;

pub struct Proxy {
    port: Port,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    links: Mutex<Vec<Arc<Link>>>,
    refusing: AtomicBool,
    delay_ms: AtomicU64,
    /// The next request that holds all of these loses its reply.
    doomed: Mutex<Option<Vec<String>>>,
    dropped: AtomicBool,
}

struct Link {
    client: TcpStream,
    server: TcpStream,
    /// Nothing passes any more, not even the closing of either end.
    silent: AtomicBool,
    /// It is cut as soon as the server replies.
    doomed: AtomicBool,
}

impl Proxy {
    pub fn to(server_port: u16) -> Self {
        let (port, shared) = (Port::reserve(), Arc::<Shared>::default());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.number)).unwrap();
        let proxy = Self { port, shared: shared.clone() };
        std::thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !shared.dropped.load(SeqCst)).flatten() {
                // A failure closes the client's connection, which is how it learns that the server is down.
                let _ = shared.open(client, server_port);
            }
        });
        proxy
    }

    pub fn port(&self) -> u16 {
        self.port.number
    }

    pub fn redis_url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port())
    }

    pub fn postgres_url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port())
    }

    /// Closes every connection, and new ones too until [`Self::mend`].
    pub fn cut(&self) {
        let mut links = self.shared.links.lock();
        self.shared.refusing.store(true, SeqCst);
        links.drain(..).for_each(|link| link.close());
    }

    /// Today's connections fall silent for good, and neither end is told. New ones work.
    pub fn half_open(&self) {
        self.shared.links.lock().iter().for_each(|link| link.silent.store(true, SeqCst));
    }

    /// Holds up each 16 KiB, or less, in each direction, until [`Self::mend`].
    pub fn slow_down(&self, delay: Duration) {
        self.shared.delay_ms.store(delay.as_millis() as u64, SeqCst);
    }

    pub fn mend(&self) {
        self.shared.refusing.store(false, SeqCst);
        self.shared.delay_ms.store(0, SeqCst);
    }

    /// Delivers the next request that holds all of `words`, and cuts its connection in place of the reply.
    pub fn lose_reply_to(&self, words: &[&str]) {
        *self.shared.doomed.lock() = Some(words.iter().map(ToString::to_string).collect());
    }

    pub fn has_reply_to_lose(&self) -> bool {
        self.shared.doomed.lock().is_some()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.dropped.store(true, SeqCst);
        self.cut();
        // Wakes the listener.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port()));
    }
}

impl Shared {
    fn open(self: &Arc<Self>, client: TcpStream, server_port: u16) -> std::io::Result<()> {
        let mut links = self.links.lock();
        if self.refusing.load(SeqCst) {
            return Ok(());
        }
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let link = Arc::new(Link { client, server, silent: false.into(), doomed: false.into() });
        // Without the two threads of its own, a link is over.
        links.retain(|link| Arc::strong_count(link) > 1);
        links.push(link.clone());
        for is_request in [true, false] {
            let (shared, link) = (self.clone(), link.clone());
            std::thread::spawn(move || shared.carry(&link, is_request));
        }
        Ok(())
    }

    fn carry(&self, link: &Link, is_request: bool) {
        let (mut from, mut to) = if is_request { (&link.client, &link.server) } else { (&link.server, &link.client) };
        let mut buffer = [0; 16 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let bytes = &buffer[..length];
            std::thread::sleep(Duration::from_millis(self.delay_ms.load(SeqCst)));
            if link.silent.load(SeqCst) {
                continue;
            }
            let matches = |words: &mut Vec<String>| {
                is_request && words.iter().all(|word| memchr::memmem::find(bytes, word.as_bytes()).is_some())
            };
            if self.doomed.lock().take_if(matches).is_some() {
                link.doomed.store(true, SeqCst);
            }
            if !is_request && link.doomed.load(SeqCst) || to.write_all(bytes).is_err() {
                break;
            }
        }
        if !link.silent.load(SeqCst) {
            link.close();
        }
    }
}

impl Link {
    fn close(&self) {
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}
