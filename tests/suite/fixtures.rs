//! Starting points and load that several topics share.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::{Oracle, Process, World};

pub const MACHINE: &str = "
    CREATE TABLE machine (id int PRIMARY KEY, name text, status text NOT NULL DEFAULT 'published');
    INSERT INTO machine VALUES (1, 'lathe', 'published'), (2, 'mill', 'published'), (3, 'press', 'draft');";

pub const LINE: &str = "
    CREATE TABLE line (id int PRIMARY KEY, name text);
    INSERT INTO line VALUES (1, 'north'), (2, 'south');";

/// SQL for about 10 kB of text that does not compress, so that Postgres stores it out of line.
pub fn toasted(seed: u64) -> String {
    format!("(SELECT string_agg(md5('{seed}:' || n), '') FROM generate_series(1, 320) n)")
}

pub fn machine() -> Oracle {
    Oracle::published("machine")
}

pub fn line() -> Oracle {
    Oracle::table("line")
}

impl World {
    /// Creates `schema`, starts the daemon, and caches the table that each oracle names.
    #[track_caller]
    #[must_use = "the daemon is killed when this is dropped"]
    pub fn mirror(&self, schema: &str, oracles: &[Oracle]) -> Process {
        self.sql(schema);
        let daemon = self.run();
        for oracle in oracles {
            self.register(&oracle.cache);
        }
        for oracle in oracles {
            self.settles(oracle);
        }
        daemon
    }

    /// Waits until a cache equals Postgres and is `live`.
    #[track_caller]
    pub fn settles(&self, oracle: &Oracle) {
        self.converges(oracle);
        self.reaches(&oracle.cache, "live");
    }

    /// Makes a change, and waits until the cache shows it.
    #[track_caller]
    pub fn follows(&self, oracle: &Oracle, sql: &str) {
        self.sql(sql);
        self.converges(oracle);
    }

    #[track_caller]
    pub fn full_syncs(&self, cache: &str) -> u64 {
        self.reaches(cache, "live")["full_syncs"].as_u64().expect("a count of full syncs")
    }
}

/// Repeats `background` on another thread for as long as `foreground` runs.
pub fn during<T>(mut background: impl FnMut() + Send, foreground: impl FnOnce() -> T) -> T {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                background();
            }
        });
        let _also_on_panic = Done(&done);
        foreground()
    })
}
