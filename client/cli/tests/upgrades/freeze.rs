//! Writes the folder of this release: a small store with every stored format in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use timecrypt_testkit::cluster::run;
use timecrypt_testkit::variable;

use crate::release::{Release, dump_store};
use crate::scene::{HOST, MEMBERS, PORT, ROLES, Scene};
use crate::server::{CURRENT, Server, psql};
use crate::service;
use crate::stored::{self, heart};
use crate::user::Run;

const STATISTICS: &str = "trend(bpm); histogram(bpm, edges 60 100 140); filter(bpm > 120); \
    sketch(bpm); time_weight(bpm); duration_in(bpm > 120)";

fn identities(scene: &Scene) {
    for who in ROLES {
        scene.write(&format!("{who}.key"), scene.run(who, "keygen").ok());
        scene.run(who, &format!("trust {} --write heart --write kinds", scene.read("owner.key"))).ok();
    }
}

/// An erasable table whose owner rotates and is recovered, with each kind of deed and of erasure, and a pruned history.
fn keys(scene: &Scene) {
    let owner = |line: &str| scene.run("owner", line).ok();
    scene.plain("CREATE TABLE clinic (time timestamptz, patient text, bpm float8, steps integer)");
    let rows = ["p1", "p2", "p3"].map(|patient| heart(patient, 1, 4)).join(" UNION ALL ");
    scene.add("owner", "clinic", &rows, "--tag patient --window 1h --type steps=integer --erasable");
    for (name, terms) in [("each", r#""by": ["patient"]"#), ("together", r#""by": []"#)] {
        let policy = format!(r#"{{"name": "{name}", "table": "clinic", "resolution": "1d", {terms}}}"#);
        scene.pipe("owner", &policy, "view create -").ok();
    }
    owner(&format!("view grant each {} --role doctor", scene.read("doctor.key")));
    owner("identity rotate --rekey");
    for change in ["add", "remove"] {
        owner(&format!("owner {change} clinic {}", scene.read("former.key")));
    }
    scene.write("receipt", owner("erase clinic --where patient=p3 --yes"));
    owner("erase clinic --where patient=p2 --before 2025-03-02 --yes");
    scene.plain("DELETE FROM clinic WHERE patient = 'p3' OR patient = 'p2' AND time < '2025-03-02Z'");
    scene.write("owner.key", owner("identity recover owner/recovery-key"));
    scene.add("owner", "clinic", &heart("p4", 3, 4), "");
    owner("maintain clinic --compact-all");

    // The gateway has the owner's identity, under a passphrase.
    fs::create_dir(scene.path("gateway")).unwrap();
    run(Command::new("cp").args(["-a", "owner/identity", "owner/erasure", "gateway"]).current_dir(scene.folder.path()));
    scene.write("passphrase", "for tests only\n");
    scene.run("gateway", "passphrase --new-file passphrase").ok();
}

/// Every kind of tag and field, in windows that are long and short, regular and not, so that chunks take each encoding.
fn kinds(scene: &Scene) {
    scene.plain(
        "CREATE TABLE kinds (time timestamptz, site text, rack integer, live boolean, f8 float8, wild float8, f4 float4,
                             i2 smallint, i4 integer, i8 bigint, exact numeric, flag boolean, note text, doc jsonb, added float8)",
    );
    let rows = "
        SELECT '2025-03-01 23:00Z'::timestamptz + CASE WHEN n <= 300 THEN n * interval '10 s' ELSE n * interval '20 s' + r % 999 * interval '1 us' END AS time,
               CASE WHEN n <= 320 THEN 'Zürich' END AS site, CASE WHEN n <= 320 THEN -7 ELSE 40000 END AS rack, n <= 320 AS live,
               CASE WHEN n % 9 > 0 THEN r % 4000 / 100.0 END::float8 AS f8,
               CASE n WHEN 321 THEN 'NaN' WHEN 322 THEN '-Infinity' WHEN 323 THEN 1e300 ELSE sin(n) END AS wild,
               (r % 64 / 8.0)::float4 AS f4, (r % 7 - 3)::smallint AS i2,
               CASE WHEN n % 50 = 0 THEN 2000000000 ELSE r % 3 END AS i4, 9007199254740993 + n::bigint * r AS i8,
               round(r / 7.0, n % 5) AS exact, CASE WHEN n % 4 > 0 THEN r % 2 = 0 END AS flag,
               CASE n % 3 WHEN 0 THEN '' WHEN 1 THEN 'é, \"' || n % 11 || '\"' END AS note,
               CASE WHEN n <= 300 THEN jsonb_build_object('n', n % 5) END AS doc
        FROM generate_series(1, 326) n, abs(hashint4(n) % 1000000) r";
    let types =
        "rack=integer live=boolean f4=float4 i2=smallint i4=integer i8=bigint exact=numeric flag=boolean doc=json";
    let types: String = types.split(' ').map(|kind| format!(" --type {kind}")).collect();
    scene.add("owner", "kinds", rows, &format!("--tag site --tag rack --tag live --window 1h --epoch 1d {types}"));
    let columns = "AS time, 'Bern' AS site, 1 AS rack, true AS live";
    scene.add("owner", "kinds", &format!("SELECT '1969-12-31 23:59Z' {columns}, 2.5 AS added"), "");
    scene.run("owner", "maintain kinds --compact-all").ok();
    feeds(scene, rows);
    // A writer of all streams adds one.
    scene.run("owner", &format!("writer add kinds {} --role device", scene.read("device.key"))).ok();
    scene.add("device", "kinds", &format!("SELECT '2025-03-03Z' {}, 1 AS i2", columns.replace("Bern", "Chur")), "");
}

/// Slabs that are absorbed, before a fence and after it; with several sheets, and small. `rows` have every kind.
fn feeds(scene: &Scene, rows: &str) {
    let feed = |days: u32, count: u32| {
        let columns = "site, rack, live, f8, wild, f4, i2, i4, i8, exact, flag, note, doc";
        let later =
            format!("SELECT time + '{days} days' AS time, {columns} FROM ({rows}) r ORDER BY 1 DESC LIMIT {count}");
        scene.add("owner", "kinds", &later, "--follow");
    };
    feed(2, 8);
    scene.run("owner", "maintain kinds --compact-all").ok();
    feed(3, 60);
    let former = scene.read("former.key");
    scene.run("owner", &format!("writer add kinds {former} --where site=Bern")).ok();
    scene.run("owner", &format!("writer revoke kinds {former}")).ok();
    feed(4, 1);
}

fn import_with_statistics(scene: &Scene, table: &str, rows: &str) {
    scene.plain(&format!("CREATE TABLE {table} (time timestamptz, patient text, bpm float8, steps integer)"));
    scene.add("owner", table, rows, "--tag patient --window 1h --type steps=integer");
    Run::new(scene.command("owner", &format!("statistics add {table}")).args(STATISTICS.split("; ")), "").ok();
    scene.run("owner", &format!("maintain {table} --compact-all")).ok();
}

/// Views, a group, a writer, a reset and a revocation; late rows, a deletion and a tail.
fn sharing(scene: &Scene) {
    let owner = |line: &str| scene.run("owner", line).ok();
    let [doctor, former, device] =
        ["doctor", "former", "device"].map(|who| format!("{} --role {who}", scene.read(&format!("{who}.key"))));
    import_with_statistics(scene, "heart", &format!("{} UNION ALL {}", heart("p1", 1, 3), heart("p2", 1, 2)));
    owner("reset heart");
    owner("search heart on --confirm");
    scene.add("owner", "heart", "SELECT '2025-03-01 03:30Z' AS time, 'p1' AS patient, 133.5 AS bpm", "");
    owner("checkpoint heart --output checkpoint");
    owner("delete heart --where patient=p2 --from 2025-03-01T08:10Z --to 2025-03-02T00:00Z");
    scene.plain("DELETE FROM heart WHERE patient = 'p2' AND time >= '2025-03-01 08:10Z' AND time < '2025-03-02Z'");

    for (name, terms) in [
        (
            "days",
            r#""where": {"patient": "p1"}, "fields": ["bpm"], "resolution": "1d", "timezone": "Europe/Berlin", "stats": ["avg", "max"]"#,
        ),
        ("points", r#""fields": ["bpm"], "from": "2025-03-02""#),
        ("sums", r#""where": {"patient": "p2"}, "fields": ["steps"], "stats": ["sum"]"#),
        ("all", r#""where": {"patient": ["p1", "p2"]}"#),
    ] {
        scene.pipe("owner", &format!(r#"{{"name": "{name}", "table": "heart", {terms}}}"#), "view create -").ok();
    }
    owner(&format!("view grant days {doctor}"));
    owner(&format!("group add ward {}", scene.read("nurse.key")));
    owner("view grant points --group ward --role nurse");
    owner(&format!("view grant sums {device}"));
    owner(&format!("view grant all {former}"));
    // Short, so that the tests meet it expired.
    owner(&format!("writer add heart {device} --where patient=p3 --lifetime 10m"));
    for who in ROLES {
        scene.run(who, "query heart").ok();
    }
    owner(&format!("view revoke all {}", scene.read("former.key")));
    owner("view drop all");

    scene.add("owner", "heart", &heart("p1", 4, 4), "");
    // This leaves a closed bucket incomplete.
    scene.add("owner", "heart", "SELECT '2025-03-02 05:00Z' AS time, 'p1' AS patient, 9 AS steps", "");
    owner("maintain heart --compact-all");
    scene.add("device", "heart", &heart("p3", 4, 4), "--follow");
    // A stream with envelopes takes a tail.
    let rows = "SELECT '2025-03-04 20:50Z'::timestamptz + n * interval '1 min' AS time, 'p1' AS patient, 70.5 + n AS bpm, n AS steps";
    scene.add("owner", "heart", &format!("{rows} FROM generate_series(1, 3) n"), "--follow");
}

/// No points: two days are downsampled by hand, and a policy keeps the windows of the third.
fn retention(scene: &Scene) {
    import_with_statistics(scene, "aged", &heart("p1", 1, 3));
    for line in [
        "roll-up aged --from 2025-03-01 --to 2025-03-03 --every 1d",
        "retention set aged points 30d, 1h forever",
        "maintain aged",
    ] {
        scene.run("owner", line).ok();
    }
}

/// Fixed chunks, promises, an image and a watch; and the tombstone of a table that had its name.
fn ledger(scene: &Scene) {
    scene.plain("CREATE TABLE ledger (time timestamptz, cents bigint)");
    let rows = "SELECT '2025-03-01Z'::timestamptz + n * interval '25 min' AS time, n * n - 50 AS cents FROM generate_series(0, 11) n";
    scene.pipe("owner", "time,n\n2025-03-01,1\n", "import ledger -").ok();
    scene.run("owner", "tables drop ledger").ok();
    scene.add("owner", "ledger", rows, "--window 1h --chunk-bytes 64 --type cents=bigint");
    for line in ["append-only ledger --after 7d --confirm", "heartbeat ledger 1d", "image ledger --points"] {
        scene.run("owner", line).ok();
    }
    assert_eq!(scene.run("owner", stored::WATCH).ok().matches("match").count(), 8);
}

fn cohort(scene: &Scene) {
    let (analyst, members) = (scene.read("owner.key"), MEMBERS.map(|who| scene.read(&format!("{who}.key"))));
    let terms = r#""fields": ["kwh"], "resolution": "1d", "from": "2025-03-01", "stats": ["stddev"]"#;
    scene.write(
        "cohort.json",
        format!(r#"{{"name": "street", "analyst": "{analyst}", "members": {members:?}, {terms}}}"#),
    );
    scene.plain("CREATE TABLE meter (time timestamptz, kwh float8)");
    for who in MEMBERS {
        scene.add_readings(who, 1, 3);
        scene.run(who, "cohort join cohort.json meter --with-past").ok();
        scene.run(who, "cohort publish").ok();
    }
}

/// Each type of public-key value, under keys of which one has a second generation.
fn public_keys(scene: &Scene) {
    let owner = |line: &str| scene.run("owner", line).ok();
    scene.plain("CREATE TABLE sales (region text, items integer, amount numeric(9, 2))");
    let tables = "CREATE SCHEMA shop; CREATE TABLE shop.sales (region text, items timecrypt.elgamal, amount timecrypt.shareable)";
    scene.store("owner", tables).ok();
    scene.write("items.key", owner("column keygen items"));
    scene.write("amount.key", owner("column keygen amount --shareable"));
    scene.add_sales("north,3,1500.25\nsouth,-1,-12.50\nnorth,70000,20.50");
    scene.write("amount.key", owner("column rotate amount"));
    owner("column rekey amount sales amount --schema shop");
    owner("column share amount --group ward --role nurse");
    let kept = "CREATE TABLE shop.kept AS
                SELECT timecrypt.share(amount, 'ward') AS amount, timecrypt.equal(items, -1) AS is_return
                FROM shop.sales WHERE region = 'south'";
    scene.store("owner", kept).ok();
}

/// Imported tables, and one that is made with every option.
fn gateway(scene: &Scene) {
    scene.hand_over();
    let (address, folder) = (scene.address, scene.folder.path().display());
    let setup = format!(
        "CREATE SERVER store FOREIGN DATA WRAPPER timecrypt_fdw
             OPTIONS (host '{HOST}', hostaddr '{address}', port '{PORT}', dbname 'metrics', sslmode 'disable', connect_timeout '60');
         GRANT USAGE ON FOREIGN SERVER store TO owner;
         CREATE USER MAPPING FOR owner SERVER store
             OPTIONS (identity '{folder}/gateway', passphrase_file '{folder}/passphrase', user 'owner', password 'test');
         CREATE SCHEMA encrypted AUTHORIZATION owner;
         SELECT timecrypt.encrypt_schema('encrypted', 'store')"
    );
    psql(&scene.server.url("gateway"), setup).ok();
    let table = "CREATE TABLE ecg (at timestamp NOT NULL, device integer, volts float4, id uuid, peer inet, day date, label varchar(9))";
    let options = "WITH (timecrypt.table_name = 'cardiogram', timecrypt.time = 'at', timecrypt.tags = 'device',
                         timecrypt.window = '10s', timecrypt.epoch = '1d', timecrypt.chunk_bytes = 48,
                         timecrypt.statistics = 'trend(volts)', timecrypt.retention = 'points 1000y')";
    let rows = "INSERT INTO ecg SELECT timestamp '2025-03-01' + n * interval '3 s', 7, n / 4.0, md5(n::text)::uuid,
                    inet '192.0.2.0' + n, date '2025-01-01' + n, 'lead ' || n FROM generate_series(1, 5) n";
    scene.plain(&format!("{table}; {rows}"));
    let script = format!(
        "IMPORT FOREIGN SCHEMA timecrypt FROM SERVER store INTO encrypted; {table} {options}; {rows};
         CREATE FOREIGN TABLE leads (taken timestamp OPTIONS (column_name 'at'), label varchar(9))
             SERVER store OPTIONS (table_name 'cardiogram');
         CREATE VIEW daily AS SELECT date_trunc('day', time) AS day, patient, max(bpm), sum(steps) FROM heart GROUP BY 1, 2"
    );
    scene.gateway(&script).ok();
    let altered = "CREATE TABLE dose (time timestamptz, ward text, bed text, mg int, old float8, PRIMARY KEY (ward, bed, time));
        INSERT INTO dose SELECT timestamptz '2025-03-01Z' + n * interval '1 hour', 'east', n % 2, n, n FROM generate_series(1, 5) n;
        ALTER TABLE dose DROP old; ALTER TABLE dose RENAME mg TO milligrams; ALTER TABLE dose DROP ward, ADD UNIQUE (bed, time);";
    scene.plain(altered);
    scene.gateway(&format!("{altered} SELECT timecrypt.maintain('dose')")).ok();
}

fn written() -> Scene {
    let scene = Scene::new(Server::new(), CURRENT);
    for step in [identities, keys, kinds, sharing, retention, ledger, cohort, public_keys, gateway, service::save] {
        step(&scene);
    }
    // So that each home has seen all that it can.
    stored::read(&scene);
    scene
}

#[test]
#[ignore = "scripts/freeze.sh runs it"]
fn write_the_folder_of_this_release_needs_freezing() {
    let release = Release::of(CURRENT);
    assert!(!release.folder.exists(), "{} exists", release.folder.display());
    let scene = written();
    release.save(&scene);
    assert!(dump_store(&release.restore()) == dump_store(&scene), "the store does not come back byte for byte");
}

/// It stays in the build's folder for temporary files, for running the opener's tests by hand.
fn saved(scene: &Scene, name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = fs::remove_dir_all(&folder);
    Release { version: CURRENT.into(), folder: folder.clone() }.save(scene);
    folder
}

fn check_with_opener(folder: &Path) {
    let mut pytest = Command::new(variable("TIMECRYPT_TEST_PYTEST"));
    pytest
        .arg("--quiet")
        .env("OPENER_FOLDER", folder)
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../opener"));
    let output = pytest.output().unwrap();
    assert!(output.status.success(), "{folder:?}: {}", String::from_utf8_lossy(&output.stdout));
}

#[test]
#[ignore = "only that edition's store can be saved"]
fn the_opener_reads_what_this_build_writes_and_upgrades_needs_apache() {
    let folders = [saved(&written(), "written"), saved(&Release::all()[0].upgrade(), "upgraded")];
    folders.iter().for_each(|folder| check_with_opener(folder));
}
