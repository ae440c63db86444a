//! Dumps and restores as docs/operations.md has them, and the reset that an older backup takes.

use std::process::Command;

use tempfile::NamedTempFile;
use timecrypt::*;
use timecrypt_testkit::cluster::run;
use timecrypt_testkit::gateway::Gateway;
use timecrypt_testkit::{Store, User, connect, program, text, variable};

use crate::clocks::Clock;
use crate::scene::*;

fn dump(store: &Store) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    run(Command::new(program("pg_dump")).args(["-Fc", "-d", &store.database.admin_url(), "-f"]).arg(file.path()));
    file
}

/// In place of the database, so that clients find it at the address that they have.
fn restore(store: &Store, dump: &NamedTempFile) {
    let (mut server, name) = (connect(&variable("TIMECRYPT_TEST_STORE")), &store.database.name);
    server.batch_execute(&format!("DROP DATABASE {name} WITH (FORCE)")).unwrap();
    server.batch_execute(&format!("CREATE DATABASE {name} TEMPLATE template0")).unwrap();
    Store::restore(dump.path(), &store.database);
    store.database.admin().batch_execute(&format!("GRANT CREATE ON DATABASE {name} TO {}", store.owner.role)).unwrap();
    variable("TIMECRYPT_TEST_SHARDS").split_whitespace().for_each(|url| store.add_shard(url));
}

