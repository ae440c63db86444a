//! Small files of each kind that people bring, with the rows that they must give.

use std::io::Write;

use clap::Parser;
use indicatif::ProgressBar;

use super::format::rows::{MAX_COLUMNS, MAX_ROW};
use super::format::source::Source;
use super::infer::plan::Stored;
use super::options::ReadOptions;
use super::rejects::Rejects;
use super::{Converter, Survey};
use crate::error::Result;
use crate::output::text;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: ReadOptions,
}

/// The columns with their kinds, then each row, then the notes.
fn read(file: impl AsRef<[u8]>, flags: &str) -> Result<(Vec<String>, String)> {
    let options = Flags::parse_from(["import"].into_iter().chain(flags.split_whitespace())).options;
    let (source, stored, quiet) = (Source::Memory(file.as_ref().into()), Stored::default(), ProgressBar::hidden());
    let Some(survey) = Survey::run(&source, &options, &stored, &quiet)? else { return Ok(Default::default()) };
    let mut converter = Converter::new(&survey, survey.plan(&options, &stored, false)?, Some(&source), &options)?;
    let columns = converter.plan.tags.iter().chain(&converter.plan.fields);
    let mut lines =
        vec![columns.map(|column| format!("{}:{}", column.name, column.kind)).collect::<Vec<_>>().join(" ")];
    converter.convert_all(&source, &quiet, &mut Rejects::default(), |time, values| {
        lines.push(values.iter().fold(text::time(time), |line, value| format!("{line} {}", text::value(value))));
        Ok(())
    })?;
    let notes: Vec<_> = survey.notes.iter().chain(&converter.plan.notes).cloned().chain(converter.notes()).collect();
    Ok((lines, notes.join("\n")))
}

#[track_caller]
fn gives(file: impl AsRef<[u8]>, flags: &str, expected: &[&str]) -> String {
    let shown = String::from_utf8_lossy(file.as_ref()).into_owned();
    let (lines, notes) = read(file, flags).unwrap_or_else(|error| panic!("{shown}\n{error}"));
    assert_eq!(lines, expected, "{shown}");
    notes
}

#[track_caller]
fn stops(file: impl AsRef<[u8]>, flags: &str, mentions: &[&str]) {
    let error = read(file, flags).expect_err("the file was read").to_string();
    assert!(mentions.iter().all(|mention| error.contains(mention)), "{error}");
}

/// A file with these cells in a column `v`.
fn column(separator: char, cells: &[&str]) -> String {
    cells.iter().fold(format!("time{separator}v\n"), |file, cell| format!("{file}2024-01-01{separator}{cell}\n"))
}

#[track_caller]
fn values(file: String, flags: &str, kind: &str, expected: &[&str]) -> String {
    let rows = expected.iter().map(|value| format!("2024-01-01T00:00:00Z {value}"));
    let lines: Vec<_> = [format!("v:{kind}")].into_iter().chain(rows).collect();
    gives(file, flags, &lines.iter().map(String::as_str).collect::<Vec<_>>())
}

const CLEAN: &str = "time,città,temp\n2024-03-14 10:00:00,Forlì,1234.5\n2024-03-15 22:30:00,Pisa,-0.25\n";
const ROWS: [&str; 3] =
    ["città:text temp:float8", "2024-03-14T10:00:00Z \"Forlì\" 1234.5", "2024-03-15T22:30:00Z \"Pisa\" -0.25"];

#[test]
fn separators_quotes_and_line_ends() {
    for file in [
        CLEAN.into(),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " | "),
        CLEAN.replace(',', ", "),
        CLEAN.replace(" ", "T").replace(',', "   "),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', ",\n"),
        CLEAN.replace('\n', ",\n").replacen(",\n", "\n", 1),
        CLEAN.replace('\n', "\n\n ,,\n  \n"),
        CLEAN.trim_end().into(),
        CLEAN.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\", \""))).collect(),
        format!("sep=~\n{}", CLEAN.replace(',', "~")),
        format!("# {CLEAN}"),
    ] {
        gives(file, "", &ROWS);
    }
}

