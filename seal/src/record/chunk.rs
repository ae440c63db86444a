//! The plaintext of a chunk: one column of a record, compressed.
//!
//! It has the number of rows, which are NULL, and then the other values. Integers and times are
//! coded by their differences. Floats that are short decimals are coded as integers, and come back
//! bit for bit like all others.

use crate::crypto::aead::finish_padded;
use crate::data::points::Series;
use crate::data::value::Kind;
use crate::error::{Error, ErrorKind};
use pco::{ChunkConfig, DeltaSpec, ModeSpec};
use std::ops::Range;
use timecrypt_core::codec::{FormatError, Reader, Result, Writer, require};

/// The most rows in a record, and about the most bytes. A window can have many records.
pub const MAX_ROWS: usize = 1 << 16;
pub const TARGET_BYTES: usize = 8 << 20;
const NO_NULLS: u8 = 0;
const ALL_NULL: u8 = 1;
const SOME_NULLS: u8 = 2;
const STRIDE: u8 = 0;
const DIFFERENCES: u8 = 1;
const PCO: u8 = 2;
const PACKED: u8 = 3;
/// Below this, pco's header outweighs what it saves.
const MIN_PCO_VALUES: usize = 48;
const RAW_FLOATS: u8 = 0xfe;
const PCO_FLOATS: u8 = 0xff;
const POWERS_OF_TEN: [f64; 10] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9];

fn put_pco<T: pco::data_types::Number>(out: &mut Vec<u8>, values: &[T]) -> crate::error::Result<()> {
    // On a record's few hundred values, the default level and an automatic delta each take up to four
    // times as long and seldom save a tenth. The automatic mode costs less and can save two thirds:
    // it finds times in whole milliseconds, float4s, and decimals with rounding noise.
    let config = ChunkConfig::default()
        .with_compression_level(2)
        .with_mode_spec(ModeSpec::Auto)
        .with_delta_spec(DeltaSpec::TryConsecutive(1));
    let compressed = pco::standalone::simple_compress(values, &config);
    out.put_bytes(&compressed.map_err(|cause| Error::new(ErrorKind::Local, format!("cannot compress: {cause}")))?);
    Ok(())
}

fn read_pco<T: pco::data_types::Number>(reader: &mut Reader<'_>, count: usize) -> Result<Vec<T>> {
    let mut values = vec![T::default(); count];
    let progress = pco::standalone::simple_decompress_into(reader.bytes()?, &mut values);
    require(progress.is_ok_and(|progress| progress.n_processed == count && progress.finished), "compression")
        .map(|()| values)
}

fn put_integers(out: &mut Vec<u8>, values: &[i64]) -> crate::error::Result<()> {
    if let Some([first, step]) = stride_of(values) {
        out.push(STRIDE);
        out.put_signed(first);
        out.put_signed(step);
    } else if values.len() < MIN_PCO_VALUES {
        out.push(DIFFERENCES);
        std::iter::once(values[0]).chain(steps(values)).for_each(|step| out.put_signed(step));
    } else if let Some(packing) = Packing::suited_to(values) {
        out.push(PACKED);
        packing.write(values, out);
    } else {
        out.push(PCO);
        put_pco(out, values)?;
    }
    Ok(())
}

fn read_integers(reader: &mut Reader<'_>, count: usize) -> Result<Vec<i64>> {
    match reader.byte()? {
        STRIDE => Ok(expand_stride([reader.signed()?, reader.signed()?], count)),
        DIFFERENCES => {
            let mut value = 0_i64;
            let next = |_| {
                value = value.wrapping_add(reader.signed()?);
                Ok(value)
            };
            (0..count).map(next).collect()
        }
        PCO => read_pco(reader, count),
        PACKED => read_packed(reader, count),
        _ => Err(FormatError::Invalid("coding")),
    }
}

fn from_decimal(digits: i64, power: f64) -> i64 {
    (digits as f64 / power).to_bits() as i64
}

/// The fewest decimal places that give back every float exactly, and the digits.
fn as_decimals(bits: &[i64]) -> Option<(u8, Vec<i64>)> {
    let to_decimal = |word: i64, power: f64| {
        let scaled = f64::from_bits(word as u64) * power;
        let digits = (scaled + 0.5_f64.copysign(scaled)) as i64;
        (from_decimal(digits, power) == word).then_some(digits)
    };
    let (mut places, mut digits) = (0, Vec::with_capacity(bits.len()));
    while let Some(&word) = bits.get(digits.len()) {
        match to_decimal(word, *POWERS_OF_TEN.get(places)?) {
            Some(value) => digits.push(value),
            None => {
                places += 1;
                digits.clear();
            }
        }
    }
    Some((places as u8, digits))
}

