//! This build opens, verifies and appends to what each release wrote. No check depends on the date.

use crate::release::Release;
use crate::scene::{MEMBERS, Scene, load};
use crate::server::psql;
use crate::user::{Run, assert_close};

const DAY: &str = r#"to_char(time, 'YYYY-MM-DD"T00:00:00Z"')"#;

/// A query for a patient's rows on some days in March: three in each of three windows a day.
pub fn heart(patient: &str, first: u32, last: u32) -> String {
    format!(
        "SELECT make_timestamptz(2025, 3, day, n / 3 * 8, n % 3 * 20, 0) AS time, '{patient}' AS patient,
                50.5::float8 + r % 100 AS bpm, r % 17 AS steps
         FROM generate_series({first}, {last}) day, generate_series(0, 8) n, abs(hashtext('{patient}' || day || n) % 9999) r"
    )
}

/// Compares CSV with the rows of a plaintext table, in the columns that its header names.
#[track_caller]
fn assert_rows(scene: &Scene, csv: &str, table: &str, condition: &str) {
    let columns = csv.lines().next().unwrap();
    let [actual, expected] = ["answer".to_owned(), format!("{table} WHERE {condition}")]
        .map(|source| format!("SELECT ({columns})::text AS row FROM {source} ORDER BY 1"));
    let actual = scene.plain(&format!("CREATE TEMP TABLE answer (LIKE {table}); {}{actual}", load("answer", csv)));
    assert!(actual.lines().count() > 1);
    assert_eq!(actual, scene.plain(&expected));
}

/// Gives the run, for its notes.
#[track_caller]
fn assert_query(scene: &Scene, who: &str, line: &str, sql: &str) -> Run {
    let run = scene.run(who, &format!("{line} --format csv"));
    assert_close(&run.ok(), &scene.plain(sql));
    run
}

/// For an answer with NaN or infinities, which are close to nothing.
#[track_caller]
fn assert_exactly(scene: &Scene, line: &str, sql: &str) {
    let [actual, expected] = [scene.run("owner", &format!("{line} --format csv")).ok(), scene.plain(sql)];
    assert_eq!(actual.split_once('\n').unwrap().1, expected.split_once('\n').unwrap().1);
}

fn read_as_owner(scene: &Scene) {
    for (table, columns) in [("kinds", 15), ("heart", 4), ("ledger", 2)] {
        let csv = scene.run("owner", &format!("export {table} --exact")).ok();
        assert_eq!(csv.lines().next().unwrap().split(',').count(), columns);
        assert_rows(scene, &csv, table, "true");
    }
    let all = |field| format!("count({field}), sum({field}), stddev({field}), min({field}), max({field})");
    let fields = ["f8", "f4", "i2", "i4", "i8", "exact", "added"];
    let line = format!("query kinds --field {} --stat count,sum,stddev,min,max", fields.join(","));
    assert_query(scene, "owner", &line, &format!("SELECT {} FROM kinds", fields.map(all).join(", ")));
    let sql = "SELECT count(wild), sum(wild), min(wild) FROM kinds";
    assert_exactly(scene, "query kinds --field wild --stat count,sum,min", sql);

    // The second has no points, so its answers can only come from digests.
    for table in ["heart", "aged"] {
        let line = format!("query {table} --field bpm,steps --stat count,sum,stddev,min,max");
        let columns = ["bpm", "steps"].map(all).join(", ");
        assert_query(scene, "owner", &line, &format!("SELECT {columns} FROM {table}"));
        let sql = format!("SELECT {DAY}, patient, {columns} FROM {table} GROUP BY 1, 2 ORDER BY 1, 2");
        assert_query(scene, "owner", &format!("{line} --every 1d --by patient"), &sql);
        let sql = format!("SELECT regr_slope(bpm, t), regr_r2(bpm, t) FROM {table}, date_part('epoch', time) t");
        assert_query(scene, "owner", &format!("query {table} --field bpm --stat slope,r2"), &sql);
        let sql = format!("SELECT avg(bpm), min(bpm) FROM {table} WHERE bpm > 120");
        assert_query(scene, "owner", &format!("query {table} --field bpm --stat avg,min --filter bpm>120"), &sql);
        let sql = format!(
            "SELECT coalesce(edges[bin], '-Infinity'), coalesce(edges[bin + 1], 'Infinity'), count(*), count(*)::float8 / sum(count(*)) OVER ()
             FROM {table}, CAST('{{60,100,140}}' AS float8[]) edges, width_bucket(bpm, edges) bin
             WHERE bpm IS NOT NULL GROUP BY edges, bin ORDER BY bin"
        );
        assert_exactly(scene, &format!("query {table} --histogram bpm"), &sql);
    }
    scene.run("owner", "export aged --from 2025-03-01 --to 2025-03-03").says(1, &["per 1d"]);
    assert_eq!(scene.run("owner", "retention show aged").ok(), "points 30d, 1h forever\n");
    assert_eq!(scene.run("owner", "heartbeat ledger").ok(), "1d\n");
    scene.run("owner", "delete ledger --all").says(4, &["append-only after 7d"]);
}

