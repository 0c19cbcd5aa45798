//! What a check of the servers has found.

use std::fmt::Display;

use crate::error::Error;

pub(crate) enum Finding {
    Fine(String),
    /// It works, and could be safer or faster.
    Advice(Error),
    Problem(Error),
}

impl Finding {
    pub fn fine(what: impl Display) -> Self {
        Self::Fine(what.to_string())
    }

    pub fn advice(what: impl Display, fix: impl Display) -> Self {
        Self::Advice(Error::session(what).fix(fix))
    }

    pub fn problem(what: impl Display, fix: impl Display) -> Self {
        Self::Problem(Error::session(what).fix(fix))
    }
}
