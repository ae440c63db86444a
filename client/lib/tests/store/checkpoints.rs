//! What a checkpoint holds an owner to, and proofs about it.

use crate::audits::{HOUR, assert_fault};
use crate::rogue::{COMPACTION, Draft, RETENTION};
use crate::scene::{kind, minute, row, rows, spec};
use crate::sharing::*;
use crate::twin::{Twin, at};
use openssl::sha::sha256;
use timecrypt::audit::*;
use timecrypt::*;

const A: Option<&str> = Some("host=a");

fn reasons(report: &Report) -> Vec<Reason> {
    report.changes.iter().map(|change| change.reason).collect()
}

/// A record of one row in each of these hours.
fn sparse(hours: std::ops::Range<i64>) -> Twin {
    let mut twin = Twin::new(spec());
    twin.write(&hours.map(|hours| row("a", hours * 60, 1)).collect::<Vec<_>>());
    twin
}

/// Keeps the last of ten records.
fn drop_most(draft: &mut Draft) {
    let span = &mut draft.head.spans[0];
    (span.first_seq, span.first_window) = (span.last.seq, span.last.window);
}

#[test]
fn signed_changes_are_listed_with_their_reasons() {
    let mut twin = Twin::with_hours(&["a"], 0..48);
    twin.write_to_tail(&rows("a", [3000]));
    let mut step = |change: &dyn Fn(&mut Twin), expected: &[(Reason, &str, i64, i64)]| {
        let checkpoint = twin.checkpoint();
        change(&mut twin);
        let changes = twin.assert_sound(Some(&checkpoint)).changes;
        let found: Vec<_> = changes.iter().map(|c| (c.reason, &*c.stream, c.times.clone(), c.signer)).collect();
        let expected =
            expected.iter().map(|&(why, stream, from, to)| (why, stream, hour(from)..hour(to), twin.table.owner()));
        assert_eq!(found, expected.collect::<Vec<_>>());
    };
    step(&|twin| _ = twin.table.compact(Due::All).unwrap(), &[(Reason::Compaction, "host=a", 50, 51)]);
    step(&|twin| twin.write(&hours_of(&["a"], 51..53)), &[]);
    step(&|twin| twin.write(&rows("a", [300])), &[(Reason::LateRows, "host=a", 5, 6)]);
    step(&|twin| twin.write(&rows("b", [400, 9000])), &[(Reason::LateRows, "host=b", 6, 7)]);
    step(
        &|twin| _ = twin.table.delete(&hosts(&["a"]), hour(30)..hour(32)).unwrap(),
        &[(Reason::Correction, "host=a", 29, 33)],
    );
    step(
        &|twin| _ = twin.table.roll_up(hour(12)..hour(24), Some(6 * HOUR)).unwrap(),
        &[(Reason::Retention, "host=a", 11, 25)],
    );
    // The gap from hour 48 to 50 could have had rows.
    step(
        &|twin| _ = twin.table.roll_up(hour(42)..hour(48), None).unwrap(),
        &[(Reason::ClaimedRetention, "host=a", 41, 51)],
    );
    assert_eq!(reasons(&twin.audit(None)), [Reason::Correction, Reason::Retention, Reason::ClaimedRetention]);

    let checkpoint = twin.checkpoint();
    twin.table.set_retention(Some(&"points 30d".parse().unwrap())).unwrap();
    twin.table.maintain().unwrap();
    let report = twin.assert_sound(Some(&checkpoint));
    assert!(report.records == 0 && report.change_count > 2);
    assert!(reasons(&report).iter().all(|reason| *reason == Reason::Retention), "{:?}", report.changes);
}

#[test]
fn a_late_row_does_not_hide_behind_another_change() {
    let mut twin = sparse(0..10);
    let checkpoint = twin.checkpoint();
    twin.write_to_tail(&[row("a", 6000, 1)]);
    let mut spool = twin.spool(&[]);
    twin.edit(&[row("a", 6000, 1)], &[row("a", 200, 1)], &mut spool).unwrap();
    twin.table.write(&mut spool).unwrap();
    let report = twin.assert_sound(Some(&checkpoint));
    assert_eq!((reasons(&report), &report.changes[0].times), (vec![Reason::LateRows], &(hour(3)..hour(4))));
}

