//! How a record's moments are laid out in lanes.
//!
//! An overflow mod p would verify, so none may be possible. A reader opens a digest only if its
//! verified runs hold fewer than 2^31 records, and a record puts less than 2^95 into any lane. The
//! sum then stays below p / 2. Larger numbers are split into limbs, and small ones share a lane.
//!
//! An envelope or a downsampled record holds the totals of many records. Its lower limbs are carried
//! anew, and its count and top limbs are the sums of theirs, so those fit below 2^47 rows.
//!
//! | Part | Lanes |
//! |---|---|
//! | totals | counters; the limbs of the sum; for `numeric`, 16 counters of scales |
//! | squares | the limbs of the sum of squares |
//! | a histogram's only part | the count; the bins, four to a lane |
//! | a sketch's two parts | a float's totals; its classes, four to a lane; its bins, each a count below its offsets |
//! | a trend's only part | a float's totals and squares; the limbs of Σt, Σt² and Σt·x |

use crate::crypto::homac::Lanes;
use crate::crypto::keys::Purpose;
use crate::data::moments::{DECIMAL_PLACES, Extra, Moments, fixed_places};
use crate::data::sketch::{CLASSES, SLOTS, Sketch};
use crate::data::value::Kind;
use crate::error::{Error, Result, verify};
use crate::schema::Attribute;
use crate::schema::statistics::Form;
use num_bigint::{BigInt, Sign};
use smallvec::{SmallVec, smallvec};
use timecrypt_core::field::Element;

/// The width of a counter to which each record adds at most 1.
const COUNTER_BITS: u32 = 31;
/// The width of the count of values, to which each record adds at most 2^16.
const COUNT_BITS: u32 = COUNTER_BITS + 16;
const LIMB_BITS: u32 = 95;
const COUNTERS_PER_LANE: u32 = 4;
/// The parts of a digest, in order. The time column has the first only.
pub const PARTS: [Purpose; 2] = [Purpose::Totals, Purpose::Squares];

/// The number of lanes in each part; empty for a kind without digests.
pub fn shape(kind: Kind) -> &'static [u8] {
    match kind {
        Kind::Time => &[1],
        Kind::SmallInt | Kind::Integer | Kind::BigInt => &[2, 2],
        Kind::Float8 | Kind::Float4 => &[3, 3],
        Kind::Numeric => &[7, 3],
        Kind::Boolean | Kind::Text | Kind::Json => &[],
    }
}

fn sum_limbs(kind: Kind) -> usize {
    if kind.is_integer() { 1 } else { 2 * usize::from(kind != Kind::Time) }
}

/// Enough 64-bit words for the three limbs of the widest number, with their carries.
const WORDS: usize = 6;

/// In two's complement, lowest word first.
fn negate(words: &mut [u64; WORDS]) {
    let mut carry = true;
    words.iter_mut().for_each(|word| (*word, carry) = (!*word).overflowing_add(carry.into()));
}

/// The top limb carries the sign.
fn split(number: &BigInt, limbs: usize) -> impl Iterator<Item = i128> {
    let (mut words, bits) = ([0; WORDS], number.bits());
    words.iter_mut().zip(number.iter_u64_digits()).for_each(|(word, digit)| *word = digit);
    if number.sign() == Sign::Minus {
        negate(&mut words);
    }
    (0..limbs).map(move |index| {
        let start = LIMB_BITS as usize * index;
        let (word, shift) = (start / 64, start % 64);
        let upper = u128::from(words[word + 1]) | u128::from(words[word + 2]) << 64;
        let rest = (upper << (64 - shift) | u128::from(words[word] >> shift)) as i128;
        match index + 1 < limbs {
            true => rest & ((1 << LIMB_BITS) - 1),
            // Only totals that hold a forged digest can be this large.
            false if bits >= start as u64 + 128 => i128::MAX >> 1,
            false => rest,
        }
    })
}

