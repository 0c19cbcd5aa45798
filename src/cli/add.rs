//! `walcache add`

use std::collections::BTreeSet;
use std::sync::Arc;

use clap::{Arg, ArgAction, ArgMatches};
use postgres_protocol::escape::escape_identifier;
use serde_json::{Map, Value};
use tokio_postgres::SimpleQueryMessage;

use super::{Verdict, say};
use crate::error::{Error, Result, Scope};
use crate::plan::catalog::Table;
use crate::plan::{Registration, did_you_mean, text};
use crate::postgres::pool::{Pool, Worker};
use crate::postgres::publication::{self, Publication};
use crate::postgres::{checkup, inspect, promptly, registry};
use crate::settings::Config;

const PUBLISHED: &str = "status = 'published'";

#[derive(clap::Args)]
pub(super) struct Args {
    /// A table or view, such as machine or sales.orders
    #[arg(value_parser = super::name)]
    table: String,
    /// Cache only the rows that meet this condition, which replaces the rule status = 'published'
    #[arg(long = "where", value_name = "SQL", conflicts_with = "query", allow_hyphen_values = true)]
    condition: Option<String>,
    /// Cache only these columns and the key; the rule status = 'published' stays
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',', conflicts_with = "query")]
    columns: Vec<String>,
    #[command(flatten)]
    row: Row,
}

enum Takes {
    Text(&'static str),
    Number(&'static str),
    /// The flag sets its column to false.
    Nothing,
}

/// Each flag that fills a column of the registry: its name, the column, its value and its help.
#[rustfmt::skip]
const FLAGS: &[(&str, &str, Takes, &str)] = &[
    ("name", "cache_name", Takes::Text("NAME"), "The cache's name, which its keys carry [default: the table's]"),
    ("query", "query_source", Takes::Text("SQL"), "Cache the result of this SELECT"),
    ("key-columns", "key_columns", Takes::Text("COLUMNS"), "The columns that form the id [default: id, or the primary key]"),
    ("no-global", "in_global", Takes::Nothing, "Keep the cache out of global:config"),
    ("refresh-seconds", "refresh_seconds", Takes::Number("SECONDS"), "Also run a full sync this often"),
    ("lookups", "lookups", Takes::Text("COLUMNS"), "Keep a set of ids for each value of these columns"),
    ("sorted-by", "sorted_by", Takes::Text("COLUMNS"), "Keep a sorted set of ids for each of these columns"),
    ("format", "format", Takes::Text("FORMAT"), "Store each row as json or as a hash [default: json]"),
    ("invalidates", "invalidates", Takes::Text("TEMPLATES"), "Delete these keys of yours when a row changes, such as quote:{id}"),
    ("ttl-seconds", "ttl_seconds", Takes::Number("SECONDS"), "Let row keys expire unless a healthy walcache renews them"),
    ("max-staleness-ms", "max_staleness_ms", Takes::Number("MS"), "How stale the cache may be while its freshness key exists [default: 5000]"),
    ("alias", "alias", Takes::Text("NAME"), "A name that points at the last filled cache that has it"),
];

/// The columns that [`FLAGS`] fill.
struct Row(Map<String, Value>);

impl clap::Args for Row {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(FLAGS.iter().map(|(flag, _, takes, help)| {
            let arg = Arg::new(flag).long(flag).help(help);
            let positive = |text: &str| text.trim().parse::<std::num::NonZeroU32>().map(|number| number.get().into());
            match takes {
                // A query may open with a comment.
                Takes::Text(name) => arg
                    .value_name(name)
                    .allow_hyphen_values(*name == "SQL")
                    .value_parser(|text: &str| Ok::<Value, Error>(text.trim().into())),
                Takes::Number(name) => {
                    arg.value_name(name).value_parser(move |text: &str| -> Result<Value, _> { positive(text) })
                }
                Takes::Nothing => arg.action(ArgAction::SetTrue),
            }
        }))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Row {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = FLAGS.iter().filter_map(|(flag, column, takes, _)| {
            let value = match takes {
                Takes::Nothing => matches.get_flag(flag).then_some(Value::Bool(false)),
                _ => matches.get_one::<Value>(flag).filter(|value| *value != "").cloned(),
            };
            Some(((*column).to_owned(), value?))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| self.0.extend(given.0))
    }
}

pub(super) async fn run(config: &Arc<Config>, args: &Args) -> Result<Verdict> {
    let pool = Pool::for_command(config.clone());
    let worker = pool.lease().await?;
    let table = inspect::table(&worker, args.table.trim()).await?;
    let mut row = args.row.0.clone();
    row.extend([("table_name".into(), table.label().into()), ("status".into(), "published".into())]);
    let (asked, condition) = (Registration::from_row(&row), args.condition.as_deref().and_then(condition));
    let has_rule = table.column("status").is_some() && asked.query.is_none();
    if has_rule && condition.is_none() {
        check_published_rule(&worker, &table).await?;
    }
    let columns = select_list(&table, &args.columns, &asked.key_columns)?;
    if columns.is_some() || condition.is_some() {
        let filter = condition.or(has_rule.then_some(PUBLISHED)).map(|sql| format!(" WHERE {sql}")).unwrap_or_default();
        let query = format!("SELECT {} FROM {}{filter}", columns.as_deref().unwrap_or("*"), table.sql_name());
        row.insert("query_source".into(), query.into());
    }

    let registration = Registration::from_row(&row);
    let publication = publication::find(&worker, &config.publication).await?;
    let via_root = publication.as_ref().is_some_and(Publication::streams_via_root);
    let plan = inspect::inspect(&worker, config, &registration, via_root).await?.plan;
    checkup::may_run(&worker, config, &plan).await?;
    let unpublished = checkup::unpublished(&worker, config, publication.as_ref(), &plan).await?;
    registry::create_if_missing(&worker, config).await?;
    registry::insert(&worker, config, row).await?;

    say(format_args!("Added the cache {}, in {} mode:", registration.name.escape_debug(), plan.mode.name()));
    plan.query.lines().for_each(|line| say(format_args!("  {line}")));
    if has_rule && condition.is_some_and(|sql| !text::words(sql).iter().any(|word| word == "status")) {
        say(format_args!("--where replaces the rule {PUBLISHED}, so rows of any status are cached."));
    }
    unpublished.iter().for_each(|problem| say(format_args!("It cannot be filled yet: {problem}")));
    if unpublished.is_empty() {
        say("`walcache run` fills it, with no restart; `walcache wait` returns when that is done.");
    }
    Ok(Verdict::Fine)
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
async fn check_published_rule(worker: &Worker, table: &Table) -> Result<()> {
    let (sql_name, label) = (table.sql_name(), table.label());
    let sql = format!(
        "SET LOCAL statement_timeout = '5s';
         SELECT WHERE EXISTS (SELECT FROM {sql_name}) AND NOT EXISTS (SELECT FROM {sql_name} WHERE {PUBLISHED})"
    );
    let caches_nothing = match promptly(worker.simple_query(&sql)).await {
        Ok(messages) => messages.iter().any(|message| matches!(message, SimpleQueryMessage::Row(_))),
        Err(error) if error.scope == Scope::Session => return Err(error),
        // The column's type has no such value. Otherwise the table is too large to tell, or a later check says more.
        Err(error) => error.scope == Scope::Row || error.is("42883"),
    };
    if !caches_nothing {
        return Ok(());
    }
    Err(Error::cache(format_args!("the default rule {PUBLISHED} would leave out every row of {label}")).fix(format_args!(
        "give --where true for all rows, --where with a condition of your own, or --where \"{PUBLISHED}\" to keep the rule"
    )))
}
