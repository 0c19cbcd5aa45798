//! Writes the queries that follow a path from some rows to their ids.
//!
//! The changed rows are a relation made of the query's parameters, whose columns have the table's types and collations.
//! So each expression of the user's query means the same there.
//!
//! A lookup sees the other tables as they are now. That is enough along a path: of the rows that have changed on it, the
//! one nearest to the id still finds it. A spine has no such order, and two of its rows may go at once. So there each
//! member is joined together with its *recent* rows, whose changes may not be fully traced yet.

use postgres_protocol::escape::escape_identifier;

use super::Tracer;
use super::inverse::Inverse;
use super::paths::{Ending, Leg, Way};
use crate::plan::catalog::Class;
use crate::plan::links::{Match, Operator};
use crate::plan::term::Term;
use crate::plan::{LinkColumns, MAX_IDS};

impl Tracer<'_> {
    /// The conditions that keep an expression on `leg` from rows that it was not meant for.
    pub(super) fn guards(&self, occurrence: usize, way: &Way) -> Vec<&Term> {
        let may_fail = |term: &&Term| term.occurrence() == Some(occurrence) && term.may_fail;
        let is_wanted = way.terms().iter().any(may_fail) || self.finds_null(way);
        self.guards_of(occurrence).filter(|_| is_wanted).collect()
    }

    pub(super) fn guards_of(&self, occurrence: usize) -> impl Iterator<Item = &Term> {
        self.links.guards.iter().filter(move |guard| guard.occurrence() == Some(occurrence))
    }

    /// A row with a NULL id takes a place in a top N.
    pub(super) fn finds_null(&self, way: &Way) -> bool {
        let may_be_null = |term: &Term| term.column().is_none_or(|column| !column.is_not_null);
        self.is_top && matches!(way, Way::Id(ending) if ending.is_own && ending.terms.iter().any(may_be_null))
    }

    /// The columns of a row of `leg` that it takes to follow it.
    pub(super) fn columns(&self, leg: &Leg) -> LinkColumns {
        let loops = leg.loops.iter().flatten().map(|link| &link.left);
        let mut columns = self.columns_among(
            leg.occurrence,
            leg.way.terms().into_iter().chain(loops).chain(self.guards(leg.occurrence, &leg.way)),
        );
        // A spine's members name each other's columns, and each meets them in its own order.
        if matches!(&leg.way, Way::Id(ending) if !ending.joins.is_empty()) {
            columns.names.sort();
        }
        columns
    }

    pub(super) fn columns_among<'t>(&self, occurrence: usize, terms: impl Iterator<Item = &'t Term>) -> LinkColumns {
        let own = terms.flat_map(Term::columns).filter(|column| column.occurrence == occurrence);
        let names = indexmap::IndexSet::<_>::from_iter(own.map(|column| column.name.clone()));
        LinkColumns { table: self.table(occurrence).oid, names: names.into_iter().collect() }
    }

    /// The rows whose `columns` are in the arrays of text that follow the parameter with the number `after`.
    pub(super) fn given_rows(&self, columns: &LinkColumns, after: usize) -> String {
        let table = self.catalog.tables.get(&columns.table);
        let value = |(number, name): (usize, &String)| {
            let column = table.and_then(|table| table.column(name));
            let kind = column.and_then(|it| self.catalog.types.get(&it.type_oid)).map_or("text", |kind| &kind.name);
            let collation = column.and_then(|it| it.collation.as_ref()).map(|name| format!(" COLLATE {name}"));
            format!("v{number}::{kind}{} AS {}", collation.unwrap_or_default(), escape_identifier(name))
        };
        let numbers = || after + 1..=after + columns.names.len();
        format!(
            "SELECT {} FROM unnest({}) given({})",
            list(numbers().zip(&columns.names).map(value)),
            list(numbers().map(|number| format!("${number}::text[]"))),
            list(numbers().map(|number| format!("v{number}"))),
        )
    }

    /// The ids that the `rows` of the first leg lead to. `recent` gets the columns of the rows that further parameters
    /// are to give, if the path is a spine.
    pub(super) fn ids_along(
        &self,
        path: &[Leg],
        mut rows: String,
        mut recent: Option<&mut Vec<LinkColumns>>,
    ) -> String {
        for (position, leg) in path.iter().enumerate() {
            if !leg.loops.is_empty() {
                let (columns, table) = (self.columns(leg), self.table(leg.occurrence).sql_name());
                let onward = leg.loops.iter().map(|links| format!("({})", self.all_hold(links, "a", "b")));
                rows = format!(
                    "WITH RECURSIVE reached AS (SELECT {} FROM ({rows}) a UNION SELECT {} FROM reached a JOIN {table} b \
                     ON {}) SELECT * FROM reached",
                    select_list(&columns, "a"),
                    select_list(&columns, "b"),
                    Vec::from_iter(onward).join(" OR "),
                );
            }
            let guards: Vec<_> = self.guards(leg.occurrence, &leg.way).iter().map(|guard| guard.sql("a")).collect();
            rows = match (&leg.way, path.get(position + 1)) {
                (Way::Link(links), Some(next)) => {
                    let is_computed = links.iter().any(|link| link.right.column().is_none());
                    let theirs = self.guards_of(next.occurrence).filter(|_| is_computed).map(|guard| guard.sql("b"));
                    format!(
                        "SELECT {} FROM ({rows}) a JOIN {} b ON {}",
                        select_list(&self.columns(next), "b"),
                        self.table(next.occurrence).sql_name(),
                        all(guards.into_iter().chain(theirs).chain([self.all_hold(links, "a", "b")])),
                    )
                }
                (Way::Id(ending), _) => {
                    self.ids_of(leg, ending, &rows, recent.as_deref_mut().filter(|_| position == 0))
                }
                (Way::Link(_), None) => rows,
            };
        }
        rows
    }

    fn ids_of(&self, leg: &Leg, ending: &Ending, rows: &str, mut recent: Option<&mut Vec<LinkColumns>>) -> String {
        let others = ending.joins.iter().filter_map(|links| links.first()?.right.occurrence());
        let members: Vec<_> = [leg.occurrence].into_iter().chain(others).collect();
        let alias =
            |term: &Term| format!("t{}", members.iter().position(|&it| Some(it) == term.occurrence()).unwrap_or(0));
        let (mut from, mut parameters) = (format!("({rows}) t0"), self.columns(leg).names.len());
        for (number, links) in (1..).zip(&ending.joins) {
            let mut relation = self.table(members[number]).sql_name();
            if let Some(recent) = &mut recent {
                let columns = self.columns(&Leg { occurrence: members[number], ..leg.clone() });
                let given = self.given_rows(&columns, parameters);
                relation = format!("(SELECT {} FROM {relation} b UNION ALL {given})", select_list(&columns, "b"));
                parameters += columns.names.len();
                recent.push(columns);
            }
            let near = links.first().map(|link| alias(&link.left)).unwrap_or_default();
            from += &format!(" JOIN {relation} t{number} ON {}", self.all_hold(links, &near, &format!("t{number}")));
        }
        let guards = members.iter().flat_map(|&member| self.guards(member, &leg.way)).map(|it| it.sql(&alias(it)));
        let parts = || ending.terms.iter().map(|term| term.sql(&alias(term)));
        let is_there = parts().filter(|_| self.is_top && !ending.is_own).map(|part| format!("{part} IS NOT NULL"));
        let typed = parts().zip(&self.key_types).map(|(part, oid)| format!("{part}::{}", self.catalog.type_name(*oid)));
        format!("SELECT {} FROM {from} WHERE {}", list(typed), all(guards.chain(is_there)))
    }

    /// The distinct ids of all of `queries`, up to one more than are worth reading.
    pub(super) fn distinct(&self, queries: impl IntoIterator<Item = String>) -> String {
        let queries = indexmap::IndexSet::<_>::from_iter(queries.into_iter().map(|sql| format!("({sql})")));
        // An id whose spelling has changed is equal to its old one, and has another key.
        let is_bytewise = self.key_types.iter().all(|oid| self.catalog.class_of_type(*oid).is_bytewise());
        let by_text = if is_bytewise { "" } else { " ON (ROW(ids.*)::text COLLATE \"C\")" };
        format!(
            "SELECT DISTINCT{by_text} * FROM ({}) ids LIMIT {}",
            Vec::from_iter(queries).join(" UNION ALL "),
            MAX_IDS + 1
        )
    }

    /// The SQL of `links` between a row of the relation `near` and one of `far`, which an index is to find.
    pub(super) fn all_hold(&self, links: &[Match], near: &str, far: &str) -> String {
        all(links.iter().flat_map(|link| {
            let are_columns = link.left.column().is_some() && link.right.column().is_some();
            let side = |term: &Term, alias| match term.column() {
                Some(column) if are_columns && !term.is_as_text() => column.sql(alias),
                _ => term.sql(alias),
            };
            let (left, right) = (side(&link.left, near), side(&link.right, far));
            let inverse = Inverse::of(&link.right).filter(|inverse| inverse.takes(link.left.class));
            let (exact, indexed) = match link.operator {
                Operator::Equal => (format!("{left} = {right}"), inverse.map(|it| it.where_equal(far, &left))),
                Operator::NotDistinct => {
                    let equal =
                        [format!("{left} = {right}")].into_iter().chain(inverse.map(|it| it.where_equal(far, &left)));
                    (format!("({} OR {left} IS NULL AND {})", all(equal), is_null(&link.right, far)), None)
                }
                Operator::IsElementOf => (
                    format!("{left} = ANY({right})"),
                    self.overlaps(&link.right, far, &link.left, &format!("ARRAY[{left}]")),
                ),
                Operator::HasElement => (format!("{right} = ANY({left})"), None),
            };
            [exact].into_iter().chain(indexed)
        }))
    }

    /// A condition that a GIN index serves: the `array` column of `alias` has one of `values`, which are of `element`.
    pub(super) fn overlaps(&self, array: &Term, alias: &str, element: &Term, values: &str) -> Option<String> {
        let type_of = |term: &Term| {
            let own = term.column().filter(|_| !term.is_as_text())?;
            self.catalog.base_type(self.table(own.occurrence).column(&own.name)?.type_oid)
        };
        let kind = type_of(array)?;
        let held = self.catalog.types.get(&kind.element?).filter(|held| held.base.is_none())?;
        let are_text = element.class == Some(Class::Text) && self.catalog.class_of_type(held.oid) == Class::Text;
        (are_text || type_of(element)?.oid == held.oid)
            .then(|| format!("{} OPERATOR(pg_catalog.&&) {values}::{}", array.sql(alias), kind.name))
    }
}

/// An index on the column serves where only a NULL in it makes the expression NULL.
pub(super) fn is_null(term: &Term, alias: &str) -> String {
    let only_column = Inverse::of(term).filter(Inverse::is_null_with_column).map(|it| it.column.sql(alias));
    format!("{} IS NULL", only_column.unwrap_or_else(|| term.sql(alias)))
}

pub(super) fn select_list(columns: &LinkColumns, alias: &str) -> String {
    list(columns.names.iter().map(|name| format!("{alias}.{}", escape_identifier(name))))
}

fn list(items: impl Iterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

pub(super) fn all(conditions: impl Iterator<Item = String>) -> String {
    conditions.reduce(|all, next| format!("{all} AND {next}")).unwrap_or_else(|| "true".into())
}
