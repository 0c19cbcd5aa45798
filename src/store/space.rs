//! Where one cache lives: its keys, and the commands that name them.

use std::sync::Arc;

use redis::{Cmd, cmd};

use super::cache_id::CacheId;
use super::rows::Row;
use crate::plan::{KeyTemplate, Model};

const INDEX: &[u8] = b"index";

/// Where one cache lives.
#[derive(Clone, Debug)]
pub(crate) struct Space {
    pub id: CacheId,
    /// Without a template, a row's key is this and its id. A link map has none: its rows are the fields of `index`.
    pub(super) stem: Option<String>,
    pub(super) index: String,
    pub(super) dead_letters: String,
    /// A hash for the rows' JSON.
    pub(super) copies: String,
    /// That hash is in use, as the rows' own keys are hashes or may expire.
    pub(super) has_copies: bool,
    /// A hash from each id to the key that a template has given its row. Only those keys are ours to delete.
    pub(super) names: String,
    /// That hash is in use: the cache has a template, or rows may still lie where an earlier one has put them.
    pub has_names: bool,
    /// A hash of each id's [`Listing`](super::Listing).
    pub(super) present: String,
    /// That hash takes the place of the index.
    pub is_on_demand: bool,
    /// It has lookups or sorted sets, or may still have some. If not, keys with such names are not ours.
    pub(super) has_sets: bool,
    pub(super) prefix: String,
    pub model: Option<Arc<Model>>,
}

impl Space {
    pub(super) fn template(&self) -> Option<&KeyTemplate> {
        self.model.as_ref()?.key_template.as_ref()
    }

    /// Whether the cache is known to have the same kinds of keys as under `model`, so that none is left over from before.
    pub fn has_keys_of(&self, model: Option<&Model>) -> bool {
        match self.model.as_deref() {
            // It may be from a record, which says only whether there was a model.
            None => model.is_none() && !(self.has_copies || self.has_sets || self.has_names || self.is_on_demand),
            own => own == model,
        }
    }

    /// The key that a row has without a template. There is none for the id that would take the index's.
    pub(super) fn plain_key(&self, id: &[u8]) -> Option<Vec<u8>> {
        Some([self.stem.as_ref().filter(|_| id != INDEX)?.as_bytes(), id].concat())
    }

    /// Where a row belongs. Its `json` matters only to a template that names other columns than the id's.
    pub(super) fn row_key(&self, id: &[u8], json: &[u8]) -> Option<Vec<u8>> {
        let Some(template) = self.template() else { return self.plain_key(id) };
        let mut key = self.prefix.clone().into_bytes();
        template.write_key(id, json, &mut key).map(|()| key)
    }

    /// Why a row that exists can have no key, and so is a dead letter.
    pub fn refusal(&self, row: Row<'_>) -> Option<&'static str> {
        match self.template() {
            _ if !row.exists() => None,
            Some(template) => template.refusal(row.id, row.json),
            None => (row.id == INDEX && self.stem.is_some()).then_some("its key would be the cache's index"),
        }
    }

    /// Whether the place of this id's JSON is ours even if no row is there. A template's key may be the application's.
    pub(super) fn may_delete_by_id(&self, id: &[u8]) -> bool {
        self.json_hash().is_some() || self.template().is_none() && id != INDEX
    }

    /// The same cache as another program would keep it, with no list of the keys that it wrote.
    pub fn kept_by_others(&self) -> Arc<Self> {
        Arc::new(Self { has_names: false, ..self.clone() })
    }

    /// The hash that has the rows' JSON, if their own keys do not.
    pub(super) fn json_hash(&self) -> Option<&str> {
        if self.id.is_link_map() { Some(&self.index) } else { self.has_copies.then_some(&self.copies) }
    }

    /// The channel of its events.
    pub(super) fn channel(&self) -> Option<&str> {
        self.stem.as_ref().filter(|_| !self.is_on_demand)?.strip_suffix('.')
    }

    /// The keys that list its rows.
    pub fn listings(&self) -> [Vec<u8>; 3] {
        [&self.index, &self.copies, &self.present].map(|key| key.clone().into_bytes())
    }

    /// Those and the list of its keys, which a removal needs until the end.
    pub(super) fn lists(&self) -> Vec<Vec<u8>> {
        self.listings().into_iter().chain([self.names.clone().into_bytes()]).collect()
    }

    /// Adds the key or field where a row's JSON belongs to `command`, building it in `scratch`.
    pub(super) fn push_key(&self, command: &mut Cmd, id: &[u8], scratch: &mut Vec<u8>) {
        scratch.clear();
        match (self.template(), &self.stem) {
            _ if self.has_copies => scratch.extend_from_slice(id),
            (Some(template), _) => {
                scratch.extend_from_slice(self.prefix.as_bytes());
                template.write_key(id, &[], scratch);
            }
            (None, stem) => {
                scratch.extend_from_slice(stem.as_deref().unwrap_or_default().as_bytes());
                scratch.extend_from_slice(id);
            }
        }
        command.arg(&scratch[..]);
    }

    /// The set or the hash that has its ids.
    pub(super) fn id_list(&self) -> &str {
        if self.is_on_demand { &self.present } else { &self.index }
    }

    pub(super) fn is_id_list_a_hash(&self) -> bool {
        self.id.is_link_map() || self.is_on_demand
    }

    pub(super) fn count_command(&self) -> Cmd {
        cmd(if self.is_id_list_a_hash() { "HLEN" } else { "SCARD" }).arg(self.id_list()).take()
    }

    /// Starts a command on rows: `on_keys` if each has its own key, else `on_fields` with the hash.
    pub(super) fn row_command(&self, on_keys: &str, on_fields: &str) -> Cmd {
        self.json_hash().map_or_else(|| cmd(on_keys), |hash| cmd(on_fields).arg(hash).take())
    }
}
