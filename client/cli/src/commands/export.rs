//! `timecrypt export`

use std::io::{self, BufWriter, IsTerminal, Write};

use arrow_array::RecordBatch;
use arrow_ipc::writer::FileWriter;
use arrow_schema::SchemaRef;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use timecrypt::{Column, Condition, Kind, Order, Role, Scan, ScanRow, Table, Value};

use crate::allowance::Allowance;
use crate::calendar::Calendar;
use crate::context::{Context, time_name};
use crate::error::{Error, Result};
use crate::oblivious::Oblivious;
use crate::output::arrow::Batcher;
use crate::output::{self, Line, Printer, line_protocol};
use crate::selection::Age;
use crate::selection::{Rows, pick};
use crate::terminal::{counted, note, printable, shell_word, warn};

/// A Parquet writer holds a group of rows in memory, up to this size.
const ROW_GROUP_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// CSV with a header; NULL is an empty cell and empty text is ""
    Csv,
    /// Aligned columns
    Table,
    /// An array of objects
    Json,
    /// JSON Lines: one object on each line
    Jsonl,
    /// Parquet, compressed with zstd
    Parquet,
    /// Arrow's file format, also known as Feather
    Arrow,
    /// InfluxDB's line protocol, with times in nanoseconds
    Lp,
}

#[derive(clap::Args)]
pub struct Export {
    /// The table
    table: String,
    /// The fields to print after the time and the tags [default: all that this identity can read]
    #[arg(long = "field", value_name = "FIELD", num_args = 1..)]
    fields: Vec<String>,
    #[command(flatten)]
    rows: Rows,
    /// Only rows that meet a condition on fields, such as 'bpm > 180'
    #[arg(long = "filter", value_name = "CONDITION")]
    condition: Option<String>,
    #[command(flatten)]
    age: Age,
    /// How to print the rows
    #[arg(long, default_value = "csv")]
    format: Format,
    /// Print text byte for byte, even if a spreadsheet would run it as a formula
    #[arg(long)]
    exact: bool,
    #[command(flatten)]
    oblivious: Oblivious,
}

/// `fields`, and then those that only `condition` has.
pub fn with_compared(table: &Table, mut fields: Vec<Column>, condition: Option<&Condition>) -> Vec<Column> {
    let is_missing = |column: &Column| {
        !fields.contains(column) && condition.iter().flat_map(|of| of.fields()).any(|name| name == column.name)
    };
    let more: Vec<_> = table.columns().into_iter().filter(is_missing).collect();
    fields.extend(more);
    fields
}

/// The rows of an export, as they are verified.
struct Exported {
    scan: Scan,
    time: Column,
    tags: Vec<Column>,
    fields: Vec<Column>,
}

fn next_row(scan: &mut Scan) -> Result<Option<ScanRow<'_>>> {
    scan.next_row().map_err(|error| Error::from(error).detail("The output is incomplete."))
}

impl Exported {
    fn columns(&self) -> Vec<Column> {
        [&self.time].into_iter().chain(&self.tags).chain(&self.fields).cloned().collect()
    }
}

/// The rows of an export as Arrow's batches.
pub struct Batches {
    rows: Exported,
    batcher: Batcher,
}

impl Batches {
    pub fn schema(&self) -> SchemaRef {
        self.batcher.schema.clone()
    }

    /// The rows are complete only once this has given `None`.
    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let Exported { scan, tags, fields, .. } = &mut self.rows;
        while let Some(row) = next_row(scan)? {
            let tags = tags.iter().map(|tag| row.stream().tag(&tag.name).borrowed());
            let fields = (0..fields.len()).map(|index| row.field(index));
            if self.batcher.push([Value::Time(row.time())].into_iter().chain(tags).chain(fields)) {
                break;
            }
        }
        self.batcher.take()
    }
}

/// The writers wrap the failures of their output.
fn unwritten(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    let causes = std::iter::successors(Some(&cause as &dyn std::error::Error), |cause| cause.source());
    let kind = causes.filter_map(|cause| cause.downcast_ref()).map(io::Error::kind).last();
    Error::output(io::Error::new(kind.unwrap_or(io::ErrorKind::Other), cause))
}

impl Export {
    pub fn run(self, context: &Context) -> Result<()> {
        match self.format {
            Format::Parquet | Format::Arrow if io::stdout().is_terminal() => {
                Err(Error::usage("that format is not for a terminal").hint("Send the output to a file with `> FILE`."))
            }
            Format::Parquet => write_parquet(self.batches(context)?),
            Format::Arrow => write_arrow(self.batches(context)?),
            Format::Lp => self.print_line_protocol(self.open(context)?),
            Format::Csv => self.print(self.open(context)?, output::Format::Csv),
            Format::Table => self.print(self.open(context)?, output::Format::Table),
            Format::Json => self.print(self.open(context)?, output::Format::Json),
            Format::Jsonl => self.print(self.open(context)?, output::Format::Jsonl),
        }
    }

