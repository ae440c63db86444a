//! `timecrypt query --sketch`

use timecrypt::{Bounds, Column, Kind, Role, Sketch, Table, Value};

use crate::error::{Error, Result};
use crate::output::{Line, Printer};
use crate::selection::pick;

#[derive(clap::Args)]
#[command(next_help_heading = "Sketches")]
pub struct Sketches {
    /// Ask a field's sketch for one of these, in place of other statistics
    #[arg(long, value_name = "FIELD", requires = "question")]
    #[arg(conflicts_with_all = ["fields", "statistics", "condition", "histogram", "plot"])]
    sketch: Option<String>,
    /// Estimates of quantiles, such as 0.5,0.999, and the bounds of the exact ones
    #[arg(long, value_name = "FRACTION,...", value_delimiter = ',', value_parser = super::histogram::fraction)]
    #[arg(requires = "sketch", group = "question")]
    quantile: Vec<f64>,
    /// The bounds of the number and the sum of the values that are greater than each of these
    #[arg(long, value_name = "VALUE,...", value_delimiter = ',', allow_hyphen_values = true)]
    #[arg(requires = "sketch", group = "question")]
    above: Vec<f64>,
    /// The same for those that are less
    #[arg(long, value_name = "VALUE,...", value_delimiter = ',', allow_hyphen_values = true)]
    #[arg(requires = "sketch", group = "question")]
    below: Vec<f64>,
}

impl Sketches {
    /// The field, if a sketch is asked for.
    pub fn wanted(&self, table: &Table) -> Result<Option<Column>> {
        let mut fields = pick(table, Role::Field, self.sketch.as_slice())?;
        if fields.len() > 1 { Err(Error::usage("--sketch takes one field")) } else { Ok(fields.pop()) }
    }

    /// The columns that follow the time and the tags.
    pub fn names(&self) -> impl Iterator<Item = String> {
        let names: &[_] = match (&self.quantile[..], &self.above[..]) {
            ([], []) => &["below", "count_low", "count_high", "sum_low", "sum_high"],
            ([], _) => &["above", "count_low", "count_high", "sum_low", "sum_high"],
            _ => &["quantile", "estimate", "low", "high"],
        };
        names.iter().copied().map(String::from)
    }

    /// Prints a line for each question, unless `sketch` is NULL. Each begins like `start`.
    pub fn print(&self, sketch: &Value, start: &Line, printer: &mut Printer) -> Result<()> {
        let Value::Text(text) = sketch else { return Ok(()) };
        let sketch: Sketch = text.parse()?;
        let bounded = |threshold: f64, Bounds { count, sum, .. }| {
            let counts = [count.start(), count.end()].map(|&count| Value::Int(count as i64));
            [&[threshold.into()][..], &counts, &[*sum.start(), *sum.end()].map(Value::Float)].concat()
        };
        let quantile =
            |&at: &f64| sketch.quantile(at).map(|of| [at, of.estimate, of.low, of.high].map(Value::Float).to_vec());
        let above = self.above.iter().map(|&threshold| bounded(threshold, sketch.above(threshold)));
        let below = self.below.iter().map(|&threshold| bounded(threshold, sketch.below(threshold)));
        self.quantile.iter().filter_map(quantile).chain(above).chain(below).try_for_each(|values| {
            let mut line = start.clone();
            values.iter().for_each(|value| line.push_value(value, Kind::Float8));
            printer.row(&mut line)
        })
    }
}
