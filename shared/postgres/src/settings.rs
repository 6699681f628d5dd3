//! A database URL, read as `psql` reads it.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};

/// The smallest hosted plans allow about 20, and a rolling restart has two servers.
const CONNECTIONS: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Sooner than a NAT forgets an idle connection.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// Where the database is, and how it is reached. It holds the password, so it never prints.
#[derive(Clone)]
pub struct Settings {
    pub(crate) config: Config,
    pub(crate) tls: TlsSettings,
    pub(crate) connections: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TlsSettings {
    pub(crate) check: CertificateCheck,
    /// Unset for the system's.
    pub(crate) roots: Option<PathBuf>,
    pub(crate) client_certificate: Option<PathBuf>,
    pub(crate) client_key: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum CertificateCheck {
    #[default]
    None,
    Issuer,
    IssuerAndName,
}

impl FromStr for Settings {
    /// It never quotes the URL.
    type Err = String;

    fn from_str(url: &str) -> Result<Self, String> {
        let scheme = url.trim().split_once("://").filter(|(it, _)| it.starts_with("postgres"));
        let (_, rest) =
            scheme.ok_or("expected a URL such as postgres://user:password@host/name")?;
        // Passwords come unescaped, with `?`, `/` and `@` in them.
        let (credentials, rest) = split_credentials(rest);
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));

        let (mut tls, mut connections) = (TlsSettings::default(), CONNECTIONS);
        let (mut mode, mut has_roots, mut passed_on) = (None, false, Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let value = decode(value);
            match name {
                "sslmode" => mode = Some(value),
                "ssl" if value == "true" => mode = mode.or(Some("require".to_owned())),
                "sslrootcert" => {
                    (has_roots, tls.roots) = (true, (value != "system").then(|| value.into()))
                }
                "sslcert" => tls.client_certificate = Some(value.into()),
                "sslkey" => tls.client_key = Some(value.into()),
                "connection_limit" => {
                    let count = value.parse().ok().filter(|count| (1..=1000).contains(count));
                    connections = count.ok_or("connection_limit: use 1 to 1000")?;
                }
                // Providers add these for other clients.
                "pgbouncer" | "supa" | "schema" | "pool_timeout" | "uselibpqcompat"
                | "gssencmode" => {}
                _ => passed_on.push(pair),
            }
        }

        // The client takes any `@` for the end of the credentials.
        let parsed = format!("postgres://{address}?{}", passed_on.join("&"))
            .replace('@', "%40")
            .parse::<Config>();
        let mut config = parsed.map_err(|error| {
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
        })?;
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        if !user.is_empty() {
            config.user(decode(user));
        }
        if !password.is_empty() {
            config.password(decode(password));
        }
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            return Err("it names no host; for a Unix socket, add ?host=/var/run/postgresql".into());
        }

        let uses_system_roots = has_roots && tls.roots.is_none();
        let (mode, check) = match mode.as_deref() {
            Some("disable") => (SslMode::Disable, CertificateCheck::None),
            Some("verify-full") => (SslMode::Require, CertificateCheck::IssuerAndName),
            // Anyone can get a certificate from a public CA, so only the name means anything.
            _ if uses_system_roots => (SslMode::Require, CertificateCheck::IssuerAndName),
            Some("verify-ca") if !has_roots => {
                return Err("sslmode=verify-ca needs sslrootcert=FILE".into());
            }
            None | Some("allow" | "prefer" | "require" | "verify-ca") if has_roots => {
                (SslMode::Require, CertificateCheck::Issuer)
            }
            None | Some("allow" | "prefer") => (SslMode::Prefer, CertificateCheck::None),
            Some("require" | "no-verify") => (SslMode::Require, CertificateCheck::None),
            Some(_) => {
                return Err(
                    "sslmode: use disable, prefer, require, verify-ca or verify-full".into()
                );
            }
        };
        config.ssl_mode(mode);
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(CONNECT_TIMEOUT);
        }
        if config.get_application_name().is_none() {
            config.application_name("a2a-gateway");
        }
        config.keepalives_idle(config.get_keepalives_idle().min(KEEP_ALIVE));
        Ok(Self { config, tls: TlsSettings { check, ..tls }, connections })
    }
}

