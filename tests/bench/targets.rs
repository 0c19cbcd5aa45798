//! What walcache aims for, as ratios of medians from one run of the benchmark.

use comfy_table::Table;
use serde::Serialize;

use self::Bound::{AtLeast, AtMost};
use crate::report::{Section, markdown_table};

const PEERS: &[&str] = &["node", "debezium"];

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

/// The scenario, the figure, the row that is judged, and the rows whose best it is divided by.
const TARGETS: &[(&str, &str, &str, &[&str], Bound)] = &[
    ("drain-100", "rows/s", "lean", PEERS, AtLeast(2.0)),
    ("drain-1", "rows/s", "lean", PEERS, AtLeast(2.0)),
    ("backfill", "rows/s", "lean", PEERS, AtLeast(2.0)),
    ("latency", "p50 ms", "lean", PEERS, AtMost(0.75)),
    ("latency", "p99 ms", "lean", PEERS, AtMost(0.75)),
    ("drain-100", "own µs/row", "lean", PEERS, AtMost(0.25)),
    ("drain-1", "own µs/row", "lean", PEERS, AtMost(0.25)),
    ("backfill", "own µs/row", "lean", PEERS, AtMost(0.25)),
    ("drain-100", "peak MiB", "lean", PEERS, AtMost(1.0 / 3.0)),
    ("drain-1", "peak MiB", "lean", PEERS, AtMost(1.0 / 3.0)),
    ("backfill", "peak MiB", "lean", PEERS, AtMost(1.0 / 3.0)),
    ("drain-100", "rows/s", "defaults", &["lean"], AtLeast(0.5)),
    ("drain-1", "rows/s", "defaults", &["lean"], AtLeast(0.5)),
    ("drain-100", "rows/s", "cluster", &["lean"], AtLeast(0.5)),
    ("drain-1", "rows/s", "cluster", &["lean"], AtLeast(0.5)),
    ("global", "update ms", "20000", &["20"], AtMost(1.5)),
];

#[derive(Serialize)]
pub struct Ratio {
    scenario: &'static str,
    figure: &'static str,
    of: &'static str,
    to: &'static str,
    ratio: f64,
    target: Bound,
    met: bool,
}

/// The targets for which both sides were measured.
pub fn ratios(sections: &[Section]) -> Vec<Ratio> {
    let ratio = |&(scenario, figure, of, rivals, target): &(_, _, _, &[&'static str], Bound)| {
        let section = sections.iter().find(|section| section.name == scenario)?;
        let ratios =
            rivals.iter().filter_map(|&to| Some((to, section.median(of, figure)? / section.median(to, figure)?)));
        let margin = |ratio: f64| match target {
            AtLeast(bound) => ratio - bound,
            AtMost(bound) => bound - ratio,
        };
        let (to, ratio) = ratios.min_by(|a, b| margin(a.1).total_cmp(&margin(b.1)))?;
        Some(Ratio { scenario, figure, of, to, ratio, target, met: margin(ratio) >= 0.0 })
    };
    TARGETS.iter().filter_map(ratio).collect()
}

pub fn table(ratios: &[Ratio]) -> Table {
    let mut table = markdown_table(&["scenario", "figure", "compared", "ratio", "target", "met"]);
    for Ratio { scenario, figure, of, to, ratio, target, met } in ratios {
        let target = match target {
            AtLeast(bound) => format!("at least {bound:.2}"),
            AtMost(bound) => format!("at most {bound:.2}"),
        };
        let met = if *met { "yes" } else { "NO" };
        table.add_row([*scenario, *figure, &format!("{of} / {to}"), &format!("{ratio:.2}"), &target, met]);
    }
    table
}
