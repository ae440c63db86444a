//! Keys are not enough: the store's role needs rights too.

use timecrypt::*;
use timecrypt_testkit::{Store, text};

use crate::scene::*;

#[test]
fn a_role_without_rights_can_do_nothing_to_a_table_even_with_its_owners_keys() {
    let (store, mut truth) = (Store::new(), Truth::new());
    let (table, other) = (create(&store.owner), store.add_user());
    truth.write(&table, &rows(START, &["a"], 600));
    table.maintain().unwrap();
    let run =
        |line| Run::with(timecrypt(&store.owner, line).env("TIMECRYPT_STORE", &other.url), &rows(START + 9, &["a"], 1));
    let changes = [IMPORT, "delete t --all", "reset t", "tables drop t"];
    for line in ["export t", "query t"].into_iter().chain(changes) {
        run(line).says(4, "");
    }
    // TimescaleDB's partitions and materialisations are in a schema that all can use.
    let open = format!(
        "SELECT count(*) FILTER (WHERE has_table_privilege(oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE')) || ' ' || (count(*) > 9)
         FROM pg_class WHERE relowner = '{}'::regrole AND relkind IN ('r', 'v')",
        store.owner.role
    );
    assert_eq!(text(&mut other.sql(), &open), "0 true");

    table.set_access(&other.role, Access::Read).unwrap();
    run("export t").says(0, "");
    changes.into_iter().for_each(|line| drop(run(line).says(4, "")));
    truth.check(&table);
}
