//! Count, sum and sum of squares, in exact arithmetic, and the statistics that follow from them.
//!
//! Nothing is rounded until a result is asked for, so a variance does not suffer from cancellation
//! and does not depend on the order in which records are added.

use super::decimal::{self, power_of_ten};
use super::points::Series;
use super::sketch::Sketch;
use super::tally::Statistic;
use super::value::{Kind, Value};
use num_bigint::BigInt;
use num_traits::{Float, Signed, ToPrimitive, Zero};
use std::ops::Range;

/// In a digest a float counts in units of 2^-62, and a `numeric` in units of 10^-16.
pub const FLOAT_PLACES: u32 = 62;
pub const DECIMAL_PLACES: u32 = 16;
/// In those units, a value is less than 2^126.
const FIXED_BITS: u32 = 126;

/// Sums values in fixed point, without allocating.
#[derive(Default)]
struct FixedSum {
    /// With value = high × 2^63 + low: Σhigh and Σlow.
    high: i128,
    low: i128,
    /// Σhigh², Σhigh·low and Σlow² of the magnitudes, each with its carries.
    products: [(u128, u64); 3],
}

impl FixedSum {
    #[inline]
    fn add(&mut self, value: i128) {
        const LOW: u64 = (1 << 63) - 1;
        self.high = self.high.wrapping_add(value >> 63);
        self.low = self.low.wrapping_add((value as u64 & LOW).into());
        let magnitude = value.unsigned_abs();
        let (high, low) = (u128::from((magnitude >> 63) as u64), u128::from(magnitude as u64 & LOW));
        for ((sum, carries), product) in self.products.iter_mut().zip([high * high, high * low, low * low]) {
            let carry;
            (*sum, carry) = sum.overflowing_add(product);
            *carries = carries.wrapping_add(carry.into());
        }
    }

    fn totals(&self) -> (BigInt, BigInt) {
        let [high, middle, low] = self.products.map(|(sum, carries)| (BigInt::from(carries) << 128_u32) + sum);
        ((BigInt::from(self.high) << 63_u32) + self.low, (high << 126_u32) + (middle << 64_u32) + low)
    }
}

/// A float in fixed point, and whether that is exact; `None` if it is too large or not finite.
#[inline]
fn float_to_fixed(x: f64) -> Option<(i128, bool)> {
    let (mantissa, exponent, sign) = x.integer_decode();
    let shift = i32::from(exponent) + FLOAT_PLACES as i32;
    let (magnitude, is_exact) = if shift > (FIXED_BITS - 53) as i32 {
        return None;
    } else if shift >= 0 {
        (i128::from(mantissa) << shift, true)
    } else {
        let drop = shift.unsigned_abs().min(63);
        (((mantissa + (1 << (drop - 1))) >> drop).into(), mantissa & ((1 << drop) - 1) == 0)
    };
    Some((if sign < 0 { magnitude.wrapping_neg() } else { magnitude }, is_exact))
}

/// The sum and the squares, in fixed point, of floats whose exponents lie close together, as a
/// sensor's do. Each is then a 64-bit multiple of one unit. `None` for any others.
fn sum_alike(bits: &[i64]) -> Option<(BigInt, BigInt)> {
    const MANTISSA_BITS: u32 = 52;
    /// The biased exponent at which a mantissa's last bit is the unit of the fixed point.
    const UNIT: u32 = 1023 + MANTISSA_BITS - FLOAT_PLACES;
    let exponent = |word: i64| (word >> MANTISSA_BITS) as u32 & 0x7ff;
    // A zero has no say in the lowest.
    let lowest = bits.iter().map(|&word| if word << 1 == 0 { 0x7ff } else { exponent(word) }).min()?;
    let highest = bits.iter().map(|&word| exponent(word)).max()?;
    if lowest < UNIT || highest > lowest + 10 || highest > UNIT + FIXED_BITS - 53 {
        return None;
    }
    let (mut sum, mut squares, mut carries) = (0_i128, 0_u128, 0_u64);
    for &word in bits {
        let mantissa = word & ((1 << MANTISSA_BITS) - 1) | i64::from(word << 1 != 0) << MANTISSA_BITS;
        let magnitude = mantissa.wrapping_shl(exponent(word).wrapping_sub(lowest));
        sum = sum.wrapping_add(if word < 0 { magnitude.wrapping_neg() } else { magnitude }.into());
        let carry;
        (squares, carry) =
            squares.overflowing_add(u128::from(magnitude as u64).wrapping_mul((magnitude as u64).into()));
        carries = carries.wrapping_add(carry.into());
    }
    let shift = lowest - UNIT;
    Some((BigInt::from(sum) << shift, ((BigInt::from(carries) << 128_u32) + squares) << (2 * shift)))
}

