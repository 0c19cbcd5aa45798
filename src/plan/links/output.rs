//! The columns that a `SELECT` yields, and what its grouping, `DISTINCT` and windows do to them.
//!
//! A window or `DISTINCT ON` makes a row depend on its *peers*, the rows of its partition. That is what a join of the
//! `SELECT` with itself on the partition would do. So it is walked once more for the peers, and those occurrences are
//! linked to the first ones.

use sqlparser::ast::{
    Distinct, Expr, GroupByExpr, NamedWindowExpr, OrderBy, Query, Select, SelectItem, SelectItemQualifiedWildcardKind,
    Value, Visit, WindowSpec, WindowType,
};

use super::{Around, EVERY_OCCURRENCE, Match, Operator, Walk, Walked};
use crate::plan::catalog::Class;
use crate::plan::expression::keeps_groups;
use crate::plan::scope::{Columns, Scope};
use crate::plan::syntax::{excerpt, expands, ident, implied_name, path, unnested};
use crate::plan::term::{Form, Passage, Term};
use crate::plan::visit::each_expr;

/// Of a window or a `DISTINCT ON`.
struct Partition {
    terms: Vec<Term>,
    /// For messages.
    sql: String,
}

impl Walk<'_> {
    pub(super) fn select(&mut self, select: &Select, query: Option<&Query>, around: Around<'_>) -> Walked<Columns> {
        let order_by = query.and_then(|query| query.order_by.as_ref());
        let (mut columns, partitions) = self.clauses(select, query, around, |walk, scope| {
            walk.expressions(&select.projection, around.within(scope))?;
            Ok(output(select, order_by, scope))
        })?;
        self.spend(columns.size())?;
        // `DISTINCT ON` comes after the windows, so its peers would have peers of their own.
        let is_in_stages = matches!(select.distinct, Some(Distinct::On(_)))
            && partitions.iter().any(|partition| !partition.is(&partitions[0]));
        let mut linked: Vec<&Partition> = Vec::new();
        for (position, partition) in partitions.iter().enumerate() {
            if is_in_stages || !partition.terms.iter().any(finds_peers) {
                entangle(&mut columns, partition);
            } else if !linked.iter().any(|other| other.is(partition)) {
                linked.push(partition);
                let peers = self.peers(select, query, around)?.swap_remove(position);
                self.link_peers(peers, partition)?;
                columns.terms_mut().for_each(|term| term.is_fenced = true);
            }
        }
        if select.distinct == Some(Distinct::Distinct) {
            columns.terms_mut().for_each(group);
        }
        Ok(columns)
    }

    /// Walks what a row's peers give to it, and returns their partitions.
    fn peers(&mut self, select: &Select, query: Option<&Query>, around: Around<'_>) -> Walked<Vec<Partition>> {
        // `GROUP BY`, `DISTINCT ON` and its `ORDER BY` may name any column.
        let is_grouped = !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
        let needs_all = is_grouped || matches!(select.distinct, Some(Distinct::On(_)));
        let is_needed = |item: &&SelectItem| needs_all || has_window(*item);
        self.clauses(select, query, around, |walk, scope| {
            select.projection.iter().filter(is_needed).try_for_each(|it| walk.expressions(it, around.within(scope)))?;
            Ok(output(select, query.and_then(|query| query.order_by.as_ref()), scope).1)
        })
    }

    fn link_peers(&mut self, peers: Partition, own: &Partition) -> Walked<()> {
        for (peer, own) in peers.terms.into_iter().zip(&own.terms).filter(|(_, own)| finds_peers(own)) {
            let has_null = |part: &Term| part.column().is_some_and(|column| !column.is_not_null);
            let may_be_null = own.has(&has_null) || own.has(&|part| part.may_make_null());
            let operator = if may_be_null { Operator::NotDistinct } else { Operator::Equal };
            let (left, right) = (Term { is_fenced: true, ..peer }, own.clone().seen_from_inside());
            self.tie(&[vec![Match { left, operator, right }]], &[(EVERY_OCCURRENCE, None)], &peers.sql)?;
        }
        Ok(())
    }
}

