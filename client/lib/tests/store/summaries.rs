//! Extremes from summaries: few of them, and never a stale or forged one.

use crate::scene::{kind, minute, row, rows, spec};
use crate::sharing::{UNVERIFIED, during, hosts, hour};
use crate::twin::{Question, Twin};
use timecrypt::Statistic::*;
use timecrypt::*;

fn extremes() -> Question {
    Question { by: vec!["host"], ..Question::of("bytes", &[Min, Max, First, Last]) }
}

/// A row of each host every three hours.
fn summarised(hosts: &[&str], days: i64) -> Twin {
    let mut twin = Twin::new(spec());
    hosts.iter().for_each(|host| twin.write(&rows(host, (0..days * 1440).step_by(180))));
    twin.table.refresh_rollups().unwrap();
    twin
}

fn opened(answer: &Answer) -> u64 {
    assert_eq!(answer.read.chunks, 0);
    answer.read.summaries + answer.read.extremes
}

#[test]
fn whole_windows_take_few_summaries_however_the_rows_change() {
    let mut twin = summarised(&["a"], 200);
    // Of 1,600 records: at most 7 for each part of a day, 31 days on each side, and 6 of 32 days.
    let check = |twin: &mut Twin, most: u64| {
        for question in [extremes(), extremes().during(7..4700), extremes().during(1000..1900)] {
            let answer = twin.check(&question);
            assert!(answer.read.summaries > 0 && opened(&answer) <= most, "{:?}", answer.read);
        }
        twin.check(&extremes().per("1d"));
        twin.check(&extremes().per("1w"));
    };
    check(&mut twin, 82);

    twin.write(&[row("a", 70_001, 9999), row("a", 70_002, -9999)]);
    twin.write_to_tail(&[row("a", 90_001, 10_000)]);
    twin.check(&extremes());
    twin.table.compact(Due::All).unwrap();
    check(&mut twin, 84);

    // A store that keeps the summaries of deleted records has no use of them.
    twin.table.refresh_rollups().unwrap();
    twin.store_does("CREATE TEMP TABLE stale AS TABLE $.summaries");
    twin.table.delete(&hosts(&["a"]), minute(69_000)..minute(90_002)).unwrap();
    twin.store_does(&format!("DELETE FROM plain WHERE time >= '{}' AND time < '{}'", minute(69_000), minute(90_002)));
    twin.store_does("INSERT INTO $.summaries TABLE stale ON CONFLICT DO NOTHING");
    check(&mut twin, 160);
    twin.table.refresh_rollups().unwrap();
    check(&mut twin, 82);

    // Rows that fill a closed bucket on a chain of their own are summarised as well.
    let before = opened(&twin.check(&extremes()));
    for hours in [1201..1203, 1203..1220] {
        twin.write(&rows("a", hours.map(|hour| hour * 60)));
        twin.table.refresh_rollups().unwrap();
    }
    assert!(opened(&twin.check(&extremes())) <= before + 1);
}

#[test]
fn a_changed_or_swapped_summary_does_not_verify_and_a_lost_one_is_not_missed() {
    let mut twin = summarised(&["a", "b"], 6);
    twin.store_does("CREATE TEMP TABLE sound AS TABLE $.summaries");
    let (daily, a) = (extremes().per("1d"), twin.stream("a"));
    let one = format!("stream = {a} AND width = 24 AND time = '{}'", hour(48));
    let summary: Vec<u8> = twin.plain.query_one(&format!("SELECT summary FROM sound WHERE {one}"), &[]).unwrap().get(0);

    // The store passes over what it can tell is wrong, and the reader must catch the rest.
    let mut refused = 0;
    for at in 0..summary.len() {
        let flipped = format!("set_byte(sound.summary, {at}, get_byte(sound.summary, {at}) # 2)");
        twin.store_does(&format!(
            "UPDATE $.summaries SET summary = (SELECT {flipped} FROM sound WHERE {one}) WHERE {one}"
        ));
        let question = daily.during(24..96).of_hosts(&["a"]);
        match twin.table.query(&question.query()) {
            Ok(answer) => twin.compare(&question, &answer).unwrap(),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Unverified, "{at}: {error}");
                refused += 1;
            }
        }
    }
    assert!(refused > 64, "{refused}");

    // Another day's and another stream's sealed cells, under this summary's run and salt.
    let head = summary.len() - 3 * 64;
    for other in [format!("stream = {a} AND time = '{}'", hour(72)), format!("stream <> {a} AND time = '{}'", hour(48))]
    {
        let cells =
            format!("SELECT substr(summary, length(summary) - 3 * 64 + 1) FROM sound WHERE width = 24 AND {other}");
        let run = format!("SELECT substr(summary, 1, {head}) FROM sound WHERE {one}");
        twin.store_does(&format!("UPDATE $.summaries SET summary = ({run}) || ({cells}) WHERE {one}"));
        assert_eq!(kind(twin.table.query(&daily.query())), UNVERIFIED, "{other}");
    }

    twin.store_does("DELETE FROM $.summaries");
    assert_eq!(twin.check(&daily).read.summaries, 0);
}

#[test]
fn a_view_reads_the_summaries_within_it_and_records_at_its_ends() {
    let mut twin = summarised(&["a"], 10);
    for (name, members) in [("records", r#""stats": ["max"]"#), ("envelopes", r#""resolution": "6h""#)] {
        let reader = twin.reader(name, &format!("{members}, {}", during(36..132)));
        twin.table.refresh_rollups().unwrap();
        let answer = reader.table().query(&extremes().query()).unwrap();
        twin.compare(&extremes().during(36..132), &answer).unwrap();
        assert_eq!(answer.read.summaries, 3, "{name}");

        // Neither of two views that meet within a day has the key of that day.
        twin.view(&format!("{name} after"), &format!("{members}, {}", during(132..204)));
        twin.grant(&format!("{name} after"), &reader).unwrap();
        twin.check_as(&reader.table(), &extremes(), &extremes().during(36..204));
    }
}
