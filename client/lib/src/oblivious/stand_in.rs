//! Takes the store's place in a session, and answers its requests from an image.

use super::no_image;
use super::walk::{Fetched, Found, Pages, Walk};
use crate::handle::Table;
use crate::handle::client::{Round, not_oblivious};
use crate::handle::session::{Received, Receiver, Session, Source};
use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;
use timecrypt_core::codec::Format;
use timecrypt_core::fact::SIGNATURE_BYTES;
use timecrypt_core::head::Head;
use timecrypt_core::ids::{Hash, StreamId};
use timecrypt_core::oblivious::image::{self, Manifest};
use timecrypt_core::reply::Item;
use timecrypt_core::request::Request;
use timecrypt_seal::crypto::prf::Label;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};

/// A manifest that has the expected root and the owner's signature. Its heads have yet to be verified.
pub struct Image {
    pub root: Hash,
    pub manifest: Manifest,
    /// As it is stored.
    pub signed: Vec<u8>,
    /// Of each page.
    pub hashes: Vec<Hash>,
    /// Each head, with the number of its first span.
    pub streams: Vec<(Head, usize)>,
}

impl Image {
    pub fn new(table: &Table, root: Hash, signed: Vec<u8>) -> Result<Self> {
        verify(image::root(&signed) == root, "A manifest is not the one that was asked for.")?;
        if signed.first() < Some(&Format::MANIFEST.version()) {
            return Err(no_image(format!(
                "the image of {:?} is of an earlier release, and is not signed",
                table.name()
            )));
        }
        let (bytes, signature) = signed.split_at(signed.len().saturating_sub(SIGNATURE_BYTES));
        let message = [&table.id()[..], bytes].concat();
        let is_signed = table.owners().iter().any(|owner| owner.verifies(Label::IMAGE, &message, signature));
        verify(is_signed, "An image is not signed by the table's owner.")?;
        let manifest = Manifest::decode(bytes)?;
        let (streams, hashes) = (manifest.state.streams()?, manifest.hashes());
        Ok(Self { root, manifest, signed, hashes, streams })
    }

    pub fn index(&self, stream: StreamId) -> Option<usize> {
        self.streams.binary_search_by_key(&stream, |(head, _)| head.stream).ok()
    }
}

#[derive(Clone)]
pub struct StandIn {
    pub image: Arc<Image>,
    pub round: Round,
    /// What its states are remembered under, since they may rightly be older than the store's.
    name: String,
    /// The requests whose pages are wanted.
    planned: Vec<Request>,
    wanted: BTreeSet<u32>,
    /// Why one of them cannot be answered.
    refusal: Option<Error>,
    fetched: Option<Arc<Fetched>>,
}

impl StandIn {
    pub fn new(image: Arc<Image>, name: String) -> Self {
        Self {
            image,
            round: Round::Whole,
            name,
            planned: Vec::new(),
            wanted: BTreeSet::new(),
            refusal: None,
            fetched: None,
        }
    }

    pub fn of(source: &dyn Source) -> Option<&Self> {
        (source as &dyn Any).downcast_ref()
    }

    /// Answers all that `read` asks of `session`.
    pub fn serve<T>(&mut self, session: &mut Session, read: impl FnOnce(&mut Session) -> T) -> T {
        /// In the gateway an error can unwind, and the session outlast it.
        struct Serving<'a>(&'a mut StandIn, &'a mut Session);

        impl Drop for Serving<'_> {
            fn drop(&mut self) {
                if let Some(Ok(stand_in)) = self.1.source.take().map(|source| (source as Box<dyn Any>).downcast()) {
                    *self.0 = *stand_in;
                }
            }
        }

