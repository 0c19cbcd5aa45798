//! The benchmark behind `scripts/bench`: each contender in each scenario, on fresh servers, checked against Postgres.
//!
//! A new contender goes in [`contenders::all`] and a new scenario in [`scenarios::ALL`], or in [`features::ALL`] if
//! only walcache can do it. What a shape of query costs goes in [`queries::ALL`].

#[path = "../support/mod.rs"]
mod support;

mod contenders;
mod features;
mod floors;
mod latency;
mod on_demand;
mod plot;
mod queries;
mod report;
mod scenarios;
mod targets;
mod usage;
mod workload;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use clap::builder::PossibleValuesParser;

use self::contenders::Contender;
use self::features::Feature;
use self::queries::{Keeper, Setup};
use self::report::{Row, Section, value};
use self::scenarios::{Run, Scenario, Size};

const LOAD: &str = "load";
const GROUPS: [&str; 7] = ["peers", LOAD, "features", "neighbours", "queries", on_demand::GROUP, "all"];

/// Measures walcache and its peers on throwaway servers.
#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
struct Arguments {
    /// What to run. `peers` is the five scenarios beside the peers, `load` is latency at rising load, `features`
    /// is what only walcache does, `neighbours` is what it costs others on its servers, `queries` is what a change
    /// costs under hard queries, beside the last release and materialized views, and `on-demand` is an on-demand cache
    /// beside cache-aside
    #[arg(ignore_case = true, default_value = "peers")]
    #[arg(value_parser = PossibleValuesParser::new(GROUPS.into_iter().chain(scenarios::ALL.iter().map(|s| s.name)).chain(all_features().map(|(_, f)| f.name)).chain(queries::ALL.iter().map(|t| t.name))))]
    scenarios: Vec<String>,
    /// Contenders, separated by commas [default: all that can be installed]
    #[arg(long, ignore_case = true, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(contenders::all().iter().map(|c| c.name()).chain(Keeper::NAMES)))]
    only: Vec<String>,
    /// One small run of each: a check that it works, too short to compare by
    #[arg(long)]
    quick: bool,
    /// Runs of each contender in each scenario [default: 3, or 1 with --quick; `load` runs once]
    #[arg(long)]
    runs: Option<NonZeroUsize>,
    /// Rows in a backlog or a backfill [default: 100000]. More would not fit in global:config
    #[arg(long, value_parser = clap::value_parser!(u64).range(10_000..=200_000))]
    rows: Option<u64>,
    /// The sizes of the table for `on-demand`, separated by commas [default: 1000000,10000000]. A million rows take
    /// 0.6 GB
    #[arg(long, value_delimiter = ',', value_name = "ROWS")]
    #[arg(value_parser = clap::value_parser!(u64).range(on_demand::SMALLEST_SIZE..=100_000_000))]
    table_rows: Vec<u64>,
    /// Write results.json, and latency.svg after `load`, into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

/// Each with its group.
fn all_features() -> impl Iterator<Item = (&'static str, &'static Feature)> {
    let groups = [("features", features::ALL), ("neighbours", features::neighbours::ALL)];
    groups.into_iter().flat_map(|(group, features)| features.iter().map(move |feature| (group, feature)))
}

fn is_chosen(choices: &[String], name: &str) -> bool {
    choices.is_empty() || choices.iter().any(|choice| choice.eq_ignore_ascii_case(name))
}

impl Arguments {
    fn wants(&self, group: &str, name: &str) -> bool {
        ["all", group, name].iter().any(|name| is_chosen(&self.scenarios, name))
    }

    fn size(&self) -> Size {
        let size = if self.quick { Size::QUICK } else { Size::FULL };
        Size { runs: self.runs.map_or(size.runs, NonZeroUsize::get), rows: self.rows.unwrap_or(size.rows), ..size }
    }

    fn table_sizes(&self) -> &[u64] {
        match &self.table_rows[..] {
            [] if self.quick => &[on_demand::SMALLEST_SIZE],
            [] => &on_demand::SIZES,
            chosen => chosen,
        }
    }

    fn contenders(&self) -> Result<Vec<Box<dyn Contender>>, String> {
        let chosen = contenders::all().into_iter().filter(|contender| is_chosen(&self.only, contender.name()));
        self.installed(chosen.map(|contender| (contender.name(), contender.install().map(|()| contender))))
    }

    fn keepers(&self) -> Result<Vec<Keeper>, String> {
        let chosen = Keeper::NAMES.into_iter().filter(|name| is_chosen(&self.only, name));
        self.installed(chosen.map(|name| (name, Keeper::install(name))))
    }

