//! Numbers as people write them: either decimal mark, grouped thousands and exponents.

use std::borrow::Cow;

/// The decimal mark. The other of the two may group thousands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[repr(u8)]
pub enum Mark {
    /// 1,234.5
    Point = b'.',
    /// 1.234,5
    Comma = b',',
}

/// Whole numbers up to this size have a float8 each.
pub const FLOAT_WHOLE_LIMIT: u64 = 1 << 53;

const POWERS_OF_TEN: [f64; 23] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20,
    1e21, 1e22,
];

/// A decimal number: `mantissa` × 10^`exponent`, with the first 19 digits in the mantissa.
#[derive(Debug, Clone, Copy)]
pub struct Number<'a> {
    text: &'a str,
    mark: u8,
    negative: bool,
    mantissa: u64,
    exponent: i32,
    /// A digit other than zero did not fit in the mantissa.
    truncated: bool,
    /// `text` is already in the form that programs read.
    plain: bool,
    /// `text` has a point or a comma, so its meaning depends on the mark.
    pub marked: bool,
}

impl<'a> Number<'a> {
    #[inline(always)]
    pub fn parse(text: &'a str, mark: Mark) -> Option<Self> {
        Self::short(text, mark).or_else(|| Self::any(text, mark as u8))
    }

    /// The numbers of most large files: up to 19 digits, with a minus sign and a mark or not.
    #[inline(always)]
    pub fn short(text: &'a str, mark: Mark) -> Option<Self> {
        let mark = mark as u8;
        let negative = text.starts_with('-');
        let bytes = Some(&text.as_bytes()[usize::from(negative)..]).filter(|bytes| bytes.len() <= 19)?;
        let (mut mantissa, mut decimals) = (0u64, None);
        for (at, &byte) in bytes.iter().enumerate() {
            match byte.wrapping_sub(b'0') {
                digit @ 0..=9 => mantissa = mantissa.wrapping_mul(10).wrapping_add(digit.into()),
                _ if byte == mark && decimals.is_none() => decimals = Some(bytes.len() - at - 1),
                _ => return None,
            }
        }
        let (marked, exponent) = (decimals.is_some(), -(decimals.unwrap_or(0) as i32));
        let plain = !marked || mark == b'.';
        let number = Self { text, mark, negative, mantissa, exponent, truncated: false, plain, marked };
        (bytes.len() > usize::from(marked)).then_some(number)
    }

    fn any(text: &'a str, mark: u8) -> Option<Self> {
        let mut number = Self {
            text,
            mark,
            negative: false,
            mantissa: 0,
            exponent: 0,
            truncated: false,
            plain: true,
            marked: false,
        };
        let mut rest = text.as_bytes();
        match rest {
            [b'-', after @ ..] => (rest, number.negative) = (after, true),
            [b'+', after @ ..] => (rest, number.plain) = (after, false),
            // The typographic minus sign.
            [0xe2, 0x88, 0x92, after @ ..] => (rest, number.negative, number.plain) = (after, true, false),
            _ => {}
        }
        let mut digits = number.take_digits(&mut rest, 0);
        if rest.first().is_some_and(|&next| next != mark && next | 0x20 != b'e') {
            rest = number.take_groups(rest, digits)?;
        }
        if rest.first() == Some(&mark) {
            rest = &rest[1..];
            number.marked = true;
            number.plain &= mark == b'.';
            digits += number.take_digits(&mut rest, -1);
        }
        match rest {
            [] => {}
            [b'e' | b'E', exponent @ ..] => {
                number.exponent += i32::from(str::from_utf8(exponent).ok()?.parse::<i16>().ok()?)
            }
            _ => return None,
        }
        (digits > 0).then_some(number)
    }

    /// Takes digits, each of which moves the exponent by `step`, and counts them.
    fn take_digits(&mut self, rest: &mut &[u8], step: i32) -> usize {
        let before = rest.len();
        while let [digit @ b'0'..=b'9', after @ ..] = *rest {
            if self.mantissa < const { 10u64.pow(18) } {
                self.mantissa = self.mantissa * 10 + u64::from(digit - b'0');
                self.exponent += step;
            } else {
                self.truncated |= *digit != b'0';
                self.exponent += step + 1;
            }
            *rest = after;
        }
        before - rest.len()
    }

