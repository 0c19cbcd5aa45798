//! Finds `AT TIME ZONE` on a time without a date. Postgres takes the zone's offset of today, which changes twice a year.
//!
//! Types are not known here. So where a query has such times at all, each operand counts that is not plainly a timestamp.

use std::ops::ControlFlow;

use postgres_types::Type as BuiltIn;
use sqlparser::ast::{BinaryOperator, DataType, Expr, Visitor};

use super::catalog::{Catalog, Class};
use super::expression::plain_arguments;
use super::syntax::{CLOCK_FUNCTIONS, implied_name, is_keyword, path, unnested};
use super::text::Text;
use super::visit::visit;

/// An operand that is nested deeper is not looked into.
const MAX_DEPTH: usize = 20;

pub fn may_move_time_of_day(texts: &[&Text], catalog: &Catalog) -> bool {
    let names_the_type = |text: &&Text| {
        let before_zone = |at: usize| text.tokens.get(at + 1).is_some_and(|next| is_keyword(next, &["zone"]));
        let mut tokens = text.tokens.iter().enumerate();
        tokens.any(|(at, token)| is_keyword(token, &["time", "timetz", "make_time"]) && !before_zone(at))
    };
    let may_move = |text: &&Text| match &text.tree {
        Some(tree) => visit(&**tree, &mut Operands(catalog)).is_break(),
        None => text.tokens.iter().any(|token| is_keyword(token, &["zone", "timezone"])),
    };
    let has_the_type = [BuiltIn::TIME, BuiltIn::TIMETZ].iter().any(|kind| catalog.types.contains_key(&kind.oid()));
    (has_the_type || texts.iter().any(names_the_type)) && texts.iter().any(may_move)
}

/// Stops at the first that may be a time of day.
struct Operands<'a>(&'a Catalog);

impl Visitor for Operands<'_> {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        let is_safe = match expr {
            Expr::AtTimeZone { timestamp, .. } => self.has_date(timestamp, 0),
            Expr::Function(function) if path(&function.name).last().is_some_and(|name| name == "timezone") => {
                plain_arguments(function).is_some_and(|all| all.last().is_some_and(|time| self.has_date(time, 0)))
            }
            _ => true,
        };
        if is_safe { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }
}

impl Operands<'_> {
    fn has_date(&self, expr: &Expr, depth: usize) -> bool {
        let has_date = |expr| depth < MAX_DEPTH && self.has_date(expr, depth + 1);
        let name = || implied_name(expr).unwrap_or_default();
        match unnested(expr) {
            Expr::Identifier(_) | Expr::CompoundIdentifier(_) => {
                let mut columns = self.0.tables_read().filter_map(|table| table.column(&name())).peekable();
                columns.peek().is_some() && columns.all(|column| matches!(self.0.class(column), Class::Time(_)))
            }
            Expr::Function(_) => {
                CLOCK_FUNCTIONS.contains(&&*name())
                    || ["current_timestamp", "date_trunc", "timezone", "to_timestamp"].contains(&&*name())
            }
            Expr::Cast { data_type, .. } => matches!(data_type, DataType::Date | DataType::Timestamp(..)),
            Expr::BinaryOp { left, op: BinaryOperator::Plus | BinaryOperator::Minus, right } => {
                has_date(left) || has_date(right)
            }
            // That one is judged by itself.
            Expr::AtTimeZone { .. } => true,
            _ => false,
        }
    }
}
