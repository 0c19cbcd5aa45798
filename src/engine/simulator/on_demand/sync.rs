//! What the sync of an on-demand cache does after its snapshot. It stands for `engine/jobs/sync/present.rs`.

use super::keys::APPLICATION;
use crate::collect::{Collector, DeadIds};
use crate::engine::core::job::{SyncOrder, SyncReport};
use crate::engine::simulator::jobs::{collect, row_fails};
use crate::engine::simulator::queries::Query;
use crate::engine::simulator::redis::{Keys, STRAY, id_of, text_of};
use crate::engine::simulator::replica::Halt;
use crate::engine::simulator::tables::Tables;
use crate::store::{Answer, StaleEntry};

/// What it does next.
#[derive(Clone, Copy)]
pub enum Walk {
    /// It reads the present rows, from this position in the list on.
    Present(u8),
    Listed,
    Application,
    Strays,
    Done,
}

pub struct Walker<'a> {
    pub order: &'a SyncOrder,
    pub query: &'static Query,
    pub tables: &'a Tables,
    pub dead_letters: &'a DeadIds,
    pub collector: &'a mut Collector<'static>,
    pub keys: &'a Keys,
}

impl Walker<'_> {
    pub fn step(self, walk: Walk) -> Result<(Walk, Option<SyncReport>), Halt> {
        let Self { order, query, keys, .. } = self;
        let list = &keys.demanded.list;
        Ok(match walk {
            Walk::Present(from) if order.keeps_present => self.read_present(from)?,
            Walk::Listed if order.keeps_present => (Walk::Strays, None),
            Walk::Present(_) => (Walk::Listed, None),
            Walk::Listed => (Walk::Application, Some(SyncReport::Unwanted(list.keys().cloned().collect()))),
            Walk::Application => {
                let key = |&id| [APPLICATION.as_bytes(), &query.id_text(id)].concat();
                let stale = keys.demanded.application.keys().map(|id| StaleEntry { key: key(id), id: None });
                (Walk::Strays, query.invalidates().then(|| SyncReport::StaleEntries(stale.collect())))
            }
            Walk::Strays | Walk::Done => {
                let ids = keys.rows.keys().map(|&id| query.id_text(id)).chain(keys.has_stray.then(|| text_of(STRAY)));
                let strays = ids.filter(|id| list.get(id).is_none_or(|listing| listing.answer != Answer::Row));
                (Walk::Done, order.seeks_strays.then(|| SyncReport::Unwanted(strays.collect())))
            }
        })
    }

    fn read_present(self, from: u8) -> Result<(Walk, Option<SyncReport>), Halt> {
        let Self { query, tables, collector, .. } = self;
        let Some(first) = self.keys.demanded.list.keys().map(|id| id_of(id)).filter(|&id| id >= from).min() else {
            return Ok((Walk::Listed, None));
        };
        let page = self.keys.demanded.list.keys().filter(|id| id_of(id) == first);
        for id in page.filter(|id| !self.dead_letters.unreadable.contains(id)) {
            if query.is_id(id) && query.fails_on(tables, first) {
                return Err(row_fails());
            } else if query.is_id(id) {
                collect(collector, query, tables, first);
            }
            collector.delete_unseen([id]);
        }
        Ok((Walk::Present(first + 1), Some(SyncReport::Rows(std::mem::take(&mut collector.rows)))))
    }
}
