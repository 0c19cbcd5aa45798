//! Turns transactions, re-reads and full syncs into batches, and recovers from whatever goes wrong.
//!
//! [`supervisor`] runs one [`session`] after another. In a session, [`pump`] is the only task that changes the
//! [`mirror`], which is the state of all caches and does no I/O. Everything slow runs in tasks of its own and reports
//! to the pump through the [`context`].

mod barriers;
mod cache;
mod collect;
mod context;
mod deeds;
mod id_set;
mod install;
mod mirror;
mod orders;
mod pending;
mod planning;
mod progress;
mod pulse;
mod pump;
mod removal;
pub(crate) mod requests;
mod reread;
mod reread_queue;
mod route;
mod session;
mod settle;
mod supervisor;
mod survey;
mod sync;
mod sync_queue;
pub(crate) mod verify;
mod wanted;
mod workers;

pub(crate) use self::supervisor::Daemon;
