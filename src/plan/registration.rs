//! A registry row, read as editors fill it in, and the rules on cache names.

use std::collections::{BTreeSet, HashMap};
use std::ops::Bound;

use std::time::Duration;

use serde_json::{Map, Value};

use crate::error::Error;

/// The namespace in which the registry's own rows are cached.
pub const REGISTRY_CACHE: &str = "kv_cache_table";

/// The columns that define a cache. What walcache writes beside them is not here, so it causes no sync.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Registration {
    /// The registry row's own id, as text.
    pub row: String,
    pub name: String,
    pub table: String,
    pub query: Option<String>,
    pub key_columns: Vec<String>,
    pub in_global: bool,
    pub refresh_seconds: Option<u32>,
    pub lookups: Vec<String>,
    pub sorted_by: Vec<String>,
    pub format: Format,
    pub invalidates: Vec<String>,
    pub ttl_seconds: Option<u32>,
    pub max_staleness_ms: Option<u32>,
    pub alias: Option<String>,
    /// A value that could not be read. It puts the cache in `error`.
    pub mistake: Option<String>,
}

/// What a row's key is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Format {
    /// A string with the row as JSON
    #[default]
    Json,
    /// A hash with a field for each column that is not NULL
    Hash,
}

impl Registration {
    /// The freshness key exists only while the cache is at most this stale.
    pub fn max_staleness(&self) -> Duration {
        Duration::from_millis(self.max_staleness_ms.unwrap_or(5000).into())
    }

    pub fn from_row(row: &Map<String, Value>) -> Self {
        let text = |column: &str| match row.get(column)? {
            Value::Null => None,
            Value::String(text) => Some(text.trim().to_owned()).filter(|text| !text.is_empty()),
            Value::Array(items) => Some(items.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(",")),
            other => Some(other.to_string()),
        };
        let list = |column| {
            let items = text(column).unwrap_or_default();
            items.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect()
        };
        let mut mistake = None;
        let mut count = |column: &str| {
            let given = text(column)?;
            let parsed = given.parse::<f64>().ok().filter(|number| (0.0..=f64::from(u32::MAX)).contains(number));
            if parsed.is_none() {
                mistake = Some(format!("{column} is {given:?}. Fix: give a positive number, or leave it empty"));
            }
            parsed.map(|number| number.ceil() as u32).filter(|&number| number > 0)
        };
        let [refresh_seconds, ttl_seconds, max_staleness_ms] =
            ["refresh_seconds", "ttl_seconds", "max_staleness_ms"].map(&mut count);
        let format = text("format").map_or(Format::Json, |given| {
            clap::ValueEnum::from_str(&given, true).unwrap_or_else(|_| {
                mistake = Some(format!("format is {given:?}. Fix: give json or hash, or leave it empty"));
                Format::Json
            })
        });
        let in_global = match text("in_global").map(|given| given.to_lowercase()).as_deref() {
            None | Some("true" | "t" | "yes" | "on" | "1") => true,
            Some("false" | "f" | "no" | "off" | "0") => false,
            Some(given) => {
                mistake = Some(format!("in_global is {given:?}. Fix: give true or false, or leave it empty"));
                false
            }
        };
        let table = text("table_name").unwrap_or_default();
        Self {
            row: text("id").unwrap_or_default(),
            name: text("cache_name").unwrap_or_else(|| table.clone()),
            query: text("query_source"),
            key_columns: list("key_columns"),
            lookups: list("lookups"),
            sorted_by: list("sorted_by"),
            invalidates: list("invalidates"),
            alias: text("alias"),
            in_global: in_global && format == Format::Json && ttl_seconds.is_none(),
            table,
            format,
            ttl_seconds,
            max_staleness_ms,
            refresh_seconds,
            mistake,
        }
    }
}

/// The name among `known` that a mistyped one most likely means, as a question.
pub fn did_you_mean<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let likeness =
        |name: &str| strsim::normalized_damerau_levenshtein(&name.to_lowercase(), &typed.trim().to_lowercase());
    let best = known.into_iter().map(|name| (likeness(name), name)).max_by(|one, other| one.0.total_cmp(&other.0));
    best.filter(|(likeness, _)| *likeness >= 0.5).map(|(_, name)| format!("did you mean {name:?}?"))
}

