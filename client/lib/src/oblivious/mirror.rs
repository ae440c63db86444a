//! Copies the state of a table's newest image to the second store, which packs its own image of it.
//!
//! Only data crosses, and all of it is checked against signatures, for which no key is needed. So
//! the first store cannot plant a bad record in both images, and watch for the reader who trips on it.

use super::stand_in::{Image, StandIn};
use super::walk::{Fetched, Pages};
use super::{no_image, of_second};
use crate::handle::Table;
use crate::handle::client::Client;
use crate::handle::session::Session;
use crate::read::pager::LogCheck;
use crate::store::conninfo::StoreAddress;
use crate::store::images::CopyState;
use crate::store::{Access, Store};
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;
use timecrypt_core::codec::{self, Format, Reader};
use timecrypt_core::coverage::Coverage;
use timecrypt_core::head::{Head, SignedHead, Span};
use timecrypt_core::ids::{ColumnId, StreamId, Window};
use timecrypt_core::link::{Link, Node};
use timecrypt_core::oblivious::image::{PAGE_BYTES, Place, Shelf, is_coarse};
use timecrypt_core::record::{Cells, Row, read_cells};
use timecrypt_core::reply::Item;
use timecrypt_core::request::Request;
use timecrypt_seal::crypto::prf::Label;
use timecrypt_seal::data::buckets::describe_seconds;
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::keyring::token_hash;
use timecrypt_seal::directory::listing::Listing;
use timecrypt_seal::directory::log::{record_leaf, signed_batch_hash, signed_head_hash};
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::verify::{SeenState, went_back};

/// Each is about 32 KiB.
const PIECES_AT_ONCE: usize = 128;
const TAILS_AT_ONCE: usize = 64;
/// Of what is read at once.
const MOST_BYTES: usize = 512 << 20;
/// The log comes a whole batch at a time, so it pays to check many rows at once.
const ROWS_AT_ONCE: u64 = 900_000;

/// How [`Client::mirror`] is to go about it.
#[derive(Debug, Clone, Default)]
pub struct MirrorOptions {
    readers: Vec<String>,
    takes_new_scope: bool,
}

impl MirrorOptions {
    /// Gives nobody access, and keeps the scope.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets this role of the second store read the copy.
    #[must_use]
    pub fn reader(mut self, role: &str) -> Self {
        self.readers.push(role.to_owned());
        self
    }

    /// Accepts an image whose resolution or points differ from the last one's, which is otherwise
    /// [`ErrorKind::Unconfirmed`]. Nobody signs those, and they decide which queries fail.
    #[must_use]
    pub fn new_scope(self) -> Self {
        Self { takes_new_scope: true, ..self }
    }
}

/// What [`Client::mirror`] did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mirrored {
    /// The records that it copied.
    pub records: u64,
    /// The image's resolution.
    pub resolution: Duration,
    /// Whether the image has all points.
    pub has_points: bool,
}

struct Mirror<'a> {
    table: &'a Table,
    image: &'a Image,
    first: Session,
    second: Session,
    log: LogCheck,
    unchecked: u64,
    pieces: i32,
}

impl Client {
    /// Brings `second` to the state of the newest image of a table, and has it pack the same image.
    /// It takes no key of the table, only trust in its owner. The role at `second` comes to own the copy.
    pub fn mirror(&self, name: &str, second: StoreAddress, options: &MirrorOptions) -> Result<Mirrored> {
        let (second, table) = (self.at_second(second)?, self.table_without_keys(name)?);
        let mut first = Session::new(self);
        first.isolate();
        first.memory()?;
        let root = *first.roots(&table)?.first().ok_or_else(|| no_image("the first store has no image to mirror"))?;
        let image = Arc::new(first.image(&table, root)?);
        Session::new(self).heads(&table, Vec::new())?;
        StandIn::new(image.clone(), format!("mirror {}", second.store_name())).check_heads(&table, &mut first)?;

        let (second, log) = (Session::writing(&second), LogCheck::default());
        let mut mirror = Mirror { table: &table, image: &image, first, second, log, unchecked: 0, pieces: 0 };
        let mirrored = mirror.copy(options)?;
        for role in &options.readers {
            mirror.at_second(|store| store.set_access(table.id(), role, Access::Read, false))?;
        }
        mirror.second.commit().map_err(of_second).map(|()| mirrored)
    }
}

