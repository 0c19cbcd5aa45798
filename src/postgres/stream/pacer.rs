//! Says when to read a backlog, so that the WAL sender can send it at twice the speed.
//!
//! The sender makes one `send` for each message. While the receive window is open, each leaves as a TCP segment of its
//! own, which costs it more than the decoding. While the window is closed, they queue in its kernel and leave in large
//! segments. A short pause does not close the window, and a long one leaves the sender idle once its queue is full.
//!
//! So the window is fixed, and the reader falls a few windows behind and stays there. Every message says when it was sent.
//! **The reader takes as long over some messages as the sender was busy making them, and never longer.** So the queue
//! stands. The lead wears off slowly and is then built up again, which costs more the less room the sender has.

use std::time::Duration;

use tokio::time::Instant;

use super::inbox::GULP;

/// The receive buffer that is asked for. Linux doubles it.
pub(super) const WINDOW: usize = 128 << 10;
/// A server that is further away would be slowed by that window. It gets none, and is only read on the timer.
pub(super) const NEAR: Duration = Duration::from_micros(1500);

/// How far the reader falls behind.
const LEAD_BYTES: f64 = 6.0 * WINDOW as f64;
const MAX_LEAD: Duration = Duration::from_millis(100);
/// The runtime's timer rounds this up to about 1 ms. Asking for 1 ms would give 2.
const TICK: Duration = Duration::from_micros(200);
/// After so many ticks without a byte, a window's worth is not on its way: the sender is idle.
const IDLE_TICKS: u8 = 3;

/// What one read of a backlog has brought.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gulp {
    pub bytes: usize,
    /// How long the sender took to make its messages, less the time in which it waited.
    pub busy: Duration,
    /// How long after its commit the last of them was sent.
    pub lateness: Duration,
}

pub(super) struct Pacer {
    has_window: bool,
    /// When to read next. `None` for as soon as something comes.
    pub due: Option<Instant>,
    /// When the reader will have taken as long as the sender did.
    even_at: Instant,
    /// On a slow network every read is short, and a pause leaves the line idle. So there is none until then.
    next_pause: Instant,
    /// The bytes and the sender's seconds of the last few reads.
    recent: (f64, f64),
    /// How many reads in a row have found nothing, and how many have found well under a window.
    empty_reads: u8,
    short_reads: u8,
}

impl Pacer {
    pub fn new(has_window: bool, now: Instant) -> Self {
        Self {
            has_window,
            due: None,
            even_at: now,
            next_pause: now,
            recent: (0.0, 0.0),
            empty_reads: 0,
            short_reads: 0,
        }
    }

    /// A read has brought changes that are not late, and those wait for nothing.
    pub fn on_news(&mut self) {
        (self.due, self.short_reads) = (None, 0);
    }

    pub fn on_nothing(&mut self, now: Instant) {
        self.empty_reads = self.empty_reads.saturating_add(1);
        self.due = (self.empty_reads < IDLE_TICKS).then(|| now + TICK);
    }

    pub fn on_backlog(&mut self, Gulp { bytes, busy, lateness }: Gulp, now: Instant) {
        self.recent = (0.7 * self.recent.0 + bytes as f64, 0.7 * self.recent.1 + busy.as_secs_f64());
        self.short_reads = if bytes < WINDOW / 2 { self.short_reads.saturating_add(1) } else { 0 };
        self.empty_reads = 0;
        // One short read may be the rest of a window. After two, the sender has no queue.
        if self.has_window && self.short_reads >= 2 && now >= self.next_pause {
            let lead = Duration::try_from_secs_f64(LEAD_BYTES * self.recent.1 / self.recent.0).unwrap_or_default();
            // A change that is only a little late is not made much later.
            let lead = lead.min(MAX_LEAD).min(lateness / 2);
            (self.even_at, self.next_pause) = (now + lead, now + 4 * lead);
        } else if self.has_window && self.short_reads < 2 {
            // A little quicker than the sender, so that errors cannot add up to a queue that blocks it.
            let timer_error = now.checked_sub(Duration::from_millis(2)).unwrap_or(now);
            self.even_at = self.even_at.max(timer_error) + busy.mul_f32(0.98);
        }
        self.due = Some(self.even_at.max(if bytes < GULP { now + TICK } else { now }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    /// Rates are in bytes a millisecond.
    #[derive(Clone, Copy, Debug)]
    struct Sender {
        /// While its messages queue. Otherwise it makes a third as much.
        rate: usize,
        /// What its kernel holds before it must wait.
        room: usize,
        line: usize,
    }

    /// Reads for ten seconds. Gives the bytes a millisecond.
    fn throughput(sender: Sender, has_window: bool) -> usize {
        let start = Instant::now();
        let (mut pacer, mut total) = (Pacer::new(has_window, start), 0);
        // The sender's time for each kB that is in its queue, and in our socket.
        let (mut queue, mut socket) = (std::collections::VecDeque::new(), Vec::new());
        for now in (0..10_000).map(|tick| start + tick * MILLISECOND) {
            let rate = if queue.is_empty() { sender.rate / 3 } else { sender.rate };
            let made = (rate / 1000).min((sender.room / 1000).saturating_sub(queue.len()));
            queue.extend(std::iter::repeat_n(MILLISECOND * 1000 / rate as u32, made));
            let mut line = sender.line / 1000;
            loop {
                let sent = queue.len().min(line).min(GULP / 1000 - socket.len());
                socket.extend(queue.drain(..sent));
                line -= sent;
                if pacer.due > Some(now) || socket.is_empty() {
                    break;
                }
                let bytes = socket.len() * 1000;
                pacer.on_backlog(Gulp { bytes, busy: socket.drain(..).sum(), lateness: Duration::from_secs(9) }, now);
                total += bytes;
            }
        }
        total / 10_000
    }

    #[test]
    fn the_sender_gains_whatever_its_speed_and_room() {
        for rate in [12_000, 30_000, 90_000, 150_000] {
            // Linux gives a sender up to 4 MB.
            for (room, percent) in [(600_000, 50), (4_000_000, 75)] {
                let sender = Sender { rate, room, line: 1_000_000 };
                assert!(throughput(sender, false) <= rate / 3, "{sender:?}");
                assert!(throughput(sender, true) > rate * percent / 100, "{sender:?}: {}", throughput(sender, true));
            }
        }
    }

    #[test]
    fn a_slow_line_is_kept_busy() {
        for rate in [15_000, 90_000] {
            let sender = Sender { rate, room: 4_000_000, line: 12_000 };
            assert!(throughput(sender, true) > sender.line * 3 / 4, "{sender:?}: {}", throughput(sender, true));
        }
    }

    #[test]
    fn a_pause_is_at_most_half_the_lateness_and_an_idle_sender_is_awaited() {
        let now = Instant::now();
        let mut pacer = Pacer::new(true, now);
        for _ in 0..2 {
            pacer.on_backlog(Gulp { bytes: 9000, busy: MILLISECOND, lateness: 8 * MILLISECOND }, now);
        }
        assert_eq!(pacer.due, Some(now + 4 * MILLISECOND));
        (0..IDLE_TICKS).for_each(|_| pacer.on_nothing(now));
        assert_eq!(pacer.due, None);
    }
}
