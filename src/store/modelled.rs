//! The keys of read models: writing the difference between a row's old entries and its new ones, and finding entries
//! that are missing or do not belong.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use redis::{Cmd, Value, cmd};

use super::batch::Change;
use super::connection::link::{or_empty, parse};
use super::connection::transaction::Transaction;
use super::keys::Space;
use super::reader::{PAGE, Reader};
use super::rows::{Op, Row};
use crate::error::Result;
use crate::plan::{Effect, Entry, Fields, Format};

/// An id in a lookup or a sorted set that its row does not account for. Without an id, the key has the wrong type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Misfit {
    pub key: Vec<u8>,
    pub id: Option<Vec<u8>>,
}

/// An id, with its score if it has one.
type Member<'a> = (&'a [u8], Option<f64>);

/// The commands for a change's entries, gathered by key.
#[derive(Default)]
pub(super) struct EntryWrites<'a> {
    /// By command and key.
    members: HashMap<(&'static str, Vec<u8>), Vec<Member<'a>>>,
    deleted: Vec<Vec<u8>>,
}

impl Space {
    /// With whole keys.
    fn entries(&self, id: &[u8], json: Option<&[u8]>) -> Vec<Entry> {
        let Some((model, json)) = self.model.as_ref().zip(json) else { return Vec::new() };
        let mut entries = model.entries(id, &Fields::of(json));
        entries.iter_mut().for_each(|entry| _ = entry.key.splice(..0, self.prefix.bytes()));
        entries
    }

    pub fn invalidated_by(&self, row: Row<'_>) -> Vec<Vec<u8>> {
        let entries = self.entries(row.id, Some(row.json)).into_iter();
        entries.filter(|entry| entry.effect == Effect::Invalidate).map(|entry| entry.key).collect()
    }

    fn is_sorted_set(&self, key: &[u8]) -> bool {
        key.get(self.prefix.len()) == Some(&b's')
    }

    fn accounts_for(&self, key: &[u8], id: &[u8], json: Option<&[u8]>) -> bool {
        self.entries(id, json).iter().any(|entry| entry.key == key && entry.effect != Effect::Invalidate)
    }

    /// Up to a tenth more than asked for, so that rows that were written together do not expire together.
    pub(super) fn ttl_milliseconds(&self) -> Option<u64> {
        let milliseconds = u64::from(self.model.as_ref()?.ttl_seconds?) * 1000;
        Some(milliseconds + fastrand::u64(..=milliseconds / 10))
    }

    /// The commands for the key of a row whose JSON is kept elsewhere.
    pub(super) fn key_commands(&self, row: Row<'_>) -> Vec<Cmd> {
        let (key, ttl) = (self.row_key(row.id), self.ttl_milliseconds());
        let unlink = cmd("UNLINK").arg(&key).take();
        match self.model.as_ref().map(|model| model.format) {
            _ if !row.exists() => vec![unlink],
            // Written whole, as the key may have expired.
            Some(Format::Hash) => {
                let mut set = cmd("HSET").arg(&key).take();
                hash_fields(row.json).iter().for_each(|field| _ = set.arg(field));
                [unlink, set].into_iter().chain(ttl.map(|ttl| cmd("PEXPIRE").arg(&key).arg(ttl).take())).collect()
            }
            _ => vec![cmd("SET").arg(&key).arg(row.json).arg(ttl.map(|ttl| ("PX", ttl))).take()],
        }
    }
}

fn hash_fields(json: &[u8]) -> BTreeMap<Vec<u8>, Vec<u8>> {
    Fields::of(json).0.into_iter().filter_map(|(name, value)| Some((name.into_bytes(), value?.into_owned()))).collect()
}

impl<'a> EntryWrites<'a> {
    /// `old` is the row's JSON in Redis. If `thorough`, the entries that it implies are not taken to be there.
    pub fn add(&mut self, space: &Space, row: Row<'a>, old: Option<&[u8]>, thorough: bool) {
        let new = row.exists().then_some(row.json);
        // A write that restores what Redis has may follow others in the same batch.
        let changed = old != new || row.op == Op::Write;
        let (old, new) = (space.entries(row.id, old), space.entries(row.id, new));
        for entry in old.iter().filter(|old| new.iter().all(|new| new.key != old.key)) {
            match entry.effect {
                Effect::Member => self.push("SREM", &entry.key, row.id, None),
                Effect::Score(_) => self.push("ZREM", &entry.key, row.id, None),
                Effect::Invalidate => self.deleted.push(entry.key.clone()),
            }
        }
        for entry in new {
            match entry.effect {
                Effect::Invalidate => self.deleted.extend(changed.then_some(entry.key)),
                _ if !thorough && old.contains(&entry) => {}
                Effect::Member => self.push("SADD", &entry.key, row.id, None),
                Effect::Score(score) => self.push("ZADD", &entry.key, row.id, Some(score)),
            }
        }
    }

    fn push(&mut self, verb: &'static str, key: &[u8], id: &'a [u8], score: Option<f64>) {
        self.members.entry((verb, key.to_vec())).or_default().push((id, score));
    }

