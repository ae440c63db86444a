//! The store serves what was once genuine: old states, rivals, dead records and aborted batches.

use crate::scene::{kind, refusals, row, rows, spec, totals};
use crate::twin::Twin;
use timecrypt::*;

const UNVERIFIED: Option<ErrorKind> = Some(ErrorKind::Unverified);

#[test]
fn an_old_state_is_refused_by_whoever_saw_a_newer_one() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..200));
    let old_answer = twin.check(&totals()).rows;
    twin.save("old");
    for (newer, later) in [(rows("a", 200..300), "head"), (rows("b", 0..1), "directory")] {
        twin.table.write(&mut twin.spool(&newer)).unwrap();
        let reader = twin.store.owner.on_new_machine();
        reader.client().table("t").unwrap().query(&totals().query()).unwrap();
        twin.restore("old");
        for user in [&twin.store.owner, &reader] {
            let error = user.client().table("t").and_then(|table| table.query(&totals().query())).unwrap_err();
            assert!(error.kind() == ErrorKind::Unverified && error.to_string().contains(later), "{error}");
        }
        assert_eq!(kind(twin.table.write(&mut twin.spool(&rows("a", 400..401)))), UNVERIFIED);

        // This is the limit of what can be checked, and the way back after a real restore.
        let client = twin.store.owner.client();
        assert!(client.forget_table("t").unwrap());
        twin.table = client.table("t").unwrap();
        assert_eq!(twin.table.query(&totals().query()).unwrap().rows, old_answer);
    }
}

#[test]
fn a_rival_head_and_its_successor_are_refused() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..100));
    twin.save("fork");
    let elsewhere = twin.store.owner.on_new_machine();
    let rival = elsewhere.client().table("t").unwrap();
    for name in ["rival", "successor"] {
        rival.write(&mut twin.spool(&[row("a", 100, -1)])).unwrap();
        twin.save(name);
    }
    twin.restore("fork");
    twin.write(&rows("a", 100..101));
    for name in ["rival", "successor"] {
        twin.restore(name);
        assert_eq!(kind(twin.table.query(&totals().query())), UNVERIFIED, "{name}");
    }
}

#[test]
fn a_head_names_the_directory_that_it_was_written_under() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 0..10));
    twin.write(&[rows("a", 10..20), rows("b", 0..10)].concat());
    twin.store_does("DELETE FROM $.directory WHERE position = 2");
    let new_machine = twin.store.owner.on_new_machine();
    assert_eq!(kind(new_machine.client().table("t").unwrap().query(&totals().query())), UNVERIFIED);
}

/// Serves the records that were saved as `name` beside the live ones, and then in their place.
fn serve_again(twin: &mut Twin, name: &str) {
    let truth = twin.truth();
    let new_machine = twin.store.owner.on_new_machine();
    let clients = [twin.store.owner.client(), new_machine.client()];
    clients.iter().for_each(|client| client.set_cache_size(0));
    let tables = clients.map(|client| client.table("t").unwrap());
    let relations = [vec!["$.chunks".into(), "$.digests".into()], twin.rollup_tables()].concat();
    for is_in_place in [false, true] {
        for (relation, saved) in relations.iter().zip(["chunks", "digests", "rollup_1", "rollup_2"]) {
            twin.store_does(&format!(
                "DELETE FROM {relation} WHERE {is_in_place}; INSERT INTO {relation} TABLE {name}_{saved}"
            ));
        }
        refusals(name, twin.read(&twin.table), &truth);
        for table in &tables {
            let refused = refusals(name, twin.read(table), &truth);
            assert!(!is_in_place || refused > 0);
        }
    }
}

#[test]
fn dead_records_do_not_come_back() {
    let mut twin = Twin::eventful();
    twin.save("dead");
    let corrected = [row("a", 11 * 60, 5), row("a", 30 * 60, 6)];
    twin.table.write_with(&mut twin.spool(&corrected), &WriteOptions::new().existing(Existing::Replace)).unwrap();
    twin.clear_plain(&corrected);
    twin.insert_plain(&corrected);
    twin.table.compact(Due::All).unwrap();
    serve_again(&mut twin, "dead");
}

#[test]
fn an_aborted_batch_does_not_count() {
    let mut twin = Twin::eventful();
    twin.save("before");
    let elsewhere = twin.store.owner.on_new_machine();
    let table = elsewhere.client().table("t").unwrap();
    table.write(&mut twin.spool(&[row("a", 12 * 60, -1), row("a", 6000, -2)])).unwrap();
    table.refresh_rollups().unwrap();
    twin.save("aborted");
    twin.restore("before");
    twin.write(&[row("a", 12 * 60, 1), row("a", 6000, 2)]);
    serve_again(&mut twin, "aborted");
}
