//! From one cell to a value of its column's kind.

use std::borrow::Cow;

use jiff::tz::TimeZone;
use timecrypt::{Kind, Value};

use super::format::rows::{Cell, Form};
use super::infer::plan::{Column, Share, doubtful_mark};
use super::value::number::{self, Mark, Number};
use super::value::{boolean, is_missing};
use crate::error::{Error, Result};
use crate::formula;
use crate::terminal::{quoted, shell_word};

/// `zone` is that of timestamps which state none.
#[inline(always)]
pub fn value<'r>(column: &Column, cell: Cell<'r>, zone: Option<&TimeZone>) -> Result<Value<'r>> {
    match column.calendar {
        Some(_) if is_missing(cell.text.trim()) => Ok(Value::Null),
        Some(calendar) => calendar.parse(cell.text.trim(), zone),
        None => of_kind(column, cell),
    }
}

/// Whether a cell that its column cannot take is text, and not a number that is too large or has the other mark.
pub fn is_text(column: &Column, text: &str) -> bool {
    let text = text.trim();
    let is_number = || Number::parse(text, Mark::Point).or(Number::parse(text, Mark::Comma)).is_some();
    !text.contains('\0') && (column.kind == Kind::Boolean || !is_number())
}

#[inline(always)]
fn of_kind<'r>(column: &Column, cell: Cell<'r>) -> Result<Value<'r>> {
    let text = if cell.form == Form::Bare { cell.text } else { cell.text.trim() };
    let parsed = match column.kind {
        Kind::Text if cell.text.contains('\0') => {
            return Err(Error::failed("the text has a NUL character, which PostgreSQL cannot hold"));
        }
        Kind::Text => Some(Value::Text(cell.text.into())),
        Kind::Json => {
            let value = json(cell).map(Value::Text);
            value.iter().try_for_each(|value| Kind::Json.accept(value).map(drop))?;
            value
        }
        Kind::Boolean => boolean(text).map(Value::Bool),
        _ => match parse_number(column, cell.form, text)? {
            Some(number) => return numeric_value(column, text, number),
            None if column.kind.is_float() => number::special_float(text).map(Value::Float),
            None if column.kind == Kind::Numeric => number::special_float(text).map(|_| Value::Numeric(text.into())),
            None => None,
        },
    };
    parsed.or_else(|| is_missing(text).then_some(Value::Null)).ok_or_else(|| unreadable(column, text))
}

#[inline(always)]
fn parse_number<'r>(column: &Column, form: Form, text: &'r str) -> Result<Option<Number<'r>>> {
    Ok(match column.mark {
        _ if form.is_by_program() => Number::parse(text, Mark::Point),
        Some(mark) => Number::parse(text, mark),
        None if number::is_ambiguous(text) && text.contains(',') => return Err(doubtful_mark(&quoted(text))),
        None => Number::parse(text, Mark::Point).or_else(|| Number::parse(text, Mark::Comma)),
    })
}

#[inline(always)]
fn numeric_value<'r>(column: &Column, text: &str, number: Number<'r>) -> Result<Value<'r>> {
    let kind = column.kind;
    let misfit = || {
        Error::failed(format!("{} does not fit the kind {kind}", quoted(text)))
            .hint("A new column takes another kind with --type. A stored one needs a new name from --rename too.")
    };
    let (float, kept) = match kind {
        Kind::Numeric => {
            let value = Value::Numeric(number.canonical());
            // Only an exponent or thousands of digits can pass the limits of a numeric.
            let risky = text.len() > 1000 || text.contains(['e', 'E']);
            return if risky && kind.accept(&value).is_err() { Err(misfit()) } else { Ok(value) };
        }
        Kind::Float8 => (number.to_float().ok_or_else(misfit)?, !column.guard_digits || number.survives_float()),
        Kind::Float4 => {
            let float = number.to_float4().ok_or_else(misfit)?;
            (float.into(), !column.guard_digits || number.has_digits_of(zmij::Buffer::new().format_finite(float)))
        }
        _ => {
            let fits = |whole: &i64| match kind {
                Kind::SmallInt => i16::try_from(*whole).is_ok(),
                Kind::Integer => i32::try_from(*whole).is_ok(),
                _ => true,
            };
            return number.to_integer().filter(fits).map(Value::Int).ok_or_else(misfit);
        }
    };
    if kept || number.is_print_of(float) {
        return Ok(Value::Float(float));
    }
    let flag = shell_word(&format!("{}={kind}", column.label));
    Err(Error::failed(format!("{} has more digits than a {kind} keeps", quoted(text)))
        .hint(format!("--type {flag} allows rounding. To keep every digit, store it in a new column with --rename.")))
}

fn json(cell: Cell<'_>) -> Option<Cow<'_, str>> {
    match cell.form {
        Form::JsonNested | Form::JsonScalar => Some(cell.text.into()),
        Form::JsonString | Form::Tag | Form::Measurement => serde_json::to_string(cell.text).ok().map(Cow::from),
        Form::Typed(_) => Some(cell.text.into()),
        Form::Bare | Form::Quoted => {
            let text = formula::unguarded(cell.text).map_or(cell.text.into(), Cow::from);
            serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok().then_some(text)
        }
    }
}

fn unreadable(column: &Column, text: &str) -> Error {
    let what = match (column.kind, column.mark) {
        (Kind::Boolean, _) => "true or false",
        (Kind::Json, _) => "JSON",
        _ if number::special_float(text).is_some() => "a finite number",
        (_, Some(Mark::Point)) if Number::parse(text, Mark::Comma).is_some() => "a number with a decimal point",
        (_, Some(Mark::Comma)) if Number::parse(text, Mark::Point).is_some() => "a number with a decimal comma",
        _ => "a number",
    };
    let mut hint = format!(
        "If it means that the value is missing, give --null {}.",
        shell_word(&text.chars().take(80).collect::<String>())
    );
    if column.share == Share::AllSoFar && is_text(column, text) {
        hint += &format!(" --keep-text {} keeps it in a field beside the values.", shell_word(&column.label));
    }
    if column.new {
        hint += &format!(" If the column is text, give --type {}.", shell_word(&format!("{}=text", column.label)));
    }
    Error::failed(format!("{} is not {what}", quoted(text))).hint(hint)
}
