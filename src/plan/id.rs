//! Ids: one column's text as it is, or several joined with `:`, with `\` and `:` escaped in each.

use crate::pgoutput::Value;

/// Why a row has no id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoId {
    Null,
    /// A part is a large value that the WAL left out.
    Unchanged,
}

/// Replaces `out` with the id that `parts` form.
pub fn join<'a>(parts: impl ExactSizeIterator<Item = Value<'a>>, out: &mut Vec<u8>) -> Result<(), NoId> {
    out.clear();
    let is_single = parts.len() == 1;
    for (position, part) in parts.enumerate() {
        match part {
            Value::Null => return Err(NoId::Null),
            Value::Unchanged => return Err(NoId::Unchanged),
            Value::Text(text) => append(text, position, is_single, out),
        }
    }
    Ok(())
}

/// The id that these texts form.
pub fn of_texts(parts: impl ExactSizeIterator<Item: AsRef<str>>) -> Vec<u8> {
    let (mut id, is_single) = (Vec::new(), parts.len() == 1);
    parts.enumerate().for_each(|(position, part)| append(part.as_ref().as_bytes(), position, is_single, &mut id));
    id
}

fn append(part: &[u8], position: usize, is_single: bool, out: &mut Vec<u8>) {
    out.extend((position > 0).then_some(b':'));
    if is_single { out.extend_from_slice(part) } else { escape(part, b':', out) }
}

/// The parts of an id of `count` columns.
pub fn split(id: &[u8], count: usize) -> Vec<String> {
    let id = String::from_utf8_lossy(id);
    if count == 1 {
        return vec![id.into_owned()];
    }
    let (mut parts, mut part, mut chars) = (Vec::with_capacity(count), String::new(), id.chars());
    while let Some(c) = chars.next() {
        match c {
            '\\' => part.extend(chars.next()),
            ':' => parts.push(std::mem::take(&mut part)),
            _ => part.push(c),
        }
    }
    parts.push(part);
    parts
}

/// The same for link values, among which NULL is one. Each that is not has a mark before it.
pub fn join_nullable<'a>(parts: impl Iterator<Item = Value<'a>>, out: &mut Vec<u8>) -> Result<(), NoId> {
    out.clear();
    for part in parts {
        match part {
            Value::Null => {}
            Value::Unchanged => return Err(NoId::Unchanged),
            Value::Text(text) => {
                out.push(b'=');
                escape(text, b':', out);
            }
        }
        out.push(b':');
    }
    Ok(())
}

pub fn split_nullable(values: &[u8], count: usize) -> Vec<Option<String>> {
    split(values, count + 1).iter().take(count).map(|part| part.strip_prefix('=').map(str::to_owned)).collect()
}

/// Appends `text` with a backslash before each backslash and each `separator`.
pub(super) fn escape(text: &[u8], separator: u8, out: &mut Vec<u8>) {
    for &byte in text {
        out.extend((byte == b'\\' || byte == separator).then_some(b'\\'));
        out.push(byte);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_survive_joining() {
        let mut id = Vec::new();
        for (parts, joined) in [(&["a:b"][..], "a:b"), (&["a:b", "c\\", ""], "a\\:b:c\\\\:"), (&["", "é"], ":é")] {
            join(parts.iter().map(|part| Value::Text(part.as_bytes())), &mut id).unwrap();
            assert_eq!(id, joined.as_bytes());
            assert_eq!(split(&id, parts.len()), parts);
        }
        join_nullable([Value::Text(b""), Value::Null, Value::Text(b"=:")].into_iter(), &mut id).unwrap();
        assert_eq!(split_nullable(&id, 3), [Some(String::new()), None, Some("=:".into())]);
        assert_eq!(join([Value::Text(b"1"), Value::Null].into_iter(), &mut id), Err(NoId::Null));
    }
}
