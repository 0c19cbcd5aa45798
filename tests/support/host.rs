//! What tests take from the machine: ports, folders, settings and programs.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;

use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

/// A loopback TCP port that stays ours while its server is down.
///
/// Binding port 0 and closing it races with other tests and with outgoing connections. So the port comes from below
/// the ephemeral range, and the UDP port of the same number is held as a lock that every test process respects.
pub struct Port {
    pub number: u16,
    _locks: Vec<UdpSocket>,
}

impl Port {
    pub fn reserve() -> Self {
        Self::claim(32_000, &[0])
    }

    /// A cluster's node also listens 10,000 above its port.
    pub fn reserve_with_bus() -> Self {
        Self::claim(22_000, &[0, 10_000])
    }

    fn claim(below: u16, offsets: &[u16]) -> Self {
        let lock = |number| {
            let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            // It must not listen: a child that another thread is starting has a copy for a moment, and would keep the port.
            let probe = Socket::new(Domain::IPV4, Type::STREAM, None).ok()?;
            probe.set_reuse_address(true).ok()?;
            probe.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, number)).into()).ok()?;
            Some(lock)
        };
        let claim = |number: u16| {
            Some(Self { number, _locks: offsets.iter().map(|offset| lock(number + offset)).collect::<Option<_>>()? })
        };
        (0..1000).find_map(|_| claim(fastrand::u16(12_000..below))).expect("a free loopback port")
    }
}

/// A folder that is removed on drop: under `WALCACHE_TEST_DIR`, else in memory if there is room.
pub fn scratch_dir() -> TempDir {
    const MEMORY: &str = "/dev/shm";
    let roomy = || nix::sys::statvfs::statvfs(MEMORY).is_ok_and(|fs| fs.blocks_available() >= 1 << 20); // 4 GiB of pages
    let parent = match std::env::var_os("WALCACHE_TEST_DIR") {
        Some(dir) => PathBuf::from(dir),
        None if roomy() => PathBuf::from(MEMORY),
        None => std::env::temp_dir(),
    };
    tempfile::Builder::new().prefix("walcache-").tempdir_in(parent).expect("a scratch folder")
}

/// The number in an environment variable.
pub fn setting<T: FromStr>(name: &str, default: T) -> T {
    std::env::var(name).map_or(default, |text| text.trim().parse().unwrap_or_else(|_| panic!("{name} is a number")))
}

/// The seed of a randomised test: `WALCACHE_TEST_SEED`, else a fixed one.
pub fn seed() -> u64 {
    let seed = setting("WALCACHE_TEST_SEED", 1);
    println!("WALCACHE_TEST_SEED={seed}");
    seed
}

/// A program that only some checks need. Where it is missing, this says that they are skipped.
pub fn optional_tool(name: &str) -> Option<Command> {
    let found = Command::new(name).arg("--version").output().is_ok_and(|output| output.status.success());
    if !found {
        skip(name);
    }
    found.then(|| Command::new(name))
}

/// Says that a check is left out for want of something.
pub fn skip(needed: &str) {
    // Not `eprintln!`, which the test runner hides.
    _ = writeln!(std::io::stderr(), "SKIPPED: a check that needs {needed}, which is not installed");
}
