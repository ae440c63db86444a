//! Which of its views an identity answers a read from.
//!
//! This only plans, and explains a refusal. What enforces a view is that other keys are not there.

use super::note::Note;
use super::subread::{Granularity, Subread};
use crate::handle::Table;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use timecrypt_core::fact::{Opens, ViewTerms};
use timecrypt_core::ids::{ColumnId, StreamId};
use timecrypt_seal::crypto::keys::Purpose;
use timecrypt_seal::data::buckets::{Buckets, Cut};
use timecrypt_seal::data::time::{Ranges, Timestamp, common, intersect, union, without};
use timecrypt_seal::directory::Directory;
use timecrypt_seal::directory::ledger::Holder;
use timecrypt_seal::directory::terms::times;
use timecrypt_seal::error::{Error, ErrorKind, Result};
use timecrypt_seal::schema::Attribute;
use timecrypt_seal::schema::statistics::Form;
use timecrypt_seal::schema::stream::Stream;

/// What a read takes.
pub struct Needs<'a> {
    pub columns: &'a [Attribute],
    /// The key trees that would do in place of the columns' points, if any would.
    pub trees: Option<Vec<(&'a Attribute, Purpose)>>,
    pub buckets: Option<&'a Buckets>,
    /// The tags that it selects or groups by.
    pub tags: Vec<ColumnId>,
}

/// Streams that are read alike: the places of their holders, and the times that pools answer for them.
type Alike = BTreeMap<(Vec<usize>, Vec<(Timestamp, Timestamp)>), Vec<Arc<Stream>>>;

fn ends(times: Ranges) -> Vec<(Timestamp, Timestamp)> {
    times.into_iter().map(|times| (times.start, times.end)).collect()
}

impl Needs<'_> {
    fn is_shown_by(&self, view: &ViewTerms) -> bool {
        self.tags.iter().all(|&tag| view.shows(tag))
    }
}

pub struct Reach<'a> {
    directory: &'a Directory,
    /// Whether it has all keys of all streams.
    is_whole: bool,
    holders: Vec<&'a Arc<Holder>>,
}

/// Ranges that do not overlap, each with what it is read from.
type Pieces = Vec<(Range<Timestamp>, Granularity)>;

/// What an owner or a writer has of its streams.
static EVERYTHING: LazyLock<ViewTerms> = LazyLock::new(|| {
    let times = Timestamp::STORABLE.start.0..Timestamp::STORABLE.end.0;
    ViewTerms { name: String::new(), fields: None, tags: None, times, resolution: None, opens: Opens::ALL }
});

impl<'a> Reach<'a> {
    pub fn of(directory: &'a Directory) -> Self {
        let holders = if directory.keys.is_owner() { Vec::new() } else { directory.own_holders() };
        Self { directory, is_whole: directory.keys.is_owner() || holders.iter().any(|h| h.is_table_wide()), holders }
    }

    pub fn holds(&self, stream: StreamId) -> bool {
        self.is_whole || self.holders.iter().any(|holder| holder.held.contains_key(&stream))
    }

    /// Fails if it has nothing at all.
    pub fn check(&self, table: &Table) -> Result<()> {
        if self.is_whole || !self.holders.is_empty() {
            return self.directory.check_erasure_key();
        }
        let detail = if self.directory.owners.has(self.directory.keys.identity.public_key()) {
            format!("This identity has been replaced by {}.", table.owner())
        } else if self.directory.keys.holders.is_empty() {
            format!("Its owner is {}.", table.owner())
        } else {
            "Its owner has revoked what it was given.".to_owned()
        };
        Err(Error::new(ErrorKind::NotGranted, format!("this identity has no keys for the table {:?}", table.name()))
            .with_detail(detail))
    }

