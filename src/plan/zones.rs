//! Finds `AT TIME ZONE` on a time without a date. Postgres takes the zone's offset of today, which changes twice a year.
//!
//! Types are not known here. So where a query has such times at all, each operand counts that does not plainly have a date.

use std::collections::HashSet;
use std::ops::ControlFlow;

use postgres_types::Type as BuiltIn;
use sqlparser::ast::{BinaryOperator, DataType, Expr, Query, Select, SelectItem, TableAlias, TableFactor, Visitor};

use super::catalog::{Catalog, Class};
use super::expression::plain_arguments;
use super::syntax::{CLOCK_FUNCTIONS, ident, implied_name, is_keyword, unnested};
use super::text::Text;
use super::visit::visit;

/// An operand that is nested deeper is not looked into.
const MAX_DEPTH: usize = 20;
const GIVE_A_DATE: [&str; 3] = ["current_timestamp", "date_trunc", "to_timestamp"];
/// Their result has a date if an argument has.
const KEEP_A_DATE: [&str; 7] = ["coalesce", "greatest", "least", "max", "min", "nullif", "timezone"];

pub fn may_move_time_of_day(texts: &[&Text], catalog: &Catalog) -> bool {
    let has_times = [BuiltIn::TIME, BuiltIn::TIMETZ].iter().any(|kind| catalog.types.contains_key(&kind.oid()));
    let mut survey = Survey { catalog, has_times, has_doubtful_operand: false, renamed: HashSet::new() };
    // The second walk knows the names that the first has found, wherever they are defined.
    for text in texts.iter().chain(texts) {
        let has_word = |words| text.tokens.iter().any(|token| is_keyword(token, words));
        match &text.tree {
            Some(tree) => _ = visit(&**tree, &mut survey),
            None => {
                survey.has_times |= has_word(&["time", "timetz", "make_time"]);
                survey.has_doubtful_operand |= has_word(&["zone", "timezone"]);
            }
        }
    }
    survey.has_times && survey.has_doubtful_operand
}

struct Survey<'a> {
    catalog: &'a Catalog,
    has_times: bool,
    has_doubtful_operand: bool,
    /// Names that the query gives to something other than the tables' columns of those names.
    renamed: HashSet<String>,
}

impl Visitor for Survey<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        query.with.iter().flat_map(|with| &with.cte_tables).for_each(|cte| self.rename(&cte.alias));
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } = factor
        {
            self.rename(alias);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<()> {
        for item in &select.projection {
            let (expr, name) = match item {
                SelectItem::ExprWithAlias { expr, alias } => (expr, Some(ident(alias))),
                SelectItem::UnnamedExpr(expr) => (expr, implied_name(expr)),
                _ => continue,
            };
            if !self.has_date(expr, 0) {
                self.renamed.extend(name);
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        let is_safe = |zone: &Expr, time: &Expr| is_utc(zone) || self.has_date(time, 0);
        let is_time = |kind: &DataType| matches!(kind, DataType::Time(..)) || kind.to_string().ends_with("timetz");
        match (expr, implied_name(expr).as_deref()) {
            (Expr::AtTimeZone { timestamp, time_zone }, _) => {
                self.has_doubtful_operand |= !is_safe(time_zone, timestamp)
            }
            (Expr::Function(function), Some("timezone")) => {
                let arguments = plain_arguments(function).unwrap_or_default();
                self.has_doubtful_operand |= !matches!(arguments[..], [zone, time] if is_safe(zone, time));
            }
            (Expr::Function(_), Some("make_time")) => self.has_times = true,
            (Expr::Cast { data_type, .. }, _) => self.has_times |= is_time(data_type),
            (Expr::TypedString(typed), _) => self.has_times |= is_time(&typed.data_type),
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

impl Survey<'_> {
    fn rename(&mut self, alias: &TableAlias) {
        self.renamed.extend(alias.columns.iter().map(|column| ident(&column.name)));
    }

    fn has_date(&self, expr: &Expr, depth: usize) -> bool {
        let has_date = |expr| depth < MAX_DEPTH && self.has_date(expr, depth + 1);
        let name = implied_name(expr).unwrap_or_default();
        match unnested(expr) {
            Expr::Identifier(_) | Expr::CompoundIdentifier(_) => {
                let mut columns = self.catalog.tables_read().filter_map(|table| table.column(&name)).peekable();
                !self.renamed.contains(&name)
                    && columns.peek().is_some()
                    && columns.all(|column| matches!(self.catalog.class(column), Class::Time(_)))
            }
            Expr::Function(function) if KEEP_A_DATE.contains(&&*name) => {
                plain_arguments(function).unwrap_or_default().into_iter().any(has_date)
            }
            Expr::Function(_) => CLOCK_FUNCTIONS.contains(&&*name) || GIVE_A_DATE.contains(&&*name),
            Expr::Case { conditions, .. } => conditions.iter().any(|arm| has_date(&arm.result)),
            Expr::Cast { data_type, .. } => matches!(data_type, DataType::Date | DataType::Timestamp(..)),
            Expr::BinaryOp { left, op: BinaryOperator::Plus, right } => has_date(left) || has_date(right),
            // The difference of two dates has none.
            Expr::BinaryOp { left, op: BinaryOperator::Minus, right } => has_date(left) && is_interval(right),
            Expr::AtTimeZone { timestamp, .. } => has_date(timestamp),
            _ => false,
        }
    }
}

fn is_interval(expr: &Expr) -> bool {
    matches!(unnested(expr), Expr::Interval(_) | Expr::Cast { data_type: DataType::Interval { .. }, .. })
}

/// A view's definition has it with a cast.
fn is_utc(zone: &Expr) -> bool {
    ["'utc'", "'utc'::text"].contains(&unnested(zone).to_string().to_lowercase().as_str())
}
