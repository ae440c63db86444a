//! `timecrypt decrypt`

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::PathBuf;

#[cfg(feature = "public-key")]
use timecrypt::public_key::{Ciphertext, Decryptor, Unverified};
use timecrypt::{DigestOpener, Kind, OpenedDigest, Statistic, Value};

use crate::allowance::Allowance;
use crate::context::Context;
use crate::error::{Error, Result, Status};
use crate::input::format::psql::each_row;
use crate::input::format::rows::Form;
use crate::input::format::source::{self, Source};
use crate::input::value::number::{Mark, Number};
use crate::output::{Format, Line, Printer, Sort};
use crate::terminal::{counted, note, quoted, warn};

/// What a digest provably covers. These columns follow its statistics.
const COVERAGE: [&str; 6] = ["table", "field", "streams", "from", "to", "left_out"];

/// What a column holds. One with any digest must hold nothing else.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Content {
    Plain,
    PublicKey,
    Digests,
}

impl Content {
    fn of(text: &str) -> Self {
        match text {
            _ if DigestOpener::recognises(text) => Self::Digests,
            #[cfg(feature = "public-key")]
            _ if Ciphertext::recognises(text) => Self::PublicKey,
            _ => Self::Plain,
        }
    }
}

#[derive(clap::Args)]
pub struct Decrypt {
    /// What `psql --csv` printed, with its header; - is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Any of count, sum, avg, stddev, variance, stddev_pop and var_pop [default: count,sum,avg,stddev]
    #[arg(long = "stat", value_name = "STAT,...", value_delimiter = ',')]
    statistics: Vec<String>,
    /// Open public-key values, and no digests. The store or any writer can forge what comes out
    #[arg(long, conflicts_with = "statistics")]
    unverified: bool,
    /// How to print the rows
    #[arg(long, default_value = "csv")]
    format: Format,
}

impl Decrypt {
    pub fn run(self, context: &Context) -> Result<()> {
        if self.unverified && !cfg!(feature = "public-key") {
            return Err(Error::usage("this timecrypt was built without the feature \"public-key\""));
        }
        let mut statistics: Vec<_> =
            self.statistics.iter().map(|name| summed_statistic(name)).collect::<Result<_>>()?;
        if statistics.is_empty() {
            statistics = vec![Statistic::Count, Statistic::Sum, Statistic::Avg, Statistic::Stddev];
        }
        let client = context.client()?;
        let (mut opener, mut allowances) = (DigestOpener::new(&client), HashMap::new());
        let source = Source::new(source::open(&self.file)?)?;
        let columns = survey(&source)?;
        #[cfg(feature = "public-key")]
        let mut decryptor = Decryptor::new(&client);
        self.check_kinds(&columns)?;

        let suffixes = || statistics.iter().map(|statistic| statistic.name()).chain(COVERAGE);
        let names = columns.iter().flat_map(|(name, content)| match content {
            Content::Digests => suffixes().map(|suffix| format!("{name}_{suffix}")).collect(),
            Content::PublicKey => vec![format!("{name}_unverified")],
            Content::Plain => vec![name.clone()],
        });
        let (mut printer, mut line) = (Printer::new(self.format, names.collect(), false), Line::default());
        let mut partial = 0;
        each_row(&source, 1, |row| {
            for ((name, content), cell) in columns.iter().zip(row.cells()) {
                let place = format_args!("line {}, column {}", row.line, quoted(name));
                if *content == Content::Plain {
                    line.push(sort_of(cell.text, cell.form), cell.text);
                } else if *content == Content::PublicKey {
                    #[cfg(feature = "public-key")]
                    push_unverified(&mut decryptor, cell.text, &mut line).map_err(|error| error.at(place))?;
                } else if cell.text.is_empty() {
                    suffixes().for_each(|_| line.push(Sort::Null, ""));
                } else {
                    let digest = opener.open(cell.text).map_err(|error| Error::from(error).at(place))?;
                    partial += u64::from(digest.left_out > 0);
                    let allowance = match allowances.entry(digest.table.clone()) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(new) => new.insert(Allowance::of(&client.table(&digest.table)?)?),
                    };
                    self.describe(&digest, &statistics, allowance, &mut line)?;
                }
            }
            printer.row(&mut line)
        })?;
        printer.finish()?;
        if partial > 0 {
            warn(format!(
                "records of the range are left out of {}; see the column ending in left_out",
                counted(partial, "digest")
            ));
        }
        if columns.iter().any(|(_, content)| *content == Content::PublicKey) {
            warn("columns ending in unverified are from public-key values, which the store or any writer can forge");
        }
        if columns.iter().any(|(_, content)| *content == Content::Plain) {
            note("columns without digests are copied as the store sent them, and are not verified");
        }
        Ok(())
    }

    /// The user says whether an answer is to be verified, and never the store by what it sends.
    fn check_kinds(&self, columns: &[(String, Content)]) -> Result<()> {
        let unwanted = if self.unverified { Content::Digests } else { Content::PublicKey };
        let Some((name, _)) = columns.iter().find(|(_, content)| *content == unwanted) else { return Ok(()) };
        Err(match self.unverified {
            true => Error::usage(format!("the column {} has digests", quoted(name)))
                .hint("Decrypt digests on their own, without --unverified."),
            false => Error::new(Status::NotVerified, format!("the column {} cannot be verified", quoted(name)))
                .hint("If you selected a public-key column, add --unverified."),
        })
    }

    /// A default statistic that a reader's views lack is left empty.
    fn describe(
        &self,
        digest: &OpenedDigest,
        statistics: &[Statistic],
        allowance: &Allowance,
        line: &mut Line,
    ) -> Result<()> {
        for &statistic in statistics {
            let value = digest.statistic(statistic);
            if value.is_none() && statistic.applies_to(digest.kind) {
                let is_allowed = allowance.allows(&digest.column, statistic);
                let (statistic, from) = (statistic.name(), digest.times.start);
                if is_allowed {
                    warn(format!(
                        "the digest from {from} cannot give the {statistic} closely enough; `timecrypt query` can"
                    ));
                } else if !self.statistics.is_empty() {
                    let message = format!("no view allows the {statistic} of {}", quoted(&digest.column));
                    return Err(
                        Error::new(Status::NotGranted, message).hint("`timecrypt view list` shows what they allow.")
                    );
                }
            }
            line.push_value(&value.unwrap_or(Value::Null), Kind::Float8);
        }
        let mut streams: Vec<_> = digest.streams.iter().map(ToString::to_string).collect();
        streams.sort();
        for cell in [&digest.table, &digest.column, &streams.join("; ")] {
            line.push(Sort::Text, cell);
        }
        line.push_time(digest.times.start.micros(), None, None);
        line.push_time(digest.times.end.micros(), None, None);
        line.push(Sort::Number, &digest.left_out.to_string());
        Ok(())
    }
}

