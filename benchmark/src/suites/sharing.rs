//! Granting a view, reading through one with a resolution, and a cohort's totals.

use timecrypt::{
    Access, Closing, Cohort, CohortQuery, Column, Filter, Kind, Leaks, Policy, Query, Selection, Statistic, Table,
    TableSpec, Timestamp,
};
use timecrypt_testkit::{Store, User};

use crate::Result;
use crate::answers::Answer;
use crate::bench::Bench;
use crate::health;
use crate::report::Row;
use crate::samples::{Unit, timed};
use crate::servers::{Plain, settle};

const STREAMS: usize = 1000;
const MEMBERS: usize = 100;
/// 2025-01-01.
const START: i64 = 1_735_689_600;

fn hour(hour: usize) -> Timestamp {
    Timestamp::from_seconds(START + 3600 * hour as i64)
}

/// Two decimals that differ by stream and hour.
fn reading(stream: usize, hour: usize) -> f64 {
    ((stream * 7919 + hour * 104_729) % 10_000) as f64 / 100.0
}

/// A new identity that trusts the store's owner.
fn reader(store: &Store) -> Result<User> {
    let reader = store.add_user();
    reader.client().home().trust(store.owner.client().home().public_key())?;
    Ok(reader)
}

/// The seconds that it takes to create a view and grant it. Then the table as `reader` has it.
fn share(table: &Table, policy: &str, reader: &User) -> Result<(f64, Table)> {
    let (policy, client): (Policy, _) = (policy.parse()?, reader.client());
    let (seconds, _) = timed(|| {
        table.create_view(&policy)?;
        Ok(table.grant(&policy.name, &client.home().public_key().into(), Leaks::Refuse)?)
    })?;
    table.set_access(&reader.role, Access::Read)?;
    Ok((seconds, client.table(table.name())?))
}

