//! What the sizes of stored values show the store.

use crate::scene::{minute, spec};
use crate::twin::{Row, Twin};
use rand::prelude::*;
use timecrypt::*;

/// A home that is empty in even hours and occupied in odd ones.
fn readings(hours: std::ops::Range<i64>, most: i64) -> Vec<Row> {
    let mut rng = StdRng::seed_from_u64(0);
    let reading = |at: i64| {
        let watts = if at / 60 % 2 == 0 { 40 } else { rng.random_range(40..most) };
        (minute(at), vec!["home".into(), Value::Float(watts as f64 / 10.0), watts.into()])
    };
    (hours.start * 60..hours.end * 60).map(reading).collect()
}

/// The different sizes of the chunks of each field.
fn sizes(twin: &mut Twin, rows: &str) -> String {
    twin.store_says(&format!(
        "SELECT count(DISTINCT length(load)) || ' ' || count(DISTINCT length(bytes)) FROM $.chunks WHERE {rows}"
    ))
}

#[test]
fn a_chunk_of_a_quiet_hour_is_as_large_as_that_of_a_busy_one() {
    for most in [3000, 1 << 40] {
        let mut twin = Twin::new(spec());
        twin.write(&readings(0..24, most));
        // Later writes of one window keep to the width, on any machine.
        let elsewhere = twin.store.owner.on_new_machine();
        twin.write_by(&elsewhere.client().table("t").unwrap(), &readings(24..25, most));
        twin.write_to_tail(&readings(26..27, most));
        twin.table.compact(Due::All).unwrap();
        assert_eq!(sizes(&mut twin, "true"), "1 1", "{most}");
        twin.check_all();
    }
}

#[test]
fn a_width_grows_once_and_compact_chunks_have_none() {
    let mut twin = Twin::new(spec());
    (0..4).for_each(|hour| twin.write(&readings(hour..hour + 1, 3000)));
    assert_eq!(sizes(&mut twin, "true"), "1 1");
    (5..9).for_each(|hour| twin.write(&readings(hour..hour + 1, 1 << 40)));
    assert_eq!([sizes(&mut twin, "true"), sizes(&mut twin, "seq > 4")], ["2 2", "1 1"]);

    let mut compact = Twin::new(spec().compact_chunks());
    compact.write(&readings(0..4, 3000));
    let range = "SELECT max(length(bytes)) > 2 * min(length(bytes)) FROM $.chunks";
    assert_eq!((compact.store_says(range), compact.table.has_compact_chunks()), ("t".into(), true));
    compact.check_all();
}

#[test]
fn extremes_of_numeric_do_not_show_their_magnitude() {
    let mut twin = Twin::new(TableSpec::new("t", [Column::time("time"), Column::field("price", Kind::Numeric)]));
    let prices = ["0", "1.5", "-123456789012345678.123456789", "99999999999999999999999999"];
    let rows = (0..96).map(|hour| (minute(hour * 60), vec![Value::Numeric(prices[hour as usize / 24].into())]));
    twin.write(&rows.collect::<Vec<_>>());
    let sizes = "SELECT count(DISTINCT length(extremes[2])) FROM (SELECT extremes FROM $.digests UNION ALL SELECT extremes FROM $.nodes) AS all_rows";
    assert_eq!(twin.store_says(sizes), "1");
    twin.check(&crate::twin::Question::of("price", &[Statistic::Min, Statistic::Max]));
}

#[test]
fn a_new_table_has_an_epoch_and_keeps_its_constants_sealed() {
    let declarations = Declaration::parse_list("filter(bytes > 161803); histogram(load, edges 271828 314159)").unwrap();
    let mut twin = Twin::new(declarations.iter().cloned().fold(spec(), TableSpec::statistic));
    assert_eq!(twin.table.epoch(), Some(std::time::Duration::from_secs(32 * 86_400)));
    twin.write(&readings(0..2, 3000));
    let stored = twin.store_says(
        "SELECT string_agg(encode(entry, 'escape'), '') || (SELECT c::text FROM timecrypt.catalog c) FROM $.directory",
    );
    assert!(
        stored.contains("bytes") && ["161803", "271828", "314159"].iter().all(|constant| !stored.contains(constant))
    );

    // Only those who compute or may read a statistic learn its constants.
    let writer = twin.writer(&crate::sharing::hosts(&["home"])).table();
    twin.write_by(&writer, &readings(2..3, 3000));
    assert_eq!(writer.statistics(), declarations);
    assert_eq!(twin.reader("sums", r#""stats": ["sum"]"#).table().statistics(), []);
    assert_eq!(twin.reader("bins", r#""stats": ["histogram"]"#).table().statistics(), declarations[1..]);
}
