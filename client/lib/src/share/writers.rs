//! Certificates, which let a device write without the owner's identity.
//!
//! A store can hide a revocation from a writer, so certificates expire.

use crate::handle::Table;
use std::time::Duration;
use timecrypt_core::fact::{Fact, Terms, WriterTerms};
use timecrypt_core::ids::StreamId;
use timecrypt_seal::crypto::identity::PublicKey;
use timecrypt_seal::data::time::{SECOND, Timestamp};
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::amendment::Amendment;
use timecrypt_seal::directory::ledger::Holder;
use timecrypt_seal::directory::terms::Filter;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::Role;
use timecrypt_seal::schema::stream::{Stream, Tags};

const MAX_NEW_STREAMS: usize = 100_000;

/// A writer that the owner has authorised.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Writer {
    /// Its identity.
    pub key: PublicKey,
    /// Which streams it may write and read. With [`Filter::all`] it may also create streams.
    pub filter: Filter,
    /// How many those are now.
    pub streams: u64,
    /// When its certificate ends, unless it is renewed.
    pub expires: Timestamp,
    /// How long each renewal lasts.
    pub lifetime: Duration,
}

impl Writer {
    /// The usual lifetime of a certificate: 30 days.
    pub const LIFETIME: Duration = Duration::from_secs(30 * 86_400);
}

pub(super) fn certificates(directory: &Directory) -> impl Iterator<Item = (&Holder, &WriterTerms)> {
    directory
        .ledger
        .holders()
        .filter(|holder| holder.is_live())
        .filter_map(|holder| Some((&**holder, holder.writer()?)))
}

/// Renews all certificates, or those that are half spent.
pub fn renew(amendment: &mut Amendment, all: bool) -> Result<()> {
    let (directory, now) = (amendment.directory.clone(), Timestamp::now().0);
    for (holder, terms) in certificates(&directory) {
        let lifetime = i64::from(terms.lifetime) * SECOND;
        if all || holder.expiry(u64::MAX).0 < now + lifetime / 2 {
            amendment.add(Fact::Expiry { holder: holder.number, time: now + lifetime })?;
        }
    }
    Ok(())
}

/// A writer for some streams cannot create any, so the owner lists those that `filter` names in full.
fn list_named_streams(amendment: &mut Amendment, filter: &Filter) -> Result<()> {
    let directory = amendment.directory.clone();
    let definition = directory.definition()?;
    let tags = definition
        .live()
        .filter(|attribute| attribute.column.role == Role::Tag)
        .map(|attribute| attribute.column.name.as_str());
    let unnamed: Vec<_> = tags.filter(|tag| filter.tags().all(|(named, _)| named != *tag)).collect();
    if !unnamed.is_empty() {
        return directory.streams.iter().any(|stream| filter.matches(stream)).then_some(()).ok_or_else(|| {
            Error::usage("no stream matches, and a writer for some streams cannot create any").with_hint(format!(
                "Give a value for {} as well, and the stream is created now.",
                unnamed.join(" and ")
            ))
        });
    }
    let too_many = || Error::limit(format!("a writer can be given at most {MAX_NEW_STREAMS} streams by name"));
    let stream = |tags: Tags| directory.identify(&Stream { id: StreamId([0; 16]), tags, listed: 0 }, definition);
    let mut new = filter
        .combinations(MAX_NEW_STREAMS)
        .ok_or_else(too_many)?
        .into_iter()
        .map(stream)
        .collect::<Result<Vec<_>>>()?;
    new.retain(|stream| directory.stream(stream.id).is_none());
    amendment.list(&new)
}

impl Table {
    /// Lets `key` write, read and delete the streams that `filter` matches. Each renewal of its
    /// certificate lasts for `lifetime`. A stream that someone else creates later is added to it.
    pub fn add_writer(&self, key: PublicKey, filter: &Filter, lifetime: Duration) -> Result<()> {
        self.check_own("add a writer")?;
        let lifetime = u32::try_from(lifetime.as_secs()).ok().filter(|&seconds| seconds > 0);
        let lifetime = lifetime.ok_or_else(|| Error::usage("a certificate must last from 1 second to 100 years"))?;
        if self.state().directory.owners.has(key) {
            return Err(Error::usage("that is the owner's own key"));
        }
        let key = self.client().present_key(key)?;
        // A writer cannot settle drafts.
        self.refresh()?;
        self.add_columns(&self.columns())?;
        self.amend("add a writer", |amendment| {
            let directory = amendment.directory.clone();
            let filter = filter.checked(directory.definition()?)?;
            let terms = WriterTerms { key: key.0, is_table_wide: filter.is_all(), lifetime };
            match certificates(&directory).find(|(_, known)| known.key == key.0) {
                Some((holder, known)) if *known == terms && directory.filter(holder)? == filter => {}
                Some(_) => {
                    return Err(Error::new(ErrorKind::AlreadyExists, "that key is a writer of the table already")
                        .with_hint("To change its streams or lifetime, revoke it and add it again."));
                }
                None => {
                    if !filter.is_all() {
                        list_named_streams(amendment, &filter)?;
                    }
                    amendment.add_holder(Terms::Writer(terms), &filter)?;
                }
            }
            renew(amendment, false)
        })
    }

    /// Renews every certificate now. [`Self::maintain`] renews those that are half spent.
    pub fn renew_writers(&self) -> Result<()> {
        self.amend("renew certificates", |amendment| renew(amendment, true))
    }

    /// Ends a certificate, and moves its streams to a new generation. The writer may still hold the
    /// keys of what was written before, until [`Self::rekey`].
    pub fn revoke_writer(&self, key: PublicKey) -> Result<()> {
        let mut has_tried = false;
        self.amend("revoke a writer", |amendment| {
            let holder = certificates(&amendment.directory)
                .find(|(_, terms)| terms.key == key.0)
                .map(|(holder, _)| holder.number);
            match (holder, std::mem::replace(&mut has_tried, true)) {
                (Some(holder), _) => amendment.add(Fact::End { holder }),
                (None, has_tried) if has_tried || self.has_strayed_to(amendment, key)? => Ok(()),
                (None, _) => Err(Error::new(ErrorKind::NotFound, "that key is not a writer of the table")),
            }
        })
    }

    /// The writers that the owner has authorised or, for a writer, itself.
    pub fn writers(&self) -> Result<Vec<Writer>> {
        self.refresh()?;
        let directory = self.state().directory;
        let describe = |(holder, terms): (&Holder, &WriterTerms)| {
            Ok(Writer {
                key: PublicKey(terms.key),
                filter: directory.filter(holder)?,
                streams: if terms.is_table_wide { directory.streams.len() } else { holder.held.len() } as u64,
                expires: holder.expiry(u64::MAX),
                lifetime: Duration::from_secs(terms.lifetime.into()),
            })
        };
        let me = self.client().home().identity();
        certificates(&directory)
            .filter(|(_, terms)| self.is_own() || me.of(PublicKey(terms.key)).is_some())
            .map(describe)
            .collect()
    }
}