#[cfg(feature = "public-key")]
fn push_unverified(decryptor: &mut Decryptor, text: &str, line: &mut Line) -> Result<()> {
    match (!text.is_empty()).then(|| decryptor.decrypt(&text.parse()?)).transpose()? {
        None => line.push(Sort::Null, ""),
        Some(Unverified::Number(number)) => line.push(Sort::Number, &number),
        Some(Unverified::Equal(is_equal)) => line.push(Sort::Boolean, &is_equal.to_string()),
        Some(other) => line.push(Sort::Text, &other.to_string()),
    }
    Ok(())
}

fn summed_statistic(name: &str) -> Result<Statistic> {
    use Statistic::{Avg, Count, Stddev, StddevPop, Sum, VarPop, Variance};
    match name.trim().parse()? {
        statistic @ (Count | Sum | Avg | Stddev | Variance | StddevPop | VarPop) => Ok(statistic),
        _ => Err(Error::usage(format!("a digest does not hold {name}")).hint("`timecrypt query` can compute it.")),
    }
}

/// Each column's name, and what it holds.
fn survey(source: &Source) -> Result<Vec<(String, Content)>> {
    let not_psql = |what: String| {
        Error::failed(what).hint("Pipe in the output of `psql --csv -c 'SELECT timecrypt.sum(...) ...'`.")
    };
    let (mut columns, mut rows) = (Vec::new(), 0);
    each_row(source, 0, |row| {
        let mut contents = row.cells().map(|cell| Content::of(cell.text));
        if columns.is_empty() {
            columns.extend(row.cells().map(|cell| (cell.text.to_owned(), Content::Plain)));
            let is_header = contents.all(|content| content == Content::Plain);
            return if is_header { Ok(()) } else { Err(not_psql("the input has no header".into())) };
        }
        if row.width() != columns.len() {
            return Err(not_psql(format!("line {} has another number of cells than the header", row.line)));
        }
        rows += 1;
        columns.iter_mut().zip(contents).for_each(|((_, known), content)| *known = content.max(*known));
        Ok(())
    })?;
    match columns.iter().any(|(_, content)| *content != Content::Plain) {
        false if columns.is_empty() => Err(not_psql("the input is empty".into())),
        // Numbers that the store sent in place of digests must not pass for decrypted ones.
        false if rows > 0 => {
            Err(Error::new(Status::NotVerified, "the input has no digest, so nothing in it can be verified")
                .hint("Select a column of the type timecrypt.digest or a public-key column, and give psql --csv."))
        }
        _ => Ok(columns),
    }
}

fn sort_of(text: &str, form: Form) -> Sort {
    let is_number = Number::parse(text, Mark::Point).is_some() && serde_json::from_str::<f64>(text).is_ok();
    match form {
        Form::Bare if text.is_empty() => Sort::Null,
        Form::Bare if is_number => Sort::Number,
        _ => Sort::Text,
    }
}