/// How to treat a value that the fixed point cannot hold exactly.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// Round it or leave it out, and say so. This is what a digest can hold.
    Fixed,
    /// Widen the sums.
    Exact,
}

/// The value in a row that is not NULL, in the fixed point of its kind, if that can hold it.
#[inline]
pub fn fixed_value(series: &Series, row: usize) -> Option<i128> {
    match series.kind {
        Kind::Numeric => {
            let fixed = decimal::to_fixed(series.text_of(row..row + 1), DECIMAL_PLACES);
            fixed.map(|(value, _)| value).filter(|value| value.unsigned_abs() >> FIXED_BITS == 0)
        }
        kind if kind.is_float() => float_to_fixed(f64::from_bits(series.words[row] as u64)).map(|(value, _)| value),
        _ => Some(series.words[row].into()),
    }
}

/// What a derived column adds up besides.
#[derive(Debug, Clone)]
pub enum Extra {
    /// The count in each bin of a histogram.
    Bins(Vec<u64>),
    /// For a trend, with t in microseconds: Σt, Σt², and Σt·x in the unit of the sum.
    Times([BigInt; 3]),
    Sketch(Sketch),
    /// The values themselves, for exact quantiles. No digest has this.
    Values(Vec<f64>),
}

/// The moments of the values of one column that are not NULL.
#[derive(Debug, Clone, Default)]
pub struct Moments {
    pub count: u64,
    /// In units of radix^-places, where the radix is 2 for floats and otherwise 10.
    pub sum: BigInt,
    /// In the square of that unit.
    pub squares: BigInt,
    pub places: u32,
    /// The most digits after the point that a `numeric` was written with.
    pub scale: u32,
    /// Whether some floats were rounded to the fixed point.
    pub rounded: bool,
    /// Whether some values are counted, but missing from the sums.
    pub incomplete: bool,
    /// The sum of the values that are NaN or infinite; 0 if there are none.
    pub non_finite: f64,
    pub extra: Option<Box<Extra>>,
}

/// The number of places of `kind` in a digest.
pub fn fixed_places(kind: Kind) -> u32 {
    match kind {
        Kind::Float8 | Kind::Float4 => FLOAT_PLACES,
        Kind::Numeric => DECIMAL_PLACES,
        _ => 0,
    }
}

impl Moments {
    /// About how much memory it takes beside its own.
    pub fn heap_bytes(&self) -> usize {
        64 + match self.extra.as_deref() {
            None => 0,
            Some(Extra::Bins(bins)) => 8 * bins.len(),
            Some(Extra::Sketch(sketch)) => sketch.heap_bytes(),
            Some(_) => 256,
        }
    }

