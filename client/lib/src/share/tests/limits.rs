//! Each test compares all that opens with what was granted, so it shows both that the keys work and
//! where they end.

use super::coalition::{Coalition, Opened, each};
use super::*;
use std::time::Duration;
use timecrypt_seal::crypto::keys::Purpose::{self, *};

const EVERY_COLUMN: [&str; 3] = ["time", "x", "y"];

fn averages_of_x(policy: &mut Policy) {
    (policy.fields, policy.stats) = (Some(vec!["x".into()]), Some(vec!["avg".into()]));
}

fn all_of(stream: &str, windows: impl IntoIterator<Item = i64>) -> Opened {
    each(stream, &EVERY_COLUMN, &Purpose::ALL, windows)
}

#[test]
fn a_view_of_points_opens_no_other_window_field_or_stream() {
    let scene = Scene::new(&spec());
    write(&scene.table, &["a", "b"], 0..9).unwrap();
    let [reader, other] = [(); 2].map(|()| scene.guest());
    scene.view("v", 3, Some(7), |policy| policy.fields = Some(vec!["x".into()]));
    scene.view("other", 0, None, |policy| policy.resolution = Some("4h".into()));
    scene.grant("v", &reader).and_then(|_| scene.grant("other", &other)).unwrap();

    let mut coalition = Coalition::of(&[&reader]);
    assert_eq!(coalition.open(&scene), each("a", &["time", "x"], &Purpose::ALL, 3..7));
    assert_eq!(coalition.sums[&("a".into(), "x", 3, 3)], value("a", 3).into());
    assert_eq!(Coalition::of(&[]).open(&scene), Opened::new());
}

#[test]
fn a_view_with_a_resolution_opens_nothing_finer_and_no_other_statistic() {
    let scene = Scene::new(&spec());
    write(&scene.table, &["a", "b"], 0..5).unwrap();
    let reader = scene.guest();
    scene.view("v", 2, Some(8), |policy| {
        averages_of_x(policy);
        policy.resolution = Some("2h".into());
    });
    scene.view("finer", 0, None, |policy| (policy.resolution, policy.filter) = (Some("1h".into()), Filter::all()));
    scene.grant("v", &reader).unwrap();
    write(&scene.table, &["a", "b"], 5..11).unwrap();

    let mut coalition = Coalition::of(&[&reader]);
    assert_eq!(coalition.open(&scene), each("a per 2h", &["x"], &[Totals], [2, 4, 6]));
    assert_eq!(coalition.sums[&("a per 2h".into(), "x", 4, 4)], (value("a", 4) + value("a", 5)).into());
    assert_eq!(Vec::from_iter(coalition.tags), ["a"]);
}

#[test]
fn a_view_of_a_pool_opens_its_totals_and_nothing_of_one_stream() {
    let scene = Scene::new(&spec());
    write(&scene.table, &["a", "b"], 0..5).unwrap();
    let reader = scene.guest();
    scene.view("v", 0, None, |policy| {
        averages_of_x(policy);
        (policy.resolution, policy.filter) = (Some("2h".into()), Filter::all());
    });
    scene.view("each", 0, None, |policy| (policy.resolution, policy.filter) = (Some("2h".into()), Filter::all()));
    scene.grant("v", &reader).unwrap();

    let mut coalition = Coalition::of(&[&reader]);
    assert_eq!(coalition.open(&scene), each("all per 2h", &["x"], &[Totals], [0, 2]));
    let sum: i64 = ["a", "b"].iter().map(|host| value(host, 2) + value(host, 3)).sum();
    assert_eq!((coalition.sums[&("all per 2h".into(), "x", 2, 2)], coalition.tags.len()), (sum.into(), 0));
}

#[test]
fn statistics_of_windows_open_no_points() {
    let scene = Scene::new(&spec());
    write(&scene.table, &["a"], 0..4).unwrap();
    for (statistic, columns, purposes) in
        [("max", &["time", "x"][..], &[Extremes][..]), ("stddev", &["x"], &[Totals, Squares])]
    {
        let reader = scene.guest();
        scene.view(statistic, 1, Some(3), |policy| {
            (policy.fields, policy.stats) = (Some(vec!["x".into()]), Some(vec![statistic.into()]));
        });
        scene.grant(statistic, &reader).unwrap();
        assert_eq!(Coalition::of(&[&reader]).open(&scene), each("a", columns, purposes, 1..3));
    }
}

