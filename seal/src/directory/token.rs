//! Tokens: the tags and keys of some streams, sealed under a holder's key.
//!
//! The store keeps them beside the directory, so a client fetches only its own. The signed fact
//! that names a token's hash is what authenticates it.

use super::Directory;
use super::ledger::{Holder, Issued};
use super::terms::{times, trees};
use crate::crypto::aead::{self, padded_length};
use crate::crypto::keys::{StreamKeys, no_key};
use crate::crypto::prf::{Key, Label, hash};
use crate::error::{Error, Result, verify};
use crate::schema::stream::{Stream, TagColumns};
use std::collections::{HashMap, HashSet};
use timecrypt_core::codec::{Format, FormatError, Reader, Writer};
use timecrypt_core::ids::{ColumnId, Hash, StreamId, Window};
use zeroize::Zeroizing;

/// A token takes no more streams once it has this size.
const TOKEN_BYTES: usize = 4 << 20;

const END: u8 = 0;
const STREAM: u8 = 1;
const STATISTIC: u8 = 2;
const POOL: u8 = 3;

pub fn token_hash(token: &[u8]) -> Hash {
    hash(Label::TOKEN, &[token])
}

fn token_key(holder_key: &Key, salt: &[u8; 16]) -> Key {
    holder_key.derive(Label::TOKEN_KEY, &[salt])
}

impl Directory {
    /// The statistics whose sealed declarations a holder may read.
    pub(super) fn statistics_of(&self, holder: &Holder) -> Result<Vec<ColumnId>> {
        let sealed = self.definition()?.derived.iter().filter(|attribute| attribute.salt.is_some());
        let open = sealed.filter(|attribute| {
            holder.view().is_none_or(|view| attribute.purposes().any(|purpose| attribute.is_open_to(view, purpose)))
        });
        Ok(open.map(|attribute| attribute.id).collect())
    }

    /// A token with what `holder` lacks of the first of `streams`, and how many it took. For a writer
    /// they can be pools.
    pub fn make_token(&self, holder: &Holder, streams: &[StreamId]) -> Result<(Vec<u8>, usize)> {
        let (definition, ledger, view) = (self.definition()?, &self.ledger, holder.view());
        let limits =
            view.map(|view| self.cut(view).map(|cut| (trees(view, definition), cut.windows(&times(view)), cut)));
        let limits = limits.transpose()?;
        // Reserved at once, since growing would leave copies of keys behind.
        let mut plain = Zeroizing::new(Vec::with_capacity(TOKEN_BYTES.min(streams.len() << 14) * 2));
        for id in self.statistics_of(holder)? {
            plain.push(STATISTIC);
            plain.put_unsigned(id.0.into());
            plain.extend(self.columns.key(id, &self.keys)?.expose());
        }
        let shown = view.map(|view| view.tags.clone().unwrap_or_else(|| definition.live().map(|of| of.id).collect()));
        let (mut taken, mut pools) = (0, HashSet::new());
        while let Some(&id) = streams.get(taken).filter(|_| taken == 0 || plain.len() < TOKEN_BYTES) {
            taken += 1;
            plain.push(if ledger.is_pool(id) { POOL } else { STREAM });
            plain.extend(id.0);
            if let Some(stream) = self.stream(id) {
                plain.extend(stream.encode_some_tags(definition, shown.as_deref())?);
            }
            let resolution = view.and_then(|view| view.resolution);
            let pool = resolution.and_then(|resolution| ledger.pool_of(id, resolution));
            let (keyed, is_repeated) = (pool.unwrap_or(id), pool.is_some_and(|pool| !pools.insert(pool)));
            let held = holder.held.get(&id).map(|held| held.generation).or(holder.pools.get(&id).copied());
            // Later columns exist only in the latest generation.
            let is_lacking = |&g: &u32| !is_repeated && (g == ledger.generation_of(keyed) || Some(g) > held);
            let generations: Vec<u32> = ledger.generations(keyed).filter(is_lacking).collect();
            plain.put_unsigned(generations.len() as u64);
            for generation in generations {
                plain.put_unsigned(generation.into());
                let whole = self.stream_keys(keyed, generation)?;
                let from =
                    |windows: &std::ops::Range<Window>| windows.start.max(ledger.floor(keyed, generation))..windows.end;
                match &limits {
                    None => whole.write(&mut plain),
                    Some((trees, windows, cut)) if resolution.is_some() && pool.is_none() => {
                        whole
                            .envelopes(&cut.name)
                            .ok_or_else(no_key)?
                            .restricted(trees, &from(windows))?
                            .write(&mut plain);
                    }
                    Some((trees, windows, _)) => whole.restricted(trees, &from(windows))?.write(&mut plain),
                }
            }
        }
        let length = padded_length(plain.len() + 1);
        plain.resize(length, END);

        let (mut token, salt) = (Format::TOKEN.begin(), crate::crypto::random()?);
        let key = token_key(&self.keys.holder_key(ledger, holder, holder.keyed.len() - 1)?, &salt);
        token.extend(salt);
        token.extend(aead::seal(&key, &self.table, &plain)?);
        Ok((token, taken))
    }

