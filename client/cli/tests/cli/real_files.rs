//! Files published by others, in the folder that `TIMECRYPT_REAL_DATA` names. Its README has a table
//! with each file's name, rows, one column, and that column's count, sum, minimum and maximum.

use std::path::PathBuf;

use crate::user::{Run, User, assert_close};

/// How the plaintext copy of a file is made, with no help from the importer.
struct Reference {
    file: &'static str,
    flags: &'static str,
    separator: char,
    /// SQL for the time and the value, from the array `c` of a line's cells.
    time: &'static str,
    value: &'static str,
}

const fn simple(file: &'static str) -> Reference {
    Reference { file, flags: "", separator: ',', time: "c[1]", value: "c[2]" }
}

const FILES: [Reference; 6] = [
    Reference {
        flags: "--tag origin",
        time: "c[15]",
        value: "nullif(c[6], 'NA')",
        ..simple("nycflights13_weather.csv")
    },
    simple("nab_ec2_cpu.csv"),
    simple("nab_ec2_latency.csv"),
    simple("heartpy_ppg.csv"),
    Reference {
        separator: ';',
        time: "to_timestamp(c[1] || ' ' || c[2], 'DD/MM/YYYY HH24:MI:SS')",
        value: "nullif(c[5], '?')",
        ..simple("uci_household_power.txt")
    },
    Reference {
        flags: "--timezone Europe/Berlin",
        separator: ';',
        time: "to_timestamp(c[1], 'DD.MM.YYYY HH24:MI')::timestamp AT TIME ZONE 'Europe/Berlin'",
        value: "translate(nullif(c[4], '-'), ',.', '.')",
        ..simple("smard_de_load_forecast.csv")
    },
];

#[test]
#[ignore = "needs the published files in TIMECRYPT_REAL_DATA"]
fn real_files_give_their_known_statistics_needs_data() {
    let folder = PathBuf::from(timecrypt_testkit::variable("TIMECRYPT_REAL_DATA"));
    let (user, readme) = (User::new(), std::fs::read_to_string(folder.join("README.md")).unwrap());
    for (number, Reference { file, flags, separator, time, value }) in FILES.into_iter().enumerate() {
        let text = std::fs::read_to_string(folder.join(file)).unwrap();
        let known = readme.lines().find(|line| line.starts_with(&format!("| {file} |"))).unwrap().replace(',', "");
        let [_, _, rows, column, count, sum, min, max, ..] = known.split('|').map(str::trim).collect::<Vec<_>>()[..]
        else {
            panic!("{known}");
        };
        let mut header = text.lines().next().unwrap().split(separator);
        let field = header.find(|name| name.starts_with(column.trim_end_matches(" …"))).unwrap();

        let (table, copy) = (format!("t{number}"), user.file(file, &text));
        user.run(&format!("import {table} {copy} {flags}")).ok();
        let query = |flags: &str| {
            Run::new(user.command(&format!("query {table} --format csv {flags}")).args(["--field", field]), "").ok()
        };
        assert_close(&query("--stat count,sum,min,max"), &format!("known\n{count},{sum},{min},{max}"));

        let body = text.split_once('\n').unwrap().1.replace('\r', "");
        user.sql(&format!(
            "CREATE TABLE plain_{table} AS SELECT ({time})::timestamptz AS time, ({value})::float8 AS v
             FROM string_to_table($file${}$file$, E'\\n') line, string_to_array(line, '{separator}') c",
            body.trim_end()
        ));
        let (flags, stats) =
            ("--stat count,sum,avg,stddev,min,max", "count(v), sum(v), avg(v), stddev(v), min(v), max(v)");
        assert_close(&query(flags), &user.sql(&format!("SELECT {stats} FROM plain_{table}")));
        let hour = r#"to_char(date_trunc('hour', time), 'YYYY-MM-DD"T"HH24:MI:SS"Z"')"#;
        let hourly = user.sql(&format!("SELECT {hour}, {stats} FROM plain_{table} GROUP BY 1 ORDER BY 1"));
        assert_close(&query(&format!("{flags} --every 1h")), &hourly);

        let export = user.run(&format!("export {table}")).ok();
        assert_eq!((export.lines().count() - 1).to_string(), rows, "{file}");
        user.pipe(export, &format!("import {table} -")).says(0, &["imported 0 rows"]);
    }
}
