//! Splits a line of `COPY ... TO STDOUT` into the same tuple that the stream gives.

use memchr::{memchr, memchr2_iter};

use super::{Decoder, Span, Tuple};

impl Decoder {
    /// Takes one line in text format, with its newline. Only columns that hold an escape are copied.
    pub fn copy_row<'a>(&'a mut self, line: &'a [u8]) -> Tuple<'a> {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        self.spans.clear();
        self.unescaped.clear();
        let (mut start, mut escaped) = (0, false);
        // A tab inside a value is sent as `\t`, so every raw tab ends a column.
        for end in memchr2_iter(b'\t', b'\\', line).chain([line.len()]) {
            if line.get(end) == Some(&b'\\') {
                escaped = true;
                continue;
            }
            let span = if escaped { self.unescape(&line[start..end]) } else { Span::Text { start, end } };
            self.spans.push(span);
            (start, escaped) = (end + 1, false);
        }
        Tuple::new(&self.spans, line, &self.unescaped)
    }

    /// `COPY TO` never writes the octal and hexadecimal escapes that `COPY FROM` accepts.
    fn unescape(&mut self, mut column: &[u8]) -> Span {
        if column == br"\N" {
            return Span::Null;
        }
        let start = self.unescaped.len();
        while let Some(at) = memchr(b'\\', column)
            && let Some(&letter) = column.get(at + 1)
        {
            self.unescaped.extend_from_slice(&column[..at]);
            self.unescaped.push(match letter {
                b'b' => 0x08,
                b't' => b'\t',
                b'n' => b'\n',
                b'v' => 0x0b,
                b'f' => 0x0c,
                b'r' => b'\r',
                literal => literal,
            });
            column = &column[at + 2..];
        }
        self.unescaped.extend_from_slice(column);
        Span::Unescaped { start, end: self.unescaped.len() }
    }
}
