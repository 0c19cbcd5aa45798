//! Syncs and removals, cut into the steps between which anything else may happen, and what they share with re-reads.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::on_demand::sync::{Walk, Walker};
use super::postgres::Postgres;
use super::queries::Query;
use super::ranks;
use super::redis::{Redis, STRAY, text_of};
use super::replica::{Halt, Reading};
use super::tables::{IDS, Id, Table, Tables};
use crate::collect::{Collector, DeadIds};
use crate::engine::core::job::{Job, RemovalReport, SyncOrder, SyncReport, SyncStep, Synced};
use crate::engine::core::protocol::Input;
use crate::engine::replica::choice::Reader;
use crate::error::{Error, Result, Scope};
use crate::pgoutput::Value;
use crate::plan::Mode;
use crate::position::Now;
use crate::postgres::control::Writers;
use crate::postgres::read::Moment;
use crate::store::{Size, Space};

/// What a job works on.
pub struct Servers<'a> {
    pub postgres: &'a mut Postgres,
    pub redis: &'a mut Redis,
    pub random: &'a mut Rng,
    pub now: Now,
}

/// What a step comes to.
pub enum Step {
    /// It waits for the clock, a transaction or the core.
    Blocked,
    Worked,
    Reports(Input),
    /// The same, as its last.
    Ends(Input),
}

/// The time that every query is said to take, so that rests are not zero.
pub const TOOK: Duration = Duration::from_millis(2);

pub fn collect(collector: &mut Collector<'_>, query: &Query, tables: &Tables, id: Id) {
    if let Some(texts) = query.texts(tables, id) {
        collector.add(|column| texts[column].as_ref().map_or(Value::Null, |text| Value::Text(text.as_bytes())));
    }
}

pub fn row_fails() -> Halt {
    Halt::Failed(Error::new(Scope::Row, "a row fails"))
}

pub struct Sync {
    pub job: Job,
    order: SyncOrder,
    query: &'static Query,
    phase: Phase,
    reading: Reading,
    /// The core's last word, which it has yet to act on.
    pub next: Option<SyncStep>,
    /// What its snapshot sees.
    tables: Tables,
    dead_letters: DeadIds,
    collector: Collector<'static>,
}

enum Phase {
    Resting(Duration),
    AwaitingWriters(Vec<u32>),
    Rested,
    Ready,
    Marking(Moment),
    CatchingUp,
    /// With whether Redis had any row before.
    Measured(bool),
    /// With the next id, and whether Redis had any row before.
    Copying(Id, bool),
    /// It looks for the ids in Redis that the result lacks, from this one on.
    Scanning(Id),
    OnDemand(Walk),
}

impl Sync {
    pub fn new(order: SyncOrder, now: Now) -> Self {
        let query = Query::of(&order.plan);
        Self {
            job: order.job.clone(),
            phase: Phase::Resting(now.monotonic + order.delay),
            reading: Reading::new(Reader::Syncs(order.job.cache.clone())),
            next: None,
            tables: Tables::default(),
            dead_letters: DeadIds::default(),
            collector: Collector::new(&query.plan.shape, &[]),
            query,
            order,
        }
    }

    pub fn step(&mut self, servers: &mut Servers<'_>) -> Step {
        let outcome = match self.advance(servers) {
            Ok(SyncReport::Ended(outcome, _)) => outcome,
            Ok(report) => return Step::Reports(Input::Sync(self.job.clone(), report)),
            Err(Halt::Blocked) => return Step::Blocked,
            Err(Halt::Worked) => return Step::Worked,
            Err(Halt::Failed(error)) => Err(error),
        };
        self.end(self.reading.finish(servers.postgres, outcome, servers.now))
    }

