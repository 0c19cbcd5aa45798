//! Any bytes decode or are refused, a message cut short is always refused, and a `COPY` value survives escaping.

#![no_main]

use walcache::pgoutput::{Decoder, Message, Value};

fn copy_escaped(value: &[u8]) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'\\' => br"\\".to_vec(),
        0x08..=0x0d => vec![b'\\', b"btnvfr"[usize::from(byte - 0x08)]],
        _ => vec![byte],
    };
    value.iter().flat_map(escape).collect()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut decoder = Decoder::default();
    if let Ok(message) = decoder.decode(bytes) {
        if let Message::Change { old, new, .. } = message {
            old.into_iter().chain(new).for_each(|tuple| assert_eq!(tuple.values().count(), tuple.len()));
        }
        assert!(decoder.decode(&bytes[..bytes.len() - 1]).is_err());
    }
    let columns = bytes.iter().filter(|&&byte| byte == b'\t').count() + 1;
    assert_eq!(decoder.copy_row(bytes).values().count(), columns);
    let line = [&copy_escaped(bytes)[..], b"\t\\N\n"].concat();
    assert!(decoder.copy_row(&line).values().eq([Value::Text(bytes), Value::Null]));
});
