//! Notices DDL, much of which changes a query's result without a message in the stream.
//!
//! A mark is a hash of what the catalog says about one relation or type, or about all objects of some kind. It changes
//! whenever the rows that the object yields may have. Where it can, it holds the `xmin` of catalog rows and not their
//! values: the stream renders a change by the catalog of its own time, so DDL that was undone has still left its trace.
//!
//! Marks are read every second. So no catalog that grows with the number of tables is scanned, and neither `VACUUM`,
//! `ANALYZE` nor a temporary table moves a mark.

use std::collections::BTreeMap;

use super::pool::Worker;
use super::{settings, storage};
use crate::error::Result;
use crate::plan::catalog::{OTHER_OBJECTS, Oid, ROLE, ROUTINES, SETTINGS, TEXT_SEARCH};
use crate::plan::fingerprint;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Mark {
    /// It is part of the stored fingerprint of a cache's definition, so a new way to compute it syncs every cache.
    pub structure: i64,
    /// All else that bears on the object's rows. It is part of the fingerprint of a cache's dependencies.
    pub details: u64,
    /// A table's indexes, which bear on the advice and not on the rows.
    pub indexes: u64,
    /// Changes on `TRUNCATE` and on a rewrite, which the stream reports only for some tables.
    pub file: Oid,
}

pub(crate) type Marks = BTreeMap<Oid, Mark>;

/// Each row has the object, its structure, its details, its file and its indexes.
const RELATIONS_AND_TYPES: &str = "
    SELECT c.oid, hashtextextended(concat_ws('|', c.relname, c.relnamespace::regnamespace, pg_table_is_visible(c.oid),
        c.relpersistence, c.relreplident, row_security_active(c.oid), has_table_privilege(c.oid, 'SELECT'),
        ARRAY(SELECT xmin::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
        ARRAY(SELECT DISTINCT concat(indkey, indisprimary, indisreplident, indimmediate) FROM pg_index
              WHERE indrelid = c.oid AND indisunique AND indisvalid ORDER BY 1),
        ARRAY(SELECT concat(inhrelid, ':', xmin) FROM pg_inherits WHERE inhparent = c.oid ORDER BY 1),
        -- A table can be published through a schema or an ancestor, and leave and return between two looks.
        ARRAY(SELECT xmin::text FROM pg_depend
              WHERE classid = 'pg_class'::regclass AND refclassid IN ('pg_namespace'::regclass, 'pg_class'::regclass)
                AND objid = ANY(ARRAY(SELECT pg_partition_ancestors(c.oid)::oid) || c.oid) ORDER BY 1),
        ARRAY(SELECT xmin::text FROM pg_rewrite WHERE ev_class = c.oid AND rulename = '_RETURN')), 0),
        -- Behind a view, row security is judged for the view's owner.
        concat_ws('|', c.relam, c.relrowsecurity, c.relforcerowsecurity,
            CASE WHEN c.relrowsecurity THEN c.relowner END,
            CASE WHEN c.relkind = 'v' THEN concat(c.relowner, c.reloptions,
                (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE oid = c.relowner)) END,
            ARRAY(SELECT xmin::text FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno),
            -- While a key was away, the stream may have had two rows with one id. A constraint outlasts a REINDEX.
            ARRAY(SELECT min(coalesce((SELECT min(oid) FROM pg_constraint WHERE conrelid = c.oid
                                         AND conindid = indexrelid AND contype IN ('p', 'u')), indexrelid))
                  FROM pg_index WHERE indrelid = c.oid AND indisunique AND indisvalid AND indimmediate
                    AND indpred IS NULL AND indexprs IS NULL GROUP BY indkey::text, indisreplident ORDER BY 1)),
        c.relfilenode, ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = c.oid AND indisvalid ORDER BY 1)
    FROM pg_class c WHERE c.oid = ANY($1)
    UNION ALL
    SELECT t.oid, hashtextextended(concat_ws('|', t.oid::regtype,
        ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder),
        ARRAY(SELECT xmin::text FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 ORDER BY attnum),
        ARRAY(SELECT castfunc FROM pg_cast WHERE castsource = t.oid AND casttarget = 114)), 0),
        concat_ws('|', t.xmin, ARRAY(SELECT xmin::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder),
            ARRAY(SELECT xmin::text FROM pg_constraint WHERE contypid = t.oid ORDER BY oid)), 0, '{}'
    FROM pg_type t WHERE t.oid = ANY($1)";