    /// The times of `within` for which `views` have all that `needs` takes at this granularity.
    fn granted(views: &[&ViewTerms], granularity: &Granularity, within: Ranges, needs: &Needs<'_>) -> Ranges {
        let chunks =
            needs.columns.iter().filter(|_| granularity.has_chunk_keys()).map(|attribute| (attribute, Purpose::Chunks));
        let trees = match (granularity, &needs.trees) {
            (Granularity::Points, _) => &[][..],
            (_, None) => return Vec::new(),
            (_, Some(trees)) => trees,
        };
        let resolution = if let Granularity::Envelopes(number, _) = granularity { Some(*number) } else { None };
        let whole = |times: Range<Timestamp>| granularity.cut().map_or(times.clone(), |cut| cut.within(&times));
        let mut granted = chunks.chain(trees.iter().copied()).fold(within, |granted, (attribute, purpose)| {
            let fit = views.iter().filter(|view| view.resolution == resolution && attribute.is_open_to(view, purpose));
            common(&union(granted.into_iter().map(whole)), &union(fit.map(|view| whole(times(view)))))
        });
        granted.retain(|times| {
            granularity
                .cut()
                .zip(needs.buckets)
                .is_none_or(|(cut, buckets)| cut.divides(buckets, times, Timestamp::now()))
        });
        granted
    }

    /// Shares time out among `views`, finest first. A bucket that points cover only in part is
    /// read whole from its envelope. Buckets with any time in `lacks` are left out.
    fn pieces(&self, views: &[&ViewTerms], needs: &Needs<'_>, lacks: &[Range<Timestamp>]) -> Result<Pieces> {
        let definition = self.directory.definition()?;
        let intact = without(&[Timestamp::STORABLE], &definition.downsampled_times());
        let mut granularities = vec![
            (Granularity::Points, intact.clone()),
            (Granularity::Windows(Cut::windows_of(definition.window)), intact),
        ];
        for coarse in &definition.downsampled {
            let cut = definition.downsampled_cut(coarse.width);
            granularities.extend(
                [Granularity::Downsampled(cut.clone()), Granularity::Windows(cut)]
                    .map(|granularity| (granularity, vec![coarse.times.clone()])),
            );
        }
        let envelopes =
            |number: u32| Granularity::Envelopes(number, self.directory.ledger.resolution(number).cut.clone());
        granularities.extend(
            views
                .iter()
                .filter_map(|view| view.resolution)
                .map(|number| (envelopes(number), vec![Timestamp::STORABLE])),
        );
        granularities.sort_by_key(|(granularity, _)| granularity.cut().map(|cut| cut.buckets.typical_width()));

        let mut pieces = Pieces::new();
        for (granularity, within) in granularities {
            let taken = union(pieces.iter().map(|(times, _)| times.clone()));
            for free in without(&Self::granted(views, &granularity, without(&within, lacks), needs), &taken) {
                let piece = granularity.cut().map_or(free.clone(), |cut| {
                    let can_yield = |time: Timestamp| {
                        let mut around = pieces.iter().filter(|(times, _)| times.start < time && time < times.end);
                        around.all(|(_, granularity)| granularity.cut().is_none_or(|other| other.is_border(time)))
                    };
                    let (wide, narrow) = (cut.around(&free), cut.within(&free));
                    let pick = |wide: Timestamp, narrow: Timestamp| if can_yield(wide) { wide } else { narrow };
                    pick(wide.start, narrow.start)..pick(wide.end, narrow.end)
                });
                if !piece.is_empty() {
                    let rest = |(times, granularity): (Range<Timestamp>, Granularity)| {
                        without(&[times], std::slice::from_ref(&piece))
                            .into_iter()
                            .map(move |times| (times, granularity.clone()))
                    };
                    pieces = pieces.into_iter().flat_map(rest).collect();
                    pieces.push((piece, granularity.clone()));
                }
            }
        }
        Ok(pieces)
    }

    fn holders_of(&self, streams: &[Arc<Stream>]) -> Vec<usize> {
        let holds_all = |&at: &usize| streams.iter().all(|stream| self.holders[at].held.contains_key(&stream.id));
        (0..self.holders.len()).filter(holds_all).collect()
    }

