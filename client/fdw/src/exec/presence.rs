//! Finds the groups that have rows, for a reader whose views may not open the number of rows.

use crate::shape::Shape;
use timecrypt::{Answer, ErrorKind, Query, Result, Statistic, View};

/// A column and a statistic that `view` opens wherever it holds a stream.
fn probe(view: &View, shape: &Shape) -> Option<(String, Statistic)> {
    let time = shape.time().column.name.clone();
    if view.counts_rows {
        Some((time, Statistic::Count))
    } else if view.stats.contains(&"min") {
        Some((time, Statistic::Min))
    } else {
        let is_shared = |name: &String| view.fields.as_ref().is_none_or(|fields| fields.contains(name));
        let mut fields =
            shape.table.readable_columns().into_iter().filter(|column| column.role == timecrypt::Role::Field);
        fields
            .find(|field| field.kind.is_number() && is_shared(&field.name))
            .map(|field| (field.name, Statistic::Count))
    }
}

/// What to ask in place of nothing, so that each view is covered. It is empty for an identity that
/// has only points.
pub fn probes(shape: &Shape) -> Vec<(String, Statistic)> {
    let (views, mut probes) = (shape.views(), Vec::new());
    if views.iter().any(|view| view.resolution.is_some()) {
        for probe in views.iter().filter_map(|view| probe(view, shape)) {
            if !probes.contains(&probe) {
                probes.push(probe);
            }
        }
    }
    probes
}

/// The answer to `query`, or with `probes` the groups that any of them finds.
pub fn ask(
    probes: &[(String, Statistic)],
    query: &Query<'_>,
    run: impl Fn(&Query<'_>) -> Result<Answer>,
) -> Result<Answer> {
    if probes.is_empty() {
        return run(query);
    }
    union(probes.iter().map(|(of, statistic)| run(&query.clone().measure(of, *statistic))))
}

/// The groups that any of `answers` has. A probe's view may lack the streams or times that were asked for.
fn union(answers: impl Iterator<Item = Result<Answer>>) -> Result<Answer> {
    let is_refusal = |error: &timecrypt::Error| error.kind() == ErrorKind::NotGranted;
    let joined = answers.reduce(|all, more| match (all, more) {
        (Ok(mut all), Ok(more)) => {
            all.notes.retain(|note| more.notes.contains(note));
            all.read += more.read;
            all.rows.extend(more.rows);
            Ok(all)
        }
        (other, Err(error)) | (Err(error), other) if is_refusal(&error) => other,
        (Err(error), _) | (_, Err(error)) => Err(error),
    });
    let mut answer = joined.unwrap_or_else(|| unreachable!("there is a probe"))?;
    answer.rows.iter_mut().for_each(|row| row.values.clear());
    answer.rows.sort_by(|a, b| (a.time, &a.tags).cmp(&(b.time, &b.tags)));
    answer.rows.dedup();
    Ok(answer)
}
