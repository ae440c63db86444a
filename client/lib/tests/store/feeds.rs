//! Small commits go to feeds. Readers, changes and compaction see their rows as those of records, and a
//! store can neither change nor hide one.

use crate::scene::{kind, minute, refusals, row, rows, spec, totals};
use crate::sharing::{hosts, hourly};
use crate::twin::{Question, Row, Twin};
use rand::prelude::*;
use std::time::Duration;
use timecrypt::*;
use timecrypt_testkit::proxy::Loss;
use timecrypt_testkit::tape::{Served, Tape};

const UNVERIFIED: Option<ErrorKind> = Some(ErrorKind::Unverified);

/// A row of each of 121 streams, which takes a slab with sheets.
fn wide(at: i64) -> Vec<Row> {
    (0..120).map(|host| row(&format!("host {host}"), at, at + host)).chain(rows("a", [at])).collect()
}

impl Twin {
    fn feed_by(&mut self, table: &Table, rows: &[Row]) {
        table.write_with(&mut self.spool(rows), &WriteOptions::new().tail()).unwrap();
        self.insert_plain(rows);
    }

    pub fn feed(&mut self, rows: &[Row]) {
        self.feed_by(&self.table.clone(), rows);
    }

    fn slabs(&mut self) -> u64 {
        self.store_says("SELECT count(*) FROM $.slabs WHERE sheet = -1").parse().unwrap()
    }

    /// Records, and then three small slabs and three wide ones.
    fn fed() -> Self {
        let mut twin = Self::new(spec());
        twin.write(&[wide(0), rows("a", 600..800)].concat());
        for at in [730, 731, 3000] {
            twin.feed(&wide(at));
            twin.feed(&rows("a", [at + 5]));
        }
        twin
    }
}

#[test]
fn a_commit_changes_no_head_and_takes_one_statement() {
    let mut twin = Twin::fed();
    let (proxy, table) = twin.behind_proxy();
    let state = "SELECT (SELECT sum(version) FROM $.heads) || ' ' || (SELECT count(*) FROM $.chunks)";
    let (before, statements) = (twin.store_says(state), proxy.statements());
    twin.feed_by(&table, &wide(3100));
    assert_eq!((proxy.statements() - statements, twin.store_says(state), twin.slabs()), (1, before, 7));

    let truth = twin.truth();
    assert_eq!(twin.table.compact(Due::Ripe).unwrap().rows, 4 * 121 + 3);
    assert_eq!((twin.truth(), twin.store_says("SELECT count(*) FROM $.slabs")), (truth, "1".into()));
    twin.feed(&wide(3101));
    assert_eq!(twin.table.compact(Due::Ripe).unwrap().rows, 0);
    twin.check_all();
    twin.audit_by(&twin.store.owner.client());
}

#[test]
fn a_warm_read_fetches_only_what_is_new_and_is_never_stale() {
    let mut twin = Twin::fed();
    let [cold, warm] = [(); 2].map(|()| twin.check(&totals()).read);
    assert!(warm.bytes < cold.bytes / 100 && (warm.chunks, warm.sums) == (0, 0), "{cold:?} {warm:?}");

    let elsewhere = twin.store.owner.on_new_machine();
    let other = elsewhere.client().table("t").unwrap();
    twin.feed_by(&other, &rows("a", [3001]));
    assert_eq!(twin.check(&totals()).read.chunks, 2);
    for step in 0..4 {
        twin.truth();
        twin.check_scan(&twin.table.clone(), &Question::default(), Order::Latest);
        match step {
            0 => twin.write_by(&other, &rows("a", [4000])),
            1 => drop(other.compact(Due::All).unwrap()),
            2 => twin.feed_by(&other, &wide(4001)),
            _ => {}
        }
    }
    for (bytes, is_warm) in [(0, false), (10_000, false), (1 << 20, true)] {
        twin.client.set_cache_size(bytes);
        let [_, again] = [(); 2].map(|()| twin.check(&totals()).read);
        assert_eq!(again.sums == 0, is_warm, "{bytes}");
    }
}