fn add_reader(store: &Store, table: &Table) -> (User, PublicKey) {
    let reader = store.add_user();
    let key = admit(table, &reader, Access::Read);
    table.create_view(&r#"{"name": "all", "table": "t"}"#.parse().unwrap()).unwrap();
    table.grant("all", &key.into(), Leaks::Refuse).unwrap();
    (reader, key)
}

fn add_device(store: &Store, table: &Table) -> User {
    let device = store.add_user();
    table.add_writer(admit(table, &device, Access::Append), &Filter::all(), Writer::LIFETIME).unwrap();
    device
}

fn open(user: &User) -> Table {
    user.client().table("t").unwrap()
}

#[test]
fn a_dump_and_the_identity_bring_back_everything() {
    let (store, mut truth) = (Store::new(), Truth::new());
    let (table, member) = (create(&store.owner), store.add_user());
    table.add_statistics(&Declaration::parse_list("histogram(n, linear 0 1000 4); filter(n > 500)").unwrap()).unwrap();
    truth.write(&table, &rows(START, &["a", "b"], 700));
    let device = add_device(&store, &table);
    let policy = r#"{"name": "daily", "table": "t", "resolution": "1d", "stats": ["sum"]}"#;
    table.create_view(&policy.parse().unwrap()).unwrap();
    store.owner.client().join_group("team", &[admit(&table, &member, Access::Read)], Leaks::Refuse).unwrap();
    table.grant("daily", &Grantee::Group("team".into()), Leaks::Refuse).unwrap();
    table.roll_up(midnight(START)..midnight(START + 2), Some(days(1))).unwrap();
    table.set_retention(Some(&"points 100y".parse().unwrap())).unwrap();
    table.maintain().unwrap();
    let tail = rows(START + 4, &["a"], 5);
    table.write_with(&mut spool(&table, &tail), &WriteOptions::new().tail()).unwrap();
    truth.add(&tail);
    let describe = |user: &User| {
        let (table, groups) = (open(user), user.client().groups().unwrap());
        format!(
            "{:?}",
            (table.views(), table.writers(), table.statistics(), table.decayed(), table.retention(), groups)
        )
    };
    let (before, (checkpoint, _)) =
        (describe(&store.owner), store.owner.client().auditor("t").unwrap().checkpoint().unwrap());

    restore(&store, &dump(&store));
    truth.check(&table);
    let [owner, member, device] = [&store.owner, &member, &device].map(User::on_new_machine);
    [&member, &device].iter().for_each(|user| user.client().home().accept_writing(table.owner(), "t").unwrap());
    let table = open(&owner);
    assert_eq!(describe(&owner), before);
    truth.check(&table);
    let query = Query::default().measure_where("n", Statistic::Count, "n > 500".parse().unwrap()).histogram("n", None);
    let answer = table.query(&query).unwrap();
    assert_eq!(
        format!("{} {}", answer.rows[0].values[0], answer.rows[0].histograms[0].count()),
        text(&mut truth.0, "SELECT count(*) FILTER (WHERE n > 500) || ' ' || count(*) FROM t")
    );
    assert!(table.query(&Query::default().measure("n", Statistic::Sum)).unwrap().read.rollups > 0);

    truth.write(&open(&device), &rows(START + 5, &["a", "b"], 300));
    table.maintain().unwrap();
    truth.check(&table);
    let closed = Query::new(Selection::all().to(midnight(START + 6))).measure("n", Statistic::Sum);
    let sum = text(&mut truth.0, &format!("SELECT sum(n) FROM t WHERE time < '{}'", midnight(START + 6)));
    assert_eq!(open(&member).query(&closed).unwrap().rows[0].values[0].to_string(), sum);
    assert_eq!(owner.client().auditor("t").unwrap().audit(Some(&checkpoint)).unwrap().faults, []);
    owner.client().create_table(&TableSpec::new("u", [Column::time("time")])).unwrap();
}

#[test]
fn all_clients_follow_a_reset_and_none_goes_back() {
    let (gateway, mut truth) = (Gateway::new(), Truth::new());
    let (store, mut sql) = (&gateway.store, gateway.sql());
    let table = create(&store.owner);
    truth.write(&table, &rows(START, &["a", "b"], 30));
    let ((reader, _), device) = (add_reader(store, &table), add_device(store, &table));
    let (reading, writing, backup) = (open(&reader), open(&device), dump(store));
    writing.write(&mut spool(&writing, &rows(START + 1, &["a", "lost"], 30))).unwrap();
    table.add_columns(&[Column::field("lost", Kind::BigInt)]).unwrap();
    assert_eq!([&table, &reading].map(|table| count(table).unwrap()), [120; 2]);
    sql.batch_execute("CREATE FOREIGN TABLE public.t (time timestamptz, host text, n bigint) SERVER store").unwrap();
    let mut idle = gateway.sql();
    assert_eq!([&mut sql, &mut idle].map(|sql| text(sql, "SELECT count(*) FROM t")), ["120"; 2]);
    let abandoned = dump(store);
    let all_refuse = |sql: &mut timecrypt_testkit::postgres::Client| {
        for (user, table) in [(&store.owner, &table), (&reader, &reading), (&device, &writing)] {
            assert_eq!([kind(count(table)), kind(user.client().table("t"))], [Some(ErrorKind::Unverified); 2]);
        }
        assert_eq!(sql.batch_execute(&insert(&rows(START, &["a"], 1))).unwrap_err().code().unwrap().code(), "TC001");
    };

    restore(store, &backup);
    Run::new(&mut timecrypt(&store.owner, "query t")).says(3, "timecrypt reset");
    Run::new(&mut timecrypt(&store.owner, "reset t")).says(1, "--keep-grants or --revoke-grants");
    Run::new(&mut timecrypt(&store.owner, "reset t --keep-grants --revoke-grants")).says(2, "");
    Run::new(&mut timecrypt(&device, "reset t --keep-grants")).says(4, "only the owner");
    all_refuse(&mut sql);

    Run::new(&mut timecrypt(&store.owner, "reset t --keep-grants")).says(0, "revocations since the backup are undone");
    truth.check(&reading);
    truth.write(&writing, &rows(START + 2, &["a", "new"], 30));
    let new = rows(START + 3, &["b"], 30);
    idle.batch_execute(&insert(&new)).unwrap();
    truth.add(&new);
    table.maintain().unwrap();
    [&table, &reading, &writing].into_iter().for_each(|table| truth.check(table));
    truth.check_gateway(&mut sql);
    audit(&store.owner);

    for earlier in [&abandoned, &backup] {
        restore(store, earlier);
        all_refuse(&mut sql);
    }
}

#[test]
fn a_reset_can_revoke_everyone() {
    let (store, mut truth) = (Store::new(), Truth::new());
    let (table, member, client) = (create(&store.owner), store.add_user(), store.owner.client());
    truth.write(&table, &rows(START, &["a"], 30));
    let ((reader, key), device) = (add_reader(&store, &table), add_device(&store, &table));
    client.join_group("team", &[admit(&table, &member, Access::Read)], Leaks::Refuse).unwrap();
    table.grant("all", &Grantee::Group("team".into()), Leaks::Refuse).unwrap();
    let (reading, writing, backup) = (open(&reader), open(&device), dump(&store));
    client.leave_group("team", &[member.client().home().public_key()]).unwrap();

    restore(&store, &backup);
    Run::new(&mut timecrypt(&store.owner, "reset t --revoke-grants")).says(0, "reset t");
    table.maintain().unwrap();
    truth.write(&table, &rows(START + 1, &["a"], 30));
    let write = writing.write(&mut spool(&writing, &rows(START + 2, &["a"], 1)));
    assert_eq!(
        [kind(count(&reading)), kind(member.client().table("t")), kind(write)],
        [Some(ErrorKind::NotGranted); 3]
    );
    table.grant("all", &key.into(), Leaks::Refuse).unwrap();
    truth.check(&reading);

    // A group belongs to no one table, and is accepted by itself.
    Run::new(&mut timecrypt(&store.owner, "group list")).says(3, "group forget");
    Run::new(&mut timecrypt(&store.owner, "group forget team")).says(0, "");
    assert_eq!(client.group("team").unwrap().members.len(), 1);
}

#[test]
fn a_writer_adds_nothing_to_an_abandoned_directory_that_is_as_long_as_the_new_one() {
    let (store, mut truth) = (Store::new(), Truth::new());
    let table = create(&store.owner);
    let device = add_device(&store, &table);
    let (writing, backup) = (open(&device), dump(&store));
    writing.write(&mut spool(&writing, &rows(START, &["lost"], 1))).unwrap();
    restore(&store, &backup);
    store.owner.client().reset_table("t", Restored::KeepGrants).unwrap();
    truth.write(&writing, &rows(START, &["new"], 30));
    truth.check(&table);
}

#[test]
#[ignore = "needs libfaketime"]
fn a_second_reset_to_one_backup_outranks_the_first_whatever_the_clock_says_needs_faketime() {
    let clock = Clock::new();
    let (store, mut truth) = (Store::new(), Truth::new());
    let table = create(&store.owner);
    truth.write(&table, &rows(START, &["a"], 30));
    let ((reader, _), backup) = (add_reader(&store, &table), dump(&store));
    let reading = open(&reader);
    for days_ahead in [400, -400] {
        table.write(&mut spool(&table, &rows(START + 1, &["a"], 1))).unwrap();
        assert_eq!(count(&reading).unwrap(), 31);
        restore(&store, &backup);
        clock.set(days_ahead);
        Run::new(&mut clock.timecrypt(&store.owner, "reset t --keep-grants")).says(0, "reset t");
        truth.check(&reading);
    }
}
