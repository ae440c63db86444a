//! Which columns hold the time, and how the whole file writes it.

use jiff::tz::TimeZone;

use super::Tally;
use super::plan::{Stored, Wish};
use crate::error::{Error, Result};
use crate::input::format::header::is_time_name;
use crate::input::format::rows::Row;
use crate::input::options::ReadOptions;
use crate::input::value::is_missing;
use crate::input::value::stamp::{Day, Order, Stamp, Zone};
use crate::input::value::time::{self, Notation, TimeReader, Unit};
use crate::names::{self, folded};
use crate::terminal::{counted, listed, quoted};

/// Names for a time of day.
const CLOCK_NAMES: [&str; 12] =
    ["time", "hour", "clock", "zeit", "uhrzeit", "heure", "hora", "ora", "tijd", "время", "时间", "時刻"];

/// The columns that together hold a row's time.
#[derive(Debug, Clone)]
pub struct TimeColumns(pub Vec<usize>);

impl TimeColumns {
    /// The text of the row's time, which is empty if any part of it is.
    #[inline]
    pub fn text<'a>(&self, row: &Row<'a>, joined: &'a mut String) -> &'a str {
        if let [only] = self.0[..] {
            return row.cell(only).text.trim_ascii();
        }
        self.join(self.0.iter().map(|&column| row.cell(column).text), joined)
    }

    /// Puts the cells of several columns together.
    pub fn join<'a>(&self, parts: impl Iterator<Item = impl AsRef<str>>, joined: &'a mut String) -> &'a str {
        let joints: &[&str] = if self.0.len() == 2 { &["", " "] } else { &["", "-", "-", " ", ":", ":"] };
        joined.clear();
        for (index, (part, &joint)) in parts.zip(joints).enumerate() {
            let part = part.as_ref().trim_ascii();
            if is_missing(part) {
                return "";
            }
            joined.push_str(joint);
            joined.push_str(if joint == ":" && part.len() == 1 { "0" } else { "" });
            joined.push_str(part);
            joined.push_str(if joint == " " && part.len() <= 2 && index + 1 == self.0.len() { ":00" } else { "" });
        }
        joined
    }

    /// The columns that `--time` names. A name may itself hold a comma.
    fn named(names: &[String], flag: &str) -> Result<Self> {
        if let Some(column) = names::position(names, flag) {
            return Ok(Self(vec![column]));
        }
        let columns: Vec<_> =
            flag.split(',').map(|name| names::require(names, name, "column")).collect::<Result<_>>()?;
        if columns.len() > 6 {
            return Err(Error::usage("--time takes at most six columns: year, month, day, hour, minute and second"));
        }
        Ok(Self(columns))
    }
}

/// What a column's first cells could be.
#[derive(Debug, Clone, Copy, Default)]
pub struct Candidate {
    cells: usize,
    dates: usize,
    dates_with_clocks: usize,
    clocks: usize,
    unix: usize,
}

impl Candidate {
    pub fn add(&mut self, text: &str, pattern: Option<&str>) {
        self.cells += 1;
        if let Some(pattern) = pattern {
            self.dates_with_clocks += usize::from(jiff::fmt::strtime::parse(pattern, text.trim()).is_ok());
            return;
        }
        match Stamp::parse(text.trim()) {
            Some(Stamp { day: None, .. }) => self.clocks += 1,
            Some(Stamp { clock: None, .. }) => self.dates += 1,
            Some(_) => self.dates_with_clocks += 1,
            None => self.unix += usize::from(time::count(text).and_then(Unit::plausible).is_some()),
        }
    }

    fn mostly(&self, count: usize) -> bool {
        count > 0 && count * 2 >= self.cells
    }
}

/// The columns that `--time` names, or else those that the first cells and the names point to.
pub fn find(
    wishes: &[Wish],
    candidates: &[Candidate],
    (options, stored): (&ReadOptions, &Stored),
    notes: &mut Vec<String>,
) -> Result<TimeColumns> {
    let (labels, renamed): (Vec<_>, Vec<_>) = wishes.iter().map(|wish| (wish.label.clone(), &wish.name)).unzip();
    if let Some(flag) = &options.time {
        return TimeColumns::named(&labels, flag).map_err(|error| error.at("--time"));
    }
    let known = stored.time.as_ref().and_then(|name| names::position(&renamed, name));
    let kept = |name| stored.tags.iter().chain(&stored.fields).any(|(stored, _)| stored == name);
    let free = |column: usize| !wishes[column].skip && !wishes[column].tag && !kept(renamed[column]);
    choose(&labels, candidates, free, known, notes)
}

