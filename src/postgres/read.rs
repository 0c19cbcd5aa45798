//! Runs a plan's queries, in snapshots that see what the stream has delivered.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::Duration;

use futures_util::{Stream, TryStreamExt};
use pgwire_replication::Lsn;
use tokio_postgres::{Client, SimpleColumn, SimpleQueryMessage, SimpleQueryRow};

use super::connection::ask;
use super::pool::Worker;
use super::replica::not_in_recovery;
use super::{PATIENCE, Snapshot, parse_lsn, promptly};
use crate::error::{Error, Result, Scope};
use crate::pgoutput::Value;
use crate::plan::{Plan, fingerprint};

/// A snapshot, and a position in the WAL that is past every commit it sees.
///
/// What a worker on a read replica gives is neither, and must go through [`Replica::confirm`](super::replica::Replica::confirm).
#[derive(Clone, Debug)]
pub(crate) struct Moment {
    pub snapshot: Snapshot,
    pub lsn: Lsn,
    /// What `now()` gives in its transaction, in Unix microseconds.
    pub at: i64,
}

/// What a worker prepares when it logs in. Planning it for each read would take a fifth of a small one's time.
pub(super) fn prepare_moment(is_on_replica: bool) -> String {
    let position = match is_on_replica {
        true => "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() END",
        false => "pg_current_wal_insert_lsn()",
    };
    format!("PREPARE moment AS SELECT pg_current_snapshot(), {position}, (extract(epoch FROM now()) * 1000000)::bigint")
}

fn moment(row: &SimpleQueryRow) -> Result<Moment> {
    let lsn = parse_lsn(row.try_get(1)?.ok_or_else(not_in_recovery)?)?;
    let at = row.try_get(2)?.unwrap_or_default().parse().map_err(Error::session)?;
    Ok(Moment { snapshot: row.try_get(0)?.unwrap_or_default().parse()?, lsn, at })
}

/// One value of a row, as the WAL would give it.
pub(crate) fn value(row: &SimpleQueryRow, column: usize) -> Value<'_> {
    row.try_get(column).ok().flatten().map_or(Value::Null, |text| Value::Text(text.as_bytes()))
}

/// The next item of a query's result. Postgres has its own timeout, but a dead connection would not report it.
pub(crate) async fn next<T>(
    results: &mut (impl Stream<Item = Result<T, tokio_postgres::Error>> + Unpin),
    timeout: Duration,
) -> Result<Option<T>> {
    // Setting a timer for each row would cost more than rendering it.
    if let Some(ready) = futures_util::FutureExt::now_or_never(results.try_next()) {
        return ready.map_err(Error::while_reading_rows);
    }
    match tokio::time::timeout(timeout, results.try_next()).await {
        Ok(item) => item.map_err(Error::while_reading_rows),
        Err(_) => Err(Error::cache(format_args!("the query gave no row for {timeout:?}: statement timeout"))
            .fix("make it faster, or raise --query-timeout")),
    }
}

/// A query to prepare, and the arrays to run it with.
#[derive(Clone)]
pub(crate) struct Statement<'a> {
    sql: &'a str,
    arguments: Vec<String>,
    is_planned_once: bool,
}

impl<'a> Statement<'a> {
    pub fn new(sql: &'a str, arguments: Vec<String>) -> Self {
        Self { sql, arguments, is_planned_once: false }
    }

    /// Postgres would plan it anew each time, which takes longer than reading a few `ids`. Its generic plan is for
    /// arrays of ten.
    pub fn for_ids(self, ids: usize) -> Self {
        Self { is_planned_once: ids <= 10, ..self }
    }
}

/// The rows of the queries that [`Worker::execute`] started.
pub(crate) struct Results {
    messages: std::pin::Pin<Box<tokio_postgres::SimpleQueryStream>>,
    timeout: Duration,
    read_ahead: VecDeque<SimpleQueryRow>,
    has_ended: bool,
}

impl Results {
    pub async fn next(&mut self) -> Result<Option<SimpleQueryRow>> {
        if self.read_ahead.is_empty() {
            self.read_on().await?;
        }
        Ok(self.read_ahead.pop_front())
    }

    async fn read_on(&mut self) -> Result<()> {
        while !self.has_ended {
            match next(&mut self.messages, self.timeout).await? {
                Some(SimpleQueryMessage::Row(row)) => {
                    self.read_ahead.push_back(row);
                    break;
                }
                Some(_) => {}
                None => self.has_ended = true,
            }
        }
        Ok(())
    }

    pub async fn discard(mut self) -> Result<()> {
        while self.next().await?.is_some() {}
        Ok(())
    }
}

