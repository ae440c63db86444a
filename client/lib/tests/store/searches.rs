//! Finding rare rows by their extremes, and watching for new ones.

use crate::scene::{kind, minute, row, spec};
use crate::sharing::{UNCONFIRMED, UNVERIFIED, during, hosts, hour};
use crate::twin::{Question, Row, Twin};
use crate::values::scattered;
use rand::{Rng, SeedableRng, rngs::StdRng};
use std::time::Duration;
use timecrypt::*;

/// The time, host and `bytes` of each row, in order.
pub fn found(mut scan: Scan) -> Result<(Vec<String>, ReadCounts)> {
    let mut rows = Vec::new();
    while let Some(row) = scan.next_row()? {
        rows.push(format!("{} {} {}", row.time().micros(), row.stream().tag("host"), row.field(1)));
    }
    Ok((rows, scan.read()))
}

pub fn search(
    client: &Client,
    table: &Table,
    question: &Question,
    condition: &str,
) -> Result<(Vec<String>, ReadCounts)> {
    let condition = condition.parse().unwrap();
    found(client.snapshot().scan_where(
        table,
        &question.selection(),
        &["load", "bytes"],
        Order::Ascending,
        &condition,
    )?)
}

/// 40 days of ordinary rows, with a load up to 250, and a few far above and below that.
pub fn with_events(random: &mut StdRng) -> Vec<Row> {
    let mut rows = scattered(random, 0..960, 5000);
    for event in 0..8 {
        let at = random.random_range(0..rows.len());
        rows[at].1[1] = Value::Float(if event < 6 { 1000.0 + f64::from(event / 2) } else { -f64::from(event) });
    }
    rows
}

impl Twin {
    pub fn matching(&mut self, question: &Question, condition: &str) -> Vec<String> {
        let line = "concat_ws(' ', (extract(epoch FROM time) * 1e6)::int8, host, bytes)";
        let sql = format!("SELECT {line} FROM plain WHERE {} AND {condition}", question.filter());
        let mut lines =
            Vec::from_iter(timecrypt_testkit::text_rows(&mut self.plain, &sql).into_iter().flatten().flatten());
        lines.sort();
        lines
    }

    /// Gives the most chunks that a search for rare rows has read.
    pub fn check_searches(&mut self, client: &Client, table: &Table, question: &Question) -> u64 {
        let mut most = 0;
        for condition in ["load > 999", "load < 0", "load = 1001", "load >= 1000 and bytes < 500", "load > 5000"] {
            let (mut rows, read) =
                search(client, table, question, condition).unwrap_or_else(|error| panic!("{condition}: {error}"));
            assert!(rows.is_sorted_by_key(|row| row.split(' ').next().unwrap().to_owned()));
            rows.sort();
            assert_eq!(rows, self.matching(question, condition), "{condition} {question:?}");
            most = most.max(read.chunks);
        }
        for (top, order, reach) in
            [(Top::highest("load", 3), "DESC OFFSET 2", ">="), (Top::lowest("load", 4), "OFFSET 3", "<=")]
        {
            let (rows, read) =
                found(client.snapshot().scan_top(table, &question.selection(), &["load", "bytes"], &top).unwrap())
                    .unwrap();
            let last = format!(
                "(SELECT load FROM plain WHERE {} AND load IS NOT NULL ORDER BY load {order} LIMIT 1)",
                question.filter()
            );
            let (wanted, all) =
                (self.matching(question, &format!("load {reach} {last}")), self.matching(question, "true"));
            assert!(wanted.len() >= 3 && wanted.iter().all(|row| rows.contains(row)), "{top:?} {question:?}");
            assert!(rows.iter().all(|row| all.binary_search(row).is_ok()));
            most = most.max(read.chunks);
        }
        most
    }
}

