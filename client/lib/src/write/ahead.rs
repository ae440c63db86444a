//! Finds out ahead of a write whether it would be refused for good.
//!
//! A gateway writes at commit, and a client such as Telegraf repeats a failed commit for ever. It
//! gives up only what fails at its statement.

use super::batch::{Batch, check_streams};
use crate::handle::Table;
use crate::handle::client::Client;
use crate::handle::session::Session;
use crate::spool::Spool;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::limits;
use timecrypt_seal::schema::Column;

impl Table {
    /// Fails where writing `spool` would, as far as that follows from what is known of the table.
    /// Of the spool's streams it passes over the first `checked`.
    pub fn check_write(&self, spool: &Spool, checked: usize) -> Result<()> {
        let check = || {
            let directory = self.state().directory;
            let (ledger, signer) = (&directory.ledger, directory.signer(Timestamp::now())?);
            if !self.is_own() {
                self.check_columns(&spool.used_columns(), false)?;
                self.rivals(spool, &[])?;
            } else if !self.keys().is_empty() {
                self.check_writers_can_go_on(&self.state().definition.with(&spool.used_columns(), false)?)?;
            }
            self.check_not_erased(spool)?;
            if signer == timecrypt_seal::directory::ledger::OWNER
                && ledger.listed.len() + spool.streams() <= limits::STREAMS
            {
                return Ok(());
            }
            check_streams(ledger, signer, &self.name_some(spool.occupied_from(checked).map(|(_, stream)| stream))?)
        };
        check().or_else(|_| self.refresh().and_then(|()| check()))
    }

    /// Has the store begin a batch, which is then given up.
    pub fn probe_write(&self) -> Result<()> {
        Batch::begin_amending(Session::writing(self.client()), self).map(drop)
    }

    fn check_columns(&self, columns: &[Column], as_drafts: bool) -> Result<bool> {
        let definition = self.state().definition;
        let is_change = definition.with(columns, as_drafts)? != *definition;
        if is_change { self.check_own("add columns to it").map(|()| true) } else { Ok(false) }
    }

    /// Fails where [`Self::add_drafts`] would, also if the store is out of reach.
    pub fn check_drafts(&self, columns: &[Column]) -> Result<()> {
        if self.is_stored() && self.check_columns(columns, true)? {
            return Session::new(self.client()).store.check_owner(self.id());
        }
        self.state().definition.with(columns, true).map(drop)
    }
}

impl Client {
    /// Fails if its role cannot create tables in the store.
    pub fn check_may_create(&self) -> Result<()> {
        if Session::new(self).store.may_create_tables()? {
            return Ok(());
        }
        Err(Error::new(ErrorKind::NotGranted, "this role cannot create tables in the store")
            .with_hint("The store's administrator grants it CREATE on the database."))
    }
}
