//! The leader's own session: it holds the lock, writes markers, and samples the server.

use std::time::{Duration, Instant};

use pgwire_replication::Lsn;
use postgres_protocol::escape::escape_literal;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Statement};

use super::connection::ask;
use super::{Connection, Snapshot, parse_lsn, promptly, server, slot, watchdog};
use crate::error::{Error, Result};
use crate::position::now_micros;
use crate::remote::process_name;
use crate::settings::Config;

/// What the server says of itself and of the slot, at one moment.
#[derive(Clone, Debug)]
pub(crate) struct ServerSample {
    /// Our clock just before asking, in Unix microseconds. Every commit flushed by then ends at or before `flushed`.
    pub at: i64,
    /// Our clock less the server's.
    pub clock_offset: i64,
    pub flushed: Lsn,
    pub snapshot: Snapshot,
    /// If `synchronous_standby_names` could match us, the transactions whose commit might be waiting for a standby.
    pub committing: Vec<String>,
    /// The walsender waits for WAL or for us, or is gone: it is not busy decoding.
    pub sender_idle: bool,
}

/// The session that has the leader's lock.
pub(crate) struct Holder {
    pub pid: i32,
    /// This process has opened it, and given it up since.
    pub is_own: bool,
    /// Since a query of its last began or ended; zero if the role may not see that.
    pub silent_for: Duration,
}

/// Which of the transactions that have written to some tables are meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Writers {
    All,
    /// Those whose commit may be in the WAL already, though no snapshot sees it yet.
    Committing,
}

const SAMPLE: &str = "
    SELECT pg_current_wal_flush_lsn()::text, pg_current_snapshot()::text,
           CASE WHEN current_setting('synchronous_standby_names') ~* '[*]|walcache' THEN ARRAY(
               SELECT backend_xid::text FROM pg_stat_get_activity(NULL)
               WHERE backend_xid IS NOT NULL AND coalesce(wait_event_type NOT IN ('Client', 'Lock', 'Timeout'), true)
               UNION ALL SELECT transaction::text FROM pg_prepared_xacts) ELSE '{}' END,
           (extract(epoch FROM clock_timestamp()) * 1e6)::int8,
           coalesce((SELECT coalesce(a.wait_event_type IN ('Client', 'Activity'), false)
                     FROM pg_replication_slots s, pg_stat_get_activity(s.active_pid) a
                     WHERE s.slot_name = $1 AND s.active), true)";

/// What `pg_logical_emit_message` returns is not used: on some Aurora clusters it is a position in another sequence.
const MARKER: &str = "
    WITH marker AS MATERIALIZED (SELECT pg_logical_emit_message(true, 'walcache', ''))
    SELECT pg_current_wal_insert_lsn()::text FROM marker";

/// The first key of the leader's lock. The second stands for the slot.
pub(super) const LEAD: &str = "hashtext('walcache')";

pub(crate) struct Control {
    connection: Connection,
    /// The session's.
    name: String,
    slot: String,
    sample: Statement,
    marker: Statement,
    flushed: Statement,
    /// The fix for a role that may not write one.
    grant_markers: String,
}

/// What a pipeline's sessions call themselves, so that a new leader can tell those of the old one.
pub(crate) fn session_name(slot: &str, role: &str) -> String {
    format!("walcache {role} {:08x}", crate::plan::fingerprint(slot) as u32)
}

/// Ends this role's other sessions that have one of these names. A replication connection can ask this too.
pub(super) async fn end_sessions_named(client: &Client, names: &[String]) -> Result<()> {
    let sql = format!(
        "SELECT pg_terminate_backend(pid, 1000) FROM pg_stat_activity
         WHERE application_name IN ({}) AND pid <> pg_backend_pid() AND usename = current_user AND datname = current_database()",
        Vec::from_iter(names.iter().map(|name| escape_literal(name))).join(", ")
    );
    promptly(client.batch_execute(&sql)).await
}

impl Control {
    pub async fn connect(config: &Config) -> Result<Self> {
        Self::connect_as(config, &process_name()).await
    }

