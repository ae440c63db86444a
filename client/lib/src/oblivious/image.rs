//! Packs a table's verified records into an image, and signs it.

use crate::handle::Table;
use crate::handle::session::Session;
use crate::store::images::NextImage;
use std::collections::VecDeque;
use std::time::Duration;
use timecrypt_core::codec::{Format, Reader};
use timecrypt_core::head::Span;
use timecrypt_core::ids::{ColumnId, StreamId, Window};
use timecrypt_core::ladder::index_width;
use timecrypt_core::link::{Link, Positions};
use timecrypt_core::oblivious::image::{PAGE_BYTES, Scope, Shelf, State};
use timecrypt_core::oblivious::pack::{PackError, Packer};
use timecrypt_core::reply::Item;
use timecrypt_core::request::{Grain, Plan, Request, Source, join_positions};
use timecrypt_core::tree::Part;
use timecrypt_seal::crypto::prf::Label;
use timecrypt_seal::data::buckets::describe_seconds;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::directory::log::signed_head_hash;
use timecrypt_seal::error::{Error, Result, verify};
use timecrypt_seal::limits;
use timecrypt_seal::verify::opener::{Event, Wanted};

pub const PAGES_AT_ONCE: usize = 128;
/// Records are read until they have about this many cells, or chunks of this many bytes.
const CELLS_AT_ONCE: u64 = 40_000;
const BYTES_AT_ONCE: u64 = 64 << 20;
/// Where `time_bucket` counts from, in seconds: the start of 2000-01-03.
const ORIGIN: i64 = 946_857_600;

fn unpackable(cause: impl Into<PackError>) -> Error {
    match cause.into() {
        cause @ PackError::TooLarge => Error::limit("cannot build an image of the table")
            .with_detail(cause.to_string())
            .with_hint("Choose a coarser resolution, or leave the points out."),
        cause => Error::unverified(cause.to_string()),
    }
}

struct Packing<'a> {
    table: &'a Table,
    /// A snapshot to read, and the transaction that stores the pages.
    snapshot: Session,
    storing: Session,
    next: NextImage,
    packer: Packer,
}

impl Packing<'_> {
    /// Packs the records of `spans`, whose cells `like` asks for, in order.
    fn pack(&mut self, spans: Vec<(StreamId, Span)>, like: &Request) -> Result<()> {
        let stretch = |(stream, span): (StreamId, Span)| (stream, (span.last.chain, span.first_seq, span.last.seq));
        let mut left: VecDeque<(StreamId, Positions)> = spans.into_iter().map(stretch).collect();
        let mut most = CELLS_AT_ONCE.div_ceil((like.digests.len() + like.extremes.len() + like.chunks.len()) as u64);
        while !left.is_empty() {
            let (mut taken, mut room) = (Vec::new(), most);
            while room > 0
                && let Some((stream, (chain, first, last))) = left.pop_front()
            {
                let end = last.min(first + room - 1);
                if end < last {
                    left.push_front((stream, (chain, end + 1, last)));
                }
                taken.push((stream, (chain, first, end)));
                room -= end - first + 1;
            }
            if !self.pack_some(&taken, like, if most == 1 { limits::WINDOW_BYTES as u64 } else { BYTES_AT_ONCE })? {
                verify(most > 1, "A record is larger than any that a writer makes.")?;
                taken.into_iter().rev().for_each(|stretch| left.push_front(stretch));
                most = most.div_ceil(8);
            }
        }
        Ok(())
    }

    /// False if they take more than `budget`.
    fn pack_some(&mut self, stretches: &[(StreamId, Positions)], like: &Request, budget: u64) -> Result<bool> {
        let (mut streams, only): (Vec<_>, _) = stretches.iter().copied().unzip();
        streams.dedup();
        let (request, mut rows) = (Request { streams, only: join_positions(only), budget, ..like.clone() }, Vec::new());
        let outcome = self.snapshot.read(self.table, &Wanted::sealed(request.clone()), |at, event| {
            if let Event::Sealed(row) = event
                && (row.branch.level == 0 || row.part == Part::Extremes)
            {
                let cells: Vec<_> = row.cells.iter().map(|cell| cell.to_vec()).collect();
                rows.push((request.streams[at], row.branch, row.context.to_vec(), cells));
            }
            Ok(())
        })?;
        if outcome.is_over_budget {
            return Ok(false);
        }
        rows.sort_unstable_by_key(|(stream, branch, ..)| (*stream, branch.last));
        for (stream, branch, context, cells) in rows {
            if let Some(last) = like.extremes.last() {
                let mut by_id = vec![&[][..]; usize::from(last.0) + 1];
                like.extremes.iter().zip(&cells).for_each(|(id, cell)| by_id[usize::from(id.0)] = cell);
                let shelf = if like.grain == Grain::Records { Shelf::Extremes } else { Shelf::Summaries };
                self.packer.extremes(shelf, (stream, &branch), &context, &by_id).map_err(unpackable)?;
            } else if like.digests.is_empty() {
                let cells: Vec<_> = cells.iter().map(Vec::as_slice).collect();
                self.packer.chunks(stream, Link::read(&mut Reader::new(&context))?, &cells).map_err(unpackable)?;
            }
            for (&column, digest) in like.digests.iter().zip(&cells).filter(|(_, digest)| !digest.is_empty()) {
                self.packer.digest(stream, column, digest).map_err(unpackable)?;
            }
            if let Some(pages) = self.packer.take_pages(PAGES_AT_ONCE) {
                self.storing.store.extension()?.put_pages(self.table.id(), &mut self.next, pages)?;
            }
        }
        Ok(true)
    }
}