#[test]
fn encodings_and_gzip() {
    let utf16 =
        |mark: &str, bytes: fn(u16) -> [u8; 2]| format!("{mark}{CLEAN}").encode_utf16().flat_map(bytes).collect();
    let mut gzip = Vec::new();
    for member in [&CLEAN[..30], &CLEAN[30..]] {
        flate2::write::GzEncoder::new(&mut gzip, Default::default()).write_all(member.as_bytes()).unwrap();
    }
    stops(&gzip[..gzip.len() - 12], "", &["cannot read the input"]);
    for file in [
        format!("\u{feff}{CLEAN}").into_bytes(),
        utf16("\u{feff}", u16::to_le_bytes),
        utf16("\u{feff}", u16::to_be_bytes),
        gzip,
    ] {
        gives(file, "", &ROWS);
    }
    for (file, name) in
        [(utf16("", u16::to_le_bytes), "utf-16le"), (encoding_rs::WINDOWS_1252.encode(CLEAN).0.into(), "windows-1252")]
    {
        stops(&file, "", &["--encoding", name]);
        gives(&file, &format!("--encoding {name}"), &ROWS);
    }
    let russian = encoding_rs::WINDOWS_1251.encode("time,v\n2024-01-01,Москва\n").0;
    stops(&russian, "", &["--encoding"]);
    gives(&russian, "--encoding windows-1251", &["v:text", "2024-01-01T00:00:00Z \"Москва\""]);
    stops(&russian, "--encoding utf-8", &["line 2", "not valid"]);
    stops(b"PK\x03\x04...", "", &["spreadsheet"]);
}

#[test]
fn one_late_byte_of_another_encoding_is_found() {
    let file = [column(',', &["plain"; 30_000]).as_bytes(), b"2024-01-02,25 \xb0C\n"].concat();
    stops(&file, "", &["line 30002", "--encoding"]);
    assert_eq!(read(file, "--encoding windows-1252").unwrap().0.last().unwrap(), "2024-01-02T00:00:00Z \"25 °C\"");
}

#[test]
fn lines_around_the_header() {
    for above in
        ["Weather report\n\n", "Report,,\n,,\n", "Station,7\nExported,2024-04-01\n\n", ",Place,Air\n", "He said \"hi\n"]
    {
        assert!(gives(format!("{above}{CLEAN}"), "", &ROWS).contains("above it"));
    }
    let two_columns = "Station,Pisa\nExported,2024-04-01\nDate,v\n2024-01-01,1\n";
    gives(two_columns, "", &["v:float8", "2024-01-01T00:00:00Z 1"]);

    let with_units = CLEAN.replacen('\n', "\nUTC,name,°C\n", 1);
    stops(&with_units, "", &["line 2", "--data-line 3"]);
    gives(&with_units, "--data-line 3", &ROWS);
    stops("a,b\nc,d\n2024-01-01,1\n", "", &["--header-line"]);
    gives("a,b\nc,d\n2024-01-01,1\n", "--header-line 1 --data-line 3", &["b:float8", "2024-01-01T00:00:00Z 1"]);

    let joined = CLEAN.replace("1234.5\n", "1234.5\n\u{feff}time,città,temp\n");
    assert!(gives(joined, "", &ROWS).contains("1 repetition"));
    stops(format!("{CLEAN}Total,,1234.25\n"), "", &["line 4", "\"Total\" is not a time"]);
}

#[test]
fn missing_and_short_headers() {
    let rows = CLEAN.split_once('\n').unwrap().1;
    stops(rows, "", &["--columns"]);
    gives(rows, "--columns time,città,temp", &ROWS);
    gives(format!("città,temp\n{rows}"), "", &ROWS);
    gives("time,v\n1,2024-01-01,5\n", "--skip column1", &["v:float8", "2024-01-01T00:00:00Z 5"]);
    stops(format!("time,città\n{rows}"), "", &["2 names", "3 cells", "--columns time,città,column3"]);
    stops(format!("day,città\n{rows}"), "", &["--columns day,città,column3"]);
    gives("time,v\na,2024-01-01,5\n", "", &["column1:text v:float8", "2024-01-01T00:00:00Z \"a\" 5"]);
    gives("host,time\na,2024-01-01,5\n", "", &["host:text column3:float8", "2024-01-01T00:00:00Z \"a\" 5"]);
    stops("time,v\n2024-01-01,12,5\n", "", &["12,5 is one number"]);
    stops("", "", &["empty"]);
    gives("time,v\n", "", &[]);
}

