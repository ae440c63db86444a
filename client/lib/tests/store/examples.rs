//! The programs in `examples/`.

use timecrypt_testkit::Store;

#[allow(dead_code)]
#[path = "../../examples/live.rs"]
mod live;
#[allow(dead_code)]
#[path = "../../examples/statistics.rs"]
mod statistics;

#[test]
fn the_examples_run() {
    let (store, mut out) = (Store::new(), Vec::new());
    let client = store.owner.client();
    statistics::run(&client, &mut out).unwrap();
    live::run(&client, &mut out).unwrap();
    let expected = "wrote 5760 rows\n\
        2025-01-01T00:00:00Z ada: average 59.5, at most 64\n\
        2025-01-01T00:00:00Z ben: average 74.5, at most 79\n\
        2025-01-02T00:00:00Z ada: average 59.5, at most 64\n\
        2025-01-02T00:00:00Z ben: average 74.5, at most 79\n\
        latest of patient=ada: 64 at 2025-01-02T23:59:00Z\n\
        wrote 20 rows\nsum from the tail: 210\nsum from digests: 210\n";
    assert_eq!(String::from_utf8(out).unwrap(), expected);
    assert!(client.tables().unwrap().is_empty());
}
