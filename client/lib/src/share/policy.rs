//! A view as its owner writes it.

use serde_json::Value as Json;
use std::time::Duration;
use timecrypt_seal::data::buckets::time_zone;
use timecrypt_seal::data::time::Timestamp;
use timecrypt_seal::data::value::Value;
use timecrypt_seal::directory::terms::Filter;
use timecrypt_seal::error::{Error, Result};

/// What a view allows. Whatever is left out means everything.
///
/// ```
/// let policy: timecrypt::Policy = r#"{"name": "doctor", "table": "heart", "where": {"patient": ["p1"]},
///     "fields": ["bpm"], "from": "2025-01-01", "resolution": "1h", "stats": ["count", "avg"]}"#.parse()?;
/// assert_eq!(policy.filter.to_string(), "patient=p1");
/// # Ok::<(), timecrypt::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Policy {
    /// The view's name, which the store sees.
    pub name: String,
    /// Its table.
    pub table: String,
    /// Its streams, future ones included. In JSON this is `where`.
    pub filter: Filter,
    /// Its fields.
    pub fields: Option<Vec<String>>,
    /// With this or with `fields`, its reader learns only these tags and those of `filter`. A view with a
    /// resolution then has the totals over all other tags.
    pub by: Option<Vec<String>>,
    /// Its first time, which is rounded up to a window or bucket.
    pub from: Option<Timestamp>,
    /// Its end, which is rounded down.
    pub to: Option<Timestamp>,
    /// The finest buckets that it opens, such as `1h` or `1mo`. With one, it has no points.
    pub resolution: Option<String>,
    /// The time zone of its days and months, and of bounds that are dates.
    pub timezone: Option<String>,
    /// How far a stream's rows must have passed a bucket before it closes. The default is 5 minutes.
    pub grace: Option<Duration>,
    /// Its statistics. With any but `points`, it has no points.
    pub stats: Option<Vec<String>>,
}

impl Policy {
    /// A view of everything in a table.
    pub fn new(name: impl Into<String>, table: impl Into<String>) -> Self {
        Self { name: name.into(), table: table.into(), ..Self::default() }
    }
}

/// Reads JSON.
impl std::str::FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let keys = ["name", "table", "where", "by", "fields", "from", "to", "resolution", "timezone", "grace", "stats"];
        let object = Object::parse(text, "policy", &keys)?;
        Ok(Self {
            name: object.required("name")?,
            table: object.required("table")?,
            filter: object.filter("where")?,
            fields: object.texts("fields")?,
            by: object.texts("by")?,
            from: object.time("from")?,
            to: object.time("to")?,
            resolution: object.text("resolution")?,
            timezone: object.text("timezone")?,
            grace: object.duration("grace")?,
            stats: object.texts("stats")?,
        })
    }
}

// Reads the JSON objects in which policies and cohorts are written.

/// The members of a JSON object. A misspelt key must not pass for one that was left out.
pub struct Object(serde_json::Map<String, Json>, &'static str);

impl Object {
    pub fn parse(text: &str, what: &'static str, keys: &[&str]) -> Result<Self> {
        let members: serde_json::Map<_, _> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| Error::usage(format!("the {what} is not a JSON object: {cause}")))?;
        match members.keys().find(|key| !keys.contains(&key.as_str())) {
            Some(key) => {
                Err(Error::usage(format!("a {what} has no key {key:?}"))
                    .with_hint(format!("It has {}.", keys.join(", "))))
            }
            None => Ok(Self(members, what)),
        }
    }

    fn wrong(&self, key: &str, expected: &str) -> Error {
        Error::usage(format!("the {}'s {key:?} must be {expected}", self.1))
    }

    fn get(&self, key: &str) -> Option<&Json> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn text(&self, key: &str) -> Result<Option<String>> {
        self.get(key)
            .map(|value| value.as_str().map(str::to_owned).ok_or_else(|| self.wrong(key, "a string")))
            .transpose()
    }

    pub fn required(&self, key: &str) -> Result<String> {
        self.text(key)?.ok_or_else(|| self.wrong(key, "given"))
    }

    pub fn texts(&self, key: &str) -> Result<Option<Vec<String>>> {
        let texts = |value: &Json| {
            one_or_many(value).iter().map(|item| item.as_str().map(str::to_owned)).collect::<Option<_>>()
        };
        self.get(key).map(|value| texts(value).ok_or_else(|| self.wrong(key, "a list of strings"))).transpose()
    }

    pub fn duration(&self, key: &str) -> Result<Option<Duration>> {
        self.text(key)?
            .map(
                |text| {
                    if text == "0s" { Ok(Duration::ZERO) } else { timecrypt_seal::data::buckets::parse_duration(&text) }
                },
            )
            .transpose()
    }

    /// RFC 3339, or else a date or time on the clocks of the object's `timezone`.
    pub fn time(&self, key: &str) -> Result<Option<Timestamp>> {
        let zone = time_zone(&self.text("timezone")?.unwrap_or("UTC".into()))?;
        let local = |text: &str| Some(zone.to_timestamp(text.parse().ok()?).ok()?.into());
        self.text(key)?.map(|text| text.parse().or_else(|error| local(&text).ok_or(error))).transpose()
    }

    pub fn filter(&self, key: &str) -> Result<Filter> {
        let wrong = || self.wrong(key, "an object that gives each tag a list of values");
        let value = |value: &Json| match value {
            Json::Null => Ok(Value::Null),
            Json::String(text) => Ok(text.clone().into()),
            Json::Bool(_) | Json::Number(_) => Ok(value.to_string().into()),
            _ => Err(wrong()),
        };
        let Some(tags) = self.get(key) else { return Ok(Filter::all()) };
        tags.as_object().ok_or_else(wrong)?.iter().try_fold(Filter::all(), |filter, (tag, values)| {
            Ok(filter.tag(tag, one_or_many(values).iter().map(value).collect::<Result<Vec<_>>>()?))
        })
    }
}

fn one_or_many(value: &Json) -> &[Json] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