    /// One that cannot be installed is an error only if it was asked for by name.
    fn installed<T>(
        &self,
        attempts: impl Iterator<Item = (&'static str, Result<T, String>)>,
    ) -> Result<Vec<T>, String> {
        let mut installed = Vec::new();
        for (name, attempt) in attempts {
            match attempt {
                Ok(contender) => installed.push(contender),
                Err(cause) if self.only.is_empty() => eprintln!("leaving out {name}: {cause}"),
                Err(cause) => return Err(format!("cannot run {name}: {cause}")),
            }
        }
        Ok(installed)
    }

    fn write(&self, name: &str, content: &str) -> Result<(), String> {
        let Some(folder) = &self.out else { return Ok(()) };
        let written = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(folder.join(name), content));
        written.map_err(|error| format!("cannot write {name} in {}: {error}", folder.display()))
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if arguments.bench
        && let Err(cause) = run(&arguments)
    {
        eprintln!("error: {cause}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(arguments: &Arguments) -> Result<(), String> {
    let size = arguments.size();
    let scenarios: Vec<_> = scenarios::ALL.iter().filter(|scenario| arguments.wants("peers", scenario.name)).collect();
    let with_curve = arguments.wants(LOAD, LOAD);
    let contenders = if with_curve || !scenarios.is_empty() { arguments.contenders()? } else { Vec::new() };
    let trials: Vec<_> = queries::ALL.iter().filter(|trial| arguments.wants("queries", trial.name)).collect();
    let keepers = if trials.is_empty() { Vec::new() } else { arguments.keepers()? };
    let heading = report::heading(&workload::world(), size.runs);
    println!("{heading}");

    let (mut sections, mut started) = (Vec::new(), Instant::now());
    // Written after each section, so that a failure loses only its own.
    let mut publish = |section: Section| {
        println!("\n{}: {}\n{}", section.name, section.about, section.table());
        eprintln!("{} took {:.0?}", section.name, std::mem::replace(&mut started, Instant::now()).elapsed());
        sections.push(section);
        let results = serde_json::json!({
            "about": heading,
            "rows": size.rows,
            "sections": sections.iter().map(Section::json).collect::<Vec<_>>(),
            "targets": targets::verdicts(&sections),
        });
        arguments.write("results.json", &format!("{results:#}\n"))
    };
    for scenario in scenarios {
        publish(compare(scenario, &contenders, size))?;
    }
    if with_curve {
        let curves = load_curves(&contenders, size);
        arguments.write("latency.svg", &plot::svg(&curves))?;
        publish(steps(curves))?;
    }
    for (_, feature) in all_features().filter(|(group, feature)| arguments.wants(group, feature.name)) {
        publish(scale(feature, &feature.sizes[..if arguments.quick { 1 } else { 2 }], size.runs))?;
    }
    let setup = Setup { keepers, runs: size.runs, quick: arguments.quick };
    for trial in trials {
        let mut section = Section::new(trial.name, trial.about);
        (trial.measure)(&setup, &mut section);
        publish(section)?;
    }
    if arguments.wants(on_demand::GROUP, on_demand::GROUP) {
        on_demand::measure(arguments.table_sizes(), size.runs).into_iter().try_for_each(&mut publish)?;
    }
    let verdicts = targets::verdicts(&sections);
    if !verdicts.is_empty() {
        println!(
            "\ntargets: a ratio is of medians, and to the best peer if there are several\n{}",
            targets::table(&verdicts)
        );
    }
    Ok(())
}

fn compare(scenario: &Scenario, contenders: &[Box<dyn Contender>], size: Size) -> Section {
    let mut section = Section::new(scenario.name, scenario.about);
    let contenders: Vec<_> = contenders.iter().filter(|contender| contender.enters(scenario.name)).collect();
    // Interleaved, and each round starts with the next contender, so that a slow spell of the machine hits all.
    for round in 0..size.runs {
        for contender in contenders.iter().cycle().skip(round).take(contenders.len()).copied() {
            eprintln!("{}: {}, run {} of {}", scenario.name, contender.name(), round + 1, size.runs);
            section.record(contender.name(), (scenario.measure)(&Run::new(&**contender, size)));
        }
        for (name, figures) in (scenario.floors)(&workload::world(), size) {
            section.record(name, figures);
        }
    }
    section
}

fn load_curves(contenders: &[Box<dyn Contender>], size: Size) -> Vec<Row> {
    let mut curves = Vec::new();
    for contender in contenders.iter().filter(|contender| contender.enters(LOAD)) {
        eprintln!("{LOAD}: {}", contender.name());
        curves.push(Row { name: contender.name().into(), runs: scenarios::load_curve(&Run::new(&**contender, size)) });
    }
    let floor = floors::with_bare_reader(&workload::world(), size, |probe| probe.climb(size.step));
    curves.push(Row { name: floors::BARE_READER.into(), runs: floor });
    curves
}

/// A row for each point of each curve.
fn steps(curves: Vec<Row>) -> Section {
    let mut section = Section::new(LOAD, "latency at doubling load, until the reader or the writers fall behind");
    for Row { name, runs } in curves {
        for step in runs {
            section.record(&format!("{name} at {}", value(&step, "offered tx/s").unwrap_or_default()), step);
        }
    }
    section
}

fn scale(feature: &Feature, sizes: &[u64], runs: usize) -> Section {
    let mut section = Section::new(feature.name, feature.about);
    for round in 1..=runs {
        for &size in sizes {
            eprintln!("{}: size {size}, run {round} of {runs}", feature.name);
            section.record(&size.to_string(), (feature.measure)(&workload::world(), size));
        }
    }
    section
}
