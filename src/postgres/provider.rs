//! Managed services, where `ALTER SYSTEM` is not allowed and each has a way of its own.

use postgres_protocol::escape::escape_identifier;
use tokio_postgres::Client;

use super::promptly;
use crate::error::Result;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Provider {
    #[default]
    SelfHosted,
    Amazon,
    CloudSql,
    Azure,
    Supabase,
    Neon,
}

/// Each is known by a role that it creates, which holds behind any host name, proxy or tunnel.
const SIGNS: [(&str, Provider, &str); 5] = [
    ("rds_superuser", Provider::Amazon, "Amazon RDS or Aurora"),
    ("cloudsqlsuperuser", Provider::CloudSql, "Cloud SQL"),
    ("azure_pg_admin", Provider::Azure, "Azure"),
    ("neon_superuser", Provider::Neon, "Neon"),
    ("supabase_admin", Provider::Supabase, "Supabase"),
];

impl Provider {
    pub async fn of(client: &Client) -> Result<Self> {
        for (role, provider, _) in SIGNS {
            let sql = format!("SELECT to_regrole('{role}') IS NOT NULL");
            if promptly(client.query_typed_one(&sql, &[])).await?.try_get(0)? {
                return Ok(provider);
            }
        }
        Ok(Self::SelfHosted)
    }

    pub fn name(self) -> Option<&'static str> {
        SIGNS.iter().find(|sign| sign.1 == self).map(|sign| sign.2)
    }

    /// How to get `wal_level = logical`.
    pub fn enable_logical(self) -> String {
        match self {
            Self::Amazon => self.set_and_restart("rds.logical_replication", "1"),
            Self::CloudSql => self.set_and_restart("cloudsql.logical_decoding", "on"),
            Self::Neon => "enable logical replication in the project's settings in the Neon Console, which restarts \
                           its computes and cannot be undone"
                .into(),
            _ => self.set_and_restart("wal_level", "logical"),
        }
    }

    pub fn grant_replication(self, role: &str) -> String {
        let role = escape_identifier(role);
        match self {
            Self::SelfHosted => format!("ALTER ROLE {role} REPLICATION;"),
            Self::Amazon => format!("as a member of rds_superuser, run GRANT rds_replication TO {role};"),
            Self::CloudSql => format!("as a member of cloudsqlsuperuser, run ALTER ROLE {role} REPLICATION;"),
            Self::Azure => format!("as the server's admin user, run ALTER ROLE {role} REPLICATION;"),
            Self::Supabase => format!("as postgres, run ALTER ROLE {role} REPLICATION;"),
            Self::Neon => format!("use a role made in the Neon Console, or as one run ALTER ROLE {role} REPLICATION;"),
        }
    }

    /// How to change a setting that needs no restart.
    pub fn set(self, name: &str, value: &str) -> String {
        let reload = if self == Self::SelfHosted { " SELECT pg_reload_conf();" } else { "" };
        self.change(name, value) + reload
    }

    pub fn set_and_restart(self, name: &str, value: &str) -> String {
        format!("{}; then restart Postgres", self.change(name, value).trim_end_matches(';'))
    }

    fn change(self, name: &str, value: &str) -> String {
        match self {
            Self::SelfHosted => format!("ALTER SYSTEM SET {name} = {value};"),
            Self::Amazon => {
                format!("set {name} to {value} in a custom parameter group of the instance (on Aurora, of the cluster)")
            }
            Self::CloudSql => format!("edit the instance and set the flag {name} to {value}"),
            Self::Azure => format!("set {name} to {value} under Server parameters in the Azure portal"),
            Self::Supabase => format!("set {name} to {value} with the Supabase CLI"),
            Self::Neon => format!("ask Neon to set {name} to {value}"),
        }
    }
}
