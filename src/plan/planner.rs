//! Chooses a cache's id and mode.

use super::catalog::{Catalog, Kind, Table};
use super::*;
use crate::json::Style;

/// What a registration without a query caches.
pub fn default_query(table: &Table) -> String {
    let filter = if table.column("status").is_some() { " WHERE status = 'published'" } else { "" };
    format!("SELECT * FROM {}{filter}", table.sql_name())
}

/// The positions in the result of the columns that form the id.
fn key(registration: &Registration, table: &Table, catalog: &Catalog) -> Result<Vec<usize>, String> {
    let named = |wanted: &str| -> Vec<usize> {
        let positions = |same: &dyn Fn(&str) -> bool| {
            (0..catalog.output.len()).filter(|&position| same(&catalog.output[position].0)).collect::<Vec<_>>()
        };
        let exact = positions(&|name| name == wanted);
        let loose = wanted.trim_matches('"').to_lowercase();
        if exact.is_empty() { positions(&|name| name.to_lowercase() == loose) } else { exact }
    };
    let id = ["id".to_owned()];
    let columns = match table.primary_key() {
        _ if !registration.key_columns.is_empty() => &registration.key_columns,
        _ if catalog.output.iter().any(|(name, _)| name == "id") => &id[..],
        Some(primary_key) => primary_key,
        None => {
            return Err(format!(
                "the result has no id column, and {} has no primary key. Fix: select a column AS id, or set key_columns",
                table.label()
            ));
        }
    };
    let position = |column: &String| match named(column)[..] {
        [position] => Ok(position),
        [] => Err(format!("the result lacks the key column {column:?}. Fix: select it, or set key_columns")),
        _ => Err(format!("the result has several columns named {column:?}. Fix: give all but one another name")),
    };
    columns.iter().map(position).collect()
}

/// Plans `query`, which is what `registration` asks for on `table`.
pub fn plan(
    registration: &Registration,
    query: &str,
    table: &Table,
    catalog: &Catalog,
    style: Style,
) -> Result<Plan, String> {
    let key = key(registration, table, catalog)?;
    let (statements, shape) = Statements::styled(query, catalog, &key, style);
    let read = || catalog.read.iter().filter_map(|oid| catalog.tables.get(oid));
    let lockable = |table: &&Table| table.readable && matches!(table.kind, Kind::Table | Kind::Partitioned);
    let mut plan = Plan {
        query: query.to_owned(),
        mode: Mode::Refresh,
        why_not_faster: None,
        unobserved: Vec::new(),
        rests_on: catalog.tables.keys().chain(catalog.types.keys()).copied().collect(),
        reread: None,
        sources: Vec::new(),
        locks: read().filter(lockable).map(Table::sql_name).collect(),
        shape,
        statements,
    };
    if registration.name == REGISTRY_CACHE {
        return Ok(plan);
    }
    let key: Vec<_> = key.iter().map(|&position| &catalog.output[position].0).collect();
    let simple = |column: &catalog::Column| !column.generated && catalog.encoding(column.type_oid, style).is_some();
    let direct = registration.query.is_none()
        && table.kind == Kind::Table
        && table.children.is_empty()
        && table.unobservable().is_none()
        && table.columns.iter().all(simple)
        && key.iter().all(|column| table.streams_old(column))
        && table
            .indexes
            .iter()
            .any(|index| index.unique && !index.deferrable && index.columns.iter().all(|c| key.contains(&c)));
    if !direct {
        return Err("only the default query on a plain table with a primary key can be cached".into());
    }
    let inputs = table.columns.iter().map(|c| Input { name: c.name.clone(), type_oid: c.type_oid }).collect();
    let status = table.columns.iter().position(|column| column.name == "status");
    let filter = status.map(|column| Filter::In(column, vec!["published".into()]));
    let follow = Follow::Project(Projection { inputs, filter });
    plan.sources.push(Source { table: table.oid, label: table.label(), sql_name: table.sql_name(), follow });
    plan.mode = Mode::Direct;
    plan.reread = Some(plan.statements.by_ids());
    Ok(plan)
}