    /// The tokens that this identity has the key of and has not opened, with their holders, by hash.
    fn unopened_tokens(&self) -> HashMap<Hash, (u32, Issued)> {
        let of_holder = |&number: &u32| {
            let holder =
                self.ledger.holder(number).ok().filter(|holder| holder.is_live() || self.ledger.erasable.is_none());
            let known = holder.map_or(0, |holder| self.keys.token_keys(&self.ledger, holder));
            let tokens = holder.map_or(&[][..], |holder| &holder.tokens);
            let tokens = tokens.iter().skip(self.opened.get(&number).copied().unwrap_or(0));
            tokens.take_while(move |token| token.key < known).map(move |token| (token.hash, (number, *token)))
        };
        self.keys.holders.keys().flat_map(of_holder).collect()
    }

    pub fn lacks_tokens(&self) -> bool {
        !self.unopened_tokens().is_empty()
    }

    /// Opens the tokens that [`Self::lacks_tokens`]. `fetch` gets their hashes, and what to hand each token to.
    pub fn open_tokens(
        &mut self,
        fetch: impl FnOnce(&[Hash], &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let mut wanted = self.unopened_tokens();
        fetch(&wanted.keys().copied().collect::<Vec<_>>(), &mut |token| {
            let named = wanted.remove(&token_hash(token));
            let (holder, issued) = named.ok_or_else(|| Error::unverified("A token is not the one that was signed."))?;
            *self.opened.entry(holder).or_default() += 1;
            self.open_token(&self.ledger.holder(holder)?.clone(), issued, token)
        })?;
        verify(wanted.is_empty(), "A token is missing.")?;
        self.open_declarations()
    }

    fn open_token(&mut self, holder: &Holder, issued: Issued, token: &[u8]) -> Result<()> {
        let mut sealed = Format::TOKEN.reader(token)?;
        let key = token_key(&self.keys.holder_key(&self.ledger, holder, issued.key)?, &sealed.array()?);
        let plain = Zeroizing::new(aead::open(&key, &self.table, sealed.rest())?);
        let (mut reader, columns) = (Reader::new(&plain), TagColumns::of(self.definition()?));
        loop {
            let opened = match reader.byte()? {
                END => return Ok(aead::finish_padded(&reader)?),
                STATISTIC => {
                    self.columns.open(ColumnId(reader.number()?), &Key::new(reader.array()?))?;
                    continue;
                }
                POOL => {
                    let id = StreamId(reader.array()?);
                    verify(holder.pools.contains_key(&id), "A token has a pool that the directory does not give it.")?;
                    id
                }
                STREAM => {
                    let id = StreamId(reader.array()?);
                    let is_given = holder.held.contains_key(&id)
                        && issued.writers_entry.is_none_or(|at| self.ledger.listed[&id].generations[0].1 == at);
                    verify(is_given, "A token has a stream that the directory does not give it.")?;
                    self.name(id, Stream::read_tags(&mut reader, &columns)?, holder.view().is_none())?;
                    let resolution = holder.view().and_then(|view| view.resolution);
                    resolution.map_or(id, |resolution| self.ledger.envelope_id(id, resolution))
                }
                _ => return Err(Error::from(FormatError::Invalid("token")).perhaps_newer()),
            };
            for _ in 0..reader.count()? {
                let generation = reader.number()?;
                // Or a writer could choose the keys that follow its own revocation.
                verify(generation <= issued.generation, "A token has keys of a generation that had not begun.")?;
                let keys = StreamKeys::read(&mut reader)?;
                // Or it could spoil those of a pool that was there before.
                let is_spare = self.ledger.is_pool(opened)
                    && issued
                        .writers_entry
                        .is_some_and(|at| self.ledger.listed[&self.ledger.source(opened)].generations[0].1 < at);
                if !is_spare {
                    self.keys.add(opened, generation, keys);
                }
            }
        }
    }
}
