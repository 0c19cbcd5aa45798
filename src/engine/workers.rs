//! Runs users' queries a few at a time, so that neither Postgres nor a quick query suffers from slow ones.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::error::{Error, Result};
use crate::postgres::control::Control;
use crate::postgres::pool::Pool;
use crate::settings::Config;

/// Work that takes longer counts as slow.
const QUICK: Duration = Duration::from_millis(250);
const SLOW: Duration = Duration::from_secs(10);

pub(super) struct Workers {
    pub pool: Pool,
    quick: Semaphore,
    slow: Semaphore,
    background: Semaphore,
}

impl Workers {
    pub fn new(config: Arc<Config>) -> Self {
        Self {
            pool: Pool::new(config, 8),
            quick: Semaphore::new(2),
            slow: Semaphore::new(3),
            background: Semaphore::new(1),
        }
    }

    /// Runs `work` in the lane for work that is `expected` to take so long. Also says how long it did take.
    pub async fn in_turn<T>(&self, expected: Duration, work: impl Future<Output = T>) -> (T, Duration) {
        let lane = match expected {
            _ if expected < QUICK => &self.quick,
            _ if expected < SLOW => &self.slow,
            _ => &self.background,
        };
        let permit = lane.acquire().await;
        let (started, mut work) = (Instant::now(), pin!(work));
        // Work that turns out slow stops counting against the quick lane.
        if expected < QUICK {
            if let Ok(outcome) = tokio::time::timeout(QUICK, &mut work).await {
                return (outcome, started.elapsed());
            }
            drop(permit);
        }
        (work.await, started.elapsed())
    }
}

/// Runs `work` on the session `pid`, and abandons it if its locks keep the application waiting.
pub(super) async fn giving_way<T>(control: &Control, pid: i32, work: impl Future<Output = Result<T>>) -> Result<T> {
    let in_the_way = async {
        loop {
            sleep(QUICK).await;
            if control.blocks_others(pid).await? {
                return Err(Error::busy("gave way to a statement that needs a lock"));
            }
        }
    };
    tokio::select! {
        biased;
        outcome = work => outcome,
        outcome = in_the_way => outcome,
    }
}
