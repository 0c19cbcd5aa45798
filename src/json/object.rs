//! Splits a JSON object into its members without reinterpreting their values.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The members of a JSON object, in order and with duplicates, or `None` for anything else.
/// Values are the original bytes, nested to any depth.
pub fn members(object: &[u8]) -> Option<Vec<(String, &[u8])>> {
    let mut parser = serde_json::Deserializer::from_slice(object);
    let members = parser.deserialize_map(Members).ok()?;
    parser.end().ok()?;
    Some(members)
}

struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de [u8])>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            members.push((name, value.get().as_bytes()));
        }
        Ok(members)
    }
}
