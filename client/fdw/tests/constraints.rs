//! Constraints are checked against stored rows, and no answer rests on them.

use crate::twin::Twin;
use timecrypt::{Timestamp, Value};

#[test]
fn a_new_constraint_is_checked_against_the_rows() {
    let mut twin = Twin::with_table();
    twin.on_both("INSERT INTO t VALUES ('2025-03-01Z', 'a', -5), ('2025-03-02Z', 'a', NULL), ('2025-03-03Z', 'a', 7)");
    for schema in ["plain", "encrypted"] {
        twin.use_schema(schema);
        twin.refuses("ALTER TABLE t ADD CHECK (n >= 0)", "23514", "violated by some row");
        twin.refuses("ALTER TABLE t ALTER n SET NOT NULL", "23502", "contains null values");
        twin.run("ALTER TABLE t ADD CONSTRAINT later CHECK (n >= 0) NOT VALID");
        twin.refuses("ALTER TABLE t VALIDATE CONSTRAINT later", "23514", "violated by some row");
        twin.run("ALTER TABLE t ADD CHECK (n < 10), ALTER host SET NOT NULL");
    }
}

#[test]
fn rows_of_another_client_are_found_whatever_the_constraints_say() {
    let mut twin = Twin::empty();
    twin.run("CREATE TABLE t (time timestamptz, n int NOT NULL CHECK (n >= 0)); SET constraint_exclusion = on");
    let table = twin.gateway.store.owner.client().table("t").unwrap();
    let mut spool = table.spool().unwrap();
    for n in [Value::Int(-5), Value::Null] {
        spool.push(Timestamp::from_seconds(0), &[], &[n]).unwrap();
    }
    table.write(&mut spool).unwrap();
    for condition in ["n < 0", "n IS NULL"] {
        assert_eq!(twin.text(&format!("SELECT count(*) FROM t WHERE {condition}")), "1", "{condition}");
    }
    assert_eq!(twin.text("SHOW constraint_exclusion"), "on");
}
