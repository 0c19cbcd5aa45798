//! The names of keys and channels.

use std::sync::Arc;

use super::cache_id::CacheId;
use super::space::Space;
use super::state::Record;
use crate::error::{Error, Result};
use crate::plan::Model;

#[derive(Clone, Debug)]
pub(crate) struct Keys {
    /// Empty, or with its colon.
    pub prefix: String,
    pub global: Option<String>,
    /// Channels are shared by all databases of a server, so ours carry the number.
    database: i64,
}

/// What the keys of a cache start with, after the prefix and before its name. They are all as long.
pub(super) const FAMILIES: [&str; 3] = ["config.", "lookup.", "sorted."];

/// What the hashes that list a cache's rows start with, among walcache's own keys: for their JSON, for the keys that a
/// template has given them, and for those that are present on demand.
pub(super) const LISTS: [&str; 3] = ["rows:", "keys:", "present:"];

impl Keys {
    pub fn new(prefix: &str, global: Option<&str>, database: i64) -> Result<Self> {
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}:") };
        let keys = Self { prefix, global: global.map(str::to_owned), database };
        match &keys.global {
            Some(key) if keys.owners(format!("{key}.").as_bytes()).count() > 0 || key.starts_with(&keys.own("")) => {
                Err(Error::session(format_args!("the global key {key:?} lies among walcache's other keys"))
                    .fix("choose another --global-key"))
            }
            _ => Ok(keys),
        }
    }

    /// What every row key and index starts with.
    pub(super) fn rows(&self) -> String {
        format!("{}config.", self.prefix)
    }

    /// A key for bookkeeping.
    pub(super) fn own(&self, name: &str) -> String {
        format!("{}walcache:{name}", self.prefix)
    }

    pub fn state(&self) -> String {
        self.own("state")
    }

    pub(super) fn force_channel(&self) -> String {
        format!("{}sync.force", self.rows())
    }

    /// The channel on which a daemon listens to commands.
    pub(super) fn mailbox(&self, process: &str) -> String {
        self.own(&format!("mail:{}:{process}", self.database))
    }

    /// The same for clients. An ACL can let them use it, and keep them from what only commands may ask.
    pub(super) fn client_mailbox(&self, process: &str) -> String {
        self.own(&format!("ask:{process}"))
    }

    /// The channel on which a command or a client gets its replies.
    pub(super) fn replies(&self, to: &str) -> String {
        self.own(&format!("reply:{to}"))
    }

    pub fn fresh(&self, cache: &str) -> String {
        self.own(&format!("fresh:{cache}"))
    }

    pub fn alias(&self, alias: &str) -> String {
        format!("{}alias.{alias}", self.prefix)
    }

    /// The global key as it reads after the prefix, if it has the prefix.
    pub fn global_after_prefix(&self) -> Option<String> {
        Some(self.global.as_ref()?.strip_prefix(&self.prefix)?.to_owned())
    }

    /// For what is the same under every model: the index, dead letters, and the names of keys.
    pub fn space(&self, id: CacheId) -> Arc<Space> {
        self.stored_space(id, &Record::default())
    }

    /// `record` says what is left of earlier models.
    pub fn modelled_space(&self, id: CacheId, model: Option<Arc<Model>>, record: &Record) -> Arc<Space> {
        let needs = |test: fn(&Model) -> bool| model.as_deref().is_some_and(test);
        Arc::new(Space {
            has_copies: needs(Model::needs_copy),
            has_sets: record.has_sets || needs(Model::has_sets),
            has_names: record.has_template || needs(|model| model.key_template.is_some()),
            is_on_demand: needs(|model| model.is_on_demand),
            model,
            ..self.build_space(id, record)
        })
    }

    /// For reading the rows' JSON, or removing the cache, without a plan.
    pub fn stored_space(&self, id: CacheId, record: &Record) -> Arc<Space> {
        Arc::new(self.build_space(id, record))
    }

    fn build_space(&self, id: CacheId, record: &Record) -> Space {
        let stem = id.name().map(|name| format!("{}{name}.", self.rows()));
        let index = stem.as_ref().map_or_else(|| self.own(&id.field()), |stem| format!("{stem}index"));
        let own = |kind: &str| self.own(&format!("{kind}{}", id.field()));
        let ([copies, names, present], dead_letters) = (LISTS.map(own), own("dead:"));
        Space {
            copies,
            has_copies: record.has_copies,
            names,
            has_names: record.has_template,
            present,
            is_on_demand: record.on_demand,
            has_sets: record.has_sets,
            prefix: self.prefix.clone(),
            id,
            stem,
            index,
            dead_letters,
            model: None,
        }
    }

    /// The caches that `key` could belong to, each with the rest of the key. At most one of them exists.
    pub(super) fn owners<'a>(&self, key: &'a [u8]) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
        let rest = key.strip_prefix(self.prefix.as_bytes()).unwrap_or_default();
        let rest = FAMILIES.iter().find_map(|family| rest.strip_prefix(family.as_bytes())).unwrap_or_default();
        memchr::memchr_iter(b'.', rest).filter_map(|dot| Some((str::from_utf8(&rest[..dot]).ok()?, &rest[dot + 1..])))
    }

    /// A `SCAN` pattern that takes in all keys of one cache, or of all.
    pub(super) fn pattern(&self, cache: Option<&str>) -> String {
        let name = cache.map(|name| format!("{name}.")).unwrap_or_default();
        format!("{}??????.{}", literally(&self.prefix), starting_with(&name))
    }
}

/// A `SCAN` pattern for the keys that start with `text`.
pub(super) fn starting_with(text: &str) -> String {
    literally(text) + "*"
}

/// A pattern of `SCAN` or of an ACL that only `text` fits.
pub(super) fn literally(text: &str) -> String {
    text.chars()
        .flat_map(|c| matches!(c, '*' | '?' | '[' | ']' | '\\').then_some('\\').into_iter().chain([c]))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_in_patterns() {
        assert_eq!(starting_with(r"a*[b]?\."), r"a\*\[b\]\?\\.*");
    }

    #[test]
    fn a_key_is_traced_to_each_dotted_name() {
        let keys = Keys::new("dev", None, 0).unwrap();
        let owners: Vec<_> = keys.owners(b"dev:config.sales.orders.4").collect();
        assert_eq!(owners, [("sales", &b"orders.4"[..]), ("sales.orders", b"4")]);
        assert_eq!(keys.owners(b"config.sales.4").count(), 0);
    }
}
