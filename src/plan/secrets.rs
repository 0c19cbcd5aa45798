//! Keeps Directus's secrets out of Redis. Where it cannot prove that a query leaves them alone, it refuses.

use std::ops::ControlFlow::{self, Break, Continue};

use sqlparser::ast::{
    AccessExpr, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, JoinConstraint, ObjectName, Query,
    Select, SelectItem, SelectItemQualifiedWildcardKind, SetExpr, TableFactor, TableWithJoins, Visitor,
};

use super::catalog::{Catalog, Table};
use super::syntax::{ident, is_keyword, join_parts, path, word};
use super::text::Text;
use super::visit::visit;

const USERS: &str = "directus_users";
const SECRETS: [&str; 4] = ["password", "token", "tfa_secret", "auth_data"];

pub fn check(texts: &[&Text], catalog: &Catalog) -> Result<(), String> {
    if catalog.tables_read().any(|table| table.name == "directus_sessions") {
        return Err("the query reads directus_sessions, which holds secrets. Fix: leave that table out".into());
    }
    let Some(users) = catalog.tables_read().find(|table| table.name == USERS) else { return Ok(()) };
    let unreadable = || "has syntax that cannot be checked for secrets of directus_users".to_owned();
    let mut occurrences = 0;
    for text in texts.iter().filter(|text| text.tokens.iter().any(|token| word(token).as_deref() == Some(USERS))) {
        let mut search = Search { users, scopes: Vec::new(), tests_existence: None, qualifier: None, occurrences: 0 };
        let found = match &text.tree {
            Some(tree) if !text.tokens.iter().any(|token| is_keyword(token, &["table"])) => visit(&**tree, &mut search),
            _ => Break(unreadable()),
        };
        occurrences += search.occurrences;
        found.break_value().map_or(Ok(()), refuse)?;
    }
    if occurrences == 0 { refuse(unreadable()) } else { Ok(()) }
}

fn refuse(what: impl std::fmt::Display) -> Result<(), String> {
    Err(format!(
        "the query {what}. Fix: name just the harmless columns, each with its table, as in SELECT u.id, u.email FROM {USERS} u"
    ))
}

struct Search<'a> {
    users: &'a Table,
    /// For each enclosing query and `SELECT`, the names under which it has the users' table in its `FROM`.
    scopes: Vec<Vec<String>>,
    /// The `SELECT` of the last `EXISTS`, whose `*` reads nothing.
    tests_existence: Option<*const Select>,
    /// The `u` of the last `u.tags[1]`, which is no whole row.
    qualifier: Option<*const Expr>,
    occurrences: usize,
}

fn whole_row<T>() -> ControlFlow<String, T> {
    Break(format!("reads whole rows of {USERS}, which hold secrets"))
}

fn column(name: &str) -> ControlFlow<String> {
    if SECRETS.contains(&name) { Break(format!("reads the secret {USERS}.{name}")) } else { Continue(()) }
}

/// The names under which `from` has the users' table.
fn aliases(from: &TableWithJoins) -> ControlFlow<String, Vec<String>> {
    let mut found = Vec::new();
    for factor in [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation)) {
        let (inner, alias) = match factor {
            TableFactor::Table { name, alias, .. } if path(name).last().is_some_and(|name| name == USERS) => {
                (vec![USERS.to_owned()], alias)
            }
            TableFactor::NestedJoin { table_with_joins, alias } => (aliases(table_with_joins)?, alias),
            _ => continue,
        };
        match alias.as_ref().filter(|_| !inner.is_empty()) {
            Some(alias) if !alias.columns.is_empty() => {
                return Break(format!("renames the columns of {USERS}, which hold secrets"));
            }
            alias => found.extend(alias.map(|alias| ident(&alias.name)).into_iter().chain(inner)),
        }
    }
    for (_, constraint) in
        from.joins.iter().filter(|_| !found.is_empty()).filter_map(|join| join_parts(&join.join_operator))
    {
        match constraint {
            JoinConstraint::Using(names) | JoinConstraint::UsingAlias(names, _) => {
                names.iter().flat_map(path).try_for_each(|name| column(&name))?
            }
            JoinConstraint::Natural => return whole_row(),
            _ => {}
        }
    }
    Continue(found)
}

