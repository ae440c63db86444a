//! Checks all that the store keeps of one stream against the signed log.
//!
//! Rows are authenticated by their hashes and rollups by adding ciphertext, so no key is needed.
//! That is also why a reader who can forge tags cannot get past it.

use super::replay::Lineage;
use super::report::{Change, Reason, Report};
use crate::handle::session::Session;
use crate::handle::{State, Table};
use crate::read::columns::slices;
use crate::read::subread::{Granularity, Subread};
use crate::store::StreamRow;
use crate::write::envelopes::{closed_until, marks};
use std::collections::BTreeMap;
use std::ops::Range;
use timecrypt_core::codec::Format;
use timecrypt_core::coverage::Coverage;
use timecrypt_core::digest;
use timecrypt_core::head::{Head, Span};
use timecrypt_core::ids::{ChainId, ColumnId, Hash, Window};
use timecrypt_core::link::{Link, Run};
use timecrypt_core::record::Summary;
use timecrypt_core::sum::Sum;
use timecrypt_seal::crypto::prf::{Label, hash};
use timecrypt_seal::data::moments::Precision;
use timecrypt_seal::data::points::{Points, Series};
use timecrypt_seal::data::tally::{Extremes, Tally};
use timecrypt_seal::data::time::{SECOND, Timestamp, hull, intersect, without};
use timecrypt_seal::directory::Ciphers;
use timecrypt_seal::directory::log::record_leaf;
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::record::cipher::{Scratch, StreamCipher};
use timecrypt_seal::record::{chunk, lanes};
use timecrypt_seal::schema::Attribute;

/// A stream may have this many more rows than its head accounts for, such as stale rollups.
const SPARE_ROWS: u64 = 10_000_000;

type Cells<'a> = Vec<&'a [u8]>;

fn cell<'a>(cells: &[&'a [u8]], attribute: &Attribute) -> &'a [u8] {
    cells.get(usize::from(attribute.id.0)).copied().unwrap_or_default()
}

/// What a rollup row or a summary says, and what its records so far add up to.
enum Claim {
    /// Only the hash of each claimed sum is kept, whatever size the store gives it.
    Sums(Vec<(Hash, Sum)>),
    Extremes(Vec<Summed>),
}

/// One column of a summary.
struct Summed {
    claimed: Option<Extremes>,
    merged: Option<Extremes>,
    /// Whether some record has the claimed first point, and the last.
    has_ends: [bool; 2],
}

impl Summed {
    fn add(&mut self, record: &Option<Extremes>) {
        let is_end = same_ends(&self.claimed, record);
        self.has_ends = [0, 1].map(|end| self.has_ends[end] || is_end[end]);
        Extremes::merge(&mut self.merged, record.clone());
    }

    fn is_right(&self) -> bool {
        same(&self.claimed, &self.merged) && self.has_ends == [true; 2]
    }
}

struct Cache {
    runs: Vec<Run>,
    /// How many of its records have come.
    seen: u64,
    claim: Claim,
}

pub struct Records<'a> {
    state: &'a State,
    head: &'a Head,
    lineage: &'a Lineage,
    report: &'a mut Report,
    stored: Vec<Attribute>,
    summed: Vec<Attribute>,
    /// Of the rows of chunks and of digests, for each span.
    coverage: [Vec<Coverage>; 2],
    /// By width, and by the chain and position of the first record.
    caches: BTreeMap<i64, BTreeMap<(ChainId, u64), Cache>>,
    ciphers: Ciphers,
    scratch: Scratch,
    rows_left: u64,
    /// The report's count of faults before this stream.
    earlier_faults: u64,
    /// Around the chunks that came without their digests.
    unpaired: Option<Range<Window>>,
    /// By the event that added them.
    late: BTreeMap<u64, Change>,
}

impl<'a> Records<'a> {
    pub fn new(state: &'a State, head: &'a Head, lineage: &'a Lineage, report: &'a mut Report) -> Result<Self> {
        let coverage = [(); 2].map(|()| head.spans.iter().map(|span| Coverage::new(*span, Window::ALL)).collect());
        let rows_left = SPARE_ROWS.saturating_add(lineage.leaves.len() as u64 * 16);
        let (stored, summed) = (state.definition.stored(), state.definition.summed());
        Ok(Self {
            state,
            head,
            lineage,
            earlier_faults: report.fault_count,
            report,
            stored,
            summed,
            coverage,
            caches: BTreeMap::new(),
            ciphers: Ciphers::new(state.directory.clone(), head.stream),
            scratch: Scratch::default(),
            rows_left,
            unpaired: None,
            late: BTreeMap::new(),
        })
    }

