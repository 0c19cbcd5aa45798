//! Random queries, each with the mode that it must get.
//!
//! Every `SELECT` here stands in for one table: it has that table's columns and at most one row for each key, and folds
//! whatever else it reads into `name`. So any of them can take a table's place in any other.

use fastrand::Rng;
use walcache::Mode;

use super::schema::{Hop, TABLES, Table};

pub struct Case {
    pub name: String,
    pub table: &'static str,
    pub key: &'static [&'static str],
    /// Statements that create the views that the query reads.
    pub views: String,
    pub query: String,
    pub mode: Mode,
}

impl Case {
    pub fn generate(name: &str, rng: &mut Rng) -> Self {
        let table = rng.choice(TABLES).unwrap();
        let depth = rng.choice([0, 1, 1, 1, 2, 2, 2, 2, 3, 3]).unwrap();
        let near_misses = rng.u8(..5) < 2;
        let mut grammar = Grammar { rng, name, names: 0, views: String::new(), near_misses, mode: Mode::Direct };
        let (mut query, mut key) = (grammar.select(table, depth), table.key);
        if let ([column], 0) = (key, grammar.rng.u8(..4)) {
            let id = if grammar.misses() { " || '!'" } else { grammar.pick(&["", "::text"]) };
            grammar.needs(Mode::Reread);
            (query, key) = (format!("SELECT {column}{id} AS id, name FROM ({query}) whole"), &["id"]);
        }
        Self { name: name.into(), table: table.name, key, views: grammar.views, query, mode: grammar.mode }
    }
}

struct Grammar<'a> {
    rng: &'a mut Rng,
    name: &'a str,
    names: usize,
    views: String,
    /// The query may have parts that look traceable and are not.
    near_misses: bool,
    mode: Mode,
}

/// The parts of a `SELECT` on the table with the alias `own`.
#[derive(Default)]
struct Select {
    own: String,
    ctes: Vec<String>,
    from: String,
    folded: Vec<String>,
    conditions: Vec<String>,
    grouped: bool,
}

fn qualified(alias: &str, columns: &[&str]) -> String {
    columns.iter().map(|column| format!("{alias}.{column}")).collect::<Vec<_>>().join(", ")
}

fn clause(keyword: &str, parts: &[String], between: &str) -> String {
    if parts.is_empty() { String::new() } else { format!("{keyword}{} ", parts.join(between)) }
}

/// An aggregate that does not depend on the order of rows.
fn gathered(value: &str) -> String {
    format!("string_agg({value}, ',' ORDER BY {value})")
}

