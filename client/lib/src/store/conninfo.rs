//! Connection settings as libpq reads them: a URL or `key=value` pairs, then the service file,
//! then the `PG*` variables.

use percent_encoding::percent_decode_str;
use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use timecrypt_seal::error::{Error, Result};

/// The settings that are understood, each with its variable.
const SETTINGS: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("service", "PGSERVICE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslsni", "PGSSLSNI"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    // These two are not libpq's.
    ("replicas", "TIMECRYPT_REPLICAS"),
    ("overflow_latency", "TIMECRYPT_OVERFLOW_LATENCY"),
];
/// Those that have no variable.
const KEEPALIVES: [&str; 5] =
    ["keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout"];

/// Settings that are refused, unless they have one of the values which say what is done here anyway.
const UNSUPPORTED: [(&str, &str, &[&str]); 6] = [
    ("gssencmode", "PGGSSENCMODE", &["disable", "prefer"]),
    ("require_auth", "PGREQUIREAUTH", &[]),
    ("requirepeer", "PGREQUIREPEER", &[]),
    ("sslcertmode", "PGSSLCERTMODE", &["allow"]),
    ("sslnegotiation", "PGSSLNEGOTIATION", &["postgres"]),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS", &["disable"]),
];
/// Text is always exchanged as UTF-8, and this client has a name of its own.
const WITHOUT_EFFECT: [&str; 2] = ["client_encoding", "fallback_application_name"];

/// One server to try.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Server {
    /// A name, an address, or the folder of a Unix socket.
    pub host: String,
    /// Where to connect, if not to `host`.
    pub address: Option<String>,
    pub port: u16,
}

/// Where the store is and how to log in. It can hold a password, and so has no `Debug`.
#[derive(Clone, Default)]
pub struct StoreAddress {
    settings: BTreeMap<String, String>,
    user_home: Option<PathBuf>,
}

/// Where a server's socket is unless the address says otherwise.
pub fn socket_folder() -> &'static str {
    if Path::new("/var/run/postgresql").is_dir() { "/var/run/postgresql" } else { "/tmp" }
}

fn invalid(why: impl std::fmt::Display) -> Error {
    Error::usage(format!("invalid store address: {why}"))
        .with_hint("Write it like postgresql://user@host:5432/database.")
}

