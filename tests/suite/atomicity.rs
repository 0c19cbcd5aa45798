//! A reader never sees half a transaction, or a row going back.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use serde_json::Value;

use crate::fixtures::during;
use crate::support::{Oracle, World, eventually, holds, seed};

const TABLES: [&str; 2] = ["checking", "savings"];
const ACCOUNTS: i64 = 4;

/// Every account, from one `MULTI` that also checks the indexes and `global:config` against the row keys.
fn read_accounts(connection: &mut redis::Connection) -> Vec<Value> {
    let accounts = || TABLES.into_iter().flat_map(|table| (1..=ACCOUNTS).map(move |id| (table, id.to_string())));
    let keys: Vec<_> = accounts().map(|(table, id)| format!("config.{table}.{id}")).collect();
    let (rows, global, checking, savings): (Vec<String>, String, i64, i64) = redis::pipe()
        .atomic()
        .mget(keys)
        .get("global:config")
        .scard("config.checking.index")
        .scard("config.savings.index")
        .query(connection)
        .unwrap();
    assert_eq!((checking, savings), (ACCOUNTS, ACCOUNTS));
    let global: Value = serde_json::from_str(&global).unwrap();
    let rows: Vec<Value> = rows.iter().map(|row| serde_json::from_str(row).unwrap()).collect();
    for ((table, id), row) in accounts().zip(&rows) {
        assert_eq!(&global[table][id], row, "global:config differs from the row key");
    }
    rows
}

#[test]
fn transfers_between_tables_always_add_up() {
    let mut rng = fastrand::Rng::with_seed(seed());
    let world = World::new();
    let oracles = TABLES.map(Oracle::table);
    let schema = TABLES.map(|table| {
        format!(
            "CREATE TABLE {table} (id int PRIMARY KEY, balance int, version int);
             INSERT INTO {table} SELECT id, 0, 0 FROM generate_series(1, {ACCOUNTS}) id;"
        )
    });
    let daemon = world.mirror(&schema.concat(), &oracles);

    let mut session = world.postgres.connect();
    let transfer = || {
        let amount = rng.i32(-100_000..100_000);
        let [debit, credit] = [(TABLES[0], -amount), (TABLES[1], amount)].map(|(table, change)| {
            let id = rng.i64(1..=ACCOUNTS);
            format!("UPDATE {table} SET balance = balance + {change}, version = version + 1 WHERE id = {id};")
        });
        session.batch_execute(&(debit + &credit)).unwrap();
        std::thread::sleep(Duration::from_micros(rng.u64(..1000)));
    };

    let mut connection = world.redis.connect();
    let mut last = read_accounts(&mut connection);
    let states_seen = AtomicI64::new(0);
    let read = || {
        let rows = read_accounts(&mut connection);
        assert_eq!(
            rows.iter().map(|row| row["balance"].as_i64().unwrap()).sum::<i64>(),
            0,
            "half a transfer: {rows:?}"
        );
        for (now, before) in rows.iter().zip(&last) {
            assert!(now["version"].as_i64() >= before["version"].as_i64(), "{before} went back to {now}");
        }
        states_seen.fetch_add((rows != last).into(), Ordering::Relaxed);
        last = rows;
    };
    let watch_a_while = || {
        let enough = states_seen.load(Ordering::Relaxed) + 100;
        eventually("the reader to see changes", || holds(states_seen.load(Ordering::Relaxed), |seen| *seen >= enough));
    };

    let disturb = || {
        watch_a_while();
        daemon.kill();
        let daemon = world.run();
        watch_a_while();
        let before = world.full_syncs("savings");
        world.force_sync("");
        world.has_synced("savings", before + 1);
        watch_a_while();
        daemon
    };
    let _daemon = during(read, || during(transfer, disturb));
    for oracle in &oracles {
        world.converges(oracle);
    }
}
