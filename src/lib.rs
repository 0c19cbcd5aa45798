//! Keeps Redis equal to the result of Postgres queries.

mod error;
#[doc(hidden)]
pub mod json;
#[doc(hidden)]
pub mod pgoutput;
#[doc(hidden)]
pub mod postgres;
#[doc(hidden)]
pub mod store;

pub use error::{Error, Result};
