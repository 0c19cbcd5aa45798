//! The one writer: a batch becomes one `MULTI`/`EXEC`, with its checkpoint.
//!
//! Redis may be flushed, and another leader may take over, at any moment. So the state hash and `global:config` are
//! always under `WATCH`, re-armed right behind each `EXEC` and followed by a check that they are still ours. Whatever
//! touches them in between aborts the next `EXEC`.

pub(super) mod aliases;
pub(super) mod counts;
pub(super) mod damage;
pub(super) mod difference;
pub(super) mod events;
pub(super) mod global;
pub(super) mod leases;

use std::collections::BTreeSet;
use std::sync::Arc;

use hashbrown::HashMap;
use redis::{Cmd, Value, cmd};
use tokio::sync::Notify;

use self::aliases::Aliases;
use self::counts::{Counts, count_field};
use self::damage::Damage;
use self::difference::Difference;
use self::events::Events;
use self::global::Global;
use self::leases::Leases;
use super::batch::{Batch, Milestone, Outcome};
use super::connection::link::{Link, or_empty, parse};
use super::connection::transaction::Transaction;
use super::keys::CacheId;
use super::reader::Reader;
use super::state::{Checkpoint, FORMAT, Origin, State, sequence_field, to_json};
use crate::error::{Error, Result};
use crate::settings::Config;

/// After this many aborts in a row, `global:config` is set whole and unwatched.
const MAX_ABORTS: usize = 3;

/// `WATCH` takes time by the square of its keys.
const MAX_WATCHED_SETS: usize = 128;

pub(crate) struct Writer {
    /// Shared with nobody: another user's `EXEC` would consume the `WATCH`.
    link: Link,
    reader: Reader,
    /// Wakes those who wait when a commit has left for Redis.
    pub sent: Arc<Notify>,
    state_key: String,
    owner: String,
    /// What [`State::nodes`] is between batches.
    nodes: String,
    events: Events,
    global: Option<Global>,
    damage: Damage,
    tracking: bool,
    /// Redis's `evicted_keys` at the last look, and whether tracking has reported each eviction since.
    evictions: (Option<u64>, bool),
    /// The count that the state hash holds.
    stored_evictions: Option<u64>,
    sequences: HashMap<CacheId, u64>,
    counts: Counts,
    checkpoint: Option<Checkpoint>,
    /// Fields of the state hash that go with the next commit.
    fields: Vec<(String, String)>,
    aliases: Aliases,
    leases: Leases,
    /// What those two add to the commit.
    commands: Vec<Cmd>,
}

impl Writer {
    /// Takes over the state hash and reads it, in one atomic step, which aborts any write of an earlier leader.
    pub async fn claim(config: &Config, reader: Reader, owner: &str) -> Result<(Self, State)> {
        let damage = Damage::default();
        let (reported, keys) = (damage.clone(), config.keys.clone());
        let link = config.redis.connect(move |push| reported.on_push(&keys, &push)).await?;
        let state_key = config.keys.state();
        let tracking = Damage::track(&link, &config.keys).await?;
        // Where an ACL denies MULTI, the commands after it would run one by one.
        Transaction::new(&link).execute(&[], || ()).await?;
        if !matches!(link.ask::<String>(cmd("TYPE").arg(&state_key)).await?.as_str(), "hash" | "none") {
            link.ask::<()>(cmd("UNLINK").arg(&state_key)).await?;
        }
        let mut claim = Transaction::new(&link);
        let global_key = config.keys.global.as_deref().unwrap_or_default();
        claim.push(cmd("HGETALL").arg(&state_key).take()).await?;
        claim.push(cmd("HSET").arg(&state_key).arg(&[("owner", owner), ("global_key", global_key)]).take()).await?;
        let (replies, _) = claim.execute(&[], || ()).await?;
        let mut state = reader.state_from(parse(replies.into_iter().flatten().next().unwrap_or_default()))?;
        // Spread keys cannot be replayed onto: some may be newer than the checkpoint, after a batch that was cut short,
        // or older, on a replica that has taken over. Skipping to the present and syncing takes no row backwards.
        let nodes = reader.spread_over().await?;
        if state.checkpoint.take_if(|_| state.nodes != nodes).is_some() {
            tracing::warn!(
                "the checkpoint no longer holds: a batch reached only some nodes, or a primary was replaced or flushed"
            );
        }
        state.records.keys().for_each(|id| damage.watch(id));
        let mut writer = Self {
            sent: Arc::default(),
            nodes: nodes.clone(),
            owner: owner.to_owned(),
            events: config.events,
            global: None,
            evictions: (state.evictions, false),
            stored_evictions: state.evictions,
            sequences: state.sequences.clone().into_iter().collect(),
            counts: Counts::resume(&state, &reader, &damage).await?,
            aliases: Aliases::resume(&state),
            leases: Leases::default(),
            commands: Vec::new(),
            checkpoint: state.checkpoint,
            fields: vec![
                ("format".into(), FORMAT.to_string()),
                ("left_out".into(), "[]".into()),
                ("nodes".into(), nodes),
            ],
            link,
            reader,
            state_key,
            damage,
            tracking,
        };
        writer.rearm(true).await?;
        if let Some(key) = config.keys.global.clone() {
            writer.global = Some(
                Global::open(key, &state, writer.aliases.labels(), writer.reader.clone(), writer.damage.clone())
                    .await?,
            );
        }
        Ok((writer, state))
    }

