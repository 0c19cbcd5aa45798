//! Where Postgres is and how to log in: one parsed form that feeds both ordinary and replication connections.

mod conninfo;

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use tokio_postgres::config::ChannelBinding;

use super::tls::{SslMode, Tls};
use crate::{Error, Result};

/// Each parameter that has an effect, and the variable that stands in for it.
const PARAMETERS: &[(&str, Option<&str>)] = &[
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("port", Some("PGPORT")),
    ("dbname", Some("PGDATABASE")),
    ("user", Some("PGUSER")),
    ("password", Some("PGPASSWORD")),
    ("passfile", Some("PGPASSFILE")),
    ("options", Some("PGOPTIONS")),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("sslmode", Some("PGSSLMODE")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslkey", Some("PGSSLKEY")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("target_session_attrs", None),
];

/// Parameters that a URL shared with an application may hold, and that walcache decides for itself.
const OVERRIDDEN: &[&str] = &[
    "application_name",
    "fallback_application_name",
    "client_encoding",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
];

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A database and the way in. Neither `Debug` nor `Display` shows the password.
#[derive(Clone)]
pub struct Target {
    pub(super) hosts: Vec<Host>,
    database: String,
    user: String,
    password: Option<String>,
    passfile: Option<PathBuf>,
    pub(super) options: String,
    /// For each address that is tried.
    pub(super) connect_timeout: Duration,
    pub(super) tls: Tls,
    pub(super) channel_binding: ChannelBinding,
}

/// One of the servers to try.
#[derive(Clone)]
pub(super) struct Host {
    /// A host name, an IP address or the directory of a Unix socket.
    pub name: String,
    /// Spares the look-up of `name`.
    pub address: Option<IpAddr>,
    pub port: u16,
}

/// What libpq takes from the machine when neither the URL nor a variable says.
struct Defaults {
    user: Option<String>,
    home: Option<PathBuf>,
    socket_directory: &'static str,
}

impl Target {
    /// Reads a libpq URL or `key=value` list, which may be empty. The `PG*` variables fill what it omits.
    pub fn parse(url: &str) -> Result<Self> {
        let packaged = "/var/run/postgresql";
        let defaults = Defaults {
            user: whoami::username().ok(),
            home: std::env::home_dir(),
            socket_directory: if Path::new(packaged).is_dir() { packaged } else { "/tmp" },
        };
        Self::resolve(url, |name| std::env::var(name).ok(), defaults)
            .map_err(|error| error.context("the database URL is not valid"))
    }

    fn resolve(url: &str, variable: impl Fn(&str) -> Option<String>, defaults: Defaults) -> Result<Self> {
        let given = Given::gather(url, variable)?;
        given.choice("gssencmode", &[("disable", ()), ("prefer", ())])?;
        given.choice("target_session_attrs", &[("any", ()), ("primary", ()), ("read-write", ())])?;

        let user = (given.text("user").map(str::to_owned).or(defaults.user))
            .ok_or_else(|| Error::session("it names no user").fix("write it as postgres://user@host/database"))?;
        let timeout = given.text("connect_timeout").map(|text| parsed::<u32>(text, "connect_timeout", "whole seconds"));
        let bindings = [
            ("disable", ChannelBinding::Disable),
            ("prefer", ChannelBinding::Prefer),
            ("require", ChannelBinding::Require),
        ];
        Ok(Self {
            hosts: given.hosts(defaults.socket_directory)?,
            database: given.text("dbname").unwrap_or(&user).to_owned(),
            user,
            password: given.text("password").map(str::to_owned),
            passfile: given.path("passfile").or_else(|| Some(defaults.home.as_ref()?.join(".pgpass"))),
            options: given.text("options").unwrap_or_default().to_owned(),
            // To libpq zero means for ever, but every wait of ours has an end.
            connect_timeout: (timeout.transpose()?.filter(|&seconds| seconds > 0))
                .map_or(DEFAULT_CONNECT_TIMEOUT, |seconds| Duration::from_secs(seconds.into())),
            tls: given.tls(defaults.home.as_deref())?,
            channel_binding: given.choice("channel_binding", &bindings)?.unwrap_or(ChannelBinding::Prefer),
        })
    }

    /// The name of the database.
    pub fn database(&self) -> &str {
        &self.database
    }

    /// The role that logs in.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// The password for `host`. The password file is read each time, so that it can be rotated.
    pub(super) fn password(&self, host: &Host) -> Option<String> {
        self.password.clone().or_else(|| {
            let path = self.passfile.as_ref()?;
            if path.metadata().ok().filter(std::fs::Metadata::is_file)?.permissions().mode() & 0o077 != 0 {
                tracing::warn!("ignoring {0}, which others can read. Fix: chmod 600 {0}", path.display());
                return None;
            }
            let file = std::fs::read_to_string(path).ok()?;
            let find =
                |name| conninfo::stored_password(&file, [name, &host.port.to_string(), &self.database, &self.user]);
            find(&host.name).or_else(|| host.socket().and_then(|_| find("localhost")))
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(Host::to_string).collect();
        write!(f, "{}@{}/{}", self.user, hosts.join(","), self.database)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Target({self})")
    }
}

impl Host {
    /// The path of its Unix socket, if it is one.
    pub fn socket(&self) -> Option<PathBuf> {
        (self.address.is_none() && self.name.starts_with('/'))
            .then(|| Path::new(&self.name).join(format!(".s.PGSQL.{}", self.port)))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, port, .. } = self;
        if name.contains(':') { write!(f, "[{name}]:{port}") } else { write!(f, "{name}:{port}") }
    }
}

/// The parameters as text. No error repeats a value, which could be a stray part of the password.
struct Given(HashMap<String, String>);

impl Given {
    fn gather(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut given: HashMap<_, _> =
            PARAMETERS.iter().filter_map(|&(key, name)| Some((key.to_owned(), variable(name?)?))).collect();
        let mut follows_password = false;
        for (key, value) in conninfo::parameters(url.trim())? {
            let (key, value) = match key.trim().to_ascii_lowercase() {
                // libpq accepts this from URLs written for JDBC.
                key if key == "ssl" && value == "true" => ("sslmode".to_owned(), "require".to_owned()),
                key => (key, value),
            };
            let known = || PARAMETERS.iter().map(|&(known, _)| known);
            if !known().chain(OVERRIDDEN.iter().copied()).any(|known| known == key) {
                let hidden = follows_password || value.contains('@');
                let name = if hidden { "a parameter".to_owned() } else { format!("the parameter `{key}`") };
                return Err(Error::session(format_args!("{name} is not known"))
                    .fix(format_args!("remove it; walcache reads {}", known().collect::<Vec<_>>().join(", "))));
            }
            follows_password = key == "password";
            given.insert(key, value);
        }
        Ok(Self(given))
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        self.text(key).map(PathBuf::from)
    }

    fn list(&self, key: &str) -> Vec<&str> {
        self.text(key).map_or_else(Vec::new, |text| text.split(',').map(str::trim).collect())
    }

    fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(text) = self.text(key) else { return Ok(None) };
        match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
            Some(&(_, choice)) => Ok(Some(choice)),
            None => {
                let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
                Err(Error::session(format_args!("{key} has a value that walcache does not support"))
                    .fix(format_args!("use one of {}", names.join(", "))))
            }
        }
    }

    fn hosts(&self, socket_directory: &str) -> Result<Vec<Host>> {
        let (names, addresses, mut ports) = (self.list("host"), self.list("hostaddr"), self.list("port"));
        let count = names.len().max(addresses.len()).max(1);
        if let [shared] = ports[..] {
            ports = vec![shared; count];
        }
        if [&names, &addresses, &ports].iter().any(|list| !list.is_empty() && list.len() != count) {
            return Err(Error::session("its lists of hosts, addresses and ports differ in length")
                .fix("give one port for all hosts, or one for each"));
        }
        let host = |index: usize| {
            let [name, address, port] =
                [&names, &addresses, &ports].map(|list| list.get(index).copied().filter(|item| !item.is_empty()));
            Ok(Host {
                name: name.or(address).unwrap_or(socket_directory).to_owned(),
                address: address.map(|text| parsed(text, "hostaddr", "an IP address")).transpose()?,
                port: port.map_or(Ok(5432), |text| parsed(text, "port", "a number up to 65535"))?,
            })
        };
        (0..count).map(host).collect()
    }

    fn tls(&self, home: Option<&Path>) -> Result<Tls> {
        let system_roots = self.text("sslrootcert") == Some("system");
        let default = if system_roots { SslMode::VerifyFull } else { SslMode::Prefer };
        let mode = self.choice("sslmode", &SslMode::NAMES)?.unwrap_or(default);
        if system_roots && mode != SslMode::VerifyFull {
            return Err(Error::session("sslrootcert=system proves nothing unless the host name is checked")
                .fix("use sslmode=verify-full"));
        }
        Ok(Tls {
            mode,
            system_roots,
            roots: self.path("sslrootcert"),
            certificate: self.path("sslcert"),
            key: self.path("sslkey"),
            directory: home.map(|home| home.join(".postgresql")),
        })
    }
}