impl StoreAddress {
    /// Reads a URL or `key=value` pairs. What they leave out comes from the service file, the
    /// `PG*` variables and `~/.pgpass`, as in psql.
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_with(text, |name| std::env::var(name).ok())
    }

    /// Like [`Self::parse`], with `variable` in place of the environment. It is asked for `HOME` too.
    pub fn parse_with(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let address = Self { user_home: variable("HOME").map(PathBuf::from), ..Self::default() };
        let text = text.trim();
        let pairs = match text.strip_prefix("postgresql://").or(text.strip_prefix("postgres://")) {
            Some(url) => parse_url(url)?,
            None if text.contains('=') || text.is_empty() => parse_pairs(text)?,
            None if text.contains("://") => return Err(invalid("it is not a postgresql:// URL")),
            None => vec![("dbname".to_owned(), text.to_owned())],
        };
        address.complete(pairs, variable)
    }

    /// An address of these settings alone, which takes nothing from the environment or the user's files.
    pub fn from_settings<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let pairs = settings.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned()));
        Self::default().complete(pairs.collect(), |_| None)
    }

    /// Settings that make the same connection without the environment: with the password that
    /// `~/.pgpass` has for the first server, and the TLS files that are found by default.
    pub fn settings(&self) -> Vec<(String, String)> {
        let mut settings = self.settings.clone();
        settings.retain(|key, _| !["service", "passfile"].contains(&key.as_str()));
        settings.retain(|key, _| UNSUPPORTED.iter().all(|(unsupported, ..)| unsupported != key));
        let server = self.servers().unwrap_or_default().into_iter().next();
        settings
            .extend(server.and_then(|server| find_password(self, &server)).map(|found| ("password".to_owned(), found)));
        for (key, name) in [
            ("sslrootcert", "root.crt"),
            ("sslcrl", "root.crl"),
            ("sslcert", "postgresql.crt"),
            ("sslkey", "postgresql.key"),
        ] {
            if let Some(file) = self.in_home(&format!(".postgresql/{name}")).filter(|file| file.exists()) {
                settings.entry(key.to_owned()).or_insert_with(|| file.display().to_string());
            }
        }
        settings.into_iter().collect()
    }

    fn complete(self, pairs: Vec<(String, String)>, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut address = self;
        // The last of two settings with one key counts.
        pairs.into_iter().rev().try_for_each(|(key, value)| address.default_to(&key, value))?;

        if let Some(service) = address.get("service").map(str::to_owned).or_else(|| variable("PGSERVICE")) {
            let file = variable("PGSERVICEFILE").map(PathBuf::from).or(address.in_home(".pg_service.conf"));
            let pairs = file.and_then(|file| read_service(&file, &service));
            let pairs = pairs.ok_or_else(|| invalid(format_args!("the service {service:?} is not defined")))?;
            pairs.into_iter().try_for_each(|(key, value)| address.default_to(&key, value))?;
        }
        let unsupported = UNSUPPORTED.iter().map(|&(key, name, _)| (key, name));
        for (key, name) in SETTINGS.iter().copied().chain(unsupported).chain([("requiressl", "PGREQUIRESSL")]) {
            variable(name).map_or(Ok(()), |value| address.default_to(key, value))?;
        }
        address.default_to("user", whoami::username().unwrap_or_default())?;
        address.default_to("dbname", address.user().to_owned())?;
        address.checked()
    }

    fn default_to(&mut self, key: &str, value: String) -> Result<()> {
        let mut known = SETTINGS.iter().map(|known| known.0).chain(UNSUPPORTED.map(|known| known.0)).chain(KEEPALIVES);
        match key {
            "requiressl" if value.starts_with('1') => return self.default_to("sslmode", "require".into()),
            _ if key == "requiressl" || WITHOUT_EFFECT.contains(&key) => {}
            _ if !known.any(|known| known == key) => {
                return Err(invalid(format_args!("the setting {key:?} is not supported")));
            }
            _ if value.is_empty() => {}
            _ => _ = self.settings.entry(key.to_owned()).or_insert(value),
        }
        Ok(())
    }

    fn checked(self) -> Result<Self> {
        for (key, name, harmless) in UNSUPPORTED {
            if let Some(value) = self.get(key).filter(|value| !harmless.contains(value)) {
                return Err(Error::usage(format!("{key}={value} is not supported"))
                    .with_hint(format!("Take it out of the store's address, or unset {name}.")));
            }
        }
        KEEPALIVES.iter().try_for_each(|key| self.number(key).map(drop))?;
        self.number("overflow_latency")?;
        self.replicas()?;
        self.servers().map(|_| self)
    }

    pub(crate) fn number(&self, key: &str) -> Result<Option<u32>> {
        self.get(key).map(|text| text.parse().map_err(|_| invalid(format_args!("{key} is not a number")))).transpose()
    }

    /// The same address with one setting replaced, such as `dbname` or `user`.
    pub fn with(mut self, key: &str, value: &str) -> Result<Self> {
        self.settings.remove(key);
        self.default_to(key, value.to_owned())?;
        self.checked()
    }

    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        self.settings.get(key).map(String::as_str)
    }

    /// The host and port of each of its servers.
    pub(crate) fn endpoints(&self) -> Vec<String> {
        self.servers().unwrap_or_default().iter().map(|s| format!("{}:{}", s.host, s.port)).collect()
    }

    /// The role that logs in.
    pub fn user(&self) -> &str {
        self.get("user").unwrap_or_default()
    }

    /// The database.
    pub fn database(&self) -> &str {
        self.get("dbname").unwrap_or_default()
    }

    /// Those of its replicas, which differ from it only in the server.
    pub(crate) fn replicas(&self) -> Result<Vec<Self>> {
        let of_server = |server: &str| {
            let (mut replica, (host, port)) = (self.clone(), split_server(server.trim()));
            replica.settings.retain(|key, _| !["replicas", "hostaddr", "target_session_attrs"].contains(&key.as_str()));
            if host.is_empty() {
                Err(invalid("a replica has no host"))
            } else {
                replica.with("port", "")?.with("host", host)?.with("port", port)
            }
        };
        self.get("replicas").into_iter().flat_map(|servers| servers.split(',')).map(of_server).collect()
    }

    /// Whether the user has asked for a server that may be a replica.
    pub(crate) fn wants_replica(&self) -> bool {
        matches!(self.get("target_session_attrs"), Some("standby" | "prefer-standby" | "read-only"))
    }

    pub(crate) fn in_home(&self, path: &str) -> Option<PathBuf> {
        self.user_home.as_ref().map(|home| home.join(path))
    }

    pub(crate) fn servers(&self) -> Result<Vec<Server>> {
        let list = |key: &str| -> Vec<&str> { self.get(key).unwrap_or_default().split(',').collect() };
        let (hosts, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
        let count = hosts.len().max(addresses.len());
        if ports.len() != 1 && ports.len() != count {
            return Err(invalid("the numbers of hosts and ports differ"));
        }
        let server = |index: usize| {
            let given = |list: &[&str]| list.get(index).filter(|item| !item.is_empty()).map(|&item| item.to_owned());
            let port = match ports[index % ports.len()] {
                "" => 5432,
                port => port.parse().map_err(|_| invalid("the port is not a number below 65536"))?,
            };
            let host = given(&hosts).or(given(&addresses)).unwrap_or_else(|| socket_folder().to_owned());
            Ok(Server { host, address: given(&addresses), port })
        };
        (0..count).map(server).collect()
    }
}

