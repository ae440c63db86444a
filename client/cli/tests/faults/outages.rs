//! A store that is down, and a connection that ends at the worst moment.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use timecrypt::*;
use timecrypt_testkit::Store;
use timecrypt_testkit::cluster::{Cluster, wait_until};
use timecrypt_testkit::proxy::{Loss, Proxy};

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
