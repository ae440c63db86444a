//! A store that is down, and a connection that ends at the worst moment.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use timecrypt::*;
use timecrypt_testkit::cluster::{Cluster, wait_until};
use timecrypt_testkit::proxy::{Loss, Proxy};
use timecrypt_testkit::{Store, text};

use crate::scene::*;

#[test]
fn an_import_that_is_cut_at_its_commit_says_so_and_can_be_repeated() {
    let (store, mut truth) = (Store::new(), Truth::new());
    let (table, proxy) = (create(&store.owner), Proxy::to(&store.owner.url));
    for (day, loss) in (START..).zip([Loss::Request, Loss::Acknowledgement]) {
        let rows = rows(day, &["a", "b"], 30);
        let import = || Run::with(timecrypt(&store.owner, IMPORT).env("TIMECRYPT_STORE", proxy.url()), &rows);
        proxy.lose_commit(loss, true);
        import().says(1, "Either all rows were imported or none");
        proxy.resume();
        import().says(0, if loss == Loss::Request { "imported 60 rows" } else { "60 were already stored" });
        truth.add(&rows);
        truth.check(&table);
    }
    audit(&store.owner);
}

/// The large files that this process has open and that have no name.
fn spools() -> Vec<PathBuf> {
    let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.path());
    open.filter(|path| path.metadata().is_ok_and(|file| file.is_file() && file.nlink() == 0 && file.len() > 40 << 20))
        .collect()
}

#[test]
fn the_live_writer_rides_out_an_outage_with_a_bounded_and_encrypted_spool() {
    const MAX_ROWS: i64 = 200;
    let mut cluster = Cluster::store();
    let (store, mut truth) = (Store::within(cluster.database()), Truth::new());
    let table = create(&store.owner);
    table.add_columns(&[Column::field("note", Kind::Text)]).unwrap();
    let mut options = LiveOptions::default();
    (options.flush_rows, options.max_rows) = (10, MAX_ROWS as u64);
    let (writer, note) = (table.live_writer(&table.columns(), options).unwrap(), "top secret ".repeat(24_000));
    let push = |(time, host, n): &Row| {
        writer.push(Timestamp::from_seconds(*time), &[host.as_str().into()], &[(*n).into(), note.as_str().into()])
    };
    let rows = rows(START, &["a"], MAX_ROWS + 3);
    push(&rows[0]).unwrap();
    writer.flush().unwrap();

    cluster.kill();
    push(&rows[1]).unwrap();
    assert_eq!(kind(writer.flush()), Some(ErrorKind::Unavailable));
    let (last, waiting) = rows[2..].split_last().unwrap();
    waiting.iter().try_for_each(push).unwrap();
    assert_eq!(kind(push(last)), Some(ErrorKind::Unavailable), "it holds no more than max_rows");
    let [file] = &spools()[..] else { panic!("the rows are not on disk") };
    let bytes = std::fs::read(file).unwrap();
    assert!(bytes.len() <= MAX_ROWS as usize * note.len());
    assert!(
        !bytes.chunks(note.len()).any(|part| String::from_utf8_lossy(&part[..part.len().min(500)]).contains("secret"))
    );

    cluster.start();
    wait_until("the rows arrive", || writer.progress().1 == 0);
    push(last).unwrap();
    assert_eq!(writer.close().unwrap().rows, rows.len() as u64);
    assert!(spools().is_empty());
    truth.add(&rows);
    truth.check(&table);
    let mut scan =
        table.scan(&Selection::all().from(Timestamp::from_seconds(rows[5].0)), &["note"], Order::Ascending).unwrap();
    assert!(scan.next_row().unwrap().unwrap().field(0) == note.as_str().into());
}

#[test]
fn the_live_writer_outlasts_a_store_that_is_read_only_or_times_it_out() {
    let (store, mut truth) = (Store::new(), Truth::new());
    let (table, mut admin) = (create(&store.owner), store.database.admin());
    let writer = table.live_writer(&table.columns(), LiveOptions::default()).unwrap();
    for (row, state) in rows(START, &["a"], 2).into_iter().zip(["25006", "25P03"]) {
        let refuse = format!(
            "CREATE FUNCTION public.refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE SQLSTATE '{state}'; END$$;
             CREATE TRIGGER refuse BEFORE INSERT ON tc_t.batches EXECUTE FUNCTION public.refuse()"
        );
        admin.batch_execute(&refuse).unwrap();
        writer.push(Timestamp::from_seconds(row.0), &[row.1.as_str().into()], &[row.2.into()]).unwrap();
        assert_eq!(kind(writer.flush()), Some(ErrorKind::Unavailable));
        admin.batch_execute("DROP FUNCTION public.refuse CASCADE").unwrap();
        wait_until("the row arrives", || writer.progress().1 == 0);
        truth.add(&[row]);
    }
    truth.check(&table);
}

#[test]
fn a_command_says_that_the_store_is_silent() {
    let store = Store::new();
    let proxy = Proxy::to(&store.owner.url);
    proxy.stall();
    let mut child = start(timecrypt(&store.owner, "tables").env("TIMECRYPT_STORE", proxy.url()), String::new());
    let mut line = String::new();
    std::io::BufRead::read_line(&mut std::io::BufReader::new(child.stderr.as_mut().unwrap()), &mut line).unwrap();
    assert!(line.contains("still waiting"), "{line}");
    proxy.resume();
    Run::of(child).says(0, "");
}

#[test]
fn an_import_that_stands_still_keeps_out_no_other_stream() {
    let (store, mut truth) = (Store::new(), Truth::new());
    let (table, mut admin) = (create(&store.owner), store.database.admin());
    let large: Vec<Row> = (0..50_000).map(|n| (START * DAY + n, "a".to_owned(), n)).collect();
    // It waits for this lock once it has begun to store its rows.
    admin
        .batch_execute(&format!(
            "CREATE FUNCTION public.hold() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
                 IF current_setting('application_name') = 'held' THEN PERFORM pg_advisory_xact_lock(1); END IF; RETURN NULL; END$$;
             CREATE TRIGGER hold BEFORE INSERT ON tc_t.pieces EXECUTE FUNCTION public.hold(); SELECT pg_advisory_lock(1);
             ALTER ROLE {} SET lock_timeout = '20s'",
            store.owner.role
        ))
        .unwrap();
    truth.write(&table, &rows(START, &["first"], 1));
    let import = start(
        timecrypt(&store.owner, IMPORT).env("PGAPPNAME", "held").env("PGOPTIONS", "-c lock_timeout=0"),
        csv(&large),
    );
    let waits = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'advisory' AND datname = current_database()";
    wait_until("the import stands still", || text(&mut admin, waits) == "1");
    truth.write(&store.owner.client().table("t").unwrap(), &rows(START, &["b"], 1));

    admin.batch_execute("SELECT pg_advisory_unlock(1)").unwrap();
    Run::of(import).says(0, "imported 50,000 rows");
    assert_eq!(count(&table).unwrap(), truth.count() + 50_000);
}