impl Table {
    /// Every head of the snapshot as it is stored, in the order of their streams.
    fn signed_heads(&self, snapshot: &mut Session) -> Result<Vec<Vec<u8>>> {
        snapshot.heads(self, Vec::new())?;
        let directory = self.state().directory;
        let ids = directory.ledger.with_envelopes(&directory.streams);
        let (verified, mut heads) = (snapshot.heads(self, ids.clone())?.heads, vec![Vec::new(); ids.len()]);
        let mut items_left = ids.len() + 2;
        snapshot.store.read(self.id(), (&Request::heads(ids), u64::MAX), &mut |frame| {
            let mut frame = Format::FRAME.reader(frame)?;
            loop {
                items_left = items_left.checked_sub(1).ok_or_else(|| Error::unverified("The heads do not end."))?;
                if let Item::Head { stream, head } = Item::read(&mut frame)?
                    && verified.get(stream).into_iter().flatten().any(|known| known.hash == signed_head_hash(head))
                {
                    heads[stream] = head.to_vec();
                }
                if frame.rest().is_empty() {
                    return Ok(());
                }
            }
        })?;
        heads.retain(|head| !head.is_empty());
        verify(heads.len() == verified.iter().flatten().count(), "A head changed within one transaction.")
            .map(|()| heads)
    }

    fn width_in_windows(&self, resolution: Duration) -> Result<i64> {
        let window = self.window().as_nanos();
        let width = i32::try_from(resolution.as_nanos() / window).ok();
        width.filter(|&width| width > 0 && resolution.as_nanos().is_multiple_of(window)).map(i64::from).ok_or_else(
            || {
                Error::usage(format!("an image cannot have a resolution of {}", describe_seconds(resolution.as_secs())))
                    .with_hint(format!(
                        "Use a multiple of the table's window, which is {}.",
                        describe_seconds(self.window().as_secs())
                    ))
            },
        )
    }

