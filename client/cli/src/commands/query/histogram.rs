//! `timecrypt query --histogram`

use jiff::tz::TimeZone;
use timecrypt::{AnswerRow, Bin, Bins, Column, Histogram, Kind, Role, Table, Value};

use super::plots::{check_plots, plot_width, tags_title};
use crate::error::{Error, Result};
use crate::output::{Line, Printer, bars, print};
use crate::selection::pick;
use crate::terminal::{note, printable};

#[derive(clap::Args)]
#[command(next_help_heading = "Histograms")]
pub struct Histograms {
    /// Count a field's values in bins, in place of other statistics
    #[arg(long, value_name = "FIELD", conflicts_with_all = ["fields", "statistics", "condition"])]
    histogram: Option<String>,
    /// The bins: 'linear FROM TO COUNT', 'log FROM TO COUNT' or 'edges A B ...' [default: those declared last]
    #[arg(long, requires = "histogram")]
    bins: Option<String>,
    /// Print estimates of quantiles, such as 0.5,0.99, and the bounds of the exact ones
    #[arg(long, value_name = "FRACTION,...", value_delimiter = ',', value_parser = fraction)]
    #[arg(requires = "histogram", conflicts_with_all = ["top", "bottom", "plot"])]
    approx_quantile: Vec<f64>,
    /// Only the N highest bins that hold a value
    #[arg(long, value_name = "N", requires = "histogram", conflicts_with = "bottom")]
    top: Option<usize>,
    /// Only the N lowest bins that hold a value
    #[arg(long, value_name = "N", requires = "histogram")]
    bottom: Option<usize>,
}

pub fn fraction(text: &str) -> std::result::Result<f64, &'static str> {
    text.trim().parse().ok().filter(|fraction| (0.0..=1.0).contains(fraction)).ok_or("it must be from 0 to 1")
}

impl Histograms {
    /// The field and the bins, if a histogram is asked for.
    pub fn wanted(&self, table: &Table) -> Result<Option<(Column, Option<Bins>)>> {
        let mut fields = pick(table, Role::Field, self.histogram.as_slice())?;
        if fields.len() > 1 {
            return Err(Error::usage("--histogram takes one field"));
        }
        let bins = self.bins.as_deref().map(str::parse).transpose()?;
        Ok(fields.pop().map(|field| (field, bins)))
    }

    /// The columns that follow the time and the tags.
    pub fn names(&self) -> impl Iterator<Item = String> {
        let names = match self.approx_quantile[..] {
            [] => ["low", "high", "count", "share"],
            _ => ["quantile", "estimate", "low", "high"],
        };
        names.into_iter().map(String::from)
    }

    fn chosen(&self, histogram: &Histogram) -> Vec<Bin> {
        let ends = self.top.map(|n| histogram.top(n)).or(self.bottom.map(|n| histogram.bottom(n)));
        ends.unwrap_or_else(|| histogram.bins().to_vec())
    }

    /// Prints a line for each bin or quantile. Each begins like `start`.
    pub fn print(&self, histogram: &Histogram, start: &Line, printer: &mut Printer) -> Result<()> {
        let mut print = |values: [Value; 4]| {
            let mut line = start.clone();
            values.iter().for_each(|value| line.push_value(value, Kind::Float8));
            printer.row(&mut line)
        };
        if self.approx_quantile.is_empty() {
            return self.chosen(histogram).iter().try_for_each(|bin| {
                let share = histogram.share(bin).map_or(Value::Null, Value::Float);
                print([bin.low.into(), bin.high.into(), Value::Int(bin.count as i64), share])
            });
        }
        let mut quantiles = self.approx_quantile.iter().filter_map(|&at| Some((at, histogram.quantile(at)?)));
        quantiles.try_for_each(|(at, quantile)| {
            print([at, quantile.estimate, quantile.low, quantile.high].map(Value::Float))
        })
    }

    /// Draws the histogram of each bucket and group.
    pub fn draw(&self, rows: &[AnswerRow], field: &Column, by: &[Column], zone: &TimeZone) -> Result<()> {
        check_plots(rows.len())?;
        let plot = |row: &AnswerRow| {
            let time = row.time.map(|time| format!("  {}", zone.to_datetime(time.to_jiff()))).unwrap_or_default();
            let title = format!("{}{time}{}", field.name, tags_title(row, by));
            format!("{}\n{}", printable(&title), bars::draw(&self.chosen(&row.histograms[0]), plot_width()))
        };
        if rows.is_empty() {
            note("there are no numbers to plot");
            return Ok(());
        }
        print(rows.iter().map(plot).collect::<Vec<_>>().join("\n\n"))
    }
}
