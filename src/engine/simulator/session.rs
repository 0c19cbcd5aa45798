//! A session: the real core, with the driver's part played by the [`World`].

use std::collections::VecDeque;

use pgwire_replication::Lsn;

use super::checks::check_size;
use super::describe::{describe, describe_batch, describe_order};
use super::jobs::{Removal, Servers, Step, Sync, TOOK};
use super::on_demand::clients::Asked;
use super::queries::QUERIES;
use super::reread::Reread;
use super::stream::Stream;
use super::world::{World, trace};
use crate::engine::core::job::{SyncStep, Traced};
use crate::engine::core::protocol::{Caller, Effect, Fetch, Input};
use crate::engine::core::resume::{Aftermath, Present, Remedy};
use crate::engine::core::{Core, Start, StoredCache};
use crate::error::{Error, Result, Scope};
use crate::postgres::control::ServerSample;
use crate::store::{Batch, Checkpoint, Commit, Origin, Outcome, Record};

pub struct Session {
    pub core: Core,
    pub stream: Stream,
    origin: Origin,
    /// The batch that is on its way, with the reply once Redis has applied it.
    pub in_flight: Option<(Batch, Option<Outcome>)>,
    pub prompt: VecDeque<Input>,
    pub bulk: VecDeque<Input>,
    /// One that has been taken, and that the core has yet to get.
    pub sample: Option<ServerSample>,
    pub rereads: Vec<Reread>,
    pub syncs: Vec<Sync>,
    pub removal: Option<Removal>,
    /// Stands for the plans that were last sent.
    pub plans: Option<u64>,
    pub waits: Vec<Wait>,
    pub misses: Vec<Asked>,
}

/// A call of `wait`.
pub struct Wait {
    pub caller: Caller,
    pub lsn: Lsn,
    /// The fingerprint that each cache which it heeds should have had when it was called.
    pub wanted: [Option<u64>; 3],
    /// See [`Registry::edits`](super::registry::Registry::edits).
    pub edits: [u32; 3],
}

impl World {
    pub fn start_session(&mut self) {
        let now = self.now();
        if self.aftermath.remedy == Remedy::NewSlot {
            self.postgres.confirmed = None;
        }
        let origin = Origin { crash_epoch: self.postgres.crashes.to_string(), ..Origin::default() };
        let (mut state, sample) = (self.redis.claim(), self.postgres.sample(now.unix));
        let (confirmed, remedy) = (self.postgres.confirmed, self.aftermath.remedy);
        let present = Present { origin, nodes: String::new(), confirmed, flushed: sample.flushed, remedy };
        self.postgres.confirmed.get_or_insert(sample.flushed);
        let checkpoint = present.resume(&mut state).unwrap_or_else(|reason| {
            trace!(self, "cannot resume, as {reason}");
            self.met.extend((!state.records.is_empty()).then_some("a gap"));
            let last_commit = Commit { lsn: Lsn::ZERO, at: now.unix };
            Checkpoint { lsn: self.postgres.marker(now.unix), last_commit, partial: None }
        });
        let stream_from = present.start(&checkpoint);
        trace!(self, "a session starts at {}", checkpoint.lsn.0);
        self.link_replica();

        self.postgres.clock.note_sample(&sample, now.unix);

        let mut summary = None;
        let plans = self.registry.look(&mut summary).unwrap();
        self.checker.on_plans(&plans);
        let stored = |(id, record): (_, Record)| {
            let keys = self.redis.keys(&id);
            let listings = keys.resume_list().filter(|_| record.on_demand);
            StoredCache { dead_letters: keys.dead_letters.clone(), listings, id, record }
        };
        let caches = state.records.into_iter().map(stored).collect();
        let (memory, refusal, settled) = (self.redis.memory(), self.refusal.take(), self.settled.clone());
        let seed = self.random.u64(..);
        let start = Start { checkpoint, stream_from, caches, sample, plans, memory, refusal, settled, seed };
        self.session = Some(Session {
            core: Core::new(self.settings.clone(), start, now),
            stream: Stream::start(&self.postgres, stream_from),
            origin: present.origin,
            in_flight: None,
            prompt: VecDeque::new(),
            bulk: VecDeque::new(),
            sample: None,
            rereads: Vec::new(),
            syncs: Vec::new(),
            removal: None,
            plans: summary,
            waits: Vec::new(),
            misses: Vec::new(),
        });
        self.poll();
    }