impl Worker {
    /// Locks come first: a snapshot older than a `TRUNCATE` or a table rewrite sees no rows at all.
    fn opening(plan: &Plan) -> String {
        let lock = match plan.locks.is_empty() {
            true => String::new(),
            false => format!("LOCK TABLE {} IN ACCESS SHARE MODE; ", plan.locks.join(", ")),
        };
        let columns = Vec::from_iter(plan.open_tables.iter().map(|table| format!("(NULL::{}).*", table.sql_name)));
        let columns = if columns.is_empty() { String::new() } else { format!("; SELECT {}", columns.join(", ")) };
        format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {lock}EXECUTE moment{columns}")
    }

    pub async fn results(&self, sql: &str, timeout: Duration) -> Result<Results> {
        let messages = Box::pin(self.simple_query_raw(sql).await?);
        Ok(Results { messages, timeout, read_ahead: VecDeque::new(), has_ended: false })
    }

    /// Runs `statements` after the [`opening`](Self::opening) of `plan`, and then `end`. It reads one row ahead for each.
    async fn start(
        &self,
        plan: &Plan,
        statements: &[String],
        end: &str,
        timeout: Duration,
    ) -> Result<(Moment, Results)> {
        let sql = format!("{}; {}; {end}", Self::opening(plan), statements.join("; "));
        let mut results = self.results(&sql, timeout).await?;
        let first = results.next().await?.ok_or_else(|| Error::session("Postgres gave no snapshot"))?;
        let planned = plan.open_tables.iter().flat_map(|table| &table.columns);
        let found = if plan.open_tables.is_empty() { None } else { results.next().await? };
        if !found.iter().flat_map(SimpleQueryRow::columns).map(SimpleColumn::name).eq(planned) {
            return Err(Error::sqlstate(
                "55006",
                "a table's columns have changed, and the query is not planned again yet",
            ));
        }
        for _ in 0..statements.len().max(1) {
            results.read_on().await?;
        }
        Ok((moment(&first)?, results))
    }

    /// Opens a transaction for reading all of `plan`, whose snapshot sees `xids`.
    pub async fn begin(&self, plan: &Plan, xids: &[u32]) -> Result<Moment> {
        self.adopt(&plan.dependencies.settings).await?;
        await_visible(self, xids).await?;
        let (moment, _) = self.start(plan, &[], "", PATIENCE).await.map_err(Error::of_whole_query)?;
        Ok(moment)
    }

    /// Streams `select` as lines of text, and leaves the transaction open.
    pub async fn copy(&self, select: &str, timeout: Duration) -> Result<tokio_postgres::CopyOutStream> {
        // A large result takes long through no fault of the query; `next` notices one that stalls.
        promptly(self.batch_execute("SET LOCAL statement_timeout = '6h'")).await?;
        // Postgres would fail the whole result for one value that is not UTF-8. This way it is one dead letter.
        let options = if self.connection.encoding == "SQL_ASCII" { " (ENCODING 'SQL_ASCII')" } else { "" };
        let statement = promptly(self.prepare(&format!("COPY ({select}) TO STDOUT{options}"))).await?;
        // Postgres may hold back even its first reply until it has rows to send.
        let mut started = pin!(futures_util::stream::once(self.copy_out(&statement)));
        next(&mut started, timeout).await?.ok_or_else(|| Error::session("Postgres did not start the COPY"))
    }

    /// The planner's guess of how many rows `select` gives.
    pub async fn estimate_rows(&self, select: &str, timeout: Duration) -> Result<Option<u64>> {
        let sql = format!("EXPLAIN (FORMAT JSON) {select}");
        let mut explained = pin!(futures_util::stream::once(self.query_typed_one(&sql, &[])));
        let plan = next(&mut explained, timeout).await?.and_then(|row| row.try_get::<_, serde_json::Value>(0).ok());
        Ok(plan.and_then(|plan| plan[0]["Plan"]["Plan Rows"].as_u64()))
    }

    pub async fn end(&self) -> Result<()> {
        promptly(self.batch_execute("ROLLBACK")).await
    }

