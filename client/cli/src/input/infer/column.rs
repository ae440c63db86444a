//! What a column's cells look like, and the kind and decimal mark that follow.

use timecrypt::Kind;

use super::Tally;
use crate::calendar::Calendar;
use crate::input::format::rows::{Cell, Form};
use crate::input::value::number::{self, FLOAT_WHOLE_LIMIT, Mark, Number};
use crate::input::value::{boolean, is_missing, is_state, is_word, true_or_false};

#[derive(Debug, Clone, Default)]
pub struct ColumnSurvey {
    numbers: u64,
    quoted_numbers: u64,
    /// Numbers that need a decimal point, that need a decimal comma, and that change with the mark.
    point: Tally,
    comma: Tally,
    pub ambiguous: Tally,
    pub ambiguous_comma: bool,
    /// Some number is not whole, or is beyond a bigint.
    beyond_bigint: bool,
    /// Whole numbers that are too large for a float8 to count them.
    large: Tally,
    /// Numbers that a float8 would give back with other digits.
    pub inexact: Tally,
    /// Whole numbers that start with a zero.
    padded: Tally,
    /// The length of the first number, and whether another had a different one.
    length: Option<usize>,
    ragged: bool,
    /// NaN and the infinities.
    pub special: Tally,
    booleans: u64,
    nested: u64,
    words: Tally,
    bare_words: bool,
    /// The first three different words.
    vocabulary: Vec<String>,
    /// Words such as NA, which stand for a missing number but may be real text.
    pub markers: Tally,
    /// How many words are states of a device.
    states: u64,
    /// The cells that a column of numbers could not take, and one of booleans.
    texts: [Tally; 2],
    /// Some of them are plainly no mistyped values.
    has_words: bool,
    /// The kind that the file states, and whether it states others too.
    stated: Option<Kind>,
    states_several: bool,
    pub calendar: Option<Calendar>,
    /// The file says so.
    pub is_tag: bool,
    has_tags: bool,
    is_measurement: bool,
}

impl ColumnSurvey {
    /// Of a column whose type is known.
    pub fn stated(kind: Option<Kind>, calendar: Option<Calendar>, is_tag: bool) -> Self {
        Self { stated: kind, calendar, is_tag, ..Self::default() }
    }

    #[inline]
    pub fn add(&mut self, line: u64, cell: Cell) {
        match cell.form {
            Form::Tag | Form::Measurement => {
                (self.is_tag, self.has_tags, self.is_measurement) = (true, true, cell.form == Form::Measurement);
                return self.learn(cell.text);
            }
            Form::Typed(kind) => self.states_several |= *self.stated.get_or_insert(kind) != kind,
            _ => {}
        }
        let text = if cell.form == Form::Bare { cell.text } else { cell.text.trim() };
        if text.is_empty() {
            return;
        }
        match Number::short(text, Mark::Point) {
            Some(number) => self.add_with_point(line, text, cell.form, number),
            None => self.add_other(line, text, cell.form),
        }
    }

    #[inline(always)]
    fn add_with_point(&mut self, line: u64, text: &str, form: Form, number: Number) {
        if number.marked {
            let open = !form.is_by_program() && number::is_ambiguous(text);
            self.ambiguous_comma |= open && text.as_bytes()[text.len() - 4] == b',';
            if open { self.ambiguous.add(line, text) } else { self.point.add(line, text) }
        }
        self.add_number(line, text, form, number);
    }

    fn add_other(&mut self, line: u64, text: &str, form: Form) {
        if let Some(number) = Number::parse(text, Mark::Point) {
            self.add_with_point(line, text, form, number);
        } else if let Some(number) = Number::parse(text, Mark::Comma).filter(|_| !is_address(text)) {
            self.comma.add(line, text);
            self.add_number(line, text, form, number);
        } else if form == Form::JsonNested {
            self.nested += 1;
        } else if is_missing(text) {
            self.markers.add(line, text);
        } else if true_or_false(text).is_some() {
            self.booleans += 1;
            self.texts[0].add(line, text);
            self.has_words = true;
        } else if number::special_float(text).is_some() {
            self.special.add(line, text);
        } else {
            self.words.add(line, text);
            self.bare_words |= form == Form::Bare;
            self.states += u64::from(is_state(text));
            self.has_words |= is_word(text);
            self.texts
                .iter_mut()
                .take(if boolean(text).is_some() { 1 } else { 2 })
                .for_each(|texts| texts.add(line, text));
            self.learn(text);
        }
    }

    fn learn(&mut self, word: &str) {
        if self.vocabulary.len() < 3 && !self.vocabulary.iter().any(|known| known == word) {
            self.vocabulary.push(word.into());
        }
    }

    /// The name of the measurement, if this is its column and all rows have the same.
    pub fn only_measurement(&self) -> Option<&str> {
        if let ([only], true) = (&self.vocabulary[..], self.is_measurement) { Some(only) } else { None }
    }

    /// The text that a column of `kind` cannot take, if there is any. Unless it is `asked` for, text that may
    /// all be mistyped values does not count.
    pub fn texts(&self, kind: Kind, asked: bool) -> Option<&Tally> {
        let texts = &self.texts[usize::from(kind == Kind::Boolean)];
        ((kind.is_number() || kind == Kind::Boolean) && texts.any() && (asked || self.has_words)).then_some(texts)
    }

    pub fn stated_kind(&self) -> Option<Kind> {
        self.stated.filter(|_| !self.states_several && !self.has_tags)
    }

    pub fn is_tag_and_field(&self) -> bool {
        self.has_tags && self.stated.is_some()
    }

