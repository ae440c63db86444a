//! Keeps a gateway's users and schema in the store, so that a second gateway has the same, and a lost one can be rebuilt.
//!
//! A round compares each part with the ledger, on both sides. What has changed here is saved, and what has changed
//! in the store is restored. If both have, the store's counts: it was saved first.

pub mod ledger;
pub mod parts;
mod shelf;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use timecrypt::admin;

use super::accounts;
use super::cluster::Cluster;
use super::site::Site;
use crate::error::{Error, Result};
use crate::terminal::{listed, note, warn};
use ledger::{Agreed, Ledger};
use parts::{Body, Catalog, Kind, Parts, object};
use shelf::{Entry, Shelf};

const DEFAULT_GROUP: &str = "default";
const REST: &str = "rest";
/// In the ledger's faults, it stands for all parts.
pub const ALL: &str = "anything";

pub struct Saver<'a> {
    cluster: &'a Cluster,
    site: Site,
    shelf: Shelf,
    has_run: bool,
}

struct Round<'a> {
    catalog: &'a Catalog<'a>,
    ledger: &'a mut Ledger,
    local: Parts,
    entries: BTreeMap<String, Entry>,
}

fn reason(error: &Error) -> String {
    error.details.iter().find(|line| line.contains("ERROR")).unwrap_or(&error.message).clone()
}

impl<'a> Saver<'a> {
    pub fn new(cluster: &'a Cluster, site: &Site) -> Result<Self> {
        Ok(Self { cluster, site: site.clone(), shelf: Shelf::new(site.client(&site.home)?), has_run: false })
    }

    /// Keeps other processes from a round, until the result is dropped.
    pub fn lock(&self) -> Result<File> {
        self.site.folder.locked("saved.lock")
    }

    /// Does a round. A part that fails is noted in the ledger, and tried again in the next.
    pub fn run(&mut self, _lock: &File) -> Result<()> {
        let site = self.site.clone();
        // An oblivious gateway asks its store nothing unbidden.
        if site.settings.is_oblivious() {
            return Ok(());
        } else if self.shelf.client.home().is_replaced() {
            self.shelf = Shelf::new(site.client(&site.home)?);
        }
        let before = Ledger::read(&site.folder)?;
        let mut ledger = before.clone();
        let outcome = self.round(&mut ledger);
        ledger.faults.extend(outcome.as_ref().err().map(|error| (ALL.to_owned(), reason(error))));
        if ledger != before {
            ledger.write(&site.folder)?;
        }
        for (part, fault) in
            ledger.faults.iter().filter(|(part, _)| !before.faults.contains_key(*part) && outcome.is_ok())
        {
            warn(format!("cannot save or restore {part}: {fault}"));
        }
        outcome
    }

    /// A gateway that is older than its ledger may have nothing to do with the others of its identity.
    fn group(&mut self, ledger: &Ledger) -> Result<String> {
        Ok(match self.site.settings.group.as_ref().or(ledger.group.as_ref()) {
            Some(group) => group.clone(),
            None if ledger.is_joining || self.shelf.read(DEFAULT_GROUP)?.is_empty() => DEFAULT_GROUP.to_owned(),
            None => admin::random_password()?[..8].to_owned(),
        })
    }

    fn round(&mut self, ledger: &mut Ledger) -> Result<()> {
        let (group, catalog) = (self.group(ledger)?, Catalog { cluster: self.cluster, site: &self.site });
        let local = catalog.list()?;
        let is_moved = ledger.gateway.as_ref().is_some_and(|known| *known != local.gateway);
        if is_moved && (local.is_copy || !local.has_tables) {
            // Whoever clears a copy out must not clear out the original.
            ledger
                .faults
                .insert(ALL.into(), "this is a copy of a gateway; if it replaces that, call timecrypt.adopt()".into());
            return Ok(());
        } else if is_moved || ledger.group.as_ref() != Some(&group) {
            (ledger.parts, ledger.shelf) = Default::default();
        }
        let entries = self.shelf.read(&group)?;
        if !entries.is_empty() && ledger.shelf.is_some_and(|known| Some(known) != self.shelf.id()) {
            let fault = "other gateways have saved theirs in this store; give this one a new --group, or a new --folder to join them";
            ledger.faults.insert(ALL.into(), fault.into());
            return Ok(());
        }
        (ledger.gateway, ledger.group) = (Some(local.gateway.clone()), Some(group.clone()));
        let mut round = Round { catalog: &catalog, ledger, local, entries };
        if !std::mem::replace(&mut self.has_run, true) {
            round.lock_identities_anew()?;
        }
        round.ledger.faults.clear();
        let saved = round.save(&mut self.shelf, &group);
        round.restore();
        round.ledger.is_joining = false;
        round.ledger.shelf = self.shelf.id().filter(|_| !round.entries.is_empty());
        saved
    }
}

