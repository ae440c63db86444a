//! Decides where each column of a file goes, from the flags, the survey and the table so far.

use timecrypt::{Kind, limits};

use super::Tally;
use super::column::ColumnSurvey;
use super::time::TimeColumns;
use crate::calendar::Calendar;
use crate::error::{Error, Result};
use crate::input::format::rows::Syntax;
use crate::input::options::ReadOptions;
use crate::input::value::number::Mark;
use crate::names;
use crate::terminal::{counted, listed, quoted, shell_word};

/// The columns of the table, if it exists.
#[derive(Debug, Clone, Default)]
pub struct Stored {
    pub time: Option<String>,
    pub tags: Vec<(String, Kind)>,
    pub fields: Vec<(String, Kind)>,
    /// Those of them that are dates or timestamps.
    pub calendars: Vec<(String, Calendar)>,
}

/// What the flags say about a column of the file.
#[derive(Debug, Clone)]
pub struct Wish {
    /// The name in the file, made unique.
    pub label: String,
    /// The name to store it under.
    pub name: String,
    pub skip: bool,
    pub tag: bool,
    kind: Option<Kind>,
    keeps_text: bool,
    unnamed: bool,
}

/// Gives every column a name of its own and applies the flags. Unless the names are `complete`, a
/// flag may be meant for a column that is yet to come.
pub fn wishes(header: &[String], complete: bool, options: &ReadOptions, stored: &Stored) -> Result<Vec<Wish>> {
    let mut taken: foldhash::HashSet<_> = header.iter().cloned().collect();
    // For each name, the number at which the search for an unused one goes on.
    let mut seen = foldhash::HashMap::default();
    let mut wishes = Vec::new();
    for (index, name) in header.iter().enumerate() {
        let unnamed = name.is_empty();
        let mut label = if unnamed { format!("column{}", index + 1) } else { name.clone() };
        let number = seen.entry(label.clone()).or_insert(0);
        if unnamed || *number > 0 {
            label = names::unused_from(&label, number, |name| taken.contains(name));
            taken.insert(label.clone());
        }
        *number = (*number).max(usize::from(!unnamed));
        wishes.push(Wish {
            name: label.clone(),
            label,
            skip: false,
            tag: false,
            kind: None,
            keeps_text: false,
            unnamed,
        });
    }
    fn found<T>(result: Result<T>, needed: bool, flag: &str) -> Result<Option<T>> {
        if needed { result.map(Some).map_err(|error| error.at(flag)) } else { Ok(result.ok()) }
    }

    let labels: Vec<_> = wishes.iter().map(|wish| wish.label.clone()).collect();
    for flag in &options.rename {
        if let Some((column, name)) = found(names::assignment(&labels, flag, "column"), complete, "--rename")? {
            wishes[column].name = name.into();
        }
    }
    // The other flags take a column's old name or its new one.
    let renamed: Vec<_> = wishes.iter().map(|wish| wish.name.clone()).collect();
    let find = |name| names::require(&labels, name, "column").or_else(|_| names::require(&renamed, name, "column"));
    for name in &options.tags {
        if let Some(column) = found(find(name), complete, "--tag")? {
            wishes[column].tag = true;
        }
    }
    for name in &options.keep_text {
        if let Some(column) = found(find(name), complete, "--keep-text")? {
            wishes[column].keeps_text = true;
        }
    }
    for name in &options.skip {
        let is_tag = stored.tags.iter().any(|(tag, _)| tag == name);
        if let Some(column) = found(find(name), complete && !is_tag, "--skip")? {
            wishes[column].skip = true;
        }
    }
    for flag in &options.kinds {
        let split = names::assignment(&labels, flag, "column").or_else(|_| names::assignment(&renamed, flag, "column"));
        if let Some((column, kind)) = found(split, complete, "--type")? {
            wishes[column].kind = Some(parse_kind(kind)?);
        }
    }
    Ok(wishes)
}

fn parse_kind(name: &str) -> Result<Kind> {
    Ok(match &*name.to_lowercase() {
        "float8" | "float" | "double precision" => Kind::Float8,
        "float4" | "real" => Kind::Float4,
        "smallint" | "int2" => Kind::SmallInt,
        "integer" | "int" | "int4" => Kind::Integer,
        "bigint" | "int8" => Kind::BigInt,
        "numeric" | "decimal" => Kind::Numeric,
        "boolean" | "bool" => Kind::Boolean,
        "text" => Kind::Text,
        "json" | "jsonb" => Kind::Json,
        _ => {
            return Err(Error::usage(format!("--type: {} is not a kind", quoted(name)))
                .hint("The kinds are float8, float4, smallint, integer, bigint, numeric, boolean, text and json."));
        }
    })
}

