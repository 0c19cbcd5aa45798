//! Black-box tests: the real binary between a real Postgres and a real Redis. One file a topic.

#[path = "../support/mod.rs"]
mod support;

mod encoder;
mod harness;
