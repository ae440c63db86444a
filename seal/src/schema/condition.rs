//! Conditions on the values of fields.

use super::Definition;
use crate::data::points::Series;
use crate::data::value::{Kind, Value, compare_floats};
use crate::error::{Error, Result};
use std::cmp::Ordering::{self, Equal, Greater, Less};
use timecrypt_core::ids::ColumnId;

/// Each operator with the orderings for which it holds, longer spellings first.
const OPERATORS: [(&str, &[Ordering]); 6] = [
    ("<=", &[Less, Equal]),
    (">=", &[Greater, Equal]),
    ("<>", &[Less, Greater]),
    ("<", &[Less]),
    (">", &[Greater]),
    ("=", &[Equal]),
];

/// Comparisons of fields with constants, all of which must hold: `bpm > 100 and moving = true`.
/// As in SQL, none holds for NULL, and NaN is greater than any number.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Condition(Vec<(String, usize, String)>);

/// One comparison, in its column's type.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Clause {
    pub column: ColumnId,
    operator: usize,
    value: Value<'static>,
}

impl Clause {
    /// That a column is `value` or beyond it, upwards or downwards.
    pub fn reaching(column: ColumnId, value: Value<'static>, is_upwards: bool) -> Self {
        Self { column, operator: is_upwards.into(), value }
    }

    /// Whether it can hold for one of some values that have these extremes.
    pub fn may_hold(&self, min: &Value<'_>, max: &Value<'_>) -> bool {
        let orderings = min.cmp(&self.value)..=max.cmp(&self.value);
        OPERATORS[self.operator].1.iter().any(|ordering| orderings.contains(ordering))
    }

    #[inline]
    pub fn holds(&self, value: &Value<'_>) -> bool {
        !value.is_null() && OPERATORS[self.operator].1.contains(&value.cmp(&self.value))
    }

    /// Those of `rows` for which it holds.
    pub fn rows_of(&self, series: &Series, rows: impl Iterator<Item = usize>) -> Vec<usize> {
        let allowed = [Less, Equal, Greater].map(|ordering| OPERATORS[self.operator].1.contains(&ordering));
        let holds = |row: usize, ordering: Ordering| allowed[(ordering as i8 + 1) as usize] && !series.is_null(row);
        let words = &series.words[..];
        match self.value {
            Value::Float(x) => {
                rows.filter(|&row| holds(row, compare_floats(f64::from_bits(words[row] as u64), x))).collect()
            }
            Value::Int(n) => rows.filter(|&row| holds(row, words[row].cmp(&n))).collect(),
            _ => rows.filter(|&row| self.holds(&series.get(row))).collect(),
        }
    }
}

impl Condition {
    /// One comparison. `operator` is `<`, `<=`, `=`, `<>`, `>=` or `>`.
    pub fn new(field: &str, operator: &str, value: &Value<'_>) -> Result<Self> {
        format!("{} {operator} {value}", quoted(field)).parse()
    }

    /// Both conditions.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self([self.0, other.0].concat())
    }

    /// The fields that it compares, and which therefore are not NULL where it holds.
    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(field, ..)| field.as_str())
    }

    #[doc(hidden)]
    pub fn of(clauses: &[Clause], definition: &Definition) -> Self {
        let named =
            |c: &Clause| (definition.attribute_by_id(c.column).column.name.clone(), c.operator, c.value.to_string());
        Self(clauses.iter().map(named).collect())
    }

    /// In one order, so that equal conditions have equal clauses.
    #[doc(hidden)]
    pub fn clauses(&self, definition: &Definition) -> Result<Vec<Clause>> {
        let typed = |(field, operator, text): &(String, usize, String)| {
            let attribute = definition.attribute_as(field, false)?;
            let value = literal(attribute.column.kind, text).ok_or_else(|| {
                Error::usage(format!(
                    "{field:?} is of type {}, and cannot be compared with {text} here",
                    attribute.column.kind
                ))
                .with_hint("A condition compares a number or a boolean with a value of its own type.")
            })?;
            Ok(Clause { column: attribute.id, operator: *operator, value })
        };
        let mut clauses = self.0.iter().map(typed).collect::<Result<Vec<_>>>()?;
        clauses.sort();
        clauses.dedup();
        Ok(clauses)
    }
}

impl std::str::FromStr for Condition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let (mut clauses, mut rest) = (Vec::new(), text);
            loop {
                let (field, after) = take_name(rest)?;
                let spelt =
                    |symbol: &str| after.strip_prefix(symbol).or(after.strip_prefix("!=").filter(|_| symbol == "<>"));
                let (operator, after) =
                    (0..).zip(OPERATORS).find_map(|(at, (symbol, _))| Some((at, spelt(symbol)?.trim())))?;
                let (value, after) = after.split_once(char::is_whitespace).unwrap_or((after, ""));
                clauses.push((field, operator, Some(value).filter(|value| !value.is_empty())?.to_owned()));
                if after.is_empty() {
                    return Some(Self(clauses));
                }
                (_, rest) = take_name(after).filter(|(word, _)| word.eq_ignore_ascii_case("and"))?;
            }
        };
        read().ok_or_else(|| {
            Error::usage(format!("{:?} is not a condition", text.trim()))
                .with_hint("Write it like bpm > 100 and bpm <= 160.")
        })
    }
}

impl std::fmt::Display for Condition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let show = |(field, operator, value): &(String, usize, String)| {
            format!("{} {} {value}", quoted(field), OPERATORS[*operator].0)
        };
        f.write_str(&self.0.iter().map(show).collect::<Vec<_>>().join(" and "))
    }
}

/// Splits off a leading name, which is a word or stands in double quotes.
pub(super) fn take_name(text: &str) -> Option<(String, &str)> {
    let text = text.trim_start();
    let Some(mut rest) = text.strip_prefix('"') else {
        let end = text.find(|c: char| !c.is_alphanumeric() && !"_.".contains(c)).unwrap_or(text.len());
        return (end > 0).then(|| (text[..end].to_owned(), text[end..].trim_start()));
    };
    let mut name = String::new();
    loop {
        let (part, after) = rest.split_once('"')?;
        name += part;
        let Some(more) = after.strip_prefix('"') else { return Some((name, after.trim_start())) };
        name.push('"');
        rest = more;
    }
}

pub(super) fn quoted(name: &str) -> String {
    let is_word = take_name(name).is_some_and(|(word, _)| word == name);
    if is_word { name.to_owned() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

/// A number or a boolean of this kind, from its text.
fn literal(kind: Kind, text: &str) -> Option<Value<'static>> {
    match kind {
        Kind::Boolean => text.to_ascii_lowercase().parse().ok().map(Value::Bool),
        Kind::Numeric => kind.accept(&Value::Numeric(text.into())).ok().map(Value::into_owned),
        _ if kind.is_float() => text.parse().ok().map(Value::Float),
        _ => text.parse().ok().filter(|_| kind.is_integer()).map(Value::Int),
    }
}
