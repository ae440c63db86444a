//! Which of its views an identity answers a read from.
//!
//! This only plans, and explains a refusal. What enforces a view is that other keys are not there.

use super::leg::{Grain, Leg};
use super::note::Note;
use crate::crypto::keys::Purpose;
use crate::data::buckets::Buckets;
use crate::data::cut::Cut;
use crate::data::ranges::{Ranges, common, describe, union, without};
use crate::data::time::{Timestamp, intersect};
use crate::error::{Error, ErrorKind, Result};
use crate::table::Table;
use crate::table::definition::Slot;
use crate::table::directory::Directory;
use crate::table::ledger::Holder;
use crate::table::stream::Stream;
use crate::table::token::{opens, times};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::fact::{Opens, ViewTerms};
use timecrypt_core::ids::{ColumnId, StreamId};

/// What a read takes.
pub struct Needs<'a> {
    pub columns: &'a [Slot],
    /// The key trees that would do in place of the columns' points, if any would.
    pub trees: Option<Vec<(ColumnId, Purpose)>>,
    pub buckets: Option<&'a Buckets>,
}

pub struct Reach<'a> {
    directory: &'a Directory,
    /// Whether it has all keys of all streams.
    is_whole: bool,
    holders: Vec<&'a Arc<Holder>>,
}

