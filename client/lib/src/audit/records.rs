//! Checks all that the store keeps of one stream against the signed log, and against its trees.
//!
//! Rows are authenticated by their hashes, and rollups and nodes by adding ciphertext, so no key is needed.

use super::replay::Lineage;
use super::report::{Change, Reason, Report};
use crate::handle::State;
use crate::store::{Kept, StreamRow};
use crate::write::pieces::Sealed;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use timecrypt_core::codec::Reader;
use timecrypt_core::digest;
use timecrypt_core::head::{Head, Span};
use timecrypt_core::ids::{ChainId, ColumnId, Hash, Window};
use timecrypt_core::link::{Link, Positions, Run};
use timecrypt_core::sum::Sum;
use timecrypt_core::tree::{Branch, Part, Proof, cell_hash};
use timecrypt_seal::data::course::Course;
use timecrypt_seal::data::moments::Precision;
use timecrypt_seal::data::points::{Points, Series};
use timecrypt_seal::data::tally::{Extremes, Tally};
use timecrypt_seal::data::time::{SECOND, Timestamp, hull, intersect};
use timecrypt_seal::directory::Ciphers;
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::record::cipher::{Scratch, StreamCipher};
use timecrypt_seal::record::proof::{part_hashes, prove};
use timecrypt_seal::record::{chunk, lanes};
use timecrypt_seal::schema::Attribute;

/// A stream may have this many more rows than its head accounts for, such as stale rollups.
const SPARE_ROWS: u64 = 10_000_000;

fn cell<'a>(cells: &[&'a [u8]], attribute: &Attribute) -> &'a [u8] {
    cells.get(usize::from(attribute.id.0)).copied().unwrap_or_default()
}

fn hash_if_any(cell: &[u8]) -> Option<Hash> {
    (!cell.is_empty()).then(|| cell_hash(cell))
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
        let [claimed, merged] = [&self.claimed, &self.merged].map(|of| course(of).and_then(Course::tangle));
        same(&self.claimed, &self.merged) && self.has_ends == [true; 2] && claimed == merged
    }
}

/// What a rollup's row or a node says of its records, and what those that have come add up to.
struct Claim {
    positions: Vec<Positions>,
    windows: Range<Window>,
    seen: u64,
    /// By column id. Only the hash of each claimed sum is kept, whatever size the store gives it.
    sums: Vec<(Option<Hash>, Sum)>,
    /// Empty without a summary, or without its keys.
    extremes: Vec<Summed>,
}

pub struct Records<'a> {
    state: &'a State,
    head: &'a Head,
    lineage: &'a Lineage,
    report: &'a mut Report,
    stored: Vec<Attribute>,
    summed: Vec<Attribute>,
    /// For the rows of chunks and of digests, for each span: the positions that have come, with their links' windows.
    present: [Vec<BTreeMap<u64, [Window; 2]>>; 2],
    /// The live branches that the roots lead to and that have not come, by chain, level and last position.
    expected: HashMap<(ChainId, u8, u64), Branch>,
    /// For each record of a tail that has come: its hash, and the one that it gives for the record before.
    tails: BTreeMap<(ChainId, u64), ([Hash; 2], Window)>,
    /// By a rollup's width or minus a node's level, and by the chain and position of the first record.
    claims: BTreeMap<i64, BTreeMap<(ChainId, u64), Claim>>,
    ciphers: Ciphers,
    scratch: Scratch,
    rows_left: u64,
    /// The report's count of faults before this stream.
    earlier_faults: u64,
    /// Around the chunks that came without their digests.
    unpaired: Option<Range<Window>>,
    has_stray_nodes: bool,
    /// By the event that added them.
    late: BTreeMap<u64, Change>,
}

fn place(branch: &Branch) -> (ChainId, u8, u64) {
    (branch.last.chain, branch.level, branch.last.seq)
}