    /// For the owner: packs the table's present state into a signed image for oblivious queries, and gives
    /// its size in bytes. It serves them once [`Client::mirror`](crate::Client::mirror) has copied it to the second store.
    ///
    /// Ranges and buckets must start and end on multiples of `resolution`, unless the image is
    /// `with_points` and its reader may read them. `None` keeps what the last image had, or else
    /// means the table's window and no points.
    pub fn build_image(&self, resolution: Option<Duration>, with_points: Option<bool>) -> Result<u64> {
        self.check_own("build an image of it")?;
        // Maintenance leaves a table with an image as it is, since the image would not outlast a restatement.
        let scope = Session::writing(self.client()).store.extension()?.begin_image(self.id(), false)?.scope;
        self.absorb()?;
        self.restate_if_due(true)?;
        let width = resolution.map(|resolution| self.width_in_windows(resolution)).transpose()?;
        let (mut storing, mut snapshot) = (Session::writing(self.client()), Session::new(self.client()));
        let next = storing.store.extension()?.begin_image(self.id(), false)?;
        snapshot.isolate();
        let heads = self.signed_heads(&mut snapshot)?;
        let ((last_width, had_points), definition) = (scope.unwrap_or((1, false)), self.state().definition);
        let scope = Scope {
            width: width.unwrap_or(last_width.max(1)),
            origin: Window(ORIGIN / i64::from(definition.window.seconds())),
            has_points: with_points.unwrap_or(had_points),
        };
        let state = State { time: Timestamp::now().0, entries: snapshot.directory_length, scope, heads };
        if let Some(newest) = next.newest.and_then(|root| snapshot.image(self, root).ok())
            && newest.manifest.state == (State { time: newest.manifest.state.time, ..state.clone() })
        {
            return Ok((newest.manifest.pages * PAGE_BYTES) as u64);
        }

        let packer = Packer::new(&state).map_err(unpackable)?;
        let with_chunks: Vec<_> = packer.spans_with_points().map(|(stream, span)| (stream, *span)).collect();
        let spans = state
            .streams()?
            .into_iter()
            .flat_map(|(head, _)| head.spans.into_iter().map(move |span| (head.stream, span)));
        let (all, mut packing) =
            (|source| Plan::uniform(Window::ALL, source), Packing { table: self, snapshot, storing, next, packer });
        let (digests, none) =
            (definition.summed().iter().map(|attribute| attribute.id).collect(), Request::heads(Vec::new()));
        let numbers = definition.stored().into_iter().filter(|field| field.column.kind.is_number());
        let (extremes, width) =
            (Vec::from_iter(numbers.map(|field| field.id)), index_width(definition.window.seconds()));
        let indexed =
            Vec::from_iter(with_chunks.iter().copied().filter(|(_, span)| !span.tail && !extremes.is_empty()));
        for (source, grain) in
            [(Source::Buckets { width, origin: Window(0) }, Grain::Nodes), (Source::Total, Grain::Records)]
        {
            let like = Request { plan: all(source), extremes: extremes.clone(), grain, ..none.clone() };
            indexed.first().map_or(Ok(()), |_| packing.pack(indexed.clone(), &like))?;
        }
        packing.packer.end_index().map_err(unpackable)?;
        let of_digests = Request { plan: all(Source::Total), digests, grain: Grain::Records, ..none.clone() };
        packing.pack(spans.filter(|(_, span)| !span.tail).collect(), &of_digests)?;
        let chunks = (0..definition.width()).map(ColumnId).collect();
        packing.pack(with_chunks, &Request { plan: all(Source::Points), chunks, ..none })?;

        let Packing { mut storing, mut next, packer, .. } = packing;
        let (pages, mut manifest) = packer.finish().map_err(unpackable)?;
        manifest.extend(self.client().home().identity().sign(Label::IMAGE, &[&self.id()[..], &manifest].concat())?);
        let store = storing.store.extension()?;
        store.put_pages(self.id(), &mut next, pages)?;
        let bytes = (next.pages * PAGE_BYTES) as u64;
        store.end_image(self.id(), next, scope, manifest)?;
        storing.commit().map(|()| bytes)
    }

    /// Deletes the store's images of the table.
    pub fn drop_images(&self) -> Result<()> {
        Session::new(self.client()).store.extension()?.drop_images(self.id())
    }
}
