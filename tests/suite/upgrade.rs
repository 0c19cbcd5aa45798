//! What the first release has stored.

use std::collections::HashMap;

use serde_json::{Map, Value};

use crate::fixtures::{LIBRARY, MACHINE, SHELVES_WITH_BOOKS, machine};
use crate::support::{Commands, Oracle, World};

/// The fields of a cache's record that format 1 was released without.
const LATER_FIELDS: [&str; 4] = ["dependencies", "sync_micros", "snapshot_at", "audited_at"];
/// Those that only some records have.
const OPTIONAL_FIELDS: [&str; 2] = ["keying", "had_published"];

#[test]
fn records_without_the_later_fields_resume_with_no_sync() {
    let world = World::new();
    let daemon = world.mirror(&[LIBRARY, MACHINE].concat(), &[Oracle::table("book"), machine()]);
    let joined = world.cache("shelf", "joined", SHELVES_WITH_BOOKS);
    world.settles_as(&joined, "reread");
    world.cli(&["wait"]).succeeds("");
    daemon.terminate();
    let records = || {
        let state: HashMap<String, String> = world.redis.command(&["HGETALL", "walcache:state"]);
        let is_record = |field: &str| {
            field.starts_with("links:") || ["cache:book", "cache:joined", "cache:machine"].contains(&field)
        };
        let records = state.into_iter().filter(move |(field, _)| is_record(field));
        records.map(|(field, json)| (field, serde_json::from_str::<Map<String, Value>>(&json).unwrap()))
    };
    for (field, mut record) in records() {
        assert!(LATER_FIELDS.iter().all(|later| record.remove(*later).is_some()), "{field}");
        record.retain(|name, _| !OPTIONAL_FIELDS.contains(&name.as_str()));
        world.redis.run(&["HSET", "walcache:state", &field, &Value::from(record).to_string()]);
    }
    world.sql("DELETE FROM book WHERE id = 1");

    let _daemon = world.run();
    world.streams_for("1 s", || ());
    world.cli(&["wait"]).succeeds("");
    assert_eq!(world.compare(&joined), Ok(()));
    assert_eq!(Vec::from_iter(records().map(|(_, record)| record["full_syncs"].clone())), [1, 1, 1, 1]);
}
