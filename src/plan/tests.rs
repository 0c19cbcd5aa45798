//! The planner against a small catalog. The suite checks its verdicts against Postgres.

mod sample;

use self::sample::planned;
use super::{Follow, Mode};

fn paths(query: &str) -> Vec<String> {
    let describe = |source: super::Source| match source.follow {
        Follow::Trace(trace) => format!("{}{}", trace.path, if trace.link_map.is_some() { " (mapped)" } else { "" }),
        Follow::Refresh(_) => format!("{} refreshes", source.label),
        Follow::Project(_) => format!("{} is projected", source.label),
    };
    planned(query).unwrap().sources.into_iter().map(describe).collect()
}

#[test]
fn each_shape_gets_its_mode() {
    let exists = "SELECT p.id FROM parent p WHERE EXISTS (SELECT FROM child c WHERE";
    let derived = "SELECT p.id FROM parent p LEFT JOIN (SELECT parent_id";
    let cases = [
        (Mode::Direct, "SELECT id FROM parent WHERE n IN (1, -2) OR NOT (region_id IS NULL) ORDER BY n".to_owned()),
        (Mode::Reread, "SELECT id FROM parent WHERE n > 1".into()),
        (Mode::Reread, "SELECT p.id FROM child c RIGHT JOIN parent p ON c.parent_id = p.id GROUP BY 1".into()),
        (Mode::Reread, "SELECT id FROM parent WHERE id IN (SELECT parent_id FROM child)".into()),
        (Mode::Reread, format!("{exists} parent_id = p.id LIMIT 1)")),
        (Mode::Reread, format!("{derived}, count(*) FROM child GROUP BY 1) c ON c.parent_id = p.id")),
        (Mode::Reread, format!("{derived}, rank() OVER (PARTITION BY parent_id) FROM child) c ON c.parent_id = p.id")),
        (Mode::Refresh, format!("{derived}, rank() OVER (PARTITION BY n) FROM child) c ON c.parent_id = p.id")),
        (Mode::Refresh, format!("{derived} FROM child LIMIT 5) c ON c.parent_id = p.id")),
        (Mode::Refresh, format!("{derived} FROM child GROUP BY ROLLUP (parent_id)) c ON c.parent_id = p.id")),
        (Mode::Refresh, format!("{exists} parent_id = p.id OR c.n = 1)")),
        (Mode::Reread, format!("{exists} (c.n, c.parent_id) = (1, p.id))")),
        (Mode::Reread, "SELECT global.id FROM parent global JOIN child c ON c.parent_id = global.id".into()),
        // Here `b` is the child's second column, and not `n`.
        (Mode::Refresh, "SELECT p.id FROM parent p JOIN (SELECT (c.*), c.n FROM child c) d(a, b) ON b = p.id".into()),
        (Mode::Refresh, "SELECT p.id FROM parent p JOIN (SELECT ((c).*), c.n FROM child c) d(a, b) ON b = p.id".into()),
        // Here `id` is the child's own.
        (Mode::Refresh, format!("{exists} parent_id = id)")),
        (Mode::Refresh, "SELECT id FROM parent WHERE id NOT IN (SELECT parent_id FROM child)".into()),
        (Mode::Refresh, "SELECT p.id FROM parent p FULL JOIN child c ON c.parent_id = p.id".into()),
        (Mode::Refresh, "SELECT id FROM parent ORDER BY n LIMIT 3".into()),
        (Mode::Refresh, "SELECT id + 1 AS id FROM parent".into()),
        (Mode::Refresh, "SELECT id FROM parent UNION SELECT id FROM child".into()),
        (Mode::Refresh, "SELECT id FROM parent WHERE n BETWEEN SYMMETRIC 2 AND 1".into()),
    ];
    for (mode, query) in cases {
        assert_eq!(planned(&query).unwrap().mode, mode, "{query}");
    }
}

