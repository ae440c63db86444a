//! Oblivious queries: two stores that do not collude answer, and neither learns what was asked.
//!
//! A query runs twice against a stand-in for the store. The first time, the stand-in shows only heads
//! and notes which pages of the image each request needs. One batch fetches those. The second time
//! it finds sums and chunks in them. The table's owner has packed the pages from verified records, and
//! has signed their hashes.
//!
//! Whatever depends on the query can fail only where no store sees it: a query that cannot be planned
//! still sends each of its batches, and nothing is sent after the last. What a store can make fail is checked
//! in full whatever was asked: every head before the batch, and every bucket of the batch.

mod image;
pub mod mirror;
pub mod stand_in;
pub mod walk;

use crate::handle::Table;
use crate::handle::client::{Client, not_oblivious};
use crate::handle::client::{Concealed, Concealer, Round};
use crate::handle::session::Session;
use crate::read::selection::check_age;
use crate::store::EachValue;
use crate::store::conninfo::StoreAddress;
pub(crate) use stand_in::{Image, StandIn};
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use timecrypt_core::ids::Hash;
use timecrypt_core::oblivious::batch::{Batch, Class, xor};
use timecrypt_core::oblivious::image::{PAGE_BYTES, page_hash};
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::sync::lock;
use walk::Fetched;

/// What an oblivious client has besides its first store.
pub(crate) struct Second {
    client: Client,
    /// That of every batch, if it is fixed.
    class: Option<Class>,
    /// The last image of each table.
    images: Mutex<HashMap<Hash, Arc<Image>>>,
}

impl Client {
    fn at_second(&self, second: StoreAddress) -> Result<Self> {
        let ours = self.address().endpoints();
        if second.endpoints().iter().any(|endpoint| ours.contains(endpoint)) {
            return Err(Error::usage("the second store is on the same server as the first")
                .with_hint("It must be a server that someone else runs."));
        }
        Ok(self.at(second))
    }

    /// A client whose queries are oblivious: unless its store and `second` collude, neither learns
    /// which streams, fields, times or statistics it asks about. Scans that search for nothing, changes and
    /// whatever else would name a stream fail with [`ErrorKind::NotOblivious`].
    ///
    /// A store does see the size of a query's batch: 16, 64, 256, 1,024 or 4,096 pages. With
    /// `batch_pages` every batch has that size, and a query that needs more fails.
    pub fn oblivious(&self, second: StoreAddress, batch_pages: Option<usize>) -> Result<Self> {
        let unknown = || Error::usage("a batch must have 16, 64, 256, 1024 or 4096 pages");
        let class = batch_pages.map(|pages| Class::of(pages).ok_or_else(unknown)).transpose()?;
        Ok(self.with_concealer(Second { client: self.at_second(second)?, class, images: Mutex::default() }))
    }
}

impl Second {
    /// The class of a batch for this many pages, and whether they fit it.
    fn class_for(&self, pages: usize) -> (Class, Result<()>) {
        let classes = if self.class.is_some() { self.class.as_slice() } else { &Class::ALL };
        if let Some(&class) = classes.iter().find(|class| pages <= class.pages()) {
            return (class, Ok(()));
        }
        let largest = classes[classes.len() - 1];
        let detail = format!("It needs {pages} pages of the image, and a batch has at most {}.", largest.pages());
        (largest, Err(not_oblivious(detail).with_hint("Ask for fewer streams, fields or buckets.")))
    }
}

impl Concealer for Second {
    /// `session` keeps the image for its later queries, and never reaches a store.
    fn run(
        &self,
        (table, session): (&Table, &mut Session),
        max_age: Option<Duration>,
        rounds: &[Round],
        read: &mut dyn FnMut(&mut Session, usize) -> Result<()>,
    ) -> Result<Concealed> {
        // What has been seen is recalled before any store is asked.
        session.isolate();
        session.memory()?;
        let mut stores = Stores::new(table, self);
        let mut stand_in = match session.fixed_sources.get(&table.id()).and_then(|source| StandIn::of(&**source)) {
            Some(unused) => unused.clone(),
            None => StandIn::new(stores.common_image()?, format!("image {}", self.client.store_name())),
        };
        session.fixed_sources.insert(table.id(), Box::new(stand_in.clone()));
        let image = stand_in.image.clone();
        // Of all streams, or a store could hold some back and see whose queries fail.
        let as_of = stand_in.check_heads(table, session)?;
        check_age(as_of, max_age)?;

        let (mut outcome, mut lacks_streams, mut last) = (Ok(()), false, None::<(usize, StandIn)>);
        for (number, &round) in rounds.iter().enumerate() {
            if let Some((before, mut stand_in)) = last.take() {
                outcome = stand_in.serve(session, |session| read(session, before));
            }
            let mut stand_in = stand_in.clone();
            stand_in.round = round;
            let planned = outcome.and_then(|()| stand_in.serve(session, |session| read(session, number)));
            let (class, fits) = self.class_for(stand_in.wanted().len());
            outcome = planned.and(stand_in.refusal()).and(fits);
            lacks_streams |= stand_in.lacks_streams();
            let pages =
                stores.fetch(&image, (class, round), if outcome.is_ok() { stand_in.wanted() } else { &NO_PAGES })?;
            stand_in.fill(pages);
            last = outcome.is_ok().then_some((number, stand_in));
        }
        let (requests, bytes) = stores.close();
        last.map_or(outcome, |(number, mut stand_in)| stand_in.serve(session, |session| read(session, number)))?;
        Ok(Concealed { requests, bytes, as_of, lacks_streams })
    }
}