/// The hosts, ports and database, and no password.
impl std::fmt::Display for StoreAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.endpoints().join(","), self.database())
    }
}

/// A host and a port, which may be empty.
fn split_server(server: &str) -> (&str, &str) {
    match server.strip_prefix('[').and_then(|server| server.split_once(']')) {
        Some((host, port)) => (host, port.trim_start_matches(':')),
        None => server.split_once(':').unwrap_or((server, "")),
    }
}

fn parse_url(url: &str) -> Result<Vec<(String, String)>> {
    // As in libpq, a password may hold a bare "?" but not a bare "/".
    let (login, rest) = match url.find(['@', '/']).map(|at| url.split_at(at)) {
        Some((login, rest)) if rest.starts_with('@') => (login, &rest[1..]),
        _ => ("", url),
    };
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(split_server).unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let mut pairs =
        vec![("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", dbname)];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let pair = pair.split_once('=').ok_or_else(|| invalid("a parameter has no value"))?;
        pairs.push(if pair == ("ssl", "true") { ("sslmode", "require") } else { pair });
    }
    let decode =
        |text: &str| percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| invalid("it is not UTF-8"));
    pairs.into_iter().map(|(key, value)| Ok((decode(key)?, decode(value)?))).collect()
}

fn parse_pairs(mut text: &str) -> Result<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let (key, rest) = text.split_once('=').ok_or_else(|| invalid("a setting has no value"))?;
        let rest = rest.trim_start();
        let quoted = rest.starts_with('\'');
        let (mut value, mut characters) = (String::new(), rest[usize::from(quoted)..].chars());
        loop {
            match characters.next() {
                Some('\\') => value.extend(characters.next()),
                Some(c) if if quoted { c == '\'' } else { c.is_whitespace() } => break,
                Some(c) => value.push(c),
                None if quoted => return Err(invalid("a quotation mark is not closed")),
                None => break,
            }
        }
        pairs.push((key.trim().to_owned(), value));
        text = characters.as_str().trim_start();
    }
    Ok(pairs)
}