fn put_floats(out: &mut Vec<u8>, bits: &[i64]) -> crate::error::Result<()> {
    if let Some((places, digits)) = as_decimals(bits) {
        out.push(places);
        put_integers(out, &digits)
    } else if bits.len() < MIN_PCO_VALUES {
        out.push(RAW_FLOATS);
        out.extend(bits.iter().flat_map(|word| word.to_le_bytes()));
        Ok(())
    } else {
        out.push(PCO_FLOATS);
        let floats: Vec<f64> = bits.iter().map(|&word| f64::from_bits(word as u64)).collect();
        put_pco(out, &floats)
    }
}

fn read_floats(reader: &mut Reader<'_>, count: usize) -> Result<Vec<i64>> {
    match reader.byte()? {
        RAW_FLOATS => (0..count).map(|_| reader.array().map(i64::from_le_bytes)).collect(),
        PCO_FLOATS => Ok(read_pco(reader, count)?.into_iter().map(|x: f64| x.to_bits() as i64).collect()),
        places => {
            let power = *POWERS_OF_TEN.get(usize::from(places)).ok_or(FormatError::Invalid("coding"))?;
            Ok(read_integers(reader, count)?.into_iter().map(|digits| from_decimal(digits, power)).collect())
        }
    }
}

/// Replaces `out` by the plaintext of some rows.
pub fn encode(series: &Series, rows: Range<usize>, out: &mut Vec<u8>) -> crate::error::Result<()> {
    out.clear();
    out.put_unsigned(rows.len() as u64);
    let present = series.present(rows.clone());
    let count = series.count(rows.clone());
    if count == 0 {
        out.push(ALL_NULL);
        return Ok(());
    } else if count == rows.len() {
        out.push(NO_NULLS);
    } else {
        out.push(SOME_NULLS);
        let byte = |start: usize| {
            (0..8).map(|bit| u8::from(start + bit < rows.end && series.is_null(start + bit)) << bit).sum::<u8>()
        };
        out.extend(rows.clone().step_by(8).map(byte));
    }

    if series.kind.is_textual() {
        put_integers(out, &present.map(|row| series.text_of(row..row + 1).len() as i64).collect::<Vec<_>>())?;
        out.put_bytes(&lz4_flex::compress(series.text_of(rows).as_bytes()));
        return Ok(());
    }
    let put = if series.kind.is_float() { put_floats } else { put_integers };
    if count == rows.len() {
        put(out, &series.words[rows])
    } else {
        put(out, &present.map(|row| series.words[row]).collect::<Vec<_>>())
    }
}

/// Reads the texts, and turns their lengths into where they end.
fn read_text(reader: &mut Reader<'_>, lengths: &mut [i64]) -> Result<String> {
    let mut end = 0_i64;
    for length in lengths.iter_mut() {
        require((0..=crate::limits::ROW_BYTES as i64 - end).contains(length), "length of text")?;
        end += *length;
        *length = end;
    }
    let mut bytes = vec![0; end as usize];
    require(lz4_flex::decompress_into(reader.bytes()?, &mut bytes).is_ok_and(|n| n == bytes.len()), "compression")?;
    let text = String::from_utf8(bytes).map_err(|_| FormatError::Invalid("text"))?;
    require(!text.contains('\0') && lengths.iter().all(|&end| text.is_char_boundary(end as usize)), "text")
        .map(|()| text)
}

/// Reads a padded plaintext.
pub fn decode(kind: Kind, plain: &[u8]) -> Result<Series> {
    let mut reader = Reader::new(plain);
    let rows: usize = reader.number()?;
    require((1..=MAX_ROWS).contains(&rows), "number of rows")?;
    let nulls: Vec<bool> = match reader.byte()? {
        NO_NULLS => Vec::new(),
        ALL_NULL => return finish_padded(&reader).map(|()| Series::of_nulls(kind, rows)),
        SOME_NULLS => {
            let bitmap = reader.take(rows.div_ceil(8))?;
            (0..rows).map(|row| bitmap[row / 8] >> (row % 8) & 1 == 1).collect()
        }
        _ => return Err(FormatError::Invalid("coding")),
    };
    let count = rows - nulls.iter().filter(|&&null| null).count();
    let mut words = if kind.is_float() { read_floats(&mut reader, count)? } else { read_integers(&mut reader, count)? };
    if !nulls.is_empty() {
        let mut values = words.into_iter();
        words = nulls.iter().map(|&null| if null { 0 } else { values.next().unwrap_or(0) }).collect();
    }
    let text = if kind.is_textual() { read_text(&mut reader, &mut words)? } else { String::new() };
    finish_padded(&reader).map(|()| Series { kind, words, text, nulls })
}

