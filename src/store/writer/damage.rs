//! Notices when someone else changes our keys.
//!
//! With client tracking, Redis reports every write to them but our own, and every eviction. Where it is not
//! allowed, and between connections, only a rise in `evicted_keys` shows; the audit finds the rest.
//!
//! Redis drops the report if we write the same key in the same turn of its event loop. That mends a row, but not a set.
//! So the writer also checks each index's size before it changes it, and watches the other sets that it is about to.
//!
//! A key that fits a template may be the application's. It counts if the cache's list of keys has it, with another value.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::{PushInfo, PushKind, Value};

use super::templates::Templates;
use crate::error::Result;
use crate::remote::MAX_ASKED_ID_BYTES;
use crate::store::cache_id::CacheId;
use crate::store::connection::link::{Link, parse};
use crate::store::keys::{FAMILIES, Keys, LISTS};
use crate::store::{Evicts, Reader, Record, Space};

const TWIN_PAUSE: Duration = Duration::from_secs(300);
/// The most bytes of keys that await a look at those lists. A write to one more is left to the audit.
const MAX_SUSPECT_BYTES: usize = 8 << 20;
/// The same for the rows of on-demand caches. One that is not forgotten costs only a needless re-read.
const MAX_LOST: usize = 100_000;

/// The caches that were damaged since the last look.
#[derive(Clone, Default)]
pub(in crate::store) struct Damage(Arc<Mutex<Watched>>);

#[derive(Default)]
struct Watched {
    caches: HashMap<CacheId, Kept>,
    damaged: HashSet<CacheId>,
    /// See [`Outcome::lost`](crate::store::Outcome::lost).
    lost: Vec<(CacheId, Vec<u8>)>,
    templates: Arc<Templates>,
    /// Keys that fit a template and were written by others, and about the memory that they take.
    suspects: (HashSet<Vec<u8>>, usize),
    /// What the keys start with that Redis reports, if it does.
    tracked: Option<Vec<String>>,
    have_templates_changed: bool,
    muted_until: Option<Instant>,
    /// What `WATCH` says on a single server, and only tracking on a cluster.
    global_touched: bool,
}

/// How a cache is kept.
struct Kept {
    /// The keys of lookups and sorted sets with its name are ours.
    has_sets: bool,
    may_expire: bool,
    is_on_demand: bool,
}

impl Watched {
    fn suspect(&mut self, key: &[u8]) {
        let (keys, bytes) = &mut self.suspects;
        if *bytes < MAX_SUSPECT_BYTES && self.templates.candidate(key).is_some() && keys.insert(key.to_vec()) {
            *bytes += key.len() + 48;
        }
    }
}

impl Damage {
    /// Asks for reports on `link`. Says whether the server allows it.
    pub async fn track(&self, link: &Link, keys: &Keys) -> Result<bool> {
        let families = FAMILIES.map(|family| format!("{}{family}", keys.prefix));
        let own = LISTS.into_iter().chain(["links:"]).map(|name| keys.own(name));
        // On a cluster `WATCH` cannot cover the global key.
        let global = keys.global.clone().filter(|_| link.cluster.is_some());
        let mut starts = Vec::from_iter(families.into_iter().chain(own).chain(global).chain(self.templates().heads()));
        // Redis refuses prefixes that overlap.
        starts.sort();
        starts.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
        let mut pipeline = redis::pipe();
        match &self.0.lock().tracked {
            Some(tracked) if *tracked == starts => return Ok(true),
            Some(_) => _ = pipeline.cmd("CLIENT").arg(&["TRACKING", "OFF"]),
            None => {}
        }
        pipeline.cmd("CLIENT").arg(&["TRACKING", "ON", "BCAST", "NOLOOP"]);
        starts.iter().for_each(|start| _ = pipeline.arg("PREFIX").arg(start));
        let nodes = link.nodes();
        let ask = async |node: &Link| node.home.send(&pipeline, 0).await?.into_iter().try_for_each(parse::<()>);
        let is_tracking = match futures_util::future::try_join_all(Vec::from_iter(nodes.iter().map(ask))).await {
            Err(error) if error.is_refusal() => {
                tracing::warn!(%error, "no client tracking: only the audit will find writes by others to our keys");
                false
            }
            outcome => outcome.map(|_| true)?,
        };
        self.0.lock().tracked = is_tracking.then_some(starts);
        Ok(is_tracking)
    }

    /// Call it before the first row under a new template is written.
    pub async fn track_templates(&self, link: &Link, keys: &Keys) -> Result<()> {
        let is_due =
            |watched: &mut Watched| std::mem::take(&mut watched.have_templates_changed) && watched.tracked.is_some();
        if is_due(&mut self.0.lock()) { self.track(link, keys).await.map(drop) } else { Ok(()) }
    }

    pub(super) fn templates(&self) -> Arc<Templates> {
        self.0.lock().templates.clone()
    }

