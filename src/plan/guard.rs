//! The SQL guard: what a query may not do, and what it depends on that the WAL does not show.
//!
//! Which relations a query reads, and whether it writes or locks, is Postgres's own word. What it calls comes from
//! [`calls`]. A read-only transaction stands behind all of it.

use super::catalog::{Catalog, FIRST_USER_OID, Routine, RoutineKind, Table, Volatility};
use super::syntax::{CLOCK_FUNCTIONS, CLOCK_KEYWORDS, is_keyword};
use super::text::Text;
use super::tokens::string_value;
use super::{calls, zones};

/// Built-in `STABLE` functions that depend only on settings that walcache fixes. A name that ends in `*` is a stem.
const SETTLED: &[&str] = &[
    "array_to_json",
    "array_to_string",
    "concat*",
    "convert*",
    "date",
    "date_*",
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

#[derive(Default)]
pub struct Findings {
    /// Each completes "it ...".
    pub unobserved: Vec<String>,
    /// The same for the clock, which the planner may find a way to follow.
    pub clock: Vec<String>,
    pub uses_routines: bool,
    /// It has a literal such as `'now'`, which may be a time that is fixed whenever the query is prepared.
    pub has_time_literal: bool,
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
    // A TOAST table has the large values of another table, its secrets included.
    let is_system = |table: &&Table| table.oid < FIRST_USER_OID || table.schema == "pg_toast";
    if let Some(table) = catalog.tables_read().find(is_system) {
        return Err(format!("the query reads the system catalog {}. Fix: read only your own tables", table.label()));
    }

    let mut findings = Findings::default();
    for text in texts {
        calls::find(text, catalog)
            .into_iter()
            .try_for_each(|(routine, arguments)| findings.note(routine, arguments))?;
        if text.tokens.iter().any(|token| is_keyword(token, CLOCK_KEYWORDS)) {
            findings.clock.push("reads the clock".into());
        }
        if text.tokens.iter().any(|token| is_keyword(token, &["ctid", "xmax", "cmin", "cmax"])) {
            findings.unobserved.push("reads a system column that a lock or VACUUM changes".into());
        }
        findings.has_time_literal |= text.tokens.iter().filter_map(string_value).any(is_time_literal);
    }
    if zones::may_move_time_of_day(texts, catalog) {
        findings.unobserved.push("may move a time of day to another zone, whose offset depends on today's date".into());
    }
    Ok(findings)
}

/// Such as `'now'`, `'10:00 pm today'` or the range `'[-infinity,now)'`.
fn is_time_literal(literal: &str) -> bool {
    let literal = literal.to_lowercase();
    let is_list = literal.trim_start().starts_with(['[', '(', '{']);
    literal.split(|c| c == ',' && is_list).any(|element| {
        let mut words = element.split(|c: char| !c.is_alphabetic() && c != '_');
        let first_word = words.find(|word| !["", "am", "pm", "t", "z", "utc"].contains(word));
        first_word.is_some_and(|word| ["now", "today", "tomorrow", "yesterday"].contains(&word))
    })
}

/// Whether a call gives the same for the same arguments in all of walcache's sessions.
pub fn is_settled(routine: &Routine, arguments: Option<usize>) -> bool {
    let name = &routine.name;
    let matches = |known: &&str| known.strip_suffix('*').map_or(name == known, |stem| name.starts_with(stem));
    match routine.volatility {
        // Postgres 14 marks one of its overloads VOLATILE.
        _ if routine.built_in && name == "timezone" => true,
        Volatility::Immutable => !takes_unsettled_default(routine, arguments),
        Volatility::Stable => {
            routine.built_in && (SETTLED.iter().any(matches) || name == "age" && arguments == Some(2))
        }
        Volatility::Volatile => false,
    }
}

fn takes_unsettled_default(routine: &Routine, arguments: Option<usize>) -> bool {
    routine.has_unsettled_default && arguments.is_none_or(|given| Some(given) != routine.max_arguments)
}

impl Findings {
    /// Only Postgres knows where it applies a cast, so each that fits the query's types counts, and none is refused.
    pub fn note_casts(&mut self, catalog: &Catalog) {
        for cast in catalog.routines.iter().filter(|routine| routine.kind == RoutineKind::Cast) {
            self.uses_routines = true;
            if cast.volatility != Volatility::Immutable {
                self.unobserved.push(format!("may use the cast {}, which is not IMMUTABLE", cast.name));
            }
        }
    }

    fn note(&mut self, routine: &Routine, arguments: Option<usize>) -> Result<(), String> {
        let name = &routine.name;
        self.uses_routines |= !routine.built_in;
        match routine.volatility {
            _ if routine.built_in && name == "timezone" => {}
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
            // What `pg_stat_activity` and `pg_settings` select from.
            _ if routine.built_in && (name.starts_with("pg_stat_get_") || name.starts_with("pg_show_")) => {
                return Err(format!("{name} reads a system catalog. Fix: read only your own tables"));
            }
            _ if is_settled(routine, arguments) => {}
            _ if routine.built_in && CLOCK_FUNCTIONS.contains(&name.as_str()) => {
                self.clock.push("reads the clock".into())
            }
            Volatility::Immutable => self.unobserved.push(format!("leaves {name} a default that is not IMMUTABLE")),
            _ => self.unobserved.push(format!("calls {name}, which is not IMMUTABLE")),
        }
        Ok(())
    }
}
