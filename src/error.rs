//! One error type, and the one table that decides how far a failure reaches.

use std::error::Error as _;
use std::fmt::Display;

use serde::{Deserialize, Serialize};
use tokio_postgres::error::DbError;

use crate::plan::did_you_mean;

/// The result of anything that walcache does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// In a message, what follows this and a code may quote a row's values.
const SQLSTATE: &str = "SQLSTATE ";

/// How far a failure reaches, which decides what is done about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// One row cannot be cached: it becomes a dead letter.
    Row,
    /// One cache cannot be kept: it goes to `error` and is retried.
    Cache,
    /// A server cannot serve just now: the same step is tried again.
    Busy,
    /// The stream is so far behind that syncing is quicker: everything restarts at the present.
    Backlog,
    /// The stream does not continue from the checkpoint: everything restarts with a full sync.
    Gap,
    /// The slot is of no more use: like a gap, with a new slot.
    Slot,
    /// Everything restarts from the checkpoint, or just the job whose own connection it was. At first start this means
    /// bad settings, and the daemon exits.
    Session,
}

/// A failure, worded for the user: the cause and, where there is one, the fix.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub(crate) scope: Scope,
    /// Postgres's SQLSTATE, or Redis's error word.
    pub(crate) code: Option<String>,
    message: String,
    pub(crate) place: Option<Box<PlaceInQuery>>,
}

/// A query, cut around the part that an error is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PlaceInQuery {
    pub before: String,
    pub marked: String,
    pub after: String,
}

impl Error {
    pub(crate) fn new(scope: Scope, message: impl Display) -> Self {
        Self { scope, code: None, message: message.to_string(), place: None }
    }

    pub(crate) fn cache(message: impl Display) -> Self {
        Self::new(Scope::Cache, message)
    }

    pub(crate) fn busy(message: impl Display) -> Self {
        Self::new(Scope::Busy, message)
    }

    pub(crate) fn session(message: impl Display) -> Self {
        Self::new(Scope::Session, message)
    }

    /// What Redis would answer.
    pub(crate) fn out_of_memory() -> Self {
        Self { code: Some("OOM".into()), ..Self::busy("Redis has too little memory left under 'maxmemory'") }
    }

    /// A write may find this out, or a look at the server's role.
    pub(crate) fn read_only_replica(scope: Scope) -> Self {
        let error = Self { code: Some("READONLY".into()), ..Self::new(scope, "Redis is a read only replica") };
        error.fix("wait for its address to lead to the new primary, or correct REDIS_URL")
    }