#[test]
fn a_deletion_does_not_pass_for_compaction_or_retention() {
    let mut twin = sparse(0..10);
    let checkpoint = twin.checkpoint();
    twin.table.set_retention(Some(&"points 100y".parse().unwrap())).unwrap();
    twin.table.roll_up(hour(-5)..hour(1), None).unwrap();
    let cases =
        [(COMPACTION, Timestamp::now()), (RETENTION, Timestamp::now()), (RETENTION, at("2999-01-01T00:00:00Z"))];
    twin.for_each_undoing(cases, |twin, (intent, time)| {
        twin.owner_signs(|draft| {
            draft.head.spans.retain(|span| span.downsampled_width > 0);
            (draft.intent, draft.time) = (intent, time);
        });
        assert_eq!(reasons(&twin.assert_sound(Some(&checkpoint))), [Reason::Retention, Reason::Correction]);
    });
}

#[test]
fn an_owner_cannot_change_records_and_keep_their_positions() {
    let mut twin = sparse(0..10);
    let (checkpoint, place) = (twin.checkpoint(), twin.place("a", 4));
    let restatements: [fn(&mut Draft); 5] = [
        |draft| draft.head.spans[0].downsampled_width = 1,
        |draft| draft.head.spans[0].tail = true,
        |draft| draft.head.spans[0].scheme.schema -= 1,
        |draft| draft.head.spans[0].first_window.0 += 5,
        |draft| draft.head.spans[0].last.nonce.0[0] ^= 1,
    ];
    twin.for_each_undoing(restatements, |twin, change| {
        twin.owner_signs(change);
        assert_fault(&twin.audit(Some(&checkpoint)), "restated", A, Some(0..10));
    });

    type Case<'a> = (&'a dyn Fn(&mut Twin), &'a str, Option<&'a str>, Option<std::ops::Range<i64>>);
    let second_version = |twin: &mut Twin| {
        twin.forge_chunk(&place);
        twin.forge_sum("$.digests", &place);
        let (leaves, _) = twin.mend(&place);
        twin.owner_signs(|draft| draft.leaves = leaves);
    };
    let revival = |twin: &mut Twin| {
        let mut spans = Vec::new();
        twin.owner_signs(|draft| spans = std::mem::take(&mut draft.head.spans));
        twin.owner_signs(|draft| draft.head.spans = spans);
    };
    let cases: [Case<'_>; 7] = [
        (&second_version, "not the one that its writer signed", A, Some(4..5)),
        (&second_version, "more rows than it adds", None, None),
        (&revival, "positions of earlier records", A, Some(0..10)),
        (
            &|twin| twin.owner_signs(|draft| draft.head.spans[0].first_seq += 3),
            "not where its head says",
            A,
            Some(3..4),
        ),
        (&|twin| twin.owner_signs(|draft| draft.head.previous[0] ^= 1), "does not follow", A, None),
        (&|twin| twin.owner_signs(|draft| draft.entries = 0), "not listed", None, None),
        // A column's kind follows its name.
        (&|twin| twin.owner_redefines("load\u{1}", "load\u{2}"), "what the stored records mean", None, None),
    ];
    twin.for_each_undoing(cases, |twin, (change, what, stream, hours)| {
        change(twin);
        assert_fault(&twin.audit(Some(&checkpoint)), what, stream, hours);
    });

    twin.owner_redefines("load", "heat");
    let report = twin.audit(Some(&checkpoint));
    assert_eq!((report.fault_count, report.change_count), (0, 1));
    assert_eq!(report.decisions.last().unwrap().what, r#"renamed the column "load" to "heat""#);
}