/// A column of the file that is stored.
#[derive(Debug, Clone)]
pub struct Column {
    /// Its position and name in the file.
    pub source: usize,
    pub label: String,
    pub name: String,
    pub kind: Kind,
    pub calendar: Option<Calendar>,
    /// `None` if nothing settled it, so that each number has to speak for itself.
    pub mark: Option<Mark>,
    /// Numbers must be checked for digits that the kind would lose.
    pub guard_digits: bool,
    /// The cells that are words for a missing value.
    pub missing: Tally,
    /// The table does not have it yet.
    pub new: bool,
    pub share: Share,
}

/// Which of a column's cells a field takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Share {
    /// Any that it cannot take is bad.
    All,
    /// As `All`, and the first word that comes in a live feed brings a field for text.
    AllSoFar,
    /// Its numbers or booleans. The next field has the text.
    Values,
    Text,
}

#[derive(Debug, Clone, Default)]
pub struct Plan {
    pub time_name: String,
    pub tags: Vec<Column>,
    pub fields: Vec<Column>,
    /// For each column of the file, whether it was left out because it has no value so far.
    pub empty: Vec<bool>,
    pub notes: Vec<String>,
}

pub struct Planner<'a> {
    pub wishes: &'a [Wish],
    pub surveys: &'a [ColumnSurvey],
    pub time: &'a TimeColumns,
    pub stored: &'a Stored,
    pub options: &'a ReadOptions,
    /// `None` unless the input is text.
    pub syntax: Option<Syntax>,
    /// Rows will come that were not surveyed.
    pub live: bool,
}