/// Ranges that do not overlap, each with what it is read from.
type Pieces = Vec<(Range<Timestamp>, Grain)>;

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
            return Ok(());
        }
        let detail = if self.directory.keys.holders.is_empty() {
            format!("Its owner is {}.", self.directory.owner)
        } else {
            "Its owner has revoked what it was given.".to_owned()
        };
        Err(Error::new(ErrorKind::NotGranted, format!("this identity has no keys for the table {:?}", table.name()))
            .with_detail(detail))
    }

    /// The times for which `views` have all that `needs` takes at this grain.
    fn granted(views: &[&ViewTerms], grain: &Grain, needs: &Needs<'_>) -> Ranges {
        let (resolution, trees) = match (grain, &needs.trees) {
            (Grain::Points, _) => (None, needs.columns.iter().map(|slot| (slot.id, Purpose::Chunks)).collect()),
            (_, None) => return Vec::new(),
            (Grain::Windows(_), Some(trees)) => (None, trees.clone()),
            (Grain::Envelopes(number, _), Some(trees)) => (Some(*number), trees.clone()),
        };
        let mut granted = trees.into_iter().fold(vec![Timestamp::STORABLE], |granted, (column, purpose)| {
            let fit = views.iter().filter(|view| view.resolution == resolution && opens(view, column, purpose));
            common(&granted, &union(fit.map(|view| times(view))))
        });
        granted.retain(|times| grain.cut().zip(needs.buckets).is_none_or(|(cut, buckets)| cut.divides(buckets, times)));
        granted
    }

    /// Shares time out among `views`, finest first. A bucket that points cover only in part is
    /// read whole from its envelope.
    fn pieces(&self, views: &[&ViewTerms], needs: &Needs<'_>) -> Result<Pieces> {
        let envelopes = |number: u32| Grain::Envelopes(number, self.directory.ledger.resolution(number).cut.clone());
        let mut grains = vec![Grain::Points, Grain::Windows(Cut::windows_of(self.directory.definition()?.window))];
        grains.extend(views.iter().filter_map(|view| view.resolution).map(envelopes));
        grains.sort_by_key(|grain| grain.cut().map(|cut| cut.buckets.typical_width()));

        let mut pieces = Pieces::new();
        for grain in grains {
            let taken = union(pieces.iter().map(|(times, _)| times.clone()));
            for free in without(&Self::granted(views, &grain, needs), &taken) {
                let piece = grain.cut().map_or(free.clone(), |cut| {
                    let can_yield = |time: Timestamp| {
                        let mut around = pieces.iter().filter(|(times, _)| times.start < time && time < times.end);
                        around.all(|(_, grain)| grain.cut().is_none_or(|other| other.is_border(time)))
                    };
                    let (wide, narrow) = (cut.around(&free), cut.within(&free));
                    let pick = |wide: Timestamp, narrow: Timestamp| if can_yield(wide) { wide } else { narrow };
                    pick(wide.start, narrow.start)..pick(wide.end, narrow.end)
                });
                if !piece.is_empty() {
                    let rest = |(times, grain): (Range<Timestamp>, Grain)| {
                        without(&[times], std::slice::from_ref(&piece))
                            .into_iter()
                            .map(move |times| (times, grain.clone()))
                    };
                    pieces = pieces.into_iter().flat_map(rest).collect();
                    pieces.push((piece, grain.clone()));
                }
            }
        }
        Ok(pieces)
    }

    /// How to read `range` of `streams`, as far as it is granted.
    pub fn legs(
        &self,
        table: &Table,
        streams: &[Arc<Stream>],
        range: &Range<Timestamp>,
        needs: &Needs<'_>,
    ) -> Result<(Vec<Leg>, Vec<Note>)> {
        let whole = |streams: &[Arc<Stream>]| Leg::new(&self.directory.ledger, streams, range.clone(), Grain::Points);
        if self.is_whole {
            return Ok((vec![whole(streams)], Vec::new()));
        }
        let mut by_holders = BTreeMap::<Vec<usize>, Vec<Arc<Stream>>>::new();
        for stream in streams {
            let holders = (0..self.holders.len()).filter(|&at| self.holders[at].held.contains_key(&stream.id));
            by_holders.entry(holders.collect()).or_default().push(stream.clone());
        }
        if streams.is_empty() {
            by_holders.insert((0..self.holders.len()).collect(), Vec::new());
        }

        let (mut legs, mut clipped, mut involved, mut is_answerable) = (Vec::new(), Vec::new(), Vec::new(), false);
        for (holders, streams) in by_holders {
            let Some(views) = holders.iter().map(|&at| self.holders[at].view()).collect::<Option<Vec<_>>>() else {
                legs.push(whole(&streams));
                continue;
            };
            let pieces = self.pieces(&views, needs)?;
            is_answerable |= !pieces.is_empty();
            clipped.extend(without(std::slice::from_ref(range), &union(pieces.iter().map(|(times, _)| times.clone()))));
            for (times, grain) in pieces {
                let times = intersect(&times, &grain.cut().map_or(range.clone(), |cut| cut.starting_in(range)));
                legs.extend((!times.is_empty()).then(|| Leg::new(&self.directory.ledger, &streams, times, grain)));
            }
            involved.extend(views);
        }
        let clipped = union(clipped);
        let is_met = |view: &&ViewTerms| !common(&[times(view)], &clipped).is_empty();
        if legs.is_empty() && (!is_answerable || involved.iter().any(is_met)) {
            involved.sort_by_key(|view| (!is_met(view), &view.name));
            involved.dedup();
            return Err(self.refusal(table, &involved, needs)?);
        }
        Ok((legs, (!clipped.is_empty()).then_some(Note::Clipped(clipped)).into_iter().collect()))
    }

    /// Says why the first of `views` will not do, and what they all allow.
    fn refusal(&self, table: &Table, views: &[&ViewTerms], needs: &Needs<'_>) -> Result<Error> {
        let (view, table) = (views[0], table.name());
        let (name, cut) = (&view.name, self.directory.cut(view)?.name);
        let is_granted = |slot: &&Slot| view.fields.as_ref().is_none_or(|fields| fields.contains(&slot.id));
        let mut trees = needs.trees.iter().flatten();
        let (message, hint) = if let Some(slot) = needs.columns[1..].iter().find(|slot| !is_granted(slot)) {
            (format!("view {name:?} does not have {table}.{}", slot.column.name), "Name only its fields".to_owned())
        } else if needs.trees.is_none() {
            let hint = "Ask for statistics of number fields, with no condition on their values".to_owned();
            (format!("view {name:?} allows statistics of {table} per {cut}, and this needs its rows"), hint)
        } else if let Some((column, purpose)) = trees.find(|(column, purpose)| !opens(view, *column, *purpose)) {
            let what = match purpose {
                Purpose::Totals if *column == ColumnId::TIME => "the number of rows",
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

/// The statistics that a view opens, by their names.
pub fn statistics(opens: Opens) -> Vec<&'static str> {
    let names: [(Opens, &[&str]); 4] = [
        (Opens::POINTS, &["points"]),
        (Opens::TOTALS, &["count", "sum", "avg"]),
        (Opens::SQUARES, &["variance", "stddev"]),
        (Opens::EXTREMES, &["min", "max", "first", "last"]),
    ];
    names.into_iter().filter(|(part, _)| opens.has(*part)).flat_map(|(_, names)| names).copied().collect()
}

impl Directory {
    /// The names of a view's fields, unless it has all.
    pub fn field_names(&self, view: &ViewTerms) -> Result<Option<Vec<String>>> {
        let slots = &self.definition()?.slots;
        let names = |ids: &Vec<ColumnId>| {
            slots.iter().filter(|slot| ids.contains(&slot.id)).map(|slot| slot.column.name.clone()).collect()
        };
        Ok(view.fields.as_ref().map(names))
    }

    /// Such as "count, sum, avg of bpm per 1h from A to B".
    pub fn describe(&self, view: &ViewTerms) -> Result<String> {
        let fields = self.field_names(view)?.map_or("all fields".into(), |names| names.join(", "));
        let times = describe(&[times(view)]);
        Ok(if view.opens.has(Opens::POINTS) {
            format!("the points of {fields} {times}")
        } else {
            format!("{} of {fields} per {} {times}", statistics(view.opens).join(", "), self.cut(view)?.name)
        })
    }
}

/// Legs of points as stretches of time in order, each with its streams in the order of their ids.
pub fn by_time(legs: Vec<Leg>) -> Vec<(Range<Timestamp>, Vec<Arc<Stream>>)> {
    let mut borders: Vec<_> = legs.iter().flat_map(|leg| [leg.range.start, leg.range.end]).collect();
    borders.sort_unstable();
    borders.dedup();
    let stretch = |pair: &[Timestamp]| {
        let legs = legs.iter().filter(|leg| leg.range.contains(&pair[0]));
        let mut streams: Vec<_> = legs.flat_map(|leg| &leg.streams).map(|(_, stream)| stream.clone()).collect();
        streams.sort_unstable_by_key(|stream| stream.id);
        (pair[0]..pair[1], streams)
    };
    borders.windows(2).map(stretch).collect()
}
