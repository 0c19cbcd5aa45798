//! Random values of every built-in type, read through `COPY` and encoded by us, against `to_json`.

use std::io::BufRead;

use fastrand::Rng;
use walcache::json::{Encoding, Style};
use walcache::pgoutput::{Decoder, Value};

use crate::support::{Postgres, seed};

const VALUES_PER_TYPE: usize = 60;

/// Types, and patterns for their input between `|`. See [`expand`].
const INPUTS: &[(&str, &str)] = &[
    ("bool", "t|f"),
    ("int2", "~#|~####|-32768"),
    ("int4", "~#|~#########|-2147483648"),
    ("int8", "~#|~##################|-9223372036854775808"),
    ("float4 float8 numeric", "~#.###|~#.#######e~2#|~###############|-0|NaN|~Infinity|0.0000#"),
    ("float8 numeric", "~#.################e~2##|5e-324|~##############################.##########00"),
    ("money", "~#######.##"),
    ("oid xid xid8 cid", "#|3########"),
    ("text varchar bpchar name refcursor", "§|§§§|§ |NULL|null|"),
    ("char", "a|\"|\\| |,|{|\n|"),
    ("bytea", "\\x|\\x00ff####"),
    ("bit varbit", "|1|0101100101"),
    ("uuid", "########-abcd-####-####-############"),
    ("date", "¶|¶ BC|#¶|~infinity|4713-01-01 BC|5874897-12-31"),
    ("timestamp timestamptz", "¶ ¤|¶ ¤.#|¶ ¤.######+0#:30|¶ ¤ BC|¶ ¤.###-0# BC|#¶ ¤.##|~infinity|0001-01-01 00:00"),
    ("time timetz", "¤|¤.###+0#|¤-0#:30:15|24:00:00"),
    ("interval", "0|~## years ~# mons ~## days ~¤.###|~###:00"),
    ("json jsonb", "null|true|~1#.#0e1#|\"\\u00e9 \\\" \\\\\"|[]|{\"b\" :\t[1#, {}],\n\"b\":\"{,}\", \"a\":null}"),
    ("jsonpath", "$.a[*] ? (@ > 1#)|strict $.\"a b\""),
    ("xml", "<a b=\"#\">x &amp; y\n</a>|plain"),
    ("inet cidr", "1#.2#.0.0/16|::1|2001:db8:##::/64"),
    ("macaddr macaddr8", "08:00:2b:##:##:##"),
    ("point", "(~#.#,~##)|(NaN,Infinity)"),
    ("line", "{1#,~#,#}"),
    ("lseg box path polygon", "((~#,#.#),(1#,~#))"),
    ("path", "[(#,#),(#,#),(#,#)]"),
    ("circle", "<(~#,#),#>"),
    ("tsvector", "|a:1#A 'b c' 'it''s' 'q\"\\\\'"),
    ("tsquery", "a & !b <-> 'c d':*"),
    ("int4range int8range numrange", "empty|(,)|[-1#,##]"),
    ("daterange tsrange tstzrange", "empty|[¶ ¤,)|[¶ ¤ BC,infinity]"),
    ("int4multirange int8multirange nummultirange", "{}|{[#,1#),[3#,)}"),
    ("datemultirange tsmultirange tstzmultirange", "{}|{(,¶ BC),[¶ ¤,)}"),
    ("int2vector", "|~#|~### # ~####"),
    ("oidvector", "|#|1## # 3########"),
    ("tid", "(####,##)"),
    ("pg_lsn", "#A/####F"),
    ("pg_snapshot txid_snapshot", "1#:3#:|1#:3#:20,25"),
    ("aclitem", "postgres=r*w/postgres|=r/postgres"),
    ("regclass regcollation regconfig regdictionary regnamespace regoper regoperator", "1##|125#|374#"),
    ("regproc regprocedure regrole regtype", "1#|11##"),
    ("mood", "ok|so \"so\"|NULL"),
];

/// `#` is a digit, `~` an optional minus, `¶` a date, `¤` a time and `§` awkward text.
fn expand(pattern: &str, rng: &mut Rng) -> String {
    let expand_one = |symbol| match symbol {
        '#' => rng.digit(10).to_string(),
        '~' => "-".repeat(rng.usize(..2)),
        '¶' => format!("{:04}-{:02}-{:02}", rng.u16(1..4700), rng.u8(1..=12), rng.u8(1..=28)),
        '¤' => format!("{:02}:{:02}:{:02}", rng.u8(..24), rng.u8(..60), rng.u8(..60)),
        '§' => (0..rng.usize(..12)).map(|_| awkward_char(rng)).collect(),
        literal => literal.to_string(),
    };
    pattern.chars().map(expand_one).collect()
}

