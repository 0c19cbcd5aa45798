//! What the user sets, and the checked form that the rest of the program reads.

mod listen;
mod names;
pub(crate) mod stray;
mod typed;

use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::{BoolishValueParser, EnumValueParser};
use pgwire_replication::Lsn;
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use self::listen::Listen;
use self::typed::means_off;
pub(crate) use self::typed::{Typed, clean};
use crate::error::{Error, Result};
use crate::json::Style;
use crate::postgres::Target;
use crate::store::{Address, Events, Keys};

const LOCAL_REDIS: &str = "redis://127.0.0.1:6379";
const REGISTRY: &str = "public.kv_cache_table";
const GLOBAL_KEY: &str = "global:config";
/// Less is surely a size without its unit, and would cost the slot, and a full sync, again and again.
const MIN_RETAINED_WAL: u64 = 64_000;
/// Less leaves no room for rows beside the checkpoint and the caches' records.
const EXEC_SIZES: RangeInclusive<u64> = 16_000..=1 << 30;
const QUERY_LOADS: RangeInclusive<f64> = 0.001..=1000.0;

/// The settings of one pipeline. Each is a flag and an environment variable.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Settings", mut_args = unless_variable_is_blank)]
#[non_exhaustive]
pub struct Settings {
    /// Postgres, as a libpq URL; the PG* variables fill what it omits
    #[arg(long, global = true, env = "DATABASE_URL", hide_env_values = true, value_name = "URL")]
    pub database_url: Option<String>,
    /// A physical standby for caches' queries, as a libpq URL
    #[arg(long, global = true, env = "WALCACHE_READ_URL", hide_env_values = true, value_name = "URL")]
    pub read_url: Option<String>,
    /// Redis, as redis://, rediss://, redis+unix:// or redis+sentinel://; or any node of a cluster
    #[arg(long, global = true, env = "REDIS_URL", hide_env_values = true, value_name = "URL")]
    #[arg(default_value = LOCAL_REDIS)]
    pub redis_url: String,
    /// Put before every key but the global one, with a colon
    #[arg(long, global = true, env = "CACHE_PREFIX")]
    pub prefix: Option<String>,
    /// The replication slot [default: walcache_DATABASE, or walcache_DATABASE_PREFIX]
    #[arg(long, global = true, env = "WALCACHE_SLOT", value_name = "NAME")]
    pub slot: Option<String>,
    /// The publication [default: the slot's name]
    #[arg(long, global = true, env = "WALCACHE_PUBLICATION", value_name = "NAME")]
    pub publication: Option<String>,
    /// The table that lists the caches
    #[arg(long, global = true, env = "WALCACHE_REGISTRY", value_name = "TABLE")]
    #[arg(default_value = REGISTRY)]
    pub registry: String,
    /// The key that holds all caches as one JSON document, or "off"
    #[arg(long, global = true, env = "WALCACHE_GLOBAL_KEY", value_name = "KEY", default_value = GLOBAL_KEY)]
    pub global_key: String,
    /// Take the prefix, the publication, the registry and the global key as they are, even if they look like slips
    #[arg(long, global = true, env = "WALCACHE_LITERAL_NAMES", value_parser = Typed(BoolishValueParser::new()))]
    pub literal_names: bool,
    /// Where change events go
    #[arg(long, global = true, env = "WALCACHE_EVENTS", ignore_case = true, default_value = "pubsub")]
    #[arg(value_parser = Typed(EnumValueParser::<Events>::new()))]
    pub events: Events,
    /// "node" writes bigint, numeric and timestamptz as node-postgres gives them
    #[arg(long, global = true, env = "WALCACHE_JSON_STYLE", ignore_case = true, default_value = "postgres")]
    #[arg(value_parser = Typed(EnumValueParser::<Style>::new()))]
    pub json_style: Style,
    /// Where to serve the status page, metrics and health checks, or "off" [default: 127.0.0.1:9736]
    #[arg(long, global = true, env = "WALCACHE_HTTP", value_name = "ADDRESS")]
    pub http: Option<String>,
    /// Past this much unconfirmed WAL, give up the slot's backlog and sync later
    #[arg(long, global = true, env = "WALCACHE_MAX_RETAINED_WAL", value_name = "SIZE", default_value = "10GB")]
    #[arg(value_parser = Typed(size))]
    pub max_retained_wal: u64,
    /// Leave a session in Postgres that guards the disk and your writes while no walcache runs
    #[arg(long, global = true, env = "WALCACHE_WATCHDOG", value_name = "on|off", default_value = "on")]
    #[arg(action = clap::ArgAction::Set, hide_possible_values = true, value_parser = Typed(BoolishValueParser::new()))]
    pub watchdog: bool,
    /// The most that one EXEC holds; a larger transaction is applied in pieces
    #[arg(long, global = true, env = "WALCACHE_MAX_EXEC_SIZE", value_name = "SIZE", default_value = "8MiB")]
    #[arg(value_parser = Typed(size))]
    pub max_exec_size: u64,
    /// The share of one Postgres core that re-reads, refreshes and audits may use together, or "off"
    #[arg(long, global = true, env = "WALCACHE_MAX_QUERY_LOAD", value_name = "CORES", default_value = "0.5")]
    #[arg(value_parser = Typed(|text: &str| unless_off(text).map(cores).transpose()))]
    pub max_query_load: std::option::Option<f64>,
    /// Time between routine full syncs of each cache, or "off"
    #[arg(long, global = true, env = "WALCACHE_AUDIT_INTERVAL", value_name = "TIME", default_value = "1h")]
    #[arg(value_parser = Typed(|text: &str| unless_off(text).map(duration).transpose()))]
    // Spelled in full so that clap hands "off" to the parser and does not take the flag for optional.
    pub audit_interval: std::option::Option<Duration>,
    /// How long a cache's query may run without giving a row
    #[arg(long, global = true, env = "WALCACHE_QUERY_TIMEOUT", value_name = "TIME", default_value = "30s")]
    #[arg(value_parser = Typed(duration))]
    pub query_timeout: Duration,
    /// The slot ends with its connection, so that even a killed process leaves none. Each reconnection syncs all.
    #[arg(skip)]
    pub(crate) temporary_slot: bool,
}

