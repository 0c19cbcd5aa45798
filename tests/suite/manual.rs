//! The manual lists all that the product has, and its links lead somewhere. `metrics.rs` does that for the metrics.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::fixtures::{MACHINE, machine};
use crate::support::{Walcache, World};

fn path(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(file)
}

fn read(file: &str) -> String {
    fs::read_to_string(path(file)).unwrap()
}

fn words(text: &str, is_wanted: impl Fn(&str) -> bool) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
    words.filter(|word| is_wanted(word)).map(String::from).collect()
}

/// What stands as code in the first column of the tables under `heading`, in order.
fn listed(file: &str, heading: &str) -> Vec<String> {
    let page = read(file);
    let lines = page.lines().skip_while(|line| *line != heading).skip(1).take_while(|line| !line.starts_with('#'));
    let cells = lines.filter_map(|line| line.strip_prefix('|')?.split('|').next());
    cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).map(String::from).collect()
}

#[track_caller]
fn assert_same(mut documented: Vec<String>, actual: impl IntoIterator<Item = String>) {
    let mut actual = Vec::from_iter(actual);
    documented.sort();
    actual.sort();
    assert_eq!(documented, actual);
}

#[test]
fn it_has_every_command_flag_and_variable_and_no_other() {
    let page = read("docs/commands.md");
    let help = |command: &[&str]| Walcache::new("", "").cli(&[command, &["--help"]].concat()).succeeds("").stdout;
    let mut helps = help(&[]);
    let commands = helps.split_once("Commands:\n").unwrap().1.lines().take_while(|line| !line.is_empty());
    let commands = commands.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let commands: BTreeSet<_> = commands.filter(|name| !["", "help"].contains(name)).map(String::from).collect();
    let headings = page.lines().filter_map(|line| line.strip_prefix("## `")?.split([' ', '`']).next());
    assert_same(headings.map(String::from).collect(), commands.iter().cloned());

    helps.extend(commands.iter().map(|command| help(&[command])));
    let is_flag = |word: &str| word.strip_prefix("--").is_some_and(|name| name.starts_with(char::is_alphabetic));
    let is_setting = |word: &str| (is_flag(word) && word != "--version") || word.starts_with("WALCACHE_");
    assert_eq!(words(&page, is_setting), words(&helps, is_setting));
}

#[test]
fn it_has_every_registry_column_status_field_and_path_once() {
    let (world, http) = World::serving();
    let _daemon = world.mirror(MACHINE, &[machine()]);

    let columns = "SELECT column_name FROM information_schema.columns WHERE table_name = 'kv_cache_table'";
    assert_same(
        [listed("docs/queries.md", "## Columns"), listed("docs/read-models.md", "# Read models")].concat(),
        world.postgres.rows(columns).into_iter().flatten().flatten(),
    );

    let fields = |object: &Value| -> Vec<String> {
        let names = |(name, value): (&String, &Value)| match value.as_object() {
            Some(inner) => inner.keys().map(|inner| format!("{name}.{inner}")).collect(),
            None => vec![name.clone()],
        };
        object.as_object().unwrap().iter().flat_map(names).collect()
    };
    let status = world.walcache.status();
    assert_same(listed("docs/monitoring.md", "## Status"), [fields(&status), fields(&status["caches"][0])].concat());

    let refusal = http.get("/nothing").is(404, "").json();
    let paths = refusal["error"].as_str().unwrap().split([' ', ',']).filter(|word| word.starts_with('/'));
    assert_same(listed("docs/monitoring.md", "## Endpoints"), paths.map(String::from));
}

/// As GitHub makes it of a heading.
fn anchor(heading: &str) -> String {
    let kept = heading.trim_start_matches('#').trim().chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_the_readme_has_every_page() {
    let files = fs::read_dir(path("docs")).unwrap().map(|file| format!("docs/{}", file.unwrap().file_name().display()));
    let (pages, readme) = (Vec::from_iter(files.filter(|file| file.ends_with(".md"))), read("README.md"));
    let mut faults = Vec::from_iter(
        pages.iter().filter(|page| !readme.contains(&format!("]({page})"))).map(|page| format!("{page} is not listed")),
    );
    for page in pages.iter().map(String::as_str).chain(["README.md"]) {
        let text = read(page);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path(page) } else { path(page).parent().unwrap().join(file) };
            let is_wanted = |line: &str| line.starts_with('#') && anchor(line) == heading;
            if !(target.exists() && (heading.is_empty() || fs::read_to_string(target).unwrap().lines().any(is_wanted)))
            {
                faults.push(format!("{page} links to {link}"));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
