//! The one writer: a batch becomes one `MULTI`/`EXEC`, with its checkpoint.
//!
//! Redis may be flushed, and another leader may take over, at any moment. So the state hash and `global:config` are
//! always under `WATCH`, re-armed right behind each `EXEC` and followed by a check that they are still ours. Whatever
//! touches them in between aborts the next `EXEC`.

use hashbrown::HashMap;
use redis::{Cmd, Value, cmd};

use super::batch::{Batch, Change, Milestone, Outcome};
use super::damage::Damage;
use super::events::{EventWriter, Events, MAX_SNAPSHOT_BYTES, STREAM_LENGTH};
use super::global::{Global, stored_rows};
use super::keys::{CacheId, Space};
use super::link::{Link, or_empty, parse};
use super::reader::{PAGE, Reader};
use super::rows::{Op, Row, Rows};
use super::state::{Checkpoint, FORMAT, Origin, State, sequence_field, to_json};
use super::transaction::Transaction;
use crate::error::{Error, Result};
use crate::settings::Config;

/// After this many aborts in a row, `global:config` is set whole and unwatched.
const MAX_ABORTS: usize = 3;

pub(crate) struct Writer {
    /// Shared with nobody: another user's `EXEC` would consume the `WATCH`.
    link: Link,
    reader: Reader,
    state_key: String,
    owner: String,
    events: Events,
    global: Option<Global>,
    damage: Damage,
    tracking: bool,
    /// Redis's `evicted_keys` at the last look, and whether tracking has reported each eviction since.
    evictions: (Option<u64>, bool),
    sequences: HashMap<CacheId, u64>,
    checkpoint: Option<Checkpoint>,
    /// Fields of the state hash that go with the next commit.
    fields: Vec<(String, String)>,
}

