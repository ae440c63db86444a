//! Changes to a table's definition, and how new entries of its directory reach the store.

use super::chains::vouches_for;
use crate::handle::session::Session;
use crate::handle::{ATTEMPTS, State, Table, just_reset};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use timecrypt_core::codec::Format;
use timecrypt_core::fact::Entry;
use timecrypt_core::reply::Item;
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::leaks::Leaks;
use timecrypt_seal::directory::log::VerifiedHead;
use timecrypt_seal::directory::token::token_hash;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::statistics::Declaration;
use timecrypt_seal::schema::{Column, Definition};
use timecrypt_seal::verify::{needs_upgrade, went_back};

impl Table {
    /// Adds the tags and fields that it lacks. They are NULL in the rows that it has.
    pub fn add_columns(&self, columns: &[Column]) -> Result<()> {
        self.redefine(columns, false)
    }

    /// Like [`Self::add_columns`], but a draft's kind and role can change until it has a value.
    #[cfg(feature = "internals")]
    pub fn add_drafts(&self, columns: &[Column]) -> Result<()> {
        self.redefine(columns, true)
    }

    fn redefine(&self, columns: &[Column], as_drafts: bool) -> Result<()> {
        self.change_definition("add columns to it", |definition| definition.with(columns, as_drafts))
    }

    /// Declares statistics, and computes them for the rows that still have their points. If that is
    /// cut short, [`Self::maintain`] does the rest.
    pub fn add_statistics(&self, declarations: &[Declaration]) -> Result<()> {
        self.refresh()?;
        self.change_definition("add statistics to it", |definition| definition.with_statistics(declarations))?;
        self.backfill()
    }

