//! Decodes version 1 of the `pgoutput` protocol, and `COPY` rows, into values that borrow from the read buffer.

mod copy;
#[cfg(test)]
mod tests;
mod tuple;

use pgwire_replication::Lsn;

use tuple::Span;
pub use tuple::{Tuple, Value};

/// Postgres counts time from 2000-01-01.
const POSTGRES_EPOCH_UNIX_MICROS: i64 = 946_684_800_000_000;

#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    Begin {
        commit_lsn: Lsn,
        /// Microseconds since the Unix epoch.
        committed_at: i64,
        xid: u32,
    },
    Commit {
        end_lsn: Lsn,
    },
    Relation(Relation),
    Change {
        relation: u32,
        /// The replica identity before the change. Columns outside the identity are NULL.
        old: Option<Tuple<'a>>,
        /// Holds [`Value::Unchanged`] only where `old` does not have the value either.
        new: Option<Tuple<'a>>,
        kind: Kind,
    },
    Truncate {
        relations: Vec<u32>,
    },
    Logical {
        prefix: &'a [u8],
        content: &'a [u8],
    },
    /// A well-formed Type or Origin message.
    Ignored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Insert,
    Update,
    Delete,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub oid: u32,
    pub columns: Vec<Column>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub type_oid: u32,
    pub in_identity: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a pgoutput message ends too early")]
    Truncated,
    #[error("a pgoutput message has {0} bytes after its end")]
    TrailingBytes(usize),
    #[error("a pgoutput message has the unexpected {what} '{}'", .tag.escape_ascii())]
    UnexpectedTag { what: &'static str, tag: u8 },
}

/// Holds the buffers that are reused from row to row.
#[derive(Default)]
pub struct Decoder {
    spans: Vec<Span>,
    unescaped: Vec<u8>,
}

impl Decoder {
    pub fn decode<'a>(&'a mut self, bytes: &'a [u8]) -> Result<Message<'a>, Malformed> {
        let mut reader = Reader { bytes, rest: bytes };
        let message = match reader.u8()? {
            b'I' => self.change(Kind::Insert, &mut reader)?,
            b'U' => self.change(Kind::Update, &mut reader)?,
            b'D' => self.change(Kind::Delete, &mut reader)?,
            b'B' => Message::Begin {
                commit_lsn: reader.lsn()?,
                committed_at: i64::from_be_bytes(reader.array()?).saturating_add(POSTGRES_EPOCH_UNIX_MICROS),
                xid: reader.u32()?,
            },
            b'C' => {
                let (_flags, _commit_lsn) = (reader.u8()?, reader.lsn()?);
                let (end_lsn, _committed_at) = (reader.lsn()?, reader.array::<8>()?);
                Message::Commit { end_lsn }
            }
            b'R' => Message::Relation(reader.relation()?),
            b'T' => {
                let (count, _options) = (reader.u32()?, reader.u8()?);
                Message::Truncate { relations: (0..count).map(|_| reader.u32()).collect::<Result<_, _>>()? }
            }
            b'M' => {
                let (_flags, _lsn) = (reader.u8()?, reader.lsn()?);
                Message::Logical { prefix: reader.c_string()?, content: reader.counted()? }
            }
            b'Y' => {
                let (_oid, _schema, _name) = (reader.u32()?, reader.c_string()?, reader.c_string()?);
                Message::Ignored
            }
            b'O' => {
                let (_lsn, _name) = (reader.lsn()?, reader.c_string()?);
                Message::Ignored
            }
            tag => return Err(Malformed::UnexpectedTag { what: "type", tag }),
        };
        match reader.rest.len() {
            0 => Ok(message),
            extra => Err(Malformed::TrailingBytes(extra)),
        }
    }

    fn change<'a>(&'a mut self, kind: Kind, reader: &mut Reader<'a>) -> Result<Message<'a>, Malformed> {
        let relation = reader.u32()?;
        let has_new = kind != Kind::Delete;
        let has_old = match kind {
            Kind::Insert => false,
            Kind::Update => reader.rest.first() != Some(&b'N'),
            Kind::Delete => true,
        };
        self.spans.clear();
        if has_old {
            reader.tuple(b"KO", &mut self.spans)?;
        }
        let old_columns = self.spans.len();
        if has_new {
            reader.tuple(b"N", &mut self.spans)?;
        }
        let (old, new) = self.spans.split_at_mut(old_columns);
        for (before, after) in old.iter().zip(new.iter_mut()) {
            if let (Span::Text { .. }, Span::Unchanged) = (before, *after) {
                *after = *before;
            }
        }
        let old = has_old.then_some(Tuple::new(old, reader.bytes, &[]));
        let new = has_new.then_some(Tuple::new(new, reader.bytes, &[]));
        Ok(Message::Change { relation, old, new, kind })
    }
}

struct Reader<'a> {
    bytes: &'a [u8],
    /// The unread end of `bytes`.
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.rest.split_off(..len).ok_or(Malformed::Truncated)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (array, rest) = self.rest.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.rest = rest;
        Ok(*array)
    }

    fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    fn lsn(&mut self) -> Result<Lsn, Malformed> {
        self.array().map(u64::from_be_bytes).map(Lsn)
    }

    fn counted(&mut self) -> Result<&'a [u8], Malformed> {
        let len = self.u32()?;
        self.take(len as usize)
    }

    fn c_string(&mut self) -> Result<&'a [u8], Malformed> {
        let text = self.take(memchr::memchr(0, self.rest).ok_or(Malformed::Truncated)?)?;
        self.u8()?;
        Ok(text)
    }

    fn relation(&mut self) -> Result<Relation, Malformed> {
        let oid = self.u32()?;
        let (_schema, _name, _replica_identity) = (self.c_string()?, self.c_string()?, self.u8()?);
        let columns = (0..self.u16()?).map(|_| self.column()).collect::<Result<_, _>>()?;
        Ok(Relation { oid, columns })
    }

    fn column(&mut self) -> Result<Column, Malformed> {
        let (flags, name, type_oid, _type_modifier) = (self.u8()?, self.c_string()?, self.u32()?, self.u32()?);
        Ok(Column { name: String::from_utf8_lossy(name).into_owned(), type_oid, in_identity: flags & 1 != 0 })
    }

    /// Appends the columns of a tuple that opens with one of `tags`.
    fn tuple(&mut self, tags: &[u8], spans: &mut Vec<Span>) -> Result<(), Malformed> {
        let tag = self.u8()?;
        if !tags.contains(&tag) {
            return Err(Malformed::UnexpectedTag { what: "tuple kind", tag });
        }
        for _ in 0..self.u16()? {
            spans.push(match self.u8()? {
                b't' => {
                    let len = self.counted()?.len();
                    let end = self.bytes.len() - self.rest.len();
                    Span::Text { start: end - len, end }
                }
                b'n' => Span::Null,
                b'u' => Span::Unchanged,
                tag => return Err(Malformed::UnexpectedTag { what: "column kind", tag }),
            });
        }
        Ok(())
    }
}
