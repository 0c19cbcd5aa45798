//! A row's columns, as positions in the bytes they arrived in.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Null,
    /// A TOAST value that an update left alone, and that Postgres therefore did not send.
    Unchanged,
    Text(&'a [u8]),
}

/// Positions instead of slices, so that one list can be reused for every message.
#[derive(Clone, Copy)]
pub(super) enum Span {
    Null,
    Unchanged,
    Text { start: usize, end: usize },
    Unescaped { start: usize, end: usize },
}

#[derive(Clone, Copy)]
pub struct Tuple<'a> {
    spans: &'a [Span],
    text: &'a [u8],
    unescaped: &'a [u8],
}

impl<'a> Tuple<'a> {
    pub(super) fn new(spans: &'a [Span], text: &'a [u8], unescaped: &'a [u8]) -> Self {
        Self { spans, text, unescaped }
    }

    pub fn len(&self) -> usize {
        self.spans.len()
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// A column past the end is NULL.
    #[inline]
    pub fn get(&self, column: usize) -> Value<'a> {
        match self.spans.get(column) {
            Some(&Span::Text { start, end }) => Value::Text(&self.text[start..end]),
            Some(&Span::Unescaped { start, end }) => Value::Text(&self.unescaped[start..end]),
            Some(Span::Unchanged) => Value::Unchanged,
            Some(Span::Null) | None => Value::Null,
        }
    }

    pub fn values(self) -> impl Iterator<Item = Value<'a>> {
        (0..self.len()).map(move |column| self.get(column))
    }
}

impl PartialEq for Tuple<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.values().eq(other.values())
    }
}

impl Eq for Tuple<'_> {}

impl fmt::Debug for Tuple<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.values()).finish()
    }
}
