//! A small catalog to plan against, for the unit tests and the fuzzer.

use crate::json::Style;
use crate::plan::catalog::{Catalog, Column, Index, Routine, Table, Type, Volatility};
use crate::plan::text::words;
use crate::plan::{Plan, Registration, plan};

const INTEGER: u32 = 23;

/// A catalog in which `query` reads the tables that it names, and returns integers named `output`.
fn catalog(query: &str, output: &[&str]) -> Catalog {
    let schema = [
        ("parent", &["id", "region_id", "n"][..]),
        ("child", &["id", "parent_id", "n"]),
        ("toy", &["id", "child_id", "n"]),
        ("region", &["id", "n"]),
        ("directus_users", &["id", "email", "password"]),
    ];
    let column =
        |name: &&str| Column { name: (*name).into(), type_oid: INTEGER, deterministic: true, generated: false };
    let tables = schema.iter().zip(20_000..).map(|((name, columns), oid)| Table {
        oid,
        schema: "public".into(),
        name: (*name).into(),
        visible: true,
        readable: true,
        logged: true,
        columns: columns.iter().map(column).collect(),
        indexes: vec![Index {
            columns: vec!["id".into()],
            primary: true,
            unique: true,
            identity: true,
            deferrable: false,
        }],
        ..Table::default()
    });
    let routine = |name: &str, volatility| Routine {
        name: name.into(),
        volatility,
        built_in: true,
        on_search_path: true,
        ..Routine::default()
    };
    Catalog {
        output: output.iter().map(|name| ((*name).into(), INTEGER)).collect(),
        read: tables.clone().filter(|table| words(query).contains(&table.name)).map(|table| table.oid).collect(),
        tables: tables.map(|table| (table.oid, table)).collect(),
        types: [(INTEGER, Type { oid: INTEGER, name: "integer".into(), ..Type::default() })].into(),
        routines: vec![routine("random", Volatility::Volatile), routine("now", Volatility::Stable)],
        ..Catalog::default()
    }
}

pub fn planned(query: &str) -> Result<Plan, String> {
    let catalog = catalog(query, &["id"]);
    plan(&Registration::default(), query, &catalog.tables[&20_000], &catalog, Style::Postgres)
}
