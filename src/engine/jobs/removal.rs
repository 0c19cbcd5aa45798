//! Removes the keys of caches that are no longer registered.

use std::collections::HashMap;
use std::sync::Arc;

use pgwire_replication::Lsn;

use crate::engine::context::{Context, Event};
use crate::error::Result;
use crate::store::{CacheId, Found, Reader, Space};

/// A cache of up to this many rows goes in the one `EXEC` that announces it.
const SMALL: usize = 2000;

pub(crate) async fn run(context: Arc<Context>, spaces: Vec<Arc<Space>>) {
    let purged = async {
        // Their records must say that they are incomplete before any key goes.
        context.stored(Lsn::ZERO).await?;
        purge(&context.reader, &spaces, SMALL).await
    };
    _ = context.tell(Event::Purged(purged.await)).await;
}

/// Deletes the caches' keys outside any transaction, but for at most `keep` of each, which it gives.
pub(crate) async fn purge(reader: &Reader, spaces: &[Arc<Space>], keep: usize) -> Result<Vec<(CacheId, Vec<Vec<u8>>)>> {
    let mut kept: HashMap<_, _> = spaces.iter().map(|space| (space.id.clone(), Vec::new())).collect();
    let mut keys = reader.cache_keys(spaces);
    while let Some(page) = keys.next().await? {
        for Found { space, ids, sets } in page {
            let kept = kept.entry(space.id.clone()).or_default();
            kept.extend(ids.iter().map(|id| space.row_key(id)).chain(sets));
            if kept.len() > keep {
                reader.purge(&space, &std::mem::take(kept)).await?;
            }
        }
    }
    Ok(kept.into_iter().collect())
}
