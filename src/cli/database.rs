//! The registry and its plans, as a command sees them.

use std::sync::Arc;

use crate::error::Result;
use crate::plan::{Names, Plan, Registration, unknown_cache};
use crate::postgres::pool::Pool;
use crate::postgres::registry::{self, Registry};
use crate::postgres::{inspect, publication};
use crate::settings::Config;
use crate::store::Reader;

pub(super) struct Database {
    config: Arc<Config>,
    pub pool: Pool,
    pub registry: Registry,
    via_root: bool,
}

impl Database {
    pub async fn open(config: &Arc<Config>) -> Result<Self> {
        let pool = Pool::for_command(config.clone());
        let worker = pool.lease().await?;
        let via_root =
            publication::find(&worker, &config.publication).await?.is_some_and(|found| found.streams_via_root());
        let registry = registry::read(&worker, config).await;
        let registry = worker.finish(registry).await?;
        Ok(Self { config: config.clone(), pool, registry, via_root })
    }

    pub fn named(&self, name: &str) -> Result<&Registration> {
        let rows = &self.registry.registrations;
        rows.iter()
            .find(|row| row.name == name.trim())
            .ok_or_else(|| unknown_cache(name, rows.iter().map(|row| row.name.as_str())))
    }

    /// The rows that hold their names, or just the one that holds `name`.
    pub async fn caches(&self, reader: &Reader, name: Option<&str>) -> Result<Vec<&Registration>> {
        let (holders, _) = Names::assign(&self.registry.registrations, &reader.state().await?.holders());
        let Some(name) = name else { return Ok(holders) };
        let named = self.named(name)?;
        Ok(vec![holders.into_iter().find(|row| row.name == named.name).unwrap_or(named)])
    }

    pub async fn plan(&self, registration: &Registration) -> Result<Arc<Plan>> {
        let worker = self.pool.lease().await?;
        let inspected = inspect::inspect(&worker, &self.config, registration, self.via_root).await;
        Ok(worker.finish(inspected).await?.plan)
    }
}
