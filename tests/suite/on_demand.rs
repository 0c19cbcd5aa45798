//! Caches that hold only the rows that were asked for.

use crate::fixtures::GATE;
use crate::support::{Asker, Commands, Oracle, Process, Redis, THEIRS, World, equal, eventually};
use crate::tracing::statements::{caused_by, counting_world};

const SHOP: &str = "
    CREATE TABLE brand (id int PRIMARY KEY, name text);
    CREATE TABLE product (id int PRIMARY KEY, brand_id int, price int, notes text);
    CREATE TABLE review (id int PRIMARY KEY, product_id int, stars int);
    INSERT INTO brand VALUES (1, 'one'), (2, 'two');
    INSERT INTO product SELECT n, 1 + n % 2, n FROM generate_series(1, 100) n;
    INSERT INTO review SELECT n, 1 + n % 100, n % 5 FROM generate_series(1, 300) n;";
const PAGE: &str = "
    SELECT p.id, p.price, b.name, (SELECT sum(stars) FROM review r WHERE r.product_id = p.id) AS stars
    FROM product p JOIN brand b ON b.id = p.brand_id";
const ON_DEMAND: (&str, &str) = ("fill", " On-Demand ");

fn caches() -> [Oracle; 2] {
    [Oracle::table("product"), Oracle::new("page", PAGE)]
}

fn start(world: &World, more: &[(&str, &str)]) -> Process {
    let daemon = world.mirror(&[SHOP, GATE].concat(), &[]);
    caches().iter().for_each(|oracle| world.register_oracle("product", oracle, &[&[ON_DEMAND], more].concat()));
    world.cli(&["wait"]).succeeds("");
    daemon
}

#[track_caller]
fn ask_both(world: &World, ids: &[&str]) {
    let asker = Asker::new(world);
    caches().iter().for_each(|oracle| asker.fetch(&oracle.cache, ids, &[]).unwrap());
}

/// Gives how many ids each cache lists.
#[track_caller]
fn are_right(world: &World) -> [usize; 2] {
    world.cli(&["wait", "product", "page"]).succeeds("");
    caches().map(|oracle| oracle.compare_present(world).map(|_| world.listings(&oracle.cache).len()).unwrap())
}

fn present_rows_follow_every_change(world: &World) {
    let daemon = start(world, &[]);
    assert_eq!(are_right(world), [0, 0]);
    ask_both(world, &["1", "2", "3", "4", "777", "abc", "04", "1\0", "99999999999999999999"]);
    let syncs = || caches().map(|oracle| world.full_syncs(&oracle.cache));
    let before = syncs();
    let follow = |changes: &[&str]| {
        for change in changes {
            world.sql(change);
            assert_eq!(are_right(world), [9, 9], "{change}");
        }
    };
    follow(&[
        "UPDATE product SET price = price + 1",
        "UPDATE brand SET name = 'uno' WHERE id = 1",
        "DELETE FROM review WHERE id = 1",
        "UPDATE review SET product_id = 50 WHERE id = 2",
        "INSERT INTO review VALUES (1000, 3, 4)",
        "UPDATE review SET id = 1001, product_id = 4 WHERE id = 1000",
        "UPDATE product SET id = 777 WHERE id = 1",
        "UPDATE product SET notes = (SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n) WHERE id IN (2, 60)",
        "UPDATE product SET price = 0 WHERE id = 2; UPDATE product SET id = 1 WHERE id = 60",
    ]);
    assert_eq!(syncs(), before);
    assert_eq!(world.reaches("page", "live")["rows"], 5);
    assert_eq!((world.global().get("page"), world.redis.keys(&world.walcache.key("walcache:links"))), (None, vec![]));
    world.cli(&["verify"]).succeeds("");

    // What lies beneath a row outlasts a restart.
    daemon.terminate();
    world.sql("DELETE FROM review WHERE id = 1001");
    let _daemon = world.run();
    follow(&["UPDATE review SET stars = 9 WHERE id = 3"]);
    assert_eq!(syncs(), before);

    for change in ["TRUNCATE product, review", "ALTER TABLE product ALTER price TYPE text"] {
        ask_both(world, &["2"]);
        world.sql(change);
        assert_eq!(are_right(world), [0, 0], "{change}");
    }
    world.sql("DELETE FROM kv_cache_table");
    eventually("their keys to go", || equal(world.redis.keys(&world.walcache.key("walcache:present")).len(), 0));
}

#[test]
fn on_one_server() {
    present_rows_follow_every_change(&World::new());
}

#[test]
fn on_a_cluster() {
    present_rows_follow_every_change(&World::on_redis(Redis::cluster_without_replicas()).with("CACHE_PREFIX", "dev"));
}

