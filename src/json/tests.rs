//! What needs no server. `tests/suite/encoder.rs` compares every type with `to_json` itself.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

fn json(encoding: &Encoding, text: &str) -> String {
    let mut out = Vec::new();
    encoding.write(text.as_bytes(), &mut out);
    String::from_utf8(out).unwrap()
}

fn node(base_type: &Type) -> Encoding {
    Encoding::scalar(base_type.oid(), Style::Node)
}

#[test]
fn values_become_what_to_json_gives() {
    let scalar = |base_type: Type| Encoding::scalar(base_type.oid(), Style::Postgres);
    let array = |element, delimiter| Encoding::array(scalar(element), delimiter);
    for (encoding, text, expected) in [
        (array(Type::BOOL, b','), "[0:1][1:1]={{t},{f}}", "[[true],[false]]"),
        (array(Type::TEXT, b','), r#"{"a,}","\"b\\","NULL",NULL,""}"#, r#"["a,}","\"b\\","NULL",null,""]"#),
        (array(Type::JSONB, b','), r#"{"{\"a\": 1}",2}"#, r#"[{"a": 1},2]"#),
        (array(Type::BOX, b';'), "{(1,1),(0,0);NULL}", r#"["(1,1),(0,0)",null]"#),
        (array(Type::INT2_VECTOR, b','), r#"{"1 2",""}"#, "[[1,2],[]]"),
        (scalar(Type::OID_VECTOR), "1 2", r#"["1","2"]"#),
        (scalar(Type::TIMESTAMPTZ), "0044-03-15 03:04:05.25+00 BC", r#""0044-03-15T03:04:05.25+00:00 BC""#),
    ] {
        assert_eq!(json(&encoding, text), expected);
    }
}

#[test]
fn node_style_quotes_only_numbers_that_javascript_would_round() {
    assert_eq!(json(&node(&Type::INT8), "9007199254740993"), r#""9007199254740993""#);
    assert_eq!(json(&Encoding::array(node(&Type::NUMERIC), b','), "{1.50,NULL,NaN}"), r#"["1.50",null,"NaN"]"#);
    assert_eq!(json(&node(&Type::INT4), "-7"), "-7");
    assert_eq!(json(&node(&Type::FLOAT8), "1e+100"), "1e+100");
}

#[test]
fn node_style_timestamps_are_those_of_javascript() {
    for (text, expected) in [
        ("2026-01-02 03:04:05.678999+00", "2026-01-02T03:04:05.678Z"),
        ("2026-01-02 03:04:05.6+00", "2026-01-02T03:04:05.600Z"),
        ("0001-01-02 03:04:05+00", "0001-01-02T03:04:05.000Z"),
        ("12026-01-02 03:04:05+00", "+012026-01-02T03:04:05.000Z"),
        ("0001-01-02 03:04:05+00 BC", "0000-01-02T03:04:05.000Z"),
        ("0044-03-15 03:04:05.25+00 BC", "-000043-03-15T03:04:05.250Z"),
        ("-infinity", "-infinity"),
    ] {
        assert_eq!(json(&node(&Type::TIMESTAMPTZ), text), format!("\"{expected}\""));
    }
    assert_eq!(json(&node(&Type::TIMESTAMP), "2026-01-02 03:04:05.678999"), r#""2026-01-02T03:04:05.678999""#);
}

#[test]
fn json_loses_only_its_outer_whitespace() {
    assert_eq!(json(&Encoding::JSON, " \n{\"a\" : 1.0, \"a\":1e999}\r\t"), r#"{"a" : 1.0, "a":1e999}"#);
}

#[test]
fn members_keep_their_order_duplicates_and_bytes() {
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    let object = format!(r#" {{ "b" : 1.10e999 , "a\n":{{ "x": "\ud800" }},"b":{deep} }} "#);
    let expected = [("b", "1.10e999"), ("a\n", r#"{ "x": "\ud800" }"#), ("b", &deep)];
    assert_eq!(members(object.as_bytes()).unwrap(), expected.map(|(name, raw)| (name.to_owned(), raw.as_bytes())));
    assert_eq!(members(b"{}"), Some(vec![]));
}

#[test]
fn only_an_object_has_members() {
    for bytes in [&b""[..], b"[]", b"null", b"{", b"{}{}", br#"{"a":1,}"#, br#"{"a":}"#, b"{\"a\":\"\xff\"}"] {
        assert_eq!(members(bytes), None, "{}", bytes.escape_ascii());
    }
}

fn encoding() -> impl Strategy<Value = Encoding> {
    let types = [
        Type::TEXT,
        Type::BOOL,
        Type::NUMERIC,
        Type::JSON,
        Type::TIMESTAMP,
        Type::TIMESTAMPTZ,
        Type::INT2_VECTOR,
        Type::OID_VECTOR,
    ];
    let scalars = types.iter().flat_map(|base| [node(base), Encoding::scalar(base.oid(), Style::Postgres)]);
    (select(scalars.collect::<Vec<_>>()), vec(select(&b",;"[..]), 0..3))
        .prop_map(|(scalar, delimiters)| delimiters.into_iter().fold(scalar, Encoding::array))
}

/// Random bytes mixed with the pieces that the parsers look for.
fn hostile_text() -> impl Strategy<Value = Vec<u8>> {
    let pieces = ["{", "}", "\"", "\\", ",", ";", " ", "\0", "NULL", "1", "-01-02 ", "+00", " BC", "[0:1]=", ":"];
    let piece = prop_oneof![1 => vec(any::<u8>(), 1), 4 => select(pieces.to_vec()).prop_map(Vec::from)];
    vec(piece, 0..12).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn strings_are_escaped_as_serde_json_escapes_them(text in r#"([ -~é😀]{0,20}[\x00-\x20"\\\x7f]?){0,3}"#) {
        prop_assert_eq!(json(&Encoding::TEXT, &text), serde_json::to_string(&text).unwrap());
    }

    #[test]
    fn no_bytes_cause_a_panic_or_a_nul(encoding in encoding(), text in hostile_text()) {
        let mut out = Vec::new();
        encoding.write(&text, &mut out);
        prop_assert!(!out.contains(&0));
        members(&text);
    }
}