fn read_service(file: &Path, service: &str) -> Option<Vec<(String, String)>> {
    let text = std::fs::read_to_string(file).ok()?;
    let mut lines = text.lines().map(str::trim);
    lines.find(|line| *line == format!("[{service}]"))?;
    let section = lines.take_while(|line| !line.starts_with('[')).filter(|line| !line.starts_with('#'));
    Some(
        section
            .filter_map(|line| line.split_once('='))
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect(),
    )
}

// Finds a password in `~/.pgpass`, as libpq does.

fn passfile_path(address: &StoreAddress) -> Option<PathBuf> {
    address.get("passfile").map(PathBuf::from).or(address.in_home(".pgpass"))
}

/// The file that would be read, if others have access to it. It is not used then.
pub fn exposed_passfile(address: &StoreAddress) -> Option<PathBuf> {
    let is_exposed = |file: &PathBuf| file.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o077 != 0);
    passfile_path(address).filter(|file| address.get("password").is_none() && is_exposed(file))
}

/// The password for `server`.
pub fn find_password(address: &StoreAddress, server: &Server) -> Option<String> {
    if let Some(password) = address.get("password") {
        return Some(password.to_owned());
    }
    let bytes =
        std::fs::read(passfile_path(address).filter(|file| file.is_file() && exposed_passfile(address).is_none())?)
            .ok()?;
    // Only the usual socket counts as this machine. Another folder may be anyone's.
    let host = if server.host == socket_folder() { "localhost" } else { &server.host };
    let wanted = [host, &server.port.to_string(), address.database(), address.user()];
    let password_in = |line: &str| {
        let after = |rest, wanted: &&str| match split_field(rest) {
            (field, Some(after)) if rest.starts_with("*:") || field == *wanted => Some(after),
            _ => None,
        };
        wanted.iter().try_fold(line, after).map(|rest| split_field(rest).0)
    };
    String::from_utf8_lossy(&bytes).lines().filter(|line| !line.starts_with('#')).find_map(password_in)
}

/// The first field without its escapes, and what follows its colon.
fn split_field(text: &str) -> (String, Option<&str>) {
    let (mut field, mut characters) = (String::new(), text.chars());
    while let Some(c) = characters.next() {
        match c {
            '\\' => field.push(characters.next().unwrap_or(c)),
            ':' => return (field, Some(characters.as_str())),
            _ => field.push(c),
        }
    }
    (field, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<StoreAddress> {
        let variables = [("PGUSER", "from_env"), ("PGPORT", "7")];
        StoreAddress::parse_with(text, |name| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned()))
    }

    #[test]
    fn urls_and_pairs_come_before_variables() {
        let url = parse("postgres://a%40b:p%2F?w@[::1]:5,db.example:6/my%20db?sslmode=verify-full").unwrap();
        assert_eq!((url.user(), url.get("password"), url.get("sslmode")), ("a@b", Some("p/?w"), Some("verify-full")));
        assert_eq!(url.to_string(), "::1:5,db.example:6/my db");

        let pairs = parse(r"host = h password='it\'s so' dbname=x dbname=y").unwrap();
        assert_eq!((pairs.user(), pairs.get("password")), ("from_env", Some("it's so")));
        assert_eq!(pairs.to_string(), "h:7/y");
        assert_eq!(parse("postgresql:///?host=/run/pg").unwrap().to_string(), "/run/pg:7/from_env");
    }

    #[test]
    fn what_is_not_understood_is_refused_without_showing_the_password() {
        for text in [
            "mysql://u:secret@h",
            "postgresql://u:secret@h:x",
            "password=secret krbsrvname=x",
            "password='secret",
            "host=a,b port=1,2,3",
        ] {
            assert!(!parse(text).err().unwrap().to_string().contains("secret"), "{text}");
        }
    }
}