    fn views(&self, holders: &[usize]) -> Vec<&'a ViewTerms> {
        let views = holders.iter().map(|&at| self.holders[at].view()).collect::<Option<Vec<_>>>();
        views.filter(|_| !self.is_whole).unwrap_or(vec![&EVERYTHING])
    }

    fn is_pooled(&self, view: &ViewTerms) -> bool {
        view.resolution.is_some_and(|number| self.directory.ledger.resolution(number).by.is_some())
    }

    /// Decides what pools answer. A pool stands for all its streams or none, so it must be selected whole,
    /// and yields only to views that hold all of it. `take` gets each piece with the streams that it is for.
    fn pooled_times(
        &self,
        streams: &[Arc<Stream>],
        (needs, lacks): (&Needs<'_>, &Ranges),
        mut take: impl FnMut(&[Arc<Stream>], (Range<Timestamp>, Granularity), bool),
    ) -> Result<HashMap<StreamId, Ranges>> {
        let (ledger, mut taken) = (&self.directory.ledger, HashMap::<StreamId, Ranges>::new());
        let views = self.holders.iter().filter_map(|holder| holder.view());
        let mut left: Vec<u32> = views.filter(|view| self.is_pooled(view)).filter_map(|view| view.resolution).collect();
        left.sort_by_key(|&number| (ledger.resolution(number).cut.buckets.typical_width(), number));
        left.dedup();
        while let Some(&number) = left.last() {
            let (mut pools, mut alike) = (BTreeMap::<StreamId, Vec<Arc<Stream>>>::new(), Alike::new());
            for (pool, stream) in streams.iter().filter_map(|stream| Some((ledger.pool_of(stream.id, number)?, stream)))
            {
                pools.entry(pool).or_default().push(stream.clone());
            }
            for (_, members) in pools.into_iter().filter(|(pool, members)| members.len() == ledger.members(pool).len())
            {
                let busy = union(members.iter().filter_map(|stream| taken.get(&stream.id)).flatten().cloned());
                alike.entry((self.holders_of(&members), ends(busy))).or_default().extend(members);
            }
            for ((holders, busy), streams) in alike {
                let mut views = self.views(&holders);
                views.retain(|view| {
                    needs.is_shown_by(view)
                        && (!self.is_pooled(view) || view.resolution.is_some_and(|n| left.contains(&n)))
                });
                let busy = union(busy.into_iter().map(|(start, end)| start..end).chain(lacks.iter().cloned()));
                for (times, granularity) in self.pieces(&views, needs, &busy)? {
                    if matches!(granularity, Granularity::Envelopes(of, _) if of == number) {
                        streams.iter().for_each(|stream| taken.entry(stream.id).or_default().push(times.clone()));
                        take(&streams, (times, granularity), views.len() == 1);
                    }
                }
            }
            left.pop();
        }
        Ok(taken)
    }

    /// How to read `range` of `streams`, as far as it is granted.
    pub fn subreads(
        &self,
        table: &Table,
        streams: &[Arc<Stream>],
        range: &Range<Timestamp>,
        needs: &Needs<'_>,
    ) -> Result<(Vec<Subread>, Vec<Note>)> {
        let ledger = &self.directory.ledger;
        // The directory of a table that is not stored has no definition.
        if !table.is_stored() || (self.is_whole && self.directory.definition()?.downsampled.is_empty()) {
            return Ok((vec![Subread::new(ledger, streams, range.clone(), Granularity::Points)], Vec::new()));
        }
        let definition = self.directory.definition()?;
        let (mut subreads, mut notes, mut involved) = (Vec::new(), Vec::new(), Vec::new());
        let [mut clipped, mut decayed, mut undeclared] = [(); 3].map(|()| Ranges::new());
        let derived = needs.trees.iter().flatten().flat_map(|(attribute, _)| &attribute.derivation);
        let (lacks, mut is_answerable) = (union(derived.flat_map(|derivation| derivation.lacks.clone())), false);
        let mut take =
            |streams: &[Arc<Stream>], (times, granularity): (Range<Timestamp>, Granularity), has_one_view| {
                let asked = granularity.cut().map_or(range.clone(), |cut| cut.starting_in(range));
                let is_downsampled = !matches!(granularity, Granularity::Envelopes(..))
                    && definition.downsampled.iter().any(|coarse| coarse.times.contains(&times.start));
                for (end, moved) in [(range.start, asked.start), (range.end, asked.end)] {
                    let is_snapped = is_downsampled && end != moved && times.contains(&end) && !range.is_empty();
                    notes.extend(Some(Note::Snapped(moved)).filter(|note| is_snapped && !notes.contains(note)));
                }
                let mut subread = Subread::new(ledger, streams, intersect(&times, &asked), granularity);
                (subread.takes_summaries, is_answerable) = (has_one_view, true);
                subreads.extend((!subread.range.is_empty()).then_some(subread));
            };

        let (mut taken, mut alike) = (self.pooled_times(streams, (needs, &lacks), &mut take)?, Alike::new());
        for stream in streams {
            let pooled = ends(union(taken.remove(&stream.id).unwrap_or_default()));
            alike.entry((self.holders_of(std::slice::from_ref(stream)), pooled)).or_default().push(stream.clone());
        }
        if streams.is_empty() {
            alike.insert((self.holders_of(&[]), Vec::new()), Vec::new());
        }
        for ((holders, pooled), streams) in alike {
            let (mut views, pooled) = (self.views(&holders), union(pooled.into_iter().map(|(start, end)| start..end)));
            involved.extend(views.iter().copied());
            views.retain(|view| needs.is_shown_by(view));
            let rest = |pieces: &Pieces| {
                let answered = pieces.iter().map(|(times, _)| times.clone()).chain(pooled.iter().cloned());
                without(std::slice::from_ref(range), &union(answered))
            };
            let mut own = views.clone();
            own.retain(|view| streams.is_empty() || !self.is_pooled(view));
            let pieces = self.pieces(&own, needs, &union(lacks.iter().chain(&pooled).cloned()))?;
            let left_out = if lacks.is_empty() { rest(&pieces) } else { rest(&self.pieces(&views, needs, &[])?) };
            undeclared.extend(without(&rest(&pieces), &left_out));
            // What the views would have answered, had nothing been downsampled.
            let granularities = [Granularity::Points, Granularity::Windows(Cut::windows_of(definition.window))];
            let once = union(
                granularities
                    .iter()
                    .flat_map(|granularity| Self::granted(&views, granularity, definition.downsampled_times(), needs)),
            );
            clipped.extend(without(&left_out, &once));
            decayed.extend(common(&left_out, &once));
            pieces.into_iter().for_each(|piece| take(&streams, piece, own.len() == 1));
        }

        let [clipped, decayed, undeclared] = [clipped, decayed, undeclared].map(union);
        let is_met = |view: &&ViewTerms| !common(&[times(view)], &clipped).is_empty();
        if subreads.is_empty() && !decayed.is_empty() {
            let hint = "Ask for statistics of number fields, by a multiple of those buckets and with no other condition on values.";
            return Err(definition.too_fine("the query", &decayed).with_hint(hint));
        } else if subreads.is_empty() && !undeclared.is_empty() {
            let hint = "Ask for a later time: these points were gone when the statistic was added.";
            return Err(definition.too_fine("the query", &undeclared).with_hint(hint));
        } else if subreads.is_empty() && !notes.is_empty() {
            let hint = "Ask for a range in which one of those buckets starts.";
            return Err(definition.too_fine("the query", std::slice::from_ref(range)).with_hint(hint));
        } else if subreads.is_empty() && (!is_answerable || involved.iter().any(is_met)) {
            involved.sort_by_key(|view| (!is_met(view), &view.name));
            involved.dedup();
            return Err(self.refusal(table, &involved, needs)?);
        }
        notes.extend((!clipped.is_empty()).then_some(Note::Clipped(clipped)));
        notes.extend((!undeclared.is_empty()).then_some(Note::Undeclared(undeclared)));
        let mut downsampled = definition.decayed();
        downsampled.retain(|coarse| !common(std::slice::from_ref(&coarse.times), &decayed).is_empty());
        notes.extend((!downsampled.is_empty()).then_some(Note::Decayed(downsampled)));
        Ok((subreads, notes))
    }

    /// Says why the first of `views` will not do, and what they all allow.
    fn refusal(&self, table: &Table, views: &[&ViewTerms], needs: &Needs<'_>) -> Result<Error> {
        let (view, table) = (views[0], table.name());
        let (name, cut) = (&view.name, self.directory.cut(view)?.name);
        let is_granted =
            |attribute: &&Attribute| view.fields.as_ref().is_none_or(|fields| fields.contains(&attribute.id));
        let mut trees = needs.trees.iter().flatten();
        let (message, hint) = if let Some(&tag) = needs.tags.iter().find(|&&tag| !view.shows(tag)) {
            let tag = &self.directory.definition()?.attribute_by_id(tag).column.name;
            (format!("view {name:?} does not show {table}.{tag}"), "Leave that tag out".to_owned())
        } else if let Some(attribute) = needs.columns[1..].iter().find(|attribute| !is_granted(attribute)) {
            (
                format!("view {name:?} does not have {table}.{}", attribute.column.name),
                "Name only its fields".to_owned(),
            )
        } else if needs.trees.is_none() {
            let hint = "Ask for statistics of number fields, with no condition on their values, or for declared ones"
                .to_owned();
            (format!("view {name:?} allows statistics of {table} per {cut}, and this needs its rows"), hint)
        } else if let Some((attribute, purpose)) =
            trees.find(|(attribute, purpose)| !attribute.is_open_to(view, *purpose))
        {
            let what = match purpose {
                _ if matches!(attribute.form(), Some(Form::Histogram(_))) => "histograms",
                _ if matches!(attribute.form(), Some(Form::Trend)) => "trends",
                _ if matches!(attribute.form(), Some(Form::Sketch)) => "quantiles",
                _ if attribute.has_course() => "statistics over time",
                _ if attribute.form().is_some() && !view.opens.has(Opens::FILTERS) => "filters",
                Purpose::Totals if attribute.id == ColumnId::TIME => "the number of rows",
                Purpose::Totals => "count, sum or avg",
                Purpose::Squares => "variance or stddev",
                _ => "min, max, first or last",
            };
            (format!("view {name:?} does not allow {what} of {table}"), "Ask for its statistics".to_owned())
        } else {
            (format!("view {name:?} allows {table} only per {cut}"), format!("Group by a multiple of {cut}"))
        };
        let allowed = views
            .iter()
            .take(8)
            .map(|view| Ok(format!("View {:?} allows {}.", view.name, self.directory.describe(view)?)));
        let error =
            Error::new(ErrorKind::NotGranted, message).with_detail(allowed.collect::<Result<Vec<_>>>()?.join(" "));
        Ok(error.with_hint(format!("{hint}, or ask the owner for a view with more.")))
    }
}

/// Subreads of points as stretches of time in order, each with its streams in the order of their ids.
pub fn by_time(subreads: Vec<Subread>) -> Vec<(Range<Timestamp>, Vec<Arc<Stream>>)> {
    let mut borders: Vec<_> = subreads.iter().flat_map(|subread| [subread.range.start, subread.range.end]).collect();
    borders.sort_unstable();
    borders.dedup();
    let stretch = |pair: &[Timestamp]| {
        let subreads = subreads.iter().filter(|subread| subread.range.contains(&pair[0]));
        let mut streams: Vec<_> =
            subreads.flat_map(|subread| &subread.streams).map(|(_, stream)| stream.clone()).collect();
        streams.sort_unstable_by_key(|stream| stream.id);
        (pair[0]..pair[1], streams)
    };
    borders.windows(2).map(stretch).collect()
}

impl Table {
    /// The streams that this identity can read, as of the last exchange with the store. Some may
    /// have no rows.
    pub fn streams(&self) -> Vec<Arc<Stream>> {
        let directory = self.state().directory;
        let reach = Reach::of(&directory);
        directory.streams.iter().filter(|stream| reach.holds(stream.id)).cloned().collect()
    }
}
