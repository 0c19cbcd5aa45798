use super::*;
use crate::plan::catalog::Type;

fn model(lookups: &[&str], sorted_by: &[&str], invalidates: &[&str]) -> Result<Option<Model>, String> {
    let output = [("n", 23), ("at", 1184), ("a", 25), ("a.b", 25)];
    let catalog = Catalog {
        output: output.iter().map(|&(name, oid)| (name.to_owned(), oid)).collect(),
        types: output.iter().map(|&(_, oid)| (oid, Type { oid, ..Type::default() })).collect(),
        ..Catalog::default()
    };
    let list = |items: &[&str]| items.iter().map(|&item| item.to_owned()).collect();
    let (lookups, sorted_by, invalidates) = (list(lookups), list(sorted_by), list(invalidates));
    Model::new(
        &Registration { name: "c".into(), lookups, sorted_by, invalidates, ..Registration::default() },
        vec!["id".into()],
        None,
        &catalog,
        Some("global:config"),
    )
}

#[test]
fn a_row_maps_to_its_entries() {
    let model = model(&["A"], &["n", "at"], &["app:{a}:{id}"]).unwrap().unwrap();
    let entries = |row: &str| {
        let entries = model.entries(b"7", &Fields::of(row.as_bytes())).into_iter();
        entries.map(|entry| (String::from_utf8(entry.key).unwrap(), entry.effect)).collect::<Vec<_>>()
    };
    let expected = [
        ("lookup.c.a.x\"y".to_owned(), Effect::Member),
        ("sorted.c.n".into(), Effect::Score(-1.5)),
        ("sorted.c.at".into(), Effect::Score(1999.0)),
        ("app:x\"y:7".into(), Effect::Invalidate),
    ];
    assert_eq!(entries(r#"{"n":"-1.5","at":"1970-01-01T00:00:01.9999+00:00","a":"x\"y"}"#), expected);
    assert_eq!(entries(r#"{"n":"NaN","at":null,"a":null}"#), []);
    assert_eq!(entries("damaged"), []);
    let times = ["9999-12-31", "-infinity", "0044-03-15T00:00:00 BC", "infinity"].map(epoch_milliseconds);
    assert_eq!(times, [253_402_214_400_000.0, f64::NEG_INFINITY, f64::NEG_INFINITY, f64::INFINITY].map(Some));
}

#[test]
fn an_old_row_is_read_by_name() {
    let model = model(&["a"], &[], &[]).unwrap().unwrap();
    for row in [r#"{"a":"x"}"#, r#"{"a":"x","at":1,"n":2}"#] {
        assert_eq!(model.entries(b"7", &Fields::of(row.as_bytes()))[0].key, b"lookup.c.a.x");
    }
    assert_eq!(model.patterns().collect::<Vec<_>>(), [("lookup.c.a.<a>".to_owned(), "set of ids")]);
}

#[test]
fn a_model_says_what_it_needs() {
    let needs = |model: Model| [model.has_sets(), model.invalidates(), model.needs_copy()];
    assert_eq!(needs(model(&["a"], &[], &[]).unwrap().unwrap()), [true, false, false]);
    assert_eq!(needs(model(&[], &[], &["app"]).unwrap().unwrap()), [false, true, false]);
    assert_eq!(needs(Model { format: Format::Hash, ..Model::default() }), [false, false, true]);
    assert_eq!(needs(Model { ttl_seconds: Some(1), ..Model::default() }), [false, false, true]);
}

#[test]
fn what_cannot_work_is_refused() {
    assert_eq!(model(&[], &[], &[]), Ok(None));
    assert!(model(&["att"], &[], &[]).unwrap_err().contains(r#"did you mean "at"?"#));
    assert!(
        model(&["missing"], &[], &[]).is_err()
            && model(&["a", "a.b"], &[], &[]).is_err()
            && model(&[], &["a"], &[]).is_err()
    );
    for template in
        ["{a}", "con{a}", "config.x.{a}", "walcache:state", "glo{a}", "global:config", "app:{a", "app:{nope}"]
    {
        assert!(model(&[], &[], &[template]).is_err(), "{template}");
    }
    assert!(model(&[], &[], &["config:{a}", "global:menu", "cache{a}", "global"]).is_ok());
}
