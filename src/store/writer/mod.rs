//! The one writer: a batch becomes one `MULTI`/`EXEC`, with its checkpoint, inside the [`fence`].

pub(super) mod aliases;
pub(super) mod cluster;
mod counts;
pub(super) mod damage;
mod difference;
mod entries;
pub(super) mod events;
mod evictions;
mod fence;
pub(super) mod global;
mod leases;
mod ledger;
mod memory;
mod names;
mod old_rows;
mod present;
mod rows;
mod scratch;
mod subscribers;
mod templates;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use redis::{Cmd, Value, cmd};
use tokio::sync::Notify;

use self::aliases::Aliases;
use self::counts::Counts;
use self::damage::Damage;
use self::difference::Difference;
use self::events::Events;
use self::evictions::Evictions;
use self::fence::{Fence, Watch};
use self::global::Global;
use self::leases::Leases;
use self::ledger::Ledger;
use self::memory::MemoryWatch;
use self::subscribers::Subscribers;
use super::connection::link::{Link, or_empty};
use super::connection::transaction::Transaction;
use super::state::to_json;
use super::{Address, Batch, Evicts, Memory, Milestone, Origin, Outcome, Reader, State};
use crate::error::{Error, Result, Scope};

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
    /// What [`State::nodes`] is between batches.
    pub nodes: String,
    /// See [`Outlets::events`](super::Outlets::events).
    pub event_overhead: Option<usize>,
    events: Events,
    fence: Fence,
    ledger: Ledger,
    global: Option<Global>,
    aliases: Aliases,
    leases: Leases,
    damage: Damage,
    evictions: Evictions,
    memory: MemoryWatch,
    subscribers: Subscribers,
}

/// A batch, worked out once and sent until it is applied.
struct Draft<'a> {
    batch: &'a Batch,
    /// For each of its changes.
    differences: Vec<Difference<'a>>,
    /// For aliases and leases.
    commands: Vec<Cmd>,
}

/// The replies of an `EXEC` that was applied.
struct Applied {
    replies: Vec<Value>,
    /// Where each change's are. The first and the last are its cache's count.
    spans: Vec<Range<usize>>,
    events: Range<usize>,
    event_bytes: usize,
    /// See [`Transaction::typed`].
    typed: Vec<(usize, Vec<u8>)>,
}

impl Writer {
    /// Makes `owner` the one whose commits apply, and gives the state that it starts from. `before` is what the
    /// state was a moment ago.
    pub async fn claim(
        address: &Address,
        reader: Reader,
        events: Events,
        owner: &str,
        before: &State,
    ) -> Result<(Self, State)> {
        let (damage, keys) = (Damage::default(), reader.keys.clone());
        let reported = (damage.clone(), keys.clone());
        let link = address.connect(move |push| reported.0.on_push(&reported.1, &push)).await?;
        // A report counts only for a cache that is watched, and the first may come before the claim.
        before.records.iter().for_each(|(id, record)| damage.watch(id, record, None));
        let is_tracking = damage.track(&link, &keys).await?;
        if link.cluster.is_some() {
            cluster::cut_off_earlier_writers(&link, &keys.state()).await?;
            cluster::hidden_shards(&link).await?.inspect(|warning| tracing::warn!("{warning}"));
        }
        // Before the claim, which forgets that key.
        if let Some(key) = before.global_key.clone().filter(|key| Some(key) != keys.global.as_ref()) {
            match Global::leave(key, before, &reader, &link).await {
                Err(error) if error.is_refusal() => {
                    tracing::warn!(%error, "the earlier global key is stale; delete it")
                }
                left => left?,
            }
        }
        let (fence, mut state) = Fence::claim(&link, &keys, owner).await?;
        state.records.iter().for_each(|(id, record)| damage.watch(id, record, None));

        let nodes = cluster::spread_over(&link).await?;
        let mut ledger = Ledger::resume(&state, Counts::resume(&state, &reader, &damage).await?);
        ledger.set("nodes", nodes.clone());
        let aliases = Aliases::resume(&state);
        let global = match keys.global.clone() {
            Some(key) => Some(Global::open(key, &state, aliases.labels(), reader.clone(), damage.clone()).await?),
            None => None,
        };
        // The first commit overwrites what has shown this damage, so it must also record it.
        for id in damage.drain() {
            if state.records.get_mut(&id).is_some_and(|record| !std::mem::replace(&mut record.needs_sync, true)) {
                tracing::warn!(cache = %id, "its keys were changed while walcache was away; repairing");
            }
        }
        let mut memory = MemoryWatch::default();
        memory.look(&link).await?;
        let writer = Self {
            sent: Arc::default(),
            event_overhead: events.overhead(address.known_nodes.lock().len()),
            leases: Leases::default(),
            evictions: Evictions::resume(state.evictions, is_tracking),
            subscribers: Subscribers::default(),
            link,
            reader,
            nodes,
            events,
            fence,
            ledger,
            global,
            aliases,
            damage,
            memory,
        };
        Ok((writer, state))
    }

