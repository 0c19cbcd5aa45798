//! The state hash: the checkpoint and each cache's record, written in the same `EXEC` as the data.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use pgwire_replication::Lsn;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::cache_id::CacheId;
use crate::error::{Error, Result};
use crate::plan::{Keying, Mode, Span};

/// Raise it, with a migration, when a later release could misread what this one stores.
pub(super) const FORMAT: u32 = 1;

/// How far the stream is applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    /// Every commit that ends at or before it is applied.
    pub lsn: Lsn,
    /// The last that was streamed. Meeting it again proves that the history is the same.
    pub last_commit: Commit,
    pub partial: Option<Partial>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Commit {
    pub lsn: Lsn,
    /// Unix microseconds, on Postgres's clock.
    pub at: i64,
}

/// A transaction that is being applied in pieces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Partial {
    pub commit_lsn: Lsn,
    /// How many of its first changes are done.
    pub applied: u64,
}

/// The stream that the checkpoint is a position in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub system: String,
    pub database: String,
    pub slot: String,
    pub publication: u32,
    pub timeline: u32,
    pub crash_epoch: String,
}

/// A row that cannot be cached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetter {
    pub id: String,
    pub reason: String,
}

/// What a restart must know about a cache. The state that users see is derived from its flags.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    /// The registry row that holds the name.
    pub row: String,
    /// Of all that defines the rows. Another one means a full sync.
    pub fingerprint: u64,
    /// Of the catalog entries and settings that the rows depend on beside those. Another one means a full sync too.
    /// Format 1 was released without it, and a record that lacks it takes the first that it meets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dependencies: Option<u64>,
    /// Of data that is polled, not streamed. Another one means a refresh.
    pub revision: u64,
    pub mode: Option<Mode>,
    pub in_global: bool,
    pub alias: Option<String>,
    /// Its rows are hashes or expire, or were so until a sync that has not ended.
    pub has_copies: bool,
    /// The same for lookups and sorted sets.
    pub has_sets: bool,
    /// The same for a key template.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_template: bool,
    /// A sync has given every row its key from the present template.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_moved: bool,
    /// It holds only the rows that were asked for.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub on_demand: bool,
    /// Its first fill is complete.
    pub filled: bool,
    pub needs_sync: bool,
    /// Changes before the checkpoint still await a re-read or a sync.
    pub behind: bool,
    /// Changes before the checkpoint still await a routine refresh.
    pub refresh_due: bool,
    /// It holds part of an oversize transaction.
    pub in_pieces: bool,
    /// Some rows of a direct cache, or some lookups of another, were read at this position, ahead of the checkpoint.
    pub read_ahead: u64,
    pub error: Option<Arc<str>>,
    pub full_syncs: u64,
    /// When the last full sync ended, in Unix microseconds.
    pub synced_at: i64,
    /// That sync's snapshot is from no earlier than this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_at: Option<i64>,
    /// How long its query took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sync_micros: Option<u64>,
    /// When the last audit, or repair that has looked for stray keys, ended. A record that lacks it counts from its last sync.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audited_at: Option<i64>,
    /// Set while it does not fit in Redis: how many more bytes that needs, or 0 until a sync has found out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub missing_memory: Option<u64>,
    /// The columns that have last formed its id. A record that lacks it takes the first that it meets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keying: Option<Keying>,
    /// A hash of the last default query under which it had a published row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub had_published: Option<u64>,
    /// If it follows the clock: every row was read between these instants, on Postgres's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_between: Option<Span>,
    /// Rows left out for a NULL id.
    pub skipped: u64,
    pub dead_letters: usize,
    /// The first few of them.
    pub dead_sample: Arc<[DeadLetter]>,
}

/// Published registry rows that have no cache.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Refusals {
    pub names: Vec<RefusedName>,
    /// Name and table.
    pub not_in_directus: Vec<(String, String)>,
}

/// A registry row that cannot have the name that it asks for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct RefusedName {
    pub row: String,
    pub name: String,
    pub error: String,
}

