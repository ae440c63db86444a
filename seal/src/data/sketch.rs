//! A sketch of a field's values, for any quantile and any threshold. Sketches add up, and need no choice of edges.
//!
//! As in DDSketch (Masson, Rim and Lee, VLDB 2019), bins are logarithmic. Here they follow a float's own bits, so that
//! every machine bins alike: an *octave* has one sign and exponent, and its 32 bins each have the next five bits.
//!
//! A digest has a lane for each bin whether or not it is used, so bins for all octaves would take 120 kB. The
//! octaves are therefore *folded* onto 14 rows of bins, and each has a count of its own. Where two with values share a
//! row, those counts bound what belongs to the other. So bounds are always true, and wider only then.

use super::value::Value;
use crate::error::{Error, Result};
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

const MANTISSA_BITS: u32 = 52;
/// A value's *offset* is the rest of its mantissa, and says where it lies in its bin.
const OFFSET_BITS: u32 = 47;
const BINS: usize = 1 << (MANTISSA_BITS - OFFSET_BITS);
const WIDTH: u128 = 1 << OFFSET_BITS;
const ROWS: usize = 14;
/// The biased exponents that have an octave: magnitudes from 2^-51 up to 2^64.
const EXPONENTS: Range<u64> = 1023 - 51..1023 + 64;
const OCTAVES: usize = (EXPONENTS.end - EXPONENTS.start) as usize;
/// *Classes* are in the order of their values. On each side of zero lie the smaller values, the octaves and the
/// larger ones. NaN comes last.
const ZERO: usize = OCTAVES + 2;
const NAN: usize = 2 * ZERO + 1;
/// The first slots count the classes, and the others are bins.
pub const CLASSES: usize = NAN + 1;
pub const SLOTS: usize = CLASSES + ROWS * BINS;

/// A count, and for a bin the sum of its offsets.
pub type Slot = (u64, u128);

/// The values of one group, in brief. A quantile from it is within 1.6% if they have one sign and the largest is less
/// than 8,192 times the smallest but zero. It is nearly as close if few lie beyond that, and always has true bounds.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sketch {
    slots: BTreeMap<u16, Slot>,
    sum: f64,
}

/// An approximate quantile.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Quantile {
    /// The best guess. Beyond a histogram's edges, the nearest edge.
    pub estimate: f64,
    /// `percentile_cont` is at least this.
    pub low: f64,
    /// And at most this.
    pub high: f64,
}

impl Quantile {
    /// The most by which the estimate can be off, as a part of the exact quantile.
    pub fn relative_error(&self) -> f64 {
        let error = |exact: f64| if exact == self.estimate { 0.0 } else { ((self.estimate - exact) / exact).abs() };
        let is_open = (self.low < 0.0 && self.high > 0.0) || self.high - self.low == f64::INFINITY;
        if is_open { f64::INFINITY } else { error(self.low).max(error(self.high)).max(0.0) }
    }
}

/// True bounds of the number and the sum of some values. The sums' are as exact as any sum of floats.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Bounds {
    /// Of their number.
    pub count: RangeInclusive<u64>,
    /// Of their sum.
    pub sum: RangeInclusive<f64>,
}

impl Bounds {
    const NONE: Self = Self { count: 0..=0, sum: 0.0..=0.0 };

    /// Of `count` magnitudes within `of`.
    fn of(count: RangeInclusive<u64>, of: [f64; 2]) -> Self {
        let times = |count: &u64, value: f64| if *count == 0 { 0.0 } else { *count as f64 * value };
        Self { sum: times(count.start(), of[0])..=times(count.end(), of[1]), count }
    }

    fn plus(self, other: Self) -> Self {
        let ((a, b), (c, d)) = (self.sum.into_inner(), other.sum.into_inner());
        // Bounds that are infinite both ways are still bounds.
        let add = |a: f64, b: f64, or: f64| if a.is_infinite() && a == -b { or } else { a + b };
        Self {
            count: self.count.start() + other.count.start()..=self.count.end() + other.count.end(),
            sum: add(a, c, f64::NEG_INFINITY)..=add(b, d, f64::INFINITY),
        }
    }
}

