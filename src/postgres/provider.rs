//! Who runs the server, which decides how its settings are changed and its privileges granted.

use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::promptly;
use crate::error::Result;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Provider {
    #[default]
    SelfHosted,
    /// Some tool owns the configuration, and has turned `ALTER SYSTEM` off.
    Tooled,
    Amazon,
    CloudSql,
    Azure,
    Supabase,
    Neon,
}

/// Each service is known by a role that it creates, which holds behind any host name, proxy or tunnel.
const SERVICES: [(&str, Provider, &str); 5] = [
    ("rds_superuser", Provider::Amazon, "Amazon RDS or Aurora"),
    ("cloudsqlsuperuser", Provider::CloudSql, "Cloud SQL"),
    ("azure_pg_admin", Provider::Azure, "Azure"),
    ("neon_superuser", Provider::Neon, "Neon"),
    ("supabase_admin", Provider::Supabase, "Supabase"),
];

impl Provider {
    pub async fn of(client: &Client) -> Result<Self> {
        let sql = "SELECT ARRAY(SELECT rolname::text FROM pg_roles WHERE rolname = ANY($1)),
                          current_setting('allow_alter_system', true) IS DISTINCT FROM 'off'";
        let signs = SERVICES.map(|service| service.0).to_vec();
        let row = promptly(client.query_typed_one(sql, &[(&signs, Type::TEXT_ARRAY)])).await?;
        let roles: Vec<&str> = row.try_get(0)?;
        let otherwise = if row.try_get(1)? { Self::SelfHosted } else { Self::Tooled };
        Ok(SERVICES.iter().find(|service| roles.contains(&service.0)).map_or(otherwise, |service| service.1))
    }

    pub fn name(self) -> Option<&'static str> {
        SERVICES.iter().find(|service| service.1 == self).map(|service| service.2)
    }

    /// How to get `wal_level = logical`.
    pub fn enable_logical(self) -> String {
        match self {
            Self::Amazon => self.set_and_restart("rds.logical_replication", "1"),
            Self::CloudSql => self.set_and_restart("cloudsql.logical_decoding", "on"),
            Self::Supabase => "ask Supabase's support, as its projects normally have it".into(),
            Self::Neon => "enable logical replication in the project's settings in the Neon Console, which restarts \
                           its computes and cannot be undone"
                .into(),
            _ => self.set_and_restart("wal_level", "logical"),
        }
    }

    /// `role` is as SQL names it.
    pub fn grant_replication(self, role: &str) -> String {
        let alter = format!("ALTER ROLE {role} REPLICATION;");
        match self {
            Self::SelfHosted | Self::Tooled => alter,
            Self::Amazon => format!("as a member of rds_superuser, run GRANT rds_replication TO {role};"),
            Self::CloudSql => format!("as a member of cloudsqlsuperuser, run {alter}"),
            Self::Azure => format!("as the server's admin user, run {alter}"),
            Self::Supabase => format!("connect as postgres; or, from Postgres 17 on, as postgres run {alter}"),
            Self::Neon => "use a role made in the Neon Console, CLI or API; one made in SQL cannot replicate".into(),
        }
    }

    /// How to keep a slot that nobody reads from filling the disk.
    pub fn limit_slots(self, megabytes: u64) -> String {
        let change = self.set("max_slot_wal_keep_size", &megabytes.to_string());
        match self {
            Self::SelfHosted => change + " SELECT pg_reload_conf();",
            Self::Tooled | Self::Amazon | Self::Supabase => change,
            // On Azure it is read-only, and the others are not known to offer it.
            Self::Azure | Self::CloudSql | Self::Neon => {
                "set an alert on the server's storage, and run `walcache slot drop` when you stop for good".into()
            }
        }
    }

    pub fn set_and_restart(self, name: &str, value: &str) -> String {
        match self {
            // The service does the restart.
            Self::Supabase | Self::Neon => self.set(name, value),
            _ => format!("{}; then restart Postgres", self.set(name, value).trim_end_matches(';')),
        }
    }

    fn set(self, name: &str, value: &str) -> String {
        match self {
            Self::SelfHosted => format!("ALTER SYSTEM SET {name} = {value};"),
            Self::Tooled => format!("set {name} to {value} in the tool that manages the server's configuration"),
            Self::Amazon => {
                format!("set {name} to {value} in a custom parameter group of the instance (on Aurora, of the cluster)")
            }
            Self::CloudSql => format!("edit the instance and set the flag {name} to {value}"),
            Self::Azure => format!("set {name} to {value} under Server parameters in the Azure portal"),
            Self::Supabase => format!("set {name} to {value} with `supabase postgres-config update`"),
            Self::Neon => format!("ask Neon's support to set {name} to {value}"),
        }
    }
}
