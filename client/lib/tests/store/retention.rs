//! Policies that make data coarser with age, and then delete it.

use crate::decay::DECAYED;
use crate::scene::{kind, rows, spec, totals};
use crate::sharing::{NOT_GRANTED, daily, hour, hourly};
use crate::twin::{Question, Twin};
use timecrypt::*;

fn day(days: i64) -> Timestamp {
    hour(24 * days)
}

impl Twin {
    fn retain(&self, policy: &str) {
        self.table.set_retention(Some(&policy.parse().unwrap())).unwrap();
    }

    fn count(&mut self, relation: &str) -> i64 {
        self.store_says(&format!("SELECT count(*) FROM $.{relation}")).parse().unwrap()
    }
}

#[test]
fn a_policy_is_read_printed_and_checked() {
    for (text, printed) in [
        ("points 30d,1h 1y , 1d forever", "points 30d, 1h 366d, 1d forever"),
        ("points 2mo", "points 62d"),
        ("points 1w, 60m logarithmic", "points 7d, 1h logarithmic"),
    ] {
        let policy: Retention = text.parse().unwrap();
        assert_eq!((policy.to_string().as_str(), printed.parse().ok()), (printed, Some(policy.clone())));
    }
    for text in [
        "",
        "30d",
        "points",
        "points forever",
        "points 0s",
        "points 5ms",
        "points 99999999999999999y",
        "points 1d,",
        "points 1d, 1h",
        "points 1d, 0s 2d, 1h 3d",
        "points 1d, 500ms 2d",
        "points 1d, 1mo forever",
        "points 2d, 1h 1d",
        "points 1d, 2h 2d, 3h forever",
        "points 1d, 1h forever, 1d forever",
    ] {
        assert_eq!(kind(text.parse::<Retention>()), Some(ErrorKind::Usage), "{text:?}");
    }

    let twin = Twin::with_hours(&["a"], 0..1);
    let set = |table: &Table, text: &str| kind(table.set_retention(Some(&text.parse().unwrap())));
    assert_eq!(set(&twin.table, "points 1d, 90m forever"), Some(ErrorKind::Usage));
    assert_eq!(set(&twin.writer(&Filter::all()).table(), "points 1d"), NOT_GRANTED);
    assert_eq!(set(&twin.table, "points 1000y, 1h logarithmic"), None);
    let reopened = || twin.store.owner.client().table("t").unwrap().retention();
    assert_eq!(reopened(), "points 1000y, 1h logarithmic".parse().ok());
    twin.table.set_retention(None).unwrap();
    assert_eq!(reopened(), None);
}

#[test]
fn points_for_a_month_hours_for_a_year_and_days_for_ever() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", (0..420 * 1440).step_by(470)));
    twin.retain("points 30d, 1h 1y, 1d forever");
    for now in [100, 400, 420] {
        twin.table.decay(day(now)).unwrap();
        assert_eq!(twin.check(&daily()).notes, []);
    }
    // A border trails its age by at most a 32nd.
    let [days, hours] = &twin.table.decayed()[..] else { panic!("{:?}", twin.table.decayed()) };
    assert_eq!([days.every.as_secs(), hours.every.as_secs()], [86_400, 3600]);
    assert!((day(54 - 12)..=day(54)).contains(&days.times.end) && (day(389)..=day(390)).contains(&hours.times.end));
    twin.check(&Question { from: Some(days.times.end), ..hourly() });
    assert_eq!(kind(twin.table.query(&Question { to: Some(days.times.end), ..hourly() }.query())), DECAYED);
    twin.check_scan(&twin.table.clone(), &Question { from: Some(hours.times.end), ..totals() }, Order::Any);
    assert_eq!(twin.store_says(&format!("SELECT count(*) FROM $.chunks WHERE time < '{}'", hours.times.end)), "0");

    let written = twin.count("batches") + twin.count("directory");
    twin.table.decay(day(420)).unwrap();
    twin.table.decay(day(50)).unwrap();
    assert_eq!(twin.count("batches") + twin.count("directory"), written);
}

#[test]
fn what_has_expired_is_deleted_with_its_envelopes() {
    let mut twin = Twin::with_hours(&["a", "b"], 0..240);
    let doctor = twin.reader("doctor", r#""resolution": "2h""#);
    twin.retain("points 2d, 1d 6d");
    for (now, expired) in [(hour(150), day(0)), (hour(200), day(2)), (day(10), day(3)), (day(30), day(10))] {
        twin.table.decay(Timestamp::from_micros(now.micros() - 1)).unwrap();
        twin.store_does(&format!("DELETE FROM plain WHERE time < '{expired}'"));
        assert_eq!(twin.check(&daily()).notes, []);
        twin.check_on(&doctor.table(), &daily().during(0..216));
    }
    assert_eq!(twin.count("chunks") + twin.count("digests") + twin.count("nodes"), 0);
}

#[test]
fn a_policy_leaves_buckets_that_it_cannot_nest_with() {
    let mut twin = Twin::with_hours(&["a"], 0..96);
    twin.roll_up(24..48, 3);
    twin.retain("points 1d, 2h forever");
    twin.table.maintain().unwrap();
    let widths: Vec<_> = twin.table.decayed().iter().map(|decayed| decayed.every.as_secs() / 3600).collect();
    assert_eq!((widths, twin.count("chunks")), (vec![2, 3, 2], 0));
    twin.check(&hourly().per("6h"));
}

#[test]
fn logarithmic_storage_grows_by_as_much_for_each_doubling_of_age() {
    let mut twin = Twin::new(spec());
    twin.retain("points 12h, 1h logarithmic");
    let (mut written, mut sizes) = (0, Vec::new());
    for days in [32, 64, 128, 256] {
        twin.write(&rows("a", (written * 1440..days * 1440).step_by(180)));
        twin.table.decay(day(days)).unwrap();
        assert_eq!(twin.check(&totals()).notes, []);
        assert!(twin.most_spans() <= 32);
        sizes.push(twin.count("digests"));
        written = days;
    }
    // Twelve buckets of each width, and some for the borders.
    assert!(sizes.windows(2).all(|pair| (8..=16).contains(&(pair[1] - pair[0]))), "{sizes:?}");
}
