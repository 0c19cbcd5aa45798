//! A Sentinel set: a primary, a replica and three sentinels, all with passwords.

use super::topology::{Layout, PROMPT_REPLICATION};
use super::{Commands, Port, Redis, Server, equal, eventually};

const NAME: &str = "main";
const PASSWORD: &str = "data-secret";
const SENTINEL_PASSWORD: &str = "watch-secret";

impl Redis {
    /// It fails over only when told to, so that a busy machine loses no data.
    pub fn sentinel_set() -> Self {
        let arguments = [PROMPT_REPLICATION, ["--masterauth", PASSWORD]].concat();
        let [primary, replica] =
            [(); 2].map(|()| Server::configured(Port::reserve(), &arguments, Some(PASSWORD), None));
        replica.follow(&primary);
        let config = format!(
            "sentinel monitor {NAME} 127.0.0.1 {} 2
             sentinel auth-pass {NAME} {PASSWORD}
             sentinel down-after-milliseconds {NAME} 30000
             sentinel known-replica {NAME} 127.0.0.1 {}\n",
            primary.port(),
            replica.port()
        );
        let sentinel = |_| Server::configured(Port::reserve(), &["--sentinel"], Some(SENTINEL_PASSWORD), Some(&config));
        Self { servers: vec![primary, replica], layout: Layout::Sentinels((0..3).map(sentinel).collect()) }
    }

    pub fn sentinels(&self) -> &[Server] {
        match &self.layout {
            Layout::Sentinels(sentinels) => sentinels,
            _ => &[],
        }
    }

    /// The sentinels promote the replica, and nobody tells the old primary for some seconds.
    pub fn abandon_primary(&self) {
        promote(self.sentinels(), self.replica_of(self));
    }
}

/// The sentinel that leads each failover comes last, so a client first asks those that hear of it late.
pub(super) fn url(sentinels: &[Server]) -> String {
    let hosts: Vec<_> = sentinels.iter().rev().map(|sentinel| format!("127.0.0.1:{}", sentinel.port())).collect();
    format!("redis+sentinel://:{PASSWORD}@{}/{NAME}?sentinel_password={SENTINEL_PASSWORD}", hosts.join(","))
}

pub(super) fn primary_port(sentinel: &Server) -> u16 {
    sentinel.command::<(String, u16)>(&["SENTINEL", "get-master-addr-by-name", NAME]).1
}

pub(super) fn promote(sentinels: &[Server], replica: &Server) {
    eventually("the failover", || {
        if primary_port(&sentinels[0]) == replica.port() {
            return Ok(());
        }
        // It is refused while one is under way, and until the sentinel has heard from the replica.
        Err(format!("{:?}", sentinels[0].try_command::<()>(&["SENTINEL", "FAILOVER", NAME])))
    });
    for sentinel in sentinels {
        eventually("every sentinel to hear of it", || equal(primary_port(sentinel), replica.port()));
    }
}

/// A split vote is repeated after twice the failover's timeout.
pub(super) fn allow_elections(sentinels: &[Server]) {
    for sentinel in sentinels {
        let others = || sentinel.command::<Vec<redis::Value>>(&["SENTINEL", "SENTINELS", NAME]).len();
        eventually("the sentinels to meet", || equal(others(), sentinels.len() - 1));
    }
    for sentinel in sentinels {
        sentinel.run(&["SENTINEL", "SET", NAME, "down-after-milliseconds", "2000", "failover-timeout", "3000"]);
    }
}
