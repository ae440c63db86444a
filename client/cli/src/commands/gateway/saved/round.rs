//! A round compares each part with the ledger, on both sides. What has changed here is saved, and what has changed in
//! the store is restored. Only a change out of turn leaves both changed: the store's then counts, and this one is
//! [kept aside](super::displaced).

use std::collections::{BTreeMap, BTreeSet};

use super::ledger::{Agreed, Ledger, OVERTAKEN, is_passing};
use super::parts::{Body, Catalog, Kind, Parts, Present, REST, object, role};
use super::shelf::{Entry, Shelf};
use super::{displaced, reason};
use crate::commands::gateway::accounts;
use crate::error::{Error, Result};
use crate::terminal::{listed, note, warn};

pub struct Round<'a> {
    pub catalog: &'a Catalog<'a>,
    pub ledger: &'a mut Ledger,
    pub local: Parts,
    pub entries: BTreeMap<String, Entry>,
    /// Whether the gateway has just taken the place of the one that it is a copy of.
    pub is_moved: bool,
}

impl Round<'_> {
    fn fingerprint(&self, part: &str) -> Option<&String> {
        self.local.parts.get(part).map(|present| &present.fingerprint)
    }

    fn is_changed_here(&self, part: &str) -> bool {
        self.fingerprint(part) != self.ledger.parts.get(part).and_then(|agreed| agreed.fingerprint.as_ref())
    }

    fn is_changed_there(&self, part: &str) -> bool {
        self.entries.get(part).is_some_and(|entry| self.ledger.lacks(part, entry))
    }

    /// Whether all that the gateway has is from its set-up or from a dump, and so no change of anyone's.
    fn is_new(&self) -> bool {
        self.ledger.is_joining || self.is_moved
    }

    fn agree(&mut self, part: &str) {
        let version = self.entries.get(part).map(Entry::version).unwrap_or_default();
        self.ledger.parts.insert(part.to_owned(), Agreed { fingerprint: self.fingerprint(part).cloned(), version });
    }

    fn body(&self, part: &str) -> Result<Option<Body>> {
        self.entries.get(part).and_then(|entry| entry.body.as_deref()).map(Body::parse).transpose()
    }

    /// The same for a table and the twins that other gateways have made of it, and for no namesake.
    fn origin(&self, present: &Present) -> Option<String> {
        let id = present.id.filter(|_| present.kind.stays())?;
        Some(self.ledger.twins.get(&id).cloned().unwrap_or(format!("{} {id}", self.local.gateway)))
    }

    /// Whether a part is a twin that has yet to follow its table, whatever that is called now.
    fn is_lagging(&self, part: &str) -> bool {
        let Some(origin) = self.local.parts.get(part).and_then(|present| self.origin(present)) else { return false };
        let mut awaited = self.entries.keys().filter(|part| self.is_changed_there(part));
        awaited.any(|part| self.body(part).ok().flatten().is_some_and(|body| body.origin.as_ref() == Some(&origin)))
    }

    /// Whether restoring a part would undo a change here. Of a twin, that is one to the first word of its fingerprint.
    fn is_at_stake(&self, part: &str) -> bool {
        let agreed = self.ledger.parts.get(part).and_then(|agreed| agreed.fingerprint.as_ref());
        let [here, agreed] = [self.fingerprint(part), agreed].map(|fingerprint| fingerprint?.split(' ').next());
        here != agreed && !self.is_new()
    }

    fn describe(&self, part: &str) -> Result<Option<String>> {
        self.local.parts.get(part).map(|present| self.catalog.describe(part, present, self.origin(present))).transpose()
    }

    /// The users' identities are under the gateway's passphrase, which may have changed since it last ran.
    pub fn lock_identities_anew(&self) -> Result<()> {
        let site = self.catalog.site;
        for name in accounts::names(&site.folder) {
            let home = accounts::home(&site.folder, &name);
            let has_none = timecrypt::Home::open_with(&home, || Err(timecrypt::Error::usage("it has one"))).is_ok();
            let is_right = has_none == site.settings.passphrase_file.is_none() && site.open(&home).is_ok();
            if let Some(secret) = self.body(&role(&name))?.as_ref().and_then(Body::secret).filter(|_| !is_right) {
                accounts::put_identity(site, &name, secret)?;
            }
        }
        Ok(())
    }

    pub fn save(&mut self, shelf: &mut Shelf, group: &str) -> Result<()> {
        let names: BTreeSet<_> = self.local.parts.keys().chain(self.ledger.parts.keys()).cloned().collect();
        // The store may have lost what was saved, or be another one.
        let is_missing = |part: &str| self.local.parts.contains_key(part) && !self.entries.contains_key(part);
        let is_due = |part: &String| is_missing(part) || self.is_changed_here(part) && !self.is_changed_there(part);
        let due: Vec<_> = names.into_iter().filter(is_due).filter(|part| !self.is_lagging(part)).collect();
        // A gateway that nobody has added anything to leaves no trace in the store.
        if due.is_empty() || self.entries.is_empty() && due.iter().all(|part| [REST, "logins"].contains(&part.as_str()))
        {
            return Ok(());
        } else if !shelf.make()? {
            // A reader's gateway is in order without that, until it holds keys that are nowhere else.
            let users = accounts::names(&self.catalog.site.folder);
            let fault = |name: &String| (role(name), "the store lets this role make no table".into());
            self.ledger.faults.extend(users.iter().map(fault));
            return Ok(());
        }
        let mut described = Vec::new();
        for part in due {
            match self.describe(&part) {
                Ok(body) if self.entries.get(&part).is_some_and(|entry| entry.body == body) => self.agree(&part),
                Ok(body) => described.push((part, body)),
                Err(error) => _ = self.ledger.faults.insert(part, reason(&error)),
            }
        }
        let names: Vec<_> = described.iter().map(|(part, _)| part.clone()).collect();
        if names.is_empty() || shelf.write(group, described, &mut self.entries)? {
            names.iter().for_each(|part| self.agree(part));
        } else {
            self.ledger.faults.extend(names.into_iter().map(|part| (part, OVERTAKEN.to_owned())));
        }
        Ok(())
    }

    /// Parts may need each other in any order, so those that fail are tried again as long as another succeeds.
    pub fn restore(&mut self) {
        let with_kind = |part: &String| (self.body(part).ok().flatten().map(|body| body.kind), part.clone());
        let all: BTreeSet<_> = self.entries.keys().filter(|part| self.is_changed_there(part)).map(with_kind).collect();
        let of_kind = |wanted| all.iter().filter(move |(kind, _)| *kind == Some(wanted)).map(|(_, part)| part);
        // Types and functions can be built on each other.
        let repeats_rest = of_kind(Kind::Rest).count() > 0 && of_kind(Kind::Function).count() > 0;
        let mut due: Vec<_> = all.iter().map(|(_, part)| part).collect();
        loop {
            let count = due.len();
            due.retain(|&part| match self.is_changed_there(part).then(|| self.restore_part(part)).transpose() {
                Ok(_) => (self.ledger.faults.remove(part), false).1,
                Err(error) => (self.ledger.faults.insert(part.clone(), reason(&error)), true).1,
            });
            if repeats_rest && !self.is_changed_there(REST) {
                let _ = self.restore_part(REST);
            }
            if due.is_empty() || due.len() == count {
                break;
            }
        }
        for part in due {
            let _ = self.restrict(part);
        }
        // A client may come before the worker does, which tries again after a failure.
        for name in of_kind(Kind::Role).map(|part| object(part)) {
            if accounts::read(&self.catalog.site.folder, name).is_ok_and(|account| account.is_some()) {
                let _ = accounts::show_tables(self.catalog.cluster, name);
            }
        }
        let (made, missing): (Vec<_>, Vec<_>) =
            of_kind(Kind::Ordinary).partition(|part| self.local.parts.contains_key(*part));
        let names = |parts: Vec<&String>| listed(parts.into_iter().map(|part| object(part)));
        if self.ledger.is_joining && !made.is_empty() {
            warn(format!("these ordinary tables are empty, since their rows are not in the store: {}", names(made)));
        } else if !missing.is_empty() {
            note(format!("another gateway has ordinary tables that this one lacks: {}", names(missing)));
        }
        let ids: BTreeSet<_> = self.local.parts.values().filter_map(|present| present.id).collect();
        self.ledger.twins.retain(|id, _| ids.contains(id));
    }

    fn restore_part(&mut self, part: &str) -> Result<()> {
        let (body, present) = (self.body(part)?, self.local.parts.get(part).map(|present| present.kind));
        let (kind, was_changed) = (body.as_ref().map(|body| body.kind), self.is_changed_here(part) && !self.is_new());
        match (&body, present) {
            _ if kind.into_iter().chain(present).any(Kind::is_replaced) => self.replace(part)?,
            (Some(body), _) if body.kind.stays() => self.follow(part, body)?,
            // Clients use the passwords that it has given out.
            (Some(body), Some(Kind::Logins)) if !self.ledger.is_joining && !self.catalog.shares_logins(body)? => {}
            (Some(body), _) => self.change(&[part], |catalog| catalog.restore(part, body))?,
            (None, Some(kind @ (Kind::Role | Kind::Function))) => {
                self.change(&[part], |catalog| catalog.remove(part, kind))?;
            }
            (None, _) => {}
        }
        self.agree(part);
        // Restoring these keeps much of what was new here, which has yet to be saved.
        if was_changed && kind.is_some_and(|kind| kind == Kind::Rest || kind.stays()) {
            self.ledger.parts.entry(part.into()).or_default().fingerprint = None;
        }
        Ok(())
    }

    /// Has `work` change `parts` after the store's, once whatever was changed in them here is safe.
    fn change(&mut self, parts: &[&str], work: impl FnOnce(&Catalog<'_>) -> Result<Parts>) -> Result<()> {
        let mut files = Vec::new();
        let is_news = parts.iter().any(|part| self.is_changed_there(part));
        for &part in parts.iter().filter(|part| is_news && self.is_at_stake(part)) {
            let own = self.describe(part)?;
            let is_known = self.entries.get(part).is_some_and(|entry| entry.body == own);
            if !is_known && !self.ledger.had(part, own.as_deref()) {
                let own = own.as_deref().map(Body::parse).transpose()?;
                files.push((part, displaced::keep(&self.catalog.site.folder, part, own.as_ref())?));
            }
        }
        let mut after = work(self.catalog)?;
        for (part, file) in files {
            warn(format!("{part} was changed on another gateway too; this one's is kept in {}", file.display()));
        }
        // It may have touched parts that are yet to be restored, and nobody has the turn to change those. Any other
        // may have been changed by someone since it was listed.
        let awaited = self.entries.keys().filter(|part| self.is_changed_there(part) && !self.is_changed_here(part));
        for part in BTreeSet::from_iter(awaited.cloned().chain(parts.iter().map(|&part| part.to_owned()))) {
            match after.parts.remove(&part) {
                Some(present) => self.local.parts.insert(part.clone(), present),
                None => self.local.parts.remove(&part),
            };
            let fingerprint = self.fingerprint(&part).cloned();
            self.ledger.parts.entry(part).or_default().fingerprint = fingerprint;
        }
        Ok(())
    }

    /// Makes a view or an encrypted table again, with all that is built on it.
    fn replace(&mut self, part: &str) -> Result<()> {
        let built_on = self.catalog.built_on(part)?;
        let parts: Vec<_> = std::iter::once(part).chain(built_on.iter().map(String::as_str)).collect();
        let mut bodies = parts.iter().map(|part| self.saved_body(part)).collect::<Result<Vec<_>>>()?;
        // A table of another kind may have taken its name.
        let successor = bodies[0].take_if(|body| body.kind.stays());
        let relations: Vec<_> = parts.iter().copied().zip(bodies.iter().map(Option::as_ref)).collect();
        let listed = self.local.clone();
        self.change(&parts, |catalog| catalog.replace(&relations, &listed))?;
        successor.map(|body| self.follow(part, &body)).transpose()?;
        parts.iter().for_each(|part| self.agree(part));
        Ok(())
    }

    /// For a relation that is about to be removed, and could not be made again otherwise.
    fn saved_body(&self, part: &str) -> Result<Option<Body>> {
        match self.entries.contains_key(part) && (!self.is_changed_here(part) || self.is_changed_there(part)) {
            true => self.body(part),
            false => Err(Error::failed(format!("{} is built on it, and is not saved", object(part)))),
        }
    }

    /// The part that a relation which stays has for its twin here.
    fn twin(&self, part: &str, body: &Body) -> Option<String> {
        let is_twin = |(name, present): &(&String, &Present)| {
            self.origin(present) == body.origin || self.is_new() && *name == part && present.kind == body.kind
        };
        self.local.parts.iter().find(is_twin).map(|(name, _)| name.clone())
    }

    /// Has the twin of such a relation let in whom that lets in, or makes one.
    fn follow(&mut self, part: &str, body: &Body) -> Result<()> {
        // An empty twin of another gateway's table would give other answers, without a word.
        let is_wanted = body.kind == Kind::Rowless || self.ledger.is_joining;
        if let Some(twin) = self.twin(part, body) {
            self.note_twin(&twin, body);
            self.change(&[&twin, part], |catalog| catalog.admit(&twin, part, body))?;
        } else if self.is_lagging(part) {
            return Err(Error::failed("a table that has yet to be renamed has its name"));
        } else if is_wanted && !self.local.parts.contains_key(part) {
            self.change(&[part], |catalog| catalog.restore(part, body))?;
            self.note_twin(part, body);
        }
        Ok(())
    }

    /// For a part that could not be restored. Neither a fault nor a role's lock lets that role keep what it has lost.
    fn restrict(&mut self, part: &str) -> Result<()> {
        let body = self.body(part)?;
        let own = match self.local.parts.get(part).map(|present| present.kind) {
            Some(kind) if kind >= Kind::Rest && !kind.stays() => Some(part.to_owned()),
            _ => body.as_ref().filter(|body| body.kind.stays()).and_then(|body| self.twin(part, body)),
        };
        let Some(own) = own else { return Ok(()) };
        self.change(&[&own, part], |catalog| catalog.revoke(&own, part, body.as_ref()))?;
        // A new policy would wait for a lock on one server too.
        match body.filter(|_| self.ledger.faults.get(part).is_some_and(|fault| !is_passing(fault))) {
            Some(body) => self.change(&[&own], |catalog| catalog.close(&own, &body)),
            None => Ok(()),
        }
    }

    fn note_twin(&mut self, part: &str, of: &Body) {
        self.ledger.twins.extend(self.local.parts.get(part).and_then(|present| present.id).zip(of.origin.clone()));
    }
}