impl Grammar<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *self.rng.choice(choices).unwrap()
    }

    /// The slowest mode that any part needs wins.
    fn needs(&mut self, mode: Mode) {
        if self.mode == Mode::Direct || mode == Mode::Refresh {
            self.mode = mode;
        }
    }

    /// Whether to write a near miss here.
    fn misses(&mut self) -> bool {
        let misses = self.near_misses && self.rng.u8(..6) == 0;
        self.needs(if misses { Mode::Refresh } else { Mode::Direct });
        misses
    }

    fn fresh_name(&mut self) -> String {
        self.names += 1;
        format!("t{}", self.names)
    }

    fn select(&mut self, table: &'static Table, depth: u8) -> String {
        let mut select = Select { own: self.fresh_name(), ..Select::default() };
        let own = select.own.clone();
        select.from = format!("{} {own}", self.source(table, depth / 2, &mut select));
        if self.rng.u8(..3) == 0 {
            select.conditions.push(self.filter(&own));
        }
        let mut name = format!("{own}.name");
        if depth > 0 {
            self.needs(Mode::Reread);
            let joins = self.rng.bool();
            if joins {
                self.join(table, depth - 1, &mut select);
            }
            for _ in 0..self.pick(&[1, 1, 1, 2]) - u8::from(joins) {
                self.subquery(table, depth - 1, &mut select);
            }
            name = format!("left(md5(concat_ws('/', {})), 8)", [&[name], &select.folded[..]].concat().join(", "));
        }
        let columns = qualified(&own, &table.columns());
        let (with, conditions) = (clause("WITH ", &select.ctes, ", "), clause("WHERE ", &select.conditions, " AND "));
        let groups = if select.grouped { format!("GROUP BY {columns}, {own}.name") } else { String::new() };
        let sql = format!("{with}SELECT {columns}, {name} AS name FROM {} {conditions}{groups}", select.from);
        if self.misses() { self.across_ids(table, &sql) } else { sql }
    }

    /// The table, or a query in its place.
    fn source(&mut self, table: &'static Table, depth: u8, select: &mut Select) -> String {
        if depth == 0 && self.rng.u8(..8) > 0 {
            return table.name.into();
        }
        self.needs(Mode::Reread);
        let sql = self.select(table, depth);
        self.embed(&sql, select)
    }

    /// Makes a query a derived table, a CTE or a view.
    fn embed(&mut self, sql: &str, select: &mut Select) -> String {
        let name = self.name.to_owned() + &self.fresh_name();
        match self.rng.u8(..3) {
            0 => return format!("({sql})"),
            1 => select.ctes.push(format!("{name} AS {}({sql})", self.pick(&["", "", "MATERIALIZED "]))),
            _ => self.views += &format!("CREATE VIEW {name} AS {sql}; "),
        }
        name
    }

    fn filter(&mut self, alias: &str) -> String {
        let n = self.rng.u8(..5);
        match self.rng.u8(..5) {
            0 => format!("{alias}.n <> {n}"),
            1 => format!("({alias}.n IN (0, 1, {n}) OR {alias}.name IS NULL)"),
            2 => format!("NOT ({alias}.n = {n} AND {alias}.name IS NOT NULL)"),
            3 => format!("{alias}.name IS NOT NULL"),
            _ => {
                self.needs(Mode::Reread);
                format!("{alias}.n % 3 < 2")
            }
        }
    }

    fn equalities(&mut self, hop: &Hop, ours: &str, theirs: &str, operator: &str) -> String {
        let equality = |(our, their)| {
            let (one, other) = (format!("{ours}.{our}"), format!("{theirs}.{their}"));
            if self.rng.bool() { format!("{one} {operator} {other}") } else { format!("{other} {operator} {one}") }
        };
        hop.ours.iter().zip(hop.theirs).map(equality).collect::<Vec<_>>().join(" AND ")
    }

    /// The condition of a hop, and whether it is a true link.
    fn link(&mut self, hop: &Hop, ours: &str, theirs: &str) -> (String, bool) {
        let equal = self.equalities(hop, ours, theirs, "=");
        if !self.misses() {
            let more = if self.rng.u8(..4) == 0 { format!(" AND {}", self.filter(theirs)) } else { String::new() };
            return (equal + &more, true);
        }
        let condition = match self.rng.u8(..6) {
            0 => format!("({equal} OR {theirs}.n = 1)"),
            1 => format!("({equal}) IS NOT FALSE"),
            2 => format!("NOT ({equal})"),
            3 => self.equalities(hop, ours, theirs, "<="),
            4 => format!("({})", self.equalities(hop, ours, theirs, "IS NOT DISTINCT FROM")),
            _ => format!("{theirs}.n = 2"),
        };
        (condition, false)
    }

    /// Joins a chain of tables.
    fn join(&mut self, table: &'static Table, depth: u8, select: &mut Select) {
        let (mut table, mut ours, mut names) = (table, select.own.clone(), Vec::new());
        for number in 0..self.pick(&[1, 1, 2, 3]) {
            let (hop, theirs) = (table.hop(self.rng), self.fresh_name());
            let source = format!("{} {theirs}", self.source(hop.to, depth.saturating_sub(number), select));
            let (from, kind) = (&select.from, self.pick(&["JOIN", "LEFT JOIN", "LEFT JOIN"]));
            select.grouped |= !hop.is_to_one();
            select.from = if self.misses() {
                format!("{from} FULL JOIN {source} ON {}", self.equalities(&hop, &ours, &theirs, "="))
            } else if number == 0 && hop.ours == hop.theirs && self.rng.bool() {
                format!("{from} {kind} {source} USING ({})", hop.ours.join(", "))
            } else {
                let (condition, is_link) = self.link(&hop, &ours, &theirs);
                select.grouped |= !is_link;
                match self.rng.u8(..6) {
                    0 if number == 0 => format!("{source} RIGHT JOIN {from} ON {condition}"),
                    0 => format!("{source} RIGHT JOIN ({from}) ON {condition}"),
                    1 => {
                        select.conditions.push(condition);
                        format!("{from} CROSS JOIN {source}")
                    }
                    _ => format!("{from} {kind} {source} ON {condition}"),
                }
            };
            names.push(format!("{theirs}.name"));
            (table, ours) = (hop.to, theirs);
        }
        let value = format!("concat({})", names.join(", "));
        select.folded.push(if select.grouped { gathered(&value) } else { value });
    }

    /// Reads a neighbouring table without multiplying rows.
    fn subquery(&mut self, table: &'static Table, depth: u8, select: &mut Select) {
        let (hop, ours, theirs) = (table.hop(self.rng), select.own.clone(), self.fresh_name());
        let ctes_before = select.ctes.len();
        let source = format!("{} {theirs}", self.source(hop.to, depth, select));
        let (name, link) = (format!("{theirs}.name"), qualified(&theirs, hop.theirs));
        let (all, order) = (gathered(&name), format!("ORDER BY {theirs}.n, {name}"));
        let shape = self.rng.u8(..11);
        let joined = if shape < 7 {
            let rows = format!("FROM {source} WHERE {}", self.link(&hop, &ours, &theirs).0);
            match shape {
                0 | 1 => return select.folded.push(format!("(SELECT {all} {rows})")),
                2 => return select.folded.push(format!("ARRAY(SELECT {name} {rows} {order} LIMIT 2)")),
                3 => return select.conditions.push(format!("{}EXISTS (SELECT {rows})", self.pick(&["", "NOT "]))),
                4 => return select.folded.push(format!("EXISTS (SELECT 1 {rows} AND {name} < 'c')")),
                5 => format!("CROSS JOIN LATERAL (SELECT {all} AS name {rows}) {theirs}"),
                _ => format!("LEFT JOIN LATERAL (SELECT {name} {rows} {order} LIMIT 1) {theirs} ON true"),
            }
        } else if let (7, [our]) = (shape, hop.ours) {
            // One NULL among the members changes `NOT IN` for every row.
            let not = if self.misses() { "NOT " } else { "" };
            let members = format!("SELECT {link} FROM {source} WHERE {name} > '5'");
            return select.conditions.push(format!("{ours}.{our} {not}IN ({members})"));
        } else {
            let per_link = match shape {
                8 => format!("SELECT DISTINCT ON ({link}) {link}, {name} FROM {source} ORDER BY {link}, {name}"),
                9 => format!("SELECT DISTINCT {link}, max({name}) OVER (PARTITION BY {link}) AS name FROM {source}"),
                _ => format!("SELECT {link}, {all} AS name FROM {source} GROUP BY {link}"),
            };
            // It may become a view, which cannot see the query's CTEs.
            let with = clause("WITH ", &select.ctes.split_off(ctes_before), ", ");
            let per_link = self.embed(&(with + &per_link), select);
            format!("LEFT JOIN {per_link} {theirs} ON {}", self.equalities(&hop, &ours, &theirs, "="))
        };
        select.from += &format!(" {joined}");
        select.folded.push(if select.grouped { format!("max({name})") } else { name });
    }

    /// Makes each row of `sql` depend on rows with other keys.
    fn across_ids(&mut self, table: &Table, sql: &str) -> String {
        let (columns, key, rows) = (table.columns().join(", "), table.key.join(", "), format!("({sql}) every"));
        let with = |value: &str| format!("SELECT {columns}, concat(name, {value}) AS name FROM {rows}");
        match self.rng.u8(..7) {
            0 => with("rank() OVER (ORDER BY n)"),
            1 => with("count(*) OVER (PARTITION BY n)"),
            2 => with(&format!("(SELECT sum(n) FROM {})", self.rng.choice(TABLES).unwrap().name)),
            3 => format!("SELECT DISTINCT ON (n) * FROM {rows} ORDER BY n, {key}, name"),
            4 => format!("SELECT * FROM {rows} ORDER BY n, {key}, name {}", self.pick(&["LIMIT 3", "OFFSET 1"])),
            5 => format!("SELECT * FROM {rows} WHERE n < 2 UNION ALL SELECT * FROM {rows} WHERE n > 2"),
            _ => format!("SELECT * FROM {rows} EXCEPT SELECT {columns}, name FROM {} WHERE n = 1", table.name),
        }
    }
}
