//! Results, which go to stdout.

use std::io::Write;

use comfy_table::{Table, presets};

/// Prints a result. A reader that has gone, as `head` does, is no error.
pub(super) fn say(text: impl std::fmt::Display) {
    _ = writeln!(std::io::stdout(), "{text}");
}

pub(super) fn say_json(value: &impl serde::Serialize) {
    say(serde_json::to_string(value).unwrap_or_default());
}

/// How many `ids` there are of some kind, and the first few.
pub(super) fn listing(kind: &str, ids: &[String]) -> String {
    let shown: Vec<_> = ids.iter().take(20).map(|id| id.escape_debug().to_string()).collect();
    format!("{} {kind}: {}{}", ids.len(), shown.join(", "), if ids.len() > shown.len() { ", ..." } else { "" })
}

/// Prints columns that line up, with no rules between them.
pub(super) fn say_table<const COLUMNS: usize>(
    header: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    say(table.trim_fmt());
}
