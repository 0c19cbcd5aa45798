//! Writes the queries that go back along the paths, from some ids to the rows that lead there.

use postgres_protocol::escape::escape_identifier;

use super::Tracer;
use super::lookup::all;
use super::paths::{Leg, Way};
use crate::plan::Beneath;
use crate::plan::catalog::Table;
use crate::plan::term::Term;

impl Tracer<'_> {
    /// See [`Beneath::sql`]. `None` where no index could find those rows: along a recursion, or from a computed id.
    pub fn beneath(&self, table: &Table, identity: &[String]) -> Option<String> {
        identity.iter().try_for_each(|name| table.column(name).map(drop))?;
        let routes = self.occurrences_of(table).filter_map(|occurrence| self.routes[occurrence].as_ref());
        let paths = routes.flat_map(|route| &route.paths).map(|path| self.rows_beneath(path, identity));
        let paths = paths.collect::<Option<indexmap::IndexSet<_>>>()?;
        let list = |count: usize, sql: fn(usize) -> String| Vec::from_iter((0..count).map(sql)).join(", ");
        let ids = format!("$1::{}[]", self.catalog.comparison_type(*self.key_types.first()?));
        let limit = format!("{} * cardinality({ids})", Beneath::MAX_ROWS + 1);
        // Plain columns sort and aggregate in half the time that an array for each row would take.
        Some(format!(
            "SELECT CASE WHEN cardinality({ids}) > 1 AND sum(count) >= {limit} THEN 'null' ELSE \
             json_agg(json_build_array(ARRAY[{id}], keys)) END FROM (SELECT {id}, count(*), CASE WHEN count(*) <= {} THEN \
             ARRAY[{}] END AS keys FROM ({} LIMIT {limit}) pairs({id}, {}) GROUP BY {id}) beneath",
            Beneath::MAX_ROWS,
            list(identity.len(), |part| format!("array_agg(k{part})")),
            Vec::from_iter(paths).join(" UNION ALL "),
            list(identity.len(), |part| format!("k{part}")),
            id = list(self.key_types.len(), |part| format!("i{part}")),
        ))
    }

    /// The parts of an id and the `identity` of a row of the first leg, as text.
    fn rows_beneath(&self, path: &[Leg], identity: &[String]) -> Option<String> {
        let mut relations = Vec::from_iter(path.iter().map(|leg| leg.occurrence));
        let mut conditions = Vec::new();
        for (position, leg) in path.iter().enumerate() {
            let near = format!("t{position}");
            match &leg.way {
                _ if !leg.loops.is_empty() => return None,
                // An expression that may fail must not meet rows that the query keeps from it.
                way if way.terms().iter().any(|term| term.may_fail) => return None,
                Way::Link(links) if links.iter().any(|link| link.right.may_fail) => return None,
                Way::Link(links) => conditions.push(self.all_hold(links, &near, &format!("t{}", position + 1))),
                Way::Id(_) => {}
            }
        }
        let (last, Way::Id(ending)) = (path.len() - 1, &path.last()?.way) else { return None };
        relations.extend(ending.joins.iter().filter_map(|links| links.first()?.right.occurrence()));
        let alias = |term: &Term| {
            let member = relations[last..].iter().position(|&it| Some(it) == term.occurrence());
            format!("t{}", last + member.unwrap_or(0))
        };
        for links in &ending.joins {
            conditions.push(self.all_hold(links, &alias(&links.first()?.left), &alias(&links.first()?.right)));
        }
        let mut parts = Vec::new();
        for (number, (term, oid)) in (1..).zip(ending.terms.iter().zip(&self.key_types)) {
            // A constant, as in a branch of a union, needs no index.
            if term.occurrence().is_some() && term.column().is_none() {
                return None;
            }
            let (part, kind) = (term.sql(&alias(term)), self.catalog.comparison_type(*oid));
            conditions.push(format!("{part} = ANY(${number}::{kind}[])"));
            parts.push(format!("concat({part}::{})", self.catalog.type_name(*oid)));
        }
        parts.extend(identity.iter().map(|name| format!("concat(t0.{})", escape_identifier(name))));
        let from = relations.iter().enumerate().map(|(at, &it)| format!("{} t{at}", self.table(it).sql_name()));
        Some(format!(
            "SELECT {} FROM {} WHERE {}",
            Vec::from_iter(parts.iter().map(|part| format!("{part} COLLATE \"C\""))).join(", "),
            Vec::from_iter(from).join(", "),
            all(conditions.into_iter()),
        ))
    }
}
