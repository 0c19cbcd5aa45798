//! Progress bars, which show only on a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::observe::{CacheState, Status};

/// A bar for about `expected` rows, which goes when it is dropped.
pub(super) fn rows(what: &str, expected: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg} {wide_bar} {human_pos} rows, {elapsed}");
    let bar =
        ProgressBar::new(expected).with_message(what.escape_debug().to_string()).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

/// Shows the syncs that `status` reports for as long as `work` runs.
pub(super) async fn of_syncs<T>(status: impl AsyncFn() -> Option<Status>, work: impl Future<Output = T>) -> T {
    let bar = rows("syncing", 0);
    let show = async {
        while !bar.is_hidden() {
            let status = status().await;
            let syncing: Vec<_> = status
                .iter()
                .flat_map(|status| &status.caches)
                .filter(|cache| cache.state == CacheState::Syncing)
                .collect();
            // A cache is likely to get about as many rows as it had.
            bar.set_length(syncing.iter().map(|cache| cache.rows).sum());
            bar.set_position(syncing.iter().filter_map(|cache| cache.synced_rows).sum());
            bar.set_message(match (status.as_ref().and_then(|status| status.error.clone()), &syncing[..]) {
                (Some(problem), _) => problem,
                (None, [only]) => format!("syncing {}", only.name.escape_debug()),
                (None, all) => format!("syncing {} caches", all.len()),
            });
            tokio::time::sleep(Duration::from_millis(150)).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        outcome = work => outcome,
        never = show => never,
    }
}
