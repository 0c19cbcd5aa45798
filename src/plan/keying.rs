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
    /// The table's column that it shows, if it is a plain one.
    origin: Option<Source>,
    /// Otherwise those that it is computed from, in each branch of a union, as far as they are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    branches: Vec<Vec<Source>>,
}

/// A table's column, with its name there.
type Source = (Origin, String);

/// A column stays the same when it is renamed, and so does one of the same name in a table that replaces its own.
fn is_same(((table, number), name): &Source, ((other_table, other_number), other_name): &Source) -> bool {
    if table == other_table { number == other_number } else { name == other_name }
}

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
        let cases = Term::cases(term.as_slice()).filter(|_| plain.is_none()).into_iter().flatten();
        let branches =
            cases.flat_map(|(_, terms)| terms).map(|term| inputs(&term)).filter(|it| !it.is_empty()).collect();
        let reported = || {
            let (oid, number) = (*catalog.origins.get(position)?)?;
            let table = catalog.tables.get(&oid)?;
            Some(source(table, table.columns.iter().find(|column| column.number == number)?))
        };
        Self { name: catalog.output[position].0.clone(), origin: plain.or_else(reported), branches }
    }

    fn is(&self, other: &Self) -> bool {
        // A view may gain or lose a branch, which leaves the other ids as they are.
        let has_inputs = self.has_branches_of(other) || other.has_branches_of(self);
        match (&self.origin, &other.origin) {
            (Some(own), Some(theirs)) => is_same(own, theirs) && has_inputs,
            _ => self.name == other.name && has_inputs,
        }
    }

    fn has_branches_of(&self, other: &Self) -> bool {
        let are_same = |own: &Vec<Source>, theirs: &Vec<Source>| {
            own.len() == theirs.len() && own.iter().zip(theirs).all(|(own, theirs)| is_same(own, theirs))
        };
        other.branches.iter().all(|theirs| self.branches.iter().any(|own| are_same(own, theirs)))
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
