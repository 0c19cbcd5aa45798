//! A query as text and tokens: the limits and checks that come before Postgres or the parser sees it.

use sqlparser::ast::{Ident, Query, Statement};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer, Word};

const MAX_BYTES: usize = 256 << 10;
const MAX_NESTING: usize = 100;
/// Each takes another pass over the text.
const MAX_TOUCHING_COMMENTS: usize = 50;
/// Other databases' kinds of join. To Postgres, such a word before `JOIN` is an alias.
const FOREIGN_JOINS: [Keyword; 5] =
    [Keyword::GLOBAL, Keyword::SEMI, Keyword::ANTI, Keyword::ASOF, Keyword::STRAIGHT_JOIN];

/// A query or a view's definition.
pub struct Text {
    /// Without white space and comments.
    pub tokens: Vec<Token>,
    /// `None` where sqlparser does not know the syntax.
    pub tree: Option<Box<Query>>,
}

/// A name as Postgres stores it.
pub fn fold(name: &str, quoted: bool) -> String {
    let name = &name[..(0..=name.len().min(63)).rfind(|&end| name.is_char_boundary(end)).unwrap_or(0)];
    if quoted { name.to_owned() } else { name.to_ascii_lowercase() }
}

pub fn ident(ident: &Ident) -> String {
    fold(&ident.value, ident.quote_style.is_some())
}

pub fn word(token: &Token) -> Option<String> {
    let Token::Word(Word { value, quote_style, .. }) = token else { return None };
    Some(fold(value, quote_style.is_some()))
}

/// Whether the token is one of these keywords, which are in lower case.
pub fn is_keyword(token: &Token, keywords: &[&str]) -> bool {
    matches!(token, Token::Word(Word { value, quote_style: None, .. }) if keywords.iter().any(|keyword| value.eq_ignore_ascii_case(keyword)))
}

/// The byte at which `location` is in `sql`.
fn offset(sql: &str, Location { line, column }: Location) -> usize {
    let line_start: usize = sql.split_inclusive('\n').take((line as usize).saturating_sub(1)).map(str::len).sum();
    let in_line: usize = sql[line_start..].chars().take((column as usize).saturating_sub(1)).map(char::len_utf8).sum();
    line_start + in_line
}

/// The tokens as Postgres sees them, and the text that their locations refer to.
///
/// sqlparser takes a comment that touches an operator, as in `||--`, for a part of it, and the comment's text for code.
/// So each gets a space before it.
fn tokenize(sql: &str) -> Result<(Vec<TokenWithSpan>, String), String> {
    let unchecked =
        |what: &str| Err(format!("the query cannot be checked: {what}. Fix: write that part in a more common way"));
    let mut sql = sql.to_owned();
    for _ in 0..MAX_TOUCHING_COMMENTS {
        let mut tokens = Vec::new();
        let outcome = Tokenizer::new(&PostgreSqlDialect {}, &sql).tokenize_with_location_into_buf(&mut tokens);
        if let Some(comment) = (0..tokens.len()).find_map(|at| swallowed_comment(&sql, &tokens[at..])) {
            sql.insert(comment, ' ');
        } else if let Err(error) = outcome {
            return unchecked(&error.to_string());
        } else if tokens.windows(3).any(is_escaped_name) {
            return unchecked("it has a name written as U&\"...\"");
        } else {
            for token in &mut tokens {
                if let Token::Word(word) = &mut token.token
                    && FOREIGN_JOINS.contains(&word.keyword)
                {
                    word.keyword = Keyword::NoKeyword;
                }
            }
            return Ok((tokens, sql));
        }
    }
    unchecked("many comments have no space between them and an operator")
}

/// Where a comment starts inside the first of `tokens`, if sqlparser took that for an operator.
fn swallowed_comment(sql: &str, tokens: &[TokenWithSpan]) -> Option<usize> {
    let token = tokens.first().filter(|token| is_significant(token))?;
    let mut symbol = Some(token.to_string()).filter(|text| text.chars().all(|c| "+-*/<>=~!@#%^&|`?".contains(c)))?;
    // `?--` comes as `?-` and `-`.
    symbol.extend(tokens.get(1).and_then(|next| next.to_string().chars().next()));
    let inside = ["--", "/*"].iter().filter_map(|opening| symbol.find(opening)).min()?;
    Some(offset(sql, token.span.start) + inside).filter(|&comment| sql.is_char_boundary(comment))
}

