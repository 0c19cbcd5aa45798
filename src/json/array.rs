//! Arrays. Their text form nests just as JSON does, so one pass translates any number of dimensions.

use std::cell::RefCell;

use memchr::{memchr, memchr2};

use super::Encoding;

/// One huge element must not pin its memory for good.
const KEPT_BUFFER_BYTES: usize = 64 * 1024;

thread_local! {
    /// Buffers for unescaped elements: a stack, because an element can itself be an array.
    static BUFFERS: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn write(element: &Encoding, delimiter: u8, text: &[u8], out: &mut Vec<u8>) {
    // `to_json` drops explicit bounds, the `[0:1]=` before the first brace.
    let mut rest = &text[text.iter().position(|&byte| byte == b'{').unwrap_or(0)..];
    while let Some((&first, after)) = rest.split_first() {
        let (punctuation, next) = match first {
            b'{' => (Some(b'['), after),
            b'}' => (Some(b']'), after),
            _ if first == delimiter => (Some(b','), after),
            b'"' => (None, write_quoted(element, after, out)),
            _ => (None, write_bare(element, delimiter, rest, out)),
        };
        out.extend(punctuation);
        rest = next;
    }
}

/// Writes the unquoted element that `text` starts with, and returns what follows it.
fn write_bare<'a>(element: &Encoding, delimiter: u8, text: &'a [u8], out: &mut Vec<u8>) -> &'a [u8] {
    let end = text.iter().position(|&byte| byte == delimiter || byte == b'}').unwrap_or(text.len());
    match &text[..end] {
        b"NULL" => out.extend_from_slice(b"null"),
        value => element.write(value, out),
    }
    &text[end..]
}

/// Writes the element whose opening quote came just before `text`, and returns what follows its closing quote.
fn write_quoted<'a>(element: &Encoding, mut text: &'a [u8], out: &mut Vec<u8>) -> &'a [u8] {
    let next_special = |text: &[u8]| memchr2(b'"', b'\\', text).unwrap_or(text.len());
    let mut end = next_special(text);
    if text.get(end) == Some(&b'\\') {
        let mut buffer = BUFFERS.with_borrow_mut(Vec::pop).unwrap_or_default();
        while let [b'\\', literal, after @ ..] = &text[end..] {
            buffer.extend_from_slice(&text[..end]);
            buffer.push(*literal);
            (text, end) = (after, next_special(after));
        }
        buffer.extend_from_slice(&text[..end]);
        element.write(&buffer, out);
        buffer.clear();
        buffer.shrink_to(KEPT_BUFFER_BYTES);
        BUFFERS.with_borrow_mut(|buffers| buffers.push(buffer));
    } else {
        element.write(&text[..end], out);
    }
    text.get(end + 1..).unwrap_or_default()
}

pub(super) fn write_vector(element: &Encoding, mut text: &[u8], out: &mut Vec<u8>) {
    out.push(b'[');
    while let Some(space) = memchr(b' ', text) {
        element.write(&text[..space], out);
        out.push(b',');
        text = &text[space + 1..];
    }
    if !text.is_empty() {
        element.write(text, out);
    }
    out.push(b']');
}