/// Each stream has a row a week, in windows of an hour. Tokens do not depend on the rows; sealing
/// the envelopes of the past does.
fn granting(bench: &mut Bench) -> Result {
    let streams = bench.scaled(STREAMS);
    let [seconds, bytes, with_envelopes] = bench.loads([Unit::Seconds, Unit::Bytes, Unit::Seconds], || {
        let store = Store::new();
        let (first, second) = (reader(&store)?, reader(&store)?);
        let fields = ["usage", "load"].map(|name| Column::field(name, Kind::Float8));
        let columns = [&[Column::time("time"), Column::tag("host", Kind::Text)][..], &fields].concat();
        let table = store.owner.client().create_table(&TableSpec::new("cpu", columns))?;
        let mut spool = table.spool()?;
        for (stream, at) in (0..streams).flat_map(|stream| (0..53).map(move |week| (stream, week * 168))) {
            spool.push(hour(at), &[format!("host{stream}").into()], &[reading(stream, at).into(), 1.0.into()])?;
        }
        table.write(&mut spool)?;
        settle(&store.database)?;

        let terms =
            r#""table": "cpu", "fields": ["usage"], "by": "host", "stats": ["avg"], "from": "2025-01-01", "to": "2026-01-01""#;
        let (seconds, shared) = share(&table, &format!(r#"{{"name": "year", {terms}}}"#), &first)?;
        let bytes = store.owner.sql().query_one("SELECT sum(octet_length(token))::float8 FROM tc_cpu.tokens", &[])?;
        let daily = format!(r#"{{"name": "daily", "resolution": "1d", {terms}}}"#);
        let (with_envelopes, by_day) = share(&table, &daily, &second)?;

        let by_host = Query::new(Selection::all().to(hour(50 * 168))).measure("usage", Statistic::Avg).by("host");
        let expected = Answer::of_query(&table, &by_host)?;
        for shared in [shared, by_day] {
            Answer::of_query(&shared, &by_host)?.assert_agrees(&expected);
        }
        Ok([seconds, bytes.try_get(0)?, with_envelopes])
    })?;
    let measure = format!("Sharing: create and grant a year of one field's averages over {streams} streams");
    bench.report(Row::under(&measure, seconds.clone(), 1.0));
    bench.report(Row::under("Sharing: the token of that view", bytes, 1.3e6));
    let measure = "Sharing: the same per day, which seals 52 past buckets a stream, against no resolution";
    bench.report(Row::within(measure, [with_envelopes, seconds], None));
    Ok(())
}

fn reading_envelopes(bench: &mut Bench) -> Result {
    let store = Store::new();
    let (table, doctor) = (store.owner.client().create_table(&health::spec())?, reader(&store)?);
    let mut spool = table.spool()?;
    for (time, bpm) in health::points(bench.scaled(health::POINTS)) {
        spool.push(time, &[health::PATIENT.into()], &[bpm.into()])?;
    }
    table.write(&mut spool)?;
    let policy = r#"{"name": "doctor", "table": "heart", "fields": ["bpm"], "resolution": "1h", "stats": ["avg"]}"#;
    let (_, shared) = share(&table, policy, &doctor)?;
    table.seal_envelopes(&Filter::all(), Closing::Idle)?;
    table.refresh_rollups()?;
    settle(&store.database)?;

    let hourly = Query::new(Selection::all()).measure("bpm", Statistic::Avg).every("1h".parse()?);
    let times = bench.queries(|| Answer::of_query(&shared, &hourly), || Answer::of_query(&table, &hourly))?;
    bench.report(Row::within("Sharing: hourly averages through a view per hour, against the owner's", times, 1.2));
    Ok(())
}

/// Each member has an identity, a role and a table with a month of hourly readings.
fn cohort(bench: &mut Bench) -> Result {
    let (store, mut plain) = (Store::new(), Plain::new("meter", "time timestamptz NOT NULL, kwh float8")?);
    let members: Vec<_> = (0..bench.scaled(MEMBERS).max(3)).map(|_| store.add_user()).collect();
    let key = |user: &User| user.client().home().public_key().to_string();
    let cohort: Cohort = format!(
        r#"{{"name": "street", "analyst": {:?}, "members": {:?}, "fields": ["kwh"], "resolution": "1d", "from": "2025-01-01"}}"#,
        key(&store.owner),
        members.iter().map(key).collect::<Vec<_>>()
    )
    .parse()?;

    let (hours, mut csv) = (31 * 24, String::new());
    for (number, member) in members.iter().enumerate() {
        let client = member.client();
        let table = client
            .create_table(&TableSpec::new("meter", [Column::time("time"), Column::field("kwh", Kind::Float8)]))?;
        let mut spool = table.spool()?;
        for at in 0..hours {
            spool.push(hour(at), &[], &[reading(number, at).into()])?;
            csv += &format!("{},{}\n", hour(at), reading(number, at));
        }
        // A later row closes the last day.
        spool.push(hour(hours + 1), &[], &[0.0.into()])?;
        table.write(&mut spool)?;
        client.join_cohort(&cohort, &table, &Filter::all(), true, Leaks::Refuse)?;
        client.publish(&client.memberships()?[0], Closing::Passed)?;
    }
    plain.empty()?;
    plain.timed_copy("FORMAT csv", csv.as_bytes())?;
    settle(&store.database)?;

    let (analyst, mut month) = (store.owner.client(), CohortQuery::default());
    (month.measures, month.to) = (vec![("kwh".into(), Statistic::Sum)], Some(hour(hours)));
    let [times, _] = bench.queries(
        || Ok(Answer::of(&analyst.query_cohort(&cohort, &month)?)),
        || plain.answer("SELECT time_bucket('1 day', time), sum(kwh) FROM meter GROUP BY 1 ORDER BY 1"),
    )?;
    bench.report(Row::under(&format!("Sharing: a month of daily totals of {} members", members.len()), times, 1.0));
    Ok(())
}

pub fn run(bench: &mut Bench) -> Result {
    granting(bench)?;
    reading_envelopes(bench)?;
    cohort(bench)
}
