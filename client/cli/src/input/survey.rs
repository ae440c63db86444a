//! The first pass over a file.

use foldhash::HashSet;
use indicatif::ProgressBar;
use timecrypt::limits;

use super::format::data::Data;
use super::format::layout::{Layout, SAMPLE_ROWS};
use super::format::rows::{Form, Row, Step, Syntax};
use super::format::source::Source;
use super::infer::Tally;
use super::infer::column::ColumnSurvey;
use super::infer::extent::stream_of;
use super::infer::plan::{self, Plan, Planner, Stored};
use super::infer::time::{self, Candidate, TimeColumns, TimeSurvey};
use super::options::ReadOptions;
use crate::error::{Error, Result};
use crate::names;
use crate::terminal::{counted, listed, quoted};

pub struct Survey {
    pub layout: Layout,
    /// The columns' names as the file has them.
    pub names: Vec<String>,
    pub time: TimeColumns,
    pub times: TimeSurvey,
    columns: Vec<ColumnSurvey>,
    /// The tags among the columns of the first rows.
    tags: Vec<usize>,
    /// Every cell is in quotes, so `""` is the file's only way to write NULL.
    pub all_quoted: bool,
    /// The lines of the first and the last row that has a time.
    pub timed: Option<(u64, u64)>,
    pub notes: Vec<String>,
}

impl Survey {
    /// Returns `None` if the file has a header and no rows.
    pub fn run(
        source: &Source,
        options: &ReadOptions,
        stored: &Stored,
        progress: &ProgressBar,
    ) -> Result<Option<Self>> {
        let Some(mut survey) = Self::start(source, Layout::detect(source, options)?, options, stored)? else {
            return Ok(None);
        };
        survey.read(source, options, progress).map(|()| Some(survey))
    }

    /// Finds the time in the first rows.
    fn start(source: &Source, layout: Layout, options: &ReadOptions, stored: &Stored) -> Result<Option<Self>> {
        let mut data = Data::new(&layout, source.read(&ProgressBar::hidden())?);
        let (mut candidates, mut good, mut first_fault) = (Vec::new(), 0, None);
        while good < SAMPLE_ROWS && data.advance()? == Step::Row {
            let row = data.row();
            if let Some(fault) = row.fault() {
                first_fault.get_or_insert_with(|| fault.clone().at(row.place()));
                continue;
            }
            good += 1;
            candidates.resize(data.names().len(), Candidate::default());
            candidates
                .iter_mut()
                .zip(row.cells())
                .for_each(|(candidate, cell)| candidate.add(cell.text, options.time_format.as_deref()));
        }
        if good == 0 {
            return first_fault.map_or(Ok(None), Err);
        }

        // A later table or row may bring the column that a flag names.
        let wishes = plan::wishes(data.names(), false, options, stored)?;
        let mut notes = layout.notes.clone();
        let time = if layout.syntax.is_influx() && options.time.is_none() {
            TimeColumns(vec![0])
        } else {
            time::find(&wishes, &candidates, (options, stored), &mut notes)?
        };
        let labels = wishes.iter().map(|wish| &wish.label);
        let repeated = labels.zip(data.names()).filter(|(label, name)| label != name && !name.is_empty());
        let repeated = listed(repeated.map(|(label, _)| label));
        if !repeated.is_empty() {
            notes.push(format!("the header repeats names; the later columns are called {repeated}"));
        }
        let is_tag = |column: &usize| {
            let wish = &wishes[*column];
            !wish.skip && !time.0.contains(column) && (wish.tag || stored.tags.iter().any(|(tag, _)| *tag == wish.name))
        };
        let tags = (0..wishes.len()).filter(is_tag).collect();
        let (names, times) = (data.names().to_vec(), TimeSurvey::default());
        Ok(Some(Self { layout, names, time, times, columns: Vec::new(), tags, all_quoted: true, timed: None, notes }))
    }

    /// Surveys every row.
    fn read(&mut self, source: &Source, options: &ReadOptions, progress: &ProgressBar) -> Result<()> {
        let mut data = Data::new(&self.layout, source.read(progress)?);
        let (mut joined, told) = (String::new(), options.time_format.is_some());
        let (mut streams, mut short) = (HashSet::default(), Tally::default());
        while data.advance()? == Step::Row {
            // A row without a time, such as one of units or totals, says nothing about the others.
            let row = data.row();
            let time = self.time.text(&row, &mut joined);
            let mut is_timed =
                || if told { time.contains(|c: char| c.is_ascii_digit()) } else { self.times.add(row.line, time) };
            if row.fault().is_none() && is_timed() {
                self.timed = Some((self.timed.map_or(row.line, |(first, _)| first), row.line));
                if row.is_short() {
                    short.add(row.line, row.raw);
                }
                self.add(&row, data.names(), options);
                // The spool would refuse too, but only after a second pass and with a buffer for each stream.
                if streams.insert(stream_of(&row, self.tags.iter().copied())) && streams.len() > limits::STREAMS {
                    return Err(self.too_many_streams().at(row.place()));
                }
            }
        }
        self.learn_names(data.names());
        if data.repeated_headers > 0 {
            self.notes.push(format!("left out {} of the header", counted(data.repeated_headers, "repetition")));
        }
        if data.other_headers > 0 {
            let tables = data.other_headers + 1;
            self.notes.push(format!("the file has {tables} tables; their columns are matched by name"));
        }
        if short.any() {
            let rows = counted(short.count, "short row");
            self.notes.push(format!("read the last cells of {rows} as NULL, first {}", short.example()));
        }
        Ok(())
    }

    fn too_many_streams(&self) -> Error {
        let tags = listed(self.tags.iter().map(|&column| &self.names[column]));
        Error::failed(format!("the tags {tags} pass the limit of {}", counted(limits::STREAMS as u64, "stream")))
            .hint("A column that differs in most rows is better as a field, without --tag.")
    }

    /// Takes in the cells of a row, other than its time.
    #[inline]
    pub fn add(&mut self, row: &Row, names: &[String], options: &ReadOptions) {
        self.learn_names(names);
        for (index, (column, cell)) in self.columns.iter_mut().zip(row.cells()).enumerate() {
            self.all_quoted &= cell.form == Form::Quoted;
            if !self.time.0.contains(&index) && !options.nulls.iter().any(|null| null == cell.text) {
                column.add(row.line, cell);
            }
        }
    }

    #[inline]
    fn learn_names(&mut self, names: &[String]) {
        if names.len() > self.names.len() {
            self.names = names.to_vec();
        }
        self.columns.resize_with(self.names.len(), ColumnSurvey::default);
    }

    /// Decides where the columns go. If the input is `live`, more rows and keys may come.
    pub fn plan(&self, options: &ReadOptions, stored: &Stored, live: bool) -> Result<Plan> {
        let wishes =
            plan::wishes(&self.names, !live || matches!(self.layout.syntax, Syntax::Delimited(_)), options, stored)?;
        let is = |wish: &plan::Wish, tag| {
            [&wish.label, &wish.name].iter().any(|name| names::folded(name) == names::folded(tag))
        };
        if let Some(tag) = options.tags.iter().find(|tag| !wishes.iter().any(|wish| is(wish, tag))) {
            return Err(Error::usage(format!("--tag: the first rows have no column {}", quoted(tag))));
        }
        let (surveys, time, syntax) = (&self.columns[..], &self.time, Some(self.layout.syntax));
        Planner { wishes: &wishes, surveys, time, stored, options, syntax, live }.plan()
    }
}
