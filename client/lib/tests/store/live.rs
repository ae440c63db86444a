//! The live writer.

use crate::scene::{kind, rows, spec};
use crate::twin::{Row, Twin};
use std::time::Duration;
use timecrypt::*;
use timecrypt_testkit::proxy::Loss;

fn writer(table: &Table, flush_rows: u64, flush_age: Duration) -> LiveWriter {
    let mut options = LiveOptions::default();
    (options.flush_rows, options.flush_age, options.max_rows) = (flush_rows, flush_age, 50);
    table.live_writer(&table.columns(), options).unwrap()
}

fn push(writer: &LiveWriter, rows: &[Row]) -> Result<()> {
    rows.iter().try_for_each(|(time, values)| writer.push(*time, &values[..1], &values[1..]))
}

/// Gives up after a minute, so that a broken writer fails the test and does not hang it.
fn wait_for_rows(writer: &LiveWriter, rows: u64) {
    let is_there = |_| {
        std::thread::sleep(Duration::from_millis(10));
        writer.progress().0.rows >= rows
    };
    assert!((0..6000).any(is_there), "{:?}", writer.progress());
}

#[test]
fn it_flushes_by_size_by_age_and_when_dropped() {
    let mut twin = Twin::new(spec());
    let by_size = writer(&twin.table, 10, Duration::MAX);
    push(&by_size, &rows("a", 0..10)).unwrap();
    wait_for_rows(&by_size, 10);
    push(&by_size, &rows("a", 10..19)).unwrap();

    let by_age = writer(&twin.table, 1000, Duration::from_millis(20));
    push(&by_age, &rows("b", 0..3)).unwrap();
    wait_for_rows(&by_age, 3);
    assert_eq!(by_size.progress().1, 9);

    drop(by_size);
    twin.insert_plain(&[rows("a", 0..19), rows("b", 0..3)].concat());
    twin.check_all();
    assert_eq!(twin.store_says("SELECT count(*) FROM $.digests"), "0", "small flushes have no digests");
}

#[test]
fn it_keeps_its_rows_through_an_outage() {
    let mut twin = Twin::new(spec());
    let (proxy, table) = twin.behind_proxy();
    let writer = writer(&table, 10, Duration::MAX);
    proxy.lose_commit(Loss::Acknowledgement, true);
    push(&writer, &rows("a", 0..5)).unwrap();
    assert_eq!(kind(writer.flush()), Some(ErrorKind::InDoubt));
    push(&writer, &rows("a", 5..55)).unwrap();
    assert!(push(&writer, &rows("a", 55..56)).is_err(), "it holds no more than max_rows");

    proxy.resume();
    wait_for_rows(&writer, 55);
    assert_eq!(writer.close().unwrap().rows, 55);
    twin.insert_plain(&rows("a", 0..55));
    twin.check_all();
}

#[test]
fn it_stops_at_a_failure_that_will_not_pass() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..5));
    twin.store_does("DELETE FROM $.heads");
    let writer = writer(&twin.table, 10, Duration::MAX);
    push(&writer, &rows("a", 5..6)).unwrap();
    for result in [writer.flush().map(drop), push(&writer, &rows("a", 6..7)), writer.close().map(drop)] {
        assert_eq!(kind(result), Some(ErrorKind::Unverified));
    }
}

#[test]
fn the_rows_of_a_dead_one_are_compared_as_it_would_have() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..3));
    let ((proxy, table), mut options) = (twin.behind_proxy(), LiveOptions::default());
    (options.existing, options.flush_age) = (Existing::Skip, Duration::MAX);
    let dying = table.live_writer(&table.columns(), options).unwrap();
    push(&dying, &rows("a", [3])).unwrap();
    proxy.lose_commit(Loss::Request, true);
    assert!(dying.flush().is_err());
    push(&dying, &rows("a", [2, 4])).unwrap();
    drop(dying);
    twin.table.maintain().unwrap();
    twin.insert_plain(&rows("a", 3..5));
    twin.check_all();
}

#[test]
fn its_rows_outlast_it_and_are_stored_once() {
    let mut twin = Twin::new(spec());
    let (proxy, table) = twin.behind_proxy();
    let files = |twin: &Twin| {
        Vec::from_iter(twin.store.owner.home().join("live").read_dir().unwrap().map(|file| file.unwrap().path()))
    };
    for (first, loss) in [(0, Loss::Acknowledgement), (100, Loss::Request), (200, Loss::Acknowledgement)] {
        let dying = writer(&table, 1000, Duration::MAX);
        // Equal rows count.
        let sent = rows("a secret", [first, first, first + 1]);
        push(&dying, &sent).unwrap();
        proxy.lose_commit(loss, true);
        assert!(dying.flush().is_err());
        push(&dying, &rows("a secret", [first, first + 2])).unwrap();
        assert!(dying.push(crate::scene::minute(0), &[], &[]).is_err());
        twin.table.maintain().unwrap();
        assert_eq!(files(&twin).len(), 2, "a writer that lives keeps its rows");
        drop(dying);
        assert!(files(&twin).iter().all(|path| !std::fs::read(path).unwrap().windows(6).any(|text| text == b"secret")));

        proxy.resume();
        if first == 0 {
            twin.table.maintain().unwrap();
        } else {
            writer(&table, 1000, Duration::MAX).close().unwrap();
        }
        twin.insert_plain(&[sent, rows("a secret", [first, first + 2])].concat());
        twin.check_all();
        assert_eq!(files(&twin), [] as [std::path::PathBuf; 0]);
    }
}