    /// Takes the groups after the first: all of three digits, or in India two before the last.
    fn take_groups<'b>(&mut self, mut rest: &'b [u8], leading: usize) -> Option<&'b [u8]> {
        if !(1..=3).contains(&leading) || self.mantissa < 10u64.pow(leading as u32 - 1) {
            return None;
        }
        let other = if self.mark == b'.' { "," } else { "." };
        let separators = [other, " ", "\u{a0}", "\u{202f}", "\u{2009}", "'", "’"];
        let separator = separators.into_iter().find(|separator| rest.starts_with(separator.as_bytes()))?;
        self.plain = false;
        self.marked = separator == other;
        let (mut last, mut inner) = (None, None);
        while let Some(after) = rest.strip_prefix(separator.as_bytes()) {
            if let Some(length) = last {
                let indian = length == 2 && leading <= 2 && separator == ",";
                if !(length == 3 || indian) || *inner.get_or_insert(length) != length {
                    return None;
                }
            }
            rest = after;
            last = Some(self.take_digits(&mut rest, 0));
        }
        (last == Some(3)).then_some(rest)
    }

    /// The number with a decimal point and no grouping.
    pub fn canonical(&self) -> Cow<'a, str> {
        if self.plain {
            return self.text.into();
        }
        let kept = self.text.trim_start_matches(['+', '-']).bytes().filter_map(|byte| match byte {
            b'0'..=b'9' | b'e' | b'E' | b'+' | b'-' => Some(char::from(byte)),
            _ => (byte == self.mark).then_some('.'),
        });
        self.negative.then_some('-').into_iter().chain(kept).collect()
    }

    /// The nearest float8, or `None` if the number is beyond its range.
    #[inline(always)]
    pub fn to_float(self) -> Option<f64> {
        self.to_float_quickly().or_else(|| self.canonical().parse().ok().filter(|float| self.in_range(*float)))
    }

    /// The nearest float8, if one operation on exact operands gives it, which then rounds correctly.
    #[inline(always)]
    pub fn to_float_quickly(self) -> Option<f64> {
        let power = POWERS_OF_TEN.get(self.exponent.unsigned_abs() as usize)?;
        let whole = (self.mantissa <= FLOAT_WHOLE_LIMIT).then_some(self.mantissa as i64 as f64)?;
        let size = if self.exponent < 0 { whole / power } else { whole * power };
        Some(if self.negative { -size } else { size })
    }

    /// The nearest float4, or `None` if the number is beyond its range.
    pub fn to_float4(self) -> Option<f32> {
        self.canonical().parse().ok().filter(|float: &f32| self.in_range(f64::from(*float)))
    }

    fn in_range(&self, float: f64) -> bool {
        float.is_finite() && (float != 0.0 || self.mantissa == 0)
    }

    /// Whether the nearest float8 is printed with the same digits.
    #[inline]
    pub fn survives_float(&self) -> bool {
        (self.mantissa < const { 10u64.pow(15) } && self.exponent.abs() < 290)
            || self.to_float().is_some_and(|float| self.has_digits_of(zmij::Buffer::new().format_finite(float)))
    }

    /// Whether this is `float` printed with more digits than it needs, as `%.17g` does.
    pub fn is_print_of(&self, float: f64) -> bool {
        let canonical = self.canonical();
        let digits = significant(&canonical).len();
        digits < 800 && significant(&format!("{float:.*e}", digits.saturating_sub(1))) == significant(&canonical)
    }

    /// Whether `printed`, a float near this number, is the same number.
    pub fn has_digits_of(&self, printed: &str) -> bool {
        let other = Number::parse(printed, Mark::Point);
        !self.truncated && other.is_some_and(|other| other.reduced() == self.reduced())
    }

    /// Mantissa and exponent without zeros at the end of the mantissa.
    fn reduced(&self) -> (u64, i32) {
        let (mut mantissa, mut exponent) = (self.mantissa, if self.mantissa == 0 { 0 } else { self.exponent });
        while mantissa != 0 && mantissa % 10 == 0 {
            (mantissa, exponent) = (mantissa / 10, exponent + 1);
        }
        (mantissa, exponent)
    }

    /// The value, if it is whole and fits. `12.0` and `1e3` are whole.
    #[inline]
    pub fn to_integer(self) -> Option<i64> {
        let mut size = i128::from(self.mantissa);
        if self.exponent != 0 {
            let (mantissa, exponent) = self.reduced();
            size = mantissa.checked_mul(10u64.checked_pow(exponent.try_into().ok()?)?)?.into();
        }
        i64::try_from(if self.negative { -size } else { size }).ok().filter(|_| !self.truncated)
    }

    /// The value × `factor` × 10^`shift`, to the nearest whole number, and whether that is exact.
    pub fn scaled(&self, factor: u32, shift: i32) -> Option<(i64, bool)> {
        let (product, exponent) = (i128::from(self.mantissa) * i128::from(factor), self.exponent + shift);
        let power = 10i128.checked_pow(exponent.unsigned_abs())?;
        let (size, exact) = match exponent {
            0.. => (product.checked_mul(power)?, true),
            _ => ((product + power / 2) / power, product % power == 0),
        };
        Some((i64::try_from(if self.negative { -size } else { size }).ok()?, exact && !self.truncated))
    }
}

