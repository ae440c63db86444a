//! A file's syntax, its column names and where its rows are.

use encoding_rs::Encoding;
use indicatif::ProgressBar;

use super::header::{Grid, Sampled, uncommented};
use super::rows::{Rows, Step, Syntax, is_comment};
use super::source::Source;
use super::{flux, line_protocol};
use crate::error::{Error, Result};
use crate::formula;
use crate::input::options::ReadOptions;
use crate::terminal::{counted, quoted, shell_word};

/// How much of a file is looked at to find its layout and its time column.
pub const SAMPLE_ROWS: usize = 1000;
const SAMPLE_BYTES: usize = 2 << 20;

#[derive(Debug, Clone)]
pub struct Layout {
    pub encoding: &'static Encoding,
    pub syntax: Syntax,
    /// The header's cells, some of which may be empty or the same. Only plain delimited text has any.
    pub names: Vec<String>,
    /// The column that seems to hold the times.
    pub time: Option<usize>,
    /// The header as it was written.
    pub header: Option<String>,
    pub data_line: u64,
    pub notes: Vec<String>,
}

impl Layout {
    pub fn detect(source: &Source, options: &ReadOptions) -> Result<Self> {
        let head = source.head(1 << 16)?;
        let encoding = super::encoding::choose(&head, options.encoding)?;
        let sample = |separator| -> Result<Grid> {
            let mut rows = Rows::new(source.read(&ProgressBar::hidden())?, encoding, Syntax::Delimited(separator));
            let (mut sampled, mut bytes) = (Vec::new(), 0);
            let first = options.header_line.unwrap_or(0);
            while sampled.len() < SAMPLE_ROWS
                && (bytes < SAMPLE_BYTES || sampled.len() < 3)
                && rows.advance()? == Step::Row
            {
                let row = rows.row();
                if row.line == first || row.line >= first.max(options.header_line.and(options.data_line).unwrap_or(0)) {
                    bytes += row.raw.len();
                    sampled.push(Sampled::new(&row));
                }
            }
            Ok(Grid::new(sampled))
        };
        let data_line = options.data_line.unwrap_or(1);
        let mut layout = Self {
            encoding,
            syntax: Syntax::JsonLines,
            names: Vec::new(),
            time: None,
            header: None,
            data_line,
            notes: Vec::new(),
        };

        let head = encoding.decode(&head).0;
        if head.lines().next().is_some_and(|line| line.contains('\0')) {
            return Err(Error::failed(format!(
                "the input is not {} text: its first line has NUL characters",
                encoding.name()
            ))
            .hint("If it is UTF-16 without a byte-order mark, add --encoding utf-16le or utf-16be."));
        }
        let keyed = || json_syntax(&head).or_else(|| line_protocol::begins(&head).then_some(Syntax::LineProtocol));
        if let Some(syntax) = options.separator.is_none().then(keyed).flatten() {
            return Ok(Self { syntax, ..layout });
        }
        let told = head.lines().next().and_then(|line| match line.trim_matches(['"', '\r']).as_bytes() {
            [b's', b'e', b'p', b'=', separator] => Some(*separator),
            _ => None,
        });
        let (separator, grid) = match options.separator.or(told) {
            Some(separator) => (separator, sample(separator)?),
            None => {
                let mut best = (b',', sample(b',')?);
                for separator in [b';', b'\t', b'|', b' '] {
                    // Spaces are inside too many values to compete with a real separator.
                    if (separator != b' ' || best.1.width < 2)
                        && let Ok(grid) = sample(separator)
                        && grid.merit() > best.1.merit()
                    {
                        best = (separator, grid);
                    }
                }
                best
            }
        };
        let is_flux = grid.above_data().any(|row| flux::is_heading(row.cells.iter().map(String::as_str)));
        if options.header_line.is_none() && options.columns.is_empty() && is_flux {
            layout.notes.push(format!("left out the columns of the query: {}", flux::OF_THE_QUERY.join(", ")));
            return Ok(Self { syntax: Syntax::Flux(separator), ..layout });
        }
        let grid = if options.header_line.is_none() { grid.first_table() } else { grid };
        (layout.syntax, layout.time) = (Syntax::Delimited(separator), grid.time_column());
        layout.name_columns(&grid, options)?;
        Ok(layout)
    }

