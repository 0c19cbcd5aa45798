//! Finds out, changing nothing, whether Postgres would let walcache do its work.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use postgres_protocol::escape::escape_identifier;
use serde::Deserialize;

use super::control::{role, server_problems, session_name};
use super::pool::Worker;
use super::provider::Provider;
use super::publication::{self, Publication};
use super::{Stream, from_json, inspect, promptly, slot};
use crate::error::{Error, Result};
use crate::finding::Finding;
use crate::plan::Plan;
use crate::settings::Config;

/// For Postgres 14 to 17, the minor releases of May 2025.
const MENDED_MINORS: [i32; 4] = [18, 13, 9, 5];

#[derive(Deserialize)]
struct Server {
    max_slots: i64,
    slots: i64,
    limits_slots: bool,
    /// Ours that nobody reads.
    idle_slots: Vec<String>,
    may_create: bool,
    /// The registry's schema, if it exists and we may not create tables in it.
    closed_schema: Option<String>,
    has_schema: bool,
    /// The function that writes markers, if we may not call it.
    closed_marker: Option<String>,
}

const SERVER: &str = r"
    SELECT json_build_object('max_slots', current_setting('max_replication_slots')::int,
        'slots', (SELECT count(*) FROM pg_replication_slots),
        'limits_slots', current_setting('max_slot_wal_keep_size') <> '-1',
        'idle_slots', ARRAY(SELECT slot_name FROM pg_replication_slots WHERE slot_name LIKE 'walcache\_%' AND NOT active),
        'may_create', has_database_privilege(current_database(), 'CREATE'),
        'has_schema', EXISTS (SELECT FROM pg_namespace WHERE nspname = $1::text),
        'closed_schema', (SELECT nspname FROM pg_namespace WHERE nspname = $1::text AND NOT has_schema_privilege(oid, 'CREATE')),
        'closed_marker', (SELECT min(oid::regprocedure::text) FROM pg_proc WHERE proname = 'pg_logical_emit_message'
                          AND proargtypes[2] = 'text'::regtype AND NOT has_function_privilege(oid, 'EXECUTE')))::text";

/// Checks the server, the role, the slot and the publication, and that there is a registry or can be one.
pub(crate) async fn server(worker: &Worker, config: &Config, found: &mut Vec<Finding>) -> Result<()> {
    let (provider, role) = (Provider::of(worker).await?, role(config));
    let (major, minor) = (worker.version / 10_000, worker.version % 100);
    let host = provider.name().map(|name| format!(", on {name}")).unwrap_or_default();
    found.push(Finding::fine(format_args!("Postgres {major}.{minor} answers at {}{host}", config.postgres)));
    let problems = server_problems(worker, config).await?;
    let is_fit = problems.is_empty();
    found.extend(problems.into_iter().map(Finding::Problem));
    found.push(match Stream::connect(&config.postgres, &session_name(&config.slot, "command")).await {
        Ok(_) => Finding::fine("the role may open a replication connection"),
        Err(error) => Finding::Problem(error),
    });

    let schema = config.registry.split_once('.').map_or("public", |(schema, _)| schema.trim().trim_matches('"'));
    let server: Server = from_json(promptly(worker.query_one(SERVER, &[&schema])).await?.try_get(0)?)?;
    found.extend(server.closed_marker.iter().map(|function| {
        Finding::problem(
            "the role may not write markers to the WAL",
            format_args!("GRANT EXECUTE ON FUNCTION {function} TO {role};"),
        )
    }));
    // A standby cannot say how far a slot is behind.
    if is_fit {
        found.push(slot(worker, config, &server, provider).await.unwrap_or_else(Finding::Problem));
    }
    found.extend(server.idle_slots.iter().map(|name| {
        let drop = format!("SELECT pg_drop_replication_slot('{name}');");
        Finding::advice(
            format_args!("nobody reads the slot {name}, so it keeps WAL"),
            format_args!("start the walcache that uses it; if that is gone for good, run {drop}"),
        )
    }));
    if !server.limits_slots {
        // Twice our own limit, so that it acts only when walcache is not there to. Its unit is megabytes.
        let megabytes = (config.max_retained_wal >> 19).clamp(1024, i32::MAX as u64);
        found.push(Finding::advice(
            "max_slot_wal_keep_size is unlimited, so the slot can fill the disk while walcache is stopped",
            provider.set("max_slot_wal_keep_size", &megabytes.to_string()),
        ));
    }
    let mended = usize::try_from(major - 14).ok().and_then(|index| MENDED_MINORS.get(index));
    if let Some(mended) = mended.filter(|&&mended| minor < mended) {
        found.push(Finding::advice(
            "releases before May 2025 can miss changes to a table that is published while it is being written to",
            format_args!("upgrade to {major}.{mended} or later; until then walcache works around it if its role has CREATE on the database"),
        ));
    }

    let name = &config.publication;
    found.push(match publication::find(worker, name).await? {
        Some(found) if found.ours => Finding::fine(format_args!("walcache keeps the publication {name} in step")),
        Some(_) => Finding::fine(format_args!("the publication {name} is yours, and walcache never alters it")),
        None if server.may_create => Finding::fine(format_args!("`walcache run` will create the publication {name}")),
        None => Finding::problem(
            format_args!("there is no publication {name}, and the role may not create it"),
            publication::how_to_create(config),
        ),
    });
    if inspect::resolve(worker, &config.registry).await?.is_none() {
        let (missing, schema) = (format!("there is no registry {}", config.registry), escape_identifier(schema));
        found.push(match server.closed_schema {
            _ if !server.has_schema => {
                Finding::problem(missing, format_args!("CREATE SCHEMA {schema} AUTHORIZATION {role};"))
            }
            Some(_) => Finding::problem(
                format_args!("{missing}, and the role may not create it"),
                format_args!("GRANT CREATE ON SCHEMA {schema} TO {role}; or create it with sql/registry.sql"),
            ),
            None => Finding::fine(format_args!("{missing} yet; `walcache add` or `walcache run` will create it")),
        });
    }
    Ok(())
}