#[test]
fn absent_rows_cost_only_their_trace_and_misses_share_a_query() {
    let world = counting_world();
    let _daemon = start(&world, &[]);
    ask_both(&world, &["1"]);
    let tables = "product|review|brand";
    let unread = "UPDATE product SET price = 0 WHERE id > 1; DELETE FROM review WHERE product_id > 1";
    assert_eq!(caused_by(&world, unread, tables).len(), 0);
    let traced = caused_by(&world, "UPDATE brand SET name = 'uno' WHERE id = 1", tables);
    assert!(!traced.is_empty() && traced.iter().all(|it| !it.sql.contains("stars")), "{traced:?}");

    let gated = Oracle::new("gated", "SELECT id, gated(price::text) FROM product");
    world.register_oracle("product", &gated, &[ON_DEMAND]);
    world.cli(&["wait"]).succeeds("");
    world.close_gate();
    let asker = Asker::new(&world);
    world.sql("SELECT pg_stat_statements_reset()");
    (0..200).for_each(|_| asker.send("gated", &["5"], &[]));
    world.stalls_at_gate();
    // The read has its snapshot, and will bring the row as it was.
    world.sql("UPDATE product SET price = 55 WHERE id = 5");
    world.cli(&["wait", "product"]).succeeds("");
    world.open_gate();
    (0..200).for_each(|_| asker.reply().unwrap());
    world.cli(&["wait"]).succeeds("");
    assert_eq!(world.row("gated", "5").unwrap()["gated"], "55");
    let reads = "SELECT sum(calls) FROM pg_stat_statements WHERE query ~ 'gated\\(price'";
    assert_eq!(world.postgres.value(reads), "2");
}

#[test]
fn eviction_and_expiry_are_harmless_and_damage_is_not_served() {
    let world = World::new();
    let daemon = start(&world, &[]);
    let asker = Asker::new(&world);
    ask_both(&world, &["1", "2", "3"]);
    let ttl = || world.redis.command::<i64>(&["TTL", "config.product.3"]);
    let syncs = world.full_syncs("product");
    world.redis.run(&["DEL", "config.product.1"]);
    world.redis.run(&["SET", "config.product.2", "{}"]);
    world.sql("UPDATE product SET price = 0 WHERE id <> 2");
    eventually("both to be forgotten", || equal(world.listings("product").len(), 1));
    assert_eq!((are_right(&world), world.full_syncs("product")), ([1, 3], syncs));
    assert!((3500..=3600).contains(&ttl()) && asker.get("product", "1").unwrap().is_some());

    daemon.terminate();
    world.redis.run(&["SET", "config.product.3", "{}"]);
    world.redis.run(&["DEL", "config.product.1", "walcache:present:cache:page"]);
    world.sql("DELETE FROM review");
    world.cli(&["verify", "product"]).reports(1, "1 stale: 3");
    let _daemon = world.walcache.with("WALCACHE_AUDIT_INTERVAL", "1s").spawn(&["run"]);
    eventually("the audit", || equal(&world.row("product", "3").unwrap()["id"], 3));
    world.cli(&["wait"]).succeeds("");
    assert_eq!((world.redis.keys("config.page."), world.row("product", "1")), (vec![], None));

    world.sql("UPDATE kv_cache_table SET ttl_seconds = 1");
    world.cli(&["wait"]).succeeds("");
    ask_both(&world, &["1", "777"]);
    eventually("them to expire", || equal(world.listings("product").len() + world.listings("page").len(), 0));
    assert_eq!(are_right(&world), [0, 0]);
}

#[test]
fn it_invalidates_for_rows_that_nobody_has_asked_for() {
    let world = World::new();
    let daemon = start(&world, &[]);
    world.sql("UPDATE kv_cache_table SET invalidates = cache_name || ':{id}'");
    let goes = |change: &dyn Fn(), gone: &[&str]| {
        let all = ["product:7", "product:8", "page:7", "page:8", "page:7:reviews"];
        world.cli(&["wait"]).succeeds("");
        all.iter().for_each(|key| world.redis.run(&["SET", key, THEIRS]));
        change();
        world.cli(&["wait"]).succeeds("");
        assert_eq!(Vec::from_iter(all.into_iter().filter(|key| world.redis.get(key).is_none())), gone);
    };
    goes(&|| world.sql("UPDATE product SET price = 0 WHERE id = 7"), &["product:7", "page:7"]);
    goes(&|| world.sql("DELETE FROM review WHERE id = 7"), &["page:8"]);
    goes(&|| world.sql("UPDATE brand SET name = 'uno' WHERE id = 1"), &["page:8"]);
    assert_eq!(world.redis.keys("config.p"), [""; 0]);
    goes(&|| ask_both(&world, &["7"]), &[]);
    goes(&|| _ = world.cli(&["slot", "reset"]).succeeds(""), &["product:7", "product:8", "page:7", "page:8"]);
    daemon.logs("cannot resume");
}