    pub fn of(series: &Series, rows: Range<usize>, precision: Precision) -> Self {
        let kind = series.kind;
        let (mut fixed, mut strays) = (FixedSum::default(), Vec::new());
        let mut moments = Self { places: fixed_places(kind), ..Self::default() };
        let present = series.present(rows.clone());
        moments.count = series.count(rows.clone()) as u64;
        // The word of a NULL is a zero, which adds nothing.
        if let Some(totals) = kind.is_float().then(|| sum_alike(&series.words[rows])).flatten() {
            (moments.sum, moments.squares) = totals;
            return moments;
        } else if kind.is_float() {
            present.for_each(|row| match float_to_fixed(f64::from_bits(series.words[row] as u64)) {
                Some((value, is_exact)) if is_exact || precision == Precision::Fixed => {
                    fixed.add(value);
                    moments.rounded |= !is_exact;
                }
                _ => strays.push(row),
            });
        } else if kind.is_integer() {
            present.for_each(|row| fixed.add(series.words[row].into()));
        } else if kind == Kind::Numeric {
            present.for_each(|row| match decimal::to_fixed(series.text_of(row..row + 1), DECIMAL_PLACES) {
                Some((value, scale)) if value.unsigned_abs() >> FIXED_BITS == 0 => {
                    fixed.add(value);
                    moments.scale = moments.scale.max(scale);
                }
                _ => strays.push(row),
            });
        } else {
            return moments;
        }
        (moments.sum, moments.squares) = fixed.totals();
        match precision {
            Precision::Fixed => moments.incomplete = !strays.is_empty(),
            Precision::Exact => strays.into_iter().for_each(|row| moments.merge(Self::stray(&series.get(row)), kind)),
        }
        moments
    }

    /// One value that is already counted.
    fn stray(value: &Value<'_>) -> Self {
        let digits = match value {
            Value::Float(x) if x.is_finite() => {
                let (mantissa, exponent, sign) = x.integer_decode();
                Some(((BigInt::from(mantissa) * sign) << exponent.max(0), exponent.min(0).unsigned_abs().into()))
            }
            Value::Numeric(text) => decimal::parse(text),
            _ => None,
        };
        match digits {
            Some((sum, places)) => Self { squares: &sum * &sum, sum, places, scale: places, ..Self::default() },
            None => Self { non_finite: value.as_f64().unwrap_or(f64::NAN), ..Self::default() },
        }
    }

    fn widen(&mut self, places: u32, kind: Kind) {
        let more = places - std::mem::replace(&mut self.places, places);
        if let Some(Extra::Times([.., products])) = self.extra.as_deref_mut().filter(|_| more > 0) {
            *products *= if kind.is_float() { BigInt::from(1) << more } else { decimal::power_of_ten(more) };
        }
        if more > 0 && kind.is_float() {
            self.sum <<= more;
            self.squares <<= 2 * more;
        } else if more > 0 {
            self.sum *= decimal::power_of_ten(more);
            self.squares *= decimal::power_of_ten(2 * more);
        }
    }

