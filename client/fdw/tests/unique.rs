//! Primary keys and unique constraints, ON CONFLICT, MERGE and foreign keys.

use crate::twin::{Twin, assert_fails};
use timecrypt::{ErrorKind, Timestamp};

const READINGS: &str = "
    CREATE TABLE t (time timestamptz, meter int, kwh numeric, note text, PRIMARY KEY (meter, time));
    SELECT created FROM create_hypertable('t', 'time');
    INSERT INTO t SELECT timestamptz '2025-01-01Z' + n * interval '10 min', m, n FROM generate_series(0, 99) n, generate_series(1, 3) m;";

#[test]
fn a_key_holds_for_stored_and_pending_rows() {
    let mut twin = Twin::empty();
    twin.script(READINGS);
    twin.script(
        "INSERT INTO t VALUES ('2025-01-01Z', 1, 0); -- 23505
         INSERT INTO t VALUES ('2026-01-01Z', 1, 0), ('2026-01-01Z', 1, 1); -- 23505
         INSERT INTO t VALUES ('2025-01-01Z', NULL, 0); -- 23502
         UPDATE t SET meter = 2 WHERE meter = 1 AND kwh = 5; -- 23505
         UPDATE t SET meter = meter + 10 WHERE kwh = 5;
         BEGIN;
         INSERT INTO t VALUES ('2026-01-01Z', 1, 0);
         SAVEPOINT s;
         INSERT INTO t VALUES ('2026-01-01Z', 1, 1); -- 23505
         ROLLBACK TO s;
         INSERT INTO t VALUES ('2025-01-01 00:10Z', 3, 1); -- 23505
         ROLLBACK TO s;
         DELETE FROM t WHERE meter = 3 AND kwh = 1;
         INSERT INTO t VALUES ('2025-01-01 00:10Z', 3, -1);
         COMMIT;
         DO $$ BEGIN INSERT INTO t VALUES ('2025-01-01Z', 1, 0); EXCEPTION WHEN unique_violation THEN END $$;
         TABLE t;
         ALTER TABLE t ADD UNIQUE (time); -- 23505
         CREATE UNIQUE INDEX ON t (meter, kwh); -- TS103
         CREATE UNIQUE INDEX by_note ON t (time, note);
         INSERT INTO t VALUES ('2025-01-01Z', 7, 0, 'a');
         INSERT INTO t VALUES ('2025-01-01Z', 8, 0, 'a'); -- 23505
         DROP INDEX by_note;
         INSERT INTO t VALUES ('2025-01-01Z', 8, 0, 'a');
         ALTER TABLE t DROP CONSTRAINT t_pkey;
         INSERT INTO t VALUES ('2025-01-01Z', 1, 0);
         ALTER TABLE t ADD PRIMARY KEY (meter, time); -- 23505
         TABLE t;",
    );
    for key in ["UNIQUE INDEX ON t (time, meter, kwh) WHERE kwh > 0", "UNIQUE INDEX ON t (time, lower(note))"] {
        twin.refuses(&format!("CREATE {key}"), "0A000", "cannot be a key");
    }
}

#[test]
fn a_violation_names_its_constraint_and_values() {
    let mut twin = Twin::empty();
    twin.script(READINGS);
    let error = twin.sql.batch_execute("INSERT INTO t VALUES ('2025-01-01Z', 2, 0)").unwrap_err();
    let error = error.as_db_error().unwrap();
    assert_eq!((error.table(), error.constraint()), (Some("t"), Some("t_pkey")));
    assert_eq!(error.detail(), Some("Key (meter, \"time\")=(2, 2025-01-01 00:00:00+00) already exists."));
}