fn read_as_others(scene: &Scene) {
    let sql = r#"SELECT to_char(time AT TIME ZONE 'Europe/Berlin', 'YYYY-MM-DD"T00:00:00+01:00"'), avg(bpm), max(bpm)
                 FROM heart WHERE patient = 'p1' GROUP BY 1 ORDER BY 1
                 LIMIT (SELECT count(DISTINCT time::date) - 1 FROM heart WHERE patient = 'p1')"#;
    assert_query(scene, "doctor", "query heart --stat avg,max --every 1d --timezone Europe/Berlin", sql)
        .says(0, &["incomplete"]);
    scene.run("doctor", "export heart").says(4, &[]);
    assert_rows(scene, &scene.run("nurse", "export heart").ok(), "heart", "time >= '2025-03-02Z'");
    let sql = "SELECT sum(steps) FROM heart WHERE patient = 'p2'";
    assert_query(scene, "device", "query heart --field steps --stat sum --where patient=p2", sql);
    scene.run("former", "query heart").says(4, &["no keys"]);
    assert!(scene.run("owner", "group list").ok().contains(&scene.read("nurse.key")));
    assert_eq!(scene.run("gateway", "whoami").ok().trim(), scene.read("owner.key"));

    let sql = format!(
        "SELECT {DAY}, count(kwh), sum(kwh), stddev(kwh) FROM meter WHERE time < (SELECT max(time) FROM meter) GROUP BY 1 ORDER BY 1"
    );
    assert_query(scene, "owner", "cohort query cohort.json --stat count,sum,stddev", &sql);
}

fn read_public_key_columns(scene: &Scene) {
    let open = |who, sql: &str| scene.pipe(who, &scene.store("owner", sql).ok(), "decrypt --unverified").ok();
    let by_region = |sums: &str, table: &str| format!("SELECT region, {sums} FROM {table} GROUP BY 1 ORDER BY 1");
    let sums = by_region("timecrypt.sum(items) AS a, timecrypt.sum(amount) AS b", "shop.sales");
    assert_close(&open("owner", &sums), &scene.plain(&by_region("sum(items), sum(amount)", "sales")));
    let shared = by_region("timecrypt.share(timecrypt.sum(amount), 'ward')", "shop.sales");
    assert_close(&open("nurse", &shared), &scene.plain(&by_region("sum(amount)", "sales")));
    let south = |column: &str| scene.plain(&format!("SELECT {column} FROM sales WHERE region = 'south'"));
    assert_close(&open("nurse", "SELECT amount FROM shop.kept"), &south("amount"));
    assert_close(&open("owner", "SELECT is_return FROM shop.kept"), &south("(items = -1)::text"));
    assert_eq!(scene.run("owner", "column public-key amount").ok().trim(), scene.read("amount.key"));
}