fn awkward_char(rng: &mut Rng) -> char {
    match rng.u8(..4) {
        0 => rng.char('\u{1}'..='\u{7f}'),
        1 => rng.char('\u{80}'..),
        2 => rng.choice(['"', '\\', '{', '}', ',', ';', ' ', '\'', '\t', '\n', 'N']).unwrap(),
        _ => rng.alphanumeric(),
    }
}

fn quoted_element(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""))
}

/// The input form of an array with up to three dimensions, NULLs and sometimes explicit bounds.
fn random_array(elements: &[String], delimiter: &str, rng: &mut Rng) -> String {
    let lengths: Vec<usize> = (0..rng.usize(..4)).map(|_| rng.usize(1..4)).collect();
    if lengths.is_empty() {
        return "{}".into();
    }
    let element = |_| if rng.u8(..6) == 0 { "NULL".into() } else { quoted_element(rng.choice(elements).unwrap()) };
    let mut level: Vec<String> = (0..lengths.iter().product::<usize>()).map(element).collect();
    for &length in lengths.iter().rev() {
        level = level.chunks(length).map(|items| format!("{{{}}}", items.join(delimiter))).collect();
    }
    let bounds: String = lengths.iter().map(|&length| format!("[-2:{}]", length as i64 - 3)).collect();
    if rng.bool() { level.concat() } else { format!("{bounds}={}", level[0]) }
}

fn assert_like_to_json(client: &mut postgres::Client, sql_type: &str, encoding: &Encoding, inputs: &[String]) {
    // Untyped literals reach the type's input function as they are.
    let rows: Vec<_> = inputs.iter().map(|input| format!("('{}'::{sql_type})", input.replace('\'', "''"))).collect();
    let copy = format!("COPY (SELECT v, to_json(v) FROM (VALUES {}) t (v)) TO STDOUT", rows.join(","));
    let lines = client.copy_out(&copy).unwrap_or_else(|error| panic!("{sql_type}: {error:?}")).split(b'\n');
    let mut decoder = Decoder::default();
    let mut compared = 0;
    for line in lines.map(Result::unwrap) {
        let row = decoder.copy_row(&line);
        let (Value::Text(text), Value::Text(expected)) = (row.get(0), row.get(1)) else { panic!("{row:?}") };
        let mut ours = Vec::new();
        encoding.write(text, &mut ours);
        assert_eq!(str::from_utf8(&ours), str::from_utf8(expected), "{sql_type} {}", text.escape_ascii());
        compared += 1;
    }
    assert_eq!(compared, inputs.len());
}

#[test]
fn every_type_and_its_arrays_encode_as_to_json_does() {
    let postgres = Postgres::new(&[]);
    postgres.sql(r#"CREATE TYPE mood AS ENUM ('ok', 'so "so"', 'NULL')"#);
    // The GiST key `gtsvector` has no input function.
    let types = postgres.rows(
        "SELECT typname, oid, typdelim, typnamespace::regnamespace FROM pg_type
         WHERE typtype IN ('b', 'e', 'r', 'm') AND typarray <> 0 AND typname <> 'gtsvector'",
    );
    assert!(types.len() > 70, "only {} types", types.len());
    let mut client = postgres.connect();
    let mut rng = Rng::with_seed(seed());
    for row in types {
        let [name, oid, delimiter, schema] = [0, 1, 2, 3].map(|column| row[column].as_deref().unwrap());
        let listed = INPUTS.iter().filter(|(names, _)| names.split(' ').any(|listed| listed == name));
        let patterns: Vec<_> = listed.flat_map(|(_, patterns)| patterns.split('|')).collect();
        assert!(!patterns.is_empty(), "no inputs for the type {name}");

        let scalars: Vec<_> =
            patterns.iter().cycle().take(VALUES_PER_TYPE).map(|pattern| expand(pattern, &mut rng)).collect();
        let mut arrays_of = |elements: &[String]| -> Vec<_> {
            (0..VALUES_PER_TYPE).map(|_| random_array(elements, delimiter, &mut rng)).collect()
        };
        let arrays = arrays_of(&scalars);
        let nested = arrays_of(&arrays);

        let sql_type = format!("{schema}.\"{name}\"");
        postgres.sql(&format!("CREATE DOMAIN {name}_list AS {sql_type}[]"));
        let array_of = |element: &Encoding| Encoding::array(element.clone(), delimiter.as_bytes()[0]);
        let scalar = Encoding::scalar(oid.parse().unwrap(), Style::Postgres);
        assert_like_to_json(&mut client, &sql_type, &scalar, &scalars);
        assert_like_to_json(&mut client, &format!("{sql_type}[]"), &array_of(&scalar), &arrays);
        assert_like_to_json(&mut client, &format!("{name}_list[]"), &array_of(&array_of(&scalar)), &nested);
    }
}