/// At the last `@` before the options, whose values may have one too.
fn split_credentials(rest: &str) -> (&str, &str) {
    let is_option = |(at, _): &(usize, &str)| {
        let name = rest[at + 1..].split_once('=').map(|(name, _)| name);
        let follows_path = rest[..*at].rsplit('@').next().is_some_and(|it| it.contains('/'));
        follows_path
            && name.is_some_and(|it| it.chars().all(|c| c.is_ascii_lowercase() || c == '_'))
    };
    let end = rest.match_indices('?').find(is_option).map_or(rest.len(), |(at, _)| at);
    rest[..end].rfind('@').map_or(("", rest), |at| (&rest[..at], &rest[at + 1..]))
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl Settings {
    /// For a URL that has no password, as `PGPASSWORD` is.
    pub fn or_password(mut self, password: Option<String>) -> Self {
        if let (None, Some(password)) = (self.config.get_password(), password) {
            self.config.password(password);
        }
        self
    }

    /// The server and the database, for people to read.
    pub fn name(&self) -> String {
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(name)) => name.clone(),
            #[cfg(unix)]
            Some(Host::Unix(folder)) => folder.display().to_string(),
            None => "localhost".to_owned(),
        };
        let port = self.config.get_ports().first().unwrap_or(&5432);
        let database = self.config.get_dbname().or(self.config.get_user()).unwrap_or_default();
        format!("{host}:{port}/{database}")
    }
}

#[cfg(test)]
mod tests {
    use super::CertificateCheck::{Issuer, IssuerAndName, None as Unchecked};
    use super::SslMode::{Disable, Prefer, Require};
    use super::*;

    #[test]
    fn a_url_is_read_as_its_provider_means_it() {
        for (options, mode, check) in [
            ("", Prefer, Unchecked),
            ("?sslmode=disable", Disable, Unchecked),
            ("?user=me@server&application_name=a@b", Prefer, Unchecked),
            (
                "?sslmode=require&channel_binding=require&options=endpoint%3Dep-1",
                Require,
                Unchecked,
            ),
            ("?sslmode=require&pgbouncer=true&supa=base-pooler.x", Require, Unchecked),
            ("?ssl=true&schema=public", Require, Unchecked),
            ("?sslmode=require&sslrootcert=/a@b/ca.pem", Require, Issuer),
            ("?sslrootcert=ca.pem", Require, Issuer),
            ("?sslmode=verify-ca&sslrootcert=ca.pem", Require, Issuer),
            ("?sslmode=verify-full", Require, IssuerAndName),
            ("?sslmode=require&sslrootcert=system", Require, IssuerAndName),
        ] {
            let url = format!(" postgresql://postgres.ref:pw@db.example.com:6543/app{options}\n");
            let settings: Settings = url.parse().unwrap();
            assert_eq!(
                (settings.config.get_ssl_mode(), settings.tls.check),
                (mode, check),
                "{options}"
            );
            assert_eq!(settings.name(), "db.example.com:6543/app");
        }
    }

    #[test]
    fn a_password_is_read_escaped_or_not() {
        for (written, password) in [
            ("p%40ss%2F", "p@ss/"),
            ("a@b/c?D#e:f", "a@b/c?D#e:f"),
            ("x+/y==", "x+/y=="),
            ("50%", "50%"),
        ] {
            let url = format!("postgres://me:{written}@[::1]/app?sslmode=require");
            let Settings { config, .. } = url.parse().unwrap();
            assert_eq!(
                (config.get_user(), config.get_password()),
                (Some("me"), Some(password.as_bytes()))
            );
            assert_eq!((config.get_dbname(), config.get_ssl_mode()), (Some("app"), Require));
        }
    }

    #[test]
    fn a_mistake_is_named_without_the_password() {
        for (url, named) in [
            ("mysql://u:hunter2@h/d", "expected a URL"),
            ("postgres://u:hunter2@h/d?sslmode=on", "sslmode: use"),
            ("postgres://u:hunter2@h/d?sslmode=verify-ca", "needs sslrootcert"),
            ("postgres://u:hunter2@h/d?colour=red", "unknown option `colour`"),
            ("postgres://u:hunter2@h:x/d", "port"),
            ("postgres://u:hunter2@/d", "no host"),
        ] {
            let error = url.parse::<Settings>().err().unwrap();
            assert!(error.contains(named) && !error.contains("hunter2"), "{error}");
        }
    }
}