        session.source = Some(Box::new(self.clone()));
        read(Serving(self, session).1)
    }

    /// Verifies the head of every stream, so that a bad one fails all queries alike. Gives when the
    /// oldest was signed.
    pub fn check_heads(&mut self, table: &Table, session: &mut Session) -> Result<Option<Timestamp>> {
        let (directory, entries) = (table.state().directory, self.image.manifest.state.entries);
        // The owner may have revoked it for what it wrote.
        let mut ended = directory.ledger.holders().filter(|holder| !holder.is_live());
        if ended.any(|holder| {
            directory.ledger.valid_certificate(holder.number, entries, Timestamp::STORABLE.start).is_some()
        }) {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the table's image is older than the revocation of a writer",
            )
            .with_hint("It takes `timecrypt image` and `timecrypt mirror` to make a new one."));
        }
        let listed = directory.ledger.listed.keys().chain(directory.ledger.derived.keys()).copied();
        let all: BTreeSet<_> = listed.chain(self.image.streams.iter().map(|(head, _)| head.stream)).collect();
        self.serve(session, |session| session.heads(table, all.into_iter().collect()))
            .map(|outcome| outcome.counts.as_of)
    }

    pub fn wanted(&self) -> &BTreeSet<u32> {
        &self.wanted
    }

    pub fn refusal(&self) -> Result<()> {
        self.refusal.clone().map_or(Ok(()), Err)
    }

    /// Whether a planned request is for a stream that the image does not have yet.
    pub fn lacks_streams(&self) -> bool {
        self.planned.iter().flat_map(|request| &request.streams).any(|&stream| self.image.index(stream).is_none())
    }

    /// Ends the planning.
    pub fn fill(&mut self, pages: Fetched) {
        self.fetched = Some(Arc::new(pages));
    }
}

impl Source for StandIn {
    fn image_name(&self) -> Option<&str> {
        Some(&self.name)
    }

    /// While planning, notes the pages that a request for records needs, and says that it has.
    fn defers(&mut self, table: &Table, request: &Request) -> Result<bool> {
        let Self { image, round, planned, wanted, refusal, fetched: None, .. } = self else { return Ok(false) };
        if request.plan.windows().is_empty() {
            return Ok(false);
        }
        walk((image, *round), table, request, Pages::Wanted(wanted, refusal), &mut |_, _| Ok(()))?;
        planned.push(request.clone());
        Ok(true)
    }

    /// Nothing that fails here may send a store anything.
    fn reply(&mut self, table: &Table, request: &Request, _known_entries: u64, take: Receiver<'_>) -> Result<()> {
        let (Self { image, planned, fetched, .. }, mut frame) = (&*self, Format::FRAME.begin());
        let mut send = |item: Item<'_>| {
            frame.truncate(1);
            item.write(&mut frame);
            take(Received::Frame(&frame))
        };
        send(Item::Directory(image.manifest.state.entries))?;
        for (stream, &id) in request.streams.iter().enumerate() {
            image.index(id).map_or(Ok(()), |at| send(Item::Head { stream, head: &image.manifest.state.heads[at] }))?;
        }
        match fetched {
            _ if request.plan.windows().is_empty() => Ok(()),
            Some(fetched) if planned.contains(request) => {
                walk((image, self.round), table, request, Pages::Fetched(fetched), &mut |stream, row| {
                    take(Received::Imaged(stream, row))
                })
            }
            // A second batch would show that the first one met such values.
            _ => Err(not_oblivious(
                "Some values are NaN, infinite or too small for their digests, and need their points.",
            )
            .with_hint("Ask for their count, or leave their time out.")),
        }
    }
}

fn walk(
    (image, round): (&Image, Round),
    table: &Table,
    request: &Request,
    pages: Pages<'_>,
    send: Found<'_>,
) -> Result<()> {
    let definition = table.state().definition;
    let mut walk = Walk::new(&image.manifest, &definition, request, pages, send);
    walk.is_of_index = round == Round::Index;
    for (stream, &id) in request.streams.iter().enumerate() {
        let Some((head, first)) = image.index(id).map(|at| &image.streams[at]) else { continue };
        (*first..).zip(&head.spans).try_for_each(|(number, span)| walk.span(stream, head, number, span))?;
    }
    Ok(())
}
