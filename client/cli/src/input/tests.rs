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
    let columns = converter.reading.plan.tags.iter().chain(&converter.reading.plan.fields);
    let mut lines =
        vec![columns.map(|column| format!("{}:{}", column.name, column.kind)).collect::<Vec<_>>().join(" ")];
    converter.convert_all(&source, &quiet, &mut Rejects::default(), |time, values| {
        lines.push(values.iter().fold(text::time(time), |line, value| format!("{line} {}", text::value(value))));
        Ok(())
    })?;
    let notes: Vec<_> = converter.reading.plan.notes.iter().cloned().chain(converter.notes()).collect();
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
    assert!(gives(&with_units, "", &ROWS).contains("left out line 2, which has no time: \"UTC,name,°C\""));
    gives(&with_units, "--data-line 3", &ROWS);
    stops("a,b\nc,d\n2024-01-01,1\n", "", &["--header-line"]);
    gives("a,b\nc,d\n2024-01-01,1\n", "--header-line 1 --data-line 3", &["b:float8", "2024-01-01T00:00:00Z 1"]);

    let joined = CLEAN.replace("1234.5\n", "1234.5\n\u{feff}time,città,temp\n");
    assert!(gives(joined, "", &ROWS).contains("1 repetition"));
}

#[test]
fn units_totals_and_footers_are_reported_and_a_row_that_lost_its_time_is_bad() {
    let between = |line: &str| CLEAN.replace("1234.5\n", &format!("1234.5\n{line}\n"));
    for last in ["Total,,1234.25", ",Total,1234.25", "Summe 2024,,1", "(2 rows)", "Exported on 2024-04-01", "# end"] {
        assert!(gives(format!("{CLEAN}{last}\n"), "", &ROWS).contains(&format!("line 4, which has no time: \"{last}")));
    }
    for middle in ["Subtotal,,1234.5", ",Total,1234.5", "Max,,1234.5", "# restarted at 10:05", "Sensor 2"] {
        assert!(gives(between(middle), "", &ROWS).contains("left out line 3"));
    }
    for units in [",,°C", "yyyy-mm-dd,,[K]", "Time,,kWh", "ts,,deg C\n,,Avg"] {
        assert!(gives(CLEAN.replacen('\n', &format!("\n{units}\n"), 1), "", &ROWS).contains("left out line 2"));
    }
    for middle in [
        ",Ulm,3",
        ",Max,3",
        ",Grand Rapids,3",
        ",Total Station 4,3",
        "#42,Ulm,3",
        "soon,Ulm,3",
        "2024-13-45 10:00:00,Ulm,3",
        "Mar 45 2024,Ulm,3",
    ] {
        stops(between(middle), "", &["line 3", "--skip-bad-rows"]);
    }
    for last in [",,3", "#REF!,,3", "2024-03-1", "2024-03-32 10:00:00,Ulm,3"] {
        stops(format!("{CLEAN}{last}\n"), "", &["line 4"]);
    }
    stops(format!("{CLEAN}{}", "soon,Ulm,3\n".repeat(150)), "", &["line 104"]);
}

#[test]
fn a_loggers_header_has_four_lines() {
    let file = "\"TOA5\",\"Pond\",\"CR6\",\"7\",\"CR6.Std.9\",\"CPU:pond.CR6\",\"52\",\"Daily\"\n\"TIMESTAMP\",\"RECORD\",\"Lvl\"\n\
                \"TS\",\"RN\",\"feet\"\n\"\",\"\",\"Smp\"\n\"2024-01-01 00:00:00\",0,\"NAN\"\n\"2024-01-02 00:00:00\",1,2.5\n";
    let rows = ["RECORD:float8 Lvl:float8", "2024-01-01T00:00:00Z 0 NULL", "2024-01-02T00:00:00Z 1 2.5"];
    for file in [file.into(), file.replace('"', ""), file.replace(',', "\t"), file.split_once('\n').unwrap().1.into()] {
        gives(file, "", &rows);
    }
}

#[test]
fn tables_of_one_file_are_matched_by_their_names() {
    let file = "time,a\n2024-01-01,1\n\nOutside\nb,time,a\nmm,,\n2,2024-01-02,3\n\ntime,a\n2024-01-03,4\n";
    let rows =
        ["a:float8 b:float8", "2024-01-01T00:00:00Z 1 NULL", "2024-01-02T00:00:00Z 3 2", "2024-01-03T00:00:00Z 4 NULL"];
    assert!(gives(file, "", &rows).contains("2 tables"));

    let wider = "# time,a\n2024-01-01,1\n# time,b,a\n2024-01-02,2,3\n2024-01-03,,4\n";
    for file in [wider, &wider.replace("# ", "")] {
        gives(file, "", &rows);
    }
    stops(
        "day,a\n2024-01-01,1\n2024-01-02,1\ntime,b,a\n2024-01-03,2,3\n2024-01-04,2,4\n",
        "",
        &["line 2", "above the header"],
    );
}

