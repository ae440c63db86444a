//! The flags that say how to read a file. Each overrides something that is otherwise inferred.

use encoding_rs::Encoding;
use jiff::tz::TimeZone;

use super::value::number::Mark;
use super::value::stamp::Order;
use super::value::time::{Unit, parse_zone};

#[derive(Debug, Clone, Default, clap::Args)]
pub struct ReadOptions {
    /// The time column, or a date and a time column, or year,month,day[,hour[,minute[,second]]]
    #[arg(long, value_name = "COL[,COL]", help_heading = "Columns")]
    pub time: Option<String>,
    /// A column that tells streams apart, such as a host or a sensor
    #[arg(long = "tag", value_name = "COL", help_heading = "Columns")]
    pub tags: Vec<String>,
    /// A column's kind: float8, float4, smallint, integer, bigint, numeric, boolean, text or json
    #[arg(long = "type", value_name = "COL=KIND", help_heading = "Columns")]
    pub kinds: Vec<String>,
    /// Leave a column out
    #[arg(long, value_name = "COL", help_heading = "Columns")]
    pub skip: Vec<String>,
    /// Store a column under another name
    #[arg(long, value_name = "COL=NAME", help_heading = "Columns")]
    pub rename: Vec<String>,
    /// The names of all columns, for a file whose header is missing or wrong
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', help_heading = "Columns")]
    pub columns: Vec<String>,

    /// The zone of times that state none, such as Europe/Berlin or +01:00 [default: UTC]
    #[arg(long, value_name = "ZONE", value_parser = parse_zone, allow_hyphen_values = true, help_heading = "Times")]
    pub timezone: Option<TimeZone>,
    /// The order in dates like 01/02/2024
    #[arg(long, value_name = "ORDER", help_heading = "Times")]
    pub date_order: Option<Order>,
    /// What a time that is only a number counts
    #[arg(long, value_name = "UNIT", help_heading = "Times")]
    pub time_unit: Option<Unit>,
    /// The form of the times, as for strptime: '%Y-%j %H:%M'
    #[arg(long, value_name = "FORMAT", conflicts_with_all = ["time_unit", "date_order"], help_heading = "Times")]
    pub time_format: Option<String>,
    /// Which is meant when the clocks showed a time twice and the order of the rows does not tell
    #[arg(long, value_name = "WHICH", help_heading = "Times")]
    pub repeated_hour: Option<Pass>,

    /// The decimal mark
    #[arg(long, value_name = "MARK", help_heading = "Values")]
    pub decimal: Option<Mark>,
    /// One more way in which the file writes a missing value, such as -9999
    #[arg(long = "null", value_name = "TEXT", allow_hyphen_values = true, help_heading = "Values")]
    pub nulls: Vec<String>,
    /// Keep all of a column's text that is no number, even like "ca. 8", in a field COL_text
    #[arg(long, value_name = "COL", help_heading = "Values")]
    pub keep_text: Vec<String>,
    /// Keep the apostrophe in text like '=A1, which export adds to keep spreadsheets from running it
    #[arg(long, help_heading = "Values")]
    pub exact: bool,

    /// What stands between cells: one character, "tab" or "space"
    #[arg(long, value_name = "CHAR", value_parser = parse_separator, help_heading = "The file")]
    pub separator: Option<u8>,
    /// The encoding, such as utf-8, windows-1251 or shift_jis
    #[arg(long, value_name = "NAME", value_parser = parse_encoding, help_heading = "The file")]
    pub encoding: Option<&'static Encoding>,
    /// The line that names the columns
    #[arg(long, value_name = "LINE", help_heading = "The file")]
    pub header_line: Option<u64>,
    /// The line on which the rows start [default: the one after the header]
    #[arg(long, value_name = "LINE", help_heading = "The file")]
    pub data_line: Option<u64>,
}

/// One of the two times that the clocks pass through an hour when they are put back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Pass {
    /// Before the clocks were put back
    Earlier,
    /// After the clocks were put back
    Later,
}

fn parse_separator(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        b"space" => Ok(b' '),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("expected one ASCII character other than a quote, or \"tab\" or \"space\""),
    }
}

fn parse_encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("expected a name such as utf-8, utf-16le, windows-1252, shift_jis or gbk")
}
