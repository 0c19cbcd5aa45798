//! Chooses a cache's id and mode.

use std::collections::BTreeMap;

use super::catalog::{Catalog, Kind, Oid, ROUTINES, Table};
use super::links::{self, Links};
use super::text::Text;
use super::trace::Tracer;
use super::{Follow, Mode, Plan, REGISTRY_CACHE, Registration, Source, Statements, direct, guard};
use crate::json::Style;

/// A parse tree is as deep as a chain of operators is long, and is dropped recursively. So the stack grows with the text.
const STACK_PER_BYTE: usize = 2 << 10;

/// What a registration without a query caches.
pub fn default_query(table: &Table) -> String {
    let filter = if table.column("status").is_some() { " WHERE status = 'published'" } else { "" };
    format!("SELECT * FROM {}{filter}", table.sql_name())
}

/// The positions in the result of the columns that form the id.
fn key(registration: &Registration, table: &Table, catalog: &Catalog) -> Result<Vec<usize>, String> {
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
    let position = |column: &String| match catalog.output_named(column)[..] {
        [position] => Ok(position),
        [] => Err(format!("the result lacks the key column {column:?}. Fix: select it, or set key_columns")),
        _ => Err(format!("the result has several columns named {column:?}. Fix: give all but one another name")),
    };
    columns.iter().map(position).collect()
}

/// Plans `query`, which is what `registration` asks for on `table`. It blocks, for milliseconds as a rule.
pub fn plan(
    registration: &Registration,
    query: &str,
    table: &Table,
    catalog: &Catalog,
    style: Style,
) -> Result<Plan, String> {
    std::thread::scope(|scope| {
        let longest = catalog
            .tables_read()
            .filter_map(|view| view.definition.as_ref())
            .map(String::len)
            .fold(query.len(), usize::max);
        let thread = std::thread::Builder::new().stack_size((16 << 20) + longest * STACK_PER_BYTE);
        let planning = thread.spawn_scoped(scope, || plan_on_deep_stack(registration, query, table, catalog, style));
        planning
            .map_err(|error| error.to_string())?
            .join()
            .map_err(|_| "walcache failed on this query; please report it".to_owned())?
    })
}

fn plan_on_deep_stack(
    registration: &Registration,
    query: &str,
    table: &Table,
    catalog: &Catalog,
    style: Style,
) -> Result<Plan, String> {
    let text = Text::parse(query)?;
    let definitions = catalog.tables_read().filter_map(|view| Some((view.oid, view.definition.as_ref()?)));
    let views =
        definitions.map(|(oid, sql)| Ok((oid, Text::parse(sql)?))).collect::<Result<BTreeMap<Oid, Text>, String>>()?;
    let findings = guard::check(&[&text].into_iter().chain(views.values()).collect::<Vec<_>>(), catalog)?;
    let key = key(registration, table, catalog)?;
    let (statements, shape) =
        Statements::new(query, &catalog.output, &key, catalog, |oid| catalog.encoding(oid, style));
    let lockable = |table: &&Table| table.readable && matches!(table.kind, Kind::Table | Kind::Partitioned);
    let family = catalog.tables_read().flat_map(|table| catalog.family(table)).map(|member| member.oid);
    let mut plan = Plan {
        query: query.to_owned(),
        mode: Mode::Refresh,
        why_not_faster: None,
        unobserved: findings.unobserved,
        rests_on: family
            .chain(catalog.types.keys().copied())
            .chain(findings.uses_routines.then_some(ROUTINES))
            .collect(),
        model: None,
        reread: None,
        sources: Vec::new(),
        locks: catalog.tables_read().filter(lockable).map(Table::sql_name).collect(),
        shape,
        statements,
    };
    if registration.name == REGISTRY_CACHE {
        plan.why_not_faster = Some("it follows walcache's own reading of the registry".into());
        return Ok(plan);
    }

    let tree = text.tree.as_deref().ok_or("has syntax that walcache's parser does not know");
    let links = tree.and_then(|tree| links::find(tree, &views, catalog));
    let direct = tree.and_then(|tree| Ok((tree, links.as_ref().map_err(|reason| *reason)?))).map_err(str::to_owned);
    let not_direct = match direct.and_then(|(tree, links)| direct::sources(tree, links, &key, catalog)) {
        Ok(sources) if !findings.uses_routines || plan.unobserved.is_empty() => {
            return Ok(Plan { mode: Mode::Direct, reread: Some(plan.statements.by_ids()), sources, ..plan });
        }
        Ok(_) => "uses an operator that is not IMMUTABLE".into(),
        Err(reason) => reason,
    };
    let links = if findings.has_time_literal {
        plan.unobserved.push("has a literal such as 'now'".into());
        Err("has a literal such as 'now', which a prepared query would freeze")
    } else {
        links
    };
    let tracer =
        links.as_ref().map_err(|reason| *reason).and_then(|links| Ok((links, Tracer::new(links, &key, catalog)?)));
    let untraced = follow_tables(&mut plan, tracer.as_ref().map_err(|reason| *reason), catalog);
    if let Ok((_, tracer)) = &tracer {
        plan.reread =
            Some(if tracer.prefers_id_by_id() { plan.statements.id_by_id() } else { plan.statements.by_ids() });
    }
    plan.unobserved.sort();
    plan.unobserved.dedup();
    let untraced = tracer.err().map(str::to_owned).or(untraced);
    plan.mode = if untraced.is_some() { Mode::Refresh } else { Mode::Reread };
    plan.why_not_faster = Some(format!("the query {}", untraced.unwrap_or(not_direct)));
    Ok(plan)
}

/// Gives the plan its sources. Says which table, if any, keeps it from being `reread`; that completes "the query ...".
fn follow_tables(
    plan: &mut Plan,
    traced: Result<&(&Links<'_>, Tracer<'_>), &str>,
    catalog: &Catalog,
) -> Option<String> {
    let mut follows: BTreeMap<Oid, (&Table, Vec<Follow>)> = BTreeMap::new();
    for table in catalog.tables_read() {
        for member in catalog.members(table) {
            let found = &mut follows.entry(member.oid).or_insert((member, Vec::new())).1;
            let before = found.len();
            if let Ok((links, tracer)) = traced {
                let occurrences = links.occurrences.iter().enumerate().filter(|(_, named)| named.oid == table.oid);
                found.extend(occurrences.map(|(occurrence, _)| tracer.follow(occurrence, member)));
            }
            if found.len() == before {
                found.push(Follow::Refresh("it cannot be traced to ids".into()));
            }
        }
    }
    let mut untraced = None;
    for (member, mut found) in follows.into_values() {
        let label = member.label();
        if let Some(reason) = catalog.unobservable(member) {
            plan.unobserved.push(format!("reads {label}, which {reason}"));
            untraced = untraced.or(plan.unobserved.last().cloned());
            continue;
        }
        if let Some(refresh @ Follow::Refresh(reason)) =
            found.iter().find(|follow| matches!(follow, Follow::Refresh(_)))
        {
            untraced = untraced.or(Some(format!("reads {label}, and {reason}")));
            found = vec![refresh.clone()];
        }
        let same = |one: &Follow, other: &Follow| matches!((one, other), (Follow::Trace(one), Follow::Trace(other)) if (&one.link, &one.lookup) == (&other.link, &other.lookup));
        for (position, follow) in found.iter().enumerate() {
            if !found[..position].iter().any(|earlier| same(earlier, follow)) {
                plan.sources.push(Source::new(member, follow.clone()));
            }
        }
    }
    untraced
}
