//! Reads of what the caches hold, each bounded so that it stalls no other client.

pub(super) mod neighbours;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use redis::{Cmd, InfoDict, Pipeline, Value, cmd};

use super::connection::address::Address;
use super::connection::link::{Link, or_empty, parse};
use super::keys::{CacheId, Keys, Space, starting_with};
use super::state::State;
use crate::error::Result;

/// How many ids or keys one command takes or returns.
pub(super) const PAGE: usize = 1000;

#[derive(Clone)]
pub(crate) struct Reader {
    pub(super) link: Link,
    pub(super) keys: Arc<Keys>,
}

/// A walk through a set, a hash or the key space. It may give an item twice.
pub(crate) struct Scan {
    /// What has yet to be walked, the current one last: a server, the command up to its cursor, and 2 where values
    /// alternate with the names.
    legs: Vec<(Link, Cmd, usize)>,
    pattern: Option<String>,
    cursor: u64,
}

impl Scan {
    pub async fn next(&mut self) -> Result<Option<Vec<Vec<u8>>>> {
        let Some(&(ref link, ref head, stride)) = self.legs.last() else { return Ok(None) };
        let mut command = head.clone();
        command.arg(self.cursor).arg(self.pattern.as_ref().map(|pattern| ("MATCH", pattern))).arg("COUNT").arg(PAGE);
        let (cursor, items): (u64, Vec<Vec<u8>>) = or_empty(link.ask(&command).await)?;
        self.cursor = cursor;
        if cursor == 0 {
            self.legs.pop();
        }
        Ok(Some(items.into_iter().step_by(stride).collect()))
    }
}

impl Space {
    /// Adds the key or field of a row's JSON to `command`, building it in `scratch`.
    pub(super) fn push_key(&self, command: &mut Cmd, id: &[u8], scratch: &mut Vec<u8>) {
        scratch.clear();
        scratch.extend_from_slice(self.stem.as_deref().filter(|_| !self.copies.1).unwrap_or_default().as_bytes());
        scratch.extend_from_slice(id);
        command.arg(&scratch[..]);
    }

    pub(super) fn count_command(&self) -> Cmd {
        cmd(if self.stem.is_some() { "SCARD" } else { "HLEN" }).arg(&self.index).take()
    }

    /// Starts a command on rows: `on_keys` if each has its own key, else `on_fields` with the hash.
    pub(super) fn row_command(&self, on_keys: &str, on_fields: &str) -> Cmd {
        self.json_hash().map_or_else(|| cmd(on_keys), |hash| cmd(on_fields).arg(hash).take())
    }
}

/// It is empty if the server does not tell.
async fn info(link: &Link, section: &str) -> Result<InfoDict> {
    match link.ask(cmd("INFO").arg(section)).await {
        Err(error) if error.is("NOPERM") || error.is("ERR") => Ok(InfoDict::new("")),
        info => info,
    }
}

impl Reader {
    pub async fn connect(address: &Address, keys: &Keys) -> Result<Self> {
        Ok(Self { link: address.connect(drop).await?, keys: Arc::new(keys.clone()) })
    }

    pub async fn state(&self) -> Result<State> {
        self.state_from(self.link.ask(cmd("HGETALL").arg(self.keys.state())).await)
    }

    pub(super) fn state_from(&self, reply: Result<HashMap<Vec<u8>, Vec<u8>>>) -> Result<State> {
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        State::parse(&or_empty(reply)?.into_iter().map(|(field, value)| (text(field), text(value))).collect())
    }

    pub async fn counts(&self, spaces: &[Arc<Space>]) -> Result<Vec<u64>> {
        let replies = self.each(spaces.iter().map(|space| space.count_command()), 0).await?;
        replies.into_iter().map(|reply| or_empty(parse(reply))).collect()
    }

    pub(super) async fn each(&self, commands: impl Iterator<Item = Cmd>, bytes: usize) -> Result<Vec<Value>> {
        let mut pipeline = Pipeline::new();
        for command in commands {
            pipeline.add_command(command);
        }
        self.link.send(&pipeline, bytes).await
    }

    /// Asks one thing about each of `ids`, a page to a command.
    async fn paged<I: AsRef<[u8]>>(
        &self,
        ids: &[I],
        bytes: usize,
        mut command: impl FnMut(&[I]) -> Cmd,
    ) -> Result<Vec<Value>> {
        let replies = self.each(ids.chunks(PAGE).map(&mut command), bytes).await?;
        let mut answers = Vec::with_capacity(ids.len());
        for (page, reply) in ids.chunks(PAGE).zip(replies) {
            match or_empty(parse(reply))? {
                Value::Array(values) if values.len() == page.len() => answers.extend(values),
                _ => answers.extend(page.iter().map(|_| Value::Nil)),
            }
        }
        Ok(answers)
    }

    /// The JSON of each row.
    pub async fn rows<I: AsRef<[u8]>>(&self, space: &Space, ids: &[I]) -> Result<Vec<Option<Vec<u8>>>> {
        self.rows_of_size(space, ids, 0).await
    }

