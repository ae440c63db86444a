//! Adds up the members' contributions.

use super::{Cohort, KIND, contribution_key};
use crate::handle::client::Client;
use crate::handle::session::Session;
use crate::read::note::Note;
use crate::read::query::{Answer, AnswerRow};
use crate::store::ContributionRow;
use std::collections::BTreeMap;
use std::ops::Range;
use timecrypt_core::codec::Format;
use timecrypt_core::field::Element;
use timecrypt_seal::crypto::aead;
use timecrypt_seal::data::buckets::Buckets;
use timecrypt_seal::data::moments::Moments;
use timecrypt_seal::data::tally::{Statistic, Tally};
use timecrypt_seal::data::time::{Timestamp, intersect};
use timecrypt_seal::error::{Error, ErrorKind, Result, verify};
use timecrypt_seal::limits;
use timecrypt_seal::record::lanes;
use timecrypt_seal::verify::ReadCounts;

/// What to ask of a cohort.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct CohortQuery {
    /// Fields with their statistics.
    pub measures: Vec<(String, Statistic)>,
    /// The first time; by default the cohort's. The range selects the buckets that start in it.
    pub from: Option<Timestamp>,
    /// The end. Without one, the answer ends before the first bucket that is not complete.
    pub to: Option<Timestamp>,
    /// Buckets that are made of whole ones of the cohort. By default its own.
    pub every: Option<Buckets>,
}

/// One bucket's sum so far, and who is in it.
struct Total {
    lanes: Vec<Element>,
    has: Vec<bool>,
}

/// The buckets and members of contributions that do not open, and whether each claims a newer format.
type Forged = Vec<(Timestamp, usize, bool)>;

fn missing(cohort: &Cohort, bucket: Timestamp, total: Option<&Total>) -> Error {
    let absent = cohort.members.iter().enumerate().filter(|(at, _)| total.is_none_or(|total| !total.has[*at]));
    let absent: Vec<_> = absent.map(|(_, member)| member.to_string()).collect();
    Error::new(
        ErrorKind::Incomplete,
        format!("{} of {} members have not published the bucket at {bucket}", absent.len(), cohort.members.len()),
    )
    .with_detail(format!(
        "Without all, there is no total. Missing{}: {}.",
        if absent.len() > 3 { ", among others" } else { "" },
        absent[..absent.len().min(3)].join(", ")
    ))
    .with_hint("A member publishes with `timecrypt maintain` or `timecrypt cohort publish`.")
}

impl Client {
    fn contributions(&self, cohort: &Cohort, range: &Range<Timestamp>) -> Result<(BTreeMap<Timestamp, Total>, Forged)> {
        let me = self.home().identity().of(cohort.analyst).unwrap_or(self.home().identity());
        let pair = |member: &timecrypt_seal::crypto::identity::PublicKey| me.pair_key(*member, &cohort.id);
        let pairs = cohort.members.iter().map(pair).collect::<Result<Vec<_>>>()?;
        let (mut totals, mut forged) = (BTreeMap::new(), Vec::new());
        Session::new(self).store.contributions(
            cohort.id,
            range,
            &mut |ContributionRow { bucket, member, sealed }| {
                let open = |envelope: &[u8]| {
                    let (mut reader, pair) = (Format::CONTRIBUTION.reader(envelope).ok()?, pairs.get(member)?);
                    let plain =
                        aead::open(&contribution_key(pair, member, bucket, &reader.array().ok()?), &[], reader.rest())
                            .ok()?;
                    (plain.len() == 16 * cohort.lanes() && range.contains(&bucket)).then_some(plain)
                };
                // Any role of the store can add rows, so one that does not open matters only where one is lacking.
                let Some(plain) = open(sealed) else {
                    forged.push((bucket, member, Format::CONTRIBUTION.is_newer(sealed)));
                    return verify(forged.len() <= limits::ANSWER_ROWS, "The contributions do not end.");
                };
                let new = || Total { lanes: vec![Element::default(); cohort.lanes()], has: vec![false; pairs.len()] };
                let total = totals.entry(bucket).or_insert_with(new);
                if !std::mem::replace(&mut total.has[member], true) {
                    total
                        .lanes
                        .iter_mut()
                        .zip(plain.as_chunks().0)
                        .for_each(|(lane, bytes)| *lane += Element::from_bytes(*bytes));
                }
                Ok(())
            },
        )?;
        Ok((totals, forged))
    }

