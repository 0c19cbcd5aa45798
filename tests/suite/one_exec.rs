//! All that a commit changes in Redis is in one `EXEC`, as `MONITOR` shows it.

use crate::fixtures::{LIBRARY, SHELVES_WITH_BOOKS};
use crate::support::{Monitor, Redis, World, eventually, holds};

/// Gives the `EXEC` in which a changed row, its read models, a re-read row, their events and the checkpoint landed.
fn lands_together(world: &World, event_command: &str) -> String {
    let _daemon = world.mirror(LIBRARY, &[]);
    world.register_with("book", &[("lookups", "shelf_id"), ("sorted_by", "id"), ("invalidates", "page:{id}")]);
    world.register_with("book", &[("cache_name", "card"), ("format", "hash"), ("ttl_seconds", "600")]);
    world.settles_as(&world.cache("shelf", "shelves", SHELVES_WITH_BOOKS), "reread");
    world.cli(&["wait"]).succeeds("");
    let key = |name: &str| world.walcache.key(name);
    let mut monitor = Monitor::of(world.redis.primary_of(&key("walcache:state")));

    // A re-read that a busy machine holds up lands later.
    let mut ids = 10..;
    eventually("a re-read to land with its cause", || {
        let id = ids.next().unwrap();
        world.sql(&format!("INSERT INTO book VALUES ({id}, 3, 'New')"));
        let exec = monitor.exec_with(&key(&format!("config.book.{id} ")));
        let (_, state) = exec.split_once(&format!("HSET {} ", key("walcache:state"))).expect(&exec);
        let checkpoint = state.split_whitespace().skip_while(|&word| word != "lsn").nth(1).expect(&exec);
        for (command, key, part) in [
            ("SADD", key("config.book.index"), id.to_string()),
            ("SADD", key("lookup.book.shelf_id.3"), id.to_string()),
            ("ZADD", key("sorted.book.id"), id.to_string()),
            ("UNLINK", key(&format!("page:{id}")), String::new()),
            ("HSET", key(&format!("config.card.{id}")), "title New".into()),
            ("PEXPIRE", key(&format!("config.card.{id}")), String::new()),
            (
                event_command,
                key(""),
                format!("cache:book,id:{id},row:{{id:{id},shelf_id:3,title:New}},lsn:{checkpoint},"),
            ),
        ] {
            let is_it = |line: &str| line.starts_with(command) && line.contains(&key) && line.contains(&part);
            assert!(exec.lines().any(is_it), "no {command} {key} {part} in\n{exec}");
        }
        world.cli(&["wait"]).succeeds("");
        holds(exec, |exec| exec.contains(&key("config.shelves.3 ")))
    })
}

#[test]
fn on_one_server() {
    let exec = lands_together(&World::new(), "PUBLISH");
    assert!(exec.lines().any(|line| line.contains(" global:config ") && line.contains("title:New")), "{exec}");
}

#[test]
fn in_one_slot_of_a_cluster_and_with_the_stream() {
    let world = World::on_redis(Redis::cluster_without_replicas());
    lands_together(&world.with("CACHE_PREFIX", "{dev}").with("WALCACHE_EVENTS", "stream"), "XADD");
}