    pub(crate) fn change_definition(
        &self,
        action: &str,
        change: impl Fn(&Definition) -> Result<Definition>,
    ) -> Result<()> {
        let mut failure = Error::new(ErrorKind::Unavailable, "other clients keep changing the table's columns");
        for _ in 0..ATTEMPTS {
            let before = self.state().definition;
            let definition = change(&before)?;
            if definition == *before {
                return Ok(());
            }
            self.check_own(action)?;
            self.check_writers_can_go_on(&definition)?;
            if !definition.keeps_promises(Some(&before)) {
                let message =
                    "an append-only table cannot have a retention policy, be downsampled or get a longer grace period";
                return Err(Error::new(ErrorKind::NotGranted, message));
            }
            match self.replace_definition(&before, &definition) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                // The store has chosen between this and a refresh of the rollups, which a new column rebuilds.
                Err(error) if error.kind() == ErrorKind::Unavailable && error.sqlstate().is_some() => failure = error,
                Err(error) => return Err(error),
            }
        }
        Err(failure)
    }

    /// False if the definition is no longer `before`.
    fn replace_definition(&self, before: &Definition, definition: &Definition) -> Result<bool> {
        if !self.state().directory.is_upgraded() {
            self.refresh()?;
            return if self.state().directory.is_upgraded() { Ok(false) } else { Err(needs_upgrade()) };
        }
        let mut session = Session::writing(self.client());
        let ends_feeds = super::feeding::takes_feeds(before) && !super::feeding::takes_feeds(definition);
        if ends_feeds {
            session.store.queue_feed_lock(self.id(), None)?;
        }
        if definition.width() > before.width() {
            session.store.queue_columns(self.id(), definition, before.width())?;
        }
        session.store.queue_directory_lock(self.id())?;
        session.heads(self, Vec::new())?;
        let now = self.state();
        if *now.definition != *before {
            return Ok(false);
        }
        let mut amendment = Amendment::new(now.directory, Timestamp::now())?;
        amendment.define(definition)?;
        if ends_feeds {
            self.fence(&mut session, &mut amendment)?;
        }
        self.commit_definition(session, amendment).map(|()| true)
    }

    /// Appends `amendment` to the directory, unless that has grown meanwhile.
    pub(crate) fn commit_definition(&self, mut session: Session, mut amendment: Amendment) -> Result<()> {
        self.queue_amendment(&mut amendment, &mut session)?;
        session.store.drain()?;
        session.commit()?;
        self.refresh()?;
        let is_there = self.state().directory.hash_at(amendment.directory.len()) == Some(amendment.directory.tip());
        timecrypt_seal::error::verify(is_there, "The store took a definition and does not show it.")
    }

    /// How often [`Self::maintain`] signs the heads of idle streams again.
    pub fn heartbeat(&self) -> Option<Duration> {
        self.state().definition.heartbeat.map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// Sets that, so that readers can require a maximum age of streams that are not being written.
    pub fn set_heartbeat(&self, every: Option<Duration>) -> Result<()> {
        let seconds = |every: Duration| u32::try_from(every.as_secs()).ok().filter(|&seconds| seconds > 0);
        let heartbeat = every
            .map(|every| seconds(every).ok_or_else(|| Error::usage("a heartbeat must be from 1 second to 100 years")))
            .transpose()?;
        self.refresh()?;
        self.change_definition("set its heartbeat", |definition| Ok(Definition { heartbeat, ..definition.clone() }))
    }

    /// Lets all readers' scans with a condition, or for the top rows, fetch only the windows whose extremes can match.
    /// That shows the store which do, so allowing it takes [`Leaks::Accept`].
    pub fn allow_search(&self, allows_search: bool, leaks: Leaks) -> Result<()> {
        self.refresh()?;
        if allows_search && leaks == Leaks::Refuse && !self.allows_search() {
            return Err(Error::new(ErrorKind::Unconfirmed, "a search shows the store which windows match").with_detail(
                "Over many searches it can rank the windows by their highest and lowest values, and so learn when the rare events were.",
            ));
        }
        self.change_definition("allow searches", |definition| Ok(Definition { allows_search, ..definition.clone() }))
    }

    fn sign_heads(&self, is_due: impl Fn(&State, &VerifiedHead) -> bool) -> Result<()> {
        self.for_streams_where(is_due, |batch, _| {
            batch.locked.streams.values_mut().for_each(|chains| chains.is_changed = true);
            Ok(())
        })
    }

    /// Signs the heads that this writer vouches for, unless it has done so within `age`.
    pub(crate) fn beat(&self, age: Duration) -> Result<()> {
        let now = Timestamp::now();
        let (me, limit) = (self.state().directory.signer(now)?, now.0 - age.as_micros() as i64);
        self.sign_heads(|state, VerifiedHead { head, .. }| {
            vouches_for(&state.directory.ledger, me, head)
                && head.times.iter().all(|&(writer, time)| writer != me || time <= limit)
        })
    }

    /// The grace period of an append-only table.
    pub fn append_only(&self) -> Option<Duration> {
        self.state().definition.append_only.map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// Promises for good that rows older than `grace` are never changed, deleted, downsampled or even
    /// compacted. Writers refuse to, and an audit calls it a fault. The period can only be shortened.
    pub fn make_append_only(&self, grace: Duration) -> Result<()> {
        let seconds = u32::try_from(grace.as_secs()).map_err(|_| Error::usage("the grace period is too long"))?;
        self.check_own("make it append-only")?;
        self.absorb()?;
        self.change_definition("make it append-only", |definition| {
            Ok(Definition { append_only: Some(seconds), ..definition.clone() })
        })?;
        // New heads, so that no later batch can name a directory without the promise.
        self.sign_heads(|_, _| true)
    }
}

impl Table {
    /// Lines an amendment up in a transaction that has locked the directory. Nothing must be read in
    /// it afterwards, or entries that may yet be rolled back would be remembered.
    pub(super) fn queue_amendment(&self, amendment: &mut Amendment, session: &mut Session) -> Result<()> {
        let (base, directory) = (amendment.base, amendment.directory.clone());
        let (tokens, entries) = (std::mem::take(&mut amendment.tokens), amendment.sign()?);
        tokens.into_iter().try_for_each(|token| session.store.queue_token(self.id(), token_hash(&token), token))?;
        if entries.is_empty() {
            return Ok(());
        }
        self.check_tip(session, &directory, base)?;
        session.store.queue_entries(self.id(), base, entries)
    }

    /// Has the next exchange bring what [`Self::check_tip`] needs, for a directory of this length.
    pub(super) fn foresee_tip(&self, session: &mut Session, length: u64) -> Result<()> {
        let shown = Arc::new(OnceLock::new());
        session.shown_tip = (length, shown.clone());
        session.store.ask_entry(self.id(), length.saturating_sub(1), move |frame| {
            if let Ok(Item::Entry(entry)) = Format::FRAME.reader(frame).and_then(|mut frame| Item::read(&mut frame)) {
                Entry::decode(entry).iter().for_each(|entry| _ = shown.set(hash(Label::ENTRY, &[entry.signed])));
            }
        })
    }

    /// Fails unless the store's directory, which `session` has locked, goes on from the first `length` entries of
    /// `directory`. After a reset it can be as long and still be another, and an entry that does not follow it
    /// would make the table unreadable.
    fn check_tip(&self, session: &mut Session, directory: &Directory, length: u64) -> Result<()> {
        let is_shown = |Session { shown_tip: (length, shown), .. }: &Session| {
            shown.get().is_some_and(|&shown| directory.hash_at(*length) == Some(shown))
        };
        // The first try may find that an idle connection has died.
        for _ in 0..2 {
            if length == 0 || is_shown(session) {
                return Ok(());
            }
            self.foresee_tip(session, length)?;
            session.store.drain()?;
        }
        match is_shown(session) {
            true => Ok(()),
            false if self.follows_reset() => Err(just_reset()),
            false => Err(went_back("a directory")),
        }
    }
}
