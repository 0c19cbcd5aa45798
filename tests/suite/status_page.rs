//! The status page, in headless Chromium.

use crate::fixtures::{LIBRARY, MACHINE, SHELVES_WITH_BOOKS};
use crate::support::{Process, Signal, World, optional_tool, scratch_dir};

const HOSTILE: &str = "<img src=x onerror=alert(1)></script>";
const AS_TEXT: &str = "&lt;img src=x onerror=alert(1)&gt;&lt;/script&gt;";

#[test]
fn it_shows_each_cache_and_keeps_names_and_errors_as_text() {
    let (world, http) = World::serving();
    let tags = format!(
        "CREATE TABLE tag (id int PRIMARY KEY, name text); INSERT INTO tag VALUES (1, '{HOSTILE}'), (2, '{HOSTILE}');"
    );
    let _daemon = world.mirror(&[LIBRARY, MACHINE, &tags].concat(), &[]);
    world.settles(&world.cache("shelf", HOSTILE, SHELVES_WITH_BOOKS));
    world.register_query("tag", "tags", "SELECT name AS id FROM tag");
    world.register_query("shelf", "broken", &format!("SELECT \"{HOSTILE}\" FROM shelf"));
    world.register_query("shelf", "unbound", "SELECT * FROM shelf WHERE id = $1");
    for (cache, state) in [("tags", "live"), ("broken", "error"), ("unbound", "error")] {
        world.reaches(cache, state);
    }
    let _writer = world.postgres.begin("UPDATE machine SET name = 'saw'");
    world.register("machine");
    world.reaches("machine", "syncing");
    let head = http.get("/").is(200, "<title>").head;
    assert!(head.contains("content-security-policy: default-src 'none'") && !head.contains("unsafe"), "{head}");

    let Some(mut chromium) = optional_tool("chromium") else { return };
    let profile = scratch_dir();
    // Its sandbox does not start as root. It loads nothing but our page, and can resolve no name.
    chromium.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--no-proxy-server",
        "--disable-background-networking",
    ]);
    chromium.args(["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--enable-logging=stderr"]);
    chromium.arg(format!("--user-data-dir={}", profile.path().display()));
    chromium.args(["--virtual-time-budget=2500", "--dump-dom", &format!("http://{}/", http.address())]);
    let mut browser = Process::spawn(&mut chromium, Signal::SIGKILL);
    assert!(browser.wait().success());
    // An exception, or anything that the policy blocks, is logged there.
    assert!(!browser.log().contains("CONSOLE"));
    let dom = browser.stdout();
    let shown = &dom[dom.find("<body").unwrap()..dom.find("<script>").unwrap()];
    for expected in [
        "2 caches in error",
        &format!(
            "{AS_TEXT}</th><td><span class=\"pill live\">live</span></td><td>reread</td><td class=\"soft\">book, shelf<"
        ),
        &format!("column \"{AS_TEXT}\" does not exist"),
        "<b>Fix: </b>write the value in its place",
        &format!("<code>{AS_TEXT}</code>: the query returns this id more than once"),
        "First fill: ",
        // Any rate: the states that walcache writes to the registry come back as rows while the page polls.
        "/s</div>",
        "<polyline points=\"9",
    ] {
        assert!(shown.contains(expected), "no {expected:?} in {shown}");
    }
    assert!(!shown.contains("<img") && !shown.contains("NaN"), "{shown}");
}
