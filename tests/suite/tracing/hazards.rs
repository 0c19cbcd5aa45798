//! Queries that are right as a whole, and that a lookup or a narrowed read could get wrong.

use crate::support::{World, skip};

const SCHEMA: &str = "
    CREATE TABLE label (id int PRIMARY KEY, name text); INSERT INTO label VALUES (1, 'a'), (2, 'b'), (3, 'c');
    CREATE TABLE sale (id int PRIMARY KEY, shop int, kind int, label int, amount int, day date, target text);
    INSERT INTO sale VALUES (1, 1, 1, 1, 5, '2026-01-10', '1'), (2, 1, 1, 2, 5, '2026-01-11', 'about'),
        (3, 1, 2, 3, 0, '2026-02-01', 'home'), (4, 2, 2, 1, 7, '2026-02-10', '2')";

fn follow(queries: &[&str], changes: &[&str]) {
    let world = World::new();
    let _daemon = world.mirror(SCHEMA, &[]);
    let oracles =
        Vec::from_iter(queries.iter().zip(0..).map(|(query, n)| world.cache("sale", &format!("q{n}"), query)));
    oracles.iter().for_each(|oracle| world.settles_as(oracle, "reread"));
    for change in changes {
        world.sql(change);
        world.cli(&["wait"]).succeeds("");
        oracles.iter().for_each(|oracle| assert_eq!(world.compare(oracle), Ok(()), "{}: {change}", oracle.query));
    }
}

#[test]
fn a_row_is_not_blamed_for_an_error_that_the_whole_query_does_not_raise() {
    let of_posts = "FROM sale JOIN label l ON l.id = label WHERE l.name = 'a' GROUP BY 1";
    let queries = [
        &format!("SELECT id, name, n FROM label LEFT JOIN (SELECT target::int AS id, count(*) AS n {of_posts}) s USING (id)"),
        &format!("SELECT target::int AS id, count(*) {of_posts}"),
        "SELECT id, amount / sum(amount) OVER (PARTITION BY date_trunc('month', day)) AS share FROM sale",
        "SELECT id, amount / sum(amount) OVER (PARTITION BY kind) AS a, amount / sum(amount) OVER (PARTITION BY shop) AS b
         FROM sale",
    ];
    follow(
        &queries,
        &["UPDATE sale SET amount = 6, target = '3' WHERE id = 1", "UPDATE label SET name = 'z' WHERE id = 3"],
    );
}

#[test]
fn a_change_reaches_every_id_that_it_bears_on() {
    let queries = [
        "SELECT kind AS id, json_agg(place ORDER BY place) AS places FROM (
             SELECT shop, kind, (SELECT name FROM label l WHERE l.id = label), rank() OVER (PARTITION BY shop ORDER BY sum(amount) DESC) AS place
             FROM sale GROUP BY 1, 2, 3) q GROUP BY kind",
        "SELECT kind AS id, amount FROM sale WHERE id > 2 ORDER BY amount DESC LIMIT 1 OFFSET 1",
    ];
    follow(&queries, &["UPDATE label SET name = 'a' WHERE id = 2", "INSERT INTO sale VALUES (5, 3, 3, 1, 41)"]);
}

/// Each cache has its mode, and shows each change by the time that `wait` ends.
fn follow_in_modes(world: &World, schema: &str, caches: &[(&str, &str)], changes: &[&str]) {
    let _daemon = world.mirror(schema, &[]);
    let oracles = Vec::from_iter(caches.iter().zip(0..).map(|((query, mode), n)| {
        let oracle = world.cache("login", &format!("q{n}"), query);
        world.settles_as(&oracle, mode);
        oracle
    }));
    for change in changes {
        world.sql(change);
        world.cli(&["wait"]).succeeds("");
        oracles.iter().for_each(|oracle| assert_eq!(world.compare(oracle), Ok(()), "{}: {change}", oracle.query));
    }
}

