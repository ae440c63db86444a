//! Views as their owner manages them in SQL, and as their readers see them.

use crate::twin::{CLUSTER, Reads, Twin, assert_fails, wait_until};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use timecrypt::{Access, Filter, Home, Writer};
use timecrypt_testkit::{User, connect, text, text_rows};

/// Another identity, with a role on the gateway and the owner's tables in a schema of its own.
struct Guest {
    user: User,
    key: String,
    role: String,
    sql: postgres::Client,
    notices: Arc<Mutex<String>>,
}

fn listening(url: &str) -> (postgres::Client, Arc<Mutex<String>>) {
    let notices = Arc::<Mutex<String>>::default();
    let (heard, mut config) = (notices.clone(), url.parse::<postgres::Config>().unwrap());
    config.notice_callback(move |notice| *heard.lock().unwrap() += &format!("{notice}\n"));
    (config.connect(postgres::NoTls).unwrap(), notices)
}

fn home_of(twin: &Twin, role: &str) -> String {
    let sql = format!(
        "SELECT option_value FROM pg_user_mappings, pg_options_to_table(umoptions) WHERE usename = '{role}' AND option_name = 'identity'"
    );
    text(&mut twin.gateway.database.admin(), &sql)
}

/// Gives the server back the files that this process made in a home.
fn hand_over(home: &str) {
    let server = std::os::unix::fs::MetadataExt::uid(&Path::new(home).metadata().unwrap());
    for file in Path::new(home).read_dir().unwrap() {
        std::os::unix::fs::chown(file.unwrap().path(), Some(server), None).unwrap();
    }
}

/// Has the identity of `role` agree to write to a table of the store's owner.
pub fn accept(twin: &Twin, role: &str, table: &str) {
    let (home, owner) = (home_of(twin, role), twin.gateway.store.owner.client().home().public_key());
    Home::open(&home).unwrap().accept_writing(owner, table).unwrap();
    hand_over(&home);
}

impl Guest {
    fn new(twin: &mut Twin) -> Self {
        let user = twin.gateway.store.add_user();
        let (role, url) = twin.gateway.add_role(&user);
        accept(twin, &role, "heart");
        let (sql, notices) = listening(&url);
        Self { key: user.client().home().public_key().to_string(), user, role, sql, notices }
    }

    fn import(&mut self) {
        let sql = "CREATE SCHEMA AUTHORIZATION current_user; SET search_path = \"$user\", public;
                   IMPORT FOREIGN SCHEMA timecrypt FROM SERVER store INTO";
        self.sql.batch_execute(&format!("{sql} {}", self.role)).unwrap();
    }

