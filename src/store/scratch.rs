//! What a throwaway pipeline needs beyond the daemon: hearing its events, and leaving no key behind.

use redis::{Pipeline, PushKind, Value};

use super::connection::address::Address;
use super::connection::link::{Link, parse};
use super::keys::{CacheId, Keys, starting_with};
use super::reader::Reader;
use crate::error::Result;

/// Listens to one cache's events until it is dropped.
pub(crate) struct Subscription {
    _link: Link,
}

impl Subscription {
    pub async fn open(
        address: &Address,
        keys: &Keys,
        cache: &str,
        on_event: impl Fn(&[u8]) + Send + Sync + 'static,
    ) -> Result<Self> {
        let connecting = address.connect(move |push| {
            if let (PushKind::Message, [_, Value::BulkString(event)]) = (&push.kind, &push.data[..]) {
                on_event(event);
            }
        });
        let link = connecting.await?;
        link.subscribe(keys.space(CacheId::Named(cache.into())).channel().unwrap_or_default()).await?;
        Ok(Self { _link: link })
    }
}

impl Reader {
    /// Deletes the rows and the bookkeeping of the whole pipeline.
    pub async fn erase(&self) -> Result<()> {
        for start in [self.keys.rows(), self.keys.own("")] {
            let mut keys = self.keys_like(starting_with(&start));
            while let Some(page) = keys.next().await? {
                let mut pipeline = Pipeline::new();
                page.iter().for_each(|key| _ = pipeline.cmd("UNLINK").arg(key));
                self.link.send(&pipeline, 0).await?.into_iter().try_for_each(parse::<()>)?;
            }
        }
        Ok(())
    }
}
