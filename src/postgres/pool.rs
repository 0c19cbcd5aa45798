//! Read-only connections for users' queries.

use std::collections::{HashMap, HashSet};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row, Statement};

use super::control::session_name;
use super::read::prepare_moment;
use super::settings::{FOLLOWED, LOGIN_DEFAULTS};
use super::{Connection, Target, promptly};
use crate::error::{Error, Result};
use crate::settings::Config;

/// An unused connection is closed after this long.
const MAX_IDLE: Duration = Duration::from_secs(60);
/// A connection is closed once it holds this many prepared queries, to free the server's memory.
const MAX_PREPARED: usize = 1000;
/// How many logins may lead to other servers than the read replica, as behind a load balancer.
const MAX_STRAY_LOGINS: usize = 10;
/// What the daemon's sessions call themselves.
const DAEMON: &str = "query";
/// Tells one run of one server from any other.
pub(super) const SERVER_RUN: &str = "extract(epoch FROM pg_postmaster_start_time())::text";

pub(crate) struct Pool {
    config: Arc<Config>,
    /// If it is not for the primary: the read replica, and its [`SERVER_RUN`].
    replica: Option<(Target, String)>,
    /// What its sessions call themselves. A new leader ends those of the daemon, and not those of commands.
    role: &'static str,
    /// The most recently used is last.
    idle: Mutex<Vec<(Worker, Instant)>>,
    permits: Semaphore,
}

pub(crate) struct Worker {
    pub(super) connection: Connection,
    pub pid: i32,
    /// How long the server takes to answer when it has nothing to do.
    pub round_trip: Duration,
    /// The users' queries that are prepared in this session.
    pub(super) prepared: HashSet<u64>,
    statements: Mutex<HashMap<String, Statement>>,
    /// A hash of what the database and the role had set when it logged in.
    pub(super) login_defaults: i64,
    /// A hash of the plan's settings that it last took on.
    pub(super) adopted_settings: AtomicU64,
}

/// A worker on loan. Dropping it cancels its query; [`Lease::finish`] gives it back.
pub(crate) struct Lease<'a> {
    worker: Option<Worker>,
    pool: &'a Pool,
    _permit: SemaphorePermit<'a>,
}

impl Pool {
    pub fn new(config: Arc<Config>, size: usize) -> Self {
        Self { config, replica: None, role: DAEMON, idle: Mutex::default(), permits: Semaphore::new(size) }
    }

    pub fn for_command(config: Arc<Config>) -> Self {
        Self { role: "command", ..Self::new(config, 4) }
    }

    /// It is as large as the lanes of the re-reads and the syncs together.
    pub(super) fn for_replica(config: Arc<Config>, target: Target, run: String) -> Self {
        Self { replica: Some((target, run)), ..Self::new(config, 2 * super::workers::WIDTH) }
    }

    pub fn close_unused(&self) {
        self.idle.lock().retain(|(worker, since)| !worker.is_closed() && since.elapsed() < MAX_IDLE);
    }

