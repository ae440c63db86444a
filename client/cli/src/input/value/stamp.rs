//! Takes a written date or time apart, without yet deciding its day/month order or its zone.

use jiff::civil::Date;

pub const SECOND: i64 = 1_000_000;
pub const DAY: i64 = 86_400 * SECOND;

/// The order of a date that is written in numbers and does not start with a full year.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Order {
    /// 31/01/2024
    Dmy,
    /// 01/31/2024
    Mdy,
    /// 24/01/31
    Ymd,
}

impl Order {
    pub const ALL: [Self; 3] = [Self::Dmy, Self::Mdy, Self::Ymd];

    pub fn name(self) -> &'static str {
        ["dmy", "mdy", "ymd"][self as usize]
    }
}

/// A run of digits in a date.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Part {
    value: i16,
    digits: u8,
}

impl Part {
    /// Two digits stand for 1969 to 2068, as in POSIX.
    fn year(self) -> Option<i16> {
        match self.digits {
            4 => Some(self.value),
            2 => Some(self.value + if self.value < 69 { 2000 } else { 1900 }),
            _ => None,
        }
    }

    fn small(self) -> Option<i8> {
        (self.digits <= 2).then_some(self.value as i8)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Day {
    Known(Date),
    /// Three numbers that are a date in at least one [`Order`].
    Open([Part; 3]),
}

impl Day {
    pub fn in_order(self, order: Order) -> Option<Date> {
        match (self, order) {
            (Self::Known(date), _) => Some(date),
            (Self::Open([day, month, year]), Order::Dmy)
            | (Self::Open([month, day, year]), Order::Mdy)
            | (Self::Open([year, month, day]), Order::Ymd) => {
                Date::new(year.year()?, month.small()?, day.small()?).ok()
            }
        }
    }

    /// The date, if every order that gives one gives the same.
    pub fn only_reading(self) -> Option<Date> {
        let mut dates = Order::ALL.into_iter().filter_map(|order| self.in_order(order));
        dates.next().filter(|first| dates.all(|date| date == *first))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Zone<'a> {
    #[default]
    Unstated,
    /// Seconds ahead of UTC.
    Offset(i32),
    /// Such as CEST.
    Abbreviation(&'a str),
}

/// A date, a time of day, or both.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Stamp<'a> {
    pub day: Option<Day>,
    /// Microseconds since midnight.
    pub clock: Option<i64>,
    /// The time had digits finer than a microsecond.
    pub rounded: bool,
    pub zone: Zone<'a>,
}

impl<'a> Stamp<'a> {
    #[inline(always)]
    pub fn parse(text: &'a str) -> Option<Self> {
        Self::iso(text.as_bytes()).or_else(|| Scanner::default().scan(text))
    }

    /// The form of most large files: `2024-01-31T10:00:00`, then a fraction and an offset or not.
    #[inline(always)]
    pub fn iso(text: &[u8]) -> Option<Self> {
        let (start, mut rest) = text.split_first_chunk::<19>()?;
        let [_, _, _, _, b'-', _, _, b'-', _, _, b'T' | b' ', _, _, b':', _, _, b':', _, _] = start else {
            return None;
        };
        let pair = |at: usize| {
            let (tens, ones) = (start[at].wrapping_sub(b'0'), start[at + 1].wrapping_sub(b'0'));
            (tens < 10 && ones < 10).then(|| tens * 10 + ones)
        };
        let date = Date::new(i16::from(pair(0)?) * 100 + i16::from(pair(2)?), pair(5)? as i8, pair(8)? as i8).ok()?;
        let (micros, rounded) = fraction(&mut rest);
        let clock = clock(pair(11)?.into(), pair(14)?.into(), pair(17)?.into(), micros)?;
        let zone = match rest {
            [] => Zone::Unstated,
            [b'Z'] => Zone::Offset(0),
            _ => Zone::Offset(offset(&mut rest).filter(|_| rest.is_empty())?),
        };
        Some(Self { day: Some(Day::Known(date)), clock: Some(clock), rounded, zone })
    }
}

/// Like PostgreSQL, this takes 24:00:00 and a leap second as the start of what follows.
#[inline(always)]
fn clock(hour: i64, minute: i64, second: i64, micros: i64) -> Option<i64> {
    let clock = ((hour * 60 + minute) * 60 + second) * SECOND + micros;
    (minute < 60 && second <= 60 && (hour < 24 || clock == DAY)).then_some(clock)
}

/// Takes a run of digits.
#[inline(always)]
fn digits<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let (run, after) = rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
    *rest = after;
    run
}

/// The value of at most 18 digits.
#[inline(always)]
fn value(digits: &[u8]) -> i64 {
    digits.iter().fold(0, |value, digit| value * 10 + i64::from(digit - b'0'))
}

/// Takes `separator` and two digits, if they come next.
fn two_digits_after(separator: u8, rest: &mut &[u8]) -> Option<i64> {
    let mut after = rest.strip_prefix(&[separator])?;
    let run = Some(digits(&mut after)).filter(|run| run.len() == 2)?;
    *rest = after;
    Some(value(run))
}

/// Takes a fraction of a second, if one comes next, and tells whether it had to be rounded.
#[inline(always)]
fn fraction(rest: &mut &[u8]) -> (i64, bool) {
    let [b'.' | b',', b'0'..=b'9', ..] = rest else { return (0, false) };
    *rest = &rest[1..];
    let run = digits(rest);
    let (micros, finer) = run.split_at(run.len().min(6));
    let scale = [1_000_000, 100_000, 10_000, 1000, 100, 10, 1][micros.len()];
    let up = finer.first().is_some_and(|digit| *digit >= b'5');
    (value(micros) * scale + i64::from(up), finer.iter().any(|digit| *digit != b'0'))
}

/// Takes an offset: +01, +0100, +01:00 or, as in zones before 1900, +00:53:28.
pub fn offset(rest: &mut &[u8]) -> Option<i32> {
    let sign = match rest.split_off_first()? {
        b'+' => 1,
        b'-' => -1,
        _ => return None,
    };
    let run = digits(rest);
    let (hours, minutes) = match run.len() {
        1 | 2 => (value(run), two_digits_after(b':', rest).unwrap_or(0)),
        4 => (value(&run[..2]), value(&run[2..])),
        _ => return None,
    };
    let seconds = two_digits_after(b':', rest).unwrap_or(0);
    (hours < 16 && minutes < 60 && seconds < 60).then(|| sign * ((hours * 60 + minutes) * 60 + seconds) as i32)
}

/// English, German, French and Spanish, each of which may be cut to three letters or more.
const MONTHS: [&[&str]; 12] = [
    &["january", "januar", "jänner", "janvier", "enero"],
    &["february", "februar", "février", "febrero"],
    &["march", "märz", "mrz", "mars", "marzo"],
    &["april", "avril", "abril"],
    &["may", "mai", "mayo"],
    &["june", "juni", "juin", "junio"],
    &["july", "juli", "juillet", "julio"],
    &["august", "août", "agosto"],
    &["september", "septembre", "septiembre"],
    &["october", "oktober", "octobre", "octubre"],
    &["november", "novembre", "noviembre"],
    &["december", "dezember", "décembre", "diciembre"],
];
const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

fn abbreviates(word: &str, name: &str) -> bool {
    let mut letters = name.chars();
    word.len() >= 3 && word.chars().flat_map(char::to_lowercase).all(|letter| letters.next() == Some(letter))
}

fn month_named(word: &str) -> Option<i8> {
    let mut months = (1..).zip(MONTHS).filter(|(_, names)| names.iter().any(|name| abbreviates(word, name)));
    months.next().filter(|_| months.next().is_none()).map(|(month, _)| month)
}

/// Reads the other forms piece by piece. Every character must have a meaning, or it is no stamp.
#[derive(Default)]
struct Scanner<'a> {
    stamp: Stamp<'a>,
    parts: [Part; 3],
    count: usize,
    month: Option<i8>,
    /// The last piece was the time of day or UTC, so a sign starts an offset.
    offset_may_follow: bool,
    /// The time of day was only an hour, which needs AM or PM to be one.
    lone_hour: bool,
    had_meridiem: bool,
    had_t: bool,
}

impl<'a> Scanner<'a> {
    fn scan(mut self, text: &'a str) -> Option<Stamp<'a>> {
        let mut rest = Some(text).filter(|text| text.len() <= 100)?;
        while let Some(next) = rest.chars().next() {
            let mut bytes = rest.as_bytes();
            match next {
                '0'..='9' => self.number(&mut bytes)?,
                '+' | '-' if self.offset_may_follow => {
                    self.stamp.zone = Zone::Offset(offset(&mut bytes)?);
                    self.offset_may_follow = false;
                }
                // A zone's name adds nothing to its offset.
                '[' | '(' if matches!(self.stamp.zone, Zone::Offset(_)) && rest.ends_with([']', ')']) => break,
                '-' | '/' | '.' | ',' | ':' | '_' | '年' | '月' | '日' if rest.len() < text.len() => {
                    bytes = &bytes[next.len_utf8()..]
                }
                _ if next.is_whitespace() => bytes = &bytes[next.len_utf8()..],
                _ if next.is_alphabetic() => {
                    let dotted = rest.get(1..4).is_some_and(|end| end.eq_ignore_ascii_case(".m."));
                    let length = if dotted { 4 } else { rest.find(|c: char| !c.is_alphabetic()).unwrap_or(rest.len()) };
                    self.word(&rest[..length])?;
                    bytes = &bytes[length..];
                }
                _ => return None,
            }
            rest = &rest[rest.len() - bytes.len()..];
        }
        if self.count > 0 || self.month.is_some() {
            self.stamp.day = Some(self.day(text)?);
        }
        (!self.lone_hour && (self.stamp.day.is_some() || self.stamp.clock.is_some())).then_some(self.stamp)
    }

    fn number(&mut self, rest: &mut &[u8]) -> Option<()> {
        let run = digits(rest);
        let dated = self.count + usize::from(self.month.is_some()) >= 3;
        if self.stamp.clock.is_none() && (dated || (run.len() <= 2 && rest.starts_with(b":"))) {
            return self.time_of_day(run, rest);
        }
        self.offset_may_follow = false;
        match run.len() {
            8 | 12 | 14 if self.count == 0 => {
                [&run[..4], &run[4..6], &run[6..8]].into_iter().try_for_each(|part| self.push(part))?;
                if run.len() > 8 { self.time_of_day(&run[8..], rest) } else { Some(()) }
            }
            1 | 2 | 4 => self.push(run),
            _ => None,
        }
    }

    fn push(&mut self, run: &[u8]) -> Option<()> {
        *self.parts.get_mut(self.count)? = Part { value: value(run) as i16, digits: run.len() as u8 };
        self.count += 1;
        Some(())
    }

    fn time_of_day(&mut self, run: &[u8], rest: &mut &[u8]) -> Option<()> {
        let (hour, minute, second) = match (run.len(), rest.first()) {
            (6, _) => (value(&run[..2]), value(&run[2..4]), Some(value(&run[4..]))),
            (4, _) => (value(&run[..2]), value(&run[2..]), None),
            (1 | 2, Some(&separator @ (b':' | b'.' | b'-'))) => {
                let minute = two_digits_after(separator, rest)?;
                (value(run), minute, two_digits_after(separator, rest))
            }
            (1 | 2, _) => {
                self.lone_hour = !self.had_t;
                (value(run), 0, None)
            }
            _ => return None,
        };
        let (micros, rounded) = if second.is_some() { fraction(rest) } else { (0, false) };
        // 10:30.5 is minutes and seconds of a stopwatch, or a fraction of a minute.
        if let [b'.' | b':', b'0'..=b'9', ..] = rest {
            return None;
        }
        self.stamp.clock.replace(clock(hour, minute, second.unwrap_or(0), micros)?).is_none().then_some(())?;
        self.stamp.rounded = rounded;
        self.offset_may_follow = true;
        Some(())
    }

    fn word(&mut self, word: &'a str) -> Option<()> {
        let among = |words: &[&str]| words.iter().any(|known| known.eq_ignore_ascii_case(word));
        if among(&["am", "pm", "a.m.", "p.m."]) {
            let half = DAY / 2;
            let clock = self.stamp.clock.filter(|clock| *clock < half + DAY / 24 && !self.had_meridiem)?;
            self.stamp.clock = Some(clock % half + if word.starts_with(['p', 'P']) { half } else { 0 });
            (self.had_meridiem, self.lone_hour) = (true, false);
        } else if among(&["z", "utc", "gmt", "ut"]) {
            if self.stamp.zone == Zone::Unstated {
                self.stamp.zone = Zone::Offset(0);
            }
        } else if among(&["t", "at", "of", "de", "st", "nd", "rd", "th", "uhr"]) && self.count > 0 {
            self.had_t = among(&["t"]);
        } else if let Some(month) = month_named(word) {
            self.month.replace(month).is_none().then_some(())?;
            self.offset_may_follow = false;
        } else if !WEEKDAYS.iter().any(|name| abbreviates(word, name)) {
            let capitals = (3..=5).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_uppercase());
            (capitals && self.stamp.clock.is_some()).then_some(())?;
            if self.stamp.zone == Zone::Unstated {
                self.stamp.zone = Zone::Abbreviation(word);
            }
        }
        Some(())
    }

