//! How a record's moments are laid out in lanes.
//!
//! An overflow mod p would verify, so none may be possible. A reader opens a digest only if its
//! verified runs hold fewer than 2^31 records, and a record puts less than 2^95 into any lane. The
//! sum then stays below p / 2. Larger numbers are split into limbs, and small ones share a lane.
//!
//! | Part | Lanes |
//! |---|---|
//! | totals | counters; the limbs of the sum; for `numeric`, 16 counters of scales |
//! | squares | the limbs of the sum of squares |

use crate::crypto::homac::Lanes;
use crate::crypto::keys::Purpose;
use crate::data::moments::{DECIMAL_PLACES, Moments, fixed_places};
use crate::data::value::Kind;
use crate::error::{Error, Result, verify};
use num_bigint::BigInt;
use num_traits::ToPrimitive;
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

/// The top limb carries the sign.
fn split(number: &BigInt, limbs: usize) -> impl Iterator<Item = i128> {
    (0..limbs).map(move |index| {
        let rest = number >> (LIMB_BITS as usize * index);
        let limb = if index + 1 < limbs { rest & BigInt::from((1_i128 << LIMB_BITS) - 1) } else { rest };
        limb.to_i128().unwrap_or_else(|| unreachable!("a record's moments fit their limbs"))
    })
}

fn join(limbs: &[Element]) -> BigInt {
    limbs.iter().rev().fold(BigInt::ZERO, |number, limb| (number << LIMB_BITS) + limb.to_signed())
}

/// The lanes of one part for a record's moments in fixed point.
pub fn encode(moments: &Moments, kind: Kind, part: Purpose) -> Lanes {
    if part == Purpose::Squares {
        return split(&moments.squares, sum_limbs(kind) + 1).map(Element::from_signed).collect();
    }
    let flags = i128::from(moments.rounded) | i128::from(moments.incomplete) << COUNTER_BITS;
    let counters = i128::from(moments.count) | flags << COUNT_BITS;
    let scale_lanes = if kind == Kind::Numeric { DECIMAL_PLACES / COUNTERS_PER_LANE } else { 0 };
    let scales = (0..scale_lanes).map(|lane| match moments.scale.checked_sub(1) {
        Some(index) if index / COUNTERS_PER_LANE == lane => 1 << (index % COUNTERS_PER_LANE * COUNTER_BITS),
        _ => 0,
    });
    std::iter::once(counters)
        .chain(split(&moments.sum, sum_limbs(kind)))
        .chain(scales)
        .map(Element::from_signed)
        .collect()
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
        non_finite: 0.0,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Value;
    use crate::data::moments::Precision;
    use crate::data::points::Series;
    use crate::seal::chunk::MAX_ROWS;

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
