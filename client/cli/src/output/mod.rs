//! Results on standard output: an aligned table, CSV, JSON or a plot.

pub mod arrow;
pub mod bars;
mod csv;
pub mod line_protocol;
pub mod plot;
mod table;
pub mod text;

use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};

use crate::error::{Error, Result};
use crate::terminal::{counted, is_obeyed, note};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Aligned columns
    Table,
    /// CSV with a header; NULL is an empty cell and empty text is ""
    Csv,
    /// An array of objects
    Json,
    /// JSON Lines: one object on each line
    Jsonl,
}

impl Format {
    fn is_json(self) -> bool {
        matches!(self, Self::Json | Self::Jsonl)
    }
}

/// How a cell's text is to be understood.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sort {
    Null,
    Number,
    Boolean,
    Time,
    Text,
    /// Text that nobody would read as anything else: a tag or a column's name.
    Name,
    Json,
}

/// A row of results as text. One is used again and again.
#[derive(Debug, Clone, Default)]
pub struct Line {
    text: String,
    ends: Vec<(Sort, usize)>,
}

impl Line {
    pub fn push(&mut self, sort: Sort, text: &str) {
        self.push_with(sort, |line| line.push_str(text));
    }

    pub fn push_optional(&mut self, text: Option<&str>) {
        self.push(if text.is_some() { Sort::Text } else { Sort::Null }, text.unwrap_or_default());
    }

    /// An array in JSON, and otherwise the names with commas between them.
    pub fn push_names(&mut self, names: &[impl AsRef<str>], format: Format) {
        let names: Vec<_> = names.iter().map(AsRef::as_ref).collect();
        if format.is_json() {
            self.push(Sort::Json, &serde_json::Value::from(names).to_string());
        } else {
            self.push(Sort::Text, &names.join(","));
        }
    }

    fn push_with(&mut self, sort: Sort, write: impl FnOnce(&mut String)) {
        write(&mut self.text);
        self.ends.push((sort, self.text.len()));
    }

    fn cells(&self) -> impl Iterator<Item = (Sort, &str)> {
        self.ends.iter().scan(0, |start, &(sort, end)| Some((sort, &self.text[std::mem::replace(start, end)..end])))
    }
}

/// Writes rows as they come. Only a table is held back, since its widths depend on all rows.
pub struct Printer<W: Write = BufWriter<StdoutLock<'static>>> {
    out: W,
    format: Format,
    names: Vec<String>,
    csv: csv::Writer,
    held: Vec<Line>,
    rows: u64,
}

impl Printer {
    /// With `exact`, CSV has text byte for byte, even where a spreadsheet or terminal would run it.
    pub fn new(format: Format, names: Vec<String>, exact: bool) -> Self {
        let names = if format.is_json() { distinct(names) } else { names };
        let csv = csv::Writer { guard: !exact, escape: !exact && io::stdout().is_terminal(), guarded: 0 };
        Self {
            out: BufWriter::with_capacity(1 << 16, io::stdout().lock()),
            format,
            names,
            csv,
            held: Vec::new(),
            rows: 0,
        }
    }
}

/// Of two members with one name, readers of JSON keep only one.
pub fn distinct(mut names: Vec<String>) -> Vec<String> {
    for at in 0..names.len() {
        if names[..at].contains(&names[at]) {
            names[at] = crate::names::unused(&names[at], |name| names.iter().any(|taken| taken == name));
        }
    }
    names
}

impl<W: Write> Printer<W> {
    /// Prints `line` and empties it.
    pub fn row(&mut self, line: &mut Line) -> Result<()> {
        self.write(line).map_err(Error::output)?;
        self.rows += 1;
        line.text.clear();
        line.ends.clear();
        Ok(())
    }

    fn write(&mut self, line: &Line) -> io::Result<()> {
        if self.rows == 0 {
            self.start()?;
        }
        match self.format {
            Format::Table => {
                self.held.push(line.clone());
                Ok(())
            }
            Format::Csv => self.csv.write(&mut self.out, line.cells()),
            Format::Json => {
                self.out.write_all(if self.rows == 0 { b"\n  " } else { b",\n  " })?;
                object(&mut self.out, &self.names, line)
            }
            Format::Jsonl => object(&mut self.out, &self.names, line).and_then(|()| writeln!(self.out)),
        }
    }

