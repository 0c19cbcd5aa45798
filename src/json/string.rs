//! JSON strings, escaped exactly as `to_json` escapes them.

/// Appends `text` in quotes.
pub fn write_string(text: &[u8], out: &mut Vec<u8>) {
    out.reserve(text.len() + 2);
    out.push(b'"');
    let mut rest = text;
    while let Some(at) = first_to_escape(rest) {
        out.extend_from_slice(&rest[..at]);
        write_escape(rest[at], out);
        rest = &rest[at + 1..];
    }
    out.extend_from_slice(rest);
    out.push(b'"');
}

/// The position of the first quote, backslash or control character.
#[inline]
pub(super) fn first_to_escape(text: &[u8]) -> Option<usize> {
    let Some(last_word) = text.last_chunk() else {
        return text.iter().position(|&byte| byte < b' ' || byte == b'"' || byte == b'\\');
    };
    let (words, _) = text.as_chunks();
    let in_words = words.iter().enumerate().find_map(|(index, word)| Some(index * 8 + first_in_word(*word)?));
    // The last eight bytes overlap words known to be clean, which is cheaper than a loop over the remainder.
    in_words.or_else(|| Some(text.len() - 8 + first_in_word(*last_word)?))
}

#[inline]
fn first_in_word(bytes: [u8; 8]) -> Option<usize> {
    let repeated = |byte: u8| u64::from_le_bytes([byte; 8]);
    // Sets the high bit of each byte under `limit`. A borrow can also set it in later bytes, never in earlier ones.
    let below = |word: u64, limit: u8| word.wrapping_sub(repeated(limit)) & !word & repeated(0x80);
    let word = u64::from_le_bytes(bytes);
    let found = below(word, b' ') | below(word ^ repeated(b'"'), 1) | below(word ^ repeated(b'\\'), 1);
    (found != 0).then(|| found.trailing_zeros() as usize / 8)
}

fn write_escape(byte: u8, out: &mut Vec<u8>) {
    let letter = match byte {
        b'"' | b'\\' => byte,
        0x08 => b'b',
        b'\t' => b't',
        b'\n' => b'n',
        0x0c => b'f',
        b'\r' => b'r',
        _ => {
            let hex = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
            return out.extend_from_slice(&[b'\\', b'u', b'0', b'0', hex(byte >> 4), hex(byte & 0xf)]);
        }
    };
    out.extend_from_slice(&[b'\\', letter]);
}
