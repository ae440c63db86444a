//! Reads rows of cells from text in any syntax, with no allocation per row.

use std::io::{ErrorKind, Read};
use std::ops::Range;

use encoding_rs::Encoding;

use timecrypt::Kind;

use super::encoding::{DAMAGE, Text};
use super::keys::Keys;
use super::source::read_error;
use super::{delimited, json, line_protocol};
use crate::error::{Error, Result};
use crate::terminal::quoted;

/// The most bytes in a row, and so in a cell.
pub const MAX_ROW: usize = 16 << 20;
/// The most columns in a file, skipped ones included.
pub const MAX_COLUMNS: usize = 16_384;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Delimited(u8),
    /// InfluxDB's annotated CSV.
    Flux(u8),
    JsonLines,
    /// Objects that may take several lines each or share one, in an array or not.
    JsonObjects,
    LineProtocol,
}

impl Syntax {
    /// Whether it is one of InfluxDB's, where the fields of one point may come in several rows.
    pub fn is_influx(self) -> bool {
        matches!(self, Self::Flux(_) | Self::LineProtocol)
    }
}

/// How a cell was written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Form {
    #[default]
    Bare,
    Quoted,
    JsonString,
    /// A JSON number, `true` or `false`.
    JsonScalar,
    /// A JSON object or array.
    JsonNested,
    /// The file states its kind.
    Typed(Kind),
    /// The file states that it is a tag.
    Tag,
    /// The name of a point's measurement, in InfluxDB's formats.
    Measurement,
}

impl Form {
    /// Whether a program wrote it, so that its decimal mark is a point.
    #[inline]
    pub fn is_by_program(self) -> bool {
        matches!(self, Self::JsonScalar | Self::Typed(_))
    }
}

/// A cell without its quotes and the spaces around it. The default, bare and empty, is no value.
#[derive(Debug, Clone, Copy, Default)]
pub struct Cell<'a> {
    pub text: &'a str,
    pub form: Form,
}

/// Where a cell's text is: in the row as written, or else in [`Cells::unescaped`].
#[derive(Debug, Clone, Default)]
pub struct Span {
    pub range: Range<usize>,
    pub form: Form,
    pub unescaped: bool,
}

/// What a format's splitter found in one row.
#[derive(Default)]
pub struct Cells {
    pub spans: Vec<Span>,
    pub unescaped: String,
    /// Why the row is malformed, if it is.
    pub fault: Option<Error>,
    /// It ends before its header does.
    pub is_short: bool,
    /// No row with a time has come since its header.
    pub follows_header: bool,
}

impl Cells {
    /// The span of text that is not in the row as written.
    pub fn copy(&mut self, text: &str, form: Form) -> Span {
        let start = self.unescaped.len();
        self.unescaped.push_str(text);
        Span { range: start..self.unescaped.len(), form, unescaped: true }
    }

    /// Makes sure that there is an unused span for the column of `key`.
    pub fn make_room(&mut self, column: usize, key: &str) -> std::result::Result<(), String> {
        if column >= MAX_COLUMNS {
            return Err("too many keys".into());
        }
        if self.spans.len() <= column {
            self.spans.resize(column + 1, Span::default());
        }
        let span = &self.spans[column];
        let is_unused = span.form == Form::Bare && span.range.is_empty();
        if is_unused { Ok(()) } else { Err(format!("the key {} is there twice", quoted(key))) }
    }

    #[inline(always)]
    pub fn text<'a>(&'a self, raw: &'a str, span: &Span) -> &'a str {
        &(if span.unescaped { &self.unescaped } else { raw })[span.range.clone()]
    }
}

pub struct Row<'a> {
    /// The line on which the row starts, from 1.
    pub line: u64,
    /// Its place among the rows, from 1.
    pub number: u64,
    /// The row as written, without its line end.
    pub raw: &'a str,
    /// The lines that name its columns, as written.
    pub header: &'a str,
    cells: &'a Cells,
    syntax: Syntax,
}

impl<'a> Row<'a> {
    pub fn width(&self) -> usize {
        self.cells.spans.len()
    }

    /// The width without the empty cells at the end.
    #[inline]
    pub fn used_width(&self) -> usize {
        self.cells.spans.iter().rposition(|span| !span.range.is_empty()).map_or(0, |last| last + 1)
    }

    #[inline(always)]
    pub fn cell(&self, column: usize) -> Cell<'a> {
        let cell = |span: &Span| Cell { text: self.cells.text(self.raw, span), form: span.form };
        self.cells.spans.get(column).map_or_else(Cell::default, cell)
    }

    pub fn cells(&self) -> impl Iterator<Item = Cell<'a>> {
        (0..self.width()).map(|column| self.cell(column))
    }

    pub fn fault(&self) -> Option<&'a Error> {
        self.cells.fault.as_ref()
    }

    pub fn is_short(&self) -> bool {
        self.cells.is_short
    }

    pub fn follows_header(&self) -> bool {
        self.cells.follows_header
    }

    /// Where it is, for a message.
    pub fn place(&self) -> String {
        let object = (self.syntax == Syntax::JsonObjects).then(|| format!(", object {}", self.number));
        format!("line {}{}", self.line, object.unwrap_or_default())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Row,
    /// A live feed has no whole row to give at the moment.
    Idle,
    End,
}

