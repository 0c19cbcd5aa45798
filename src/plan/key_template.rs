//! The names of a cache's row keys, where its registration chooses them.
//!
//! Values may be any text, so `{a}:{b}` would give one key to the ids `x:y, z` and `x, y:z`. Text that another value
//! follows is therefore escaped. **A key reads back as one id at most.**

use serde_json::{Value, json};

use super::catalog::Catalog;
use super::fields::Fields;
use super::key_pattern::{KeyPattern, RESERVED, Spelling};
use super::model::column;
use super::{Plan, id};
use crate::pgoutput;

const MAX_BYTES: usize = 255;
const UUID_BYTES: usize = 36;

#[derive(Clone, Debug, PartialEq)]
pub struct KeyTemplate {
    /// What every key starts with, after the prefix.
    pub head: String,
    slots: Vec<Slot>,
    /// How many columns form the id.
    id_parts: usize,
    /// The keys that it gives.
    pub pattern: KeyPattern,
    /// Some value could make its key one of walcache's own.
    may_trespass: bool,
    /// As it reads after the prefix.
    global_key: Option<String>,
}

/// A value, and the text that follows it.
#[derive(Clone, Debug, PartialEq)]
struct Slot {
    source: Source,
    column: String,
    spelling: Spelling,
    tail: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    /// The id's column with this number.
    IdPart(usize),
    /// The result's column at this position.
    Column(usize),
}

/// A name in braces, and the text after it.
type Named<'a> = (&'a str, &'a str);

/// Also gives the text before the first name.
pub(super) fn split(template: &str) -> Result<(&str, Vec<Named<'_>>), String> {
    let mut parts = template.split('{');
    let head = parts.next().unwrap_or_default();
    let unclosed = || format!("the template {template:?} has a {{ without its }}. Fix: close it");
    let slots = parts.map(|part| part.split_once('}').map(|(name, tail)| (name.trim(), tail)).ok_or_else(unclosed));
    Ok((head, slots.collect::<Result<_, _>>()?))
}

impl KeyTemplate {
    /// `catalog` is that of the query's whole result, with the columns that `plan` leaves out.
    pub fn new(template: &str, plan: &Plan, catalog: &Catalog, global_key: Option<&str>) -> Result<Self, String> {
        Self::parse(template, &plan.id_names(), catalog, &catalog.without(&plan.left_out), global_key)
    }

    fn parse(
        template: &str,
        id_columns: &[&str],
        whole: &Catalog,
        cached: &Catalog,
        global_key: Option<&str>,
    ) -> Result<Self, String> {
        let refuse = |problem: &str, fix: &str| Err(format!("the key_template {template:?} {problem}. Fix: {fix}"));
        if template.len() > MAX_BYTES {
            return Err(format!("key_template is longer than {MAX_BYTES} bytes. Fix: shorten it"));
        }
        let (head, named) = split(template)?;
        let id_slot = |part: usize, tail: &str| {
            let position = whole.output.iter().position(|(name, _)| name == id_columns[part]);
            let spelling = position.map_or(Spelling::Text, |position| Spelling::of(whole, position));
            Slot { source: Source::IdPart(part), column: id_columns[part].into(), spelling, tail: tail.into() }
        };
        let mut slots = Vec::new();
        for (name, tail) in named {
            let found = column(whole, "key_template", name);
            match found.as_ref().map(|(_, name)| id_columns.iter().position(|column| column == name)) {
                Ok(Some(part)) => slots.push(id_slot(part, tail)),
                Err(_) if name.eq_ignore_ascii_case("id") => {
                    let is_last = |part| part + 1 == id_columns.len();
                    slots.extend(
                        (0..id_columns.len()).map(|part| id_slot(part, if is_last(part) { tail } else { ":" })),
                    );
                }
                _ => {
                    let (position, column) = column(cached, "key_template", name)?;
                    let spelling = Spelling::of(cached, position);
                    slots.push(Slot { source: Source::Column(position), column, spelling, tail: tail.into() });
                }
            }
        }
        if head.contains('}') || slots.iter().any(|slot| slot.tail.contains('}')) {
            return refuse("has a } without its {", "remove it");
        }
        let is_named = |part: &usize| slots.iter().any(|slot| slot.source == Source::IdPart(*part));
        if let Some(part) = (0..id_columns.len()).find(|part| !is_named(part)) {
            let column = id_columns[part];
            return refuse(
                &format!("lacks {column:?} of the id, so rows could share a key"),
                &format!("add {{{column}}}"),
            );
        }
        for slot in slots.iter_mut().rev().skip(1) {
            match (slot.spelling, slot.tail.bytes().next()) {
                (Spelling::Uuid, _) | (Spelling::Integer, Some(..b'0' | b':'..)) => {}
                (Spelling::Text, Some(end)) if end.is_ascii_punctuation() && end != b'\\' => {
                    slot.spelling = Spelling::Escaped(end)
                }
                _ => return refuse(&format!("does not show where {{{}}} ends", slot.column), "put a : right after it"),
            }
        }
        let pattern = KeyPattern::default().text(head);
        let pattern = slots.iter().fold(pattern, |pattern, slot| pattern.value(slot.spelling).text(&slot.tail));
        // Only a few values do harm at the start of `{tenant}:order:{id}`, such as `walcache`. Their rows get no key.
        let starts_with_text =
            head.is_empty() && slots.first().is_some_and(|it| matches!(it.spelling, Spelling::Escaped(_)));
        let reached = pattern.reaches(global_key);
        if let Some(own) = reached.filter(|_| !starts_with_text) {
            let problem = format!("could reach walcache's own keys ({own})");
            return refuse(&problem, "start it with a word of your own, as in app:{id}");
        }
        let (may_trespass, global_key) = (reached.is_some(), global_key.map(str::to_owned));
        Ok(Self { head: head.into(), slots, id_parts: id_columns.len(), pattern, may_trespass, global_key })
    }

