//! What the core asks of a re-read, a full sync or a removal, and what each reports.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use pgwire_replication::Lsn;

use crate::collect::DeadIds;
use crate::error::{Error, Result};
use crate::plan::top::Ranking;
use crate::plan::{LinkColumns, Plan, Span, Sweep};
use crate::postgres::control::Writers;
use crate::postgres::read::Moment;
use crate::store::{CacheId, Rows, Size, Space, StaleEntry};

/// When more rows of one re-read fail, the query is likely at fault, and a full sync finds out.
pub(crate) const MAX_UNREADABLE: usize = 200;

/// Names one run, so that word from a run that was dismissed can be told apart.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub cache: CacheId,
    /// It rises with each job of a session.
    pub number: u64,
}

/// The commits that a job's snapshots must see, because the stream has brought them.
#[derive(Clone, Default)]
pub(crate) struct MustSee {
    /// They are all that end at or before this, and the one that is being read if it lies inside that.
    pub up_to: Lsn,
    /// Those of them that have changed the job's tables, and that the primary may not show yet.
    pub xids: Vec<u32>,
}

/// What a re-read is to read.
#[derive(Clone, Default)]
pub(crate) struct Targets {
    pub ids: HashSet<Vec<u8>>,
    /// Link values to look up first, by the position of their lookup in the plan.
    pub links: BTreeMap<usize, HashSet<Vec<u8>>>,
    /// Also the rows that the clock has changed.
    pub sweeps: bool,
}

/// One of them.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Id(&'a [u8]),
    Link(usize, &'a [u8]),
    Sweep,
    /// The present ids that have this row beneath them.
    Beneath(u32),
}

/// For some ids of an on-demand cache, the rows beneath each.
pub(crate) type RowsBeneath = HashMap<Vec<u8>, Arc<[u32]>>;

pub(crate) struct RereadOrder {
    pub job: Job,
    pub plan: Arc<Plan>,
    /// It differs whenever statements that were prepared for the plan may be out of date.
    pub plan_version: u64,
    pub targets: Arc<Targets>,
    /// Those of earlier re-reads, which a lookup through a spine may still need.
    pub recent: Vec<Arc<Targets>>,
    /// Of a top N, what Redis holds. Without it, any id that is found takes a full sync.
    pub ranking: Option<Arc<Ranking>>,
    /// It may run the whole query when a top N has too few rows left.
    pub may_run_whole: bool,
    /// See [`Record::read_between`](crate::store::Record::read_between).
    pub read_between: Option<Span>,
    pub must_see: MustSee,
    /// It must first wait out [`Writers::Committing`]. An earlier session may have streamed such a commit, and have left no
    /// work behind because its rows were absent.
    pub awaits_commits: bool,
    /// How long to rest before it starts.
    pub delay: Duration,
    /// How long the last one took.
    pub expected: Duration,
}

impl RereadOrder {
    /// The values that these columns have had in a spine's rows, here and in the recent re-reads.
    pub fn recent_values(&self, row: &LinkColumns) -> HashSet<&Vec<u8>> {
        let is_wanted = |at: usize| self.plan.lookups.get(at).is_some_and(|it| it.row == *row && !it.recent.is_empty());
        let links = self.recent.iter().chain([&self.targets]).flat_map(|targets| &targets.links);
        links.filter(|(at, _)| is_wanted(**at)).flat_map(|(_, values)| values).collect()
    }
}

pub(crate) enum RereadReport {
    /// On demand, the ids that its lookups have found. It reads none of them: the core knows which are present.
    Found(Vec<Vec<u8>>),
    /// On demand, this comes before the rows that were read in the same snapshot.
    Beneath(RowsBeneath),
    Rows(Rows, Seen),
    /// With the time that its queries took.
    Ended(Result<Traced>, Duration),
}

/// What some rows were read from.
#[derive(Clone, Copy)]
pub(crate) struct Seen {
    /// It is past every commit that their snapshot saw.
    pub lsn: Lsn,
    /// It holds the instant that their query took for now.
    pub instants: Option<Span>,
}