    /// For the analyst: statistics of all members' rows together, by bucket.
    pub fn query_cohort(&self, cohort: &Cohort, query: &CohortQuery) -> Result<Answer> {
        let refuse = |what: String| Error::new(ErrorKind::NotGranted, format!("the cohort {:?} {what}", cohort.name));
        if self.home().identity().of(cohort.analyst).is_none() {
            return Err(refuse("has another analyst".into()));
        }
        let measure =
            |(name, statistic): &(String, Statistic)| match cohort.fields.iter().position(|field| field == name) {
                Some(_) if !statistic.needs_moments() || (statistic.needs_squares() && !cohort.has_squares) => {
                    Err(refuse(format!("does not allow {statistic}")))
                }
                field => field
                    .map(|field| (field, *statistic))
                    .ok_or_else(|| refuse(format!("has only {}", cohort.fields.join(", ")))),
            };
        let (measures, cut) = (query.measures.iter().map(measure).collect::<Result<Vec<_>>>()?, cohort.cut());
        let asked = cut.starting_in(&(query.from.unwrap_or(cohort.from)..query.to.unwrap_or(Timestamp::STORABLE.end)));
        let (range, every) =
            (intersect(&asked, &(cohort.from..Timestamp::STORABLE.end)), query.every.as_ref().unwrap_or(&cut.buckets));
        if !cut.divides(every, &range, Timestamp::now()) {
            return Err(refuse(format!("has totals only per {}", cut.name)));
        }

        let ((totals, forged), mut bucket) = (self.contributions(cohort, &range)?, range.start);
        let (mut groups, mut notes) = (BTreeMap::<Timestamp, Vec<Tally>>::new(), Vec::new());
        notes.extend((asked.start < cohort.from).then(|| Note::Clipped(vec![asked.start..cohort.from])));
        while bucket < range.end {
            let Some(total) = totals.get(&bucket).filter(|total| !total.has.contains(&false)) else {
                let is_end = query.to.is_none()
                    && bucket > range.start
                    && totals.range(bucket..).all(|(_, total)| total.has.contains(&false));
                if !is_end {
                    let lacks =
                        |member: usize| totals.get(&bucket).is_none_or(|total| total.has.get(member) == Some(&false));
                    if let Some(&(.., is_newer)) = forged.iter().find(|&&(at, member, _)| at == bucket && lacks(member))
                    {
                        let error = Error::unverified("A contribution is not the one that its member sealed.");
                        return Err(if is_newer { error.perhaps_newer() } else { error });
                    }
                    return Err(missing(cohort, bucket, totals.get(&bucket)));
                }
                notes.push(Note::Unsealed(bucket));
                break;
            };
            let tallies =
                groups.entry(every.start(bucket)).or_insert_with(|| vec![Tally::default(); cohort.fields.len()]);
            for (tally, lanes) in tallies.iter_mut().zip(total.lanes.chunks(cohort.shape().iter().sum())) {
                let (sums, squares) = lanes.split_at(cohort.shape()[0]);
                tally.moments.merge(lanes::decode(KIND, cohort.members.len() as u64, sums, squares)?, KIND);
            }
            bucket = cut.ceil(Timestamp(bucket.0 + 1));
        }

        let mut rows = Vec::new();
        for (time, tallies) in
            groups.into_iter().filter(|(_, tallies)| tallies.iter().any(|tally| tally.moments.count > 0))
        {
            for &(field, statistic) in
                measures.iter().filter(|(field, statistic)| !statistic.follows_from(&tallies[*field].moments))
            {
                let Moments { incomplete: false, .. } = tallies[field].moments else {
                    return Err(refuse(format!(
                        "has no {statistic} at {time}, where a value is NaN, infinite or out of scale"
                    )));
                };
                notes.extend((!notes.contains(&Note::Rounded)).then_some(Note::Rounded));
            }
            let values =
                measures.iter().map(|&(field, statistic)| tallies[field].value(statistic, KIND, None)).collect();
            rows.push(AnswerRow { time: Some(time), tags: Vec::new(), values, histograms: Vec::new() });
        }
        let mut read = ReadCounts::default();
        (read.requests, read.sums) = (1, totals.len() as u64);
        Ok(Answer { rows, notes, read })
    }
}
