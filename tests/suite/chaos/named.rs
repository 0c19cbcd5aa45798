//! One test for each fault of Redis, the network and walcache itself.

use std::time::Duration;

use super::faults::{self, Fault, evict, freeze_leader};
use super::rig::Rig;
use crate::fixtures::{LINE, MACHINE, line, machine};
use crate::support::{Oracle, Process, Proxy, World, equal, eventually, eventually_within, holds, seed};

/// `logged` shows that the fault did reach the daemon.
fn survives(fault: Fault, logged: &str) {
    Rig::patient(seed(), |rig| {
        rig.survives(&[fault]);
        assert!(rig.daemon.log().contains(logged), "the log lacks {logged:?}");
    });
}

macro_rules! under_load {
    ($($test:ident: $fault:ident, $logged:literal;)*) => {$(
        #[test]
        fn $test() {
            survives(faults::$fault, $logged);
        }
    )*};
}

under_load! {
    redis_is_flushed: FLUSH, "flushed";
    redis_restarts_empty: EMPTY_RESTART, "reconnecting";
    redis_restarts_from_an_old_dump: OLD_DUMP, "reconnecting";
    redis_is_still_loading: LOADING, "loading";
    redis_is_out_of_memory: OUT_OF_MEMORY, "maxmemory";
    redis_evicts_keys: EVICTION, "";
    redis_is_demoted_to_read_only: READ_ONLY, "read only";
    a_key_is_deleted: KEY_DELETED, "";
    a_key_is_overwritten: KEY_OVERWRITTEN, "";
    a_key_has_the_wrong_type: WRONG_TYPE, "";
    the_link_to_redis_is_cut: REDIS_CUT, "reconnecting";
    the_link_to_redis_is_half_open: REDIS_HALF_OPEN, "reconnecting";
    the_link_to_redis_is_very_slow: REDIS_SLOW, "";
    the_link_to_postgres_is_cut: POSTGRES_CUT, "reconnecting";
    the_link_to_postgres_is_half_open: POSTGRES_HALF_OPEN, "reconnecting";
    the_link_to_postgres_is_very_slow: POSTGRES_SLOW, "";
}

#[test]
fn a_frozen_leader_wakes_after_its_standby_took_over() {
    survives(Fault { strike: |rig| freeze_leader(rig, false), ..faults::FROZEN_LEADER }, "standby");
}

#[test]
fn an_exec_whose_reply_is_lost_is_not_applied_twice() {
    Rig::patient(seed(), |rig| {
        let (events, syncs) = (rig.world.subscribe("checking"), rig.world.full_syncs("checking"));
        rig.survives(&[faults::REPLY_LOST]);
        assert!(rig.daemon.log().contains("reconnecting"));
        assert_eq!(rig.world.full_syncs("checking"), syncs);

        rig.insist("INSERT INTO checking VALUES (5, 0, 0)");
        let (mut last, mut seen) = (events.next(), std::collections::HashSet::new());
        while last["id"] != "5" {
            assert!(seen.insert(last["row"].to_string()), "{last} came twice");
            let event = events.next();
            assert_eq!(event["seq"], last["seq"].as_u64().unwrap() + 1);
            last = event;
        }
    });
}

#[test]
fn redis_is_flushed_while_idle() {
    let world = World::new();
    let _daemon = world.mirror(MACHINE, &[machine()]);
    world.redis.run(&["FLUSHALL"]);
    world.settles(&machine());
}

