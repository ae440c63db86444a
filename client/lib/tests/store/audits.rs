//! Audits of honest histories, and of what a store, a reader or a writer has changed.

use crate::scene::{kind, minute, row, rows, spec, totals};
use crate::sharing::*;
use crate::twin::Twin;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use std::ops::Range;
use std::time::Duration;
use timecrypt::audit::*;
use timecrypt::*;
use timecrypt_testkit::User;

pub const HOUR: Duration = Duration::from_secs(3600);

impl Twin {
    /// From a machine that has seen nothing, so that only the audit can notice anything.
    pub fn try_audit(&self, user: &User, checkpoint: Option<&Checkpoint>) -> Result<Report> {
        let machine = user.on_new_machine();
        let client = machine.client();
        client.home().trust(self.table.owner())?;
        client.auditor("t")?.audit(checkpoint)
    }

    pub fn audit(&self, checkpoint: Option<&Checkpoint>) -> Report {
        self.try_audit(&self.store.owner, checkpoint).unwrap()
    }

    pub fn auditor(&self) -> Auditor {
        self.store.owner.client().auditor("t").unwrap()
    }

    pub fn checkpoint(&self) -> Checkpoint {
        self.auditor().checkpoint().unwrap().0
    }

    #[track_caller]
    pub fn assert_sound(&self, checkpoint: Option<&Checkpoint>) -> Report {
        let report = self.audit(checkpoint);
        assert_eq!(report.faults, []);
        report
    }

    pub fn place(&self, host: &str, hours: i64) -> String {
        format!("stream = {} AND time = '{}'", self.stream(host), hour(hours))
    }
}

/// Checks that a fault says `what`, of this stream and of times around these hours.
#[track_caller]
pub fn assert_fault(report: &Report, what: &str, stream: Option<&str>, hours: Option<Range<i64>>) {
    let is_around = |times: &Range<Timestamp>, Range { start, end }: Range<i64>| {
        (hour(start - 1)..=hour(start)).contains(&times.start) && (hour(end)..=hour(end + 1)).contains(&times.end)
    };
    let is_it = |fault: &Fault| {
        (fault.what.contains(what) && fault.stream.as_deref() == stream)
            && hours.clone().is_none_or(|hours| fault.times.as_ref().is_some_and(|times| is_around(times, hours)))
    };
    assert!(report.faults.iter().any(is_it), "no {what:?} of {stream:?} in {hours:?}: {:#?}", report.faults);
}

fn flip(column: &str, at: &str) -> String {
    format!("{column} = set_byte({column}::bytea, {at}, get_byte({column}::bytea, {at}) # 1)")
}

