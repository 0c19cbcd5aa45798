//! What each server can do alone, with nothing parsed or built. Rates are from the start to the last byte.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::latency::{Probe, USUAL_RATE};
use crate::report::{Figure, figure};
use crate::scenarios::Size;
use crate::support::{Commands, Oracle, Postgres, World, eventually};
use crate::workload::{self, KEY_STEM, TABLE};

pub type Floors = Vec<(&'static str, Vec<Figure>)>;

pub const BARE_READER: &str = "floor: bare reader";
const BATCH_ROWS: usize = 1000;

pub fn drain(world: &World, rows: u64, rows_per_transaction: u64) -> Floors {
    workload::create_slot(world);
    workload::load(world, rows, rows_per_transaction);
    let peek = "(SELECT data FROM pg_logical_slot_peek_binary_changes('peer', NULL, NULL, \
                 'proto_version', '1', 'publication_names', 'peer'))";
    let peeked = copy(world, rows, peek, "binary");
    let end = world.postgres.value("SELECT pg_current_wal_flush_lsn()");
    // Not `-`, since a reader of the pipe would take CPU too.
    let receive = |slot: &str, from: &str| {
        let mut receiver = recvlogical(world, slot, "/dev/null");
        rate(rows, || assert!(receiver.args(["--startpos", from, "--endpos", &end]).status().unwrap().success()))
    };
    // Whoever has decoded through SQL must go back to the stream, which reads that WAL again before it brings more.
    world.sql("SELECT pg_copy_logical_replication_slot('peer', 'rejoined')");
    let rejoined = 1.0 / (1.0 / peeked[0].value + 1.0 / receive("rejoined", &end)[0].value);
    vec![
        ("floor: pg_recvlogical", receive("peer", "0/0")),
        ("floor: COPY of the slot", peeked),
        ("floor: that, and back on the stream", vec![figure("rows/s", rejoined)]),
        redis_alone(world, rows),
    ]
}

pub fn backfill(world: &World, size: Size) -> Floors {
    workload::load(world, size.rows, size.rows);
    vec![("floor: COPY", copy(world, size.rows, TABLE, "text")), redis_alone(world, size.rows)]
}

pub fn latency(world: &World, size: Size) -> Floors {
    with_bare_reader(world, size, |probe| {
        let sample = probe.load(USUAL_RATE, size.steady);
        vec![(BARE_READER, probe.figures(&sample))]
    })
}

/// Lends a warm probe whose reader is at the far end of a pipe from `pg_recvlogical`, with no Redis between.
pub fn with_bare_reader<T>(world: &World, size: Size, work: impl FnOnce(&mut Probe) -> T) -> T {
    workload::create_slot(world);
    // If `work` panics, this ends with its server.
    let mut receiver = recvlogical(world, "peer", "-").stdout(Stdio::piped()).spawn().unwrap();
    eventually("pg_recvlogical to stream", || workload::is_streaming(world));
    let messages = BufReader::new(receiver.stdout.take().unwrap()).split(b'\n').map_while(Result::ok);
    // A row's name holds its id.
    let id = |message: Vec<u8>| {
        String::from_utf8_lossy(&message).split_once("Bearing \"")?.1.split_once('"')?.0.parse().ok()
    };
    let mut probe = Probe::new(world, messages.filter_map(id));
    probe.load(USUAL_RATE, size.warm_up / 4);
    let outcome = work(&mut probe);
    receiver.kill().unwrap();
    receiver.wait().unwrap();
    outcome
}

/// One of Postgres's client programs, from beside the server's own.
fn client(name: &str) -> Command {
    let initdb = std::fs::canonicalize(Postgres::tool("initdb").get_program()).unwrap();
    let mut command = Command::new(initdb.with_file_name(name));
    // Unpacked programs need the rest of the environment to find their libraries.
    for (variable, _) in std::env::vars_os().filter(|(variable, _)| variable.as_encoded_bytes().starts_with(b"PG")) {
        command.env_remove(variable);
    }
    command
}

fn recvlogical(world: &World, slot: &str, file: &str) -> Command {
    let mut command = client("pg_recvlogical");
    command.args(["--dbname", &world.postgres.url(), "--slot", slot, "--start", "--no-loop", "--fsync-interval=0"]);
    command.args(["--option=proto_version=1", "--option=publication_names=peer", "--file", file]);
    command
}

fn rate(rows: u64, work: impl FnOnce()) -> Vec<Figure> {
    let started = Instant::now();
    work();
    vec![figure("rows/s", rows as f64 / started.elapsed().as_secs_f64())]
}

/// Through `psql`, whose cost for a row is far below that of the test's own client.
fn copy(world: &World, rows: u64, what: &str, format: &str) -> Vec<Figure> {
    let mut psql = client("psql");
    psql.args([&world.postgres.url(), "--no-psqlrc", "--command=\\timing"]);
    let output = psql.arg(format!("--command=\\copy {what} TO '/dev/null' (FORMAT {format})")).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    let after = |label| printed.split_once(label)?.1.split_whitespace().next()?.parse::<f64>().ok();
    assert!(after("COPY ") >= Some(rows as f64), "COPY gave too little: {output:?}");
    vec![figure("rows/s", rows as f64 * 1e3 / after("Time: ").expect("psql's timing"))]
}

/// The table's rows as transactions of `MSET` and `SADD`, packed beforehand, with two in flight.
fn redis_alone(world: &World, rows: u64) -> (&'static str, Vec<Figure>) {
    let oracle = Oracle::table(TABLE).not_in_global();
    let all: Vec<_> = oracle.rows(&world.postgres).unwrap().into_iter().collect();
    let pack = |batch: &[(String, String)]| {
        let values: Vec<_> = batch.iter().map(|(id, row)| (format!("{KEY_STEM}{id}"), row)).collect();
        let ids: Vec<_> = batch.iter().map(|(id, _)| id).collect();
        redis::pipe().atomic().mset(&values).sadd(format!("{KEY_STEM}index"), ids).get_packed_pipeline()
    };
    let batches: Vec<_> = all.chunks(BATCH_ROWS).map(pack).collect();
    let mut connection = world.redis.connect();
    let figures = rate(rows, || {
        connection.send_packed_command(&batches[0]).unwrap();
        for next in 1..=batches.len() {
            batches.get(next).inspect(|batch| connection.send_packed_command(batch).unwrap());
            ["MULTI", "MSET", "SADD", "EXEC"].iter().for_each(|reply| _ = connection.recv_response().expect(reply));
        }
    });
    assert_eq!((workload::cached(world), world.redis.command::<u64>(&["DBSIZE"])), (rows, rows + 1));
    ("floor: Redis alone", figures)
}