    /// A batch that is on its way may still arrive.
    pub fn end_session(&mut self) {
        if self.random.bool() {
            self.apply_batch();
        }
        if let Some(Session { in_flight: Some((_, Some(_))), .. }) = self.session.take() {
            self.met.insert("a lost reply");
        }
    }

    /// Gives the core one input, and carries out what follows.
    pub fn feed(&mut self, input: Input) {
        trace!(self, "{}", describe(&input));
        let now = self.now();
        let Some(session) = &mut self.session else { return };
        if let Input::Sample(sample) = &input {
            self.postgres.clock.note_sample(sample, now.unix);
        }
        let handled = session.core.handle(now, input);
        self.go_on(handled);
    }

    /// Only a history that has changed under it, or a backlog, can make the core end its session.
    pub fn go_on(&mut self, handled: Result<()>) {
        match handled {
            Ok(()) => self.poll(),
            Err(error) => {
                trace!(self, "the session fails: {error}");
                assert!(matches!(error.scope, Scope::Gap | Scope::Backlog), "{error}");
                self.met.extend((error.scope == Scope::Backlog).then_some("a skipped backlog"));
                self.aftermath = self.aftermath.and(&error);
                self.end_session();
            }
        }
    }

    pub fn poll(&mut self) {
        let now = self.now();
        while let Some(session) = &mut self.session
            && let Some(effect) = session.core.poll(now)
        {
            match effect {
                Effect::Fetch(fetch) => {
                    self.met.extend(match fetch {
                        Fetch::LargeRows(..) => Some("large values fetched"),
                        Fetch::Links(..) => Some("old links fetched"),
                        Fetch::Ids(..) => None,
                    });
                    let fetched = self.redis.fetch(&fetch, self.random.usize(..8));
                    session.core.handle(now, Input::Fetched(fetched)).unwrap();
                }
                Effect::Commit(batch) => {
                    let is_tree = |&query: &usize| QUERIES[query].plan.lookups.iter().any(|it| it.is_recursive);
                    check_size(&batch, &self.settings, self.queries.iter().any(is_tree));
                    assert!(session.in_flight.replace((batch, None)).is_none(), "two batches are in flight");
                    self.checker.on_cut();
                }
                Effect::Reread(order) => {
                    trace!(self, "  {}", describe_order(&order));
                    self.activity.note_reread(&order);
                    session.rereads.push(Reread::new(order, now));
                }
                Effect::Sync(order) => {
                    trace!(self, "  sync {} of {} starts", order.job.number, order.job.cache);
                    self.met.extend((order.expected == std::time::Duration::MAX).then_some("an audit"));
                    session.syncs.push(Sync::new(order, now));
                }
                Effect::Proceed(job, step) => {
                    self.activity.snapshots += usize::from(matches!(step, SyncStep::Copy));
                    self.met.extend(matches!(step, SyncStep::Clear(_)).then_some("a fill that does not fit"));
                    if let Some(sync) = session.syncs.iter_mut().find(|sync| sync.job.number == job.number) {
                        sync.next = Some(step);
                    }
                }
                Effect::Dismiss(job) => {
                    session.core.handle(now, Input::Spent(job.number, TOOK)).unwrap();
                    session.rereads.retain(|reread| reread.order.job.number != job.number);
                    session.syncs.retain(|sync| sync.job.number != job.number);
                }
                Effect::Remove(spaces) => {
                    self.met.insert("a removal");
                    assert!(session.removal.replace(Removal { spaces, next: 1 }).is_none(), "two removals run");
                }
                Effect::Mark => {
                    self.met.insert("a marker for lookups");
                    self.postgres.marker(now.unix);
                }
                Effect::Reply(caller, answer) => {
                    if let Some(wait) = session.waits.extract_if(.., |wait| wait.caller == caller).last() {
                        trace!(self, "  the wait for {} ends: {answer:?}", wait.lsn.0);
                        self.on_answer(&wait, answer.is_ok());
                    } else if let Some(asked) = session.misses.extract_if(.., |it| it.caller == caller).last() {
                        trace!(self, "  the miss of {caller:?} ends: {answer:?}");
                        self.on_miss_answered(&asked, answer.is_ok());
                    }
                }
                Effect::Exit => {
                    self.met.insert("a stop");
                    self.postgres.confirmed = self.postgres.confirmed.max(Some(session.core.stored()));
                    self.session = None;
                }
                // The planner looks often enough by itself.
                Effect::Replan => {}
                Effect::Observe(stored) => stored.batch.note_settled(&mut self.settled),
            }
        }
        let waits_for_budget = self.session.as_ref().is_some_and(|session| session.core.waits_for_budget());
        self.activity.has_waited_for_budget |= waits_for_budget;
        self.met.extend(waits_for_budget.then_some("a wait for the budget"));
    }

