//! From a registration and the catalog to a plan: a cache's mode, and how each change maps to its ids. No I/O.
//!
//! | Step | Files |
//! |---|---|
//! | what is asked for, and what Postgres says about it | `registration`, `default_query`, `names`, `catalog` |
//! | reading the SQL | `pasted`, `tokens`, `text`, `search_cycle`, `syntax`, `visit` |
//! | refusing it, or putting it on a timer | `guard`, `calls`, `secrets`, `dependencies` |
//! | choosing the mode | `planner`; `direct` and `filter` |
//! | tracing changes to ids | `scope`, `term` and `expression`; `links`, `trace` and `top`; `following`, `used_columns` and `link_map` |
//! | what a running cache uses | `source`, `statements`, `sweep`, `on_demand`, `shape`, `digest`, `id`, `keying` |
//! | the keys of a row | `model`, `key_template`, `key_pattern` |

mod calls;
pub mod catalog;
mod default_query;
mod dependencies;
mod digest;
mod direct;
mod expression;
mod fields;
mod filter;
mod following;
mod guard;
pub mod id;
mod key_pattern;
mod key_template;
mod keying;
mod link_map;
mod links;
mod model;
mod names;
mod on_demand;
pub mod pasted;
mod planner;
mod registration;
mod scope;
mod search_cycle;
mod secrets;
mod shape;
mod source;
mod statements;
mod sweep;
mod syntax;
mod term;
#[cfg(test)]
pub(crate) mod tests;
pub mod text;
mod tokens;
pub mod top;
mod trace;
mod used_columns;
mod visit;
mod zones;

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::catalog::{LeftOut, Oid};
pub use self::default_query::{PublishedRule, default_query};
pub use self::dependencies::Dependencies;
pub use self::fields::Fields;
pub use self::filter::Filter;
pub use self::key_template::KeyTemplate;
pub use self::keying::{IdColumn, Keying};
pub use self::model::{Effect, Entry, Model};
pub use self::names::{Names, alias_order, did_you_mean};
pub use self::on_demand::{Beneath, IdCheck, OnDemand};
pub use self::planner::plan;
pub use self::registration::{DEFAULT_MAX_STALENESS, Fill, Format, REGISTRY_CACHE, Registration};
pub use self::shape::{MAX_ROW_BYTES, Shape, Unfit};
pub use self::source::{Finds, Follow, Input, Leads, Link, LinkColumns, Lookup, Projection, Source, Trace};
pub use self::statements::{KeyedQuery, MAX_HANDED_ON, Statements};
pub use self::sweep::{Span, Sweep};
use self::top::Top;
pub use self::trace::MAX_IDS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Rows are rendered from the WAL alone.
    Direct,
    /// Changes are traced to ids, which are read again.
    Reread,
    /// The query runs again after a change.
    Refresh,
}

impl Mode {
    pub fn name(self) -> &'static str {
        ["direct", "reread", "refresh"][self as usize]
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    /// The effective query.
    pub query: String,
    pub mode: Mode,
    /// Why the mode is not a faster one.
    pub why_not_faster: Option<String>,
    /// The columns of the query's result that are not cached.
    pub left_out: Vec<LeftOut>,
    /// Set if the query is the default one, and has that rule.
    pub published_rule: Option<PublishedRule>,
    pub id_columns: Vec<IdColumn>,
    /// What the query depends on that the WAL does not show. Each completes "it ...", and puts the cache on a timer.
    pub unobserved: Vec<String>,
    /// It reads a sequence, a foreign table or an unlogged one, which a read replica does not have as the primary does.
    pub needs_primary: bool,
    /// The relations and types, and perhaps [`catalog::ROUTINES`], whose definition bears on its rows.
    pub rests_on: BTreeSet<Oid>,
    /// What else does.
    pub dependencies: Dependencies,
    /// A hash of the state of the catalog that it was made from.
    pub catalog_state: u64,
    pub shape: Shape,
    pub statements: Statements,
    pub model: Option<Arc<Model>>,
    /// Reads some ids again, unless no change can be traced to any.
    pub reread: Option<KeyedQuery>,
    /// That works out other ids' rows too, such as those of a window's whole partition.
    pub shares_work: bool,
    /// If that fails for one id, the id's own row is at fault.
    pub fails_by_row: bool,
    pub sources: Vec<Source>,
    pub lookups: Vec<Lookup>,
    /// Set if its rows are the first of those that `reread` can read.
    pub top: Option<Top>,
    /// Set if it follows the clock.
    pub sweep: Option<Sweep>,
    /// Set if Redis holds only the rows that were asked for.
    pub on_demand: Option<OnDemand>,
    /// The relations to lock before a snapshot, as SQL names them.
    pub locks: Vec<String>,
    /// A read is given up unless these still have the columns that they were planned with.
    pub open_tables: Vec<OpenTable>,
}

