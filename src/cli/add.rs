//! `walcache add`

use std::collections::BTreeSet;
use std::sync::Arc;

use clap::ArgAction;
use postgres_protocol::escape::escape_identifier;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::database::Database;
use super::review::{Review, Sound, until_undisturbed};
use super::{Verdict, positive, say};
use crate::definitions::{self, Definition, Entry, QUERY, TABLE};
use crate::error::{Error, Result};
use crate::plan::catalog::Table;
use crate::plan::{PublishedRule, Registration, did_you_mean, pasted, text};
use crate::postgres::inspect;
use crate::postgres::pool::{Pool, Worker};
use crate::postgres::published::{self, Statuses};
use crate::postgres::registry::Edits;
use crate::settings::Config;
use crate::store::State;

const PUBLISHED: &str = PublishedRule::CONDITION;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A table or view, such as machine or sales.orders
    #[arg(value_parser = super::name)]
    table: String,
    /// Cache only the rows that meet this condition, which replaces the rule status = 'published'
    #[arg(long = "where", value_name = "SQL", allow_hyphen_values = true)]
    condition: Option<String>,
    /// Cache only these columns and the key; the rule status = 'published' stays
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    columns: Vec<String>,
    #[command(flatten)]
    row: Row,
}

/// The flags that each fill a column of the registry, which the field is named for.
#[derive(clap::Args, Serialize)]
struct Row {
    /// The cache's name, which its keys carry [default: the table's]
    #[arg(long = "name", value_name = "NAME")]
    cache_name: Option<String>,
    /// Cache the result of this SELECT
    // A query may open with a comment.
    #[arg(long = "query", value_name = "SQL", allow_hyphen_values = true, conflicts_with_all = ["condition", "columns"])]
    query_source: Option<String>,
    /// The columns that form the id [default: id, or the primary key]
    #[arg(long, value_name = "COLUMNS")]
    key_columns: Option<String>,
    /// Name each row's key like this, such as product:{id} [default: config.<name>.<id>]
    #[arg(long, value_name = "TEMPLATE")]
    key_template: Option<String>,
    /// Hold all rows, or on_demand only those that clients ask for [default: all]
    #[arg(long)]
    fill: Option<String>,
    /// Keep the cache out of global:config
    #[arg(long = "no-global", action = ArgAction::SetFalse)]
    in_global: bool,
    /// Also run a full sync this often
    #[arg(long, value_name = "SECONDS", value_parser = positive)]
    refresh_seconds: Option<u32>,
    /// Keep this much time between two runs of the whole query
    #[arg(long, value_name = "SECONDS", value_parser = positive)]
    min_refresh_seconds: Option<u32>,
    /// Keep a set of ids for each value of these columns
    #[arg(long, value_name = "COLUMNS")]
    lookups: Option<String>,
    /// Keep a sorted set of ids for each of these columns
    #[arg(long, value_name = "COLUMNS")]
    sorted_by: Option<String>,
    /// Store each row as json or as a hash [default: json]
    #[arg(long)]
    format: Option<String>,
    /// Delete these keys of yours when a row changes, such as quote:{id}
    #[arg(long, value_name = "TEMPLATES")]
    invalidates: Option<String>,
    /// Let row keys expire unless a healthy walcache renews them
    #[arg(long, value_name = "SECONDS", value_parser = positive)]
    ttl_seconds: Option<u32>,
    /// How stale the cache may be while its freshness key exists [default: 5000, or what its timer needs]
    #[arg(long, value_name = "MS", value_parser = positive)]
    max_staleness_ms: Option<u32>,
    /// A name that points at the last filled cache that has it
    #[arg(long, value_name = "NAME")]
    alias: Option<String>,
}

impl Row {
    /// Only the columns that were given, since a registry need not have the others.
    fn given(&self) -> Map<String, Value> {
        let Value::Object(all) = json!(self) else { return Map::new() };
        let given = all.into_iter().filter_map(|(column, value)| match value {
            Value::Null | Value::Bool(true) => None,
            Value::String(text) => (!text.trim().is_empty()).then(|| (column, text.trim().into())),
            value => Some((column, value)),
        });
        given.collect()
    }
}

