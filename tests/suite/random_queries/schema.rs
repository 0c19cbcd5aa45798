//! Tables with the default replica identity, and random changes to them. Values are few, so that rows often meet.

use fastrand::Rng;

/// Beside these columns, each table has `n` and `name`.
pub struct Table {
    pub name: &'static str,
    pub key: &'static [&'static str],
    /// They may be NULL, or point at no row.
    links: &'static [&'static str],
}

pub const TABLES: &[Table] = &[
    Table { name: "region", key: &["region_id"], links: &[] },
    Table { name: "shop", key: &["shop_id"], links: &["region_id", "parent_id"] },
    Table { name: "item", key: &["item_id"], links: &["shop_id"] },
    Table { name: "tag", key: &["tag_id"], links: &[] },
    Table { name: "item_tag", key: &["item_id", "tag_id"], links: &[] },
    Table { name: "bin", key: &["shop_id", "place"], links: &[] },
    Table { name: "stock", key: &["stock_id"], links: &["shop_id", "place", "item_id"] },
];

const DEFINITIONS: &str = "
    CREATE TABLE region (region_id int PRIMARY KEY, n int, name text);
    CREATE TABLE shop (shop_id int PRIMARY KEY, region_id smallint, parent_id int, n int, name text);
    CREATE TABLE item (item_id bigint PRIMARY KEY, shop_id int, n int, name text);
    CREATE TABLE tag (tag_id text PRIMARY KEY, n int, name text);
    CREATE TABLE item_tag (item_id int, tag_id varchar(9), n int, name text, PRIMARY KEY (item_id, tag_id));
    CREATE TABLE bin (shop_id int, place text, n int, name text, PRIMARY KEY (shop_id, place));
    CREATE TABLE stock (stock_id int PRIMARY KEY, shop_id int, place text, item_id int, n int, name text)
        PARTITION BY RANGE (stock_id);
    CREATE TABLE stock_low PARTITION OF stock FOR VALUES FROM (0) TO (3);
    CREATE TABLE stock_high PARTITION OF stock DEFAULT;
    CREATE INDEX ON item (shop_id);
    CREATE INDEX ON shop (region_id);";

/// A table, and its columns that hold the key of another.
const REFERENCES: &[(&str, &[&str], &str)] = &[
    ("shop", &["region_id"], "region"),
    ("shop", &["parent_id"], "shop"),
    ("item", &["shop_id"], "shop"),
    ("item_tag", &["item_id"], "item"),
    ("item_tag", &["tag_id"], "tag"),
    ("bin", &["shop_id"], "shop"),
    ("stock", &["shop_id", "place"], "bin"),
    ("stock", &["item_id"], "item"),
];

/// A reference, followed in either direction.
pub struct Hop {
    pub ours: &'static [&'static str],
    pub theirs: &'static [&'static str],
    pub to: &'static Table,
}

impl Hop {
    pub fn is_to_one(&self) -> bool {
        self.theirs == self.to.key
    }
}

impl Table {
    fn named(name: &str) -> &'static Self {
        TABLES.iter().find(|table| table.name == name).unwrap()
    }

    /// All but `name`.
    pub fn columns(&self) -> Vec<&'static str> {
        [self.key, self.links, &["n"]].concat()
    }

    pub fn hop(&self, rng: &mut Rng) -> Hop {
        let both_ways = REFERENCES.iter().flat_map(|&(child, link, parent)| {
            let (child, parent) = (Self::named(child), Self::named(parent));
            [
                (child, Hop { ours: link, theirs: parent.key, to: parent }),
                (parent, Hop { ours: parent.key, theirs: link, to: child }),
            ]
        });
        rng.choice(both_ways.filter(|(from, _)| from.name == self.name).collect::<Vec<_>>()).unwrap().1
    }

    fn value(&self, column: &str, rng: &mut Rng) -> String {
        match column {
            _ if !self.key.contains(&column) && rng.u8(..7) == 0 => "NULL".into(),
            "name" => format!("'{}{}'", rng.lowercase(), rng.lowercase()),
            "place" => rng.choice([r"'a:b'", r"'c\'"]).unwrap().into(),
            "tag_id" => rng.choice(["'x'", "'NULL'", r#"'{"y",}'"#, "''"]).unwrap().into(),
            _ => rng.u8(..5).to_string(),
        }
    }

    fn insert(&self, rng: &mut Rng) -> String {
        let columns = [self.columns(), vec!["name"]].concat();
        let values: Vec<_> = columns.iter().map(|column| self.value(column, rng)).collect();
        format!(
            "INSERT INTO {} ({}) VALUES ({}) ON CONFLICT DO NOTHING;",
            self.name,
            columns.join(", "),
            values.join(", ")
        )
    }

    fn change(&self, rng: &mut Rng) -> String {
        let (name, key) = (self.name, self.key.join(", "));
        let (limit, salt) = (rng.choice([1, 1, 1, 3]).unwrap(), rng.u16(..));
        let some = format!("({key}) IN (SELECT {key} FROM {name} ORDER BY md5(concat({key}, {salt})) LIMIT {limit})");
        let column = match rng.u8(..20) {
            0..6 => return self.insert(rng),
            6..8 => return format!("DELETE FROM {name} WHERE {some};"),
            8 => return format!("SAVEPOINT undone; DELETE FROM {name}; ROLLBACK TO undone;"),
            9..12 => "name",
            _ => rng.choice(self.columns()).unwrap(),
        };
        let update = format!("UPDATE {name} SET {column} = {} WHERE {some}", self.value(column, rng));
        format!("DO $$BEGIN {update}; EXCEPTION WHEN unique_violation THEN END$$;")
    }
}

pub fn create(rng: &mut Rng) -> String {
    let rows = TABLES.iter().flat_map(|table| [table; 9]).map(|table| table.insert(rng));
    DEFINITIONS.to_owned() + &rows.collect::<String>()
}

pub fn transaction(rng: &mut Rng) -> String {
    let changes: String = (0..rng.u8(1..5)).map(|_| rng.choice(TABLES).unwrap().change(rng)).collect();
    format!("BEGIN; {changes} {};", if rng.u8(..12) == 0 { "ROLLBACK" } else { "COMMIT" })
}
