//! Caches of one table in several modes, and the check that a fault on Postgres's side ends in.

use crate::fixtures::{MACHINE, machine};
use crate::support::{Oracle, Process, World, equal, eventually};

/// A direct and a re-read cache of `table`, named `<table>` and `<table>_reread`.
pub fn both_modes(table: &str) -> [Oracle; 2] {
    [Oracle::table(table), Oracle::new(&format!("{table}_reread"), &format!("SELECT *, id + 1 AS next FROM {table}"))]
}

/// A direct, a re-read and a refresh cache of `machine`.
pub fn every_mode() -> [Oracle; 3] {
    let [_, reread] = both_modes("machine");
    [machine(), reread, Oracle::new("machine_newest", "SELECT * FROM machine ORDER BY id DESC LIMIT 2")]
}

impl World {
    /// Registers caches of `table`: a direct one with the default query, then a re-read and perhaps a refresh one.
    #[track_caller]
    pub fn register_modes(&self, table: &str, oracles: &[Oracle]) {
        self.register(table);
        oracles[1..].iter().for_each(|oracle| self.register_query(table, &oracle.cache, &oracle.query));
    }

    /// Registers them as [`World::register_modes`] does, and waits until each is filled, in its mode.
    #[track_caller]
    pub fn fill_modes(&self, table: &str, oracles: &[Oracle]) {
        self.register_modes(table, oracles);
        for (oracle, mode) in oracles.iter().zip(["direct", "reread", "refresh"]) {
            self.converges(oracle);
            assert_eq!(self.reaches(&oracle.cache, "live")["mode"], mode);
        }
    }

    #[track_caller]
    #[must_use = "the daemon is killed when this is dropped"]
    pub fn mirror_every_mode(&self) -> Process {
        let daemon = self.mirror(MACHINE, &[]);
        self.fill_modes("machine", &every_mode());
        daemon
    }

    /// Waits until the caches of `table` equal Postgres, and again after a write, which shows that it is followed.
    #[track_caller]
    pub fn recovers(&self, table: &str, oracles: &[Oracle]) {
        oracles.iter().for_each(|oracle| self.settles(oracle));
        self.sql(&format!("UPDATE {table} SET name = name || '+' WHERE id = (SELECT max(id) FROM {table})"));
        oracles.iter().for_each(|oracle| self.converges(oracle));
    }

    #[track_caller]
    pub fn recovers_every_mode(&self) {
        self.recovers("machine", &every_mode());
    }

    /// Waits until a query gives true.
    #[track_caller]
    pub fn postgres_shows(&self, condition: &str) {
        eventually(condition, || equal(self.postgres.value(&format!("SELECT coalesce(({condition}), false)")), "t"));
    }

    /// Waits until walcache has confirmed all the WAL that is flushed now.
    #[track_caller]
    pub fn slot_catches_up(&self) {
        let end = self.postgres.value("SELECT pg_current_wal_flush_lsn()");
        self.postgres_shows(&format!("SELECT max(confirmed_flush_lsn) >= '{end}' FROM pg_replication_slots"));
    }

    /// Uses up WAL in files of 16 MiB, without the cost of filling them.
    pub fn waste_wal(&self, files: usize) {
        for _ in 0..files {
            self.sql("SELECT pg_logical_emit_message(false, 'test', ''), pg_switch_wal()");
        }
    }
}
