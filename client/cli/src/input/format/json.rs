//! Splits an object of JSON into one cell per key. Numbers stay text, so that no digit is lost.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::keys::Keys;
use super::rows::{Cells, Form, Span, is_comment, line_end};
use crate::error::Error;

/// The length of the value at the start of `text`, or `None` if more of it may come. Anything but an
/// object or an array ends with its line or at a comma.
pub fn value_end(text: &str, ended: bool) -> Option<usize> {
    if is_comment(text) {
        return line_end(text, ended);
    }
    let (mut depth, mut in_string, mut is_escaped) = (0_usize, false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if std::mem::take(&mut is_escaped) => {}
            b'\\' if in_string => is_escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth == 1 => return Some(at + 1),
            b',' | b']' | b'\n' if depth == 0 => return Some(at.max(1)),
            b'}' | b']' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    ended.then_some(text.len())
}

pub fn split(line: &str, keys: &mut Keys, cells: &mut Cells) {
    if line.trim().is_empty() || is_comment(line) {
        return;
    }
    let known = keys.names().len();
    let mut parser = serde_json::Deserializer::from_str(line);
    let Err(error) = parser.deserialize_map(Object { line, keys, cells }).and_then(|()| parser.end()) else { return };
    keys.truncate(known);
    if let Some(mended) = quote_special_floats(line) {
        *cells = Cells::default();
        split(&mended, keys, cells);
        // The cells cannot point into a line that is about to go.
        let shift = cells.unescaped.len();
        cells.unescaped.push_str(&mended);
        for span in cells.spans.iter_mut().filter(|span| !span.unescaped) {
            (span.range, span.unescaped) = (span.range.start + shift..span.range.end + shift, true);
        }
        return;
    }
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let fault = Error::failed(format!("not a JSON object, at character {}: {cause}", error.column().max(1)));
    cells.fault = Some(fault.hint("Each row is one object: on a line of its own, or in an array."));
}

/// Python writes NaN and the infinities bare, which JSON forbids. This makes them strings, if there
/// are any.
fn quote_special_floats(line: &str) -> Option<String> {
    let (mut mended, mut rest, mut in_string) = (String::new(), line, false);
    while let Some(next) = rest.chars().next() {
        let word = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !in_string && rest.starts_with(word));
        let escaped = rest[next.len_utf8()..].chars().next().filter(|_| next == '\\').map_or(0, char::len_utf8);
        let (piece, after) = rest.split_at(word.map_or(next.len_utf8() + escaped, str::len));
        let quote = if word.is_some() { "\"" } else { "" };
        mended.extend([quote, piece, quote]);
        in_string ^= next == '"';
        rest = after;
    }
    (mended.len() > line.len()).then_some(mended)
}

struct Object<'a> {
    line: &'a str,
    keys: &'a mut Keys,
    cells: &'a mut Cells,
}

impl<'de> Visitor<'de> for Object<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        let mut expected = 0;
        while let Some(key) = map.next_key_seed(Key)? {
            let column = self.keys.column(&key, expected);
            expected = column + 1;
            self.cells.make_room(column, &key).map_err(de::Error::custom)?;
            let raw = map.next_value::<&RawValue>()?.get();
            let start = raw.as_ptr().addr() - self.line.as_ptr().addr();
            let whole = |form| Span { range: start..start + raw.len(), form, unescaped: false };
            self.cells.spans[column] = match raw.as_bytes() {
                b"null" => Span::default(),
                [b'{' | b'[', ..] => whole(Form::JsonNested),
                [b'"', ..] if raw.contains('\\') => {
                    let text: String = serde_json::from_str(raw).map_err(de::Error::custom)?;
                    self.cells.copy(&text, Form::JsonString)
                }
                [b'"', ..] => Span { range: start + 1..start + raw.len() - 1, ..whole(Form::JsonString) },
                _ => whole(Form::JsonScalar),
            };
        }
        Ok(())
    }
}

/// A key, borrowed from the line unless it has escapes.
struct Key;

impl<'de> DeserializeSeed<'de> for Key {
    type Value = Cow<'de, str>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_str(self)
    }
}

impl<'de> Visitor<'de> for Key {
    type Value = Cow<'de, str>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_borrowed_str<E>(self, key: &'de str) -> Result<Self::Value, E> {
        Ok(key.into())
    }

    fn visit_str<E>(self, key: &str) -> Result<Self::Value, E> {
        Ok(key.to_owned().into())
    }
}
