//! The HTTP server: health checks, `/status`, `/wait`, and what it refuses.

use std::io::{Read, Write};
use std::net::TcpListener;

use serde_json::json;

use crate::fixtures::{LIBRARY, MACHINE, SHELVES_WITH_BOOKS, machine};
use crate::support::{Http, Oracle, World};

#[test]
fn it_is_ready_while_it_streams_with_no_first_fill_pending() {
    let (world, http) = World::serving();
    let _daemon = world.mirror(MACHINE, &[]);
    http.comes_to("/readyz", 200, "ok");

    // A first fill waits for a transaction that has written to its table.
    let mut writer = world.postgres.begin("UPDATE machine SET name = 'saw'");
    world.register("machine");
    http.comes_to("/readyz", 503, "first fill");
    writer.batch_execute("COMMIT").unwrap();
    world.register("nowhere");
    world.reaches("nowhere", "error");
    http.comes_to("/readyz", 200, "ok");

    world.redis.stop();
    http.comes_to("/readyz", 503, "not streaming");
    http.get("/healthz").is(200, "ok");
    http.get("/metrics").is(200, "\nwalcache_redis_up 0\n");
    http.get("/wait?timeout=50ms").is(504, "not streaming");
    world.redis.start();
    http.comes_to("/readyz", 200, "ok");
    http.get("/metrics").is(200, "\nwalcache_redis_up 1\n");
}

#[test]
fn a_standby_is_healthy_and_not_ready() {
    let (world, http) = (World::new(), Http::reserve());
    let leader = world.run();
    let _standby = world.walcache.spawn(&["run", "--http", &http.address()]);
    http.comes_to("/readyz", 503, "standby");
    http.get("/healthz").is(200, "ok");
    http.get("/wait").is(503, "standby");
    http.get("/metrics").is(200, "\nwalcache_standby 1\n");
    leader.terminate();
    http.comes_to("/readyz", 200, "ok");
}

#[test]
fn wait_returns_when_what_was_committed_shows() {
    let (world, http) = World::serving();
    let _daemon = world.mirror(LIBRARY, &[]);
    let oracles =
        [world.cache("book", "book", "SELECT * FROM book"), world.cache("shelf", "shelf", SHELVES_WITH_BOOKS)];
    for round in 0..10 {
        world.sql(&format!("SET LOCAL synchronous_commit = off; UPDATE book SET title = 'Vol. {round}'"));
        let lsn = world.postgres.value("SELECT pg_current_wal_insert_lsn()").replace('/', "%2F");
        let path = if round % 2 == 0 { "/wait".into() } else { format!("/wait?lsn={lsn}&timeout=30") };
        http.get(&path).is(200, "lsn");
        oracles.iter().for_each(|oracle| world.compare(oracle).unwrap());
    }
    let status = http.get("/status").json();
    assert_eq!(status["caches"][1], world.walcache.cache_status("shelf").unwrap());
    assert_eq!(status["caches"][1]["tables"], json!(["book", "shelf"]));

    http.get("/wait?lsn=FF/0&timeout=100ms").is(504, "timed out after 100ms");
    http.get("/wait?lsn=soon").is(400, "0/16B3748");
    http.get("/wait?timeout=1h").is(400, "5m");
    http.get("/wait?timeuot=1s").is(400, "timeuot");
    world.register("nowhere");
    http.get("/wait").is(503, r#"\"nowhere\" is in error"#);
}

#[test]
fn no_answer_quotes_a_row() {
    let (world, http) = World::serving();
    let _daemon =
        world.mirror("CREATE TABLE card (id int PRIMARY KEY, pin text); INSERT INTO card VALUES (1, '1')", &[]);
    world.settles_as(&world.cache("card", "lettered", "SELECT id, pin::int FROM card"), "reread");
    world.sql("UPDATE card SET pin = 'hunter2'");
    world.register_query("card", "failed", "SELECT id, pin::int FROM card");
    world.register_query("card", "missing", "SELECT id, pin::regclass::text FROM card");
    ["failed", "missing"].iter().for_each(|cache| world.fails_with(cache, "hunter2"));
    http.comes_to("/status", 200, "reading it fails: a text is not valid for its type (SQLSTATE 22P02)");
    assert!(world.walcache.cache_status("lettered").unwrap().to_string().contains("hunter2"));
    http.get("/wait").is(503, "SQLSTATE");
    for path in ["/status", "/wait", "/metrics", "/readyz"] {
        let reply = http.get(path);
        assert!(!reply.body.contains("hunter2"), "{path}: {reply:?}");
    }
}

#[test]
fn it_refuses_foreign_hosts_other_methods_and_slow_headers() {
    let (world, http) = World::serving();
    let _daemon = world.mirror(MACHINE, &[machine()]);
    let mut slow = http.connect();
    slow.write_all(b"GET /status HTTP/1.1\r\n").unwrap();
    for host in ["example.com", "localhost.example.com", "127.0.0.1.example.com:9736", "192.0.2.1", ""] {
        http.request("GET", "/status", host).is(403, "Host");
    }
    for host in ["LOCALHOST", "localhost:8080", "[::1]:9736"] {
        http.request("GET", "/status", host).is(200, "machine");
    }
    assert!(http.request("POST", "/wait", "localhost").is(405, "GET").head.contains("allow: GET, HEAD"));
    assert_eq!(http.request("HEAD", "/", "localhost").is(200, "").body, "");
    http.get("/state").is(404, "/status");
    world.follows(&Oracle::published("machine"), "UPDATE machine SET name = 'saw'");
    slow.read_to_end(&mut Vec::new()).expect("the server closes the connection");
}

#[test]
fn an_address_that_cannot_be_had_is_a_bad_setting() {
    let (world, http) = World::serving();
    let _holder = TcpListener::bind(http.address()).unwrap();
    world.cli(&["run"]).refuses(1, &format!("cannot serve HTTP on {}", http.address()));
    world.cli(&["run", "--http", "everywhere"]).refuses(1, "127.0.0.1:9736");
    assert_eq!(world.postgres.value("SELECT count(*) FROM pg_replication_slots"), "0");
}