/// Picks the time among the columns that are `free`. `known` is the one with the table's name for it.
fn choose(
    names: &[String],
    candidates: &[Candidate],
    free: impl Fn(usize) -> bool,
    known: Option<usize>,
    notes: &mut Vec<String>,
) -> Result<TimeColumns> {
    let columns = || (0..names.len().min(candidates.len())).filter(|&column| free(column));
    let plain_name = |column: usize| ["time", "timestamp", "datetime", "ts"].contains(&&*folded(&names[column]));
    let holds = |column: usize, count: fn(&Candidate) -> usize| candidates[column].mostly(count(&candidates[column]));
    let written = |column| holds(column, |found| found.dates + found.dates_with_clocks);
    // Counters and ids reach the size of Unix times, so a number needs a name or the first place.
    let counted = |column| holds(column, |found| found.unix) && (column == 0 || is_time_name(&names[column]));
    let mut times: Vec<_> = columns().filter(|&column| written(column) || counted(column)).collect();
    times.sort_by_key(|&column| {
        let precise = candidates[column].dates_with_clocks > 0 || counted(column);
        let named = is_time_name(&names[column]);
        std::cmp::Reverse((Some(column) == known, plain_name(column), written(column) || named, precise, named))
    });
    let Some(&best) = times.first() else {
        // The survey explains what is wrong with a column that only has the name.
        let by_name = known.or_else(|| columns().find(|&column| is_time_name(&names[column])));
        return by_name.map(|column| TimeColumns(vec![column])).ok_or_else(|| {
            Error::failed("found no column with times").detail(format!("The columns are {}.", listed(names))).hint(
                "Name it with --time. If the columns are wrong, give --separator or --header-line. \
                       If the rows are an array under a key of JSON, pipe in `jq .KEY`.",
            )
        });
    };
    if written(best) && candidates[best].dates_with_clocks == 0 {
        // A column like 01:30 may also be a duration, or the time of sunrise.
        let clock = |column| holds(column, |found| found.clocks);
        let hourly = |column: usize| CLOCK_NAMES.contains(&&*folded(&names[column]));
        let others = || columns().filter(|&column| column != best);
        let named = others().filter(|&column| clock(column) && (hourly(column) || is_time_name(&names[column])));
        if let Some(clock) = named.min_by_key(|&column| (!hourly(column), column.wrapping_sub(best))) {
            return Ok(TimeColumns(vec![best, clock]));
        }
        if let Some(other) = others().find(|&column| hourly(column) || clock(column)) {
            let (date, other) = (&names[best], &names[other]);
            return Err(Error::failed(format!(
                "{} has only dates, and {} may be their time of day",
                quoted(date),
                quoted(other)
            ))
            .hint(format!("Give --time '{date},{other}' if it is, or --time '{date}' if it is not.")));
        }
    }
    if times.len() > 1 {
        let others = listed(times[1..].iter().map(|&column| &names[column]));
        notes.push(format!("the time is {}, not {others}; --time chooses another", quoted(&names[best])));
    }
    Ok(TimeColumns(vec![best]))
}

/// How times without a zone are read, in words.
pub fn describe_local(zone: Option<&TimeZone>) -> String {
    match zone.map(|zone| (zone.iana_name(), zone.to_fixed_offset())) {
        Some((Some(name), _)) => format!("local time in {name}"),
        Some((_, Ok(offset))) => format!("local time at UTC{offset}"),
        _ => "no zone stated, so UTC".into(),
    }
}

/// How the times of a whole file are written.
#[derive(Debug, Clone, Default)]
pub struct TimeSurvey {
    written: u64,
    zoned: u64,
    /// Dates whose order is open, how many of them each order reads, and those that each cannot.
    open: u64,
    refuting: [Tally; 3],
    /// Dates that two orders read differently.
    doubtful: Tally,
    numbers: Tally,
    /// Numbers that are also dates, like 20240131, and that could be dates with an hour.
    compact: u64,
    compact_hours: u64,
    by_unit: [u64; 4],
    other: Tally,
}