impl Planner<'_> {
    pub fn plan(&self) -> Result<Plan> {
        let known: Vec<_> = self.stored.tags.iter().chain(&self.stored.fields).collect();
        let known_names: Vec<_> = known.iter().map(|(name, _)| name).collect();
        let mut plan = Plan { time_name: self.time_name(), empty: vec![false; self.wishes.len()], ..Plan::default() };
        for (source, wish, survey) in self.columns() {
            // A name that differs only in case is another column if the file has the exact one too.
            let place = names::position(&known_names, &wish.name).filter(|&place| {
                *known_names[place] == wish.name || !self.wishes.iter().any(|other| other.name == *known_names[place])
            });
            if let Some(name) = survey.only_measurement().filter(|_| place.is_none() && !wish.tag && !self.live) {
                let (name, flag) = (quoted(name), shell_word(&wish.label));
                plan.notes.push(format!("every row is of the measurement {name}; --tag {flag} stores that too"));
                continue;
            }
            if survey.is_tag_and_field() && place.is_none() && !wish.tag {
                let (label, flag) = (quoted(&wish.label), shell_word(&wish.label));
                return Err(Error::failed(format!("{label} is a tag in some rows and a field in others"))
                    .hint(format!("Import each measurement into a table of its own, or give --tag {flag}.")));
            }
            let tag = place.map_or(wish.tag || survey.is_tag, |place| place < self.stored.tags.len());
            let (name, kind) = match (place.map(|place| known[place]), wish.kind) {
                (Some((name, kind)), _) => (name, agree(wish, *kind, tag)?),
                (None, Some(kind)) => (&wish.name, kind),
                (None, None) if tag => (&wish.name, survey.stated_kind().unwrap_or(Kind::Text)),
                (None, None) => {
                    let Some((kind, remark)) = survey.kind() else {
                        plan.empty[source] = true;
                        continue;
                    };
                    plan.notes.extend(remark.map(|remark| format!("column {} {remark}", quoted(&wish.label))));
                    (&wish.name, kind)
                }
            };
            if tag && !matches!(kind, Kind::Text | Kind::Boolean) && !kind.is_integer() {
                return Err(Error::usage(format!("the tag {} cannot be {kind}", quoted(name)))
                    .hint("Tags are text, integers or booleans."));
            }
            let calendar = match place {
                Some(_) => {
                    self.stored.calendars.iter().find(|(stored, _)| stored == name).map(|&(_, calendar)| calendar)
                }
                None => survey.calendar.filter(|_| wish.kind.is_none()),
            };
            let may_keep_text = !tag && calendar.is_none() && (wish.kind.is_none() || wish.keeps_text);
            let texts = survey.texts(kind, wish.keeps_text).filter(|_| may_keep_text);
            let column = Column {
                source,
                label: wish.label.clone(),
                name: name.clone(),
                kind,
                calendar,
                mark: if kind.is_number() && calendar.is_none() {
                    self.mark(wish, survey, &mut plan.notes)?
                } else {
                    None
                },
                guard_digits: wish.kind.is_none()
                    && (self.live || self.syntax.is_none() || survey.inexact.any() || kind == Kind::Float4),
                missing: if kind == Kind::Text { Tally::default() } else { survey.markers.clone() },
                new: place.is_none(),
                share: match texts {
                    Some(_) => Share::Values,
                    None if may_keep_text && (kind.is_number() || kind == Kind::Boolean) => Share::AllSoFar,
                    None => Share::All,
                },
            };
            plan.notes.extend(remark_on_kept(&column, survey));
            let for_text = texts.map(|texts| self.field_for_text(&column, texts, &mut plan.notes));
            if tag {
                plan.tags.push(column)
            } else {
                plan.fields.push(column)
            }
            plan.fields.extend(for_text);
        }
        let empty: Vec<_> = self.columns().filter(|(source, wish, _)| plan.empty[*source] && !wish.unnamed).collect();
        if !empty.is_empty() {
            let empty = listed(empty.iter().map(|(_, wish, _)| &wish.label));
            plan.notes.push(format!("no value shows the kind of {empty}; left out until one does, or --type gives it"));
        }
        self.check(&plan)?;
        Ok(plan)
    }

    /// The field that takes the text among the values of `column`.
    fn field_for_text(&self, column: &Column, texts: &Tally, notes: &mut Vec<String>) -> Column {
        let Stored { tags, fields, .. } = self.stored;
        let name = names::unused(&format!("{}_text", column.name), |name| {
            let mut unfit = tags.iter().chain(fields.iter().filter(|(_, kind)| *kind != Kind::Text));
            self.wishes.iter().any(|wish| wish.name == name) || unfit.any(|(stored, _)| stored == name)
        });
        let (label, cells) = (quoted(&column.label), counted(texts.count, "cell"));
        notes.push(format!(
            "column {label}: kept {cells} of text in the field {}, first {}",
            quoted(&name),
            texts.example()
        ));
        let (new, missing) = (!fields.iter().any(|(stored, _)| *stored == name), Tally::default());
        Column { name, kind: Kind::Text, mark: None, missing, new, share: Share::Text, ..column.clone() }
    }

    /// The columns that are neither the time nor skipped.
    fn columns(&self) -> impl Iterator<Item = (usize, &Wish, &ColumnSurvey)> {
        let all =
            self.wishes.iter().zip(self.surveys).enumerate().map(|(source, (wish, survey))| (source, wish, survey));
        all.filter(|(source, wish, _)| !wish.skip && !self.time.0.contains(source))
    }

    fn time_name(&self) -> String {
        self.stored.time.clone().unwrap_or_else(|| match self.time.0[..] {
            [only] if !self.wishes[only].unnamed || self.wishes[only].name != self.wishes[only].label => {
                self.wishes[only].name.clone()
            }
            _ => names::unused("time", |name| self.columns().any(|(_, wish, _)| wish.name == name)),
        })
    }

    /// A column's own numbers settle its mark, and failing that those of the other columns.
    fn mark(&self, wish: &Wish, survey: &ColumnSurvey, notes: &mut Vec<String>) -> Result<Option<Mark>> {
        if self.options.decimal.is_some() {
            return Ok(self.options.decimal);
        }
        let column = quoted(&wish.label);
        if let Some((point, comma)) = survey.clashing_marks() {
            return Err(Error::failed(format!("column {column} has both decimal marks"))
                .detail(format!("It has {} and {}.", point.example(), comma.example()))
                .hint("Give --decimal point or --decimal comma; the other rows are then reported as bad."));
        }
        if survey.mark_is_frail() {
            return Err(doubtful_mark(&survey.ambiguous.example()).at(format_args!("column {column}")));
        }
        if survey.mark().is_some() || !survey.ambiguous.any() {
            return Ok(survey.mark());
        }
        let numeric = self.columns().filter(|(.., other)| other.kind().is_some_and(|(kind, _)| kind != Kind::Text));
        let mut marks = numeric.filter_map(|(.., other)| other.mark());
        let first = marks.next();
        let example = survey.ambiguous.example();
        match (first.filter(|first| marks.all(|mark| mark == *first)), self.syntax) {
            (Some(mark), _) => {
                if survey.ambiguous.text.contains(if mark == Mark::Point { ',' } else { '.' }) {
                    notes.push(format!(
                        "column {column}: read {example} as thousands, like the other columns; see --decimal"
                    ));
                }
                Ok(Some(mark))
            }
            // Files with decimal commas are written with semicolons, and now and then with tabs.
            (None, syntax) if first.is_none() && !survey.ambiguous_comma && syntax != Some(Syntax::Delimited(b';')) => {
                if matches!(syntax, Some(Syntax::Delimited(separator)) if separator != b',') {
                    notes.push(format!("column {column}: read {example} with a decimal point; see --decimal"));
                }
                Ok(Some(Mark::Point))
            }
            (None, _) => Err(doubtful_mark(&example).at(format_args!("column {column}"))),
        }
    }

    fn check(&self, plan: &Plan) -> Result<()> {
        let mut taken: foldhash::HashSet<_> = [&plan.time_name].into_iter().collect();
        if let Some(column) = plan.tags.iter().chain(&plan.fields).find(|column| !taken.insert(&column.name)) {
            return Err(Error::failed(format!("two columns would be stored as {}", quoted(&column.name)))
                .hint(format!("Give --rename {} or --skip.", shell_word(&format!("{}=NAME", column.label)))));
        }
        if let Some(wish) = self.time.0.iter().map(|&column| &self.wishes[column]).find(|wish| wish.tag || wish.skip) {
            return Err(Error::usage(format!(
                "{} holds the time, so it cannot be a tag or be skipped",
                quoted(&wish.label)
            )));
        }
        let skipped = |tag: &String| self.options.skip.iter().any(|name| names::folded(name) == names::folded(tag));
        if let Some((tag, _)) = self.stored.tags.iter().find(|(tag, _)| !taken.contains(tag) && !skipped(tag)) {
            let tag_word = shell_word(tag);
            return Err(Error::failed(format!(
                "the table has the tag {}, and the file has no such column",
                quoted(tag)
            ))
            .hint(format!(
                "Give --rename COL={tag_word} if it has another name, or --skip {tag_word} to store NULL."
            )));
        }
        for (what, stored, planned, limit) in [
            ("tags", &self.stored.tags, &plan.tags, limits::TAGS),
            ("fields", &self.stored.fields, &plan.fields, limits::FIELDS),
        ] {
            let count = stored.len() + planned.iter().filter(|column| column.new).count();
            if count > limit {
                return Err(Error::failed(format!("the table would have {count} {what}, and the limit is {limit}"))
                    .hint("Leave some out with --skip, or divide the columns among several tables."));
            }
        }
        Ok(())
    }
}