/// A class's distance from that of zero.
fn step_of(magnitude: u64) -> usize {
    let exponent = (magnitude >> MANTISSA_BITS).clamp(EXPONENTS.start - 1, EXPONENTS.end);
    if magnitude == 0 { 0 } else { (exponent + 2 - EXPONENTS.start) as usize }
}

/// The bits of the magnitudes in a class other than NaN's.
fn magnitudes(class: usize) -> Range<u64> {
    let start = |step: usize| match step {
        0 | 1 => step as u64,
        _ if step > ZERO => f64::INFINITY.to_bits() + 1,
        _ => (step as u64 - 2 + EXPONENTS.start) << MANTISSA_BITS,
    };
    start(class.abs_diff(ZERO))..start(class.abs_diff(ZERO) + 1)
}

/// The first bin of a class that is an octave. The largest values of the two signs share no row.
fn row_of(class: usize) -> Option<usize> {
    let step = Some(class.abs_diff(ZERO)).filter(|step| (2..ZERO).contains(step))?;
    Some(CLASSES + (step + if class < ZERO { ROWS / 2 } else { 0 }) % ROWS * BINS)
}

/// An octave as its row shows it.
struct Octave {
    count: u64,
    /// How many values of other octaves are in its row.
    strangers: u64,
    bins: [Slot; BINS],
    /// The bits of its least magnitude.
    start: u64,
}

impl Octave {
    fn at(&self, bin: usize, offset: u128) -> f64 {
        f64::from_bits(self.start + ((bin as u64) << OFFSET_BITS) + offset.min(WIDTH - 1) as u64)
    }

    /// The bin of the row's value with this rank, and its rank there.
    fn find(&self, mut rank: u64) -> (usize, u64) {
        let bin = self.bins.iter().position(|(count, _)| rank.checked_sub(*count).map(|rest| rank = rest).is_none());
        (bin.unwrap_or(BINS - 1), rank)
    }

    /// The bounds of the row's magnitude with this rank. The bin's sum narrows them, to a point if all lie on its edge.
    fn around(&self, rank: u64) -> [f64; 2] {
        let (bin, rank) = self.find(rank);
        let (count, offsets) = self.bins[bin];
        let larger = u128::from(count.saturating_sub(rank + 1));
        let least = offsets.saturating_sub(larger * (WIDTH - 1)).div_ceil(u128::from(rank) + 1);
        [self.at(bin, least), self.at(bin, offsets / (larger + 1))]
    }

    fn ranked(&self, rank: u64) -> Quantile {
        let share = u128::from(rank) * u128::from(self.strangers) / u128::from(self.count);
        let [near, far] = self.around(rank + share as u64);
        let (low, high) = (self.around(rank)[0], self.around(rank + self.strangers)[1]);
        Quantile { estimate: near.midpoint(far).max(low).min(high), low, high }
    }

    /// The values of one bin whose offsets lie in `wanted`, which reaches at least one of its ends.
    fn in_bin(&self, bin: usize, wanted: Range<u128>) -> Bounds {
        let ((count, offsets), unit) = (self.bins[bin], self.at(0, 1) - self.at(0, 0));
        let (all, sum) = (u128::from(count), count as f64 * self.at(bin, 0) + offsets as f64 * unit);
        let from = |least: u128| {
            let fewest = offsets.saturating_sub(all * (least - 1)).div_ceil(WIDTH - least);
            fewest.min(all) as u64..=(offsets / least).min(all) as u64
        };
        let counted = match (wanted.start, wanted.end) {
            (0, WIDTH) => count..=count,
            (0, end) => count - from(end).end()..=count - from(end).start(),
            (start, _) => from(start),
        };
        match *counted.start() == count {
            true => Bounds { count: counted, sum: sum..=sum },
            false => Bounds::of(counted, [self.at(bin, wanted.start), self.at(bin, wanted.end - 1)]),
        }
    }