#[test]
fn kill_9_midway_through_an_oversize_transaction() {
    let (world, big) = (World::new().with("WALCACHE_GLOBAL_KEY", "off"), Oracle::table("big"));
    let daemon = world.mirror("CREATE TABLE big (id int PRIMARY KEY, n int)", std::slice::from_ref(&big));
    let rows = || world.redis.command::<u32>(&["SCARD", "config.big.index"]);
    // Few keys for many changes. The last row shows whether the end has been applied.
    world.sql(
        "DO $$ BEGIN
             INSERT INTO big SELECT id, 0 FROM generate_series(1, 10000) id;
             FOR round IN 1..25 LOOP UPDATE big SET n = round; END LOOP;
             INSERT INTO big VALUES (0, 0);
         END $$",
    );
    let mut connection = world.redis.connect();
    eventually("the first piece", || {
        // Polls fast, and holds back the next piece in the same step.
        for _ in 0..500 {
            if rows() > 0 {
                return redis::cmd("CLIENT")
                    .arg(&["PAUSE", "30000", "WRITE"])
                    .exec(&mut connection)
                    .map_err(|e| e.to_string());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Err("none has come".into())
    });
    assert_eq!(rows(), 10_000, "the transaction should be applied in part");
    world.reaches("big", "behind");
    daemon.kill();
    assert_eq!(world.walcache.cache_status("big").unwrap()["state"], "behind");
    world.redis.run(&["CLIENT", "UNPAUSE"]);
    let _daemon = world.run();
    world.settles(&big);
    assert_eq!(world.full_syncs("big"), 1);
}

fn logs(process: &Process, words: &str) -> Result<String, String> {
    holds(process.log(), |log| log.contains(words))
}

#[test]
fn the_standby_takes_over_within_two_seconds_and_with_no_full_sync() {
    let world = World::new();
    let leader = world.mirror(MACHINE, &[machine()]);
    let standby = world.walcache.spawn(&["run"]);
    eventually("the standby", || logs(&standby, "waiting as standby"));
    let syncs = world.full_syncs("machine");
    leader.kill();
    eventually_within(Duration::from_secs(2), "the takeover", || logs(&standby, "taking over"));
    world.follows(&machine(), "UPDATE machine SET name = 'by the standby'");
    assert_eq!(world.full_syncs("machine"), syncs);
}

#[test]
fn two_pipelines_share_one_redis_and_both_survive_its_flush() {
    let ours = World::new().with("CACHE_PREFIX", "ours");
    let theirs = World::new()
        .with("REDIS_URL", &ours.redis.url())
        .with("CACHE_PREFIX", "theirs")
        .with("WALCACHE_GLOBAL_KEY", "global:theirs");
    let _ours = ours.mirror(MACHINE, &[machine()]);
    theirs.sql(MACHINE);
    let _theirs = theirs.run();
    theirs.register("machine");
    let both_converge = || {
        ours.settles(&machine());
        eventually("the other pipeline", || machine().compare(&theirs.postgres, &ours.redis, &theirs.walcache));
    };
    theirs.sql("UPDATE machine SET name = 'theirs'");
    both_converge();
    ours.redis.run(&["FLUSHALL"]);
    ours.sql("DELETE FROM machine WHERE id = 1");
    both_converge();

    let intruder = theirs.walcache.with("CACHE_PREFIX", "ours").with("WALCACHE_SLOT", "third").cli(&["run"]);
    assert!(intruder.code == Some(1) && intruder.stderr.contains("--prefix"), "{intruder:?}");
    both_converge();
}

#[test]
fn removing_a_cache_frees_a_full_redis() {
    let world = World::new();
    let _daemon = world.mirror(&format!("{MACHINE}{LINE}"), &[machine(), line()]);
    world.redis.run(&["CONFIG", "SET", "maxmemory", "1"]);
    world.sql("UPDATE machine SET name = 'while full'");
    world.reaches("machine", "behind");
    world.sql("DELETE FROM kv_cache_table WHERE table_name = 'line'");
    eventually("its keys to go", || equal(world.redis.keys("config.line.").len(), 0));
    world.redis.run(&["CONFIG", "SET", "maxmemory", "0"]);
    world.settles(&machine());
    world.vanishes("line");
}

#[test]
fn without_client_tracking_evictions_are_noticed_and_the_audit_finds_the_rest() {
    let (world, many) = (World::new(), Oracle::table("many"));
    world.redis.run(&["ACL", "SETUSER", "default", "-client"]);
    let schema = "CREATE TABLE many (id int PRIMARY KEY); INSERT INTO many SELECT generate_series(1, 200)";
    let daemon = world.mirror(schema, std::slice::from_ref(&many));
    logs(&daemon, "no client tracking").unwrap();
    evict(&world.redis);
    world.settles(&many);

    daemon.terminate();
    let world = world.with("WALCACHE_AUDIT_INTERVAL", "2s");
    let _daemon = world.run();
    world.redis.run(&["SET", "config.many.1", "{}"]);
    world.settles(&many);
}

#[test]
fn an_eviction_is_not_forgotten_when_the_session_ends_before_its_repair() {
    let world = World::new().with("WALCACHE_GLOBAL_KEY", "off");
    let proxy = Proxy::to(world.redis.port());
    let world = world.with("REDIS_URL", &format!("redis://127.0.0.1:{}", proxy.port()));
    world.redis.run(&["ACL", "SETUSER", "default", "-client"]);
    let _daemon = world.mirror(MACHINE, &[machine()]);
    proxy.lose_reply_to(&["evictions", "EXEC\r\n"]);
    // Of the rows only this one can be evicted, and Redis is full for too short a time to refuse a write.
    let mut eviction = redis::pipe();
    eviction.expire("config.machine.1", 3600);
    for setting in [["maxmemory-policy", "volatile-random"], ["maxmemory", "1"], ["maxmemory", "0"]] {
        eviction.cmd("CONFIG").arg("SET").arg(&setting);
    }
    world.redis.with(|connection| eviction.exec(connection)).unwrap();
    assert!(world.redis.command::<redis::InfoDict>(&["INFO"]).get("evicted_keys") > Some(0));
    eventually("the lost reply", || equal(proxy.has_reply_to_lose(), false));
    world.settles(&machine());
}
