//! Timestamps, which Postgres prints as `2026-01-02 03:04:05.678901+00 BC`: the last three parts are optional.

use std::io::Write;

use super::string::{first_to_escape, write_string};

struct Parts<'a> {
    date: &'a [u8],
    /// With its fraction of a second.
    time: &'a [u8],
    in_utc: bool,
    before_christ: bool,
}

/// `None` for the infinities, which are plain strings.
fn split(text: &[u8]) -> Option<Parts<'_>> {
    if first_to_escape(text).is_some() {
        return None;
    }
    let without_era = text.strip_suffix(b" BC");
    let text = without_era.unwrap_or(text);
    let without_zone = text.strip_suffix(b"+00");
    let text = without_zone.unwrap_or(text);
    let space = text.iter().position(|&byte| byte == b' ')?;
    let (date, time) = (&text[..space], &text[space + 1..]);
    Some(Parts { date, time, in_utc: without_zone.is_some(), before_christ: without_era.is_some() })
}

pub(super) fn write(text: &[u8], out: &mut Vec<u8>) {
    let Some(parts) = split(text) else { return write_string(text, out) };
    out.push(b'"');
    out.extend_from_slice(parts.date);
    out.push(b'T');
    out.extend_from_slice(parts.time);
    if parts.in_utc {
        out.extend_from_slice(b"+00:00");
    }
    if parts.before_christ {
        out.extend_from_slice(b" BC");
    }
    out.push(b'"');
}

/// Writes what JavaScript's `Date.prototype.toISOString` gives.
pub(super) fn write_for_node(text: &[u8], out: &mut Vec<u8>) {
    let Some(parts) = split(text).filter(|parts| parts.in_utc) else { return write(text, out) };
    out.push(b'"');
    match expanded_year(&parts) {
        None => out.extend_from_slice(parts.date),
        Some((year, month_and_day)) => {
            // Writing to a `Vec` cannot fail.
            let _ = if year == 0 { write!(out, "0000") } else { write!(out, "{year:+07}") };
            out.extend_from_slice(month_and_day);
        }
    }
    out.push(b'T');
    let mut time = *b"00:00:00.000";
    let known = parts.time.len().min(time.len());
    time[..known].copy_from_slice(&parts.time[..known]);
    out.extend_from_slice(&time);
    out.extend_from_slice(b"Z\"");
}

/// For a year outside 1 to 9999: its number with 1 BC as zero, and the rest of the date.
fn expanded_year<'a>(parts: &Parts<'a>) -> Option<(i64, &'a [u8])> {
    let (digits, month_and_day) = parts.date.split_last_chunk::<{ "-01-02".len() }>()?;
    if digits.len() == 4 && !parts.before_christ {
        return None;
    }
    let year = i64::from(str::from_utf8(digits).ok()?.parse::<u32>().ok()?);
    Some((if parts.before_christ { 1 - year } else { year }, month_and_day))
}
