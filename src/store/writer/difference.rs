//! What a change really changes in Redis.

use super::entries::EntryWrites;
use super::events::Events;
use super::names::NameWrites;
use super::old_rows::{OldRows, rows_after};
use super::templates::Templates;
use crate::error::Result;
use crate::store::batch::{Change, Milestone, Scrutiny};
use crate::store::reader::Reader;
use crate::store::rows::{Op, Row, Rows};

/// A change, less what Redis already holds.
pub(super) struct Difference<'a> {
    pub change: &'a Change,
    /// Each row to write or delete, and whether readers will see that as a change.
    pub rows: Vec<(Row<'a>, bool)>,
    pub entries: EntryWrites<'a>,
    pub names: NameWrites<'a>,
    /// For a snapshot event: the count, and the rows if they are few.
    pub snapshot: Option<(u64, Option<Rows>)>,
    pub mended: u64,
    /// Keys of sets and hashes that someone has, or may have, given a TTL.
    pub persist: Vec<Vec<u8>>,
}

impl<'a> Difference<'a> {
    pub async fn of(change: &'a Change, reader: &Reader, templates: &Templates, events: Events) -> Result<Self> {
        let space = &*change.space;
        let announces = events != Events::Off && space.channel().is_some();
        let snapshot_bytes = match change.milestone {
            Some(Milestone::Synced { announce: true, most_bytes }) if announces => Some(most_bytes),
            _ => None,
        };
        // A first fill has nothing worth comparing with. A delete of a row that was never cached is no event.
        // On demand, the core says what to invalidate, and only an audit has rows worth comparing.
        let model = space.model.as_ref().filter(|_| !space.is_on_demand);
        let is_routine_read = space.is_on_demand && change.scrutiny == Scrutiny::Trust;
        let needs_old = |row: &Row| model.is_some_and(|it| it.has_rules() || it.has_keys_by_row() && !row.exists());
        let compares = |row: &Row| row.op == Op::Offer && !change.quiet && !is_routine_read || needs_old(row);
        let invalidates = model.is_some_and(|model| model.invalidates());
        let looks_up = |row: &Row| {
            row.op == Op::Offer && compares(row)
                || snapshot_bytes.is_some()
                || row.op == Op::Delete && (announces && !change.quiet || invalidates || space.has_names)
        };
        let ids =
            |wanted: &dyn Fn(&Row) -> bool| change.rows.iter().filter(wanted).map(|row| row.id).collect::<Vec<_>>();
        let (compared, looked_up, named) =
            (ids(&compares), ids(&looks_up), if space.has_names { ids(&|_| true) } else { Vec::new() });
        let mut held = OldRows::new(change, reader, &compared);
        let checked =
            if change.scrutiny == Scrutiny::CheckExpiry && !space.id.is_link_map() { &compared[..] } else { &[] };
        let ((), indexed, listed, expiring) = tokio::try_join!(
            held.fetch(),
            reader.indexed(space, &looked_up),
            reader.names(space, &named),
            reader.expiring(checked, |id| space.plain_key(id).unwrap_or_default())
        )?;
        let (mut indexed, rewrite) = (indexed.into_iter(), change.scrutiny == Scrutiny::Rewrite);
        let (mut rows, mut growth, mut mended, mut entries) = (Vec::new(), 0, 0, EntryWrites::default());
        let (mut listed, mut names) = (listed.into_iter(), NameWrites::default());
        entries.remove_listed(change, reader).await?;
        for row in change.rows.iter().collect::<Vec<_>>() {
            let old = if compares(&row) { held.next().await? } else { None };
            let was_there = if looks_up(&row) { indexed.next() } else { None };
            growth += was_there.map_or(0, |was_there| i64::from(row.exists()) - i64::from(was_there));
            let listed = listed.next();
            if space.refusal(row).is_some() {
                // It was taken in under another template. The sync for the new one makes it a dead letter.
                continue;
            }
            if listed == Some(None) {
                names.add_unlisted(change, row, was_there == Some(true), old.as_deref());
            }
            let stays = listed.is_none_or(|listed| names.add(space, row, listed));
            let same = row.op == Op::Offer && old.as_deref() == Some(row.json) && was_there == Some(true);
            let may_be_missing = space.is_on_demand && old.is_none();
            mended += u64::from(row.op == Op::Offer && !change.quiet && !same && !may_be_missing);
            if !same || !stays || rewrite || expiring.contains(&row.id) {
                rows.push((row, announces && !change.quiet && !same && (row.exists() || was_there == Some(true))));
            }
            if needs_old(&row) {
                entries.add(space, row, old.as_deref(), rewrite);
                if !row.exists() && old.is_none() && was_there == Some(true) {
                    entries.delete(space.invalidated_by(row));
                }
            }
        }
        if space.has_names {
            names.finish(change, templates, reader).await?;
        }
        let mut snapshot = None;
        if let Some(most_bytes) = snapshot_bytes {
            let count = reader.count(space).await?;
            let rows = if most_bytes > 0 { rows_after(change, reader, most_bytes).await? } else { None };
            snapshot = Some((count.saturating_add_signed(growth), rows));
        }
        let mut persist = Vec::new();
        if rewrite && !change.quiet {
            persist.extend(entries.sets().map(<[u8]>::to_vec));
        }
        if change.scrutiny != Scrutiny::Trust && change.milestone.is_some() {
            persist.extend(reader.expiring(&space.lists(), Vec::clone).await?.into_iter().cloned());
        }
        Ok(Self { change, rows, entries, names, snapshot, mended, persist })
    }
}