#[test]
fn names_and_flags() {
    let file = "Time,v,v,,温度 [°C],id\n2024-01-01,1,2,3,4,007\n";
    let notes = gives(
        file,
        "--tag ID --skip column4 --rename v_2=w --type w=bigint",
        &["id:text v:float8 w:bigint 温度 [°C]:float8", "2024-01-01T00:00:00Z \"007\" 1 2 4"],
    );
    assert!(notes.contains("\"v_2\""));
    stops(file, "--tag host", &["--tag", "no column \"host\"", "\"温度 [°C]\""]);
    stops(file, "--rename v_2=v", &["two columns"]);
    stops(file, "--type v=money", &["not a kind"]);
    stops(file, "--tag time --time time", &["holds the time"]);
}

#[test]
fn decimal_marks() {
    values(column(';', &["1.234", "7.000,5", "-2,5e2"]), "", "float8", &["1234", "7000.5", "-250"]);
    values(column(',', &["\"1,234\"", "0.5"]), "", "float8", &["1234", "0.5"]);
    values(column('\t', &["1\u{a0}234,5"]), "", "float8", &["1234.5"]);
    values(column(',', &["1.234"]), "", "float8", &["1.234"]);
    stops(column(';', &["1.234", "987"]), "", &["\"1.234\" on line 2", "--decimal"]);
    stops(column(',', &["1.234", "\"1,234\""]), "", &["--decimal"]);
    values(column(';', &["1.234", "987"]), "--decimal comma", "float8", &["1234", "987"]);
    stops(column('\t', &["1.001", "1.002", "1,03", "1.004", "1.005", "1.006"]), "", &["line 2", "--decimal"]);
    stops(column(';', &["1.5", "2,5"]), "", &["both decimal marks", "line 3"]);
    gives("time;a;b\n2024-01-01;1.234;0,5\n", "", &["a:float8 b:float8", "2024-01-01T00:00:00Z 1234 0.5"]);
}

#[test]
fn missing_values_and_bad_cells() {
    let cells = ["1", "", "NA", "?", "-", "Null", "\"\"", "#N/A"];
    values(column(',', &cells), "", "float8", &["1", "NULL", "NULL", "NULL", "NULL", "NULL", "NULL", "NULL"]);
    values(column(',', &["1", "-9999"]), "--null -9999", "float8", &["1", "NULL"]);
    let notes = values(column(',', &["ZA", "NA", "", "\"\""]), "", "text", &["\"ZA\"", "\"NA\"", "NULL", "\"\""]);
    assert!(notes.contains("--null NA"));
    values("\"time\",\"v\"\n\"2024-01-01\",\"a\"\n\"2024-01-01\",\"\"\n".into(), "", "text", &["\"a\"", "NULL"]);
    values(column(',', &["nan", "-inf"]), "", "float8", &["NaN", "-Infinity"]);

    let dirty = column(',', &["1", "ca. 2", "3", "(4)"]);
    stops(
        &dirty,
        "",
        &["line 3, column \"v\": \"ca. 2\" is not a number", "line 5", "--type v=text", "--skip-bad-rows"],
    );
    values(dirty, "--type v=text", "text", &["\"1\"", "\"ca. 2\"", "\"3\"", "\"(4)\""]);
    stops(format!("{CLEAN}2024-03-16 00:00:00,Pi"), "", &["line 4", "2 cells"]);
    stops(format!("{CLEAN}2024-03-16 00:00:00,\"Pisa,1\n"), "", &["line 4", "column 2", "never closed"]);
}

