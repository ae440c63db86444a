//! Copies the state of a table's newest image to the second store, which packs its own image of it.
//!
//! Only data crosses, and all of it is checked against signatures, for which no key is needed. So
//! the first store cannot plant a bad record in both images, and watch for the reader who trips on it.

use super::stores::{no_image, of_second};
use super::walk::{Fetched, Pages};
use super::{Image, StandIn};
use crate::catalog::table_id;
use crate::client::Client;
use crate::crypto::prf::Label;
use crate::data::cut::describe_seconds;
use crate::error::{Error, ErrorKind, Result, verify};
use crate::home::seen::{Sighting, went_back};
use crate::read::log_check::LogCheck;
use crate::session::Session;
use crate::store::connection::Statement;
use crate::store::conninfo::StoreAddress;
use crate::table::directory::Directory;
use crate::table::log::{record_leaf, signed_batch_hash, signed_head_hash};
use crate::table::token::token_hash;
use crate::table::{Table, bind_columns};
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;
use timecrypt_core::codec::{self, Reader};
use timecrypt_core::coverage::Coverage;
use timecrypt_core::head::{Head, SignedHead, Span};
use timecrypt_core::ids::{ColumnId, StreamId, Window};
use timecrypt_core::link::{Link, Node};
use timecrypt_core::oblivious::image::{PAGE_BYTES, Place, Shelf, is_coarse};
use timecrypt_core::record::{Cells, Row, read_cells};
use timecrypt_core::reply::Item;
use timecrypt_core::request::Request;
use tokio_postgres::types::Type;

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

/// What the second store has of a table.
struct Known {
    columns: i32,
    /// The SHA-256 of each.
    entries: Vec<Vec<u8>>,
    tokens: Vec<Vec<u8>>,
    heads: Vec<Vec<u8>>,
    /// Of its newest image: the resolution in windows, and whether it has points.
    scope: (Option<i32>, Option<bool>),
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
            mirror.put(table.call("add_access($1, $2, 'read')").bind(Type::NAME, role.clone()))?;
        }
        mirror.second.commit().map_err(of_second).map(|()| mirrored)
    }
}

