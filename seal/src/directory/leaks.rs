//! Works out what a grant opens together with its reader's other grants.
//!
//! Revoked and dropped views count, since their keys may have been kept.

use super::Directory;
use super::amendment::Amendment;
use super::ledger::Holder;
use super::terms::{Filter, times};
use crate::data::buckets::Cut;
use crate::data::time::{Timestamp, describe_ranges, intersect};
use crate::error::{Error, ErrorKind, Result};
use crate::schema::Definition;
use std::collections::BTreeSet;
use std::ops::Range;
use timecrypt_core::fact::{Opens, ViewTerms};

/// A run's first record holds the seed of the one before, so the keys on both sides of a gap open
/// the sum over it. A record that starts an epoch holds a random seed instead.
fn gap(a: &Range<Timestamp>, b: &Range<Timestamp>, cut: &Cut, definition: &Definition) -> Option<String> {
    let gap = a.end.min(b.end)..a.start.max(b.start);
    let windows = cut.windows(&gap);
    (!gap.is_empty() && !definition.crosses_epoch(windows.start.plus(-1), windows.end))
        .then(|| format!("the totals {}, since no epoch border lies between them", describe_ranges(&[gap])))
}

/// Where buckets of one view cut through those of another, their differences are finer than both.
fn slivers(fine: (&ViewTerms, &Cut), coarse: (&ViewTerms, &Cut), now: Timestamp) -> Option<String> {
    let both = intersect(&times(fine.0), &times(coarse.0));
    if both.is_empty() || coarse.0.opens.has(Opens::POINTS) {
        return None;
    }
    if !fine.0.opens.has(Opens::POINTS) && !fine.1.divides(&coarse.1.buckets, &both, now) {
        return Some(format!(
            "parts of buckets {}, since {} does not divide {}",
            describe_ranges(&[both]),
            fine.1.name,
            coarse.1.name
        ));
    }
    let whole = coarse.1.around(&both);
    let rests: Vec<_> =
        [whole.start..both.start, both.end..whole.end].into_iter().filter(|rest| !rest.is_empty()).collect();
    (!rests.is_empty())
        .then(|| format!("the totals {}, which is less than a bucket of {}", describe_ranges(&rests), coarse.1.name))
}

/// A finer bucket closes before the coarser one around it, so rows can come between the two.
fn late_rows(a: &ViewTerms, b: &ViewTerms) -> Option<String> {
    let are_two_versions = a.resolution.zip(b.resolution).is_some_and(|(a, b)| a != b);
    (are_two_versions && !intersect(&times(a), &times(b)).is_empty())
        .then(|| "the total of any rows that come after the finer bucket has closed and before the coarser".into())
}

/// A pool's totals, less those of some of its streams, are the totals of the rest.
fn remainder(directory: &Directory, pooled: &ViewTerms, other: (&ViewTerms, &Filter)) -> Result<Option<String>> {
    if pooled.resolution.is_none() || intersect(&times(pooled), &times(other.0)).is_empty() {
        return Ok(None);
    }
    let definition = directory.definition()?;
    let is_summed_over = |name: &str| definition.attribute(name).is_ok_and(|tag| !pooled.shows(tag.id));
    if let Some((tag, _)) = other.1.tags().find(|(name, _)| is_summed_over(name)) {
        return Ok(Some(format!("the totals of the streams that {:?} leaves out by their {tag:?}", other.0.name)));
    }
    let has_more = |a: &ViewTerms, b: &ViewTerms| a.tags.iter().flatten().any(|&tag| !b.shows(tag));
    let are_crossed = other.0.resolution.is_some() && has_more(pooled, other.0) && has_more(other.0, pooled);
    Ok(are_crossed.then(|| "the totals of single streams, where few of them have rows in a bucket".into()))
}

/// What two views open together, and whether they do so whatever the rows.
fn leak(
    directory: &Directory,
    new: &Holder,
    (old, filter_b): (Option<&ViewTerms>, Filter),
    now: Timestamp,
) -> Result<Option<(String, bool)>> {
    let (Some(a), Some(b)) = (new.view(), old) else { return Ok(None) };
    let share_fields = a.fields.as_ref().zip(b.fields.as_ref()).is_none_or(|(a, b)| a.iter().any(|id| b.contains(id)));
    let share = |opens: Opens| a.opens.has(opens) && b.opens.has(opens);
    let share_sums = share(Opens::ROWS) || (share_fields && (share(Opens::TOTALS) || share(Opens::HISTOGRAMS)));
    let share_anything = share_sums || (share_fields && share(Opens::EXTREMES));
    let filter_a = directory.filter(new)?;
    if !share_anything || !filter_a.meets(&filter_b) {
        return Ok(None);
    }
    let rest = remainder(directory, a, (b, &filter_b))?.or(remainder(directory, b, (a, &filter_a))?);
    let (cut_a, cut_b) = (directory.cut(a)?, directory.cut(b)?);
    let found = if a.resolution == b.resolution {
        gap(&times(a), &times(b), &cut_a, directory.definition()?).filter(|_| share_sums)
    } else if (cut_a.buckets.typical_width(), a.resolution) < (cut_b.buckets.typical_width(), b.resolution) {
        slivers((a, &cut_a), (b, &cut_b), now)
    } else {
        slivers((b, &cut_b), (a, &cut_a), now)
    };
    let found = found.or(rest.filter(|_| share_sums));
    let of_rows = if share_fields { "" } else { " (the number of rows only)" };
    let is_certain = found.is_some();
    let describe = |what| (format!("views {:?} and {:?} together open {what}{of_rows}", a.name, b.name), is_certain);
    Ok(found.or_else(|| late_rows(a, b)).map(describe))
}

/// Checks every grant whose keys have yet to be sent, and gives the leaks that were accepted. One
/// that takes late rows needs no confirming.
pub fn check(amendment: &Amendment, leaks: Leaks) -> Result<Vec<String>> {
    let directory = &*amendment.directory;
    let (ledger, mut found) = (&directory.ledger, BTreeSet::new());
    for new in ledger.holders() {
        for reader in ledger.recipients(new).into_iter().filter(|reader| !new.delivered.contains_key(reader)) {
            let has = |old: &Holder| {
                old.delivered.contains_key(&reader)
                    || (old.number < new.number && ledger.recipients(old).contains(&reader))
            };
            for old in ledger.holders().filter(|old| has(old)) {
                found.extend(leak(directory, new, (old.view(), directory.filter(old)?), amendment.time)?);
            }
            for old in ledger.former.iter().filter(|former| former.keys.contains(&reader.0)) {
                found.extend(leak(directory, new, (old.view.as_ref(), directory.filter_of(old)?), amendment.time)?);
            }
        }
    }
    if leaks == Leaks::Refuse && found.iter().any(|(_, is_certain)| *is_certain) {
        let detail = found.into_iter().map(|(leak, _)| format!("The {leak}.")).collect::<Vec<_>>().join(" ");
        return Err(Error::new(
            ErrorKind::Unconfirmed,
            "with the reader's other grants, this one opens more than it says",
        )
        .with_detail(detail));
    }
    Ok(found.into_iter().map(|(leak, _)| leak).collect())
}

/// What to do where a call would reveal more than it says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Leaks {
    /// Fail with [`ErrorKind::Unconfirmed`], and explain.
    Refuse,
    /// Go ahead.
    Accept,
}