    /// Lets Redis apply the batch that is on its way. Says whether there was one.
    pub fn apply_batch(&mut self) -> bool {
        let now = self.now().unix;
        let Some(Session { in_flight: Some((batch, reply @ None)), origin, core, misses, .. }) = &mut self.session
        else {
            return false;
        };
        if !self.redis.has_room_for(batch) {
            trace!(self, "Redis has no memory for {}", describe_batch(batch));
            self.met.insert("a refused batch");
            (self.refusal, self.session) = (Some(core.refusal_of(batch)), None);
            return true;
        }
        trace!(self, "Redis applies {}", describe_batch(batch));
        let damaged = &reply.insert(self.redis.commit(batch)).damaged;
        self.redis.state.origin = Some(origin.clone());
        self.aftermath = Aftermath::default();
        self.met.extend(batch.checkpoint.partial.map(|_| "pieces"));
        self.met.extend(batch.changes.iter().any(|change| !change.dead_letters.is_empty()).then_some("a dead letter"));
        self.met.extend(batch.changes.iter().any(|change| change.space.is_on_demand).then_some("an on-demand cache"));
        misses.iter_mut().for_each(|asked| asked.note_batch(batch));
        self.activity.note_batch(batch);
        self.checker.on_batch(batch, &self.redis, &self.postgres, &self.registry, damaged);
        self.checker.check_vouching(batch, &self.redis, &self.postgres, &self.registry, now);
        true
    }

    /// Lets the job at `position` take a step, or fail with `error`. Says whether it could.
    pub fn step_reread(&mut self, position: usize, error: Option<Error>) -> bool {
        let now = self.now();
        let Some(session) = self.session.as_mut().filter(|session| session.prompt.len() < 4) else { return false };
        let Some(reread) = session.rereads.get_mut(position) else { return false };
        let servers =
            &mut Servers { postgres: &mut self.postgres, redis: &mut self.redis, random: &mut self.random, now };
        let step = match error {
            Some(error) if error.scope == Scope::Row => reread.end(Ok(Traced::TooMany)),
            Some(error) => reread.end(Err(error)),
            None => reread.step(servers),
        };
        self.met.extend(reread.met.take());
        if let Step::Worked = step {
            trace!(self, "re-read {} runs a query, and is at {:?}", reread.order.job.number, reread.stage);
        }
        step.deliver(&mut session.prompt, || drop(session.rereads.remove(position)))
    }

    /// The same for a sync.
    pub fn step_sync(&mut self, position: usize, error: Option<Error>) -> bool {
        let now = self.now();
        let Some(session) = self.session.as_mut().filter(|session| session.bulk.len() < 2) else { return false };
        let Some(sync) = session.syncs.get_mut(position) else { return false };
        if self.slow_cache.as_ref() == Some(&sync.job.cache) && self.random.u8(..32) > 0 {
            return false;
        }
        let snapshots = self.postgres.snapshots.len();
        let servers =
            &mut Servers { postgres: &mut self.postgres, redis: &mut self.redis, random: &mut self.random, now };
        let step = match error {
            Some(error) => sync.end(Err(error)),
            None => sync.step(servers),
        };
        if self.postgres.snapshots.len() > snapshots {
            trace!(self, "sync {} takes its snapshot", sync.job.number);
        }
        step.deliver(&mut session.bulk, || drop(session.syncs.remove(position)))
    }

    pub fn step_removal(&mut self) -> bool {
        let Some(session) = &mut self.session else { return false };
        let Some(removal) = &mut session.removal else { return false };
        removal.step(&mut self.redis).deliver(&mut session.bulk, || session.removal = None)
    }
}

impl Step {
    /// Says whether the job got further.
    fn deliver(self, queue: &mut VecDeque<Input>, on_end: impl FnOnce()) -> bool {
        match self {
            Self::Blocked => return false,
            Self::Worked => {}
            Self::Reports(input) => queue.push_back(input),
            Self::Ends(input) => {
                queue.push_back(input);
                on_end();
            }
        }
        true
    }
}
