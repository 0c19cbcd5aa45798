//! Starting points and load that several topics share.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::{Oracle, Process, World, eventually, holds};

pub const MACHINE: &str = "
    CREATE TABLE machine (id int PRIMARY KEY, name text, status text NOT NULL DEFAULT 'published');
    INSERT INTO machine VALUES (1, 'lathe', 'published'), (2, 'mill', 'published'), (3, 'press', 'draft');";

pub const LINE: &str = "
    CREATE TABLE line (id int PRIMARY KEY, name text);
    INSERT INTO line VALUES (1, 'north'), (2, 'south');";

/// Shelves and the books on them, with the default replica identity.
pub const LIBRARY: &str = "
    CREATE TABLE shelf (id int PRIMARY KEY, name text);
    CREATE TABLE book (id int PRIMARY KEY, shelf_id int, title text);
    INSERT INTO shelf VALUES (1, 'art'), (2, 'law'), (3, 'sea');
    INSERT INTO book VALUES (1, 1, 'Blue'), (2, 1, 'Red'), (3, 2, 'Torts');";

pub const SHELVES_WITH_BOOKS: &str = "
    SELECT s.*, (SELECT json_agg(b.title ORDER BY b.id) FROM book b WHERE b.shelf_id = s.id) AS books FROM shelf s";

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

    /// Registers `query` as the cache `name`, and gives what it should hold.
    #[track_caller]
    pub fn cache(&self, table: &str, name: &str, query: &str) -> Oracle {
        self.register_query(table, name, query);
        Oracle::new(name, query)
    }

    /// Waits until a cache has settled, which must be in `mode`.
    #[track_caller]
    pub fn settles_as(&self, oracle: &Oracle, mode: &str) {
        let entry = self.reaches(&oracle.cache, "live");
        assert_eq!(entry["mode"], mode, "{}", self.cli(&["explain", &oracle.cache]).stdout);
        self.converges(oracle);
    }

    /// Waits until a cache is in `error` with `text` in its message.
    #[track_caller]
    pub fn fails_with(&self, cache: &str, text: &str) {
        eventually(&format!("cache {cache} to fail with {text:?}"), || {
            holds(self.walcache.cache_status(cache)?, |entry| {
                entry["state"] == "error" && entry["error"].as_str().is_some_and(|error| error.contains(text))
            })
        });
    }

    /// Makes each change in turn, and waits until all the caches show it. None in a faster mode may need a full sync.
    #[track_caller]
    pub fn all_follow(&self, caches: &[(Oracle, &str)], changes: &[&str]) {
        caches.iter().for_each(|(oracle, mode)| self.settles_as(oracle, mode));
        let traced = || caches.iter().filter(|(_, mode)| *mode != "refresh").map(|(oracle, _)| &oracle.cache);
        let full_syncs = || traced().map(|cache| (cache, self.full_syncs(cache))).collect::<Vec<_>>();
        let before = full_syncs();
        for change in changes {
            println!("{change:.1000}");
            self.sql(change);
            caches.iter().for_each(|(oracle, _)| self.converges(oracle));
        }
        assert_eq!(full_syncs(), before, "full syncs");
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
