//! Finds how the tables in a query are linked.
//!
//! Each place that names a table is an *occurrence*. A link from occurrence A to occurrence B says: take out of A every
//! row whose link columns match no row of B, and the result stays the same. A strict equality in a `WHERE` or `ON`
//! proves that for each side that it can discard, provided the side's value is [`Term::separable`]. Links compose, so a
//! row of A can only bear on the ids that its chain of links leads to.
//!
//! Whatever this module does not understand yields no link, which is always safe. Missing an occurrence would not be,
//! so the walk ends by checking that it has met every table name in the tree.

use std::collections::{BTreeMap, HashSet};
use std::ops::ControlFlow;

use sqlparser::ast::{
    AccessExpr, BinaryOperator, Cte, Distinct, Expr, GroupByExpr, InTarget, JoinConstraint, JoinOperator,
    NamedWindowExpr, Query, Select, SelectItem, SelectItemQualifiedWildcardKind, SetExpr, TableFactor, TableWithJoins,
    Visit, Visitor, WindowSpec, WindowType,
};

use super::catalog::{Catalog, Class, Kind, Oid, Table};
use super::guard::path;
use super::scope::{Columns, Namespace, Scope, Term};
use super::text::{Text, ident};
use super::visit::visit;

/// A CTE is walked anew for each use, which could take for ever.
const MAX_STEPS: usize = 2000;
const MAX_OCCURRENCES: usize = 200;

/// Says why the query cannot be traced; it completes "the query ...".
type Walked<T> = Result<T, &'static str>;

pub struct Links<'a> {
    pub occurrences: Vec<&'a Table>,
    /// Pairs of equal values: the first is of the occurrence that the link starts from.
    pub equalities: Vec<(Term, Term)>,
    /// The result's columns.
    pub output: Columns,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Preserves {
    Neither,
    Left,
    Right,
    Both,
}

/// Which sides a join keeps unmatched rows of, and its condition.
pub fn join_parts(operator: &JoinOperator) -> Option<(Preserves, &JoinConstraint)> {
    Some(match operator {
        JoinOperator::Join(on) | JoinOperator::Inner(on) | JoinOperator::CrossJoin(on) => (Preserves::Neither, on),
        JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (Preserves::Left, on),
        JoinOperator::Right(on) | JoinOperator::RightOuter(on) => (Preserves::Right, on),
        JoinOperator::FullOuter(on) => (Preserves::Both, on),
        _ => return None,
    })
}

/// The operands of a chain of `operator`.
pub fn operands<'e>(expr: &'e Expr, operator: &BinaryOperator) -> Vec<&'e Expr> {
    let (mut found, mut stack) = (Vec::new(), vec![expr]);
    while let Some(expr) = stack.pop() {
        match expr {
            Expr::Nested(inner) => stack.push(inner),
            Expr::BinaryOp { left, op, right } if op == operator => stack.extend([&**right, &**left]),
            other => found.push(other),
        }
    }
    found
}

pub fn find<'a>(query: &'a Query, views: &'a BTreeMap<Oid, Text>, catalog: &'a Catalog) -> Walked<Links<'a>> {
    let links = Links { occurrences: Vec::new(), equalities: Vec::new(), output: Columns::default() };
    let mut walk = Walk { catalog, views, links, met: HashSet::new(), steps: 0 };
    walk.links.output = walk.whole(query)?;
    Ok(walk.links)
}

struct Walk<'a> {
    catalog: &'a Catalog,
    views: &'a BTreeMap<Oid, Text>,
    links: Links<'a>,
    met: HashSet<*const TableFactor>,
    steps: usize,
}

/// What a query can refer to beside its own tables.
#[derive(Clone, Copy, Default)]
struct Around<'s> {
    scope: Option<&'s Scope<'s>>,
    ctes: Option<&'s Ctes<'s>>,
}

struct Ctes<'s> {
    list: &'s [Cte],
    /// Where they were defined.
    around: Around<'s>,
}

impl<'s> Around<'s> {
    fn within(self, scope: &'s Scope<'s>) -> Self {
        Self { scope: Some(scope), ..self }
    }
}