    /// Its values whose magnitudes' bits lie in `wanted`, which reaches at least one of its ends.
    fn within(&self, wanted: Range<u64>) -> Bounds {
        let of_bin = |bin: usize| {
            let start = self.start + ((bin as u64) << OFFSET_BITS);
            let [from, to] = [wanted.start, wanted.end].map(|bits| u128::from(bits.saturating_sub(start)).min(WIDTH));
            (from < to).then(|| self.in_bin(bin, from..to))
        };
        let row = (0..BINS).filter_map(of_bin).fold(Bounds::NONE, Bounds::plus);
        if self.strangers == 0 {
            return row;
        }
        let ends = [wanted.start, wanted.end - 1].map(f64::from_bits);
        let fewest = row.count.start().saturating_sub(self.strangers);
        let most = *row.count.end().min(&self.count);
        let (own, strange) = (Bounds::of(fewest..=most, ends), self.strangers as f64 * ends[1]);
        Bounds { sum: own.sum.start().max(row.sum.start() - strange)..=own.sum.end().min(*row.sum.end()), ..own }
    }
}

impl Sketch {
    /// The sketch of some values.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let (mut slots, mut sum) = (vec![Slot::default(); SLOTS], 0.0);
        for value in values {
            let magnitude = value.abs().to_bits();
            let step = step_of(magnitude);
            let class = if value.is_nan() {
                NAN
            } else if value < 0.0 {
                ZERO - step
            } else {
                ZERO + step
            };
            slots[class].0 += 1;
            if let Some(row) = row_of(class) {
                let bin = &mut slots[row + (magnitude >> OFFSET_BITS) as usize % BINS];
                *bin = (bin.0 + 1, bin.1 + u128::from(magnitude) % WIDTH);
            }
            sum += value;
        }
        Self { slots: (0..).zip(slots).filter(|(_, slot)| slot.0 > 0).collect(), sum }
    }

    /// `None` for slots that no values give.
    #[doc(hidden)]
    pub fn from_slots(slots: impl IntoIterator<Item = (u16, Slot)>, sum: f64) -> Option<Self> {
        let sketch = Self { slots: slots.into_iter().filter(|(_, slot)| *slot != (0, 0)).collect(), sum };
        let mut rows = [0_i64; ROWS];
        for (&at, &(count, offsets)) in &sketch.slots {
            let (at, is_bin) = (usize::from(at), usize::from(at) >= CLASSES);
            if at >= SLOTS || count >> 48 != 0 || offsets > u128::from(count) * (WIDTH - 1) * u128::from(is_bin) {
                return None;
            } else if let Some(bin) = if is_bin { Some(at) } else { row_of(at) } {
                rows[(bin - CLASSES) / BINS] += if is_bin { count as i64 } else { -(count as i64) };
            }
        }
        (rows == [0; ROWS]).then_some(sketch)
    }

    #[doc(hidden)]
    pub fn slot(&self, at: usize) -> Slot {
        self.slots.get(&(at as u16)).copied().unwrap_or_default()
    }

    #[doc(hidden)]
    pub fn heap_bytes(&self) -> usize {
        64 * self.slots.len()
    }

    /// The same with a more exact sum.
    #[doc(hidden)]
    #[must_use]
    pub fn with_sum(self, sum: f64) -> Self {
        Self { sum, ..self }
    }

    /// Adds the values of another.
    pub fn merge(&mut self, other: &Self) {
        for (&at, more) in &other.slots {
            let slot = self.slots.entry(at).or_default();
            *slot = (slot.0.saturating_add(more.0), slot.1.saturating_add(more.1));
        }
        self.sum += other.sum;
    }

    fn classes(&self) -> impl Iterator<Item = (usize, u64)> {
        self.slots.range(..CLASSES as u16).map(|(&class, &(count, _))| (usize::from(class), count))
    }

    fn octave(&self, class: usize) -> Option<Octave> {
        let (row, count) = (row_of(class)?, self.slot(class).0);
        let bins: [Slot; BINS] = std::array::from_fn(|bin| self.slot(row + bin));
        let strangers = bins.iter().map(|(count, _)| count).sum::<u64>().saturating_sub(count);
        Some(Octave { count, strangers, bins, start: magnitudes(class).start })
    }

    /// The number of values.
    pub fn count(&self) -> u64 {
        self.classes().map(|(_, count)| count).sum()
    }

    /// Their mean. It is NaN if there are none, or if one is NaN or has a magnitude of 2^64 or more.
    pub fn mean(&self) -> f64 {
        let has_all = [0, 2 * ZERO, NAN].iter().all(|&class| self.slot(class).0 == 0);
        if has_all { self.sum / self.count() as f64 } else { f64::NAN }
    }

    fn ranked(&self, mut rank: u64) -> Option<Quantile> {
        let (class, count) =
            self.classes().find(|(_, count)| rank.checked_sub(*count).map(|rest| rank = rest).is_none())?;
        if class == NAN {
            return Some(Quantile { estimate: f64::NAN, low: f64::NAN, high: f64::NAN });
        }
        let [low, high] = [magnitudes(class).start, magnitudes(class).end - 1].map(f64::from_bits);
        let rank = if class < ZERO { count - 1 - rank } else { rank };
        let of = self.octave(class).map_or(Quantile { estimate: low, low, high }, |octave| octave.ranked(rank));
        Some(if class < ZERO { Quantile { estimate: -of.estimate, low: -of.high, high: -of.low } } else { of })
    }

    /// Estimates and bounds `percentile_cont`. `None` without values, or unless `fraction` is from 0 to 1.
    pub fn quantile(&self, fraction: f64) -> Option<Quantile> {
        let rank = self.count().checked_sub(1).filter(|_| (0.0..=1.0).contains(&fraction))? as f64 * fraction;
        let (a, b) = (self.ranked(rank.floor() as u64)?, self.ranked(rank.ceil() as u64)?);
        let bound = |a: f64, b: f64| if a.is_infinite() && !b.is_nan() { a } else { between(a, b, rank.fract()) };
        let high = if b.high.is_infinite() { b.high } else { bound(a.high, b.high) };
        Some(Quantile { estimate: between(a.estimate, b.estimate, rank.fract()), low: bound(a.low, b.low), high })
    }

    /// The most by which any of its quantiles between values of one sign can be off, as a part of the exact one.
    pub fn relative_error(&self) -> f64 {
        let of_class = |(class, _): (usize, u64)| match self.octave(class) {
            Some(octave) if octave.strangers == 0 => 0.5 / BINS as f64,
            Some(_) => 1.0,
            None if class == ZERO || class == NAN => 0.0,
            None => f64::INFINITY,
        };
        self.classes().map(of_class).fold(0.0, f64::max)
    }

    /// The values whose magnitudes' bits lie in `wanted`, among the negative ones and among the others.
    fn within(&self, wanted: [Range<u64>; 2], has_nan: bool) -> Bounds {
        let of_class = |(class, count): (usize, u64)| {
            if class == NAN {
                return has_nan.then(|| Bounds::of(count..=count, [f64::NAN; 2]));
            }
            let (all, is_negative) = (magnitudes(class), class < ZERO);
            let wanted =
                Some(super::time::intersect(&all, &wanted[usize::from(!is_negative)])).filter(|of| !of.is_empty())?;
            let Bounds { count, sum } = match self.octave(class) {
                Some(octave) => octave.within(wanted),
                None => Bounds::of(
                    if wanted == all { count } else { 0 }..=count,
                    [wanted.start, wanted.end - 1].map(f64::from_bits),
                ),
            };
            Some(Bounds { count, sum: if is_negative { -sum.end()..=-sum.start() } else { sum } })
        };
        self.classes().filter_map(of_class).fold(Bounds::NONE, Bounds::plus)
    }

    /// Bounds the values that are greater than `threshold`, as NaN is.
    pub fn above(&self, threshold: f64) -> Bounds {
        let bits = threshold.abs().to_bits();
        let wanted = if threshold < 0.0 { [0..bits, 0..u64::MAX] } else { [0..0, bits + 1..u64::MAX] };
        self.within(wanted, !threshold.is_nan())
    }

    /// Bounds the values that are less than `threshold`.
    pub fn below(&self, threshold: f64) -> Bounds {
        let bits = threshold.abs().to_bits();
        self.within(if threshold < 0.0 { [bits + 1..u64::MAX, 0..0] } else { [0..u64::MAX, 0..bits] }, false)
    }
}

