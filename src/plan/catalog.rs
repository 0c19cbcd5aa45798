//! What Postgres says about a query and everything it reads: the planner's only input beside the registration.

use std::borrow::Cow;
use std::collections::BTreeMap;

use postgres_protocol::escape::escape_identifier;
use postgres_types::Type as BuiltIn;
use serde::Deserialize;

use crate::json::{Encoding, Style};

pub type Oid = u32;
/// A table, and the number of one of its columns.
pub type Origin = (Oid, i16);

/// Stands for all functions, operators and casts that users have defined.
pub const ROUTINES: Oid = 0;
/// Stands for the session settings that walcache follows, and the schemas and conversions that the search path has.
pub const SETTINGS: Oid = 1;
/// Stands for the name of the role that walcache runs as.
pub const ROLE: Oid = 2;
/// Stands for all text search configurations, dictionaries, parsers and templates.
pub const TEXT_SEARCH: Oid = 3;
/// Stands for all schemas, extensions, collations, operator classes and memberships of roles. No cache depends on them
/// all: a change only has each planned again, to find its [`Catalog::dependencies`] or that row security now applies.
pub const OTHER_OBJECTS: Oid = 4;
/// Objects below this came with Postgres.
pub const FIRST_USER_OID: Oid = 16_384;

/// Session settings, each with its value.
pub type Settings = Vec<(String, String)>;

#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// The result's columns, but for those that are left out.
    pub output: Vec<(String, Oid)>,
    /// For each of them that is a plain column, which one.
    pub origins: Vec<Option<Origin>>,
    /// Empty until the planner has found them.
    pub left_out: Vec<LeftOut>,
    /// The relations that the query reads, directly or through views.
    pub read: Vec<Oid>,
    /// Those, their partitions and children, and the registered table.
    pub tables: BTreeMap<Oid, Table>,
    pub types: BTreeMap<Oid, Type>,
    /// The functions, and the operators and casts of users, that the query or its views might call.
    pub routines: Vec<Routine>,
    /// The users' operators named `=` or `<>` that are on the search path, or that a view's `USING` may stand for.
    pub equalities: Vec<Equality>,
    /// Every object that the query may depend on, directly or through another.
    pub dependencies: Vec<Dependency>,
    /// One of those is a domain whose collation takes different texts for equal.
    pub has_loose_domain: bool,
    /// The settings of the session that all this was read in.
    pub settings: Settings,
    /// A hash of the marks that were read along with it.
    pub state: u64,
    /// Directus's list of fields, if the role may not read it. Any column may be concealed then.
    pub unreadable_fields: Option<String>,
    /// A lock that parsing took and that plain reading does not.
    pub strong_lock: Option<String>,
    /// As `server_version_num`.
    pub version: i32,
    /// The database's encoding is not UTF-8, so a value may have no form in that.
    pub may_have_invalid_text: bool,
    /// The publication streams a partition's changes under the name of its root.
    pub via_root: bool,
}

