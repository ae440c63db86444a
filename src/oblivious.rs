//! The store's part in oblivious queries: packing images, answering batches, and feeding a mirror.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use pgrx::PgSqlErrorCode;
use pgrx::prelude::*;
use timecrypt_core::digest;
use timecrypt_core::head::{Head, SignedHead};
use timecrypt_core::ids::{ColumnId, StreamId, Window};
use timecrypt_core::link::{Link, Run};
use timecrypt_core::oblivious::batch::Shares;
use timecrypt_core::oblivious::image::{self, PAGE_BYTES, Scope, State};
use timecrypt_core::oblivious::pack::{PackError, Packer};
use timecrypt_core::record::{self, Cells};

use crate::error::{OrRaise, raise};
use crate::read::frames::Frames;
use crate::read::layout::Layout;
use crate::spi::{self, Argument, Plan, Row};

const PAGES_AT_ONCE: usize = 64;
/// Where `time_bucket` counts from, in seconds: the start of 2000-01-03.
const ORIGIN: i64 = 946_857_600;

fn packed<T>(result: Result<T, impl Into<PackError>>) -> T {
    result.map_err(Into::into).unwrap_or_else(|error| {
        let code = match error {
            PackError::TooLarge => PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            _ => PgSqlErrorCode::ERRCODE_DATA_CORRUPTED,
        };
        let hint = (error == PackError::TooLarge).then_some("Choose a coarser resolution, or leave the points out.");
        raise(code, "cannot build an image of the table".into(), error.to_string(), hint)
    })
}

fn state(layout: &Layout, width: i32, has_points: bool) -> State {
    let origin = Window(ORIGIN / i64::from(layout.clock.seconds()));
    let mut state = State { entries: 0, scope: Scope { width: width.into(), origin, has_points }, heads: Vec::new() };
    let sql = format!("SELECT count(*) FROM {}", layout.relation("directory"));
    spi::for_all_rows(&sql, &[], |row| state.entries = row.get::<i64>(0).unwrap_or_default().unsigned_abs());
    let sql = format!("SELECT head FROM {} ORDER BY stream", layout.relation("heads"));
    spi::for_all_rows(&sql, &[], |row| state.heads.push(row.bytes(0).to_vec()));
    state
}

struct Packing<'a> {
    layout: &'a Layout,
    image: i64,
    written: i32,
}

impl Packing<'_> {
    fn write(&mut self, pages: Vec<Vec<u8>>) {
        let sql = format!(
            "INSERT INTO {} SELECT $1, $2 + n - 1, page FROM unnest($3) WITH ORDINALITY AS new(page, n)",
            self.layout.relation("pages")
        );
        let first = self.written;
        self.written += pages.len() as i32;
        Spi::run_with_args(&sql, &[self.image.into(), first.into(), pages.into()]).unwrap_or_else(|e| error!("{e}"));
    }

    /// Hands `take` the rows of `query` in the order that a packer wants.
    fn feed(&mut self, packer: &mut Packer, query: &str, arguments: &[Argument], take: impl Fn(&mut Packer, &Row<'_>)) {
        spi::for_all_rows(&format!("{query} ORDER BY stream, chain, seq"), arguments, |row| {
            take(packer, row);
            packer.take_pages(PAGES_AT_ONCE).into_iter().for_each(|pages| self.write(pages));
        });
    }

    fn digests(&mut self, packer: &mut Packer, columns: &[ColumnId]) {
        let query = format!("SELECT stream{} FROM {}", self.layout.select(columns), self.layout.relation("digests"));
        self.feed(packer, &query, &[], |packer, row| {
            let Some(stream) = row.stream(0) else { return };
            let cells = columns.iter().zip(1..).map(|(&column, at)| (column, row.bytes(at)));
            for (column, digest) in cells.filter(|(_, digest)| !digest.is_empty()) {
                packed(packer.digest(stream, column, digest));
            }
        });
    }

    fn chunks(&mut self, packer: &mut Packer, columns: &[ColumnId]) {
        let spans: Vec<_> = packer.spans_with_points().map(|(stream, span)| (stream, *span)).collect();
        let Some(first) = spans.iter().map(|(_, span)| span.first_window).min() else { return };
        let arguments = [
            Argument::new(self.layout.clock.start(first)),
            Argument::streams(spans.iter().map(|(stream, _)| *stream)),
            Argument::new(spans.iter().map(|(_, span)| span.last.chain.0).collect::<Vec<_>>()),
        ];
        let (select, chunks) = (self.layout.select(columns), self.layout.relation("chunks"));
        let query = format!(
            "SELECT stream, link{select} FROM {chunks} WHERE time >= $1 AND stream = ANY ($2) AND chain = ANY ($3)"
        );
        self.feed(packer, &query, &arguments, |packer, row| {
            let Some(stream) = row.stream(0) else { return };
            let cells: Cells<'_> = (2..row.width()).map(|column| row.bytes(column)).collect();
            packed(packer.chunks(stream, packed(Link::decode(row.bytes(1))), &cells));
        });
    }
}

