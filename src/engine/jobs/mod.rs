//! What takes too long for the driver's loop. Each job is a task that carries out an order of the core, and reports
//! its end whatever happens.

mod beneath;
mod lookups;
pub(super) mod meter;
mod ranking;
pub(super) mod removal;
pub(super) mod reread;
pub(super) mod statuses;
pub(super) mod survey;
pub(super) mod sync;
mod writers;

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;

use super::context::Context;
use crate::error::{Error, Result};
use crate::plan::{Plan, text};
use crate::postgres::locks;

/// Makes a panic a failure like any other. Without a report, the core would wait for the job for ever.
async fn catching_panics<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let failure = |_| Err(Error::cache("walcache failed on a fault of its own").fix("please report it, with the log"));
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(failure)
}

/// Says who is at fault if a job of `plan` has ended for want of a lock.
async fn naming_lock_holder<T>(context: &Context, plan: &Plan, outcome: Result<T>) -> Result<T> {
    let tables = || plan.locks.iter().flat_map(|name| text::words(name)).collect();
    locks::name_holder(context.control.client(), outcome, tables).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Scope;

    #[tokio::test]
    async fn a_panic_fails_the_cache() {
        let outcome: Result<()> = catching_panics(async { panic!("on purpose") }).await;
        assert_eq!(outcome.unwrap_err().scope, Scope::Cache);
    }
}
