//! What is promised within a number of seconds. Other tests wait far longer, to be sure on a busy machine.

use std::time::Duration;

use crate::fixtures::{LINE, MACHINE, REPAIR_TIME, every_mode, line, machine};
use crate::support::{Commands, Oracle, World, equal, eventually_within};

#[test]
fn ddl_a_flush_a_foreign_write_and_a_mended_cause_show_within_five_seconds() {
    let world = World::new();
    let _daemon = world.mirror_every_mode();
    let all_show = |what: &str, oracles: &[Oracle]| {
        eventually_within(REPAIR_TIME, what, || oracles.iter().try_for_each(|oracle| world.compare(oracle)));
    };
    // Nothing else is written, so no message of the stream can give these away.
    world.sql("ALTER TABLE machine ADD rpm int DEFAULT 7");
    all_show("the new column", &every_mode());
    world.redis.run(&["FLUSHALL"]);
    all_show("the repair of a flush", &every_mode());
    world.redis.run(&["MSET", "config.machine.1", "{}", "config.machine_reread.9", "{}"]);
    all_show("the repair of a foreign write", &every_mode());

    world.register("line");
    world.reaches("line", "error");
    world.sql(LINE);
    all_show("the table that was missing", &[line()]);
}

#[test]
fn the_slot_advances_within_ten_seconds_while_only_other_tables_change() {
    let world = World::new();
    let _daemon = world.mirror(MACHINE, &[machine()]);
    world.sql(LINE);
    let end = world.postgres.value("SELECT pg_current_wal_lsn()");
    let confirmed = eventually_within(Duration::from_secs(10), "the slot to advance", || {
        let confirmed = world.postgres.value("SELECT confirmed_flush_lsn FROM pg_replication_slots");
        equal(world.postgres.value(&format!("SELECT '{confirmed}'::pg_lsn >= '{end}'")), "t").map(|()| confirmed)
    });
    let checkpoint = world.checkpoint();
    // Postgres is told no LSN that Redis does not hold.
    world.postgres.confirms(&format!("'{confirmed}'::pg_lsn <= '{checkpoint}'"));
}