/// A change, less what Redis already holds.
struct Difference<'a> {
    change: &'a Change,
    /// Each row to write or delete, and whether readers will see that as a change.
    rows: Vec<(Row<'a>, bool)>,
    /// For a snapshot event: the count, and the rows if they are few.
    snapshot: Option<(u64, Option<Rows>)>,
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
        Transaction::new(&link).execute(&[]).await?;
        if !matches!(link.ask::<String>(cmd("TYPE").arg(&state_key)).await?.as_str(), "hash" | "none") {
            link.ask::<()>(cmd("UNLINK").arg(&state_key)).await?;
        }
        let mut claim = Transaction::new(&link);
        let global_key = config.keys.global.as_deref().unwrap_or_default();
        claim.push(cmd("HGETALL").arg(&state_key).take()).await?;
        claim.push(cmd("HSET").arg(&state_key).arg(&[("owner", owner), ("global_key", global_key)]).take()).await?;
        let (replies, _) = claim.execute(&[]).await?;
        let state = reader.state_from(parse(replies.into_iter().flatten().next().unwrap_or_default()))?;
        state.records.keys().for_each(|id| damage.watch(id));
        let mut writer = Self {
            owner: owner.to_owned(),
            events: config.events,
            global: None,
            evictions: (state.evictions, false),
            sequences: state.sequences.clone().into_iter().collect(),
            checkpoint: state.checkpoint,
            fields: vec![("format".into(), FORMAT.to_string()), ("left_out".into(), "[]".into())],
            link,
            reader,
            state_key,
            damage,
            tracking,
        };
        writer.rearm(true).await?;
        if let Some(key) = config.keys.global.clone() {
            writer.global = Some(Global::open(key, &state, writer.reader.clone(), writer.damage.clone()).await?);
        }
        Ok((writer, state))
    }

    /// Says, with the next commit, which stream its checkpoint belongs to.
    pub fn set_origin(&mut self, origin: &Origin) {
        self.fields.push(("origin".into(), to_json(origin)));
    }

    fn arming(&self, watch_global: bool) -> Vec<Cmd> {
        let global = self.reader.keys.global.as_ref();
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
        let length: usize = replies.next().map_or(Ok(0), |reply| or_empty(parse(reply)))?;
        Ok(self.global.as_ref().is_none_or(|global| global.stored_len() == length))
    }

    async fn rearm(&mut self, watch_global: bool) -> Result<()> {
        let mut pipeline = redis::pipe();
        pipeline.cmd("UNWATCH");
        self.arming(watch_global).into_iter().for_each(|command| _ = pipeline.add_command(command));
        let replies = self.link.send(&pipeline, 0).await?;
        self.check_arming(replies.into_iter().skip(1).collect()).map(drop)
    }

    pub async fn commit(&mut self, batch: &Batch) -> Result<Outcome> {
        if batch.housekeeping {
            self.housekeeping().await?;
        }
        let differences = batch.changes.iter().map(|change| self.difference(change));
        let differences = futures_util::future::try_join_all(differences).await?;
        let mut outcome = Outcome::default();
        if let Some(global) = &mut self.global {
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

        let mut aborts = 0;
        while !self.attempt(batch, &differences, &mut outcome.counts).await? {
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
            match (&change.milestone, &mut self.global) {
                (Some(Milestone::Dropped { .. }), _) => {
                    self.damage.forget(&change.space.id);
                    self.sequences.remove(&change.space.id);
                }
                (Some(Milestone::Synced { .. }), Some(global)) => global.check(&change.space, count).await?,
                _ => {}
            }
        }
        outcome.damaged = self.damage.take();
        Ok(outcome)
    }

    async fn housekeeping(&mut self) -> Result<()> {
        let evictions = self.reader.info("stats", "evicted_keys").await?;
        let (before, reported) = std::mem::replace(&mut self.evictions, (evictions, self.tracking));
        if evictions != before {
            self.fields.push(("evictions".into(), to_json(&evictions)));
            if !reported && before.is_some() && evictions > Some(0) {
                self.damage.report_all();
            }
        }
        match &mut self.global {
            Some(global) => global.readmit().await,
            None => Ok(()),
        }
    }

    async fn difference<'a>(&self, change: &'a Change) -> Result<Difference<'a>> {
        let space = &*change.space;
        let announces = self.events != Events::Off && space.id.name().is_some();
        let snapshot_bytes = match change.milestone {
            Some(Milestone::Synced { announce: true, bytes }) if announces => Some(bytes),
            _ => None,
        };
        // A first fill has nothing worth comparing with. A delete of a row that was never cached is no event.
        let compares = |row: &Row| row.op == Op::Offer && !change.quiet;
        let looks_up =
            |row: &Row| compares(row) || snapshot_bytes.is_some() || row.op == Op::Delete && announces && !change.quiet;
        let ids =
            |wanted: &dyn Fn(&Row) -> bool| change.rows.iter().filter(wanted).map(|row| row.id).collect::<Vec<_>>();
        let (compared, looked_up) = (ids(&compares), ids(&looks_up));
        let (held, indexed) =
            tokio::try_join!(self.reader.rows(space, &compared), self.reader.indexed(space, &looked_up))?;
        let (mut held, mut indexed) = (held.into_iter(), indexed.into_iter());
        let (mut rows, mut growth) = (Vec::new(), 0);
        for row in change.rows.iter() {
            let same = compares(&row) && held.next().flatten().as_deref() == Some(row.json);
            let was_there = if looks_up(&row) { indexed.next() } else { None };
            growth += was_there.map_or(0, |was_there| i64::from(row.exists()) - i64::from(was_there));
            if !(same && was_there == Some(true)) {
                rows.push((row, announces && !change.quiet && (row.exists() || was_there == Some(true))));
            }
        }
        let mut snapshot = None;
        if let Some(bytes) = snapshot_bytes {
            let count = self.reader.counts(std::slice::from_ref(&change.space)).await?.into_iter().sum::<u64>();
            let rows = if bytes <= 2 * MAX_SNAPSHOT_BYTES { self.rows_after(change).await? } else { None };
            snapshot = Some((count.saturating_add_signed(growth), rows));
        }
        Ok(Difference { change, rows, snapshot })
    }

    /// All of a cache's rows once `change` is written, unless they are far too many for a snapshot event.
    async fn rows_after(&self, change: &Change) -> Result<Option<Rows>> {
        let (mut rows, mut bytes) = (Rows::default(), 0);
        let load = stored_rows(&self.reader, &change.space, |row| {
            if change.rows.get(row.id).is_none() {
                rows.put(row);
                bytes += row.json.len();
            }
            bytes <= 2 * MAX_SNAPSHOT_BYTES
        });
        load.await?;
        change.rows.iter().for_each(|row| rows.put(row));
        Ok(Some(rows).filter(|_| bytes <= 2 * MAX_SNAPSHOT_BYTES))
    }

    /// Sends the batch once. Says whether it was applied.
    async fn attempt(&mut self, batch: &Batch, differences: &[Difference<'_>], counts: &mut Vec<u64>) -> Result<bool> {
        let link = self.link.clone();
        let mut transaction = Transaction::new(&link);
        // Where each change's commands end.
        let mut ends = Vec::with_capacity(differences.len());
        for difference in differences {
            write_rows(&mut transaction, difference).await?;
            transaction.push(difference.change.space.count_command()).await?;
            ends.push(transaction.len);
        }
        if let Some(global) = &mut self.global {
            global.write(&mut transaction).await?;
        }
        let first_event = transaction.len;
        let mut sequences = Vec::new();
        for difference in differences {
            let sequence = self.write_events(&mut transaction, difference, &batch.checkpoint).await?;
            sequences.extend(sequence.map(|sequence| (&difference.change.space.id, sequence)));
        }
        let events = first_event..transaction.len;
        if self.checkpoint != Some(batch.checkpoint) || !self.fields.is_empty() || !sequences.is_empty() {
            let mut state = cmd("HSET").arg(&self.state_key).arg(&batch.checkpoint.fields()).arg(&self.fields).take();
            sequences.iter().for_each(|(id, sequence)| _ = state.arg(sequence_field(id)).arg(sequence));
            transaction.push(state).await?;
        }
        for change in batch.changes.iter().filter(|change| matches!(change.milestone, Some(Milestone::Dropped { .. })))
        {
            let id = &change.space.id;
            transaction.push(cmd("HDEL").arg(&self.state_key).arg(id.field()).arg(sequence_field(id)).take()).await?;
        }

        let (replies, arming) = transaction.execute(&self.arming(true)).await?;
        let Some(replies) = replies else { return self.check_arming(arming).map(|_| false) };
        self.checkpoint = Some(batch.checkpoint);
        self.fields.clear();
        self.sequences.extend(sequences.into_iter().map(|(id, sequence)| (id.clone(), sequence)));
        if let (false, Some(global)) = (self.check_arming(arming)?, &mut self.global) {
            global.read_foreign().await?;
        }
        *counts = ends
            .iter()
            .map(|end| if let Some(&Value::Int(count)) = replies.get(end - 1) { count as u64 } else { 0 })
            .collect();

        // EXEC has no rollback. A command fails only on a key that someone gave another type.
        let mut cleared = None;
        for (position, reply) in
            replies.into_iter().enumerate().filter(|(_, reply)| matches!(reply, Value::ServerError(_)))
        {
            or_empty(parse::<()>(reply))?;
            let space = differences.get(ends.partition_point(|&end| end <= position)).map(|found| &found.change.space);
            if cleared.replace(space.map(|space| &space.id)) == Some(space.map(|space| &space.id)) {
                continue;
            }
            match space {
                Some(space) => self.clear_wrong_types(space).await?,
                None if events.contains(&position) => {
                    link.ask(cmd("UNLINK").arg(self.reader.keys.own("events"))).await?
                }
                None => return Err(Error::busy("a key of walcache's has the wrong type")),
            }
        }
        Ok(true)
    }

    async fn clear_wrong_types(&self, space: &Space) -> Result<()> {
        self.damage.report(&space.id);
        for (key, expected) in
            [(&space.index, if space.stem.is_some() { "set" } else { "hash" }), (&space.dead_letters, "hash")]
        {
            if self.link.ask::<String>(cmd("TYPE").arg(key)).await? != expected {
                self.link.ask::<()>(cmd("UNLINK").arg(key)).await?;
            }
        }
        Ok(())
    }

    /// Gives the cache's new sequence number if it had events.
    async fn write_events(
        &self,
        transaction: &mut Transaction<'_>,
        difference: &Difference<'_>,
        checkpoint: &Checkpoint,
    ) -> Result<Option<u64>> {
        let Change { space, milestone, .. } = difference.change;
        let (Some(name), Some(channel)) = (space.id.name(), space.channel()) else { return Ok(None) };
        let head = match self.events {
            Events::Off => return Ok(None),
            Events::Pubsub => cmd("PUBLISH").arg(channel).take(),
            Events::Stream => {
                cmd("XADD").arg(self.reader.keys.own("events")).arg(("MAXLEN", "~", STREAM_LENGTH, "*", "event")).take()
            }
        };
        let publish = |event: &[u8]| {
            let mut command = Cmd::with_capacity(head.args_iter().len() + 1, event.len() + channel.len() + 64);
            for arg in head.args_iter() {
                if let redis::Arg::Simple(bytes) = arg {
                    command.arg(bytes);
                }
            }
            command.arg(event);
            command
        };
        let before = self.sequences.get(&space.id).copied().unwrap_or_default();
        let mut events = EventWriter::new(name, checkpoint, before);
        for &(row, _) in difference.rows.iter().filter(|(_, announced)| *announced) {
            transaction.push(publish(events.row(row))).await?;
        }
        if let Some((count, rows)) = &difference.snapshot {
            transaction.push(publish(events.snapshot(*count, rows.as_ref()))).await?;
        }
        if let Some(Milestone::Dropped { .. }) = milestone {
            transaction.push(publish(events.drop())).await?;
        }
        Ok(Some(events.sequence).filter(|&after| after != before))
    }
}