    fn day(&self, text: &str) -> Option<Day> {
        let known = |year: Part, month, day| Date::new(year.year()?, month, day).ok().map(Day::Known);
        let timeless = self.stamp.clock.is_none();
        match (self.month, &self.parts[..self.count]) {
            (None, &[year, month, day]) if year.digits == 4 => known(year, month.small()?, day.small()?),
            (None, &[_, _, _]) => {
                Some(Day::Open(self.parts)).filter(|day| Order::ALL.iter().any(|order| day.in_order(*order).is_some()))
            }
            (None, &[year, month]) if year.digits == 4 && timeless && !text.contains(['.', ',', ' ']) => {
                known(year, month.small()?, 1)
            }
            (Some(month), &[year]) if year.digits == 4 && timeless => known(year, month, 1),
            (Some(month), &[year, day]) if year.digits == 4 => known(year, month, day.small()?),
            (Some(month), &[day, year]) => known(year, month, day.small()?),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use jiff::civil::date;

    #[test]
    fn one_afternoon_in_many_forms() {
        for (text, zone) in [
            ("2024-03-01T15:04:00", Zone::Unstated),
            ("2024-03-01 15:04:00.000000000Z", Zone::Offset(0)),
            ("2024-03-01t15:04z", Zone::Offset(0)),
            ("2024-03-01 15:04:00,0-0330", Zone::Offset(-12_600)),
            ("2024-03-01 15:04:00 +0100 CET", Zone::Offset(3600)),
            ("2024-03-01T15:04:00+01:00[Europe/Berlin]", Zone::Offset(3600)),
            ("20240301T150400Z", Zone::Offset(0)),
            ("202403011504", Zone::Unstated),
            ("2024/3/1 3:04 PM", Zone::Unstated),
            ("2024-03-01_15-04-00", Zone::Unstated),
            ("2024年3月1日 15:04", Zone::Unstated),
            ("01-MAR-24 03.04.00.000 pm", Zone::Unstated),
            ("1. März 2024, 15:04", Zone::Unstated),
            ("March 1st, 2024 at 3:04\u{202f}p.m.", Zone::Unstated),
            ("01/Mar/2024:15:04:00 -0500", Zone::Offset(-18_000)),
            ("Fri, 01 Mar 2024 15:04:00 GMT", Zone::Offset(0)),
            ("Fri Mar  1 15:04:00 EST 2024", Zone::Abbreviation("EST")),
            ("Fri Mar 01 2024 15:04:00 GMT+0100 (Central European Time)", Zone::Offset(3600)),
        ] {
            let day = Some(Day::Known(date(2024, 3, 1)));
            assert_eq!(
                Stamp::parse(text),
                Some(Stamp { day, clock: Some(54_240 * SECOND), rounded: false, zone }),
                "{text}"
            );
        }
    }

    #[test]
    fn the_edges_of_the_clock() {
        let clock = |text| Stamp::parse(text).unwrap().clock.unwrap();
        assert_eq!(clock("12:30 AM"), 1800 * SECOND);
        assert_eq!(clock("12:30 PM"), 45_000 * SECOND);
        assert_eq!(clock("1 Jan 2024 3pm"), 54_000 * SECOND);
        assert_eq!(clock("2024-01-01 24:00:00"), DAY);
        assert_eq!(clock("00:00:00.9999996"), SECOND);
    }

    #[test]
    fn the_order_of_numbers_stays_open() {
        let orders = |text| Order::ALL.map(|order| Stamp::parse(text)?.day?.in_order(order));
        assert_eq!(orders("1/2/2024"), [Some(date(2024, 2, 1)), Some(date(2024, 1, 2)), None]);
        assert_eq!(orders("24.03.01"), [Some(date(2001, 3, 24)), None, Some(date(2024, 3, 1))]);
    }

    #[test]
    fn near_misses_are_not_stamps() {
        for text in [
            "",
            "Total",
            "May",
            "12.5",
            "2024.10",
            "2024",
            "-2024-01-01",
            "2023-02-29",
            "13/13/2024",
            "1.2.3",
            "10:30.5",
            "2024-01-01 25:00:00",
            "2024-01-01 10:61:00",
            "2024-01-01 13:00 PM",
            "2024-01-01 10:00:00 soon",
            "2024-01-01 7",
            "2024-01-01 10:00 11:00",
            "2024-01-01T10:00:00+99:00",
            "192.168.1.1",
        ] {
            assert_eq!(Stamp::parse(text), None, "{text}");
        }
    }
}
