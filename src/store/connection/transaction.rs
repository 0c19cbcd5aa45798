//! One `MULTI`/`EXEC`, sent in parts. Redis reads one while the next is built, and a large one is never in memory twice.

use std::collections::VecDeque;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use redis::{Arg, Cmd, Pipeline, Value, cmd};

use super::link::{Link, or_empty, parse};
use super::routing::Cluster;
use crate::error::{Error, Result, Scope};

const PART_BYTES: usize = 64 << 10;
/// Past this much, or so many parts, that Redis has not answered, the next part waits.
const WINDOW: (usize, usize) = (2 << 20, 32);

type Replies<'a> = MaybeDone<BoxFuture<'a, Result<Vec<Value>>>>;

pub(crate) struct Transaction<'a> {
    link: &'a Link,
    part: Pipeline,
    part_bytes: usize,
    total_bytes: usize,
    /// The parts on their way, each with its size.
    sent: VecDeque<(usize, Replies<'a>)>,
    /// On a cluster, all commands wait here with their position until they are sorted by node.
    held: Vec<(usize, Cmd)>,
    stage_ends: Vec<usize>,
    /// To those that were written ahead.
    replies: Vec<(usize, Value)>,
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
            stage_ends: Vec::new(),
            replies: Vec::new(),
            typed: Vec::new(),
            len: 0,
        }
    }

    pub async fn push(&mut self, command: Cmd) -> Result<()> {
        self.len += 1;
        if self.link.cluster.is_some() {
            self.held.push((self.len - 1, command));
            return Ok(());
        }
        self.enqueue(command).await
    }

    /// What is pushed from here on must not be seen before what was pushed so far.
    pub fn end_stage(&mut self) {
        self.stage_ends.push(self.len);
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

    /// Where keys are spread over a cluster, writes stage after stage all that cannot be in the checkpoint's
    /// transaction. Says whether there was any: that may have consumed the `WATCH`.
    pub async fn write_ahead(&mut self) -> Result<bool> {
        let Some(cluster) = self.link.cluster.as_ref().filter(|cluster| cluster.is_spread) else { return Ok(false) };
        for end in std::mem::take(&mut self.stage_ends) {
            let stage = self.held.extract_if(.., |(position, _)| *position < end).collect();
            self.replies.extend(spread(cluster, stage).await?);
        }
        let away = self.take_away(cluster);
        self.replies.extend(spread(cluster, away).await?);
        Ok(!self.replies.is_empty())
    }

    /// The commands for other slots than the state hash's.
    fn take_away(&mut self, cluster: &Cluster) -> Vec<(usize, Cmd)> {
        self.held.extract_if(.., |(_, command)| !cluster.is_at_home(command)).collect()
    }

    /// Runs it, with the commands `after` right behind. Gives its replies, or `None` if a watched key had changed,
    /// and theirs.
    ///
    /// On a cluster only the commands for the state hash's slot are in the transaction. With a hash tag the others are
    /// just those for `global:config`, and follow it.
    pub async fn execute(mut self, after: &[Cmd], on_sent: impl FnOnce()) -> Result<(Option<Vec<Value>>, Vec<Value>)> {
        let link = self.link;
        let Some(cluster) = &link.cluster else { return self.finish(after, on_sent).await };
        let (late, mut replies) = (self.take_away(cluster), std::mem::take(&mut self.replies));
        let (positions, commands): (Vec<_>, Vec<_>) = std::mem::take(&mut self.held).into_iter().unzip();
        for command in commands {
            self.enqueue(command).await?;
        }
        let (applied, mut answers) = self.finish(after, on_sent).await?;
        let Some(applied) = applied else { return Ok((None, answers)) };
        replies.extend(positions.into_iter().zip(applied));
        if !late.is_empty() {
            replies.extend(spread(cluster, late).await?);
            // If they went to the same node, their `EXEC` has consumed the `WATCH` among these.
            let mut again = Pipeline::new();
            after.iter().for_each(|command| _ = again.add_command(command.clone()));
            answers = link.home.send(&again, 0).await?;
        }
        replies.sort_by_key(|(position, _)| *position);
        Ok((Some(replies.into_iter().map(|(_, reply)| reply).collect()), answers))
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
            // `EXEC` has no rollback. It skips a command that fails, as when an ACL has changed since `MULTI`.
            Value::Array(results) => match check_all(&results) {
                Ok(()) => Ok((Some(results), after)),
                Err(error) => Err(Error::new(Scope::Gap, error.context("a commit was applied in part"))),
            },
            other => parse::<()>(other).map(|()| (None, after)),
        }
    }
}

/// Sends each command to its node. Gives each reply with the command's position.
async fn spread(cluster: &Cluster, commands: Vec<(usize, Cmd)>) -> Result<Vec<(usize, Value)>> {
    let (positions, commands): (Vec<_>, Vec<_>) = commands.into_iter().unzip();
    let bytes = commands.iter().map(size).sum();
    let replies = cluster.send(commands, true, bytes).await?;
    check_all(&replies)?;
    Ok(positions.into_iter().zip(replies).collect())
}

/// Passes over keys of the wrong type, which the writer repairs.
fn check_all(replies: &[Value]) -> Result<()> {
    let mut errors = replies.iter().filter(|reply| matches!(reply, Value::ServerError(_)));
    errors.try_for_each(|error| or_empty(parse(error.clone())))
}

fn size(command: &Cmd) -> usize {
    command.args_iter().map(|arg| if let Arg::Simple(bytes) = arg { bytes.len() + 8 } else { 0 }).sum()
}
