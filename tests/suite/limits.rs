//! Heavy load, and what happens at and past each limit.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::every_mode::both_modes;
use crate::fixtures::{LINE, MACHINE, during, line, machine};
use crate::support::{Oracle, Postgres, Redis, World, equal, eventually, eventually_within};

const BIG: &str = "CREATE TABLE big (id int PRIMARY KEY, name text);";

/// The sizes that readers see the index of `big` at, while one transaction inserts `rows` rows.
fn sizes_during_an_insert_of(rows: u32) -> BTreeSet<u32> {
    let (world, big) = (World::new(), Oracle::table("big"));
    let _daemon = world.mirror(BIG, std::slice::from_ref(&big));
    let syncs = world.full_syncs("big");
    let size = || world.redis.command::<u32>(&["SCARD", "config.big.index"]);
    let mut sizes = BTreeSet::from([0, rows]);
    let watch = || {
        sizes.insert(size());
        std::thread::sleep(Duration::from_millis(1));
    };
    during(watch, || {
        world.sql(&format!("INSERT INTO big SELECT generate_series(1, {rows})"));
        eventually_within(Duration::from_secs(120), "the last row", || equal(size(), rows));
    });
    world.settles(&big);
    assert_eq!(world.full_syncs("big"), syncs);
    sizes
}

#[test]
fn a_hundred_thousand_rows_land_at_once() {
    assert_eq!(sizes_during_an_insert_of(100_000), [0, 100_000].into());
}

#[test]
fn a_larger_transaction_lands_in_pieces() {
    assert!(sizes_during_an_insert_of(110_000).len() > 2);
}

#[test]
fn rows_of_many_mebibytes_arrive_and_one_past_the_limit_is_a_dead_letter() {
    let world = World::new().with("WALCACHE_GLOBAL_KEY", "off");
    let (_daemon, oracles) = (world.mirror(BIG, &[]), both_modes("big"));
    world.fill_modes("big", &oracles);
    let dead_letters_reach = |count: u32| {
        for Oracle { cache, .. } in &oracles {
            eventually("dead letters", || equal(world.walcache.cache_status(cache)?["dead_letters"].clone(), count));
        }
    };
    world.sql("INSERT INTO big VALUES (1, repeat('x', 6 << 20)), (2, 'small')");
    world.recovers("big", &oracles);
    world.sql("UPDATE big SET name = repeat('x', 32 << 20) WHERE id = 1");
    dead_letters_reach(1);
    for Oracle { cache, query, .. } in &oracles {
        world.settles(&Oracle::new(cache, &format!("{query} WHERE id = 2")));
    }
    world.sql("UPDATE big SET name = 'small again' WHERE id = 1");
    dead_letters_reach(0);
    world.recovers("big", &oracles);
}

#[test]
fn the_largest_cache_leaves_the_global_key_until_it_fits_again() {
    let (world, big) = (World::new().with("WALCACHE_EVENTS", "off"), Oracle::table("big"));
    let daemon = world.mirror(&[BIG, LINE].concat(), &[big.clone(), line()]);
    let is_left_out = |expected: bool| {
        let found = || Ok::<_, String>(world.walcache.cache_status("big")?["too_large_for_global"].clone());
        eventually_within(Duration::from_secs(120), "status to say so", || equal(found()?, expected));
    };
    world.sql("INSERT INTO big SELECT n, repeat('x', 1 << 20) FROM generate_series(1, 70) n");
    is_left_out(true);
    assert!(daemon.log().contains("64 MiB"));
    world.recovers("line", &[line()]);
    world.settles(&big.clone().not_in_global());
    world.sql("DELETE FROM big WHERE id > 2");
    is_left_out(false);
    world.recovers("big", &[big, line()]);
}

#[test]
fn a_redis_outage_under_heavy_writes_is_caught_up_from_the_wal() {
    let world = World::on(Postgres::new(&[]), Redis::new(&["--appendonly", "yes"]));
    let _daemon = world.mirror_every_mode();
    let syncs = world.full_syncs("machine");
    world.redis.stop();
    world.sql(
        "DO $$ BEGIN FOR round IN 1..300 LOOP
             INSERT INTO machine SELECT n, round FROM generate_series(round * 10, round * 10 + 99) n
                 ON CONFLICT (id) DO UPDATE SET name = excluded.name;
             DELETE FROM machine WHERE id = round * 7;
             COMMIT;
         END LOOP; END $$",
    );
    world.redis.start();
    world.recovers_every_mode();
    assert_eq!(world.full_syncs("machine"), syncs);
}

#[test]
fn heavy_writes_to_other_tables_keep_no_wal() {
    let world = World::new();
    let _daemon = world.mirror(&[MACHINE, "CREATE TABLE other (n int)"].concat(), &[machine()]);
    let mut application = world.postgres.connect();
    let write = move || {
        let sql = "TRUNCATE other; INSERT INTO other SELECT generate_series(1, 2000); SELECT pg_sleep(0.01)";
        application.batch_execute(sql).unwrap();
    };
    let start = world.postgres.value("SELECT pg_current_wal_lsn()");
    during(write, || {
        eventually("the slot to let go of WAL", || {
            // Postgres moves restart_lsn only to a list of running transactions, which a checkpoint writes.
            world.sql("CHECKPOINT");
            let moved = format!("SELECT restart_lsn - '{start}' > 5e6 FROM pg_replication_slots");
            equal(world.postgres.value(&moved), "t")
        });
    });
    world.recovers("machine", &[machine()]);
}