    fn open(&self, context: &Context) -> Result<Exported> {
        let condition = self.condition.as_deref().map(str::parse::<Condition>).transpose()?;
        let client = self.oblivious.client(context)?;
        let table = client.table(&self.table)?;
        let allowance = Allowance::of(&table)?;
        let fields = if self.fields.is_empty() {
            allowance.fields_with_points(&table)
        } else {
            pick(&table, Role::Field, &self.fields)?
        };
        let read = with_compared(&table, fields.clone(), condition.as_ref());
        let wanted: Vec<_> = read.iter().map(|field| &*field.name).collect();
        let tags = allowance.tags_with_points(&table, &read);
        let selection = self.age.limit(self.rows.selection(&table)?).showing(tags.iter().map(|tag| &tag.name));
        let scan = match &condition {
            Some(condition) => {
                client.snapshot().scan_where(&table, &selection, &wanted, Order::Ascending, condition)?
            }
            None => table.scan(&selection, &wanted, Order::Ascending)?,
        };
        scan.notes().iter().for_each(|text| note(text.to_string()));
        Ok(Exported { scan, time: Column::time(time_name(&table)), tags, fields })
    }

    pub fn batches(&self, context: &Context) -> Result<Batches> {
        let rows = self.open(context)?;
        Ok(Batches { batcher: Batcher::new(&rows.columns(), self.rows.times.timezone.as_ref()), rows })
    }

    fn print(&self, rows: Exported, format: output::Format) -> Result<()> {
        let names = rows.columns().into_iter().map(|column| column.name).collect();
        let (mut printer, mut line) = (Printer::new(format, names, self.exact), Line::default());
        let (Exported { mut scan, tags, fields, .. }, zone) = (rows, self.rows.times.timezone.as_ref());
        while let Some(row) = next_row(&mut scan)? {
            // pandas takes a column for times only if all have the same number of decimals.
            line.push_time(row.time().micros(), zone, Some(6));
            tags.iter().for_each(|tag| line.push_cell(row.stream().tag(&tag.name), tag, zone));
            fields.iter().enumerate().for_each(|(index, field)| line.push_cell(&row.field(index), field, zone));
            printer.row(&mut line)?;
        }
        printer.finish()?;
        let flags = import_flags(&tags, &fields);
        if self.format == Format::Csv && !flags.is_empty() {
            note(format!("to copy this into a new table with the same columns, import it with {}", flags.join(" ")));
        }
        Ok(())
    }

    fn print_line_protocol(&self, Exported { mut scan, tags, fields, .. }: Exported) -> Result<()> {
        let (mut out, mut empty) = (BufWriter::new(io::stdout().lock()), 0);
        let is_shown = !self.exact && io::stdout().is_terminal();
        while let Some(row) = next_row(&mut scan)? {
            let tags = tags.iter().map(|tag| (tag, row.stream().tag(&tag.name).borrowed()));
            let fields = fields.iter().enumerate().map(|(index, field)| (field, row.field(index)));
            let line = line_protocol::line((&self.table, row.time()), tags, fields);
            match line.map_err(|error| error.detail("The output is incomplete."))? {
                Some(line) if is_shown => writeln!(out, "{}", printable(String::from_utf8_lossy(&line).trim_end())),
                Some(line) => out.write_all(&line),
                None => {
                    empty += 1;
                    Ok(())
                }
            }
            .map_err(Error::output)?;
        }
        if empty > 0 {
            warn(format!(
                "left out {} whose fields are all NULL, which line protocol cannot hold",
                counted(empty, "row")
            ));
        }
        out.flush().map_err(Error::output)
    }
}

/// A file that fails half way gets no footer, so no reader takes it for whole.
fn write_parquet(mut batches: Batches) -> Result<()> {
    let properties = WriterProperties::builder().set_compression(Compression::ZSTD(Default::default())).build();
    let mut writer = ArrowWriter::try_new(io::stdout(), batches.schema(), Some(properties)).map_err(unwritten)?;
    while let Some(batch) = batches.next_batch()? {
        writer.write(&batch).map_err(unwritten)?;
        if writer.in_progress_size() > ROW_GROUP_BYTES {
            writer.flush().map_err(unwritten)?;
        }
    }
    writer.close().map(drop).map_err(unwritten)
}

fn write_arrow(mut batches: Batches) -> Result<()> {
    let mut writer = FileWriter::try_new_buffered(io::stdout(), &batches.schema()).map_err(unwritten)?;
    while let Some(batch) = batches.next_batch()? {
        writer.write(&batch).map_err(unwritten)?;
    }
    writer.finish().map_err(unwritten)
}

/// What CSV does not record: the tags, and the kinds that import does not choose by default.
fn import_flags(tags: &[Column], fields: &[Column]) -> Vec<String> {
    let usual = |column: &Column| column.kind == if column.role == Role::Tag { Kind::Text } else { Kind::Float8 };
    // An import makes no columns of dates.
    let kind = |column: &Column| Calendar::of(column).map_or(column.kind, |_| Kind::Text);
    let kind = |column: &Column| format!("--type={}", shell_word(&format!("{}={}", column.name, kind(column))));
    let kinds = tags.iter().chain(fields).filter(|column| !usual(column)).map(kind);
    tags.iter().map(|tag| format!("--tag={}", shell_word(&tag.name))).chain(kinds).collect()
}
