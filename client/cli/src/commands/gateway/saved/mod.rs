//! Keeps a gateway's users and schema in the store, so that a second gateway has the same, and a lost one can be rebuilt.

pub mod displaced;
pub mod ledger;
pub mod parts;
mod round;
mod shelf;
mod turn;

use std::collections::BTreeMap;
use std::fs::File;
use std::time::{Duration, Instant};

use timecrypt::admin;

use super::cluster::Cluster;
use super::site::Site;
use crate::error::{Error, Result};
use crate::terminal::warn;
use ledger::Ledger;
use parts::Catalog;
use round::Round;
use shelf::Shelf;
use turn::Turn;

const DEFAULT_GROUP: &str = "default";
/// In the ledger's faults, it stands for all parts.
pub const ALL: &str = "anything";
/// With this file, the server changes no definition out of turn.
const HAS_PEERS: &str = "data/has_peers";
/// How long a turn waits for parts that transactions have locked.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Saver<'a> {
    cluster: &'a Cluster,
    site: Site,
    shelf: Shelf,
    has_run: bool,
}

pub fn reason(error: &Error) -> String {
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

    fn follow_identity(&mut self) -> Result<()> {
        if self.shelf.client.home().is_replaced() {
            self.shelf = Shelf::new(self.site.client(&self.site.home)?);
        }
        Ok(())
    }

    fn note_peers(&self) -> Result<()> {
        let folder = &self.site.folder;
        if folder.join(HAS_PEERS).exists() { Ok(()) } else { folder.write(HAS_PEERS, "").map(drop) }
    }

    /// Waits until no other gateway of the group changes definitions, and takes in what they have changed.
    pub fn take_turn(&mut self) -> Result<Turn> {
        let ledger = Ledger::read(&self.site.folder)?;
        let group = self.site.settings.group.clone().or(ledger.group.clone()).unwrap_or(DEFAULT_GROUP.into());
        if self.site.settings.is_oblivious() || ledger.is_apart {
            return Ok(Turn::default());
        }
        self.follow_identity()?;
        let Some(turn) = Turn::take(&self.shelf.client, &group)? else {
            return self.note_peers().and(Err(Error::failed("a transaction on another gateway has it")));
        };
        let (entries, began) = (self.shelf.read(&group)?, Instant::now());
        let is_behind = |ledger: &Ledger, part: &str| entries.get(part).is_some_and(|entry| ledger.lacks(part, entry));
        let mut is_due = entries.keys().any(|part| is_behind(&ledger, part));
        while is_due {
            let ledger = self.exchange()?;
            let locked = ledger.held_up().find(|part| is_behind(&ledger, part));
            if let Some(part) = locked.filter(|_| began.elapsed() > PATIENCE) {
                return Err(Error::failed(format!(
                    "another gateway has changed {part}, which a transaction uses here"
                )));
            }
            is_due = locked.is_some();
        }
        Ok(turn)
    }

    /// Does a round once no other process does, and gives the ledger as that leaves it.
    pub fn exchange(&mut self) -> Result<Ledger> {
        self.run(&self.lock()?)?;
        Ledger::read(&self.site.folder)
    }

    /// Does a round. A part that fails is noted in the ledger, and tried again in the next.
    pub fn run(&mut self, _lock: &File) -> Result<()> {
        // An oblivious gateway asks its store nothing unbidden.
        if self.site.settings.is_oblivious() {
            return Ok(());
        }
        self.follow_identity()?;
        let before = Ledger::read(&self.site.folder)?;
        let mut ledger = before.clone();
        let outcome = self.round(&mut ledger);
        ledger.faults.extend(outcome.as_ref().err().map(|error| (ALL.to_owned(), reason(error))));
        if ledger != before {
            ledger.write(&self.site.folder)?;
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
        let keep_apart = |ledger: &mut Ledger, why: &str| {
            (ledger.is_apart, ledger.faults) = (true, BTreeMap::from([(ALL.into(), why.into())]));
            Ok(())
        };
        let (group, catalog) = (self.group(ledger)?, Catalog { cluster: self.cluster, site: &self.site });
        let local = catalog.list()?;
        let is_moved = ledger.gateway.as_ref().is_some_and(|known| *known != local.gateway);
        if is_moved && (local.is_copy || !local.has_tables) {
            // Whoever clears a copy out must not clear out the original.
            return keep_apart(ledger, "this is a copy of a gateway; if it replaces that, call timecrypt.adopt()");
        } else if is_moved || ledger.group.as_ref() != Some(&group) {
            (ledger.parts, ledger.shelf, ledger.twins) = Default::default();
        }
        let entries = self.shelf.read(&group)?;
        if !entries.is_empty() && ledger.shelf.is_some_and(|known| Some(known) != self.shelf.id()) {
            let why = "other gateways have saved theirs in this store; give this one a new --group, or a new --folder to join them";
            return keep_apart(ledger, why);
        } else if entries.iter().any(|(part, entry)| ledger.lacks(part, entry)) {
            self.note_peers()?;
        }
        (ledger.gateway, ledger.group, ledger.is_apart) = (Some(local.gateway.clone()), Some(group.clone()), false);
        let mut round = Round { catalog: &catalog, ledger, local, entries, is_moved };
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
