//! What an import does to a table. The forms of files are tested beside the reader.

use crate::user::User;

const FIRST: &str = "time,host,n\n2024-01-01 00:00,a,1\n2024-01-01 00:00,a,1\n2024-01-02 00:00,b,4\n";
const TOTAL: &str = "query t --field n --stat count,sum --format csv";

fn with_first() -> User {
    let user = User::new();
    user.pipe(FIRST, "import t - --tag host").ok();
    user
}

#[test]
fn says_what_it_inferred_on_standard_error() {
    let user = User::new();
    let file = user.file("in.csv", "Bericht\n\nDatum;Ort;Wert\n13.01.2024 10:00;Ulm;1.234,5\n13.01.2024 11:00;Ulm;-\n");
    let run = user.run(&format!("import t {file} --tag Ort --timezone Europe/Berlin"));
    run.says(0, &["semicolon", "dmy", "Europe/Berlin", "decimal comma", "1 missing", "window 1d", "2 rows"]);
    assert_eq!(run.out, "");
    assert_eq!(
        user.run("export t").ok(),
        "Datum,Ort,Wert\n2024-01-13T09:00:00.000000Z,Ulm,1234.5\n2024-01-13T10:00:00.000000Z,Ulm,\n"
    );
}

#[test]
fn a_repeated_or_grown_file_adds_only_what_is_new() {
    let user = with_first();
    user.pipe(FIRST, "import t -").says(0, &["imported 0 rows", "3 were already stored"]);
    user.pipe(format!("{FIRST}2023-12-31 00:00,a,10\n"), "import t -").says(0, &["imported 1 row"]);
    assert_eq!(user.run(TOTAL).ok(), "n_count,n_sum\n4,16\n");
}

#[test]
fn a_corrected_file_needs_a_choice() {
    let (user, corrected) = (with_first(), FIRST.replace("b,4", "b,40") + "2024-01-03 00:00,c,100\n");
    user.pipe(&corrected, "import t -")
        .says(1, &["2024-01-02T00:00:00Z", "--append", "--replace", "Nothing was imported"]);
    assert_eq!(user.run(TOTAL).ok(), "n_count,n_sum\n3,6\n");
    user.pipe(&corrected, "import t - --append").ok();
    assert_eq!(user.run(TOTAL).ok(), "n_count,n_sum\n5,146\n");
    user.pipe(&corrected, "import t - --replace").ok();
    assert_eq!(user.run(TOTAL).ok(), "n_count,n_sum\n4,142\n");
    user.pipe(&corrected, "import t - --append --replace").says(2, &["cannot be used with"]);
}

#[test]
fn a_later_file_may_differ() {
    let user = with_first();
    user.pipe("N;extra;HOST;Zeit\n12,5;true;a;2024-02-01\n", "import t -").says(0, &["new field"]);
    let expected = "time,host,n,extra\n2024-01-02T00:00:00.000000Z,b,4,\n2024-02-01T00:00:00.000000Z,a,12.5,true\n";
    assert_eq!(user.run("export t --from 2024-01-02").ok(), expected);

    let (precise, untagged) = ("time,host,n\n2024-03-01,a,9007199254740993\n", "time,n\n2024-03-02,1\n");
    user.pipe(precise, "import t -").says(1, &["line 2", "more digits", "--type n=float8"]);
    user.pipe(precise, "import t - --type n=bigint").says(1, &["float8 in the table", "--rename"]);
    user.pipe(precise, "import t - --rename n=big").ok();
    user.pipe(untagged, "import t -").says(1, &["tag \"host\"", "--skip host"]);
    user.pipe(untagged, "import t - --skip host").ok();
    user.pipe(FIRST, "import t - --replace --dry-run").says(0, &["\"extra\", \"big\" will be NULL"]);
    user.pipe(FIRST, "import t - --window 1m").says(1, &["window"]);
    let expected = "time,host,big\n2024-03-01T00:00:00.000000Z,a,9007199254740993\n2024-03-02T00:00:00.000000Z,,\n";
    assert_eq!(user.run("export t --from 2024-03-01 --field big").ok(), expected);
}

#[test]
fn a_bad_row_leaves_nothing_behind_unless_it_is_set_aside() {
    let user = User::new();
    let file = user.file("in.csv", format!("{FIRST}2024-01-03 00:00,a,1O\n2024-01-04 00:00,a,2\n"));
    user.run(&format!("import t {file}")).says(1, &["line 5, column \"n\"", "Nothing was imported"]);
    user.run("export t").says(1, &["\"t\""]);
    user.run(&format!("import t {file} --skip-bad-rows ./{file}")).says(2, &["overwrite the input"]);

    user.run(&format!("import t {file} --skip-bad-rows bad.csv")).says(0, &["line 5", "1 bad row", "bad.csv"]);
    assert_eq!(user.read("bad.csv"), "time,host,n\n2024-01-03 00:00,a,1O\n");
    user.pipe(user.read("bad.csv").replace('O', "0"), "import t -").ok();
    assert_eq!(user.run(TOTAL).ok(), "n_count,n_sum\n5,18\n");
}

#[test]
fn a_dry_run_shows_rows_and_stores_nothing() {
    let user = User::new();
    let run = user.pipe(FIRST, "import t - --dry-run --tag host");
    assert!(run.says(0, &["3 rows", "2 streams"]).out.ends_with("2024-01-02T00:00:00Z  b     4\n"), "{}", run.out);
    user.run("export t").says(1, &["\"t\""]);
}

