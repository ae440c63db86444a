//! Which JSON PostgreSQL's `jsonb` takes. One value that it refuses would fail every read of its column in SQL.

use super::decimal;

/// PostgreSQL parses by recursion, until its stack is full. Its usual stack holds several times this.
const MAX_DEPTH: usize = 1000;

/// Says why not, as the end of a sentence.
pub fn check(text: &str) -> Result<(), &'static str> {
    serde_json::from_str::<&serde_json::value::RawValue>(text).map_err(|_| "it is not JSON")?;
    let (mut rest, mut depth) = (text, 0);
    while let Some(start) = rest.find(['"', '[', '{', ']', '}', '-', '0', '1', '2', '3', '4', '5', '6', '7', '8', '9'])
    {
        rest = &rest[start..];
        let length = match rest.as_bytes()[0] {
            b'"' => {
                let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
                match strings.next() {
                    Some(Ok(string)) if string.contains('\0') => return Err("it has the escape \\u0000"),
                    Some(Ok(_)) => strings.byte_offset(),
                    _ => return Err("it has half of a surrogate pair"),
                }
            }
            b'[' | b'{' if depth == MAX_DEPTH => return Err("it is nested more than 1000 deep"),
            bracket @ (b'[' | b'{' | b']' | b'}') => {
                depth = if matches!(bracket, b'[' | b'{') { depth + 1 } else { depth - 1 };
                1
            }
            _ => {
                let length = rest.find(|c: char| !c.is_ascii_digit() && !"+-.eE".contains(c)).unwrap_or(rest.len());
                decimal::canonical(&rest[..length]).ok_or("a number in it is out of range")?;
                length
            }
        };
        rest = &rest[length..];
    }
    Ok(())
}