    pub fn merge(&mut self, mut other: Self, kind: Kind) {
        let places = self.places.max(other.places);
        self.widen(places, kind);
        other.widen(places, kind);
        self.count += other.count;
        self.sum = std::mem::take(&mut self.sum) + other.sum;
        self.squares = std::mem::take(&mut self.squares) + other.squares;
        self.scale = self.scale.max(other.scale);
        self.rounded |= other.rounded;
        self.incomplete |= other.incomplete;
        self.non_finite += other.non_finite;
        match (self.extra.as_deref_mut(), other.extra.as_deref()) {
            (Some(Extra::Bins(sums)), Some(Extra::Bins(more))) => {
                sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more)
            }
            (Some(Extra::Times(sums)), Some(Extra::Times(more))) => {
                sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more)
            }
            (Some(Extra::Sketch(sketch)), Some(Extra::Sketch(more))) => sketch.merge(more),
            (Some(Extra::Values(values)), Some(Extra::Values(more))) => values.extend(more),
            (None, _) => self.extra = other.extra,
            _ => {}
        }
    }

    /// Moments in the fixed point of `kind`, in that of floats. Only the sums are rounded, once.
    pub fn as_float(&self, kind: Kind) -> Self {
        if kind.is_float() {
            return self.clone();
        }
        let convert =
            |sum: &BigInt, power: u32| (sum << (power * FLOAT_PLACES)) / decimal::power_of_ten(power * self.places);
        let (sum, squares) = (convert(&self.sum, 1), convert(&self.squares, 2));
        Self { sum, squares, places: FLOAT_PLACES, scale: 0, rounded: self.scale > 0, ..self.clone() }
    }

    /// The most by which rounding has moved one value.
    const ROUNDING: f64 = 0.5 / (1_u64 << FLOAT_PLACES) as f64;

    /// Whether the sum is within 10^-10 of the true one.
    pub fn has_sum(&self) -> bool {
        let error = self.count as f64 * Self::ROUNDING;
        !self.incomplete && (!self.rounded || error <= 1e-10 * scaled(&self.sum, 1.0, self.places).abs())
    }

    /// Whether the variance is within 10^-7 of the true one. Moving each value by at most ε moves
    /// the standard deviation by at most ε.
    pub fn has_variance(&self) -> bool {
        let deviation = || scaled(&self.spread(), (self.count as f64).powi(2), 2 * self.places).sqrt();
        !self.incomplete && (!self.rounded || self.count < 2 || 2.0 * Self::ROUNDING <= 1e-7 * deviation())
    }

    /// n·Σx² − (Σx)².
    pub fn spread(&self) -> BigInt {
        (&self.squares * self.count - &self.sum * &self.sum).max(BigInt::zero())
    }

    /// The result where it does not depend on the sums.
    fn special(&self, kind: Kind, least_count: u64, non_finite: f64) -> Option<Value<'static>> {
        if self.count < least_count {
            Some(Value::Null)
        } else if self.non_finite == 0.0 {
            None
        } else if kind.is_float() {
            Some(Value::Float(non_finite))
        } else {
            Some(Value::Numeric(Value::Float(non_finite).to_string().into()))
        }
    }

    /// A sum in the `power` of the unit, as digits at that multiple of the values' own scale.
    fn at_scale(&self, sum: &BigInt, power: u32) -> BigInt {
        sum / decimal::power_of_ten(power * (self.places - self.scale))
    }

    /// Each result has the type that PostgreSQL's aggregate gives, but `float8` for any float.
    pub fn sum(&self, kind: Kind) -> Value<'static> {
        self.special(kind, 1, self.non_finite).unwrap_or_else(|| match (kind, self.sum.to_i64()) {
            (Kind::Float8 | Kind::Float4, _) => Value::Float(scaled(&self.sum, 1.0, self.places)),
            (Kind::SmallInt | Kind::Integer, Some(sum)) => Value::Int(sum),
            _ => numeric((self.at_scale(&self.sum, 1), self.scale)),
        })
    }

    pub fn average(&self, kind: Kind) -> Value<'static> {
        self.special(kind, 1, self.non_finite).unwrap_or_else(|| {
            if kind.is_float() {
                Value::Float(scaled(&self.sum, self.count as f64, self.places))
            } else {
                numeric(decimal::divide(&self.at_scale(&self.sum, 1), self.scale, &self.count.into()))
            }
        })
    }

    /// The variance of a sample or of the population, or its square root.
    pub fn variance(&self, kind: Kind, of_sample: bool, root: bool) -> Value<'static> {
        self.special(kind, 1 + u64::from(of_sample), f64::NAN).unwrap_or_else(|| {
            let spread = if self.count == 1 { BigInt::zero() } else { self.spread() };
            let divisor = u128::from(self.count) * u128::from(self.count - u64::from(of_sample));
            if kind.is_float() {
                let variance = scaled(&spread, divisor as f64, 2 * self.places);
                return Value::Float(if root { variance.sqrt() } else { variance });
            }
            if !spread.is_positive() {
                return Value::Numeric("0".into());
            }
            let (digits, scale) = decimal::divide(&self.at_scale(&spread, 2), 2 * self.scale, &divisor.into());
            numeric((if root { decimal::square_root(&digits, scale) } else { digits }, scale))
        })
    }
}

fn numeric((digits, scale): (BigInt, u32)) -> Value<'static> {
    Value::Numeric(decimal::format(&digits, scale).into())
}