    pub async fn lease(&self) -> Result<Lease<'_>> {
        let permit = self.permits.acquire().await.map_err(Error::session)?;
        self.close_unused();
        let reused = self.idle.lock().pop();
        let worker = match reused {
            Some((worker, _)) => worker,
            None => self.connect().await?,
        };
        Ok(Lease { worker: Some(worker), pool: self, _permit: permit })
    }

    async fn connect(&self) -> Result<Worker> {
        let Some((target, wanted)) = &self.replica else { return Ok(self.log_in(&self.config.postgres).await?.0) };
        for _ in 0..MAX_STRAY_LOGINS {
            let (worker, run) = self.log_in(target).await?;
            if run == *wanted {
                return Ok(worker);
            }
        }
        Err(Error::session("it has restarted, or its URL leads to many servers").fix("name one server in --read-url"))
    }

    /// Also gives the [`SERVER_RUN`] that the login has led to.
    async fn log_in(&self, target: &Target) -> Result<(Worker, String)> {
        let statement_timeout = self.config.query_timeout.as_millis().to_string();
        let settings = [
            ("default_transaction_read_only", "on"),
            // An error instead of missing rows.
            ("row_security", "off"),
            ("statement_timeout", &statement_timeout),
            ("lock_timeout", "250ms"),
            ("idle_in_transaction_session_timeout", "60s"),
            ("synchronous_commit", "local"),
            // A scan that starts midway returns rows in another order, which would look like a change.
            ("synchronize_seqscans", "off"),
            // Any other value makes a GIN index leave out rows at random.
            ("gin_fuzzy_search_limit", "0"),
            ("jit", "off"),
        ];
        let connection = target.connect(&session_name(&self.config.slot, self.role), &settings).await?;
        // Their time would count against `--max-query-load` unseen. As a setting of the login it could not be undone.
        let is_budgeted = self.config.max_query_load.is_some() && self.role == DAEMON;
        let mut round_trip = Duration::MAX;
        for sql in [if is_budgeted { "SET max_parallel_workers_per_gather = 0" } else { "" }, ""] {
            let started = Instant::now();
            promptly(connection.batch_execute(sql)).await?;
            round_trip = round_trip.min(started.elapsed());
        }
        // Stops a query whose client was killed. A server on Windows refuses it, and then the timeout does that.
        let check = promptly(connection.batch_execute("SET client_connection_check_interval = '1s'"));
        let sql = format!("SELECT pg_backend_pid(), ({LOGIN_DEFAULTS}), {SERVER_RUN}");
        let login = async { promptly(connection.query_typed_one(&sql, &[(&FOLLOWED, Type::TEXT_ARRAY)])).await };
        let moment = prepare_moment(self.replica.is_some());
        let (_, prepared, login) = tokio::join!(check, promptly(connection.batch_execute(&moment)), login);
        let login = prepared.and(login)?;
        let (pid, login_defaults) = (login.try_get(0)?, login.try_get(1)?);
        let (prepared, statements, adopted_settings) = Default::default();
        let worker = Worker { connection, pid, round_trip, prepared, statements, login_defaults, adopted_settings };
        Ok((worker, login.try_get(2)?))
    }
}

impl Worker {
    /// Like [`Self::round_trip`], but as it is now.
    pub async fn time_round_trip(&self) -> Result<Duration> {
        let started = Instant::now();
        promptly(self.batch_execute("")).await.map(|()| started.elapsed())
    }

    /// For the rest of the open transaction, as far as the server's own settings do.
    pub async fn allow_parallel_workers(&self) -> Result<()> {
        promptly(self.batch_execute("SET LOCAL max_parallel_workers_per_gather TO DEFAULT")).await
    }

    /// Runs one of walcache's own queries, which is prepared once in each session.
    pub async fn ask(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        let known = self.statements.lock().get(sql).cloned();
        let statement = match known {
            Some(statement) => statement,
            None => promptly(self.prepare(sql))
                .await
                .inspect(|new| _ = self.statements.lock().insert(sql.to_owned(), new.clone()))?,
        };
        promptly(self.query(&statement, parameters)).await
    }
}

impl Deref for Worker {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.connection
    }
}

impl Lease<'_> {
    /// Gives the worker back, unless `result` leaves it in an unknown state.
    pub async fn finish<T>(mut self, result: Result<T>) -> Result<T> {
        let reusable = match &result {
            Ok(_) => true,
            Err(error) => error.code.is_some() && promptly(self.batch_execute("ROLLBACK")).await.is_ok(),
        };
        if reusable && self.prepared.len() < MAX_PREPARED {
            self.pool.idle.lock().extend(self.worker.take().map(|worker| (worker, Instant::now())));
        }
        result
    }
}

impl Deref for Lease<'_> {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        self.worker.as_ref().expect("a lease has its worker until it ends")
    }
}

impl DerefMut for Lease<'_> {
    fn deref_mut(&mut self) -> &mut Worker {
        self.worker.as_mut().expect("a lease has its worker until it ends")
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take() {
            worker.connection.cancel();
        }
    }
}
