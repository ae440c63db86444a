//! Partitions in TimescaleDB's columnstore answer and change like any others.

use crate::scene::{minute, rows, totals};
use crate::twin::{Question, Twin};
use std::time::Duration;
use timecrypt::Statistic::*;
use timecrypt::*;

const DAY: Duration = Duration::from_secs(86_400);

#[test]
fn old_partitions_move_and_go_on_working() {
    let mut twin = Twin::eventful();
    if !twin.store.is_community {
        let error = twin.table.move_to_columnstore(DAY).unwrap_err();
        return assert!(error.message().contains("needs the Community edition"), "{error}");
    }
    // The store's deletes must not be held to this limit.
    let database = twin.store.database.name.clone();
    twin.store_does(&format!(
        "ALTER DATABASE {database} SET timescaledb.max_tuples_decompressed_per_dml_transaction = 5"
    ));
    twin.table = twin.store.owner.client().table("t").unwrap();

    let (truth, reader) = (twin.truth(), twin.store.add_user());
    twin.table.set_access(&reader.role, Access::Read).unwrap();
    let moved = "SELECT count(*) FROM timescaledb_information.chunks WHERE is_compressed";
    assert_eq!(twin.table.move_to_columnstore(DAY * 365 * 100).unwrap(), 0);
    assert_eq!((twin.table.move_to_columnstore(DAY).unwrap(), twin.store_says(moved)), (2, "2".into()));
    assert_eq!(twin.table.move_to_columnstore(DAY).unwrap(), 0);
    assert_eq!(twin.truth(), truth);
    let in_another_role =
        Client::new(Home::open(twin.store.owner.home()).unwrap(), reader.address()).table("t").unwrap();
    twin.check_on(&in_another_role, &totals());
    assert_eq!(in_another_role.move_to_columnstore(DAY).unwrap_err().kind(), ErrorKind::NotGranted);

    twin.write(&[rows("a", 600..700), rows("c", 0..100)].concat());
    twin.table.compact(Due::All).unwrap();
    twin.truth();
    assert_eq!(twin.table.move_to_columnstore(DAY).unwrap(), 2);

    twin.table.delete(&Filter::all(), minute(3010)..minute(3500)).unwrap();
    twin.store_does(&format!("DELETE FROM plain WHERE time >= '{}' AND time < '{}'", minute(3010), minute(3500)));
    twin.truth();
    twin.table.move_to_columnstore(DAY).unwrap();

    twin.add_column(&Column::field("more", Kind::Integer));
    twin.table.add_statistics(&["trend(load)".parse().unwrap()]).unwrap();
    twin.check_all();
    twin.table.move_to_columnstore(DAY).unwrap();

    twin.table.roll_up(minute(0)..minute(48 * 60), Some(DAY)).unwrap();
    twin.table.maintain().unwrap();
    let daily = Question { every: Some(("1d", "1 day", "UTC")), ..Question::of("load", &[Count, Avg, Variance, Max]) };
    twin.check(&daily);
    assert_eq!(twin.store_says(&format!("SELECT count(*) FROM $.digests WHERE time < '{}'", minute(48 * 60))), "5");
    twin.table.move_to_columnstore(DAY).unwrap();
    twin.check(&daily);
    twin.store.owner.client().drop_table("t").unwrap();
}
