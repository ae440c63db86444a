//! The flags that choose rows and columns, and how recent they must be, which several commands share.

use std::ops::Range;
use std::time::Duration;

use jiff::tz::TimeZone;
use timecrypt::{Column, Kind, ReadCounts, Role, Selection, Table, Timestamp, Value};

use crate::calendar::Calendar;
use crate::context::columns;
use crate::error::{Error, Result};
use crate::input::value::boolean;
use crate::input::value::stamp::Stamp;
use crate::input::value::time::{self, Moment, Notation, TimeReader, Unit, parse_zone};
use crate::names;
use crate::terminal::{note, quoted};

#[derive(clap::Args)]
pub struct Rows {
    #[command(flatten)]
    pub times: Times,
    #[command(flatten)]
    streams: Streams,
}

#[derive(clap::Args)]
pub struct Times {
    /// The first time to include: 2025-01-31, 2025-01-31T08:00Z, now or now-6h
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// The first time to leave out
    #[arg(long, value_name = "TIME")]
    to: Option<String>,
    /// The zone of --from, --to and any buckets or printed times, such as Europe/Berlin or +01:00 [default: UTC]
    #[arg(long, value_name = "ZONE", value_parser = parse_zone, allow_hyphen_values = true)]
    pub timezone: Option<TimeZone>,
}

#[derive(clap::Args)]
pub struct Streams {
    /// Only streams with this tag; of several values for one tag, any will do
    #[arg(long = "where", value_name = "TAG=VALUE")]
    pub tags: Vec<String>,
}

impl Rows {
    /// Whether no flag narrows it.
    pub fn is_everything(&self) -> bool {
        self.times.from.is_none() && self.times.to.is_none() && self.streams.tags.is_empty()
    }

    pub fn range(&self) -> Result<Range<Timestamp>> {
        let (from, to) = self.times.bounds()?;
        Ok(from.unwrap_or(Timestamp::STORABLE.start)..to.unwrap_or(Timestamp::STORABLE.end))
    }

    pub fn streams(&self, table: &Table) -> Result<timecrypt::Filter> {
        self.streams.filter(table)
    }

    pub fn selection(&self, table: &Table) -> Result<Selection<'static>> {
        let range = self.range()?;
        Ok(self.streams.selection(table)?.from(range.start).to(range.end))
    }
}

impl Streams {
    pub fn selection(&self, table: &Table) -> Result<Selection<'static>> {
        Ok(self
            .filter(table)?
            .tags()
            .fold(Selection::all(), |selection, (tag, values)| selection.tag(tag, values.iter().cloned())))
    }

    pub fn is_everything(&self) -> bool {
        self.tags.is_empty()
    }

    pub fn filter(&self, table: &Table) -> Result<timecrypt::Filter> {
        let tags = columns(table, Role::Tag);
        self.tags.iter().try_fold(timecrypt::Filter::all(), |filter, flag| {
            let (tag, text) = names::assignment(&names_of(&tags), flag, "tag").map_err(|error| error.at("--where"))?;
            Ok(filter.tag(&tags[tag].name, tag_values(&tags[tag], text)?))
        })
    }
}

impl Times {
    pub fn bounds(&self) -> Result<(Option<Timestamp>, Option<Timestamp>)> {
        let now = Timestamp::now();
        let read = |flag: &str, text: &Option<String>| {
            text.as_deref().map(|text| bound(flag, text, &self.timezone, now)).transpose()
        };
        let (from, to) = (read("--from", &self.from)?, read("--to", &self.to)?);
        if from.zip(to).is_some_and(|(from, to)| from > to) {
            return Err(Error::usage("--from is after --to"));
        }
        Ok((from, to))
    }
}

/// The time that `flag` is given.
pub fn bound(flag: &str, text: &str, zone: &Option<TimeZone>, now: Timestamp) -> Result<Timestamp> {
    let hint = "Write it like 2025-01-31, 2025-01-31T08:00:00+01:00, now or now-6h.";
    time(text, zone, now).map_err(|error| Error::usage(format!("{flag}: {}", error.message)).hint(hint))
}

fn time(text: &str, zone: &Option<TimeZone>, now: Timestamp) -> Result<Timestamp> {
    if text == "now" {
        return Ok(now);
    }
    if let Some(ago) = text.strip_prefix("now-") {
        let ago = i64::try_from(timecrypt::parse_duration(ago)?.as_micros()).unwrap_or(i64::MAX);
        return Ok(Timestamp::from_micros(now.micros().saturating_sub(ago)));
    }
    let unit = time::count(text).filter(|_| Stamp::parse(text).is_none()).and_then(Unit::plausible);
    let notation = unit.map_or(Notation::Written, Notation::Count);
    match (TimeReader { notation, order: None, zone: zone.clone() }).read(text)?.0 {
        Moment::At(time) => Ok(Timestamp::from_micros(time)),
        Moment::Repeated { .. } => {
            Err(Error::usage(format!("the clocks showed {} twice; add its offset", quoted(text))))
        }
    }
}

/// What `TAG=text` matches. With nothing after the equals sign, that is a missing or empty tag.
fn tag_values<'a>(tag: &Column, text: &'a str) -> Result<Vec<Value<'a>>> {
    let value = match tag.kind {
        Kind::Text if text.is_empty() => return Ok(vec![Value::Null, text.into()]),
        Kind::Text => Some(text.into()),
        _ if text.is_empty() => Some(Value::Null),
        _ if let Some(calendar) = Calendar::of(tag) => Some(calendar.parse(text, Some(&TimeZone::UTC))?),
        Kind::Boolean => boolean(text).map(Value::Bool),
        _ => text.parse().ok().map(Value::Int),
    };
    let misfit =
        || Error::usage(format!("--where: the tag {} is {}, and {} is not", quoted(&tag.name), tag.kind, quoted(text)));
    Ok(vec![value.ok_or_else(misfit)?])
}

fn names_of(columns: &[Column]) -> Vec<&str> {
    columns.iter().map(|column| &*column.name).collect()
}

/// The tags or fields that flags name. A flag that is no name itself may be a list with commas.
pub fn pick(table: &Table, role: Role, flags: &[String]) -> Result<Vec<Column>> {
    let all = columns(table, role);
    let (names, what) = (names_of(&all), if role == Role::Tag { "tag" } else { "field" });
    let mut picked: Vec<Column> = Vec::new();
    for flag in flags {
        let wanted = if names::position(&names, flag).is_some() { vec![&**flag] } else { flag.split(',').collect() };
        for name in wanted {
            let column = &all[names::require(&names, name, what)?];
            if !picked.contains(column) {
                picked.push(column.clone());
            }
        }
    }
    Ok(picked)
}

#[derive(clap::Args)]
pub struct Age {
    /// Fail if a writer of a stream last signed it longer ago than this, such as 15m
    #[arg(long, value_name = "AGE", value_parser = timecrypt::parse_duration)]
    max_age: Option<Duration>,
}

impl Age {
    pub fn limit<'a>(&self, selection: Selection<'a>) -> Selection<'a> {
        self.max_age.into_iter().fold(selection, Selection::max_age)
    }
}

pub fn tell_age(read: &ReadCounts) {
    read.as_of.iter().for_each(|time| note(format!("verified as of {time}")));
}
