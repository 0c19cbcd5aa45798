//! What a change makes walcache ask Postgres: nothing for a direct cache, and just the affected ids of a re-read one.

use crate::fixtures::{LIBRARY, MACHINE, SHELVES_WITH_BOOKS, machine, toasted};
use crate::support::{Oracle, Signal, World};

#[test]
fn a_direct_cache_follows_a_table_that_no_query_can_read() {
    let world = World::new();
    let large = format!("UPDATE machine SET name = {} WHERE id = 1", toasted(1));
    let mut daemon = world.mirror(&[MACHINE, &large].concat(), &[machine()]);
    daemon.signal(Signal::SIGSTOP);
    // The large value is not in the WAL, but it is in Redis.
    world.sql(
        "INSERT INTO machine VALUES (4, 'saw'); UPDATE machine SET id = 5 WHERE id = 1;
         UPDATE machine SET status = 'published' WHERE id = 3; DELETE FROM machine WHERE id = 2",
    );
    world.sql("CREATE TABLE expected AS TABLE machine");
    let _lock = world.postgres.begin("LOCK machine");
    daemon.signal(Signal::SIGCONT);
    world.converges(&Oracle::new("machine", "TABLE expected"));
}

#[test]
fn only_the_affected_ids_are_read_again() {
    let world = World::new();
    let stamp = "CREATE SEQUENCE round;
                 CREATE FUNCTION stamp(int) RETURNS bigint IMMUTABLE LANGUAGE plpgsql
                     AS 'BEGIN RETURN (SELECT last_value FROM round); END'";
    let _daemon = world.mirror(&[LIBRARY, stamp].concat(), &[]);
    world.settles_as(
        &world.cache("shelf", "shelves", &format!("SELECT *, stamp(id) FROM ({SHELVES_WITH_BOOKS}) q")),
        "reread",
    );
    for (round, change, last_read) in [
        (2, "UPDATE shelf SET name = 'war' WHERE id = 1", [2, 1, 1]),
        (3, "UPDATE book SET shelf_id = 3 WHERE id = 3", [2, 3, 3]),
        (4, "DELETE FROM book WHERE id = 3", [2, 3, 4]),
    ] {
        world.sql(&format!("SELECT setval('round', {round}); {change}"));
        world.cli(&["wait"]).succeeds("");
        assert_eq!(["1", "2", "3"].map(|id| world.row("shelves", id).unwrap()["stamp"].take()), last_read, "{change}");
    }
}
