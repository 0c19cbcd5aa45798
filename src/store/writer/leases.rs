//! What lasts only while walcache is healthy: freshness keys, and rows with a TTL.

use std::collections::HashMap;
use std::time::Instant;

use redis::{Cmd, Value, cmd};

use super::damage::Damage;
use super::events::Events;
use crate::error::Result;
use crate::position::{Point, now_micros};
use crate::store::batch::{Batch, Change, Freshness, Lease};
use crate::store::connection::link::Link;
use crate::store::reader::Reader;
use crate::store::reader::scan::Scan;
use crate::store::{CacheId, Keys, Space};

/// The most rows of one cache that one round renews.
const MAX_RENEWALS: f64 = 50_000.0;

#[derive(Default)]
pub(super) struct Leases {
    /// Redis's clock less ours, in microseconds, and never more than it really is.
    clock_offset: i64,
    renewals: HashMap<CacheId, Renewal>,
}

/// A pass through a cache's ids, spread over a third of their TTL.
struct Renewal {
    ids: Scan,
    last_round: Instant,
    /// How many rows are due.
    credit: f64,
    /// Nothing says how much time the rows had left when this session began.
    is_first_pass: bool,
}

impl Leases {
    pub async fn read_clock(&mut self, link: &Link) -> Result<()> {
        let (seconds, micros): (i64, i64) = link.ask(&cmd("TIME")).await?;
        self.clock_offset = seconds * 1_000_000 + micros - now_micros();
        Ok(())
    }

    /// The expiry is a time on Redis's clock, so a write that is held up on its way does not prolong it.
    pub fn commands(&self, batch: &Batch, keys: &Keys, events: Events, damage: &Damage) -> Vec<Cmd> {
        // Most caches are at the same point.
        let (now, mut last) = (now_micros(), (Point::default(), String::new()));
        let events = match events {
            Events::Pubsub => "",
            Events::Stream => r#","events":"stream""#,
            Events::Off => r#","events":"off""#,
        };
        let command = |Lease { space, fresh, id_parts, dead_letters, .. }: &Lease| {
            let key = keys.fresh(space.id.name()?);
            let holds = |fresh: &Freshness| fresh.shows.as_of > 0 && fresh.until > now;
            Some(match fresh.filter(|fresh| holds(fresh) && !damage.is_reported(&space.id)) {
                Some(Freshness { shows: point, until }) => {
                    if last.0 != point {
                        let as_of = jiff::Timestamp::from_microsecond(point.as_of).unwrap_or_default();
                        last = (point, format!(r#"{{"lsn":"{}","as_of":"{as_of:.6}"{events}"#, point.lsn));
                    }
                    let layout = space.model.as_ref().map_or("", |model| &model.layout);
                    let mut value = format!(r#"{},"parts":{id_parts}{layout}"#, last.1);
                    value.extend((*dead_letters > 0).then(|| format!(r#","dead_letters":{dead_letters}"#)));
                    cmd("SET").arg(key).arg(value + "}").arg("PXAT").arg((until + self.clock_offset) / 1000).take()
                }
                None => cmd("UNLINK").arg(key).take(),
            })
        };
        batch.leases.iter().filter_map(command).collect()
    }

    /// Renews the rows whose turn it is. `link` is the writer's, so that tracking does not report it.
    ///
    /// Rows may have expired while nobody renewed them. So a cache's first round does not wait for the chores: it must find
    /// that out before the lease vouches for the cache.
    pub async fn renew(&mut self, batch: &Batch, link: &Link, reader: &Reader, damage: &Damage) -> Result<()> {
        let mut known = if batch.housekeeping { std::mem::take(&mut self.renewals) } else { HashMap::new() };
        for Lease { space, renews, .. } in &batch.leases {
            let Some(ttl) = space.model.as_ref().and_then(|model| model.ttl_seconds).filter(|_| *renews) else {
                self.renewals.remove(&space.id);
                continue;
            };
            if self.renewals.contains_key(&space.id) {
                continue;
            }
            let first =
                || Renewal { ids: reader.ids(space), last_round: Instant::now(), credit: 0.0, is_first_pass: true };
            let mut renewal = known.remove(&space.id).unwrap_or_else(first);
            let count = reader.count(space).await?;
            let share = 3.0 * std::mem::replace(&mut renewal.last_round, Instant::now()).elapsed().as_secs_f64()
                / f64::from(ttl);
            renewal.credit = if renewal.is_first_pass {
                MAX_RENEWALS
            } else {
                MAX_RENEWALS.min(renewal.credit + share * count as f64)
            };
            let coming = batch.changes.iter().find(|change| change.space.id == space.id);
            if !renewal.advance(space, coming, link, reader).await? {
                damage.report(&space.id);
            }
            self.renewals.insert(space.id.clone(), renewal);
        }
        Ok(())
    }
}

impl Renewal {
    /// Says whether all the rows were still there, but for those that the `coming` change writes anyway.
    async fn advance(&mut self, space: &Space, coming: Option<&Change>, link: &Link, reader: &Reader) -> Result<bool> {
        let mut all_there = true;
        while self.credit > 0.0 {
            let Some(mut ids) = self.ids.next().await? else {
                self.ids = reader.ids(space);
                self.credit = if std::mem::take(&mut self.is_first_pass) { 0.0 } else { self.credit };
                break;
            };
            self.credit -= ids.len() as f64;
            ids.retain(|id| !coming.is_some_and(|change| change.rewrites(id)));
            let mut pipeline = redis::pipe();
            for key in reader.keys_of(space, &ids).await? {
                pipeline.cmd("PEXPIRE").arg(key).arg(space.ttl_milliseconds());
            }
            all_there &= !link.send(&pipeline, 0).await?.contains(&Value::Int(0));
        }
        Ok(all_there)
    }
}
