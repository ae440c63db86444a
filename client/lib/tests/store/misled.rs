//! A writer reads old records in order to sign them again. Its replies are changed on their way, and what
//! it commits is then read from the store as it is.

use crate::forger::Forger;
use crate::mutations::MUTATIONS;
use crate::replies::{mutated, setting};
use crate::scene::rows;
use crate::sharing::{daily, hosts, hours_of};
use crate::twin::Twin;
use rand::prelude::*;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use timecrypt::*;
use timecrypt_testkit::tape::{Reply, Served, Tape};

type Work = fn(&Table) -> Result<()>;

/// None of them may change an answer.
const WORK: [(&str, Work); 2] =
    [("compaction", |table| table.compact(Due::All).map(drop)), ("re-keying", |table| table.rekey().map(drop))];

/// It has records of two revoked writers, envelopes, a tail, and a chain that its owner goes on with.
fn scene() -> (Twin, crate::sharing::Guest) {
    let mut twin = Twin::with_hours(&["a", "b"], 22..25);
    let reader = twin.reader("v", r#""resolution": "1d""#);
    for (filter, minute) in [(Filter::all(), 1510), (hosts(&["a"]), 1511)] {
        let writer = twin.writer(&filter);
        twin.write_by(&writer.table(), &rows("a", [minute]));
        twin.table.revoke_writer(writer.key).unwrap();
    }
    twin.write(&hours_of(&["a", "b"], 25..28));
    twin.write_to_tail(&[rows("a", [1700, 1701]), rows("b", [1702])].concat());
    (twin, reader)
}

/// `TIMECRYPT_MUTATIONS` is 50 times the number of replies, and `TIMECRYPT_SEED` picks them.
#[test]
fn mutated_replies_make_no_writer_sign_a_wrong_record() {
    let (wanted, seed) = (setting("TIMECRYPT_MUTATIONS", 10_000) / 50, setting("TIMECRYPT_SEED", 0));
    let ((mut twin, reader), mut rng) = (scene(), StdRng::seed_from_u64(seed));
    let (forger, tape) = (Forger::new(&mut twin), Tape::live(&twin.store.owner.url));
    let client = Client::new(Home::open(twin.store.owner.home()).unwrap(), tape.address());
    // It would otherwise read the envelopes only once.
    client.set_cache_size(0);
    let (table, of_reader) = (client.table("t").unwrap(), reader.user.client());
    let envelopes = || of_reader.table("t").and_then(|table| table.query(&daily().during(0..24).query())).unwrap().rows;
    twin.check_on(&reader.table(), &daily().during(0..24));
    let (truth, sealed) = (twin.truth(), envelopes());
    twin.save("before");

    // Serves `changed` for one of the reads of `work`, checks the store, and gives all its reads.
    let mut run = |work: Work, mut changed: Option<(usize, Served)>, what: &str| {
        let replies = Arc::new(Mutex::new(Vec::<Reply>::new()));
        let recorded = replies.clone();
        tape.play(move |reply| {
            let mut recorded = recorded.lock().unwrap();
            recorded.extend(reply.sql.contains("timecrypt.read(").then(|| reply.clone()));
            changed.take_if(|(at, _)| *at + 1 == recorded.len()).map(|(_, served)| served)
        });
        let result = work(&table);
        tape.play(|_| None);
        tape.roll_back();
        if twin.store_says("SELECT (SELECT count(*) FROM $.batches) > (SELECT count(*) FROM before_batches)") == "t" {
            let reading: Vec<_> = twin.read(&twin.table).into_iter().map(|answer| answer.expect(what)).collect();
            assert!(reading == truth && envelopes() == sealed, "{what}: a wrong answer:\n{reading:?}");
            twin.restore("before");
            for client in [&client, &of_reader] {
                client.forget_table("t").and_then(|_| client.table("t")).unwrap();
            }
        }
        (result, std::mem::take(&mut *replies.lock().unwrap()))
    };
    let replies = WORK.map(|(name, work)| {
        // The first run finds chains to extend that it does not find again.
        let [_, (result, replies)] = [(); 2].map(|()| run(work, None, name));
        result.map(|()| replies).unwrap()
    });

    let mut counts = BTreeMap::<String, [u64; 2]>::new();
    let keys = ["to compaction", "to re-keying", "of head", "of children or chunks", "of digests", "of extremes"];
    let unrefused = |counts: &BTreeMap<String, [u64; 2]>| {
        keys.into_iter().find(|key| counts.get(*key).is_none_or(|[refused, _]| *refused == 0))
    };
    // Few replies have digests, so a short run may take some more to meet one.
    for number in 0..5 * wanted {
        if number >= wanted && unrefused(&counts).is_none() {
            break;
        }
        let ((name, work), replies) = WORK.iter().zip(&replies).choose(&mut rng).unwrap();
        let (mutation, at, (served, target)) = loop {
            let mutation = *MUTATIONS.choose(&mut rng).unwrap();
            let (at, other) = (rng.random_range(0..replies.len()), replies.choose(&mut rng).unwrap());
            let changed = (0..4).find_map(|_| mutated(mutation, &replies[at], (other, &forger), 0, &mut rng));
            // Most replies have nothing but the directory's length.
            if let Some(changed) = changed.filter(|(_, target)| *target != "directory" || rng.random_ratio(1, 8)) {
                break (mutation, at, changed);
            }
        };
        let what = format!("seed {seed}, number {number}: {mutation:?} of {target} in read {at} of {name}");
        let (result, seen) = run(*work, Some((at, served)), &what);
        assert!(seen.len() > at, "{what}: it was not asked for: {result:?}");
        for key in [format!("to {name}"), format!("of {target}")] {
            counts.entry(key).or_default()[usize::from(result.is_ok())] += 1;
        }
    }
    println!("{:30}{:>9}{:>9}", "", "refused", "right");
    counts.iter().for_each(|(key, [refused, right])| println!("{key:30}{refused:9}{right:9}"));
    println!("at least {wanted} mutated replies served to a writer, which signed no wrong record");
    assert_eq!(unrefused(&counts), None, "no such mutation was refused");
}
