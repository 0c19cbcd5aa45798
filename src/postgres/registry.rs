//! The registry table, and which of its rows count.

mod edit;

use std::collections::HashMap;

use postgres_protocol::escape::escape_identifier;
use serde_json::{Map, Value};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

pub(crate) use self::edit::{delete, insert};
use super::pool::Worker;
use super::{from_json, promptly, publication, tables};
use crate::error::{Error, Result};
use crate::plan::catalog::Oid;
use crate::plan::{REGISTRY_CACHE, Registration, fingerprint};
use crate::settings::Config;

const DEFINITION: &str = include_str!("../../sql/registry.sql");

const REQUIRED_COLUMNS: [&str; 6] = ["id", "table_name", "cache_name", "query_source", "status", "date_deleted"];

const DIRECTUS: &str = "
    SELECT oid::regclass::text FROM pg_class WHERE relname = 'directus_collections' AND relkind IN ('r', 'p')
    ORDER BY pg_table_is_visible(oid) DESC, oid LIMIT 1";

/// A row's `sync_state` and `sync_error`.
pub(crate) type Note = (Option<String>, Option<String>);

/// The registry at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Registry {
    pub oid: Oid,
    pub sql_name: String,
    /// Publishing it would not make updates of it fail.
    pub can_be_published: bool,
    /// The rows that count, the registry's own cache first.
    pub registrations: Vec<Registration>,
    /// The names and tables of published rows that do not count because Directus does not know them.
    pub not_in_directus: Vec<(String, String)>,
    /// What should stand in `sync_state` and `sync_error` of those rows.
    pub left_out: HashMap<String, Note>,
    /// Changes when any column of a row that counts does.
    pub revision: u64,
    /// What stands in `sync_state` and `sync_error` of each published row, if the registry has those columns.
    pub notes: HashMap<String, Note>,
    /// A cheap query whose answer changes with all of the above, and its answer from just before they were read.
    digest: Option<(String, String)>,
}

async fn digest(worker: &Worker, sql: &str) -> Option<String> {
    worker.ask(sql, &[]).await.ok()?.first()?.try_get(0).ok()
}

impl Registry {
    /// Whether its rows are unchanged. Changes to the table itself show in its mark.
    pub async fn is_current(&self, worker: &Worker) -> bool {
        let Some((sql, before)) = &self.digest else { return false };
        digest(worker, sql).await.as_ref() == Some(before)
    }
}

/// The SQL that creates a registry, under a name as users write it.
pub(crate) fn definition(name: &str) -> String {
    let sql_name = match tables::split(name) {
        Some((schema, table)) => [schema, table].map(escape_identifier).join("."),
        None => escape_identifier(name.trim_matches('"')),
    };
    DEFINITION.replace("public.kv_cache_table", &sql_name)
}

/// The schema in which the registry would be created.
pub(super) fn schema(config: &Config) -> &str {
    tables::split(&config.registry).map_or("public", |(schema, _)| schema)
}

pub(super) fn how_to_create(config: &Config) -> String {
    let (schema, role) = (escape_identifier(schema(config)), config.postgres.role());
    format!("GRANT CREATE ON SCHEMA {schema} TO {role}; or create it with sql/registry.sql")
}

/// Directus's list of collections, as SQL names it, if the database has one.
pub(crate) async fn directus_collections(client: &Client) -> Result<Option<String>> {
    Ok(promptly(client.query_typed_opt(DIRECTUS, &[])).await?.map(|row| row.try_get(0)).transpose()?)
}

pub(crate) async fn create_if_missing(worker: &Worker, config: &Config) -> Result<()> {
    if tables::resolve(worker, &config.registry).await?.is_some() {
        return Ok(());
    }
    let sql = format!("SET TRANSACTION READ WRITE; {}", definition(&config.registry));
    promptly(worker.batch_execute(&sql)).await.map_err(|error| {
        error.context(format_args!("cannot create the registry {}", config.registry)).fix(how_to_create(config))
    })?;
    tracing::info!(registry = config.registry, "created the registry");
    Ok(())
}

/// SQL for a column of the row `r`.
fn trimmed(column: &str) -> String {
    format!(r"btrim(r.{column}::text, E' \t\r\n')")
}

fn is_published() -> String {
    format!("{} = 'published' AND r.date_deleted IS NULL", trimmed("status"))
}

