//! Commands, restarts and subscribers, on the usual table.

use super::steps::{command_ms, filled, full_syncs, items, seconds, stalls, until_applied};
use crate::report::{Figure, figure, median};
use crate::support::{Commands, Oracle, World, equal, eventually, holds};
use crate::workload::{self, TABLE};

pub fn verify(world: &World, rows: u64) -> Vec<Figure> {
    let _daemon = filled(world, rows);
    stalls(world, &[&items()], || vec![figure("ms", command_ms(world, &["verify", TABLE]))])
}

pub fn resync(world: &World, rows: u64) -> Vec<Figure> {
    let _daemon = filled(world, rows);
    stalls(world, &[&items()], || vec![figure("ms", command_ms(world, &["resync", TABLE]))])
}

pub fn removal(world: &World, rows: u64) -> Vec<Figure> {
    let _daemon = filled(world, rows);
    let figures = stalls(world, &[], || {
        let took = seconds(|| {
            world.sql("DELETE FROM kv_cache_table");
            // Only bookkeeping stays.
            eventually("the keys to go", || holds(world.redis.command::<u64>(&["DBSIZE"]), |&keys| keys < 10));
        });
        vec![figure("ms", took * 1e3)]
    });
    world.vanishes(TABLE);
    figures
}

/// With the defaults, so that `global:config` has to be taken up again.
pub fn restart(world: &World, rows: u64) -> Vec<Figure> {
    workload::load(world, rows, rows);
    let daemon = world.run();
    world.register(TABLE);
    until_applied(world);
    let stop = seconds(|| daemon.terminate());
    world.sql("UPDATE item SET name = 'changed' WHERE id = 1");
    let mut daemon = None;
    let figures = stalls(world, &[&Oracle::table(TABLE)], || {
        let start = seconds(|| {
            daemon = Some(world.walcache.spawn(&["run"]));
            eventually("the change", || equal(&world.row(TABLE, "1").unwrap()["name"], "changed"));
        });
        vec![figure("stop ms", stop * 1e3), figure("start to first change ms", start * 1e3)]
    });
    assert_eq!(full_syncs(world, TABLE), 1, "a restart caused a full sync");
    figures
}

pub fn subscribers(world: &World, count: u64) -> Vec<Figure> {
    const ROWS: u64 = 5000;
    let _daemon = filled(world, ROWS);
    let mut connections: Vec<_> = (0..count).map(|_| world.redis.connect()).collect();
    let mut subscribers: Vec<_> = connections.iter_mut().map(redis::Connection::as_pubsub).collect();
    subscribers.iter_mut().for_each(|subscriber| subscriber.subscribe("config.item").unwrap());
    stalls(world, &[&items()], || {
        let took = seconds(|| {
            std::thread::scope(|threads| {
                for subscriber in &mut subscribers {
                    threads.spawn(|| (0..ROWS).for_each(|_| _ = subscriber.get_message().expect("an event")));
                }
                world.sql("UPDATE item SET line_id = line_id + 1");
            });
        });
        vec![figure("ms", took * 1e3), figure("deliveries/s", (ROWS * count) as f64 / took)]
    })
}

pub fn wait(world: &World, rows: u64) -> Vec<Figure> {
    let _daemon = filled(world, rows);
    let after_change = |arguments: &[&str]| {
        let sample = |id| {
            world.sql(&format!("UPDATE item SET line_id = line_id + 1 WHERE id = {id}"));
            command_ms(world, arguments)
        };
        median((1..=20).map(sample).collect())
    };
    let (start, wait) = (after_change(&["--version"]), after_change(&["wait"]));
    world.compare(&items()).unwrap();
    vec![figure("wait ms", wait), figure("of which process start ms", start)]
}
