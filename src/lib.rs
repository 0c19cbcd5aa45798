//! Keeps Redis equal to the result of Postgres queries, by following the logical replication stream.
//!
//! Data flows one way, and one task writes to Redis:
//!
//! | Module | Its job | I/O |
//! |---|---|---|
//! | `pgoutput` | the stream's bytes to borrowed messages | none |
//! | `json` | Postgres's text values to JSON | none |
//! | `plan` | a registration and the catalog to a plan: guard, mode, how changes map to ids | none |
//! | `postgres` | connections, slot, publication, stream, catalog, registry, snapshots | Postgres |
//! | `store` | key names, the commit, the checkpoint, `global:config` | Redis |
//! | `engine` | transactions, re-reads and full syncs to batches; recovery | through those two |
//! | `observe` | status, metrics, HTTP | |
//! | `cli` | one file for each command | |

#[doc(hidden)]
pub mod cli;
mod engine;
mod error;
mod finding;
#[doc(hidden)]
pub mod json;
mod observe;
#[doc(hidden)]
pub mod pgoutput;
#[doc(hidden)]
pub mod plan;
mod postgres;
mod settings;
mod store;

pub use error::{Error, Result};
pub use settings::Settings;
