//! The replication connection. Frames are borrowed from its read buffer, with no copy or allocation for each.

mod inbox;
mod pacer;
mod transcoder;

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use pgwire_replication::Lsn;
use pgwire_replication::protocol::framing::{read_backend_message, write_query};
use pgwire_replication::protocol::unix_to_pg_timestamp;
use postgres_protocol::escape::escape_identifier;
use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_postgres::SimpleQueryMessage;

pub(crate) use self::inbox::Frame;
use self::inbox::{GULP, Inbox, server_error};
use self::pacer::{NEAR, Pacer, WINDOW};
use self::transcoder::Transcoder;
use super::handshake::{self, Link, Purpose, Session};
use super::server::Version;
use super::target::Target;
use crate::{Error, Result};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// Which history a server is on, and how far it has come.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub system_id: String,
    pub timeline: u32,
}

impl Identity {
    /// Reads the answer to `IDENTIFY_SYSTEM`.
    pub(super) fn read(answer: &[SimpleQueryMessage]) -> Result<Self> {
        let identity = answer.iter().find_map(|message| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            let column = |index: usize| row.try_get(index).ok().flatten();
            Some(Self { system_id: column(0)?.to_owned(), timeline: column(1)?.parse().ok()? })
        });
        identity.ok_or_else(|| Error::session("Postgres gave no usable answer to IDENTIFY_SYSTEM"))
    }
}

/// What the server awaits after a command.
pub(super) enum Awaits {
    Command,
    /// It is streaming.
    Reports,
}

/// Who turns the database's text into UTF-8.
enum Conversion {
    Postgres,
    /// `SQL_ASCII` has no conversion. Postgres would only check the text, and end the stream at a byte that fails.
    Nobody,
    Ours(Box<Transcoder>),
}

/// A logical replication stream.
pub(crate) struct Stream {
    link: Link,
    pub(super) version: Version,
    inbox: Inbox,
    conversion: Conversion,
    /// Reports not yet written, so that an interrupted one is finished and not torn.
    outbox: BytesMut,
    /// A Unix socket has none: it holds too few messages to be left alone for a pause.
    pacer: Option<Pacer>,
    /// The last read left bytes behind, so the next would not wait and give other tasks their turn.
    must_yield: bool,
    silence: Duration,
}

impl Stream {
    pub(crate) async fn connect(target: &Target, application_name: &str) -> Result<(Self, Identity)> {
        let purpose = Purpose { application_name, settings: &[("wal_sender_timeout", "60s")], replication: true };
        let mut session = match Box::pin(handshake::open(target, &purpose)).await {
            Ok(session) => session,
            Err(error) => return Err(handshake::refusal::explain_replication(error, target).await),
        };
        let identity = within(COMMAND_TIMEOUT, session.ask("IDENTIFY_SYSTEM")).await;
        let identity = Identity::read(&identity.map_err(handshake::refusal::not_a_walsender)?)?;
        let conversion = within(COMMAND_TIMEOUT, choose_conversion(&mut session)).await?;
        let pacer = within(COMMAND_TIMEOUT, choose_pacer(&mut session)).await?;
        let Session { link, version, .. } = session;
        let stream = Self {
            link,
            version,
            inbox: Inbox::default(),
            conversion,
            outbox: BytesMut::new(),
            pacer,
            must_yield: false,
            silence: Duration::ZERO,
        };
        Ok((stream, identity))
    }

    /// Starts streaming. After a refusal, such as for a slot that is still in use, it may be called again.
    pub(crate) async fn start(&mut self, slot: &str, publication: &str, from: Lsn) -> Result<()> {
        // The command would have to be in the database's encoding too.
        if matches!(self.conversion, Conversion::Ours(_)) && !publication.is_ascii() {
            self.conversion = Conversion::Postgres;
        }
        if !matches!(self.conversion, Conversion::Postgres) {
            // With this, Postgres sends the bytes as they are, whatever the database's encoding.
            within(COMMAND_TIMEOUT, self.command("SET client_encoding = 'SQL_ASCII'")).await?;
        }
        // The replication grammar has no `E''` strings, so `escape_literal` will not do.
        let (slot, publication) = (escape_identifier(slot), escape_identifier(publication).replace('\'', "''"));
        let command = format!(
            "START_REPLICATION SLOT {slot} LOGICAL {from} \
             (proto_version '1', publication_names '{publication}', messages 'true')"
        );
        match within(COMMAND_TIMEOUT, self.command(&command)).await? {
            Awaits::Reports => Ok(()),
            Awaits::Command => Err(lost("it did not start")),
        }
    }

    /// Runs SQL or a replication command, before the stream has started, and passes over its rows.
    pub(super) async fn command(&mut self, text: &str) -> Result<Awaits> {
        write_query(&mut self.link, text).await.map_err(lost)?;
        let mut refusal = None;
        loop {
            match read_backend_message(&mut self.link).await {
                Ok(message) if message.is_copy_both_response() => return Ok(Awaits::Reports),
                Ok(message) if message.is_ready_for_query() => return refusal.map_or(Ok(Awaits::Command), Err),
                Ok(message) if message.is_error() => refusal = Some(server_error(&message.payload)),
                Ok(_) => {}
                Err(error) => return Err(refusal.unwrap_or_else(|| lost(error))),
            }
        }
    }

