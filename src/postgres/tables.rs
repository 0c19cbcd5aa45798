//! Finds the table that a user means by a name.

use super::pool::Worker;
use crate::error::{Error, Result};
use crate::plan::catalog::Oid;
use crate::plan::did_you_mean;

const RESOLVE: &str = "
    WITH candidates AS NOT MATERIALIZED (
        SELECT c.oid, n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND c.relpersistence <> 't')
    SELECT oid, format('%I.%I', nspname, relname), CASE WHEN pg_table_is_visible(oid) THEN 0 ELSE 2 END AS rank
    FROM candidates WHERE relname = $1::text::name
    UNION ALL
    SELECT oid, format('%I.%I', nspname, relname), 1 FROM candidates WHERE nspname = $2::text::name AND relname = $3::text::name
    ORDER BY rank";

const RESOLVE_LOOSELY: &str = "
    SELECT c.oid, format('%I.%I', nspname, relname), CASE WHEN pg_table_is_visible(c.oid) THEN 0 ELSE 1 END AS rank
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND c.relpersistence <> 't'
      AND (lower(relname) = lower($1) OR lower(nspname) = lower($2) AND lower(relname) = lower($3))
    ORDER BY rank";

/// What `$1` might have been meant for, written as it is: with its schema or without.
const NAMES: &str = "
    SELECT name FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace,
        concat(CASE WHEN strpos($1::text, '.') > 0 THEN nspname || '.' END, relname) name
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND relpersistence <> 't' AND c.oid >= 16384 AND NOT relispartition
      AND length(name) BETWEEN length($1) / 2 AND length($1) * 2 ORDER BY name LIMIT 10000";

fn unquoted(part: &str) -> &str {
    part.trim().trim_matches('"')
}

/// The parts of `schema.table`.
pub(super) fn split(name: &str) -> Option<(&str, &str)> {
    name.split_once('.').map(|(schema, table)| (unquoted(schema), unquoted(table)))
}

/// Finds a table as users name it: literally, then as `schema.table`, then in another letter case.
/// Gives its oid and its name in SQL.
pub(crate) async fn resolve(worker: &Worker, name: &str) -> Result<Option<(Oid, String)>> {
    let (schema, table) = split(name).unwrap_or_default();
    for (sql, name) in [(RESOLVE, name), (RESOLVE, unquoted(name)), (RESOLVE_LOOSELY, unquoted(name))] {
        let rows = worker.ask(sql, &[&name, &schema, &table]).await?;
        let found = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?)));
        match &found.collect::<Result<Vec<(Oid, String, i32)>>>()?[..] {
            [] => {}
            [(_, one, rank), (_, other, same), ..] if rank == same => {
                return Err(Error::cache(format_args!("{name:?} could mean {one} or {other}"))
                    .fix("write it as schema.table, in its exact letter case"));
            }
            [(oid, sql_name, _), ..] => return Ok(Some((*oid, sql_name.clone()))),
        }
    }
    Ok(None)
}

/// A fix that names the table which `name` is probably a slip for.
pub(super) async fn suggest(worker: &Worker, name: &str) -> Result<Option<String>> {
    let known = worker.ask(NAMES, &[&name]).await?;
    Ok(did_you_mean(name, known.iter().filter_map(|row| row.try_get(0).ok())))
}