#[test]
fn the_latest_rows_are_found_in_slabs_that_came_in_any_order() {
    let mut twin = Twin::fed();
    for times in [vec![3020], vec![3010, 3030], vec![3030], vec![3015], vec![3031], vec![3012]] {
        twin.feed(&rows("a", times));
        for to in [3016, 3031, 9000] {
            let question = Question { to: Some(minute(to)), ..Question::default() };
            twin.check_scan(&twin.table.clone(), &question, Order::Latest);
            twin.check_scan(&twin.table.clone(), &question, Order::Descending);
        }
    }
}

#[test]
fn changed_slabs_are_noticed_cold_and_do_no_harm_warm() {
    let mut twin = Twin::fed();
    twin.save("start");
    let truth = twin.truth();
    let flip = |at: &str, of: &str| {
        format!("UPDATE $.slabs SET body = set_byte(body, {at}, get_byte(body, {at}) # 1) WHERE {of}")
    };
    for sql in [
        flip("length(body) - 1", "sheet >= 0 AND number = 3"),
        flip("length(body) - 70", "sheet = -1 AND number = 2"),
        flip("length(body) - 70", "sheet = -1 AND number = 6"),
        "DELETE FROM $.slabs WHERE sheet = 0 AND number = 1".into(),
        "DELETE FROM $.slabs WHERE number = 1".into(),
        "DELETE FROM $.slabs WHERE number = 4".into(),
        "DELETE FROM $.tracks".into(),
        "UPDATE $.tracks SET number = 5".into(),
        "UPDATE $.slabs SET body = (SELECT body FROM $.slabs WHERE sheet = 0 AND number = 1) WHERE sheet = 0 AND number = 3".into(),
        "UPDATE $.slabs SET body = (SELECT body FROM $.slabs WHERE number = 2) WHERE number = 4".into(),
    ] {
        twin.store_does(&sql);
        refusals(&sql, twin.read(&twin.table), &truth);
        let cold = twin.store.owner.client().table("t").unwrap();
        assert!(refusals(&sql, twin.read(&cold), &truth) > 0, "not noticed: {sql}");
        assert_eq!(kind(cold.compact(Due::All)).filter(|_| twin.slabs() > 1), UNVERIFIED, "{sql}");
        let report = twin.store.owner.client().auditor("t").unwrap().audit(None).unwrap();
        assert!(!report.faults.is_empty(), "{sql}");
        twin.restore("start");
        assert_eq!(refusals("nothing", twin.read(&twin.table), &truth), 0);
    }

    twin.store_does(&flip("length(body) - 1", "number = 6"));
    let new_machine = twin.store.owner.on_new_machine();
    assert_eq!(kind(new_machine.client().table("t").unwrap().query(&totals().query())), UNVERIFIED, "a signature");
}