pub struct Rows {
    text: Text,
    syntax: Syntax,
    /// The columns, which grow as rows bring new names.
    pub keys: Keys,
    pub header: String,
    /// Whether a row of empty cells counts, as it does for COPY.
    pub keeps_empty: bool,
    cells: Cells,
    /// The bytes of the current row, and of it with its line end.
    length: usize,
    taken: usize,
    line: u64,
    next_line: u64,
    /// The last row ended in CR, so a LF that comes next belongs to it.
    after_cr: bool,
    number: u64,
    /// An array of JSON has begun, and not ended.
    in_array: bool,
}

impl Rows {
    pub fn new(input: Box<dyn Read>, encoding: &'static Encoding, syntax: Syntax) -> Self {
        Self {
            text: Text::new(input, encoding),
            syntax,
            keys: Keys::default(),
            header: String::new(),
            keeps_empty: false,
            cells: Cells::default(),
            length: 0,
            taken: 0,
            line: 0,
            next_line: 1,
            after_cr: false,
            number: 0,
            in_array: false,
        }
    }

    /// Moves to the next row that is not empty, or to any with `keeps_empty`.
    pub fn advance(&mut self) -> Result<Step> {
        loop {
            self.text.take(std::mem::take(&mut self.taken));
            if self.after_cr && !self.text.rest().is_empty() {
                self.after_cr = false;
                self.text.take(usize::from(self.text.rest().starts_with('\n')));
            }
            if self.syntax == Syntax::JsonObjects {
                self.skip_to_object();
            }
            if self.text.ended && self.text.rest().is_empty() {
                let cut = || Error::failed(format!("line {}: the input ends within its array", self.next_line));
                return if self.in_array { Err(cut()) } else { Ok(Step::End) };
            }
            if self.split()? {
                if self.keeps_empty || self.cells.fault.is_some() || self.row().used_width() > 0 {
                    return Ok(Step::Row);
                }
                continue;
            }
            match self.text.fill() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Step::Idle),
                other => other.map_err(read_error)?,
            }
        }
    }

    #[inline]
    pub fn row(&self) -> Row<'_> {
        let Self { line, number, syntax, .. } = *self;
        Row { line, number, raw: &self.text.rest()[..self.length], header: &self.header, cells: &self.cells, syntax }
    }

    /// The row as written, its cells and the columns, to put the cells in their places.
    #[inline]
    pub fn parts(&mut self) -> (&str, &mut Cells, &mut Keys) {
        (&self.text.rest()[..self.length], &mut self.cells, &mut self.keys)
    }

    pub fn has_line_end(&self) -> bool {
        self.taken > self.length
    }

    fn skip_to_object(&mut self) {
        while let Some(next) = self.text.rest().chars().next() {
            match next {
                '[' if !self.in_array => self.in_array = true,
                ']' if self.in_array => self.in_array = false,
                '\n' => self.next_line += 1,
                _ if next.is_whitespace() || matches!(next, ',' | '\u{feff}') => {}
                _ => return,
            }
            self.text.take(next.len_utf8());
        }
    }

    /// Splits off a row, if the text holds a whole one.
    fn split(&mut self) -> Result<bool> {
        let (rest, ended, cells) = (self.text.rest(), self.text.ended, &mut self.cells);
        cells.spans.clear();
        cells.unescaped.clear();
        cells.fault = None;
        let lines = |end: usize| (end, 1 + memchr::memchr_iter(b'\n', &rest.as_bytes()[..end]).count() as u64);
        let found = match self.syntax {
            Syntax::Delimited(separator) | Syntax::Flux(separator) => delimited::split(rest, ended, separator, cells),
            Syntax::JsonLines => line_end(rest, ended).map(|end| (end, 1)),
            Syntax::JsonObjects => json::value_end(rest, ended).map(lines),
            Syntax::LineProtocol => line_protocol::line_end(rest, ended).map(lines),
        };
        match (self.syntax, found) {
            (Syntax::JsonLines | Syntax::JsonObjects, Some((end, _))) => {
                json::split(&rest[..end], &mut self.keys, cells)
            }
            (Syntax::LineProtocol, Some((end, _))) => line_protocol::split(&rest[..end], &mut self.keys, cells),
            _ => {}
        }
        let too = |what| Err(Error::failed(format!("line {}: {what}", self.next_line)));
        if found.map_or(rest.len(), |(length, _)| length) > MAX_ROW {
            return too(format!("the row is longer than the limit of {} MiB", MAX_ROW >> 20));
        }
        if cells.spans.len() > MAX_COLUMNS {
            return too(format!("there are more columns than the limit of {MAX_COLUMNS}"));
        }
        let Some((length, lines)) = found else { return Ok(false) };
        if self.text.damaged && rest[..length].contains(DAMAGE) {
            cells.fault = Some(
                Error::failed("the row has bytes that are not valid in the file's encoding")
                    .hint("Name the encoding with --encoding. Excel on Windows saves Western text as windows-1252."),
            );
        }
        // An object need not end its line.
        let ends_line = self.syntax != Syntax::JsonObjects;
        self.after_cr = ends_line && rest[length..].starts_with('\r');
        (self.length, self.taken) = (length, rest.len().min(length + usize::from(ends_line)));
        (self.line, self.next_line) = (self.next_line, self.next_line + lines - u64::from(!ends_line));
        self.number += 1;
        Ok(true)
    }
}