#[test]
fn short_rows_end_in_null_unless_the_file_may_be_cut_off() {
    let file = "time,a,b\n2024-01-01,1\n2024-01-02,2,3\n2024-01-03,";
    let rows = [
        "a:float8 b:float8",
        "2024-01-01T00:00:00Z 1 NULL",
        "2024-01-02T00:00:00Z 2 3",
        "2024-01-03T00:00:00Z NULL NULL",
    ];
    assert!(gives(file, "", &rows).contains("2 short rows as NULL, first \"2024-01-01,1\" on line 2"));
    stops(file.replace(",1\n", ",1,\n"), "", &["line 4", "2 cells"]);
    stops("time a b\n2024-01-01 1 2\n2024-01-02 3\n2024-01-03 4 5\n", "", &["line 3", "2 cells"]);
}

#[test]
fn text_among_numbers_is_kept_beside_them() {
    let split = |cells: &[&str], flags, kind: &str, expected: &[&str]| {
        values(column(',', cells), flags, &format!("{kind} v_text:text"), expected)
    };
    let notes = split(
        &["5.5", "Low", "NA", ">22", "HDMI 1", "6"],
        "",
        "float8",
        &["5.5 NULL", "NULL \"Low\"", "NULL NULL", "NULL \">22\"", "NULL \"HDMI 1\"", "6 NULL"],
    );
    assert!(notes.contains("kept 3 cells of text in the field \"v_text\", first \"Low\" on line 3"), "{notes}");
    split(&["on", "off", "unknown", "7"], "", "float8", &["NULL \"on\"", "NULL \"off\"", "NULL \"unknown\"", "7 NULL"]);
    split(&["true", "unavailable", "off"], "", "boolean", &["true NULL", "NULL \"unavailable\"", "false NULL"]);
    split(&["1", "ca. 2"], "--keep-text v", "float8", &["1 NULL", "NULL \"ca. 2\""]);
    stops(column(',', &["1", "ca. 2"]), "", &["--keep-text v"]);
    stops(column(',', &["1", "Low"]), "--type v=float8", &["\"Low\" is not a number"]);
    stops(column(';', &["1.5", "Low", "2,5"]), "--decimal point", &["line 4", "decimal point"]);
    let taken = [
        "v:float8 v_text_2:text v_text:text",
        "2024-01-01T00:00:00Z 1 NULL \"a\"",
        "2024-01-01T00:00:00Z NULL \"Low\" \"b\"",
    ];
    gives("time,v,v_text\n2024-01-01,1,a\n2024-01-01,Low,b\n", "", &taken);
}

#[test]
fn line_protocol_states_its_tags_and_kinds() {
    let file =
        "# DDL\nCREATE DATABASE home\n# DML\nair,at=a\\ b t=1,n=2i,s=\"7\" 1704067200000000000\nair ok=t,t=1e17 5\n";
    let rows = [
        "at:text t:float8 n:bigint s:text ok:boolean",
        "2024-01-01T00:00:00Z \"a b\" 1 2 \"7\" NULL",
        "1970-01-01T00:00:00Z NULL 1e+17 NULL NULL true",
    ];
    for file in
        [file.into(), file.replace('\n', "\r\n"), file.replace('\n', "\r"), format!("\u{feff}{}", file.trim_end())]
    {
        assert!(gives(file, "", &rows).contains("measurement \"air\""));
    }
    let two = ["measurement:text v:float8", "2024-01-01T00:00:00Z \"a\" 1", "2024-01-01T00:00:00Z \"b\" 2.5"];
    gives("a v=1i 1704067200\nb v=2.5 1704067200\n", "", &two);
    gives(
        "a,measurement=x time=1 1704067200\n",
        "",
        &["measurement_2:text time_2:float8", "2024-01-01T00:00:00Z \"x\" 1"],
    );
    stops("a,s=x v=1 1704067200\nb s=1.5 1704067200\n", "", &["a tag in some rows", "--tag s"]);
    stops("a v=1 1704067200000000000\n".repeat(2) + "a v=1 17040672", "", &["line 3", "far from the other times"]);
    stops("a v=1 1704067200\na v=1\n", "", &["line 2", "missing"]);
    stops("a v=1 1704067200\na v=1,v=2 1704067200\na v= 1\n", "", &["line 2", "twice", "line 3"]);
}