/// The whole hash.
#[derive(Clone, Debug, Default)]
pub(crate) struct State {
    /// The process that leads, or last did.
    pub owner: Option<String>,
    pub origin: Option<Origin>,
    pub checkpoint: Option<Checkpoint>,
    pub records: BTreeMap<CacheId, Record>,
    pub refusals: Refusals,
    /// The caches that do not fit in `global:config`.
    pub left_out: Vec<String>,
    /// If the keys are spread over a cluster, the servers that hold all of the checkpoint, or `writing` if none may.
    pub nodes: String,
    /// Entries of `global:config` that were ours, and may still be there.
    pub(super) retired: Vec<String>,
    pub global_key: Option<String>,
    pub(super) sequences: HashMap<CacheId, u64>,
    pub(super) counts: HashMap<CacheId, u64>,
    pub(super) evictions: Option<u64>,
}

impl Origin {
    pub fn is_same_pipeline(&self, other: &Self) -> bool {
        (&self.system, &self.database, &self.slot) == (&other.system, &other.database, &other.slot)
    }
}

impl Checkpoint {
    pub(super) fn fields(&self) -> [(&'static str, String); 2] {
        let (Commit { lsn, at }, Partial { commit_lsn, applied }) =
            (self.last_commit, self.partial.unwrap_or_default());
        [("lsn", self.lsn.to_string()), ("resume", format!("{lsn} {at} {commit_lsn} {applied}"))]
    }

    fn parse(lsn: &str, resume: &str) -> Option<Self> {
        let [commit, time, partial, done] = resume.split(' ').collect::<Vec<_>>()[..] else { return None };
        Some(Self {
            lsn: lsn.parse().ok()?,
            last_commit: Commit { lsn: commit.parse().ok()?, at: time.parse().ok()? },
            partial: Some(Partial { commit_lsn: partial.parse().ok()?, applied: done.parse().ok()? })
                .filter(|partial| partial.applied > 0),
        })
    }
}

pub(super) fn sequence_field(id: &CacheId) -> String {
    format!("seq:{}", id.field())
}

pub(super) fn count_field(id: &CacheId) -> String {
    format!("rows:{}", id.field())
}

pub(super) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

impl Record {
    /// Its fingerprint, if a sync has ended under that.
    pub fn settled(&self) -> Option<u64> {
        (self.filled && !self.needs_sync).then_some(self.fingerprint)
    }

    /// Whether it says that the cache shows every commit up to the `checkpoint` that it was stored with.
    pub fn shows(&self, checkpoint: Lsn) -> bool {
        let awaits_lookups = self.mode != Some(Mode::Direct) && self.read_ahead > checkpoint.0;
        !(self.needs_sync || self.behind || self.refresh_due || self.in_pieces || awaits_lookups)
    }
}

impl State {
    /// Whether the caches with these names or aliases, or else all, show every commit up to `lsn`.
    pub fn shows(&self, lsn: Lsn, names: &[String]) -> bool {
        let Some(checkpoint) = self.checkpoint.filter(|checkpoint| lsn <= checkpoint.lsn) else { return false };
        let shows = |record: &Record| record.shows(checkpoint.lsn);
        if names.is_empty() {
            return self.records.values().all(shows);
        }
        names.iter().all(|name| self.records.get(&CacheId::Named(self.cache_of(name).into())).is_some_and(shows))
    }

    /// The registry row that holds each name.
    pub fn holders(&self) -> HashMap<String, String> {
        self.records.iter().filter_map(|(id, record)| Some((id.name()?.to_owned(), record.row.clone()))).collect()
    }