    /// The session bears the name of `process`, by which a later one of that process knows it.
    pub async fn connect_as(config: &Config, process: &str) -> Result<Self> {
        let settings = [
            // Frees the lock of a leader that is frozen or cut off.
            ("idle_session_timeout", "10s"),
            // A marker must not wait for a synchronous standby.
            ("synchronous_commit", "local"),
            ("lock_timeout", "2s"),
            ("jit", "off"),
        ];
        let name = format!("{} {process}", session_name(&config.slot, "leader"));
        let connection = config.postgres.connect(&name, &settings).await?;
        if let Some(problem) = server::problems(&connection, &config.postgres).await?.into_iter().next() {
            return Err(problem);
        }
        let sample = promptly(connection.prepare(SAMPLE)).await?;
        let marker = promptly(connection.prepare(MARKER)).await?;
        let flushed = promptly(connection.prepare("SELECT pg_current_wal_flush_lsn()::text")).await?;
        let grant_markers = connection.version.grant_markers(&config.postgres);
        Ok(Self { connection, name, slot: config.slot.clone(), sample, marker, flushed, grant_markers })
    }

    pub fn client(&self) -> &Client {
        &self.connection
    }

    /// Becomes the leader if there is none. The lock lasts as long as this session.
    pub async fn try_to_lead(&self) -> Result<bool> {
        let sql = &format!("SELECT pg_try_advisory_lock({LEAD}, hashtext($1))");
        Ok(promptly(self.connection.query_typed_one(sql, &[(&self.slot, Type::TEXT)])).await?.try_get(0)?)
    }

    /// Gives the lock up at once, which closing the session does only soon.
    pub async fn resign(self) -> Result<()> {
        promptly(self.connection.batch_execute("SELECT pg_advisory_unlock_all()")).await
    }

    pub async fn lock_holder(&self) -> Result<Option<Holder>> {
        let sql = &format!(
            "SELECT pid, application_name IS NOT DISTINCT FROM $2,
                    greatest(extract(epoch FROM now() - state_change) * 1000, 0)::int8
             FROM pg_locks JOIN pg_stat_activity USING (pid)
             WHERE locktype = 'advisory' AND granted AND database = datid AND datname = current_database()
               AND classid = {LEAD}::oid AND objid = hashtext($1)::oid AND objsubid = 2 LIMIT 1"
        );
        let parameters = [&self.slot, &self.name].map(|value| (value as _, Type::TEXT));
        let Some(row) = promptly(self.connection.query_typed_opt(sql, &parameters)).await? else { return Ok(None) };
        let silent_for = Duration::from_millis(row.try_get::<_, i64>(2)? as u64);
        Ok(Some(Holder { pid: row.try_get(0)?, is_own: row.try_get(1)?, silent_for }))
    }

    /// Ends what an earlier leader left connected, which may hold the slot or locks.
    pub async fn end_earlier_sessions(&self) -> Result<()> {
        end_sessions_named(self.client(), &["stream", "query"].map(|role| session_name(&self.slot, role))).await
    }

    /// Ends this process's earlier sessions of this kind. Postgres may not have heard that they were closed.
    pub async fn end_abandoned_sessions(&self) -> Result<()> {
        end_sessions_named(self.client(), std::slice::from_ref(&self.name)).await
    }

    /// Drops the slot, under the leader's lock so that no daemon is using it. Says whether there was one.
    pub async fn drop_unused_slot(&self) -> Result<bool> {
        if !self.try_to_lead().await? {
            return Err(Error::session(format_args!("a walcache is running on the slot {}", self.slot))
                .fix("stop it, and any standby"));
        }
        watchdog::take_duty(self.client(), &self.slot).await?;
        self.end_earlier_sessions().await?;
        let existed = slot::find(self.client(), &self.slot).await?.is_some();
        slot::remove(self.client(), &self.slot).await?;
        Ok(existed)
    }