pub(crate) async fn read(worker: &Worker, config: &Config) -> Result<Registry> {
    let Some((oid, sql_name)) = tables::resolve(worker, &config.registry).await? else {
        return Err(Error::cache(format_args!("the registry {} does not exist", config.registry))
            .fix("`walcache add` and `walcache run` create it, and so does sql/registry.sql"));
    };
    let known = match directus_collections(worker).await? {
        Some(collections) => format!(
            "coalesce(regexp_replace(lower({}), '^public[.]', '') IN (SELECT lower(collection) FROM {collections}), false)",
            trimmed("table_name"),
        ),
        None => "true".into(),
    };
    let published = format!("FROM {sql_name} r WHERE {}", is_published());
    let sql = format!(
        "SELECT to_json(r.*)::text, {known} {published} AND num_nulls(r.table_name, r.cache_name, r.query_source) >= 0 ORDER BY r.id"
    );
    let digest_sql = format!("SELECT concat(({DIRECTUS}), sum(hashtextextended(concat(r.*, {known}), 0))) {published}");
    let digest = digest(worker, &digest_sql).await.map(|answer| (digest_sql, answer));
    let rows = promptly(worker.query_typed(&sql, &[])).await.map_err(|error| {
        let error = error.context(format_args!("cannot read the registry {sql_name}"));
        match error.code.as_deref() {
            Some("42703") => error.fix(format_args!("give it the columns {}", REQUIRED_COLUMNS.join(", "))),
            Some("42501") => error.fix(format_args!("GRANT SELECT on that table TO {};", config.postgres.role())),
            _ => error,
        }
    })?;
    let own = Registration {
        name: REGISTRY_CACHE.into(),
        table: config.registry.clone(),
        query: Some(format!("SELECT r.* {published} AND {known}")),
        in_global: true,
        ..Registration::default()
    };
    let can_be_published = publication::can_hold(worker, oid).await?;
    let mut registry =
        Registry { oid, sql_name, can_be_published, digest, registrations: vec![own], ..Registry::default() };
    for row in &rows {
        let text: &str = row.try_get(0)?;
        // Column by column, so that a value nested too deeply to read harms nothing else.
        let columns = crate::json::members(text.as_bytes()).unwrap_or_default().into_iter();
        let columns = columns.filter_map(|(name, value)| Some((name, from_json(str::from_utf8(value).ok()?).ok()?)));
        let columns: Map<String, Value> = columns.collect();
        let registration = Registration::from_row(&columns);
        if let (Some(state), Some(error)) = (columns.get("sync_state"), columns.get("sync_error")) {
            let text = |value: &Value| value.as_str().map(str::to_owned);
            registry.notes.insert(registration.row.clone(), (text(state), text(error)));
        }
        if row.try_get(1)? {
            registry.revision = fingerprint((registry.revision, text));
            registry.registrations.push(registration);
        } else {
            let error = Error::cache(format_args!("{:?} is not a collection in Directus", registration.table))
                .fix("correct table_name, or make that table a collection");
            registry.left_out.insert(registration.row, (Some("error".into()), Some(error.to_string())));
            registry.not_in_directus.push((registration.name, registration.table));
        }
    }
    Ok(registry)
}

/// Writes notes beside their rows. A row that someone is editing is left for another time.
pub(crate) async fn annotate(worker: &Worker, registry: &Registry, notes: &[(&String, Note)]) -> Result<()> {
    let table = &registry.sql_name;
    let sql = format!(
        "UPDATE {table} r SET sync_state = n.state, sync_error = n.error FROM unnest($1, $2, $3) n(id, state, error)
         WHERE r.id::text = n.id AND r.id IN (SELECT id FROM {table} WHERE id::text = ANY($1) FOR NO KEY UPDATE SKIP LOCKED)"
    );
    let (rows, (states, errors)): (Vec<_>, (Vec<_>, Vec<_>)) = notes.iter().cloned().unzip();
    promptly(worker.batch_execute("BEGIN READ WRITE; SET LOCAL row_security = on")).await?;
    promptly(
        worker
            .query_typed(&sql, &[(&rows, Type::TEXT_ARRAY), (&states, Type::TEXT_ARRAY), (&errors, Type::TEXT_ARRAY)]),
    )
    .await?;
    promptly(worker.batch_execute("COMMIT")).await
}
