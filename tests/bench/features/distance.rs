//! Servers that are far away.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use super::steps::{change_ms, items, register, seconds, stalls, until_applied};
use crate::report::{Figure, figure};
use crate::support::World;
use crate::workload::{self, TABLE};

/// Half of the round trip.
const ONE_WAY: Duration = Duration::from_micros(2500);

/// A loopback port that leads to `server`, with delay but no limit on bandwidth.
fn far(server: u16) -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, server)) else { return };
            carry(client.try_clone().unwrap(), server.try_clone().unwrap());
            carry(server, client);
        }
    });
    port
}

fn carry(mut from: TcpStream, mut to: TcpStream) {
    to.set_nodelay(true).unwrap();
    let (sender, in_flight) = sync_channel(1024);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && sender.send((Instant::now() + ONE_WAY, buffer[..length].to_vec())).is_ok()
        {}
    });
    std::thread::spawn(move || {
        _ = in_flight.iter().try_for_each(|(due, bytes): (Instant, Vec<u8>)| {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        });
        to.shutdown(Shutdown::Both)
    });
}

/// Only the daemon is far away: the writer, the subscriber and `wait` are not.
pub fn delay(world: &World, rows: u64) -> Vec<Figure> {
    workload::load(world, rows, rows);
    world.run().terminate();
    let moved = |url: String, port: u16| url.replace(&format!(":{port}"), &format!(":{}", far(port)));
    let settings = world.walcache.with("DATABASE_URL", &moved(world.postgres.url(), world.postgres.port()));
    let mut daemon = settings.with("REDIS_URL", &moved(world.redis.url(), world.redis.port())).spawn(&["run"]);
    daemon.wait_until("walcache to stream", || workload::is_streaming(world));
    until_applied(world);
    stalls(world, &[&items()], || {
        register(world, TABLE, &items());
        let fill = until_applied(world);
        let update =
            change_ms(world, TABLE, 1, (1..=50).map(|id| format!("UPDATE item SET name = '' WHERE id = {id}")));
        let write = seconds(|| workload::commit(world, rows + 1, 2 * rows, 1));
        let burst = write * 1e3 + until_applied(world);
        vec![figure("fill ms", fill), figure("update ms", update), figure("1-row tx/s", rows as f64 * 1e3 / burst)]
    })
}
