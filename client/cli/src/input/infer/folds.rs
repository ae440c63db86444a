//! Tells the two passes through a repeated hour apart, by the order of a stream's rows.
//!
//! A *visit* is a run of a stream's rows inside one repeated hour. It is settled if its times go
//! back exactly once, if it is one time twice over, as in hourly data, or if each time comes in a pair of
//! rows and none does outside such an hour. Rows are known by their numbers.

use std::cmp::Ordering;

use foldhash::HashMap;

use crate::error::Error;
use crate::input::options::Pass;
use crate::input::value::time::Moment;
use crate::terminal::quoted;

struct Settled {
    first: u64,
    turn: Turn,
    last: u64,
    newest_first: bool,
}

/// The rows of a visit that belong to the pass which the file has second.
enum Turn {
    From(u64),
    EachOf(Vec<u64>),
}

struct Visit {
    /// Where the stream was before the visit.
    before: Option<i64>,
    /// The first and the latest time, both read as the earlier pass.
    start: i64,
    time: i64,
    /// How far the clocks went back.
    shift: i64,
    first: u64,
    last: u64,
    /// How many steps went forward and backward, with the latest row of each.
    forward: (u64, u64),
    backward: (u64, u64),
    /// The rows, as long as all have the same time.
    level: Vec<u64>,
    rows: usize,
    /// The second row of each pair, as long as the rows come in pairs.
    seconds: Option<Vec<u64>>,
}

impl Visit {
    fn settle(self, after: Option<i64>) -> Option<Settled> {
        let from_later = self.before.map(|before| before > self.start);
        let to_earlier = after.map(|after| after < self.start);
        let newest_first = match (from_later, to_earlier) {
            (Some(entry), Some(exit)) if entry != exit => return None,
            (Some(newest_first), _) | (_, Some(newest_first)) => newest_first,
            (None, None) => self.backward.0 > self.forward.0.max(1),
        };
        let turn = match if newest_first { self.forward } else { self.backward } {
            (1, row) => Turn::From(row),
            (0, _) if !self.level.is_empty() && self.level.len().is_multiple_of(2) => {
                Turn::From(self.level[self.level.len() / 2])
            }
            (0, _) if self.rows.is_multiple_of(2) => Turn::EachOf(self.seconds?),
            _ => return None,
        };
        Some(Settled { first: self.first, turn, last: self.last, newest_first })
    }
}

#[derive(Default)]
struct Stream {
    time: Option<i64>,
    /// Its latest time outside a repeated hour, and whether those times have gone forward, and backward.
    clear: Option<i64>,
    has_gone: [bool; 2],
    visit: Option<Visit>,
    settled: Vec<Settled>,
    /// It has a time twice outside a repeated hour, so a pair may be two series.
    has_twins: bool,
}

impl Stream {
    fn leave(&mut self, after: Option<i64>) {
        self.settled.extend(self.visit.take().and_then(|visit| visit.settle(after)));
    }
}

/// The error for a row whose pass nothing shows.
pub fn unsettled(time: &str) -> Error {
    Error::failed(format!("the clocks showed {} twice, and the rows do not tell which this is", quoted(time)))
        .hint("Give --repeated-hour earlier or later. If the file holds several series, --tag may settle it.")
}

/// The most rows with one and the same time that are split between the passes.
const MAX_LEVEL: usize = 10_000;

/// A row's stream by its tags, and by its fields of text as well, since several series often come without tags.
pub type Streams = [u64; 2];

/// Goes by the tags. Where those show nothing, or their rows are in no order, it goes by the finer streams.
#[derive(Default)]
pub struct Passes([Folds; 2]);

impl Passes {
    /// Takes the rows of the whole input, in its order.
    pub fn add(&mut self, streams: Streams, row: u64, moment: Moment) {
        self.0.iter_mut().zip(streams).for_each(|(folds, stream)| folds.add(stream, row, moment));
    }

    pub fn finish(self) -> Self {
        Self(self.0.map(Folds::finish))
    }

    /// The pass of a row, if the order of the rows shows it.
    pub fn of(&self, streams: Streams, row: u64) -> Option<Pass> {
        let [by_tags, by_texts] = [0, 1].map(|at| self.0[at].pass(streams[at], row));
        let is_mixed = self.0[0].0.get(&streams[0]).is_some_and(|stream| stream.has_gone == [true; 2]);
        if is_mixed { by_texts.or(by_tags) } else { by_tags.or(by_texts) }
    }
}

#[derive(Default)]
struct Folds(HashMap<u64, Stream>);

