//! Splits a JSON object into its members without reinterpreting their values.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The members of a JSON object, in order and with duplicates, or `None` for anything else.
/// Values are the original bytes, nested to any depth.
pub fn members(object: &[u8]) -> Option<Vec<(String, &[u8])>> {
    let mut members = Vec::new();
    each_member(object, |name, value| members.push((name, value)))?;
    Some(members)
}

/// The same without keeping them. Where it gives `None`, `visit` may have had some.
pub fn each_member<'a>(object: &'a [u8], visit: impl FnMut(String, &'a [u8])) -> Option<()> {
    let mut parser = serde_json::Deserializer::from_slice(object);
    parser.deserialize_map(Members(visit)).ok()?;
    parser.end().ok()
}

struct Members<F>(F);

impl<'de, F: FnMut(String, &'de [u8])> Visitor<'de> for Members<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            self.0(name, value.get().as_bytes());
        }
        Ok(())
    }
}