    pub async fn sample(&self) -> Result<ServerSample> {
        let (at, started) = (now_micros(), Instant::now());
        let row = promptly(self.connection.query_one(&self.sample, &[&self.slot])).await?;
        let midway = at + started.elapsed().min(Duration::from_millis(200)).as_micros() as i64 / 2;
        Ok(ServerSample {
            at,
            clock_offset: midway - row.try_get::<_, i64>(3)?,
            flushed: parse_lsn(row.try_get(0)?)?,
            snapshot: row.try_get::<_, &str>(1)?.parse()?,
            committing: row.try_get(2)?,
            sender_idle: row.try_get(4)?,
        })
    }

    /// Writes and flushes a marker. Once the stream has passed it, it has delivered every earlier commit.
    pub async fn marker(&self) -> Result<Lsn> {
        let position =
            async |statement| parse_lsn(promptly(self.connection.query_one(statement, &[])).await?.try_get(0)?);
        // They are sent in this order, in one round trip.
        let (inserted, flushed) = tokio::try_join!(biased; position(&self.marker), position(&self.flushed))
            .map_err(|error| if error.is("42501") { error.fix(&self.grant_markers) } else { error })?;
        // The first lies before the marker's commit, so the stream gets there, which it may not for a flush that ends
        // inside a record. The second is the lesser only where the server counts inserts in another sequence too.
        Ok(inserted.min(flushed))
    }

    /// Changes whenever the server may have lost commits that were already visible: in a crash or a failover.
    pub async fn crash_epoch(&self) -> Result<String> {
        let sql = "SELECT concat(pg_stat_get_bgwriter_stat_reset_time())";
        Ok(promptly(self.connection.query_typed_one(sql, &[])).await?.try_get(0)?)
    }

    /// Makes the walsender look again at which tables are published, on a release where it may not by itself.
    /// Publishing any other table does that.
    pub async fn reload_publications(&self) -> Result<()> {
        if self.connection.version.mended_in().is_none() {
            return Ok(());
        }
        let sql = "DO $$ BEGIN IF has_database_privilege(current_database(), 'CREATE') THEN
                EXECUTE format('CREATE SCHEMA %1$I; CREATE TABLE %1$I.t (); CREATE PUBLICATION %1$I FOR TABLE %1$I.t;
                                DROP PUBLICATION %1$I; DROP SCHEMA %1$I CASCADE', 'walcache ' || pg_backend_pid());
            END IF; END $$";
        promptly(self.connection.batch_execute(sql)).await
    }

    /// Whether all the transactions that are writing now, in any database, end within a moment.
    pub async fn open_transactions_end_soon(&self) -> Result<bool> {
        // A snapshot does not list the newest transactions, so this takes an id that is past them all.
        let [newest] = ask(self.client(), "SELECT pg_current_xact_id()").await?;
        let sql = format!("SELECT pg_snapshot_xmin(pg_current_snapshot()) > {}", escape_literal(&newest));
        for _ in 0..10 {
            if ask(self.client(), &sql).await? == ["t"] {
                return Ok(true);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(false)
    }

    /// The open transactions that may have written to any of `tables`. The caller has `waited` for them so long.
    pub async fn writers(&self, tables: &[u32], which: Writers, waited: Duration) -> Result<Vec<String>> {
        // By transaction id, which stays the same when a transaction is prepared. A role may not be allowed to see what
        // a session waits for. But only a synchronous standby keeps a flushed commit from showing for long.
        let sql = "WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted)
                   SELECT DISTINCT own.transactionid::text FROM locks held JOIN locks own USING (virtualtransaction)
                   WHERE held.relation = ANY($1) AND held.mode = 'RowExclusiveLock'
                     AND held.database = (SELECT oid FROM pg_database WHERE datname = current_database())
                     AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock'
                     AND ($2 OR ($3 OR current_setting('synchronous_standby_names') <> '') AND NOT EXISTS (
                         SELECT FROM pg_stat_get_activity(NULL) a
                         WHERE a.pid = own.pid AND wait_event_type IN ('Client', 'Lock', 'Timeout')))";
        let (are_all, is_early) = (which == Writers::All, waited < Duration::from_secs(1));
        let parameters = [(&tables as _, Type::OID_ARRAY), (&are_all as _, Type::BOOL), (&is_early as _, Type::BOOL)];
        let rows = promptly(self.connection.query_typed(sql, &parameters)).await?;
        Ok(rows.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?)
    }
}
