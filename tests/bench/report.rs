//! Figures to tables and JSON.

use comfy_table::{Table, presets};
use serde_json::{Map, Value, json};

use crate::queries::RELEASE_COMMIT;
use crate::support::{Commands, World};

/// One measurement of one run. Its name, with the unit, heads a column.
pub struct Figure {
    pub name: &'static str,
    pub value: f64,
}

pub fn figure(name: &'static str, value: f64) -> Figure {
    Figure { name, value }
}

pub fn value(figures: &[Figure], name: &str) -> Option<f64> {
    figures.iter().find(|figure| figure.name == name).map(|figure| figure.value)
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// A contender, a floor or a size, with the figures of each of its runs.
pub struct Row {
    pub name: String,
    pub runs: Vec<Vec<Figure>>,
}

impl Row {
    pub fn values(&self, name: &str) -> Vec<f64> {
        self.runs.iter().filter_map(|run| value(run, name)).collect()
    }
}

/// The results of one scenario or feature.
pub struct Section {
    pub name: &'static str,
    pub about: &'static str,
    rows: Vec<Row>,
}

/// What the figures were measured on, and how to read them.
pub fn heading(world: &World, runs: usize) -> String {
    let redis: redis::InfoDict = world.redis.command(&["INFO", "server"]);
    format!(
        "PostgreSQL {} with fsync off, Redis {}, over loopback TCP on {} shared cores.\n\
         The median of {runs}, and in brackets every run in its order. `lean` is walcache without events or global:config, which the peers \
         lack too, `defaults` is walcache with both, and `cluster` is `lean` on three primaries.\n\
         `current` is this walcache, `release` is the commit {RELEASE_COMMIT}, and `matviews` is REFRESH MATERIALIZED \
         VIEW CONCURRENTLY.",
        world.postgres.value("SHOW server_version"),
        redis.get::<String>("redis_version").unwrap_or_default(),
        std::thread::available_parallelism().map_or(1, usize::from),
    )
}

impl Section {
    pub fn new(name: &'static str, about: &'static str) -> Self {
        Self { name, about, rows: Vec::new() }
    }

    /// Adds one run to the row `name`.
    pub fn record(&mut self, name: &str, figures: Vec<Figure>) {
        match self.rows.iter_mut().find(|row| row.name == name) {
            Some(row) => row.runs.push(figures),
            None => self.rows.push(Row { name: name.into(), runs: vec![figures] }),
        }
    }

    /// One figure of each of a row's runs, if it was measured.
    pub fn values(&self, row: &str, figure: &str) -> Option<Vec<f64>> {
        let values = self.rows.iter().find(|found| found.name == row)?.values(figure);
        (!values.is_empty()).then_some(values)
    }

    pub fn row_names(&self) -> impl Iterator<Item = &str> {
        self.rows.iter().map(|row| row.name.as_str())
    }

    fn columns(&self) -> Vec<&'static str> {
        self.rows.iter().flat_map(|row| &row.runs).next().into_iter().flatten().map(|figure| figure.name).collect()
    }

    pub fn table(&self) -> Table {
        let columns = self.columns();
        let mut table = markdown_table(&[&[""], &columns[..]].concat());
        for row in &self.rows {
            table.add_row([row.name.clone()].into_iter().chain(columns.iter().map(|name| summary(row.values(name)))));
        }
        table
    }

    pub fn json(&self) -> Value {
        let row = |row: &Row| {
            let measured =
                self.columns().into_iter().map(|name| (name, row.values(name))).filter(|(_, runs)| !runs.is_empty());
            let figures =
                measured.map(|(name, runs)| (name.into(), json!({"median": median(runs.clone()), "runs": runs})));
            json!({"name": row.name, "figures": figures.collect::<Map<_, _>>()})
        };
        json!({"name": self.name, "about": self.about, "rows": self.rows.iter().map(row).collect::<Vec<_>>()})
    }
}

pub fn markdown_table(header: &[&str]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header);
    table
}

fn summary(values: Vec<f64>) -> String {
    let runs = Vec::from_iter(values.iter().copied().map(rounded)).join(", ");
    if values.len() > 1 { format!("{} ({runs})", rounded(median(values))) } else { runs }
}

fn rounded(value: f64) -> String {
    match value {
        10_000.0.. => format!("{:.0}k", value / 1000.0),
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}
