//! Declared statistics and retention, against PostgreSQL's answers for a plaintext table.

use crate::user::{Run, User, assert_close};

const DAY: &str = "to_char(time AT TIME ZONE 'UTC', 'YYYY-MM-DD\"T00:00:00Z\"')";
const EDGES: &str = "'{60,100,140,180}'::float8[]";

/// `timecrypt` with the words of `line`, and then arguments that have spaces.
fn run(user: &User, line: &str, more: &[&str]) -> Run {
    Run::new(user.command(line).args(more), "")
}

/// Four days of two patients in the tables `t` and `plain`. Only p1 goes over 160, on the last two.
fn imported() -> User {
    let user = User::new();
    user.sql(
        "CREATE TABLE plain AS
         SELECT timestamptz '2024-03-01Z' + n * interval '10 min' AS time, 'p' || p AS patient,
                CASE WHEN n % 11 > 0 THEN 50.5 + n * 37 % 100 + n / 144 * 8 * (2 - p) END::float8 AS bpm, n % 17 AS steps
         FROM generate_series(0, 575) n, generate_series(1, 2) p",
    );
    let import =
        format!("import t {} --tag patient --window 1h --statistic", user.file("t.csv", user.sql("TABLE plain")));
    run(&user, &import, &["trend(bpm); histogram(bpm, linear 60 180 3)"]).ok();
    user
}

fn check_statistics(user: &User) {
    let line =
        ["slope", "intercept", "r2"].map(|name| format!("regr_{name}(bpm, extract(epoch FROM time))")).join(", ");
    assert_close(
        &user.run("query t --field bpm --stat slope,intercept,r2 --by patient --format csv").ok(),
        &user.sql(&format!("SELECT patient, {line} FROM plain GROUP BY 1 ORDER BY 1")),
    );
    let filtered =
        run(user, "query t --field bpm --stat avg,min --every 1d --by patient --format csv --filter", &["bpm > 160"]);
    let expected =
        format!("SELECT {DAY}, patient, avg(bpm), min(bpm) FROM plain WHERE bpm > 160 GROUP BY 1, 2 ORDER BY 1");
    assert_close(&filtered.ok(), &user.sql(&expected));

    let counted = |order: &str| {
        user.sql(&format!(
            "SELECT coalesce(({EDGES})[bin], '-Infinity') AS low, coalesce(({EDGES})[bin + 1], 'Infinity') AS high, count(bpm),
                    count(bpm)::float8 / sum(count(bpm)) OVER () AS share
             FROM generate_series(0, 4) bin LEFT JOIN plain ON bin = width_bucket(bpm, {EDGES}) GROUP BY bin {order}"
        ))
    };
    for (flag, order) in [
        ("", "ORDER BY bin"),
        ("--top 2", "HAVING count(bpm) > 0 ORDER BY bin DESC LIMIT 2"),
        ("--bottom 1", "ORDER BY bin LIMIT 1"),
    ] {
        assert_eq!(user.run(&format!("query t --histogram bpm --format csv {flag}")).ok(), counted(order));
    }
}

#[test]
fn statistics_equal_those_of_a_plaintext_table_with_and_without_points() {
    let user = imported();
    check_statistics(&user);
    run(&user, "statistics add t trend(bpm)", &["filter(bpm > 160)"]).says(0, &["added 1 statistic to t"]);
    let listed = "trend(bpm)\nhistogram(bpm, edges 60 100 140 180)\nfilter(bpm, bpm > 160)\n";
    assert_eq!(user.run("statistics list t").ok(), listed);

    // With no points left, the same answers can only come from digests.
    let rolled = user.run("roll-up t --from 2024-02-29T07:00 --to 2024-03-05 --every 1d");
    rolled.says(0, &["from 2024-03-01T00:00:00Z to 2024-03-05T00:00:00Z", "narrowed"]);
    check_statistics(&user);
    user.run("export t --from 2024-03-01 --to 2024-03-05").says(1, &["only statistics per 1d are kept"]);
    user.run("query t --every 1h --from 2024-03-01 --to 2024-03-02").says(1, &["needs more than is kept"]);
    user.run("query t --field bpm --plot").says(0, &["plotting --every 1d"]);
    user.run("statistics add t trend(steps)").says(0, &["lack what was added"]);
}

