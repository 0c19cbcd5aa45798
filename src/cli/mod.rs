//! The command line.

mod bench;
mod database;
mod explain;
mod progress;
mod resync;
mod run;
mod slot;
mod status;
mod verify;
mod wait;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, Subcommand, ValueEnum};
use tracing_subscriber::EnvFilter;

use crate::error::{Error, Result};
use crate::settings::{Config, Settings};

/// Keeps Redis equal to the result of Postgres queries
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    settings: Settings,
    /// How logs are written to stderr; RUST_LOG sets their level
    #[arg(long, global = true, env = "WALCACHE_LOG_FORMAT", ignore_case = true, default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon; a second copy waits as standby
    Run,
    /// Show the state of each cache
    Status(status::Args),
    /// Show how a cache is kept fresh, and what would make it faster
    Explain(explain::Args),
    /// Return when everything committed so far shows in every cache
    Wait(wait::Args),
    /// Have the daemon run a full sync, and return when it is done
    Resync(resync::Args),
    /// Compare Redis with Postgres, and list the ids that differ
    Verify(verify::Args),
    /// Reset or remove the replication slot
    #[command(subcommand)]
    Slot(slot::Command),
    /// Measure commit-to-Redis latency on these servers, with a scratch table, slot and prefix that it removes
    Bench(bench::Args),
}

/// How a command that ran to its end came out.
enum Verdict {
    Fine,
    Problem,
}

impl Verdict {
    fn fine_if(fine: bool) -> Self {
        if fine { Self::Fine } else { Self::Problem }
    }
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let logs = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
    let logs =
        logs.with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("walcache=info")));
    match cli.log_format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    // One thread: the work is a few microseconds a row, and waking another thread would cost more than that.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::session);
    let outcome = runtime.and_then(|runtime| {
        let outcome = runtime.block_on(execute(cli));
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(Verdict::Fine) => ExitCode::SUCCESS,
        Ok(Verdict::Problem) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn execute(cli: Cli) -> Result<Verdict> {
    let config = Arc::new(Config::new(&cli.settings)?);
    match cli.command {
        Command::Explain(args) => explain::run(&config, &args).await,
        Command::Wait(args) => wait::run(&config, &args).await,
        Command::Resync(args) => resync::run(&config, &args).await,
        Command::Verify(args) => verify::run(&config, &args).await,
        Command::Slot(command) => slot::run(&config, &command).await,
        Command::Bench(args) => bench::run(&cli.settings, &args).await,
        Command::Run => run::run(config).await,
        Command::Status(args) => status::run(&config, &args).await,
    }
}

/// Prints a result. A reader that has gone, as `head` does, is no error.
fn say(text: impl std::fmt::Display) {
    use std::io::Write;
    _ = writeln!(std::io::stdout(), "{text}");
}

fn say_json(value: &impl serde::Serialize) {
    say(serde_json::to_string(value).unwrap_or_default());
}

/// How many `ids` there are of some kind, and the first few.
fn listing(kind: &str, ids: &[String]) -> String {
    let shown: Vec<_> = ids.iter().take(20).map(|id| id.escape_debug().to_string()).collect();
    format!("{} {kind}: {}{}", ids.len(), shown.join(", "), if ids.len() > shown.len() { ", ..." } else { "" })
}