async fn slot(worker: &Worker, config: &Config, server: &Server, provider: Provider) -> Result<Finding> {
    let name = &config.slot;
    Ok(match slot::find(worker, name).await? {
        Some(slot) if slot.confirmed.is_some() => {
            Finding::fine(format_args!("the slot {name} retains {} of WAL", ByteSize(slot.retained_bytes)))
        }
        Some(_) => Finding::advice(
            format_args!("the slot {name} has lost WAL that it needs"),
            "start `walcache run`, which recreates it and syncs every cache",
        ),
        None if server.slots < server.max_slots => {
            Finding::fine(format_args!("`walcache run` will create the slot {name}"))
        }
        None => Finding::problem(
            format_args!("all {} replication slots are taken", server.max_slots),
            provider.set_and_restart("max_replication_slots", &(server.max_slots + 5).to_string()),
        ),
    })
}

/// Starts a cache's query and reads no row, which is when Postgres checks privileges.
pub(crate) async fn may_run(worker: &Worker, config: &Config, plan: &Plan) -> Result<()> {
    let sql = format!("SELECT FROM (\n{}\n) q LIMIT 0", plan.query);
    let Err(error) = promptly(worker.query_typed(&sql, &[])).await else { return Ok(()) };
    if !error.is("42501") {
        return Err(error);
    }
    // Only the table that Postgres names: those behind a view need no grant.
    let named = "SELECT oid::regclass::text FROM pg_class WHERE oid = ANY($1)
                 AND right($2, length(relname) + 1) = ' ' || relname AND NOT has_table_privilege(oid, 'SELECT')";
    let (relations, text) = (Vec::from_iter(&plan.rests_on), error.to_string());
    Err(match worker.ask(named, &[&relations, &text]).await?.first() {
        Some(row) => error.fix(format_args!("GRANT SELECT ON {} TO {};", row.try_get::<_, &str>(0)?, role(config))),
        None => error,
    })
}

/// Why tables that a cache follows are not in the publication, and walcache cannot put them there.
pub(crate) async fn unpublished(
    worker: &Worker,
    config: &Config,
    publication: Option<&Publication>,
    plan: &Plan,
) -> Result<Vec<Error>> {
    let tables: BTreeMap<_, _> = plan.sources.iter().map(|source| (source.table, source.sql_name.clone())).collect();
    let members = match publication {
        Some(publication) => publication.members(worker, &tables).await?,
        None => publication::Members::new(),
    };
    let mut problems = Vec::new();
    for (oid, name) in &tables {
        if let Some(theirs) = publication.filter(|publication| !publication.ours) {
            problems.extend(theirs.problem(&members, *oid, name).map(Error::cache));
            continue;
        }
        let sql = "SELECT FROM pg_class WHERE oid = $1 AND pg_has_role(relowner, 'USAGE')";
        if !members.contains_key(oid) && worker.ask(sql, &[oid]).await?.is_empty() {
            let publication = escape_identifier(&config.publication);
            problems.push(Error::cache(format_args!("only its owner may publish {name}")).fix(format_args!(
                "once the publication exists, as a superuser run ALTER PUBLICATION {publication} ADD TABLE {name};"
            )));
        }
    }
    Ok(problems)
}