/// A column of the result that is not cached, because it looks like a secret.
#[derive(Clone, Debug)]
pub struct LeftOut {
    /// Among all of the result's columns.
    pub position: usize,
    pub name: String,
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
    /// Its access method is not `heap`.
    pub other_access_method: bool,
    /// Why an extension changes its rows where the WAL does not show it. It completes "the table ...".
    #[serde(skip)]
    pub bypasses_wal: Option<&'static str>,
    pub columns: Vec<Column>,
    pub indexes: Vec<Index>,
    /// `REPLICA IDENTITY FULL`.
    pub full_identity: bool,
    /// As of the last `ANALYZE`, and negative before the first.
    pub estimated_rows: f64,
    pub children: Vec<Oid>,
    /// A view's query.
    pub definition: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Column {
    pub number: i16,
    pub name: String,
    pub type_oid: Oid,
    pub generated: bool,
    pub not_null: bool,
    /// As SQL names it, unless it is that of its type.
    pub collation: Option<String>,
    /// Under its collation, equal texts are equal bytes.
    pub deterministic: bool,
    /// Directus hides or hashes its values.
    #[serde(skip)]
    pub concealed: bool,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Volatility {
    #[serde(rename = "i")]
    Immutable,
    #[serde(rename = "s")]
    Stable,
    #[default]
    #[serde(rename = "v")]
    Volatile,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RoutineKind {
    #[default]
    Function,
    Operator,
    Cast,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Routine {
    pub schema: String,
    /// Of an operator, its symbol. Of a cast, `source AS target`.
    pub name: String,
    pub kind: RoutineKind,
    pub built_in: bool,
    pub on_search_path: bool,
    pub volatility: Volatility,
    pub min_arguments: usize,
    /// `None` if it is variadic.
    pub max_arguments: Option<usize>,
    /// An argument that is left out gets a value such as `now()`, whatever the function itself is declared to be.
    pub has_unsettled_default: bool,
    /// Its first argument can be a row, so it can be called as `row.name`.
    pub takes_row: bool,
    /// It is no aggregate or window function, and returns no set.
    pub is_scalar: bool,
    /// It gives NULL if any argument is.
    pub is_strict: bool,
}

/// An operator that a user has defined for equality.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Equality {
    pub operands: [Oid; 2],
    /// Its bare symbol means this operator on the search path.
    pub visible: bool,
}

#[derive(Clone, Debug, Hash, Deserialize)]
pub struct Dependency {
    /// The table of `pg_catalog` that it is a row of.
    pub catalog: String,
    pub oid: Oid,
    /// Changes when the object does. It is empty if a mark shows that, and `None` if nothing does.
    pub version: Option<String>,
}

/// How a column's values compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Boolean,
    Integer,
    Text,
    Uuid,
    Enum(Oid),
    /// A date or a timestamp, of this type.
    Time(Oid),
    Numeric,
    /// Some other scalar of this type, which only Postgres can compare.
    Other(Oid),
    /// An array, a composite, text under a collation that is not deterministic, or a value whose `=` is in doubt.
    Unknown,
}

impl Class {
    /// Equal values have equal text.
    pub fn is_bytewise(self) -> bool {
        !matches!(self, Self::Numeric | Self::Other(_) | Self::Unknown)
    }
}

impl Type {
    fn class(&self) -> Class {
        match BuiltIn::from_oid(self.oid) {
            _ if self.opaque || self.element.is_some() => Class::Unknown,
            Some(BuiltIn::BOOL) => Class::Boolean,
            Some(BuiltIn::INT2 | BuiltIn::INT4 | BuiltIn::INT8) => Class::Integer,
            Some(BuiltIn::TEXT | BuiltIn::VARCHAR) => Class::Text,
            Some(BuiltIn::UUID) => Class::Uuid,
            Some(BuiltIn::DATE | BuiltIn::TIMESTAMP | BuiltIn::TIMESTAMPTZ) => Class::Time(self.oid),
            Some(BuiltIn::NUMERIC) => Class::Numeric,
            _ if self.is_enum => Class::Enum(self.oid),
            _ => Class::Other(self.oid),
        }
    }
}

impl Table {
    /// No two of its own rows agree on all of `columns`, at any moment.
    pub fn is_unique(&self, columns: &[&str]) -> bool {
        let covered = |index: &Index| index.columns.iter().all(|column| columns.contains(&column.as_str()));
        self.indexes.iter().any(|index| index.unique && !index.deferrable && covered(index))
    }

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

    /// The WAL has a sequence's values ahead of their use, and a foreign table may lead to the server's own host.
    pub fn differs_on_replica(&self) -> bool {
        matches!(self.kind, Kind::Foreign | Kind::Other) || !self.logged
    }

    /// Why the WAL does not show this relation's changes.
    pub fn unobservable(&self) -> Option<&'static str> {
        match self.kind {
            Kind::MaterializedView => Some("is a materialized view"),
            Kind::Foreign => Some("is a foreign table"),
            Kind::View | Kind::Other => Some("is not a table"),
            _ if self.bypasses_wal.is_some() => self.bypasses_wal,
            _ if self.other_access_method => Some("has an access method other than heap"),
            _ if !self.logged => Some("is unlogged"),
            _ if !self.full_identity && self.identity().is_none() => Some("has no replica identity"),
            _ => None,
        }
    }
}

/// Takes the `left_out` columns out of a list that has one item for each of the result's.
pub fn leave_out<T>(items: &mut Vec<T>, left_out: &[LeftOut]) {
    let mut positions = 0..;
    items.retain(|_| positions.next().is_some_and(|at| !left_out.iter().any(|column| column.position == at)));
}

impl Catalog {
    /// The same catalog, with a result that lacks these columns.
    pub fn without(&self, left_out: &[LeftOut]) -> Cow<'_, Self> {
        let mut narrowed = Cow::Borrowed(self);
        if !left_out.is_empty() {
            leave_out(&mut narrowed.to_mut().output, left_out);
            leave_out(&mut narrowed.to_mut().origins, left_out);
            narrowed.to_mut().left_out = left_out.to_vec();
        }
        narrowed
    }