impl Round<'_> {
    fn fingerprint(&self, part: &str) -> Option<&String> {
        self.local.parts.get(part).map(|present| &present.fingerprint)
    }

    fn is_changed_here(&self, part: &str) -> bool {
        self.fingerprint(part) != self.ledger.parts.get(part).and_then(|agreed| agreed.fingerprint.as_ref())
    }

    fn is_changed_there(&self, part: &str) -> bool {
        let agreed = self.ledger.parts.get(part).map(|agreed| &agreed.version);
        self.entries.get(part).is_some_and(|entry| Some(&entry.version()) != agreed)
    }

    fn agree(&mut self, part: &str) {
        let version = self.entries.get(part).map(Entry::version).unwrap_or_default();
        self.ledger.parts.insert(part.to_owned(), Agreed { fingerprint: self.fingerprint(part).cloned(), version });
    }

    fn body(&self, part: &str) -> Result<Option<Body>> {
        self.entries.get(part).and_then(|entry| entry.body.as_deref()).map(Body::parse).transpose()
    }

    /// The users' identities are under the gateway's passphrase, which may have changed since it last ran.
    fn lock_identities_anew(&self) -> Result<()> {
        let site = self.catalog.site;
        for name in accounts::names(&site.folder) {
            let (part, home) = (format!("role {name}"), accounts::home(&site.folder, &name));
            let has_none = timecrypt::Home::open_with(&home, || Err(timecrypt::Error::usage("it has one"))).is_ok();
            let is_right = has_none == site.settings.passphrase_file.is_none() && site.open(&home).is_ok();
            if let Some(secret) = self.body(&part)?.as_ref().and_then(Body::secret).filter(|_| !is_right) {
                accounts::put_identity(site, &name, secret)?;
            }
        }
        Ok(())
    }

    fn save(&mut self, shelf: &mut Shelf, group: &str) -> Result<()> {
        let names: BTreeSet<_> = self.local.parts.keys().chain(self.ledger.parts.keys()).cloned().collect();
        // The store may have lost what was saved, or be another one.
        let is_missing = |part: &str| self.local.parts.contains_key(part) && !self.entries.contains_key(part);
        let is_due = |part: &String| is_missing(part) || self.is_changed_here(part) && !self.is_changed_there(part);
        let due: Vec<_> = names.into_iter().filter(is_due).collect();
        // A gateway that nobody has added anything to leaves no trace in the store.
        if due.is_empty() || self.entries.is_empty() && due.iter().all(|part| [REST, "logins"].contains(&part.as_str()))
        {
            return Ok(());
        } else if !shelf.make()? {
            // A reader's gateway is in order without that, until it holds keys that are nowhere else.
            let users = accounts::names(&self.catalog.site.folder).into_iter().map(|name| format!("role {name}"));
            self.ledger.faults.extend(users.map(|part| (part, "the store lets this role make no table".into())));
            return Ok(());
        }
        let mut described = Vec::new();
        for part in due {
            match self.local.parts.get(&part).map(|present| self.catalog.describe(&part, present)).transpose() {
                Ok(body) => described.push((part, body)),
                Err(error) => _ = self.ledger.faults.insert(part, reason(&error)),
            }
        }
        let names: Vec<_> = described.iter().map(|(part, _)| part.clone()).collect();
        if !names.is_empty() {
            shelf.write(group, described, &mut self.entries)?;
            names.iter().for_each(|part| self.agree(part));
        }
        Ok(())
    }

    /// Parts may need each other in any order, so those that fail are tried again as long as another succeeds.
    fn restore(&mut self) {
        let kind = |part: &String| self.body(part).ok().flatten().map(|body| body.kind);
        let mut due: Vec<_> = self.entries.keys().filter(|part| self.is_changed_there(part)).cloned().collect();
        due.sort_by_cached_key(kind);
        let ordinary: Vec<_> = due.iter().filter(|part| kind(part) == Some(Kind::Ordinary)).cloned().collect();
        let roles: Vec<_> = due.iter().filter(|part| kind(part) == Some(Kind::Role)).cloned().collect();
        // Types and functions can be built on each other.
        let repeats_rest =
            due.iter().any(|part| part == REST) && due.iter().any(|part| kind(part) == Some(Kind::Function));
        loop {
            let (count, mut failed) = (due.len(), Vec::new());
            for part in due {
                match self.is_changed_there(&part).then(|| self.restore_part(&part)).transpose() {
                    Ok(_) => _ = self.ledger.faults.remove(&part),
                    Err(error) => {
                        self.ledger.faults.insert(part.clone(), reason(&error));
                        failed.push(part);
                    }
                }
            }
            if repeats_rest && !self.is_changed_there(REST) {
                let _ = self.restore_part(REST);
            }
            due = failed;
            if due.is_empty() || due.len() == count {
                break;
            }
        }
        // A client may come before the worker does, which tries again after a failure.
        for name in
            accounts::names(&self.catalog.site.folder).iter().filter(|name| roles.contains(&format!("role {name}")))
        {
            let _ = accounts::show_tables(self.catalog.cluster, name);
        }
        let (made, missing): (Vec<_>, Vec<_>) = ordinary.iter().partition(|part| self.local.parts.contains_key(*part));
        let names = |parts: Vec<&String>| listed(parts.into_iter().map(|part| object(part)));
        if self.ledger.is_joining && !made.is_empty() {
            warn(format!("these ordinary tables are empty, since their rows are not in the store: {}", names(made)));
        } else if !missing.is_empty() {
            note(format!("another gateway has ordinary tables that this one lacks: {}", names(missing)));
        }
    }

    fn restore_part(&mut self, part: &str) -> Result<()> {
        let (body, present) = (self.body(part)?, self.local.parts.get(part).map(|present| present.kind));
        let (was_changed, mut parts) = (self.is_changed_here(part) && present.is_some(), vec![part.to_owned()]);
        let after = match (&body, body.as_ref().map(|body| body.kind).or(present)) {
            (_, Some(Kind::Encrypted | Kind::Copied | Kind::View)) => {
                parts.extend(self.catalog.built_on(part)?);
                let bodies = parts.iter().map(|part| self.saved_body(part)).collect::<Result<Vec<_>>>()?;
                let relations: Vec<_> =
                    parts.iter().map(String::as_str).zip(bodies.iter().map(Option::as_ref)).collect();
                Some(self.catalog.replace(&relations, &self.local)?)
            }
            (None, Some(kind @ (Kind::Role | Kind::Function))) => Some(self.catalog.remove(part, kind)?),
            // An empty twin of another gateway's table would give other answers, without a word.
            (_, Some(Kind::Ordinary)) if !self.ledger.is_joining => None,
            // Clients use the passwords that it has given out.
            (Some(body), Some(Kind::Logins)) if !self.ledger.is_joining && !self.catalog.shares_logins(body)? => None,
            (_, Some(Kind::Ordinary | Kind::Rowless)) if present.is_some() => None,
            (Some(body), Some(Kind::Rest)) => {
                Some(self.catalog.restore_rest(body, was_changed && !self.ledger.is_joining)?)
            }
            (Some(body), _) => Some(self.catalog.restore(part, body)?),
            (None, _) => None,
        };
        if let Some(mut after) = after {
            match part {
                _ if !was_changed || self.ledger.is_joining => {}
                REST => warn(
                    "schemas or types were changed on another gateway too; a privilege that only one had granted is gone",
                ),
                _ => warn(format!("{part} was changed on another gateway too, and now is as that one has it")),
            }
            // Any other part may have been changed by someone since it was listed.
            for part in &parts {
                match after.parts.remove(part) {
                    Some(present) => self.local.parts.insert(part.clone(), present),
                    None => self.local.parts.remove(part),
                };
            }
        }
        parts.iter().for_each(|part| self.agree(part));
        // Restoring the rest only adds to it, so what was new here has yet to be saved.
        if part == REST && was_changed && !self.ledger.is_joining {
            self.ledger.parts.entry(REST.into()).or_default().fingerprint = None;
        }
        Ok(())
    }

    /// For a relation that is about to be removed, and could not be made again otherwise.
    fn saved_body(&self, part: &str) -> Result<Option<Body>> {
        match self.entries.contains_key(part) && (!self.is_changed_here(part) || self.is_changed_there(part)) {
            true => self.body(part),
            false => Err(Error::failed(format!("{} is built on it, and is not saved", object(part)))),
        }
    }
}
