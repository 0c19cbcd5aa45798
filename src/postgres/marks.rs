//! Notices DDL, much of which changes a query's result without a message in the stream.
//!
//! A mark is a hash of what the catalog says about one relation or type. It changes whenever the rows that the
//! object yields may have.

use std::collections::BTreeMap;

use super::pool::Worker;
use crate::error::Result;
use crate::plan::catalog::Oid;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Mark {
    pub structure: i64,
    /// Changes on `TRUNCATE` and on a rewrite, which the stream reports only for some tables.
    pub file: Oid,
}

pub(crate) type Marks = BTreeMap<Oid, Mark>;

const MARKS: &str = "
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
        ARRAY(SELECT xmin::text FROM pg_rewrite WHERE ev_class = c.oid AND rulename = '_RETURN')), 0), c.relfilenode
    FROM pg_class c WHERE c.oid = ANY($1)
    UNION ALL
    SELECT t.oid, hashtextextended(concat_ws('|', t.oid::regtype,
        ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder),
        ARRAY(SELECT xmin::text FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 ORDER BY attnum),
        ARRAY(SELECT castfunc FROM pg_cast WHERE castsource = t.oid AND casttarget = 114)), 0), 0
    FROM pg_type t WHERE t.oid = ANY($1)
    UNION ALL
    SELECT 0, coalesce(sum(hashtext(xmin::text || oid)), 0), 0 FROM (
        SELECT xmin, oid FROM pg_proc WHERE oid >= 16384 AND prorettype <> 'trigger'::regtype
        UNION ALL SELECT xmin, oid FROM pg_operator WHERE oid >= 16384
        UNION ALL SELECT xmin, oid FROM pg_cast WHERE oid >= 16384) routines";

/// The marks of those `objects` that exist, and of [`crate::plan::catalog::ROUTINES`].
pub(crate) async fn read(worker: &Worker, objects: &[Oid]) -> Result<Marks> {
    let rows = worker.ask(MARKS, &[&objects]).await?;
    rows.iter().map(|row| Ok((row.try_get(0)?, Mark { structure: row.try_get(1)?, file: row.try_get(2)? }))).collect()
}