fn read_on_gateway(scene: &Scene) {
    let script = "SELECT * FROM ecg ORDER BY at; SELECT * FROM kinds ORDER BY time; SELECT * FROM daily ORDER BY 1, 2";
    let daily = "CREATE TEMP VIEW daily AS
                 SELECT date_trunc('day', time) AS day, patient, max(bpm), sum(steps) FROM heart GROUP BY 1, 2";
    assert_eq!(scene.gateway(script).ok(), scene.plain(&format!("{daily}; {script}")));
    let leads = scene.plain("SELECT at AS taken, label FROM ecg ORDER BY 1");
    assert_eq!(scene.gateway("SELECT * FROM leads ORDER BY 1").ok(), leads);
}

/// Release 0.1.0 could erase nothing.
pub const WATCH: &str = "watch ledger --when cents<0 --from 2025-01-01 --once --max-age 36500d";

fn read_erasable(scene: &Scene) {
    if !scene.path("receipt").exists() {
        return;
    }
    assert_rows(scene, &scene.run("owner", "export clinic --exact").ok(), "clinic", "true");
    let sql = format!(
        "SELECT {DAY}, avg(bpm) FROM clinic WHERE patient = 'p1' AND time < '2025-03-04Z' GROUP BY 1 ORDER BY 1"
    );
    assert_query(scene, "doctor", "query clinic --field bpm --stat avg --every 1d --where patient=p1", &sql);
    scene.run("owner", "receipt receipt").ok();
    scene.run("owner", "audit clinic").ok();
    assert_rows(scene, &scene.run("owner", "export dose --exact").ok(), "dose", "true");

    // Watches, searches, courses and sketches are as new as those.
    assert!(scene.run("owner", WATCH).ok().starts_with(r#"{"event":"current""#));
    assert_eq!(scene.run("owner", "search heart").ok(), "on\n");
    assert_rows(scene, &scene.run("owner", "export heart --exact --filter bpm>130").ok(), "heart", "bpm > 130");
    let steps = "(SELECT bpm, extract(epoch FROM lead(time) OVER (ORDER BY time) - time) AS dt FROM aged WHERE bpm IS NOT NULL) s";
    assert_query(
        scene,
        "owner",
        "query aged --field bpm --stat integral",
        &format!("SELECT sum(bpm * dt) FROM {steps}"),
    );
    let sql = format!("SELECT sum(dt) FROM {steps} WHERE bpm > 120");
    assert_query(scene, "owner", "query aged --stat duration_in --filter bpm>120", &sql);
    let sql = "SELECT 128, count(*), count(*), sum(bpm), sum(bpm) FROM aged WHERE bpm < 128";
    assert_query(scene, "owner", "query aged --sketch bpm --below 128", sql);
}

/// Asks for everything, as everyone, and compares the answers with those of the plaintext tables.
pub fn read(scene: &Scene) {
    for step in [read_as_owner, read_as_others, read_public_key_columns, read_on_gateway, read_erasable] {
        step(scene);
    }
    scene.run("former", "query heart").says(4, &["revoked"]);
    for table in ["kinds", "aged", "ledger", "cardiogram"] {
        scene.run("owner", &format!("audit {table}")).ok();
    }
    let report = scene.run("owner", "audit heart --checkpoint checkpoint").ok();
    assert!(report.contains("correction: stream patient=p2"), "{report}");
}

fn read_obliviously(scene: &Scene) {
    psql(&scene.server.cluster.url(), "CREATE DATABASE second").ok();
    scene.init("second").ok();
    scene.run("owner", "image ledger").ok();
    scene.run("owner", "mirror ledger --confirm").ok();
    let line = "query ledger --stat count,sum,max --from 2025-03-01T00:10Z --oblivious";
    assert_query(
        scene,
        "owner",
        line,
        "SELECT count(*), sum(cents), max(cents) FROM ledger WHERE time >= '2025-03-01 00:10Z'",
    );
}

/// Each writer adds to the streams that it has written.
fn append(scene: &Scene) {
    scene.run("owner", "writer renew").ok();
    scene.run("device", &format!("trust {} --write heart --write kinds", scene.read("owner.key"))).ok();
    scene.add("owner", "heart", &format!("{} UNION ALL {}", heart("p1", 5, 6), heart("p2", 3, 3)), "");
    scene.add("device", "heart", &heart("p3", 5, 5), "--follow");
    let row =
        "SELECT '2025-03-01 23:30:01Z' AS time, 'Zürich' AS site, -7 AS rack, true AS live, 0.125 AS exact, 4 AS added";
    scene.add("device", "kinds", row, "");
    scene.add("owner", "aged", &heart("p1", 4, 4), "");
    scene.add("owner", "ledger", "SELECT now() AS time, 5 AS cents", "");
    let insert = "INSERT INTO ecg (at, device, volts) VALUES ('2025-03-01 00:00:16', 7, 0.5)";
    scene.gateway(insert).ok();
    scene.plain(insert);
    scene.add_sales("north,2,0.05\nwest,1,3.00");
    for who in MEMBERS {
        scene.add_readings(who, 4, 5);
        scene.run(who, "cohort publish").ok();
    }
    scene.run("owner", "maintain --compact-all").ok();
}

#[test]
fn what_each_release_wrote_is_read_and_appended_to() {
    for release in Release::all() {
        println!("release {}", release.version);
        let scene = release.upgrade();
        read(&scene);
        read_obliviously(&scene);
        append(&scene);
        read(&scene);
    }
}

#[test]
fn the_owner_of_release_0_1_0_can_rotate_be_recovered_and_erase() {
    let scene = Release::all()[0].upgrade();
    for line in ["identity recovery-key safe", "maintain", "identity rotate --rekey"] {
        scene.run("owner", line).ok();
    }
    std::fs::remove_dir_all(scene.path("owner")).unwrap();
    scene.write("owner.key", scene.run("owner", "identity recover safe --keep-grants").ok());
    std::fs::copy(scene.path("owner/identity"), scene.path("gateway/identity")).unwrap();
    scene.hand_over();
    scene.run("owner", "erasable kinds").ok();
    scene.run("owner", "erase kinds --where site=Bern --yes").ok();
    scene.plain("DELETE FROM kinds WHERE site = 'Bern'");
    read_as_owner(&scene);
    read_as_others(&scene);
    scene.run("owner", "audit heart --checkpoint checkpoint").ok();
}

/// Each check is the first use of its home, so only that release's files can tell.
#[test]
fn a_home_remembers_what_each_release_pinned_and_saw() {
    for release in Release::all() {
        println!("release {}", release.version);
        let scene = release.upgrade();
        scene
            .store(
                "postgres",
                "DELETE FROM tc_aged.heads; DELETE FROM timecrypt.groups; DELETE FROM timecrypt.column_keys",
            )
            .ok();
        scene.store("owner", "SELECT timecrypt.drop_table(timecrypt.table_id('ledger'))").ok();
        scene.run("owner", "query aged").says(3, &[]);
        scene.run("owner", "query ledger").says(3, &["tables forget"]);
        scene.run("owner", "group add ward").says(3, &["group forget"]);
        scene.run("owner", "column list").says(3, &["column forget"]);
    }
}

/// The tests above prove nothing about a format that the folder lacks.
#[test]
fn the_newest_folder_has_something_in_every_relation() {
    let scene = Release::all().pop().unwrap().restore();
    let empty = r"
        SELECT relname FROM pg_class WHERE relkind IN ('r', 'v') AND relnamespace::regnamespace::text ~ '^tc_'
           OR relkind = 'r' AND relnamespace = 'timecrypt'::regnamespace
        GROUP BY 1 HAVING bool_and(query_to_xml(format('SELECT 1 FROM %s LIMIT 1', oid::regclass), false, true, '')::text = '')
           AND relname !~ '^(rollup_[3-9]|dirty|restore)$';
        SELECT DISTINCT 'tail' FROM tc_heart.heads, timecrypt.spans(head) WHERE tail";
    assert_eq!(scene.store("postgres", &format!("\\pset tuples_only on\n{empty}")).ok(), "tail\n");
    for file in ["owner/pins", "owner/seen", "owner/promises", "owner/health", "nurse/cohorts", "nurse/published"] {
        assert!(scene.path(file).metadata().unwrap().len() > 1, "{file}");
    }
}
