//! One `MULTI`/`EXEC`, sent in parts so that a large one is never in memory twice.

use redis::{Arg, Cmd, Pipeline, Value, cmd};

use super::link::{Link, parse};
use crate::error::Result;

const PART_BYTES: usize = 2 << 20;

pub(super) struct Transaction<'a> {
    link: &'a Link,
    part: Pipeline,
    part_bytes: usize,
    total_bytes: usize,
    /// How many commands it holds.
    pub len: usize,
}

impl<'a> Transaction<'a> {
    pub fn new(link: &'a Link) -> Self {
        let mut part = Pipeline::new();
        part.add_command(cmd("MULTI"));
        Self { link, part, part_bytes: 0, total_bytes: 0, len: 0 }
    }

    pub async fn push(&mut self, command: Cmd) -> Result<()> {
        let size = |arg| if let Arg::<&[u8]>::Simple(bytes) = arg { bytes.len() + 8 } else { 0 };
        self.part_bytes += command.args_iter().map(size).sum::<usize>();
        self.part.add_command(command);
        self.len += 1;
        if self.part_bytes > PART_BYTES {
            self.send(0).await?;
        }
        Ok(())
    }

    /// Sends what is collected, and returns the last `keep` replies. The others only say that a command is queued.
    async fn send(&mut self, keep: usize) -> Result<Vec<Value>> {
        self.total_bytes += self.part_bytes;
        let allowance = std::mem::take(&mut self.part_bytes) + if keep > 0 { self.total_bytes / 50 } else { 0 };
        let mut replies = self.link.send(&std::mem::take(&mut self.part), allowance).await?;
        let kept = replies.split_off(replies.len().saturating_sub(keep));
        replies.into_iter().try_for_each(parse::<()>)?;
        Ok(kept)
    }

    /// Runs it, with the commands `after` right behind. Gives its replies, or `None` if a watched key had changed,
    /// and theirs.
    pub async fn execute(mut self, after: &[Cmd]) -> Result<(Option<Vec<Value>>, Vec<Value>)> {
        self.part.add_command(cmd("EXEC"));
        after.iter().for_each(|command| _ = self.part.add_command(command.clone()));
        let mut replies = self.send(after.len() + 1).await?;
        let after = replies.split_off(1.min(replies.len()));
        match replies.pop().unwrap_or_default() {
            Value::Array(results) => Ok((Some(results), after)),
            other => parse::<()>(other).map(|()| (None, after)),
        }
    }
}
