//! Queries, against PostgreSQL's answers for a plaintext table and against literal ones.

use crate::user::{User, assert_close};

#[test]
fn buckets_equal_those_of_a_plaintext_table() {
    let user = User::new();
    user.sql(
        "CREATE TABLE plain AS
         SELECT timestamptz '2024-02-25 00:00Z' + n * interval '17 min' AS time, 'h' || n % 3 AS host,
                CASE WHEN n % 7 > 0 THEN round(sin(n)::numeric * 100, 2)::float8 END AS v
         FROM generate_series(0, 6000) n",
    );
    user.pipe(user.sql("TABLE plain"), "import t - --tag host").ok();
    let stats = "count(v), sum(v), avg(v), stddev(v), variance(v), min(v), max(v)";
    for (every, interval, zone) in [
        ("5h", "5 hours", "UTC"),
        ("1w", "1 week", "UTC"),
        ("1d", "1 day", "Europe/Berlin"),
        ("1mo", "1 month", "America/Lima"),
    ] {
        let answer = user.run(&format!(
            "query t --field v --stat count,sum,avg,stddev,variance,min,max --every {every} --timezone {zone} --by host \
             --where host=h0 --where host=h2 --from 2024-02-26T10:07 --to 2024-04-20 --format csv"
        ));
        let expected = user.sql(&format!(
            "SET timezone = '{zone}';
             SELECT replace(to_json(time_bucket('{interval}', time, '{zone}')) #>> '{{}}', '+00:00', 'Z'), host, {stats}
             FROM plain WHERE host <> 'h1' AND time >= '2024-02-26 10:07' AND time < '2024-04-20' GROUP BY 1, 2 ORDER BY 1, 2"
        ));
        assert!(
            answer.out.starts_with("time,host,v_count,v_sum,v_avg,v_stddev,v_variance,v_min,v_max\n"),
            "{}",
            answer.err
        );
        assert_close(&answer.out, &expected);
    }
}

fn small() -> User {
    let user = User::new();
    user.pipe("time,id,\"a,b\",c\n2024-01-01,10,1,\n2024-01-01,9,2,5\n2024-01-03,9,4,\n", "import t - --tag id").ok();
    user
}

#[test]
fn formats() {
    let (user, query) = (small(), "query t --field a,b c --stat sum --by id");
    assert_eq!(user.run(query).ok(), "id  a,b_sum  c_sum\n--  -------  -----\n9         6      5\n10        1\n");
    assert_eq!(user.run(&format!("{query} --format csv")).ok(), "id,\"a,b_sum\",c_sum\n9,6,5\n10,1,\n");
    assert_eq!(
        user.run("query t --stat count,max").ok(),
        "field  count  max\n-----  -----  ---\na,b        3    4\nc          1    5\n"
    );
    let json = "[\n  {\"id\":\"9\",\"a,b_sum\":6,\"c_sum\":5},\n  {\"id\":\"10\",\"a,b_sum\":1,\"c_sum\":null}\n]\n";
    assert_eq!(user.run(&format!("{query} --format json")).ok(), json);
    assert_eq!(user.run("query t --field c --stat count,sum --from now-1h --format csv").ok(), "c_count,c_sum\n0,\n");
}

#[test]
fn a_plot_has_a_title_and_axes() {
    let plot = small().run("query t --field a,b --stat sum --every 1d --plot").ok();
    let lines: Vec<_> = plot.lines().collect();
    assert!(lines[0] == "a,b_sum" && lines[1].starts_with("4.000 ┤") && lines[12].starts_with("3.000 ┤"), "{plot}");
    assert!(lines[14].contains("2024-01-01") && lines[14].contains("2024-01-03"), "{plot}");
}

#[test]
fn mistakes_are_named() {
    let user = small();
    user.run("query t --field d").says(2, &["no field \"d\"", "\"c\""]);
    user.run("query t --field c --by c").says(2, &["no tag \"c\""]);
    user.run("query t --field c --stat mode").says(2, &["mode"]);
    user.run("query t --field c --every 1x").says(2, &["1x"]);
    user.run("query t --field c --from 01/02/2024").says(2, &["--from"]);
    user.run("query t --field c --from 2024-02-01 --to 2024-01-01").says(2, &["--from is after --to"]);
    user.run("query nothing --field c").says(1, &["nothing"]);
}
