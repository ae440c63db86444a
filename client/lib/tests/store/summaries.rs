//! Extremes from summaries: few of them, and never a stale one.

use crate::scene::{minute, row, rows, spec};
use crate::sharing::{during, hosts};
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
    let mut twin = summarised(&["a"], 200).without_cache();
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
    twin.store_does("CREATE TEMP TABLE stale AS TABLE $.nodes");
    twin.table.delete(&hosts(&["a"]), minute(69_000)..minute(90_002)).unwrap();
    twin.store_does(&format!("DELETE FROM plain WHERE time >= '{}' AND time < '{}'", minute(69_000), minute(90_002)));
    twin.store_does(
        "UPDATE $.nodes n SET digests = s.digests, extremes = s.extremes FROM stale s WHERE n.children = s.children",
    );
    check(&mut twin, 160);

    // Rows that fill a closed bucket on a chain of their own are summarised as well.
    let before = opened(&twin.check(&extremes()));
    for hours in [1201..1203, 1203..1220] {
        twin.write(&rows("a", hours.map(|hour| hour * 60)));
        twin.table.refresh_rollups().unwrap();
    }
    assert!(opened(&twin.check(&extremes())) <= before + 1);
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