    /// Runs `statements` in one round trip, in a snapshot that sees `xids`. All but the last must give one row. An error
    /// leaves its transaction open.
    pub async fn execute(
        &mut self,
        (plan, version): (&Plan, u64),
        statements: &[Statement<'_>],
        xids: &[u32],
        timeout: Duration,
    ) -> Result<(Moment, Results)> {
        self.adopt(&plan.dependencies.settings).await?;
        let (mut calls, mut for_nothing, mut is_generic) = (Vec::new(), String::new(), false);
        for Statement { sql, arguments, is_planned_once } in statements {
            let name = self.prepare_once((plan, version), sql).await?;
            let is_first = *is_planned_once && !std::mem::replace(&mut is_generic, true);
            let planning = if is_first { "SET LOCAL plan_cache_mode = force_generic_plan; " } else { "" };
            calls.push(format!("{planning}{}", call(name, arguments)));
            for_nothing = call(name, &vec!["'{}'".into(); arguments.len()]);
        }
        // `EXECUTE` runs the whole query before it sends a row, so an error comes here.
        match self.start_seeing(plan, &calls, xids, timeout).await {
            Err(error) if error.scope == Scope::Row => {
                // A query that also fails for no id at all is itself at fault.
                self.end().await?;
                self.start(plan, &[for_nothing], "", timeout).await.map_err(Error::of_whole_query)?.1.discard().await?;
                Err(error)
            }
            started => started,
        }
    }

    /// Gives the number by which [`call`] runs it.
    async fn prepare_once(&mut self, (plan, version): (&Plan, u64), sql: &str) -> Result<u64> {
        // A prepared query keeps what its names and literals meant at the time, such as an enum's labels.
        let name = fingerprint((version, plan.catalog_state, sql));
        if !self.prepared.contains(&name) {
            self.prepare_as(name, sql).await?;
            self.prepared.insert(name);
        }
        Ok(name)
    }

    async fn prepare_as(&self, name: u64, sql: &str) -> Result<()> {
        // The extended protocol takes a single statement, whatever the user's text holds.
        let prepared = promptly(self.execute_typed(&format!("PREPARE q{name:x} AS {sql}"), &[])).await;
        prepared.map(drop).map_err(Error::of_whole_query)
    }

    /// Runs `statement` once, in the open transaction.
    pub async fn execute_here(&self, statement: &Statement<'_>, timeout: Duration) -> Result<Results> {
        let name = fastrand::u64(..);
        self.prepare_as(name, statement.sql).await?;
        self.results(&format!("{}; DEALLOCATE q{name:x}", call(name, &statement.arguments)), timeout).await
    }

    /// Like [`Self::start`], in a snapshot that sees `xids`. As a rule the first does.
    async fn start_seeing(
        &self,
        plan: &Plan,
        calls: &[String],
        xids: &[u32],
        timeout: Duration,
    ) -> Result<(Moment, Results)> {
        match self.start(plan, calls, "ROLLBACK", timeout).await {
            Ok((moment, results)) if !xids.iter().all(|&xid| moment.snapshot.sees(xid)) => results.discard().await?,
            // An error does not say what its snapshot saw, and one of those commits may have mended the row.
            Err(error) if error.scope == Scope::Row && !xids.is_empty() => self.end().await?,
            started => return started,
        }
        await_visible(self, xids).await?;
        self.start(plan, calls, "ROLLBACK", timeout).await
    }
}

fn call(name: u64, arguments: &[String]) -> String {
    match arguments {
        [] => format!("EXECUTE q{name:x}"),
        _ => format!("EXECUTE q{name:x}({})", arguments.join(", ")),
    }
}

/// Waits until new snapshots on the `primary` see all of `xids`. An absent synchronous standby can make that take for
/// ever, so it gives up after a while, and the caller comes back.
pub(super) async fn await_visible(primary: &Client, xids: &[u32]) -> Result<()> {
    if xids.is_empty() {
        return Ok(());
    }
    for pause in [0, 1, 1, 2, 4, 8, 16, 32, 64, 64, 64] {
        if pause > 0 {
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
        let [snapshot] = ask(primary, "SELECT pg_current_snapshot()").await?;
        let snapshot: Snapshot = snapshot.parse()?;
        if xids.iter().all(|&xid| snapshot.sees(xid)) {
            return Ok(());
        }
    }
    Err(not_visible_yet())
}

pub(crate) fn not_visible_yet() -> Error {
    Error::sqlstate("55006", "a commit is not visible yet; is a synchronous standby absent?")
}

/// Runs `work` on the session `pid`, and abandons it if its locks keep the application or a replica's replay waiting.
/// `lookout` is another session on the same server, which asks about that.
pub(crate) async fn giving_way<T>(lookout: &Client, pid: i32, work: impl Future<Output = Result<T>>) -> Result<T> {
    // `pg_blocking_pids` knows nothing of the process that replays.
    let sql = || {
        format!(
            "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND ({pid} = ANY(pg_blocking_pids(pid))
                 OR pg_is_in_recovery() AND mode = 'AccessExclusiveLock'
                    AND (database, relation) IN (SELECT database, relation FROM pg_locks WHERE pid = {pid} AND granted)))"
        )
    };
    let in_the_way = async {
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            if ask(lookout, &sql()).await? == ["t"] {
                return Err(Error::busy("gave way to a statement that needs a lock"));
            }
        }
    };
    tokio::select! {
        biased;
        outcome = work => outcome,
        outcome = in_the_way => outcome,
    }
}