    /// Says, with the next commit, which stream its checkpoint belongs to.
    pub fn set_origin(&mut self, origin: &Origin) {
        self.fields.push(("origin".into(), to_json(origin)));
    }

    fn arming(&self, watch_global: bool) -> Vec<Cmd> {
        let global = self.reader.keys.global.as_ref().filter(|_| self.link.cluster.is_none());
        let watch = cmd("WATCH").arg(&self.state_key).arg(global.filter(|_| watch_global)).take();
        let check = cmd("HMGET").arg(&self.state_key).arg(&["owner", "lsn"]).take();
        [watch, check].into_iter().chain(global.map(|key| cmd("STRLEN").arg(key).take())).collect()
    }

    /// Reads the replies to [`Self::arming`]. Says whether `global:config` has the length that we gave it.
    fn check_arming(&self, replies: Vec<Value>) -> Result<bool> {
        let mut replies = replies.into_iter();
        parse::<()>(replies.next().unwrap_or_default())?;
        let (owner, lsn): (Option<String>, Option<String>) = or_empty(parse(replies.next().unwrap_or_default()))?;
        let moved = self.checkpoint.is_some_and(|checkpoint| lsn != Some(checkpoint.lsn.to_string()));
        match owner {
            Some(owner) if owner != self.owner => {
                return Err(Error::session("another walcache has taken over in Redis"));
            }
            Some(_) if !moved => {}
            _ => return Err(Error::busy("Redis has lost the checkpoint; was it flushed?")),
        }
        let Some(length) = replies.next() else { return Ok(true) };
        let length: usize = or_empty(parse(length))?;
        Ok(self.global.as_ref().is_none_or(|global| global.stored_len() == length))
    }

    async fn rearm(&mut self, watch_global: bool) -> Result<()> {
        let mut pipeline = redis::pipe();
        pipeline.cmd("UNWATCH");
        self.arming(watch_global).into_iter().for_each(|command| _ = pipeline.add_command(command));
        let replies = self.link.home.send(&pipeline, 0).await?;
        self.check_arming(replies.into_iter().skip(1).collect()).map(drop)
    }

