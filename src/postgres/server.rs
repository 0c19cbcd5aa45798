//! Which release a server runs, and whether walcache can work with it.

use std::fmt;

use super::provider::Provider;
use super::{Connection, Target, promptly};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Version {
    pub major: u16,
    minor: u16,
}

impl Version {
    /// Reads `server_version`, which a server reports at login.
    pub(super) fn parse(reported: &str) -> Option<Self> {
        let mut numbers = reported.split(|c: char| !c.is_ascii_digit() && c != '.').next()?.split('.');
        Some(Self { major: numbers.next()?.parse().ok()?, minor: numbers.next().map_or(Ok(0), str::parse).ok()? })
    }

    /// As `server_version_num`.
    pub(super) fn number(self) -> i32 {
        i32::from(self.major) * 10_000 + i32::from(self.minor)
    }

    /// Its branch's release of May 2025, if it is older. Until then, a transaction that was writing to a table while
    /// that got published left the walsender believing that it is not, for good.
    pub(super) fn mended_in(self) -> Option<Self> {
        let (major, minor) =
            [(14, 18), (15, 13), (16, 9), (17, 5)].into_iter().find(|mended| mended.0 == self.major)?;
        (self.minor < minor).then_some(Self { major, minor })
    }

    /// The function that writes markers, as `GRANT` names it.
    pub(super) fn marker_function(self) -> &'static str {
        match self.major {
            17.. => "pg_logical_emit_message(boolean, text, text, boolean)",
            _ => "pg_logical_emit_message(boolean, text, text)",
        }
    }

    pub(super) fn grant_markers(self, target: &Target) -> String {
        format!("GRANT EXECUTE ON FUNCTION {} TO {};", self.marker_function(), target.role())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// What stands between this server and logical replication, each with its fix.
pub(super) async fn problems(connection: &Connection, target: &Target) -> Result<Vec<Error>> {
    let row = promptly(connection.query_typed_one("SELECT current_setting('wal_level'), pg_is_in_recovery()", &[]));
    let (row, mut problems) = (row.await?, Vec::new());
    let wal_level: &str = row.try_get(0)?;
    if wal_level != "logical" {
        let fix = Provider::of(connection).await?.enable_logical();
        problems.push(Error::session(format_args!("wal_level is {wal_level}, and must be logical")).fix(fix));
    }
    if row.try_get(1)? {
        problems.push(Error::session(format_args!("{target} is a standby")).fix("point DATABASE_URL at the primary"));
    }
    Ok(problems)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_builds_report_them() {
        let number = |reported| Version::parse(reported).map(Version::number);
        let numbers = ["15.18 (Debian 15.18-0+deb12u1)", "17.5", "18beta1", "19devel", "new"].map(number);
        assert_eq!(numbers, [Some(150_018), Some(170_005), Some(180_000), Some(190_000), None]);
    }

    #[test]
    fn only_releases_before_may_2025_need_mending() {
        let mended = |reported| Version::parse(reported)?.mended_in().map(Version::number);
        assert_eq!(["14.17", "14.18", "17.4", "18.0"].map(mended), [Some(140_018), None, Some(170_005), None]);
    }
}