impl Partition {
    fn is(&self, other: &Self) -> bool {
        self.terms.len() == other.terms.len() && self.terms.iter().zip(&other.terms).all(|(own, theirs)| own.is(theirs))
    }
}

/// Whether a lookup can find the rows that agree on a term of a partition. Those that an outer join has made NULL have no
/// row to find.
fn finds_peers(term: &Term) -> bool {
    let is_doubtful = |part: &Term| part.column().is_some_and(|column| column.groups_unlike_equality);
    let is_of_one_row =
        |(_, terms): &(_, Vec<Term>)| terms.iter().all(|it| it.occurrence().is_some() && it.is_separable());
    Term::cases(std::slice::from_ref(term)).is_some_and(|cases| cases.iter().all(is_of_one_row))
        && !term.is_null_extended
        && term.class != Some(Class::Unknown)
        && !term.has(&is_doubtful)
}

/// Only the terms of `partition` still keep rows apart.
fn entangle(columns: &mut Columns, partition: &Partition) {
    let fix = "partition by a column of a table that no outer join can leave out. For a leaderboard, use ORDER BY and \
               LIMIT, and count the places in the application";
    let obstacle = Passage::Entangled(format!("passes through {}, which mixes rows. Fix: {fix}", partition.sql).into());
    for term in columns.terms_mut() {
        if partition.terms.iter().any(|other| other.is(term)) { group(term) } else { term.pass(obstacle.clone()) }
    }
}

/// Rows with equal values of `term` have come together.
pub(super) fn group(term: &mut Term) {
    let obstacle = "is grouped by a type whose = is not on the search path. Fix: put the type's schema on it";
    let is_doubtful = term.has(&|part| part.column().is_some_and(|column| column.groups_unlike_equality));
    term.is_blurred |= !term.is_bytewise;
    term.pass(if is_doubtful { Passage::Entangled(obstacle.into()) } else { Passage::Grouped });
}

/// The selected columns and the partitions, as they are after the `GROUP BY`.
fn output(select: &Select, order_by: Option<&OrderBy>, scope: &Scope<'_>) -> (Columns, Vec<Partition>) {
    let mut columns = selected(select, scope);
    let mut partitions = partitions(select, order_by, scope, &columns);
    let keys = match &select.group_by {
        GroupByExpr::Expressions(exprs, modifiers) if modifiers.is_empty() && !exprs.iter().any(is_grouping_set) => {
            Some(exprs.iter().map(|expr| group_key(expr, &columns, scope)).collect::<Vec<_>>())
        }
        _ => None,
    };
    for term in columns.terms_mut().chain(partitions.iter_mut().flat_map(|partition| &mut partition.terms)) {
        match &keys {
            Some(keys) if keys.is_empty() => {}
            Some(keys) if has_one_value(term, keys) => group(term),
            Some(_) => term.pass(Passage::Entangled(
                "is computed from a group whose equal values can be written differently. Fix: group by that expression"
                    .into(),
            )),
            None => {
                // A grouping set puts NULL in the place of a column, also inside an expression.
                if let Form::Computed(..) = term.form {
                    *term = Term::unknown();
                }
                let clause = excerpt(&select.group_by);
                term.pass(Passage::Entangled(
                    format!("passes through {clause}, which mixes rows. Fix: cache each grouping alone").into(),
                ));
                term.is_null_extended = true;
            }
        }
    }
    (columns, partitions)
}

/// Beside a `GROUP BY`, Postgres accepts a term only if all rows of a group give equal values for its parts.
fn has_one_value(term: &Term, keys: &[Term]) -> bool {
    let Form::Computed(_, _, arguments) = &term.form else { return true };
    keys.iter().any(|key| key.is(term))
        || arguments.iter().all(|argument| keeps_groups(argument, term.class) && has_one_value(argument, keys))
}

