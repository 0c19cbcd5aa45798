//! The session's one loop. It gives the core what the stream, the jobs and the clock bring, as far as the core has room,
//! and carries out the core's [`effects`]. It decides nothing.

mod effects;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use self::effects::RunningJob;
use super::context::{Context, Event};
use super::core::backlog::SkipRule;
use super::core::demand::DemandLimits;
use super::core::protocol::{Caller, Effect, Input};
use super::core::{Core, Settings, Start};
use crate::error::{Error, Result, Scope};
use crate::pgoutput::Decoder;
use crate::plan::MAX_IDS;
use crate::position::Clock;
use crate::postgres::{Frame, Stream};
use crate::store::{Batch, Outcome, Writer};

/// The resolution of timers, and the longest that the checkpoint trails an idle stream.
const TICK: Duration = Duration::from_millis(200);

/// The receiving ends of [`Context::prompt`] and [`Context::bulk`].
pub(super) struct Inbox {
    pub prompt: mpsc::Receiver<Event>,
    pub bulk: mpsc::Receiver<Input>,
}

pub(super) struct Driver {
    core: Core,
    clock: Clock,
    context: Arc<Context>,
    stream: Stream,
    /// Locked by the commit that is in flight.
    writer: Arc<Mutex<Writer>>,
    in_flight: Option<AbortOnDropHandle<(Batch, Result<Outcome>)>>,
    /// By their number.
    jobs: HashMap<u64, RunningJob>,
    removal: Option<AbortOnDropHandle<()>>,
    callers: HashMap<Caller, oneshot::Sender<Result<()>>>,
    last_caller: u64,
}

impl Driver {
    pub fn new(context: Arc<Context>, start: Start, stream: Stream, writer: Writer) -> Self {
        let (config, clock) = (&context.config, Clock::start());
        let settings = Settings {
            demand: DemandLimits::USUAL,
            skip: SkipRule::USUAL,
            keys: config.keys.clone(),
            audit_interval: config.audit_interval,
            max_exec_size: config.max_exec_size,
            max_query_load: config.max_query_load,
            event_overhead: writer.event_overhead,
            max_queued_ids: MAX_IDS,
        };
        Self {
            core: Core::new(settings, start, clock.now()),
            clock,
            context,
            stream,
            writer: Arc::new(Mutex::new(writer)),
            in_flight: None,
            jobs: HashMap::new(),
            removal: None,
            callers: HashMap::new(),
            last_caller: 0,
        }
    }

    /// Runs until the host stops, or until the session fails.
    pub async fn run(mut self, mut inbox: Inbox) -> Result<()> {
        let (mut decoder, mut samples) = (Decoder::default(), self.context.samples.clone());
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut stop = std::pin::pin!(self.context.host.stop.clone().cancelled_owned());
        let mut is_stopping = false;
        loop {
            while let Some(effect) = self.core.poll(self.clock.now()) {
                if let Effect::Exit = effect {
                    return self.confirm(false).await;
                }
                self.carry_out(effect).await?;
            }
            let intake = self.core.intake();
            let wake = self.core.wake_at().map(|time| sleep_until(self.clock.instant(time).into()));
            tokio::select! {
                biased;
                Some(done) = OptionFuture::from(self.in_flight.as_mut()) => {
                    let (batch, outcome) = done.map_err(Error::session)?;
                    self.in_flight = None;
                    if outcome.as_ref().is_err_and(|error| error.is("OOM")) {
                        *self.context.host.refusal.lock() = Some(self.core.refusal_of(&batch));
                    }
                    self.feed(Input::Stored(batch, outcome?))?;
                }
                () = &mut stop, if !is_stopping => {
                    is_stopping = true;
                    self.feed(Input::Stop)?;
                }
                changed = samples.changed() => {
                    changed.map_err(Error::session)?;
                    self.on_sample().await?;
                }
                _ = ticks.tick() => self.on_tick()?,
                Some(()) = OptionFuture::from(wake) => {}
                Some(event) = inbox.prompt.recv(), if intake.prompt => {
                    self.on_event(event)?;
                    // A re-read's rows and its end come together, and so go into one batch.
                    while self.core.intake().prompt && let Ok(event) = inbox.prompt.try_recv() {
                        self.on_event(event)?;
                    }
                }
                Some(input) = inbox.bulk.recv(), if intake.bulk => self.feed(input)?,
                filled = self.stream.fill(), if intake.stream => self.read_stream(filled, &mut decoder).await?,
            }
        }
    }

    fn feed(&mut self, input: Input) -> Result<()> {
        self.core.handle(self.clock.now(), input)
    }

    fn on_event(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Input(input) => self.feed(input),
            Event::Command(command, reply) => {
                self.last_caller += 1;
                self.callers.insert(Caller(self.last_caller), reply);
                self.feed(Input::Command(Caller(self.last_caller), command))
            }
            Event::ResetSlot(reply) => {
                _ = reply.send(());
                Err(Error::new(Scope::Slot, "a new slot was asked for"))
            }
        }
    }

    fn on_tick(&mut self) -> Result<()> {
        let gone: Vec<_> = self.callers.extract_if(|_, reply| reply.is_closed()).collect();
        for (caller, _) in gone {
            self.feed(Input::Gone(caller))?;
        }
        self.feed(Input::Tick)
    }

    async fn on_sample(&mut self) -> Result<()> {
        let sample = self.context.samples.borrow().sample.clone();
        // A walsender answers a ping at once, unless it is working through a large transaction.
        let patience = Duration::from_secs(if sample.sender_idle { 5 } else { 120 });
        if self.stream.silence() > patience {
            return Err(Error::session(format_args!("the replication stream has been silent for {patience:?}")));
        }
        self.feed(Input::Sample(sample))?;
        self.confirm(true).await
    }

    async fn read_stream(&mut self, filled: Result<()>, decoder: &mut Decoder) -> Result<()> {
        // Decoding would fail at the same place for ever, as when the publication was dropped.
        filled.map_err(|error| match error.scope {
            Scope::Row | Scope::Cache if !error.is_interruption() => Error::new(Scope::Slot, error.raised_by_rows()),
            _ => error,
        })?;
        let mut reply_wanted = false;
        while !self.core.is_full() {
            match self.stream.next() {
                Some(Frame::Data(bytes)) => {
                    if !self.core.on_message(decoder.decode(bytes).map_err(Error::session)?)? {
                        self.stream.put_back();
                    }
                }
                Some(Frame::KeepAlive { wal_end, reply }) => {
                    self.core.on_keepalive(wal_end)?;
                    reply_wanted |= reply;
                }
                None => break,
            }
        }
        self.context.host.board.note_unstored(self.core.oldest_unstored());
        if reply_wanted { self.confirm(false).await } else { Ok(()) }
    }

    /// Tells Postgres what Redis holds, and with `ping` asks for a keepalive.
    async fn confirm(&mut self, ping: bool) -> Result<()> {
        let stored = self.core.stored();
        let confirmed = stored.min(self.context.samples.borrow().confirmable);
        self.stream.report(confirmed, stored, ping).await
    }
}