    /// Waits until `next` has a frame. Cancel-safe. The stream's end is reported after the frames before it, less
    /// those of an unfinished transaction that was being held back.
    pub(crate) async fn fill(&mut self) -> Result<()> {
        while !self.inbox.release()? {
            let due = self.pacer.as_ref().and_then(|pacer| pacer.due);
            match due.filter(|&due| due > Instant::now()) {
                Some(due) => sleep_until(due).await,
                None if std::mem::take(&mut self.must_yield) => tokio::task::yield_now().await,
                None => {}
            }
            self.inbox.make_room();
            self.link.valve.set_on_timer(due.is_some());
            let bytes = Wait { since: Instant::now(), stream: self }.for_bytes(due.is_some()).await;
            self.must_yield = bytes >= GULP;
            if bytes > 0 {
                self.silence = Duration::ZERO;
            }
            match (&mut self.pacer, self.inbox.take_backlog(bytes)) {
                (Some(pacer), _) if bytes == 0 => pacer.on_nothing(Instant::now()),
                (Some(pacer), Some(gulp)) => pacer.on_backlog(gulp, Instant::now()),
                (Some(pacer), None) => pacer.on_news(),
                (None, _) => {}
            }
        }
        Ok(())
    }

    /// The next frame. They run out between transactions, unless one is too large to hold back.
    pub(crate) fn next(&mut self) -> Option<Frame<'_>> {
        match (self.inbox.next(), &mut self.conversion) {
            (Some(Frame::Data(message)), Conversion::Ours(transcoder)) => {
                Some(Frame::Data(transcoder.convert(message)))
            }
            (frame, _) => frame,
        }
    }

    /// Has [`Self::next`] give its last frame again.
    pub(crate) fn put_back(&mut self) {
        self.inbox.put_back();
    }

    /// Moves the slot to `confirmed`, and with `ping` asks for a keepalive.
    ///
    /// A second update follows that has no flush position. Postgres does not choose such a standby as a synchronous
    /// one, and at shutdown it then waits only for `received`.
    pub(crate) async fn report(&mut self, confirmed: Lsn, received: Lsn, ping: bool) -> Result<()> {
        let now = unix_to_pg_timestamp(jiff::Timestamp::now().as_microsecond());
        for (written, flushed, reply) in [(confirmed, confirmed, false), (received, Lsn::ZERO, ping)] {
            self.outbox.put_slice(b"d\0\0\0\x26r");
            for position in [written, flushed, flushed] {
                self.outbox.put_u64(position.0);
            }
            self.outbox.put_i64(now);
            self.outbox.put_u8(reply.into());
        }
        within(REPORT_TIMEOUT, async {
            self.link.write_all_buf(&mut self.outbox).await.map_err(lost)?;
            self.link.flush().await.map_err(lost)
        })
        .await
    }

    /// How long `fill` has wanted bytes without getting any. Time outside `fill` does not count.
    pub(crate) fn silence(&self) -> Duration {
        self.silence
    }

    /// Reads what the socket has, up to a gulp. TLS gives it a few records at a time. Says how many bytes that was.
    fn poll_gulp(&mut self, cx: &mut Context<'_>, is_on_timer: bool) -> Poll<usize> {
        let mut total = 0;
        while total < GULP && !self.inbox.has_ended() {
            let mut room = ReadBuf::new(self.inbox.room());
            match Pin::new(&mut self.link).poll_read(cx, &mut room).map_ok(|()| room.filled().len()) {
                Poll::Pending if total == 0 && !is_on_timer => return Poll::Pending,
                Poll::Pending => break,
                Poll::Ready(Err(error)) => self.inbox.end(lost(error)),
                Poll::Ready(Ok(0)) => self.inbox.end(lost("it was closed")),
                Poll::Ready(Ok(count)) => {
                    total += count;
                    self.inbox.received(count);
                }
            }
        }
        Poll::Ready(total)
    }
}

/// Adds its lifetime to the silence, also when `fill` is cancelled.
struct Wait<'a> {
    since: Instant,
    stream: &'a mut Stream,
}

impl Wait<'_> {
    async fn for_bytes(self, is_on_timer: bool) -> usize {
        poll_fn(|cx| self.stream.poll_gulp(cx, is_on_timer)).await
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.stream.silence += self.since.elapsed();
    }
}

async fn choose_pacer(session: &mut Session) -> Result<Option<Pacer>> {
    if !session.route.is_tcp() {
        return Ok(None);
    }
    // A busy machine makes some round trips slow, so one quick one is enough.
    for _ in 0..5 {
        let started = Instant::now();
        session.ask("").await?;
        if started.elapsed() < NEAR {
            return Ok(Some(Pacer::new(session.link.valve.fix_window(WINDOW).is_ok(), started)));
        }
    }
    Ok(Some(Pacer::new(false, Instant::now())))
}

async fn choose_conversion(session: &mut Session) -> Result<Conversion> {
    Ok(match session.encoding.as_str() {
        "UTF8" => Conversion::Postgres,
        "SQL_ASCII" => Conversion::Nobody,
        _ => match Transcoder::load(session).await {
            Ok(Some(transcoder)) => Conversion::Ours(Box::new(transcoder)),
            Ok(None) => Conversion::Postgres,
            // PL/pgSQL was dropped, or the role may not use it.
            Err(error) if error.is("42704") || error.is("42501") => {
                tracing::warn!(%error, "without PL/pgSQL, a character that has no equivalent in UTF-8 costs a new slot");
                Conversion::Postgres
            }
            Err(error) => return Err(error),
        },
    })
}

async fn within<T>(limit: Duration, step: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, step).await.map_err(|_| lost(format_args!("no answer within {} s", limit.as_secs())))?
}

fn lost(cause: impl std::fmt::Display) -> Error {
    Error::session(format_args!("the replication connection to Postgres failed: {cause}"))
}
