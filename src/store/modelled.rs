//! The keys and entries that a read model makes of a row.

use std::collections::BTreeMap;

use redis::{Cmd, cmd};

use super::rows::Row;
use super::space::Space;
use crate::plan::{Effect, Entry, Fields, Format};

/// An id in a lookup or a sorted set that its row does not account for. Without an id, the key has the wrong type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StaleEntry {
    pub key: Vec<u8>,
    pub id: Option<Vec<u8>>,
}

impl Space {
    /// With whole keys.
    pub(super) fn entries(&self, id: &[u8], json: Option<&[u8]>) -> Vec<Entry> {
        let Some((model, json)) = self.model.as_ref().zip(json) else { return Vec::new() };
        let mut entries = model.entries(id, &Fields::of(json));
        entries.iter_mut().for_each(|entry| _ = entry.key.splice(..0, self.prefix.bytes()));
        entries
    }

    /// Of a row that does not exist, those keys that need only its id.
    pub fn invalidated_by(&self, row: Row<'_>) -> Vec<Vec<u8>> {
        if let Some(model) = self.model.as_ref().filter(|_| !row.exists()) {
            return model.invalidated_by_id(row.id).iter().map(|key| [self.prefix.as_bytes(), key].concat()).collect();
        }
        let entries = self.entries(row.id, Some(row.json)).into_iter();
        entries.filter(|entry| entry.effect == Effect::Invalidate).map(|entry| entry.key).collect()
    }

    pub(super) fn is_sorted_set(&self, key: &[u8]) -> bool {
        key.get(self.prefix.len()..).is_some_and(|rest| rest.starts_with(b"sorted."))
    }

    pub(super) fn accounts_for(&self, key: &[u8], id: &[u8], json: Option<&[u8]>) -> bool {
        self.entries(id, json).iter().any(|entry| entry.key == key && entry.effect != Effect::Invalidate)
    }

    /// Up to a tenth more than asked for, so that rows that were written together do not expire together.
    pub(super) fn ttl_milliseconds(&self) -> Option<u64> {
        let milliseconds = u64::from(self.model.as_ref()?.ttl_seconds?) * 1000;
        Some(milliseconds + fastrand::u64(..=milliseconds / 10))
    }

    /// The commands for the key of a row that expires after `ttl` milliseconds, or whose JSON is kept elsewhere.
    pub(super) fn key_commands(&self, row: Row<'_>, ttl: Option<u64>) -> Vec<Cmd> {
        // Under a template, the list of its keys says which to delete.
        let key = if row.exists() { self.row_key(row.id, row.json) } else { self.plain_key(row.id) };
        let Some(key) = key else { return Vec::new() };
        let unlink = || cmd("UNLINK").arg(&key).take();
        // A command that grows with each argument would take longer to build than Redis takes over it.
        let roomy = |verb: &str, arguments: usize| {
            Cmd::with_capacity(arguments, key.len() + row.json.len() + 32).arg(verb).arg(&key).take()
        };
        match self.model.as_ref().map(|model| model.format) {
            _ if !row.exists() => vec![unlink()],
            // Written whole, as the key may have expired.
            Some(Format::Hash) => {
                let fields = Fields::of(row.json);
                let mut set = roomy("HSET", 2 + 2 * fields.0.len());
                fields.not_null().for_each(|field| _ = set.arg(field));
                [unlink(), set].into_iter().chain(ttl.map(|ttl| cmd("PEXPIRE").arg(&key).arg(ttl).take())).collect()
            }
            _ => vec![roomy("SET", 6).arg(row.json).arg(ttl.map(|ttl| ("PX", ttl))).take()],
        }
    }
}

pub(super) fn hash_fields(json: &[u8]) -> BTreeMap<Vec<u8>, Vec<u8>> {
    Fields::of(json).not_null().map(|(name, value)| (name.into(), value.into())).collect()
}
