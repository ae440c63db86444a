//! Eight writers and eight readers at once, each a process.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use timecrypt_testkit::{Store, User};

use crate::scene::*;

const ROUNDS: i64 = 3;

/// Thirty rows: in two streams that all writers share, and in one that is new to the table.
fn batch(writer: i64, round: i64) -> Vec<Row> {
    rows(START + 8 * round + writer, &["a", "b", &format!("new{round}")], 10)
}

fn read_until(user: &User, is_done: &AtomicBool) {
    let mut last = 0;
    loop {
        let is_last = is_done.load(SeqCst);
        let run = Run::new(&mut timecrypt(user, "query t --field n --stat count --format csv")).says(0, "");
        let count: i64 = run.out.lines().nth(1).unwrap().parse().unwrap();
        assert!(count % 30 == 0 && count >= last, "{count} after {last}");
        if is_last {
            return assert_eq!(count, 8 * ROUNDS * 30);
        }
        last = count;
        std::thread::sleep(std::time::Duration::from_millis(300));
    }
}

#[test]
fn every_import_is_seen_whole_and_once() {
    let (store, mut truth, is_done) = (Store::new(), Truth::new(), AtomicBool::new(false));
    let table = create(&store.owner);
    // Two writers and two readers share each home.
    let machines = [(); 4].map(|()| store.owner.on_new_machine());
    std::thread::scope(|scope| {
        let users = (0..8).zip(machines.iter().cycle());
        let writers = users.map(|(writer, user)| {
            scope.spawn(|| read_until(user, &is_done));
            scope.spawn(move || {
                (0..ROUNDS).for_each(|round| {
                    drop(Run::with(&mut timecrypt(user, IMPORT), &batch(writer, round)).says(0, "imported 30 rows"))
                })
            })
        });
        let results: Vec<_> = writers.collect::<Vec<_>>().into_iter().map(|writer| writer.join()).collect();
        is_done.store(true, SeqCst);
        assert!(results.iter().all(Result::is_ok));
    });
    (0..8).for_each(|writer| (0..ROUNDS).for_each(|round| truth.add(&batch(writer, round))));
    truth.check(&table);
    audit(&store.owner);
}