#[test]
fn a_search_reads_all_unless_the_owner_allows_it_and_agrees_with_plaintext_either_way() {
    let (mut random, mut twin) = (StdRng::seed_from_u64(1), Twin::new(spec()).without_cache());
    twin.write(&with_events(&mut random));
    let (client, table, all) = (twin.client.clone(), twin.table.clone(), Question::default());
    let reader = twin.reader("some", &during(100..900));
    let (_, read) = search(&client, &table, &all, "load > 999").unwrap();
    assert!(read.chunks > 5000 && read.summaries + read.extremes == 0, "{read:?}");
    assert_eq!(kind(table.allow_search(true, Leaks::Refuse)), UNCONFIRMED);
    assert_eq!(kind(reader.table().allow_search(true, Leaks::Accept)), Some(ErrorKind::NotGranted));
    table.allow_search(true, Leaks::Accept).unwrap();

    let ragged = Question { from: Some(minute(100 * 60 + 30)), to: Some(minute(899 * 60 + 10)), ..all.clone() };
    for step in 0..6 {
        match step {
            0 => {}
            1 => twin.write(&[row("a", 7000, 4004), row("b", 30_000, -40)]),
            2 => twin.feed(&[row("b", 9000, 4400), row("a", 57_700, 4000)]),
            3 => twin.write_to_tail(&[row("b", 12_000, 4004)]),
            4 => {
                table.delete(&hosts(&["a"]), minute(6990)..hour(300)).unwrap();
                let sql = format!(
                    "DELETE FROM plain WHERE host = 'a' AND time >= '{}' AND time < '{}'",
                    minute(6990),
                    hour(300)
                );
                twin.plain.batch_execute(&sql).unwrap();
            }
            _ => twin.roll_up(0..96, 24),
        }
        let whole = Question { except: (step == 5).then(|| hour(0)..hour(96)).into_iter().collect(), ..all.clone() };
        for question in [&whole, &ragged, &ragged.of_hosts(&["b"])] {
            assert!(twin.check_searches(&client, &table, question) < 400, "step {step}");
        }
    }
    let theirs = reader.table();
    assert!(twin.check_searches(&reader.user.client(), &theirs, &ragged) < 400);
    let (common, _) = search(&client, &table, &ragged, "load > 100").unwrap();
    assert_eq!(common.len(), twin.matching(&ragged, "load > 100").len());
    let nulls = Top::highest("load", 1).nulls_first();
    let (rows, _) =
        found(client.snapshot().scan_top(&table, &ragged.selection(), &["load", "bytes"], &nulls).unwrap()).unwrap();
    assert_eq!(rows.len(), twin.matching(&ragged, "true").len());

    // With too few values, the top rows are also those from before there was the field.
    twin.add_column(&Column::field("later", Kind::Integer));
    twin.write(&[(hour(2000), vec!["a".into(), Value::Null, 1.into(), 1.into()])]);
    let (few, since) = (Top::lowest("later", 9), all.during(96..3000));
    let (rows, _) =
        found(client.snapshot().scan_top(&table, &since.selection(), &["later", "bytes"], &few).unwrap()).unwrap();
    assert_eq!(rows.len(), twin.matching(&since, "true").len());

    // The reader learns of the change before it has shown anything.
    table.allow_search(false, Leaks::Refuse).unwrap();
    let (_, read) = search(&reader.user.client(), &theirs, &ragged, "load > 999").unwrap();
    assert_eq!(read.summaries + read.extremes, 0);
}

const DAY: Duration = Duration::from_secs(86_400);

pub fn look(table: &Table, name: &str, lines: &mut Vec<String>) -> Result<Looked> {
    let mut watch =
        table.watch((name, hour(10)), Selection::all(), &["load", "bytes"], &"load > 240".parse().unwrap())?;
    watch.look(DAY, |matches| {
        lines.extend(
            matches.iter().map(|of| format!("{} {} {}", of.time.micros(), of.stream.tag("host"), of.fields[1])),
        );
        Ok::<_, Error>(())
    })
}

#[test]
fn a_watch_reports_each_match_once_whatever_becomes_of_it() {
    let (mut random, mut twin, mut told) = (StdRng::seed_from_u64(2), Twin::new(spec()), Vec::new());
    let (table, mut expected) = (twin.table.clone(), std::collections::BTreeSet::new());
    assert_eq!(look(&table, "high", &mut told).unwrap().as_of, None);
    for step in 0..12 {
        match step {
            0 | 6 => twin.write(&scattered(&mut random, step * 10..step * 10 + 60, 600)),
            1 | 7 => twin.write(&scattered(&mut random, 0..60, 100)),
            2 | 3 | 8 => twin.feed(&[row("a", 700 + step, 999), row("b", 5000, 990 + step), row("b", 5001, 1)]),
            4 => twin.write_to_tail(&[row("a", 650, 1000), row("new", 651, 1001)]),
            5 => drop(table.compact(Due::All).unwrap()),
            9 => drop(table.delete(&hosts(&["a"]), minute(1230)..minute(2430)).unwrap()),
            10 => table.add_statistics(&[Declaration::Trend("load".into())]).unwrap(),
            _ => twin.roll_up(0..24, 24),
        }
        // Each look is that of a new process.
        let looked = look(&twin.store.owner.client().table("t").unwrap(), "high", &mut told).unwrap();
        assert!(looked.as_of.is_some_and(|as_of| as_of <= Timestamp::now()));
        expected.extend(twin.matching(&Question::default().during(10..999), "load > 240"));
        told.sort();
        assert_eq!(told, Vec::from_iter(expected.iter().cloned()), "step {step}");
    }
    assert!(told.len() > 30);

    let (reader, mut theirs) = (twin.reader("early", &during(24..50)), Vec::new());
    look(&reader.table(), "high", &mut theirs).unwrap();
    twin.view("late", &during(50..999));
    twin.table.grant("late", &reader.key.into(), Leaks::Accept).unwrap();
    look(&reader.table(), "high", &mut theirs).unwrap();
    theirs.sort();
    let kept = format!("load > 240 AND NOT (host = 'a' AND time < '{}')", minute(2430));
    assert_eq!(theirs, twin.matching(&Question::default().during(24..999), &kept));

    // What it could not report, or the store has held back, comes at the next look.
    twin.write(&[row("a", 9000, 2000)]);
    let condition = "load > 240".parse().unwrap();
    let mut watch = table.watch(("high", hour(0)), Selection::all(), &["load"], &condition).unwrap();
    assert_eq!(kind(watch.look(DAY, |_| Err(Error::usage("full")))), Some(ErrorKind::Usage));
    assert_eq!(kind(look(&table, "high", &mut told)), Some(ErrorKind::AlreadyExists));
    drop(watch);
    twin.save("whole");
    twin.store_does(&format!("DELETE FROM $.chunks WHERE time = '{}'", hour(150)));
    assert_eq!(kind(look(&table, "high", &mut told)), UNVERIFIED);
    twin.restore("whole");
    look(&table, "high", &mut told).unwrap();
    assert_eq!(told[expected.len()..], [format!("{} a 2000", hour(150).micros())]);
}
