//! Single-row INSERTs through the gateway, each in a transaction of its own: alone, in a crowd, and into new streams.

use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use timecrypt_testkit::connect;
use timecrypt_testkit::gateway::Gateway;

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::grid::after;
use crate::report::Row;
use crate::samples::{Samples, Unit, timed};
use crate::servers::Plain;

const COLUMNS: &str = "time timestamptz NOT NULL, device text, reading float8";
const TOTALS: &str = r#"SELECT device, count(*), sum(reading) FROM readings GROUP BY 1 ORDER BY device COLLATE "C""#;
/// What the readers ask again and again.
const DASHBOARD: &str =
    "SELECT time_bucket('1 minute', time), avg(reading) FROM readings WHERE device = '0' GROUP BY 1";
const SESSIONS: usize = 32;
const READERS: usize = 2;
/// Each side's rows are cut into this many turns.
const TURNS: usize = 3;

/// Who writes what in one turn.
#[derive(Clone, Copy)]
struct Load {
    sessions: usize,
    readers: usize,
    rows: usize,
    makes_streams: bool,
}

/// One side's sessions, and the seconds of its turns, its commits and its readers' queries.
struct Side {
    sessions: Vec<postgres::Client>,
    samples: [Vec<f64>; 3],
}

impl Side {
    fn write(session: &mut postgres::Client, (number, first): (usize, usize), load: Load) -> Result<Vec<f64>> {
        let insert = |row: usize| {
            let device = if load.makes_streams { format!("{number}-{row}") } else { number.to_string() };
            let sql = format!("INSERT INTO readings VALUES ('{}', '{device}', {})", after(row as i64), row % 97);
            Ok(timed(|| Ok(session.batch_execute(&sql)?))?.0)
        };
        (first..first + load.rows).map(insert).collect()
    }

    fn turn(&mut self, load: Load, first: usize) -> Result {
        let (writers, readers) = self.sessions.split_at_mut(load.sessions);
        let (start, is_over) = (&Barrier::new(load.sessions + 1), &AtomicBool::new(false));
        std::thread::scope(|scope| {
            let readers = Vec::from_iter(readers.iter_mut().map(|session| {
                let query = move || timed(|| Answer::of_sql(session, DASHBOARD)).expect("a reader failed").0;
                scope.spawn(|| Vec::from_iter(std::iter::repeat_with(query).take_while(|_| !is_over.load(Relaxed))))
            }));
            let writers = Vec::from_iter(writers.iter_mut().enumerate().map(|(number, session)| {
                scope.spawn(move || {
                    start.wait();
                    Self::write(session, (number, first), load).expect("a writer failed")
                })
            }));
            start.wait();
            let (seconds, commits) = timed(|| Ok(Vec::from_iter(writers.into_iter().map(|writer| writer.join()))))?;
            is_over.store(true, Relaxed);
            self.samples[0].push(seconds / (load.sessions * load.rows) as f64);
            self.samples[1].extend(commits.into_iter().flat_map(|seconds| seconds.expect("a writer failed")));
            self.samples[2].extend(readers.into_iter().flat_map(|reader| reader.join().expect("a reader failed")));
            Ok(())
        })
    }
}

/// For each side: the seconds that a turn takes for a row, those of each commit, and those of each query.
fn measure(load: Load) -> Result<[[Samples; 2]; 3]> {
    let (gateway, mut plain) = (Gateway::new(), Plain::new("readings", COLUMNS)?);
    gateway.sql().batch_execute(&format!("CREATE TABLE readings ({COLUMNS})"))?;
    plain.empty()?;
    plain.execute("CREATE INDEX ON readings (device, time DESC)")?;
    let mut sides = [gateway.url.clone(), plain.database.admin_url()].map(|url| Side {
        sessions: (0..load.sessions + load.readers).map(|_| connect(&url)).collect(),
        samples: Default::default(),
    });
    sides[0].sessions.iter_mut().try_for_each(|session| session.batch_execute("SET timecrypt.cache_size TO '64MB'"))?;
    for side in &mut sides {
        side.turn(Load { rows: 3, ..load }, 0)?;
        side.samples = Default::default();
    }
    for turn in 0..TURNS {
        sides.iter_mut().try_for_each(|side| side.turn(load, 3 + turn * load.rows))?;
    }
    Answer::of_sql(&mut gateway.sql(), TOTALS)?.assert_agrees(&plain.answer(TOTALS)?);
    Ok([0, 1, 2].map(|at| sides.each_ref().map(|side| Samples::of(Unit::Seconds, side.samples[at].clone()))))
}

pub fn run(bench: &mut Bench) -> Result {
    let alone = Load { sessions: 1, readers: 0, rows: bench.scaled(3000), makes_streams: false };
    let [rows, ..] = measure(alone)?;
    bench.report(Row::within("Inserts: a row from one session", rows, 1.5));

    let crowd =
        Load { sessions: bench.scaled(SESSIONS).max(2), readers: READERS, rows: bench.scaled(300).max(20), ..alone };
    let [rows, _, queries] = measure(crowd)?;
    bench.report(Row::within("Inserts: a row from 32 sessions, beside two readers", rows, 2.0));
    bench.report(Row::within("Inserts: those readers' query", queries, 2.0));

    let [rows, commits, _] = measure(Load { readers: 0, rows: bench.scaled(10), makes_streams: true, ..crowd })?;
    bench.report(Row::within("Inserts: a row of a new stream, from 32 sessions", rows, None));
    let slowest = commits.map(|commits| Samples::one(Unit::Seconds, commits.highest()));
    bench.report(Row::within("Inserts: the slowest of those commits", slowest, 5.0));
    Ok(())
}