#[test]
fn a_tag_that_names_each_row_gets_a_warning() {
    let file = (0..50).fold("time,id,v\n".to_owned(), |file, id| format!("{file}2024-01-01,{id},1\n"));
    User::new().pipe(file, "import t - --tag id").says(0, &["warning", "50 streams"]);
}

#[test]
fn an_interrupted_import_can_be_run_again() {
    let user = User::new();
    let rows: String = (0..200_000).map(|row| format!("{},{}\n", 1_700_000_000 + row, row % 10)).collect();
    let import = format!("import t {}", user.file("in.csv", format!("time,n\n{rows}")));
    let start = std::time::Instant::now();
    user.run(&import.replacen(" t ", " timing ", 1)).ok();
    let whole = start.elapsed();
    for tenths in [3, 6, 7, 8, 9] {
        let mut child = user.start(&import);
        std::thread::sleep(whole * tenths / 10);
        child.kill().unwrap();
        child.wait().unwrap();
    }
    user.run(&import).ok();
    assert_eq!(user.run(TOTAL).ok(), "n_count,n_sum\n200000,900000\n");
}

#[test]
fn a_named_encoding_is_never_overridden_by_a_guess() {
    let user = User::new();
    let utf16: Vec<u8> = "time,note\n2025-01-01,a\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    user.pipe(&utf16, "import t - --encoding utf-16be").says(0, &["no rows"]);
    user.pipe(b"\xef\xbb\xbftime,note\n2025-01-01,\xc3\xa9\n", "import t - --encoding latin1")
        .says(1, &["byte-order mark"]);
    user.pipe(&utf16, "import t - --encoding utf-16le").says(0, &["1 row"]);
}

#[test]
fn json_is_imported_only_if_jsonb_takes_it() {
    let user = User::new();
    let (deep, mut sql) = (format!("{}{}", "[".repeat(100_000), "]".repeat(100_000)), user.store.owner.sql());
    for json in [r#"{"a": "\u0000"}"#, r#"["\ud800"]"#, "[1e999999]", &deep, r#"["\ud83d\ude00", 1e300, "\\u0000"]"#] {
        let is_taken = sql.execute("SELECT $1::text::jsonb", &[&json]).is_ok();
        let file = format!("time,raw\n2025-01-01,\"{}\"\n", json.replace('"', "\"\""));
        user.pipe(file, "import t - --type raw=jsonb").says(i32::from(!is_taken), &[]);
    }
}

#[test]
fn piped_input_reaches_the_disk_only_encrypted() {
    let (user, rows) = (User::new(), format!("time,note\n{}", "2025-01-01,a secret\n".repeat(10_000)));
    let mut child = user.start("import t - --append");
    std::io::Write::write_all(child.stdin.as_mut().unwrap(), rows.as_bytes()).unwrap();
    let mut copy = Vec::new();
    timecrypt_testkit::cluster::wait_until("the input is copied", || {
        let open = std::fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap().flatten().map(|entry| entry.path());
        let mut copies =
            open.filter(|path| path.metadata().is_ok_and(|file| file.is_file() && file.len() == rows.len() as u64));
        copies.next().map(|path| copy = std::fs::read(path).unwrap()).is_some()
    });
    assert!(!String::from_utf8_lossy(&copy).contains("secret"));
    crate::user::Run::of(child).says(0, &["10,000 rows"]);
}

#[test]
fn the_fields_of_a_point_become_one_row_wherever_they_stand() {
    let user = User::new();
    let of = |field: &'static str| {
        (0..40_000).map(move |n| format!("air,at={} {field}={n}i {}\n", n % 3, 1_700_000_000 + n))
    };
    let file: String = of("a").chain(of("b").rev()).chain(of("a").take(1)).collect();
    user.pipe(&file, "import t -").says(0, &["80,001 rows by stream and time, into 40,001"]);
    let rows = user.run("export t --to 2023-11-14T22:13:22Z --format lp").ok();
    let mut rows: Vec<_> = rows.lines().map(|line| line.rsplit_once(' ').unwrap().0).collect();
    rows.sort_unstable();
    assert_eq!(rows, ["t,at=0 a=0i", "t,at=0 a=0i,b=0i", "t,at=1 a=1i,b=1i"]);
    user.pipe(&file, "import t -").says(0, &["imported 0 rows"]);

    user.pipe("m a=1 1704067200\nm a=2,b=3 1704067200\n", "import whole -").ok();
    assert!(user.run("export whole").ok().contains("Z,2,3\n"));
}

#[test]
fn kept_text_has_one_field_over_all_imports_and_exports() {
    let user = User::new();
    user.pipe("time,v\n2024-01-01,1\n", "import t -").ok();
    for day in [2, 3] {
        user.pipe(format!("time,v\n2024-01-0{day},Low\n"), "import t -").says(0, &["\"v_text\"", "line 2"]);
    }
    let export = user.run("export t").ok();
    assert!(export.starts_with("time,v,v_text\n") && export.ends_with("03T00:00:00.000000Z,,Low\n"), "{export}");
    user.pipe(export, "import t -").says(0, &["imported 0 rows"]);
}

#[test]
fn each_bad_row_is_set_aside_under_the_header_of_its_table() {
    let user = User::new();
    let file = "time,a\n2024-01-01,1\n2024-01-02,2O\nb,time\n3,2024-01-03\n4O,2024-01-04\n";
    user.pipe(file, "import t - --skip-bad-rows bad.csv").says(0, &["2 bad rows"]);
    user.pipe(user.read("bad.csv").replace('O', "0"), "import t -").ok();
    assert_eq!(user.run("query t --stat sum --format csv").ok(), "a_sum,b_sum\n21,43\n");
}