/// The digits of a plain number, from the first to the last that is not zero.
fn significant(plain: &str) -> String {
    let digits: String = plain.chars().take_while(|c| !matches!(c, 'e' | 'E')).filter(char::is_ascii_digit).collect();
    digits.trim_matches('0').into()
}

/// Whether `text`, a number under one mark, is another number under the other: 1.234 or 1,234.
#[inline]
pub fn is_ambiguous(text: &str) -> bool {
    let [whole @ .., b'.' | b',', b'0'..=b'9', b'0'..=b'9', b'0'..=b'9'] = text.as_bytes() else { return false };
    let sign = whole.iter().take_while(|byte| !byte.is_ascii_digit()).count();
    matches!(whole[sign..], [b'1'..=b'9'] | [b'1'..=b'9', b'0'..=b'9'] | [b'1'..=b'9', b'0'..=b'9', b'0'..=b'9'])
}

/// NaN and the infinities, as PostgreSQL, Python and R spell them.
pub fn special_float(text: &str) -> Option<f64> {
    let word = Some(text.strip_prefix(['+', '-']).unwrap_or(text)).filter(|_| !super::is_missing(text))?;
    ["nan", "inf", "infinity"].iter().find(|known| known.eq_ignore_ascii_case(word))?;
    text.parse().ok().map(|float: f64| if float.is_nan() { f64::NAN } else { float })
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{Rng, SeedableRng, rngs::StdRng};

    fn point(text: &str) -> Number<'_> {
        Number::parse(text, Mark::Point).unwrap()
    }

    #[test]
    fn each_mark_reads_its_own_forms() {
        for (text, by_point, by_comma) in [
            ("-12", Some(-12.0), Some(-12.0)),
            ("+.5", Some(0.5), None),
            ("−2,5e-3", None, Some(-0.0025)),
            ("1E3", Some(1000.0), Some(1000.0)),
            ("1,234", Some(1234.0), Some(1.234)),
            ("0,234", None, Some(0.234)),
            ("1,234,567.5", Some(1234567.5), None),
            ("12,34,567", Some(1234567.0), None),
            ("71.234,75", None, Some(71234.75)),
            ("1\u{202f}234,5", None, Some(1234.5)),
            ("1'234.5", Some(1234.5), None),
        ] {
            let read = |mark| Number::parse(text, mark).and_then(Number::to_float);
            assert_eq!((read(Mark::Point), read(Mark::Comma)), (by_point, by_comma), "{text}");
            assert_eq!(is_ambiguous(text), text == "1,234");
        }
    }

    #[test]
    fn near_misses_are_not_numbers() {
        for text in ["", "-", ".", "e5", "1e", "1e+", "1.2.3", "1,23,4", "1 2", "12 kg", "1,234 567", "0x1f", "5-"] {
            assert!(Number::parse(text, Mark::Point).or(Number::parse(text, Mark::Comma)).is_none(), "{text}");
        }
    }

    #[test]
    fn floats_agree_with_the_standard_library() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..100_000 {
            let mut digits = || random.random::<u64>() >> random.random_range(0..64);
            let text = format!("{}.{}e{}", digits(), digits(), random.random_range(-30..30));
            let expected = text.parse().ok();
            assert_eq!(point(&text).to_float(), expected, "{text}");
            assert_eq!(Number::parse(&text.replace('.', ","), Mark::Comma).unwrap().to_float(), expected, "{text}");
        }
    }

    #[test]
    fn lost_digits_are_noticed() {
        for text in ["0.1", "0.30000000000000004", "2.500000000000000000000", "5e-324", "9007199254740992", "0e999"] {
            assert!(point(text).survives_float(), "{text}");
        }
        for text in ["9007199254740993", "0.10000000000000001", "1.00000000000000000001", "1e400", "1e-400"] {
            assert!(!point(text).survives_float(), "{text}");
        }
        assert!(point("0.10000000000000001").is_print_of(0.1));
        assert!(!point("0.10000000000000002").is_print_of(0.1));
    }

    #[test]
    fn whole_numbers_are_exact_to_the_limits() {
        assert_eq!(point("-9223372036854775808").to_integer(), Some(i64::MIN));
        assert_eq!(point("9223372036854775807.000").to_integer(), Some(i64::MAX));
        assert_eq!(point("1.2e3").to_integer(), Some(1200));
        for text in ["9223372036854775808", "12.5", "1000000000000000000.1", "1e19"] {
            assert_eq!(point(text).to_integer(), None, "{text}");
        }
    }
}
