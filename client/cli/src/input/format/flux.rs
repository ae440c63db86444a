//! InfluxDB's annotated CSV: tables one after another, each with its own header and lines about its columns.
//!
//! A query's answer has a row for each value, with the field's name in `_field`. Each such name becomes a column.

use timecrypt::Kind;

use super::keys::{MEASUREMENT, TIME, own_name};
use super::rows::{Form, Row, Rows, Span, is_comment};
use crate::error::Error;
use crate::terminal::quoted;

const ANNOTATIONS: [&str; 3] = ["#datatype", "#group", "#default"];
/// These tell of the query, and not of a point.
pub const OF_THE_QUERY: [&str; 4] = ["result", "table", "_start", "_stop"];

/// Which annotation a cell names, and what it says of its own column.
fn annotation(cell: &str) -> Option<(usize, &str)> {
    let (name, rest) = cell.split_once(' ').unwrap_or((cell, ""));
    Some((ANNOTATIONS.iter().position(|known| known.eq_ignore_ascii_case(name))?, rest))
}

/// Whether a row with these cells is an annotation, or the header of an answer without any.
pub fn is_heading<'a>(cells: impl Iterator<Item = &'a str>) -> bool {
    let known = ["result", "table", "_time", "_value", "_field", "_measurement"];
    cells.map(|cell| if annotation(cell).is_some() { 3 } else { usize::from(known.contains(&cell)) }).sum::<usize>()
        >= 3
}

/// The annotation that a row is, and its cells. It has no number, and a spreadsheet may have moved its name.
fn annotated(row: &Row) -> Option<(usize, Vec<String>)> {
    let (at, (which, own)) = row.cells().enumerate().find_map(|(at, cell)| Some((at, annotation(cell.text)?)))?;
    let is_data = at > 0 && row.cells().any(|cell| cell.text.starts_with(|c: char| c.is_ascii_digit()));
    let cells = row.cells().enumerate().map(|(column, cell)| if column == at { own } else { cell.text });
    (!is_data).then(|| (which, cells.map(String::from).collect()))
}

enum Column {
    LeftOut,
    /// Its cell names the column of the row's value.
    Field,
    Value(Option<Form>),
    Named(String, Option<Form>),
}

/// The table that the rows are in.
#[derive(Default)]
pub struct Flux {
    /// The cells of each of [`ANNOTATIONS`].
    annotations: [Vec<String>; 3],
    awaits_header: bool,
    columns: Vec<Column>,
    spare: Vec<Span>,
}

impl Flux {
    /// Puts the cells of a row of data in their columns. False for any other row.
    pub fn take(&mut self, rows: &mut Rows) -> bool {
        let row = rows.row();
        let noted = annotated(&row);
        if row.fault().is_some() {
            return true;
        } else if ["#constant", "#concat", "#timezone"].iter().any(|name| row.cell(0).text.starts_with(name)) {
            let fault = Error::failed(format!("the annotation {} is not supported", quoted(row.raw)));
            rows.parts().1.fault =
                Some(fault.hint("Take the line out, and give --timezone or add the column in its place."));
            return true;
        } else if noted.is_none() && is_comment(row.cell(0).text) && row.used_width() == 1 {
            return false;
        } else if noted.is_none()
            && !self.awaits_header
            && !is_heading(row.cells().map(|cell| cell.text).filter(|cell| !cell.starts_with('#')))
        {
            // A title may stand above the first table.
            let is_title = self.columns.is_empty() && row.used_width() == 1;
            return !is_title && self.place(rows);
        }
        let mut header = String::new();
        if self.awaits_header {
            header = format!("{}\n", row.header);
        } else if noted.is_none() && row.header.lines().last() == Some(row.raw) {
            return false;
        } else {
            self.annotations = Default::default();
        }
        self.awaits_header = noted.is_some();
        match noted {
            Some((which, cells)) => self.annotations[which] = cells,
            None => self.columns = (0..row.used_width()).map(|at| self.column(&row, at)).collect(),
        }
        rows.header = header + row.raw;
        false
    }

    fn column(&self, header: &Row, at: usize) -> Column {
        let has = |name: &str| header.cells().any(|cell| cell.text == name);
        let [datatype, group, _] = self.annotations.each_ref().map(|cells| cells.get(at).map_or("", String::as_str));
        let (name, is_long) = (header.cell(at).text, has("_field") && has("_value"));
        let form = match datatype {
            "double" => Some(Form::Typed(Kind::Float8)),
            "long" => Some(Form::Typed(Kind::BigInt)),
            "boolean" => Some(Form::Typed(Kind::Boolean)),
            "string" => Some(Form::Typed(Kind::Text)),
            _ => None,
        };
        let is_time = datatype.starts_with("dateTime") || datatype == "time";
        match name {
            _ if name.is_empty() || datatype == "ignored" => Column::LeftOut,
            _ if OF_THE_QUERY.contains(&name) && (name.starts_with('_') || has("result") && has("table")) => {
                Column::LeftOut
            }
            "_field" if is_long => Column::Field,
            "_value" if is_long => Column::Value(form),
            _ if name == "_time" || is_time && !has("_time") => Column::Named(TIME.into(), None),
            _ if name == "_measurement" || datatype == "measurement" => {
                Column::Named(MEASUREMENT.into(), Some(Form::Measurement))
            }
            // Spreadsheets write TRUE.
            _ if datatype == "tag"
                || group.eq_ignore_ascii_case("true")
                || is_long && ["", "string"].contains(&datatype) =>
            {
                Column::Named(own_name(name).into(), Some(Form::Tag))
            }
            TIME if !has("_time") => Column::Named(TIME.into(), None),
            _ => Column::Named(own_name(name).into(), form),
        }
    }

    fn place(&mut self, rows: &mut Rows) -> bool {
        let width = rows.row().used_width();
        let is_cut = rows.row().width() < self.columns.len();
        let (raw, cells, keys) = rows.parts();
        std::mem::swap(&mut self.spare, &mut cells.spans);
        cells.spans.clear();
        if is_cut || width > self.columns.len() {
            let (found, wanted) = (self.spare.len(), self.columns.len());
            cells.fault = Some(Error::failed(format!("the row has {found} cells, but its table has {wanted} columns")));
            return true;
        }
        for (span, default) in self.spare.iter_mut().zip(&self.annotations[2]) {
            if span.range.is_empty() {
                *span = cells.copy(default, Form::Bare);
            }
        }
        let columns = || self.columns.iter().zip(&self.spare);
        let field = columns().find(|(column, _)| matches!(column, Column::Field));
        let field = field.map(|(_, span)| own_name(cells.text(raw, span)).to_owned()).unwrap_or_default();
        let mut expected = 0;
        for (column, span) in columns().filter(|(_, span)| !span.range.is_empty()) {
            let (name, form) = match column {
                Column::Value(form) => (&field, form),
                Column::Named(name, form) => (name, form),
                Column::LeftOut | Column::Field => continue,
            };
            let at = keys.column(name, expected);
            expected = at + 1;
            if let Err(cause) = cells.make_room(at, name) {
                cells.fault = Some(Error::failed(cause));
                break;
            }
            // A spreadsheet may have given the numbers its own decimal mark.
            let is_as_stated = |form: &Form| *form != Form::Typed(Kind::Float8) || !cells.text(raw, span).contains(',');
            cells.spans[at] = Span { form: form.filter(is_as_stated).unwrap_or(span.form), ..span.clone() };
        }
        true
    }
}
