//! Takes the server's pulse each second. That keeps the leader's lock alive, dates the checkpoint without writing to
//! an idle database, and guards the disk.

use std::collections::VecDeque;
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
pub(super) struct Beat {
    pub pulse: Pulse,
    /// Confirming up to here cannot release a commit that waits for a synchronous standby.
    pub confirmable: Lsn,
}

/// A cache can be rebuilt, and a full disk cannot.
pub(super) fn check_retention(slot: Option<Slot>, config: &Config) -> Result<()> {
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

pub(super) async fn run(
    config: Arc<Config>,
    control: Arc<Control>,
    board: Arc<Board>,
    beats: watch::Sender<Beat>,
) -> Result<()> {
    // Flush positions, each with the first transaction id that cannot have a commit before it.
    let mut unreleased: VecDeque<(Lsn, u64)> = VecDeque::new();
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let (pulse, slot) = tokio::try_join!(control.pulse(), slot::find(control.client(), &config.slot))?;
        check_retention(slot, &config)?;
        let Beat { pulse: previous, mut confirmable } = beats.borrow().clone();
        // The WAL writer flushes whole pages, so it can stop inside a record, which the stream cannot get past.
        if pulse.flushed == previous.flushed && pulse.flushed.0 % WAL_PAGE == 0 && board.lsn() < pulse.flushed {
            control.marker().await?;
        }
        if unreleased.len() < 3600 {
            unreleased.push_back((pulse.flushed, pulse.next_xid));
        }
        let released = |(_, next_xid): &&(Lsn, u64)| !pulse.could_be_standby || *next_xid <= pulse.snapshot.xmin;
        while let Some(&(lsn, _)) = unreleased.front().filter(released) {
            confirmable = lsn;
            unreleased.pop_front();
        }
        board.on_pulse(&pulse, slot);
        beats.send_replace(Beat { pulse, confirmable });
    }
}