    pub fn on_push(&self, keys: &Keys, push: &PushInfo) {
        let changed = match (&push.kind, push.data.first()) {
            (PushKind::Invalidate, Some(Value::Array(changed))) => changed,
            (PushKind::Invalidate, _) => return self.0.lock().global_touched = true,
            _ => return,
        };
        for key in changed.iter().filter_map(|key| if let Value::BulkString(key) = key { Some(key) } else { None }) {
            if keys.global.as_ref().is_some_and(|global| global.as_bytes() == key) {
                self.0.lock().global_touched = true;
            }
            let field = str::from_utf8(key).ok().and_then(|key| key.strip_prefix(&keys.own("")));
            let whose = |field| LISTS.into_iter().find_map(|kind| str::strip_prefix(field, kind));
            let hash = field.and_then(|field| CacheId::from_field(whose(field).unwrap_or(field)));
            self.0.lock().suspect(key);
            let is_row = key.starts_with(keys.rows().as_bytes());
            for (name, id) in keys.owners(key) {
                let cache = CacheId::Named(name.into());
                if is_row {
                    self.report_row(&cache, id);
                } else if self.0.lock().caches.get(&cache).is_some_and(|kept| kept.has_sets) {
                    self.report(&cache);
                }
            }
            hash.iter().for_each(|cache| self.report(cache));
        }
    }

    /// An on-demand cache need only forget the row.
    fn report_row(&self, cache: &CacheId, id: &[u8]) {
        let mut watched = self.0.lock();
        match watched.caches.get(cache) {
            Some(kept) if !kept.is_on_demand => _ = watched.damaged.insert(cache.clone()),
            Some(_) if watched.lost.len() < MAX_LOST && id.len() <= MAX_ASKED_ID_BYTES => {
                watched.lost.push((cache.clone(), id.to_vec()))
            }
            _ => {}
        }
    }

    pub fn take_lost(&self) -> Vec<(CacheId, Vec<u8>)> {
        std::mem::take(&mut self.0.lock().lost)
    }

    pub fn take_global_touched(&self) -> bool {
        std::mem::take(&mut self.0.lock().global_touched)
    }

    /// Without a `space` that has its model, a cache whose rows are hashes cannot be told from one whose rows expire.
    pub fn watch(&self, id: &CacheId, record: &Record, space: Option<&Arc<Space>>) {
        let model = space.and_then(|space| space.model.as_ref());
        let may_expire = record.has_copies && model.is_none_or(|model| model.ttl_seconds.is_some());
        let mut watched = self.0.lock();
        watched
            .caches
            .insert(id.clone(), Kept { has_sets: record.has_sets, may_expire, is_on_demand: record.on_demand });
        if space.is_some_and(|space| space.has_names) {
            // A cache without a plan has no fingerprint, and another may have taken its template.
            Arc::make_mut(&mut watched.templates).set(id, space.filter(|_| record.fingerprint != 0));
            watched.have_templates_changed = true;
        }
    }

    pub fn forget(&self, id: &CacheId) {
        let mut watched = self.0.lock();
        watched.caches.remove(id);
        watched.damaged.remove(id);
    }

    pub fn report(&self, id: &CacheId) {
        let mut watched = self.0.lock();
        if watched.caches.contains_key(id) {
            watched.damaged.insert(id.clone());
        }
    }

    pub fn is_reported(&self, id: &CacheId) -> bool {
        self.0.lock().damaged.contains(id)
    }

    /// Redis has evicted something, and nothing says what.
    pub fn report_evictable(&self, evicts: Evicts) {
        let Watched { caches, damaged, .. } = &mut *self.0.lock();
        // Under `noeviction` too, as the policy has then been changed since.
        let is_evictable = |kept: &Kept| !kept.is_on_demand && (evicts != Evicts::KeysWithTtl || kept.may_expire);
        damaged.extend(caches.iter().filter(|(_, kept)| is_evictable(kept)).map(|(id, _)| id.clone()));
    }

    pub fn drain(&self) -> Vec<CacheId> {
        self.0.lock().damaged.drain().collect()
    }

    /// The caches to repair now.
    pub async fn take(&self, reader: &Reader) -> Result<Vec<CacheId>> {
        let (suspects, _) = std::mem::take(&mut self.0.lock().suspects);
        for holder in self.templates().changed(suspects.iter().map(Vec::as_slice), reader).await? {
            self.report_row(&holder.space.id, &holder.id);
        }
        let quiet = |watched: &Watched| watched.damaged.is_empty() || watched.muted_until > Some(Instant::now());
        if quiet(&self.0.lock()) {
            return Ok(Vec::new());
        }
        // Redis reports a key's name whatever database it is in, and each report costs Postgres a full sync.
        if reader.has_twin().await && self.0.lock().muted_until.replace(Instant::now() + TWIN_PAUSE).is_none() {
            tracing::warn!(
                "another database of this Redis has the same prefix, so damage is repaired only every 5 minutes; choose another --prefix"
            );
        }
        Ok(self.drain())
    }
}
