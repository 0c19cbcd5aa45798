//! Read models. A row maps to a set of [`Entry`]s beside its own key, and a change to the row is the difference between
//! its old set and its new one. A cache that has no model never comes here.

mod invalidates;
#[cfg(test)]
mod tests;

use jiff::civil::{DateTime, date};
use postgres_types::Type as BuiltIn;
use serde_json::{Map, Value};

use self::invalidates::{check_follows_from_id, parse_template};
use super::catalog::Catalog;
use super::key_pattern::{KeyPattern, Spelling};
use super::key_template::KeyTemplate;
use super::{Fields, Fill, Format, Registration, did_you_mean, id};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    rules: Vec<Rule>,
    /// The keys that its rules may delete.
    invalidated: Vec<KeyPattern>,
    pub key_template: Option<KeyTemplate>,
    /// Members of a JSON object, each with a comma before it, that tell clients how to read the cache.
    pub layout: String,
    pub format: Format,
    /// Rows that are filled on demand expire in another way, and have none.
    pub ttl_seconds: Option<u32>,
    pub is_on_demand: bool,
    /// The names of the columns that form the id.
    id_columns: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct Rule {
    /// The key, without the prefix.
    key: Vec<Piece>,
    effect: RuleEffect,
}

#[derive(Clone, Debug, PartialEq)]
enum Piece {
    Text(String),
    /// The value at this position, whose column has this name.
    Value(usize, String),
    Id,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum RuleEffect {
    Member,
    ScoreByNumber(usize),
    ScoreByTime(usize),
    Invalidate,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// Without the prefix.
    pub key: Vec<u8>,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// The row's id is in this set.
    Member,
    /// The row's id is in this sorted set.
    Score(f64),
    /// The application's key is deleted when the row changes.
    Invalidate,
}

impl Model {
    /// `None` if the registration asks for nothing but plain rows. `global_key` is as it reads after the prefix, if it
    /// has that prefix.
    pub fn new(
        registration: &Registration,
        id_columns: Vec<String>,
        key_template: Option<KeyTemplate>,
        catalog: &Catalog,
        global_key: Option<&str>,
    ) -> Result<Option<Self>, String> {
        let (cache, is_on_demand) = (&registration.name, registration.fill == Fill::OnDemand);
        let (mut rules, mut sorted_by, mut invalidated) = (Vec::new(), Vec::new(), Vec::new());
        let lookups =
            registration.lookups.iter().map(|name| column(catalog, "lookups", name)).collect::<Result<Vec<_>, _>>()?;
        for (position, name) in &lookups {
            if let Some((_, other)) = lookups.iter().find(|(_, other)| other.starts_with(&format!("{name}."))) {
                return Err(format!(
                    "the lookups by {name:?} and {other:?} could share keys. Fix: give one column another name"
                ));
            }
            let key = vec![Piece::Text(format!("lookup.{cache}.{name}.")), Piece::Value(*position, name.clone())];
            rules.push(Rule { key, effect: RuleEffect::Member });
        }
        for wanted in &registration.sorted_by {
            let (position, name) = column(catalog, "sorted_by", wanted)?;
            let effect = match catalog
                .base_type(catalog.output[position].1)
                .and_then(|base| BuiltIn::from_oid(base.oid))
            {
                Some(
                    BuiltIn::INT2
                    | BuiltIn::INT4
                    | BuiltIn::INT8
                    | BuiltIn::FLOAT4
                    | BuiltIn::FLOAT8
                    | BuiltIn::NUMERIC,
                ) => RuleEffect::ScoreByNumber(position),
                Some(BuiltIn::DATE | BuiltIn::TIMESTAMP | BuiltIn::TIMESTAMPTZ) => RuleEffect::ScoreByTime(position),
                _ => {
                    return Err(format!(
                        "sorted_by names {name:?}, which is no number or time. Fix: sort by one that is"
                    ));
                }
            };
            rules.push(Rule { key: vec![Piece::Text(format!("sorted.{cache}.{name}"))], effect });
            sorted_by.push(name);
        }
        for template in &registration.invalidates {
            let key = parse_template(template, catalog, global_key)?;
            if is_on_demand {
                check_follows_from_id(template, &key, &id_columns, catalog)?;
            }
            invalidated.push(key.iter().fold(KeyPattern::default(), |pattern, piece| match piece {
                Piece::Text(text) => pattern.text(text),
                Piece::Value(position, _) => pattern.value(Spelling::of(catalog, *position)),
                Piece::Id => pattern.value(Spelling::Text),
            }));
            rules.push(Rule { key, effect: RuleEffect::Invalidate });
        }
        let (format, ttl_seconds) = (registration.format, registration.ttl_seconds.filter(|_| !is_on_demand));
        let mut model = Self {
            rules,
            invalidated,
            key_template,
            layout: String::new(),
            format,
            ttl_seconds,
            is_on_demand,
            id_columns,
        };
        if model.key_template.as_ref().is_some_and(|template| model.may_invalidate(template)) {
            return Err(
                "its invalidates could delete its own row keys, which walcache keeps fresh. Fix: take that template \
                        out of invalidates, or start the two with different words"
                    .into(),
            );
        }
        model.layout = model.describe(lookups.into_iter().map(|(_, name)| name).collect(), sorted_by);
        Ok(Some(model)
            .filter(|model| model.needs_copy() || model.has_rules() || model.key_template.is_some() || is_on_demand))
    }

