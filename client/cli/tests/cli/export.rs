//! An export gives back every value, and imports again.

use std::io::Read;

use crate::user::User;

const KINDS: &str = "--tag id --type small=float4 --type doc=json";
const VALUES: &str = r#"time,id,x,small,big,exact,ok,"'=say ""a,b""",doc
0001-01-01T00:00:00.000000Z,007,5e-324,0.1,-9223372036854775808,0.10000000000000000001,true,"",
1969-12-31T23:59:59.999999Z,"",-0,3.4028235e+38,9223372036854775807,1.500,false,"NA","{""a"": [1, null]}"
2024-01-01T00:00:00.000001Z,,NaN,,,NaN,," two
lines ","null"
2024-01-02T00:00:00.000000Z,a'; DROP TABLE x --,-Infinity,1,0,-2,true,'=1+1,"1.0"
9998-12-31T23:59:59.999999Z,温度,0.30000000000000004,2,1,3,true,"1.10",[]
"#;

#[test]
fn every_value_comes_back_and_imports_again() {
    let (user, values) = (User::new(), VALUES.replace("a'; DROP TABLE x --", "\"a'; DROP TABLE x --\""));
    user.pipe(&values, &format!("import t - {KINDS}")).ok();
    let export = user.run("export t");
    assert_eq!(export.says(0, &["apostrophe", "--exact"]).out, values);
    user.pipe(&export.out, "import t -").says(0, &["imported 0 rows"]);

    let exact = user.run("export t --exact").ok();
    assert_eq!(exact, values.replace("'=", "="));
    user.pipe(&exact, &format!("import copy - --exact {KINDS}")).ok();
    assert_eq!(user.run("export copy").ok(), values);
}

#[test]
fn it_names_the_flags_that_make_an_equal_table() {
    let user = User::new();
    user.pipe(
        "time,id,h,n,code,v\n2024-01-01,7,x,1,10,2\n",
        "import t - --tag id --tag h --type id=integer --type n=smallint --type code=text",
    )
    .ok();
    let export = user.run("export t");
    let (_, flags) = export.err.split_once("import it with ").unwrap();
    user.pipe(export.ok(), &format!("import copy - {flags}")).ok();
    assert_eq!(user.run("tables show copy --format csv").ok(), user.run("tables show t --format csv").ok());
    assert_eq!(user.run("export copy").ok(), export.out);
}