#[test]
fn mutated_slabs_and_sheets_give_the_right_answer_or_none() {
    let (mut twin, mut rng) = (Twin::fed(), StdRng::seed_from_u64(crate::replies::setting("TIMECRYPT_SEED", 0)));
    let (truth, tape) = (twin.check(&totals()).rows, Tape::live(&twin.store.owner.url));
    let client = Client::new(Home::open(twin.store.owner.home()).unwrap(), tape.address());
    let (mut table, mut refused) = (client.table("t").unwrap(), 0);
    let wanted = crate::replies::setting("TIMECRYPT_MUTATIONS", 10_000) / 50;
    for number in 0..wanted {
        // Every other reader is warm.
        if number % 2 == 0 {
            client.set_cache_size(0);
            client.set_cache_size(1 << 20);
            table = client.table("t").unwrap();
        }
        let (mut rng, name) =
            (StdRng::seed_from_u64(rng.random()), *["read_feeds", "read_sheets"].choose(&mut rng).unwrap());
        tape.play(move |reply| {
            let mut rows = Some(reply.rows.clone()).filter(|_| reply.sql.contains(name))?;
            let [a, b] = [(); 2].map(|()| rng.random_range(0..rows.len()));
            match rng.random_range(0..5) {
                0 => drop(rows.remove(a)),
                1 => rows.insert(a, rows[b].clone()),
                2 => rows.swap(a, b),
                3 => rows.truncate(a),
                _ => crate::mutations::flip(&mut rows[a][0], &mut rng),
            }
            Some(Served::Bytes(reply.with_rows(&rows)))
        });
        match table.query(&totals().query()) {
            Ok(answer) => assert_eq!(answer.rows, truth, "number {number}"),
            Err(error) => refused += u64::from(kind::<()>(Err(error)) == UNVERIFIED),
        }
        tape.play(|_| None);
        assert_eq!(table.query(&totals().query()).unwrap().rows, truth, "after number {number}");
    }
    assert!(refused > wanted / 4, "{refused} of {wanted}");
}

#[test]
fn a_head_from_before_compaction_does_not_pass_with_the_slabs_after_it() {
    let mut twin = Twin::fed();
    twin.save("old");
    twin.table.compact(Due::All).unwrap();
    twin.feed(&rows("a", [4000]));
    twin.store_does("INSERT INTO $.slabs TABLE old_slabs ON CONFLICT DO NOTHING");
    twin.restore_only("old", &["heads", "chunks", "digests", "nodes"]);
    for sql in ["SELECT", "DELETE FROM $.slabs WHERE number < 6"] {
        twin.store_does(sql);
        let new_machine = twin.store.owner.on_new_machine();
        assert_eq!(kind(new_machine.client().table("t").unwrap().query(&totals().query())), UNVERIFIED, "{sql}");
    }
}

#[test]
fn a_revoked_writer_adds_no_slab_and_its_rows_stay() {
    let mut twin = Twin::new(spec());
    twin.write(&[rows("a", [0]), rows("b", [0])].concat());
    let writer = twin.writer(&hosts(&["a"]));
    let table = writer.table();
    (1..4).for_each(|at| twin.feed_by(&table, &rows("a", [at])));
    assert_eq!(
        kind(table.write_with(&mut twin.spool(&rows("b", [1])), &WriteOptions::new().tail())),
        Some(ErrorKind::NotGranted)
    );

    // The store takes one more from a writer that it has kept in the past, and shows that after the revocation.
    twin.save("before");
    table.write_with(&mut twin.spool(&rows("a", [4])), &WriteOptions::new().tail()).unwrap();
    twin.save("longer");
    twin.restore("before");
    twin.table.revoke_writer(writer.key).unwrap();
    twin.check_all();
    twin.save("revoked");
    twin.restore_only("longer", &["tracks", "slabs"]);
    let new_machine = twin.store.owner.on_new_machine();
    for user in [&twin.store.owner, &new_machine] {
        assert_eq!(kind(user.client().table("t").unwrap().query(&totals().query())), UNVERIFIED);
    }
    // Its own home knows that the owner was not shown that slab.
    twin.restore("revoked");
    assert_eq!(kind(table.refresh()), UNVERIFIED);

    twin.table.compact(Due::All).unwrap();
    twin.store_does("DELETE FROM $.slabs; DELETE FROM $.tracks");
    twin.check_on(&new_machine.client().table("t").unwrap(), &totals());
}

