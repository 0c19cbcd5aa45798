//! What Redis holds of a change's rows, before the change is written.

use crate::error::Result;
use crate::store::reader::{PAGE, Reader};
use crate::store::{Change, Rows, Scrutiny, Space};

/// What Redis holds of some rows, fetched in pages. Nothing says beforehand how large a deleted row was.
pub(super) struct OldRows<'a> {
    change: &'a Change,
    reader: &'a Reader,
    ids: &'a [&'a [u8]],
    page: std::vec::IntoIter<Option<Vec<u8>>>,
    /// The largest so far.
    largest: Option<usize>,
}

impl<'a> OldRows<'a> {
    pub fn new(change: &'a Change, reader: &'a Reader, ids: &'a [&'a [u8]]) -> Self {
        Self { change, reader, ids, page: Vec::new().into_iter(), largest: None }
    }

    pub async fn fetch(&mut self) -> Result<()> {
        let Change { space, rows, scrutiny, .. } = self.change;
        let count = match self.largest {
            _ if self.ids.is_empty() => return Ok(()),
            None if space.model.is_some() && rows.iter().any(|row| !row.exists()) => 16,
            None => 4 * PAGE,
            Some(largest) => ((4 << 20) / (largest + 1)).clamp(1, 4 * PAGE),
        };
        let ids;
        (ids, self.ids) = self.ids.split_at(count.min(self.ids.len()));
        let mut page = self.reader.rows_of_size(space, ids, rows.bytes() + self.largest.unwrap_or(0)).await?;
        // The format or the TTL may just have changed, and with it the place of the rows' JSON.
        if *scrutiny == Scrutiny::Rewrite && page.contains(&None) {
            let elsewhere = Space { has_copies: !space.has_copies, ..Space::clone(space) };
            let others = self.reader.rows_of_size(&elsewhere, ids, rows.bytes()).await?;
            page = page.into_iter().zip(others).map(|(here, there)| here.or(there)).collect();
        }
        self.largest = page.iter().flatten().map(Vec::len).chain(self.largest).max().or(Some(0));
        self.page = page.into_iter();
        Ok(())
    }

    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        if self.page.len() == 0 {
            self.fetch().await?;
        }
        Ok(self.page.next().flatten())
    }
}

/// All of a cache's rows once `change` is written, unless they take more than `most_bytes`.
pub(super) async fn rows_after(change: &Change, reader: &Reader, most_bytes: usize) -> Result<Option<Rows>> {
    let (mut rows, mut bytes) = (Rows::default(), 0);
    let load = reader.each_row(&change.space, |row| {
        if change.rows.get(row.id).is_none() {
            rows.put(row);
            bytes += row.json.len();
        }
        bytes <= most_bytes
    });
    load.await?;
    change.rows.iter().for_each(|row| rows.put(row));
    Ok((bytes <= most_bytes).then_some(rows))
}
