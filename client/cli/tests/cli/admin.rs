//! Identities, stores, tables and their upkeep.

use timecrypt_testkit::Database;

use crate::user::{Run, User};

const ROWS: &str =
    "time,host,v\n2024-01-01 00:10,a,1\n2024-01-01 01:10,a,2\n2024-01-01 02:10,a,6\n2024-01-02 00:10,b,5\n";

#[test]
fn from_an_empty_database_to_a_first_answer() {
    let (user, database) = (User::new(), Database::new("TIMECRYPT_TEST_STORE"));
    let run = |line: &str, input: &str| Run::new(user.command(line).env("TIMECRYPT_HOME", user.path("home")), input);
    run("whoami", "").says(1, &["timecrypt keygen"]);
    let key = run("keygen", "").ok();
    run("keygen", "").says(1, &["already"]);
    assert_eq!((run("whoami", "").ok(), key.lines().count()), (key.clone(), 1));

    let (admin, role) = (database.admin_url(), &database.name);
    let kind = if timecrypt_testkit::is_stock() { "a stock store on PostgreSQL " } else { "pg_timecrypt " };
    assert!(run(&format!("store init --store {admin}"), "").ok().starts_with(kind));
    run(&format!("--store {admin} store init"), "").ok();
    let password = run(&format!("store add-user {role} --store {admin}"), "").ok();
    let store = database.url_of(role, password.trim());
    run(&format!("import t - --store {store}"), ROWS).ok();
    assert_eq!(run(&format!("query t --stat sum --format csv --store {store}"), "").ok(), "v_sum\n14\n");

    run(&format!("store add-user {role}_2 --password-stdin --store {admin}"), "secret\n").ok();
    run(&format!("tables --store {}", database.url_of(&format!("{role}_2"), "secret")), "").ok();
    assert!(!run(&format!("tables --store {}", database.url_of(role, "wrong")), "").err.is_empty());
    assert!(!user.run("--help").ok().contains(&user.store.owner.url));
}

#[test]
fn a_database_that_is_no_store_names_the_step_that_prepares_it() {
    let (user, database) = (User::new(), Database::new("TIMECRYPT_TEST_STORE"));
    let run = |line: &str| user.pipe(ROWS, &format!("{line} --store {}", database.admin_url()));
    for line in ["tables", "import t -", "query t", "export t", "audit t", "view list", "maintain"] {
        run(line).says(1, &["not prepared as a store", "`timecrypt store init`"]);
    }
    run("group list").says(1, &["`timecrypt store init`"]);
    assert!(run("status").says(1, &["not prepared as a store"]).out.contains("cannot be used"));
}

#[test]
fn tables_are_listed_shown_dropped_and_forgotten() {
    let user = User::new();
    user.pipe(ROWS, "import t - --tag host --window 10m --epoch 1d").ok();
    let listed = format!("name,window,streams,tags,fields,owner\nt,10m,2,1,1,{}", user.run("whoami").ok());
    assert_eq!(user.run("tables --format csv").ok(), listed);
    assert_eq!(user.run("tables list --format csv").ok(), listed);
    assert!(user.run("tables").ok().ends_with("you\n"));
    user.run("tables --format csv drop t").says(2, &["--format"]);
    assert_eq!(
        user.run("tables show t --format csv").ok(),
        "name,role,kind\ntime,time,timestamptz\nhost,tag,text\nv,field,float8\n"
    );

    let elsewhere = user.store.owner.on_new_machine();
    Run::new(user.command("tables drop t").env("TIMECRYPT_HOME", elsewhere.home()), "").ok();
    user.run("query t").says(1, &["no table"]);

    // Only its owner's tombstone explains a table that is gone.
    user.pipe(ROWS, "import t -").ok();
    user.sql("SELECT timecrypt.drop_table(id) FROM timecrypt.catalog");
    user.run("query t").says(3, &["tables forget"]);
    user.run("tables forget t").ok();
    user.run("query t").says(1, &["no table"]);
}

#[test]
fn trust_makes_a_table_visible_but_grants_nothing() {
    let user = User::new();
    user.pipe(ROWS, "import t -").ok();
    let (key, other) = (user.run("whoami").ok(), user.store.add_user());
    let run = |line: &str| Run::new(user.command(line).env("TIMECRYPT_HOME", other.home()), "");
    run("query t").says(1, &["timecrypt trust"]);
    run(&format!("trust {}", &key[..40])).says(2, &["not a public key"]);
    run(&format!("trust {key}")).ok();
    assert!(run("tables --format csv").ok().ends_with(&format!("t,,,,,{key}")));
    run("query t").says(4, &["no keys"]);
}