impl Folds {
    fn add(&mut self, stream: u64, row: u64, moment: Moment) {
        let stream = self.0.entry(stream).or_default();
        let (Moment::At(time) | Moment::Repeated { earlier: time, .. }) = moment;
        if let Some(before) = matches!(moment, Moment::At(_)).then(|| stream.clear.replace(time)).flatten() {
            stream.has_gone = [stream.has_gone[0] || before < time, stream.has_gone[1] || time < before];
        }
        match (moment, &mut stream.visit) {
            (Moment::At(_), _) => {
                stream.has_twins |= stream.time == Some(time);
                stream.leave(Some(time));
            }
            (_, Some(visit)) if (time - visit.start).abs() < visit.shift => {
                match time.cmp(&visit.time) {
                    Ordering::Greater => visit.forward = (visit.forward.0 + 1, row),
                    Ordering::Less => visit.backward = (visit.backward.0 + 1, row),
                    Ordering::Equal => {}
                }
                let level = time == visit.time && (1..MAX_LEVEL).contains(&visit.level.len());
                if level {
                    visit.level.push(row)
                } else {
                    visit.level.clear()
                }
                let is_second = visit.rows % 2 == 1;
                visit.seconds.take_if(|_| is_second != (time == visit.time));
                visit.seconds.iter_mut().filter(|_| is_second).for_each(|seconds| seconds.push(row));
                (visit.time, visit.last, visit.rows) = (time, row, visit.rows + 1);
            }
            (Moment::Repeated { later, .. }, _) => {
                stream.leave(Some(time));
                stream.visit = Some(Visit {
                    before: stream.time,
                    start: time,
                    time,
                    shift: later - time,
                    first: row,
                    last: row,
                    forward: (0, 0),
                    backward: (0, 0),
                    level: vec![row],
                    rows: 1,
                    seconds: Some(Vec::new()),
                });
            }
        }
        stream.time = Some(time);
    }

    fn finish(mut self) -> Self {
        self.0.values_mut().for_each(|stream| stream.leave(None));
        self
    }

    fn pass(&self, stream: u64, row: u64) -> Option<Pass> {
        let Stream { settled, has_twins, .. } = self.0.get(&stream)?;
        let visit =
            settled.get(settled.partition_point(|visit| visit.last < row)).filter(|visit| visit.first <= row)?;
        let is_second = match &visit.turn {
            Turn::From(turn) => row >= *turn,
            Turn::EachOf(_) if *has_twins => return None,
            Turn::EachOf(seconds) => seconds.binary_search(&row).is_ok(),
        };
        Some(if is_second == visit.newest_first { Pass::Earlier } else { Pass::Later })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Minutes from 120 to 179 are shown twice. The result has a letter for each such row.
    fn passes(minutes: &[i64]) -> String {
        let repeated = |minute: &i64| (120..180).contains(minute);
        let mut folds = Folds::default();
        for (row, &minute) in (1..).zip(minutes) {
            let moment = match minute {
                ..120 => Moment::At(minute),
                180.. => Moment::At(minute + 60),
                _ => Moment::Repeated { earlier: minute, later: minute + 60 },
            };
            folds.add(0, row, moment);
        }
        let folds = folds.finish();
        let letter = |row| folds.pass(0, row).map_or('?', |pass| if pass == Pass::Earlier { 'e' } else { 'l' });
        (1..).zip(minutes).filter(|(_, minute)| repeated(minute)).map(|(row, _)| letter(row)).collect()
    }

    #[test]
    fn the_order_of_rows_settles_the_pass() {
        assert_eq!(passes(&[90, 120, 150, 120, 150, 180]), "eell");
        assert_eq!(passes(&[180, 150, 120, 150, 120, 90]), "llee");
        assert_eq!(passes(&[60, 120, 120, 180]), "el");
        assert_eq!(passes(&[180, 120, 120, 60]), "le");
        assert_eq!(passes(&[120, 150, 150, 120]), "eeel");
        assert_eq!(passes(&[60, 120, 120, 180, 60, 120, 120, 180]), "elel");
        assert_eq!(passes(&[90, 120, 120, 150, 150, 180]), "elel");
        assert_eq!(passes(&[180, 150, 150, 120, 120, 90]), "lele");
    }

    #[test]
    fn anything_else_stays_open() {
        assert_eq!(passes(&[90, 150, 180]), "?");
        assert_eq!(passes(&[90, 120, 150, 180]), "??");
        assert_eq!(passes(&[90, 90, 120, 120, 150, 150, 180, 180]), "????");
        assert_eq!(passes(&[90, 120, 120, 150, 180]), "???");
        assert_eq!(passes(&[90, 120, 120, 120, 150, 180]), "????");
        assert_eq!(passes(&[90, 150, 120, 60]), "??");
    }
}
