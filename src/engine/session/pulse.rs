//! Takes the server's pulse each second, or as often as leases need. That keeps the leader's lock alive, dates the checkpoint without writing to
//! an idle database, and guards the disk.

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use pgwire_replication::Lsn;
use tokio::sync::watch;

use crate::error::{Error, Result, Scope};
use crate::observe::Board;
use crate::postgres::control::{Control, Pulse};
use crate::postgres::slot::{self, Slot};
use crate::settings::Config;

const WAL_PAGE: u64 = 8192;

#[derive(Clone)]
pub(crate) struct Beat {
    pub pulse: Pulse,
    /// Confirming up to here cannot release a commit that waits for a synchronous standby.
    pub confirmable: Lsn,
}

/// A cache can be rebuilt, and a full disk cannot.
pub(crate) fn check_retention(slot: Option<Slot>, config: &Config) -> Result<()> {
    match slot.filter(|slot| slot.unconfirmed_bytes > config.max_retained_wal) {
        Some(slot) => {
            let size = ByteSize(slot.unconfirmed_bytes);
            Err(Error::new(
                Scope::Slot,
                format_args!("the slot holds {size} of WAL, more than --max-retained-wal; giving it up"),
            ))
        }
        None => Ok(()),
    }
}

pub(crate) async fn run(
    config: Arc<Config>,
    control: Arc<Control>,
    board: Arc<Board>,
    beats: watch::Sender<Beat>,
    mut pace: watch::Receiver<Duration>,
) -> Result<()> {
    // A flush position that is not confirmable yet, and the transactions that hold it back.
    let mut held: Option<(Lsn, Vec<String>)> = None;
    loop {
        let pause = *pace.borrow_and_update();
        if let Ok(changed) = tokio::time::timeout(pause, pace.changed()).await {
            changed.map_err(Error::session)?;
        }
        let (pulse, slot) = tokio::try_join!(control.pulse(), slot::find(control.client(), &config.slot))?;
        // What we hold back for their sake, those transactions would pin anyway.
        check_retention(
            slot.filter(|_| held.is_none() || pulse.flushed.0.saturating_sub(board.lsn().0) > config.max_retained_wal),
            &config,
        )?;
        let Beat { pulse: previous, mut confirmable } = beats.borrow().clone();
        // The WAL writer flushes whole pages, so it can stop inside a record, which the stream cannot get past.
        if pulse.flushed == previous.flushed && pulse.flushed.0 % WAL_PAGE == 0 && board.lsn() < pulse.flushed {
            control.marker().await?;
        }
        if let Some((_, blockers)) = &mut held {
            blockers.retain(|xid| pulse.committing.contains(xid));
        }
        if let Some((lsn, _)) = held.take_if(|(_, blockers)| blockers.is_empty()) {
            confirmable = lsn;
        }
        if pulse.committing.is_empty() {
            confirmable = pulse.flushed;
        } else if held.is_none() {
            held = Some((pulse.flushed, pulse.committing.clone()));
        }
        board.on_pulse(&pulse, slot);
        beats.send_replace(Beat { pulse, confirmable });
    }
}
