//! Statistics that are declared for a field: histograms, sketches, trends, courses and filters.
//!
//! Each is a *derived column*. It has an id, digests and keys like a field, and no chunks, since it
//! follows from its source's points. One that a query wants and the table lacks is computed from those.

use super::condition::{Clause, Condition, quoted, take_name};
use super::histogram::Bins;
use super::{Attribute, Column, Definition, NEVER, Role};
use crate::crypto::keys::Purpose;
use crate::data::course::{self, Point};
use crate::data::moments::{self, Extra, Moments, Precision};
use crate::data::points::{Points, Series};
use crate::data::sketch::Sketch;
use crate::data::tally::{Extremes, Tally};
use crate::data::time::{self, Ranges};
use crate::data::value::Kind;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use timecrypt_core::codec::{self, FormatError, Reader, Writer, require};
use timecrypt_core::fact::{Opens, ViewTerms};
use timecrypt_core::head::Span;
use timecrypt_core::ids::ColumnId;

/// What an identity knows of the columns besides the definition.
#[derive(Clone, Default)]
pub struct Known {
    pub salts: BTreeMap<ColumnId, [u8; 16]>,
    /// Those of the sealed declarations that it has opened.
    pub declarations: BTreeMap<ColumnId, String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Form {
    Histogram(Bins),
    Trend,
    Filter(Vec<Clause>),
    Sketch,
    /// That of the source, or with clauses that of 1 where they hold and 0 where one does not.
    Course(Vec<Clause>),
    /// All values, for exact quantiles. It is never declared.
    Values,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Derivation {
    pub source: ColumnId,
    pub form: Form,
    /// The times that had lost their points when it was declared.
    pub lacks: Ranges,
}

impl Derivation {
    /// The columns whose points it is computed from.
    pub fn inputs(&self) -> impl Iterator<Item = ColumnId> {
        let clauses = if let Form::Filter(clauses) | Form::Course(clauses) = &self.form { &clauses[..] } else { &[] };
        clauses.iter().map(|clause| clause.column).chain([self.source])
    }
}

impl Attribute {
    pub fn form(&self) -> Option<&Form> {
        self.derivation.as_ref().map(|derivation| &derivation.form)
    }

    /// Whether it has the parts and extremes of a field.
    pub fn is_like_field(&self) -> bool {
        matches!(self.form(), None | Some(Form::Filter(_) | Form::Course(_)))
    }

    pub fn has_course(&self) -> bool {
        matches!(self.form(), Some(Form::Course(_)))
    }

    /// The key trees that it has.
    pub fn purposes(&self) -> impl Iterator<Item = Purpose> {
        Purpose::ALL.into_iter().filter(|purpose| match purpose {
            Purpose::Chunks => self.derivation.is_none(),
            Purpose::Totals => self.has_digests(),
            Purpose::Extremes => self.has_digests() && self.is_like_field(),
            Purpose::Squares if self.form() == Some(&Form::Sketch) => self.has_digests(),
            Purpose::Squares => self.has_digests() && self.is_like_field() && self.column.kind != Kind::Time,
        })
    }

    /// Whether it is derived and has yet to be computed for a span.
    pub fn is_missing_from(&self, span: &Span, definition: &Definition) -> bool {
        let has_inputs =
            |of: &Derivation| of.inputs().all(|id| definition.attribute_by_id(id).since <= span.scheme.schema);
        span.scheme.schema < self.since
            && span.downsampled_width == 0
            && !span.tail
            && self.derivation.as_deref().is_some_and(has_inputs)
    }

    /// Whether a view has its tree for `purpose`.
    pub fn is_open_to(&self, view: &ViewTerms, purpose: Purpose) -> bool {
        let Some(derivation) = &self.derivation else { return opens(view, self.id, purpose) };
        let is_granted =
            |id: ColumnId| id == ColumnId::TIME || view.fields.as_ref().is_none_or(|ids| ids.contains(&id));
        derivation.inputs().all(is_granted)
            && match &derivation.form {
                Form::Histogram(_) => view.opens.has(Opens::HISTOGRAMS),
                Form::Trend => view.opens.has(Opens::TRENDS),
                Form::Filter(_) => view.opens.has(Opens::FILTERS) && opens(view, derivation.source, purpose),
                Form::Sketch => view.opens.has(Opens::SKETCHES),
                Form::Course(clauses) => {
                    view.opens.has(Opens::COURSES) && (clauses.is_empty() || view.opens.has(Opens::FILTERS))
                }
                Form::Values => view.opens.has(Opens::POINTS),
            }
    }

    /// The points of its course among some rows, in their order.
    pub fn course_points(&self, (chunks, points): (&[Attribute], &Points), rows: Range<usize>) -> Vec<Point> {
        let series = |id: ColumnId| &points.columns[chunks.partition_point(|attribute| attribute.id < id)];
        let Some(Derivation { source, form: Form::Course(clauses), .. }) = self.derivation.as_deref() else {
            return Vec::new();
        };
        let (source, tests) =
            (series(*source), Vec::from_iter(clauses.iter().map(|clause| (clause, series(clause.column)))));
        // As in SQL, what fails one comparison is false even if another meets NULL.
        let value = |row: usize| match tests.iter().any(|(clause, of)| !of.is_null(row) && !clause.holds(&of.get(row)))
        {
            _ if tests.is_empty() => source.get(row).as_f64(),
            true => Some(0.0),
            false => tests.iter().all(|(_, of)| !of.is_null(row)).then_some(1.0),
        };
        rows.filter_map(|row| Some((points.times()[row], value(row)?))).collect()
    }

    /// Its moments and its extremes, as far as they are wanted, over some rows. `chunks` are the
    /// columns of `points`.
    pub fn tally(
        &self,
        (chunks, points): (&[Attribute], &Points),
        rows: Range<usize>,
        precision: Precision,
        wanted: [bool; 2],
    ) -> Tally {
        let series = |id: ColumnId| &points.columns[chunks.partition_point(|attribute| attribute.id < id)];
        let of_field = |times: &[i64], series: &Series, rows: Range<usize>| Tally {
            moments: if wanted[0] { Moments::of(series, rows.clone(), precision) } else { Moments::default() },
            extremes: wanted[1].then(|| Extremes::of(times, series, rows)).flatten(),
        };
        let Some(derivation) = &self.derivation else { return of_field(points.times(), series(self.id), rows) };
        let source = series(derivation.source);
        let floats = || source.present(rows.clone()).filter_map(|row| source.get(row).as_f64());
        let moments = match &derivation.form {
            Form::Sketch => {
                let mut series = Series::new(Kind::Float8);
                series.words.extend(floats().map(|value| value.to_bits() as i64));
                let extra = Some(Box::new(Extra::Sketch(Sketch::of(floats()))));
                Moments { extra, ..Moments::of(&series, 0..series.len(), precision) }
            }
            Form::Values => {
                let values = Vec::from_iter(floats());
                Moments {
                    count: values.len() as u64,
                    extra: Some(Box::new(Extra::Values(values))),
                    ..Moments::default()
                }
            }
            Form::Course(_) => {
                let (series, extremes) = course::of_points(self.course_points((chunks, points), rows));
                let moments = wanted[0].then(|| Moments::of(&series, 0..series.len(), precision));
                return Tally { moments: moments.unwrap_or_default(), extremes };
            }
            Form::Histogram(bins) => bins.count(source, rows),
            Form::Trend => moments::trend_moments(points.times(), source, rows, precision),
            Form::Filter(clauses) => {
                let tests: Vec<_> = clauses.iter().map(|clause| (clause, series(clause.column))).collect();
                let (mut kept, mut times) = (Series::new(source.kind), Vec::new());
                for row in
                    source.present(rows).filter(|&row| tests.iter().all(|(clause, of)| clause.holds(&of.get(row))))
                {
                    kept.push(&source.get(row));
                    times.push(points.times()[row]);
                }
                return of_field(&times, &kept, 0..times.len());
            }
        };
        Tally { moments, extremes: None }
    }
}

impl Definition {
    pub fn attribute_by_id(&self, id: ColumnId) -> &Attribute {
        self.attributes
            .iter()
            .find(|attribute| attribute.id == id)
            .unwrap_or_else(|| unreachable!("a derived column's inputs exist"))
    }

    /// The columns that have digests, derived ones included, in the order of their ids.
    pub fn summed(&self) -> Vec<Attribute> {
        let mut attributes: Vec<_> =
            self.stored().into_iter().filter(Attribute::has_digests).chain(self.derived.clone()).collect();
        attributes.sort_by_key(|attribute| attribute.id);
        attributes
    }

    fn derived_attribute(&self, derivation: Derivation, id: ColumnId, since: u32) -> Attribute {
        let source = &self.attribute_by_id(derivation.source).column;
        let (form, kind) = match &derivation.form {
            Form::Histogram(_) => ("histogram", source.kind),
            Form::Trend => ("trend", source.kind),
            Form::Filter(_) => ("filter", source.kind),
            Form::Sketch => ("sketch", Kind::Float8),
            Form::Course(clauses) if clauses.is_empty() => ("time_weight", Kind::Float8),
            Form::Course(_) => ("duration_in", Kind::Float8),
            Form::Values => ("values", Kind::Float8),
        };
        let column = Column::field(format!("{}_{form}", source.name), kind);
        Attribute { column, id, since, salt: None, derivation: Some(Arc::new(derivation)), is_dropped: false }
    }

    /// The derived column for a declaration. If the table has none, it is one without digests.
    pub fn derive(&self, declaration: &Declaration) -> Result<Attribute> {
        let form = match declaration {
            Declaration::Histogram(_, bins) => Form::Histogram(bins.clone()),
            Declaration::Trend(_) => Form::Trend,
            Declaration::Filter(_, condition) => Form::Filter(condition.clauses(self)?),
            Declaration::Sketch(_) => Form::Sketch,
            Declaration::TimeWeight(_) => Form::Course(Vec::new()),
            Declaration::DurationIn(condition) => Form::Course(condition.clauses(self)?),
        };
        self.derive_as(declaration.field(), form)
    }

    /// Likewise, for any form.
    pub fn derive_as(&self, field: &str, form: Form) -> Result<Attribute> {
        let (source, takes_any_kind) = match &form {
            Form::Course(clauses) if !clauses.is_empty() => (self.attribute_by_id(clauses[0].column), true),
            _ => self
                .attribute_as(field, false)
                .map(|of| (of, matches!(form, Form::Filter(_)) && of.column.role == Role::Time))?,
        };
        if !source.column.kind.is_number() && !takes_any_kind {
            return Err(Error::usage(format!(
                "{field:?} is of type {}, and this statistic needs a number",
                source.column.kind
            )));
        }
        let is_it = |attribute: &&Attribute| {
            attribute.derivation.as_ref().is_some_and(|known| (known.source, &known.form) == (source.id, &form))
        };
        let known = self.derived.iter().find(is_it).cloned();
        let derivation = Derivation { source: source.id, form, lacks: Vec::new() };
        Ok(known.unwrap_or_else(|| self.derived_attribute(derivation, ColumnId(u16::MAX / 2), NEVER)))
    }

    /// This definition with derived columns for `declarations`, whose fields it settles.
    pub fn with_statistics(&self, declarations: &[Declaration]) -> Result<Self> {
        let mut next = self.clone();
        for declaration in declarations {
            let inputs = next
                .derive(declaration)?
                .derivation
                .iter()
                .flat_map(|d| d.inputs())
                .map(|id| next.attribute_by_id(id).column.clone())
                .collect::<Vec<_>>();
            next = next.with(&inputs, false)?;
            let Attribute { since: NEVER, derivation: Some(derivation), .. } = next.derive(declaration)? else {
                continue;
            };
            if next.derived.len() == limits::STATISTICS {
                return Err(Error::limit(format!(
                    "a table can have at most {} declared statistics",
                    limits::STATISTICS
                )));
            }
            let lacks = next.downsampled_times();
            next.schema += 1;
            let attribute = next.derived_attribute(
                Derivation { lacks, ..Derivation::clone(&derivation) },
                ColumnId(next.width()),
                next.schema,
            );
            next.derived.push(attribute);
        }
        next.check_room().map(|()| next)
    }

    /// A declared statistic takes the room of a field in a row of the store.
    pub fn check_room(&self) -> Result<()> {
        let fields = self.attributes.iter().filter(|attribute| attribute.column.role == Role::Field).count();
        if fields + self.derived.len() > limits::FIELDS {
            let limit = limits::FIELDS;
            return Err(Error::limit(format!("a table can have at most {limit} fields and declared statistics")));
        }
        Ok(())
    }

    pub fn declarations(&self) -> Vec<Declaration> {
        let declare = |derivation: &Arc<Derivation>| {
            let field = self.attribute_by_id(derivation.source).column.name.clone();
            match &derivation.form {
                Form::Histogram(bins) => Declaration::Histogram(field, bins.clone()),
                Form::Trend => Declaration::Trend(field),
                Form::Filter(clauses) => Declaration::Filter(field, Condition::of(clauses, self)),
                Form::Sketch | Form::Values => Declaration::Sketch(field),
                Form::Course(clauses) if clauses.is_empty() => Declaration::TimeWeight(field),
                Form::Course(clauses) => Declaration::DurationIn(Condition::of(clauses, self)),
            }
        };
        self.derived.iter().flat_map(|attribute| &attribute.derivation).map(declare).collect()
    }

    /// Like [`Self::bins`], and says why there are none.
    pub fn declared_bins(&self, field: &str) -> Result<Bins> {
        self.bins(field).ok_or_else(|| {
            if self.unopened.is_empty() {
                let message = format!("no histogram is declared for {field:?}");
                Error::new(ErrorKind::NotFound, message).with_hint("Declare one, or give its bins.")
            } else {
                let message = format!("no view of this identity opens a declared histogram of {field:?}");
                Error::new(ErrorKind::NotGranted, message).with_hint("Ask the owner for a view with more.")
            }
        })
    }

    pub fn write_derived(&self, out: &mut Vec<u8>) {
        out.put_list(self.derived.iter().zip(self.declarations()), |out, (attribute, declaration)| {
            // One that has a salt is sealed beside it.
            out.put_bytes(if attribute.salt.is_some() { String::new() } else { declaration.to_string() }.as_bytes());
            out.put_unsigned(attribute.id.0.into());
            out.put_unsigned(attribute.since.into());
            time::write_ranges(attribute.derivation.as_ref().map_or(&[], |derivation| &derivation.lacks), out);
        });
    }

    pub fn read_derived(&mut self, reader: &mut Reader<'_>, known: &Known) -> codec::Result<()> {
        for _ in 0..reader.count()? {
            let clear = Some(reader.text()?).filter(|text| !text.is_empty());
            let (id, since, lacks) = (ColumnId(reader.number()?), reader.number()?, time::read_ranges(reader)?);
            let is_new = self.numbered().iter().all(|attribute| attribute.id != id) && !self.unopened.contains(&id);
            require(id.0 < u16::MAX / 2 && since <= self.schema && is_new, "statistic")?;
            let Some(text) = clear.or(known.declarations.get(&id).map(String::as_str)) else {
                self.unopened.push(id);
                continue;
            };
            let attribute = text.parse().and_then(|declaration| self.derive(&declaration));
            let derivation =
                attribute.ok().and_then(|attribute| attribute.derivation).ok_or(FormatError::Invalid("statistic"))?;
            require(derivation.inputs().all(|input| input < id), "statistic")?;
            let attribute = self.derived_attribute(Derivation { lacks, ..Derivation::clone(&derivation) }, id, since);
            self.derived.push(Attribute { salt: known.salts.get(&id).copied(), ..attribute });
        }
        Ok(())
    }
}

// A declared statistic as its owner writes it.

/// A statistic to keep in digests, beside those that every number has. The store sees its kind and its
/// field, and neither its constants nor its edges.
///
/// | Text | Keeps |
/// |---|---|
/// | `histogram(bpm, linear 40 200 16)` | the count in each of some [`Bins`] |
/// | `trend(bpm)` | the least-squares line over time |
/// | `filter(bpm > 160)` | all statistics of `bpm` over the rows that meet a [`Condition`] |
/// | `filter(watts, bpm > 160)` | the same for another field |
/// | `sketch(bpm)` | a [`Sketch`], for any quantile and any threshold |
/// | `time_weight(watts)` | its time-weighted averages and integrals, and its growth as a counter |
/// | `duration_in(celsius > -15)` | the time for which a [`Condition`] has held |
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Declaration {
    /// Of a field.
    Histogram(String, Bins),
    /// Of a field.
    Trend(String),
    /// Of a field, or of the time column to count rows.
    Filter(String, Condition),
    /// Of a field.
    Sketch(String),
    /// Of a field.
    TimeWeight(String),
    /// Of a condition.
    DurationIn(Condition),
}

impl Declaration {
    /// The column that it is of, or the first that it compares.
    pub fn field(&self) -> &str {
        match self {
            Self::Histogram(field, _) | Self::Filter(field, _) => field,
            Self::Trend(field) | Self::Sketch(field) | Self::TimeWeight(field) => field,
            Self::DurationIn(condition) => condition.fields().next().unwrap_or_default(),
        }
    }

    /// Reads any number of declarations, with `;` between them.
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        let mut is_quoted = false;
        let parts = text.split(move |c: char| {
            is_quoted ^= c == '"';
            c == ';' && !is_quoted
        });
        parts.filter(|part| !part.trim().is_empty()).map(str::parse).collect()
    }
}

impl std::str::FromStr for Declaration {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = || {
            Error::usage(format!("{:?} is not a statistic", text.trim()))
                .with_hint("Write it like sketch(bpm), trend(bpm), time_weight(bpm), histogram(bpm, linear 40 200 16), filter(bpm > 160) or duration_in(bpm > 160).")
        };
        let (form, inner) = text.trim().strip_suffix(')').and_then(|text| text.split_once('(')).ok_or_else(wrong)?;
        let (field, rest) = take_name(inner).ok_or_else(wrong)?;
        match (form.trim().to_ascii_lowercase().as_str(), rest.strip_prefix(',')) {
            ("trend", _) if rest.is_empty() => Ok(Self::Trend(field)),
            ("sketch", _) if rest.is_empty() => Ok(Self::Sketch(field)),
            ("time_weight", _) if rest.is_empty() => Ok(Self::TimeWeight(field)),
            ("duration_in", None) => Ok(Self::DurationIn(inner.parse()?)),
            ("histogram", Some(bins)) => Ok(Self::Histogram(field, bins.parse()?)),
            ("filter", condition) => Ok(Self::Filter(field, condition.unwrap_or(inner).parse()?)),
            _ => Err(wrong()),
        }
    }
}

impl std::fmt::Display for Declaration {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Histogram(field, bins) => write!(f, "histogram({}, {bins})", quoted(field)),
            Self::Trend(field) => write!(f, "trend({})", quoted(field)),
            Self::Sketch(field) => write!(f, "sketch({})", quoted(field)),
            Self::TimeWeight(field) => write!(f, "time_weight({})", quoted(field)),
            Self::DurationIn(condition) => write!(f, "duration_in({condition})"),
            Self::Filter(field, condition) => write!(f, "filter({}, {condition})", quoted(field)),
        }
    }
}

/// Whether a view has the tree of this column and purpose.
pub fn opens(view: &ViewTerms, column: ColumnId, purpose: Purpose) -> bool {
    let is_time = column == ColumnId::TIME;
    let needed = match purpose {
        Purpose::Chunks => Opens::POINTS,
        Purpose::Extremes => Opens::EXTREMES,
        Purpose::Totals if is_time => Opens::ROWS,
        Purpose::Totals => Opens::TOTALS,
        Purpose::Squares => Opens::SQUARES,
    };
    view.opens.has(needed) && (is_time || view.fields.as_ref().is_none_or(|fields| fields.contains(&column)))
}