#[test]
fn a_revoked_reader_opens_nothing_that_is_written_later() {
    for (resolution, stream, before, all) in [(None, "a", 0..3, 0..6), (Some("1h"), "a per 1h", 0..2, 0..5)] {
        let scene = Scene::new(&spec());
        write(&scene.table, &["a"], 0..3).unwrap();
        let [gone, stays] = [(); 2].map(|()| scene.guest());
        scene.view("v", 0, None, |policy| {
            averages_of_x(policy);
            policy.resolution = resolution.map(Into::into);
        });
        scene.grant("v", &gone).and_then(|_| scene.grant("v", &stays)).unwrap();
        scene.table.revoke("v", &gone.home().public_key().into()).unwrap();
        write(&scene.table, &["a"], 3..6).unwrap();

        let (mut keeps_all, before) = (Coalition::of(&[&gone]), each(stream, &["x"], &[Totals], before));
        assert_eq!(keeps_all.open(&scene), before);
        scene.table.rekey().unwrap();
        assert_eq!(keeps_all.open(&scene), before);
        assert_eq!(Coalition::of(&[&gone]).open(&scene), Opened::new());
        assert_eq!(Coalition::of(&[&stays]).open(&scene), each(stream, &["x"], &[Totals], all));
    }
}

#[test]
fn a_writer_opens_its_own_streams_until_it_is_revoked() {
    for is_table_wide in [false, true] {
        let scene = Scene::new(&spec());
        let writer = scene.guest();
        let filter = if is_table_wide { Filter::all() } else { Filter::all().tag("host", ["a"]) };
        scene.table.add_writer(writer.home().public_key(), &filter, Writer::LIFETIME).unwrap();
        scene.view("v", 0, None, averages_of_x);
        write(&scene.table, &["a", "b"], 0..2).unwrap();
        scene.table.revoke_writer(writer.home().public_key()).unwrap();
        write(&scene.table, &["a", "b", "c"], 2..4).unwrap();

        let others = if is_table_wide { all_of("b", 0..2) } else { Opened::new() };
        assert_eq!(Coalition::of(&[&writer]).open(&scene), &all_of("a", 0..2) | &others);
    }
}

#[test]
fn a_streams_id_says_nothing_of_its_tags() {
    let scene = Scene::new(&spec());
    let id = || {
        write(&scene.table, &["a"], 0..1).unwrap();
        let id = scene.table.streams()[0].id();
        scene.table.delete(&Filter::all(), Timestamp::STORABLE).unwrap();
        scene.table.maintain().map(|_| id).unwrap()
    };
    assert_ne!(id(), id());
}

#[test]
fn two_grants_open_the_sum_between_them_exactly_where_the_leak_check_says_so() {
    // The gap is the hours from 3 to 6. A border at either of its ends protects it too.
    let cases = [(None, true), (Some(8), true), (Some(3), false), (Some(4), false), (Some(6), false), (Some(7), true)];
    for ((epoch, leaks), resolution) in cases.into_iter().zip([None, Some("1h"), None, Some("1h"), None, None]) {
        let scene =
            Scene::new(&epoch.into_iter().fold(spec(), |spec, hours| spec.epoch(Duration::from_secs(hours * 3600))));
        write(&scene.table, &["a"], 1..9).unwrap();
        let [early, late] = [(); 2].map(|()| scene.guest());
        for (name, from, reader) in [("early", 2, &early), ("late", 6, &late)] {
            scene.view(name, from, Some(from + 1), |policy| {
                averages_of_x(policy);
                policy.resolution = resolution.map(Into::into);
            });
            scene.grant(name, reader).unwrap();
        }
        let (mut coalition, stream) =
            (Coalition::of(&[&early, &late]), if resolution.is_some() { "a per 1h" } else { "a" });
        let mut expected = each(stream, &["x"], &[Totals], [2, 6]);
        expected.extend(leaks.then(|| (stream.into(), "x", Totals, 3, 5)));
        assert_eq!(coalition.open(&scene), expected, "{epoch:?}");
        let sum = (3..6).map(|hour| i128::from(value("a", hour))).sum();
        assert_eq!(coalition.sums.get(&(stream.into(), "x", 3, 5)), leaks.then_some(&sum));
        assert_eq!(
            scene.grant("late", &early).err().map(|error| error.kind()),
            leaks.then_some(ErrorKind::Unconfirmed)
        );
    }
}