#[test]
fn the_fill_can_be_edited_and_what_cannot_work_is_refused() {
    let world = World::new();
    let _daemon = start(&world, &[]);
    ask_both(&world, &["1", "2"]);
    world.sql("UPDATE kv_cache_table SET fill = 'all', lookups = 'price'; DELETE FROM product WHERE id = 2");
    caches().iter().for_each(|oracle| world.settles(oracle));
    assert_eq!((world.redis.keys("walcache:present"), world.redis.command(&["TTL", "config.page.1"])), (vec![], -1));
    world.sql("UPDATE kv_cache_table SET fill = 'on_demand'");
    world.fails_with("page", "lookups and sorted sets need every row");
    world.sql("UPDATE kv_cache_table SET lookups = NULL, key_template = cache_name || ':{id}'");
    world.redis.run(&["SET", "page:2", THEIRS]);
    world.cli(&["wait"]).succeeds("");
    assert_eq!(
        [world.redis.keys("config.p"), world.redis.keys("lookup."), world.redis.keys("walcache:links")].concat(),
        [""; 0]
    );
    ask_both(&world, &["1", "2"]);
    world.sql("UPDATE product SET price = 0");
    world.cli(&["wait"]).succeeds("");
    assert_eq!(Oracle::new("page", PAGE).with_keys("page:", "id").compare_present(&world).unwrap().len(), 98);
    assert_eq!(world.redis.get("page:2").as_deref(), Some(THEIRS));
    world.cli(&["explain", "page"]).succeeds("on demand").succeeds("lists those beneath it");

    let add =
        |flags: &[&str]| world.cli(&[&["add", "product", "--name", "new", "--fill", "on_demand"], flags].concat());
    add(&["--query", "SELECT * FROM product ORDER BY price LIMIT 3"]).refuses(1, "among the first");
    add(&["--query", "SELECT id, rank() OVER (ORDER BY price) FROM product"]).refuses(1, "not traced");
    add(&["--invalidates", "brand:{brand_id}"]).refuses(1, "no part of the id");

    // Only Postgres knows what a date looks like.
    let days = "SELECT day AS id FROM holiday";
    world.sql("CREATE TABLE holiday (day date PRIMARY KEY); INSERT INTO holiday VALUES ('2026-12-25')");
    world.register_oracle("holiday", &Oracle::new("holiday", days), &[ON_DEMAND]);
    world.cli(&["wait"]).succeeds("");
    let asker = Asker::new(&world);
    asker.fetch("holiday", &["2026-13-45", "2026-12-25", "soon"], &[]).unwrap();
    assert_eq!(String::from_iter(world.listings("holiday").into_values()), "+--");
    world.cli(&["verify"]).succeeds("");
    assert!(asker.fetch("holiday", &["1"; 1001], &[]).unwrap_err().contains("1000 ids"));
    assert!(asker.fetch("kv_cache_table", &["1"], &[]).unwrap_err().contains("not filled on demand"));
}

