//! A throwaway Redis server. It saves nothing unless told to.

use std::path::Path;
use std::process::Command;

use nix::sys::signal::{SigSet, SigmaskHow};
use parking_lot::Mutex;
use redis::{Client, Commands as _, Connection, FromRedisValue, RedisResult};
use tempfile::TempDir;

use super::{Commands, DEADLINE, Port, Process, Signal, scratch_dir};

const CONFIG_FILE: &str = "redis.conf";

pub struct Server {
    session: Mutex<Option<Connection>>,
    process: Mutex<Option<Process>>,
    arguments: Vec<String>,
    password: Option<&'static str>,
    data: TempDir,
    port: Port,
}

impl Server {
    /// Starts a server, with extra `arguments` such as `["--maxmemory", "8mb"]`.
    pub fn new(arguments: &[&str]) -> Self {
        Self::configured(Port::reserve(), arguments, None, None)
    }

    /// `config` is the content of a configuration file, which a sentinel cannot do without.
    pub fn configured(port: Port, arguments: &[&str], password: Option<&'static str>, config: Option<&str>) -> Self {
        let server = Self {
            session: Mutex::default(),
            process: Mutex::default(),
            arguments: arguments.iter().map(ToString::to_string).collect(),
            data: scratch_dir(),
            password,
            port,
        };
        if let Some(config) = config {
            std::fs::write(server.data_dir().join(CONFIG_FILE), config).unwrap();
        }
        server.start();
        server
    }

    /// Starts it again on the same port, holding what was last saved with `SAVE`.
    pub fn start(&self) {
        let mut command = Command::new(std::env::var_os("REDIS_SERVER").unwrap_or("redis-server".into()));
        command.args(Some(self.data_dir().join(CONFIG_FILE)).filter(|file| file.exists()));
        command.args(self.password.into_iter().flat_map(|password| ["--requirepass", password]));
        command.args(["--bind", "127.0.0.1", "--port", &self.port().to_string(), "--save", ""]);
        command.arg("--dir").arg(self.data_dir()).args(&self.arguments);
        let mut process = Process::spawn(&mut command, Signal::SIGKILL);
        process.wait_until("Redis to start", || match self.try_command::<()>(&["PING"]) {
            Err(error) if error.code() != Some("NOAUTH") => Err(error.to_string()),
            _ => Ok(()),
        });
        *self.process.lock() = Some(process);
    }

    pub fn stop(&self) {
        self.session.lock().take();
        self.process.lock().take().expect("Redis is running").kill();
    }

    /// Stops it, and deletes what it has saved.
    pub fn stop_and_forget(&self) {
        self.stop();
        _ = std::fs::remove_file(self.data_dir().join("dump.rdb"));
    }

    pub fn restart(&self) {
        self.stop();
        self.start();
    }

    pub fn signal(&self, signal: Signal) {
        self.process.lock().as_mut().expect("Redis is running").signal(signal);
    }

    pub fn port(&self) -> u16 {
        self.port.number
    }

    pub fn data_dir(&self) -> &Path {
        self.data.path()
    }

    pub fn url(&self) -> String {
        let login = self.password.map(|password| format!(":{password}@")).unwrap_or_default();
        format!("redis://{login}127.0.0.1:{}", self.port())
    }

    /// A connection of the caller's own.
    pub fn connect(&self) -> Connection {
        self.try_connect().unwrap()
    }

    fn try_connect(&self) -> RedisResult<Connection> {
        let connection = Client::open(self.url())?.get_connection_with_timeout(DEADLINE)?;
        connection.set_read_timeout(Some(DEADLINE))?;
        Ok(connection)
    }

    /// Lends the shared connection, which is replaced after an error.
    pub fn with<T>(&self, action: impl FnOnce(&mut Connection) -> RedisResult<T>) -> RedisResult<T> {
        let mut session = self.session.lock();
        let mut connection = session.take().map_or_else(|| self.try_connect(), Ok)?;
        let result = uninterrupted(|| action(&mut connection))?;
        *session = Some(connection);
        Ok(result)
    }

    /// A sentinel closes the connections of a server whose role it changes, so one that was dropped gets a second try.
    fn insist<T>(&self, action: impl Fn(&mut Connection) -> RedisResult<T>) -> RedisResult<T> {
        self.with(&action).or_else(|error| if error.is_connection_dropped() { self.with(&action) } else { Err(error) })
    }

    /// A field of `INFO`, or nothing while the server is down.
    pub fn info(&self, field: &str) -> Option<String> {
        self.try_command::<redis::InfoDict>(&["INFO"]).ok()?.get(field)
    }

    /// This server's keys that start with `start`, some perhaps twice.
    pub fn scan(&self, start: &str) -> RedisResult<Vec<String>> {
        let options = || redis::ScanOptions::default().with_count(10_000);
        let mut keys: Vec<String> = self.insist(|connection| connection.scan_options(options())?.collect())?;
        keys.retain(|key| key.starts_with(start));
        Ok(keys)
    }
}

impl Commands for Server {
    fn try_command<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        self.insist(|connection| redis::cmd(words[0]).arg(&words[1..]).query(connection))
    }
}

/// The exit of another test's child would interrupt a read that has a timeout.
pub(super) fn uninterrupted<T>(read: impl FnOnce() -> T) -> T {
    let mask = SigSet::from(Signal::SIGCHLD).thread_swap_mask(SigmaskHow::SIG_BLOCK).unwrap();
    let result = read();
    mask.thread_set_mask().unwrap();
    result
}
