//! Filling a Redis server's memory.

use super::{Commands, Server, eventually, holds};

impl Server {
    /// Runs `action` while it also holds `count` keys of someone else's, of `bytes` each.
    pub fn with_filler(&self, count: usize, bytes: usize, action: impl FnOnce()) {
        let keys: Vec<_> = (0..count).map(|n| format!("filler:{n}")).collect();
        let pairs: Vec<_> = keys.iter().map(|key| (key, "x".repeat(bytes))).collect();
        self.with(|connection| redis::cmd("MSET").arg(&pairs).exec(connection)).unwrap();
        action();
        self.with(|connection| redis::cmd("DEL").arg(&keys).exec(connection)).unwrap();
    }

    /// Makes it evict about a quarter of its keys.
    pub fn evict(&self) {
        self.with_filler(200, 20_000, || {
            let info = |field| self.command::<redis::InfoDict>(&["INFO"]).get::<u64>(field).unwrap();
            let (evicted, limit) = (info("evicted_keys"), info("used_memory") - 1_000_000);
            self.run(&["CONFIG", "SET", "maxmemory-policy", "allkeys-random"]);
            self.run(&["CONFIG", "SET", "maxmemory", &limit.to_string()]);
            eventually("evictions", || holds(info("evicted_keys"), |&now| now > evicted));
            self.set_full(false);
            self.run(&["CONFIG", "SET", "maxmemory-policy", "noeviction"]);
        });
    }

    /// Has it refuse every write that takes memory, or take them again.
    pub fn set_full(&self, is_full: bool) {
        self.run(&["CONFIG", "SET", "maxmemory", if is_full { "1" } else { "0" }]);
    }
}
