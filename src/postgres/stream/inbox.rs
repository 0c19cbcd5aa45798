//! The read buffer of the replication stream: bytes in, borrowed frames out.
//!
//! The socket cuts the stream anywhere, and a batch may only be cut between transactions. So frames are released up
//! to the last boundary, and a transaction is seen whole unless it is too large to hold back.
//!
//! Positions in the buffer keep the order `taken <= released <= scanned <= filled`.

use std::time::Duration;

use pgwire_replication::Lsn;
use pgwire_replication::protocol::ErrorFields;
use pgwire_replication::protocol::framing::MAX_MESSAGE_SIZE;

use super::pacer::Gulp;
use crate::{Error, Result};

/// An unfinished transaction is held back up to this size.
const MAX_HELD: usize = 256 << 10;
/// The room that is offered to a read.
pub(super) const GULP: usize = 256 << 10;
/// A message's tag and length.
const HEADER: usize = 5;

/// A frame sent this long after its commit is late, and a sender silent for this long was idle.
const LATE_MICROS: i64 = 5_000;
/// So many late frames in a row are a backlog. A few prove nothing: a slow disk makes every commit late.
const BACKLOG_FRAMES: usize = 64;
/// A sender that takes longer over a frame has been waiting, perhaps for us.
const MAX_BUSY_MICROS: i64 = 200;

/// One message of the stream.
#[derive(Debug, PartialEq)]
pub(crate) enum Frame<'a> {
    /// One pgoutput message.
    Data(&'a [u8]),
    /// The server has sent all that it has up to `wal_end`. It may ask for a report.
    KeepAlive { wal_end: Lsn, reply: bool },
}

#[derive(Default)]
pub(super) struct Inbox {
    bytes: Vec<u8>,
    taken: usize,
    /// The length of the last message that was taken.
    last_taken: usize,
    released: usize,
    scanned: usize,
    filled: usize,
    /// The end of the last frame that left no transaction open.
    boundary: usize,
    last_frame_end: usize,
    open: Option<Transaction>,
    /// When the last data was sent. Like commit times it is on the server's clock, so ours may be wrong.
    sent_at: i64,
    late_frames: usize,
    /// See [`Gulp`].
    busy_micros: i64,
    lateness_micros: i64,
    /// Why nothing more will come.
    ended: Option<Error>,
}

struct Transaction {
    committed_at: i64,
    partly_released: bool,
}

