//! Each documented limit holds, and what is within it works.

use crate::scene::{kind, minute};
use timecrypt::*;
use timecrypt_testkit::Store;

const LIMIT: Option<ErrorKind> = Some(ErrorKind::Limit);

#[test]
fn the_widest_table_works_and_a_wider_one_is_refused() {
    let store = Store::new();
    let tags = (0..limits::TAGS).map(|n| Column::tag(format!("tag {n}"), Kind::Integer));
    let fields = (0..limits::FIELDS).map(|n| Column::field(format!("{n:ü>500}"), Kind::Numeric));
    let columns: Vec<_> = [Column::time("time")].into_iter().chain(tags).chain(fields).collect();
    let table =
        store.owner.client().create_table(&TableSpec::new("n".repeat(limits::NAME_BYTES), &columns[..])).unwrap();
    let mut spool = table.spool().unwrap();
    for at in [0, 60, 1440] {
        spool.push(minute(at), &vec![1.into(); limits::TAGS], &vec![1.into(); limits::FIELDS]).unwrap();
    }
    table.write(&mut spool).and_then(|_| table.refresh_rollups()).unwrap();
    let fields = columns.iter().filter(|column| column.role == Role::Field);
    let first_day = Query::new(Selection::all().to(minute(1440)));
    let answer =
        table.query(&fields.fold(first_day, |query, field| query.measure(&field.name, Statistic::Sum))).unwrap();
    assert_eq!(answer.rows[0].values, vec![Value::Numeric("2".into()); limits::FIELDS]);
    assert_eq!((answer.read.rollups, answer.read.digests), (1, 0));

    assert_eq!(kind(table.add_columns(&[Column::field("one more", Kind::Text)])), LIMIT);
    assert_eq!(kind(table.add_columns(&[Column::tag("one more", Kind::Text)])), LIMIT);
    assert_eq!(kind(store.owner.client().table(&"n".repeat(limits::NAME_BYTES + 1))), LIMIT);
}

#[test]
fn rows_have_limits() {
    let store = Store::new();
    let columns = [Column::time("time"), Column::tag("tag", Kind::Text), Column::field("note", Kind::Text)];
    let table = store.owner.client().create_table(&TableSpec::new("t", columns)).unwrap();
    let (mut spool, text) = (table.spool().unwrap(), |bytes: usize| [Value::from("x".repeat(bytes))]);
    assert_eq!(kind(spool.push(minute(0), &text(limits::TAG_BYTES + 1), &text(1))), LIMIT);
    assert_eq!(kind(spool.push(minute(0), &text(1), &text(limits::ROW_BYTES + 1))), LIMIT);
    spool.push(minute(0), &text(limits::TAG_BYTES - 8), &text(limits::ROW_BYTES)).unwrap();
    table.write(&mut spool).unwrap();
    let mut scan = table.scan(&Selection::all(), &["note"], Order::Any).unwrap();
    assert!(scan.next_row().unwrap().unwrap().field(0) == text(limits::ROW_BYTES)[0]);

    (0..=limits::EQUAL_TIMES).for_each(|_| spool.push(minute(0), &[Value::Null], &[Value::Null]).unwrap());
    assert_eq!(kind(table.write(&mut spool)), LIMIT);
}