impl Mirror<'_> {
    /// Calls `work` with the second store, and waits for what it has queued.
    fn at_second<T>(&mut self, work: impl FnOnce(&mut dyn Store) -> Result<T>) -> Result<T> {
        let store = &mut *self.second.store;
        work(store).and_then(|done| store.drain().map(|()| done)).map_err(of_second)
    }

    fn copy(&mut self, options: &MirrorOptions) -> Result<Mirrored> {
        let (table, state) = (self.table, &self.image.manifest.state);
        let known = self.begin()?;
        let resolution = Duration::from_secs(table.window().as_secs().saturating_mul(state.scope.width.unsigned_abs()));
        if let (Some(width), Some(has_points)) = known.scope
            && (width.into(), has_points) != (state.scope.width, state.scope.has_points)
            && !options.takes_new_scope
        {
            let (every, points) =
                (describe_seconds(resolution.as_secs()), if state.scope.has_points { "all" } else { "no" });
            return Err(Error::new(ErrorKind::Unconfirmed, "the image has another scope than the last one")
                .with_detail(format!(
                    "It has totals per {every} and {points} points. Its owner should confirm that."
                )));
        }
        let (same, entries, is_reset) = self.new_entries(&known.entries)?;
        self.tokens(&known.tokens)?;
        let decode = |signed: &Vec<u8>| Head::decode(SignedHead::decode(signed)?.head).map(|head| (head.stream, head));
        let old = known.heads.iter().map(decode).collect::<codec::Result<BTreeMap<_, _>>>()?;
        // This home may be new, and remember less than the second store.
        if !is_reset
            && (same < known.entries.len() || !known.heads.iter().zip(old.values()).all(|old| self.follows(old)))
        {
            return Err(went_back("an image"));
        }
        self.rows(&known.heads, &old, false)?;
        self.rows(&known.heads, &old, true)?;
        self.log.settle(table, &mut self.first)?;
        self.at_second(|store| store.extension()?.end_mirror(table.id(), same, &entries, &state.heads))?;

        let has_points = Some(state.scope.has_points);
        let (root, _) =
            self.at_second(|store| store.extension()?.build_image(table.id(), Some(resolution), has_points))?;
        let is_same = root == self.image.root;
        verify(is_same, "The image in the first store is not what the signed records give in the second.")?;
        let counts = self.image.streams.iter().map(|(head, _)| fresh(head, old.get(&head.stream)));
        Ok(Mirrored { records: counts.fold(0, u64::saturating_add), resolution, has_points: state.scope.has_points })
    }

    /// Whether the image has this head, or one that can come after it.
    fn follows(&self, (signed, old): (&Vec<u8>, &Head)) -> bool {
        let Ok(SignedHead { batch, .. }) = SignedHead::decode(signed) else { return false };
        let seen = SeenState::of_head(old, signed_head_hash(signed), signed_batch_hash(batch));
        let is_later =
            |at: usize| self.image.manifest.state.heads[at] == *signed || seen.can_precede(&self.image.streams[at].0);
        self.image.index(old.stream).is_some_and(is_later)
    }

    /// Makes the table in the second store, or makes it wide enough.
    fn begin(&mut self) -> Result<CopyState> {
        let (table, definition) = (self.table, self.table.state().definition);
        if self.at_second(|store| store.extension()?.read_salt(table.id()))?.is_none() {
            let salt = self.first.store.extension()?.read_salt(table.id())?.unwrap_or_default();
            let listing = Listing::new(table.owner(), table.name(), &salt);
            verify(listing.id == table.id(), "The table's salt has changed.")?;
            self.at_second(|store| store.queue_table(&listing, &definition))?;
        }
        let known = self.at_second(|store| store.extension()?.begin_mirror(table.id()))?;
        if let Some(width) = u16::try_from(known.columns).ok().filter(|&width| width < definition.width()) {
            self.at_second(|store| store.queue_columns(table.id(), &definition, width))?;
        }
        Ok(known)
    }

    /// How many of the `known` entries stay, the entries after them, and whether those have a reset.
    fn new_entries(&mut self, known: &[Vec<u8>]) -> Result<(usize, Vec<Vec<u8>>, bool)> {
        let (directory, length) = (self.table.state().directory, self.image.manifest.state.entries);
        // The known directory has no entries' bytes, and its hashes leave their signatures out.
        let mut copy = Directory::new(directory.table, directory.owner, directory.keys.identity.clone())?;
        let (mut entries, mut items, mut reset_at) = (Vec::new(), 0, None);
        self.first.store.read(directory.table, Request::heads(Vec::new()).encode(0), &mut |frame| {
            let mut frame = Format::FRAME.reader(frame)?;
            loop {
                items += 1;
                verify(items <= directory.len() + 2, "The directory does not end.")?;
                if let (Item::Entry(entry), true) = (Item::read(&mut frame)?, items <= length) {
                    let reset = copy.ledger.reset;
                    copy.apply(entry)?;
                    reset_at = (copy.ledger.reset > reset).then_some(entries.len()).or(reset_at);
                    entries.push(entry.to_vec());
                }
                if frame.rest().is_empty() {
                    return Ok(());
                }
            }
        })?;
        verify(Some(copy.tip()) == directory.hash_at(length), "The directory is not the one that was shown before.")?;
        let same = entries.iter().zip(known).take_while(|(entry, known)| openssl::sha::sha256(entry)[..] == known[..]);
        let same = same.count();
        Ok((same, entries.split_off(same), reset_at >= Some(same)))
    }

    fn tokens(&mut self, known: &[Vec<u8>]) -> Result<()> {
        let (directory, known) =
            (self.table.state().directory, known.iter().map(Vec::as_slice).collect::<HashSet<_>>());
        let named = directory.ledger.holders().flat_map(|holder| &holder.tokens).map(|token| token.hash);
        for hash in named.filter(|hash| !known.contains(&hash[..])).collect::<HashSet<_>>() {
            // The directory may be newer than the snapshot.
            let mut found = None;
            Session::new(self.table.client()).store.read_tokens(directory.table, &[hash], &mut |token| {
                let is_it = token_hash(token) == hash && found.replace(token.to_vec()).is_none();
                verify(is_it, "A token is not the one that was signed.")
            })?;
            let token = found.ok_or_else(|| Error::unverified("A token is missing."))?;
            self.at_second(|store| store.queue_token(directory.table, hash, token))?;
        }
        Ok(())
    }

    /// Copies the rows of digests or of chunks that the image's heads hold and `known` do not.
    fn rows(&mut self, known: &[Vec<u8>], old: &BTreeMap<StreamId, Head>, of_digests: bool) -> Result<()> {
        let (table, image) = (self.table, self.image);
        let mut owed: BTreeMap<_, _> = image
            .streams
            .iter()
            .map(|(head, _)| (head.stream, Owed::new(head, old.get(&head.stream), of_digests)))
            .collect();
        if !of_digests {
            self.tails(&mut owed)?;
        }
        let is_paid = |owed: &BTreeMap<_, Owed<'_>>| owed.values().all(|owed| owed.rows == 0);
        if is_paid(&owed) {
            return Ok(());
        }
        self.first.store.extension()?.open_records(table.id(), &image.manifest.state.heads, known, of_digests)?;
        loop {
            let (mut piece, mut pieces) = (Format::PIECE.begin(), 0);
            self.first.store.extension()?.fetch_records(PIECES_AT_ONCE, &mut |fetched| {
                pieces += 1;
                let rows = Format::PIECE.reader(fetched)?.rest();
                verify(pieces <= PIECES_AT_ONCE && !rows.is_empty(), "A reply has more than was asked for.")?;
                piece.extend_from_slice(rows);
                verify(piece.len() <= MOST_BYTES, "A reply is larger than was asked for.")
            })?;
            if pieces == 0 {
                break;
            }
            self.pass_on(piece, &mut owed, of_digests)?;
        }
        self.first.store.extension()?.close_records()?;
        if !is_paid(&owed) {
            return Err(Error::new(ErrorKind::Unavailable, "the first store lacks records of its newest image")
                .with_detail(
                    "Rows have been compacted, changed or deleted since it was built, or the store has lost them.",
                )
                .with_hint("The table's owner builds a new one with `timecrypt image`."));
        }
        Ok(())
    }

    /// Takes the tails from the image's own pages, since writers keep compacting them away.
    fn tails(&mut self, owed: &mut BTreeMap<StreamId, Owed<'_>>) -> Result<()> {
        let Image { root, manifest, streams, .. } = self.image;
        let spans = streams
            .iter()
            .flat_map(|(head, first)| (*first..).zip(&head.spans).map(|(n, span)| (head.stream, n, span)));
        let tails = spans.filter(|(stream, _, span)| span.tail && !owed[stream].has(&span.last));
        let entries = |n, span: &Span| (Shelf::Points, Place::before(n, span.first_window), Place::of(n, &span.last));
        let tails: Vec<_> = tails.map(|(stream, number, span)| (stream, entries(number, span))).collect();
        for tails in tails.chunks(TAILS_AT_ONCE) {
            let (mut wanted, mut bytes, mut piece) = (BTreeSet::new(), Vec::new(), Format::PIECE.begin());
            for (_, entries) in tails {
                Pages::Wanted(&mut wanted, &mut None).entries(manifest, *entries, |_, _| Ok(()))?;
            }
            let numbers: Vec<_> = wanted.iter().map(|&number| number as i32).collect();
            let length = wanted.len() * PAGE_BYTES;
            self.first.store.extension()?.read_pages(self.table.id(), *root, numbers, &mut |page| {
                bytes.extend_from_slice(page);
                verify(bytes.len() <= length.min(MOST_BYTES), "A reply is larger than was asked for.")
            })?;
            verify(bytes.len() == length, "Pages of an image are missing.")?;
            let fetched = Fetched::new(bytes, &wanted.into_iter().map(Some).collect::<Vec<_>>());
            for &(stream, entries) in tails {
                Pages::Fetched(&fetched).entries(manifest, entries, |_, body| {
                    let mut reader = Reader::new(body);
                    let (link, cells) = (Link::read(&mut reader)?, read_cells(&mut reader)?);
                    if !owed[&stream].has(&link.node) {
                        Row { stream, link, cells, extremes: Cells::new() }.write(&mut piece);
                    }
                    Ok(())
                })?;
            }
            self.pass_on(piece, owed, false)?;
        }
        Ok(())
    }

    /// The second store inserts one piece while the next is read and checked.
    fn pass_on(&mut self, piece: Vec<u8>, owed: &mut BTreeMap<StreamId, Owed<'_>>, of_digests: bool) -> Result<()> {
        self.check(&piece, owed, of_digests)?;
        let (chunks, digests) =
            if of_digests { (Format::PIECE.begin(), piece) } else { (piece, Format::PIECE.begin()) };
        self.pieces += 1;
        let second = self.second.store.extension()?;
        let queued = second.drain().and_then(|()| second.queue_mirrored(self.table.id(), self.pieces, chunks, digests));
        queued.and_then(|()| second.send()).map_err(of_second)
    }

    /// Counts a piece's rows off, and has them looked up in the signed log.
    fn check(&mut self, piece: &[u8], owed: &mut BTreeMap<StreamId, Owed<'_>>, of_digests: bool) -> Result<()> {
        let (mut reader, label) =
            (Format::PIECE.reader(piece)?, if of_digests { Label::DIGESTS } else { Label::CHUNKS });
        while !reader.rest().is_empty() {
            let row = Row::read(&mut reader)?;
            let is_owed = owed.get_mut(&row.stream).is_some_and(|owed| owed.take(&row));
            verify(is_owed && (of_digests || row.extremes.is_empty()), "A record was not asked for, or comes twice.")?;
            let cells =
                [&row.cells, &row.extremes].map(|cells| (0..=u16::MAX).map(ColumnId).zip(cells.iter().copied()));
            let leaf = record_leaf(label, row.stream, &row.link, cells.into_iter().flatten());
            self.log.add_leaf(row.stream, &row.link, Some(leaf));
            self.unchecked += 1;
        }
        if self.unchecked >= ROWS_AT_ONCE {
            self.unchecked = 0;
            self.log.settle(self.table, &mut self.first)?;
        }
        Ok(())
    }
}

