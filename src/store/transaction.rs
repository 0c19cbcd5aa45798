//! One `MULTI`/`EXEC`, sent in parts. Redis reads one while the next is built, and a large one is never in memory twice.

use std::collections::VecDeque;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use redis::{Arg, Cmd, Pipeline, Value, cmd};

use super::link::{Link, or_empty, parse};
use super::routing::Cluster;
use crate::error::Result;

const PART_BYTES: usize = 64 << 10;
/// Past this much, or so many parts, that Redis has not answered, the next part waits.
const WINDOW: (usize, usize) = (2 << 20, 32);

type Replies<'a> = MaybeDone<BoxFuture<'a, Result<Vec<Value>>>>;

pub(super) struct Transaction<'a> {
    link: &'a Link,
    part: Pipeline,
    part_bytes: usize,
    total_bytes: usize,
    /// The parts on their way, each with its size.
    sent: VecDeque<(usize, Replies<'a>)>,
    /// On a cluster, all commands wait here until they are sorted by node.
    held: Vec<Cmd>,
    /// How many of them are data. Those after them say that the data is there.
    data_len: usize,
    /// For the commands that fail on a key of another type, their position and that key.
    pub typed: Vec<(usize, Vec<u8>)>,
    /// How many commands it holds.
    pub len: usize,
}

impl<'a> Transaction<'a> {
    pub fn new(link: &'a Link) -> Self {
        let mut part = Pipeline::new();
        part.add_command(cmd("MULTI"));
        Self {
            link,
            part,
            part_bytes: 0,
            total_bytes: 0,
            sent: VecDeque::new(),
            held: Vec::new(),
            data_len: 0,
            typed: Vec::new(),
            len: 0,
        }
    }

    pub async fn push(&mut self, command: Cmd) -> Result<()> {
        self.len += 1;
        if self.link.cluster.is_some() {
            self.held.push(command);
            return Ok(());
        }
        self.enqueue(command).await
    }

    /// What is pushed from here on must not be seen before what was pushed so far.
    pub fn end_data(&mut self) {
        self.data_len = self.len;
    }

    async fn enqueue(&mut self, command: Cmd) -> Result<()> {
        self.part_bytes += size(&command);
        self.part.add_command(command);
        if self.part_bytes > PART_BYTES {
            self.send(0).await;
            tokio::task::yield_now().await;
            while self.unanswered() > WINDOW.0 || self.sent.len() >= WINDOW.1 {
                self.receive(0).await?;
            }
        }
        Ok(())
    }

    pub async fn push_typed(&mut self, key: &[u8], command: Cmd) -> Result<()> {
        self.typed.push((self.len, key.to_vec()));
        self.push(command).await
    }

    fn unanswered(&self) -> usize {
        self.sent.iter().map(|(bytes, _)| bytes).sum()
    }

    /// Hands what is collected to the connection. It may take as long to answer as `extra` more bytes would.
    async fn send(&mut self, extra: usize) {
        let (link, part, bytes) = (self.link, std::mem::take(&mut self.part), std::mem::take(&mut self.part_bytes));
        self.total_bytes += bytes;
        let allowance = self.unanswered() + bytes + extra;
        // The first poll puts it in the connection's queue, which is longer than the window. That fixes the order,
        // provided the runtime does not put the poll off for fairness.
        let mut replies =
            maybe_done(tokio::task::unconstrained(async move { link.home.send(&part, allowance).await }).boxed());
        _ = futures_util::poll!(&mut replies);
        self.sent.push_back((bytes, replies));
    }

    /// Awaits the oldest part, and returns its last `keep` replies. The others only say that a command is queued.
    async fn receive(&mut self, keep: usize) -> Result<Vec<Value>> {
        let Some((_, mut replies)) = self.sent.pop_front() else { return Ok(Vec::new()) };
        (&mut replies).await;
        let mut replies = std::pin::Pin::new(&mut replies).take_output().transpose()?.unwrap_or_default();
        let kept = replies.split_off(replies.len().saturating_sub(keep));
        replies.into_iter().try_for_each(parse::<()>)?;
        Ok(kept)
    }

    /// Runs it, with the commands `after` right behind. Gives its replies, or `None` if a watched key had changed,
    /// and theirs.
    ///
    /// On a cluster only the commands for the state hash's slot are in the transaction. If the keys are spread, the
    /// others go first, so that the checkpoint follows the data. With a hash tag they are just `global:config`, and go
    /// last.
    pub async fn execute(mut self, after: &[Cmd], on_sent: impl FnOnce()) -> Result<(Option<Vec<Value>>, Vec<Value>)> {
        let Some(cluster) = &self.link.cluster else { return self.finish(after, on_sent).await };
        let mut replies = vec![Value::Nil; self.len];
        let (mut home, mut data, mut late) = (Vec::new(), Vec::new(), Vec::new());
        for (position, command) in std::mem::take(&mut self.held).into_iter().enumerate() {
            let share = match cluster.is_at_home(&command) {
                true => &mut home,
                false if position < self.data_len && cluster.is_spread => &mut data,
                false => &mut late,
            };
            share.push((position, command));
        }
        spread(cluster, data, &mut replies).await?;
        if cluster.is_spread {
            spread(cluster, std::mem::take(&mut late), &mut replies).await?;
        }
        let (positions, commands): (Vec<_>, Vec<_>) = home.into_iter().unzip();
        for command in commands {
            self.enqueue(command).await?;
        }
        let (applied, after) = self.finish(after, on_sent).await?;
        let Some(applied) = applied else { return Ok((None, after)) };
        positions.into_iter().zip(applied).for_each(|(position, reply)| replies[position] = reply);
        spread(cluster, late, &mut replies).await?;
        Ok((Some(replies), after))
    }

    async fn finish(mut self, after: &[Cmd], on_sent: impl FnOnce()) -> Result<(Option<Vec<Value>>, Vec<Value>)> {
        self.part.add_command(cmd("EXEC"));
        after.iter().for_each(|command| _ = self.part.add_command(command.clone()));
        self.send(self.total_bytes / 50).await;
        on_sent();
        while self.sent.len() > 1 {
            self.receive(0).await?;
        }
        let mut replies = self.receive(after.len() + 1).await?;
        let after = replies.split_off(1.min(replies.len()));
        match replies.pop().unwrap_or_default() {
            Value::Array(results) => Ok((Some(results), after)),
            other => parse::<()>(other).map(|()| (None, after)),
        }
    }
}

/// Sends each command to its node, and puts its reply in its place.
async fn spread(cluster: &Cluster, commands: Vec<(usize, Cmd)>, replies: &mut [Value]) -> Result<()> {
    let (positions, commands): (Vec<_>, Vec<_>) = commands.into_iter().unzip();
    let bytes = commands.iter().map(size).sum();
    for (position, reply) in positions.into_iter().zip(cluster.send(commands, true, bytes).await?) {
        if let Value::ServerError(_) = reply {
            or_empty(parse::<()>(reply.clone()))?;
        }
        replies[position] = reply;
    }
    Ok(())
}

fn size(command: &Cmd) -> usize {
    command.args_iter().map(|arg| if let Arg::Simple(bytes) = arg { bytes.len() + 8 } else { 0 }).sum()
}