// Integers as differences of one fixed number of bits. For noisy readings that is about as small as
// an entropy coder makes them, and several times as fast to write and to read.

const MAX_WIDTH: u32 = 32;
/// Packing may take this many bits a value more than an entropy coder is expected to.
const SLACK_BITS: f64 = 1.5;

fn greatest_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_divisor(b, a % b) }
}

/// The least difference, and the bits that any takes above it.
pub struct Packing {
    least: i64,
    width: u32,
}

impl Packing {
    /// `None` where the differences have outliers or a common factor, which packing would waste bits on.
    pub fn suited_to(values: &[i64]) -> Option<Self> {
        let (least, most) =
            steps(values).fold((i64::MAX, i64::MIN), |(least, most), step| (least.min(step), most.max(step)));
        let width = most.checked_sub(least)?.checked_ilog2().map(|log| log + 1).filter(|&width| width <= MAX_WIDTH)?;
        let (above, count) = (|| steps(values).map(|step| step.abs_diff(least)), values.len() as u64 - 1);
        let mean = (above().fold(0, u64::wrapping_add) + count / 2) / count;
        let deviation = above().fold(0_u64, |sum, step| sum.wrapping_add(step.abs_diff(mean))) as f64 / count as f64;
        // That of a Laplace distribution with this mean deviation.
        let entropy = (2.0 * std::f64::consts::E * deviation).log2();
        let has_factor = !above()
            .scan(0, |divisor, step| {
                *divisor = greatest_divisor(step, *divisor);
                Some(*divisor)
            })
            .any(|divisor| divisor == 1);
        (f64::from(width) <= entropy + SLACK_BITS && !has_factor).then_some(Self { least, width })
    }

    pub fn write(&self, values: &[i64], out: &mut Vec<u8>) {
        out.put_signed(values[0]);
        out.put_signed(self.least);
        out.push(self.width as u8);
        let (mut pending, mut bits) = (0_u64, 0);
        for step in steps(values) {
            pending |= step.abs_diff(self.least) << bits;
            bits += self.width;
            if bits >= 32 {
                out.extend((pending as u32).to_le_bytes());
                (pending, bits) = (pending >> 32, bits - 32);
            }
        }
        out.extend(&pending.to_le_bytes()[..bits.div_ceil(8) as usize]);
    }
}

pub fn read_packed(reader: &mut Reader<'_>, count: usize) -> Result<Vec<i64>> {
    let (mut value, least, width) = (reader.signed()?, reader.signed()?, usize::from(reader.byte()?));
    require(width <= MAX_WIDTH as usize, "coding")?;
    let packed = reader.take((count.saturating_sub(1) * width).div_ceil(8))?;
    let mut values = vec![value; count];
    // With a copy that has room behind it, each difference is one load.
    let (padded, mask) = ([packed, &[0; 8]].concat(), (1 << width) - 1);
    for (index, next) in values.iter_mut().skip(1).enumerate() {
        let bit = index.wrapping_mul(width);
        let word = padded[bit / 8..].first_chunk().map_or(0, |&bytes| u64::from_le_bytes(bytes));
        value = value.wrapping_add(least.wrapping_add((word >> (bit % 8) & mask) as i64));
        *next = value;
    }
    Ok(values)
}

// Integers that go up or down in equal steps, as regular times do.

pub fn steps(values: &[i64]) -> impl Iterator<Item = i64> {
    values.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]))
}

/// The first value and the step, if all steps are equal.
#[inline]
pub fn stride_of(values: &[i64]) -> Option<[i64; 2]> {
    let (first, stride) = (values.first().copied().unwrap_or(0), steps(values).next().unwrap_or(0));
    steps(values).all(|step| step == stride).then_some([first, stride])
}