fn selected(select: &Select, scope: &Scope<'_>) -> Columns {
    let term = |expr: &Expr| match scope.term(expr) {
        term if term.is_opaque() && !is_name(expr) => Term::opaque(&excerpt(expr)),
        // A string becomes text as it leaves its query.
        Term { form: Form::Constant(sql, Some(text)), class: None, .. } => {
            Term::constant(format!("CAST({sql} AS text)"), Some(text), Some(Class::Text))
        }
        term => term,
    };
    let mut columns = Columns::default();
    for item in &select.projection {
        match item {
            SelectItem::UnnamedExpr(expr) if !expands(expr) => columns.list.push((implied_name(expr), term(expr))),
            SelectItem::ExprWithAlias { expr, alias } if !expands(expr) => {
                columns.list.push((Some(ident(alias)), term(expr)))
            }
            SelectItem::Wildcard(_) => columns.extend(scope.own.columns.clone()),
            SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
                let relation = if let [name] = &path(name)[..] { scope.own.relation(name) } else { None };
                columns.extend(relation.unwrap_or_else(Columns::unknown));
            }
            _ => columns.incomplete = true,
        }
    }
    columns
}

fn is_name(expr: &Expr) -> bool {
    matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_))
}

/// In `GROUP BY`, a bare name means an input column first.
fn group_key(expr: &Expr, output: &Columns, scope: &Scope<'_>) -> Term {
    match unnested(expr) {
        Expr::Identifier(name) if scope.own.columns.find(&ident(name)).is_some() => scope.term(expr),
        _ => by_output(expr, output, scope),
    }
}

/// What `expr` is where a number or a bare name means an output column first.
fn by_output(expr: &Expr, output: &Columns, scope: &Scope<'_>) -> Term {
    match unnested(expr) {
        Expr::Identifier(name) => output.find(&ident(name)).unwrap_or_else(|| scope.term(expr)),
        Expr::Value(constant) => {
            let number =
                if let Value::Number(digits, _) = &constant.value { digits.parse::<usize>().ok() } else { None };
            let column =
                number.and_then(|number| output.list.get(number.checked_sub(1)?)).filter(|_| !output.incomplete);
            column.map_or_else(Term::unknown, |(_, term)| term.clone())
        }
        _ => scope.term(expr),
    }
}

fn partitions(select: &Select, order_by: Option<&OrderBy>, scope: &Scope<'_>, output: &Columns) -> Vec<Partition> {
    let mut partitions = Vec::new();
    let mut on_window = |expr: &Expr| {
        if let Expr::Function(function) = expr
            && let Some(window) = &function.over
        {
            let terms = partition_by(window, select).iter().map(|expr| scope.term(expr)).collect();
            partitions.push(Partition { terms, sql: excerpt(expr) });
        }
    };
    each_expr(&select.projection, &mut on_window);
    each_expr(&select.distinct, &mut on_window);
    order_by.into_iter().for_each(|order_by| each_expr(order_by, &mut on_window));
    if let Some(distinct @ Distinct::On(exprs)) = &select.distinct {
        let terms = exprs.iter().map(|expr| by_output(expr, output, scope)).collect();
        partitions.push(Partition { terms, sql: excerpt(distinct) });
    }
    partitions
}

pub(super) fn has_window(node: &impl Visit) -> bool {
    let mut found = false;
    each_expr(node, |expr| found |= matches!(expr, Expr::Function(function) if function.over.is_some()));
    found
}

fn is_grouping_set(expr: &Expr) -> bool {
    matches!(expr, Expr::GroupingSets(_) | Expr::Cube(_) | Expr::Rollup(_))
}

fn partition_by<'a>(window: &'a WindowType, select: &'a Select) -> &'a [Expr] {
    let named = |name| {
        select.named_window.iter().find_map(|definition| match &definition.1 {
            NamedWindowExpr::WindowSpec(spec) if ident(&definition.0) == ident(name) => Some(&spec.partition_by[..]),
            _ => None,
        })
    };
    match window {
        WindowType::WindowSpec(WindowSpec { window_name: None, partition_by, .. }) => partition_by,
        WindowType::WindowSpec(WindowSpec { window_name: Some(name), .. }) | WindowType::NamedWindow(name) => {
            named(name).unwrap_or_default()
        }
    }
}
