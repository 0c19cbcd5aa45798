//! Decides where a session's stream starts, and which caches need a full sync.
//!
//! Postgres is only ever told a position that Redis holds. So if the slot is not past the checkpoint, and the history
//! is the same, nothing was lost and the stream resumes there. Anything else is a gap: every cache gets a full sync,
//! and the stream starts at the present. A backlog that is skipped is a gap too, but the rows in Redis are then still right
//! for an earlier moment, so the caches are only `behind` and nobody looks for damage.

use pgwire_replication::Lsn;

use crate::error::{Error, Scope};
use crate::plan::Mode;
use crate::store::{Checkpoint, Origin, State};

/// What earlier sessions have learnt, and no session has yet acted on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Aftermath {
    pub remedy: Remedy,
    pub redis_is_full: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Remedy {
    #[default]
    Resume,
    SkipBacklog,
    SyncAll,
    NewSlot,
}

impl Aftermath {
    /// After another session has ended in `error`.
    pub fn and(self, error: &Error) -> Self {
        let remedy = match error.scope {
            Scope::Slot => Remedy::NewSlot,
            Scope::Gap => Remedy::SyncAll,
            Scope::Backlog => Remedy::SkipBacklog,
            _ => Remedy::Resume,
        };
        Self { remedy: self.remedy.max(remedy), redis_is_full: error.is("OOM") }
    }
}

/// What a session finds when it starts.
pub(crate) struct Present {
    pub origin: Origin,
    /// See [`State::nodes`].
    pub nodes: String,
    /// The slot's position, if it was there before.
    pub confirmed: Option<Lsn>,
    pub flushed: Lsn,
    pub remedy: Remedy,
}

impl Present {
    /// The checkpoint if the stream can go on from it, or else why not. Flags the caches that need a full sync.
    pub fn resume(&self, state: &mut State) -> Result<Checkpoint, &'static str> {
        let resumed = self.resumable(state);
        let same_server = state.origin.as_ref() == Some(&self.origin);
        if resumed.is_ok() && same_server && self.remedy == Remedy::SkipBacklog {
            state.records.values_mut().for_each(|record| (record.behind, record.read_ahead) = (true, 0));
            return Err("that is slower than a sync");
        }
        for record in state.records.values_mut() {
            // A crash or a failover can lose commits that a query had already seen.
            let is_safe =
                |at: Checkpoint| same_server || record.mode == Some(Mode::Direct) && record.read_ahead <= at.lsn.0;
            if !resumed.is_ok_and(is_safe) {
                // A replay must still leave alone the rows that are ahead of it. After a gap there is none.
                let horizon = if resumed.is_ok() { self.flushed.0 } else { 0 };
                (record.needs_sync, record.read_ahead) = (true, record.read_ahead.min(horizon));
            }
        }
        resumed
    }

    fn resumable(&self, state: &State) -> Result<Checkpoint, &'static str> {
        let (Some(checkpoint), Some(stored)) = (state.checkpoint, &state.origin) else {
            return Err("Redis has no checkpoint");
        };
        match self.confirmed {
            None => Err("the slot was lost"),
            _ if !stored.is_same_pipeline(&self.origin) => Err("Redis was filled from another database or slot"),
            _ if stored.publication != self.origin.publication => {
                Err("the publication was replaced, or its partitions changed")
            }
            // Some keys may be newer than the checkpoint, and replaying onto them would take them backwards.
            _ if state.nodes != self.nodes => {
                Err("a batch reached only some nodes, or a primary was replaced or flushed")
            }
            Some(confirmed) if confirmed > checkpoint.lsn => Err("the slot is past the checkpoint in Redis"),
            _ if checkpoint.lsn > self.flushed => Err("Postgres has gone back to an earlier point"),
            _ if self.remedy == Remedy::SyncAll => Err("the stream broke off"),
            Some(_) => Ok(checkpoint),
        }
    }

    /// Where the stream must start: at the checkpoint's last commit, if the slot can still repeat that.
    pub fn start(&self, checkpoint: &Checkpoint) -> Lsn {
        match (checkpoint.last_commit.lsn, self.confirmed) {
            (last_commit, Some(confirmed)) if last_commit > Lsn::ZERO => last_commit.max(confirmed),
            _ => checkpoint.lsn,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{CacheId, Record};

    /// Whether it resumes after `change`, and whether a direct cache, one that read ahead and a re-read one must sync.
    fn after(change: fn(&mut Present)) -> (bool, Vec<bool>) {
        let mut state = State::default();
        (state.origin, state.checkpoint) =
            (Some(Origin::default()), Some(Checkpoint { lsn: Lsn(20), ..Checkpoint::default() }));
        for (number, (mode, read_ahead)) in (0..).zip([(Mode::Direct, 20), (Mode::Direct, 21), (Mode::Reread, 0)]) {
            state
                .records
                .insert(CacheId::link_map(number), Record { mode: Some(mode), read_ahead, ..Record::default() });
        }
        let (origin, nodes, remedy) = Default::default();
        let mut present = Present { origin, nodes, remedy, confirmed: Some(Lsn(20)), flushed: Lsn(20) };
        change(&mut present);
        (present.resume(&mut state).is_ok(), state.records.values().map(|record| record.needs_sync).collect())
    }

    #[test]
    fn only_what_may_have_been_lost_is_synced() {
        assert_eq!(after(|_| ()), (true, vec![false; 3]));
        assert_eq!(after(|present| present.origin.timeline = 2), (true, vec![false, true, true]));
        assert_eq!(after(|present| present.remedy = Remedy::SkipBacklog), (false, vec![false; 3]));
        let gaps: [fn(&mut Present); 7] = [
            |present| present.confirmed = None,
            |present| present.confirmed = Some(Lsn(21)),
            |present| present.flushed = Lsn(19),
            |present| present.origin.system = "another".into(),
            |present| present.origin.publication = 2,
            |present| present.nodes = "another".into(),
            |present| present.remedy = Remedy::SyncAll,
        ];
        for (number, gap) in gaps.into_iter().enumerate() {
            assert_eq!(after(gap), (false, vec![true; 3]), "gap {number}");
        }
    }
}
