//! A cluster of three primaries with a replica each, and what an operator does to one.

use std::collections::BTreeSet;

use redis::{FromRedisValue, RedisResult};

use super::topology::{Layout, PROMPT_REPLICATION};
use super::{Commands, Port, Redis, Server, equal, eventually};

const PRIMARIES: usize = 3;
const SLOTS: usize = 16_384;
/// It fails over only when told to, so that a busy machine loses no data.
const SETTINGS: [[&str; 2]; 5] = [
    ["--cluster-enabled", "yes"],
    ["--cluster-node-timeout", "3000"],
    ["--cluster-replica-no-failover", "yes"],
    ["--cluster-allow-replica-migration", "no"],
    PROMPT_REPLICATION,
];

impl Redis {
    pub fn cluster() -> Self {
        Self::cluster_of(2 * PRIMARIES)
    }

    pub fn cluster_without_replicas() -> Self {
        Self::cluster_of(PRIMARIES)
    }

    fn cluster_of(nodes: usize) -> Self {
        let node = |_| Server::configured(Port::reserve_with_bus(), &SETTINGS.concat(), None, None);
        let servers: Vec<_> = (0..nodes).map(node).collect();
        for (index, server) in servers.iter().enumerate() {
            server.run(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
        }
        let (primaries, replicas) = servers.split_at(PRIMARIES);
        for (index, primary) in primaries.iter().enumerate() {
            let slots = Vec::from_iter(index * SLOTS / PRIMARIES..(index + 1) * SLOTS / PRIMARIES);
            primary.with(|connection| redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots).exec(connection)).unwrap();
        }
        for (index, server) in servers.iter().enumerate() {
            for other in &servers[..index] {
                server.run(&["CLUSTER", "MEET", "127.0.0.1", &other.port().to_string()]);
            }
        }
        for (primary, replica) in primaries.iter().zip(replicas) {
            let replicate = || replica.try_command::<()>(&["CLUSTER", "REPLICATE", &primary.node_id()]);
            eventually("the nodes to meet", || replicate().map_err(|error| error.to_string()));
        }
        let cluster = Self { servers, layout: Layout::Cluster };
        cluster.await_agreement();
        cluster
    }

    /// Waits until every running node serves, and all see the same cluster.
    pub fn await_agreement(&self) {
        eventually("the nodes to agree", || {
            let views: BTreeSet<_> = self.servers.iter().filter_map(Server::view).collect();
            let agreed = views.len() == 1 && views.iter().all(|(serves, _)| *serves);
            if agreed { Ok(()) } else { Err(format!("{views:#?}")) }
        });
    }

    /// Asks the first node that is up, and follows it to the key.
    pub(super) fn route<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        let mut reply = self.servers[0].try_command(words);
        for next in &self.servers[1..] {
            let Err(error) = &reply else { break };
            let port = error.redirect_node().and_then(|(address, _)| address.rsplit_once(':')?.1.parse().ok());
            reply = match port {
                Some(port) if error.code() == Some("ASK") => self.at(port).with(|connection| {
                    redis::cmd("ASKING").exec(connection)?;
                    redis::cmd(words[0]).arg(&words[1..]).query(connection)
                }),
                Some(port) => self.at(port).try_command(words),
                None if error.is_io_error() => next.try_command(words),
                None => break,
            };
        }
        reply
    }

    pub(super) fn slot_of(&self, key: &str) -> u16 {
        self.command(&["CLUSTER", "KEYSLOT", key])
    }

    pub(super) fn owner_of(&self, slot: u16) -> &Server {
        let ranges: Vec<Vec<redis::Value>> = self.command(&["CLUSTER", "SLOTS"]);
        let number = |value| redis::from_redis_value_ref::<u16>(value).unwrap();
        let range = ranges.iter().find(|range| (number(&range[0])..=number(&range[1])).contains(&slot));
        self.at(number(&range.expect("an owner")[2].as_sequence().expect("an address")[1]))
    }

    pub(super) fn promote(&self, replica: &Server, options: &[&str]) {
        replica.run(&[&["CLUSTER", "FAILOVER"], options].concat());
        eventually("the failover", || equal(replica.is_primary(), true));
        self.await_agreement();
    }

    /// Moves the slots of `keys` to `target`. Half of each slot's keys move before `midway`, and the rest after it.
    pub fn reshard(&self, keys: &[String], target: &Server, midway: impl FnOnce()) {
        let slots: BTreeSet<_> = keys.iter().map(|key| self.slot_of(key)).collect();
        let moves = slots.into_iter().map(|slot| (slot.to_string(), self.owner_of(slot)));
        let moves: Vec<_> = moves.filter(|(_, source)| source.port() != target.port()).collect();
        let (target_id, target_port) = (target.node_id(), target.port().to_string());
        let count = |slot: &str, source: &Server| source.command::<usize>(&["CLUSTER", "COUNTKEYSINSLOT", slot]);
        let migrate = |slot: &str, source: &Server, count: usize| {
            let keys: Vec<String> = source.command(&["CLUSTER", "GETKEYSINSLOT", slot, &count.to_string()]);
            let start = ["MIGRATE", "127.0.0.1", &target_port, "", "0", "30000", "KEYS"];
            if !keys.is_empty() {
                source.run(&Vec::from_iter(start.into_iter().chain(keys.iter().map(String::as_str))));
            }
        };
        for (index, (slot, source)) in moves.iter().enumerate() {
            target.run(&["CLUSTER", "SETSLOT", slot, "IMPORTING", &source.node_id()]);
            source.run(&["CLUSTER", "SETSLOT", slot, "MIGRATING", &target_id]);
            // A slot's only key moves early in every other slot.
            migrate(slot, source, (count(slot, source) + index % 2) / 2);
        }
        midway();
        let primaries = self.primaries();
        for (slot, source) in &moves {
            while count(slot, source) > 0 {
                migrate(slot, source, 100);
            }
            for node in [target, source].iter().chain(&primaries) {
                node.run(&["CLUSTER", "SETSLOT", slot, "NODE", &target_id]);
            }
        }
        self.await_agreement();
    }
}

impl Server {
    fn node_id(&self) -> String {
        self.command(&["CLUSTER", "MYID"])
    }

    /// Whether this node serves, and each node it knows: with its primary, or else with its epoch and slots.
    fn view(&self) -> Option<(bool, BTreeSet<String>)> {
        let serves = self.try_command::<String>(&["CLUSTER", "INFO"]).ok()?.contains("cluster_state:ok");
        let describe = |line: &str| match &line.split(' ').collect::<Vec<_>>()[..] {
            [_, address, _, "-", _, _, epoch, _, slots @ ..] if !slots.is_empty() => {
                format!("{address} {epoch} {slots:?}")
            }
            [_, address, _, primary, ..] => format!("{address} {primary}"),
            _ => line.into(),
        };
        Some((serves, self.try_command::<String>(&["CLUSTER", "NODES"]).ok()?.lines().map(describe).collect()))
    }
}