#[test]
fn upserts_and_merges_agree() {
    let mut twin = Twin::empty();
    twin.script(READINGS);
    twin.script(
        "INSERT INTO t VALUES ('2025-01-01Z', 1, 7), ('2025-01-01Z', 4, 7), ('2025-01-01Z', 4, 8) ON CONFLICT DO NOTHING RETURNING *;
         INSERT INTO t SELECT time + interval '10 hours', meter, 1 FROM t ON CONFLICT (meter, time)
             DO UPDATE SET kwh = t.kwh + excluded.kwh WHERE t.meter <> 2 RETURNING *;
         INSERT INTO t VALUES ('2025-01-01Z', 1, 1), ('2025-01-01Z', 1, 2) ON CONFLICT (time, meter) DO UPDATE SET kwh = 0; -- 21000
         INSERT INTO t VALUES ('2025-01-01Z', 1, 1) ON CONFLICT (time) DO NOTHING; -- 42P10
         INSERT INTO t VALUES ('2025-01-01Z', 1, 1) ON CONFLICT (time, meter) DO UPDATE SET meter = 2; -- 23505
         BEGIN;
         INSERT INTO t VALUES ('2027-01-01Z', 1, 1) ON CONFLICT ON CONSTRAINT t_pkey DO UPDATE SET kwh = t.kwh + 1;
         INSERT INTO t VALUES ('2027-01-01Z', 1, 1) ON CONFLICT ON CONSTRAINT t_pkey DO UPDATE SET kwh = t.kwh + 1 RETURNING kwh;
         INSERT INTO t VALUES ('2025-01-01Z', 3, 1) ON CONFLICT (meter, time) DO UPDATE SET note = 'seen';
         SELECT meter, count(*), sum(kwh), count(note) FROM t GROUP BY 1;
         COMMIT;
         MERGE INTO t USING (VALUES (1, 5), (2, 6), (9, 7)) s (m, k) ON (meter, time) = (m, '2025-01-01 00:20Z')
             WHEN MATCHED AND m = 1 THEN DELETE WHEN MATCHED THEN UPDATE SET kwh = k WHEN NOT MATCHED THEN INSERT VALUES ('2025-01-01 00:20Z', m, k);
         MERGE INTO t USING (VALUES (2), (2)) s (m) ON meter = m WHEN MATCHED THEN UPDATE SET kwh = 0; -- 21000
         TABLE t;",
    );
    let upsert =
        "INSERT INTO t VALUES ('2028-01-01Z', 1, 1) ON CONFLICT (meter, time) DO UPDATE SET kwh = 2 RETURNING xmax = 0";
    assert_eq!([twin.text(upsert), twin.text(upsert)], ["t", "f"]);
}

#[test]
fn a_key_binds_other_gateways_and_the_library() {
    let mut twin = Twin::empty();
    twin.script(READINGS);
    let mut far = twin.far();
    assert_fails(far.batch_execute("INSERT INTO t VALUES ('2025-01-01Z', 1, 0)"), "23505", "t_meter_time_key");

    let insert = "INSERT INTO t VALUES ('2026-01-01Z', 1, 0)";
    twin.run(&format!("BEGIN; {insert}"));
    far.batch_execute(insert).unwrap();
    twin.refuses("COMMIT", "23505", "t_pkey");
    let upsert = "INSERT INTO t VALUES ('2026-01-02Z', 1, 0) ON CONFLICT DO NOTHING";
    twin.run(&format!("BEGIN; {upsert}"));
    far.batch_execute(upsert).unwrap();
    twin.refuses("COMMIT", "40001", "ON CONFLICT");

    let table = twin.gateway.store.owner.client().table("t").unwrap();
    for (meter, outcome) in [(1, Err(ErrorKind::Duplicate)), (5, Ok(())), (5, Err(ErrorKind::Duplicate))] {
        let mut spool = timecrypt::Spool::new(&[timecrypt::Column::tag("meter", timecrypt::Kind::Integer)]).unwrap();
        spool.push("2025-01-01T00:00:00Z".parse::<Timestamp>().unwrap(), &[meter.into()], &[]).unwrap();
        assert_eq!(table.write(&mut spool).map(drop).map_err(|error| error.kind()), outcome);
    }
    assert_eq!(twin.text("SELECT count(*) FROM t"), "303");

    // This session has yet to learn of the column, whose value must stay.
    far.batch_execute("ALTER TABLE t ADD more int; UPDATE t SET more = 7 WHERE meter = 5").unwrap();
    twin.run("INSERT INTO t VALUES ('2025-01-01Z', 5, 1) ON CONFLICT (meter, time) DO UPDATE SET kwh = 2");
    assert_eq!(timecrypt_testkit::text(&mut far, "SELECT kwh + more FROM t WHERE meter = 5"), "9");
}

