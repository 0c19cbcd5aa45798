//! Reads and checks the templates of `invalidates`.

use postgres_types::Type as BuiltIn;

use super::{Piece, column};
use crate::plan::catalog::Catalog;
use crate::plan::key_pattern::RESERVED;
use crate::plan::key_template;

pub(super) fn parse_template(
    template: &str,
    catalog: &Catalog,
    global_key: Option<&str>,
) -> Result<Vec<Piece>, String> {
    let (head, slots) = key_template::split(template)?;
    let mut pieces = vec![Piece::Text(head.to_owned())];
    for (name, text) in slots {
        pieces.push(match column(catalog, "invalidates", name) {
            Err(_) if name == "id" => Piece::Id,
            found => found.map(|(position, name)| Piece::Value(position, name))?,
        });
        pieces.push(Piece::Text(text.to_owned()));
    }
    // A value can be any text, so only what comes before the first one keeps the template away from our keys.
    let could_become = |key: &str| if pieces.len() > 1 { key.starts_with(head) } else { key == head };
    let reached = RESERVED.into_iter().find(|stem| head.starts_with(stem) || could_become(stem));
    match reached.or(global_key.filter(|key| could_become(key))) {
        Some(own) => Err(format!(
            "the template {template:?} could reach walcache's own keys ({own}). Fix: start it with a word of your own, as in app:{{id}}"
        )),
        None => Ok(pieces),
    }
}

/// Nothing but the id is known of a row that nobody has asked for.
pub(super) fn check_follows_from_id(
    template: &str,
    key: &[Piece],
    id_columns: &[String],
    catalog: &Catalog,
) -> Result<(), String> {
    for piece in key {
        let Piece::Value(position, name) = piece else { continue };
        let kind = catalog.base_type(catalog.output[*position].1).and_then(|base| BuiltIn::from_oid(base.oid));
        let problem = match kind {
            _ if !id_columns.contains(name) => "is no part of the id",
            Some(BuiltIn::BOOL | BuiltIn::TIMESTAMP | BuiltIn::TIMESTAMPTZ) => {
                "is spelt otherwise in an id than in JSON"
            }
            _ => continue,
        };
        return Err(format!(
            "the template {template:?} names {name:?}, which {problem}, and on demand only the id of a changed row is \
             known. Fix: take that column out of the template, or set fill to all"
        ));
    }
    Ok(())
}
