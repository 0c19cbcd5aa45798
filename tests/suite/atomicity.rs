//! A reader never sees half a transaction, a row going back, or a checkpoint that is not true of the rows.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use serde_json::Value;

use crate::fixtures::during;
use crate::support::{Oracle, World, eventually, holds, seed};

const TABLES: [&str; 2] = ["checking", "savings"];
const ACCOUNTS: i64 = 4;

/// A re-read cache, whose rows add up to zero only if each comes from one snapshot.
const PAIRS: &str = "SELECT id, c.version, c.balance + s.balance AS total FROM checking c JOIN savings s USING (id)";

/// What Redis held at one moment.
struct View {
    accounts: Vec<Value>,
    checkpoint: u64,
    pairs: Vec<Value>,
    /// The position in their freshness key, while there is one.
    pairs_fresh_at: Option<u64>,
}

fn position(lsn: &str) -> u64 {
    lsn.split('/').fold(0, |high, half| high << 32 | u64::from_str_radix(half, 16).unwrap())
}

fn sum(rows: &[Value], column: &str) -> i64 {
    rows.iter().map(|row| row[column].as_i64().unwrap()).sum()
}

/// One `MULTI`, which also checks the indexes and `global:config` against the row keys.
fn look(connection: &mut redis::Connection) -> View {
    let accounts = || TABLES.into_iter().flat_map(|table| (1..=ACCOUNTS).map(move |id| (table, id.to_string())));
    let keys: Vec<_> = accounts().map(|(table, id)| format!("config.{table}.{id}")).collect();
    let (rows, global, checking, savings, checkpoint, fresh): (Vec<String>, String, i64, i64, String, Option<String>) =
        redis::pipe()
            .atomic()
            .mget(keys)
            .get("global:config")
            .scard("config.checking.index")
            .scard("config.savings.index")
            .hget("walcache:state", "lsn")
            .get("walcache:fresh:pairs")
            .query(connection)
            .unwrap();
    assert_eq!((checking, savings), (ACCOUNTS, ACCOUNTS));
    let global: Value = serde_json::from_str(&global).unwrap();
    let rows: Vec<Value> = rows.iter().map(|row| serde_json::from_str(row).unwrap()).collect();
    for ((table, id), row) in accounts().zip(&rows) {
        assert_eq!(&global[table][id], row, "global:config differs from the row key");
    }
    let fresh = fresh.map(|text| serde_json::from_str::<Value>(&text).unwrap());
    View {
        accounts: rows,
        checkpoint: position(&checkpoint),
        pairs_fresh_at: fresh.map(|fresh| position(fresh["lsn"].as_str().unwrap())),
        pairs: global["pairs"].as_object().unwrap().values().cloned().collect(),
    }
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

    world.settles_as(&world.cache("checking", "pairs", PAIRS), "reread");

    // For each transfer, a position before its commit and one at or after its end.
    let mut commits = Vec::new();
    let mut session = world.postgres.connect();
    let transfer = || {
        let (id, amount) = (rng.i64(1..=ACCOUNTS), rng.i32(-100_000..100_000));
        let [debit, credit] = [(TABLES[0], -amount), (TABLES[1], amount)].map(|(table, change)| {
            format!("UPDATE {table} SET balance = balance + {change}, version = version + 1 WHERE id = {id};")
        });
        commits.push([format!("BEGIN; {debit} {credit}"), "COMMIT".into()].map(|sql| {
            session.batch_execute(&sql).unwrap();
            position(session.query_one("SELECT pg_current_wal_insert_lsn()::text", &[]).unwrap().get(0))
        }));
        std::thread::sleep(Duration::from_micros(rng.u64(..1000)));
    };

    let mut connection = world.redis.connect();
    let mut last = look(&mut connection);
    // Positions, with how many transfers the direct caches or the pairs showed beside them.
    let (mut checkpoints, mut leases) = (BTreeSet::new(), BTreeSet::new());
    let states_seen = AtomicI64::new(0);
    let read = || {
        let view = look(&mut connection);
        assert_eq!(sum(&view.accounts, "balance"), 0, "half a transfer: {:?}", view.accounts);
        assert!(view.pairs.iter().all(|pair| pair["total"] == 0), "two snapshots in a row: {:?}", view.pairs);
        for (now, before) in view.accounts.iter().zip(&last.accounts) {
            assert!(now["version"].as_i64() >= before["version"].as_i64(), "{before} went back to {now}");
        }
        checkpoints.insert((view.checkpoint, sum(&view.accounts, "version") as usize / 2));
        leases.extend(view.pairs_fresh_at.map(|lsn| (lsn, sum(&view.pairs, "version") as usize)));
        states_seen.fetch_add((view.accounts != last.accounts).into(), Ordering::Relaxed);
        last = view;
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

    let may_have_ended = |lsn| commits.partition_point(|&[before, _]| before < lsn);
    let have_ended = |lsn| commits.partition_point(|&[_, after]| after <= lsn);
    for (lsn, shown) in checkpoints {
        let allowed = have_ended(lsn)..=may_have_ended(lsn);
        assert!(allowed.contains(&shown), "{shown} transfers at the checkpoint {lsn:X}, and not {allowed:?}");
    }
    assert!(!leases.is_empty());
    for (lsn, shown) in leases {
        assert!(shown >= have_ended(lsn), "{shown} transfers are fresh at {lsn:X}, and not {}", have_ended(lsn));
    }
}
