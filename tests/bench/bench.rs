//! The benchmark behind `scripts/bench`: each contender in each scenario, on fresh servers, checked against Postgres.
//!
//! A new contender goes in [`contenders::all`] and a new scenario in [`scenarios::ALL`], or in [`features::ALL`] if
//! only walcache can do it.

#[path = "../support/mod.rs"]
mod support;

mod contenders;
mod features;
mod report;
mod scenarios;
mod usage;
mod workload;

use std::num::NonZeroUsize;
use std::process::ExitCode;

use clap::Parser;
use clap::builder::PossibleValuesParser;

use self::contenders::Contender;
use self::scenarios::{Run, Size};

/// Measures walcache and its peers on throwaway servers.
#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
struct Arguments {
    /// Scenarios to run [default: all]
    #[arg(ignore_case = true, value_parser = PossibleValuesParser::new(scenarios::ALL.iter().map(|s| s.name).chain(features::ALL.iter().map(|f| f.name))))]
    scenarios: Vec<String>,
    /// Contenders, separated by commas [default: all that can be installed]
    #[arg(long, ignore_case = true, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(contenders::all().iter().map(|c| c.name())))]
    only: Vec<String>,
    /// One small run of each: a check that it works, too short to compare by
    #[arg(long)]
    quick: bool,
    /// Runs of each contender in each scenario [default: 5, or 1 with --quick]
    #[arg(long)]
    runs: Option<NonZeroUsize>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn is_chosen(choices: &[String], name: &str) -> bool {
    choices.is_empty() || choices.iter().any(|choice| choice.eq_ignore_ascii_case(name))
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if !arguments.bench {
        return ExitCode::SUCCESS;
    }
    let size = if arguments.quick { Size::QUICK } else { Size::FULL };
    let runs = arguments.runs.map_or(size.runs, NonZeroUsize::get);

    let mut contenders: Vec<Box<dyn Contender>> = Vec::new();
    for contender in contenders::all().into_iter().filter(|contender| is_chosen(&arguments.only, contender.name())) {
        match contender.install() {
            Ok(()) => contenders.push(contender),
            Err(cause) if arguments.only.is_empty() => eprintln!("leaving out {}: {cause}", contender.name()),
            Err(cause) => {
                eprintln!("error: cannot run {}: {cause}", contender.name());
                return ExitCode::FAILURE;
            }
        }
    }

    println!("{}", report::heading(&workload::world(), runs));
    for scenario in scenarios::ALL.iter().filter(|scenario| is_chosen(&arguments.scenarios, scenario.name)) {
        let mut results: Vec<_> = contenders.iter().map(|contender| (contender.name(), Vec::new())).collect();
        // Interleaved, and each round starts with the next contender, so that a slow spell of the machine hits all.
        for round in 0..runs {
            for index in (0..contenders.len()).map(|turn| (round + turn) % contenders.len()) {
                let contender = &*contenders[index];
                eprintln!("{}: {}, run {} of {runs}", scenario.name, contender.name(), round + 1);
                let run = Run { world: contender.configure(workload::world()), contender, size };
                results[index].1.push((scenario.measure)(&run));
            }
        }
        println!("\n{}: {}\n{}", scenario.name, scenario.about, report::table(&results));
    }
    for feature in features::ALL.iter().filter(|feature| is_chosen(&arguments.scenarios, feature.name)) {
        let sizes = &feature.sizes[..if arguments.quick { 1 } else { 2 }];
        let labels: Vec<_> = sizes.iter().map(u64::to_string).collect();
        let mut results: Vec<_> = labels.iter().map(|label| (label.as_str(), Vec::new())).collect();
        for round in 1..=runs {
            for (&size, (_, figures)) in sizes.iter().zip(&mut results) {
                eprintln!("{}: size {size}, run {round} of {runs}", feature.name);
                figures.push((feature.measure)(&workload::world(), size));
            }
        }
        println!("\n{}: {}\n{}", feature.name, feature.about, report::table(&results));
    }
    ExitCode::SUCCESS
}