/// Whether a line is a comment, or the fence of a block in Markdown.
pub fn is_comment(line: &str) -> bool {
    ["#", "//", "```"].iter().any(|start| line.trim_start_matches([' ', '\t']).starts_with(start))
}

/// The length of the first line, or `None` if more of it may come.
pub fn line_end(text: &str, ended: bool) -> Option<usize> {
    memchr::memchr2(b'\n', b'\r', text.as_bytes()).or(ended.then_some(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Hands out a byte at a time, so that every row, line end and character is cut everywhere.
    struct Trickle(&'static [u8]);

    impl Read for Trickle {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            self.0.read(&mut buffer[..1])
        }
    }

    fn read(text: &'static str, syntax: Syntax) -> Vec<String> {
        let [whole, trickled] =
            [Box::new(text.as_bytes()) as Box<dyn Read>, Box::new(Trickle(text.as_bytes()))].map(|input| {
                let (mut rows, mut seen) = (Rows::new(input, encoding_rs::UTF_8, syntax), Vec::new());
                while rows.advance().unwrap() == Step::Row {
                    let row = rows.row();
                    let cells: Vec<_> = row.cells().map(|cell| cell.text).collect();
                    seen.push(format!("{}:{}", row.line, row.fault().map_or(cells.join("|"), |_| "bad".into())));
                }
                seen
            });
        assert_eq!(whole, trickled);
        whole
    }

    #[test]
    fn lines_are_counted_through_every_kind_of_line_end() {
        let text = "\u{feff}a,é\r\n\r\n , \n\"x\r\ny\",2\rlast,3";
        assert_eq!(read(text, Syntax::Delimited(b',')), ["1:a|é", "4:x\r\ny|2", "6:last|3"]);
    }

    #[test]
    fn quotes_keep_separators_and_spaces() {
        let text = "a , \" b, \"\"c\"\" \" ,5\" disk,\"\"\n";
        assert_eq!(read(text, Syntax::Delimited(b',')), ["1:a| b, \"c\" |5\" disk|"]);
        assert_eq!(read("a\t\t\"b\"\t\n", Syntax::Delimited(b'\t')), ["1:a||b|"]);
        assert_eq!(read("  a   \"b c\" d \n", Syntax::Delimited(b' ')), ["1:a|b c|d"]);
    }

    #[test]
    fn a_stray_quote_spoils_only_its_own_line() {
        let text = "1,\"open\n2,b\n3,\"c\"\n4,\"open\n5,e";
        assert_eq!(read(text, Syntax::Delimited(b',')), ["1:bad", "2:2|b", "3:3|c", "4:bad", "5:5|e"]);
    }

    #[test]
    fn json_keys_keep_their_columns() {
        let text =
            "{\"a\":1.50,\"b\":\"x\\ny\"}\n \n{\"c\":[1, 2],\"b\":null,\"\\u0061\":true}\n{\"a\":1,\"a\":2}\n[1]";
        assert_eq!(read(text, Syntax::JsonLines), ["1:1.50|x\ny", "3:true||[1, 2]", "4:bad", "5:bad"]);
    }

    #[test]
    fn objects_of_an_array_may_share_lines_or_take_several() {
        let text = "[{\"a\":\"}\\\"]\"},{\"a\":[{}]},\r\n {\r\n\"b\":2\r\n} , 7,\n{\"a\":1}]\n[{\"a\":3}]";
        assert_eq!(read(text, Syntax::JsonObjects), ["1:}\"]", "1:[{}]", "2:|2", "4:bad", "5:1", "6:3"]);
    }

    #[test]
    fn a_line_of_the_line_protocol_ends_outside_its_strings() {
        let text = "# a b=\"c\r\nm,t=a\\ b s=\"x\ny\",n=2i 7\r\n\nm n=1.5\nm n= 1\n";
        assert_eq!(read(text, Syntax::LineProtocol), ["2:7|m|a b|x\ny|2", "5:|m|||1.5", "6:bad"]);
    }
}
