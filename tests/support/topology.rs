//! Redis as an application sees it: one server, a Sentinel set or a cluster. Commands go where their key is.

use std::ops::Deref;

use redis::{ConnectionLike, FromRedisValue, RedisResult, Value};

use super::{Commands, Server, equal, eventually};

pub struct Redis {
    /// Those that hold data, replicas too.
    pub servers: Vec<Server>,
    pub(super) layout: Layout,
}

pub(super) enum Layout {
    Single,
    Sentinels(Vec<Server>),
    Cluster,
}

/// Without them a replica waits seconds for its first copy.
pub(super) const PROMPT_REPLICATION: [&str; 2] = ["--repl-diskless-sync-delay", "0"];

/// The only server, the primary of a Sentinel set, or a cluster's first node.
impl Deref for Redis {
    type Target = Server;

    fn deref(&self) -> &Server {
        match &self.layout {
            Layout::Sentinels(sentinels) => self.at(super::sentinel::primary_port(&sentinels[0])),
            _ => &self.servers[0],
        }
    }
}

impl Commands for Redis {
    fn try_command<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        if self.is_cluster() { self.route(words) } else { self.deref().try_command(words) }
    }
}

impl Redis {
    /// One server, with extra `arguments` such as `["--maxmemory", "8mb"]`.
    pub fn new(arguments: &[&str]) -> Self {
        Self { servers: vec![Server::new(arguments)], layout: Layout::Single }
    }

    pub fn is_single(&self) -> bool {
        matches!(self.layout, Layout::Single)
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self.layout, Layout::Cluster)
    }

    /// What a user would put in `REDIS_URL`.
    pub fn url(&self) -> String {
        match &self.layout {
            Layout::Sentinels(sentinels) => super::sentinel::url(sentinels),
            _ => self.servers[0].url(),
        }
    }

    pub(super) fn at(&self, port: u16) -> &Server {
        self.servers.iter().find(|server| server.port() == port).expect("a server of ours")
    }

    pub fn primaries(&self) -> Vec<&Server> {
        match self.layout {
            Layout::Cluster => self.servers.iter().filter(|server| server.is_primary()).collect(),
            _ => vec![self],
        }
    }

    pub fn primary_of(&self, key: &str) -> &Server {
        if self.is_cluster() { self.owner_of(self.slot_of(key)) } else { self }
    }

    /// Waits until a replica has a copy of `primary`.
    pub fn replica_of(&self, primary: &Server) -> &Server {
        let port = primary.port().to_string();
        let follows = |server: &&Server| {
            server.info("master_port").as_ref() == Some(&port)
                && server.info("master_link_status").as_deref() == Some("up")
        };
        eventually("a replica in sync", || self.servers.iter().find(follows).ok_or("none is".into()))
    }

    /// An operator's failover: the primary stays up, and becomes the replica.
    pub fn fail_over(&self, primary: &Server) {
        let replica = self.replica_of(primary);
        match &self.layout {
            Layout::Sentinels(sentinels) => {
                super::sentinel::promote(sentinels, replica);
                primary.follow(replica);
            }
            _ => self.promote(replica, &[]),
        }
    }

    /// The primary dies, and its replica takes over without the writes that `meanwhile` caused.
    pub fn crash_over(&self, primary: &Server, meanwhile: impl FnOnce()) {
        let replica = self.replica_of(primary);
        let (_, password): (String, String) = replica.command(&["CONFIG", "GET", "masterauth"]);
        replica.run(&["CONFIG", "SET", "masterauth", "wrong"]);
        replica.run(&["CLIENT", "KILL", "TYPE", "master"]);
        meanwhile();
        primary.stop();
        replica.run(&["CONFIG", "SET", "masterauth", &password]);
        match &self.layout {
            Layout::Sentinels(sentinels) => super::sentinel::promote(sentinels, replica),
            _ => self.promote(replica, &["TAKEOVER"]),
        }
    }

    /// The primary dies, and no operator steps in. Returns once the others have elected its replica.
    pub fn crash_and_elect(&self, primary: &Server, meanwhile: impl FnOnce()) {
        let replica = self.replica_of(primary);
        match &self.layout {
            Layout::Sentinels(sentinels) => super::sentinel::allow_elections(sentinels),
            _ => replica.run(&["CONFIG", "SET", "cluster-replica-no-failover", "no"]),
        }
        primary.stop();
        meanwhile();
        eventually("an election", || {
            equal(self.primaries().iter().any(|server| server.port() == replica.port()), true)
        });
        if self.is_cluster() {
            self.await_agreement();
        }
    }

    /// Starts a primary that has crashed, as a replica.
    pub fn rejoin(&self, server: &Server) {
        server.start();
        if self.is_cluster() {
            eventually("it to learn that it was replaced", || equal(server.is_primary(), false));
            self.await_agreement();
        } else {
            server.follow(self);
        }
    }

    /// The keys that start with `start`, taken literally, in order.
    #[track_caller]
    pub fn keys(&self, start: &str) -> Vec<String> {
        self.try_keys(start).unwrap()
    }

    pub fn try_keys(&self, start: &str) -> RedisResult<Vec<String>> {
        let found = self.primaries().into_iter().map(|primary| primary.scan(start));
        let mut keys = found.collect::<RedisResult<Vec<_>>>()?.concat();
        keys.sort();
        keys.dedup();
        Ok(keys)
    }

    /// The value of each key that holds a string.
    pub fn try_values(&self, keys: &[String]) -> RedisResult<Vec<Option<String>>> {
        let (primaries, mut values) = (self.primaries(), Vec::new());
        for chunk in keys.chunks(1000) {
            // Each primary is asked for every key, and refuses those of the others.
            let mut pipeline = redis::pipe();
            chunk.iter().for_each(|key| _ = pipeline.cmd("MGET").arg(key));
            let request = pipeline.get_packed_pipeline();
            let ask = |primary: &&Server| primary.with(|link| link.req_packed_commands(&request, 0, chunk.len()));
            let replies = primaries.iter().map(ask).collect::<RedisResult<Vec<_>>>()?;
            for (index, key) in chunk.iter().enumerate() {
                let answer =
                    replies.iter().map(|replies| &replies[index]).find(|reply| matches!(reply, Value::Array(_)));
                let (value,) = match answer {
                    Some(answer) => redis::from_redis_value_ref(answer)?,
                    None => self.try_command(&["MGET", key])?,
                };
                values.push(value);
            }
        }
        Ok(values)
    }
}

impl Server {
    pub fn is_primary(&self) -> bool {
        self.info("role").as_deref() == Some("master")
    }

    pub(super) fn follow(&self, primary: &Server) {
        self.run(&["REPLICAOF", "127.0.0.1", &primary.port().to_string()]);
    }
}
