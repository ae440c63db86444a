//! Writes two days of heart rates in one batch, and reads verified statistics and points.
//!
//! `cargo run --release --example statistics`, with `TIMECRYPT_HOME` and `TIMECRYPT_STORE` set.

use std::io::Write;
use timecrypt::{Client, Column, Kind, Order, Query, Selection, Statistic, TableSpec, Timestamp};

type Outcome = Result<(), Box<dyn std::error::Error>>;

pub fn run(client: &Client, out: &mut impl Write) -> Outcome {
    let columns = [Column::time("time"), Column::tag("patient", Kind::Text), Column::field("bpm", Kind::Float8)];
    let table = client.create_table(&TableSpec::new("example_heart", columns))?;

    let start: Timestamp = "2025-01-01T00:00:00Z".parse()?;
    let mut spool = table.spool()?;
    for (patient, resting) in [("ada", 55), ("ben", 70)] {
        for minute in 0..2 * 24 * 60 {
            let time = Timestamp::from_micros(start.micros() + minute * 60_000_000);
            spool.push(time, &[patient.into()], &[(resting + minute % 10).into()])?;
        }
    }
    writeln!(out, "wrote {} rows", table.write(&mut spool)?.rows)?;

    let daily = Query::new(Selection::all()).measure("bpm", Statistic::Avg).measure("bpm", Statistic::Max);
    for row in table.query(&daily.by("patient").every("1d".parse()?))?.rows {
        let day = row.time.unwrap_or(start);
        writeln!(out, "{day} {}: average {}, at most {}", row.tags[0], row.values[0], row.values[1])?;
    }

    let mut latest = table.scan(&Selection::all().tag("patient", ["ada"]), &["bpm"], Order::Latest)?;
    while let Some(row) = latest.next_row()? {
        writeln!(out, "latest of {}: {} at {}", row.stream(), row.field(0), row.time())?;
    }
    // An open scan holds a transaction, for which dropping the table would wait.
    drop(latest);
    Ok(client.drop_table(table.name())?)
}

fn main() -> Outcome {
    run(&Client::from_environment()?, &mut std::io::stdout())
}
