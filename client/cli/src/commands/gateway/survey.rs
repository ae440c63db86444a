//! All that a status says: of the store, of each table, and of the gateway if there is one.

use std::collections::BTreeMap;

use timecrypt::{Client, Monitor, Problem, TableStatus, Timestamp};

use super::folder::Server;
use super::saved::displaced;
use super::saved::ledger::Ledger;
use super::site::Site;
use super::{accounts, tls};
use crate::error::Result;
use crate::output::text;

/// Something that needs a person.
pub struct Concern {
    /// The table, if it is of one.
    pub table: Option<String>,
    /// What it is about, in words.
    pub subject: String,
    pub kind: &'static str,
    pub text: String,
}

pub struct GatewayState {
    pub server: Server,
    /// When its certificate for TLS ends, in seconds of the Unix epoch.
    pub certificate_ends: Option<i64>,
}

pub struct Survey {
    pub time: Timestamp,
    pub is_reachable: bool,
    /// Those that were of no one table.
    pub failed_verifications: u64,
    /// A table that a user of the gateway owns has that user's name in front, as in SQL.
    pub tables: Vec<TableStatus>,
    pub gateway: Option<GatewayState>,
    pub concerns: Vec<Concern>,
}

pub struct Surveyor {
    monitor: Monitor,
    site: Option<Site>,
    /// By their names and public keys.
    users: BTreeMap<(String, String), Monitor>,
}

fn of_gateway(site: &Site, concerns: &mut Vec<Concern>) -> Result<GatewayState> {
    let (server, serves) = (site.folder.server(), site.settings.listen.is_some());
    let mut concern =
        |kind, text: String| concerns.push(Concern { table: None, subject: "gateway".into(), kind, text });
    match server {
        Server::Died => concern("gateway", "Its server has died. See its log, and start it again.".into()),
        Server::Stopped if serves => concern("gateway", "It is stopped.".into()),
        Server::Running(_) if site.folder.keeper().is_none() => concern(
            "gateway",
            "Nothing saves its changes or serves its metrics. Start it again, which keeps its sessions.".into(),
        ),
        _ => {}
    }
    let ends = serves.then(|| tls::end(&site.folder, &site.settings)).transpose().unwrap_or_else(|error| {
        concern("tls", format!("Its certificate is unusable: {}.", error.message));
        None
    });
    if let Some(end) = ends.filter(|&end| end < tls::now() + tls::WARNING_SECONDS) {
        concern("tls", format!("Its certificate for TLS is valid until {}. Replace it.", text::time(end * 1_000_000)));
    }
    for (part, fault) in Ledger::read(&site.folder)?.faults.into_iter().filter(|_| matches!(server, Server::Running(_)))
    {
        concern("unsaved", format!("It cannot save or restore {part}: {fault}."));
    }
    for file in displaced::files(&site.folder) {
        let text = "has a definition that gave way to another gateway's. Make the change again, and delete the file.";
        concern("displaced", format!("{} {text}", file.display()));
    }
    Ok(GatewayState { server, certificate_ends: ends })
}

impl Surveyor {
    pub fn new(client: Client, site: Option<Site>) -> Self {
        Self { monitor: Monitor::new(client), site, users: BTreeMap::new() }
    }

    /// Follows the users that come and go, and a rotation of the gateway's identity.
    fn follow(&mut self) -> Result<()> {
        let Some(site) = &self.site else { return Ok(()) };
        if self.monitor.client().home().is_replaced() {
            self.monitor = Monitor::new(site.client(&site.home)?);
        }
        let mut known = std::mem::take(&mut self.users);
        for name in accounts::names(&site.folder) {
            let Some(account) = accounts::read(&site.folder, &name)?.filter(|account| !account.only_reads) else {
                continue;
            };
            let (home, user) = (accounts::home(&site.folder, &name), (name, account.key));
            let monitor =
                known.remove(&user).map_or_else(|| site.client(&home).map(|of| Monitor::new(of).only_own()), Ok)?;
            self.users.insert(user, monitor);
        }
        Ok(())
    }

    /// `tell` gets a table's first failed verification, if this is what finds it.
    pub fn survey(&mut self, tell: impl Fn(&timecrypt::Error)) -> Result<Survey> {
        self.follow()?;
        let (time, status) = (Timestamp::now(), self.monitor.status(&tell)?);
        let (mut tables, mut homes) = (status.tables, BTreeMap::new());
        for ((user, _), monitor) in self.users.iter_mut().filter(|_| status.is_reachable) {
            for mut table in monitor.status(&tell)?.tables {
                tables.retain(|known| known.name != table.name);
                table.name = format!("{user}.{}", table.name);
                homes.extend(self.site.iter().map(|site| (table.name.clone(), accounts::home(&site.folder, user))));
                tables.push(table);
            }
        }
        let concern = |table: Option<&String>, problem: &Problem| Concern {
            table: table.cloned(),
            subject: table.map_or("store".into(), |name| format!("table {}", crate::terminal::quoted(name))),
            kind: problem.name(),
            text: match (problem, table.and_then(|name| homes.get(name))) {
                (Problem::Unverified(_), Some(home)) => {
                    format!("{problem} Set TIMECRYPT_HOME to {} for that.", home.display())
                }
                _ => problem.to_string(),
            },
        };
        let mut concerns: Vec<_> = status.problems.iter().map(|problem| concern(None, problem)).collect();
        let gateway = self.site.as_ref().map(|site| of_gateway(site, &mut concerns)).transpose()?;
        for table in &tables {
            concerns.extend(table.problems.iter().map(|problem| concern(Some(&table.name), problem)));
        }
        let (is_reachable, failed_verifications) = (status.is_reachable, status.failed_verifications);
        Ok(Survey { time, is_reachable, failed_verifications, tables, gateway, concerns })
    }
}
