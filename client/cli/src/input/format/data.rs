//! A pass over a file's rows of data, through all of its tables.

use std::io::Read;

use super::flux::Flux;
use super::header::uncommented;
use super::keys::{Keys, TIME};
use super::layout::Layout;
use super::rows::{Row, Rows, Span, Step, Syntax};
use crate::error::{Error, Result};
use crate::input::value::time::count;
use crate::terminal::{counted, quoted};

pub struct Data {
    rows: Rows,
    layout: Layout,
    flux: Flux,
    /// For a table with another header than the first: the column of each of its cells.
    places: Option<Vec<usize>>,
    /// The present table's number of columns, its width up to the last that has a name, and where its times are.
    width: usize,
    needed: usize,
    time: Option<usize>,
    follows_header: bool,
    has_short_rows: bool,
    /// How often the first header came again, as it does in files that were joined, and how often another came.
    pub repeated_headers: u64,
    pub other_headers: u64,
}

impl Data {
    pub fn new(layout: &Layout, input: Box<dyn Read>) -> Self {
        let mut rows = Rows::new(input, layout.encoding, layout.syntax);
        rows.keys = if layout.syntax.is_influx() { Keys::new(&[TIME.into()]) } else { Keys::new(&layout.names) };
        let mut data = Self {
            rows,
            layout: layout.clone(),
            flux: Flux::default(),
            places: None,
            width: 0,
            needed: 0,
            time: None,
            follows_header: true,
            has_short_rows: false,
            repeated_headers: 0,
            other_headers: 0,
        };
        data.start_first_table();
        data
    }

    fn start_first_table(&mut self) {
        let Layout { names, header, time, .. } = &self.layout;
        self.needed = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        (self.places, self.width, self.time) = (None, names.len(), *time);
        self.rows.header = header.clone().unwrap_or_default();
    }

    pub fn advance(&mut self) -> Result<Step> {
        loop {
            let step = self.rows.advance()?;
            let is_data = step != Step::Row
                || match self.layout.syntax {
                    _ if self.rows.row().line < self.layout.data_line => false,
                    Syntax::Delimited(separator) => self.take_delimited(separator),
                    Syntax::Flux(_) => self.flux.take(&mut self.rows),
                    Syntax::JsonLines | Syntax::JsonObjects | Syntax::LineProtocol => true,
                };
            if is_data {
                return Ok(step);
            }
        }
    }

    /// False for a header.
    #[inline]
    fn take_delimited(&mut self, separator: u8) -> bool {
        let row = self.rows.row();
        let time = self.time.map_or("", |column| row.cell(column).text);
        if time.starts_with(|c: char| c.is_ascii_digit()) {
            self.follows_header = false;
        } else {
            self.follows_header &= self.time.is_some() && !time.contains(|c: char| c.is_ascii_digit());
            if self.take_header() {
                self.follows_header = true;
                return false;
            }
        }
        let row = self.rows.row();
        let (width, is_short) = (row.width(), row.width() < self.needed);
        // Runs of spaces do not show which cell is missing, and a lone cell or a last row may have been cut off.
        let may_be_short = || separator != b' ' && width > 1 && (self.has_short_rows || self.rows.has_line_end());
        let is_misfit = is_short && !may_be_short() || width > self.width && row.used_width() > self.width;
        let (raw, cells, _) = self.rows.parts();
        (cells.is_short, cells.follows_header) = (is_short, self.follows_header);
        self.has_short_rows |= is_short && !self.follows_header;
        if is_misfit && cells.fault.is_none() {
            let (found, wanted) = (counted(width as u64, "cell"), self.width);
            cells.fault =
                Some(Error::failed(format!("{} has {found}, but the file has {wanted} columns", quoted(raw))));
        }
        if let Some(places) = &self.places {
            let mut spans = vec![Span::default(); places.iter().max().map_or(0, |last| last + 1)];
            places.iter().zip(cells.spans.drain(..)).for_each(|(&column, span)| spans[column] = span);
            cells.spans = spans;
        }
        true
    }

    /// A later table's header has no number, and the same name for the time as the first.
    fn take_header(&mut self) -> bool {
        let row = self.rows.row();
        if self.layout.header.as_deref() == Some(row.raw.strip_prefix('\u{feff}').unwrap_or(row.raw)) {
            self.repeated_headers += 1;
            self.start_first_table();
            return true;
        }
        let Some(time_name) = self.layout.time.and_then(|column| self.layout.names.get(column)) else { return false };
        let Some(time) = row.cells().position(|cell| !cell.text.is_empty() && uncommented(cell.text) == time_name)
        else {
            return false;
        };
        let names: Vec<_> =
            row.cells().take(row.used_width()).map(|cell| uncommented(cell.text).trim().to_owned()).collect();
        let is_name = |name: &&String| !name.is_empty() && count(name).is_none();
        if names.len() < 2 || names.iter().filter(is_name).collect::<foldhash::HashSet<_>>().len() < names.len() {
            return false;
        }
        self.rows.header = row.raw.to_owned();
        self.places = Some(names.iter().map(|name| self.rows.keys.column(name, usize::MAX)).collect());
        (self.width, self.needed, self.time) = (names.len(), names.len(), Some(time));
        self.other_headers += 1;
        true
    }

    #[inline]
    pub fn row(&self) -> Row<'_> {
        self.rows.row()
    }

    /// The columns' names as the file has them. They grow during the pass.
    pub fn names(&self) -> &[String] {
        self.rows.keys.names()
    }
}
