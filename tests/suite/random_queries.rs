//! Generated queries stay equal to Postgres under random transactions, each in the mode that its shape calls for.
//!
//! `WALCACHE_TEST_CASES` sets the number of queries. They run in groups, each on its own servers and with its own seed,
//! which is printed: as `WALCACHE_TEST_SEED`, it runs that group first.

mod grammar;
mod schema;

use fastrand::Rng;

use self::grammar::Case;
use crate::support::{Postgres, World, seed, setting};

const GROUP: usize = 50;
const ROUNDS: usize = 25;

#[test]
fn generated_queries_stay_equal_to_postgres() {
    let cases = setting("WALCACHE_TEST_CASES", 2 * GROUP);
    for seed in (seed()..).take(cases.div_ceil(GROUP)) {
        println!("group with seed {seed}");
        run_group(&mut Rng::with_seed(seed));
    }
}

fn run_group(rng: &mut Rng) {
    // Compiling the oracle's queries, or parsing the shared document for each cache, would take most of the time.
    let world = World::on_postgres(Postgres::new(&["jit=off"])).with("WALCACHE_GLOBAL_KEY", "off");
    world.sql(&schema::create(rng));
    let cases: Vec<_> = (0..GROUP).map(|number| Case::generate(&format!("q{number}"), rng)).collect();
    let _daemon = world.run();
    let register = |case: &Case| {
        println!("{}: {}{}", case.name, case.views, case.query);
        world.sql(&case.views);
        (world.cache(case.table, &case.name, &case.query).keyed_by(case.key), case.mode.name())
    };
    let caches: Vec<_> = cases.iter().map(register).collect();
    // Rounds are short, since a later change of the same id would paper over a missed one.
    let round = |_| (0..rng.u8(1..4)).map(|_| schema::transaction(rng)).collect::<String>();
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    world.all_follow(&caches, &rounds.iter().map(String::as_str).collect::<Vec<_>>());
}