    /// The same, with time for `bytes` of it to arrive.
    pub async fn rows_of_size<I: AsRef<[u8]>>(
        &self,
        space: &Space,
        ids: &[I],
        bytes: usize,
    ) -> Result<Vec<Option<Vec<u8>>>> {
        let mut scratch = Vec::new();
        let values = self.paged(ids, bytes, |page| {
            let mut command = space.row_command("MGET", "HMGET");
            page.iter().for_each(|id| space.push_key(&mut command, id.as_ref(), &mut scratch));
            command
        });
        let bytes = |value| if let Value::BulkString(json) = value { Some(json) } else { None };
        Ok(values.await?.into_iter().map(bytes).collect())
    }

    /// The length of each row's JSON.
    pub async fn sizes<I: AsRef<[u8]>>(&self, space: &Space, ids: &[I]) -> Result<Vec<usize>> {
        let commands = ids.iter().map(|id| {
            let mut command = space.row_command("STRLEN", "HSTRLEN");
            space.push_key(&mut command, id.as_ref(), &mut Vec::new());
            command
        });
        self.each(commands, 0).await?.into_iter().map(|reply| or_empty(parse(reply))).collect()
    }

    /// Whether each id is in the index. Of a link map, whose rows are its index, it says yes.
    pub async fn indexed<I: AsRef<[u8]>>(&self, space: &Space, ids: &[I]) -> Result<Vec<bool>> {
        if space.stem.is_none() {
            return Ok(vec![true; ids.len()]);
        }
        let values = self.paged(ids, 0, |page| {
            let mut command = cmd("SMISMEMBER").arg(&space.index).take();
            page.iter().for_each(|id| _ = command.arg(id.as_ref()));
            command
        });
        Ok(values.await?.into_iter().map(|value| value == Value::Int(1)).collect())
    }

    /// About how many bytes the cache's ids and rows take, from a sample.
    pub(super) async fn estimate(&self, space: &Space) -> Result<usize> {
        let sample = cmd("SRANDMEMBER").arg(&space.index).arg(100).take();
        let count = space.count_command();
        let (count, ids) = tokio::join!(self.link.ask(&count), self.link.ask(&sample));
        let (count, ids): (usize, Vec<Vec<u8>>) = (or_empty(count)?, or_empty(ids)?);
        let sampled: usize =
            self.sizes(space, &ids).await?.iter().zip(&ids).map(|(size, id)| size + id.len() + 4).sum();
        Ok(sampled.saturating_mul(count) / ids.len().max(1))
    }

    fn scan(&self, head: &Cmd, pattern: Option<String>, stride: usize) -> Scan {
        let links = if pattern.is_some() { self.link.nodes() } else { vec![self.link.clone()] };
        Scan { legs: links.into_iter().map(|link| (link, head.clone(), stride)).collect(), pattern, cursor: 0 }
    }

    pub fn ids(&self, space: &Space) -> Scan {
        match space.stem {
            Some(_) => self.scan(cmd("SSCAN").arg(&space.index), None, 1),
            None => self.scan(cmd("HSCAN").arg(&space.index), None, 2),
        }
    }

    /// Also those whose JSON is kept apart from their key, and may have outlived both the key and the index entry.
    pub fn ids_and_copies(&self, space: &Space) -> Scan {
        let (mut scan, (copies, are_kept)) = (self.ids(space), &space.copies);
        scan.legs.extend(are_kept.then(|| (self.link.clone(), cmd("HSCAN").arg(copies).take(), 2)));
        scan
    }

    pub(super) fn keys_like(&self, pattern: String) -> Scan {
        self.scan(&cmd("SCAN"), Some(pattern), 1)
    }

    /// Walks the keys of some caches. It reads the whole key space, however few they are, so callers share a walk.
    pub fn cache_keys(&self, spaces: &[Arc<Space>]) -> CacheKeys {
        let by_name: HashMap<_, _> =
            spaces.iter().filter_map(|space| Some((space.id.name()?.to_owned(), space.clone()))).collect();
        let only = by_name.keys().next().filter(|_| by_name.len() == 1);
        let mut scan = self.keys_like(self.keys.pattern(only.map(String::as_str)));
        scan.legs.retain(|_| !by_name.is_empty());
        CacheKeys { scan, by_name, keys: self.keys.clone() }
    }

    /// Deletes rows outside any transaction, which works when Redis is full. Only for a cache that is being removed.
    pub async fn purge(&self, space: &Space, keys: &[Vec<u8>]) -> Result<()> {
        let commands = keys.chunks(PAGE).map(|page| cmd("UNLINK").arg(page).take());
        let rest = cmd("UNLINK").arg(&space.index).arg(&space.copies.0).take();
        self.each(commands.chain([rest]).collect::<Vec<_>>().into_iter(), 0).await?.into_iter().try_for_each(parse)
    }

