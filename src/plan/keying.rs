//! Notices DDL that makes other columns form a cache's id. Each key would then hold another row, and no reader could tell.

use serde::{Deserialize, Serialize};

use super::catalog::{Catalog, Column, Origin, Table};
use super::links::Links;
use super::term::Term;
use super::trace::key_term;
use super::{Plan, Registration, fingerprint};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IdColumn {
    /// In the result.
    pub(super) name: String,
    /// The column of a table or a view that it shows, if it is a plain one.
    origin: Option<Source>,
    /// The tables' columns that it is made of, in each branch of a union, as far as they are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    branches: Vec<Vec<Source>>,
}

/// A column, with its name.
type Source = (Origin, String);

impl IdColumn {
    /// Postgres's own word on the origin stops at a view, and `links` see through it.
    pub(super) fn at(position: usize, links: Option<&Links<'_>>, catalog: &Catalog) -> Self {
        let source = |table: &Table, column: &Column| ((table.oid, column.number), column.name.clone());
        let term = links.map(|links| key_term(links, position, catalog));
        let inputs = |term: &Term| {
            let linked = term.columns().into_iter().filter_map(|column| {
                let table = links?.occurrences[column.occurrence].table;
                Some(source(table, table.column(&column.name)?))
            });
            Vec::from_iter(linked)
        };
        let plain = term.as_ref().filter(|term| term.column().is_some()).and_then(|term| inputs(term).pop());
        let reported = || {
            let (oid, number) = (*catalog.origins.get(position)?)?;
            let table = catalog.tables.get(&oid)?;
            Some(source(table, table.columns.iter().find(|column| column.number == number)?))
        };
        let cases = Term::cases(term.as_slice()).into_iter().flatten().flat_map(|(_, terms)| terms);
        let branches = cases.map(|term| inputs(&term)).filter(|columns| !columns.is_empty()).collect();
        Self { name: catalog.output[position].0.clone(), origin: plain.or_else(reported), branches }
    }

    fn is(&self, other: &Self) -> bool {
        match (&self.origin, &other.origin) {
            // A view may gain or lose a branch, which leaves the other ids as they are.
            _ if !self.branches.is_empty() && !other.branches.is_empty() => {
                self.has_branches_of(other) || other.has_branches_of(self)
            }
            (Some(own), Some(theirs)) => self.is_same(own, other, theirs),
            _ => self.name == other.name,
        }
    }

    /// Whether each of those has its own match here.
    fn has_branches_of(&self, other: &Self) -> bool {
        let mut left = Vec::from_iter(&self.branches);
        other.branches.iter().all(|theirs| {
            let is_match = |own: &&Vec<Source>| {
                own.len() == theirs.len()
                    && own.iter().zip(theirs).all(|(own, theirs)| self.is_same(own, other, theirs))
            };
            left.iter().position(is_match).map(|at| left.swap_remove(at)).is_some()
        })
    }

    /// A column stays the same when it is renamed, and so does one of the same name in a table that replaces its own.
    fn is_same(&self, ((table, number), name): &Source, other: &Self, theirs: &Source) -> bool {
        let ((other_table, other_number), other_name) = theirs;
        let reads = |id: &Self, table| id.branches.iter().flatten().any(|((own, _), _)| own == table);
        match table == other_table {
            true => number == other_number,
            false => name == other_name && !reads(self, other_table) && !reads(other, table),
        }
    }

    fn label(&self) -> &str {
        self.origin.as_ref().map_or(&self.name, |(_, name)| name)
    }
}

/// The columns that form a cache's id, and the registration under which they do.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Keying {
    registration: u64,
    columns: Vec<IdColumn>,
}

impl Keying {
    pub fn of(registration: &Registration, plan: &Plan) -> Self {
        let registration = fingerprint((registration.definition(), registration.min_refresh_seconds));
        Self { registration, columns: plan.id_columns.clone() }
    }

    pub fn has_columns_of(&self, other: &Self) -> bool {
        self.columns.len() == other.columns.len()
            && self.columns.iter().zip(&other.columns).all(|(own, other)| own.is(other))
    }

    /// Fails if it has other columns than `before`, though nobody has edited the registration.
    pub fn check_follows(&self, before: &Self, cache: &str) -> Result<(), String> {
        if self.has_columns_of(before) || self.registration != before.registration {
            return Ok(());
        }
        let [now, before] = [self, before].map(|it| Vec::from_iter(it.columns.iter().map(IdColumn::label)).join(", "));
        let change =
            if now == before { format!("another column named {now}") } else { format!("{now} and no longer {before}") };
        Err(format!(
            "after a schema change the id is {change}, so keys would hold other rows than before. Fix: if readers are \
             ready for that, edit the registration, for instance its key_columns, or run `walcache resync {cache}`"
        ))
    }
}