#[test]
fn a_history_that_was_cut_rewritten_or_dropped_does_not_match() {
    let mut twin = sparse(0..10);
    let (mut checkpoint, mut is_first) = (None, true);
    twin.checkpoint();
    twin.for_each_undoing([1, 0, 1, 2], |twin, batches| {
        (0..batches).for_each(|_| twin.owner_signs(|_| {}));
        if std::mem::take(&mut is_first) {
            let machine = twin.store.owner.on_new_machine();
            return checkpoint = Some(machine.client().auditor("t").unwrap().checkpoint().unwrap().0);
        }
        twin.assert_sound(None);
        assert_fault(&twin.audit(checkpoint.as_ref()), if batches == 0 { "shorter" } else { "rewritten" }, None, None);
    });

    let (client, stranger) = (twin.store.owner.client(), twin.guest(Access::Read));
    let theirs = stranger.user.client().auditor("t").unwrap().checkpoint().unwrap().0;
    assert_has(&refusal(twin.auditor().audit(Some(&theirs)), ErrorKind::Usage), "trusted key");
    let text = theirs.to_string();
    assert_eq!(text.replace('\n', "\r\n").parse::<Checkpoint>().unwrap(), theirs);
    for changed in [text.replace("events ", "events 1"), text.replace("format 1", "format 2"), text[..200].into()] {
        assert_eq!(kind(changed.parse::<Checkpoint>()), Some(ErrorKind::Usage));
    }
    client.drop_table("t").and_then(|()| client.create_table(&spec())).unwrap();
    assert_eq!(kind(twin.auditor().audit(checkpoint.as_ref())), UNVERIFIED);
}

#[test]
fn an_append_only_table_keeps_its_old_rows() {
    let mut twin = sparse(0..10);
    let (device, now) = (twin.writer(&Filter::all()).table(), Timestamp::now());
    assert_eq!(kind(device.make_append_only(HOUR)), NOT_GRANTED);
    twin.table.make_append_only(3 * HOUR).unwrap();
    let replace = WriteOptions::new().existing(Existing::Replace);
    for table in [&twin.table, &device] {
        assert_has(&refusal(table.delete(&Filter::all(), hour(2)..hour(3)), ErrorKind::NotGranted), "append-only");
        assert_eq!(kind(table.write_with(&mut twin.spool(&[row("a", 60, 9)]), &replace)), NOT_GRANTED);
    }
    assert_eq!(kind(twin.table.roll_up(hour(0)..hour(5), None)), NOT_GRANTED);
    assert_eq!(kind(twin.table.set_retention(Some(&"points 1d".parse().unwrap()))), NOT_GRANTED);
    assert_eq!(kind(twin.table.make_append_only(4 * HOUR)), NOT_GRANTED);
    twin.table.make_append_only(2 * HOUR).unwrap();

    let checkpoint = twin.checkpoint();
    twin.write_to_tail(&[row("a", 30, 2)]);
    twin.table.write_with(&mut twin.spool(&[(now, row("b", 0, 3).1)]), &WriteOptions::new().tail()).unwrap();
    assert_eq!(twin.table.compact(Due::All).unwrap().rows, 1);
    assert_eq!(twin.table.delete(&hosts(&["b"]), Timestamp::STORABLE).unwrap(), 1);
    twin.table.revoke_writer(twin.table.writers().unwrap()[0].key).and_then(|()| twin.table.rekey()).unwrap();
    twin.check_all();
    assert_eq!(reasons(&twin.assert_sound(Some(&checkpoint))), [Reason::LateRows]);
}

#[test]
fn an_owner_cannot_evade_being_append_only_by_an_earlier_time_or_directory() {
    let mut twin = sparse(0..10);
    twin.table.make_append_only(HOUR).unwrap();
    let checkpoint = twin.checkpoint();
    let cases = [(Timestamp::now(), 0, None), (Timestamp::now(), 1, None), (minute(0), 0, Some(&checkpoint))];
    twin.for_each_undoing(cases, |twin, (time, back, checkpoint)| {
        twin.owner_signs(|draft| {
            drop_most(draft);
            (draft.time, draft.entries) = (time, draft.entries - back);
        });
        assert_fault(&twin.audit(checkpoint), "append-only", A, Some(0..9));
    });
}

