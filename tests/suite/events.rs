//! The four events, on pub/sub or the stream.

use serde_json::{Value, json};

use crate::fixtures::{MACHINE, every_mode, machine};
use crate::support::{Commands, Event, Redis, World, eventually, holds};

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

fn go_to_a_capped_stream_instead(redis: Redis) {
    const STREAM: &str = "dev:walcache:events";
    let world = World::on_redis(redis).with("CACHE_PREFIX", "dev").with("WALCACHE_EVENTS", "stream");
    let _daemon = world.mirror(MACHINE, &[]);
    let mut positions = 0..;
    let next = || {
        let position = positions.next().unwrap();
        eventually("an event", || {
            let events = world.redis.stream_events(STREAM);
            events.into_iter().filter(|event| event["cache"] == "machine").nth(position).ok_or("none yet".into())
        })
    };
    world.publishes_nothing("machine", || check_a_whole_life(&world, next));

    let flood = "for _ = 1, 101000 do redis.call('XADD', KEYS[1], '*', 'event', '{}') end";
    world.redis.run(&["EVAL", flood, "1", STREAM]);
    world.register("machine");
    world.converges(&machine());
    let length = || world.redis.command::<u32>(&["XLEN", STREAM]);
    eventually("the stream to be trimmed", || holds(length(), |length| (100_000..100_500).contains(length)));
}

#[test]
fn events_go_to_a_capped_stream_instead() {
    go_to_a_capped_stream_instead(Redis::new(&[]));
}

#[test]
fn events_go_to_the_stream_of_a_cluster() {
    go_to_a_capped_stream_instead(Redis::cluster_without_replicas());
}

#[test]
fn events_can_be_off() {
    let world = World::new().with("WALCACHE_EVENTS", "off");
    let _daemon = world.mirror(MACHINE, &[machine()]);
    world.publishes_nothing("machine", || world.follows(&machine(), "DELETE FROM machine"));
    assert!(world.redis.keys("walcache:events").is_empty());
}

#[test]
fn truncate_deletes_each_row_in_every_mode() {
    let world = World::new();
    let _daemon = world.mirror_every_mode();
    let subscribers =
        every_mode().map(|oracle| (world.subscribe(&oracle.cache), oracle.rows(&world.postgres).unwrap()));
    world.sql("TRUNCATE machine");
    for (events, rows) in subscribers {
        let mut sent: Vec<_> =
            rows.keys().map(|_| events.next()).map(|event| format!("{} {}", event["op"], event["id"])).collect();
        sent.sort();
        assert_eq!(sent, Vec::from_iter(rows.keys().map(|id| format!(r#""delete" "{id}""#))));
    }
}

#[test]
fn an_event_comes_with_its_data_and_checkpoint() {
    let world = World::new();
    let _daemon = world.mirror(MACHINE, &[machine()]);
    let events = world.subscribe("machine");
    let start = world.postgres.value("SELECT now()");
    let before =
        world.postgres.value("UPDATE machine SET name = 'new' WHERE id = 1 RETURNING pg_current_wal_insert_lsn()");
    let event = events.next();
    assert_eq!(world.row("machine", "1").unwrap(), event["row"]);

    let (lsn, at) = (event["lsn"].as_str().unwrap(), event["committed_at"].as_str().unwrap());
    assert!(at.ends_with('Z') && at.len() == "2026-01-02T03:04:05.678901Z".len(), "{at}");
    world.postgres.confirms(&format!("'{lsn}'::pg_lsn > '{before}' AND '{lsn}'::pg_lsn <= '{}'", world.checkpoint()));
    world.postgres.confirms(&format!("'{at}'::timestamptz BETWEEN '{start}' AND now()"));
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
fn a_snapshot_omits_its_rows_above_a_mebibyte() {
    let world = World::new();
    let rows = "INSERT INTO machine SELECT n, repeat('x', 2000) FROM generate_series(11, 530) n";
    let _daemon = world.mirror(&[MACHINE, rows].concat(), &[]);
    let events = world.subscribe("machine");
    world.register("machine");
    assert_eq!(gist(&events.next()), json!({"op": "snapshot", "count": 522}));
    world.follows(&machine(), "DELETE FROM machine WHERE id > 510");
    world.force_sync("machine");
    assert_eq!(events.through("snapshot").pop().unwrap()["rows"].as_object().unwrap().len(), 502);
}
