//! The four events, on pub/sub or the stream.

use serde_json::{Value, json};

use crate::fixtures::{MACHINE, machine};
use crate::support::{Commands, Event, World, eventually};

/// An event without the fields that differ from run to run.
fn gist(event: &Event) -> Value {
    let mut fields = event.as_object().unwrap().clone();
    assert_eq!(fields.remove("cache").unwrap(), "machine");
    assert!(fields.remove("lsn").unwrap().as_str().unwrap().contains('/'));
    fields.remove("seq");
    fields.remove("committed_at");
    fields.into()
}

fn row(id: u32, name: &str) -> Value {
    json!({"id": id, "name": name, "status": "published"})
}

fn upsert(id: u32, name: &str) -> Value {
    json!({"op": "upsert", "id": id.to_string(), "row": row(id, name)})
}

fn delete(id: u32) -> Value {
    json!({"op": "delete", "id": id.to_string()})
}

/// Takes a cache through its whole life, with `next` giving each event in turn.
fn check_a_whole_life(world: &World, mut next: impl FnMut() -> Event) {
    let mut last_seq = None;
    let mut expect = |sql: &str, expected: &[Value]| {
        world.sql(sql);
        let mut found = Vec::new();
        for _ in expected {
            let event = next();
            let seq = event["seq"].as_u64().unwrap();
            assert!(last_seq.replace(seq).is_none_or(|last| seq == last + 1), "a step in seq at {event}");
            found.push(gist(&event));
        }
        // The rows of one batch come in no promised order.
        found.sort_by_key(|event| event["id"].to_string());
        assert_eq!(found, expected, "after {sql}");
    };
    let snapshot = json!({"op": "snapshot", "count": 2, "rows": {"1": row(1, "lathe"), "2": row(2, "mill")}});
    expect("INSERT INTO kv_cache_table (table_name) VALUES ('machine')", &[snapshot]);
    expect("INSERT INTO machine VALUES (4, 'saw')", &[upsert(4, "saw")]);
    expect("UPDATE machine SET name = 'a' WHERE id = 1; UPDATE machine SET name = 'b' WHERE id = 1", &[upsert(1, "b")]);
    expect("UPDATE machine SET status = 'draft' WHERE id = 2", &[delete(2)]);
    expect("UPDATE machine SET id = 5 WHERE id = 4", &[delete(4), upsert(5, "saw")]);
    expect("TRUNCATE machine", &[delete(1), delete(5)]);
    expect("INSERT INTO machine VALUES (6, 'drill')", &[upsert(6, "drill")]);
    expect("DELETE FROM kv_cache_table", &[json!({"op": "drop"})]);
}

#[test]
fn events_are_published() {
    let world = World::new().with("CACHE_PREFIX", "dev");
    let _daemon = world.mirror(MACHINE, &[]);
    let events = world.subscribe("machine");
    check_a_whole_life(&world, || events.next());
    assert!(world.redis.keys("dev:walcache:events").is_empty());
}

#[test]
fn events_go_to_the_stream_instead() {
    let world = World::new().with("CACHE_PREFIX", "dev").with("WALCACHE_EVENTS", "stream");
    let _daemon = world.mirror(MACHINE, &[]);
    let mut positions = 0..;
    check_a_whole_life(&world, || {
        let position = positions.next().unwrap();
        eventually("an event", || {
            let events = world.redis.stream_events("dev:walcache:events");
            events.into_iter().filter(|event| event["cache"] == "machine").nth(position).ok_or("none yet".into())
        })
    });
    world.register("machine");
    assert_nothing_is_published(&world, "INSERT INTO machine VALUES (9, 'saw')");
}

#[test]
fn events_can_be_off() {
    let world = World::new().with("WALCACHE_EVENTS", "off");
    let _daemon = world.mirror(MACHINE, &[machine()]);
    assert_nothing_is_published(&world, "DELETE FROM machine");
    assert!(world.redis.keys("walcache:events").is_empty());
}

/// Makes a change, and checks that it sends nothing to the cache's channel.
fn assert_nothing_is_published(world: &World, change: &str) {
    let subscriber = world.subscribe("machine");
    world.follows(&machine(), change);
    world.redis.run(&["PUBLISH", &world.walcache.key("config.machine"), r#"{"op":"end"}"#]);
    assert_eq!(subscriber.next()["op"], "end");
}

#[test]
fn an_event_comes_with_its_data_and_checkpoint() {
    let world = World::new();
    let _daemon = world.mirror(MACHINE, &[machine()]);
    let events = world.subscribe("machine");
    let before =
        world.postgres.value("UPDATE machine SET name = 'new' WHERE id = 1 RETURNING pg_current_wal_insert_lsn()");
    let event = events.next();
    assert_eq!(world.row("machine", "1").unwrap(), event["row"]);

    let checkpoint: String = world.redis.command(&["HGET", "walcache:state", "lsn"]);
    let (lsn, at) = (event["lsn"].as_str().unwrap(), event["committed_at"].as_str().unwrap());
    assert!(at.ends_with('Z'), "{at}");
    let in_order = format!(
        "SELECT '{lsn}'::pg_lsn BETWEEN '{before}' AND '{checkpoint}'
            AND '{at}'::timestamptz BETWEEN pg_postmaster_start_time() AND now()"
    );
    assert_eq!(world.postgres.value(&in_order), "t", "{in_order}");
}

#[test]
fn a_later_full_sync_sends_its_corrections_then_a_snapshot() {
    let world = World::new();
    let _daemon = world.mirror(MACHINE, &[machine()]);
    let events = world.subscribe("machine");
    world.redis.run(&["SET", "config.machine.2", "{}"]);
    world.force_sync("machine");
    let sent = events.through("snapshot");
    assert_eq!(sent.len(), 2, "{sent:?}");
    assert_eq!(gist(&sent[0]), upsert(2, "mill"));
    assert_eq!(sent[1]["count"], 2);
}

#[test]
fn a_large_snapshot_omits_its_rows() {
    let world = World::new();
    let rows = "INSERT INTO machine SELECT n, repeat('x', 2000) FROM generate_series(11, 610) n";
    let _daemon = world.mirror(&[MACHINE, rows].concat(), &[]);
    let events = world.subscribe("machine");
    world.register("machine");
    assert_eq!(gist(&events.next()), json!({"op": "snapshot", "count": 602}));
}
