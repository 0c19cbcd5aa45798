//! The only writes that are not the [`Writer`](super::Writer)'s: deletes outside any transaction, while none runs.

use std::sync::Arc;

use redis::cmd;

use super::connection::link::parse;
use super::keys::starting_with;
use super::state::sequence_field;
use super::{Found, Reader, Space};
use crate::error::Result;

/// It finds the keys with a reader, and deletes them over the same connection.
pub(crate) struct Eraser<'a>(pub &'a Reader);

impl Eraser<'_> {
    /// Deletes the keys of some caches. It works when Redis is full and refuses every transaction.
    pub async fn purge(&self, spaces: &[Arc<Space>]) -> Result<()> {
        for space in spaces {
            // Without this field the cache counts as incomplete, should it be registered again.
            self.0.link.ask::<()>(cmd("HDEL").arg(self.0.keys.state()).arg(sequence_field(&space.id))).await?;
            let mut named = self.0.named_keys(space);
            while let Some(page) = named.next().await? {
                self.unlink(page).await?;
            }
            self.unlink(space.lists()).await?;
        }
        let mut keys = self.0.cache_keys(spaces);
        while let Some(page) = keys.next().await? {
            self.unlink(page.into_iter().flat_map(Found::into_keys).collect()).await?;
        }
        Ok(())
    }

    /// Deletes the rows and the bookkeeping of the whole pipeline.
    pub async fn erase(&self) -> Result<()> {
        for start in [self.0.keys.rows(), self.0.keys.own("")] {
            let mut keys = self.0.keys_like(starting_with(&start));
            while let Some(page) = keys.next().await? {
                self.unlink(page).await?;
            }
        }
        Ok(())
    }

    async fn unlink(&self, keys: Vec<Vec<u8>>) -> Result<()> {
        let command = (!keys.is_empty()).then(|| cmd("UNLINK").arg(keys).take());
        self.0.each(command, 0).await?.into_iter().try_for_each(parse)
    }
}