/// The `count` values for which [`stride_of`] gives this.
#[inline]
pub fn expand_stride([first, stride]: [i64; 2], count: usize) -> Vec<i64> {
    (0..count as i64).map(|index| first.wrapping_add(stride.wrapping_mul(index))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::value::Value;
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    fn random_series(rng: &mut StdRng) -> Series {
        let style = rng.random_range(0..7);
        let mut series = Series::new(
            [Kind::Float8, Kind::Float8, Kind::Float8, Kind::BigInt, Kind::BigInt, Kind::Text, Kind::Boolean][style],
        );
        let null_share = [0.0, 0.3, 1.0][rng.random_range(0..3)];
        for row in 0..rng.random_range(2..300) {
            let value = match style {
                _ if rng.random_bool(null_share) => Value::Null,
                0 => Value::Float(f64::from_bits(rng.random())),
                1 => Value::Float(f64::from(rng.random_range(-9999..9999)) / 100.0),
                2 => Value::Float([0.0, -0.0, f64::NAN, f64::INFINITY, 1e19, 0.1][rng.random_range(0..6)]),
                3 => Value::Int([i64::MIN, i64::MAX, 0][rng.random_range(0..3)]),
                4 => Value::Int(row * 20_000),
                5 => "größe 😀".chars().take(rng.random_range(0..8)).collect::<String>().into(),
                _ => Value::Bool(rng.random()),
            };
            series.push(&value);
        }
        series
    }

    #[test]
    fn values_come_back_bit_for_bit() {
        let (mut rng, mut plain) = (StdRng::seed_from_u64(4), Vec::new());
        for _ in 0..2000 {
            let series = random_series(&mut rng);
            let rows = rng.random_range(0..series.len())..series.len();
            encode(&series, rows.clone(), &mut plain).unwrap();
            plain.extend([0; 5]);
            let (decoded, mut expected) = (decode(series.kind, &plain).unwrap(), Series::new(series.kind));
            expected.extend(&series, rows.clone());
            assert_eq!((&decoded.words, &decoded.text), (&expected.words, &expected.text));
            assert!((0..rows.len()).all(|row| decoded.is_null(row) == expected.is_null(row)));
        }
    }

    #[test]
    fn floats_with_few_real_digits_are_small_and_exact() {
        let (mut rng, mut plain) = (StdRng::seed_from_u64(6), Vec::new());
        let styles: [fn(f64) -> f64; 2] = [|x| f64::from(x as f32), |x| (x * 1e3).round() * 1e-3];
        for style in styles {
            let mut series = Series::new(Kind::Float8);
            (0..500).for_each(|_| series.push(&Value::Float(style(rng.random_range(80.0..81.0)))));
            encode(&series, 0..500, &mut plain).unwrap();
            assert!(plain.len() < 500 * 3, "{} bytes", plain.len());
            assert_eq!(decode(Kind::Float8, &plain).unwrap().words, series.words);
        }
    }

    #[test]
    fn a_damaged_plaintext_is_refused_or_readable() {
        let (mut rng, mut plain, mut refused) = (StdRng::seed_from_u64(5), Vec::new(), 0);
        for _ in 0..20_000 {
            let series = random_series(&mut rng);
            encode(&series, 0..series.len(), &mut plain).unwrap();
            let at = rng.random_range(0..plain.len().min(40));
            plain[at] = rng.random();
            match decode(series.kind, &plain) {
                Ok(decoded) => {
                    assert!((0..decoded.len()).all(|row| decoded.get(row).is_null() == decoded.is_null(row)))
                }
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 5000);
    }

    #[test]
    fn noise_of_any_width_comes_back() {
        let mut random = StdRng::seed_from_u64(3);
        for (bits, count) in (1..=31).flat_map(|bits| (60..70).map(move |count| (bits, count))) {
            let values: Vec<i64> = (0..count).map(|_| i64::MAX - random.random_range(0..1 << bits)).collect();
            let (packing, mut out) = (Packing::suited_to(&values).unwrap(), Vec::new());
            packing.write(&values, &mut out);
            assert!(out.len() <= 17 + count * (bits + 1) / 8);
            let mut reader = Reader::new(&out);
            assert_eq!((read_packed(&mut reader, count).unwrap(), reader.rest().len()), (values, 0));
        }
    }

    #[test]
    fn outliers_and_common_factors_are_left_to_the_entropy_coder() {
        let mut random = StdRng::seed_from_u64(3);
        let mut values: Vec<i64> = (0..500).map(|_| random.random_range(0..100)).collect();
        assert!(Packing::suited_to(&values).is_some());
        assert!(Packing::suited_to(&values.iter().map(|value| value * 1000).collect::<Vec<_>>()).is_none());
        values[7] = 5000;
        assert!(Packing::suited_to(&values).is_none());
        assert!(Packing::suited_to(&[0, i64::MIN, -1, 5]).is_none());
    }
}