    /// As it was at the last look, if Redis tells.
    pub fn memory(&self) -> Option<Memory> {
        self.memory.last
    }

    /// Says, with the next commit, which stream its checkpoint belongs to.
    pub fn set_origin(&mut self, origin: &Origin) {
        self.ledger.set("origin", to_json(origin));
    }

    pub async fn commit(&mut self, batch: &Batch) -> Result<Outcome> {
        if self.link.cluster.is_some() {
            self.guard_cluster(batch).await?;
        }
        for (space, record) in batch.changes.iter().filter_map(|change| Some((&change.space, change.record.as_ref()?)))
        {
            self.damage.watch(&space.id, record, Some(space));
        }
        self.damage.track_templates(&self.link, &self.reader.keys).await?;
        if batch.housekeeping {
            self.housekeeping(batch).await?;
        }
        self.leases.renew(batch, &self.link, &self.reader, &self.damage).await?;
        self.memory.refuse_unless_room(batch, &self.link).await?;
        let mut outcome = Outcome::default();
        let draft = self.draft(batch).await?;
        self.watch_sets(&draft).await?;
        for aborts in 1..=2 * MAX_ABORTS {
            if let Some(applied) = self.attempt(&draft, &mut outcome).await? {
                self.check_types(batch, &applied).await?;
                outcome.counts = self.check_counts(batch, &applied).await?;
                outcome.damaged = self.damage.take(&self.reader).await?;
                outcome.lost = self.damage.take_lost();
                self.pace_subscribers(&applied).await?;
                if self.memory.note_written(batch.weight) || batch.housekeeping {
                    outcome.memory = self.memory.look(&self.link).await?;
                }
                return Ok(outcome);
            }
            if aborts >= MAX_ABORTS {
                self.fence.rearm(Watch::State).await?;
            }
            if let Some(global) = &mut self.global {
                tracing::debug!(key = global.key, "rewriting the global key after someone else wrote to it");
                global.on_abort(&self.link, aborts < MAX_ABORTS).await?;
            }
        }
        Err(Error::busy("someone keeps writing to walcache's state hash"))
    }

    /// See [`cluster`].
    async fn guard_cluster(&mut self, batch: &Batch) -> Result<()> {
        if batch.housekeeping && cluster::spread_over(&self.link).await? != self.nodes {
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
            self.fence.store("nodes", "writing").await?;
            self.ledger.set("nodes", self.nodes.clone());
        }
        Ok(())
    }