    fn fault(&mut self, windows: Range<Window>, what: &str) {
        let times = self.state.definition.window.times(&windows);
        self.report.fault(Some(self.state.directory.stream_name(self.head.stream)), Some(times), what);
    }

    /// Takes in a row of `read_stream`.
    pub fn row(&mut self, row: StreamRow<'_>) -> Result<()> {
        self.rows_left = self.rows_left.saturating_sub(1);
        verify(self.rows_left > 0, "The rows of a stream do not end.")?;
        let length = self.state.definition.window;
        let (window, width) = (length.window(Timestamp(row.seconds.saturating_mul(SECOND))), row.width);
        let (link, kind) = (row.link, row.kind);
        let width = if kind == 0 { width / i64::from(length.seconds()) } else { width }.max(1);
        let checked = match kind {
            0 => self.rollup(width, &row.digests),
            1 => self.summary(link),
            _ => self.record(window, link, [row.chunks, row.digests, row.extremes]),
        };
        match checked {
            Err(error) if error.kind() == ErrorKind::Unverified => {
                self.fault(window..window.plus(width), &error.as_fault())
            }
            Err(error) if error.kind() != ErrorKind::NotGranted => return Err(error),
            _ => {}
        }
        Ok(())
    }

    /// A cache with a dead record is stale, and readers pass it over.
    fn cache(&mut self, width: i64, runs: Vec<Run>, claim: Claim) -> Result<()> {
        let Some(first) = runs.first().filter(|_| runs.iter().all(|run| self.head.span_of(run).is_some())) else {
            return Ok(());
        };
        verify(self.caches.len() < 64, "The rollups have too many levels.")?;
        self.rows_left = self.rows_left.saturating_sub(runs.len() as u64 - 1);
        let key = (first.last.chain, first.first.node.seq);
        let twice = self.caches.entry(width).or_default().insert(key, Cache { runs, seen: 0, claim }).is_some();
        verify(!twice, "A rollup row is there twice.")
    }

    fn rollup(&mut self, width: i64, digests: &[&[u8]]) -> Result<()> {
        let groups = digest::groups(digests.first().copied().unwrap_or_default())?;
        let runs = groups.iter().flat_map(|group| group.runs()).map(|(run, _)| run).collect();
        let claimed = |attribute| (hash(Label::CHECKSUM, &[cell(digests, attribute)]), Sum::default());
        self.cache(width, runs, Claim::Sums(self.summed.iter().map(claimed).collect()))
    }

    fn cipher(&mut self, span: &Span) -> Result<(&mut StreamCipher, &mut Scratch)> {
        Ok((self.ciphers.of(span.scheme.generation, span.downsampled_width)?, &mut self.scratch))
    }

    /// The columns that a span's records have extremes of.
    fn with_extremes(&self, span: &Span) -> Vec<Attribute> {
        self.summed
            .iter()
            .filter(|attribute| attribute.since <= span.scheme.schema && attribute.is_like_field())
            .cloned()
            .collect()
    }

    fn summary(&mut self, bytes: &[u8]) -> Result<()> {
        let summary = Format::SUMMARY.whole(bytes, Summary::read)?;
        let Some(span) = self.head.span_of(&summary.run).map(|span| self.head.spans[span]) else { return Ok(()) };
        let (attributes, (cipher, _)) = (self.with_extremes(&span), self.cipher(&span)?);
        let open = |attribute: &Attribute| {
            let claimed = cipher.open_summary(attribute, &summary, cell(&summary.cells, attribute))?;
            Ok(Summed { claimed, merged: None, has_ends: [false; 2] })
        };
        let claimed = attributes.iter().map(open).collect::<Result<_>>()?;
        // Under negative widths, apart from the rollups.
        self.cache(-summary.width, vec![summary.run], Claim::Extremes(claimed))
    }