pub(super) async fn run(config: &Arc<Config>, args: &Args) -> Result<Verdict> {
    let pool = Pool::for_command(config.clone());
    let worker = pool.lease().await?;
    let table = inspect::table(&worker, args.table.trim()).await?;
    let mut row = args.row.given();
    row.insert(TABLE.into(), table.label().into());
    let typed_condition = args.condition.as_deref().map(pasted::clean);
    let (asked, condition) = (Registration::from_row(&row), typed_condition.as_deref().and_then(condition));
    let rule = PublishedRule::of(&table).filter(|_| asked.query.is_none());
    let has_rule = rule.is_some();
    if let Some(rule) = rule.filter(|_| condition.is_none()) {
        check_published_rule(&worker, &rule).await?;
    }
    let columns = select_list(&table, &args.columns, &asked.key_columns)?;
    if columns.is_some() || condition.is_some() {
        let filter = condition.or(has_rule.then_some(PUBLISHED)).map(|sql| format!(" WHERE {sql}")).unwrap_or_default();
        let query = format!("SELECT {} FROM {}{filter}", columns.as_deref().unwrap_or("*"), table.sql_name());
        row.insert(QUERY.into(), query.into());
    }
    worker.finish(Ok(())).await?;

    let sound = until_undisturbed(async || register(config, &row).await).await?;
    let Sound { registration, plan, unpublished } = &sound;
    say(format_args!("Added the cache {}, in {} mode:", registration.name.escape_debug(), plan.mode.name()));
    plan.query.lines().for_each(|line| say(format_args!("  {line}")));
    if has_rule && condition.is_some_and(|sql| !text::words(sql).iter().any(|word| word == "status")) {
        say(format_args!("--where replaces the rule {PUBLISHED}, so rows of any status are cached."));
    }
    if has_rule && condition.is_none() {
        say(format_args!("Only rows with {PUBLISHED} are cached; --where true would take them all."));
    }
    sound.remarks().for_each(say);
    unpublished.iter().for_each(|problem| say(format_args!("It cannot be filled yet: {problem}")));
    if unpublished.is_empty() {
        say("`walcache run` fills it, with no restart; `walcache wait` returns when that is done.");
    }
    Ok(Verdict::fine_if(unpublished.is_empty()))
}

/// Inserts `row`, unless the daemon would refuse it beside the caches that there are.
async fn register(config: &Arc<Config>, row: &definitions::Row) -> Result<Sound> {
    let (database, state) = (Database::open_for_edit(config).await?, State::default());
    let (others, new) = (definitions::compare(&[], &database.registry.stored), Entry::added(Definition::from_row(row)));
    let how_to_rename = "choose another with --name; to edit a cache, use `walcache export` and `walcache apply`";
    let review = Review { database: &database, layout: &database.layout().await?, state: &state, how_to_rename };
    let mut verdicts = review.judge(&Vec::from_iter(others.iter().chain([&new])), Entry::is_listed).await?;
    let sound = verdicts.pop().transpose()?.flatten().ok_or_else(|| Error::cache("the cache was not checked"))?;
    database.write(&Edits { insert: vec![row.clone()], ..Edits::default() }).await?;
    Ok(sound)
}

/// The condition in what was typed, which may have its keyword.
fn condition(typed: &str) -> Option<&str> {
    let typed = typed.trim();
    let after_keyword = typed.split_once(char::is_whitespace).filter(|(word, _)| word.eq_ignore_ascii_case("where"));
    Some(after_keyword.map_or(typed, |(_, rest)| rest.trim())).filter(|sql| !sql.is_empty())
}

/// The columns that were typed, after any of the key that they leave out. `None` if none were.
fn select_list(table: &Table, typed: &[String], key_columns: &[String]) -> Result<Option<String>> {
    let find = |typed: &String| {
        let (names, typed) = (|| table.columns.iter().map(|column| column.name.as_str()), typed.trim());
        let (bare, lower) = (typed.trim_matches('"'), typed.trim_matches('"').to_lowercase());
        let found = names().find(|&name| name == typed || name == bare);
        found.or_else(|| names().find(|name| name.to_lowercase() == lower)).ok_or_else(|| {
            let fix = did_you_mean(typed, names()).unwrap_or_else(|| "for an expression, use --query".into());
            Error::cache(format_args!("{} has no column {typed:?}", table.label())).fix(fix)
        })
    };
    let wanted = typed.iter().filter(|name| !name.trim().is_empty()).map(find).collect::<Result<Vec<_>>>()?;
    if wanted.is_empty() {
        return Ok(None);
    }
    let key = match table.column("id") {
        _ if !key_columns.is_empty() => key_columns,
        Some(id) => std::slice::from_ref(&id.name),
        None => table.primary_key().unwrap_or_default(),
    };
    let key = key.iter().map(find).collect::<Result<Vec<_>>>()?;
    let (left_out, mut seen) = (key.iter().filter(|name| !wanted.contains(name)), BTreeSet::new());
    let all = left_out.chain(&wanted).filter(|name| seen.insert(**name)).map(|name| escape_identifier(name));
    Ok(Some(all.collect::<Vec<_>>().join(", ")))
}

/// Refuses a table whose `status` column evidently means something else.
async fn check_published_rule(worker: &Worker, rule: &PublishedRule) -> Result<()> {
    if published::statuses_if_quick(worker, Some(rule)).await? != Statuses::Foreign {
        return Ok(());
    }
    Err(Error::cache(rule.refusal()).fix_instead(format_args!(
        "give --where true for all rows, --where with a condition of your own, or --where \"{PUBLISHED}\" to keep the rule"
    )))
}