#[test]
fn sessions_that_upsert_the_same_rows_all_succeed() {
    let mut twin = Twin::empty();
    twin.script(READINGS);
    std::thread::scope(|scope| {
        for mut sql in [(); 4].map(|()| twin.gateway.sql()) {
            scope.spawn(move || {
                for day in (1..=5).cycle().take(15) {
                    let row = format!("INSERT INTO t VALUES ('2026-01-0{day}Z', 1, 1)");
                    sql.batch_execute(&format!("{row} ON CONFLICT (meter, time) DO UPDATE SET kwh = t.kwh + 1"))
                        .unwrap();
                }
            });
        }
    });
    assert_eq!(twin.listed("SELECT count(*), min(kwh), max(kwh) FROM t WHERE time > '2025-12-01Z'"), "5|12|12");
}

#[test]
fn foreign_keys_and_sequences_agree() {
    let twin = Twin::empty();
    twin.script(
        "CREATE TABLE devices (id serial PRIMARY KEY, name text);
         CREATE TABLE t (id bigint GENERATED ALWAYS AS IDENTITY, time timestamptz, device int REFERENCES devices ON DELETE CASCADE,
                         backup int REFERENCES devices ON UPDATE CASCADE DEFERRABLE INITIALLY DEFERRED, n serial, PRIMARY KEY (id, time));
         SELECT created FROM create_hypertable('t', 'time');
         INSERT INTO devices (name) VALUES ('a'), ('b'), ('c');
         INSERT INTO t (time, device, backup) SELECT timestamptz '2025-01-01Z' + n * interval '1 hour', 1 + n % 2, 3 FROM generate_series(1, 9) n RETURNING id, n;
         INSERT INTO t (time, device) VALUES ('2025-01-01Z', 9); -- 23503
         UPDATE t SET device = 9 WHERE id = 1; -- 23503
         DELETE FROM devices WHERE id = 3; -- 23503
         UPDATE devices SET id = 30 WHERE id = 3;
         DELETE FROM devices WHERE id = 1;
         BEGIN;
         INSERT INTO t (time, backup) VALUES ('2025-01-01Z', 7);
         INSERT INTO devices VALUES (7);
         COMMIT;
         BEGIN;
         INSERT INTO t (time, backup) VALUES ('2025-01-01Z', 8);
         COMMIT; -- 23503
         ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES devices; -- 23503
         TRUNCATE devices; -- 0A000
         SELECT t.*, name FROM t LEFT JOIN devices d ON d.id = device;
         TRUNCATE devices CASCADE;
         TABLE t;",
    );
    assert_eq!(twin.stored(), "t(id, time, #device, #backup, n)");
}

#[test]
fn an_upsert_of_many_rows_asks_the_store_a_few_times() {
    let mut twin = Twin::empty();
    twin.script(READINGS);
    let proxy = twin.proxy();
    twin.run("SELECT count(*) FROM t");
    let before = proxy.round_trips();
    twin.run("INSERT INTO t SELECT time + interval '1 us', meter, 0 FROM plain.t ON CONFLICT (meter, time) DO UPDATE SET kwh = 1");
    assert!(proxy.round_trips() - before < 30, "{}", proxy.round_trips() - before);
}
