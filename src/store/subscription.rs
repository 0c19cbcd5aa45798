//! Hears a cache's events, as a subscriber would.

use redis::{PushKind, Value};

use super::connection::link::Link;
use super::{Address, CacheId, Keys};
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