#[test]
fn fields_ranges_and_tags_narrow_it() {
    let user = User::new();
    user.pipe(
        "time,h,a,b\n2024-01-01,x,1,2\n2024-01-02,y,3,4\n2024-01-02,x,5,\n2024-01-03,x,7,8\n",
        "import t - --tag h",
    )
    .ok();
    let narrow = "export t --field b --where h=x --from 2024-01-02 --to 2024-01-03";
    assert_eq!(user.run(narrow).ok(), "time,h,b\n2024-01-02T00:00:00.000000Z,x,\n");
    assert_eq!(
        user.run(&format!("{narrow} --format jsonl")).ok(),
        "{\"time\":\"2024-01-02T00:00:00.000000Z\",\"h\":\"x\",\"b\":null}\n"
    );
    assert_eq!(user.run("export t --where h=z").ok(), "time,h,a,b\n");
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let user = User::new();
    let rows: String = (0..50_000).map(|row| format!("{},1\n", 1_700_000_000 + row)).collect();
    user.pipe(format!("time,n\n{rows}"), "import t -").ok();
    let mut child = user.start("export t");
    child.stdout.take().unwrap().read_exact(&mut [0; 4]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}

#[test]
fn dates_and_timestamps_are_exported_as_such_and_come_back() {
    let gateway = timecrypt_testkit::gateway::Gateway::new();
    let mut sql = gateway.sql();
    sql.batch_execute(
        "CREATE TABLE batches (time timestamptz, best_before date, packed timestamp, shipped timestamptz);
         CREATE TABLE again (time timestamptz, best_before date, packed timestamp, shipped timestamptz);
         INSERT INTO batches VALUES ('2025-03-01Z', '2025-09-30', '2025-02-28 16:30', '2025-03-01 06:00Z'),
                                    ('2025-03-02Z', 'infinity', NULL, '-infinity')",
    )
    .unwrap();
    let (user, owner) = (User::new(), &gateway.store.owner);
    let run = |input: &str, line: &str| {
        let mut command = user.command(line);
        crate::user::Run::new(command.env("TIMECRYPT_HOME", owner.home()).env("TIMECRYPT_STORE", &owner.url), input)
            .ok()
    };
    let exported = run("", "export batches");
    let first = "2025-03-01T00:00:00.000000Z,2025-09-30,2025-02-28T16:30:00.000000,2025-03-01T06:00:00.000000Z";
    assert_eq!(exported.lines().nth(1), Some(first));
    assert_eq!(run("", "query batches --field best_before --stat min --format csv"), "best_before_min\n2025-09-30\n");
    run(&exported, "import again -");
    let [again, batches] =
        ["again", "batches"].map(|name| timecrypt_testkit::text_rows(&mut sql, &format!("TABLE {name} ORDER BY 1")));
    assert_eq!(again, batches);
}

#[test]
fn no_cell_starts_a_formula_and_no_json_string_steers_a_terminal() {
    let user = User::new();
    let texts = [" =1+1", "a;=1+1", "＝1+1", "\u{9b}31m", "\u{202e}x"];
    let line = |(day, text)| format!("{}\n", serde_json::json!({"time": format!("2025-01-0{day}"), "note": text}));
    user.pipe((1..).zip(texts).map(line).collect::<String>(), "import t - --type note=text").ok();
    let csv = user.run("export t").ok();
    assert!(["' =1+1", "a;'=1+1", "'＝1+1"].iter().all(|cell| csv.contains(cell)), "{csv}");
    let json = user.run("export t --format jsonl").ok();
    assert!(json.contains(r"\u009b31m") && json.contains(r"\u202ex"), "{json}");
    user.pipe(csv, "import u - --type note=text").ok();
    assert_eq!(user.run("export u --format jsonl").ok(), json);
}

#[test]
fn parquet_and_arrow_carry_every_value_and_kind_without_a_flag() {
    let user = User::new();
    user.pipe(VALUES, &format!("import t - {KINDS}")).ok();
    for format in ["parquet", "arrow"] {
        let output = user.command(&format!("export t --format {format}")).output().unwrap();
        user.run(&format!("import {format} {}", user.file("copy", &output.stdout))).ok();
        assert_eq!(user.run(&format!("export {format}")).ok(), user.run("export t").ok());
        assert_eq!(
            user.run(&format!("tables show {format} --format csv")).ok(),
            user.run("tables show t --format csv").ok()
        );

        let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        std::io::Write::write_all(&mut packed, &output.stdout).unwrap();
        user.pipe(packed.finish().unwrap(), "import t -").says(0, &["5 were already stored"]);
        user.pipe(&output.stdout[..output.stdout.len() - 9], "import cut -").says(1, &["cut off"]);
        user.pipe(&output.stdout, "import cut - --type big=smallint").says(1, &["row 1, column \"big\""]);
    }
}

#[test]
fn line_protocol_escapes_text_and_refuses_what_it_cannot_hold() {
    let user = User::new();
    let row =
        serde_json::json!({"time": "2024-01-01", "n,=1": "x, y=\\z", "a b=": 1.5, "s": "say \"a\"\nb\\", "ok": true});
    user.pipe(format!("{row}\n{{\"time\": \"2024-01-02\"}}"), "import t - --tag n,=1").ok();
    let export = user.run("export t --format lp");
    user.pipe(&export.says(0, &["left out 1 row"]).out, "import copy -").ok();
    assert_eq!(user.run("export copy --format jsonl").ok(), user.run("export t --format jsonl --to 2024-01-02").ok());

    for (table, (row, what)) in
        [("a,NaN", "\"NaN\""), ("C:\\,1", "C:"), ("\"\",1", "tag \"\""), ("\"a\nt v=2\",1", "the name or tag")]
            .iter()
            .enumerate()
    {
        user.pipe(format!("time,h,v\n2024-01-01,{row}\n"), &format!("import t{table} - --tag h")).ok();
        assert_eq!(user.run(&format!("export t{table} --format lp")).says(1, &["cannot hold", what]).out, "");
    }
}
