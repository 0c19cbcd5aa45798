//! One Postgres, one Redis and the settings that point walcache at them.

use postgres_protocol::escape::escape_literal;
use serde_json::Value;

use super::{
    Commands, Http, Oracle, Outcome, Postgres, Process, Redis, Server, Subscriber, Walcache, equal, eventually, holds,
};

pub struct World {
    pub postgres: Postgres,
    pub redis: Redis,
    pub walcache: Walcache,
}

impl World {
    pub fn new() -> Self {
        Self::on_redis(Redis::new(&[]))
    }

    pub fn on(postgres: Postgres, redis: Redis) -> Self {
        let walcache = Walcache::new(&postgres.url(), &redis.url());
        Self { postgres, redis, walcache }
    }

    pub fn on_postgres(postgres: Postgres) -> Self {
        Self::on(postgres, Redis::new(&[]))
    }

    pub fn on_redis(redis: Redis) -> Self {
        Self::on(Postgres::new(&[]), redis)
    }

    /// A world whose daemon serves HTTP.
    pub fn serving() -> (Self, Http) {
        let http = Http::reserve();
        (Self::new().with("WALCACHE_HTTP", &http.address()), http)
    }

    /// Sets one of walcache's environment variables. The checks here follow it.
    pub fn with(mut self, variable: &str, value: &str) -> Self {
        self.walcache = self.walcache.with(variable, value);
        self
    }

    /// Has walcache log in to Postgres as `role` or `role:password`.
    pub fn logged_in_as(self, login: &str) -> Self {
        let url = self.postgres.url_as(login);
        self.with("DATABASE_URL", &url)
    }

    /// Starts the daemon, and returns once the registry exists and a slot is streaming.
    #[track_caller]
    #[must_use = "the daemon is killed when this is dropped"]
    pub fn run(&self) -> Process {
        let ready = format!(
            "SELECT to_regclass({}) IS NOT NULL AND EXISTS (
                 SELECT FROM pg_stat_replication JOIN pg_replication_slots ON active_pid = pid
                 WHERE slot_type = 'logical' AND state <> 'startup')",
            escape_literal(self.registry())
        );
        let mut daemon = self.walcache.spawn(&["run"]);
        daemon.wait_until("walcache to stream", || equal(self.postgres.value(&ready), "t"));
        daemon
    }

    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> Outcome {
        self.walcache.cli(arguments)
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) {
        self.postgres.sql(sql);
    }

    fn registry(&self) -> &str {
        self.walcache.setting("WALCACHE_REGISTRY").unwrap_or("public.kv_cache_table")
    }

    /// Registers a table with the default query. The registry must exist, as it does after [`World::run`].
    #[track_caller]
    pub fn register(&self, table: &str) {
        self.register_with(table, &[]);
    }

    #[track_caller]
    pub fn register_query(&self, table: &str, cache: &str, query: &str) {
        self.register_with(table, &[("cache_name", cache), ("query_source", query)]);
    }

    /// Registers the cache that `oracle` describes, with values for `more` columns.
    #[track_caller]
    pub fn register_oracle(&self, table: &str, oracle: &Oracle, more: &[(&str, &str)]) {
        let model = oracle.model.as_ref().map(super::Model::columns).unwrap_or_default();
        let own = [("cache_name", oracle.cache.as_str()), ("query_source", &oracle.query)];
        let columns: Vec<_> = model.iter().map(|(column, value)| (*column, value.as_str())).chain(own).collect();
        self.register_with(table, &[&columns, more].concat());
    }

    /// Registers a table with values for other columns of the registry.
    #[track_caller]
    pub fn register_with(&self, table: &str, columns: &[(&str, &str)]) {
        let all = [("table_name", table)].into_iter().chain(columns.iter().copied());
        let (names, values): (Vec<_>, Vec<_>) = all.map(|(name, value)| (name, escape_literal(value))).unzip();
        self.sql(&format!("INSERT INTO {} ({}) VALUES ({})", self.registry(), names.join(", "), values.join(", ")));
    }

    /// Compares a cache with Postgres once.
    pub fn compare(&self, oracle: &Oracle) -> Result<(), String> {
        oracle.compare(&self.postgres, &self.redis, &self.walcache)
    }

    /// Waits until a cache equals Postgres.
    #[track_caller]
    pub fn converges(&self, oracle: &Oracle) {
        eventually(&format!("cache {} to equal Postgres", oracle.cache), || self.compare(oracle));
    }

    /// Waits until a cache has no key and no entry in `global:config`.
    #[track_caller]
    pub fn vanishes(&self, cache: &str) {
        self.converges(&Oracle::new(cache, "SELECT 1 AS id WHERE false").not_in_global());
    }

    /// Waits until `status` shows a cache in `state`, and returns its entry.
    #[track_caller]
    pub fn reaches(&self, cache: &str, state: &str) -> Value {
        self.comes_to(cache, state, |entry| entry["state"] == state)
    }

    /// Waits until a cache's entry in `status` passes `test`, and returns it.
    #[track_caller]
    pub fn comes_to(&self, cache: &str, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("cache {cache} to be {what}"), || holds(self.walcache.cache_status(cache)?, &test))
    }

    /// A cached row. Its numbers may be rounded: [`World::converges`] is the exact check.
    #[track_caller]
    pub fn row(&self, cache: &str, id: &str) -> Option<Value> {
        self.json_at(&self.walcache.key(&format!("config.{cache}.{id}")))
    }

    /// All of `global:config`, or null.
    #[track_caller]
    pub fn global(&self) -> Value {
        self.walcache.global_key().and_then(|key| self.json_at(key)).unwrap_or_default()
    }

    #[track_caller]
    fn json_at(&self, key: &str) -> Option<Value> {
        Some(serde_json::from_str(&self.redis.get(key)?).expect("valid JSON"))
    }

    /// The LSN up to which Redis says that it has every commit.
    #[track_caller]
    pub fn checkpoint(&self) -> String {
        self.redis.command(&["HGET", &self.walcache.key("walcache:state"), "lsn"])
    }

    pub fn subscribe(&self, cache: &str) -> Subscriber {
        Subscriber::new(&self.redis, &self.walcache.key(&format!("config.{cache}")))
    }

    /// Asks for a full sync of one cache, or of all with an empty name, once the daemon listens.
    #[track_caller]
    pub fn force_sync(&self, cache: &str) {
        let channel = self.walcache.key("config.sync.force");
        // Each node of a cluster counts only its own listeners.
        let listeners = |server: &Server| server.command::<(String, u32)>(&["PUBSUB", "NUMSUB", &channel]).1;
        eventually("a listener", || {
            holds(self.redis.primaries().into_iter().map(listeners).sum::<u32>(), |count| *count > 0)
        });
        self.redis.run(&["PUBLISH", &channel, cache]);
    }
}
