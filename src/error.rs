//! One error type, and the one table that decides how far a failure reaches.

use std::error::Error as _;
use std::fmt::Display;

use tokio_postgres::error::DbError;

/// The result of anything that walcache does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How far a failure reaches, which decides what is done about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// One row cannot be cached: it becomes a dead letter.
    Row,
    /// One cache cannot be kept: it goes to `error` and is retried.
    Cache,
    /// A server cannot serve just now: the same step is tried again.
    Busy,
    /// The stream does not continue from the checkpoint: everything restarts with a full sync.
    Gap,
    /// The slot is of no more use: like a gap, with a new slot.
    Slot,
    /// Everything restarts from the checkpoint. At first start this means bad settings, and the daemon exits.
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
}

impl Error {
    pub(crate) fn new(scope: Scope, message: impl Display) -> Self {
        Self { scope, code: None, message: message.to_string() }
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

    /// An error that Postgres reported.
    pub(crate) fn sqlstate(code: &str, message: impl Display) -> Self {
        let scope = match (code.get(..2), code) {
            // Lock timeout, object in use, too many connections, starting up, serialization failure or deadlock.
            (_, "55P03" | "55006" | "53300" | "57P03") | (Some("40"), _) => Scope::Busy,
            // A subquery with several rows, a data exception, a failed domain check, `RAISE` in a function.
            (Some("21" | "22" | "23" | "P0"), _) => Scope::Row,
            (_, "57P01" | "57P02" | "57P04" | "57P05" | "25P03") | (Some("08" | "28" | "3D"), _) => Scope::Session,
            _ => Scope::Cache,
        };
        Self { code: Some(code.to_owned()), ..Self::new(scope, message) }
    }

    pub(crate) fn is(&self, code: &str) -> bool {
        self.code.as_deref() == Some(code)
    }

    /// Says what was being done.
    pub(crate) fn context(self, doing: impl Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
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
        self.message.split_once(". Fix: ").map_or((&self.message, None), |(cause, fix)| (cause, Some(fix)))
    }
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
            Some("LOADING" | "OOM" | "BUSY") => Scope::Busy,
            Some("WRONGTYPE") => Scope::Cache,
            _ => Scope::Session,
        };
        Self { code, ..Self::new(scope, format_args!("Redis: {error}")) }
    }
}