    /// Counts one of a record's rows as present if it is the one that was signed. Gives its span.
    fn authenticate(&mut self, side: usize, window: Window, link: &Link, cells: [&[&[u8]]; 2]) -> Result<Span> {
        let numbered = cells.into_iter().flat_map(|cells| (0..=u16::MAX).map(ColumnId).zip(cells.iter().copied()));
        let (stream, node) = (self.head.stream, &link.node);
        let leaf = record_leaf([Label::CHUNKS, Label::DIGESTS][side], stream, link, numbered);
        let span = self.head.span_of(&Run::from(*link));
        let is_new = span.is_some_and(|span| self.coverage[side][span].add(Run::from(*link)));
        let unsigned =
            ["A chunk is not the one that its writer signed.", "A digest is not the one that its writer signed."];
        let birth = self.lineage.birth(stream, node, leaf).ok_or_else(|| Error::unverified(unsigned[side]))?;
        verify(node.window == window, "A record is stored at another time than its own.")?;
        let span = span.filter(|_| is_new).map(|span| self.head.spans[span]);
        let span = span.ok_or_else(|| Error::unverified("A record is dead, or is there twice."))?;
        // Readers would pass the span over there.
        let is_within =
            if node.seq == span.first_seq { window == span.first_window } else { span.windows().contains(&window) };
        verify(is_within, "A record is not where its head says.")?;

        let windows = window..window.plus(span.downsampled_width.max(1).into());
        let counts = side == usize::from(!span.tail);
        if let Some(unplaced) = birth.unplaced.as_ref().filter(|unplaced| counts && unplaced.is_late(&windows)) {
            let times = self.state.definition.window.times(&windows);
            let late = self.late.entry(birth.event).or_insert_with(|| Change {
                time: unplaced.time,
                signer: unplaced.signer,
                stream: self.state.directory.stream_name(stream),
                times: times.clone(),
                records: 0,
                reason: Reason::LateRows,
            });
            (late.times, late.records) = (hull(late.times.clone(), times), late.records + 1);
        }
        Ok(span)
    }