/// The error for a number like 1,234 when nothing tells which mark it has.
pub fn doubtful_mark(number: &str) -> Error {
    Error::failed(format!("{number} may have decimals or thousands")).hint("Give --decimal point or --decimal comma.")
}

/// The kind of a stored column, unless a flag asks for what it cannot become.
fn agree(wish: &Wish, kind: Kind, tag: bool) -> Result<Kind> {
    let name = quoted(&wish.name);
    let hint = "A column never changes. Give it another name with --rename, or import into a new table.";
    if wish.tag && !tag {
        Err(Error::failed(format!("{name} is a field of the table, not a tag")).hint(hint))
    } else if let Some(wanted) = wish.kind.filter(|wanted| *wanted != kind) {
        Err(Error::failed(format!("{name} is {kind} in the table, not {wanted}")).hint(hint))
    } else {
        Ok(kind)
    }
}

/// Tells of cells that may have been meant as missing, and are kept.
fn remark_on_kept(column: &Column, survey: &ColumnSurvey) -> Option<String> {
    let (kept, how) = match column.kind {
        Kind::Text => (&survey.markers, "as text"),
        _ => (&survey.special, "as a value, which sums will show"),
    };
    let (name, flag) = (quoted(&column.label), shell_word(&kept.text));
    kept.any().then(|| format!("column {name}: kept {} {how}; --null {flag} reads it as missing", kept.example()))
}
