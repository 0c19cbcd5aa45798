//! `walcache remove`

use std::sync::Arc;

use super::database::Database;
use super::{Verdict, say};
use crate::error::{Error, Result};
use crate::plan::REGISTRY_CACHE;
use crate::postgres::registry;
use crate::settings::Config;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The cache's name
    #[arg(value_parser = super::name)]
    cache: String,
}

pub(super) async fn run(config: &Arc<Config>, args: &Args) -> Result<Verdict> {
    let (database, name) = (Database::open(config).await?, args.cache.trim());
    match registry::delete(&*database.pool.lease().await?, config, &database.registry, name).await? {
        0 if name == REGISTRY_CACHE => return Err(Error::cache("the registry's own cache cannot be removed")),
        0 => {
            return Err(Error::unknown_cache(
                name,
                database.registry.registrations.iter().map(|row| row.name.as_str()),
            ));
        }
        1 => say(format_args!("Removed the cache {}.", name.escape_debug())),
        rows => say(format_args!("Removed the cache {}, which {rows} rows asked for.", name.escape_debug())),
    }
    say("`walcache run` deletes its keys, now or when it next starts.");
    Ok(Verdict::Fine)
}