    /// Marks a cache as incomplete by a delete, which works when Redis is full. Registered again, it gets a full sync.
    pub async fn disown(&self, space: &Space) -> Result<()> {
        self.link.ask(cmd("HDEL").arg(self.keys.state()).arg(super::state::sequence_field(&space.id))).await
    }

    /// The dead letters of each cache.
    pub async fn dead_letters(&self, spaces: &[Arc<Space>]) -> Result<Vec<BTreeMap<Vec<u8>, String>>> {
        let replies = self.each(spaces.iter().map(|space| cmd("HGETALL").arg(&space.dead_letters).take()), 0).await?;
        replies.into_iter().map(|reply| or_empty(parse(reply))).collect()
    }

    /// A section of `INFO` from the server of the state hash.
    pub async fn info(&self, section: &str) -> Result<InfoDict> {
        info(&self.link, section).await
    }

    /// One field of `INFO` from each server that tells it.
    pub(super) async fn info_of_each<T: redis::FromRedisValue>(&self, section: &str, field: &str) -> Result<Vec<T>> {
        let mut values = Vec::new();
        for node in self.link.nodes() {
            values.extend(info(&node, section).await?.get(field));
        }
        Ok(values)
    }

    /// Whether a transaction's keys change together, which they do not when they are spread over a cluster.
    pub fn is_atomic(&self) -> bool {
        !self.link.is_spread()
    }

    /// Names the servers that the keys are spread over, and changes when one restarts or is flushed.
    pub(super) async fn spread_over(&self) -> Result<String> {
        let mut names = Vec::new();
        for node in if self.link.is_spread() { self.link.nodes() } else { Vec::new() } {
            let (server, commands) = tokio::try_join!(info(&node, "server"), info(&node, "commandstats"))?;
            let calls =
                |command| commands.get::<String>(command).and_then(|line| Some(line.split_once(',')?.0.to_owned()));
            let parts = [server.get("run_id"), calls("cmdstat_flushall"), calls("cmdstat_flushdb")];
            names.push(parts.map(Option::unwrap_or_default).join("/"));
        }
        names.sort();
        Ok(names.join(" "))
    }

    /// Whether a running walcache uses the same prefix in another database of this server.
    pub(super) async fn has_twin(&self) -> bool {
        let mailboxes = self.keys.own("mail:");
        let channels: Vec<String> =
            self.link.ask(cmd("PUBSUB").arg("CHANNELS").arg(starting_with(&mailboxes))).await.unwrap_or_default();
        channels.iter().any(|channel| !channel.starts_with(&self.keys.mailbox("")))
    }

    /// The value of `global:config`.
    pub async fn global(&self) -> Result<Option<Vec<u8>>> {
        let reply = self.each(self.keys.global.iter().map(|key| cmd("GET").arg(key).take()), 4 << 20).await?.pop();
        or_empty(parse(reply.unwrap_or_default()))
    }

    /// The daemon that leads, if it is running and connected.
    pub async fn leader(&self) -> Result<Option<String>> {
        match or_empty(self.link.ask::<Option<String>>(cmd("HGET").arg(self.keys.state()).arg("owner")).await)? {
            Some(owner) if self.is_listening(&owner).await? => Ok(Some(owner)),
            _ => Ok(None),
        }
    }

    /// Whether the process is running and connected to this server.
    pub async fn is_listening(&self, process: &str) -> Result<bool> {
        let (_, listeners): (String, u64) =
            self.link.ask(cmd("PUBSUB").arg("NUMSUB").arg(self.keys.mailbox(process))).await?;
        Ok(listeners > 0)
    }
}

pub(crate) struct CacheKeys {
    scan: Scan,
    by_name: HashMap<String, Arc<Space>>,
    keys: Arc<Keys>,
}

/// Some keys of one cache.
pub(crate) struct Found {
    pub space: Arc<Space>,
    /// The ids in its row keys.
    pub ids: Vec<Vec<u8>>,
    /// Its lookups and sorted sets.
    pub sets: Vec<Vec<u8>>,
}

impl CacheKeys {
    pub async fn next(&mut self) -> Result<Option<Vec<Found>>> {
        let Some(page) = self.scan.next().await? else { return Ok(None) };
        let (mut found, rows) = (HashMap::<&CacheId, Found>::new(), self.keys.rows());
        for key in &page {
            let Some((space, rest)) =
                self.keys.owners(key).find_map(|(name, rest)| Some((self.by_name.get(name)?, rest)))
            else {
                continue;
            };
            let found = found.entry(&space.id).or_insert_with(|| Found {
                space: space.clone(),
                ids: Vec::new(),
                sets: Vec::new(),
            });
            if !key.starts_with(rows.as_bytes()) {
                found.sets.extend(space.has_sets.then(|| key.clone()));
            } else if rest != b"index" {
                found.ids.push(rest.to_vec());
            }
        }
        Ok(Some(found.into_values().collect()))
    }
}
