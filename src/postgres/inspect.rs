//! Asks Postgres all that the planner needs to know about one registration.

mod rejection;

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::concealed::Concealed;
use super::marks::{self, Marks};
use super::pool::Worker;
use super::{dependencies, from_json, promptly, published, storage, tables};
use crate::error::{Error, Result};
use crate::plan::catalog::{Catalog, Oid, Table, Type};
use crate::plan::text::Mentions;
use crate::plan::{self, KeyTemplate, Model, Plan, PublishedRule, Registration};
use crate::settings::Config;

/// A plan, and the marks of everything that it rests on.
#[derive(Clone)]
pub(crate) struct Inspected {
    pub plan: Arc<Plan>,
    pub marks: Marks,
}

const LOCKED: &str = "
    SELECT relation, mode FROM pg_lock_status() WHERE pid = pg_backend_pid() AND locktype = 'relation'";

const ROUTINES: &str = "
    SELECT json_build_object('schema', n.nspname, 'name', proname, 'built_in', p.oid < 16384,
        'on_search_path', n.nspname = ANY(current_schemas(true)),
        'volatility', greatest(provolatile::text, (SELECT max(part.provolatile::text) FROM pg_aggregate a, pg_proc part
                                                   WHERE a.aggfnoid = p.oid AND p.oid >= 16384 AND part.oid IN (aggtransfn, aggfinalfn))),
        'min_arguments', CASE WHEN prokind = 'a' THEN 0 ELSE pronargs - pronargdefaults END,
        -- The parse tree of its defaults names the functions that they call.
        'has_unsettled_default', p.oid >= 16384 AND proargdefaults IS NOT NULL AND (
            proargdefaults::text ~ '[{](SQLVALUEFUNCTION|COERCEVIAIO)' OR EXISTS (
                SELECT FROM regexp_matches(proargdefaults::text, 'funcid ([0-9]+)', 'g') found
                JOIN pg_proc called ON called.oid = found[1]::oid
                WHERE called.provolatile <> 'i' OR called.oid >= 16384 AND called.pronargdefaults > 0)),
        'is_scalar', prokind = 'f' AND NOT proretset, 'is_strict', proisstrict,
        'max_arguments', CASE WHEN provariadic = 0 THEN pronargs END,
        'takes_row', coalesce(p.oid >= 16384 AND (SELECT typtype IN ('c', 'p') FROM pg_type WHERE oid = proargtypes[0]), false))::text
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
    WHERE proname = ANY($1::text[]::name[]) AND prokind <> 'p' AND prorettype <> 'trigger'::regtype
    UNION ALL
    SELECT json_build_object('name', oprname, 'kind', 'operator', 'volatility', provolatile)::text
    FROM pg_operator o JOIN pg_proc p ON p.oid = oprcode
    WHERE o.oid >= 16384 AND (oprleft < 16384 OR oprleft = ANY($2)) AND (oprright < 16384 OR oprright = ANY($2))
    UNION ALL
    SELECT json_build_object('name', concat(castsource::regtype, ' AS ', casttarget::regtype), 'kind', 'cast', 'volatility', provolatile)::text
    FROM pg_cast c JOIN pg_proc p ON p.oid = castfunc JOIN pg_language l ON l.oid = prolang
    WHERE c.oid >= 16384 AND (provolatile <> 'i' OR lanname NOT IN ('c', 'internal')) AND NOT EXISTS (
        SELECT FROM pg_type t WHERE t.oid IN (castsource, casttarget)
          AND t.oid >= 16384 AND t.oid <> ALL($2) AND typname <> ALL($1::text[]::name[]))";

/// `$1` has the views that join with `USING`.
const EQUALITIES: &str = "
    SELECT json_build_object('operands', ARRAY[oprleft::int8, oprright::int8], 'visible', visible)::text
    FROM pg_operator o, pg_operator_is_visible(o.oid) visible
    WHERE oprname IN ('=', '<>') AND o.oid >= 16384 AND (visible OR oprname = '=' AND EXISTS (
        SELECT FROM pg_rewrite r JOIN pg_depend ON classid = r.tableoid AND objid = r.oid
        WHERE ev_class = ANY($1) AND refclassid = o.tableoid AND refobjid = o.oid))";

const LOOSE_DOMAINS: &str = "
    SELECT FROM pg_type t JOIN pg_collation c ON c.oid = typcollation WHERE t.oid = ANY($1) AND NOT collisdeterministic";