pub fn unknown_cache<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    let fix = did_you_mean(typed, known).unwrap_or_else(|| "`walcache status` lists them".into());
    Error::cache(format_args!("no cache is named {:?}", typed.trim())).fix(fix)
}

/// The cache names in use. No two may share a key, so none is a dotted prefix of another.
#[derive(Default)]
pub struct Names(BTreeSet<String>);

impl Names {
    /// The name in use whose keys `name` would share.
    pub fn clash(&self, name: &str) -> Option<&str> {
        let stem = format!("{name}.");
        let ends = name.match_indices('.').map(|(at, _)| at).chain([name.len()]);
        let shorter = ends.filter_map(|end| self.0.get(&name[..end]));
        let longer = self.0.range::<str, _>((Bound::Included(stem.as_str()), Bound::Unbounded)).take(1);
        shorter.chain(longer.filter(|other| other.starts_with(&stem))).next().map(String::as_str)
    }

    /// Splits `rows`, of which the first is the registry's own, into those that get their name and those that do not.
    /// `holders` has the row that held each name before: in a clash the cache that is already running wins.
    pub fn assign<'a>(
        rows: &'a [Registration],
        holders: &HashMap<String, String>,
    ) -> (Vec<&'a Registration>, Vec<(&'a Registration, String)>) {
        let mut rows: Vec<_> = rows.iter().enumerate().collect();
        rows.sort_by_key(|(position, row)| *position > 0 && holders.get(&row.name) != Some(&row.row));
        let (mut names, mut accepted, mut refused) = (Self::default(), Vec::new(), Vec::new());
        for (_, row) in rows {
            match names.claim(&row.name) {
                Ok(()) => accepted.push(row),
                Err(error) => refused.push((row, error)),
            }
        }
        (accepted, refused)
    }

    /// Takes `name`, or says why it cannot be had.
    pub fn claim(&mut self, name: &str) -> Result<(), String> {
        let problem = match self.clash(name) {
            _ if name.is_empty() => return Err("table_name is empty. Fix: name a table or a view".into()),
            _ if name.len() > 255 => "the name is longer than 255 bytes".to_owned(),
            _ if name == "sync.force" => "its events would go to the channel that starts full syncs".to_owned(),
            Some(other) if other == name => format!("the name {name:?} is taken"),
            Some(other) => format!("the keys of {name:?} would mix with those of {other:?}: one is a dotted prefix"),
            None => {
                self.0.insert(name.to_owned());
                return Ok(());
            }
        };
        Err(format!("{problem}. Fix: give this row another cache_name"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(row: &Value) -> Registration {
        Registration::from_row(row.as_object().unwrap())
    }

    #[test]
    fn text_is_trimmed_and_blank_is_unset() {
        let typed = json!({"id": 1, "table_name": " machine\n", "cache_name": " ", "query_source": "",
            "key_columns": " a , b,", "in_global": " FALSE ", "refresh_seconds": "5", "sync_state": "live"});
        let clean = json!({"id": 1, "table_name": "machine", "key_columns": ["a", "b"], "in_global": false,
            "refresh_seconds": 5});
        assert_eq!(read(&typed), read(&clean));
        assert_eq!((read(&typed).name.as_str(), read(&typed).refresh_seconds), ("machine", Some(5)));
        assert!(read(&json!({"refresh_seconds": -1})).mistake.unwrap().contains("refresh_seconds"));
    }

    #[test]
    fn names_that_share_keys_clash() {
        let mut names = Names::default();
        for name in ["a.b", "a-b", "ab", "a.c.d", "a.bc"] {
            names.claim(name).unwrap();
        }
        for name in ["a", "a.b", "a.b.c", "a.c", "", "sync.force"] {
            assert!(names.claim(name).is_err(), "{name}");
        }
    }
}
