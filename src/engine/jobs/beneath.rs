//! Reads which rows lie beneath the ids of an on-demand cache.

use std::collections::HashMap;

use super::lookups::answer;
use crate::engine::core::job::RowsBeneath;
use crate::error::{Error, Result};
use crate::plan::{Beneath, id};
use crate::postgres::read::Results;

/// The parts of an id, and each column of the rows' identities unless the rows are too many.
type Answer = (Vec<String>, Option<Vec<Vec<String>>>);

/// The next rows of `results` are those of `queries`. `None` if they must be asked for fewer ids at once.
pub(super) async fn take(results: &mut Results, queries: &[Beneath]) -> Result<Option<RowsBeneath>> {
    let mut all = HashMap::<_, Vec<_>>::new();
    for &Beneath { table, .. } in queries {
        let json = answer(results).await?.unwrap_or_else(|| "[]".into());
        let answers: Option<Vec<Answer>> = serde_json::from_str(&json).map_err(Error::cache)?;
        let Some(answers) = answers else { return Ok(None) };
        for (parts, columns) in answers {
            let rows = all.entry(id::of_texts(parts.iter())).or_default();
            let Some(columns) = columns else {
                rows.push(Beneath::any_row(table));
                continue;
            };
            let identity = |row: usize| id::of_texts(columns.iter().map(|column| &column[row]));
            let count = columns.iter().map(Vec::len).min().unwrap_or(0);
            rows.extend((0..count).map(|row| Beneath::row(table, &identity(row))));
        }
    }
    // In order, so that a listing changes only when its rows do.
    let sorted = |(id, mut rows): (Vec<u8>, Vec<u32>)| {
        rows.sort_unstable();
        rows.dedup();
        (id, rows.into())
    };
    Ok(Some(all.into_iter().map(sorted).collect()))
}