/// A blank variable, as a compose file or a unit leaves one, counts as unset.
pub(crate) fn unless_variable_is_blank(arg: clap::Arg) -> clap::Arg {
    let value = arg.get_env().and_then(|name| std::env::var(name).ok());
    let read = if names::is_name(arg.get_id().as_str()) { str::trim } else { clean };
    if value.is_some_and(|value| read(&value).is_empty()) { arg.env(None) } else { arg }
}

impl Settings {
    /// The defaults of `walcache run` for this database, except that [`http`](Self::http) is off.
    ///
    /// walcache's environment variables are not read. The `PG*` variables still fill what the URL omits.
    pub fn new(database_url: impl Into<String>) -> Self {
        use clap::{Args, FromArgMatches};
        let flags = Self::augment_args(clap::Command::new("walcache")).mut_args(|flag| flag.env(None));
        let defaults = flags.try_get_matches_from(["walcache"]).and_then(|matches| Self::from_arg_matches(&matches));
        let defaults = defaults.expect("every setting has a valid default");
        Self { database_url: Some(database_url.into()), http: Some("off".into()), ..defaults }
    }
}

fn size(text: &str) -> Result<u64, &'static str> {
    // The crate's own message quotes the text, which may be a misplaced URL.
    text.parse::<ByteSize>().map(|size| size.0).map_err(|_| "give a size such as 10GB or 8MiB")
}

/// A share of one core, such as `0.5` or `50%`.
fn cores(text: &str) -> Result<f64, &'static str> {
    let (number, unit) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent.trim_end(), 0.01));
    number.parse().map(|number: f64| number * unit).map_err(|_| "give a number such as 0.5, or off")
}

/// A time such as `90s` or `1h 30m`. A bare number is seconds.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let parsed = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(&text));
    in_range(parsed.map_err(|error| error.to_string())?)
}

/// Postgres counts a timeout in milliseconds, in 31 bits.
fn in_range(time: Duration) -> Result<Duration, String> {
    let range = Duration::from_millis(1)..=Duration::from_secs(20 * 86_400);
    if range.contains(&time) { Ok(time) } else { Err("give a time between 1ms and 20 days".into()) }
}

/// Not `Lsn`'s own parser, which takes a half of more than 32 bits for another position.
pub(crate) fn lsn(text: &str) -> Result<Lsn, String> {
    let halves =
        text.trim().split_once('/').map(|(high, low)| (u32::from_str_radix(high, 16), u32::from_str_radix(low, 16)));
    match halves {
        Some((Ok(high), Ok(low))) => Ok(Lsn(u64::from(high) << 32 | u64::from(low))),
        _ => Err("give a position as pg_current_wal_insert_lsn() does, such as 0/16B3748".into()),
    }
}

fn unless_off(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.eq_ignore_ascii_case("off"))
}

fn unless_blank(text: Option<&str>) -> Option<&str> {
    text.map(str::trim).filter(|text| !text.is_empty())
}

fn cleaned(text: Option<&str>) -> Option<&str> {
    unless_blank(text.map(clean))
}

/// The settings, checked and with their defaults filled in.
pub(crate) struct Config {
    pub postgres: Target,
    /// The physical standby that `--read-url` names.
    pub replica: Option<Target>,
    pub redis: Address,
    pub keys: Keys,
    pub slot: String,
    pub publication: String,
    pub registry: String,
    pub events: Events,
    pub style: Style,
    pub http: Option<Listen>,
    pub max_retained_wal: u64,
    pub watchdog: bool,
    pub max_exec_size: usize,
    pub max_query_load: Option<f64>,
    pub audit_interval: Option<Duration>,
    pub query_timeout: Duration,
    pub temporary_slot: bool,
}