/// `value` / `divisor` / 2^`places`, without overflowing on the way.
fn scaled(value: &BigInt, divisor: f64, places: u32) -> f64 {
    let excess = value.bits().saturating_sub(512);
    let head = if excess == 0 { value.to_f64() } else { (value >> excess).to_f64() };
    let exponent = (excess as i64 - i64::from(places)).clamp(-2000, 2000) as i32;
    head.unwrap_or(f64::NAN) / divisor * 2_f64.powi(exponent / 2) * 2_f64.powi(exponent - exponent / 2)
}

// The least-squares line of a field over time, from exact sums of t, t² and t·x.

/// With this many rows within this many microseconds, sums from the first time fit 128 bits.
const ROWS_AT_ONCE: usize = 1 << 16;
const MICROS_AT_ONCE: i64 = 1 << 45;

/// Adds the sums of times to `moments`, given those of each time's distance from `start`.
fn with_times(mut moments: Moments, start: i64, [distances, squares, products]: [BigInt; 3]) -> Moments {
    let (start, count) = (BigInt::from(start), moments.count);
    let times = &start * count + &distances;
    let sums = [times.clone(), &start * (times + distances) + squares, start * &moments.sum + products];
    moments.extra = Some(Box::new(Extra::Times(sums)));
    moments
}

pub fn trend_moments(times: &[i64], series: &Series, mut rows: Range<usize>, precision: Precision) -> Moments {
    let mut total = Moments::default();
    while !rows.is_empty() {
        let start = times[rows.start];
        let near = times[rows.clone()].partition_point(|&time| time - start < MICROS_AT_ONCE).min(ROWS_AT_ONCE);
        let some = rows.start..rows.start + near;
        rows.start = some.end;
        let fixed = Moments::of(series, some.clone(), Precision::Fixed);
        if precision == Precision::Exact && (fixed.rounded || fixed.incomplete) {
            let one =
                |row: usize| with_times(Moments::of(series, row..row + 1, precision), times[row], Default::default());
            series.present(some).for_each(|row| total.merge(one(row), series.kind));
            continue;
        }
        let (mut distances, mut squares, mut high, mut low) = (0_i128, 0_i128, 0_i128, 0_i128);
        for row in series.present(some) {
            let (distance, value) = (i128::from(times[row] - start), fixed_value(series, row).unwrap_or(0));
            (distances, squares) = (distances + distance, squares + distance * distance);
            (high, low) = (high + distance * (value >> 63), low + distance * (value & i128::from(i64::MAX)));
        }
        let products = (BigInt::from(high) << 63_u32) + low;
        total.merge(with_times(fixed, start, [distances.into(), squares.into(), products]), series.kind);
    }
    total
}

/// A quotient of any size, to the precision of a float.
fn ratio(above: &BigInt, below: &BigInt) -> f64 {
    let [(a, a_excess), (b, b_excess)] = [above, below].map(|number| {
        let excess = number.bits().saturating_sub(500);
        (if excess == 0 { number.to_f64() } else { (number >> excess).to_f64() }.unwrap_or(f64::NAN), excess as i32)
    });
    let exponent = (a_excess - b_excess).clamp(-2000, 2000);
    a / b * 2_f64.powi(exponent / 2) * 2_f64.powi(exponent - exponent / 2)
}

/// n·Σt² − (Σt)² and n·Σtx − Σt·Σx, unless all times are equal.
fn spreads(moments: &Moments) -> Option<(&BigInt, BigInt, BigInt)> {
    let Some(Extra::Times([times, squares, products])) = moments.extra.as_deref() else { return None };
    let of_times = squares * moments.count - times * times;
    (!of_times.is_zero()).then(|| (times, of_times, products * moments.count - times * &moments.sum))
}

/// Whether the line is within 10^-7 of the true one. Moving each value by at most ε moves the
/// covariance by at most ε times the deviation of the times.
pub fn trend_is_close(moments: &Moments) -> bool {
    let is_steep = |(_, of_times, both): (&BigInt, BigInt, BigInt)| {
        ratio(&(&both * &both), &of_times).sqrt() >= 1e7 * moments.count as f64
    };
    moments.has_variance() && (!moments.rounded || spreads(moments).is_none_or(is_steep))
}