    async fn housekeeping(&mut self, batch: &Batch) -> Result<()> {
        self.link.check_primary(&self.fence.state_key).await?;
        self.leases.read_clock(&self.link).await?;
        self.reader.touch_lists(batch.leases.iter().map(|lease| &*lease.space)).await?;
        // Every connection is used. One that was closed while idle has taken tracking with it, or fails every job.
        let (evicted, ()) = tokio::try_join!(evictions::count(&self.link), self.reader.link.ping())?;
        let look = self.evictions.look(evicted);
        if look.unreported {
            self.damage.report_evictable(self.memory.last.map_or(Evicts::AllKeys, |memory| memory.evicts));
        }
        look.to_store.iter().for_each(|count| self.ledger.set("evictions", count.to_string()));
        match &mut self.global {
            Some(global) => global.readmit(self.memory.last.map_or(u64::MAX, |memory| memory.free())).await,
            None => Ok(()),
        }
    }

    async fn draft<'a>(&mut self, batch: &'a Batch) -> Result<Draft<'a>> {
        let templates = self.damage.templates();
        let differences = batch.changes.iter().map(|it| Difference::of(it, &self.reader, &templates, self.events));
        let differences = futures_util::future::try_join_all(differences).await?;
        let relabel = self.aliases.apply(batch);
        if let Some(global) = &mut self.global {
            if relabel {
                global.relabel(self.aliases.labels());
            }
            for change in &batch.changes {
                global.apply(change).await?;
            }
            self.ledger.set_retired(&global.retired);
        }
        self.ledger.enter(batch);
        let mut commands = self.aliases.commands(&self.reader.keys, batch.housekeeping);
        commands.extend(self.leases.commands(batch, &self.reader.keys, self.events, &self.damage));
        Ok(Draft { batch, differences, commands })
    }

    /// Keeps our write from hiding someone else's to the same set. See [`damage`].
    async fn watch_sets(&self, draft: &Draft<'_>) -> Result<()> {
        let spaces = draft.batch.changes.iter().map(|change| &change.space);
        let hashes = spaces.flat_map(|space| [(space.has_copies, &space.copies), (space.has_names, &space.names)]);
        let hashes = hashes.filter_map(|(is_used, key)| is_used.then_some(key.as_bytes()));
        let sets = draft.differences.iter().flat_map(|difference| difference.entries.sets());
        let watched: Vec<_> = hashes.chain(sets).take(MAX_WATCHED_SETS).collect();
        if watched.is_empty() || self.link.is_spread() {
            return Ok(());
        }
        self.link.home.ask(cmd("WATCH").arg(watched)).await
    }

    /// Sends the draft once. `None` if a watched key had changed.
    async fn attempt(&mut self, draft: &Draft<'_>, outcome: &mut Outcome) -> Result<Option<Applied>> {
        let Draft { batch, differences, commands } = draft;
        let mut of_global = Vec::new();
        if let Some(global) = &mut self.global {
            of_global = global.commands(batch.spare, &mut self.memory, &self.link).await?;
            if let Some(names) = global.take_left_out() {
                self.ledger.set("left_out", to_json(&names));
                outcome.left_out = Some(names);
            }
        }
        let mut transaction = Transaction::new(&self.link);
        let mut spans = Vec::with_capacity(differences.len());
        outcome.written.clear();
        for difference in differences {
            difference.names.delete_left(&mut transaction).await?;
        }
        transaction.end_stage();
        for difference in differences {
            let (space, start) = (&difference.change.space, transaction.len);
            transaction.push_typed(space.id_list().as_bytes(), space.count_command()).await?;
            outcome.written.push(difference.write(&mut transaction).await?);
            transaction.push_typed(space.id_list().as_bytes(), space.count_command()).await?;
            spans.push(start..transaction.len);
        }
        // The next session rebuilds the global key from the rows, so it would go back if it had been ahead of them.
        transaction.end_stage();
        for command in of_global {
            transaction.push(command).await?;
        }
        transaction.end_stage();
        for command in commands {
            transaction.push(command.clone()).await?;
        }
        let (first_event, mut sequences, mut event_bytes) = (transaction.len, Vec::new(), 0);
        for difference in differences {
            let (id, keys) = (&difference.change.space.id, &self.reader.keys);
            let announced =
                self.events.announce(keys, &mut transaction, difference, &batch.checkpoint, self.ledger.sequence(id));
            if let Some((sequence, bytes)) = announced.await? {
                sequences.push((id, sequence));
                event_bytes += bytes;
            }
        }
        let events = first_event..transaction.len;
        for command in self.ledger.commands(&self.fence, batch, &sequences) {
            transaction.push(command).await?;
        }

        if transaction.write_ahead().await? {
            self.fence.rearm(Watch::State).await?;
        }
        let typed = std::mem::take(&mut transaction.typed);
        let arming = self.fence.arming(Watch::StateAndGlobal);
        let executed = transaction.execute(&arming, || self.sent.notify_waiters()).await;
        if executed.as_ref().is_err_and(|error| error.scope == Scope::Gap) {
            // The checkpoint has moved past what failed, and no later commit may get through to ask for a sync.
            _ = self.link.ask::<()>(cmd("HDEL").arg(&self.fence.state_key).arg("resume")).await;
        }
        let (replies, arming) = executed?;
        let Some(replies) = replies else { return self.fence.check(arming).map(|_| None) };

        self.fence.checkpoint = Some(batch.checkpoint);
        self.ledger.on_applied(batch, &sequences);
        let length = self.fence.check(arming)?;
        if let Some(global) = &mut self.global {
            global.on_applied();
            if length.is_some_and(|length| length != global.stored_len()) {
                global.read_foreign().await?;
            }
        }
        Ok(Some(Applied { replies, spans, events, event_bytes, typed }))
    }

    async fn pace_subscribers(&mut self, applied: &Applied) -> Result<()> {
        // `PUBLISH` counts only the subscribers of its own node.
        let is_heard = |reply: &Value| matches!(reply, &Value::Int(count) if count > 0 || self.link.cluster.is_some());
        if applied.replies.get(applied.events.clone()).unwrap_or_default().iter().any(is_heard) {
            self.subscribers.pace(applied.event_bytes, &self.link).await?;
        }
        Ok(())
    }

    /// Deletes the keys on which a command failed, because someone gave them another type.
    async fn check_types(&self, batch: &Batch, applied: &Applied) -> Result<()> {
        let mut wrong = BTreeSet::new();
        for (position, _) in
            applied.replies.iter().enumerate().filter(|(_, reply)| matches!(reply, Value::ServerError(_)))
        {
            let change = batch.changes.get(applied.spans.partition_point(|span| span.end <= position));
            change.inspect(|change| self.damage.report(&change.space.id));
            match applied.typed.binary_search_by_key(&position, |(at, _)| *at) {
                Ok(found) => _ = wrong.insert(applied.typed[found].1.clone()),
                Err(_) if position >= applied.events.start => {
                    _ = wrong.insert(self.reader.keys.own("events").into_bytes())
                }
                // The global key, on a cluster. Tracking or its length shows that, and it is set anew.
                Err(_) => {}
            }
        }
        if wrong.is_empty() { Ok(()) } else { self.link.ask(cmd("UNLINK").arg(&wrong)).await }
    }

    /// Gives each change's count of rows afterwards. One that was not as we had left it shows damage.
    async fn check_counts(&mut self, batch: &Batch, applied: &Applied) -> Result<Vec<u64>> {
        let count_at = |position| match applied.replies.get(position) {
            Some(&Value::Int(count)) => Some(count as u64),
            _ => None,
        };
        let mut counts = Vec::with_capacity(batch.changes.len());
        for (change, span) in batch.changes.iter().zip(&applied.spans) {
            let (id, count) = (&change.space.id, count_at(span.end - 1).unwrap_or(0));
            if count_at(span.start).is_some_and(|before| !self.ledger.counts.is_expected(&change.space, before)) {
                self.damage.report(id);
            }
            self.ledger.counts.note(change, count);
            match (&change.milestone, &mut self.global) {
                (Some(Milestone::Dropped), _) => self.damage.forget(id),
                (Some(Milestone::Synced { .. }), Some(global)) => global.check(&change.space, count).await?,
                _ => {}
            }
            counts.push(count);
        }
        Ok(counts)
    }
}
