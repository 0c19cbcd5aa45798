//! `walcache run`

use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};

use super::Verdict;
use crate::engine::Daemon;
use crate::error::{Error, Result};
use crate::settings::Config;

pub(super) async fn run(config: Arc<Config>) -> Result<Verdict> {
    let daemon = Daemon::new(config);
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, stop) = (signal(kind).map_err(Error::session)?, daemon.stop.clone());
        tokio::spawn(async move {
            signals.recv().await;
            stop.cancel();
        });
    }
    daemon.run().await?;
    tracing::info!("stopped");
    Ok(Verdict::Fine)
}