    pub async fn commit(&mut self, batch: &Batch) -> Result<Outcome> {
        if self.link.cluster.is_some() {
            self.guard_cluster(batch).await?;
        }
        if batch.housekeeping {
            self.link.check_primary(&self.state_key).await?;
            self.leases.read_clock(&self.link).await?;
            self.leases.renew(batch, &self.link, &self.reader, &self.damage).await?;
            self.housekeeping().await?;
        }
        let differences = batch.changes.iter().map(|change| Difference::of(change, &self.reader, self.events));
        let differences = futures_util::future::try_join_all(differences).await?;
        let mut outcome = Outcome::default();
        let relabel = self.aliases.apply(batch);
        if let Some(global) = &mut self.global {
            if relabel {
                global.relabel(self.aliases.labels());
            }
            for change in &batch.changes {
                global.apply(change).await?;
            }
            outcome.left_out = global.take_left_out();
        }
        self.fields.extend(outcome.left_out.as_ref().map(|names| ("left_out".into(), to_json(names))));
        self.fields.extend(batch.refusals.as_ref().map(|refusals| ("refusals".into(), to_json(refusals))));
        for change in &batch.changes {
            if let Some(record) = &change.record {
                self.damage.watch(&change.space.id);
                if self.sequences.try_insert(change.space.id.clone(), 0).is_ok() {
                    self.fields.push((sequence_field(&change.space.id), "0".into()));
                }
                self.fields.push((change.space.id.field(), to_json(record)));
            }
        }

        self.fields.extend(self.counts.fields_for(batch));

        self.commands = self.aliases.commands(&self.reader.keys, batch.housekeeping);
        self.commands.extend(self.leases.commands(batch, &self.reader.keys, &self.damage));
        let sets = differences.iter().flat_map(|difference| difference.entries.sets());
        let copies = differences.iter().map(|difference| &difference.change.space.copies).filter(|(_, used)| *used);
        let watched: Vec<_> = copies.map(|(key, _)| key.as_bytes()).chain(sets).take(MAX_WATCHED_SETS).collect();
        if !watched.is_empty() && !self.link.is_spread() {
            self.link.home.ask::<()>(cmd("WATCH").arg(watched)).await?;
        }
        let mut aborts = 0;
        while !self.attempt(batch, &differences, &mut outcome).await? {
            aborts += 1;
            if aborts > 2 * MAX_ABORTS {
                return Err(Error::busy("someone keeps writing to walcache's state hash"));
            }
            if aborts >= MAX_ABORTS {
                self.rearm(false).await?;
            }
            if let Some(global) = &mut self.global {
                tracing::debug!(key = global.key, "rewriting the global key after someone else wrote to it");
                global.read_foreign().await?;
            }
        }

        for (change, &count) in batch.changes.iter().zip(&outcome.counts) {
            self.counts.note(change, count);
            match (&change.milestone, &mut self.global) {
                (Some(Milestone::Dropped { .. }), _) => {
                    self.damage.forget(&change.space.id);
                    self.sequences.remove(&change.space.id);
                }
                (Some(Milestone::Synced { .. }), Some(global)) => global.check(&change.space, count).await?,
                _ => {}
            }
        }
        outcome.damaged = self.damage.take(&self.reader).await;
        Ok(outcome)
    }

    /// Does on a cluster what `WATCH` and `MULTI` do on a single server, as far as that can be done.
    async fn guard_cluster(&mut self, batch: &Batch) -> Result<()> {
        if batch.housekeeping && self.reader.spread_over().await? != self.nodes {
            return Err(Error::busy("a node of the Redis cluster was flushed"));
        }
        let touched = self.damage.take_global_touched();
        if let Some(global) = &mut self.global {
            let length = async || or_empty(self.link.ask::<usize>(cmd("STRLEN").arg(&global.key)).await);
            if touched || batch.housekeeping && length().await? != global.stored_len() {
                global.read_foreign().await?;
            }
        }
        if self.link.is_spread() && batch.changes.iter().any(|change| change.rows.iter().next().is_some()) {
            // It also proves that we still lead, before anything is written that `WATCH` cannot stop.
            let mut fence = Transaction::new(&self.link);
            fence.push(cmd("HSET").arg(&self.state_key).arg(("nodes", "writing")).take()).await?;
            let (applied, arming) = fence.execute(&self.arming(false), || ()).await?;
            self.check_arming(arming)?;
            applied.ok_or_else(|| Error::busy("someone has written to walcache's state hash"))?;
            self.fields.push(("nodes".into(), self.nodes.clone()));
        }
        Ok(())
    }

    async fn housekeeping(&mut self) -> Result<()> {
        let evictions =
            self.reader.info_of_each("stats", "evicted_keys").await?.into_iter().reduce(u64::saturating_add);
        let (before, reported) = std::mem::replace(&mut self.evictions, (evictions, self.tracking));
        if evictions != before && !reported && before.is_some() && evictions > Some(0) {
            self.damage.report_all();
        }
        // One look late, when the repairs that it called for are on record. A session may end between any two commits.
        let settled = before.or(evictions);
        if std::mem::replace(&mut self.stored_evictions, settled) != settled {
            self.fields.push(("evictions".into(), to_json(&settled)));
        }
        match &mut self.global {
            Some(global) => global.readmit().await,
            None => Ok(()),
        }
    }

