//! An owner lets a watch write one patient's heart rate and a doctor read its hourly averages, and
//! then revokes the doctor. Each has an identity of its own; for brevity they share a role on the store.
//!
//! `cargo run --release --example sharing`, with `TIMECRYPT_HOME` and `TIMECRYPT_STORE` set.

use std::io::Write;
use timecrypt::{
    Client, Column, Filter, Home, Kind, Leaks, Policy, Query, Selection, Statistic, StoreAddress, TableSpec, Timestamp,
    Writer,
};

type Outcome = Result<(), Box<dyn std::error::Error>>;

pub fn run(owner: &Client, store: &StoreAddress, out: &mut impl Write) -> Outcome {
    // Public keys are exchanged out of band.
    let folder = tempfile::tempdir()?;
    let guest = |name: &str| {
        let home = Home::create(folder.path().join(name))?;
        home.trust(owner.home().public_key()).map(|()| Client::new(home, store.clone()))
    };
    let (watch, doctor) = (guest("watch")?, guest("doctor")?);

    let columns = [Column::time("time"), Column::tag("patient", Kind::Text), Column::field("bpm", Kind::Float8)];
    let table = owner.create_table(&TableSpec::new("example_shared", columns))?;
    watch.home().accept_writing(table.owner(), table.name())?;
    table.add_writer(watch.home().public_key(), &Filter::all().tag("patient", ["ada"]), Writer::LIFETIME)?;
    let policy: Policy = r#"{"name": "doctor", "table": "example_shared", "where": {"patient": ["ada"]},
        "from": "2025-01-01T00:30:00Z", "resolution": "1h", "stats": ["avg"]}"#
        .parse()?;
    let reader = doctor.home().public_key().into();
    for note in [table.create_view(&policy)?, table.grant("doctor", &reader, Leaks::Refuse)?].concat() {
        writeln!(out, "owner: {note}")?;
    }

    // The watch seals each hour's envelope once its rows have passed that hour.
    let (start, worn) = ("2025-01-01T00:00:00Z".parse::<Timestamp>()?, watch.table(table.name())?);
    let mut spool = worn.spool()?;
    for minute in 0..200 {
        let time = Timestamp::from_micros(start.micros() + minute * 60_000_000);
        spool.push(time, &["ada".into()], &[(60 + minute / 30).into()])?;
    }
    worn.write(&mut spool)?;

    let (seen, average) = (doctor.table(table.name())?, Query::new(Selection::all()).measure("bpm", Statistic::Avg));
    let answer = seen.query(&average.clone().every("1h".parse()?))?;
    for row in answer.rows {
        writeln!(out, "doctor: {} average {}", row.time.unwrap_or(start), row.values[0])?;
    }
    for note in answer.notes {
        writeln!(out, "doctor: {note}")?;
    }
    if let Err(error) = seen.query(&average.clone().every("5m".parse()?)) {
        writeln!(out, "doctor: {}", error.message())?;
    }

    table.revoke("doctor", &reader)?;
    if let Err(error) = seen.query(&average) {
        writeln!(out, "doctor: {error}")?;
    }
    writeln!(out, "owner: re-keyed {} rows", table.rekey()?.rows)?;
    Ok(owner.drop_table(table.name())?)
}

fn main() -> Outcome {
    let store = StoreAddress::parse(&std::env::var("TIMECRYPT_STORE").unwrap_or_default())?;
    run(&Client::from_environment()?, &store, &mut std::io::stdout())
}
