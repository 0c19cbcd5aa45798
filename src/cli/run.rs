//! `walcache run`

use tokio::signal::unix::{SignalKind, signal};

use super::Verdict;
use crate::{Error, Pipeline, Result, Settings};

pub(super) async fn run(settings: &Settings) -> Result<Verdict> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::session)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::session)?;
    let pipeline = Pipeline::start(settings)?;
    tokio::select! {
        _ = terminate.recv() => pipeline.stop(),
        _ = interrupt.recv() => pipeline.stop(),
        _ = pipeline.finished() => {}
    }
    pipeline.finished().await?;
    tracing::info!("stopped");
    Ok(Verdict::Fine)
}