    /// Runs with the first row, so that a command that fails before it prints nothing.
    fn start(&mut self) -> io::Result<()> {
        match self.format {
            Format::Csv => self.csv.write(&mut self.out, self.names.iter().map(|name| (Sort::Name, &**name))),
            Format::Json => self.out.write_all(b"["),
            Format::Table | Format::Jsonl => Ok(()),
        }
    }

    pub fn finish(mut self) -> Result<()> {
        self.end().map_err(Error::output)?;
        if self.csv.guarded > 0 {
            let cells = counted(self.csv.guarded, "cell");
            note(format!(
                "put an apostrophe in front of {cells} that a spreadsheet would run as a formula; \
                 import takes it off again, and --exact leaves it out"
            ));
        }
        Ok(())
    }

    fn end(&mut self) -> io::Result<()> {
        if self.rows == 0 {
            self.start()?;
        }
        match self.format {
            Format::Table => table::write(&mut self.out, &self.names, &self.held)?,
            Format::Json => self.out.write_all(if self.rows == 0 { b"]\n" } else { b"\n]\n" })?,
            Format::Csv | Format::Jsonl => {}
        }
        self.out.flush()
    }
}

/// Escapes the characters that JSON allows in a string, and that a terminal would obey.
fn write_json(out: &mut impl Write, mut json: &str) -> io::Result<()> {
    while let Some((at, c)) = json.char_indices().find(|&(_, c)| is_obeyed(c)) {
        write!(out, "{}\\u{:04x}", &json[..at], u32::from(c))?;
        json = &json[at + c.len_utf8()..];
    }
    out.write_all(json.as_bytes())
}

fn object(out: &mut impl Write, names: &[String], line: &Line) -> io::Result<()> {
    for (index, (name, (sort, text))) in names.iter().zip(line.cells()).enumerate() {
        out.write_all(if index == 0 { b"{" } else { b"," })?;
        write_json(out, &serde_json::to_string(name)?)?;
        out.write_all(b":")?;
        match sort {
            Sort::Null => out.write_all(b"null")?,
            // JSON has no NaN or infinity. PostgreSQL makes them strings too.
            Sort::Number if text.ends_with(|c: char| c.is_ascii_digit()) => out.write_all(text.as_bytes())?,
            Sort::Boolean => out.write_all(text.as_bytes())?,
            // In valid JSON, a tab or a line end can only be white space.
            Sort::Json => write_json(out, &text.replace(['\t', '\n', '\r'], " "))?,
            Sort::Number | Sort::Time | Sort::Text | Sort::Name => write_json(out, &serde_json::to_string(text)?)?,
        }
    }
    out.write_all(b"}")
}

/// Prints a line of results that is not part of a table.
pub fn print(line: impl std::fmt::Display) -> Result<()> {
    writeln!(io::stdout().lock(), "{line}").map_err(Error::output)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed(format: Format) -> String {
        let (mut out, csv) = (Vec::new(), csv::Writer { guard: true, escape: false, guarded: 0 });
        let names = vec!["名前".into(), "n".into()];
        let mut printer = Printer { out: &mut out, format, names, csv, held: Vec::new(), rows: 0 };
        for (text, sort, number) in
            [("=a,\"b\"", Sort::Number, "1.5"), ("", Sort::Null, ""), ("\x1b", Sort::Number, "NaN")]
        {
            let mut line = Line::default();
            line.push(Sort::Text, text);
            line.push(sort, number);
            printer.row(&mut line).unwrap();
        }
        printer.finish().unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn csv_keeps_null_apart_from_empty_text() {
        assert_eq!(printed(Format::Csv), "名前,n\n\"'=a,\"\"b\"\"\",1.5\n\"\",\n\"\x1b\",NaN\n");
    }

    #[test]
    fn json_is_valid() {
        let expected =
            serde_json::json!([{"名前": "=a,\"b\"", "n": 1.5}, {"名前": "", "n": null}, {"名前": "\x1b", "n": "NaN"}]);
        assert_eq!(serde_json::from_str::<serde_json::Value>(&printed(Format::Json)).unwrap(), expected);
    }

    #[test]
    fn no_two_members_of_an_object_have_one_name() {
        let printer = Printer::new(Format::Jsonl, ["sum", "sum", "sum_2", "sum"].map(String::from).into(), false);
        assert_eq!(printer.names, ["sum", "sum_3", "sum_2", "sum_4"]);
    }

    #[test]
    fn a_table_aligns_wide_characters_and_shows_controls() {
        assert_eq!(printed(Format::Table), "名前      n\n------  ---\n=a,\"b\"  1.5\n\n\\u{1b}  NaN\n");
    }
}