#[test]
fn a_checkpoint_of_a_read_only_role_ends_before_the_batches_that_it_leaves_out() {
    let mut twin = sparse(0..2);
    let (placed, outsider) = (twin.checkpoint(), twin.guest(Access::Read));
    twin.write(&rows("a", [500]));
    let written = Timestamp::now();
    let (checkpoint, left_out) = outsider.user.client().auditor("t").unwrap().checkpoint().unwrap();
    assert_eq!((checkpoint.events, checkpoint.root, left_out), (placed.events, placed.root, 1));
    assert!(checkpoint.time < written);
}

/// The Merkle tree hash, as section 2.1 of RFC 6962 defines it.
fn tree_hash(entries: &[Vec<u8>]) -> [u8; 32] {
    if let [entry] = entries {
        return sha256(&[&[0], &entry[..]].concat());
    }
    let (left, right) = entries.split_at(entries.len().next_power_of_two() / 2);
    sha256(&[&[1][..], &tree_hash(left), &tree_hash(right)].concat())
}

/// The proof with each hash changed, with one fewer and with one more.
fn damaged(proof: &Proof) -> Vec<Proof> {
    let changed = (0..proof.hashes().len()).map(|at| {
        let mut hashes = proof.hashes().to_vec();
        hashes[at][at] ^= 1;
        hashes
    });
    let shorter = proof.hashes().split_last().map(|(_, rest)| rest.to_vec());
    changed.chain(shorter).chain([[proof.hashes(), &[[0; 32]]].concat()]).map(Proof::new).collect()
}

#[test]
fn proofs_are_logarithmic_and_hold_only_as_they_are() {
    let mut twin = Twin::new(spec());
    let auditor = twin.auditor();
    let mut checkpoints = vec![auditor.checkpoint().unwrap().0];
    twin.write(&rows("a", [0]));
    for batches in [0, 1, 1, 1, 1, 1, 1, 6, 1, 1, 14, 2, 37] {
        (0..batches).for_each(|_| twin.owner_signs(|_| {}));
        checkpoints.push(auditor.checkpoint().unwrap().0);
    }
    let sql =
        "SELECT coalesce('\\x00' || d.entry, '\\x01' || batch) FROM tc_t.history h LEFT JOIN tc_t.batches USING (nonce)
               LEFT JOIN tc_t.directory d ON d.position = h.entry ORDER BY h.position";
    let entries: Vec<Vec<u8>> = twin.plain.query(sql, &[]).unwrap().iter().map(|row| row.get(0)).collect();
    assert_eq!(entries.len(), 70);

    for (number, later) in checkpoints.iter().enumerate() {
        let (size, height) = (later.events, later.events.next_power_of_two().ilog2() as usize);
        assert_eq!(later.root, tree_hash(&entries[..size as usize]));
        for position in (0..size).filter(|position| size < 10 || position % 7 == 0 || position + 1 == size) {
            let (event, proof) = auditor.prove_inclusion(later, position).unwrap();
            let (Event::Entry(bytes) | Event::Batch(bytes)) = &event else { panic!("{event:?}") };
            assert!(*bytes == entries[position as usize][1..] && later.includes(position, &event, &proof));
            assert!(proof.hashes().len() <= 2 * height);
            assert!(!damaged(&proof).iter().any(|proof| later.includes(position, &event, proof)));
            assert!(
                !later.includes(position ^ 1, &event, &proof)
                    && !later.includes(position, &Event::Batch(vec![1]), &proof)
            );
        }
        assert_eq!(kind(auditor.prove_inclusion(later, size)), Some(ErrorKind::Usage));
        for earlier in &checkpoints[..number] {
            let (proof, mut rival) = (auditor.prove_consistency(earlier, later).unwrap(), earlier.clone());
            rival.root[0] ^= 1;
            assert!(later.extends(earlier, &proof) && proof.hashes().len() <= 3 * height);
            assert!(!earlier.extends(later, &proof) && !later.extends(&rival, &proof));
            assert!(!damaged(&proof).iter().any(|proof| later.extends(earlier, proof)));
        }
    }
    twin.store_does("UPDATE $.tree SET hash = sha256(hash) WHERE level = 1");
    assert_eq!(kind(auditor.prove_inclusion(&checkpoints[13], 0)), UNVERIFIED);
    assert_eq!(kind(auditor.prove_consistency(&checkpoints[1], &checkpoints[13])), UNVERIFIED);
}
