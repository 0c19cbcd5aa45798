//! No text makes the encoder panic or write a raw NUL, and a string comes back from its JSON unchanged.

#![no_main]

use walcache::json::{Encoding, Style, members};

/// text, bool, int8, numeric, json, timestamp, timestamptz, int2vector and oidvector.
const TYPES: [u32; 9] = [25, 16, 20, 1700, 114, 1114, 1184, 22, 30];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [type_choice, options, text @ ..] = bytes else { return };
    let style = if options & 1 == 0 { Style::Postgres } else { Style::Node };
    let mut encoding = Encoding::scalar(TYPES[usize::from(*type_choice) % TYPES.len()], style);
    // Twice is an array of a domain over an array.
    for _ in 0..(options >> 2) % 3 {
        encoding = Encoding::array(encoding, if options & 2 == 0 { b',' } else { b';' });
    }
    let mut json = Vec::new();
    encoding.write(text, &mut json);
    assert!(!json.contains(&0));
    if let (true, Ok(text)) = (encoding == Encoding::TEXT, str::from_utf8(text)) {
        assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), text);
    }
    if let Ok(serde_json::Value::Object(object)) = serde_json::from_slice(text) {
        assert!(members(text).unwrap().iter().all(|(name, _)| object.contains_key(name)));
    }
});