#[test]
fn a_redis_that_evicts_nothing_is_not_kept_full() {
    let world = World::new();
    let _daemon = start(&world, &[]);
    world.sql("INSERT INTO product SELECT n, 1, 0, repeat('x', 1900) FROM generate_series(101, 6000) n");
    let used: u64 = world.redis.info("used_memory").unwrap().parse().unwrap();
    world.redis.run(&["CONFIG", "SET", "maxmemory", &(used + (4 << 20)).to_string()]);
    let (asker, ids) = (Asker::new(&world), Vec::from_iter((101..6000).map(|id| id.to_string())));
    for ids in ids.chunks(1000) {
        // It may be refused.
        _ = asker.fetch("product", &Vec::from_iter(ids.iter().map(String::as_str)), &[]);
    }
    world.sql("UPDATE product SET price = 7 WHERE id = 1");
    eventually("a row", || equal(asker.get("page", "1")?.is_some_and(|row| row.contains(r#""price":7"#)), true));
    assert!(are_right(&world)[0] < 2500);
}

#[test]
fn ids_and_identities_of_several_columns_find_the_rows_beneath() {
    let schema = r#"
        CREATE TABLE cart (shop text, number int, PRIMARY KEY (shop, number));
        CREATE TABLE entry (till text, position int, shop text, number int, cents int, PRIMARY KEY (till, position));
        INSERT INTO cart VALUES ('north', 1), ('north', 2), ('south', 1);
        INSERT INTO entry VALUES ('a:"b\', 1, 'north', 1, 1), ('NULL', 2, 'north', 1, 2), ('', 1, 'south', 1, 4);
        INSERT INTO entry SELECT 'many', n, 'north', 2, 1 FROM generate_series(1, 1001) n;"#;
    let query =
        "SELECT c.*, (SELECT sum(cents) FROM entry e WHERE e.shop = c.shop AND e.number = c.number) FROM cart c";
    let (world, carts) = (World::new(), Oracle::new("carts", query).keyed_by(&["shop", "number"]));
    let _daemon = world.mirror(schema, &[]);
    world.register_oracle("cart", &carts, &[ON_DEMAND]);
    world.cli(&["wait"]).succeeds("");
    Asker::new(&world).fetch("carts", &["north:1", "north:2", "south:1"], &[]).unwrap();
    for gone in ["till LIKE 'a%'", "till = 'NULL'", "till = ''", "position = 1001"] {
        world.sql(&format!("DELETE FROM entry WHERE {gone}"));
        world.cli(&["wait"]).succeeds("");
        assert_eq!(carts.compare_present(&world), Ok(vec![]), "{gone}");
    }
    assert_eq!(world.redis.keys("walcache:links"), Vec::<String>::new());
}

#[test]
fn a_type_that_was_just_renamed_does_not_make_its_ids_invalid() {
    let world = World::new();
    let schema =
        "CREATE TYPE size AS ENUM ('s', 'm'); CREATE TABLE box (id size PRIMARY KEY); INSERT INTO box VALUES ('s')";
    let _daemon = world.mirror(schema, &[]);
    world.register_with("box", &[ON_DEMAND]);
    let asker = Asker::new(&world);
    for round in 0..3 {
        world.cli(&["wait"]).succeeds("");
        world.sql(["ALTER TYPE size RENAME TO other", "ALTER TYPE other RENAME TO size"][round % 2]);
        assert_ne!(asker.get("box", "s"), Ok(None));
    }
}

#[test]
fn other_spellings_of_present_ids_are_no_duplicates_to_the_audit() {
    let world = World::new().with("WALCACHE_AUDIT_INTERVAL", "1s");
    let schema = "CREATE TABLE rate (id numeric PRIMARY KEY); INSERT INTO rate SELECT generate_series(1, 1000)";
    let _daemon = world.mirror(schema, &[]);
    world.register_with("rate", &[ON_DEMAND]);
    world.cli(&["wait"]).succeeds("");
    for end in ["", ".0", ".00"] {
        let ids = Vec::from_iter((1..=1000).map(|id| format!("{id}{end}")));
        Asker::new(&world).fetch("rate", &Vec::from_iter(ids.iter().map(String::as_str)), &[]).unwrap();
    }
    world.has_synced("rate", world.full_syncs("rate") + 2);
    assert_eq!(world.listings("rate").values().filter(|answer| **answer == '+').count(), 1000);
}

#[test]
fn an_id_with_very_many_rows_beneath_it_costs_no_scan_of_them_and_leaves_the_others_exact() {
    let world = counting_world();
    let schema = "CREATE TABLE post (id int PRIMARY KEY); INSERT INTO post VALUES (1), (2), (3);
        CREATE TABLE reply (id int PRIMARY KEY, post int); CREATE INDEX ON reply (post, id);
        INSERT INTO reply SELECT n, 1 FROM generate_series(1, 200000) n;
        INSERT INTO reply SELECT -n, n FROM generate_series(2, 50000) n; ANALYZE";
    let _daemon = world.mirror(schema, &[]);
    let latest = Oracle::new("latest", "SELECT id, (SELECT max(id) FROM reply WHERE post = post.id) FROM post");
    world.register_oracle("post", &latest, &[ON_DEMAND]);
    world.cli(&["wait"]).succeeds("");
    world.sql("SELECT pg_stat_statements_reset()");
    Asker::new(&world).fetch("latest", &["1", "2"], &[]).unwrap();
    world.postgres.confirms(
        "SELECT sum(shared_blks_hit + shared_blks_read) < 300 FROM pg_stat_statements WHERE query ~ 'beneath'",
    );
    for gone in [-2, 200_000] {
        world.sql(&format!("DELETE FROM reply WHERE id = {gone}"));
        world.cli(&["wait"]).succeeds("");
        assert_eq!(latest.compare_present(&world), Ok(vec!["3".to_owned()]));
    }
}