    fn is_granted(&self, twin: &mut Twin, name: &str, terms: &str) {
        twin.run(&format!(r#"SELECT timecrypt.create_view('{{"name": "{name}", "table": "heart", {terms}}}')"#));
        twin.run(&format!("SELECT timecrypt.grant_view('{name}', '{}', store_role => '{}')", self.key, self.user.role));
    }

    /// Asserts that `sql` gives it what it gives on the rows of the plaintext table that meet `condition`.
    #[track_caller]
    fn agrees(&mut self, twin: &mut Twin, condition: &str, sql: &str) {
        let expected =
            text_rows(&mut twin.sql, &format!("WITH heart AS (SELECT * FROM plain.heart WHERE {condition}) {sql}"));
        assert!(!expected.is_empty(), "{sql}");
        assert_eq!(text_rows(&mut self.sql, sql), expected, "{sql}");
    }

    fn heard(&self) -> String {
        std::mem::take(&mut self.notices.lock().unwrap())
    }
}

/// Four days of three patients, in quarters so that sums are exact.
fn fill(twin: &mut Twin) {
    twin.create("heart", "time timestamptz, patient text, bpm float8, steps int", "");
    twin.on_both(
        "INSERT INTO heart SELECT '2025-03-01Z'::timestamptz + n * interval '15 min', 'p' || p, 60 + (n * 37 + p) % 41 / 4.0, n * p % 100
         FROM generate_series(0, 383) n, generate_series(1, 3) p",
    );
}

#[test]
fn a_reader_without_points_gets_the_declared_statistics_of_its_view() {
    let mut twin = Twin::empty();
    fill(&mut twin);
    twin.run(
        "SELECT timecrypt.add_statistics('heart', 'trend(bpm); histogram(bpm, linear 60 70 5); filter(bpm > 68)')",
    );
    let (mut doctor, mut nurse) = (Guest::new(&mut twin), Guest::new(&mut twin));
    doctor.is_granted(
        &mut twin,
        "doctor",
        r#""fields": ["bpm"], "by": "patient", "to": "2025-03-04", "resolution": "1d""#,
    );
    nurse.is_granted(&mut twin, "nurse", r#""fields": ["bpm"], "by": "patient", "resolution": "1d", "stats": ["avg"]"#);
    [&mut doctor, &mut nurse].into_iter().for_each(Guest::import);
    for (aggregate, filter) in [
        ("round(1e9 * regr_slope(bpm, extract(epoch FROM time)))", ""),
        ("timecrypt.histogram(bpm, timecrypt.edges('heart', 'bpm'))", ""),
        ("count(*), sum(bpm), min(bpm)", "WHERE bpm > 68"),
    ] {
        let sql = format!("SELECT patient, {aggregate} FROM heart {filter} GROUP BY 1 ORDER BY 1");
        doctor.agrees(&mut twin, "time < '2025-03-04Z'", &sql);
        assert_fails(nurse.sql.batch_execute(&sql), "42501", "view");
    }
    assert_fails(doctor.sql.batch_execute("SELECT count(*) FROM heart WHERE bpm > 67"), "42501", "needs its rows");
    assert_fails(
        doctor.sql.batch_execute("SELECT timecrypt.set_retention('heart', 'points 1d')"),
        "42501",
        "only the owner",
    );
}

#[test]
fn a_reader_without_points_gets_aggregates_and_no_rows() {
    let mut twin = Twin::empty();
    fill(&mut twin);
    let mut doctor = Guest::new(&mut twin);
    let terms = r#""where": {"patient": ["p1", "p2"]}, "fields": ["bpm"], "to": "2025-03-04", "resolution": "1h", "stats": ["avg"]"#;
    doctor.is_granted(&mut twin, "doctor", terms);
    doctor.import();
    let columns = "SELECT string_agg(attname, ' ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = 'heart'::regclass AND attnum > 0";
    assert_eq!(text(&mut doctor.sql, columns), "time patient bpm");

    let view = "patient <> 'p3' AND time < '2025-03-04Z'";
    doctor.agrees(
        &mut twin,
        view,
        "SELECT time_bucket('1 day', time), patient, sum(bpm), count(bpm) FROM heart GROUP BY 1, 2 ORDER BY 1, 2",
    );
    assert!(doctor.heard().contains("NOTICE: heart: the range was clipped"));
    for sql in [
        "SELECT DISTINCT patient FROM heart ORDER BY 1",
        "SELECT DISTINCT upper(patient) FROM heart WHERE patient > 'p1'",
        "SELECT patient FROM heart GROUP BY 1 ORDER BY 1",
        "SELECT time_bucket('1 day', time) FROM heart GROUP BY 1 ORDER BY 1",
    ] {
        doctor.agrees(&mut twin, view, sql);
    }
    assert!(text_rows(&mut doctor.sql, "SELECT DISTINCT patient FROM heart WHERE time < '2025-01-01Z'").is_empty());

    // Grafana's macros, with bounds that are on no bucket.
    doctor.heard();
    for bucket in ["floor(extract(epoch from time)/7200)*7200", "time_bucket('3600.000s', time)"] {
        let panel = |times: &str| {
            format!(
                "SELECT {bucket}, patient, avg(bpm) FROM heart WHERE {times} AND patient IN ('p1', 'p2') GROUP BY 1, 2 ORDER BY 1, 2"
            )
        };
        let whole = panel("time >= '2025-03-02 04:00Z' AND time < '2025-03-02 12:00Z'").replace("heart", "plain.heart");
        let ragged = panel("time BETWEEN '2025-03-02T03:17:08.123Z' AND '2025-03-02T11:17:08.123Z'");
        assert_eq!(text_rows(&mut doctor.sql, &ragged), text_rows(&mut twin.sql, &whole));
    }
    assert_eq!(doctor.heard(), "");

    for sql in [
        "TABLE heart",
        "SELECT avg(bpm) FROM heart WHERE bpm > 65",
        "SELECT count(*) FROM heart",
        "SELECT max(time) FROM heart",
        "SELECT DISTINCT ON (patient) patient, bpm FROM heart ORDER BY patient, time DESC",
        "SELECT time_bucket('5 min', time), avg(bpm) FROM heart GROUP BY 1",
        "INSERT INTO heart VALUES (now(), 'p1', 1)",
    ] {
        let mention = if sql.starts_with("INSERT") { "" } else { "allows count, sum, avg of bpm per 1h" };
        assert_fails(doctor.sql.batch_execute(sql), "42501", mention);
    }

    // A second view, of another stream and field, in the session that is open.
    doctor.is_granted(
        &mut twin,
        "ends",
        r#""where": {"patient": "p3"}, "to": "2025-03-03", "resolution": "1d", "stats": ["max"]"#,
    );
    doctor.agrees(&mut twin, "true", "SELECT DISTINCT patient FROM heart ORDER BY 1");
    for sql in [
        "SELECT max(time) FROM heart",
        "SELECT min(time), max(time) FROM heart",
        "SELECT patient, last(bpm, time) FROM heart GROUP BY 1",
    ] {
        doctor.agrees(&mut twin, "patient = 'p3' AND time < '2025-03-03Z'", sql);
    }
    assert_eq!(twin.reads("SELECT max(time) FROM heart"), Some(Reads::Sorted));

    twin.run(&format!("SELECT timecrypt.revoke_view('doctor', '{}'), timecrypt.drop_view('ends')", doctor.key));
    for sql in ["SELECT avg(bpm) FROM heart", "SELECT DISTINCT patient FROM heart"] {
        assert_fails(doctor.sql.batch_execute(sql), "42501", "revoked");
    }
}

#[test]
fn views_are_managed_in_sql_by_roles_that_may_use_the_server() {
    let mut twin = Twin::empty();
    fill(&mut twin);
    let (mut trainer, notices) = (Guest::new(&mut twin), listening(&twin.gateway.url));
    let (key, heard) = (trainer.key.clone(), notices.1);
    twin.sql = notices.0;
    trainer.is_granted(
        &mut twin,
        "first",
        r#""fields": ["steps"], "by": "patient", "from": "2025-03-01T00:30:00Z", "to": "2025-03-02""#,
    );
    assert!(heard.lock().unwrap().contains("rounded inward"));
    trainer.import();
    let rows = "SELECT time, patient, steps FROM heart ORDER BY 1, 2";
    trainer.agrees(&mut twin, "time >= '2025-03-01 01:00Z' AND time < '2025-03-02Z'", rows);
    assert_eq!(trainer.heard().matches("clipped").count(), 1);
    let listed = "SELECT concat_ws(' ', name, table_name, filter, streams, fields, to_time - from_time, resolution, stats[1]) FROM timecrypt.views";
    assert_eq!([twin.text(listed), text(&mut trainer.sql, listed)], ["first heart all 3 {steps} 23:00:00 points"; 2]);

    let create = r#"SELECT timecrypt.create_view('{"name": "second", "table": "heart", "from": "2025-03-03"}')"#;
    let grant = |more: &str| format!("SELECT timecrypt.grant_view('second', '{key}'{more})");
    twin.refuses(&format!("BEGIN; {create}"), "25001", "transaction block");
    twin.run("ROLLBACK; SET default_transaction_read_only = on");
    twin.refuses(create, "25006", "read-only");
    twin.run("RESET default_transaction_read_only");
    twin.refuses(&grant(""), "42704", "no view");
    twin.run(create);
    twin.refuses(&create.replace("03-03", "03-04"), "42710", "already");
    twin.refuses(&create.replace("from", "since"), "22023", "no key");
    twin.refuses("SELECT timecrypt.create_view(NULL)", "22004", "policy");
    twin.refuses("SELECT timecrypt.grant_view('second')", "22023", "exactly one");
    twin.refuses(&grant(""), "TC002", "confirm => true");
    twin.run(&grant(", confirm => true"));
    assert_fails(trainer.sql.batch_execute(&create.replace("second", "third")), "42501", "only the owner");

    twin.gateway.store.owner.client().join_group("staff", &[key.parse().unwrap()], timecrypt::Leaks::Refuse).unwrap();
    twin.run("SELECT timecrypt.grant_view('second', group_name => 'staff')");
    twin.run(&format!("SELECT timecrypt.revoke_view(name, '{key}') FROM timecrypt.views"));
    assert!(["may still hold", "through the group staff"].iter().all(|words| heard.lock().unwrap().contains(words)));
    let grants = format!(
        "SELECT string_agg(concat_ws(' ', view_name, group_name, revoked), ', ') FROM timecrypt.grants WHERE public_key = '{key}'"
    );
    assert_eq!(twin.text(&grants), "first t, second staff f");

    // A role that only reads has a mapping to the owner's identity, and no USAGE.
    let (role, url) = twin.gateway.add_role(&twin.gateway.store.owner.on_new_machine());
    let (mut admin, mut dashboard) = (twin.gateway.database.admin(), connect(&url));
    admin.batch_execute(&format!("REVOKE USAGE ON FOREIGN SERVER store FROM {role}")).unwrap();
    for sql in [
        &grant(", server => 'store'"),
        create,
        "SELECT timecrypt.drop_view('first')",
        "SELECT timecrypt._list_views('store')",
    ] {
        assert_fails(dashboard.batch_execute(sql), "42501", "USAGE");
    }
    assert_eq!(text(&mut dashboard, "SELECT count(*) FROM timecrypt.views"), "0");
}

#[test]
fn the_worker_serves_a_writer_and_is_quiet_for_a_reader() {
    let _alone = CLUSTER.write().unwrap_or_else(PoisonError::into_inner);
    let mut twin = Twin::unguarded();
    fill(&mut twin);
    let (mut device, mut doctor) = (Guest::new(&mut twin), Guest::new(&mut twin));
    doctor.is_granted(&mut twin, "doctor", r#""resolution": "1d""#);
    let table = twin.gateway.store.owner.client().table("heart").unwrap();
    table.add_writer(device.key.parse().unwrap(), &Filter::all(), Writer::LIFETIME).unwrap();
    table.set_access(&device.user.role, Access::Append).unwrap();
    [&mut device, &mut doctor].into_iter().for_each(Guest::import);
    device.sql.batch_execute("INSERT INTO heart VALUES ('2025-03-01Z', 'p4', 1)").unwrap();
    assert_eq!(text(&mut device.sql, "SELECT timecrypt.maintain('heart')"), "1");

    // With the owner's mapping gone, only the writer's can compact. The second time, a whole round has passed.
    twin.run("DROP USER MAPPING FOR CURRENT_USER SERVER store");
    let (mut admin, mut store) = (twin.gateway.database.admin(), twin.gateway.store.owner.sql());
    admin.batch_execute("ALTER SYSTEM SET timecrypt.maintenance_interval = 1").unwrap();
    admin.batch_execute("SELECT pg_reload_conf()").unwrap();
    for day in [2, 4] {
        let insert =
            format!("INSERT INTO heart VALUES ('2025-03-0{day}Z', 'p4', 1), ('2025-03-0{day} 12:00Z', 'p4', 1)");
        device.sql.batch_execute(&insert).unwrap();
        wait_until(|| text(&mut store, "SELECT tail_records FROM timecrypt.tables") == "0");
    }
    admin.batch_execute("ALTER SYSTEM RESET timecrypt.maintenance_interval").unwrap();
    admin.batch_execute("SELECT pg_reload_conf()").unwrap();
    assert_eq!(text(&mut doctor.sql, "SELECT count(*) FROM heart WHERE patient = 'p4'"), "3");
    let log = std::fs::read(Path::new(&text(&mut admin, "SHOW data_directory")).join("../log")).unwrap();
    let log = String::from_utf8_lossy(&log);
    assert!(log.contains("maintenance_interval") && !log.contains("could not maintain encrypted table \"heart\""));
}

#[test]
fn a_mapping_names_the_file_with_its_passphrase() {
    let mut twin = Twin::with_table();
    let (role, mut admin) = (twin.gateway.role.clone(), twin.gateway.database.admin());
    let home = home_of(&twin, &role);
    Home::open(&home).unwrap().set_passphrase(Some("sesame")).unwrap();
    std::fs::write(format!("{home}/phrase"), "wrong\n").unwrap();
    hand_over(&home);
    twin.sql = twin.gateway.sql();
    twin.refuses("TABLE t", "53000", "passphrase_file");

    let option = format!("USER MAPPING FOR {role} SERVER store OPTIONS (passphrase_file '{home}/phrase')");
    admin.batch_execute(&format!("ALTER {option}")).unwrap();
    twin.refuses("TABLE t", "53000", "passphrase is wrong");
    std::fs::write(format!("{home}/phrase"), "sesame\n").unwrap();
    assert_eq!(twin.text("SELECT count(*) FROM t"), "0");
    twin.run("DROP USER MAPPING FOR CURRENT_USER SERVER store");
    twin.refuses(&format!("CREATE {option}"), "42501", "passphrase_file");
}

#[test]
fn a_table_can_have_chunks_of_one_size() {
    let mut twin = Twin::empty();
    twin.create("t", "time timestamptz, x float8", "WITH (timecrypt.chunk_bytes = 1024)");
    twin.on_both("INSERT INTO t SELECT '2025-03-01Z'::timestamptz + n * n * interval '3 s', sin(n) FROM generate_series(1, 80) n");
    assert_eq!(twin.agree("TABLE t"), 80);
    let sizes = "SELECT count(*) > 1 AND count(DISTINCT length(x)) = 1 AND min(length(x)) >= 1024 FROM tc_t.chunks";
    assert_eq!(text(&mut twin.gateway.store.owner.sql(), sizes), "t");
    for (bytes, mention) in [("1", "from 16"), ("'big'", "number of bytes")] {
        twin.refuses(
            &format!("CREATE TABLE u (time timestamptz) WITH (timecrypt.chunk_bytes = {bytes})"),
            "22023",
            mention,
        );
    }
}

#[test]
fn a_delete_leaves_no_envelope_of_its_rows() {
    let mut twin = Twin::empty();
    fill(&mut twin);
    let (mut early, mut late) = (Guest::new(&mut twin), Guest::new(&mut twin));
    early.is_granted(&mut twin, "daily", r#""resolution": "1d""#);
    twin.run("CREATE TABLE plain.gone AS SELECT 'p2' AS patient");
    twin.on_both("DELETE FROM heart WHERE patient IN (TABLE plain.gone) AND time < '2025-03-03Z'");
    twin.run(&format!("SELECT timecrypt.grant_view('daily', '{}', store_role => '{}')", late.key, late.user.role));
    for reader in [&mut early, &mut late] {
        reader.import();
        let sql = "SELECT patient, count(bpm), max(bpm) FROM heart GROUP BY 1 ORDER BY 1";
        reader.agrees(&mut twin, "time < '2025-03-04Z'", sql);
    }
}

#[test]
fn a_view_of_daily_averages_shows_one_number_a_day_and_no_note() {
    let mut twin = Twin::empty();
    twin.create("heart", "time timestamptz NOT NULL, patient text, note text, bpm int", "");
    twin.on_both(
        "INSERT INTO heart SELECT '2025-03-01Z'::timestamptz + n * interval '7 h', 'p' || n % 2, 'note ' || nullif(n % 5, 0), 60 + n * n % 113
         FROM generate_series(0, 20) n",
    );
    let [mut doctor, mut nurse] = [(); 2].map(|()| Guest::new(&mut twin));
    doctor.is_granted(
        &mut twin,
        "daily",
        r#""where": {"patient": ["p1"]}, "fields": ["bpm"], "resolution": "1d", "stats": ["avg"]"#,
    );
    nurse.is_granted(&mut twin, "points", r#""fields": ["bpm"]"#);
    assert_eq!(
        text(&mut twin.sql, "SELECT string_agg(tags::text, ' ' ORDER BY name) FROM timecrypt.views"),
        "{patient} {}"
    );

    // Through the owner's foreign table, a hidden tag is refused and does not pass for NULL.
    let schema = text(&mut twin.sql, "SELECT relnamespace::regnamespace FROM pg_class WHERE oid = 'heart'::regclass");
    let grant = format!("GRANT USAGE ON SCHEMA {schema} TO PUBLIC; GRANT SELECT ON {schema}.heart TO PUBLIC");
    twin.gateway.database.admin().batch_execute(&grant).unwrap();
    for sql in [
        "SELECT note, avg(bpm) FROM @ GROUP BY 1",
        "SELECT avg(bpm) FROM @ WHERE note IS NULL",
        "SELECT avg(bpm) FROM @ WHERE length(note) > 1",
        "SELECT DISTINCT note FROM @",
        "SELECT * FROM @",
        "SELECT DISTINCT ON (note) bpm FROM @ ORDER BY note, time DESC",
    ] {
        for reader in [&mut doctor, &mut nurse] {
            let error = reader.sql.batch_execute(&sql.replace('@', &format!("{schema}.heart"))).expect_err(sql);
            assert_eq!(error.code().unwrap().code(), "42501", "{sql}: {error:?}");
        }
    }

    [&mut doctor, &mut nurse].into_iter().for_each(Guest::import);
    let days = "SELECT time_bucket('1 day', time), patient, avg(bpm) FROM heart GROUP BY 1, 2 ORDER BY 1";
    doctor.agrees(&mut twin, "patient = 'p1' AND time < '2025-03-06Z'", days);
    nurse.agrees(&mut twin, "true", "SELECT time, bpm FROM heart ORDER BY time DESC LIMIT 3");
    assert_eq!(text_rows(&mut nurse.sql, "TABLE heart")[0].len(), 2);
}

#[test]
fn a_table_can_have_compact_chunks() {
    let mut twin = Twin::empty();
    twin.create("t", "time timestamptz, x float8", "WITH (timecrypt.compact_chunks = true)");
    assert!(twin.gateway.store.owner.client().table("t").unwrap().has_compact_chunks());
    let error =
        twin.sql.batch_execute("CREATE TABLE u (time timestamptz) WITH (timecrypt.compact_chunks = 7)").unwrap_err();
    assert_eq!(error.code().unwrap().code(), "22023");
}
