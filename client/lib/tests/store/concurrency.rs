//! Writers, readers and upkeep at once. Nothing fails, and nothing is taken for tampering.

use crate::scene::{rows, spec};
use crate::twin::{Row, Twin};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use timecrypt::*;

const ROUNDS: i64 = 12;

/// Ten rows: in two streams that all writers share, and in one that is new to the table.
fn batch(writer: i64, round: i64) -> Vec<Row> {
    let start = 45 * round + 4 * writer;
    [rows("a", start..start + 4), rows("b", start..start + 4), rows(&format!("new {round}"), start..start + 2)].concat()
}

#[test]
fn batches_stay_whole_while_others_write_compact_refresh_and_add_columns() {
    let mut twin = Twin::new(spec());
    let elsewhere = twin.store.owner.on_new_machine();
    let open = |client: Client| client.table("t").unwrap();
    let writers = [twin.table.clone(), twin.table.clone(), open(twin.store.owner.client()), open(elsewhere.client())];
    let (keeper, reader, running) =
        (open(twin.store.owner.client()), open(twin.store.owner.client()), AtomicUsize::new(4));
    std::thread::scope(|scope| {
        for (number, table) in (0..).zip(&writers) {
            let (spools, running): (Vec<_>, _) =
                ((0..ROUNDS).map(|round| twin.spool(&batch(number, round))).collect(), &running);
            scope.spawn(move || {
                let written = spools.into_iter().zip(0..).try_for_each(|(mut spool, round)| {
                    let options = if round % 2 == 0 { WriteOptions::new().tail() } else { WriteOptions::new() };
                    table.write_with(&mut spool, &options).map(drop)
                });
                running.fetch_sub(1, SeqCst);
                written.unwrap();
            });
        }
        scope.spawn(|| {
            for n in (0..3).take_while(|&n| n == 0 || running.load(SeqCst) > 0) {
                keeper.add_columns(&[Column::field(format!("more {n}"), Kind::Integer)]).unwrap();
            }
        });
        scope.spawn(|| {
            while running.load(SeqCst) > 0 {
                keeper.compact(Due::All).and_then(|_| keeper.refresh_rollups()).unwrap();
            }
        });
        let mut last = 0;
        while running.load(SeqCst) > 0 {
            let answer = reader.query(&Query::default().measure("bytes", Statistic::Count)).unwrap();
            let Value::Int(count) = answer.rows[0].values[0] else { panic!("{answer:?}") };
            assert!(count % 10 == 0 && count >= last, "{count} after {last}");
            assert_eq!(twin.scan(&reader, &Selection::all(), Order::Ascending).unwrap().len() % 10, 0);
            last = count;
        }
    });
    twin.insert_plain(
        &(0..4).flat_map(|writer| (0..ROUNDS).flat_map(move |round| batch(writer, round))).collect::<Vec<_>>(),
    );
    twin.check_all();
    let newest = Query::default().measure("more 0", Statistic::Count);
    assert_eq!(twin.table.query(&newest).unwrap().rows[0].values, [0.into()]);
}

#[test]
#[ignore = "a stock store has no rollups"]
fn a_new_column_and_a_refresh_of_the_rollups_do_not_fail_each_other_needs_extension() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", (0..3000).step_by(20)));
    // The error that TimescaleDB gives one of the two, once in dozens of races.
    twin.store_does(
        "CREATE SEQUENCE public.races; GRANT ALL ON public.races TO PUBLIC;
         CREATE FUNCTION public.lose_once() RETURNS trigger LANGUAGE plpgsql AS
         'BEGIN IF nextval(''public.races'') = 1 THEN RAISE internal_error USING MESSAGE = ''tuple concurrently deleted''; END IF; RETURN NULL; END';
         CREATE TRIGGER race BEFORE UPDATE ON timecrypt.catalog EXECUTE FUNCTION public.lose_once();
         CREATE TRIGGER race BEFORE INSERT ON $.refreshed EXECUTE FUNCTION public.lose_once()",
    );
    twin.add_column(&Column::field("first", Kind::Float8));
    twin.store_does("ALTER SEQUENCE public.races RESTART");
    twin.table.maintain().unwrap();
    assert_eq!(twin.store_says("SELECT last_value FROM public.races"), "2");

    let maintainer = twin.store.owner.client().table("t").unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| (0..8).for_each(|_| drop(maintainer.maintain().unwrap())));
        (0..8).for_each(|n| twin.add_column(&Column::field(format!("f{n}"), Kind::Float8)));
    });
    twin.check(&crate::scene::totals());
}
