//! The same small work, where something beside it is large or idle.

use std::time::Duration;

use super::steps::{SAMPLES, cache_tables, change_ms, command_ms, items, oracle, register, stalls, until_applied};
use crate::report::{Figure, figure};
use crate::support::{Commands, Oracle, World};
use crate::usage::Meter;
use crate::workload::{self, TABLE};

/// Updates spread over the first `rows` rows, which take turns at making a row longer and shorter.
fn updates(rows: u64, count: u64) -> impl Iterator<Item = String> {
    (0..count)
        .map(move |n| format!("UPDATE item SET name = repeat('x', {}) WHERE id = {}", n % 30, 1 + n * 7919 % rows))
}

pub fn global(world: &World, kilobytes: u64) -> Vec<Figure> {
    let rows = kilobytes * 4;
    workload::load(world, rows, rows);
    let _daemon = world.run();
    world.register(TABLE);
    until_applied(world);
    stalls(world, &[&Oracle::table(TABLE)], || {
        let update = change_ms(world, TABLE, 1, updates(rows, SAMPLES));
        vec![figure("update ms", update), figure("kB", world.redis.command::<f64>(&["STRLEN", "global:config"]) / 1e3)]
    })
}

pub fn crowded(usual: &World, keys: u64) -> Vec<Figure> {
    const ROWS: u64 = 1000;
    // Redis 6.2 allows `DEBUG` and does not know this setting.
    let known: Vec<String> = usual.redis.command(&["CONFIG", "GET", "enable-debug-command"]);
    let world = &workload::world_with(if known.is_empty() { &[] } else { &["--enable-debug-command", "local"] });
    world.redis.run(&["DEBUG", "POPULATE", &keys.to_string(), "other"]);
    workload::load(world, ROWS, ROWS);
    let _daemon = world.run();
    stalls(world, &[&items()], || {
        register(world, TABLE, &items());
        vec![
            figure("fill ms", until_applied(world)),
            figure("update ms", change_ms(world, TABLE, 1, updates(ROWS, SAMPLES))),
            figure("resync ms", command_ms(world, &["resync", TABLE])),
        ]
    })
}

pub fn idle(world: &World, caches: u64) -> Vec<Figure> {
    const WATCHED: Duration = Duration::from_secs(3);
    let oracles: Vec<_> = (0..caches).map(|n| oracle(&format!("t{n}"), &format!("SELECT * FROM t{n}"))).collect();
    for Oracle { cache, .. } in &oracles {
        world.sql(&format!("CREATE TABLE {cache} (id int PRIMARY KEY); INSERT INTO {cache} VALUES (1)"));
    }
    let daemon = world.run();
    cache_tables(world, &oracles);
    until_applied(world);
    let meter = Meter::new(world, &daemon);
    std::thread::sleep(WATCHED);
    let figures = meter.cpu(["own % of a core", "Postgres %", "Redis %"], 100.0 / WATCHED.as_secs_f64());
    oracles.iter().take(10).for_each(|oracle| world.compare(oracle).unwrap());
    figures
}