#[test]
fn no_digit_is_lost() {
    values(column(',', &["1", "9007199254740993"]), "", "bigint", &["1", "9007199254740993"]);
    values(column(';', &["1.000,1234567890123456789"]), "", "numeric", &["1000.1234567890123456789"]);
    values(column(',', &["0.1234567890123456789"]), "--type v=float8", "float8", &["0.12345678901234568"]);
    stops(column(',', &["12.5"]), "--type v=integer", &["line 2", "does not fit"]);
    stops(column(',', &["40000"]), "--type v=smallint", &["does not fit"]);
    stops(column(',', &["1e999"]), "--type v=float8", &["does not fit"]);
}

#[track_caller]
fn times(header: &str, cells: &[&str], flags: &str, expected: &[&str]) {
    let file = cells.iter().fold(format!("{header};v\n"), |file, cell| format!("{file}{cell};1\n"));
    let (lines, _) = read(&file, flags).unwrap_or_else(|error| panic!("{file}\n{error}"));
    assert_eq!(lines[1..].iter().filter_map(|line| line.split(' ').next()).collect::<Vec<_>>(), expected, "{file}");
}

#[test]
fn forms_of_time() {
    for (header, cell, flags) in [
        ("when", "14 Mar 2024 3:09:26 PM", ""),
        ("when", "3/14/24 15:09:26", ""),
        ("Date;Time", "14.03.2024;15:09:26", ""),
        ("clock;day", "4:09:26 pm;2024-03-14", "--timezone Europe/Rome"),
        ("y;m;d;h;mi;s", "2024;3;14;15;9;26", "--time y,m,d,h,mi,s"),
        ("bytes;created_at", "1500000000;1710428966", ""),
        ("ts", "1710428966000", ""),
        ("ts", "1710428966000000", "--timezone Asia/Tokyo"),
        ("ts", "1710428966000000000", ""),
        ("ts", "20240314150926", ""),
        ("ts", "45365,63155092593", "--time-unit excel"),
        ("when", "2024.074/15h09m26", "--time-format %Y.%j/%Hh%Mm%S"),
    ] {
        times(header, &[cell], flags, &["2024-03-14T15:09:26Z"]);
    }
    stops("time,v\n45365.5,1\n", "", &["--time-unit excel"]);
    stops("time,v\n2024031415,1\n", "", &["--time-format %Y%m%d%H"]);
    stops("time,v\n1710428966,1\n1710428967,1\n1710428968000,1\n", "", &["line 4", "Unix seconds"]);
    stops("date,time,v\n2024-03-14,10:00,1\n2024-03-14,,1\n", "", &["line 3", "missing"]);
    stops("date,hour,v\n2024-03-14,7,1\n", "", &["--time 'date,hour'"]);
    times("date;hour", &["2024-03-14;7"], "--time date,hour", &["2024-03-14T07:00:00Z"]);
    stops("date,slept,v\n2024-03-14,07:30,1\n", "", &["--time 'date,slept'", "--time 'date'"]);
    stops("a,b\n1,2\n", "", &["--time"]);
}

#[test]
fn the_whole_file_settles_day_and_month() {
    let early = "date,v\n".to_owned() + &"01/02/2024,1\n".repeat(5000);
    assert_eq!(read(format!("{early}13/02/2024,1\n"), "").unwrap().0[1], "2024-02-01T00:00:00Z 1");
    assert_eq!(read(format!("{early}02/13/2024,1\n"), "").unwrap().0[1], "2024-01-02T00:00:00Z 1");
    assert_eq!(read(&early, "--date-order mdy").unwrap().0[1], "2024-01-02T00:00:00Z 1");
    stops(&early, "", &["\"01/02/2024\" on line 2", "--date-order dmy or --date-order mdy"]);
    stops(format!("{early}13/02/2024,1\n02/13/2024,1\n"), "", &["line 5002", "line 5003"]);
    stops("date,v\n24-03-01,1\n", "", &["--date-order dmy or --date-order ymd"]);
    times("date", &["05/05/2024"], "", &["2024-05-05T00:00:00Z"]);
}