/// How many records `new` holds that `old` does not.
fn fresh(new: &Head, old: Option<&Head>) -> u64 {
    let stretches = new.dead_in(old.unwrap_or(&Head::empty(new.stream)));
    stretches.iter().fold(0, |sum, stretch| sum.saturating_add(stretch.seqs.end() - stretch.seqs.start() + 1))
}

/// The rows of one kind that a stream's new head holds and its old one does not.
struct Owed<'a> {
    /// With the spans that have such rows.
    new: Head,
    old: Option<&'a Head>,
    seen: Vec<Coverage>,
    /// How many have yet to come.
    rows: u64,
}

impl<'a> Owed<'a> {
    fn new(head: &Head, old: Option<&'a Head>, of_digests: bool) -> Self {
        let has_rows = |span: &&Span| if of_digests { !span.tail } else { !is_coarse(head, span) };
        let new = Head { spans: head.spans.iter().filter(has_rows).copied().collect(), ..Head::empty(head.stream) };
        let rows = fresh(&new, old);
        Self { seen: new.spans.iter().map(|span| Coverage::new(*span, Window::ALL)).collect(), new, old, rows }
    }

    /// Whether the old head holds this record.
    fn has(&self, node: &Node) -> bool {
        self.old.is_some_and(|old| old.spans.iter().any(|span| span.has(node)))
    }

    fn take(&mut self, row: &Row<'_>) -> bool {
        let run = row.link.into();
        let is_owed = !self.has(&row.link.node) && self.new.span_of(&run).is_some_and(|span| self.seen[span].add(run));
        self.rows -= u64::from(is_owed);
        is_owed
    }
}