    #[inline(always)]
    fn add_number(&mut self, line: u64, text: &str, form: Form, number: Number) {
        self.numbers += 1;
        self.quoted_numbers += u64::from(form == Form::Quoted && !text.contains(','));
        self.ragged |= *self.length.get_or_insert(text.len()) != text.len();
        if !number.survives_float() {
            self.inexact.add(line, text);
        }
        if !self.beyond_bigint {
            match number.to_integer() {
                None => self.beyond_bigint = true,
                Some(whole) if whole.unsigned_abs() > FLOAT_WHOLE_LIMIT && !text.contains(['e', 'E']) => {
                    self.large.add(line, text)
                }
                Some(_) => {}
            }
        }
        if matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]) && !number.marked {
            self.padded.add(line, text);
        }
    }

    /// The mark that this column's own numbers call for.
    pub fn mark(&self) -> Option<Mark> {
        let most = if self.comma.count > self.point.count { Mark::Comma } else { Mark::Point };
        (self.point.any() || self.comma.any()).then_some(most)
    }

    /// Whether a few cells, which may be slips, are all that would turn most numbers into thousands.
    pub fn mark_is_frail(&self) -> bool {
        let (evidence, other) = if self.comma.any() { (&self.comma, '.') } else { (&self.point, ',') };
        let outnumbered = evidence.any() && self.ambiguous.count > evidence.count * 4;
        outnumbered && self.ambiguous.text.contains(other) && !evidence.text.contains(other)
    }

    /// One number of each mark, if the column has both.
    pub fn clashing_marks(&self) -> Option<(&Tally, &Tally)> {
        (self.point.any() && self.comma.any()).then_some((&self.point, &self.comma))
    }

    /// The kind that holds this column, and what the user should know about that choice. There is
    /// no kind if there is no value.
    ///
    /// A few words do not make a column of numbers text, and nor do any number of a device's states.
    pub fn kind(&self) -> Option<(Kind, Option<String>)> {
        let numeric = self.numbers + self.special.count;
        let words = self.words.count;
        let outweighs =
            |count: u64| count + self.states >= words - self.states || (count > 1 && self.vocabulary.len() < 3);
        // This is how export writes text that looks like a number.
        let quoted_to_be_text = self.quoted_numbers == self.numbers && self.bare_words;
        Some(if let Some(kind) = self.stated_kind() {
            (kind, None)
        } else if self.nested > 0 {
            (Kind::Json, None)
        } else if numeric > 0 && numeric >= self.booleans && outweighs(numeric) && !quoted_to_be_text {
            self.kind_of_numbers()
        } else if self.booleans > 0 && outweighs(self.booleans) {
            (Kind::Boolean, None)
        } else if words > 0 {
            (Kind::Text, self.why_text())
        } else {
            return None;
        })
    }

    fn kind_of_numbers(&self) -> (Kind, Option<String>) {
        let unmarked = self.mark().is_none() && !self.ambiguous.any();
        if self.padded.any() && unmarked && (!self.ragged || self.padded.count * 2 >= self.numbers) {
            let why =
                format!("is text, to keep the zeros in front of {}; --type makes it numbers", self.padded.example());
            (Kind::Text, Some(why))
        } else if self.large.any() && !self.beyond_bigint && !self.special.any() {
            (Kind::BigInt, Some(format!("is bigint, since {} is too large for a float8", self.large.example())))
        } else if self.inexact.any() {
            (Kind::Numeric, Some(format!("is numeric, since a float8 would change {}", self.inexact.example())))
        } else if self.padded.any() && unmarked {
            (Kind::Float8, Some(format!("loses the zeros in front of {}; --type makes it text", self.padded.example())))
        } else {
            (Kind::Float8, None)
        }
    }

    fn why_text(&self) -> Option<String> {
        let amount = self.words.text.trim_matches(|c: char| "%$€£¥°".contains(c) || c.is_whitespace());
        let amount = amount.split_once([' ', '°']).map_or(amount, |(number, _unit)| number);
        if self.numbers > self.quoted_numbers {
            Some(format!("is text, since most of it is like {}, though it has numbers too", self.words.example()))
        } else if Number::parse(amount, Mark::Point).or(Number::parse(amount, Mark::Comma)).is_some() {
            Some(format!("is text, since {} is more than a number", self.words.example()))
        } else {
            None
        }
    }
}

/// An IPv4 address, which could pass for a number with points between its thousands.
fn is_address(text: &str) -> bool {
    text.len() >= 13 && text.parse::<std::net::Ipv4Addr>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds() {
        for (cells, expected) in [
            ("1|2|3", Some(Kind::Float8)),
            ("1,5|NA|?||-", Some(Kind::Float8)),
            ("1|oops|3", Some(Kind::Float8)),
            ("ERR|ERR|ERR|1|2", Some(Kind::Float8)),
            ("on|off|on|unavailable|unknown|20.5", Some(Kind::Float8)),
            ("on|off", Some(Kind::Text)),
            ("nan|-Infinity|1e300", Some(Kind::Float8)),
            ("1|9007199254740993", Some(Kind::BigInt)),
            ("0.5|9007199254740993", Some(Kind::Numeric)),
            ("18446744073709551615", Some(Kind::Numeric)),
            ("0.12345678901234567890", Some(Kind::Numeric)),
            ("TRUE|false|maybe", Some(Kind::Boolean)),
            ("a|b|c|7", Some(Kind::Text)),
            ("01067|80331", Some(Kind::Text)),
            ("192.168.100.200", Some(Kind::Text)),
            ("|NA", None),
        ] {
            let mut survey = ColumnSurvey::default();
            cells.split('|').for_each(|text| survey.add(1, Cell { text, form: Form::Bare }));
            assert_eq!(survey.kind().map(|(kind, _)| kind), expected, "{cells}");
        }
    }
}