    /// Gives its next report.
    fn advance(&mut self, servers: &mut Servers<'_>) -> Result<SyncReport, Halt> {
        let Servers { postgres, redis, random, now } = servers;
        let mut report = None;
        self.phase = match (&self.phase, &mut self.next) {
            (Phase::Resting(until), _) if now.monotonic >= *until => {
                let tables = self.order.plan.sources.iter().map(|source| Table::of(source.table));
                let mut xids = postgres.writers(&Vec::from_iter(tables.filter(|_| self.order.await_writers.is_some())));
                if self.order.await_writers == Some(Writers::Committing) {
                    xids.retain(|&xid| postgres.open.iter().all(|open| open.xid != xid));
                }
                Phase::AwaitingWriters(xids)
            }
            (Phase::AwaitingWriters(xids), _) if postgres.have_ended(xids) => {
                report = Some(SyncReport::Rested);
                Phase::Rested
            }
            (Phase::Rested, Some(SyncStep::Connect)) => {
                self.reading.choose(servers, None)?;
                report = Some(SyncReport::Ready);
                Phase::Ready
            }
            (Phase::Ready, Some(SyncStep::TakeSnapshot { must_see, dead_letters })) => {
                let (tables, moment) = self.reading.begin(postgres, must_see, *now)?;
                (self.tables, self.dead_letters, self.next) = (tables, std::mem::take(dead_letters), None);
                Phase::Marking(moment)
            }
            (Phase::Marking(moment), _) => {
                let marker = (self.order.plan.mode == Mode::Direct).then(|| postgres.marker(now.unix));
                report = Some(SyncReport::Snapshot(moment.clone(), marker));
                Phase::CatchingUp
            }
            (Phase::CatchingUp, Some(SyncStep::Copy)) if self.query.is_on_demand() => Phase::OnDemand(Walk::Present(0)),
            (Phase::OnDemand(Walk::Done), _) => return Ok(self.last_report()),
            (&Phase::OnDemand(walk), _) => {
                let Self { order, query, tables, dead_letters, collector, .. } = self;
                let walker =
                    Walker { order, query, tables, dead_letters, collector, keys: redis.keys(&order.job.cache) };
                let next;
                (next, report) = walker.step(walk)?;
                Phase::OnDemand(next)
            }
            (Phase::CatchingUp, Some(SyncStep::Copy)) => {
                if self.order.check_query_completes && IDS.into_iter().any(|id| self.fails_on(id)) {
                    return Err(row_fails());
                }
                redis.keys(&self.job.cache).is_half_synced = true;
                let held = redis.keys(&self.job.cache).rows.len();
                if self.order.must_fit {
                    let size = |rows| Size { rows: rows as u64, bytes: rows as u64 * 30, largest: 0 };
                    let rows = IDS.filter(|&id| self.query.row(&self.tables, id).is_some()).count();
                    (report, self.next) = (Some(SyncReport::Measured { result: size(rows), held: size(held) }), None);
                }
                if self.order.must_fit { Phase::Measured(held > 0) } else { Phase::Copying(1, held > 0) }
            }
            (&Phase::Measured(had_rows), Some(SyncStep::Copy)) => Phase::Copying(1, had_rows),
            (Phase::Measured(_), Some(SyncStep::Clear(error))) => {
                self.collector.delete_unseen(&Vec::from_iter(
                    redis.keys(&self.job.cache).rows.keys().map(|&id| self.query.id_text(id)),
                ));
                (report, self.next) = (
                    Some(SyncReport::Rows(std::mem::take(&mut self.collector.rows))),
                    Some(SyncStep::Fail(error.clone())),
                );
                Phase::Measured(false)
            }
            (Phase::Measured(_), Some(SyncStep::Fail(error))) => {
                let error = error.clone();
                return Err(Halt::Failed(error));
            }
            (&Phase::Copying(id, had_rows), _) if IDS.contains(&id) => {
                if self.fails_on(id) {
                    return Err(row_fails());
                } else if !self.leaves_out(id) && self.query.row(&self.tables, id).is_some() {
                    collect(&mut self.collector, self.query, &self.tables, id);
                }
                report = self.chunk(random);
                Phase::Copying(id + 1, had_rows)
            }
            (&Phase::Copying(_, had_rows), _) => {
                self.collector.account_for(&self.dead_letters);
                Phase::Scanning(if had_rows || self.order.thorough { 1 } else { STRAY })
            }
            (&Phase::Scanning(id), _) if IDS.contains(&id) => {
                if redis.keys(&self.job.cache).rows.contains_key(&id) {
                    self.collector.delete_unseen([&self.query.id_text(id)]);
                }
                report = self.chunk(random);
                Phase::Scanning(id + 1)
            }
            (Phase::Scanning(_), _) => {
                if self.order.seeks_strays && redis.keys(&self.job.cache).has_stray {
                    self.collector.delete_unseen([&text_of(STRAY)]);
                }
                return Ok(self.last_report());
            }
            _ => return Err(Halt::Blocked),
        };
        report.ok_or(Halt::Worked)
    }

    fn last_report(&mut self) -> SyncReport {
        let last_rows = std::mem::take(&mut self.collector.rows);
        let Collector { count, bytes, skipped, .. } = self.collector;
        let ranking = self.query.plan.top.as_ref().and_then(|_| ranks::whole(self.query, &self.tables));
        SyncReport::Ended(Ok(Synced { last_rows, count, bytes, skipped, ranking }), TOOK)
    }

    fn leaves_out(&self, id: Id) -> bool {
        self.dead_letters.unreadable.contains(&text_of(id))
    }

    fn fails_on(&self, id: Id) -> bool {
        self.query.fails_on(&self.tables, id) && !self.leaves_out(id)
    }

    fn chunk(&mut self, random: &mut Rng) -> Option<SyncReport> {
        let is_full = self.collector.rows.weight() > 0 && random.u8(..4) == 0;
        is_full.then(|| SyncReport::Rows(std::mem::take(&mut self.collector.rows)))
    }

    pub fn end(&self, outcome: Result<Synced>) -> Step {
        Step::Ends(Input::Sync(self.job.clone(), SyncReport::Ended(outcome, TOOK)))
    }
}

pub struct Removal {
    pub spaces: Vec<Arc<Space>>,
    /// The next id to look for.
    pub next: Id,
}

impl Removal {
    pub fn step(&mut self, redis: &mut Redis) -> Step {
        let mut keys_from = |space: &Arc<Space>, first, last| {
            let keys = redis.keys(&space.id);
            let ids = keys.rows.keys().copied().chain(keys.has_stray.then_some(STRAY));
            (space.id.clone(), ids.filter(|id| (first..=last).contains(id)).map(text_of).collect())
        };
        if let ([space], true) = (&self.spaces[..], self.next < *IDS.end()) {
            let (id, keys) = keys_from(space, self.next, self.next);
            self.next += 1;
            return Step::Reports(Input::Removal(RemovalReport::Keys(id, keys)));
        }
        let last_keys = self.spaces.iter().map(|space| keys_from(space, self.next, STRAY)).collect();
        Step::Ends(Input::Removal(RemovalReport::Ended(Ok(last_keys))))
    }
}