#[test]
fn equal_ids_that_are_spelt_differently_leave_no_key_behind() {
    let schema = "CREATE TABLE login (n int PRIMARY KEY, id numeric, code numeric UNIQUE);
                  INSERT INTO login VALUES (1, 1.0, 1.0), (2, 2, 2)";
    let caches = [
        ("SELECT id::text, count(*) FROM login GROUP BY id", "refresh"),
        ("SELECT id::text AS id, count(*) FROM login GROUP BY 1", "reread"),
        ("SELECT code AS id, n FROM login ORDER BY n LIMIT 5", "reread"),
    ];
    let respell = |code| format!("UPDATE login SET code = {code} WHERE n = 1");
    let changes = ["1.00", "1.000", "1", "1.0"].map(respell);
    follow_in_modes(&World::new(), schema, &caches, &changes.each_ref().map(String::as_str));
}

#[test]
fn a_domain_that_ignores_case_is_not_taken_for_text() {
    let world = World::new();
    if world.postgres.value("SELECT count(*) FROM pg_collation WHERE collprovider = 'i'") == "0" {
        return skip("a Postgres with ICU");
    }
    let schema = "CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
                  CREATE DOMAIN loose_text AS text COLLATE loose;
                  CREATE TABLE login (id int PRIMARY KEY, name text); INSERT INTO login VALUES (1, 'bob')";
    let caches = [
        ("SELECT name::loose_text AS id, count(*) FROM login GROUP BY 1", "refresh"),
        ("SELECT concat(name::loose_text, '!') AS id, count(*) FROM login GROUP BY 1", "refresh"),
    ];
    follow_in_modes(&world, schema, &caches, &["UPDATE login SET name = 'Bob'"]);
}

#[test]
fn rows_that_shared_an_id_while_their_key_was_away_are_not_lost() {
    let schema = "CREATE TABLE team (id int PRIMARY KEY); INSERT INTO team VALUES (1), (2), (3), (4);
                  CREATE TABLE login (id int PRIMARY KEY, team int); INSERT INTO login VALUES (1, 1), (2, 2), (3, 3)";
    let caches = [
        ("SELECT * FROM login", "direct"),
        ("SELECT id, (SELECT count(*) FROM login WHERE team = team.id) FROM team", "reread"),
    ];
    let shift =
        "ALTER TABLE login REPLICA IDENTITY FULL, DROP CONSTRAINT login_pkey; UPDATE login SET id = id + 1, team = 4;
                 ALTER TABLE login ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT";
    follow_in_modes(&World::new(), schema, &caches, &[shift]);
}

#[test]
fn a_clock_that_the_query_does_not_name_puts_it_on_a_timer() {
    let world = World::new();
    let schema = "CREATE TABLE shop (id int PRIMARY KEY, day date, opens time, ends timestamptz);
        CREATE FUNCTION is_open(ends timestamptz, at timestamptz DEFAULT now()) RETURNS bool IMMUTABLE RETURN at < ends;
        CREATE FUNCTION scaled(n int, by numeric DEFAULT 2) RETURNS numeric IMMUTABLE RETURN n * by";
    let _daemon = world.mirror(schema, &[]);
    for (number, (value, has_timer)) in (0..).zip([
        ("is_open(ends)", true),
        ("is_open(ends, '2030-01-01')", false),
        ("scaled(id)", false),
        ("opens AT TIME ZONE 'Europe/Berlin'", true),
        ("timezone('Europe/Berlin', opens + interval '1 hour')::text", true),
        ("(opens + (ends - day)) AT TIME ZONE 'Europe/Berlin'", true),
        ("(SELECT ends AT TIME ZONE 'Europe/Berlin' FROM (SELECT opens AS ends) renamed)", true),
        ("opens AT TIME ZONE 'UTC'", false),
        ("coalesce(ends - interval '1 day', day) AT TIME ZONE 'Europe/Berlin'", false),
        ("(day + opens) AT TIME ZONE 'Europe/Berlin'", false),
        ("(ends AT TIME ZONE 'Europe/Berlin')::time", false),
    ]) {
        let name = format!("q{number}");
        world.register_query("shop", &name, &format!("SELECT id, {value} AS value FROM shop"));
        let reason = world.reaches(&name, "live")["mode_reason"].to_string();
        assert_eq!(reason.contains("every"), has_timer, "{value}: {reason}");
    }
}