/// Calls back for the queries and expressions in a node, but not for those inside such a query.
struct Shallow<Q, E> {
    depth: usize,
    on_query: Q,
    on_expr: E,
}

impl<Q: FnMut(&Query) -> Walked<()>, E: FnMut(&Expr)> Visitor for Shallow<Q, E> {
    type Break = &'static str;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<&'static str> {
        self.depth += 1;
        let walked = if self.depth == 1 { (self.on_query)(query) } else { Ok(()) };
        walked.map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<&'static str> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<&'static str> {
        if self.depth == 0 {
            (self.on_expr)(expr);
        }
        ControlFlow::Continue(())
    }
}

pub fn each_expr(node: &impl Visit, on_expr: impl FnMut(&Expr)) {
    _ = visit(node, &mut Shallow { depth: 0, on_query: |_: &Query| Ok(()), on_expr });
}

struct AllMet<'a>(&'a HashSet<*const TableFactor>);

impl Visitor for AllMet<'_> {
    type Break = ();

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        if self.0.contains(&std::ptr::from_ref(factor)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }
}

impl Walk<'_> {
    fn whole(&mut self, query: &Query) -> Walked<Columns> {
        let columns = self.query(query, Around::default())?;
        match visit(query, &mut AllMet(&self.met)) {
            ControlFlow::Break(()) => Err("names a table where it cannot be followed, such as in an unused CTE"),
            ControlFlow::Continue(()) => Ok(columns),
        }
    }

    fn subqueries(&mut self, node: &impl Visit, around: Around<'_>) -> Walked<()> {
        let on_query = |query: &Query| self.query(query, around).map(drop);
        visit(node, &mut Shallow { depth: 0, on_query, on_expr: |_: &Expr| () }).break_value().map_or(Ok(()), Err)
    }

    fn query(&mut self, query: &Query, around: Around<'_>) -> Walked<Columns> {
        self.steps += 1;
        if self.steps > MAX_STEPS || self.links.occurrences.len() > MAX_OCCURRENCES {
            return Err("is too large to trace");
        } else if query.with.as_ref().is_some_and(|with| with.recursive) {
            return Err("is recursive");
        }
        let ctes = Ctes { list: query.with.as_ref().map_or(&[], |with| &with.cte_tables), around };
        let around = Around { ctes: Some(&ctes), ..around };
        let mut columns = self.body(&query.body, Some(query), around)?;
        if query.limit_clause.is_some() || query.fetch.is_some() {
            self.subqueries(&query.limit_clause, around)?;
            columns.terms_mut().for_each(|term| term.separable = false);
        }
        Ok(columns)
    }

    /// `query` is the one whose whole body this is.
    fn body(&mut self, body: &SetExpr, query: Option<&Query>, around: Around<'_>) -> Walked<Columns> {
        let mut columns = match body {
            SetExpr::Select(select) => return self.select(select, query, around),
            // An outer `ORDER BY` joins the inner query, where it may bring a window.
            SetExpr::Query(inner) if query.is_none_or(|query| query.order_by.is_none()) => {
                return self.query(inner, around);
            }
            SetExpr::Query(inner) => self.query(inner, around)?,
            SetExpr::SetOperation { left, right, .. } => {
                self.body(right, None, around)?;
                self.body(left, None, around)?
            }
            SetExpr::Values(values) => self.subqueries(values, around).map(|()| Columns::unknown())?,
            _ => return Err("uses the TABLE shorthand"),
        };
        columns.list.iter_mut().for_each(|(_, term)| *term = None);
        Ok(columns)
    }

    fn select(&mut self, select: &Select, query: Option<&Query>, around: Around<'_>) -> Walked<Columns> {
        let mut own = Namespace::default();
        for from in &select.from {
            let joined = self.joins(from, &own, around)?;
            own.extend(joined);
        }
        let scope = Scope { own: &own, outer: around.scope };
        let inside = around.within(&scope);
        if let Some(condition) = &select.selection {
            self.condition(condition, &scope, around, &|_| true)?;
        }
        let order_by = query.and_then(|query| query.order_by.as_ref());
        order_by.map_or(Ok(()), |order_by| self.subqueries(order_by, inside))?;
        self.subqueries(&select.projection, inside)?;
        self.subqueries(&select.distinct, inside)?;
        self.subqueries(&select.group_by, inside)?;
        self.subqueries(&select.having, inside)?;
        self.subqueries(&select.named_window, inside)?;

        let mut columns = Columns::default();
        for item in &select.projection {
            match item {
                SelectItem::UnnamedExpr(expr) if !expands(expr) => {
                    columns.list.push((implied_name(expr), scope.term(expr)))
                }
                SelectItem::ExprWithAlias { expr, alias } if !expands(expr) => {
                    columns.list.push((Some(ident(alias)), scope.term(expr)))
                }
                SelectItem::Wildcard(_) => columns.extend(own.columns.clone()),
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
                    let relation = if let [name] = &path(name)[..] { own.relation(name) } else { None };
                    columns.extend(relation.unwrap_or_else(Columns::unknown));
                }
                _ => columns.incomplete = true,
            }
        }

        // Each list holds the only terms by which rows still stay apart.
        let mut partitions: Vec<Vec<Term>> = Vec::new();
        let terms = |exprs: &[Expr]| exprs.iter().filter_map(|expr| scope.term(expr)).collect::<Vec<_>>();
        let mut on_window = |expr: &Expr| {
            if let Expr::Function(function) = expr {
                partitions.extend(function.over.as_ref().map(|window| terms(partition_by(window, select))));
            }
        };
        each_expr(&select.projection, &mut on_window);
        each_expr(&select.distinct, &mut on_window);
        order_by.into_iter().for_each(|order_by| each_expr(order_by, &mut on_window));
        if let Some(Distinct::On(exprs)) = &select.distinct {
            // Here a bare name means an output column first.
            let term = |expr: &Expr| match operands(expr, &BinaryOperator::And)[..] {
                [Expr::Identifier(name)] => columns.find(&ident(name)).unwrap_or_else(|| scope.term(expr)),
                _ => scope.term(expr),
            };
            partitions.push(exprs.iter().filter_map(term).collect());
        }
        // Beside a plain `GROUP BY`, Postgres accepts a bare column only if it has one value in each group.
        let groups = match &select.group_by {
            GroupByExpr::Expressions(exprs, modifiers)
                if modifiers.is_empty() && !exprs.iter().any(is_grouping_set) =>
            {
                !exprs.is_empty()
            }
            _ => {
                partitions.push(Vec::new());
                true
            }
        };
        let grouped = groups || !partitions.is_empty() || select.distinct == Some(Distinct::Distinct);
        for term in columns.terms_mut() {
            term.separable &= partitions.iter().all(|partition| partition.iter().any(|other| other.is(term)));
            term.grouped |= grouped;
        }
        Ok(columns)
    }

    /// `before` is what earlier items of the `FROM` list have brought, which a lateral item may refer to.
    fn joins(&mut self, from: &TableWithJoins, before: &Namespace, around: Around<'_>) -> Walked<Namespace> {
        let mut left = self.factor(&from.relation, before, around)?;
        for join in &from.joins {
            let (preserves, constraint) = join_parts(&join.join_operator).ok_or("has an unknown kind of join")?;
            let first_of_right = self.links.occurrences.len();
            let mut lateral = before.clone();
            lateral.extend(left.clone());
            let right = self.factor(&join.relation, &lateral, around)?;
            let discards = |term: &Term| match preserves {
                Preserves::Neither => true,
                Preserves::Left => term.occurrence >= first_of_right,
                Preserves::Right => term.occurrence < first_of_right,
                Preserves::Both => false,
            };
            let names = |columns: &Columns| {
                columns
                    .list
                    .iter()
                    .map(|(name, _)| name.clone())
                    .collect::<Option<Vec<_>>>()
                    .filter(|_| !columns.incomplete)
            };
            let shared: Vec<String> = match constraint {
                JoinConstraint::Using(names) => names.iter().flat_map(path).collect(),
                JoinConstraint::Natural => {
                    let (ours, theirs) = names(&left.columns)
                        .zip(names(&right.columns))
                        .ok_or("has a NATURAL JOIN on unnamed columns")?;
                    ours.into_iter().filter(|name| theirs.contains(name)).collect()
                }
                JoinConstraint::UsingAlias(..) => return Err("names the columns of a USING"),
                JoinConstraint::On(_) | JoinConstraint::None => Vec::new(),
            };
            let mut merged = Columns::default();
            for name in &shared {
                let (ours, theirs) = (left.columns.find(name), right.columns.find(name));
                let pair = ours.flatten().zip(theirs.flatten());
                pair.iter().for_each(|(ours, theirs)| self.equate(ours, theirs, &discards));
                let term = pair.filter(|(ours, theirs)| ours.compares_as() == theirs.compares_as()).and_then(
                    |(ours, theirs)| match preserves {
                        Preserves::Neither | Preserves::Left => Some(ours),
                        Preserves::Right => Some(theirs),
                        Preserves::Both => None,
                    },
                );
                merged.list.push((Some(name.clone()), term));
            }
            left.extend(right);
            let rest = std::mem::take(&mut left.columns);
            // A shared column whose name was unknown would stay in the list, and shift those after it.
            merged.incomplete = rest.incomplete
                || !shared.is_empty()
                    && rest
                        .list
                        .iter()
                        .filter(|(name, _)| name.as_ref().is_some_and(|name| shared.contains(name)))
                        .count()
                        != 2 * shared.len();
            merged.list.extend(
                rest.list.into_iter().filter(|(name, _)| name.as_ref().is_none_or(|name| !shared.contains(name))),
            );
            left.columns = merged;
            if let JoinConstraint::On(condition) = constraint {
                // Inside a nested join, `ON` cannot see the items before it, so `around` is the next scope.
                self.condition(condition, &Scope { own: &left, outer: around.scope }, around, &discards)?;
            }
        }
        Ok(left)
    }

    fn factor(&mut self, factor: &TableFactor, before: &Namespace, around: Around<'_>) -> Walked<Namespace> {
        self.met.insert(factor);
        let lateral_scope = Scope { own: before, outer: around.scope };
        let lateral = around.within(&lateral_scope);
        let (name, columns, alias) = match factor {
            TableFactor::Table { sample: Some(_), .. } => return Err("samples a table"),
            TableFactor::Table { name, alias, args: None, .. } => {
                (path(name).pop(), self.relation(&path(name), around)?, alias)
            }
            TableFactor::Derived { lateral: is_lateral, subquery, alias, .. } => {
                (None, self.query(subquery, if *is_lateral { lateral } else { around })?, alias)
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                match (self.joins(table_with_joins, before, around)?, alias) {
                    (joined, None) => return Ok(joined),
                    (joined, alias) => (None, joined.columns, alias),
                }
            }
            TableFactor::Table { name, alias, .. } | TableFactor::Function { name, alias, .. } => {
                (path(name).pop(), self.subqueries(factor, lateral).map(|()| Columns::unknown())?, alias)
            }
            TableFactor::UNNEST { alias, .. } => {
                (Some("unnest".into()), self.subqueries(factor, lateral).map(|()| Columns::unknown())?, alias)
            }
            _ => return Err("has an unknown kind of FROM item"),
        };
        Ok(match alias {
            Some(alias) => Namespace::of(Some(ident(&alias.name)), columns.aliased(alias)),
            None => Namespace::of(name, columns),
        })
    }

    fn relation(&mut self, name: &[String], around: Around<'_>) -> Walked<Columns> {
        for ctes in std::iter::successors(around.ctes, |ctes| ctes.around.ctes) {
            if let Some(position) = ctes.list.iter().position(|cte| name == [ident(&cte.alias.name)]) {
                let (cte, earlier) = (&ctes.list[position], Ctes { list: &ctes.list[..position], around: ctes.around });
                return Ok(self.query(&cte.query, Around { ctes: Some(&earlier), ..ctes.around })?.aliased(&cte.alias));
            }
        }
        let table = self.catalog.relation(name).ok_or("names a relation that cannot be told apart")?;
        if table.kind == Kind::View {
            let definition = self.views.get(&table.oid).and_then(|view| view.tree.as_ref());
            let columns =
                self.whole(definition.ok_or("reads a view with syntax that walcache's parser does not know")?)?;
            return Ok(columns.renamed(table.columns.iter().map(|column| column.name.clone())));
        }
        let occurrence = self.links.occurrences.len();
        self.links.occurrences.push(table);
        let list = table.columns.iter().map(|column| {
            let class = self.catalog.class(column);
            let term = Term {
                occurrence,
                column: column.name.clone(),
                class,
                as_text: false,
                separable: true,
                grouped: false,
            };
            (Some(column.name.clone()), Some(term))
        });
        Ok(Columns { list: list.collect(), incomplete: false })
    }

    /// Takes the links from a condition that `discards` the rows of some terms when it does not hold.
    fn condition(
        &mut self,
        condition: &Expr,
        scope: &Scope<'_>,
        around: Around<'_>,
        discards: &dyn Fn(&Term) -> bool,
    ) -> Walked<()> {
        let inside = around.within(scope);
        for part in operands(condition, &BinaryOperator::And) {
            let (value, subquery) = match part {
                Expr::In { expr, target: InTarget::Subquery(subquery), negated: false, .. } => (expr, subquery),
                Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. }
                    if let Expr::Subquery(subquery) = &**right =>
                {
                    (left, subquery)
                }
                _ => {
                    if let Expr::BinaryOp { left, op: BinaryOperator::Eq, right } = part {
                        for (left, right) in fields(left).iter().zip(fields(right)) {
                            if let Some((left, right)) = scope.term(left).zip(scope.term(right)) {
                                self.equate(&left, &right, discards);
                            }
                        }
                    }
                    self.subqueries(part, inside)?;
                    continue;
                }
            };
            // The subquery's rows that do not match could only turn false into NULL, which is the same here.
            self.subqueries(value, inside)?;
            let columns = self.query(subquery, inside)?;
            if let (Some(value), [(_, Some(member))]) = (scope.term(value), &columns.list[..]) {
                self.equate(member, &Term { separable: false, ..value }, &|_| true);
            }
        }
        Ok(())
    }

    fn equate(&mut self, one: &Term, other: &Term, discards: &dyn Fn(&Term) -> bool) {
        let comparable = match (one.compares_as(), other.compares_as()) {
            (Class::Unknown, _) => false,
            (Class::Integer | Class::Numeric, Class::Integer | Class::Numeric) => true,
            (one, other) => one == other,
        };
        for (from, to) in [(one, other), (other, one)] {
            if comparable && from.separable && discards(from) && from.occurrence != to.occurrence {
                self.links.equalities.push((from.clone(), to.clone()));
            }
        }
    }
}

