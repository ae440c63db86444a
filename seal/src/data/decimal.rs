//! `numeric` values, which are kept as the text that PostgreSQL would print, and PostgreSQL's rules
//! for how many digits a quotient has.

use num_bigint::{BigInt, Sign};
use num_traits::{Signed, Zero};
use std::borrow::Cow;
use std::cmp::Ordering;

const MAX_WHOLE_DIGITS: i64 = 131_072;
const MAX_SCALE: i64 = 16_383;

/// Whether it is negative, its digits before the point, and those after it.
fn split(text: &str) -> (bool, &str, &str) {
    let unsigned = text.strip_prefix('-');
    let digits = unsigned.or(text.strip_prefix('+')).unwrap_or(text);
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    (unsigned.is_some(), whole, fraction)
}

/// The form in which PostgreSQL prints `text`, or `None` if it would refuse it.
pub fn canonical(text: &str) -> Option<Cow<'_, str>> {
    let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (negative, whole, fraction) = split(mantissa);
    if !is_digits(whole) || !is_digits(fraction) || whole.len() + fraction.len() == 0 {
        return match text.to_ascii_lowercase().as_str() {
            "nan" => Some("NaN".into()),
            "inf" | "+inf" | "infinity" | "+infinity" => Some("Infinity".into()),
            "-inf" | "-infinity" => Some("-Infinity".into()),
            _ => None,
        };
    }
    let exponent = i64::from(exponent.parse::<i32>().ok()?);
    let scale = fraction.len() as i64 - exponent;
    if scale > MAX_SCALE || whole.len() as i64 + exponent > MAX_WHOLE_DIGITS {
        return None;
    }
    let is_plain = mantissa.len() == text.len() && !text.starts_with('+') && !text.ends_with('.');
    if is_plain && (whole.starts_with(|c| c != '0') || (whole == "0" && !negative)) {
        return Some(text.into());
    }
    let (digits, _) = parse(mantissa)?;
    Some(format(&(digits * power_of_ten((-scale).max(0) as u32)), scale.max(0) as u32).into())
}

/// Orders two canonical values.
pub fn compare(a: &str, b: &str) -> Ordering {
    fn key(text: &str) -> (i8, (usize, &str, &str)) {
        let (negative, whole, fraction) = split(text);
        let class = match text {
            "-Infinity" => -2,
            "Infinity" => 2,
            "NaN" => 3,
            _ if negative => -1,
            _ => 1,
        };
        (class, (whole.len(), whole, fraction.trim_end_matches('0')))
    }
    let ((class_a, a), (class_b, b)) = (key(a), key(b));
    class_a.cmp(&class_b).then(if class_a < 0 { b.cmp(&a) } else { a.cmp(&b) })
}

/// The digits and the scale of a finite value.
pub fn parse(text: &str) -> Option<(BigInt, u32)> {
    let (negative, whole, fraction) = split(text);
    let digits: BigInt = [whole, fraction].concat().parse().ok()?;
    Some((if negative { -digits } else { digits }, u32::try_from(fraction.len()).ok()?))
}

/// A value in units of 10^-`places`, and its own scale, if it has no more places and fits.
pub fn to_fixed(text: &str, places: u32) -> Option<(i128, u32)> {
    let (negative, whole, fraction) = split(text);
    let mut digits = whole.chars().chain(fraction.chars());
    let digits = digits.try_fold(0_i128, |n, digit| n.checked_mul(10)?.checked_add(digit.to_digit(10)?.into()))?;
    let scale = u32::try_from(fraction.len()).ok()?;
    let fixed = digits.checked_mul(10_i128.pow(places.checked_sub(scale)?))?;
    Some((if negative { -fixed } else { fixed }, scale))
}

pub fn power_of_ten(exponent: u32) -> BigInt {
    BigInt::from(10).pow(exponent)
}

/// The text of `digits` × 10^-`scale`.
pub fn format(digits: &BigInt, scale: u32) -> String {
    let (magnitude, scale) = (digits.magnitude().to_string(), scale as usize);
    let mut text = "0".repeat((scale + 1).saturating_sub(magnitude.len())) + &magnitude;
    if scale > 0 {
        text.insert(text.len() - scale, '.');
    }
    if digits.sign() == Sign::Minus {
        text.insert(0, '-');
    }
    text
}

/// The weight and the value of the first digit in base 10,000, in which PostgreSQL computes.
fn leading_digit(digits: &BigInt, scale: u32) -> (i64, u32) {
    if digits.is_zero() {
        return (0, 0);
    }
    let text = digits.magnitude().to_string();
    let exponent = text.len() as i64 - 1 - i64::from(scale);
    let first = text.bytes().chain([b'0'; 3]).take(exponent.rem_euclid(4) as usize + 1);
    (exponent.div_euclid(4), first.fold(0, |n, digit| n * 10 + u32::from(digit - b'0')))
}

/// `digits` × 10^-`scale` over a positive integer, to at least 16 significant digits.
pub fn divide(digits: &BigInt, scale: u32, divisor: &BigInt) -> (BigInt, u32) {
    let ((weight_a, first_a), (weight_b, first_b)) = (leading_digit(digits, scale), leading_digit(divisor, 0));
    let weight = weight_a - weight_b - i64::from(first_a <= first_b);
    let result_scale = (16 - 4 * weight).max(scale.into()).min(1000) as u32;
    let divisor = divisor * power_of_ten(scale);
    let rounded = (digits.abs() * power_of_ten(result_scale) * 2 + &divisor) / (divisor * 2);
    (rounded * digits.signum(), result_scale)
}

/// The digits of the square root of a value that is not negative, at the same scale.
pub fn square_root(digits: &BigInt, scale: u32) -> BigInt {
    ((digits * power_of_ten(scale) * 4_u8).sqrt() + 1) / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_put_as_postgresql_prints_it() {
        let cases = [
            ("1.50", "1.50"),
            ("+007.", "7"),
            ("-.5", "-0.5"),
            ("-0.00", "0.00"),
            ("1.5e3", "1500"),
            ("12E-4", "0.0012"),
            ("inf", "Infinity"),
        ];
        for (text, printed) in cases {
            assert_eq!(canonical(text).as_deref(), Some(printed));
        }
        for text in ["", ".", "1,5", "1e", "--1", "-+1", "1e999999", "1e-99999", "0x10", "1_000"] {
            assert_eq!(canonical(text), None, "{text}");
        }
    }

    #[test]
    fn values_are_ordered_as_numbers() {
        let sorted = ["-Infinity", "-10", "-9.5", "-0.01", "0", "0.09", "0.1", "9", "10.0", "Infinity", "NaN"];
        assert!(sorted.is_sorted_by(|a, b| compare(a, b).is_lt() && compare(b, a).is_gt()));
        assert!(compare("1.0", "1.000").is_eq());
    }
}
