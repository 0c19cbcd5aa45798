//! The SQL guard: what a query may not do, and what it depends on that the WAL does not show.
//!
//! Which relations a query reads, and whether it writes or locks, is Postgres's own word. Function calls come from the
//! parse tree, or from the tokens where there is none. A read-only transaction stands behind all of it.

use std::ops::ControlFlow;

use sqlparser::ast::{AccessExpr, Expr, FunctionArguments, ObjectName, TableFactor, Visitor};
use sqlparser::tokenizer::Token;

use super::catalog::{Catalog, FIRST_USER_OID, Routine, Volatility};
use super::secrets;
use super::text::{Text, ident, is_keyword, word};
use super::visit::visit;

/// Built-in `STABLE` functions that depend only on settings that walcache fixes. A name that ends in `*` is a stem.
const SETTLED: &[&str] = &[
    "array_to_json",
    "array_to_string",
    "concat*",
    "convert*",
    "date",
    "date_*",
    "enum_*",
    "extract",
    "format",
    "generate_series",
    "json*",
    "length",
    "make_*",
    "money",
    "numeric",
    "overlaps",
    "phraseto_tsquery",
    "plainto_tsquery",
    "quote_*",
    "row_to_json",
    "time",
    "timestamp",
    "timestamptz",
    "timezone",
    "to_char",
    "to_date",
    "to_json*",
    "to_number",
    "to_timestamp",
    "to_ts*",
    "ts_*",
    "websearch_to_tsquery",
    "xml*",
];
const CLOCK_KEYWORDS: &[&str] = &["current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"];

#[derive(Default)]
pub struct Findings {
    /// Each completes "it ...".
    pub unobserved: Vec<String>,
    pub uses_routines: bool,
    /// It has a literal such as `'now'`, which may be a time that is fixed whenever the query is prepared.
    pub has_time_literal: bool,
}

#[derive(Debug)]
struct Call {
    /// `schema.name` or `name`.
    path: Vec<String>,
    arguments: Option<usize>,
    /// It is written `row.name`, so it may as well be a column.
    as_attribute: bool,
}

/// Checks a query together with the definitions of the views that it reads.
pub fn check(texts: &[&Text], catalog: &Catalog) -> Result<Findings, String> {
    if let Some(lock) = &catalog.strong_lock {
        return Err(match lock.as_str() {
            "RowShareLock" => "the query has a locking clause. Fix: remove FOR UPDATE or FOR SHARE",
            _ => "the query modifies data. Fix: remove the INSERT, UPDATE, DELETE or MERGE",
        }
        .into());
    } else if catalog.output.is_empty() {
        return Err("the query returns no columns, as with SELECT INTO. Fix: write a plain SELECT".into());
    }
    if let Some(table) = catalog.tables_read().find(|table| table.oid < FIRST_USER_OID) {
        return Err(format!("the query reads the system catalog {}. Fix: read only your own tables", table.label()));
    }
    secrets::check(texts, catalog)?;

    let mut findings = Findings::default();
    for text in texts {
        for call in calls(text, catalog) {
            let candidates: Vec<_> = catalog.routines.iter().filter(|routine| call.could_be(routine)).collect();
            candidates.into_iter().try_for_each(|routine| findings.note(routine, call.arguments))?;
        }
        // An operator is judged by its symbol alone, and counts only where the query has its types.
        let symbols: Vec<_> = text.tokens.iter().filter(|token| word(token).is_none()).map(Token::to_string).collect();
        let uses = |routine: &&Routine| routine.is_operator && symbols.contains(&routine.name);
        catalog.routines.iter().filter(uses).try_for_each(|routine| findings.note(routine, None))?;
        for token in &text.tokens {
            if is_keyword(token, CLOCK_KEYWORDS) {
                findings.unobserved.push("reads the clock".into());
            }
            findings.has_time_literal |= is_time_literal(token);
        }
    }
    Ok(findings)
}

/// Such as `'now'`, `'10:00 today'` or the range `'[now,)'`.
fn is_time_literal(token: &Token) -> bool {
    let literal = match token {
        Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) | Token::UnicodeStringLiteral(text) => text,
        Token::DollarQuotedString(quoted) => &quoted.value,
        _ => return false,
    };
    let first_word = literal.split(|c: char| !c.is_alphabetic() && c != '_').find(|word| !word.is_empty());
    first_word.is_some_and(|word| ["now", "today", "tomorrow", "yesterday"].contains(&word.to_lowercase().as_str()))
}

impl Findings {
    fn note(&mut self, routine: &Routine, arguments: Option<usize>) -> Result<(), String> {
        let name = &routine.name;
        let matches = |known: &&str| known.strip_suffix('*').map_or(name == known, |stem| name.starts_with(stem));
        self.uses_routines |= !routine.built_in;
        match routine.volatility {
            Volatility::Volatile if routine.built_in => {
                return Err(format!("the query calls the VOLATILE function {name}. Fix: leave it out"));
            }
            Volatility::Volatile => {
                return Err(format!(
                    "the query calls the VOLATILE function {name}. Fix: if it changes nothing, declare it STABLE or IMMUTABLE with ALTER FUNCTION"
                ));
            }
            _ if routine.built_in && name.contains("_to_xml") => {
                return Err(format!("{name} reads tables that the query does not name. Fix: select from them"));
            }
            Volatility::Immutable => {}
            Volatility::Stable
                if routine.built_in && (SETTLED.iter().any(matches) || name == "age" && arguments == Some(2)) => {}
            Volatility::Stable => self.unobserved.push(format!("calls {name}, which is not IMMUTABLE")),
        }
        Ok(())
    }
}