#[test]
fn a_view_opens_only_its_own_parcels() {
    let mut twin = Twin::fed();
    let of_points = twin.reader("points", &format!(r#""fields": ["bytes"], "by": "host", "to": "{}""#, minute(780)));
    let of_statistics = twin.reader("statistics", r#""stats": ["count", "sum", "avg", "min", "max", "stddev"]"#);
    twin.feed(&wide(732));
    twin.check_on(&of_points.table(), &Question { to: Some(minute(780)), ..totals() });
    assert_eq!(
        kind(of_points.table().query(&Question::of("load", &[Statistic::Sum]).query())),
        Some(ErrorKind::NotGranted)
    );

    assert_eq!(of_statistics.table().query(&totals().query()).unwrap().notes, [Note::Uncompacted(minute(720))]);
    twin.table.compact(Due::All).unwrap();
    assert_eq!(twin.check_on(&of_statistics.table(), &totals()).notes, []);
}

#[test]
fn a_deletion_takes_rows_that_no_record_has_held_and_an_audit_lists_it() {
    let mut twin = Twin::fed();
    assert_eq!(twin.table.delete(&hosts(&["a", "host 1"]), minute(3000)..minute(3002)).unwrap(), 2);
    twin.store_does(&format!("DELETE FROM plain WHERE host IN ('a', 'host 1') AND time = '{}'", minute(3000)));
    twin.check_all();
    let changes = twin.store.owner.client().auditor("t").unwrap().audit(None).unwrap().changes;
    let changes: Vec<_> = changes.iter().map(|change| (change.reason, change.times.clone())).collect();
    assert_eq!(changes, [(); 2].map(|()| (audit::Reason::Correction, minute(3000)..minute(3060))));

    // Rows that are fed to its window while a deletion waits in a spool stay.
    twin.feed(&rows("a", [3010, 3011]));
    let (mut spool, selection) = (twin.spool(&[]), Selection::all().tag("host", ["a"]).from(minute(3011)));
    assert_eq!(twin.client.snapshot().deletion(&twin.table, &selection).unwrap().apply(&mut spool).unwrap(), 1);
    twin.store_does(&format!("DELETE FROM plain WHERE host = 'a' AND time >= '{}'", minute(3011)));
    twin.feed(&rows("a", [3009, 3012]));
    twin.table.write(&mut spool).unwrap();
    twin.check_all();
}

#[test]
fn a_lost_slab_is_stored_once() {
    let mut twin = Twin::fed();
    let (proxy, table) = twin.behind_proxy();
    for (at, (loss, stays_down)) in
        (4000..).zip([Loss::Request, Loss::Acknowledgement].into_iter().flat_map(|loss| [(loss, false), (loss, true)]))
    {
        let mut spool = twin.spool(&rows("a", [at]));
        proxy.lose_commit(loss, stays_down);
        let result = table.write_with(&mut spool, &WriteOptions::new().tail());
        assert!(!proxy.awaits_commit() && result.is_err() == stays_down, "{loss:?}: {result:?}");
        // Meanwhile the home goes on, on another track, and absorbs what there is.
        twin.feed(&rows("a", [at + 100]));
        twin.table.compact(Due::All).unwrap();
        proxy.resume();
        table.write_with(&mut spool, &WriteOptions::new().tail()).unwrap();
        twin.insert_plain(&rows("a", [at]));
        twin.check_all();
    }
}

#[test]
fn writers_of_two_machines_feed_beside_compaction_and_a_reader_sees_whole_commits() {
    let mut twin = Twin::fed();
    let (elsewhere, before) = (twin.store.owner.on_new_machine(), twin.check(&totals()).rows.len());
    let commit = |writer: i64, at: i64| [row("host 1", 5000 + at, writer), row("host 2", 5000 + at, -writer)];
    let recent = Question { from: Some(minute(5000)), ..Question::of("bytes", &[Statistic::Sum]) };
    let (owner, columns, table) = (&twin.store.owner, &twin.columns, &twin.table);
    std::thread::scope(|scope| {
        let writers = Vec::from_iter((1..7).map(|writer| {
            let table = if writer % 2 == 0 { owner } else { &elsewhere }.client().table("t").unwrap();
            scope.spawn(move || {
                for at in 0..40 {
                    let mut spool = Spool::new(columns).unwrap();
                    commit(writer, at)
                        .iter()
                        .for_each(|(time, values)| spool.push(*time, &values[..1], &values[1..]).unwrap());
                    table.write_with(&mut spool, &WriteOptions::new().tail()).unwrap();
                }
            })
        }));
        while !writers.iter().all(|writer| writer.is_finished()) {
            let sum = &table.query(&recent.query()).unwrap().rows[0].values[0];
            assert!(sum.is_null() || sum.to_string() == "0", "{sum}");
            table.compact(Due::All).unwrap();
        }
    });
    twin.insert_plain(&Vec::from_iter((1..7).flat_map(|writer| (0..40).flat_map(move |at| commit(writer, at)))));
    assert_eq!(twin.check(&totals()).rows.len(), before);
    twin.check_all();
}

#[test]
fn slabs_vouch_for_their_streams_alone() {
    let mut twin = Twin::new(spec());
    (0..2).for_each(|at| twin.feed(&[rows("a", [at]), rows("b", [at])].concat()));
    std::thread::sleep(Duration::from_secs(3));
    let fed_at = Timestamp::now();
    twin.feed(&rows("a", [6000]));
    let age = |host: &str| {
        let max_age = Duration::from_micros((Timestamp::now().micros() - fed_at.micros()) as u64 + 2_500_000);
        let past = Selection::all().tag("host", [host]).to(minute(60)).max_age(max_age);
        [
            kind(twin.table.query(&Query::new(past.clone()).measure("time", Statistic::Count))),
            kind(twin.table.scan(&past, &[], Order::Any)),
        ]
    };
    assert_eq!([age("a"), age("b")], [[None; 2], [Some(ErrorKind::Stale); 2]]);
}

#[test]
fn a_writer_bounds_its_own_feed() {
    let mut twin = Twin::new(spec());
    (0..130).for_each(|at| twin.feed(&rows("a", (0..40).map(|n| at * 40 + n))));
    assert!(twin.slabs() < 65, "{}", twin.slabs());
    twin.check_all();
}

#[test]
fn an_append_only_table_has_all_its_rows_in_its_history() {
    let mut twin = Twin::fed();
    twin.table.make_append_only(Duration::from_secs(3600)).unwrap();
    twin.feed(&rows("a", [4000]));
    twin.store_does("DELETE FROM $.slabs; DELETE FROM $.tracks");
    twin.check_all();
    twin.audit_by(&twin.store.owner.client());
}

#[test]
fn a_writer_that_knows_of_a_slab_that_a_restore_has_lost_adds_none_on_another_track() {
    let mut twin = Twin::fed();
    let feed_on = |twin: &Twin, track: usize, at: i64| {
        let mut others = twin.take_all_tracks();
        others.remove(track);
        twin.table.write_with(&mut twin.spool(&rows("a", [at])), &WriteOptions::new().tail())
    };
    twin.save("backup");
    feed_on(&twin, 62, 4000).unwrap();
    twin.restore("backup");
    assert_eq!((kind(feed_on(&twin, 63, 4001)), twin.slabs()), (UNVERIFIED, 6));
    twin.client.reset_table("t", Restored::RefuseGrants).unwrap();
    twin.check_on(&twin.client.table("t").unwrap(), &totals());
}

#[test]
fn a_writer_adds_no_slab_under_a_directory_that_a_reset_has_replaced_by_one_as_long() {
    let mut twin = Twin::fed();
    twin.save("backup");
    [3600, 7200].into_iter().for_each(|seconds| twin.table.set_heartbeat(Some(Duration::from_secs(seconds))).unwrap());
    let (length, elsewhere) = (twin.store_says("SELECT count(*) FROM $.directory"), twin.store.owner.on_new_machine());
    twin.restore("backup");
    elsewhere.client().reset_table("t", Restored::RefuseGrants).unwrap();
    assert_eq!(twin.store_says("SELECT count(*) FROM $.directory"), length);
    twin.feed(&rows("a", [4000]));
    twin.check_on(&elsewhere.client().table("t").unwrap(), &totals());
}

#[test]
fn a_slab_after_a_restore_that_only_took_heads_back_counts_once_the_table_is_reset() {
    let mut twin = Twin::fed();
    twin.save("backup");
    for at in 5000..5004 {
        twin.table.write(&mut twin.spool(&rows("a", [at]))).unwrap();
    }
    twin.restore("backup");
    if twin.table.write_with(&mut twin.spool(&rows("a", [4000])), &WriteOptions::new().tail()).is_ok() {
        twin.insert_plain(&rows("a", [4000]));
    }
    twin.client.reset_table("t", Restored::RefuseGrants).unwrap();
    twin.check_on(&twin.client.table("t").unwrap(), &totals());
}

#[test]
fn the_cache_keeps_no_head_of_a_state_that_a_reset_has_abandoned() {
    let mut twin = Twin::fed();
    twin.table.compact(Due::All).unwrap();
    twin.save("backup");
    let beat = |table: &Table, seconds| table.set_heartbeat(Some(Duration::from_secs(seconds))).unwrap();
    (3600..3604).for_each(|seconds| beat(&twin.table, seconds));
    twin.table.write(&mut twin.spool(&rows("a", [5000]))).unwrap();
    let of_a = Question::of_hosts(&totals(), &["a"]);
    twin.table.query(&of_a.query()).unwrap();
    twin.restore("backup");
    twin.client.reset_table("t", Restored::RefuseGrants).unwrap();
    let elsewhere = twin.store.owner.on_new_machine();
    (7200..7206).for_each(|seconds| beat(&elsewhere.client().table("t").unwrap(), seconds));

    // The store then says that the head is the one that the client has.
    let table = twin.client.table("t").unwrap();
    twin.store_does(&format!("DELETE FROM $.heads WHERE stream = {}", twin.stream("a")));
    assert_eq!(kind(table.query(&of_a.query())), UNVERIFIED);
}

#[test]
fn a_machine_goes_on_after_another_has_taken_its_track_and_absorbed_it() {
    let mut twin = Twin::fed();
    let elsewhere = twin.store.owner.on_new_machine();
    let other = elsewhere.client().table("t").unwrap();
    (4000..4005).for_each(|at| twin.feed_by(&other, &rows("a", [at])));
    other.compact(Due::All).unwrap();
    twin.feed(&rows("a", [4005]));
    twin.check_all();
}

#[test]
fn new_envelopes_have_the_rows_that_wait_in_feeds() {
    let mut twin = Twin::new(spec());
    twin.write(&rows("a", 600..800));
    [5, 1000, 2000].into_iter().for_each(|at| twin.feed(&rows("a", [at])));
    let table = twin.reader("v", r#""resolution": "1h""#).table();
    twin.check_as(&table, &hourly(), &hourly().during(0..33));
    assert_eq!(twin.table.compact(Due::All).unwrap().rows, 0);
    twin.check_all();
    twin.audit_by(&twin.store.owner.client());
}

#[test]
fn a_deletion_of_several_streams_after_one_of_a_fed_row_meets_no_conflict() {
    let mut twin = Twin::fed();
    let (mut spool, snapshot) = (twin.spool(&[]), twin.client.snapshot());
    for selection in
        [Selection::all().tag("host", ["a"]).from(minute(730)).to(minute(731)), Selection::all().from(minute(720))]
    {
        let deletion = snapshot.deletion(&twin.table, &selection.with_pending(&spool, Mark::END)).unwrap();
        deletion.apply(&mut spool).unwrap();
    }
    drop(snapshot);
    twin.store_does(&format!("DELETE FROM plain WHERE time >= '{}'", minute(720)));
    twin.feed(&rows("a", [3]));
    twin.table.write(&mut spool).unwrap();
    twin.check_all();
}
