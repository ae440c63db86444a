//! What an import tells the user.

use std::time::Duration;

use timecrypt::{Kind, Value, Written};
use unicode_width::UnicodeWidthStr;

use super::target::Target;
use crate::error::Result;
use crate::input::Reading;
use crate::input::infer::plan::{Plan, Share};
use crate::input::value::number::Mark;
use crate::output::{Format, Line, Printer, text};
use crate::terminal::{counted, listed, note, printable, quoted, say, shell_word, warn};

const PREVIEW_ROWS: usize = 20;

/// Says how the file is read and where its columns go.
pub fn inferred(reading: &Reading, target: &Target, window: Duration) {
    let (plan, is_new) = (&reading.plan, target.table.is_none());
    let (name, window) = (quoted(&target.import.table), text::length(window.as_secs()));
    let table = if is_new { "new table" } else { "table" };
    say(printable(&format!("{table} {name}, window {window}; the input is {}", reading.input)));

    let mut lines = vec![("time".to_owned(), &plan.time_name, reading.time.clone())];
    for (role, columns) in [("tag", &plan.tags), ("field", &plan.fields)] {
        for column in columns {
            let mut facts = vec![column.kind.to_string()];
            facts.extend((column.label != column.name).then(|| format!("from {}", quoted(&column.label))));
            facts.extend((column.mark == Some(Mark::Comma)).then(|| "decimal comma".into()));
            facts.extend(
                column
                    .missing
                    .any()
                    .then(|| format!("{} missing, like {}", column.missing.count, column.missing.example())),
            );
            lines.push((
                format!("{}{role}", if column.new && !is_new { "new " } else { "" }),
                &column.name,
                facts.join(", "),
            ));
        }
    }
    let roles = lines.iter().map(|(role, ..)| role.len()).max().unwrap_or(0);
    let names = lines.iter().map(|(_, name, _)| printable(name).width()).max().unwrap_or(0).min(60);
    for (role, name, facts) in lines {
        let name = printable(name);
        say(format_args!(
            "  {role:roles$}  {name}{:1$}  {2}",
            "",
            names.saturating_sub(name.width()),
            printable(&facts)
        ));
    }
    plan.notes.iter().for_each(note);
    let stored = target.stored().fields.into_iter().map(|(name, _)| name);
    let absent: Vec<_> = stored.filter(|name| !plan.fields.iter().any(|field| field.name == *name)).collect();
    if target.import.replace && !absent.is_empty() {
        warn(format!("--replace swaps whole rows, so {} will be NULL in the file's range", listed(absent)));
    }
    if !is_new && plan.tags.iter().any(|tag| tag.new) {
        warn("a new tag makes new streams, so these rows are not compared with the stored ones");
    }
}

/// Says how much was read, and what is doubtful about the tags.
pub fn extent(Reading { plan, extent, .. }: &Reading) {
    let (rows, streams) = (counted(extent.rows, "row"), counted(extent.streams(), "stream"));
    if extent.has_a_stream_per_row() {
        let tags = listed(plan.tags.iter().map(|tag| &tag.name));
        warn(format!(
            "the tags {tags} make {streams} for {rows}, which is slow and large; \
             a column that differs in most rows is better as a field, without --tag"
        ));
    }
    if let Some(field) =
        plan.fields.iter().find(|field| field.new && field.kind == Kind::Text && field.share != Share::Text)
        && plan.tags.is_empty()
        && extent.repeats_times()
    {
        let flag = shell_word(&field.label);
        note(format!("most times repeat; if a column tells series apart, import it as a tag, as in --tag {flag}"));
    }
    if let Some((first, last)) = extent.range {
        say(format_args!("read {rows} in {streams}, from {} to {}", text::time(first), text::time(last)));
    }
}

/// "2 rows; 3 were already stored"
pub fn written(written: Written) -> String {
    let mut text = counted(written.rows, "row");
    if written.skipped > 0 {
        let verb = if written.skipped == 1 { "was" } else { "were" };
        text += &format!("; {} {verb} already stored", indicatif::HumanCount(written.skipped));
    }
    if written.deleted > 0 {
        text += &format!(" in place of {}", counted(written.deleted, "stored row"));
    }
    text
}

/// The first rows, as they would be stored.
pub struct Preview {
    columns: Vec<timecrypt::Column>,
    lines: Vec<Line>,
}

impl Preview {
    pub fn new(plan: &Plan) -> Self {
        Self { columns: super::target::columns(plan), lines: Vec::new() }
    }

    pub fn add(&mut self, time: i64, values: &[Value]) {
        if self.lines.len() < PREVIEW_ROWS {
            let mut line = Line::default();
            line.push_time(time, None, None);
            values.iter().zip(&self.columns[1..]).for_each(|(value, column)| line.push_cell(value, column, None));
            self.lines.push(line);
        }
    }

    pub fn print(mut self) -> Result<()> {
        let mut printer =
            Printer::new(Format::Table, self.columns.into_iter().map(|column| column.name).collect(), false);
        self.lines.iter_mut().try_for_each(|line| printer.row(line))?;
        printer.finish()
    }
}
