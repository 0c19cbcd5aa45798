//! The columns of a row that is already JSON, for the keys and entries that are made of them.

use std::borrow::Cow;

use crate::json;

/// A row's columns, each as a hash has it: its JSON value with a string unquoted, and nothing for NULL.
pub struct Fields<'a>(pub Vec<(String, Option<Cow<'a, [u8]>>)>);

impl<'a> Fields<'a> {
    /// Of what is not a JSON object there are none.
    pub fn of(row: &'a [u8]) -> Self {
        let text = |value: &'a [u8]| match value {
            b"null" => None,
            [b'"', inner @ .., b'"'] if !inner.contains(&b'\\') => Some(Cow::Borrowed(inner)),
            [b'"', ..] => {
                Some(serde_json::from_slice::<String>(value).map_or(value.into(), |text| text.into_bytes().into()))
            }
            _ => Some(Cow::Borrowed(value)),
        };
        Self(json::members(row).unwrap_or_default().into_iter().map(|(name, value)| (name, text(value))).collect())
    }

    pub fn not_null(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_deref()?)))
    }

    /// By name, since an old row may be from a time when the query had other columns.
    pub(super) fn get(&self, position: usize, name: &str) -> Option<&[u8]> {
        let here = self.0.get(position).filter(|(own, _)| own == name);
        here.or_else(|| self.0.iter().find(|(own, _)| own == name))?.1.as_deref()
    }
}
