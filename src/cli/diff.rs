//! `walcache diff`

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Verdict, listing, say};
use crate::error::{Error, Result};
use crate::json;
use crate::settings::Config;
use crate::store::{CacheId, Reader, Space};

/// It stops collecting differences here.
const MAX_LISTED: usize = 100_000;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A cache's name
    #[arg(value_parser = super::name)]
    a: String,
    /// Another cache's name
    #[arg(value_parser = super::name)]
    b: String,
}

/// For each id that differs, its JSON in either cache.
type Pairs = BTreeMap<Vec<u8>, [Option<Vec<u8>>; 2]>;

pub(super) async fn run(config: &Config, args: &Args) -> Result<Verdict> {
    let reader = Reader::connect(&config.redis, &config.keys).await?;
    let state = reader.state().await?;
    let space = |name: &str| {
        let id = CacheId::Named(name.into());
        let record = state
            .records
            .get(&id)
            .ok_or_else(|| Error::unknown_cache(name, state.records.keys().filter_map(CacheId::name)));
        record.map(|record| config.keys.stored_space(id.clone(), record))
    };
    let (a, b) = (args.a.trim(), args.b.trim());
    let spaces = [space(a)?, space(b)?];
    let mut pairs = Pairs::new();
    for space in &spaces {
        let mut ids = reader.ids(space);
        while let Some(page) = ids.next().await?.filter(|_| pairs.len() < MAX_LISTED) {
            pairs.extend(differing(&reader, [&spaces[0], &spaces[1]], page).await?);
        }
    }
    let is_truncated = pairs.len() >= MAX_LISTED;
    // The two caches need not take a change in the same instant. A difference counts if it stays as it is.
    for _ in 0..if pairs.is_empty() { 0 } else { 3 } {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let again = differing(&reader, [&spaces[0], &spaces[1]], pairs.keys().cloned().collect()).await?;
        pairs.retain(|id, before| again.get(id) == Some(before));
    }

    let counts = reader.counts(&spaces).await?;
    let (a, b) = (a.escape_debug(), b.escape_debug());
    say(format_args!("{a}: {} rows\n{b}: {} rows", counts[0], counts[1]));
    let mut kinds: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (id, pair) in &pairs {
        let kind = match pair {
            [Some(one), Some(other)] => format!("with other values ({})", differing_columns(one, other).join(", ")),
            [Some(_), None] => format!("only in {a}"),
            _ => format!("only in {b}"),
        };
        kinds.entry(kind).or_default().push(String::from_utf8_lossy(id).into_owned());
    }
    kinds.iter().take(20).for_each(|(kind, ids)| say(listing(kind, ids)));
    if is_truncated {
        say("It stopped collecting differences; there may be more.");
    } else if pairs.is_empty() {
        say("The two are equal.");
    }
    Ok(Verdict::fine_if(pairs.is_empty() && !is_truncated))
}

async fn differing(reader: &Reader, [a, b]: [&Space; 2], ids: Vec<Vec<u8>>) -> Result<Pairs> {
    let (ones, others) = tokio::try_join!(reader.rows(a, &ids), reader.rows(b, &ids))?;
    let differs = |(_, pair): &(_, [Option<Vec<u8>>; 2])| match pair {
        [Some(one), Some(other)] => one != other && !differing_columns(one, other).is_empty(),
        [one, other] => one != other,
    };
    Ok(ids.into_iter().zip(ones.into_iter().zip(others).map(Into::into)).filter(differs).collect())
}

/// The order of the columns does not count.
fn differing_columns(one: &[u8], other: &[u8]) -> Vec<String> {
    let columns = |row| json::members(row).unwrap_or_default().into_iter().collect::<BTreeMap<_, _>>();
    let (one, other) = (columns(one), columns(other));
    let names = one.keys().chain(other.keys().filter(|name| !one.contains_key(*name)));
    names.filter(|name| one.get(*name) != other.get(*name)).map(|name| name.escape_debug().to_string()).collect()
}
