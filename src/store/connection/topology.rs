//! Finds the servers behind a URL: the one that it names, the primary that sentinels name, or all of a cluster's.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;

use redis::{ConnectionAddr, PushInfo, Value, cmd};

use super::address::{Address, Sentinels};
use super::link::{Link, Node, parse};
use super::routing::{Cluster, SLOTS, slot};
use crate::error::{Error, Result};

pub(crate) type OnPush = Arc<dyn Fn(PushInfo) + Send + Sync>;

/// A sentinel, and the primary that it named.
pub(crate) struct Witness {
    sentinel: Node,
    name: String,
    primary: (String, u16),
    has_quorum: bool,
}

impl Witness {
    async fn ask(sentinel: &Node, name: &str) -> Result<(String, u16)> {
        let primary: Option<(String, u16)> =
            sentinel.ask(cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name)).await?;
        primary.ok_or_else(|| {
            Error::session(format_args!("the sentinel knows no primary {name:?}")).fix("correct the name in REDIS_URL")
        })
    }

    /// A sentinel that is cut off from the others may not have heard of a failover.
    async fn has_quorum(sentinel: &Node, name: &str) -> bool {
        sentinel.ask::<()>(cmd("SENTINEL").arg("CKQUORUM").arg(name)).await.is_ok()
    }

    /// A primary that is cut off from the sentinels goes on taking writes, so only they can tell.
    pub async fn check(&self) -> Result<()> {
        if self.has_quorum && !Self::has_quorum(&self.sentinel, &self.name).await {
            return Err(Error::busy("the sentinel has lost touch with the others"));
        }
        match Self::ask(&self.sentinel, &self.name).await? == self.primary {
            true => Ok(()),
            false => Err(Error::busy("the sentinels have chosen another primary")),
        }
    }
}

impl Address {
    /// `on_push` gets published messages, invalidations, and word of a lost connection.
    pub(in crate::store) async fn connect(&self, on_push: impl Fn(PushInfo) + Send + Sync + 'static) -> Result<Link> {
        let on_push: OnPush = Arc::new(on_push);
        let seeds = match &self.sentinels {
            Some(sentinels) => sentinels.hosts.clone(),
            // The URL's node of a cluster may be the one that is down.
            None => [self.info.addr().clone()].into_iter().chain(self.known_nodes.lock().clone()).collect(),
        };
        let (mut first_error, mut doubtful) = (None, None);
        for seed in seeds {
            let connected = match &self.sentinels {
                Some(sentinels) => self.through_sentinel(sentinels, seed, &on_push).await,
                None => self.through_node(seed, &on_push).await,
            };
            match connected {
                // It does only if no sentinel has a quorum, when none can start a failover either.
                Ok(link) if link.witness.as_ref().is_some_and(|witness| !witness.has_quorum) => {
                    doubtful = doubtful.or(Some(link))
                }
                Ok(link) => return Ok(link),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        doubtful.ok_or_else(|| first_error.unwrap_or_else(|| Error::session("the Redis URL names no host")))
    }

    async fn through_sentinel(&self, sentinels: &Sentinels, seed: ConnectionAddr, on_push: &OnPush) -> Result<Link> {
        let login = self.info.clone().set_addr(seed).set_redis_settings(sentinels.login.clone());
        let sentinel = self.open(login, Arc::new(drop)).await?;
        let primary = Witness::ask(&sentinel, &sentinels.name).await?;
        let has_quorum = Witness::has_quorum(&sentinel, &sentinels.name).await;
        let node = self.open(self.info.clone().set_addr(self.at(&primary.0, primary.1)), on_push.clone()).await;
        // The sentinels are about to choose another, so this is no mistake in the settings.
        let node =
            node.map_err(|error| if error.to_string().contains("refused") { Error::busy(error) } else { error })?;
        match node
            .ask::<Vec<Value>>(&cmd("ROLE"))
            .await?
            .into_iter()
            .next()
            .map(parse::<String>)
            .transpose()?
            .as_deref()
        {
            Some("master") => {
                Ok(Link::single(node, Some(Witness { sentinel, name: sentinels.name.clone(), primary, has_quorum })))
            }
            _ => Err(Error::busy("the server that the sentinel names is not a primary")),
        }
    }

    async fn through_node(&self, seed: ConnectionAddr, on_push: &OnPush) -> Result<Link> {
        let node = self.open(self.info.clone().set_addr(seed.clone()), on_push.clone()).await?;
        let about: HashMap<String, Value> = node.ask(&cmd("HELLO")).await?;
        if about.get("mode") != Some(&Value::BulkString(b"cluster".into())) {
            return Ok(Link::single(node, None));
        }
        let ranges: Vec<Vec<Value>> = node.ask(cmd("CLUSTER").arg("SLOTS")).await?;
        let (mut primaries, mut everyone, mut owners) = (Vec::new(), Vec::new(), vec![None; SLOTS]);
        for range in ranges {
            let number = |position: usize| parse::<usize>(range.get(position).cloned().unwrap_or_default());
            let members = range.iter().skip(2).map(|member| {
                let mut about = parse::<Vec<Value>>(member.clone())?.into_iter();
                let host = parse::<Option<String>>(about.next().unwrap_or_default())?.filter(|host| !host.is_empty());
                // A node that does not know its own address leaves it out.
                let own = seed.to_string().rsplit_once(':').map(|(host, _)| host.to_owned());
                Ok((host.or(own).unwrap_or_default(), parse::<u16>(about.next().unwrap_or_default())?))
            });
            let members = members.collect::<Result<Vec<_>>>()?;
            let Some(primary) = members.first() else { continue };
            if !primaries.contains(primary) {
                primaries.push(primary.clone());
                everyone.extend(members.iter().map(|(host, port)| self.at(host, *port)));
            }
            let owner = primaries.iter().position(|known| known == primary);
            owners.iter_mut().take(number(1)? + 1).skip(number(0)?).for_each(|slot| *slot = owner);
        }
        *self.known_nodes.lock() = everyone;
        let owners: Option<Vec<_>> = owners.into_iter().collect();
        let owners = owners.ok_or_else(|| Error::busy("the Redis cluster has slots that no node serves"))?;
        let opening = primaries
            .iter()
            .map(|(host, port)| self.open(self.info.clone().set_addr(self.at(host, *port)), on_push.clone()));
        let nodes = futures_util::future::try_join_all(opening.collect::<Vec<_>>()).await.map_err(Error::busy)?;
        let home_slot = slot(self.state_key.as_bytes());
        Ok(Link::cluster(
            nodes[owners[home_slot]].clone(),
            Cluster {
                names: primaries.iter().map(|(host, port)| format!("{host}:{port}")).collect(),
                owners: owners.into_iter().map(|owner| AtomicU16::new(owner as u16)).collect(),
                is_spread: super::routing::tag(self.state_key.as_bytes()).is_none(),
                nodes,
                home_slot,
            },
        ))
    }
}