impl Call {
    fn could_be(&self, routine: &Routine) -> bool {
        let named = match &self.path[..] {
            [.., schema, name] => routine.schema == *schema && routine.name == *name,
            [name] => routine.on_search_path && routine.name == *name,
            [] => false,
        };
        let fits = |count| count >= routine.min_arguments && routine.max_arguments.is_none_or(|most| count <= most);
        named && !routine.is_operator && self.arguments.is_none_or(fits) && (routine.takes_row || !self.as_attribute)
    }
}

fn calls(text: &Text, catalog: &Catalog) -> Vec<Call> {
    let mut found = Calls(Vec::new());
    match &text.tree {
        Some(tree) => _ = visit(&**tree, &mut found),
        None => {
            let token =
                |at: usize, back: usize| at.checked_sub(back).and_then(|at| text.tokens.get(at)).unwrap_or(&Token::EOF);
            for (at, name) in text.tokens.iter().enumerate().filter_map(|(at, token)| Some((at, word(token)?))) {
                let qualified = *token(at, 1) == Token::Period;
                let is_call = *token(at + 1, 0) == Token::LParen
                    && !is_alias(&text.tokens[..at], &text.tokens[at + 1..], catalog);
                let schema = word(token(at, 2)).filter(|_| qualified && is_call);
                if is_call || qualified {
                    found.0.push(Call {
                        path: schema.into_iter().chain([name]).collect(),
                        arguments: None,
                        as_attribute: !is_call && word(token(at, 2)).is_some(),
                    });
                }
            }
        }
    }
    found.0
}

/// Whether the name between these tokens, which has a parenthesis after it, is an alias or a CTE with its columns.
fn is_alias(before: &[Token], after: &[Token], catalog: &Catalog) -> bool {
    let mut rest = after.iter().skip(1).skip_while(|token| matches!(token, Token::Word(_) | Token::Comma));
    if rest.next() != Some(&Token::RParen) {
        return false;
    }
    match before {
        [.., last] if is_keyword(last, &["as", "with", "recursive"]) => true,
        // An expression follows `DISTINCT ON (...)` and `OPERATOR(...)`.
        [.., Token::RParen] => {
            let mut depth = 0;
            let opening = before.iter().rposition(|token| {
                depth += i32::from(*token == Token::RParen) - i32::from(*token == Token::LParen);
                depth == 0
            });
            opening.and_then(|at| before[..at].last()).is_some_and(|token| !is_keyword(token, &["on", "operator"]))
        }
        // A function has `AS (` after it too, but then columns follow.
        [.., Token::Comma] => {
            let mut rest = rest.filter(|token| !is_keyword(token, &["not", "materialized"]));
            rest.next().is_some_and(|token| is_keyword(token, &["as"]))
                && rest.next() == Some(&Token::LParen)
                && rest.next().is_some_and(|token| is_keyword(token, &["select", "with", "table"]))
        }
        [.., introducer, table] => {
            (matches!(introducer, Token::Comma | Token::Period) || is_keyword(introducer, &["from", "join", "only"]))
                && word(table).is_some_and(|name| catalog.tables_read().any(|read| read.name == name))
        }
        _ => false,
    }
}

struct Calls(Vec<Call>);

pub(super) fn path(name: &ObjectName) -> Vec<String> {
    name.0.iter().filter_map(|part| part.as_ident()).map(ident).collect()
}

impl Calls {
    fn push(&mut self, name: &ObjectName, arguments: Option<usize>) {
        self.0.push(Call { path: path(name), arguments, as_attribute: false });
    }
}

impl Visitor for Calls {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        match expr {
            Expr::Function(function) => self.push(
                &function.name,
                match &function.args {
                    FunctionArguments::List(list) if function.within_group.is_empty() => Some(list.args.len()),
                    _ => None,
                },
            ),
            // `(value).f` is a call of `f(value)`, whatever the value's type, when there is no such field.
            Expr::CompoundFieldAccess { root, access_chain } => {
                for (position, access) in access_chain.iter().enumerate() {
                    if let AccessExpr::Dot(Expr::Identifier(name)) = access {
                        let as_attribute = position == 0 && matches!(**root, Expr::Identifier(_));
                        self.0.push(Call { path: vec![ident(name)], arguments: Some(1), as_attribute });
                    }
                }
            }
            Expr::CompoundIdentifier(parts) => {
                self.0.push(Call {
                    path: parts.last().map(ident).into_iter().collect(),
                    arguments: Some(1),
                    as_attribute: true,
                });
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        match factor {
            TableFactor::Table { name, args: Some(args), .. } => self.push(name, Some(args.args.len())),
            TableFactor::Function { name, args, .. } => self.push(name, Some(args.len())),
            _ => {}
        }
        ControlFlow::Continue(())
    }
}