#[test]
fn quantiles_are_bounded_and_bins_can_be_given() {
    let user = imported();
    let query = "query t --histogram bpm --bins linear,50,200,15 --approx-quantile 0.1,0.9 --by patient --format csv";
    let answer = user.run(query).ok();
    assert!(answer.starts_with("patient,quantile,estimate,low,high\n"), "{answer}");
    let check = format!(
        "CREATE TEMP TABLE a (patient text, q float8, estimate float8, low float8, high float8);
         COPY a FROM STDIN (FORMAT csv, HEADER);\n{answer}\\.
         SELECT count(*) FROM a WHERE high - low <= 20 AND estimate BETWEEN low AND high AND
             (SELECT percentile_cont(q) WITHIN GROUP (ORDER BY bpm) FROM plain WHERE patient = a.patient) BETWEEN low AND high"
    );
    assert_eq!(user.sql(&check), "count\n4\n");

    let plot = user.run("query t --histogram steps --bins edges,0,16 --by patient --where patient=p2 --plot").ok();
    let lines: Vec<_> = plot.lines().collect();
    assert_eq!(lines[..2], ["steps  patient=\"p2\"", &format!("0 to 16 ┤{} 543", "█".repeat(67))]);
    assert_eq!(lines[2..], ["  >= 16 ┤████▏ 33"]);
}

#[test]
fn maintain_applies_a_policy_and_tables_show_lists_it() {
    let user = imported();
    user.run("retention show t").says(0, &["no retention policy"]);
    user.run("retention set t points 30d, 1d forever").says(0, &["maintain"]);
    assert_eq!(user.run("retention show t").ok(), "points 30d, 1d forever\n");
    assert_eq!(user.run("export t").ok().lines().count(), 1153);
    user.run("maintain").says(0, &["t: before ", "only statistics per 1d are kept"]);
    user.run("export t --to 2024-04-01").says(1, &["per 1d"]);
    assert_close(
        &user.run("query t --field steps --stat count,sum,max --every 1d --format csv").ok(),
        &user.sql(&format!("SELECT {DAY}, count(steps), sum(steps), max(steps) FROM plain GROUP BY 1 ORDER BY 1")),
    );
    let shown = user.run("tables show t --format csv").ok();
    for line in
        ["\nbpm,statistic,trend(bpm)\n", "\ntime,retention,\"points 30d, 1d forever\"\n", "\ntime,rolled up,before "]
    {
        assert!(shown.contains(line), "{shown}");
    }
    user.run("retention clear t").ok();
    assert_eq!(user.run("retention show t").ok(), "");

    let moved = user.run("maintain t --columnstore-after 30d");
    if user.store.is_community {
        // That of the chunks has been dropped, since it is empty.
        moved.says(0, &["moved 1 partition "]);
    } else {
        moved.says(1, &["needs the Community edition"]);
    }
}

#[test]
fn mistakes_are_named() {
    let user = imported();
    user.run("import u t.csv --statistic median(bpm)").says(2, &["is not a statistic"]);
    user.run("import u t.csv --statistic trend(pulse)").says(1, &["pulse", "Nothing was imported"]);
    user.run("import u t.csv --statistic trend(pulse) --dry-run").says(1, &["pulse"]);
    user.run("tables show u").says(1, &["no table"]);
    user.run("import t t.csv --statistic trend(steps)").ok();
    assert!(user.run("statistics list t").ok().ends_with("trend(steps)\n"));

    user.run("query t --filter bpm").says(2, &["is not a condition"]);
    user.run("query t --filter bpm>high").says(2, &["cannot be compared"]);
    user.run("query t --histogram steps").says(1, &["no histogram is declared"]);
    user.run("query t --histogram bpm,steps").says(2, &["one field"]);
    user.run("query t --histogram bpm --bins linear,9,1,4").says(2, &["ascend"]);
    user.run("query t --histogram bpm --approx-quantile 95").says(2, &["from 0 to 1"]);
    user.run("query t --histogram bpm --filter bpm>1").says(2, &["cannot be used with"]);
    user.run("query t --histogram bpm --every 1h --plot").says(2, &["96 plots"]);
    user.run("query t --top 3").says(2, &["--histogram"]);
    user.run("retention set t 30d").says(2, &["not a retention policy"]);
    user.run("roll-up t --to 2024-03-03").says(2, &["both --from and --to"]);
    user.run("roll-up t --from 2024-03-01 --to 2024-03-03 --every 90m").says(2, &["multiple of the window"]);
    assert_eq!(user.run("export t").ok().lines().count(), 1153);
}