/// A user with [`ROWS`], and the schema that holds them.
fn with_schema() -> (User, String) {
    let user = User::new();
    user.pipe(ROWS, "import t - --tag host --window 1h").ok();
    let schema = user.sql("SELECT schema_name FROM timecrypt.tables").lines().last().unwrap().to_owned();
    (user, schema)
}

#[test]
#[ignore = "it sums in SQL"]
fn decrypt_says_what_each_sum_covers_needs_extension() {
    let (user, schema) = with_schema();
    let sums = |filter: &str| {
        user.sql(&format!("SELECT time_bucket('1 day', time)::date AS day, timecrypt.sum(v) AS s FROM {schema}.digests {filter} GROUP BY 1 ORDER BY 1"))
    };
    let expected = "day,s_count,s_avg,s_table,s_field,s_streams,s_from,s_to,s_left_out\n\
        2024-01-01,3,3,t,v,host=a,2024-01-01T00:00:00Z,2024-01-01T03:00:00Z,0\n\
        2024-01-02,1,5,t,v,host=b,2024-01-02T00:00:00Z,2024-01-02T01:00:00Z,0\n";
    let whole = sums("");
    assert_eq!(user.pipe(&whole, "decrypt --stat count,avg").ok(), expected);

    let partial = user.pipe(sums("WHERE extract(hour FROM time) <> 1"), "decrypt --stat sum");
    assert!(
        partial
            .says(0, &["left out"])
            .out
            .contains("2024-01-01,7,t,v,host=a,2024-01-01T00:00:00Z,2024-01-01T03:00:00Z,1\n")
    );

    let (start, last) = whole.trim_end().split_at(whole.trim_end().len() - 5);
    let changed = format!("{start}{}{}\n", if last.starts_with('0') { '1' } else { '0' }, &last[1..]);
    user.pipe(changed, "decrypt").says(3, &["line 3"]);
    user.pipe(format!("{whole}2024-01-03,42\n"), "decrypt").says(3, &["line 4"]);
    user.pipe("s\n42\n", "decrypt").says(3, &["no digest"]);
}

#[test]
fn a_store_that_lost_rows_gives_status_3_and_no_answer() {
    let (user, schema) = with_schema();
    let lost = "WHERE time = '2024-01-01 01:00Z'";
    user.store
        .database
        .admin()
        .batch_execute(&format!("DELETE FROM {schema}.digests {lost}; DELETE FROM {schema}.chunks {lost}"))
        .unwrap();
    for command in ["query t --every 1h --format csv", "export t"] {
        assert!(!user.run(command).says(3, &["did not verify"]).out.contains("T01:"));
    }
}

#[test]
fn a_changed_digest_gives_status_3() {
    let (user, schema) = with_schema();
    let swap = format!(
        "UPDATE {schema}.digests SET v = (SELECT v FROM {schema}.digests ORDER BY time LIMIT 1) WHERE time = '2024-01-01 01:00Z'"
    );
    user.store.database.admin().batch_execute(&swap).unwrap();
    assert_eq!(user.run("query t --stat sum --every 1h").says(3, &["did not verify"]).out, "");
}

#[test]
fn access_is_an_ordinary_grant() {
    let (user, schema) = with_schema();
    let other = user.store.add_user();
    for (access, can_read) in [("read", true), ("none", false)] {
        user.run(&format!("store access t {} {access}", other.role)).ok();
        assert_eq!(other.sql().batch_execute(&format!("TABLE {schema}.digests")).is_ok(), can_read);
    }
}

#[test]
fn maintain_compacts_and_changes_no_answer() {
    let user = User::new();
    user.pipe(ROWS, "import t - --follow --tag host").ok();
    user.run("maintain --compact-all").says(0, &["t: compacted 4 rows"]);
    user.run("maintain missing t").says(1, &["no table \"missing\"", "t: compacted 0 rows"]);
    assert_eq!(user.run("query t --stat sum --by host --format csv").ok(), "host,v_sum\na,9\nb,5\n");
}

#[test]
fn an_identity_that_its_group_can_read_is_refused() {
    let user = User::new();
    let mode = std::os::unix::fs::PermissionsExt::from_mode(0o640);
    std::fs::set_permissions(user.store.owner.home().join("identity"), mode).unwrap();
    user.run("whoami").says(1, &["chmod 600"]);
}
