//! An application that reads Redis all through the faults, and holds walcache to its guarantees.

use std::collections::{BTreeMap, BTreeSet};

use redis::{Connection, RedisResult};
use serde_json::{Map, Value};

use super::load::{CACHES, MODELLED, UNWATCHED};

/// What a fault excuses until walcache has healed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    #[default]
    None,
    /// The stream has a gap, so caches are synced one by one and need not show the same commit.
    Gap,
    /// Redis itself lost or changed data.
    Loss,
}

/// Gives `global:config`, and each cache's index and row keys, as of one moment.
const READ: &str = "
    local caches = {}
    for _, cache in ipairs(ARGV) do
        local stem, rows = 'config.' .. cache .. '.', {}
        for _, key in ipairs(redis.call('KEYS', stem .. '*')) do
            if key ~= stem .. 'index' then
                table.insert(rows, key:sub(#stem + 1))
                table.insert(rows, redis.call('GET', key))
            end
        end
        table.insert(caches, {cache, redis.call('SMEMBERS', stem .. 'index'), rows})
    end
    return {redis.call('GET', 'global:config') or '', caches}";

type View = (String, Vec<(String, BTreeSet<String>, BTreeMap<String, String>)>);

#[derive(Default)]
pub struct Reader {
    harm: Harm,
    /// By cache and id: the last version seen, and whether the row has gone since.
    seen: BTreeMap<(String, String), (i64, bool)>,
    pub views_checked: usize,
    pub violation: Option<String>,
}

impl Reader {
    pub fn excuse(&mut self, harm: Harm) {
        self.harm = self.harm.max(harm);
    }

    pub fn on_healed(&mut self) {
        if std::mem::take(&mut self.harm) == Harm::Loss {
            self.seen.clear();
        }
    }

    pub fn look(&mut self, connection: &mut Connection) -> RedisResult<()> {
        if self.harm < Harm::Loss && self.violation.is_none() {
            let caches: Vec<_> =
                CACHES.iter().map(|cache| cache.0).filter(|name| ![UNWATCHED, MODELLED].contains(name)).collect();
            let view = redis::cmd("EVAL").arg(READ).arg(0).arg(caches).query(connection)?;
            self.violation = self.check(view).err();
            self.views_checked += 1;
        }
        Ok(())
    }

    fn check(&mut self, (global, caches): View) -> Result<(), String> {
        let parse = |text: &str| serde_json::from_str::<Value>(text).map_err(|error| format!("{error}: {text:.300}"));
        let (global, mut total) = (parse(&global)?, 0);
        for (cache, index, rows) in caches {
            if !index.iter().eq(rows.keys()) {
                return Err(format!("{cache} has the index {index:?} and the keys {:?}", rows.keys()));
            }
            let rows = rows.into_iter().map(|(id, row)| Ok((id, parse(&row)?)));
            let rows: Map<_, _> = rows.collect::<Result<_, String>>()?;
            if global[&cache].as_object() != Some(&rows) {
                let (entry, rows) = (global[&cache].to_string(), Value::from(rows).to_string());
                return Err(format!("{cache} is {entry:.1500} in global:config and {rows:.1500} in its keys"));
            }
            if matches!(&*cache, "checking" | "savings") {
                total += rows.values().filter_map(|row| row["balance"].as_i64()).sum::<i64>();
            }
            self.check_history(&cache, &rows)?;
        }
        if total != 0 && self.harm == Harm::None {
            return Err(format!("half a transaction: {} and {}", global["checking"], global["savings"]));
        }
        Ok(())
    }

    fn check_history(&mut self, cache: &str, rows: &Map<String, Value>) -> Result<(), String> {
        for (id, row) in rows {
            let version = row["version"].as_i64().ok_or_else(|| format!("{cache} {id} is {row}"))?;
            match self.seen.insert((cache.into(), id.clone()), (version, false)) {
                Some((last, _)) if last > version => return Err(format!("{cache} {id} fell from {last} to {version}")),
                // An account may well be among the richest again.
                Some((_, true)) if cache != "richest" => return Err(format!("{cache} {id} was deleted and is back")),
                _ => {}
            }
        }
        for ((_, id), (_, gone)) in self.seen.iter_mut().filter(|((name, _), _)| name == cache) {
            *gone = !rows.contains_key(id);
        }
        Ok(())
    }
}