    /// Removes what the change lists: keys to invalidate, and misfits that still are that now that nothing else can write.
    pub async fn remove_listed(&mut self, change: &'a Change, reader: &Reader) -> Result<()> {
        let space = &*change.space;
        self.deleted.extend(change.invalidated.iter().cloned());
        self.deleted
            .extend(change.misfits.iter().filter(|misfit| misfit.id.is_none()).map(|misfit| misfit.key.clone()));
        let members: Vec<_> =
            change.misfits.iter().filter_map(|misfit| Some((&misfit.key, misfit.id.as_ref()?))).collect();
        let held = reader.rows(space, &members.iter().map(|(_, id)| id).collect::<Vec<_>>()).await?;
        for ((key, id), held) in members.into_iter().zip(held) {
            let json = change.rows.get(id).map_or(held.as_deref(), |row| row.exists().then_some(row.json));
            if !space.accounts_for(key, id, json) {
                self.push(if space.is_sorted_set(key) { "ZREM" } else { "SREM" }, key, id, None);
            }
        }
        Ok(())
    }

    /// The sets that it adds to or takes from.
    pub fn sets(&self) -> impl Iterator<Item = &[u8]> {
        self.members.keys().map(|(_, key)| key.as_slice())
    }

    pub async fn write(&self, transaction: &mut Transaction<'_>) -> Result<()> {
        for keys in self.deleted.chunks(PAGE) {
            transaction.push(cmd("UNLINK").arg(keys).take()).await?;
        }
        for ((verb, key), members) in &self.members {
            for page in members.chunks(PAGE) {
                let mut command = cmd(verb).arg(key).take();
                page.iter().for_each(|(id, score)| _ = command.arg(score).arg(id));
                transaction.push_typed(key, command).await?;
            }
        }
        Ok(())
    }
}

impl Reader {
    /// Gives `found` the misfits in some lookups and sorted sets, a page at a time.
    pub async fn misfits<F: Future<Output = Result<()>>>(
        &self,
        space: &Space,
        keys: &[Vec<u8>],
        mut found: impl FnMut(Vec<Misfit>) -> F,
    ) -> Result<()> {
        let mut open: Vec<(&Vec<u8>, u64)> = keys.iter().map(|key| (key, 0)).collect();
        while !open.is_empty() {
            // Many at once, since most lookups are small.
            let some = open.split_off(open.len().saturating_sub(100));
            let scans = some.iter().map(|&(key, cursor)| {
                cmd(if space.is_sorted_set(key) { "ZSCAN" } else { "SSCAN" })
                    .arg(key)
                    .arg(cursor)
                    .arg("COUNT")
                    .arg(200)
                    .take()
            });
            let (mut members, mut misfits) = (Vec::new(), Vec::new());
            for (&(key, _), reply) in some.iter().zip(self.each(scans.collect::<Vec<_>>().into_iter(), 0).await?) {
                match or_empty(parse::<Option<(u64, Vec<Vec<u8>>)>>(reply))? {
                    Some((cursor, items)) => {
                        open.extend((cursor != 0).then_some((key, cursor)));
                        members.extend(
                            items.into_iter().step_by(1 + usize::from(space.is_sorted_set(key))).map(|id| (key, id)),
                        );
                    }
                    None => misfits.push(Misfit { key: key.clone(), id: None }),
                }
            }
            let rows = self.rows(space, &members.iter().map(|(_, id)| id).collect::<Vec<_>>()).await?;
            for ((key, id), json) in members.into_iter().zip(rows) {
                if !space.accounts_for(key, &id, json.as_deref()) {
                    misfits.push(Misfit { key: key.clone(), id: Some(id) });
                }
            }
            if !misfits.is_empty() {
                found(misfits).await?;
            }
        }
        Ok(())
    }

    /// For each row and its JSON, whether its own key and its entries are as that implies.
    pub async fn are_complete(&self, space: &Space, rows: &[(&[u8], Option<&[u8]>)]) -> Result<Vec<bool>> {
        type Check = Box<dyn Fn(Value) -> bool + Send>;
        let mut checks: Vec<(usize, Cmd, Check)> = Vec::new();
        for (position, &(id, json)) in rows.iter().enumerate() {
            let mut check = |command: &mut Cmd, holds: Check| checks.push((position, command.take(), holds));
            let key = space.row_key(id);
            match (json.map(<[u8]>::to_vec), space.model.as_ref().filter(|model| model.needs_copy())) {
                (_, None) => {}
                (None, _) => check(cmd("EXISTS").arg(&key), Box::new(|reply| reply == Value::Int(0))),
                (Some(json), Some(model)) => {
                    let expires = model.ttl_seconds.is_some();
                    check(cmd("PTTL").arg(&key), Box::new(move |reply| (reply != Value::Int(-1)) == expires));
                    match model.format {
                        Format::Hash => check(
                            cmd("HGETALL").arg(&key),
                            Box::new(move |reply| {
                                parse::<BTreeMap<_, _>>(reply).is_ok_and(|held| held == hash_fields(&json))
                            }),
                        ),
                        Format::Json => {
                            check(cmd("GET").arg(&key), Box::new(move |reply| reply == Value::BulkString(json.clone())))
                        }
                    }
                }
            }
            for Entry { key, effect } in space.entries(id, json) {
                match effect {
                    Effect::Member => {
                        check(cmd("SISMEMBER").arg(key).arg(id), Box::new(|reply| reply == Value::Int(1)))
                    }
                    Effect::Score(score) => {
                        check(cmd("ZSCORE").arg(key).arg(id), Box::new(move |reply| parse(reply).ok() == Some(score)))
                    }
                    Effect::Invalidate => {}
                }
            }
        }
        let mut complete = vec![true; rows.len()];
        let replies =
            self.each(checks.iter().map(|(_, command, _)| command.clone()).collect::<Vec<_>>().into_iter(), 0).await?;
        checks.iter().zip(replies).for_each(|((position, _, holds), reply)| complete[*position] &= holds(reply));
        Ok(complete)
    }
}