/// sqlparser reads `U&"d\0061ta"` as an operation on two other names.
fn is_escaped_name(tokens: &[TokenWithSpan]) -> bool {
    matches!(tokens, [u, and, name] if is_keyword(&u.token, &["u"]) && and.token == Token::Ampersand
        && matches!(name.token, Token::Word(Word { quote_style: Some(_), .. })))
}

fn is_significant(token: &TokenWithSpan) -> bool {
    !matches!(token.token, Token::Whitespace(_))
}

/// The one `SELECT` or `WITH` in `sql`, without a trailing `;`.
pub fn single_query(sql: &str) -> Result<&str, String> {
    if sql.len() > MAX_BYTES {
        return Err("the query is longer than 256 KiB. Fix: move part of it into a view".into());
    }
    // Postgres words a lexical error better, and the guard refuses what only Postgres can read.
    let Ok((mut tokens, spaced)) = tokenize(sql) else { return Ok(sql) };
    tokens.retain(is_significant);
    let mut depth = 0usize;
    for TokenWithSpan { token, .. } in &tokens {
        match token {
            Token::LParen | Token::LBracket => depth += 1,
            Token::RParen | Token::RBracket => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_NESTING {
            return Err(format!("the query's nesting is deeper than {MAX_NESTING}. Fix: move inner parts into views"));
        }
    }
    let first = tokens.iter().map(|token| &token.token).find(|token| **token != Token::LParen);
    if !first.is_some_and(|token| is_keyword(token, &["select", "with"])) {
        let found = first.map_or("nothing".into(), |token| format!("{:.40}", token.to_string()));
        return Err(format!(
            "a query must be a SELECT or a WITH, and this one starts with {found}. Fix: write a read-only SELECT"
        ));
    }
    let Some(end) = tokens.iter().position(|token| token.token == Token::SemiColon) else { return Ok(sql) };
    if tokens[end..].iter().any(|token| token.token != Token::SemiColon) {
        return Err("the query has several statements. Fix: give just one SELECT".into());
    }
    let tail = spaced.len() - offset(&spaced, tokens[end].span.start);
    Ok(sql[..sql.len() - tail].trim_end())
}

/// Every name in `sql`, some of which may be functions.
pub fn words(sql: &str) -> Vec<String> {
    tokenize(sql).unwrap_or_default().0.iter().filter_map(|token| word(&token.token)).collect()
}

impl Text {
    /// Needs a deep stack: the tree is as deep as a chain of operators is long.
    pub fn parse(sql: &str) -> Result<Self, String> {
        let (located, _) = tokenize(sql)?;
        let tokens = located.iter().filter(|token| is_significant(token)).map(|token| token.token.clone()).collect();
        let parser = Parser::new(&PostgreSqlDialect {}).with_recursion_limit(4 * MAX_NESTING);
        let tree = match parser.with_tokens_with_locations(located).parse_statements().map(<[Statement; 1]>::try_from) {
            Ok(Ok([Statement::Query(query)])) => Some(query),
            _ => None,
        };
        Ok(Self { tokens, tree })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_a_query_as_users_type_it() {
        for (typed, query) in [
            ("select 1;", "select 1"),
            ("select 'é' ||-- it's;\n'b';", "select 'é' ||-- it's;\n'b'"),
            ("-- é;\n(SELECT ';é' /* ; */) ;; -- done;", "-- é;\n(SELECT ';é' /* ; */)"),
            ("WITH a AS (SELECT $$;$$)\r\nTABLE a\r\n;", "WITH a AS (SELECT $$;$$)\r\nTABLE a"),
        ] {
            assert_eq!(single_query(typed), Ok(query));
        }
    }

    #[test]
    fn refuses_all_but_one_query_within_the_limits() {
        let nested = |depth| format!("SELECT {}1{}", "(".repeat(depth), ")".repeat(depth));
        assert!(single_query(&nested(100)).is_ok());
        for sql in ["", "-- SELECT", "DELETE FROM t", "SELECT 1; SELECT 2", &nested(101), &"SELECT 1 ".repeat(30_000)] {
            assert!(single_query(sql).is_err(), "{sql:.40}");
        }
    }
}