fn parsed<T: FromStr>(text: &str, key: &str, expected: &str) -> Result<T> {
    let unreadable = |_| Error::session(format_args!("{key} cannot be read")).fix(format_args!("give {expected}"));
    text.trim().parse().map_err(unreadable)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(url: &str, variables: &[(&str, &str)]) -> Result<Target> {
        let variable = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        Target::resolve(url, variable, Defaults { user: Some("me".into()), home: None, socket_directory: "/tmp" })
    }

    #[test]
    fn both_syntaxes_name_servers_as_libpq_does() {
        for (url, shown) in [
            ("", "me@/tmp:5432/me"),
            ("  PostgreSQL://ann@db/app\n", "ann@db:5432/app"),
            ("postgres://a,[::1]:6,b:7/my%20app", "me@a:5432,[::1]:6,b:7/my app"),
            ("postgres://%2Frun%2Fpg:6/app", "me@/run/pg:6/app"),
            ("postgres:///app?host=/run/pg&user=ann@corp&application_name=web", "ann@corp@/run/pg:5432/app"),
            ("host = a,b port=6 dbname='it\\'s here'", "me@a:6,b:6/it's here"),
            ("hostaddr=10.0.0.1 password=a://b", "me@10.0.0.1:5432/me"),
        ] {
            assert_eq!(resolve(url, &[]).unwrap().to_string(), shown, "{url}");
        }
    }

    #[test]
    fn variables_fill_only_what_the_url_omits() {
        let variables = [("PGHOST", "far"), ("PGPORT", "6"), ("PGPASSWORD", "pw"), ("PGSSLMODE", " Require")];
        let target = resolve("postgres://ann@db?connect_timeout=9", &variables).unwrap();
        assert_eq!(target.to_string(), "ann@db:6/ann");
        assert_eq!(target.password.as_deref(), Some("pw"));
        assert_eq!((target.tls.mode, target.connect_timeout.as_secs()), (SslMode::Require, 9));
    }

    #[test]
    fn system_roots_need_the_host_name_checked() {
        assert_eq!(resolve("sslrootcert=system", &[]).unwrap().tls.mode, SslMode::VerifyFull);
        assert!(resolve("sslrootcert=system sslmode=require", &[]).is_err());
    }

    #[test]
    fn mistakes_are_named() {
        for (url, named) in [
            ("postgres://ann:pw@db/app?schema=public", "`schema`"),
            ("postgres://db/app?sslmode=on", "verify-full"),
            ("postgres://db:port/app", "port"),
            ("host=a,b,c port=1,2", "one port for all"),
            ("mysql://db/app", "postgres://"),
            ("dbname='app", "not closed"),
        ] {
            let error = resolve(url, &[]).unwrap_err().to_string();
            assert!(error.contains(named), "{url}: {error}");
        }
    }

    #[test]
    fn the_password_is_never_shown() {
        assert_eq!(resolve("postgres://ann:a@b%2F:c@db", &[]).unwrap().password.as_deref(), Some("a@b/:c"));
        for url in [
            "postgres://ann:secret@db/app",
            "postgres://ann:secret",
            "postgres://ann:12/secret@db/app",
            "postgres://ann:12?secret@db/app?sslmode=require",
            "postgres://ann:12?secret=x@db/app",
            "postgres://db/app?password=top&secret=x",
            "postgress://ann:secret@db/app",
            "ann:secret@db/app?sslmode=require",
            "password=top secret",
            "password=top secret=x",
        ] {
            let shown = format!("{:?}", resolve(url, &[]));
            assert!(!shown.contains("secret"), "{url}: {shown}");
        }
    }
}