    /// The fix for a column that is wanted and not in the result, if that is because it is left out.
    pub fn how_to_keep(&self, wanted: &str) -> Option<&'static str> {
        let is_left_out = self.left_out.iter().any(|column| column.name.eq_ignore_ascii_case(wanted.trim_matches('"')));
        is_left_out.then_some("it looks like a secret, so * leaves it out; to copy it to Redis, name it in the query")
    }

    /// The positions of the result's columns with this name, or else with this name in another letter case.
    pub fn output_named(&self, wanted: &str) -> Vec<usize> {
        let positions = |same: &dyn Fn(&str) -> bool| {
            (0..self.output.len()).filter(|&position| same(&self.output[position].0)).collect::<Vec<_>>()
        };
        let (exact, loose) = (positions(&|name| name == wanted), wanted.trim_matches('"').to_lowercase());
        if exact.is_empty() { positions(&|name| name.to_lowercase() == loose) } else { exact }
    }

    pub fn tables_read(&self) -> impl Iterator<Item = &Table> {
        self.read.iter().filter_map(|oid| self.tables.get(oid))
    }

    /// The relation that the query means by `name` or `schema.name`.
    pub fn relation(&self, path: &[String]) -> Option<&Table> {
        self.tables_read().find(|table| match path {
            [.., schema, name] => table.schema == *schema && table.name == *name,
            [name] => table.visible && table.name == *name,
            [] => false,
        })
    }

    /// Why the WAL does not show the changes of `member`, which is one of [`Self::members`].
    pub fn unobservable(&self, member: &Table) -> Option<&'static str> {
        if member.kind == Kind::Partitioned {
            let like_root =
                |leaf: &Table| (leaf.full_identity, leaf.identity()) == (member.full_identity, member.identity());
            let mut leaves = self.family(member).into_iter().filter(|leaf| leaf.kind != Kind::Partitioned);
            if leaves.clone().any(|leaf| leaf.bypasses_wal.is_some() || leaf.other_access_method) {
                return Some("has partitions whose changes are not all in the WAL");
            } else if !leaves.all(|leaf| like_root(leaf) && self.unobservable(leaf).is_none()) {
                return Some("has partitions that differ from it in replica identity");
            }
        }
        // From Postgres 18 on, publishing such a table makes the application's updates fail.
        let generated_identity =
            member.columns.iter().any(|column| column.generated && member.streams_old(&column.name));
        let refused =
            (generated_identity && self.version >= 180_000).then_some("has a generated column in its replica identity");
        member.unobservable().or(refused)
    }

    pub fn class(&self, column: &Column) -> Class {
        if column.deterministic { self.class_of_type(column.type_oid) } else { Class::Unknown }
    }

    pub fn class_of_type(&self, oid: Oid) -> Class {
        let class = self.base_type(oid).map_or(Class::Unknown, Type::class);
        if self.equalities.iter().any(|equality| self.puts_in_doubt(equality, class)) { Class::Unknown } else { class }
    }

    /// Whether a group may hold values of this column that `=` tells apart. Groups follow the type's own equality, which
    /// the bare symbol does not mean while that is off the search path.
    pub fn groups_unlike_equality(&self, table: &Table, column: &Column) -> bool {
        let Class::Other(oid @ FIRST_USER_OID..) = self.class(column) else { return false };
        let is_visible = self.equalities.iter().any(|equality| equality.visible && equality.operands == [oid, oid]);
        !is_visible && !table.is_unique(&[&column.name])
    }

    /// Whether the query may compare two values of `class` with `equality`, where walcache would compare them otherwise.
    fn puts_in_doubt(&self, equality: &Equality, class: Class) -> bool {
        let class_of = |oid| match self.base_type(oid) {
            Some(base) => base.class(),
            None => Type { oid, ..Type::default() }.class(),
        };
        let fits = equality.operands.iter().all(|&oid| class_of(oid) == class);
        if equality.visible {
            // A lookup leaves such a type to Postgres, which finds the same operator, unless that is for a domain.
            let is_domain = |oid| self.types.get(oid).is_some_and(|kind| kind.base.is_some());
            fits && (!matches!(class, Class::Other(_)) || equality.operands.iter().any(is_domain))
        } else {
            // A view keeps the operator that it was created with, and `USING` does not show which. One for a type that
            // no column has may have been reached through a cast from any.
            fits || equality.operands.iter().any(|oid| !self.types.contains_key(oid))
        }
    }

    /// The type in which to pass values that are compared with this one. It holds any value of the type's class.
    pub fn comparison_type(&self, oid: Oid) -> String {
        match self.base_type(oid).map(|base| (base.class(), base)) {
            Some((Class::Integer, _)) => "bigint".into(),
            Some((Class::Text, _)) | None => "text".into(),
            Some((_, base)) => base.name.clone(),
        }
    }

    /// The SQL for a type, with its domains peeled off.
    pub fn type_name(&self, oid: Oid) -> &str {
        self.base_type(oid).map_or("text", |base| &base.name)
    }

    /// No row of `table` or of its children has NULL in the column.
    pub fn is_not_null(&self, table: &Table, column: &str) -> bool {
        let has_constraint = |member: &Table| member.column(column).is_some_and(|column| column.not_null);
        has_constraint(table) && (table.kind == Kind::Partitioned || self.family(table).into_iter().all(has_constraint))
    }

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