fn join(limbs: &[Element]) -> BigInt {
    if limbs.is_empty() {
        return BigInt::ZERO;
    }
    let (mut words, mut carry) = ([0; WORDS], 0_i128);
    let mut limbs = limbs.iter().zip((0..).step_by(LIMB_BITS as usize)).peekable();
    for (index, word) in words.iter_mut().enumerate() {
        // A limb is added as its lowest bits, which fill this word, and the rest, which is carried.
        let mut rest = 0;
        if let Some((limb, start)) = limbs.next_if(|(_, start): &(_, usize)| start / 64 == index) {
            let (limb, shift) = (limb.to_signed(), start % 64);
            (carry, rest) = (carry + i128::from((limb as u64) << shift), limb >> (64 - shift));
        }
        (*word, carry) = (carry as u64, (carry >> 64) + rest);
    }
    if carry < 0 {
        negate(&mut words);
    }
    let digits: [u32; 2 * WORDS] = std::array::from_fn(|index| (words[index / 2] >> (index % 2 * 32)) as u32);
    let length = digits.iter().rposition(|&digit| digit != 0).map_or(0, |last| last + 1);
    BigInt::from_slice(if carry < 0 { Sign::Minus } else { Sign::Plus }, &digits[..length])
}

/// The lanes of one part for a record's moments in fixed point.
pub fn encode(moments: &Moments, kind: Kind, part: Purpose) -> Lanes {
    let mut lanes = Lanes::new();
    let mut push = |lane: i128| lanes.push(Element::from_signed(lane));
    if part == Purpose::Squares {
        split(&moments.squares, sum_limbs(kind) + 1).for_each(push);
        return lanes;
    }
    let flags = i128::from(moments.rounded) | i128::from(moments.incomplete) << COUNTER_BITS;
    let counters = i128::from(moments.count) | flags << COUNT_BITS;
    let scale_lanes = if kind == Kind::Numeric { DECIMAL_PLACES / COUNTERS_PER_LANE } else { 0 };
    let scales = (0..scale_lanes).map(|lane| match moments.scale.checked_sub(1) {
        Some(index) if index / COUNTERS_PER_LANE == lane => 1 << (index % COUNTERS_PER_LANE * COUNTER_BITS),
        _ => 0,
    });
    push(counters);
    split(&moments.sum, sum_limbs(kind)).for_each(&mut push);
    scales.for_each(push);
    lanes
}

/// The moments in the opened lanes of `records` records. `squares` may be empty.
pub fn decode(kind: Kind, records: u64, totals: &[Element], squares: &[Element]) -> Result<Moments> {
    if records >> COUNTER_BITS != 0 {
        return Err(
            Error::limit("one bucket of one stream holds 2^31 records or more").with_hint("Ask for smaller buckets.")
        );
    }
    let counters = totals[0].to_signed();
    let flag = |index: u32| counters >> (COUNT_BITS + index * COUNTER_BITS) & ((1 << COUNTER_BITS) - 1) != 0;
    let (sum, scales) = totals[1..].split_at(sum_limbs(kind));
    let highest =
        scales.iter().zip(0..).filter_map(|(lane, index)| Some((index, lane.to_signed().checked_ilog2()?))).last();
    let scale = highest.map_or(0, |(lane, bit): (u32, u32)| lane * COUNTERS_PER_LANE + bit / COUNTER_BITS + 1);
    verify(counters >= 0 && scale <= DECIMAL_PLACES, "A digest has counters that no writer makes.")?;
    Ok(Moments {
        count: counters as u64 & ((1 << COUNT_BITS) - 1),
        sum: join(sum),
        squares: join(squares),
        places: fixed_places(kind),
        scale,
        rounded: flag(0),
        incomplete: flag(1),
        ..Moments::default()
    })
}

/// A count that does not fit is in a total that no reader opens.
fn pack(counts: impl DoubleEndedIterator<Item = u64>) -> i128 {
    counts.rfold(0, |lane, n| lane << COUNTER_BITS | i128::from(n % (1 << COUNTER_BITS)))
}

fn unpack(lane: &Element) -> impl Iterator<Item = u64> + use<> {
    let lane = lane.to_signed();
    (0..COUNTERS_PER_LANE).map(move |at| (lane >> (at * COUNTER_BITS)) as u64 % (1 << COUNTER_BITS))
}

