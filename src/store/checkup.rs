//! Finds out, changing nothing, whether Redis would let walcache do its work.

use redis::cmd;

use super::connection::address::Address;
use super::connection::link::Link;
use super::keys::{Keys, starting_with};
use super::reader::Reader;
use super::writer::damage::Damage;
use crate::error::{Error, Result};
use crate::finding::Finding;

/// Every command that walcache needs, with how many arguments make it well-formed. `|` marks a subcommand.
#[rustfmt::skip]
const COMMANDS: &[(&str, usize)] = &[
    ("get", 1), ("mget", 1), ("set", 2), ("mset", 2), ("append", 2), ("setrange", 3), ("strlen", 1),
    ("hget", 2), ("hmget", 2), ("hgetall", 1), ("hset", 3), ("hdel", 2), ("hlen", 1), ("hscan", 2), ("hstrlen", 2),
    ("sadd", 2), ("srem", 2), ("scard", 1), ("sismember", 2), ("smismember", 2), ("srandmember", 1), ("sscan", 2),
    ("zadd", 3), ("zrem", 2), ("zscan", 2), ("zscore", 2), ("xadd", 4),
    ("exists", 1), ("type", 1), ("scan", 1), ("unlink", 1), ("pexpire", 2), ("pttl", 1), ("persist", 1),
    ("publish", 2), ("subscribe", 1), ("pubsub|channels", 0), ("pubsub|numsub", 0),
    ("watch", 1), ("unwatch", 0), ("ping", 0), ("time", 0), ("info", 0),
];

const ON_A_CLUSTER: &[(&str, usize)] = &[("asking", 0), ("client|setname", 1), ("client|list", 0), ("client|kill", 1)];

/// What comes after the prefix in the keys that walcache writes. The first two are channels too.
const NAMESPACES: [&str; 5] = ["config.", "walcache:", "lookup.", "sorted.", "alias."];

pub(crate) async fn check(address: &Address, keys: &Keys, found: &mut Vec<Finding>) -> Result<()> {
    let reader = Reader::connect(address, keys).await?;
    let info = reader.info("default").await?;
    let text = |field| info.get::<String>(field).unwrap_or_default();
    let name = info
        .get("valkey_version")
        .map_or(format!("Redis {}", text("redis_version")), |v: String| format!("Valkey {v}"));
    found.push(Finding::fine(format_args!("{} answers at {address}", name.trim())));
    if text("redis_version").starts_with("6.0.") {
        found.push(Finding::problem("Redis is older than 6.2", "upgrade the server"));
    }
    if text("role") == "slave" {
        found.push(Finding::problem("this Redis is a replica", "point REDIS_URL at its primary"));
    }
    if !reader.is_atomic() {
        found.push(Finding::advice(
            "the keys are spread over the cluster, so a transaction is not atomic across them",
            "if readers need that, put a hash tag in the prefix, as in CACHE_PREFIX={dev}",
        ));
    }
    let (limit, policy) = (info.get::<u64>("maxmemory").unwrap_or(0), text("maxmemory_policy"));
    if limit > 0 && policy.starts_with("allkeys") {
        found.push(Finding::advice(
            format_args!("under maxmemory-policy {policy} Redis may evict cached rows, which then take a full sync"),
            "CONFIG SET maxmemory-policy noeviction",
        ));
    }
    if limit > 0 && info.get("used_memory").is_some_and(|used: u64| used > limit / 10 * 9) {
        found.push(Finding::advice("Redis uses over 90% of maxmemory", "raise maxmemory, or cache less"));
    }
    found.push(match denied(&reader.link, keys).await? {
        rules if rules.is_empty() => {
            Finding::fine("the user may use every command, key and channel that walcache needs")
        }
        rules => Finding::problem(
            "the ACL denies what walcache needs",
            format_args!("ACL SETUSER {} {}", address.user(), rules.join(" ")),
        ),
    });
    found.push(match Damage::track(&address.connect(drop).await?, keys).await? {
        true => Finding::fine("client tracking reports what others write to walcache's keys"),
        false => Finding::advice(
            "without client tracking, only the audit repairs what others write to walcache's keys",
            format_args!("ACL SETUSER {} +client|tracking, or shorten --audit-interval", address.user()),
        ),
    });
    Ok(())
}

/// The ACL rules that the user lacks. It uses up `link`.
///
/// Redis checks a command when it is queued. So each is sent inside a `MULTI` that is never executed.
async fn denied(link: &Link, keys: &Keys) -> Result<Vec<String>> {
    let commands = COMMANDS.iter().chain(if link.cluster.is_some() { ON_A_CLUSTER } else { &[] });
    let link = &link.home;
    // What Redis says is denied, if anything is.
    let refusal = async |words: &[&str]| match link.ask::<()>(cmd(words[0]).arg(&words[1..])).await {
        Err(error) if error.code.is_none() => Err::<_, Error>(error),
        outcome => Ok(outcome.err().map(|error| error.to_string()).filter(|text| text.contains("permission"))),
    };
    let lacks_command = async |words: &[&str]| {
        Ok::<_, Error>(refusal(words).await?.is_some_and(|text| text.contains("permissions to run")))
    };
    let mut rules = Vec::from_iter(lacks_command(&["exec"]).await?.then(|| "+exec".to_owned()));
    if link.ask::<()>(&cmd("MULTI")).await.is_err() {
        rules.push("+multi".into());
        return Ok(rules);
    }
    let own = keys.own("");
    for &(name, count) in commands {
        let words: Vec<_> = name.split('|').chain(std::iter::repeat_n(own.as_str(), count)).collect();
        rules.extend(lacks_command(&words).await?.then(|| format!("+{name}")));
    }
    let prefix = own.strip_suffix(NAMESPACES[1]).unwrap_or_default();
    let families = NAMESPACES.map(|family| format!("{prefix}{family}"));
    let patterns = families.iter().map(|start| (start, starting_with(start)));
    let global = keys.global.iter().map(|key| (key, starting_with(key).trim_end_matches('*').to_owned()));
    let places = patterns.clone().chain(global).map(|place| ("append", '~', place));
    for (command, sign, (name, pattern)) in places.chain(patterns.take(2).map(|place| ("publish", '&', place))) {
        let is_denied = refusal(&[command, name, ""]).await?.is_some_and(|text| !text.contains("permissions to run"));
        rules.extend(is_denied.then(|| format!("{sign}{pattern}")));
    }
    Ok(rules)
}
