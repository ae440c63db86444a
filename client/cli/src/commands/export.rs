//! `timecrypt export`

use timecrypt::{Column, Kind, Order, Role};

use crate::allowance::Allowance;
use crate::calendar::Calendar;
use crate::context::{Context, time_name};
use crate::error::{Error, Result};
use crate::output::{Format, Line, Printer};
use crate::selection::Age;
use crate::selection::{Rows, pick};
use crate::terminal::{note, shell_word};

#[derive(clap::Args)]
pub struct Export {
    /// The table
    table: String,
    /// The fields to print after the time and the tags [default: all that this identity can read]
    #[arg(long = "field", value_name = "FIELD", num_args = 1..)]
    fields: Vec<String>,
    #[command(flatten)]
    rows: Rows,
    #[command(flatten)]
    age: Age,
    /// How to print the rows
    #[arg(long, default_value = "csv")]
    format: Format,
    /// Print text byte for byte, even if a spreadsheet would run it as a formula
    #[arg(long)]
    exact: bool,
}

impl Export {
    pub fn run(self, context: &Context) -> Result<()> {
        let table = context.client()?.table(&self.table)?;
        let allowance = Allowance::of(&table)?;
        let fields = if self.fields.is_empty() {
            allowance.fields_with_points(&table)
        } else {
            pick(&table, Role::Field, &self.fields)?
        };
        let wanted: Vec<_> = fields.iter().map(|field| &*field.name).collect();
        let tags = allowance.tags_with_points(&table, &fields);
        let selection = self.age.limit(self.rows.selection(&table)?).showing(tags.iter().map(|tag| &tag.name));
        let mut scan = table.scan(&selection, &wanted, Order::Ascending)?;
        scan.notes().iter().for_each(|text| note(text.to_string()));

        let names = [time_name(&table)].into_iter().chain(tags.iter().chain(&fields).map(|column| column.name.clone()));
        let (mut printer, mut line) = (Printer::new(self.format, names.collect(), self.exact), Line::default());
        let zone = self.rows.times.timezone.as_ref();
        while let Some(row) = scan.next_row().map_err(|error| Error::from(error).detail("The output is incomplete."))? {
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