/// No counter holds more than all do, so below this total none has spilt into the next.
fn check_count(count: i128, of: &str) -> Result<u64> {
    u64::try_from(count).ok().filter(|count| count >> COUNTER_BITS == 0).ok_or_else(|| {
        Error::limit(format!("a {of} of one bucket of one stream has 2^31 values or more"))
            .with_hint("Ask for smaller buckets.")
    })
}

/// The lanes in each of a sketch's parts, which is the most that a part can have.
const SKETCH_LANES: usize = 255;
const CLASS_LANES: usize = CLASSES / COUNTERS_PER_LANE as usize;
const _: () = assert!(3 + CLASS_LANES + SLOTS - CLASSES == 2 * SKETCH_LANES && CLASSES.is_multiple_of(4));

fn encode_sketch(moments: &Moments, sketch: &Sketch, part: Purpose) -> Lanes {
    let classes = (0..CLASS_LANES).map(|lane| pack((4 * lane..4 * lane + 4).map(|at| sketch.slot(at).0)));
    let bins = (CLASSES..SLOTS).map(|at| sketch.slot(at));
    let bins =
        bins.map(|(count, offsets)| pack([count].into_iter()) | ((offsets % (1 << LIMB_BITS)) as i128) << COUNTER_BITS);
    let lanes =
        encode(moments, Kind::Float8, Purpose::Totals).into_iter().chain(classes.chain(bins).map(Element::from_signed));
    lanes.skip(if part == Purpose::Totals { 0 } else { SKETCH_LANES }).take(SKETCH_LANES).collect()
}

fn decode_sketch(records: u64, [first, second]: &[Lanes; 2]) -> Result<(Moments, Extra)> {
    let moments = decode(Kind::Float8, records, &first[..3], &[])?;
    let (count, (classes, bins)) = (check_count(moments.count.into(), "sketch")?, first[3..].split_at(CLASS_LANES));
    let bins = bins.iter().chain(second).map(|lane| lane.to_signed() as u128);
    let bins = bins.map(|lane| (lane as u64 % (1 << COUNTER_BITS), lane >> COUNTER_BITS));
    let sketch =
        Sketch::from_slots((0..).zip(classes.iter().flat_map(unpack).map(|count| (count, 0)).chain(bins)), 0.0);
    let sketch = sketch.filter(|sketch| sketch.count() == count);
    Ok((
        moments,
        Extra::Sketch(sketch.ok_or_else(|| Error::unverified("A digest has counters that no writer makes."))?),
    ))
}

/// The limbs of a trend's Σt, Σt² and Σt·x.
const TIME_LIMBS: [usize; 3] = [1, 2, 3];

/// Like the functions above, for a column that may be derived.
impl Attribute {
    pub fn shape(&self) -> SmallVec<[u8; 2]> {
        match self.form() {
            Some(Form::Histogram(bins)) => {
                smallvec![1 + (bins.edges().len() + 1).div_ceil(COUNTERS_PER_LANE as usize) as u8]
            }
            Some(Form::Trend) => smallvec![12],
            Some(Form::Sketch) => smallvec![SKETCH_LANES as u8; 2],
            _ => SmallVec::from_slice(shape(self.column.kind)),
        }
    }

    pub fn encode(&self, moments: &Moments, part: Purpose) -> Lanes {
        let mut lanes: Lanes = match moments.extra.as_deref() {
            _ if self.is_like_field() => return encode(moments, self.column.kind, part),
            Some(Extra::Sketch(sketch)) => encode_sketch(moments, sketch, part),
            Some(Extra::Bins(counts)) => {
                let packed = counts.chunks(COUNTERS_PER_LANE as usize).map(|counts| pack(counts.iter().copied()));
                [moments.count.into()].into_iter().chain(packed).map(Element::from_signed).collect()
            }
            Some(Extra::Times(sums)) => {
                let times =
                    sums.iter().zip(TIME_LIMBS).flat_map(|(sum, limbs)| split(sum, limbs)).map(Element::from_signed);
                PARTS.into_iter().flat_map(|part| encode(moments, Kind::Float8, part)).chain(times).collect()
            }
            Some(Extra::Values(_)) | None => Lanes::new(),
        };
        lanes.resize(self.shape()[0].into(), Element::default());
        lanes
    }