    fn record(&mut self, window: Window, link: &[u8], [chunks, digests, extremes]: [Cells<'_>; 3]) -> Result<()> {
        self.report.records += 1;
        let of_chunks = (!link.is_empty()).then(|| {
            let link = Link::decode(link)?;
            self.authenticate(0, window, &link, [&chunks, &[]]).map(|span| (link, span.tail))
        });
        let Some(rows) = digests.first().filter(|rows| !rows.is_empty()) else {
            if let Some((_, false)) = of_chunks.transpose()? {
                self.unpaired =
                    self.unpaired.take().into_iter().chain(std::iter::once(window..window.plus(1))).reduce(hull);
            }
            return Ok(());
        };
        let link = digest::groups(rows)?[0].first_run().first;
        let (span, of_chunks) = (self.authenticate(1, window, &link, [&digests, &extremes])?, of_chunks.transpose());

        let attributes = self.with_extremes(&span);
        let opened = self.cipher(&span).and_then(|(cipher, scratch)| {
            let open = |attribute: &Attribute| {
                cipher.open_extremes(attribute.id, attribute.column.kind, &link, cell(&extremes, attribute), scratch)
            };
            attributes.iter().map(open).collect::<Result<Vec<_>>>()
        });
        // Summaries of one bucket can overlap.
        let around = self.caches.iter_mut().flat_map(|(width, caches)| {
            let before = caches.range_mut((link.node.chain, 0)..=(link.node.chain, link.node.seq)).rev();
            before
                .map(|(_, cache)| cache)
                .take_while(|cache| window < cache.runs[0].first.node.window.plus(width.abs()))
        });
        for cache in around {
            let holds = |run: &Run| {
                run.last.chain == link.node.chain && (run.first.node.seq..=run.last.seq).contains(&link.node.seq)
            };
            match (&mut cache.claim, &opened) {
                _ if !cache.runs.iter().any(holds) => continue,
                (Claim::Sums(sums), _) => {
                    let cells = self.summed.iter().map(|attribute| cell(&digests, attribute));
                    sums.iter_mut()
                        .zip(cells)
                        .filter(|(_, cell)| !cell.is_empty())
                        .try_for_each(|((_, sum), cell)| sum.add(cell))?;
                }
                (Claim::Extremes(all), Ok(opened)) => all.iter_mut().zip(opened).for_each(|(all, one)| all.add(one)),
                (Claim::Extremes(_), Err(_)) => continue,
            }
            cache.seen += 1;
        }
        of_chunks?.map_or(Ok(()), |(chunk_link, _)| {
            verify(chunk_link == link, "A record's chunks and digests have different links.")?;
            self.recompute(&span, &link, &chunks, &digests, opened?)
        })
    }

    /// With the keys: checks that the writer's digests and extremes are those of its points.
    fn recompute(
        &mut self,
        span: &Span,
        link: &Link,
        chunks: &[&[u8]],
        digests: &[&[u8]],
        extremes: Vec<Option<Extremes>>,
    ) -> Result<()> {
        let (stored, summed, mut extremes) = (self.stored.clone(), self.summed.clone(), extremes.into_iter());
        let length = self.state.definition.window;
        let head = self.head;
        let ((cipher, scratch), mut points) = (self.cipher(span)?, Points { columns: Vec::new() });
        for attribute in &stored {
            let (kind, rows) = (attribute.column.kind, points.columns.first().map(Series::len));
            let series = match rows.filter(|_| attribute.since > span.scheme.schema) {
                Some(rows) => Series::of_nulls(kind, rows),
                None => chunk::decode(kind, &cipher.open_chunk(attribute.id, link, cell(chunks, attribute), scratch)?)?,
            };
            verify(rows.is_none_or(|rows| rows == series.len()), "The chunks of a record differ in length.")?;
            points.columns.push(series);
        }
        let (window, rows) = (link.node.window, 0..points.len());
        let times = intersect(&length.times(&(window..window.plus(1))), &Timestamp::STORABLE);
        let is_in_order = !rows.is_empty() && points.times().is_sorted() && points.rows_in(&times) == rows;
        verify(is_in_order, "A record's times are out of order, or outside its window.")?;
        for attribute in summed.iter().filter(|attribute| attribute.since <= span.scheme.schema) {
            let groups = digest::groups(cell(digests, attribute))?;
            let is_its_own = groups.iter().flat_map(|group| group.runs()).map(|(run, _)| run).eq([Run::from(*link)]);
            verify(is_its_own, "A digest is not that of its record alone.")?;
            let moments = cipher.open_digest(attribute, &groups[0], head, true)?;
            let sealed =
                Tally { moments, extremes: attribute.is_like_field().then(|| extremes.next()).flatten().flatten() };
            let tally = attribute.tally((&stored, &points), rows.clone(), Precision::Fixed, [true; 2]);
            let is_same =
                same_ends(&sealed.extremes, &tally.extremes) == [true; 2] && same_tally(attribute, &[sealed, tally]);
            verify(is_same, "A record's digests or extremes are not those of its points.")?;
        }
        self.report.recomputed += 1;
        Ok(())
    }

    pub fn finish(mut self) {
        let is_derived = self.state.directory.ledger.derived.contains_key(&self.head.stream);
        for (side, coverage) in std::mem::take(&mut self.coverage).into_iter().enumerate() {
            let is_owed = |span: &Span| if side == 0 { span.downsampled_width == 0 && !is_derived } else { !span.tail };
            for windows in coverage.iter().filter(|coverage| is_owed(coverage.span())).flat_map(Coverage::missing) {
                self.fault(
                    windows,
                    ["Chunks that the head calls live are missing.", "Digests that the head calls live are missing."]
                        [side],
                );
            }
        }
        std::mem::take(&mut self.late).into_values().for_each(|late| self.report.change(late));
        // A record that is missing or changed has been reported, and what follows from that need not be.
        let is_sound = self.report.fault_count == self.earlier_faults;
        if let Some(windows) = self.unpaired.take().filter(|_| is_sound) {
            self.fault(windows, "A record's chunks and digests are stored under different positions.");
        }
        for mut cache in std::mem::take(&mut self.caches).into_values().flat_map(BTreeMap::into_values) {
            let is_whole = cache.seen == cache.runs.iter().map(Run::records).fold(0, u64::saturating_add);
            let is_sum = |(claimed, sum): &mut (Hash, Sum)| {
                *claimed == hash(Label::CHECKSUM, &[&sum.encode().unwrap_or_default()])
            };
            let (is_right, what) = match &mut cache.claim {
                Claim::Sums(sums) if is_whole || is_sound => {
                    (is_whole && sums.iter_mut().all(is_sum), "A rollup row is not the sum of its digests.")
                }
                Claim::Extremes(all) if is_whole => {
                    (all.iter().all(Summed::is_right), "A summary is not that of its records.")
                }
                _ => continue,
            };
            self.report.rollups += 1;
            let windows = cache.runs.iter().map(|run| run.first.node.window..run.last.window.plus(1)).reduce(hull);
            windows.into_iter().filter(|_| !is_right).for_each(|windows| self.fault(windows, what));
        }
    }
}

/// Whether two tallies seal to the same.
pub fn same_tally(attribute: &Attribute, [a, b]: &[Tally; 2]) -> bool {
    let mut parts = lanes::PARTS.into_iter().take(attribute.shape().len());
    parts.all(|part| attribute.encode(&a.moments, part) == attribute.encode(&b.moments, part))
        && same(&a.extremes, &b.extremes)
}

/// Whether the first points are the same, and whether the last are.
fn same_ends(a: &Option<Extremes>, b: &Option<Extremes>) -> [bool; 2] {
    let [a, b] = [a, b].map(|extremes| extremes.as_ref().map(|e| (&e.first, &e.last)).unzip());
    [a.0 == b.0, a.1 == b.1]
}

/// Of several rows at the first or last time, any may stand for them.
fn same(a: &Option<Extremes>, b: &Option<Extremes>) -> bool {
    let [a, b] = [a, b].map(|extremes| extremes.as_ref().map(|e| (&e.min, &e.max, e.first.0, e.last.0)));
    a == b
}

// With the keys: checks that each envelope that claims to be complete is the total of its rows.

impl Report {
    /// `envelopes` is the head of a derived stream, and `rows` that of its source.
    pub(super) fn compare_envelopes(
        &mut self,
        (table, state, session): (&Table, &State, &mut Session),
        [rows, envelopes]: [&Head; 2],
    ) -> Result<()> {
        let (State { directory, definition }, ledger) = (state, &state.directory.ledger);
        let number = ledger.derived[&envelopes.stream].resolution;
        let (cut, stored) = (&ledger.resolution(number).cut, rows.windows().into_iter().chain(envelopes.windows()));
        let (Some(source), Some(stored)) = (directory.stream(rows.stream), stored.reduce(hull)) else { return Ok(()) };
        let stored = cut.around(&intersect(&definition.window.times(&stored), &Timestamp::STORABLE));
        let closed = intersect(&stored, &(Timestamp::STORABLE.start..closed_until(envelopes)));
        let records = rows.spans.iter().chain(&envelopes.spans).map(Span::records).fold(0, u64::saturating_add);

        // A statistic that was declared later may have reached only one side so far.
        let (attributes, spans) = (definition.summed(), || rows.spans.iter().chain(&envelopes.spans));
        let is_on_both = |at: &usize| {
            let is_filled = |span: &Span| !span.tail && attributes[*at].since <= span.scheme.schema;
            attributes[*at].derivation.as_ref().is_none_or(|of| of.lacks.is_empty() && spans().all(is_filled))
        };
        let compared: Vec<usize> = (0..attributes.len()).filter(is_on_both).collect();
        let complete = without(&[closed], &[marks(envelopes), definition.lost(cut, Timestamp::now())].concat())
            .into_iter()
            .map(|times| cut.within(&times));
        for times in complete.filter(|times| !times.is_empty()).flat_map(|times| slices(cut, times, records)) {
            let mut buckets = BTreeMap::<Timestamp, [Vec<Tally>; 2]>::new();
            for (side, granularity) in
                [Granularity::Points, Granularity::Envelopes(number, cut.clone())].into_iter().enumerate()
            {
                let subread = Subread::new(ledger, std::slice::from_ref(source), times.clone(), granularity);
                for (start, tallies) in session.totals(table, state, subread, &cut.buckets)? {
                    buckets.entry(start).or_default()[side] = tallies;
                }
            }
            for (start, sides) in buckets {
                let tallies = |at: usize| sides.each_ref().map(|side| side.get(at).cloned().unwrap_or_default());
                self.envelopes += 1;
                if !compared.iter().all(|&at| same_tally(&attributes[at], &tallies(at))) {
                    let (stream, bucket) = (directory.stream_name(envelopes.stream), start..Timestamp(start.0 + 1));
                    self.fault(Some(stream), Some(cut.around(&bucket)), "An envelope is not the total of its rows.");
                }
            }
        }
        Ok(())
    }
}
