//! Who may use which keys, and where those never are.

use crate::twin::{Twin, assert_fails};
use std::path::Path;
use std::process::Command;
use timecrypt_testkit::{connect, program, text, text_rows};

#[test]
fn only_a_privileged_role_names_an_identity() {
    let mut twin = Twin::with_table();
    let (role, mut admin) = (twin.gateway.role.clone(), twin.gateway.database.admin());
    let option = format!(
        "SELECT option_value FROM pg_user_mappings, pg_options_to_table(umoptions) WHERE usename = '{role}' AND option_name = 'identity'"
    );
    let home = text(&mut admin, &option);
    let create = format!("CREATE USER MAPPING FOR CURRENT_USER SERVER store OPTIONS (identity '{home}')");
    for change in ["SET identity '/elsewhere'", "SET user 'other'"] {
        twin.refuses(
            &format!("ALTER USER MAPPING FOR CURRENT_USER SERVER store OPTIONS ({change})"),
            "42501",
            "pg_read_server_files",
        );
    }
    twin.run("DROP USER MAPPING FOR CURRENT_USER SERVER store");
    twin.refuses(&create, "42501", "identity");
    twin.refuses("TABLE t", "42704", "user mapping");
    twin.run("CREATE USER MAPPING FOR CURRENT_USER SERVER store OPTIONS (user 'postgres')");
    twin.refuses("TABLE t", "42501", "names no identity");
    twin.refuses("SELECT timecrypt.encrypt_schema('plain', 'store')", "42501", "encrypted_schemas");

    admin.batch_execute(&format!("GRANT pg_read_server_files TO {role}")).unwrap();
    twin.run(&format!("DROP USER MAPPING FOR CURRENT_USER SERVER store; {create}"));
    twin.refuses(
        "ALTER USER MAPPING FOR CURRENT_USER SERVER store OPTIONS (SET identity 'home')",
        "22023",
        "absolute path",
    );
    twin.refuses("ALTER USER MAPPING FOR CURRENT_USER SERVER store OPTIONS (key 'x')", "HV00D", "identity");
}

#[test]
fn two_roles_are_two_identities() {
    let mut twin = Twin::with_table();
    let (alice, other) = (twin.gateway.role.clone(), twin.gateway.store.add_user());
    let (bob, url) = twin.gateway.add_role(&other);
    let (mut bobs, mut admin) = (connect(&url), twin.gateway.database.admin());
    twin.run(&format!("INSERT INTO t VALUES (now(), 'a', 1); GRANT ALL ON t TO {bob}"));
    for sql in ["TABLE t", "INSERT INTO t VALUES (now())"] {
        assert_fails(bobs.batch_execute(sql), "42P01", "does not trust");
    }

    // The same foreign table now shows each role the table of that name which its identity owns.
    bobs.batch_execute("CREATE TABLE mine (time timestamptz, host text, n int) WITH (timecrypt.table_name = 't')")
        .unwrap();
    bobs.batch_execute("INSERT INTO mine VALUES (now(), 'b', 20)").unwrap();
    assert_eq!(other.client().tables().unwrap()[0].owner, other.client().home().public_key());
    admin.batch_execute("PREPARE total AS SELECT sum(n) FROM t").unwrap();
    for (role, total) in [(&alice, "1"), (&bob, "20"), (&alice, "1")] {
        assert_eq!(text(&mut admin, &format!("SET ROLE {role}; EXECUTE total")), total);
    }

    // A view uses its owner's identity, as it does its owner's privileges.
    twin.run(&format!("CREATE VIEW shared AS TABLE t; GRANT SELECT, INSERT ON shared TO {bob}"));
    bobs.batch_execute("INSERT INTO shared VALUES (now(), 'a', 2)").unwrap();
    assert_eq!(
        (text(&mut bobs, "SELECT sum(n) FROM shared"), twin.text("SELECT sum(n) FROM t")),
        ("3".into(), "3".into())
    );
    assert_fails(bobs.batch_execute("DROP TABLE t"), "42501", "owner");
    assert_fails(bobs.batch_execute("SELECT timecrypt.maintain('t')"), "42501", "owner");
    twin.refuses("SELECT sum(n) FROM mine", "42501", "permission denied");
}

/// The secret bytes of a key, which end the one line of its PEM block.
fn secret(line: &str) -> Vec<u8> {
    let alphabet: Vec<u8> = (b'A'..=b'Z').chain(b'a'..=b'z').chain(b'0'..=b'9').chain(*b"+/").collect();
    let digit = |character: &u8| alphabet.iter().position(|other| other == character).unwrap() as u32;
    let group = |four: &[u8]| four.iter().map(digit).fold(0, |bits, digit| bits << 6 | digit).to_be_bytes();
    line.as_bytes().chunks(4).flat_map(|four| group(four).into_iter().skip(1)).skip(16).collect()
}

#[test]
fn no_catalog_plan_dump_or_log_holds_a_key() {
    let mut twin = Twin::empty();
    let (role, mut admin) = (twin.gateway.role.clone(), twin.gateway.database.admin());
    admin.batch_execute(&format!("ALTER ROLE {role} SET log_statement = 'all'")).unwrap();
    twin.sql = twin.gateway.sql();
    twin.run("CREATE TABLE t (time timestamptz, host text, n int); INSERT INTO t VALUES (now(), 'a', 1)");
    twin.run("SET debug_print_plan = on");
    let plans = ["SELECT host, sum(n) FROM t GROUP BY 1", "TABLE t"].map(|sql| twin.explain("ANALYZE, VERBOSE", sql));
    twin.run("RESET debug_print_plan");

    admin.batch_execute("CHECKPOINT").unwrap();
    let data = text_rows(
        &mut admin,
        "SELECT current_setting('data_directory'), oid FROM pg_database WHERE datname = current_database()",
    );
    let [folder, database] = [0, 1].map(|column| Path::new(data[0][column].as_ref().unwrap()));
    let files = folder.join("base").join(database).read_dir().unwrap().flatten();
    let dump = Command::new(program("pg_dump")).arg(twin.gateway.database.admin_url()).output().unwrap().stdout;
    let places = [
        ("plans", plans.concat().into_bytes(), "Pushed Aggregates"),
        ("dump", dump, "identity '"),
        ("catalogs", files.flat_map(|file| std::fs::read(file.path()).unwrap_or_default()).collect(), "identity=/"),
        ("log", std::fs::read(folder.join("../log")).unwrap(), "CUSTOMSCAN"),
    ];

    let file = std::fs::read_to_string(twin.gateway.store.owner.home().join("identity")).unwrap();
    let hex = |key: &[u8]| key.iter().map(|byte| format!("{byte:02x}")).collect::<String>().into_bytes();
    let forms = |line: &str| [secret(line), hex(&secret(line)), line.as_bytes()[24..].to_vec()];
    let needles: Vec<_> = file.lines().filter(|line| line.len() == 64).flat_map(forms).collect();
    assert_eq!(needles.iter().map(Vec::len).collect::<Vec<_>>(), [32, 64, 40, 32, 64, 40]);
    for (place, bytes, control) in places {
        let has = |needle: &[u8]| bytes.windows(needle.len()).any(|window| window[0] == needle[0] && window == needle);
        assert!(has(control.as_bytes()), "nothing of the gateway is in the {place}");
        assert!(!needles.iter().any(|needle| has(needle)), "a key is in the {place}");
    }
}
