//! Dropped and renamed columns, and unique keys. The gateway's tests compare both with SQL.

use crate::scene::{kind, rows, spec};
use crate::sharing::hosts;
use crate::twin::Twin;
use std::time::Duration;
use timecrypt::*;
use timecrypt_testkit::proxy::Loss;

fn renaming(old: &str, new: &str) -> Alteration {
    let mut alteration = Alteration::default();
    alteration.renamed.push((old.into(), new.into()));
    alteration
}

fn adding(key: &[&str]) -> Alteration {
    let mut alteration = Alteration::default();
    alteration.added_keys.push(Key::new(key.iter().copied()));
    alteration
}

#[test]
fn rows_that_come_with_an_alteration_are_stored_once_whatever_is_lost() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..10));
    let (proxy, table) = twin.behind_proxy();
    let cases = [Loss::Request, Loss::Acknowledgement].into_iter().flat_map(|loss| [(loss, "load"), (loss, "level")]);
    for (round, (loss, name)) in (1..).zip(cases) {
        let new = rows("a", round * 10..round * 10 + 10);
        let mut spool = twin.spool(&new);
        // An alteration may change nothing.
        spool.alter(if name == "load" { Alteration::default() } else { renaming("load", name) }, false);
        proxy.lose_commit(loss, true);
        assert_eq!(kind(table.write(&mut spool)), Some(ErrorKind::InDoubt));
        proxy.resume();
        table.write(&mut spool).unwrap();
        if name != "load" {
            table.alter(&renaming(name, "load")).unwrap();
        }
        twin.insert_plain(&new);
        twin.check_all();
    }
}

#[test]
fn the_store_cannot_keep_an_alteration_without_its_rows() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..10));
    twin.save("before");
    let ((proxy, table), mut spool) = (twin.behind_proxy(), twin.spool(&rows("a", 10..20)));
    spool.alter(renaming("load", "level"), false);
    proxy.lose_commit(Loss::Acknowledgement, true);
    assert_eq!(kind(table.write(&mut spool)), Some(ErrorKind::InDoubt));
    twin.save("after");
    twin.restore("before");
    twin.store_does("DELETE FROM $.directory; INSERT INTO $.directory TABLE after_directory");
    proxy.resume();
    assert_eq!((kind(table.write(&mut spool)), spool.rows()), (Some(ErrorKind::Unverified), 10));
}

#[test]
fn an_edit_does_not_follow_a_name_to_another_column() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..10));
    let (mut edit, mut spool) = (Edit::new(&[]).unwrap(), twin.spool(&[]));
    edit.old = twin.spool(&rows("a", [3]));
    edit.apply(&twin.store.owner.client().snapshot(), &twin.table, &mut spool).unwrap();
    twin.table.alter(&renaming("load", "old")).unwrap();
    twin.table.add_columns(&[Column::field("load", Kind::Float8)]).unwrap();
    assert_eq!(kind(twin.table.write(&mut spool)), Some(ErrorKind::Concurrent));
}

#[test]
fn no_alteration_stops_a_device_or_rewords_an_append_only_table() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..10));
    let device = twin.writer(&hosts(&["a"])).table();
    assert_eq!(kind(twin.table.alter(&adding(&[]))), Some(ErrorKind::Usage));
    twin.table.alter(&adding(&["host"])).unwrap();
    assert_eq!(kind(twin.table.add_columns(&[Column::tag("rack", Kind::Text)])), Some(ErrorKind::Usage));
    assert_eq!(kind(device.write(&mut twin.spool(&rows("a", 9..11)))), Some(ErrorKind::Duplicate));
    device.write(&mut twin.spool(&rows("a", 10..11))).unwrap();

    twin.table.make_append_only(Duration::from_secs(86_400)).unwrap();
    assert_eq!(kind(twin.table.alter(&renaming("load", "level"))), Some(ErrorKind::NotGranted));
}
