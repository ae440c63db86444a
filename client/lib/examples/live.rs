//! Writes readings one by one, as a sensor would, and compacts them afterwards.
//!
//! `cargo run --release --example live`, with `TIMECRYPT_HOME` and `TIMECRYPT_STORE` set.

use std::io::Write;
use std::time::Duration;
use timecrypt::{Client, Column, Due, Kind, LiveOptions, Query, Selection, Statistic, TableSpec, Timestamp};

type Outcome = Result<(), Box<dyn std::error::Error>>;

pub fn run(client: &Client, out: &mut impl Write) -> Outcome {
    let columns = [Column::time("time"), Column::field("watts", Kind::Integer)];
    let table = client.create_table(&TableSpec::new("example_meter", columns))?;

    let mut options = LiveOptions::default();
    options.flush_age = Duration::from_millis(50);
    let writer = table.live_writer(&table.columns(), options)?;
    for watts in 1..=20_i64 {
        writer.push(Timestamp::now(), &[], &[watts.into()])?;
        std::thread::sleep(Duration::from_millis(10));
    }
    writeln!(out, "wrote {} rows", writer.close()?.rows)?;

    // Small flushes go to the tail. Compacting gives them digests, and changes no answer.
    let total = Query::new(Selection::all()).measure("watts", Statistic::Sum);
    writeln!(out, "sum from the tail: {}", table.query(&total)?.rows[0].values[0])?;
    table.compact(Due::All)?;
    writeln!(out, "sum from digests: {}", table.query(&total)?.rows[0].values[0])?;
    Ok(client.drop_table(table.name())?)
}

fn main() -> Outcome {
    run(&Client::from_environment()?, &mut std::io::stdout())
}