impl Inbox {
    pub fn next(&mut self) -> Option<Frame<'_>> {
        loop {
            let (tag, body) = message(&self.bytes[self.taken..self.released])?;
            self.last_taken = HEADER + body.len();
            self.taken += self.last_taken;
            if tag == b'd' {
                return frame(body).map(|(frame, _)| frame);
            }
        }
    }

    /// Call it right after `next`.
    pub fn put_back(&mut self) {
        self.taken -= std::mem::take(&mut self.last_taken);
    }

    /// Releases what may be seen, and says whether `next` has a frame. Fails once the stream has ended and it has none.
    pub fn release(&mut self) -> Result<bool> {
        if self.boundary > self.taken {
            self.released = self.boundary;
        } else if let Some(open) = &mut self.open
            && (open.partly_released || self.scanned - self.taken > MAX_HELD)
        {
            open.partly_released = true;
            self.released = self.last_frame_end.max(self.taken);
        }
        match &self.ended {
            Some(error) if self.taken == self.released => Err(error.clone()),
            _ => Ok(self.taken < self.released),
        }
    }

    /// Moves what is left to the front, and sizes the buffer for a gulp or for the whole of a large message.
    pub fn make_room(&mut self) {
        let taken = std::mem::take(&mut self.taken);
        if taken > 0 {
            self.bytes.copy_within(taken..self.filled, 0);
            for position in
                [&mut self.released, &mut self.scanned, &mut self.filled, &mut self.boundary, &mut self.last_frame_end]
            {
                *position = position.saturating_sub(taken);
            }
        }
        let arriving = length(&self.bytes[self.scanned..self.filled]).map_or(0, |length| 1 + length);
        let needed = self.filled.max(self.scanned + arriving) + GULP;
        if self.bytes.len() < needed || self.bytes.len() > 4 * needed {
            self.bytes.resize(needed, 0);
            self.bytes.shrink_to(2 * needed);
        }
    }

    pub fn room(&mut self) -> &mut [u8] {
        &mut self.bytes[self.filled..]
    }

    /// Takes in `count` bytes that were written to `room`.
    pub fn received(&mut self, count: usize) {
        self.filled += count;
        if let Err(error) = self.scan() {
            self.end(error);
        }
    }

    pub fn end(&mut self, error: Error) {
        self.ended.get_or_insert(error);
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_some()
    }

    /// If the server is sending old changes as fast as it can, how it made the `bytes` that have come since the last call.
    pub fn take_backlog(&mut self, bytes: usize) -> Option<Gulp> {
        let [busy, lateness] = [std::mem::take(&mut self.busy_micros), self.lateness_micros]
            .map(|micros| Duration::from_micros(micros.unsigned_abs()));
        (self.late_frames >= BACKLOG_FRAMES).then_some(Gulp { bytes, busy, lateness })
    }

    fn scan(&mut self) -> Result<()> {
        let malformed = || Error::session("Postgres sent a malformed replication message");
        while let Some((tag, body)) = message(&self.bytes[self.scanned..self.filled]) {
            self.scanned += HEADER + body.len();
            let (frame, sent_at) = match tag {
                b'd' => frame(body).ok_or_else(malformed)?,
                // A notice, or a changed setting.
                b'N' | b'S' => continue,
                b'E' => return Err(server_error(body)),
                b'c' | b'C' => return Err(Error::session("Postgres ended the replication stream")),
                _ => return Err(malformed()),
            };
            if let Frame::Data(data) = frame {
                if let [b'B', begin @ ..] = data {
                    let committed_at = integer(begin, 8).ok_or_else(malformed)?;
                    self.open = Some(Transaction { committed_at, partly_released: false });
                }
                let gap = sent_at.saturating_sub(std::mem::replace(&mut self.sent_at, sent_at));
                self.lateness_micros = self.open.as_ref().map_or(0, |open| sent_at.saturating_sub(open.committed_at));
                let is_catching_up = self.lateness_micros > LATE_MICROS && gap <= LATE_MICROS;
                self.late_frames = if is_catching_up { self.late_frames.saturating_add(1) } else { 0 };
                self.busy_micros += gap.clamp(0, MAX_BUSY_MICROS);
                if let [b'C', ..] = data {
                    self.open = None;
                }
            }
            self.last_frame_end = self.scanned;
            if self.open.is_none() {
                self.boundary = self.scanned;
            }
        }
        match length(&self.bytes[self.scanned..self.filled]) {
            Some(length) if !(4..=MAX_MESSAGE_SIZE + 4).contains(&length) => Err(malformed()),
            _ => Ok(()),
        }
    }
}

/// The error in the body of an `ErrorResponse`.
pub(super) fn server_error(body: &[u8]) -> Error {
    let ErrorFields { code, message, detail, hint, .. } = ErrorFields::parse(body);
    let notes: String = [detail, hint].into_iter().flatten().map(|note| format!(" ({note})")).collect();
    Error::sqlstate(&code.unwrap_or_default(), message.unwrap_or_default() + &notes)
}

/// The declared length of the first message, which counts itself and not the tag.
fn length(bytes: &[u8]) -> Option<usize> {
    Some(u32::from_be_bytes(*bytes.get(1..)?.first_chunk()?) as usize)
}

/// The tag and body of the first message, if all of it is there.
fn message(bytes: &[u8]) -> Option<(u8, &[u8])> {
    Some((*bytes.first()?, bytes.get(HEADER..=length(bytes)?)?))
}

/// The frame in the body of a `CopyData`, and when it was sent.
fn frame(body: &[u8]) -> Option<(Frame<'_>, i64)> {
    match body.split_first()? {
        (b'w', rest) => Some((Frame::Data(rest.get(24..)?), integer(rest, 16)?)),
        (b'k', rest) => {
            let wal_end = Lsn(integer(rest, 0)?.cast_unsigned());
            Some((Frame::KeepAlive { wal_end, reply: *rest.get(16)? != 0 }, integer(rest, 8)?))
        }
        _ => None,
    }
}