impl Config {
    pub fn new(settings: &Settings) -> Result<Self> {
        let url = cleaned(settings.database_url.as_deref());
        let is_blank = |name| cleaned(std::env::var(name).ok().as_deref()).is_none();
        if url.is_none() && is_blank("PGHOST") && is_blank("PGDATABASE") {
            return Err(Error::session("no database is named")
                .fix("set DATABASE_URL or --database-url, such as postgres://user@host/database"));
        }
        if settings.max_retained_wal < MIN_RETAINED_WAL {
            let size = ByteSize(settings.max_retained_wal);
            return Err(Error::session(format_args!("with --max-retained-wal at {size}, the slot would never last"))
                .fix("give a size with its unit, such as 10GB, of at least 64kB"));
        }
        if !EXEC_SIZES.contains(&settings.max_exec_size) {
            return Err(Error::session(format_args!("--max-exec-size is {}", ByteSize(settings.max_exec_size)))
                .fix("give a size with its unit, such as 8MiB, from 16kB to 1GiB"));
        }
        if let Some(load) = settings.max_query_load.filter(|load| !QUERY_LOADS.contains(load)) {
            return Err(Error::session(format_args!("--max-query-load is {load}"))
                .fix("give a share of one core, such as 0.5, from 0.001 to 1000; or off"));
        }
        if !settings.literal_names {
            names::refuse_slips(settings)?;
        }
        // A program that embeds walcache sets these without the parser.
        let checked =
            |name, time| in_range(time).map_err(|fix| Error::session(format_args!("{name} is out of range")).fix(fix));
        let postgres = Target::parse(url.unwrap_or_default())?;
        let mut redis = Address::parse(cleaned(Some(&settings.redis_url)).unwrap_or(LOCAL_REDIS))?;
        let prefix = unless_blank(settings.prefix.as_deref()).unwrap_or_default();
        let slot = match cleaned(settings.slot.as_deref()).map(str::to_lowercase) {
            Some(name) if name != slot_name(&name) => {
                return Err(Error::session(format_args!("{} is no valid slot name", stray::quoted(&name)))
                    .fix("give --slot at most 63 letters, digits and underscores"));
            }
            Some(name) => name,
            None if prefix.is_empty() => slot_name(&format!("walcache_{}", postgres.database())),
            None => slot_name(&format!("walcache_{}_{prefix}", postgres.database())),
        };
        let global_key = unless_off(unless_blank(Some(&settings.global_key)).unwrap_or(GLOBAL_KEY));
        let keys = Keys::new(prefix, global_key, redis.database())?;
        (redis.state_key, redis.global_key) = (keys.state(), keys.global.clone());
        Ok(Self {
            keys,
            publication: unless_blank(settings.publication.as_deref()).unwrap_or(&slot).to_owned(),
            registry: unless_blank(Some(&settings.registry)).unwrap_or(REGISTRY).to_owned(),
            events: settings.events,
            style: settings.json_style,
            http: match cleaned(settings.http.as_deref()) {
                Some(text) if means_off(text) => None,
                Some(text) => Some(Listen::parse(text)?),
                None => Some(Listen::DEFAULT),
            },
            max_retained_wal: settings.max_retained_wal,
            watchdog: settings.watchdog,
            max_exec_size: settings.max_exec_size as usize,
            max_query_load: settings.max_query_load,
            replica: cleaned(settings.read_url.as_deref())
                .map(|url| Target::parse(url).map_err(|error| error.context("in --read-url")))
                .transpose()?,
            audit_interval: settings.audit_interval.map(|time| checked("audit_interval", time)).transpose()?,
            query_timeout: checked("query_timeout", settings.query_timeout)?,
            temporary_slot: settings.temporary_slot,
            postgres,
            redis,
            slot,
        })
    }
}

/// Makes `name` a valid slot name. One that is too long ends in a hash, so that long names stay apart.
fn slot_name(name: &str) -> String {
    let mut valid: String =
        name.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' }).collect();
    if valid.len() > 63 {
        valid.truncate(54);
        valid += &format!("_{:08x}", xxh3_64(name.as_bytes()) as u32);
    }
    valid
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slot_names_are_valid_and_stay_apart() {
        assert_eq!(slot_name("walcache_My-App_{dev}"), "walcache_my_app__dev_");
        let long = |end| slot_name(&format!("walcache_{}_{end}", "d".repeat(60)));
        assert_eq!(long("a").len(), 63);
        assert_ne!(long("a"), long("b"));
    }

    #[test]
    fn times_are_read_as_users_type_them() {
        assert_eq!(duration(" 1H "), Ok(Duration::from_secs(3600)));
        assert_eq!(duration("90"), Ok(Duration::from_secs(90)));
        assert!(duration("0s").is_err() && duration("soon").is_err() && duration("99999999999y").is_err());
    }
}