impl<'a> Records<'a> {
    pub fn new(state: &'a State, head: &'a Head, lineage: &'a Lineage, report: &'a mut Report) -> Result<Self> {
        let (tails, claims, scratch, unpaired, has_stray_nodes, late) = Default::default();
        Ok(Self {
            state,
            head,
            lineage,
            earlier_faults: report.fault_count,
            report,
            stored: state.definition.stored(),
            summed: state.definition.summed(),
            present: [(); 2].map(|()| vec![BTreeMap::new(); head.spans.len()]),
            expected: head.spans.iter().map(|span| (place(&span.root), span.root)).collect(),
            tails,
            claims,
            ciphers: Ciphers::new(state.directory.clone(), head.stream),
            scratch,
            rows_left: SPARE_ROWS
                .saturating_add(lineage.vouched.saturating_add(lineage.leaves.len() as u64).saturating_mul(16)),
            unpaired,
            has_stray_nodes,
            late,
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
        let window = length.window(Timestamp(row.seconds.saturating_mul(SECOND)));
        let (windows, checked) = match row.kept {
            Kept::Rollup(seconds) => {
                let width = (seconds / i64::from(length.seconds())).max(1);
                (window..window.plus(width), self.rollup(width, &row.digests))
            }
            Kept::Node(level) => {
                let level = u8::try_from(level).ok().filter(|&level| level > 0);
                let Some(branch) = level.and_then(|level| self.expected.remove(&(row.chain, level, row.seq))) else {
                    self.has_stray_nodes = true;
                    return Ok(());
                };
                (branch.reach(0), self.node(&branch, &row))
            }
            Kept::Record => (window..window.plus(1), self.record(window, &row)),
        };
        match checked {
            Err(error) if error.kind() == ErrorKind::Unverified => self.fault(windows, &error.as_fault()),
            Err(error) if error.kind() != ErrorKind::NotGranted => return Err(error),
            _ => {}
        }
        Ok(())
    }

    fn claim(&mut self, key: i64, claim: Claim) -> Result<()> {
        verify(self.claims.len() < 64, "The rollups have too many levels.")?;
        self.rows_left = self.rows_left.saturating_sub(claim.positions.len() as u64 - 1);
        let (chain, first, _) = claim.positions[0];
        verify(
            self.claims.entry(key).or_default().insert((chain, first), claim).is_none(),
            "A rollup row is there twice.",
        )
    }

    /// A row with a dead record is stale, and the store passes it over.
    fn rollup(&mut self, width: i64, digests: &[&[u8]]) -> Result<()> {
        let groups = digest::groups(digests.first().copied().unwrap_or_default())?;
        let runs: Vec<_> = groups.iter().flat_map(|group| group.runs()).map(|(run, _)| run).collect();
        let windows = runs.iter().map(|run| run.first.node.window..run.last.window.plus(1)).reduce(hull);
        let Some(windows) = windows.filter(|_| runs.iter().all(|run| self.head.span_of(run).is_some())) else {
            return Ok(());
        };
        let claimed = (0..self.state.definition.width())
            .map(|id| digests.get(usize::from(id)).and_then(|cell| hash_if_any(cell)));
        let (positions, sums) =
            (runs.iter().map(Run::positions).collect(), claimed.map(|hash| (hash, Sum::default())).collect());
        self.claim(width, Claim { positions, windows, seen: 0, sums, extremes: Vec::new() })
    }

    fn node(&mut self, branch: &Branch, row: &StreamRow<'_>) -> Result<()> {
        let unsigned = "A node is not the one that its writer signed.";
        verify(part_hashes(branch.level, row.parts) == branch.hashes, unsigned)?;
        let spans = || self.head.spans.iter().filter(|span| span.last.chain == branch.last.chain);
        let is_live =
            |child: &Branch| spans().any(|span| span.first_seq <= child.last.seq && child.first_seq <= span.last.seq);
        self.expected
            .extend(branch.children(row.parts[0])?.into_iter().filter(is_live).map(|child| (place(&child), child)));
        let Some(&span) = spans().find(|span| span.covers(branch) && branch.has(Part::Digests)) else { return Ok(()) };

        let (mut of_digests, salt) = (Proof::decode(row.parts[1])?, Proof::decode(row.parts[2])?.context);
        let has_its_digests = row.digests.is_empty() || prove(&[], &row.digests) == row.parts[1];
        verify(has_its_digests && prove(salt, &row.extremes) == row.parts[2], unsigned)?;
        let claimed =
            (0..self.state.definition.width()).map(|id| Ok((of_digests.hash_of(ColumnId(id))?, Sum::default())));
        let (sums, attributes) = (claimed.collect::<Result<_>>()?, self.with_extremes(&span));
        let extremes = self.cipher(&span).and_then(|(cipher, _)| {
            let open = |attribute: &Attribute| {
                let claimed = cipher.open_summary(attribute, (branch, salt), cell(&row.extremes, attribute))?;
                Ok(Summed { claimed, merged: None, has_ends: [false; 2] })
            };
            attributes.iter().map(open).collect::<Result<Vec<_>>>()
        });
        let (positions, failure) =
            (vec![(branch.last.chain, branch.first_seq, branch.last.seq)], extremes.as_ref().err().cloned());
        let claim =
            Claim { positions, windows: branch.reach(0), seen: 0, sums, extremes: extremes.unwrap_or_default() };
        self.claim(-i64::from(branch.level), claim).and(failure.map_or(Ok(()), Err))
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

    /// Counts one of a record's rows as present if it is the one that was signed. Gives its span.
    fn authenticate(&mut self, of_chunks: bool, window: Window, record: &Sealed<'_>) -> Result<Span> {
        let (Sealed { stream, link, .. }, side) = (record, usize::from(!of_chunks));
        let (stream, node, span) = (*stream, &link.node, self.head.span_of(&Run::from(*link)));
        let is_new = span.is_some_and(|span| {
            self.present[side][span].insert(node.seq, [link.previous.window, node.window]).is_none()
        });
        let unsigned =
            ["A chunk is not the one that its writer signed.", "A digest is not the one that its writer signed."];
        let birth = self
            .lineage
            .birth(stream, node, record.leaf(of_chunks))
            .ok_or_else(|| Error::unverified(unsigned[side]))?;
        verify(node.window == window, "A record is stored at another time than its own.")?;
        let span = span.filter(|_| is_new).map(|span| self.head.spans[span]);
        let span = span.ok_or_else(|| Error::unverified("A record is dead, or is there twice."))?;
        // Readers would pass the span over there.
        let is_within =
            if node.seq == span.first_seq { window == span.first_window } else { span.windows().contains(&window) };
        verify(is_within, "A record is not where its head says.")?;

        let windows = window..window.plus(span.downsampled_width.max(1).into());
        if let Some(unplaced) =
            birth.unplaced.as_ref().filter(|unplaced| of_chunks == span.tail && unplaced.is_late(&windows))
        {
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

    /// Checks that the proofs in a row are those of its cells, and that its tree has their hashes.
    fn check_branch(&mut self, record: &Sealed<'_>, previous: Option<Hash>, row: &StreamRow<'_>) -> Result<()> {
        let (node, hashes) = (record.link.node, part_hashes(0, row.parts));
        verify(
            (row.chain, row.seq) == (node.chain, node.seq),
            "A record is stored under another position than its own.",
        )?;
        let is_proven = record.parts(previous.as_ref()).iter().zip(row.parts).all(|(made, stored)| made == stored);
        verify(is_proven, "A record's proofs are not those of its values.")?;
        self.tails.extend(previous.map(|previous| ((node.chain, node.seq), ([hashes[0], previous], node.window))));
        let is_there = |part: &usize| !row.parts[*part].is_empty();
        let is_same = |branch: Branch| {
            branch.last == node && (0..3).filter(is_there).all(|part| branch.hashes[part] == hashes[part])
        };
        verify(
            self.expected.remove(&(node.chain, 0, node.seq)).is_none_or(is_same),
            "A record is not the one that its tree has.",
        )
    }

    fn record(&mut self, window: Window, row: &StreamRow<'_>) -> Result<()> {
        self.report.records += 1;
        let (StreamRow { chunks, digests, extremes, .. }, stream) = (row, self.head.stream);
        let (has_chunks, rows) = (!row.parts[0].is_empty(), digests.first().filter(|rows| !rows.is_empty()));
        let lists = [(chunks, has_chunks), (digests, rows.is_some()), (extremes, rows.is_some())];
        let record = |link| Sealed {
            stream,
            link,
            cells: lists.map(|(cells, is_there)| if is_there { cells[..].into() } else { Default::default() }),
        };
        let of_chunks = has_chunks.then(|| {
            let mut context = Reader::new(Proof::decode(row.parts[0])?.context);
            let link = Link::read(&mut context)?;
            let span = self.authenticate(true, window, &record(link))?;
            Ok::<_, Error>((link, span.tail.then(|| context.array()).transpose()?))
        });
        let Some(rows) = rows else {
            return match of_chunks.transpose()? {
                Some((link, previous @ Some(_))) => self.check_branch(&record(link), previous, row),
                Some(_) => {
                    self.unpaired =
                        self.unpaired.take().into_iter().chain(std::iter::once(window..window.plus(1))).reduce(hull);
                    Ok(())
                }
                None => Ok(()),
            };
        };
        let link = digest::groups(rows)?[0].first_run().first;
        let (span, of_chunks) = (self.authenticate(false, window, &record(link))?, of_chunks.transpose());

        let attributes = self.with_extremes(&span);
        let opened = self.cipher(&span).and_then(|(cipher, scratch)| {
            let open =
                |attribute: &Attribute| cipher.open_extremes(attribute, &link, cell(extremes, attribute), scratch);
            attributes.iter().map(open).collect::<Result<Vec<_>>>()
        });
        let (chain, seq) = (link.node.chain, link.node.seq);
        for (_, claim) in
            self.claims.values_mut().filter_map(|claims| claims.range_mut((chain, 0)..=(chain, seq)).next_back())
        {
            if claim.positions.iter().any(|&(of, first, last)| of == chain && (first..=last).contains(&seq)) {
                let mut present = claim.sums.iter_mut().zip(digests).filter(|(_, cell)| !cell.is_empty());
                present.try_for_each(|((_, sum), cell)| sum.add(cell))?;
                match &opened {
                    Ok(opened) => claim.extremes.iter_mut().zip(opened).for_each(|(all, one)| all.add(one)),
                    Err(_) => claim.extremes.clear(),
                }
                claim.seen += 1;
            }
        }
        let of_chunks = of_chunks?;
        verify(
            of_chunks.is_none_or(|(other, _)| other == link),
            "A record's chunks and digests have different links.",
        )?;
        self.check_branch(&record(link), None, row)?;
        of_chunks.map_or(Ok(()), |_| self.recompute(&span, &link, chunks, digests, opened?))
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
                None => chunk::decode(kind, &cipher.open_chunk(attribute, link, cell(chunks, attribute), scratch)?)?,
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

    /// The windows in which a span lacks records.
    fn missing(span: &Span, present: &BTreeMap<u64, [Window; 2]>) -> Vec<Range<Window>> {
        let (mut next, mut from, mut missing) = (span.first_seq, span.first_window, Vec::new());
        for (&seq, &[previous, window]) in present.iter().chain([(&(span.last.seq + 1), &[span.last.window; 2])]) {
            missing.extend((seq > next).then_some(from..previous.plus(1)));
            (next, from) = (seq + 1, window);
        }
        missing
    }

    pub fn finish(mut self) {
        let (head, is_derived) = (self.head, self.state.directory.ledger.derived.contains_key(&self.head.stream));
        for (side, present) in std::mem::take(&mut self.present).into_iter().enumerate() {
            let is_owed = |span: &Span| if side == 0 { span.downsampled_width == 0 && !is_derived } else { !span.tail };
            let what =
                ["Chunks that the head calls live are missing.", "Digests that the head calls live are missing."][side];
            for (span, present) in head.spans.iter().zip(&present).filter(|(span, _)| is_owed(span)) {
                Self::missing(span, present).into_iter().for_each(|windows| self.fault(windows, what));
            }
        }
        for node in std::mem::take(&mut self.expected).into_values().filter(|branch| branch.level > 0) {
            self.fault(node.reach(0), "A node that the head leads to is missing.");
        }
        let tails = std::mem::take(&mut self.tails);
        for (&(chain, seq), &([_, previous], window)) in &tails {
            if tails.get(&(chain, seq - 1)).is_some_and(|([hash, _], _)| *hash != previous) {
                self.fault(window..window.plus(1), "A record of the tail does not name the one before.");
            }
        }
        std::mem::take(&mut self.late).into_values().for_each(|late| self.report.change(late));
        // A record that is missing or changed has been reported, and what follows from that need not be.
        let is_sound = self.report.fault_count == self.earlier_faults;
        if let Some(windows) = self.unpaired.take().filter(|_| is_sound) {
            self.fault(windows, "A record's chunks and digests are stored under different positions.");
        } else if self.has_stray_nodes && is_sound {
            self.report.fault(
                Some(self.state.directory.stream_name(head.stream)),
                None,
                "A node is in no tree, or is there twice.",
            );
        }
        for (key, claims) in std::mem::take(&mut self.claims) {
            for mut claim in claims.into_values() {
                let records =
                    claim.positions.iter().map(|(_, first, last)| last - first + 1).fold(0, u64::saturating_add);
                let is_sum =
                    |(claimed, sum): &mut (Option<Hash>, Sum)| *claimed == sum.encode().as_deref().map(cell_hash);
                if claim.seen != records && !is_sound {
                    continue;
                }
                self.report.rollups += u64::from(key > 0);
                if claim.seen != records || !claim.sums.iter_mut().all(is_sum) {
                    let what = if key > 0 {
                        "A rollup row is not the sum of its digests."
                    } else {
                        "A node is not the sum of its digests."
                    };
                    self.fault(claim.windows, what);
                } else if !claim.extremes.iter().all(Summed::is_right) {
                    self.fault(claim.windows, "A summary is not that of its records.");
                }
            }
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
    let scale =
        a.iter().flat_map(|e| [&e.min, &e.max]).filter_map(|value| value.as_f64()).map(f64::abs).fold(0.0, f64::max);
    let are_alike = course(a).zip(course(b)).is_none_or(|(a, b)| a.is_like(b, scale));
    let [a, b] = [a, b].map(|extremes| extremes.as_ref().map(|e| (&e.min, &e.max, e.first.0, e.last.0)));
    a == b && are_alike
}

fn course(extremes: &Option<Extremes>) -> Option<&Course> {
    extremes.as_ref()?.course.as_deref()
}
