//! Columns of any type, and time as a date.

use crate::twin::{Reads, Twin};

const TYPES: &str = "
    CREATE TYPE public.quality AS ENUM ('good', 'doubtful', 'bad');
    CREATE TYPE public.reading AS (q quality, cost money, at date);
    CREATE DOMAIN public.percent AS numeric(4, 1) CHECK (VALUE <= 100);
    CREATE DOMAIN public.label AS text;
    CREATE DOMAIN public.instant AS timestamptz";

const COLUMNS: [(&str, [&str; 2]); 17] = [
    ("quality", ["doubtful", "good"]),
    ("quality[]", ["{bad,NULL}", "{}"]),
    ("float8[]", ["{{0.1,0.30000000000000004},{NaN,-0}}", "[3:3]={1e300}"]),
    ("text[]", [r#"{"NULL",NULL,"a, \"b\""}"#, r#"{""}"#]),
    ("date[]", ["{2025-03-04}", "{infinity}"]),
    ("bytea", [r"\x00ff5c", ""]),
    ("interval", ["-1 day +2 hours", "-1 year -2 days -00:00:00.5"]),
    ("time", ["12:30:00.25", "24:00"]),
    ("timetz", ["12:30+05:45", "00:00-08"]),
    ("tstzrange", ["[2025-03-04 05:06Z,)", "empty"]),
    ("money", ["-1234.56", "0"]),
    ("point", ["(0.1,0.30000000000000004)", "(-1,1e-300)"]),
    ("bit(3)", ["101", "000"]),
    ("oid", ["4000000000", "0"]),
    ("reading", ["(bad,1.5,2025-03-04)", "(,,)"]),
    ("percent", ["99.5", "0"]),
    ("citext", ["Up", "uP"]),
];

/// Each of these changes how some type is printed or parsed.
const ODD_SETTINGS: [&str; 2] = [
    "SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard; SET extra_float_digits = -3; SET bytea_output = escape;
     SET TimeZone = 'Asia/Kolkata'",
    "SET DateStyle = 'Postgres, MDY'; SET IntervalStyle = iso_8601; SET array_nulls = off; SET TimeZone = 'America/Chicago'",
];

fn with_types() -> Twin {
    let mut twin = Twin::empty();
    twin.gateway.database.admin().batch_execute("CREATE EXTENSION citext SCHEMA public").unwrap();
    twin.run(TYPES);
    twin
}

#[test]
fn values_of_any_type_come_back_whatever_the_sessions_settings() {
    let mut twin = with_types();
    let columns: Vec<_> = COLUMNS.iter().enumerate().map(|(at, (name, _))| format!("c{at} {name}")).collect();
    twin.create("t", &format!("time timestamptz, {}", columns.join(", ")), "");
    twin.run("CREATE TABLE plain.source (LIKE plain.t); INSERT INTO plain.source VALUES ('2025-01-01 00:02Z')");
    for row in [0, 1] {
        let values: Vec<_> = COLUMNS.iter().map(|(_, values)| format!("'{}'", values[row])).collect();
        twin.run(&format!("INSERT INTO plain.source VALUES ('2025-01-01 00:0{row}Z', {})", values.join(", ")));
    }
    let defaults = "RESET DateStyle; RESET IntervalStyle; RESET extra_float_digits; RESET array_nulls; RESET TimeZone";
    for settings in ODD_SETTINGS {
        twin.run(settings);
        twin.on_both("INSERT INTO t TABLE plain.source; UPDATE t SET c0 = 'bad', c6 = c6 * 2 WHERE c0 = 'good'");
        for reading in [ODD_SETTINGS[0], ODD_SETTINGS[1], defaults] {
            twin.run(reading);
            assert!(twin.agree("SELECT t::text FROM t") >= 3);
        }
    }
    for at in 0..COLUMNS.len() {
        twin.agree(&format!("SELECT count(c{at}), first(c{at}, time)::text FROM t"));
    }
    twin.agree("SELECT max(c0), sum(c6), sum(c10), sum(c15), count(*) FILTER (WHERE c10 < '0') FROM t WHERE c13 >= 0");
    twin.refuses("INSERT INTO t (time, c15) VALUES (now(), 101)", "23514", "percent");

    twin.run("CREATE SCHEMA copy; IMPORT FOREIGN SCHEMA timecrypt FROM SERVER store INTO copy");
    assert_eq!(twin.text("SELECT concat(pg_typeof(c1), ' ', pg_typeof(c15)) FROM copy.t LIMIT 1"), "quality[] numeric");
    assert_eq!(
        twin.text("SELECT count(*) FROM (SELECT t::text FROM copy.t EXCEPT SELECT t::text FROM plain.t) d"),
        "0"
    );
}

#[test]
fn tags_of_any_type_are_compared_as_their_type_does() {
    let mut twin = with_types();
    let columns = "time instant, q quality, name citext, span interval, id oid, place label, n int";
    twin.run(&format!("CREATE TABLE t ({columns}) WITH (timecrypt.tags = 'q, name, span, id, place')"));
    twin.run(&format!("CREATE TABLE plain.t ({columns})"));
    twin.on_both(
        "INSERT INTO t VALUES ('2025-01-01Z', 'good', 'Up', '1 day', 5, 'a', 1), ('2025-01-02Z', 'good', 'UP', '24 hours', 6, 'b', 2),
                              ('2025-01-03Z', 'bad', 'down', '1 hour', 5, 'a', 4)",
    );
    for tag in ["q", "name", "span", "id", "place"] {
        assert_eq!(twin.agree(&format!("SELECT sum(n) FROM t GROUP BY {tag}")), 2);
    }
    for condition in [
        "q > 'good'",
        "name = 'up'",
        "name::text = 'Up'",
        "span = '1 day'",
        "id::int = 5",
        "place = 'b'",
        "time > '2025-01-02Z'",
    ] {
        assert!(twin.agree(&format!("SELECT * FROM t WHERE {condition} ORDER BY time")) > 0, "{condition}");
    }
    assert_eq!(twin.reads("SELECT q, sum(n) FROM t WHERE place = 'a' GROUP BY q"), Some(Reads::Statistics));
}

#[test]
fn a_type_cannot_change_under_stored_values() {
    let mut twin = with_types();
    twin.create("t", "time timestamptz, readings reading[], share percent", "");
    twin.on_both("INSERT INTO t VALUES ('2025-01-01Z', ARRAY[('good', 1, NULL)::reading], 70)");
    twin.run(
        "DROP TABLE plain.t; CREATE DOMAIN public.given AS int NOT NULL; CREATE DOMAIN public.usual AS int DEFAULT 1",
    );
    for change in [
        "ALTER TYPE quality RENAME VALUE 'good' TO 'fine'",
        "ALTER TYPE reading ADD ATTRIBUTE more int",
        "ALTER TYPE reading DROP ATTRIBUTE cost",
        "ALTER TYPE reading ALTER ATTRIBUTE at TYPE text",
    ] {
        twin.refuses(change, "0A000", "encrypted table");
    }
    twin.refuses("ALTER DOMAIN percent ADD CHECK (VALUE < 50)", "23514", "share");
    twin.refuses("ALTER TABLE t ADD x given", "23502", "given");
    twin.run("ALTER DOMAIN percent SET NOT NULL; ALTER DOMAIN percent DROP NOT NULL; ALTER TABLE t ADD y usual");
    assert_eq!(twin.text("SELECT y FROM t"), "1");
    twin.run("ALTER TYPE quality ADD VALUE 'best' BEFORE 'good'; ALTER DOMAIN label SET NOT NULL; ALTER TABLE t ADD x percent");
    assert_eq!(twin.text("SELECT readings[1].q FROM t"), "good");
    twin.run("DROP TABLE t; ALTER TYPE quality RENAME VALUE 'good' TO 'fine'");
}

#[test]
fn the_time_can_be_a_date() {
    let mut twin = Twin::empty();
    twin.run("CREATE TABLE t (day date NOT NULL, site text, mm int); CREATE TABLE plain.t (LIKE t)");
    twin.on_both("INSERT INTO t SELECT date '1999-10-01' + n, site, n FROM generate_series(0, 400) n, unnest('{a,b}'::text[]) site");
    twin.run("SELECT timecrypt.maintain('t')");
    twin.on_both(
        "UPDATE t SET day = day + 1 WHERE mm % 50 = 0; DELETE FROM t WHERE day BETWEEN '1999-12-30' AND '2000-01-02'",
    );
    twin.run("SET TimeZone = 'America/Sao_Paulo'");
    for bucket in
        ["'1 month', day", "'1 week', day", "'10 days', day, date '2000-01-05'", "'2 days', day, interval '1 day'"]
    {
        let sql =
            format!("SELECT time_bucket({bucket}), site, sum(mm), min(day), last(mm, day) > 0 FROM t GROUP BY 1, 2");
        assert!(twin.agree(&sql) > 20);
        assert_eq!(twin.reads(&sql), Some(Reads::Statistics));
    }
    for condition in [
        "day = '2000-02-29'",
        "day > '1999-12-01' AND day <= '2000-03-01'",
        "day >= timestamp '2000-03-01 00:01'",
        "day < timestamptz '1999-10-03 03:00Z'",
        "day < 'infinity'",
        "time_bucket('1 month', day) = '1999-11-01'",
    ] {
        assert!(twin.agree(&format!("SELECT * FROM t WHERE {condition}")) > 0, "{condition}");
        twin.agree(&format!("SELECT count(*), max(day) FROM t WHERE {condition}"));
    }
    twin.agree("SELECT day, sum(mm) FROM t GROUP BY 1 ORDER BY 1 DESC LIMIT 3");
    twin.agree("SELECT DISTINCT ON (site) site, day FROM t ORDER BY site, day DESC");
    twin.refuses("INSERT INTO t VALUES ('infinity')", "22008", "years 1 to 9998");
    assert_eq!(twin.gateway.store.owner.client().table("t").unwrap().window().as_secs(), 86_400);
}

#[test]
fn a_new_column_does_not_become_the_time() {
    let mut twin = Twin::empty();
    twin.on_both("BEGIN; CREATE TABLE t (day date, n int); INSERT INTO t VALUES ('2025-01-01', 1); ALTER TABLE t ADD time timestamptz; COMMIT");
    assert_eq!(twin.agree("TABLE t"), 1);
}