/// The commands for a change's rows, index entries and dead letters.
async fn write_rows(transaction: &mut Transaction<'_>, difference: &Difference<'_>) -> Result<()> {
    let Change { space, dead_letters, milestone, .. } = difference.change;
    let mut scratch = Vec::new();
    for (exists, on_keys, on_fields, on_index) in [(true, "MSET", "HSET", "SADD"), (false, "UNLINK", "HDEL", "SREM")] {
        let mut rows = difference.rows.iter();
        loop {
            let mut values = space.row_command(on_keys, on_fields);
            let mut index = cmd(on_index).arg(&space.index).take();
            let (mut count, mut bytes) = (0, 0);
            while count < PAGE && bytes < 1 << 18 {
                let Some((row, _)) = rows.find(|(row, _)| row.exists() == exists) else { break };
                space.push_key(&mut values, row.id, &mut scratch);
                values.arg(exists.then_some(row.json));
                index.arg(row.id);
                (count, bytes) = (count + 1, bytes + row.json.len());
            }
            if count == 0 {
                break;
            }
            transaction.push(values).await?;
            if space.stem.is_some() {
                transaction.push(index).await?;
            }
        }
    }
    for (id, reason) in dead_letters {
        let verb = if reason.is_some() { "HSET" } else { "HDEL" };
        transaction.push(cmd(verb).arg(&space.dead_letters).arg(id).arg(reason).take()).await?;
    }
    if let Some(Milestone::Dropped { keys }) = milestone {
        let mut unlink = cmd("UNLINK").arg(&space.index).arg(&space.dead_letters).take();
        keys.iter().for_each(|id| space.push_key(&mut unlink, id, &mut scratch));
        transaction.push(unlink).await?;
    }
    Ok(())
}

