use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
enum Cell {
    Null,
    Unchanged,
    Text(Vec<u8>),
}

impl Cell {
    fn value(&self) -> Value<'_> {
        match self {
            Cell::Null => Value::Null,
            Cell::Unchanged => Value::Unchanged,
            Cell::Text(text) => Value::Text(text),
        }
    }
}

fn cells() -> impl Strategy<Value = Vec<Cell>> {
    vec(prop_oneof![Just(Cell::Null), Just(Cell::Unchanged), vec(any::<u8>(), 0..20).prop_map(Cell::Text)], 0..6)
}

fn change(tag: u8, tuples: &[(u8, &[Cell])]) -> Vec<u8> {
    let mut bytes = vec![tag, 0, 0, 1, 2];
    for (tag, cells) in tuples {
        bytes.push(*tag);
        bytes.extend((cells.len() as u16).to_be_bytes());
        for cell in *cells {
            match cell {
                Cell::Null => bytes.push(b'n'),
                Cell::Unchanged => bytes.push(b'u'),
                Cell::Text(text) => bytes.extend([b"t", &(text.len() as u32).to_be_bytes()[..], text].concat()),
            }
        }
    }
    bytes
}

#[track_caller]
fn assert_change(bytes: &[u8], expected_kind: Kind, expected: [Option<&[Cell]>; 2]) {
    let mut decoder = Decoder::default();
    let Ok(Message::Change { relation: 0x0102, old, new, kind }) = decoder.decode(bytes) else { panic!("{bytes:?}") };
    assert_eq!(kind, expected_kind);
    assert_eq!(
        [old, new].map(|tuple| tuple.map(|tuple| tuple.values().collect::<Vec<_>>())),
        expected.map(|cells| cells.map(|cells| cells.iter().map(Cell::value).collect()))
    );
}

/// One of each message that is not a change.
fn samples() -> Vec<(Vec<u8>, Message<'static>)> {
    let [five, six, seven] = [5u64, 6, 7].map(u64::to_be_bytes);
    let column = |name: &str, type_oid, in_identity| Column { name: name.into(), type_oid, in_identity };
    let columns = vec![column("id", 23, true), column("név", 25, false)];
    vec![
        (
            [b"B", &five[..], &six, &[0, 0, 1, 0]].concat(),
            Message::Begin { commit_lsn: Lsn(5), committed_at: 946_684_800_000_006, xid: 256 },
        ),
        ([b"C\0", &five[..], &six, &seven].concat(), Message::Commit { end_lsn: Lsn(6) }),
        (
            b"R\0\0\0\x09public\0t\0d\0\x02\x01id\0\0\0\0\x17\xff\xff\xff\xff\0n\xc3\xa9v\0\0\0\0\x19\0\0\0\0".into(),
            Message::Relation(Relation { oid: 9, columns }),
        ),
        (b"T\0\0\0\x02\x01\0\0\0\x08\0\0\0\x09".into(), Message::Truncate { relations: vec![8, 9] }),
        (
            [b"M\x01", &five[..], b"mark\0\0\0\0\x03a\0b"].concat(),
            Message::Logical { prefix: b"mark", content: b"a\0b" },
        ),
        (b"Y\0\0\0\x09public\0mood\0".into(), Message::Ignored),
        ([b"O", &five[..], b"origin\0"].concat(), Message::Ignored),
    ]
}

fn valid_message() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        select(samples().into_iter().map(|(bytes, _)| bytes).collect::<Vec<_>>()),
        cells().prop_map(|new| change(b'I', &[(b'N', &new)])),
        cells().prop_map(|old| change(b'D', &[(b'K', &old)])),
        (cells(), cells()).prop_map(|(old, new)| change(b'U', &[(b'O', &old), (b'N', &new)])),
    ]
}

/// Formatting reads every column.
fn read_all(bytes: &[u8]) {
    let mut decoder = Decoder::default();
    let _ = format!("{:?}", decoder.decode(bytes));
    let _ = format!("{:?}", decoder.copy_row(bytes));
}

#[test]
fn decodes_each_message() {
    for (bytes, expected) in samples() {
        assert_eq!(Decoder::default().decode(&bytes), Ok(expected));
    }
}

#[test]
fn refuses_unknown_tags() {
    let refusal = |bytes: &[u8]| Decoder::default().decode(bytes).unwrap_err().to_string();
    assert!(refusal(b"S").ends_with("unexpected type 'S'"));
    assert!(refusal(&change(b'D', &[(b'N', &[])])).ends_with("unexpected tuple kind 'N'"));
    assert!(refusal(b"I\0\0\0\x01N\0\x01b").ends_with("unexpected column kind 'b'"));
}

#[test]
fn splits_and_unescapes_copy_rows() {
    let mut decoder = Decoder::default();
    let row = decoder.copy_row(b"1\t\\N\t\t\\\\N\ta\\tb\\\\\t\\b\\f\\n\\r\\v\n");
    let texts = [Some(&b"1"[..]), None, Some(b""), Some(br"\N"), Some(b"a\tb\\"), Some(b"\x08\x0c\n\r\x0b")];
    assert_eq!(row.values().collect::<Vec<_>>(), texts.map(|text| text.map_or(Value::Null, Value::Text)));
    assert_eq!(row.get(6), Value::Null);
    assert_eq!(decoder.copy_row(b"\n").values().collect::<Vec<_>>(), [Value::Text(b"")]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn changes_round_trip(old in cells(), new in cells(), old_tag in select(&b"KO"[..])) {
        assert_change(&change(b'I', &[(b'N', &new)]), Kind::Insert, [None, Some(&new)]);
        assert_change(&change(b'U', &[(b'N', &new)]), Kind::Update, [None, Some(&new)]);
        assert_change(&change(b'D', &[(old_tag, &old)]), Kind::Delete, [Some(&old), None]);

        let fill = |(column, cell): (usize, &Cell)| match (cell, old.get(column)) {
            (Cell::Unchanged, Some(text @ Cell::Text(_))) => text.clone(),
            _ => cell.clone(),
        };
        let filled: Vec<_> = new.iter().enumerate().map(fill).collect();
        assert_change(&change(b'U', &[(old_tag, &old), (b'N', &new)]), Kind::Update, [Some(&old), Some(&filled)]);
    }

    #[test]
    fn a_message_of_the_wrong_length_is_refused(mut bytes in valid_message(), cut in any::<Index>()) {
        let mut decoder = Decoder::default();
        prop_assert_eq!(decoder.decode(&bytes[..cut.index(bytes.len())]), Err(Malformed::Truncated));
        bytes.push(0);
        prop_assert_eq!(decoder.decode(&bytes), Err(Malformed::TrailingBytes(1)));
    }

    #[test]
    fn no_bytes_cause_a_panic(bytes in vec(prop_oneof![any::<u8>(), select(&b"BCRIUDTMYOKNntu\0\t\n\\"[..])], 0..40)) {
        read_all(&bytes);
    }

    #[test]
    fn no_damaged_message_causes_a_panic(mut bytes in valid_message(), damage in vec(any::<(Index, u8)>(), 1..4)) {
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        read_all(&bytes);
    }
}
