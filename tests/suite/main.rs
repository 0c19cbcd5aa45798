//! Black-box tests: the real binary between a real Postgres and a real Redis. One file a topic.

#[path = "../support/mod.rs"]
mod support;

mod atomicity;
mod encoder;
mod events;
mod every_mode;
mod fixtures;
mod foreign_publication;
mod full_sync;
mod global_config;
mod harness;
mod lifecycle;
mod limits;
mod no_harm;
mod postgres_faults;
mod publication;
mod random_crashes;
mod registry;
mod repair_commands;
mod rows;
mod schema_changes;
mod settings;
mod status;
mod values;
mod verify;
mod wait;
