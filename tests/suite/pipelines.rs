//! Several pipelines on one Redis.

use crate::fixtures::{LINE, MACHINE, line, machine};
use crate::support::{Commands, Redis, World, eventually, holds};

#[test]
fn a_second_pipeline_may_not_share_the_key() {
    let world = World::new().with("CACHE_PREFIX", "first");
    world.mirror(MACHINE, &[machine()]).terminate();
    world.cli(&["run", "--prefix", "second"]).refuses(1, "--global-key");
    let _daemon = world.run();
    world.cli(&["run", "--prefix", "second"]).refuses(1, "--global-key");

    let second = world.walcache.with("CACHE_PREFIX", "second").with("WALCACHE_GLOBAL_KEY", "off");
    let mut other = second.spawn(&["run"]);
    world.follows(&machine(), "UPDATE machine SET name = 'new'");
    other.wait_until("the second pipeline to fill", || machine().compare(&world.postgres, &world.redis, &second));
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

    theirs.walcache.with("CACHE_PREFIX", "ours").with("WALCACHE_SLOT", "third").cli(&["run"]).refuses(1, "--prefix");
    both_converge();
}

#[test]
fn two_pipelines_split_a_registry() {
    let mut world = World::on_redis(Redis::cluster());
    world.sql(&format!("{MACHINE}{LINE}"));
    let pipeline = |name: &str, global_key| {
        let own = world.walcache.with("WALCACHE_REGISTRY", &format!("{name}_caches")).with("WALCACHE_SLOT", name);
        own.with("CACHE_PREFIX", &format!("{{{name}}}")).with("WALCACHE_GLOBAL_KEY", global_key)
    };
    let pipelines = [(pipeline("plant", "global:config"), machine()), (pipeline("floor", "off"), line())];
    let mut daemons = Vec::new();
    for (walcache, oracle) in &pipelines {
        world.walcache = walcache.clone();
        daemons.push(world.mirror("", std::slice::from_ref(oracle)));
    }
    let follows = |world: &World, index: usize| {
        let (walcache, oracle) = &pipelines[index];
        world.sql("UPDATE machine SET name = name || '+'; UPDATE line SET name = name || '+'");
        walcache.cli(&["wait"]).succeeds("");
        assert_eq!(oracle.compare(&world.postgres, &world.redis, walcache), Ok(()));
    };
    follows(&world, 0);
    follows(&world, 1);
    assert!(
        world.redis.keys("{plant}:config.line.").is_empty() && world.redis.keys("{floor}:config.machine.").is_empty()
    );
    let published = "SELECT string_agg(pubname || ' ' || tablename, ', ' ORDER BY pubname) FROM pg_publication_tables
                     WHERE tablename IN ('machine', 'line')";
    assert_eq!(world.postgres.value(published), "floor line, plant machine");

    daemons.remove(0).kill();
    follows(&world, 1);
    let _restarted = pipelines[0].0.spawn(&["run"]);
    eventually("the restart", || holds(pipelines[0].0.try_status()?, |status| status["running"] == true));
    follows(&world, 0);
}
