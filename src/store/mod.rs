//! Everything that talks to Redis: key names, the commit, the checkpoint and `global:config`.

mod aliases;
mod batch;
mod checkup;
mod counts;
mod damage;
mod difference;
mod document;
mod events;
mod global;
mod keys;
mod leases;
mod link;
mod mailbox;
mod modelled;
mod neighbours;
mod reader;
mod rows;
mod scratch;
mod state;
mod transaction;
mod writer;

pub(crate) use self::batch::{Batch, Change, Lease, Milestone, Outcome, Written};
pub(crate) use self::checkup::check;
pub use self::events::Events;
pub(crate) use self::keys::{CacheId, Keys, Space};
pub(crate) use self::link::Address;
pub(crate) use self::mailbox::{Letter, Mailbox};
pub(crate) use self::modelled::Misfit;
pub(crate) use self::reader::{Found, Reader};
pub(crate) use self::rows::{Op, Row, Rows};
pub(crate) use self::scratch::Subscription;
pub use self::state::DeadLetter;
pub(crate) use self::state::{Checkpoint, Origin, Record, Refusals, State};
pub(crate) use self::writer::Writer;