impl Reader {
    /// Refuses to start beside a pipeline whose keys this one would overwrite.
    pub async fn check_neighbours(&self, state: &State, origin: &Origin, process: &str) -> Result<()> {
        if let (Some(theirs), Some(owner)) = (&state.origin, &state.owner)
            && (&theirs.system, &theirs.database, &theirs.slot) != (&origin.system, &origin.database, &origin.slot)
            && owner != process
            && self.is_listening(owner).await?
        {
            let (database, slot) = (&theirs.database, &theirs.slot);
            return Err(Error::session(format_args!(
                "a walcache for database {database}, slot {slot}, writes to these keys"
            ))
            .fix("give this one another --prefix, and its own --global-key"));
        }
        let Some(key) = self.keys.global.as_ref().filter(|&key| state.global_key.as_ref() != Some(key)) else {
            return Ok(());
        };
        if !self.link.ask::<bool>(cmd("EXISTS").arg(key)).await? {
            return Ok(());
        }
        let mut states = self.keys_like("*walcache:state".into());
        while let Some(page) = states.next().await? {
            for other in page.iter().filter(|other| **other != self.keys.state().as_bytes()) {
                // An ACL may keep us from reading it.
                let claimed = self.link.ask::<Option<String>>(cmd("HGET").arg(other).arg("global_key")).await;
                if claimed.ok().flatten().as_ref() == Some(key) {
                    let other = String::from_utf8_lossy(other);
                    return Err(Error::session(format_args!("{key} belongs to the pipeline whose state is in {other}"))
                        .fix(format_args!("give this one --global-key off, or another key; if that pipeline is gone for good, delete {other}")));
                }
            }
        }
        Ok(())
    }
}