    pub fn decode(&self, records: u64, parts @ [first, second]: &[Lanes; 2]) -> Result<Moments> {
        let (moments, extra) = match self.form() {
            Some(Form::Sketch) => decode_sketch(records, parts)?,
            Some(Form::Histogram(bins)) => {
                let count = check_count(first[0].to_signed(), "histogram")?;
                let counts: Vec<u64> = first[1..].iter().flat_map(unpack).take(bins.edges().len() + 1).collect();
                verify(counts.iter().sum::<u64>() == count, "A digest has counters that no writer makes.")?;
                (Moments { count, ..Moments::default() }, Extra::Bins(counts))
            }
            Some(Form::Trend) => {
                let moments = decode(Kind::Float8, records, &first[..3], &first[3..6])?;
                let sums = [&first[6..7], &first[7..9], &first[9..]].map(join);
                (Moments { places: fixed_places(self.column.kind), ..moments }, Extra::Times(sums))
            }
            _ => return decode(self.column.kind, records, first, second),
        };
        Ok(Moments { extra: Some(Box::new(extra)), ..moments })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::moments::Precision;
    use crate::data::points::Series;
    use crate::data::value::Value;
    use crate::record::chunk::MAX_ROWS;

    #[test]
    fn limbs_agree_with_big_arithmetic() {
        use rand::{Rng, SeedableRng};
        let mut random = rand::rngs::StdRng::seed_from_u64(9);
        for round in 0..20_000 {
            let mut limb = |_| Element::from_signed(random.random::<i128>() >> random.random_range(2..128));
            let limbs: Vec<_> = (0..round % 4).map(&mut limb).collect();
            let number = limbs.iter().rev().fold(BigInt::ZERO, |sum, limb| (sum << LIMB_BITS) + limb.to_signed());
            assert_eq!(join(&limbs), number);
            let carried: Vec<_> = split(&number, limbs.len()).collect();
            assert!(carried.iter().rev().skip(1).all(|limb| limb >> LIMB_BITS == 0));
            assert_eq!(carried.iter().rev().fold(BigInt::ZERO, |sum, limb| (sum << LIMB_BITS) + limb), number);
        }
    }

    /// The fullest record of the largest values, added to itself as often as a reader allows.
    #[test]
    fn no_sum_that_a_reader_opens_can_overflow() {
        let records = (1 << COUNTER_BITS) - 1;
        let largest_float = 2_f64.powi(64).next_down();
        let cases = [
            (Kind::BigInt, Value::Int(i64::MIN)),
            (Kind::BigInt, Value::Int(i64::MAX)),
            (Kind::Float8, Value::Float(largest_float)),
            (Kind::Float8, Value::Float(-largest_float)),
            (Kind::Float8, Value::Float(-1e-19)),
            (Kind::Numeric, Value::Numeric("-8507059173023461586584.3651857942052863".into())),
        ];
        for (kind, value) in cases {
            let mut series = Series::new(kind);
            (0..MAX_ROWS).for_each(|_| series.push(&value));
            let one = Moments::of(&series, 0..MAX_ROWS, Precision::Fixed);
            assert!(!one.incomplete);
            let [totals, squares] = PARTS.map(|part| -> Lanes {
                encode(&one, kind, part).into_iter().map(|lane| lane * Element::from_signed(records.into())).collect()
            });
            assert_eq!([totals.len() as u8, squares.len() as u8], shape(kind));

            let all = decode(kind, records, &totals, &squares).unwrap();
            assert_eq!((all.count, all.scale), (one.count * records, one.scale));
            assert_eq!((all.sum, all.squares), (&one.sum * records, &one.squares * records));
            assert_eq!((all.rounded, all.incomplete), (one.rounded, false));
            assert!(decode(kind, records + 1, &totals, &squares).is_err());
        }
    }
}
