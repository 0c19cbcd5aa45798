//! `walcache explain`

use std::collections::BTreeSet;
use std::sync::Arc;

use super::database::Database;
use super::{Verdict, say};
use crate::error::Result;
use crate::plan::{Follow, Mode, Plan, Registration};
use crate::settings::Config;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The cache's name
    cache: String,
}

pub(super) async fn run(config: &Arc<Config>, args: &Args) -> Result<Verdict> {
    let database = Database::open(config).await?;
    let registration = database.named(&args.cache)?;
    print(registration, &*database.plan(registration).await?);
    Ok(Verdict::Fine)
}

fn print(registration: &Registration, plan: &Plan) {
    say(format_args!("Cache: {}\nMode:  {}", registration.name.escape_debug(), plan.mode.name()));
    if let Some(reason) = &plan.why_not_faster {
        let faster = if plan.mode == Mode::Refresh { Mode::Reread } else { Mode::Direct };
        say(format_args!("Not {}, because {reason}.", faster.name()));
    }
    section("Query", plan.query.lines());
    let follows = plan.sources.iter().map(|source| {
        let how = match &source.follow {
            Follow::Project(_) => "rows come straight from the WAL".to_owned(),
            Follow::Trace(trace) if trace.link_map.is_some() => {
                format!("re-reads by {}; old values from a link map", trace.path)
            }
            Follow::Trace(trace) => format!("re-reads by {}", trace.path),
            Follow::Refresh(reason) => format!("any change refreshes the cache, as {reason}"),
        };
        format!("{}: {how}", source.label)
    });
    section("Follows", follows);
    if let Some(every) = plan.timer(registration) {
        let asked = registration.refresh_seconds.map(|_| "refresh_seconds is set".to_owned());
        let reasons = asked.into_iter().chain(plan.unobserved.iter().map(|what| format!("it {what}")));
        section(&format!("Refreshed on a timer, every {} s", every.as_secs()), reasons);
    }
    section("Faster with", plan.traces().flat_map(|trace| &trace.missing_indexes).collect::<BTreeSet<_>>());
}

fn section(title: &str, lines: impl IntoIterator<Item = impl std::fmt::Display>) {
    let lines: String = lines.into_iter().map(|line| format!("\n  {line}")).collect();
    if !lines.is_empty() {
        say(format_args!("\n{title}:{lines}"));
    }
}