fn integer(bytes: &[u8], at: usize) -> Option<i64> {
    Some(i64::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tagged(tag: u8, body: &[u8]) -> Vec<u8> {
        [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
    }

    /// A frame for each letter: `k` is a keepalive, `n` a notice, `L` a large row and the rest pgoutput's own tags.
    /// Every transaction commits at time 0.
    fn wire(letters: &str, sent_at: i64) -> Vec<u8> {
        let data = |letter, size| [&b"w"[..], &[0; 16], &sent_at.to_be_bytes(), &[letter], &vec![0; size]].concat();
        let message = |letter| match letter {
            b'k' => tagged(b'd', &[&b"k"[..], &[0; 17]].concat()),
            b'n' => tagged(b'N', b"\0"),
            b'L' => tagged(b'd', &data(letter, 8 * MAX_HELD)),
            _ => tagged(b'd', &data(letter, 20)),
        };
        letters.bytes().flat_map(message).collect()
    }

    fn feed(inbox: &mut Inbox, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            inbox.make_room();
            let count = std::io::Read::read(&mut bytes, inbox.room()).unwrap();
            inbox.received(count);
        }
    }

    fn take(inbox: &mut Inbox) -> String {
        let mut letters = String::new();
        let any = inbox.release().unwrap();
        while let Some(frame) = inbox.next() {
            letters.push(if let Frame::Data(data) = frame { data[0].into() } else { 'k' });
        }
        assert_eq!(any, !letters.is_empty());
        letters
    }

    #[test]
    fn small_transactions_are_seen_whole_wherever_the_bytes_are_cut() {
        let bytes = wire("knBIkInCMBUCBI", 0);
        for size in 1..=bytes.len() {
            let (mut inbox, mut seen) = (Inbox::default(), String::new());
            for piece in bytes.chunks(size) {
                feed(&mut inbox, piece);
                seen += &take(&mut inbox);
                assert_eq!(seen.matches('B').count(), seen.matches('C').count(), "{seen}");
            }
            assert_eq!(seen, "kBIkICMBUC");
        }
    }

    #[test]
    fn a_large_transaction_flows_and_the_buffer_shrinks_after_it() {
        let mut inbox = Inbox::default();
        for (arrives, seen) in [("BICBL", "BIC"), ("", "BL"), ("n", ""), ("I", "I"), ("ICBI", "IC"), ("I", "")] {
            feed(&mut inbox, &wire(arrives, 0));
            assert_eq!(take(&mut inbox), seen, "after {arrives}");
        }
        assert!(inbox.bytes.capacity() < 4 * GULP);
    }

    #[test]
    fn the_end_comes_after_the_frames_before_it() {
        for (last, says) in [
            (tagged(b'E', b"C57P01\0Mterminating\0Hlater\0\0"), "terminating (later)"),
            (tagged(b'c', b""), "ended"),
            (tagged(b'd', b"w"), "malformed"),
            (b"d\0\0\0\x03".to_vec(), "malformed"),
            (b"d\xff\xff\xff\xff".to_vec(), "malformed"),
        ] {
            let mut inbox = Inbox::default();
            feed(&mut inbox, &[wire("BICBI", 0), last].concat());
            assert_eq!(take(&mut inbox), "BIC");
            assert!(inbox.release().unwrap_err().to_string().contains(says), "{says}");
        }
    }

    #[test]
    fn only_an_unbroken_run_of_late_frames_is_a_backlog() {
        let (mut inbox, many) = (Inbox::default(), "BIC".repeat(BACKLOG_FRAMES));
        for (letters, sent_at, backlog) in [(&*many, 900, false), (&many, 50_000, true), ("BIC", 90_000, false)] {
            feed(&mut inbox, &wire(letters, sent_at));
            assert_eq!(inbox.take_backlog(0).is_some(), backlog, "at {sent_at}");
        }
    }
}