/// The fields of `(a, b)`, where their positions are known. Any other value is its own only field.
fn fields(expr: &Expr) -> &[Expr] {
    match expr {
        Expr::Tuple(fields) if !fields.iter().any(expands) => fields,
        _ => std::slice::from_ref(expr),
    }
}

/// Whether a selected item stands for several columns, as `(t.*)` and `((t).*)` do.
fn expands(expr: &Expr) -> bool {
    match expr {
        Expr::Nested(inner) => expands(inner),
        Expr::CompoundFieldAccess { access_chain, .. } => {
            matches!(access_chain.last(), Some(AccessExpr::Dot(last)) if expands(last))
        }
        _ => matches!(expr, Expr::QualifiedWildcard(..) | Expr::Wildcard(_)),
    }
}

/// The name that Postgres gives a column without an alias, where that is simple.
fn implied_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Identifier(name) => Some(ident(name)),
        Expr::CompoundIdentifier(parts) => parts.last().map(ident),
        Expr::Nested(inner) | Expr::Cast { expr: inner, .. } => implied_name(inner),
        Expr::Function(function) => path(&function.name).pop(),
        _ => None,
    }
}

fn is_grouping_set(expr: &Expr) -> bool {
    let is_named = |name| matches!(expr, Expr::Function(_)) && implied_name(expr).as_deref() == Some(name);
    matches!(expr, Expr::GroupingSets(_) | Expr::Cube(_) | Expr::Rollup(_)) || is_named("rollup") || is_named("cube")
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
