//! Runs one session after another. Bad settings at first start end the daemon; no later outage does.

mod commands;
mod mailbox;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::context::Context;
use super::core::resume::Aftermath;
use super::host::Host;
use super::session;
use crate::error::{Result, Scope};
use crate::observe::{Board, Phase};
use crate::settings::Config;

pub(crate) struct Daemon {
    host: Arc<Host>,
    /// That of the session that is running, if one is.
    context: Mutex<Weak<Context>>,
}

impl Daemon {
    pub fn new(config: Arc<Config>) -> Arc<Self> {
        Arc::new(Self { host: Arc::new(Host::new(config)), context: Mutex::default() })
    }

    pub fn config(&self) -> &Config {
        &self.host.config
    }

    pub fn board(&self) -> &Board {
        &self.host.board
    }

    /// Asks it to write what it has and end.
    pub fn stop(&self) {
        self.host.stop.cancel();
    }

    /// Runs until it is stopped.
    pub async fn run(self: &Arc<Self>) -> Result<()> {
        // A server that has stopped answering must not keep us from exiting.
        let overdue = async {
            self.host.stop.cancelled().await;
            sleep(Duration::from_secs(3)).await;
        };
        tokio::select! {
            outcome = self.supervise() => outcome,
            () = mailbox::serve(self) => Ok(()),
            () = overdue => Ok(()),
        }
    }

    async fn supervise(&self) -> Result<()> {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(25))
            .with_max_delay(Duration::from_millis(800));
        let backoff = backoff.with_jitter().without_max_times();
        let (mut pauses, mut aftermath, mut reported) = (backoff.build(), Aftermath::default(), String::new());
        let is_slot_new = AtomicBool::new(false);
        loop {
            let started = Instant::now();
            let on_open = |context: &Arc<Context>| *self.context.lock() = Arc::downgrade(context);
            let Err(error) = session::run(&self.host, aftermath, &is_slot_new, on_open).await else { return Ok(()) };
            let was_streaming = self.host.is_in(&Phase::Streaming);
            let may_pass = error.is_interruption()
                || matches!(error.scope, Scope::Busy | Scope::Backlog | Scope::Gap | Scope::Slot);
            if self.host.stop.is_cancelled() {
                return Ok(());
            } else if !self.host.has_connected() && !may_pass {
                if is_slot_new.load(Ordering::Relaxed) {
                    session::drop_new_slot(&self.host).await;
                }
                return Err(error);
            }
            if was_streaming && started.elapsed() > Duration::from_secs(2) {
                pauses = backoff.build();
            }
            if std::mem::replace(&mut reported, error.to_string()) != reported || was_streaming {
                tracing::warn!("{error}; reconnecting");
            }
            // What was learnt about the stream holds until a session has acted on it.
            aftermath = if was_streaming { Aftermath::default() } else { aftermath }.and(&error);
            self.host.set_phase(Phase::Down(error.to_string()));
            if timeout(pauses.next().unwrap_or_default(), self.host.stop.cancelled()).await.is_ok() {
                return Ok(());
            }
        }
    }
}
