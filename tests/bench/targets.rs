//! What walcache aims for, as medians and their ratios from one run of the benchmark.

use comfy_table::Table;
use serde::Serialize;

use self::Bound::{AtLeast, AtMost, Below};
use crate::report::{Section, markdown_table, median};
use crate::{on_demand, queries};

const PEERS: &[&str] = &["node", "debezium"];

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
    Below(f64),
}

impl Bound {
    /// How far `value` is on the good side.
    fn margin(self, value: f64) -> f64 {
        match self {
            AtLeast(bound) => value - bound,
            AtMost(bound) | Below(bound) => bound - value,
        }
    }

    fn is_met_by(self, value: f64) -> bool {
        if let Below(bound) = self { value < bound } else { self.margin(value) >= 0.0 }
    }
}

/// The scenario, the figure, the row that is judged, and the rows whose best it is divided by.
const TARGETS: &[(&str, &str, &str, &[&str], Bound)] = &[
    ("drain-100", "rows/s", "lean", PEERS, AtLeast(2.0)),
    ("drain-1", "rows/s", "lean", PEERS, AtLeast(2.0)),
    ("catch-up", "rows/s", "lean", PEERS, AtLeast(5.0)),
    ("backfill", "rows/s", "lean", PEERS, AtLeast(2.0)),
    ("latency", "p50 ms", "lean", PEERS, AtMost(0.75)),
    ("latency", "p99 ms", "lean", PEERS, AtMost(0.5)),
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

pub struct Target {
    figure: &'static str,
    of: String,
    rivals: Vec<String>,
    bound: Bound,
}

impl Target {
    /// A bound on one row's figure.
    pub fn limit(figure: &'static str, of: &str, bound: Bound) -> Self {
        Self::ratio(figure, of, &[], bound)
    }

    /// A bound on one row's figure, divided by the best of its rivals'.
    pub fn ratio(figure: &'static str, of: &str, rivals: &[&str], bound: Bound) -> Self {
        Self { figure, of: of.into(), rivals: rivals.iter().map(ToString::to_string).collect(), bound }
    }

    fn judge(&self, section: &Section) -> Option<Verdict> {
        let Self { figure, ref of, ref rivals, bound } = *self;
        let values = section.values(of, figure)?;
        let worse = |a: f64, b: f64| bound.margin(a).total_cmp(&bound.margin(b));
        let against = |to: Option<&String>| {
            let divisors = to.map_or(Some(vec![1.0; values.len()]), |to| section.values(to, figure))?;
            let worst_run = values.iter().zip(&divisors).map(|(a, b)| a / b).min_by(|a, b| worse(*a, *b))?;
            let median = median(values.clone()) / median(divisors);
            let (scenario, met) = (section.name, bound.is_met_by(median));
            Some(Verdict { scenario, figure, of: of.clone(), to: to.cloned(), median, worst_run, target: bound, met })
        };
        if rivals.is_empty() {
            return against(None);
        }
        rivals.iter().filter_map(|to| against(Some(to))).min_by(|a, b| worse(a.median, b.median))
    }
}

#[derive(Serialize)]
pub struct Verdict {
    scenario: &'static str,
    figure: &'static str,
    of: String,
    to: Option<String>,
    median: f64,
    worst_run: f64,
    target: Bound,
    met: bool,
}

/// The targets for which all sides were measured.
pub fn verdicts(sections: &[Section]) -> Vec<Verdict> {
    let listed =
        TARGETS.iter().map(|&(name, figure, of, rivals, bound)| (name, Target::ratio(figure, of, rivals, bound)));
    let of_queries =
        queries::ALL.iter().flat_map(|trial| (trial.targets)().into_iter().map(|target| (trial.name, target)));
    let judge = |(name, target): (&str, Target)| target.judge(sections.iter().find(|section| section.name == name)?);
    let of_demand = sections.iter().flat_map(|it| on_demand::targets(it).into_iter().map(|target| (it.name, target)));
    listed.chain(of_queries).chain(of_demand).filter_map(judge).collect()
}

pub fn table(verdicts: &[Verdict]) -> Table {
    let mut table = markdown_table(&["scenario", "figure", "of", "median", "worst run", "target", "met"]);
    for Verdict { scenario, figure, of, to, median, worst_run, target, met } in verdicts {
        let of = to.as_ref().map_or_else(|| of.clone(), |to| format!("{of} / {to}"));
        let target = match target {
            AtLeast(bound) => format!("at least {bound:.2}"),
            AtMost(bound) => format!("at most {bound:.2}"),
            Below(bound) => format!("below {bound:.2}"),
        };
        let met = if *met { "yes" } else { "NO" };
        table.add_row([*scenario, *figure, &of, &format!("{median:.3}"), &format!("{worst_run:.3}"), &target, met]);
    }
    table
}
