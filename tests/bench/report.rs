//! Figures to tables.

use comfy_table::{Table, presets};

use crate::support::World;

/// One measurement of one run. Its name, with the unit, heads a column.
pub struct Figure {
    pub name: &'static str,
    pub value: f64,
}

/// What the figures were measured on, and how to read them.
pub fn heading(world: &World, runs: usize) -> String {
    let redis: redis::InfoDict = world.redis.command(&["INFO", "server"]);
    format!(
        "PostgreSQL {} with fsync off, Redis {}, over loopback TCP on {} shared cores.\n\
         Median (lowest to highest) of {runs}. `lean` is walcache without events or global:config, which the peers \
         lack too, and `defaults` is walcache with both.",
        world.postgres.value("SHOW server_version"),
        redis.get::<String>("redis_version").unwrap_or_default(),
        std::thread::available_parallelism().map_or(1, usize::from),
    )
}

/// A row for each contender, from the figures of each of its runs.
pub fn table(results: &[(&str, Vec<Vec<Figure>>)]) -> Table {
    let first_run = results.iter().flat_map(|(_, runs)| runs).next();
    let columns: Vec<_> = first_run.into_iter().flatten().map(|figure| figure.name).collect();
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header([""].iter().chain(&columns));
    for (contender, runs) in results {
        let values = |name| runs.iter().flatten().filter(move |figure| figure.name == name).map(|figure| figure.value);
        let cells = columns.iter().map(|&name| summary(values(name).collect()));
        table.add_row([contender.to_string()].into_iter().chain(cells));
    }
    table
}

fn summary(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    match values[..] {
        [] => String::new(),
        [only] => rounded(only),
        [lowest, .., highest] => {
            let median = values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]);
            format!("{} ({} to {})", rounded(median), rounded(lowest), rounded(highest))
        }
    }
}

fn rounded(value: f64) -> String {
    match value {
        10_000.0.. => format!("{:.0}k", value / 1000.0),
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}