    fn describe(&self, lookups: Vec<String>, sorted_by: Vec<String>) -> String {
        let mut fields = Map::from_iter(self.is_on_demand.then(|| ("on_demand".into(), true.into())));
        if self.format == Format::Hash || self.has_keys_by_row() {
            fields.insert("copy".into(), true.into());
        } else if let Some(template) = &self.key_template {
            fields.insert("key".into(), template.for_clients());
        }
        let lists = [("lookups", lookups), ("sorted_by", sorted_by)].into_iter().filter(|(_, list)| !list.is_empty());
        fields.extend(lists.map(|(name, list)| (name.into(), Value::from(list))));
        fields.iter().map(|(name, value)| format!(r#","{name}":{value}"#)).collect()
    }

    /// The row's key does not follow from its id alone.
    pub fn has_keys_by_row(&self) -> bool {
        self.key_template.as_ref().is_some_and(KeyTemplate::needs_row)
    }

    /// The row's key does not hold its JSON, may not for long, or cannot be found by a client. So walcache keeps a copy.
    pub fn needs_copy(&self) -> bool {
        self.format == Format::Hash || self.ttl_seconds.is_some() || self.has_keys_by_row()
    }

    /// A row has entries beside its own key.
    pub fn has_rules(&self) -> bool {
        !self.rules.is_empty()
    }

    pub(super) fn may_invalidate(&self, template: &KeyTemplate) -> bool {
        self.invalidated.iter().any(|pattern| pattern.overlaps(&template.pattern))
    }

    /// How many keys and members a change to one row may touch, beside the two that get its JSON.
    pub fn most_entries_changed(&self) -> usize {
        2 * self.rules.len() + if self.format == Format::Hash { 2 } else { 0 }
    }

    pub fn has_sets(&self) -> bool {
        self.rules.iter().any(|rule| rule.effect != RuleEffect::Invalidate)
    }

    pub fn invalidates(&self) -> bool {
        self.rules.iter().any(|rule| rule.effect == RuleEffect::Invalidate)
    }

    pub fn entries(&self, id: &[u8], fields: &Fields<'_>) -> Vec<Entry> {
        let entry = |rule: &Rule| {
            let value =
                |position: usize| fields.0.get(position)?.1.as_deref().and_then(|text| str::from_utf8(text).ok());
            let effect = match rule.effect {
                RuleEffect::Member => Effect::Member,
                RuleEffect::Invalidate => Effect::Invalidate,
                RuleEffect::ScoreByNumber(position) => {
                    Effect::Score(value(position)?.parse().ok().filter(|number: &f64| !number.is_nan())?)
                }
                RuleEffect::ScoreByTime(position) => Effect::Score(epoch_milliseconds(value(position)?)?),
            };
            let mut key = Vec::with_capacity(64);
            for piece in &rule.key {
                key.extend_from_slice(match piece {
                    Piece::Text(text) => text.as_bytes(),
                    Piece::Value(position, name) => fields.get(*position, name)?,
                    Piece::Id => id,
                });
            }
            Some(Entry { key, effect })
        };
        self.rules.iter().filter(|_| !fields.0.is_empty()).filter_map(entry).collect()
    }

    /// The application's keys that follow from the id alone, for a row whose JSON is not to be had.
    pub fn invalidated_by_id(&self, id: &[u8]) -> Vec<Vec<u8>> {
        let parts = if self.invalidates() { id::split(id, self.id_columns.len()) } else { Vec::new() };
        let part =
            |name: &String| Some(parts.get(self.id_columns.iter().position(|column| column == name)?)?.as_bytes());
        let key = |rule: &Rule| {
            let pieces = rule.key.iter().map(|piece| match piece {
                Piece::Text(text) => Some(text.as_bytes()),
                Piece::Value(_, name) => part(name),
                Piece::Id => Some(id),
            });
            Some(pieces.collect::<Option<Vec<_>>>()?.concat())
        };
        self.rules.iter().filter(|rule| matches!(rule.effect, RuleEffect::Invalidate)).filter_map(key).collect()
    }

    /// For each template of `invalidates`: what its keys start with, and all that it can give.
    pub fn invalidated(&self) -> impl Iterator<Item = (&str, &KeyPattern)> {
        let rules = self.rules.iter().filter(|rule| rule.effect == RuleEffect::Invalidate);
        rules.map(|rule| if let Some(Piece::Text(head)) = rule.key.first() { head } else { "" }).zip(&self.invalidated)
    }

    /// Each key pattern, without the prefix, and what is done with it.
    pub fn patterns(&self) -> impl Iterator<Item = (String, &'static str)> {
        self.rules.iter().map(|rule| {
            let piece = |piece: &Piece| match piece {
                Piece::Text(text) => text.clone(),
                Piece::Value(_, name) => format!("<{name}>"),
                Piece::Id => "<id>".into(),
            };
            let what = match rule.effect {
                RuleEffect::Member => "set of ids",
                RuleEffect::ScoreByNumber(_) => "sorted set of ids",
                RuleEffect::ScoreByTime(_) => "sorted set of ids, by epoch milliseconds",
                RuleEffect::Invalidate => "yours; deleted when the row changes",
            };
            (rule.key.iter().map(piece).collect(), what)
        })
    }
}

pub(super) fn column(catalog: &Catalog, option: &str, wanted: &str) -> Result<(usize, String), String> {
    match catalog.output_named(wanted)[..] {
        [position] => Ok((position, catalog.output[position].0.clone())),
        [] => {
            let fix = did_you_mean(wanted, catalog.output.iter().map(|(name, _)| name.as_str()));
            Err(format!(
                "{option} names the column {wanted:?}, which the query lacks. Fix: {}",
                catalog.how_to_keep(wanted).or(fix.as_deref()).unwrap_or("select it")
            ))
        }
        _ => Err(format!("{option} names {wanted:?}, and the query has several such columns. Fix: rename all but one")),
    }
}

/// Of a date or a time as `to_json` writes it in UTC. Times that are too far away to count sort first or last.
fn epoch_milliseconds(text: &str) -> Option<f64> {
    let civil = text.trim_end_matches('Z').trim_end_matches("+00:00").parse::<DateTime>();
    Some(match civil {
        Ok(time) => time.duration_since(date(1970, 1, 1).at(0, 0, 0, 0)).as_micros().div_euclid(1000) as f64,
        Err(_) if text.starts_with('-') || text.ends_with("BC") => f64::NEG_INFINITY,
        Err(_) => f64::INFINITY,
    })
}