/// As PostgreSQL's `percentile_cont` has it.
pub fn between(a: f64, b: f64, part: f64) -> f64 {
    if part == 0.0 { a } else { a + (b - a) * part }
}

/// Its sum, and then each slot's number, count and offsets.
impl std::fmt::Display for Sketch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", Value::Float(self.sum))?;
        self.slots.iter().try_for_each(|(at, (count, offsets))| write!(f, " {at}:{count}:{offsets}"))
    }
}

impl std::str::FromStr for Sketch {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let slot = |word: &str| {
            let (at, rest) = word.split_once(':')?;
            let (count, offsets) = rest.split_once(':')?;
            Some((at.parse().ok()?, (count.parse().ok()?, offsets.parse().ok()?)))
        };
        let read = || {
            let mut words = text.split(' ');
            let sum = words.next()?.parse().ok()?;
            Self::from_slots(words.map(slot).collect::<Option<Vec<_>>>()?, sum)
        };
        read().ok_or_else(|| Error::usage("that is not the text of a sketch"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::value::compare_floats;
    use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

    #[test]
    fn its_bounds_hold_for_any_values_and_are_close_for_those_of_a_sensor() {
        let mut random = StdRng::seed_from_u64(3);
        for round in 0..1500 {
            let odd = [0.0, -0.0, 1e-300, -1e-300, 1e300, -1e300, 2_f64.powi(64), 2_f64.powi(-51), f64::MIN_POSITIVE];
            let mut value = || match round % 5 {
                0 => random.random_range(40..200).into(),
                1 => 2_f64.powf(random.random_range(-3.0..9.9)),
                2 => (random.random_range(-400..400) as f64) / 10.0,
                3 => 2_f64.powf(random.random_range(-60.0..70.0)) * [-1.0, 1.0].choose(&mut random).unwrap(),
                _ => *odd.choose(&mut random).unwrap(),
            };
            let mut values: Vec<f64> = (0..=round % 300).map(|_| value()).collect();
            let thresholds = [value(), value(), values[0], 0.0, f64::INFINITY, f64::NEG_INFINITY];
            let mut sketch = Sketch::of(values[..values.len() / 2].iter().copied());
            sketch.merge(&Sketch::of(values[values.len() / 2..].iter().copied()).to_string().parse().unwrap());
            values.sort_by(|a, b| compare_floats(*a, *b));

            for fraction in [0.0, 0.01, 0.5, 0.95, 1.0] {
                let rank = (values.len() - 1) as f64 * fraction;
                let exact = between(values[rank as usize], values[rank.ceil() as usize], rank.fract());
                let (quantile, slack) = (sketch.quantile(fraction).unwrap(), 1e-12 * exact.abs());
                assert!(quantile.low <= exact + slack && exact - slack <= quantile.high, "{exact} {quantile:?}");
                assert!(
                    (quantile.estimate - exact).abs() <= quantile.relative_error() * exact.abs() + slack
                        || exact == 0.0
                );
                assert!(
                    round % 5 > 1 || quantile.relative_error() <= sketch.relative_error().min(0.016),
                    "{quantile:?}"
                );
            }
            for threshold in thresholds {
                for (bounds, side) in [(sketch.above(threshold), 1), (sketch.below(threshold), -1)] {
                    let kept = values.iter().filter(|&&value| compare_floats(value, threshold) as i8 == side);
                    let (sum, slack) = (kept.clone().sum::<f64>(), 1e-12 * kept.clone().map(|x| x.abs()).sum::<f64>());
                    assert!(bounds.count.contains(&(kept.count() as u64)), "{threshold} {bounds:?}");
                    assert!(*bounds.sum.start() <= sum + slack && sum - slack <= *bounds.sum.end(), "{sum} {bounds:?}");
                }
            }
        }
    }

    #[test]
    fn small_integers_are_exact_and_nan_is_the_greatest() {
        let sketch = Sketch::of((0..=60).map(f64::from));
        assert_eq!(sketch.quantile(0.95), Some(Quantile { estimate: 57.0, low: 57.0, high: 57.0 }));
        assert_eq!((sketch.above(58.0), sketch.mean()), (Bounds { count: 2..=2, sum: 119.0..=119.0 }, 30.0));
        let odd = Sketch::of([1.0, f64::INFINITY, f64::NAN]);
        assert!(odd.quantile(1.0).unwrap().estimate.is_nan() && odd.mean().is_nan());
        assert_eq!((odd.above(2.0).count, odd.below(f64::NAN).count), (2..=2, 2..=2));
        assert!(
            ["", "0 1:1", "0 300:1:0", "0 117:1:5", "0 9999:1:0"].iter().all(|text| text.parse::<Sketch>().is_err())
        );
    }
}
