//! As of when an answer holds, maximum ages and heartbeats.

use crate::audits::HOUR;
use crate::scene::{kind, rows, spec, totals};
use crate::sharing::*;
use crate::twin::Twin;
use std::time::Duration;
use timecrypt::*;

#[test]
fn an_answer_is_as_old_as_its_oldest_head_until_a_heartbeat() {
    let mut twin = Twin::with_hours(&["a", "b"], 0..3);
    let signed = Timestamp::from_micros(Timestamp::now().micros() - 5 * HOUR.as_micros() as i64);
    twin.owner_signs(|draft| draft.head.times = vec![(0, signed.micros())]);
    let before = Timestamp::now();
    twin.write(&rows("b", [500]));
    assert_eq!(twin.check(&totals()).read.as_of, Some(signed));
    assert!(twin.check(&totals().of_hosts(&["b"])).read.as_of >= Some(before));
    assert_eq!(twin.table.scan(&Selection::all(), &[], Order::Ascending).unwrap().read().as_of, Some(signed));

    let outcomes = |host: &'static str, hours: u32| {
        let selection = Selection::all().tag("host", [host]).max_age(hours * HOUR);
        let scan = kind(twin.scan(&twin.table, &selection, Order::Any));
        [scan, kind(twin.table.query(&Query::new(selection).measure("bytes", Statistic::Sum)))]
    };
    let stale = [Some(ErrorKind::Stale); 2];
    assert_eq!([outcomes("a", 4), outcomes("a", 6), outcomes("b", 1)], [stale, [None; 2], [None; 2]]);
    for (heartbeat, expected) in [(None, stale), (Some(6 * HOUR), stale), (Some(HOUR), [None; 2])] {
        twin.table.set_heartbeat(heartbeat).and_then(|()| twin.table.maintain()).unwrap();
        assert_eq!((twin.table.heartbeat(), outcomes("a", 4)), (heartbeat, expected));
    }
    assert_eq!(kind(twin.table.set_heartbeat(Some(Duration::ZERO))), Some(ErrorKind::Usage));
    assert_eq!(twin.store_says("SELECT string_agg(version::text, ' ' ORDER BY version) FROM $.heads"), "2 3");
    assert_eq!(twin.assert_sound(None).changes, []);
}

#[test]
fn a_heartbeat_reaches_the_readers_of_envelopes() {
    let mut twin = Twin::with_hours(&["a"], 0..3);
    let reader = twin.reader("v", r#""resolution": "1h""#).table();
    twin.owner_signs(|draft| draft.head.times = vec![(0, hour(3).micros())]);
    std::thread::sleep(Duration::from_millis(1100));
    let before = Timestamp::now();
    twin.table.set_heartbeat(Some(Duration::from_secs(1))).and_then(|()| twin.table.maintain()).unwrap();
    assert!(twin.check_on(&reader, &hourly().during(0..2)).read.as_of >= Some(before));
    assert_eq!(kind(reader.set_heartbeat(None)), NOT_GRANTED);
}

#[test]
fn nobody_but_its_writers_can_make_a_stale_head_look_new() {
    let mut twin = Twin::new(spec());
    let [first, second] = [(); 2].map(|()| twin.writer(&Filter::all()).table());
    twin.table.set_heartbeat(Some(Duration::from_secs(1))).unwrap();
    twin.write_by(&first, &rows("a", [1]));
    twin.write_by(&second, &rows("a", [2]));
    // From here on the store could withhold what either has written, and show this head to the others.
    let written = Timestamp::now();
    std::thread::sleep(Duration::from_millis(1100));
    let as_of = |twin: &mut Twin| twin.check(&totals()).read.as_of.unwrap();

    twin.table.maintain_with(&MaintainOptions::new().compact_all()).unwrap();
    let reader = twin.reader("v", "");
    twin.table.revoke("v", &reader.key.into()).and_then(|_| twin.table.rekey()).unwrap();
    assert!(as_of(&mut twin) < written);
    first.maintain().unwrap();
    assert!(as_of(&mut twin) < written);
    second.maintain().unwrap();
    assert!(as_of(&mut twin) > written);
}
