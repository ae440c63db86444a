//! Histograms, trends and filters: declared, added later, and under views.

use crate::scene::{kind, minute, row, rows, spec};
use crate::sharing::{NOT_GRANTED, UNVERIFIED, assert_has, during, hour, hourly, hours_of, refusal};
use crate::twin::{Question, Twin};
use timecrypt::Statistic::*;
use timecrypt::*;

const BINS: &str = "linear 0 250 10";

pub fn declared() -> Vec<Declaration> {
    Declaration::parse_list(&format!("histogram(load, {BINS}); trend(load); filter(load, bytes > 500)")).unwrap()
}

pub fn histogram() -> Question {
    Question { histograms: vec![("load".into(), BINS.parse().unwrap())], ..Question::default() }
}

pub fn trend() -> Question {
    Question::of("load", &[Slope, Intercept, R2])
}

fn filtered() -> Question {
    let filtered = [Count, Avg, Stddev, Max, Last].map(|statistic| ("load".into(), statistic, "bytes > 500"));
    Question { filtered: filtered.into(), ..Question::default() }
}

/// All three kinds and some plain statistics, by host.
pub fn everything() -> Question {
    let measures = [trend().measures, Question::of("bytes", &[Count, Sum, Variance, Min, First]).measures].concat();
    Question { by: vec!["host"], measures, filtered: filtered().filtered, ..histogram() }
}

impl Question {
    pub fn per(&self, width: &'static str) -> Self {
        Self { every: Some((width, width, "UTC")), ..self.clone() }
    }
}

impl Twin {
    pub fn with_statistics(hours: std::ops::Range<i64>) -> Self {
        let mut twin = Self::new(declared().into_iter().fold(spec(), TableSpec::statistic));
        twin.write(&hours_of(&["a", "b"], hours));
        twin
    }
}

#[test]
fn what_is_declared_needs_no_points_and_the_rest_does() {
    let mut twin = Twin::with_statistics(0..72).without_cache();
    assert_eq!(twin.table.statistics(), declared());
    for question in [everything(), everything().per("1d"), everything().per("1h").during(5..9)] {
        assert_eq!(twin.check(&question).read.chunks, 0);
    }
    let counted = Question { filtered: vec![("time".into(), Count, "bytes > 500")], ..Question::default() };
    let other_bins = Question { histograms: vec![("load".into(), "log 1 100 2".parse().unwrap())], ..histogram() };
    let other_filter = Question { filtered: vec![("load".into(), Sum, "bytes >= 500")], ..Question::default() };
    let ragged = Question { from: Some(minute(30)), ..everything() };
    for question in
        [counted, other_bins, other_filter, ragged, Question::of("bytes", &[Slope]), everything().per("30m")]
    {
        assert!(twin.check(&question).read.chunks > 0, "{question:?}");
    }

    let seconds = "load, extract(epoch FROM time)";
    let line = twin.table.query(&trend().query()).unwrap().rows.remove(0).values;
    for (value, function) in line.iter().zip(["slope", "intercept", "r2"]) {
        let expected: f64 = twin.store_says(&format!("SELECT regr_{function}({seconds}) FROM plain")).parse().unwrap();
        assert!((value.as_f64().unwrap() / expected - 1.0).abs() < 1e-6, "{function}: {value} for {expected}");
    }

    let bins = twin.table.query(&Query::default().histogram("load", None)).unwrap().rows.remove(0).histograms.remove(0);
    let ends = "SELECT least(250, 25 * floor(max(load) / 25)) || ' ' || 25 * floor(min(load) / 25) FROM plain";
    assert_eq!(format!("{} {}", bins.top(2)[0].low, bins.bottom(2)[0].low), twin.store_says(ends));
    assert_eq!(kind(twin.table.query(&Query::default().histogram("bytes", None))), Some(ErrorKind::NotFound));
}

#[test]
fn the_widest_histogram_and_values_that_digests_cannot_sum() {
    let bins = Bins::linear(0.0, 256.0, limits::BINS).unwrap();
    let mut twin = Twin::new(spec().statistic(Declaration::Histogram("load".into(), bins.clone())));
    twin.table.add_statistics(&declared()).unwrap();
    twin.write(&rows("a", (0..3000).step_by(7)));
    for (at, load) in [(5, f64::NAN), (1500, f64::NEG_INFINITY), (2900, 1e100), (2901, -0.0)] {
        twin.write(&[(minute(at), vec!["a".into(), load.into(), 600.into()])]);
    }
    twin.table.refresh_rollups().unwrap();
    let widest = Question { histograms: vec![("load".into(), bins)], ..Question::default() };
    assert_eq!(twin.check(&widest).read.chunks, 0);
    twin.check(&everything().per("6h"));
}