/// What a re-read has learnt of Postgres's clock.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Instants {
    /// Those of its queries.
    pub span: Option<Span>,
    /// The latest of any read so far.
    latest: Option<i64>,
    /// The cache must sweep by then.
    pub next_moment: Option<i64>,
}

impl Instants {
    pub fn after(read_between: Option<Span>) -> Self {
        Self { latest: read_between.map(|span| span.to), ..Self::default() }
    }

    /// A query has taken this for now.
    pub fn note(&mut self, instant: i64) {
        // The clock has stepped back, so a moment that had passed may be ahead again.
        if self.latest.replace(instant).is_some_and(|latest| instant < latest) {
            self.expect(instant);
        }
        self.span = Some(Span::at(instant).with(self.span));
    }

    pub fn expect(&mut self, moment: i64) {
        self.next_moment = Some(self.next_moment.map_or(moment, |next| next.min(moment)));
    }

    /// It has looked for the next moment at `instant`, and reads no row before that. Gives the instants until now.
    pub fn start_sweep(&mut self, instant: i64, sweep: &Sweep) -> Span {
        sweep.next_jump(instant).into_iter().for_each(|jump| self.expect(jump));
        Span::at(instant).with(self.span.replace(Span::at(instant)))
    }
}

#[derive(Debug)]
pub(crate) enum Traced {
    /// Every target has been read.
    All {
        /// The lookups, if there were any, saw no commit past this.
        lookups_saw: Lsn,
        instants: Instants,
        ranking: Option<Ranking>,
    },
    /// The changes bear on so many ids that a full sync is cheaper, or on a top N in a way that only one can follow.
    TooMany,
}

pub(crate) struct SyncOrder {
    pub job: Job,
    pub plan: Arc<Plan>,
    pub space: Arc<Space>,
    /// How long to rest before it starts.
    pub delay: Duration,
    /// How long the last one took, or [`Duration::MAX`] if this one is in no hurry.
    pub expected: Duration,
    /// On demand, the present rows are read again. Otherwise they are all forgotten.
    pub keeps_present: bool,
    /// Also check the keys of read models.
    pub thorough: bool,
    /// Also look through the whole database for stray keys.
    pub seeks_strays: bool,
    /// The transactions to wait out first. Their rows may be in neither stream nor snapshot.
    pub await_writers: Option<Writers>,
    /// Run the query to its end before any of its rows is reported.
    pub check_query_completes: bool,
    /// Then report [`SyncReport::Measured`].
    pub must_fit: bool,
    /// It counts against `--max-query-load`.
    pub is_budgeted: bool,
}

/// A sync awaits one of these after each report that has no rows.
pub(crate) enum SyncStep {
    Connect,
    TakeSnapshot {
        must_see: MustSee,
        dead_letters: DeadIds,
    },
    /// Report the query's rows, and a delete for each other id that Redis holds.
    Copy,
    /// Report a delete for each id that Redis holds, and then end with this error.
    Clear(Error),
    Fail(Error),
}

pub(crate) enum SyncReport {
    /// It has to wait for these, and awaits no step. The text completes "it waits for ...".
    Writers(Option<String>),
    /// Its rest is over, and the writers that it had to wait out have ended.
    Rested,
    /// It has a connection.
    Ready,
    /// For a direct cache, with the position of a marker that was written after the snapshot.
    Snapshot(Moment, Option<Lsn>),
    /// The size of the query's result, and of what Redis holds of the cache.
    Measured {
        result: Size,
        held: Size,
    },
    StaleEntries(Vec<StaleEntry>),
    /// Ids for an on-demand cache to forget.
    Unwanted(Vec<Vec<u8>>),
    Rows(Rows),
    /// With the time that its query took.
    Ended(Result<Synced>, Duration),
}

pub(crate) struct Synced {
    pub last_rows: Rows,
    pub count: u64,
    pub bytes: usize,
    /// The rows with a NULL id.
    pub skipped: u64,
    /// Of a top N, from the same snapshot.
    pub ranking: Option<Ranking>,
}

pub(crate) enum RemovalReport {
    /// Some keys of one cache.
    Keys(CacheId, Vec<Vec<u8>>),
    /// With the last keys of each cache.
    Ended(Result<Vec<(CacheId, Vec<Vec<u8>>)>>),
}
