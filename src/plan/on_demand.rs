//! What a plan needs to hold only the rows that were asked for.
//!
//! A link map has an entry for each row of its table, which is what such a cache must avoid. So each read of an id also
//! asks which rows lie *beneath* it: those whose links lead there. When one of them is updated or deleted, the id is read
//! again, and no old link value is needed. **The first commit after a read that bears on its id either changes a row that
//! was beneath it, or brings a row whose new values lead there.**

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use postgres_protocol::escape::escape_literal;

use super::catalog::{Catalog, Oid};
use super::key_pattern::Spelling;
use super::statements::text_arrays;
use super::{Fill, Mode, Plan, Registration, id};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub struct OnDemand {
    /// How long a row stays after it was asked for.
    pub lifetime: Duration,
    pub beneath: Vec<Beneath>,
    /// For each part of the id: what it looks like, and the SQL of the type that it is compared as.
    id_parts: Vec<(Spelling, String)>,
    /// Only Postgres can tell whether a text is one of its values.
    has_opaque_part: bool,
}

/// A query for the rows of one table that lie beneath some ids. It takes the ids as a read does, and gives one value: a
/// JSON array that has for each id its parts and the identities of those rows, column by column, or NULL for them if they
/// are too many. It reads only so many rows for each id that it is given. Where those may not be all that some id needs, its
/// value is JSON's `null`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Beneath {
    pub sql: String,
    pub table: Oid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdCheck {
    /// No row can have it, and a query for it might fail.
    Invalid,
    Valid,
    /// See [`OnDemand::find_invalid`].
    Unsure,
}

impl Beneath {
    /// An id with more rows of one table beneath it counts as resting on all of that table.
    pub const MAX_ROWS: usize = 1000;

    /// What is remembered of the row with this `identity`. Two that are alike only cause a needless re-read.
    pub fn row(table: Oid, identity: &[u8]) -> u32 {
        xxhash_rust::xxh3::xxh3_64_with_seed(identity, table.into()) as u32
    }

    /// The same for every row of a table.
    pub fn any_row(table: Oid) -> u32 {
        Self::row(table, b"\0")
    }
}

impl OnDemand {
    /// `None` for a cache of all rows. `key` has the positions of the id's columns in the result.
    pub(super) fn of(
        registration: &Registration,
        plan: &Plan,
        key: &[usize],
        beneath: Vec<Beneath>,
        catalog: &Catalog,
    ) -> Result<Option<Self>, String> {
        let refuse = |problem: String| Err(format!("it cannot be filled on demand, {problem}"));
        if registration.fill == Fill::All {
            return Ok(None);
        } else if plan.top.is_some() {
            return refuse(
                "because whether a row is among the first depends on all the others. Fix: set fill to all".into(),
            );
        } else if plan.mode == Mode::Refresh {
            let why = plan.why_not_faster.as_deref().unwrap_or_default();
            let fix = if why.contains("Fix: ") { "" } else { ". Fix: set fill to all" };
            return refuse(format!("as its changes are not traced to ids: {why}{fix}"));
        } else if let Some(what) = plan.unobserved.first().filter(|_| !registration.invalidates.is_empty()) {
            return refuse(format!(
                "because it {what}, so nothing would show when an absent row is to be invalidated. Fix: remove that \
                 cause, or set fill to all"
            ));
        } else if !registration.lookups.is_empty() || !registration.sorted_by.is_empty() {
            return refuse(
                "because lookups and sorted sets need every row. Fix: remove those, or set fill to all".into(),
            );
        }
        let part =
            |&position: &usize| (Spelling::of(catalog, position), catalog.comparison_type(catalog.output[position].1));
        let id_parts = Vec::from_iter(key.iter().map(part));
        let is_opaque = |(spelling, kind): &(Spelling, String)| {
            *spelling == Spelling::Text && (kind != "text" || catalog.may_have_invalid_text)
        };
        Ok(Some(Self {
            lifetime: registration.ttl_seconds.map_or(DEFAULT_LIFETIME, |seconds| Duration::from_secs(seconds.into())),
            has_opaque_part: id_parts.iter().any(is_opaque),
            beneath,
            id_parts,
        }))
    }

    /// An id comes from a client, and may be any text.
    pub fn check(&self, id: &[u8]) -> IdCheck {
        let parts = id::split(id, self.id_parts.len());
        let fits = |(part, (spelling, _)): (&String, &(Spelling, String))| match spelling {
            Spelling::Integer => part.parse::<i64>().is_ok_and(|number| number.to_string() == *part),
            Spelling::Uuid => {
                part.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && part.bytes().all(|byte| spelling.allows(byte))
            }
            _ => !part.contains('\0'),
        };
        match parts.len() == self.id_parts.len() && parts.iter().zip(&self.id_parts).all(fits) {
            false => IdCheck::Invalid,
            true if self.has_opaque_part => IdCheck::Unsure,
            true => IdCheck::Valid,
        }
    }

    /// Statements that give the numbers, from 1, of those `ids` that are not of the id's types. They raise no error, so a
    /// flood of such ids takes one round trip and leaves nothing in the server's log.
    pub fn find_invalid(&self, ids: &[Vec<u8>]) -> String {
        // As Base64, since the database's encoding may lack a character.
        let encoded =
            |id: &Vec<u8>| id::split(id, self.id_parts.len()).iter().map(|it| Some(BASE64.encode(it))).collect();
        let arrays = text_arrays(self.id_parts.len(), ids.iter().map(encoded));
        let each = |sql: &dyn Fn(usize) -> String| Vec::from_iter((0..arrays.len()).map(sql)).join(", ");
        let block = format!(
            "DECLARE given record; refused bigint[] := '{{}}';
             BEGIN
                 PERFORM {};
                 FOR given IN SELECT * FROM unnest({}) WITH ORDINALITY ids({}, number) LOOP
                     BEGIN PERFORM {}; EXCEPTION WHEN others THEN refused := refused || given.number; END;
                 END LOOP;
                 PERFORM set_config('walcache.refused', refused::text, true);
             END",
            // A type that has been renamed must fail the read, and not every id.
            each(&|part| format!("NULL::{}", self.id_parts[part].1)),
            each(&|part| format!("{}::text[]", arrays[part])),
            each(&|part| format!("p{part}")),
            each(&|part| format!("convert_from(decode(given.p{part}, 'base64'), 'UTF8')::{}", self.id_parts[part].1)),
        );
        format!("DO {}; SELECT unnest(current_setting('walcache.refused')::bigint[])", escape_literal(&block))
    }
}