/// A table that the query reads through `*` or as whole rows.
#[derive(Clone, Debug)]
pub struct OpenTable {
    pub sql_name: String,
    pub columns: Vec<String>,
}

impl OpenTable {
    /// Of all together, as one select list must hold them.
    const MAX_COLUMNS: usize = 1600;
}

impl Plan {
    /// How often the cache is refreshed whatever the WAL says.
    pub fn timer(&self, registration: &Registration) -> Option<Duration> {
        let seconds = registration.refresh_seconds.or((!self.unobserved.is_empty()).then_some(60));
        seconds.map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// The secrets that no row holds. One that the query also names is not among them.
    pub fn secret_columns(&self) -> Vec<String> {
        let names: BTreeSet<_> = self.left_out.iter().map(|column| &column.name).collect();
        names.into_iter().filter(|name| !self.shape.has_member(name)).cloned().collect()
    }

    /// The names that the id's columns have in the result.
    pub fn id_names(&self) -> Vec<&str> {
        self.id_columns.iter().map(|column| column.name.as_str()).collect()
    }

    pub fn key_template(&self) -> Option<&KeyTemplate> {
        self.model.as_ref()?.key_template.as_ref()
    }

    /// Fails if it and the cache `other_name` could write or delete the same key.
    pub fn check_keys_beside(&self, other: &Self, other_name: &str) -> Result<(), String> {
        let (Some(own), Some(other)) = (&self.model, &other.model) else { return Ok(()) };
        let problem = match (&own.key_template, &other.key_template) {
            (Some(own), Some(other)) if own.pattern.overlaps(&other.pattern) => "its key_template could give a row key",
            (Some(own), _) if other.may_invalidate(own) => "its row keys could be deleted by the invalidates",
            (_, Some(other)) if own.may_invalidate(other) => "its invalidates could delete a row key",
            _ => return Ok(()),
        };
        Err(format!("{problem} of the cache {other_name:?}. Fix: start the two templates with different words"))
    }

    /// Whether a change to the mark of `object` may change its rows.
    pub fn depends_on(&self, object: Oid) -> bool {
        self.rests_on.contains(&object) || self.dependencies.marked.contains(&object)
    }

    pub fn traces(&self) -> impl Iterator<Item = &Trace> {
        self.sources.iter().filter_map(|source| match &source.follow {
            Follow::Trace(trace) => Some(trace),
            Follow::Project(_) => None,
        })
    }

    /// The most [`Lookup::hops`] of its lookups.
    pub fn hops(&self) -> usize {
        self.lookups
            .iter()
            .map(|lookup| lookup.hops)
            .chain(self.sweep.iter().map(|sweep| sweep.hops))
            .max()
            .unwrap_or(0)
    }

    pub fn link_maps(&self) -> impl Iterator<Item = &Arc<Plan>> {
        self.traces().filter_map(|trace| trace.link_map.as_ref())
    }
}

/// A hash that is the same in every process, so it can be stored.
pub fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = xxhash_rust::xxh3::Xxh3Default::new();
    value.hash(&mut hasher);
    hasher.finish()
}
