//! Real servers and the real binary, for tests and benchmarks.
//!
//! ```ignore
//! let world = World::new();
//! world.sql("CREATE TABLE machine (id int PRIMARY KEY, name text)");
//! let _daemon = world.run();
//! world.register("machine");
//! world.sql("INSERT INTO machine VALUES (1, 'lathe')");
//! world.converges(&Oracle::table("machine"));
//! ```
//!
//! Everything stops and is removed when dropped. `PG_BIN` (a folder) and `REDIS_SERVER` (a program) choose the
//! servers, and `WALCACHE_TEST_DIR` the place of their files.

// Each target that includes this module uses a different part of it.
#![allow(dead_code, unused_imports)]

mod browser;
mod cluster;
mod commands;
mod demand;
mod events;
mod host;
mod http;
mod memory;
mod models;
mod monitor;
mod oracle;
mod postgres;
mod process;
mod proxy;
mod redis;
mod sentinel;
mod service;
mod topology;
mod wait;
mod walcache;
mod world;

pub use self::browser::Browser;
pub use self::commands::Commands;
pub use self::demand::Asker;
pub use self::events::{Event, Subscriber};
pub use self::host::{Port, optional_tool, scratch_dir, seed, setting, skip};
pub use self::http::Http;
pub use self::models::Model;
pub use self::monitor::Monitor;
pub use self::oracle::{Oracle, THEIRS};
pub use self::postgres::Postgres;
pub use self::process::Process;
pub use self::proxy::Proxy;
pub use self::redis::Server;
pub use self::service::{Rules, Service};
pub use self::topology::Redis;
pub use self::wait::{DEADLINE, equal, eventually, eventually_within, holds};
pub use self::walcache::{Outcome, Walcache};
pub use self::world::World;
pub use nix::sys::signal::Signal;
