//! The program under test, run as a user runs it.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::Value;

use super::{Process, Signal};

/// A set of settings to run the binary with. They are its whole environment, so flags win over them.
#[derive(Clone)]
pub struct Walcache {
    variables: BTreeMap<String, String>,
}

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Walcache {
    pub fn new(database_url: &str, redis_url: &str) -> Self {
        Self { variables: BTreeMap::new() }
            .with("DATABASE_URL", database_url)
            .with("REDIS_URL", redis_url)
            .with("WALCACHE_HTTP", "off")
    }

    /// A copy with one variable set.
    pub fn with(&self, variable: &str, value: &str) -> Self {
        let mut copy = self.clone();
        copy.variables.insert(variable.into(), value.into());
        copy
    }

    pub fn setting(&self, variable: &str) -> Option<&str> {
        self.variables.get(variable).map(String::as_str)
    }

    /// `name` with the prefix in front.
    pub fn key(&self, name: &str) -> String {
        match self.setting("CACHE_PREFIX") {
            None | Some("") => name.into(),
            Some(prefix) => format!("{prefix}:{name}"),
        }
    }

    pub fn global_key(&self) -> Option<&str> {
        Some(self.setting("WALCACHE_GLOBAL_KEY").unwrap_or("global:config")).filter(|key| *key != "off")
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_walcache"));
        command.args(arguments).env_clear().envs(&self.variables);
        command
    }

    /// Starts a command, such as `["run"]`, and does not wait for anything.
    pub fn spawn(&self, arguments: &[&str]) -> Process {
        Process::spawn(&mut self.command(arguments), Signal::SIGKILL)
    }

    /// Runs a command to its end.
    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> Outcome {
        let mut process = self.spawn(arguments);
        Outcome { code: process.wait().code(), stdout: process.stdout(), stderr: process.log() }
    }

    /// `status --json`, whatever its exit status.
    #[track_caller]
    pub fn status(&self) -> Value {
        self.try_status().unwrap()
    }

    pub fn try_status(&self) -> Result<Value, String> {
        let outcome = self.cli(&["status", "--json"]);
        serde_json::from_str(&outcome.stdout).map_err(|_| format!("status gave no JSON: {outcome:?}"))
    }

    /// One cache's entry in `status --json`.
    pub fn cache_status(&self, cache: &str) -> Result<Value, String> {
        let status = self.try_status()?;
        let entry = status["caches"].as_array().into_iter().flatten().find(|entry| entry["name"] == cache);
        entry.cloned().ok_or_else(|| format!("no cache {cache} in {status}"))
    }
}

impl Outcome {
    /// Checks that the command ended with 0 and printed `words`.
    #[track_caller]
    pub fn succeeds(self, words: &str) -> Self {
        self.reports(0, words)
    }

    /// Checks that the command ended with `code` and printed `words` as its result.
    #[track_caller]
    pub fn reports(self, code: i32, words: &str) -> Self {
        assert!(
            self.code == Some(code) && self.stdout.contains(words),
            "{:?}\n{}{}",
            self.code,
            self.stdout,
            self.stderr
        );
        self
    }

    /// Checks that the command ended with `code`, printed no result, and said `words` about it.
    #[track_caller]
    pub fn refuses(self, code: i32, words: &str) -> Self {
        let refused = self.code == Some(code) && self.stdout.is_empty() && self.stderr.contains(words);
        assert!(refused, "{:?}\n{}{}", self.code, self.stdout, self.stderr);
        self
    }
}