    /// What cannot be read counts as missing, which leads to a full sync.
    pub(super) fn parse(fields: HashMap<Vec<u8>, Vec<u8>>) -> Result<Self> {
        fn json<T: DeserializeOwned>(text: Option<&String>) -> Option<T> {
            serde_json::from_str(text?).ok()
        }
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        let fields: HashMap<_, _> = fields.into_iter().map(|(field, value)| (text(field), text(value))).collect();
        if json::<u32>(fields.get("format")).is_some_and(|format| format > FORMAT) {
            return Err(Error::session("Redis holds data from a newer walcache").fix("upgrade this one"));
        }
        let checkpoint = fields.get("lsn").zip(fields.get("resume"));
        let mut state = Self {
            owner: fields.get("owner").cloned(),
            origin: json(fields.get("origin")),
            checkpoint: checkpoint.and_then(|(lsn, resume)| Checkpoint::parse(lsn, resume)),
            refusals: json(fields.get("refusals")).unwrap_or_default(),
            left_out: json(fields.get("left_out")).unwrap_or_default(),
            retired: json(fields.get("retired")).unwrap_or_default(),
            global_key: fields.get("global_key").filter(|key| !key.is_empty()).cloned(),
            nodes: fields.get("nodes").cloned().unwrap_or_default(),
            evictions: json(fields.get("evictions")),
            ..Self::default()
        };
        for (id, value) in fields.iter().filter_map(|(field, value)| Some((CacheId::from_field(field)?, value))) {
            let sequence = json(fields.get(&sequence_field(&id)));
            let mut record: Record = json(Some(value)).unwrap_or_default();
            // The two are written together, and a purge deletes the sequence first.
            record.needs_sync |= sequence.is_none();
            state.sequences.extend(sequence.map(|sequence| (id.clone(), sequence)));
            state.counts.extend(json(fields.get(&count_field(&id))).map(|count| (id.clone(), count)));
            state.records.insert(id, record);
        }
        Ok(state)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(fields: &[(&str, &str)]) -> Result<State> {
        State::parse(fields.iter().map(|&(field, value)| (field.into(), value.into())).collect())
    }

    /// Every later release must read this.
    #[test]
    fn format_1_opens_whole() {
        let record = r#"{"row":"7","fingerprint":9,"revision":2,"mode":"reread","in_global":true,"alias":"m",
            "has_copies":true,"has_sets":true,"filled":true,"needs_sync":false,"behind":true,"refresh_due":true,
            "in_pieces":true,"read_ahead":5,"error":"e","full_syncs":3,"synced_at":4,"skipped":6,"dead_letters":1,
            "dead_sample":[{"id":"index","reason":"r"}]}"#;
        let origin = r#"{"system":"1","database":"app","slot":"s","publication":2,"timeline":3,"crash_epoch":"c"}"#;
        let refusals = r#"{"names":[{"row":"8","name":"m","error":"taken"}],"not_in_directus":[["a","b"]]}"#;
        let position = [("lsn", "0/30"), ("resume", "0/20 17 0/40 100001")];
        let rest = [
            ("format", "1"),
            ("origin", origin),
            ("refusals", refusals),
            ("cache:m", record),
            ("seq:cache:m", "12"),
            ("rows:cache:m", "2"),
        ];
        let state = parse(&[&position[..], &rest].concat()).unwrap();

        let (id, checkpoint) = (CacheId::Named("m".into()), state.checkpoint.unwrap());
        assert_eq!(checkpoint.last_commit, Commit { lsn: Lsn(0x20), at: 17 });
        assert_eq!(checkpoint.partial, Some(Partial { commit_lsn: Lsn(0x40), applied: 100_001 }));
        assert_eq!(checkpoint.fields(), position.map(|(field, value)| (field, value.to_owned())));
        let written = [to_json(&state.records[&id]), to_json(&state.origin), to_json(&state.refusals)];
        assert_eq!(written, [record, origin, refusals].map(|json| json.replace([' ', '\n'], "")));
        assert_eq!((state.sequences[&id], state.counts[&id]), (12, 2));
    }

    #[test]
    fn what_cannot_be_read_leads_to_a_sync_and_a_later_format_is_refused() {
        let state = parse(&[("lsn", "0/30"), ("resume", "?"), ("cache:m", r#"{"filled":true}"#)]).unwrap();
        assert!(state.checkpoint.is_none() && state.records.values().all(|record| record.needs_sync));
        assert!(parse(&[("format", "2")]).unwrap_err().to_string().contains("newer walcache"));
    }
}