impl Mirror<'_> {
    fn put(&mut self, call: Statement) -> Result<()> {
        self.second.execute(call).map_err(of_second)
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
        let end = table.call("end_mirror($1, $2, $3, $4)").bind(Type::INT8, same as i64);
        self.put(end.bind(Type::BYTEA_ARRAY, entries).bind(Type::BYTEA_ARRAY, state.heads.clone()))?;

        let built = table.build_image_in(&mut self.second, Some(resolution), Some(state.scope.has_points));
        let is_same = built.map_err(of_second)?.0 == self.image.root;
        verify(is_same, "The image in the first store is not what the signed records give in the second.")?;
        let counts = self.image.streams.iter().map(|(head, _)| fresh(head, old.get(&head.stream)));
        Ok(Mirrored { records: counts.fold(0, u64::saturating_add), resolution, has_points: state.scope.has_points })
    }

    /// Whether the image has this head, or one that can come after it.
    fn follows(&self, (signed, old): (&Vec<u8>, &Head)) -> bool {
        let Ok(SignedHead { batch, .. }) = SignedHead::decode(signed) else { return false };
        let seen = Sighting::of_head(old, signed_head_hash(signed), signed_batch_hash(batch));
        let is_later =
            |at: usize| self.image.manifest.state.heads[at] == *signed || seen.can_precede(&self.image.streams[at].0);
        self.image.index(old.stream).is_some_and(is_later)
    }

    /// Makes the table in the second store, or makes it wide enough.
    fn begin(&mut self) -> Result<Known> {
        let (table, definition) = (self.table, self.table.state().definition);
        let salt = || Statement::new("SELECT (SELECT salt FROM timecrypt.catalog WHERE id = $1)").bytes(table.id());
        if self.second.one(salt(), |row| row.get::<Option<Vec<u8>>>(0)).map_err(of_second)?.is_none() {
            let salt: Vec<u8> = self.first.one(salt(), |row| row.get(0))?;
            verify(table_id(table.owner(), table.name(), &salt) == table.id(), "The table's salt has changed.")?;
            let create =
                table.call("create_table($1, $2, $3, $4, $5, $6, $7)").bind(Type::TEXT, table.name().to_owned());
            let create = create.bytes(table.owner().0).bytes(salt).bind(Type::INT4, definition.window.seconds() as i32);
            self.put(bind_columns(create, &definition, 1))?;
        }
        let known = self.second.one(table.call("begin_mirror($1)"), |row| {
            Ok(Known {
                columns: row.get(0)?,
                entries: row.get(1)?,
                tokens: row.get(2)?,
                heads: row.get(3)?,
                scope: (row.get(4)?, row.get(5)?),
            })
        });
        let known = known.map_err(of_second)?;
        if let Some(width) = u16::try_from(known.columns).ok().filter(|&width| width < definition.width()) {
            self.put(bind_columns(table.call("add_columns($1, $2, $3)"), &definition, width))?;
        }
        Ok(known)
    }

    /// How many of the `known` entries stay, the entries after them, and whether those have a reset.
    fn new_entries(&mut self, known: &[Vec<u8>]) -> Result<(usize, Vec<Vec<u8>>, bool)> {
        let (directory, length) = (self.table.state().directory, self.image.manifest.state.entries);
        // The known directory has no entries' bytes, and its hashes leave their signatures out.
        let mut copy = Directory::new(directory.table, directory.owner, directory.keys.identity.clone())?;
        let (mut entries, mut items, mut reset_at) = (Vec::new(), 0, None);
        self.first.query(self.table.call("read($1, $2)").bytes(Request::heads(Vec::new()).encode(0)), |row| {
            let mut frame = Reader::versioned(row.get(0)?)?;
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
            let call = self.table.call("read_tokens($1, ARRAY[$2])").bytes(hash);
            let token: Vec<u8> = Session::new(self.table.client()).one(call, |row| row.get(0))?;
            verify(token_hash(&token) == hash, "A token is not the one that was signed.")?;
            self.put(self.table.call("put_token($1, $2, $3)").bytes(hash).bytes(token))?;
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
        let declare =
            Statement::new("DECLARE records NO SCROLL CURSOR FOR SELECT timecrypt.read_records($1, $2, $3, $4)");
        let declare = declare.bytes(table.id()).bind(Type::BYTEA_ARRAY, image.manifest.state.heads.clone());
        self.first.queue(declare.bind(Type::BYTEA_ARRAY, known.to_vec()).bind(Type::BOOL, of_digests))?;
        loop {
            let (mut piece, mut pieces) = (codec::versioned(), 0);
            self.first.query(Statement::new(format!("FETCH {PIECES_AT_ONCE} FROM records")), |row| {
                pieces += 1;
                let rows = Reader::versioned(row.get(0)?)?.rest();
                verify(pieces <= PIECES_AT_ONCE && !rows.is_empty(), "A reply has more than was asked for.")?;
                piece.extend_from_slice(rows);
                verify(piece.len() <= MOST_BYTES, "A reply is larger than was asked for.")
            })?;
            if pieces == 0 {
                break;
            }
            self.pass_on(piece, &mut owed, of_digests)?;
        }
        self.first.queue(Statement::new("CLOSE records"))?;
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
            let (mut wanted, mut bytes, mut piece) = (BTreeSet::new(), Vec::new(), codec::versioned());
            for (_, entries) in tails {
                Pages::Wanted(&mut wanted, &mut None).entries(manifest, *entries, |_, _| Ok(()))?;
            }
            let numbers: Vec<_> = wanted.iter().map(|&number| number as i32).collect();
            let (call, length) = (self.table.call("read_pages($1, $2, $3)").bytes(*root), wanted.len() * PAGE_BYTES);
            self.first.query(call.bind(Type::INT4_ARRAY, numbers), |row| {
                bytes.extend_from_slice(row.get(0)?);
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
        let (chunks, digests) = if of_digests { (codec::versioned(), piece) } else { (piece, codec::versioned()) };
        self.pieces += 1;
        let call = self.table.call("put_piece($1, '', $2, '', $3, $4)").bind(Type::INT4, self.pieces);
        let second = &mut self.second;
        let queued = second.drain().and_then(|()| second.queue(call.bytes(chunks).bytes(digests)));
        queued.and_then(|()| second.send()).map_err(of_second)
    }

    /// Counts a piece's rows off, and has them looked up in the signed log.
    fn check(&mut self, piece: &[u8], owed: &mut BTreeMap<StreamId, Owed<'_>>, of_digests: bool) -> Result<()> {
        let (mut reader, label) = (Reader::versioned(piece)?, if of_digests { Label::DIGESTS } else { Label::CHUNKS });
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