#[test]
fn influxdbs_csv_has_a_column_for_each_field() {
    let table = |kind: &str, field: &str, value: &str| {
        format!(
            "#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,{kind},string,string,string\n\
             #group,false,false,true,false,false,true,true,true\n#default,mean,,,,,,,roof\n\
             ,result,table,_start,_time,_value,_field,_measurement,at\n\
             ,,0,2023-01-01T00:00:00Z,2024-01-01T00:00:00Z,{value},{field},air,\n\n"
        )
    };
    let file = table("double", "t", "1.25") + &table("long", "n", "2") + &table("string", "s", "3");
    let rows = [
        "at:text t:float8 n:bigint s:text",
        "2024-01-01T00:00:00Z \"roof\" 1.25 NULL NULL",
        "2024-01-01T00:00:00Z \"roof\" NULL 2 NULL",
        "2024-01-01T00:00:00Z \"roof\" NULL NULL \"3\"",
    ];
    let by_excel =
        file.replace(',', ";").replace("1.25", "1,25").replace("true", "TRUE").replace("\n\n", "\r\n;;;;;;;;\r\n");
    let mirrored: String = file.lines().map(|line| Vec::from_iter(line.rsplit(',')).join(",") + "\n").collect();
    for file in [&file, &by_excel, &mirrored] {
        gives(file, "", &rows);
    }
    let one = ["at:text t:float8", "2024-01-01T00:00:00Z \"a\" 1.5"];
    gives(",result,table,_time,_value,_field,at\n,_result,0,2024-01-01T00:00:00Z,1.5,t,a\n", "", &one);
    gives("#group,false,false,false,false,true\n,result,table,_time,t,at\n,,0,2024-01-01T00:00:00Z,1.5,a\n", "", &one);
    gives("#datatype measurement,tag,double,dateTime:RFC3339\nm,at,t,when\nair,a,1.5,2024-01-01T00:00:00Z\n", "", &one);
    stops(format!("#timezone -0500\n{file}"), "", &["line 1", "--timezone"]);
    stops(format!("{file}#datatype,string,string\n,error,reference\n,out of memory,\n"), "", &["line 21"]);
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
        ("id;eventTime", "1500000000;1710428966000", ""),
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
    let pairs = ["00:30", "01:00", "01:00", "01:30", "01:30"].map(|clock| format!("2024-11-03 {clock}"));
    let passes = ["2024-11-03T04:30:00Z", earlier, later, "2024-11-03T05:30:00Z", "2024-11-03T06:30:00Z"];
    times("time", &pairs.each_ref().map(String::as_str), zone, &passes);
    let registers: Vec<_> =
        pairs.iter().flat_map(|time| ["in", "out"].map(|register| format!("{time};{register}"))).collect();
    let both: Vec<_> = passes.iter().flat_map(|time| [*time; 2]).collect();
    times("time;register", &registers.iter().map(String::as_str).collect::<Vec<_>>(), zone, &both);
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
}

#[test]
fn json_arrays() {
    let objects = serde_json::json!([{"ts": 1704067200, "v": " 1.5"}, {"ts": 1704067201, "v": "2 "}]);
    let rows = ["v:float8", "2024-01-01T00:00:00Z 1.5", "2024-01-01T00:00:01Z 2"];
    for file in [
        format!("{objects}"),
        format!("```json\n// a, b\n{objects:#}\n```\n"),
        format!("{objects:#}"),
        format!("{:#}\n{:#}", objects[0], objects[1]),
    ] {
        gives(file, "", &rows);
    }
    gives("[]", "", &[]);
    stops(objects.to_string().trim_end_matches(']'), "", &["ends within its array"]);
    stops(objects.to_string().replace("2 ", "2x"), "", &["line 1, object 2"]);
    stops("[[1704067200, 1]]", "", &["not a JSON object"]);
    stops(format!("{:#}", serde_json::json!({"data": objects})), "", &["jq .KEY"]);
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
    let others = [
        "[{\"time\":1704067200,\"é\":\"\\\"\"},\n{\"time\":1704067201}]",
        "m,é=a\\ b s=\"x\",n=2i 1704067200\nm n=3i 1704067201\n",
        "#datatype,dateTime,long,string\n#default,,1,é\n,_time,_value,_field\n,2024-01-01,,\n",
        "time,a\n,é\n2024-01-01,Low\n2024-01-02,1\nb,time\n2,2024-01-03\nTotal\n",
    ];
    for round in 0..4500 {
        let mut file = [&[CLEAN, json][..], &others].concat()[round % 6].as_bytes().to_vec();
        for _ in 0..random.random_range(1..4) {
            let (at, pieces) = (random.random_range(0..file.len()), b"\"\r\n,;:.-+ e9\0\xc3\xff");
            let end = (at + random.random_range(0..3)).min(file.len());
            file.splice(at..end, [pieces[random.random_range(0..pieces.len())]]);
        }
        *if read(file, "--timezone Europe/Rome").is_ok() { &mut read_some } else { &mut refused_some } = true;
    }
    assert!(read_some && refused_some);
}