    /// Sends the batch once. Says whether it was applied.
    async fn attempt(&mut self, batch: &Batch, differences: &[Difference<'_>], outcome: &mut Outcome) -> Result<bool> {
        let link = self.link.clone();
        let mut transaction = Transaction::new(&link);
        // Where each change's commands end.
        let mut ends = Vec::with_capacity(differences.len());
        outcome.written.clear();
        for difference in differences {
            let space = &difference.change.space;
            transaction.push_typed(space.index.as_bytes(), space.count_command()).await?;
            outcome.written.push(difference.write(&mut transaction).await?);
            transaction.push_typed(space.index.as_bytes(), space.count_command()).await?;
            ends.push(transaction.len);
        }
        // The next session rebuilds the global key from the rows, so it would go back if it had been ahead of them.
        transaction.end_stage();
        if let Some(global) = &mut self.global {
            global.write(&mut transaction).await?;
        }
        transaction.end_stage();
        for command in &self.commands {
            transaction.push(command.clone()).await?;
        }
        let mut sequences = Vec::new();
        for difference in differences {
            let before = self.sequences.get(&difference.change.space.id).copied().unwrap_or_default();
            let sequence = self
                .events
                .announce(&self.reader.keys, &mut transaction, difference, &batch.checkpoint, before)
                .await?;
            sequences.extend(sequence.map(|sequence| (&difference.change.space.id, sequence)));
        }
        if self.checkpoint != Some(batch.checkpoint) || !self.fields.is_empty() || !sequences.is_empty() {
            let mut state = cmd("HSET").arg(&self.state_key).arg(&batch.checkpoint.fields()).arg(&self.fields).take();
            sequences.iter().for_each(|(id, sequence)| _ = state.arg(sequence_field(id)).arg(sequence));
            transaction.push(state).await?;
        }
        for change in batch.changes.iter().filter(|change| matches!(change.milestone, Some(Milestone::Dropped { .. })))
        {
            let id = &change.space.id;
            transaction
                .push(cmd("HDEL").arg(&self.state_key).arg(&[id.field(), sequence_field(id), count_field(id)]).take())
                .await?;
        }

        if transaction.write_ahead().await? {
            self.rearm(false).await?;
        }
        let typed = std::mem::take(&mut transaction.typed);
        let (replies, arming) = transaction.execute(&self.arming(true), || self.sent.notify_waiters()).await?;
        let Some(replies) = replies else { return self.check_arming(arming).map(|_| false) };
        self.checkpoint = Some(batch.checkpoint);
        self.fields.clear();
        self.global.iter_mut().for_each(|global| global.retired.clear());
        self.sequences.extend(sequences.into_iter().map(|(id, sequence)| (id.clone(), sequence)));
        if let (false, Some(global)) = (self.check_arming(arming)?, &mut self.global) {
            global.read_foreign().await?;
        }
        outcome.counts = ends
            .iter()
            .map(|end| if let Some(&Value::Int(count)) = replies.get(end - 1) { count as u64 } else { 0 })
            .collect();

        for (difference, start) in differences.iter().zip([0].iter().chain(&ends)) {
            let id = &difference.change.space.id;
            if matches!(replies.get(*start), Some(&Value::Int(before)) if !self.counts.is_expected(id, before as u64)) {
                self.damage.report(id);
            }
        }

        // EXEC has no rollback. A command fails only on a key that someone gave another type.
        let mut wrong = BTreeSet::new();
        for (position, reply) in
            replies.into_iter().enumerate().filter(|(_, reply)| matches!(reply, Value::ServerError(_)))
        {
            or_empty(parse::<()>(reply))?;
            differences
                .get(ends.partition_point(|&end| end <= position))
                .inspect(|found| self.damage.report(&found.change.space.id));
            let key = typed.binary_search_by_key(&position, |(at, _)| *at).ok().map(|found| typed[found].1.clone());
            // Of the other commands, only those for the event stream can fail that way while `WATCH` holds.
            wrong.insert(key.unwrap_or_else(|| self.reader.keys.own("events").into_bytes()));
        }
        if !wrong.is_empty() {
            link.ask::<()>(cmd("UNLINK").arg(&wrong)).await?;
        }
        Ok(true)
    }
}
