//! What a server runs, one `EXEC` at a time.

use std::collections::HashMap;
use std::time::Instant;

use redis::Connection;

use super::redis::uninterrupted;
use super::{DEADLINE, Server};

/// Sees every transaction from its creation on.
pub struct Monitor {
    connection: Connection,
    /// The commands so far of each client that has sent `MULTI`.
    open: HashMap<String, String>,
}

impl Monitor {
    pub fn of(server: &Server) -> Self {
        let mut connection = server.connect();
        redis::cmd("MONITOR").exec(&mut connection).unwrap();
        Self { connection, open: HashMap::new() }
    }

    /// The next transaction that holds `words`: a line for each command, with the quotes left out.
    #[track_caller]
    pub fn exec_with(&mut self, words: &str) -> String {
        let start = Instant::now();
        while start.elapsed() < DEADLINE {
            let line = uninterrupted(|| self.connection.recv_response()).expect("a command");
            let line = redis::from_redis_value::<String>(line).unwrap().replace(['"', '\\'], "");
            let (client, command) = line.split_once(" [").and_then(|(_, rest)| rest.split_once("] ")).unwrap();
            match command {
                "MULTI" => _ = self.open.insert(client.into(), String::new()),
                "EXEC" => match self.open.remove(client) {
                    Some(commands) if commands.contains(words) => return commands,
                    _ => {}
                },
                _ => self.open.get_mut(client).into_iter().for_each(|commands| *commands += &format!("{command}\n")),
            }
        }
        panic!("no EXEC with {words:?}");
    }
}
