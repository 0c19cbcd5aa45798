//! Black-box tests: the real binary between a real Postgres and a real Redis. One file a topic.

#[path = "../support/mod.rs"]
mod support;

mod add_remove;
mod atomicity;
mod bench;
mod chaos;
mod dead_letters;
mod doctor;
mod encoder;
mod events;
mod every_mode;
mod explain;
mod fixtures;
mod foreign_publication;
mod full_sync;
mod global_config;
mod guard;
mod harness;
mod ids;
mod least_privilege;
mod lifecycle;
mod limits;
mod no_harm;
mod postgres_faults;
mod publication;
mod query_errors;
mod random_crashes;
mod random_queries;
mod refresh;
mod registry;
mod repair_commands;
mod rows;
mod schema_changes;
mod settings;
mod slow_queries;
mod status;
mod table_shapes;
mod tls;
mod usage;
mod values;
mod verify;
mod wait;