impl TimeSurvey {
    /// Returns whether `text` could be a time at all.
    #[inline]
    pub fn add(&mut self, line: u64, text: &str) -> bool {
        let iso = Stamp::iso(text.as_bytes());
        if iso.is_none()
            && let Some(number) = time::count(text)
        {
            let recent_date = |text: &str| {
                ["19", "20"].iter().any(|century| text.starts_with(century)) && Stamp::parse(text).is_some()
            };
            self.numbers.add(line, text);
            self.compact += u64::from(matches!(text.len(), 8 | 12 | 14) && recent_date(text));
            self.compact_hours +=
                u64::from(text.len() == 10 && text.get(8..).is_some_and(|hour| hour < "24" && recent_date(&text[..8])));
            if let Some(unit) = Unit::plausible(number) {
                self.by_unit[unit as usize] += 1;
            }
            return true;
        }
        let Some(Stamp { day: Some(day), zone, .. }) = iso.or_else(|| Stamp::parse(text)) else {
            self.other.add(line, text);
            return false;
        };
        self.written += 1;
        self.zoned += u64::from(zone != Zone::Unstated);
        if let Day::Open(_) = day {
            self.open += 1;
            for order in Order::ALL.into_iter().filter(|order| day.in_order(*order).is_none()) {
                self.refuting[order as usize].add(line, text);
            }
            if !self.doubtful.any() && day.only_reading().is_none() {
                self.doubtful.add(line, text);
            }
        }
        true
    }

    /// The reader for these times, and a description of what it will do. Numbers have the format's `usual` unit
    /// unless their size shows another.
    pub fn reader(
        &self,
        options: &ReadOptions,
        usual: Option<Unit>,
        notes: &mut Vec<String>,
    ) -> Result<(TimeReader, String)> {
        let notation = match (&options.time_format, options.time_unit) {
            (Some(pattern), _) => Notation::Pattern(pattern.clone()),
            (_, Some(unit)) => Notation::Count(unit),
            _ => match (self.notation(), usual) {
                (Ok(Notation::Written) | Err(_), Some(usual)) => Notation::Count(usual),
                (notation, _) => notation?,
            },
        };
        let zone = options.timezone.as_ref();
        let local = describe_local(zone);
        let (order, description) = match &notation {
            Notation::Count(Unit::Excel) => (None, format!("{}, {local}", Unit::Excel.describe())),
            Notation::Count(unit) | Notation::PlausibleCount(unit) => (None, unit.describe().into()),
            Notation::Pattern(pattern) => (None, pattern.clone()),
            Notation::Written => {
                let order = options.date_order.map_or_else(|| self.order(), |order| Ok(Some(order)))?;
                if self.zoned > 0 && self.zoned < self.written && zone.is_none() {
                    let unzoned = counted(self.written - self.zoned, "time");
                    notes.push(format!("took {unzoned} without a zone as UTC, though others have one; see --timezone"));
                }
                let zone = if self.zoned > 0 && self.zoned == self.written { "with their zones".into() } else { local };
                (
                    order,
                    order.filter(|_| self.open > 0).map_or(zone.clone(), |order| format!("{}, {zone}", order.name())),
                )
            }
        };
        Ok((TimeReader { notation, order, zone: zone.cloned() }, description))
    }

    fn notation(&self) -> Result<Notation> {
        let numbers = self.numbers.count;
        if self.written == 0 && numbers == 0 && self.other.any() {
            return Err(Error::failed(format!("{} is not a date and time in a known form", self.other.example()))
                .hint("Name the right columns with --time, or describe the form with --time-format."));
        }
        if self.written >= numbers || self.compact * 10 > numbers * 9 {
            return Ok(Notation::Written);
        }
        let example = self.numbers.example();
        if self.compact_hours == numbers {
            return Err(Error::failed(format!("{example} may be Unix seconds, or a date and an hour"))
                .hint("Give --time-unit s or --time-format %Y%m%d%H."));
        }
        let unit = Unit::UNIX.into_iter().find(|unit| self.by_unit[*unit as usize] * 2 > numbers);
        unit.map(Notation::PlausibleCount).ok_or_else(|| {
            Error::failed(format!("the unit of the time {example} is not clear")).hint(
                "Give --time-unit s, ms, us or ns for Unix time, --time-unit excel for a spreadsheet's days, \
                 or --time-format %Y for years.",
            )
        })
    }

    fn order(&self) -> Result<Option<Order>> {
        let possible: Vec<_> = Order::ALL.into_iter().filter(|order| !self.refuting[*order as usize].any()).collect();
        match possible[..] {
            [order] => Ok(Some(order)),
            [] => {
                let [dmy, mdy, _] = &self.refuting;
                Err(Error::failed("the dates do not keep to one order of day and month")
                    .detail(format!("{} is not day first, and {} is not month first.", dmy.example(), mdy.example()))
                    .hint("Give --date-order dmy or mdy; the other rows are then reported as bad."))
            }
            _ if self.doubtful.any() => {
                let flags: Vec<_> = possible.iter().map(|order| format!("--date-order {}", order.name())).collect();
                Err(Error::failed(format!("no date settles the order of day and month in {}", self.doubtful.example()))
                    .hint(format!("Give {}.", flags.join(" or "))))
            }
            _ => Ok(None),
        }
    }
}