impl Search<'_> {
    fn is_alias(&self, name: Option<&String>) -> bool {
        name.is_some_and(|name| self.scopes.iter().any(|scope| scope.contains(name)))
    }

    fn enter(&mut self, select: Option<&Select>) -> ControlFlow<String> {
        let mut scope = Vec::new();
        for from in select.into_iter().flat_map(|select| &select.from) {
            scope.extend(aliases(from)?);
        }
        self.occurrences += scope.len();
        self.scopes.push(scope);
        Continue(())
    }

    fn qualified(&self, table: &Ident, name: &Ident) -> ControlFlow<String> {
        match self.is_alias(Some(&ident(table))) {
            // `u.f` is a call of `f(u)` when there is no such column.
            true if self.users.column(&ident(name)).is_none() => whole_row(),
            true => column(&ident(name)),
            false => Continue(()),
        }
    }

    fn arguments(&self, arguments: &[FunctionArg]) -> ControlFlow<String> {
        for FunctionArg::Named { arg, .. } | FunctionArg::ExprNamed { arg, .. } | FunctionArg::Unnamed(arg) in arguments
        {
            if let FunctionArgExpr::QualifiedWildcard(name) = arg {
                self.wildcard(name)?;
            }
        }
        Continue(())
    }

    fn wildcard(&self, qualifier: &ObjectName) -> ControlFlow<String> {
        if self.is_alias(path(qualifier).last()) { whole_row() } else { Continue(()) }
    }
}

/// The `SELECT` whose tables the query's `ORDER BY` sees.
fn sole_select(query: &Query) -> Option<&Select> {
    match &*query.body {
        SetExpr::Select(select) => Some(select),
        SetExpr::Query(inner) => sole_select(inner),
        _ => None,
    }
}

impl Visitor for Search<'_> {
    type Break = String;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<String> {
        self.enter(sole_select(query).filter(|_| query.order_by.is_some()))
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<String> {
        self.scopes.pop();
        Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<String> {
        self.enter(Some(select))?;
        let has_users = self.scopes.last().is_some_and(|scope| !scope.is_empty());
        for item in select.projection.iter().filter(|_| self.tests_existence != Some(select)) {
            match item {
                SelectItem::Wildcard(_) if has_users => return whole_row(),
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
                    self.wildcard(name)?
                }
                _ => {}
            }
        }
        Continue(())
    }

    fn post_visit_select(&mut self, _: &Select) -> ControlFlow<String> {
        self.scopes.pop();
        Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<String> {
        match factor {
            TableFactor::Table { args: Some(args), .. } => self.arguments(&args.args),
            TableFactor::Function { args, .. } => self.arguments(args),
            _ => Continue(()),
        }
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<String> {
        match expr {
            Expr::Exists { subquery, .. } => self.tests_existence = sole_select(subquery).map(std::ptr::from_ref),
            _ if self.scopes.iter().all(Vec::is_empty) || self.qualifier == Some(expr) => {}
            Expr::Identifier(name) if self.is_alias(Some(&ident(name))) => return whole_row(),
            Expr::Identifier(name) => column(&ident(name))?,
            Expr::CompoundIdentifier(parts) => {
                if let [.., table, name] = &parts[..] {
                    self.qualified(table, name)?;
                }
            }
            Expr::CompoundFieldAccess { root, access_chain } => {
                if let (Expr::Identifier(table), [AccessExpr::Dot(Expr::Identifier(name)), ..]) =
                    (&**root, &access_chain[..])
                {
                    self.qualified(table, name)?;
                    self.qualifier = Some(std::ptr::from_ref(&**root));
                }
            }
            Expr::QualifiedWildcard(name, _) => self.wildcard(name)?,
            Expr::Function(function) => {
                if let FunctionArguments::List(list) = &function.args {
                    self.arguments(&list.args)?;
                }
            }
            _ => {}
        }
        Continue(())
    }
}
