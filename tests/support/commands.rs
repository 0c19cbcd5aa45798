//! Sending commands, to one server or to whichever server holds the key.

use redis::{FromRedisValue, RedisResult};

pub trait Commands {
    fn try_command<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T>;

    #[track_caller]
    fn command<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_command(words).unwrap()
    }

    /// Runs a command for its effect.
    #[track_caller]
    fn run(&self, words: &[&str]) {
        self.command::<()>(words);
    }

    #[track_caller]
    fn get(&self, key: &str) -> Option<String> {
        self.command(&["GET", key])
    }
}
