//! Turns values in Postgres's text form into the JSON that `to_json` gives for them.
//!
//! The text must come from a session with `TimeZone=UTC`, `DateStyle=ISO` and otherwise stock output settings.
//! Other bytes never cause a panic, and the output never holds a raw NUL.

mod array;
mod object;
mod string;
#[cfg(test)]
mod tests;
mod timestamp;

use postgres_types::Type;

pub use object::{each_member, members};
pub use string::write_string;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Style {
    /// What Postgres's to_json gives
    #[default]
    Postgres,
    /// Like node-postgres: bigint and numeric as strings, timestamptz with milliseconds and Z
    Node,
}

/// How the values of one Postgres type become JSON.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Encoding(Form);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Form {
    Text,
    Number,
    Bool,
    Json,
    Timestamp,
    NodeTimestamp,
    /// `int2vector` and `oidvector`: elements between spaces.
    Vector(Box<Encoding>),
    Array {
        element: Box<Encoding>,
        delimiter: u8,
    },
}

impl Encoding {
    pub const TEXT: Self = Self(Form::Text);
    pub const JSON: Self = Self(Form::Json);

    /// For a type that is neither a domain nor an array. Enums and unknown types are strings.
    pub fn scalar(base_type_oid: u32, style: Style) -> Self {
        let Some(base_type) = Type::from_oid(base_type_oid) else { return Self::TEXT };
        Self(match (base_type, style) {
            (Type::INT8 | Type::NUMERIC, Style::Node) => Form::Text,
            (Type::TIMESTAMPTZ, Style::Node) => Form::NodeTimestamp,
            (Type::INT2 | Type::INT4 | Type::INT8 | Type::FLOAT4 | Type::FLOAT8 | Type::NUMERIC, _) => Form::Number,
            (Type::BOOL, _) => Form::Bool,
            (Type::JSON | Type::JSONB, _) => Form::Json,
            (Type::TIMESTAMP | Type::TIMESTAMPTZ, _) => Form::Timestamp,
            (Type::INT2_VECTOR, _) => Form::Vector(Box::new(Self(Form::Number))),
            (Type::OID_VECTOR, _) => Form::Vector(Box::new(Self::TEXT)),
            _ => Form::Text,
        })
    }

    /// For an array of any number of dimensions. `delimiter` is the element type's `typdelim`.
    pub fn array(element: Encoding, delimiter: u8) -> Self {
        Self(Form::Array { element: Box::new(element), delimiter })
    }

    /// Appends the JSON for a value that is not NULL.
    pub fn write(&self, text: &[u8], out: &mut Vec<u8>) {
        match &self.0 {
            Form::Number if is_finite_number(text) => out.extend_from_slice(text),
            Form::Json if memchr::memchr(0, text).is_none() => out.extend_from_slice(text.trim_ascii()),
            Form::Text | Form::Number | Form::Json => write_string(text, out),
            Form::Bool => out.extend_from_slice(if text == b"t" { b"true" } else { b"false" }),
            Form::Timestamp => timestamp::write(text, out),
            Form::NodeTimestamp => timestamp::write_for_node(text, out),
            Form::Vector(element) => array::write_vector(element, text, out),
            Form::Array { element, delimiter } => array::write(element, *delimiter, text, out),
        }
    }
}

/// Postgres prints every number in JSON's own syntax, except `NaN` and the infinities.
fn is_finite_number(text: &[u8]) -> bool {
    !text.is_empty() && text.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e'))
}
