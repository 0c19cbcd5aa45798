//! A backlog that would take far longer to replay than the caches take to sync.

use crate::fixtures::{LIBRARY, SHELVES_WITH_BOOKS};
use crate::support::{Commands, Oracle, World};

const COUNTERS: &str = "
    CREATE TABLE counter (id int PRIMARY KEY, hits int);
    INSERT INTO counter SELECT n, 0 FROM generate_series(1, 100) n;";
/// It ends with changes that only a sync or a whole replay can bring.
const BACKLOG: &str = "
    DO $$ BEGIN
        FOR round IN 1..6000 LOOP UPDATE counter SET hits = round; COMMIT; END LOOP;
        DELETE FROM counter WHERE id = 1; UPDATE book SET shelf_id = 3 WHERE id = 1;
    END $$";

/// `begin` is what a transaction does that stays open until the caches have caught up.
fn is_skipped(begin: Option<&str>) {
    let world = World::new();
    let daemon = world.mirror(&[COUNTERS, LIBRARY].concat(), &[Oracle::table("counter")]);
    let caches = [Oracle::table("counter"), world.cache("shelf", "shelves", SHELVES_WITH_BOOKS)];
    let are_right = || {
        world.cli(&["wait"]).succeeds("");
        caches.each_ref().map(|oracle| world.compare(oracle).map(|()| world.full_syncs(&oracle.cache)).unwrap())
    };
    assert_eq!(are_right(), [1, 1]);
    daemon.terminate();
    world.sql(BACKLOG);
    let open = begin.map(|sql| world.postgres.begin(sql));
    let events = world.subscribe("counter");

    let daemon = world.run();
    daemon.logs("replaying the backlog would take");
    assert_eq!(are_right(), [2, 2]);
    // Subscribers hear of what has changed, as in a replay.
    while events.next()["op"] != "delete" {}
    // Postgres would not make a new slot until that transaction has ended.
    assert_eq!(daemon.log().contains("created the slot"), open.is_none());
    open.into_iter().for_each(|mut session| session.batch_execute("COMMIT").unwrap());
    world.sql("UPDATE counter SET hits = -1 WHERE id = 2; UPDATE book SET shelf_id = 2 WHERE id = 1");
    assert_eq!(are_right(), [2, 2]);
}

#[test]
fn it_is_skipped() {
    is_skipped(None);
}

#[test]
fn a_transaction_that_was_open_meanwhile_is_not_lost() {
    is_skipped(Some("INSERT INTO counter VALUES (777, 7); DELETE FROM book WHERE id = 3"));
}

#[test]
fn it_is_replayed_for_a_cache_that_invalidates() {
    let world = World::new();
    let daemon = world.mirror(&[COUNTERS, LIBRARY].concat(), &[Oracle::table("counter")]);
    world.register_with("book", &[("invalidates", "app:{title}")]);
    world.settles(&Oracle::table("book"));
    daemon.terminate();
    world.sql(BACKLOG);
    world.sql("UPDATE book SET title = 'Brief' WHERE id = 2");
    world.redis.run(&["SET", "app:Brief", "filled from that version"]);
    world.sql("UPDATE book SET title = 'Red' WHERE id = 2");

    let _daemon = world.run();
    world.settles(&Oracle::table("counter"));
    world.cli(&["wait"]).succeeds("");
    assert_eq!((world.redis.get("app:Brief"), world.full_syncs("counter")), (None, 1));
}
