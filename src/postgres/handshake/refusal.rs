//! Why a connection failed, and what the user can do about it.

use std::fmt::Display;

use postgres_protocol::escape::escape_identifier;

use crate::Error;
use crate::error::Scope;
use crate::postgres::provider::Provider;
use crate::postgres::target::Target;

const BYPASS_POOLER: &str = "point the database URL at Postgres itself: a connection pooler such as PgBouncer carries \
                             neither walcache's session settings nor its replication stream (on Supabase and \
                             Neon, use the direct connection string)";

pub(super) fn unreachable(cause: impl Display) -> Error {
    Error::session(cause).fix("check that Postgres is running, and the host and port in the database URL")
}

pub(super) fn setting_ignored(name: &str) -> Error {
    Error::session(format_args!("the server ignored the start-up setting {name}")).fix(BYPASS_POOLER)
}

/// A pooler that is told to ignore `replication` lends an ordinary session, which knows no replication command.
pub(in crate::postgres) fn not_a_walsender(error: Error) -> Error {
    if error.is("42601") {
        error.context("the server gave no replication connection").fix(BYPASS_POOLER)
    } else {
        error
    }
}

fn replication_fix(error: &Error, target: &Target, provider: Provider) -> Option<String> {
    let says = |words| error.to_string().contains(words);
    if says("max_wal_senders") {
        return Some(provider.set_and_restart("max_wal_senders", "20"));
    }
    let lacks_privilege = error.is("42501") && ["walsender", "WAL sender", "replication role"].into_iter().any(says);
    lacks_privilege.then(|| provider.grant_replication(target.user()))
}

/// Adds the fix to a refused replication connection. It depends on who hosts the server, which an ordinary one tells.
pub(in crate::postgres) async fn explain_replication(error: Error, target: &Target) -> Error {
    let Some(usual) = replication_fix(&error, target, Provider::default()) else { return error };
    let provider = async { Provider::of(&*target.connect("walcache", &[]).await?).await }.await;
    let fix = provider.ok().and_then(|provider| replication_fix(&error, target, provider));
    error.fix(fix.unwrap_or(usual))
}

/// Adds the fix to a failed login. Only a server that is starting or full is worth simply asking again.
pub(super) fn explain(mut error: Error, target: &Target) -> Error {
    let (role, database) = (escape_identifier(target.user()), escape_identifier(target.database()));
    let text = error.to_string();
    let says = |words| text.contains(words);
    if error.scope != Scope::Busy || says("max_wal_senders") {
        error.scope = Scope::Session;
    }
    let fix = match error.code.as_deref().unwrap_or_default() {
        _ if says("unsupported startup parameter") => BYPASS_POOLER.to_owned(),
        _ if replication_fix(&error, target, Provider::default()).is_some() => return error,
        "53300" => "close other connections, or raise max_connections or the role's CONNECTION LIMIT".to_owned(),
        "28P01" => "correct the user and password in the database URL, or PGPASSWORD".to_owned(),
        "3D000" => format!("correct the name in the database URL, or run CREATE DATABASE {database}"),
        "28000" if says("pg_hba.conf") => format!(
            "put the line `host {database} {role} <this machine's address>/32 scram-sha-256` (`local`, with no \
             address, for a socket) early in pg_hba.conf and run SELECT pg_reload_conf(); or, if only `hostssl` \
             lines are meant to match, use sslmode=require"
        ),
        "28000" if says("certificate") => {
            format!("add sslcert and sslkey to the database URL, for a certificate issued to {role}")
        }
        "28000" if says("not permitted to log in") => format!("ALTER ROLE {role} LOGIN"),
        "28000" => "correct the user in the database URL, or its method in pg_hba.conf".to_owned(),
        "42501" if says("CONNECT") => format!("GRANT CONNECT ON DATABASE {database} TO {role}"),
        "42501" | "42601" | "42704" | "22023" => "correct `options` in the database URL, or PGOPTIONS".to_owned(),
        "" if says("password missing") => "put the password in the database URL, PGPASSWORD or ~/.pgpass".to_owned(),
        "" if says("channel binding") => {
            "use TLS and scram-sha-256 in pg_hba.conf, or drop channel_binding=require".to_owned()
        }
        "" if says("unsupported") => format!("let {role} in by scram-sha-256 or cert in pg_hba.conf"),
        "" if says("alert") => "give sslcert a certificate from a CA in the server's ssl_ca_file".to_owned(),
        "" => return unreachable(error),
        _ => return error,
    };
    error.fix(fix)
}
