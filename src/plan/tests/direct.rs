//! What can be rendered from the WAL alone.

use super::*;
use crate::pgoutput::Value;

#[test]
fn only_plain_columns_of_one_table_are_direct() {
    let direct = "
        SELECT id FROM parent
        SELECT ALL (P.ID) FROM ONLY public.parent p ORDER BY n
        SELECT id AS id FROM parent WHERE true";
    assert_mode(Mode::Direct, "{}", direct);
    let reread = "
        SELECT id::int FROM parent
        SELECT n AS id FROM parent
        SELECT DISTINCT id FROM parent
        SELECT id FROM parent GROUP BY id
        SELECT id FROM parent HAVING true
        SELECT id FROM parent ORDER BY generate_series(1, n)
        SELECT id FROM parent p(n, id)
        SELECT id FROM parent qualify (n, region_id, id)
        SELECT p.id FROM parent p JOIN abs(1) ON false
        WITH parent AS (SELECT id FROM parent WHERE n > 1) SELECT id FROM parent
        SELECT id FROM kids";
    assert_mode(Mode::Reread, "{}", reread);
    assert_mode(Mode::Refresh, "SELECT id FROM parent {}", "LIMIT 1 \n OFFSET 1 \n FETCH FIRST ROW ONLY");
    for (output, selected, mode) in [
        ("id dom tags:tags", "id, dom, tags", Mode::Direct),
        ("id current_role:text", "id, \"current_role\"", Mode::Direct),
        ("id current_role:text", "id, current_role", Mode::Reread),
        ("id c:pair", "id, c", Mode::Reread),
        // Postgres's description of the result differs from our reading of the query.
        ("id t", "id, t", Mode::Reread),
        ("id other:text", "id, t", Mode::Reread),
        ("id t:text", "id", Mode::Reread),
    ] {
        assert_eq!(returning(output, &format!("SELECT {selected} FROM typed")).mode, mode, "{selected}");
    }
    assert_eq!(returning("id n", "SELECT * FROM region").mode, Mode::Direct);
}

#[test]
fn a_filter_passes_the_rows_that_postgres_would() {
    let passes = |condition: &str| {
        let plan = planned(&format!("SELECT id FROM typed WHERE {condition}")).unwrap();
        let Follow::Project(projection) = &plan.sources[0].follow else { return None };
        projection.filter.as_ref()?.passes(&|position| match projection.inputs[position].name.as_str() {
            "id" => Value::Text(b"-7"),
            "t" | "e" => Value::Text(b"a'b"),
            "b" => Value::Text(b"f"),
            "u" => Value::Text(b"0000000a-0000-0000-0000-000000000000"),
            _ => Value::Null,
        })
    };
    let true_ones = "
        id = -007 AND '-7' = id AND id = (-7)::int AND id <> 7 AND id != 7
        id IN (1, -7) AND id NOT IN (1, 2)
        t = 'a''b'::text AND e = 'a''b'
        u = '0000000A-0000-0000-0000-000000000000'::uuid
        b = false AND NOT b AND b IS FALSE AND b IS NOT TRUE
        dom IS NULL AND id IS NOT NULL
        (false OR dom = 1) OR true";
    each(true_ones, |condition| passes(condition) == Some(true));
    let false_ones = "id = 7 \n id = -7 AND false \n b \n b = true \n b IS TRUE \n b IS NOT FALSE \n NOT dom = 1";
    each(false_ones, |condition| passes(condition) == Some(false));
    let for_postgres = "
        id > 1
        id = 1.0
        id = 1::text
        id == 1
        id = dom
        num = 1
        d = '2026-01-01'
        u = '0000000a000000000000000000000000'
        t = 'a'::varchar(1)
        c IS NULL
        t IS TRUE
        t
        NULL
        current_role = 'a'";
    each(for_postgres, |condition| passes(condition).is_none());
}