#[test]
fn a_statistic_that_is_added_later_is_never_partial() {
    let mut twin = Twin::eventful();
    let (analyst, doctor) =
        (twin.reader("sums", r#""stats": ["histogram"]"#), twin.reader("hours", r#""resolution": "1h""#));
    twin.table.compact(Due::All).unwrap();

    // The definition is signed, and then computing it for the old records fails.
    twin.store_does("ALTER TABLE $.batches ADD CONSTRAINT stop CHECK (false) NOT VALID");
    assert!(twin.table.add_statistics(&declared()).is_err());
    twin.store_does("ALTER TABLE $.batches DROP CONSTRAINT stop");
    twin.write(&rows("a", [5905]));
    assert!(twin.check(&everything().per("1d")).read.chunks > 0);
    for reader in [&analyst, &doctor] {
        assert_has(&refusal(reader.table().query(&histogram().query()), ErrorKind::Unavailable), "not been computed");
    }

    twin.table.maintain().unwrap();
    assert_eq!(twin.check(&everything().per("1d")).read.chunks, 0);
    assert_eq!(twin.check_on(&analyst.table(), &histogram()).notes, []);
    assert_eq!(twin.check_on(&doctor.table(), &everything().per("1d").during(0..96)).notes, []);
}

#[test]
fn a_view_opens_only_the_statistics_that_it_names_and_only_of_its_fields() {
    let mut twin = Twin::with_statistics(0..60);
    let cases = [
        (r#""stats": ["histogram"]"#, [true, false, false]),
        (r#""stats": ["trend"], "fields": ["load"]"#, [false, true, false]),
        (r#""stats": ["filters", "stddev", "max"]"#, [false, false, true]),
        (r#""stats": ["count", "stddev", "max"]"#, [false, false, false]),
        // The filter's condition would show another field.
        (r#""resolution": "6h", "fields": ["load"]"#, [true, true, false]),
        (r#""resolution": "6h", "fields": ["bytes"]"#, [false, false, false]),
        (r#""resolution": "6h""#, [true, true, true]),
    ];
    for (number, (members, granted)) in cases.into_iter().enumerate() {
        let table = twin.reader(&format!("v{number}"), &format!("{members}, {}", during(6..48))).table();
        for (question, is_granted) in [histogram(), trend(), filtered()].iter().zip(granted) {
            let question = question.per("12h");
            if is_granted {
                assert!(matches!(
                    twin.check_as(&table, &question.during(12..60), &question.during(12..48))[..],
                    [Note::Clipped(_)]
                ));
            } else {
                assert_eq!(kind(table.query(&question.query())), NOT_GRANTED, "{members} {question:?}");
            }
        }
        assert_eq!(kind(table.query(&Question::of("bytes", &[Slope]).query())), NOT_GRANTED);
    }
}

#[test]
fn a_derived_digest_that_is_missing_or_swapped_does_not_verify() {
    let mut twin = Twin::with_statistics(0..6);
    twin.save("sound");
    let other = format!("(SELECT load_histogram FROM $.digests WHERE time = '{}' LIMIT 1)", hour(3));
    for (change, question) in [
        ("load_histogram = NULL", histogram()),
        ("load_trend = NULL", everything()),
        ("load_filter = load", filtered()),
        ("extremes[5:7] = ARRAY[NULL, NULL, extremes[3]]", filtered()),
        (&format!("load_histogram = {other}"), histogram()),
    ] {
        twin.store_does(&format!("UPDATE $.digests SET {change} WHERE time = '{}'", hour(2)));
        assert_eq!(kind(twin.table.query(&question.during(1..3).query())), UNVERIFIED, "{change}");
        twin.check(&hourly());
        twin.restore("sound");
    }
}

#[test]
fn bad_declarations_are_refused_and_good_ones_survive_the_store() {
    let odd = "a \"b\"; (c)";
    let mut twin = Twin::new(spec());
    twin.write(&[row("a", 0, 1)]);
    twin.table.add_columns(&[Column::field(odd, Kind::Numeric), Column::field("note", Kind::Text)]).unwrap();
    let add = |text: &str| Declaration::parse_list(text).and_then(|list| twin.table.add_statistics(&list));
    let bins = [
        "linear 0 0 4",
        "linear 0 1 0",
        "linear 1 0 4",
        "linear 0 inf 4",
        "log 0 9 3",
        "log -1 9 3",
        "edges 1 nan",
        "edges 2 1",
    ];
    let others = [
        "trend()",
        "trend(host)",
        "trend(note)",
        "trend(time)",
        "filter(load)",
        "filter(bytes > 0.5)",
        "filter(load >)",
        "filter(load, time > 1)",
        "mode(load)",
    ];
    for text in bins.map(|bins| format!("histogram(load, {bins})")).into_iter().chain(others.map(String::from)) {
        assert_eq!(kind(add(&text)), Some(ErrorKind::Usage), "{text}");
    }
    assert_eq!(kind(add("trend(nothing)")), Some(ErrorKind::NotFound));
    assert_eq!(kind(add("histogram(load, linear 0 1 1e18)")), Some(ErrorKind::Limit));
    assert_eq!(Bins::linear(-0.3, 0.3, 6).unwrap().edges(), [-0.3, -0.2, -0.1, 0.0, 0.1, 0.2, 0.3]);

    add(r#"filter("a ""b""; (c)" >= 1.50 and load != -inf); histogram(load, log 1e-300 1e300 7); trend(load); trend(load)"#).unwrap();
    let reopened = twin.store.owner.on_new_machine().client().table("t").unwrap().statistics();
    assert_eq!((reopened.len(), &reopened), (3, &twin.table.statistics()));

    let fields: Vec<_> = (0..limits::FIELDS - 6).map(|n| Column::field(format!("f{n}"), Kind::Integer)).collect();
    assert_eq!(kind(twin.table.check_drafts(&fields)), Some(ErrorKind::Limit));
    twin.table.check_drafts(&fields[1..]).unwrap();
}
