//! Digests that a user sums in SQL.

use crate::scene::{kind, minute, rows, spec, totals};
use crate::twin::{Question, Twin};
use std::time::Duration;
use timecrypt::Statistic::*;
use timecrypt::*;

#[test]
fn an_opened_digest_says_what_it_covers() {
    let mut twin = Twin::new(spec());
    twin.write(&[rows("a", 0..600), rows("b", 0..300)].concat());
    let mut opener = DigestOpener::new(&twin.store.owner.client());
    let mut open = |twin: &mut Twin, from: &str| opener.open(&twin.store_says(&format!("SELECT timecrypt.sum{from}")));

    let all = open(&mut twin, "(bytes) FROM $.digests").unwrap();
    assert_eq!((&all.table[..], &all.column[..], all.streams.len()), ("t", "bytes", 2));
    assert_eq!((all.times.clone(), all.records, all.left_out), (minute(0)..minute(600), 15, 0));
    let expected = twin.check(&Question::of("bytes", &[Count, Sum, Variance])).rows.remove(0).values;
    assert_eq!([Count, Sum, Variance].map(|statistic| all.statistic(statistic).unwrap()), expected[..]);
    assert_eq!(all.statistic(Max), None);

    let with_hole = open(&mut twin, "(rows) FROM $.digests WHERE seq <> 3").unwrap();
    assert_eq!((with_hole.statistic(Count), with_hole.left_out), (Some(780.into()), 2));

    for forged in [
        "(bytes) FROM $.digests, generate_series(1, 2)",
        "(d) FROM $.digests, unnest(ARRAY[load, bytes]) d",
        "(timecrypt.digest(set_byte(bytes::bytea, 40, get_byte(bytes::bytea, 40) # 1))) FROM $.digests WHERE seq = 9",
    ] {
        assert_eq!(kind(open(&mut twin, forged)), Some(ErrorKind::Unverified), "{forged}");
    }

    // A column that is newer than the opener, in a stream that it knows.
    twin.add_column(&Column::field("more", Kind::Integer));
    twin.write(&[(minute(700), vec!["a".into(), Value::Null, Value::Null, 5.into()])]);
    assert_eq!(open(&mut twin, "(more) FROM $.digests").unwrap().statistic(Sum), Some(5.into()));
}

#[test]
#[ignore = "needs TimescaleDB's Community edition"]
fn a_users_continuous_aggregate_decrypts_needs_community() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..24 * 60));
    let view = "CREATE MATERIALIZED VIEW tc_t.shifts WITH (timescaledb.continuous) AS SELECT time_bucket('8 hours', time) \
                AS shift, stream, timecrypt.sum(load) AS load FROM tc_t.digests GROUP BY 1, 2";
    twin.store.owner.sql().batch_execute(view).unwrap();
    let expected = twin.check(&Question { every: Some(("8h", "8 h", "UTC")), ..Question::of("load", &[Avg]) }).rows;
    assert_eq!(expected.len(), 3);
    let mut opener = DigestOpener::new(&twin.store.owner.client());
    for row in expected {
        let shift = row.time.unwrap();
        let opened =
            opener.open(&twin.store_says(&format!("SELECT load FROM $.shifts WHERE shift = '{shift}'"))).unwrap();
        assert_eq!((opened.times.start, opened.statistic(Avg).as_ref()), (shift, Some(&row.values[0])));
    }
}

#[test]
fn each_epoch_is_a_run_of_its_own() {
    let mut twin = Twin::new(spec().epoch(Duration::from_secs(86_400)));
    twin.write(&rows("a", (-24 * 60..36 * 60).step_by(30)));
    twin.write(&rows("a", (36 * 60..72 * 60).step_by(30)));
    let runs = "SELECT string_agg(first_seq || '..' || last_seq, ' ') FROM timecrypt.runs((SELECT timecrypt.sum(load) FROM $.digests))";
    assert_eq!(twin.store_says(runs), "1..24 25..48 49..72 73..96");
    twin.table.refresh_rollups().unwrap();
    assert!(twin.check(&totals()).read.rollups > 0);
    let uneven = TableSpec::new("u", [Column::time("time")]).epoch(Duration::from_secs(5400));
    assert_eq!(kind(twin.store.owner.client().create_table(&uneven)), Some(ErrorKind::Usage));
}