    pub(crate) fn unknown_cache<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let fix = did_you_mean(typed, known).unwrap_or_else(|| "`walcache status` lists them".into());
        Self::cache(format_args!("no cache is named {:?}", typed.trim())).fix(fix)
    }

    /// An error that Postgres reported.
    pub(crate) fn sqlstate(code: &str, message: impl Display) -> Self {
        let scope = match (code.get(..2), code) {
            // Lock timeout, object in use, too many connections, starting up, serialization failure or deadlock; or a
            // statement that was sent along with one that failed, and whose answer was looked at first.
            (_, "55P03" | "55006" | "53300" | "57P03" | "25P02") | (Some("40"), _) => Scope::Busy,
            // A subquery with several rows, a data exception, a failed domain check, `RAISE` in a function.
            (Some("21" | "22" | "23" | "P0"), _) => Scope::Row,
            (_, "57P01" | "57P02" | "57P04" | "57P05" | "25P03" | "25P04") | (Some("08" | "28" | "3D"), _) => {
                Scope::Session
            }
            _ => Scope::Cache,
        };
        Self { code: Some(code.to_owned()), ..Self::new(scope, message) }
    }

    /// An error that a cache's query ended in. A function or a cast can raise any code for one row's value, as PostGIS
    /// raises XX000. So each counts as a row's, unless it is about the server, a privilege or a place in some SQL.
    pub(crate) fn while_reading_rows(error: tokio_postgres::Error) -> Self {
        let points_at_sql = error.as_db_error().is_some_and(|reported| reported.position().is_some());
        let error = Self::from(error);
        // Transaction state, privileges, resources, timeouts, I/O, a snapshot that is too old.
        let is_about_server =
            |code: &str| ["25", "42501", "53", "57", "58", "72"].iter().any(|class| code.starts_with(class));
        match (error.scope, error.code.as_deref()) {
            (Scope::Cache, Some(code)) if !points_at_sql && !is_about_server(code) => {
                Self { scope: Scope::Row, ..error }
            }
            (_, Some("22P05")) => error.fix("correct that value, or leave its column out of the query"),
            _ => error,
        }
    }

    /// The same error, where it is known that no row has caused it.
    pub(crate) fn of_whole_query(self) -> Self {
        Self { scope: if self.scope == Scope::Row { Scope::Cache } else { self.scope }, ..self }
    }

    /// The same error, where only the step that has met it is tried again.
    pub(crate) fn passing(self) -> Self {
        Self { scope: Scope::Busy, ..self }
    }

    pub(crate) fn is(&self, code: &str) -> bool {
        self.code.as_deref() == Some(code)
    }

    /// Someone, or a timeout, has cancelled the query or ended its session. That says nothing about the settings.
    pub(crate) fn is_interruption(&self) -> bool {
        ["57014", "57P01", "57P02"].iter().any(|code| self.is(code))
    }

    pub(crate) fn is_lock_timeout(&self) -> bool {
        self.is("55P03")
    }

    /// Of work that will be tried again. It completes "it waits for ...".
    pub(crate) fn awaited(&self) -> String {
        let what = if self.is_lock_timeout() { "a lock" } else { "another try" };
        format!("{what}: {}", self.cause_and_fix().0)
    }

    /// Redis does not offer the command, or not to this user.
    pub(crate) fn is_refusal(&self) -> bool {
        self.is("NOPERM") || self.is("ERR")
    }

    /// Marks an error that came while rows were read, for [`without_values`]. Any class can quote one: a cast to
    /// `regclass` raises 42P01. Only those about the server, the connection and privileges are taken not to.
    pub(crate) fn raised_by_rows(self) -> Self {
        let is_harmless = |code: &str| {
            ["08", "25", "28", "40", "42501", "53", "55", "57"].iter().any(|class| code.starts_with(class))
        };
        match self.code.clone().filter(|code| is_sqlstate(code) && !is_harmless(code)) {
            Some(code) => self.context(format_args!("{SQLSTATE}{code}")),
            None => self,
        }
    }

    /// Says what was being done.
    pub(crate) fn context(self, doing: impl Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }

    pub(crate) fn at(self, place: PlaceInQuery) -> Self {
        Self { place: Some(Box::new(place)), ..self }
    }

    /// Puts the subject before a message that completes a sentence.
    pub(crate) fn about(self, subject: impl Display) -> Self {
        Self { message: format!("{subject} {}", self.message), ..self }
    }

    /// Says what the user can do about it.
    pub(crate) fn fix(self, fix: impl Display) -> Self {
        Self { message: format!("{}. Fix: {fix}", self.message.trim_end_matches('.')), ..self }
    }

    /// Replaces the fix, where the usual one does not apply.
    pub(crate) fn fix_instead(self, fix: impl Display) -> Self {
        Self { message: self.cause_and_fix().0.to_owned(), ..self }.fix(fix)
    }

    pub(crate) fn cause_and_fix(&self) -> (&str, Option<&str>) {
        cause_and_fix(&self.message)
    }
}

pub(crate) fn cause_and_fix(message: &str) -> (&str, Option<&str>) {
    message.split_once(". Fix: ").map_or((message, None), |(cause, fix)| (cause, Some(fix)))
}

fn is_sqlstate(code: &str) -> bool {
    code.len() == 5 && code.bytes().any(|byte| byte.is_ascii_digit())
}

/// A message that is fit for people who may not read the rows.
pub(crate) fn without_values(message: &str) -> String {
    let Some((before, marked)) = message.split_once(SQLSTATE) else { return message.to_owned() };
    let code = marked.get(..5).unwrap_or_default();
    let condition = match code {
        "21000" => "a subquery returns more than one row",
        "22003" => "a number is out of range",
        "22007" | "22008" => "a date or time is not valid",
        "22012" => "division by zero",
        "22P02" => "a text is not valid for its type",
        _ if code.starts_with("22") => "a data exception",
        _ if code.starts_with("23") => "a constraint is violated",
        _ if code.starts_with("P0") => "a function raises an error",
        _ => "Postgres raises an error",
    };
    format!(
        "{before}{condition} ({SQLSTATE}{code}). Fix: see the full message, which may quote a row, in `walcache status`"
    )
}

impl From<&DbError> for Error {
    fn from(error: &DbError) -> Self {
        let notes = [error.detail(), error.hint()].into_iter().flatten().map(|note| format!(" ({note})"));
        Self::sqlstate(error.code().code(), format!("{}{}", error.message(), notes.collect::<String>()))
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        match (error.as_db_error(), error.source()) {
            (Some(reported), _) => reported.into(),
            (None, Some(cause)) => Self::session(format_args!("Postgres: {error}: {cause}")),
            (None, None) => Self::session(format_args!("Postgres: {error}")),
        }
    }
}

impl From<redis::RedisError> for Error {
    fn from(error: redis::RedisError) -> Self {
        let code = error.code().map(str::to_owned);
        let scope = match code.as_deref() {
            Some("LOADING" | "OOM" | "BUSY" | "MOVED" | "ASK" | "TRYAGAIN" | "CLUSTERDOWN" | "MASTERDOWN") => {
                Scope::Busy
            }
            Some("WRONGTYPE") => Scope::Cache,
            Some("READONLY") => return Self::read_only_replica(Scope::Session),
            _ => Scope::Session,
        };
        Self { code, ..Self::new(scope, format_args!("Redis: {error}")) }
    }
}
