//! The programs that are compared, each run as a black box.

use std::path::Path;
use std::process::Command;

use crate::support::{Commands, Oracle, Process, Redis, Signal, World, equal};
use crate::workload::{self, TABLE};

pub fn all() -> Vec<Box<dyn Contender>> {
    // Debezium writes a time with `Z` and six decimals.
    let in_debeziums_form = r#"SELECT id, status, name, line_id, price, weight, active, serial, spec,
        to_char(updated_at, 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"') AS updated_at FROM item"#;
    vec![
        Box::new(Walcache { name: "lean", events: "off", in_global: false, cluster: false }),
        Box::new(Walcache { name: "defaults", events: "pubsub", in_global: true, cluster: false }),
        Box::new(Walcache { name: "cluster", events: "off", in_global: false, cluster: true }),
        Box::new(Peer { name: "node", needs: "Node 26 and npm", oracle: Oracle::table(TABLE) }),
        Box::new(Peer { name: "debezium", needs: "JDK 17 and pip", oracle: Oracle::new(TABLE, in_debeziums_form) }),
    ]
}

/// What a contender is started to do.
#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    Backfill,
    Stream,
}

pub trait Contender {
    fn name(&self) -> &'static str;

    /// Fetches and builds what it needs, or says why it cannot run here.
    fn install(&self) -> Result<(), String> {
        Ok(())
    }

    fn enters(&self, _scenario: &str) -> bool {
        true
    }

    fn configure(&self, world: World) -> World {
        world
    }

    /// Creates its slot and tells it about the table. Leaves nothing running.
    fn prepare(&self, world: &World);

    /// Starts it, and waits for nothing.
    fn start(&self, world: &World, job: Job) -> Process;

    /// Whether it follows the stream and has nothing else to do.
    fn is_streaming(&self, world: &World) -> Result<(), String>;

    /// Whether what it writes beside the rows and the index is there too.
    fn has_finished(&self, _world: &World, _rows: u64) -> bool {
        true
    }

    /// How often it has chosen to read the whole table.
    fn full_syncs(&self, _world: &World) -> u64 {
        0
    }

    /// What Redis must hold.
    fn oracle(&self) -> Oracle;
}

struct Walcache {
    name: &'static str,
    events: &'static str,
    in_global: bool,
    /// Its keys spread over three primaries.
    cluster: bool,
}

impl Contender for Walcache {
    fn name(&self) -> &'static str {
        self.name
    }

    fn enters(&self, scenario: &str) -> bool {
        match scenario {
            "catch-up" => self.name == "lean",
            _ => !self.cluster || scenario.starts_with("drain"),
        }
    }

    fn configure(&self, world: World) -> World {
        let world = if self.cluster { World::on(world.postgres, Redis::cluster_without_replicas()) } else { world };
        world.with("WALCACHE_EVENTS", self.events)
    }

    fn prepare(&self, world: &World) {
        world.run().terminate();
        world.register_with(TABLE, &[("in_global", &self.in_global.to_string())]);
    }

    fn start(&self, world: &World, _: Job) -> Process {
        world.walcache.spawn(&["run"])
    }

    fn is_streaming(&self, world: &World) -> Result<(), String> {
        equal(&world.walcache.cache_status(TABLE)?["state"], "live")
    }

    fn has_finished(&self, world: &World, rows: u64) -> bool {
        if self.cluster {
            // The index may be ahead of the rows on other nodes. Each node has some of the last rows.
            let last: Vec<_> = (rows - 50..=rows).map(|id| format!("{}{id}", workload::KEY_STEM)).collect();
            return world.redis.try_values(&last).unwrap().iter().all(Option::is_some);
        }
        // Too long to be anything but the rows. The check after the run looks closer.
        !self.in_global || world.redis.command::<u64>(&["STRLEN", "global:config"]) > rows * 200
    }

    fn full_syncs(&self, world: &World) -> u64 {
        world.walcache.cache_status(TABLE).unwrap()["full_syncs"].as_u64().expect("a count of full syncs")
    }

    fn oracle(&self) -> Oracle {
        let oracle = Oracle::published(TABLE);
        if self.in_global { oracle } else { oracle.not_in_global() }
    }
}

/// A program in `tests/peers`. It keeps its dependencies in `PEER_CACHE`, which `scripts/bench` sets.
struct Peer {
    name: &'static str,
    needs: &'static str,
    oracle: Oracle,
}

impl Peer {
    fn script(&self, name: &str) -> Command {
        Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/peers").join(self.name).join(name))
    }
}

impl Contender for Peer {
    fn name(&self) -> &'static str {
        self.name
    }

    /// Debezium would take minutes over that backlog, and is not the best peer in any other.
    fn enters(&self, scenario: &str) -> bool {
        scenario != "catch-up" || self.name == "node"
    }

    fn install(&self) -> Result<(), String> {
        match self.script("install").status() {
            Ok(status) if status.success() => Ok(()),
            _ => Err(format!("tests/peers/{}/install failed. It needs {}.", self.name, self.needs)),
        }
    }

    fn prepare(&self, world: &World) {
        workload::create_slot(world);
    }

    fn start(&self, world: &World, job: Job) -> Process {
        let mut command = self.script("run");
        command.env("DATABASE_URL", world.postgres.url()).env("REDIS_URL", world.redis.url());
        command.envs([("CACHE_PREFIX", ""), ("SLOT", "peer"), ("PUBLICATION", "peer"), ("TABLES", TABLE)]);
        command.env("SNAPSHOT", if job == Job::Backfill { "1" } else { "0" }).env_remove("PGSSLMODE");
        Process::spawn(&mut command, Signal::SIGKILL)
    }

    fn is_streaming(&self, world: &World) -> Result<(), String> {
        workload::is_streaming(world)
    }

    fn oracle(&self) -> Oracle {
        self.oracle.clone().not_in_global()
    }
}