// A partition that is being detached has already left its parent's rows, also if the statement was cancelled.
const TABLES: &str = "
    WITH RECURSIVE family(oid) AS (
        SELECT unnest($1::oid[]) UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = family.oid AND NOT inhdetachpending)
    SELECT json_build_object('oid', c.oid::int8, 'schema', n.nspname, 'name', c.relname, 'kind', c.relkind,
        'visible', pg_table_is_visible(c.oid), 'logged', c.relpersistence = 'p', 'full_identity', c.relreplident = 'f',
        'readable', has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE') AND NOT row_security_active(c.oid),
        'children', ARRAY(SELECT inhrelid::int8 FROM pg_inherits WHERE inhparent = c.oid AND NOT inhdetachpending),
        'other_access_method', c.relkind = 'r' AND c.relam <> 2, 'estimated_rows', c.reltuples,
        'definition', CASE WHEN c.relkind = 'v' THEN pg_get_viewdef(c.oid) END,
        'columns', ARRAY(
            SELECT json_build_object('number', attnum, 'name', attname, 'type_oid', atttypid::int8, 'generated', attgenerated <> '',
                'not_null', attnotnull AND NOT EXISTS (
                    SELECT FROM pg_constraint WHERE conrelid = c.oid AND contype = 'n' AND NOT convalidated),
                'collation', nullif(attcollation, (SELECT typcollation FROM pg_type WHERE oid = atttypid))::regcollation::text,
                'deterministic', coalesce((SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation), true))
            FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
        'indexes', ARRAY(
            SELECT json_build_object('primary', indisprimary, 'unique', indisunique, 'deferrable', NOT indimmediate,
                'identity', indimmediate AND (c.relreplident = 'd' AND indisprimary OR c.relreplident = 'i' AND indisreplident),
                'columns', ARRAY(SELECT attname FROM generate_series(0, indnkeyatts - 1) k
                                 JOIN pg_attribute ON attrelid = c.oid AND attnum = indkey[k] ORDER BY k))
            FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indpred IS NULL AND indexprs IS NULL))::text
    FROM family JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind NOT IN ('i', 'I', 'c')";

const TYPES: &str = "
    WITH RECURSIVE used(oid) AS (
        SELECT unnest($1::oid[])
        UNION
        SELECT part FROM used, LATERAL (
            SELECT unnest(ARRAY[typbasetype, typelem] || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0)
                || ARRAY(SELECT rngsubtype FROM pg_range WHERE t.typtype IN ('r', 'm') AND t.oid IN (rngtypid, rngmultitypid)))
            FROM pg_type t WHERE t.oid = used.oid) parts(part) WHERE part <> 0)
    SELECT json_build_object('oid', t.oid::int8, 'name', format_type(t.oid, -1), 'base', nullif(typbasetype, 0)::int8,
        'element', CASE WHEN typoutput = 'array_out'::regproc THEN nullif(typelem, 0)::int8 END,
        'delimiter', typdelim::text, 'is_enum', typtype = 'e',
        'opaque', typtype IN ('c', 'p')
            OR t.oid >= 16384 AND EXISTS (SELECT FROM pg_cast WHERE castsource = t.oid AND casttarget = 114))::text
    FROM pg_type t WHERE t.oid = ANY(ARRAY(SELECT oid FROM used))";

async fn describe<T: DeserializeOwned>(worker: &Worker, sql: &'static str, oids: &[Oid]) -> Result<Vec<T>> {
    worker.ask(sql, &[&oids]).await?.iter().map(|row| from_json(row.try_get(0)?)).collect()
}

/// Describes the table that a user has named.
pub(crate) async fn table(worker: &Worker, name: &str) -> Result<Table> {
    if let Some((oid, _)) = tables::resolve(worker, name).await?
        && let Some(table) = describe::<Table>(worker, TABLES, &[oid]).await?.into_iter().find(|table| table.oid == oid)
    {
        return Ok(table);
    }
    let suggestion = tables::suggest(worker, name).await?;
    Err(Error::cache(format_args!("the table {name:?} does not exist"))
        .fix(suggestion.as_deref().unwrap_or("correct its name, or create it")))
}

