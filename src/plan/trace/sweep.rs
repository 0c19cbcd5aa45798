//! Writes the queries that find the rows which the clock has changed, and when it will next change one.

use super::lookup::{all, select_list};
use super::paths::hops;
use super::{Lead, Tracer};
use crate::plan::catalog::{Class, Table};
use crate::plan::links::{Comparison, Pace};
use crate::plan::term::{Form, Operation, Term};
use crate::plan::{Finds, Lookup, Sweep};

const MAX_MOMENTS: usize = 128;

/// A comparison with the clock, for one occurrence.
struct Moment<'a> {
    occurrence: usize,
    term: Term,
    comparison: &'a Comparison,
}

impl Moment<'_> {
    fn clock(&self, instant: &str) -> String {
        format!("({})", self.comparison.clock.join(instant))
    }

    /// How long it is until the clock's side may take a step, if that is not at a whole quarter of an hour.
    fn seconds_to_step(&self) -> Option<String> {
        let instant = self.comparison.unrounded.as_ref()?.join("now()");
        Some(format!("SELECT 900 - mod(extract(epoch FROM {instant}), 900)"))
    }
}

impl<'a> Tracer<'a> {
    /// `None` unless the query reads the clock only in comparisons with rows that are traced.
    fn moments(&self) -> Option<Vec<Moment<'a>>> {
        let mut moments = Vec::new();
        for comparison in &self.links.comparisons {
            let is_time = matches!(comparison.moment.class, None | Some(Class::Time(_)))
                && !comparison.moment.has(&fails_a_sweep);
            for (_, terms) in Term::cases(std::slice::from_ref(&comparison.moment)).filter(|_| is_time)? {
                let term = terms.into_iter().next()?;
                let occurrence =
                    term.occurrence().filter(|&at| self.routes[at].is_some() && self.table(at).readable)?;
                moments.push(Moment { occurrence, term, comparison });
            }
        }
        Some(moments).filter(|it| !self.links.has_other_clock && (1..=MAX_MOMENTS).contains(&it.len()))
    }

    pub fn sweep(&self) -> Option<Sweep> {
        let moments = self.moments()?;
        let (mut ids, mut next, mut most_hops) = (Vec::new(), Vec::new(), 0);
        for moment in &moments {
            let (table, value) = (self.table(moment.occurrence).sql_name(), moment.term.sql("a"));
            let [least, greatest] = ["min", "max"].map(|bound| {
                format!("(SELECT {bound}({}) FROM unnest($1::timestamptz[]) given(at))", moment.clock("at"))
            });
            let has_passed = format!("{least} < {greatest} AND {value} BETWEEN {least} AND {greatest}");
            let has_passed = all(self.moment_guards(moment).map(|guard| guard.sql("a")).chain([has_passed]));
            for path in self.routes[moment.occurrence].iter().flat_map(|route| &route.paths) {
                let rows =
                    format!("SELECT {} FROM {table} a WHERE {has_passed}", select_list(&self.columns(&path[0]), "a"));
                ids.push(self.ids_along(path, rows, None));
                most_hops = most_hops.max(hops(path));
            }
            next.extend(self.seconds_to(moment, &table).or_else(|| moment.seconds_to_step()));
        }
        let labels = indexmap::IndexSet::<_>::from_iter(moments.iter().map(|it| self.label([&it.term].into_iter())));
        Some(Sweep {
            ids: self.distinct(ids),
            next: format!(
                "SELECT least(NULL::numeric{})",
                String::from_iter(next.iter().map(|sql| format!(", ({sql})")))
            ),
            each_quarter: moments.iter().any(|moment| moment.comparison.pace != Pace::Steady),
            hops: most_hops,
            moments: labels.into_iter().collect(),
            missing_indexes: moments.iter().filter_map(|moment| self.missing_index(&[&moment.term])).collect(),
        })
    }

    /// A changed row may bring an earlier moment than the next that is known.
    pub fn leads_to_moments(&self, table: &Table) -> Vec<Lead> {
        let lead = |moment: &Moment<'_>| {
            let row =
                self.columns_among(moment.occurrence, [&moment.term].into_iter().chain(self.moment_guards(moment)));
            let sql = self.seconds_to(moment, &format!("({})", self.given_rows(&row, 0)))?;
            Some(Lead {
                columns: row.names.clone(),
                takes_null: moment.term.column().is_none(),
                description: String::new(),
                lookup: Some(Lookup {
                    sql,
                    finds: Finds::Moment,
                    row,
                    recent: Vec::new(),
                    hops: 0,
                    is_recursive: false,
                }),
            })
        };
        self.moments()
            .iter()
            .flatten()
            .filter(|it| self.table(it.occurrence).oid == table.oid)
            .filter_map(lead)
            .collect()
    }

    fn moment_guards<'m>(&'m self, moment: &'m Moment<'_>) -> impl Iterator<Item = &'m Term> {
        self.guards_of(moment.occurrence).filter(|_| moment.term.may_fail)
    }

    /// How long it is until the first moment among `rows`, unless the clock's side moves only in steps.
    fn seconds_to(&self, moment: &Moment<'_>, rows: &str) -> Option<String> {
        let (value, now) = (moment.term.sql("a"), moment.clock("now()"));
        let is_ahead = all(self.moment_guards(moment).map(|guard| guard.sql("a")).chain([format!("{value} >= {now}")]));
        (moment.comparison.pace != Pace::Steps).then(|| {
            format!(
                "SELECT extract(epoch FROM min({value})::timestamptz) - extract(epoch FROM {now}::timestamptz) \
                 FROM {rows} a WHERE {is_ahead}"
            )
        })
    }
}

/// A sweep looks at all the table's rows, also those that the query keeps an operation from. A column of time zones is
/// trusted to hold nothing else.
fn fails_a_sweep(term: &Term) -> bool {
    let is_own_failure = term.may_fail && !term.parts().iter().any(|part| part.may_fail);
    is_own_failure && !matches!(term.form, Form::Computed(Operation::ChangeZone, ..))
}