static NO_PAGES: BTreeSet<u32> = BTreeSet::new();

// All that an oblivious query says to its two stores.

/// An honest store has two.
const MOST_IMAGES: usize = 16;

impl Session {
    /// The roots of a table's images, newest first.
    pub(super) fn roots(&mut self, table: &Table) -> Result<Vec<Hash>> {
        let mut roots = Vec::new();
        self.store.extension()?.read_roots(table.id(), &mut |root| {
            roots.push(root.try_into().map_err(|_| Error::unverified("A root is not a hash."))?);
            verify(roots.len() <= MOST_IMAGES, "The list of images does not end.")
        })?;
        Ok(roots)
    }

    pub(super) fn image(&mut self, table: &Table, root: Hash) -> Result<Image> {
        Image::new(table, root, self.store.extension()?.read_manifest(table.id(), root)?)
    }
}

pub fn no_image(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::NotFound, message).with_hint("The table's owner builds one with `timecrypt image`.")
}

/// Says that an error is not of the usual store.
pub fn of_second(error: Error) -> Error {
    let detail = error.detail().map(|detail| format!(" {detail}")).unwrap_or_default();
    error.with_detail(format!("That is the second store.{detail}"))
}

/// XORs a store's rows, one after the other, into all of `joined`.
fn join(mut joined: &mut [u8], read: impl FnOnce(EachValue<'_>) -> Result<()>) -> Result<()> {
    const WRONG: &str = "A store's shares have the wrong length.";
    read(&mut |shares| {
        let part = joined.split_off_mut(..shares.len()).filter(|part| !part.is_empty());
        part.map(|part| xor(part, shares)).ok_or_else(|| Error::unverified(WRONG))
    })?;
    verify(joined.is_empty(), WRONG)
}

pub struct Stores<'a> {
    table: &'a Table,
    second: &'a Second,
    sessions: [Session; 2],
    requests: u64,
    bytes: usize,
}

impl<'a> Stores<'a> {
    pub fn new(table: &'a Table, second: &'a Second) -> Self {
        Self { table, second, sessions: [table.client(), &second.client].map(Session::new), requests: 0, bytes: 0 }
    }

    /// The newest image that both stores have.
    pub fn common_image(&mut self) -> Result<Arc<Image>> {
        let (table, [first, second]) = (self.table, &mut self.sessions);
        // The second store gets an image after the first, so it is asked before.
        let theirs = match second.roots(table) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            roots => roots.map_err(of_second)?,
        };
        let ours = first.roots(table)?;
        let root = *ours.iter().find(|root| theirs.contains(root)).ok_or_else(|| match ours[..] {
            [] => no_image(format!("the table {:?} has no image for oblivious queries", table.name())),
            _ => Error::new(
                ErrorKind::Unavailable,
                format!("the two stores have no image of {:?} in common", table.name()),
            )
            .with_hint("`timecrypt mirror` brings the second store up to date."),
        })?;
        // All new entries, and all tokens of this identity.
        self.requests += 2 + first.heads(table, Vec::new())?.counts.requests;

        if let Some(image) = lock(&self.second.images).get(&table.id()).filter(|image| image.root == root) {
            return Ok(image.clone());
        }
        let image = Arc::new(first.image(table, root)?);
        (self.requests, self.bytes) = (self.requests + 1, image.signed.len());
        lock(&self.second.images).insert(table.id(), image.clone());
        Ok(image)
    }

    /// Fetches pages. A store knows how its own answer differs from the right one, and this fails
    /// exactly if it does: so failing tells it nothing.
    pub fn fetch(&mut self, image: &Image, (class, round): (Class, Round), wanted: &BTreeSet<u32>) -> Result<Fetched> {
        let pages = if round == Round::Index { image.manifest.index_pages() } else { image.manifest.pages };
        if pages == 0 {
            return Ok(Fetched::default());
        }
        let batch = Batch::new(class, pages, wanted, openssl::rand::rand_priv_bytes)?;
        let Batch { requests, buckets } = if round == Round::Index { batch.of_first(pages) } else { batch };
        let ([ours, theirs], [first, second], table) = (requests, &mut self.sessions, self.table.id());
        let (first, second, mut joined) =
            (first.store.extension()?, second.store.extension()?, vec![0; class.share_bytes()]);
        // Both scan at once, and each is heard out whatever the other does.
        let started = second.start_shares(table, image.root, theirs);
        let of_first = join(&mut joined, |visit| first.read_shares(table, image.root, ours, visit));
        let of_other = started.and_then(|started| join(&mut joined, |visit| second.finish_shares(started, visit)));
        of_first.and(of_other.map_err(of_second))?;
        (self.requests, self.bytes) = (self.requests + 2, self.bytes + 2 * joined.len());

        // The same work for every bucket, and no early end.
        let (zeros, mut is_right) = (page_hash(&[0; PAGE_BYTES]), true);
        for (page, bytes) in buckets.iter().zip(joined.chunks(PAGE_BYTES)) {
            is_right &= page_hash(bytes) == page.map_or(zeros, |page| image.hashes[page as usize]);
        }
        verify(is_right, "The shares of the two stores do not add up to pages of their image.").map_err(|error| {
            error.with_hint("If a store's pages are damaged, `timecrypt.drop_images` there makes room for new ones.")
        })?;
        Ok(Fetched::new(joined, &buckets))
    }

    /// Gives the number of round trips, and the bytes of manifest and shares.
    pub fn close(self) -> (u64, u64) {
        (self.requests, self.bytes as u64)
    }
}