    fn name_columns(&mut self, grid: &Grid, options: &ReadOptions) -> Result<()> {
        let first = grid.rows.first().ok_or_else(|| match options.header_line {
            Some(line) => Error::failed(format!("the input ends before line {line}")),
            None => Error::failed("the input is empty"),
        })?;
        let header = match options.header_line {
            Some(line) if first.line == line => Some(first),
            Some(line) => return Err(Error::failed(format!("line {line} is empty, so it is not the header"))),
            None => grid.header()?,
        };
        self.names.clone_from(&options.columns);
        let Some(header) = header else {
            let missing = Error::failed("found no header that names the columns")
                .detail(format!("Line {} is {}.", first.line, quoted(&first.raw)))
                .hint("Name the columns with --columns time,a,b, or point to the header with --header-line.");
            return if self.names.is_empty() { Err(missing) } else { Ok(()) };
        };
        if let Some(row) = grid.data_above(header.line) {
            return Err(Error::failed(format!(
                "line {} looks like a row, and is above the header on line {}",
                row.line, header.line
            ))
            .hint("Give all tables the same name for the time, or leave the lines above out with --header-line."));
        }
        self.header = Some(header.raw.clone());
        self.data_line = options.data_line.unwrap_or(0).max(header.line + 1);
        if first.line < header.line {
            let above = counted(header.line - 1, "line");
            self.notes.push(format!("the header is on line {}; left out the {above} above it", header.line));
        }
        if !self.names.is_empty() {
            self.notes.push(format!("--columns replaces the names on line {}", header.line));
            return Ok(());
        }

        let name = |cell: &String| {
            formula::unguarded(cell).filter(|_| !options.exact).as_ref().unwrap_or(cell).trim().to_owned()
        };
        self.names = header.cells.iter().map(name).collect();
        self.names.iter_mut().take(1).for_each(|first| *first = uncommented(first).into());
        if self.names.len() + 1 == grid.width
            && let Some(column) = grid.unnamed_column(header)
        {
            self.notes
                .push(format!("the header is one name short; column {} is taken to be the unnamed one", column + 1));
            self.names.insert(column, String::new());
        } else if self.names.len() < grid.width {
            let names = counted(self.names.len() as u64, "name");
            let error = Error::failed(format!(
                "the header on line {} has {names}, but the rows have {} cells",
                header.line, grid.width
            ));
            let split = self.syntax == Syntax::Delimited(b',') && grid.may_split_decimals();
            let error =
                if split { error.detail("If 12,5 is one number, the file needs quotes or semicolons.") } else { error };
            let unnamed = (self.names.len()..grid.width).map(|column| format!("column{}", column + 1));
            let flag = shell_word(&self.names.iter().cloned().chain(unnamed).collect::<Vec<_>>().join(","));
            return Err(error.hint(format!("Name every column. If the last are the unnamed ones: --columns {flag}")));
        }
        Ok(())
    }

    pub fn describe(&self) -> String {
        let syntax = match self.syntax {
            Syntax::JsonLines => "JSON Lines".into(),
            Syntax::JsonObjects => "JSON".into(),
            Syntax::LineProtocol => "InfluxDB's line protocol".into(),
            Syntax::Flux(_) => "InfluxDB's annotated CSV".into(),
            Syntax::Delimited(b',') => "comma-separated".into(),
            Syntax::Delimited(b';') => "semicolon-separated".into(),
            Syntax::Delimited(b'\t') => "tab-separated".into(),
            Syntax::Delimited(b' ') => "space-separated".into(),
            Syntax::Delimited(other) => format!("separated by {}", char::from(other)),
        };
        format!("{syntax}, {}", self.encoding.name())
    }
}

fn json_syntax(head: &str) -> Option<Syntax> {
    let preamble = |line: &&str| line.is_empty() || is_comment(line);
    let mut lines = head.split(['\n', '\r']).map(str::trim).skip_while(preamble);
    let (first, second) = (lines.next().unwrap_or(""), lines.find(|line| !line.is_empty()).unwrap_or(""));
    let opens = |bracket, inner: &[char]| {
        first
            .strip_prefix(bracket)
            .is_some_and(|rest| if rest.is_empty() { second } else { rest.trim_start() }.starts_with(inner))
    };
    if opens('[', &['{', '[', ']']) || first == "{" {
        Some(Syntax::JsonObjects)
    } else {
        opens('{', &['"', '}', '\'']).then_some(Syntax::JsonLines)
    }
}