/// As PostgreSQL's `regr_slope`, `regr_intercept` and `regr_r2` against the seconds since 1970.
pub fn trend_value(moments: &Moments, kind: Kind, statistic: Statistic) -> Value<'static> {
    let Some((times, of_times, both)) = spreads(moments) else { return Value::Null };
    let unit = || if kind.is_float() { BigInt::from(1) << moments.places } else { power_of_ten(moments.places) };
    Value::Float(match statistic {
        _ if moments.non_finite != 0.0 => f64::NAN,
        Statistic::Slope => ratio(&(both * 1_000_000), &(of_times * unit())),
        Statistic::Intercept => ratio(&(&moments.sum * &of_times - times * both), &(of_times * moments.count * unit())),
        _ => Some(moments.spread())
            .filter(|spread| !spread.is_zero())
            .map_or(1.0, |spread| ratio(&(&both * &both), &(of_times * spread))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moments(values: &[f64], precision: Precision) -> Moments {
        let mut series = Series::new(Kind::Float8);
        values.iter().for_each(|&x| series.push(&x.into()));
        Moments::of(&series, 0..values.len(), precision)
    }

    #[test]
    fn exact_moments_survive_any_scale() {
        let sum = |values: &[f64]| moments(values, Precision::Exact).sum(Kind::Float8);
        assert_eq!(sum(&[1e300, 5e-324, -1e300]), Value::Float(5e-324));
        assert_eq!(sum(&[f64::INFINITY, 1.0]), Value::Float(f64::INFINITY));
        assert_eq!(sum(&[f64::INFINITY, f64::NEG_INFINITY]), Value::Float(f64::NAN));
        let counters = moments(&[1e15, 1e15 + 1.0, 1e15 + 2.0], Precision::Fixed);
        assert_eq!(counters.variance(Kind::Float8, true, false), Value::Float(1.0));
    }

    #[test]
    fn floats_that_are_alike_add_up_as_any_others() {
        use rand::{Rng, SeedableRng};
        let (mut random, mut alike) = (rand::rngs::StdRng::seed_from_u64(7), 0);
        for _ in 0..5000 {
            let (scale, spread) = (random.random_range(-14..66), random.random_range(1..14));
            let value = |_| {
                let sign = [-1.0, -0.0, 0.0, 1.0, 1.0][random.random_range(0..5)];
                sign * random.random_range(1.0..2.0) * 2_f64.powi(scale + random.random_range(0..spread))
            };
            let values: Vec<f64> = (0..40).map(value).collect();
            let Some(totals) = sum_alike(&values.iter().map(|x| x.to_bits() as i64).collect::<Vec<_>>()) else {
                continue;
            };
            let mut fixed = FixedSum::default();
            for (value, is_exact) in values.iter().map(|&x| float_to_fixed(x).unwrap()) {
                assert!(is_exact);
                fixed.add(value);
            }
            assert_eq!(totals, fixed.totals());
            alike += 1;
        }
        assert!((2000..5000).contains(&alike), "{alike}");
    }

    #[test]
    fn fixed_point_says_when_it_is_not_close_enough() {
        let fit = |values: &[f64]| {
            let moments = moments(values, Precision::Fixed);
            (moments.has_sum(), moments.has_variance())
        };
        assert_eq!(fit(&[36.6, 0.0, -1.8e19, 1e-17]), (true, true));
        assert_eq!(fit(&[1e-6, 2e-6]), (true, true));
        assert_eq!(fit(&[1e-6, 1e-6]), (true, false));
        assert_eq!(fit(&[1e-15, 2e-15]), (false, false));
        assert_eq!(fit(&[1.0, 1.9e19]), (false, false));
        assert_eq!(fit(&[1.0, f64::NAN]), (false, false));
    }
}