#[test]
fn local_time_through_both_clock_changes() {
    let zone = "--timezone America/New_York";
    times("time", &["2024-03-10 01:30", "2024-03-10 03:00"], zone, &["2024-03-10T06:30:00Z", "2024-03-10T07:00:00Z"]);
    stops("time,v\n2024-03-10 02:30,1\n", zone, &["line 2", "does not exist", "--timezone=-05"]);

    let (earlier, later) = ("2024-11-03T05:00:00Z", "2024-11-03T06:00:00Z");
    let rows = ["a;2024-11-03 01:00", "b;2024-11-03 01:00", "b;2024-11-03 01:00", "a;2024-11-03 01:00"];
    times("host;time", &rows, &format!("{zone} --tag host"), &[earlier, earlier, later, later]);
    stops("time,v\n2024-11-03 01:00,1\n", zone, &["twice", "--repeated-hour"]);
    times("time", &["2024-11-03 01:00"], &format!("{zone} --repeated-hour later"), &[later]);
}

#[test]
fn json_lines() {
    let file = r#"{"ts": 1704067200, "v": 1.234, "ok": true, "s": ""}
        {"s": "NA", "more": {"a": [1]}, "ts": "1704067201", "v": "2.5", "ok": null}
        {"ts": 1704067202, "more": "=x", "s": "'=x"}"#;
    let expected = [
        "v:float8 ok:boolean s:text more:jsonb",
        "2024-01-01T00:00:00Z 1.234 true \"\" NULL",
        r#"2024-01-01T00:00:01Z 2.5 NULL "NA" "{"a": [1]}""#,
        r#"2024-01-01T00:00:02Z NULL NULL "'=x" ""=x"""#,
    ];
    gives(file, "", &expected);
    stops(format!("{file}\n{{\"ts\": 17"), "", &["line 4", "not a JSON object"]);
    let python = r#"{"ts": 1704067200, "s": "\" NaN", "v": -Infinity}"#;
    gives(python, "", &["s:text v:float8", r#"2024-01-01T00:00:00Z "" NaN" -Infinity"#]);
    stops("[\n  {\"ts\": 1}\n]", "", &["jq -c"]);
}

#[test]
fn limits_are_refused_by_name() {
    let wide = |columns: usize| {
        format!(
            "time{}\n2024-01-01{}\n",
            (0..columns).map(|n| format!(",c{n}")).collect::<String>(),
            ",1".repeat(columns)
        )
    };
    assert_eq!(read(wide(400), "").unwrap().0.len(), 2);
    stops(wide(401), "", &["401 fields", "limit is 400"]);
    stops(wide(MAX_COLUMNS), "", &["line 1", "limit of 16384"]);
    stops(column(',', &[&"x".repeat(MAX_ROW)]), "", &["line 2", "16 MiB"]);
    let ids: String = (0..=timecrypt::limits::STREAMS).map(|id| format!("2024-01-01,{id}\n")).collect();
    stops(format!("time,id\n{ids}"), "--tag id", &["line 1000002", "\"id\"", "1,000,000 streams"]);
}

#[test]
fn no_damage_to_a_file_causes_a_panic() {
    use rand::{Rng, SeedableRng, rngs::StdRng};
    let mut random = StdRng::seed_from_u64(6);
    let json = "{\"time\":\"1 März 2024 3:04 p.m.\",\"é\":[\"\\n\"],\"v\":-1.5e3}\n{\"time\":1704067200}";
    let (mut read_some, mut refused_some) = (false, false);
    for round in 0..1500 {
        let mut file = [CLEAN, json][round % 2].as_bytes().to_vec();
        for _ in 0..random.random_range(1..4) {
            let (at, pieces) = (random.random_range(0..file.len()), b"\"\r\n,;:.-+ e9\0\xc3\xff");
            let end = (at + random.random_range(0..3)).min(file.len());
            file.splice(at..end, [pieces[random.random_range(0..pieces.len())]]);
        }
        *if read(file, "--timezone Europe/Rome").is_ok() { &mut read_some } else { &mut refused_some } = true;
    }
    assert!(read_some && refused_some);
}