    /// Whether a key takes more of its row than the id.
    pub fn needs_row(&self) -> bool {
        self.slots.iter().any(|slot| matches!(slot.source, Source::Column(_)))
    }

    /// Appends a row's key, without the prefix. `None` if a value is NULL, or `json` is needed and is no row.
    pub fn write_key(&self, id: &[u8], json: &[u8], out: &mut Vec<u8>) -> Option<()> {
        let parts = if self.id_parts > 1 { id::split(id, self.id_parts) } else { Vec::new() };
        let fields = if self.needs_row() { Fields::of(json) } else { Fields(Vec::new()) };
        out.extend_from_slice(self.head.as_bytes());
        for slot in &self.slots {
            let value = match slot.source {
                Source::IdPart(_) if self.id_parts == 1 => id,
                Source::IdPart(part) => parts.get(part)?.as_bytes(),
                Source::Column(position) => fields.get(position, &slot.column)?,
            };
            match slot.spelling {
                Spelling::Escaped(end) => id::escape(value, end, out),
                _ => out.extend_from_slice(value),
            }
            out.extend_from_slice(slot.tail.as_bytes());
        }
        Some(())
    }

    /// Why a row can have no key, if so.
    pub fn refusal(&self, id: &[u8], json: &[u8]) -> Option<&'static str> {
        let mut key = Vec::new();
        if !self.needs_row() && !self.may_trespass {
            return None;
        } else if self.write_key(id, json, &mut key).is_none() {
            return Some("a column that its key_template names is NULL");
        }
        let is_ours = RESERVED.iter().any(|stem| key.starts_with(stem.as_bytes()))
            || self.global_key.as_ref().is_some_and(|global| global.as_bytes() == key);
        is_ours.then_some("its key would lie among walcache's own")
    }

    /// The only id that could have `key`, which is without the prefix.
    pub fn id_of(&self, key: &[u8]) -> Option<Vec<u8>> {
        let mut rest = key.strip_prefix(self.head.as_bytes())?;
        let mut parts = vec![Vec::new(); self.id_parts];
        for slot in &self.slots {
            let value;
            (value, rest) = slot.read(rest)?;
            if let Source::IdPart(part) = slot.source {
                parts[part] = value;
            }
        }
        let mut id = Vec::new();
        id::join(parts.iter().map(|part| pgoutput::Value::Text(part)), &mut id).ok()?;
        rest.is_empty().then_some(id)
    }

    /// Itself without the prefix, with what `value` makes of each column's name in place of its value.
    pub fn spelled(&self, text: impl Fn(&str) -> String, value: impl Fn(&str) -> String) -> String {
        self.slots.iter().fold(text(&self.head), |spelled, slot| spelled + &value(&slot.column) + &text(&slot.tail))
    }

    /// The field `key` of the freshness key, from which clients build a row's key.
    pub fn for_clients(&self) -> Value {
        let slots = self.slots.iter().flat_map(|slot| {
            let value = match (slot.source, slot.spelling) {
                (Source::IdPart(part), Spelling::Escaped(end)) => json!({"part": part, "escape": char::from(end)}),
                (Source::IdPart(part), _) => json!({"part": part}),
                (Source::Column(_), _) => Value::Null,
            };
            [value, slot.tail.as_str().into()]
        });
        [self.head.as_str().into()].into_iter().chain(slots).filter(|piece: &Value| piece != "").collect()
    }
}

impl Slot {
    /// Its value at the start of `text`, and what comes after its tail.
    fn read<'a>(&self, text: &'a [u8]) -> Option<(Vec<u8>, &'a [u8])> {
        let length = match self.spelling {
            Spelling::Uuid => UUID_BYTES,
            // A tail that starts with a digit is the key's end.
            Spelling::Integer if !self.tail.starts_with(|c: char| c.is_ascii_digit()) => {
                1 + text.iter().skip(1).take_while(|byte| byte.is_ascii_digit()).count()
            }
            Spelling::Integer | Spelling::Text => text.len().checked_sub(self.tail.len())?,
            Spelling::Escaped(end) => {
                let (mut value, mut rest) = (Vec::new(), text);
                while *rest.first()? != end {
                    let (&byte, after) = rest.strip_prefix(b"\\").unwrap_or(rest).split_first()?;
                    value.push(byte);
                    rest = after;
                }
                return Some((value, rest.strip_prefix(self.tail.as_bytes())?));
            }
        };
        let (value, rest) = text.split_at_checked(length)?;
        let rest = rest.strip_prefix(self.tail.as_bytes())?;
        value.iter().all(|&byte| self.spelling.allows(byte)).then(|| (value.to_vec(), rest))
    }
}

#[cfg(test)]
mod tests;
