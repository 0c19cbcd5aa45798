//! Faults on a Sentinel set and on a cluster, with and without a hash tag: one by one, and then at random.

use super::faults::{self, Fault, fault};
use super::load::TOUCH_ALL;
use super::reader::Harm;
use super::rig::Rig;
use super::strike_at_random;
use crate::support::{Commands, Redis, Server, seed, setting};

/// Those that need no proxy before Redis, and no single server.
const ANYWHERE: &[Fault] = &[
    faults::KILL,
    faults::TERMINATE,
    faults::KILL_MID_SYNC,
    faults::KEY_DELETED,
    faults::WRONG_TYPE,
    faults::FOREIGN_GLOBAL,
    faults::POSTGRES_CUT,
    faults::POSTGRES_CRASH,
    faults::SLOT_DROPPED,
    faults::NEW_COLUMN,
    faults::TRUNCATE,
    faults::MANY_ROWS,
];

/// A cluster's replica has every write before it takes over.
const NODE_FAILOVER: Fault = fault("a node fails over", Harm::Gap, fail_over);
/// Sentinel lets the old primary take writes for a moment longer.
const FAILOVER: Fault = fault("the primary fails over", Harm::Loss, fail_over);
const CRASH: Fault = fault("a primary dies with the last writes", Harm::Loss, |rig| {
    let (redis, primary) = (&rig.world.redis, victim(rig));
    redis.crash_over(primary, || {
        rig.insist(TOUCH_ALL);
        rig.pause();
    });
    rig.pause();
    redis.rejoin(primary);
});
/// Where keys are spread, it may have frozen between two nodes.
const LATE_LEADER: Fault = Fault { harm: Harm::Gap, ..faults::FROZEN_LEADER };
const FLUSH: Fault = fault("a primary is flushed", Harm::Loss, |rig| victim(rig).run(&["FLUSHALL"]));
const RESHARD: Fault = fault("a reshard", Harm::Gap, |rig| {
    let redis = &rig.world.redis;
    let mut keys = rig.rng.choose_multiple(redis.keys(""), 30);
    keys.extend(
        [rig.world.walcache.key("walcache:state"), "global:config".into()].into_iter().filter(|_| rig.rng.bool()),
    );
    let source = redis.primary_of(keys.first().map_or("", String::as_str)).port();
    let others: Vec<_> = redis.primaries().into_iter().filter(|primary| primary.port() != source).collect();
    redis.reshard(&keys, rig.rng.choice(others).unwrap(), || {
        rig.insist(TOUCH_ALL);
        rig.pause();
    });
});

/// A primary that holds some of our keys.
fn victim<'a>(rig: &mut Rig<'a>) -> &'a Server {
    let redis = &rig.world.redis;
    redis.primary_of(&rig.rng.choice(redis.keys("")).unwrap_or_default())
}

fn fail_over(rig: &mut Rig) {
    rig.world.redis.fail_over(victim(rig));
}

/// Each of the topology's `own` faults and `kill -9` alone, and then all at random, half of them its own.
fn survives(redis: Redis, prefix: &str, own: &[Fault]) {
    let seed = seed();
    Rig::on(redis, prefix, seed, |rig| {
        for fault in [faults::KILL; 3].iter().chain(own) {
            rig.survives(&[*fault]);
        }
        let all = [ANYWHERE, &own.repeat(ANYWHERE.len() / own.len())].concat();
        strike_at_random(rig, seed, &all, setting("WALCACHE_CHAOS_FAULTS", 4));
    });
}

#[test]
fn on_sentinel() {
    survives(Redis::sentinel_set(), "", &[FAILOVER, CRASH, FLUSH, faults::FROZEN_LEADER]);
}

#[test]
fn on_a_cluster_with_a_hash_tag() {
    survives(Redis::cluster(), "{dev}", &[RESHARD, NODE_FAILOVER, CRASH, FLUSH, faults::FROZEN_LEADER]);
}

#[test]
fn on_a_cluster() {
    survives(Redis::cluster(), "dev", &[RESHARD, NODE_FAILOVER, CRASH, FLUSH, LATE_LEADER]);
}