#[test]
fn a_change_takes_the_shortest_way_to_the_id() {
    let query = "SELECT p.id FROM parent p JOIN region r ON r.id = p.region_id
                 LEFT JOIN child c ON c.parent_id = p.id LEFT JOIN toy t ON t.child_id = c.id GROUP BY p.id";
    let expected = [
        "parent(id) = the id",
        "child(parent_id) = the id (mapped)",
        "toy(child_id) = child(id), then child(parent_id) = the id (mapped)",
        "region(id) = parent(region_id), then parent(id) = the id",
    ];
    assert_eq!(paths(query), expected);
}

#[test]
fn one_untraced_use_of_a_table_refreshes_for_all_its_changes() {
    let query = "SELECT p.id FROM parent p JOIN child c ON c.parent_id = p.id WHERE c.n = (SELECT max(n) FROM child)";
    assert_eq!(paths(query), ["parent(id) = the id", "child refreshes"]);
}

#[test]
fn the_guard_judges_calls_and_not_words() {
    for query in
        ["SELECT id FROM parent WHERE random() > 0", "SELECT id FROM parent WHERE random() ISNULL AND n ISNULL"]
    {
        assert!(planned(query).unwrap_err().contains("VOLATILE"), "{query}");
    }
    let harmless = "SELECT id FROM parent random(id) /* random() */ WHERE 'random()' <> 'directus_sessions'";
    assert_eq!(planned(harmless).unwrap().unobserved, [""; 0]);
    assert_eq!(planned("SELECT id FROM parent WHERE now() IS NULL").unwrap().unobserved.len(), 1);
}

#[test]
fn the_guard_keeps_secrets_in() {
    let from_users = |selected| planned(&format!("SELECT u.id FROM directus_users u WHERE ({selected}) IS NULL"));
    for secret in [
        "password",
        "U.\"password\"",
        "u",
        "(u).email",
        "to_json(u.*)",
        "u.to_json",
        "u.password[1]",
        "u.to_json[1]",
        "u.email[u]",
        "'a' ||-- '\n password --'\n",
        "SELECT u.* LIMIT 1",
    ] {
        assert!(from_users(secret).is_err_and(|error| error.contains("secret")), "{secret}");
    }
    for harmless in [
        "email",
        "u.email[1]",
        "'password'",
        "SELECT count(*) FROM directus_users",
        "EXISTS (SELECT * FROM directus_users)",
    ] {
        assert!(from_users(harmless).is_ok(), "{harmless}");
    }
}

#[test]
fn the_longest_chain_of_operators_fits_the_stack() {
    let query = format!("SELECT id FROM parent WHERE n = 1{}", "+1".repeat(130_000));
    assert_eq!(planned(&query).unwrap().mode, Mode::Reread);
}

#[test]
fn the_guard_reads_the_text_as_postgres_does() {
    let filtered = |condition: &str| planned(&format!("SELECT id FROM parent WHERE {condition}"));
    for operator in
        "|| + * / % ^ = <> != < <= > >= -> ->> #> #>> #- @> <@ ? ?| ?& && ~ ~* !~ ~~ & | # << >> @@ @? <-> ^@"
            .split(' ')
    {
        for comment in ["-- it's random()\n", "/* it's random() */"] {
            assert!(filtered(&format!("n {operator}{comment} n")).is_ok(), "{operator}{comment}");
        }
    }
    for call in ["(n).random > 0", "n[1].random > 0", "(n).random BETWEEN SYMMETRIC 1 AND 2"] {
        assert!(filtered(call).is_err_and(|error| error.contains("VOLATILE")), "{call}");
    }
    assert!(filtered(r#"U&"r\0061ndom"() > 0"#).is_err());
    assert!(planned("SELECT global.password FROM directus_users global JOIN parent ON true").is_err());
}

#[test]
fn a_literal_that_reads_the_clock_brings_a_timer() {
    let has_timer =
        |literal| !planned(&format!("SELECT id FROM parent WHERE n > {literal}")).unwrap().unobserved.is_empty();
    for literal in ["' Now'", "'[now,)'", "'10:00 today'", "$$now$$", "E'yesterday'"] {
        assert!(has_timer(literal), "{literal}");
    }
    assert!(!has_timer("'buy now'") && !has_timer("'now_playing'"));
}
