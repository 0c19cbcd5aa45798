//! The replication slot.

use std::time::Duration;

use pgwire_replication::Lsn;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::control::session_name;
use super::{parse_lsn, promptly};
use crate::error::{Error, Result};
use crate::settings::Config;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    /// Where it would resume; `None` if it has lost WAL that it needs, or was never finished.
    pub confirmed: Option<Lsn>,
    /// The WAL that Postgres keeps because we have not confirmed it.
    pub unconfirmed_bytes: u64,
    /// All the WAL that it keeps, also for transactions that are still open.
    pub retained_bytes: u64,
}

/// Looks the slot up, and refuses one that cannot be walcache's.
pub(crate) async fn find(client: &Client, name: &str) -> Result<Option<Slot>> {
    let sql = "SELECT CASE WHEN wal_status <> 'lost' AND to_jsonb(s)->>'invalidation_reason' IS NULL
                           THEN confirmed_flush_lsn::text END,
                      greatest(pg_current_wal_flush_lsn() - confirmed_flush_lsn, 0)::int8,
                      greatest(pg_current_wal_flush_lsn() - restart_lsn, 0)::int8,
                      coalesce(plugin = 'pgoutput' AND database = current_database(), false)
               FROM pg_replication_slots s WHERE slot_name = $1";
    let Some(row) = promptly(client.query_typed_opt(sql, &[(&name, Type::TEXT)])).await? else { return Ok(None) };
    if !row.try_get::<_, bool>(3)? {
        return Err(Error::session(format_args!("the slot {name} belongs to another database or another plugin"))
            .fix("choose another name with --slot"));
    }
    Ok(Some(Slot {
        confirmed: row.try_get::<_, Option<&str>>(0)?.map(parse_lsn).transpose()?,
        unconfirmed_bytes: row.try_get::<_, i64>(1)? as u64,
        retained_bytes: row.try_get::<_, i64>(2)? as u64,
    }))
}

/// Creates the slot. Postgres first waits for every transaction that is writing, in any database, to end.
pub(crate) async fn create(config: &Config) -> Result<()> {
    let client = config.postgres.connect(&session_name(&config.slot, "query"), &[("lock_timeout", "10min")]).await?;
    let version = promptly(client.query_typed_one("SELECT current_setting('server_version_num')::int", &[])).await?;
    // A failover slot is copied to standbys that ask for it, so that a promotion needs no full sync.
    let failover = if version.try_get::<_, i32>(0)? >= 170_000 { ", failover => true" } else { "" };
    let sql = format!("SELECT FROM pg_create_logical_replication_slot($1, 'pgoutput'{failover})");
    let created =
        tokio::time::timeout(Duration::from_secs(660), client.query_typed(&sql, &[(&config.slot, Type::TEXT)])).await;
    created.map_err(Error::busy)?.map_err(|error| match Error::from(error).context("cannot create the slot") {
        error if error.is("53400") => {
            error.fix("drop an unused slot, or raise max_replication_slots and restart Postgres")
        }
        error => error,
    })?;
    tracing::info!(slot = config.slot, "created the slot");
    Ok(())
}

pub(crate) async fn remove(client: &Client, name: &str) -> Result<()> {
    let sql = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1";
    promptly(client.query_typed(sql, &[(&name, Type::TEXT)])).await.map(drop)
}