/// Plans a registration against the database as it is now.
pub(crate) async fn inspect(
    worker: &Worker,
    config: &Config,
    registration: &Registration,
    via_root: bool,
) -> Result<Inspected> {
    if let Some(mistake) = &registration.mistake {
        return Err(Error::cache(mistake));
    }
    let table = table(worker, &registration.table).await?;
    let query = match &registration.query {
        Some(source) => plan::text::single_query(source).map_err(Error::cache)?,
        None => plan::default_query(&table),
    };
    // The client looks up types that it has not met, and the locks for that must not count as the query's.
    let prepared = promptly(async {
        worker.prepare(&query).await.map_err(|error| rejection::explain(error, &query, &table, config))
    })
    .await;
    let prepared =
        prepared.map_err(|error| match PublishedRule::of(&table).filter(|_| registration.query.is_none()) {
            Some(rule) if published::is_of_another_type(&error) => Error::cache(rule.refusal()),
            _ => error,
        })?;
    if !prepared.params().is_empty() {
        return Err(Error::cache("the query has a parameter such as $1").fix("write the value in its place"));
    }
    // Postgres would plan the queries on the catalog anew for each cache, which takes longer than running them.
    promptly(worker.batch_execute("BEGIN READ ONLY; SET LOCAL plan_cache_mode = force_generic_plan")).await?;
    let described = catalog(worker, &query, table.oid, via_root).await;
    worker.end().await?;
    let (catalog, marks) = described?;
    let (registration, style, global_key) = (registration.clone(), config.style, config.keys.global_after_prefix());
    let planning = tokio::task::spawn_blocking(move || {
        let table = catalog.tables.get(&table.oid).ok_or_else(|| Error::busy("the table was dropped"))?;
        if registration.query.is_none() && query != plan::default_query(table) {
            return Err(Error::busy("the table was altered"));
        }
        let plan = plan::plan(&registration, &query, table, &catalog, style).map_err(Error::cache)?;
        let global_key = global_key.as_deref();
        let template =
            registration.key_template.as_ref().map(|text| KeyTemplate::new(text, &plan, &catalog, global_key));
        let (template, cached) = (template.transpose().map_err(Error::cache)?, catalog.without(&plan.left_out));
        let id_columns = plan.id_names().into_iter().map(str::to_owned).collect();
        let model = Model::new(&registration, id_columns, template, &cached, global_key).map_err(Error::cache)?;
        Ok(Plan { model: model.map(Arc::new), ..plan })
    });
    let planned = tokio::time::timeout(Duration::from_secs(10), planning).await;
    let plan = planned
        .map_err(|_| Error::cache("the query takes too long to analyse").fix("move parts of it into views"))?
        .map_err(Error::cache)??;
    Ok(Inspected { plan: Arc::new(plan), marks })
}

async fn catalog(worker: &Worker, query: &str, table: Oid, via_root: bool) -> Result<(Catalog, Marks)> {
    // Parsing takes a lock on each relation that the query reads, through views too, even those that a plan would prune.
    let statement = promptly(worker.prepare(query)).await?;
    let mut catalog = Catalog { via_root, version: worker.connection.version.number(), ..Catalog::default() };
    catalog.may_have_invalid_text = worker.connection.encoding != "UTF8";
    for lock in worker.ask(LOCKED, &[]).await? {
        catalog.read.push(lock.try_get(0)?);
        let mode: String = lock.try_get(1)?;
        catalog.strong_lock = catalog.strong_lock.or(Some(mode).filter(|mode| mode != "AccessShareLock"));
    }
    catalog.read.sort_unstable();
    catalog.read.dedup();
    catalog.output =
        statement.columns().iter().map(|column| (column.name().to_owned(), column.type_().oid())).collect();
    catalog.origins = statement.columns().iter().map(|column| column.table_oid().zip(column.column_id())).collect();

    // Marks are read before what they stand for, so that a change in between is noticed by the next poll.
    let (mut objects, mentions) = ([&catalog.read[..], &[table]].concat(), Mentions::new(query));
    for _ in 0..5 {
        let marks = marks::read(worker, &objects).await?;
        let tables: Vec<Table> = describe(worker, TABLES, &[&catalog.read[..], &[table]].concat()).await?;
        let columns = tables.iter().flat_map(|table| &table.columns).map(|column| column.type_oid);
        let used: Vec<_> = columns.chain(catalog.output.iter().map(|(_, oid)| *oid)).collect();
        catalog.types =
            describe::<Type>(worker, TYPES, &used).await?.into_iter().map(|kind| (kind.oid, kind)).collect();
        catalog.tables = tables.into_iter().map(|table| (table.oid, table)).collect();
        catalog.dependencies = dependencies::find(worker, &catalog, &mentions).await?;
        objects = catalog.tables.keys().copied().chain(catalog.types_depended_on()).collect();
        if objects.iter().all(|oid| marks.contains_key(oid)) {
            catalog.read.retain(|oid| catalog.tables.contains_key(oid));
            let texts = catalog.tables_read().filter_map(|view| view.definition.as_deref()).chain([query]);
            let words: Vec<_> = texts.flat_map(plan::text::words).collect();
            let routines = worker.ask(ROUTINES, &[&words, &objects]).await?;
            catalog.routines = routines.iter().map(|row| from_json(row.try_get(0)?)).collect::<Result<_>>()?;
            let has_using = |view: &&Table| view.definition.as_ref().is_some_and(|sql| sql.contains(" USING ("));
            let joining: Vec<_> = catalog.tables_read().filter(has_using).map(|view| view.oid).collect();
            catalog.equalities = describe(worker, EQUALITIES, &joining).await?;
            catalog.has_loose_domain = !worker.ask(LOOSE_DOMAINS, &[&objects]).await?.is_empty();
            catalog.state = plan::fingerprint(&marks);
            catalog.settings = worker.settings().await?;
            for (oid, managed) in storage::managed(worker, &objects).await? {
                catalog.tables.entry(oid).and_modify(|table| table.bypasses_wal = managed.bypasses_wal);
            }
            Concealed::find(worker).await?.mark(&mut catalog);
            return Ok((catalog, marks));
        }
    }
    Err(Error::busy("the schema keeps changing"))
}
