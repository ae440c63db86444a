//! `timecrypt column`, and `timecrypt decrypt` on its values.

use crate::user::{Run, User};

const SALES: &str = "region,amount,note\nnorth,1500.25,\"a, \"\"b\"\"\"\nsouth,-12.5,\"\"\nnorth,20.50,\nwest,,NA\n";

#[test]
#[ignore = "it sums in SQL"]
fn a_file_is_encrypted_summed_shared_and_rekeyed_needs_extension() {
    let user = User::new();
    let key = user.run("column keygen amounts --shareable").ok();
    assert_eq!(user.run("column public-key amounts").ok(), key);

    let mut writer = user.command(&format!("column encrypt {key} --column amount --type numeric:2"));
    let encrypted = Run::new(writer.env("TIMECRYPT_HOME", user.path("none")).env_remove("TIMECRYPT_STORE"), SALES).ok();
    user.sql(&format!(
        "CREATE TABLE sales (region text, amount timecrypt.shareable, note text);
         CREATE TABLE plain (region text, amount numeric(9, 2), note text);
         COPY sales FROM STDIN (FORMAT csv, HEADER);\n{encrypted}\\.\nCOPY plain FROM STDIN (FORMAT csv, HEADER);\n{SALES}\\.\n"
    ));
    let [copied, plain] =
        ["sales", "plain"].map(|table| user.sql(&format!("SELECT region, note, note IS NULL FROM {table}")));
    assert_eq!(copied, plain);

    let totals = |sum: &str| user.sql(&format!("SELECT region, {sum} AS total FROM sales GROUP BY 1 ORDER BY 1"));
    let expected = user.sql("SELECT region, sum(amount) AS total_unverified FROM plain GROUP BY 1 ORDER BY 1");
    assert_eq!(
        user.pipe(totals("timecrypt.sum(amount)"), "decrypt --unverified").says(0, &["can forge"]).out,
        expected
    );
    let verdicts = user.pipe(totals("timecrypt.equal(timecrypt.sum(amount), -12.5)"), "decrypt --unverified").ok();
    assert_eq!(verdicts, "region,total_unverified\nnorth,false\nsouth,true\nwest,\n");

    let carol = user.store.add_user();
    let as_carol = |input: &str| {
        Run::new(
            user.command("decrypt --unverified").env("TIMECRYPT_HOME", carol.home()).env("TIMECRYPT_STORE", &carol.url),
            input,
        )
    };
    let (reader, shared) = (carol.client().home().public_key(), "timecrypt.share(timecrypt.sum(amount), 'auditors')");
    as_carol(&totals("timecrypt.sum(amount)")).says(4, &["line 2", "timecrypt.share"]);
    user.run("column share amounts --group auditors").says(1, &["no group"]);
    user.run(&format!("group add auditors {reader}")).ok();
    user.run("column share amounts --group auditors --role nobody").says(1, &["nobody"]);
    assert!(!user.run("column list").ok().contains("auditors"));
    user.run(&format!("column share amounts --group auditors --role {}", carol.role)).ok();
    assert!(user.run("column list --format csv").ok().contains(",auditors"));
    assert_eq!(as_carol(&totals(shared)).ok(), expected);

    user.run(&format!("column share amounts {reader}")).ok();
    let revoked = user.run(&format!("column revoke amounts {reader}"));
    assert_ne!(revoked.says(0, &["keeps the key through it", "column rekey amounts"]).out, key);
    user.run("column rekey amounts sales amount").says(0, &["re-keyed 3 values of generation 0", "discarded"]);
    assert_eq!(as_carol(&totals(shared)).ok(), expected);
    user.run("group add auditors").says(0, &["past values too"]);
    user.run(&format!("group remove auditors {reader}")).says(0, &["column rotate"]);
    as_carol(&totals(shared)).says(4, &["other readers"]);
}

#[test]
fn bad_input_prints_nothing() {
    let user = User::new();
    let key = user.run("column keygen k").ok();
    for (input, flags, status, mention) in [
        ("a\n1\n1.5\n", "--column a", 1, "line 3"),
        ("a\n1\n3000000000\n", "--column a --type integer", 1, "out of range"),
        ("a,b\n1,2\n1,2,3\n", "--column a", 1, "line 3"),
        ("", "--column a", 1, "empty"),
        ("a\n1\n", "--column b", 2, "no column"),
        ("a\n1\n", "--column a --type float", 2, "numeric:PLACES"),
    ] {
        assert_eq!(user.pipe(input, &format!("column encrypt {key} {flags}")).says(status, &[mention]).out, "");
    }
    user.pipe("a\n1\n", &format!("column encrypt {} --column a", &key[..key.len() - 3])).says(2, &["copied whole"]);

    // A number from the store does not pass for a decrypted one, nor a public-key value for a digest.
    let encrypted = user.pipe("a\n1\n", &format!("column encrypt {key} --column a")).ok();
    user.pipe(format!("{encrypted}7\n"), "decrypt --unverified").says(3, &["line 3"]);
    assert_eq!(user.pipe(&encrypted, "decrypt").says(3, &["--unverified"]).out, "");
    user.pipe("a\ndigest:01\n", "decrypt --unverified").says(2, &["has digests"]);
}

#[test]
fn a_row_of_nulls_is_kept() {
    let user = User::new();
    let key = user.run("column keygen k").ok();
    let encrypted = user.pipe("a\n1\n\n2\n", &format!("column encrypt {key} --column a")).ok();
    assert_eq!(user.pipe(encrypted, "decrypt --unverified").ok(), "a_unverified\n1\n\n2\n");
    let encrypted = user.pipe("a,b\n1,x\n,\n\n", &format!("column encrypt {key} --column a")).ok();
    assert_eq!(user.pipe(encrypted, "decrypt --unverified").ok(), "a_unverified,b\n1,x\n,\n");
}
