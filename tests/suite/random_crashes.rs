//! Random transactions, with `kill -9` at random moments, end with Redis equal to Postgres.

use std::time::Duration;

use fastrand::Rng;

use crate::fixtures::{during, toasted};
use crate::support::{Oracle, World, seed};

const SCHEMA: &str = "
    CREATE TABLE item (id int PRIMARY KEY, status text, n bigint, body text);
    CREATE TABLE whole (LIKE item INCLUDING ALL);
    ALTER TABLE whole REPLICA IDENTITY FULL;";

fn statement(rng: &mut Rng) -> String {
    let table = if rng.bool() { "item" } else { "whole" };
    let (id, other, n) = (rng.u8(..30), rng.u8(..30), rng.i64(..));
    let status = ["'published'", "'published'", "'published'", "'draft'", "NULL"][rng.usize(..5)];
    let body = match rng.u8(..4) {
        0 => "NULL".into(),
        1 => r#"E'"quoted" \\ \n é'"#.into(),
        _ => toasted(rng.u64(..)),
    };
    match rng.u8(..100) {
        0..35 => format!("INSERT INTO {table} VALUES ({id}, {status}, {n}, {body}) ON CONFLICT DO NOTHING"),
        35..50 => format!("UPDATE {table} SET n = {n} WHERE id BETWEEN {id} AND {id} + 3"),
        50..65 => format!("UPDATE {table} SET status = {status} WHERE id = {id}"),
        65..72 => format!("UPDATE {table} SET body = {body} WHERE id = {id}"),
        72..87 => {
            format!("UPDATE {table} SET id = {other} WHERE id = {id} AND {other} NOT IN (SELECT id FROM {table})")
        }
        87..96 => format!("DELETE FROM {table} WHERE id = {id}"),
        96..99 => format!("SAVEPOINT undone; DELETE FROM {table}; ROLLBACK TO undone"),
        _ => format!("TRUNCATE {table}"),
    }
}

fn transaction(rng: &mut Rng) -> String {
    let statements: Vec<_> = (0..rng.u8(1..6)).map(|_| statement(rng)).collect();
    format!("BEGIN; {}; {}", statements.join("; "), if rng.u8(..10) == 0 { "ROLLBACK" } else { "COMMIT" })
}

#[test]
fn redis_ends_equal_to_postgres() {
    let mut rng = Rng::with_seed(seed());
    let world = World::new();
    let oracles = [Oracle::published("item"), Oracle::published("whole")];
    let mut daemon = world.mirror(SCHEMA, &oracles);
    let mut session = world.postgres.connect();

    // A check after each round, since later changes would paper over an earlier loss.
    for _ in 0..6 {
        let mut load = rng.fork();
        let write = || {
            session.batch_execute(&transaction(&mut load)).unwrap();
            std::thread::sleep(Duration::from_millis(load.u64(..6)));
        };
        daemon = during(write, || {
            for _ in 0..rng.u8(1..3) {
                // Not a wait: this picks the moment, which may fall in start-up, replay or streaming.
                std::thread::sleep(Duration::from_millis(rng.u64(..250)));
                daemon.kill();
                daemon = world.walcache.spawn(&["run"]);
            }
            daemon
        });
        for oracle in &oracles {
            world.converges(oracle);
        }
    }
}