#[test]
fn every_kind_of_honest_history_is_sound() {
    let mut twin = Twin::new(spec().epoch(24 * HOUR));
    let (outsider, first) = (twin.guest(Access::Read), twin.checkpoint());
    let doctor = twin.reader("doctor", &format!(r#""fields": ["bytes"], {}"#, during(10..30)));
    let coach = twin.reader("coach", r#""resolution": "6h""#);
    let device = twin.writer(&hosts(&["a"]));
    twin.write(&hours_of(&["a", "b"], 0..80));
    twin.table.refresh_rollups().unwrap();
    let second = twin.checkpoint();

    let replace = WriteOptions::new().existing(Existing::Replace);
    type Step<'a> = &'a dyn Fn(&mut Twin) -> Result<()>;
    let steps: [Step<'_>; 14] = [
        &|twin| twin.table.write_with(&mut twin.spool(&rows("a", [4900, 4901])), &WriteOptions::new().tail()).map(drop),
        &|twin| device.table().write(&mut twin.spool(&rows("a", [61, 2000, 5000]))).map(drop),
        &|twin| twin.table.compact(Due::All).map(drop),
        &|twin| twin.table.write_with(&mut twin.spool(&rows("b", [605, 790])), &replace).map(drop),
        &|twin| twin.table.delete(&hosts(&["b"]), minute(1430)..minute(1900)).map(drop),
        &|twin| {
            let mut spool = twin.spool(&[]);
            twin.edit(&rows("a", [3000]), &rows("b", [3001]), &mut spool)?;
            twin.table.write(&mut spool).map(drop)
        },
        &|twin| twin.table.reseal_envelopes(&Filter::all(), Leaks::Accept).map(drop),
        &|twin| twin.table.add_columns(&[Column::field("more", Kind::Numeric)]),
        &|twin| {
            let declared = "trend(load); histogram(bytes, linear 0 1200 4); filter(bytes > 500)";
            twin.table.add_statistics(&Declaration::parse_list(declared)?)
        },
        &|twin| twin.table.maintain().and_then(|_| twin.table.roll_up(hour(24)..hour(48), Some(3 * HOUR))).map(drop),
        &|twin| twin.table.revoke("doctor", &doctor.key.into()).and_then(|_| twin.table.revoke_writer(device.key)),
        &|twin| twin.table.rekey().and_then(|_| twin.table.maintain()).map(drop),
        &|twin| {
            let client = twin.store.owner.client();
            client
                .reset_table("t", Restored::KeepGrants)
                .and_then(|()| client.table("t"))
                .map(|table| twin.table = table)
        },
        &|twin| {
            twin.table.set_retention(Some(&"points 1d, 1d forever".parse()?))?;
            twin.table.maintain().map(drop)
        },
    ];
    let mut reports = Vec::new();
    for (number, step) in steps.into_iter().enumerate() {
        step(&mut twin).unwrap_or_else(|error| panic!("step {number}: {error}"));
        let guest = [&outsider, &doctor, &coach, &device][number % 4];
        for (user, checkpoint) in [(&*guest.user, &first), (&twin.store.owner, &second)] {
            let report =
                twin.try_audit(user, Some(checkpoint)).unwrap_or_else(|error| panic!("step {number}: {error}"));
            assert_eq!(report.faults, [], "step {number}");
            reports.push(report);
        }
    }
    let stored = "SELECT count(*) FROM (SELECT stream, chain, seq FROM $.chunks UNION SELECT stream, chain, seq FROM $.digests) r";
    assert_eq!(reports[27].records.to_string(), twin.store_says(stored));
    // Only "b" has envelopes at first, since the device seals those of "a".
    let has_rollups = !timecrypt_testkit::is_stock();
    let [keyless, keyed] = [&reports[0], &reports[1]].map(|r| (r.recomputed, r.envelopes, r.rollups > 0, r.queued > 0));
    assert_eq!((keyless, keyed), ((0, 0, has_rollups, true), (160, 13, has_rollups, false)));

    let decisions: Vec<_> = reports[27].decisions.iter().map(|d| (d.what.clone(), d.is_after_checkpoint)).collect();
    for (verb, is_after) in [("granted view \"doctor\" to", false), ("revoked view \"doctor\" from", true)] {
        assert!(decisions.contains(&(format!("{verb} {}", doctor.key), is_after)), "{decisions:#?}");
    }
}

#[test]
fn audits_and_checkpoints_hold_while_writers_write() {
    let twin = Twin::with_hours(&["a"], 0..2);
    let writers = [0, 1, 2].map(|n| {
        let spools: Vec<_> =
            (0..12).map(|k| twin.spool(&[row("a", 200 + k, n), row(&format!("{n} {}", k / 4), k, n)])).collect();
        let table = twin.store.owner.client().table("t").unwrap();
        std::thread::spawn(move || {
            for mut spool in spools {
                table.write_with(&mut spool, &WriteOptions::new().tail()).unwrap();
                table.compact(Due::All).unwrap();
            }
        })
    });
    let (auditor, mut earlier) = (twin.auditor(), twin.checkpoint());
    loop {
        let (is_last, later) = (writers.iter().all(|writer| writer.is_finished()), twin.checkpoint());
        assert_eq!(auditor.audit(Some(&earlier)).unwrap().faults, []);
        auditor.prove_consistency(&earlier, &later).unwrap();
        earlier = later;
        if is_last {
            break writers.into_iter().for_each(|writer| writer.join().unwrap());
        }
    }
}

#[test]
fn each_fault_of_a_store_is_named_without_any_key() {
    let mut twin = Twin::with_hours(&["a", "b"], 0..50);
    twin.reader("v", "");
    twin.table.maintain().unwrap();
    twin.save("old");
    twin.write(&rows("a", [3100]));
    twin.checkpoint();
    let (outsider, rollups) = (twin.guest(Access::Read), twin.rollup_tables());
    let (here, day, id) = (twin.place("a", 12), twin.place("a", 24), twin.table.streams());
    let id = id.iter().find(|stream| *stream.tag("host") == "a".into()).unwrap().id().to_string();
    let (a, of_a) = (Some(&*id), format!("stream = '{id}'"));
    let set = |relation: &str, change: &str, place: &str| format!("UPDATE {relation} SET {change} WHERE {place}");
    let node = format!("{of_a} AND (first_seq, last_seq) = (25, 48)");
    let old_head = format!("head = (SELECT head FROM old_heads WHERE {of_a})");
    let mut cases = vec![
        (set("$.chunks", &flip("load", "3"), &here), "A chunk is not", a, Some(12..13)),
        (set("$.chunks", "bytes = NULL", &here), "A chunk is not", a, Some(12..13)),
        (set("$.digests", "load = bytes", &here), "A digest is not", a, Some(12..13)),
        (set("$.digests", &flip("extremes[3]", "5"), &here), "A digest is not", a, Some(12..13)),
        (format!("DELETE FROM $.chunks WHERE {here}"), "Chunks that the head calls live", a, Some(12..13)),
        (format!("DELETE FROM $.digests WHERE {here}"), "Digests that the head calls live", a, Some(12..13)),
        (format!("DELETE FROM $.chunks WHERE {of_a}"), "Chunks that the head calls live", a, Some(0..52)),
        (format!("INSERT INTO $.chunks SELECT * FROM $.chunks WHERE {here}"), "twice", a, Some(12..13)),
        (set("$.chunks", "time = time + '3h'", &here), "another time", a, Some(15..16)),
        (set("$.chunks", "seq = 999", &here), "different positions", a, Some(12..13)),
        (set("$.digests", &flip("digests_proof", "9"), &here), "proofs", a, Some(12..13)),
        (set("$.nodes", &flip("children", "40"), &node), "A node is not", a, Some(24..48)),
        (set("$.nodes", &flip("extremes[3]", "5"), &node), "A node is not", a, Some(24..48)),
        (format!("DELETE FROM $.nodes WHERE {node}"), "node that the head leads to", a, Some(24..48)),
        (set("$.heads", &old_head, &of_a), "not the last one", a, None),
        (set("$.heads", &flip("head", "30"), &of_a), "A head", a, None),
        (format!("DELETE FROM $.heads WHERE {of_a}"), "head of a stream is missing", a, None),
        ("DELETE FROM $.pieces".into(), "is incomplete", None, None),
        (set("$.batches", &flip("batch", "length(batch) - 1"), "true"), "wrong signature", None, None),
        (set("$.batches", "heads = heads[2:]", "true"), "is incomplete", None, None),
        (set("$.tree", &flip("hash", "0"), "true"), "tree of the history", None, None),
        (set("$.tokens", &flip("token", "9"), "true"), "The token", None, None),
    ];
    match rollups.first() {
        Some(daily) => cases.extend([
            (set(daily, "load = bytes", &day), "not the sum", a, Some(24..48)),
            (format!("INSERT INTO {daily} SELECT * FROM {daily} WHERE {day}"), "twice", a, Some(24..48)),
        ]),
        None => cases.push((set("$.nodes", "digests[3] = digests[4]", &node), "A node is not", a, Some(24..48))),
    }
    // Shards rightly have records twice, or that no head names.
    cases.retain(|(_, what, ..)| !(timecrypt_testkit::has_shards() && ["twice", "different positions"].contains(what)));
    twin.for_each_undoing(cases, |twin, (sql, what, stream, hours)| {
        twin.store_does(&sql);
        let report = twin.try_audit(&outsider.user, None).unwrap_or_else(|error| panic!("{sql}: {error}"));
        assert_fault(&report, what, stream, hours);
        assert!(report.faults.iter().all(|fault| stream.is_none() || fault.stream.as_deref() == stream), "{sql}");
    });
    assert_eq!(twin.try_audit(&outsider.user, None).unwrap().faults, []);

    twin.table.set_access(&outsider.user.role, Access::None).unwrap();
    assert_eq!(kind(twin.try_audit(&outsider.user, None)), NOT_GRANTED);
}

#[test]
fn what_a_reader_forges_with_the_store_fails_a_query_and_an_audit_without_keys() {
    let mut twin = Twin::new(spec());
    twin.write(&(0..50).map(|hours| row("a", hours * 60, 1)).collect::<Vec<_>>());
    twin.table.refresh_rollups().unwrap();
    let (outsider, rollups, id) = (twin.guest(Access::Read), twin.rollup_tables(), twin.table.streams()[0].id());
    let cases =
        [("$.digests", 12..13, "A digest is not"), ("chunks", 5..6, "A chunk is not"), ("nodes", 24..48, "node")];
    let cases = cases.into_iter().chain(rollups.first().map(|daily| (&daily[..], 24..48, "not the sum")));
    twin.for_each_undoing(cases, |twin, (relation, hours, what)| {
        let (place, mut question) = (twin.place("a", hours.start), totals().during(hours.clone()));
        question.measures.push(("bytes".into(), Statistic::Max));
        match relation {
            "chunks" => {
                twin.forge_chunk(&place);
                question.to = Some(minute(hours.start * 60 + 1));
            }
            "nodes" => twin.forge_summary("first_seq = 25 AND last_seq = 48"),
            _ => twin.forge_sum(relation, &place),
        }
        assert_eq!(kind(twin.table.query(&question.query())), UNVERIFIED, "{relation}");
        assert_fault(&twin.try_audit(&outsider.user, None).unwrap(), what, Some(&id.to_string()), Some(hours));
    });
}

#[test]
fn a_writer_whose_digests_or_envelopes_are_false_is_caught_with_keys() {
    let mut twin = Twin::new(spec());
    twin.write(&[row("a", 60, 1)]);
    twin.reader("v", r#""resolution": "1d""#);
    twin.table.seal_envelopes(&Filter::all(), Closing::Idle).unwrap();
    let (outsider, place) = (twin.guest(Access::Read), twin.place("a", 1));
    assert_eq!(twin.assert_sound(None).envelopes, 1);
    twin.for_each_undoing([()], |twin, ()| {
        twin.owner_signs(|draft| draft.head.spans.clear());
        assert_fault(&twin.audit(None), "not the total", Some("host=a (envelopes per 1d)"), Some(0..24));
    });

    // Without the first batch, the next one is the first to sign the record.
    twin.store_does(
        "TRUNCATE $.history, $.tree, $.queued, $.batches, $.pieces; DELETE FROM $.directory WHERE position > 1",
    );
    twin.store_does(&format!(
        "DELETE FROM $.heads WHERE stream <> {}; UPDATE $.heads SET version = 0",
        twin.stream("a")
    ));
    twin.forge_sum("$.digests", &place);
    let (leaves, root) = twin.mend(&place);
    twin.owner_signs(|draft| {
        draft.head.spans[0].root = root;
        (draft.head.previous, draft.head.counters, draft.leaves) = ([0; 32], vec![(0, 1)], leaves)
    });
    assert_eq!(twin.try_audit(&outsider.user, None).unwrap().faults, []);
    assert_fault(&twin.audit(None), "not those of its points", Some("host=a"), Some(1..2));
}

/// The store's functions are replaced, so that nothing depends on its own checks.
#[test]
fn no_reply_makes_an_auditor_panic() {
    let mut twin = Twin::with_hours(&["a"], 22..26);
    twin.table.maintain().unwrap();
    let (checkpoint, auditor, mut rng) = (twin.checkpoint(), twin.auditor(), StdRng::seed_from_u64(7));
    let (id, stream) = ("timecrypt.table_id('t')", twin.stream("a"));
    twin.store_does(&format!(
        "CREATE TABLE $.good_history AS SELECT * FROM timecrypt.read_history({id}) WITH ORDINALITY;
         CREATE TABLE $.good_stream AS SELECT * FROM timecrypt.read_stream({id}, {stream}) WITH ORDINALITY;
         CREATE TABLE $.bad_history AS TABLE $.good_history; CREATE TABLE $.bad_stream AS TABLE $.good_stream;
         GRANT SELECT ON $.bad_history, $.bad_stream TO PUBLIC;
         CREATE OR REPLACE FUNCTION timecrypt.read_history(table_id bytea, only_position bigint DEFAULT NULL)
         RETURNS TABLE (place bigint, kind integer, body bytea) LANGUAGE sql
         AS 'SELECT place, kind, body FROM $.bad_history ORDER BY ordinality';
         CREATE OR REPLACE FUNCTION timecrypt.read_stream(table_id bytea, stream uuid)
         RETURNS TABLE (kind integer, seconds bigint, level bigint, chain bigint, seq bigint, parts bytea[],
                        chunks bytea[], digests bytea[], extremes bytea[])
         LANGUAGE sql AS 'SELECT kind, seconds, level, chain, seq, parts, chunks, digests, extremes
                          FROM $.bad_stream ORDER BY ordinality'"
    ));
    assert_eq!(auditor.audit(Some(&checkpoint)).unwrap().faults, []);

    let numbers = ["NULL", "0", "1", "2", "4", "-1", "2147483647", "9223372036854775807", "-9223372036854775807"];
    let columns = [
        ("history", &["ordinality", "place", "kind"][..], &["body"][..]),
        (
            "stream",
            &["ordinality", "seconds", "level", "seq", "kind"],
            &["parts[1]", "parts[2]", "parts[3]", "chunks[1]", "digests[1]", "digests[4]", "extremes[3]"],
        ),
    ];
    let mut noticed = 0;
    for round in 0..200 {
        let (name, counts, cells) = columns[round % 2];
        let (count, cell) = (counts[rng.random_range(0..counts.len())], cells[rng.random_range(0..cells.len())]);
        let at = format!("{} % length({cell})", rng.random_range(0..999));
        let change = match rng.random_range(0..5) {
            0 | 1 => format!("{count} = {}", numbers[rng.random_range(0..if count == "kind" { 7 } else { 9 })]),
            2 => format!("{cell} = substr({cell}, 1, {at})"),
            _ => format!("{cell} = set_byte({cell}, {at}, {})", rng.random::<u8>()),
        };
        let row = format!("1 + {} % (SELECT count(*) FROM $.good_{name})", rng.random_range(0..999));
        twin.store_does(&format!("UPDATE $.bad_{name} SET {change} WHERE ordinality = {row}"));
        match auditor.audit(Some(&checkpoint)) {
            Ok(report) => noticed += report.faults.iter().map(Fault::to_string).take(1).count(),
            Err(error) => noticed += usize::from(kind::<()>(Err(error)) == UNVERIFIED),
        }
        twin.store_does(&format!("DELETE FROM $.bad_{name}; INSERT INTO $.bad_{name} TABLE $.good_{name}"));
    }
    assert!(noticed > 100, "{noticed}");
}