/// Gives the manifest of the pages that it has written as `image`, or NULL if the newest image is
/// of this state. `summed` says for each column id whether it has digests.
#[pg_extern(sql = false)]
fn pack_image(table_id: &[u8], image: i64, width: i32, with_points: bool, summed: Vec<bool>) -> Option<Vec<u8>> {
    let layout = Layout::load(table_id);
    let state = state(&layout, width.max(1), with_points);
    layout.check_snapshot();
    let (newest, start) =
        (format!("SELECT manifest FROM {} ORDER BY id DESC LIMIT 1", layout.relation("images")), state.encode());
    let is_same = |row: &Row<'_>| {
        if row.bytes(0).starts_with(&start) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    spi::Plan::Once.for_each_row(&newest, &[], is_same).continue_value()?;

    let (mut packer, mut packing) = (packed(Packer::new(&state)), Packing { layout: &layout, image, written: 0 });
    let columns: Vec<_> = (0..=u16::MAX).map(ColumnId).take(summed.len()).collect();
    let with_digests: Vec<_> = columns.iter().copied().filter(|id| summed[usize::from(id.0)]).collect();
    packing.digests(&mut packer, &with_digests);
    packing.chunks(&mut packer, &columns);
    let (pages, manifest) = packed(packer.finish());
    packing.write(pages);
    Some(manifest)
}

#[pg_extern(sql = false)]
fn image_root(manifest: &[u8]) -> Vec<u8> {
    image::root(manifest).to_vec()
}

/// PostgreSQL copies a value several times on its way out, which costs little while it fits the cache.
const ROW_BYTES: usize = 4 * PAGE_BYTES;

#[pg_extern(sql = false)]
fn read_shares(table_id: &[u8], root: &[u8], batch: &[u8]) -> SetOfIterator<'static, Vec<u8>> {
    let (layout, mut id, mut pages) = (Layout::load(table_id), 0_i64, 0);
    let sql = format!(
        "SELECT id, pages FROM timecrypt._image(timecrypt._table($1), $2) JOIN {} USING (id)",
        layout.relation("images")
    );
    Plan::Kept.for_all_rows(&sql, &[table_id, root].map(Argument::new), |row| {
        (id, pages) = row.get(0).zip(row.get(1)).unwrap_or_default();
    });

    let index = |number: i32| number.try_into().unwrap_or(usize::MAX);
    let mut shares = Shares::new(batch, index(pages)).or_raise("batch");
    let sql = format!("SELECT number, page FROM {} WHERE image = $1", layout.relation("pages"));
    Plan::Kept.for_all_rows(&sql, &[Argument::new(id)], |row| {
        shares.add(index(row.get(0).unwrap_or(-1)), row.bytes(1)).or_raise("image");
    });
    let starts = (0..shares.bytes().len()).step_by(ROW_BYTES);
    SetOfIterator::new(starts.map(move |start| shares.bytes()[start..][..ROW_BYTES].to_vec()))
}

fn by_stream(heads: &Array<'_, &[u8]>) -> BTreeMap<StreamId, Head> {
    let decode = |signed| SignedHead::decode(signed).and_then(|signed| Head::decode(signed.head)).or_raise("head");
    heads.iter().flatten().map(decode).map(|head| (head.stream, head)).collect()
}

/// The rows of digests or of chunks that `heads` hold and `known` do not, but for tails. `present` says for each
/// column id whether the relation has it.
#[pg_extern(sql = false)]
fn read_records(
    table_id: &[u8],
    heads: Array<'_, &[u8]>,
    known: Array<'_, &[u8]>,
    of_digests: bool,
    present: Vec<bool>,
    fcinfo: pg_sys::FunctionCallInfo,
) -> SetOfIterator<'static, Vec<u8>> {
    let (layout, mut heads, known) = (Layout::load(table_id), by_stream(&heads), by_stream(&known));
    layout.check_snapshot();
    heads.values_mut().for_each(|head| head.spans.retain(|span| !span.tail));
    let fresh = heads.iter().flat_map(|(&id, head)| {
        head.dead_in(known.get(&id).unwrap_or(&Head::empty(id))).into_iter().map(move |fresh| (id, fresh.windows))
    });
    let column = |(id, &is_there)| if is_there { layout.select(&[ColumnId(id)]) } else { ", NULL::bytea".into() };
    let columns: String = (0..=u16::MAX).zip(&present).map(column).collect();
    let (relation, first) = if of_digests { ("digests", "extremes") } else { ("chunks", "link") };
    let mut frames = Frames::returned_by(fcinfo);
    let _ = layout.fetch(relation, &format!(", {first}{columns}"), fresh.collect(), |row| {
        let array = if of_digests { row.get::<Array<'_, &[u8]>>(1) } else { None };
        let cells: Cells<'_> = (2..row.width()).map(|column| row.bytes(column)).collect();
        let extremes = array.iter().flat_map(Array::iter).map(Option::unwrap_or_default).collect();
        let link = match cells.first() {
            Some(rows) if of_digests => digest::groups(rows).or_raise("digest")[0].first_run().first,
            _ => Link::decode(row.bytes(1)).or_raise("link"),
        };
        let holds =
            |heads: &BTreeMap<_, Head>, id| heads.get(&id).is_some_and(|head| head.span_of(&Run::from(link)).is_some());
        if let Some(stream) = row.stream(0).filter(|&id| holds(&heads, id) && !holds(&known, id)) {
            frames.append(|frame| record::Row { stream, link, cells, extremes }.write(frame));
        }
        ControlFlow::Continue(())
    });
    SetOfIterator::new(frames)
}
