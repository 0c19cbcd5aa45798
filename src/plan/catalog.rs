//! What Postgres says about a query and everything it reads: the planner's only input beside the registration.

use std::collections::BTreeMap;

use postgres_protocol::escape::escape_identifier;
use serde::Deserialize;

use crate::json::{Encoding, Style};

pub type Oid = u32;

/// Stands for all functions, operators and casts that users have defined.
pub const ROUTINES: Oid = 0;
/// Objects below this came with Postgres.
pub const FIRST_USER_OID: Oid = 16_384;

#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// The result's columns.
    pub output: Vec<(String, Oid)>,
    /// The relations that the query reads, directly or through views.
    pub read: Vec<Oid>,
    /// Those, their partitions and children, and the registered table.
    pub tables: BTreeMap<Oid, Table>,
    pub types: BTreeMap<Oid, Type>,
    /// The publication streams a partition's changes under the name of its root.
    pub via_root: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Kind {
    #[default]
    #[serde(rename = "r")]
    Table,
    #[serde(rename = "p")]
    Partitioned,
    #[serde(rename = "v")]
    View,
    #[serde(rename = "m")]
    MaterializedView,
    #[serde(rename = "f")]
    Foreign,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Table {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub kind: Kind,
    /// Its bare name means this table on the search path.
    pub visible: bool,
    /// Our role may select all of it.
    pub readable: bool,
    pub logged: bool,
    pub columns: Vec<Column>,
    pub indexes: Vec<Index>,
    /// `REPLICA IDENTITY FULL`.
    pub full_identity: bool,
    pub children: Vec<Oid>,
    /// A view's query.
    pub definition: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Column {
    pub name: String,
    pub type_oid: Oid,
    pub generated: bool,
    pub not_null: bool,
    /// Under its collation, equal texts are equal bytes.
    pub deterministic: bool,
}

/// A valid index over plain columns, with no predicate.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Index {
    pub columns: Vec<String>,
    pub primary: bool,
    pub unique: bool,
    pub deferrable: bool,
    /// It is the table's replica identity.
    pub identity: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Type {
    pub oid: Oid,
    /// As SQL names it.
    pub name: String,
    /// What a domain is over.
    pub base: Option<Oid>,
    /// What an array holds.
    pub element: Option<Oid>,
    pub delimiter: char,
    pub is_enum: bool,
    /// A composite, or a type with its own cast to json: only Postgres can render it.
    pub opaque: bool,
}

impl Table {
    pub fn sql_name(&self) -> String {
        format!("{}.{}", escape_identifier(&self.schema), escape_identifier(&self.name))
    }

    /// The name for messages.
    pub fn label(&self) -> String {
        if self.visible { self.name.clone() } else { format!("{}.{}", self.schema, self.name) }
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn primary_key(&self) -> Option<&[String]> {
        self.indexes.iter().find(|index| index.primary).map(|index| index.columns.as_slice())
    }

    /// The columns that name a changed row in the WAL, unless the identity is full or missing.
    pub fn identity(&self) -> Option<&[String]> {
        self.indexes.iter().find(|index| index.identity).map(|index| index.columns.as_slice())
    }

    /// The WAL has this column's old value when a row is updated or deleted.
    pub fn streams_old(&self, column: &str) -> bool {
        self.full_identity || self.identity().is_some_and(|identity| identity.iter().any(|name| name == column))
    }

    /// Why the WAL does not show this relation's changes.
    pub fn unobservable(&self) -> Option<&'static str> {
        let generated = |name: &String| self.column(name).is_some_and(|column| column.generated);
        match self.kind {
            Kind::MaterializedView => Some("is a materialized view"),
            Kind::Foreign => Some("is a foreign table"),
            Kind::View | Kind::Other => Some("is not a table"),
            _ if !self.logged => Some("is unlogged"),
            _ if !self.full_identity && self.identity().is_none() => Some("has no replica identity"),
            // From Postgres 18 on, publishing such a table makes the application's updates fail.
            _ if self.columns.iter().any(|column| self.streams_old(&column.name) && generated(&column.name)) => {
                Some("has a generated column in its replica identity")
            }
            _ => None,
        }
    }
}

impl Catalog {
    /// A type with its domains peeled off.
    pub fn base_type(&self, oid: Oid) -> Option<&Type> {
        std::iter::successors(self.types.get(&oid), |found| self.types.get(&found.base?)).last()
    }

    /// How to render the type's text, or `None` if only `to_json` can.
    pub fn encoding(&self, oid: Oid, style: Style) -> Option<Encoding> {
        let base = self.base_type(oid).filter(|base| !base.opaque)?;
        Some(match base.element {
            Some(element) => Encoding::array(self.encoding(element, style)?, self.types.get(&element)?.delimiter as u8),
            None => Encoding::scalar(base.oid, style),
        })
    }

    /// `table` with all its partitions and children.
    pub fn family<'a>(&'a self, table: &'a Table) -> Vec<&'a Table> {
        let mut family = vec![table];
        let mut next = 0;
        while let Some(&parent) = family.get(next) {
            family.extend(parent.children.iter().filter_map(|child| self.tables.get(child)));
            next += 1;
        }
        family.sort_by_key(|member| member.oid);
        family.dedup_by_key(|member| member.oid);
        family
    }

    /// The relations under whose names `table`'s rows change.
    pub fn members<'a>(&'a self, table: &'a Table) -> Vec<&'a Table> {
        if self.via_root && table.kind == Kind::Partitioned {
            return vec![table];
        }
        let holds_rows = |member: &&Table| !matches!(member.kind, Kind::Partitioned | Kind::View);
        self.family(table).into_iter().filter(holds_rows).collect()
    }
}
