//! Commits that are lost on the way there or back. No row is stored twice.

use crate::scene::{kind, rows, spec};
use crate::twin::Twin;
use timecrypt::*;
use timecrypt_testkit::proxy::Loss;

#[test]
fn a_lost_commit_is_settled_by_the_next_heads() {
    let mut twin = Twin::new(spec());
    let (proxy, table) = twin.behind_proxy();
    let cases = [Loss::Request, Loss::Acknowledgement].into_iter().flat_map(|loss| [(loss, false), (loss, true)]);
    for (round, (loss, stays_down)) in (0..).zip(cases) {
        let new = [rows("a", round * 100..round * 100 + 90), rows(&format!("new {round}"), 0..10)].concat();
        let mut spool = twin.spool(&new);
        proxy.lose_commit(loss, stays_down);
        if stays_down {
            assert_eq!(kind(table.write(&mut spool)), Some(ErrorKind::InDoubt));
            assert_eq!(spool.rows(), 100);
            proxy.resume();
        }
        assert_eq!((table.write(&mut spool).unwrap().rows, spool.rows(), proxy.awaits_commit()), (100, 0, false));
        twin.insert_plain(&new);
        twin.check_all();
    }
}

#[test]
fn a_doubt_is_settled_after_other_writes() {
    let mut twin = Twin::new(spec());
    let (proxy, table) = twin.behind_proxy();
    let mut spool = twin.spool(&rows("a", 0..10));
    proxy.lose_commit(Loss::Acknowledgement, true);
    assert_eq!(kind(table.write(&mut spool)), Some(ErrorKind::InDoubt));
    twin.insert_plain(&rows("a", 0..10));
    (1..4).for_each(|hour| twin.write(&rows("a", [60 * hour])));
    proxy.resume();
    assert_eq!(table.write(&mut spool).unwrap().rows, 10);
    twin.check_all();
}

#[test]
fn the_store_cannot_double_rows_by_applying_an_earlier_attempt_late() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..10));
    twin.save("before");
    let (proxy, table) = twin.behind_proxy();
    let mut spool = twin.spool(&rows("a", 10..20));
    proxy.lose_commit(Loss::Acknowledgement, true);
    assert_eq!(kind(table.write(&mut spool)), Some(ErrorKind::InDoubt));
    twin.save("first");

    twin.restore("before");
    proxy.resume();
    proxy.lose_commit(Loss::Request, true);
    assert_eq!(kind(table.write(&mut spool)), Some(ErrorKind::InDoubt));

    twin.restore("first");
    proxy.resume();
    assert_eq!(table.write(&mut spool).unwrap().rows, 10);
    twin.insert_plain(&rows("a", 10..20));
    twin.check_all();
}

#[test]
fn a_batch_that_the_store_refuses_leaves_nothing_and_can_be_written_again() {
    let mut twin = Twin::new(spec());
    let mut spool = twin.spool(&rows("a", 0..200));
    twin.store_does("ALTER TABLE $.batches ADD CONSTRAINT closed CHECK (false)");
    assert_eq!(kind(twin.table.write(&mut spool)), Some(ErrorKind::Store));
    assert_eq!(twin.store_says("SELECT (SELECT count(*) FROM $.chunks) + (SELECT count(*) FROM $.heads)"), "0");
    twin.store_does("ALTER TABLE $.batches DROP CONSTRAINT closed");
    assert_eq!(twin.table.write(&mut spool).unwrap().new_streams, 1);
    twin.insert_plain(&rows("a", 0..200));
    twin.check_all();
}