/// The marks that stand for many objects, in the first four of those columns. `$1` has the followed settings, and the rest their oids.
const SHARED: &str = "
    SELECT $2::oid, coalesce(sum(versions), 0)::int8, concat(sum(hashtext(schema || ' ' || schema::regnamespace))), 0::oid FROM (
        SELECT schema, sum(hashtext(xmin::text || oid)) AS versions FROM (
            SELECT xmin, oid, pronamespace FROM pg_proc WHERE oid >= 16384 AND prorettype <> 'trigger'::regtype
            UNION ALL SELECT xmin, oid, oprnamespace FROM pg_operator WHERE oid >= 16384
            UNION ALL SELECT xmin, oid, NULL FROM pg_cast WHERE oid >= 16384) routines(xmin, oid, schema)
        GROUP BY schema) schemas
    UNION ALL
    SELECT $3, 0, concat(current_schemas(false), ARRAY(SELECT current_setting(name) FROM unnest($1::text[]) name),
        ARRAY(SELECT xmin::text FROM pg_conversion WHERE oid >= 16384 AND condefault ORDER BY oid)), 0
    UNION ALL
    SELECT $4, 0, concat_ws('|', current_user, session_user), 0
    UNION ALL
    SELECT $5, 0, sum(hashtext(version))::text, 0 FROM (
        SELECT concat(xmin, ' ', oid, cfgnamespace::regnamespace) FROM pg_ts_config
        UNION ALL SELECT concat(xmin, ' ', oid, dictnamespace::regnamespace) FROM pg_ts_dict
        UNION ALL SELECT concat(xmin, ' ', oid, prsnamespace::regnamespace) FROM pg_ts_parser
        UNION ALL SELECT concat(xmin, ' ', oid) FROM pg_ts_template
        UNION ALL SELECT xmin::text FROM pg_ts_config_map) text_search(version)
    UNION ALL
    SELECT $6, 0, sum(hashtext(version))::text, 0 FROM (
        SELECT concat(oid, nspname, has_schema_privilege(oid, 'USAGE')) FROM pg_namespace WHERE nspname NOT LIKE 'pg\\_%temp\\_%'
        UNION ALL SELECT concat(oid, ' ', extversion) FROM pg_extension
        UNION ALL SELECT xmin::text FROM pg_collation WHERE oid >= 16384
        UNION ALL SELECT oid::text FROM pg_opclass WHERE oid >= 16384
        UNION ALL SELECT oid::text FROM pg_amop WHERE oid >= 16384
        UNION ALL SELECT oid::text FROM pg_amproc WHERE oid >= 16384
        UNION ALL SELECT xmin::text FROM pg_auth_members
        UNION ALL SELECT oid::text FROM pg_transform) others(version)";

/// The marks of those `objects` that exist, and all that stand for many objects. It fails if the session is outdated.
pub(crate) async fn read(worker: &Worker, objects: &[Oid]) -> Result<Marks> {
    let (own, shared, managed, ()) = tokio::try_join!(
        async { worker.ask(RELATIONS_AND_TYPES, &[&objects]).await },
        async {
            worker.ask(SHARED, &[&settings::FOLLOWED, &ROUTINES, &SETTINGS, &ROLE, &TEXT_SEARCH, &OTHER_OBJECTS]).await
        },
        storage::managed(worker, objects),
        worker.check_login_defaults(),
    )?;
    let mut marks = Marks::new();
    for row in own.iter().chain(&shared) {
        let (oid, file) = (row.try_get(0)?, row.try_get(3)?);
        // Only a relation with a file has rows for an extension to manage.
        let details = fingerprint((row.try_get::<_, &str>(2)?, managed.get(&oid).filter(|_| file != 0)));
        let indexes = fingerprint(row.try_get::<_, Vec<Oid>>(4).ok());
        marks.insert(oid, Mark { structure: row.try_get(1)?, details, indexes, file });
    }
    Ok(marks)
}
