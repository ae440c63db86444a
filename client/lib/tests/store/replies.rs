//! Real replies are changed on their way, so that nothing depends on the store's own checks.

use crate::forger::{Depth, Forger};
use crate::mutations::{self, Items, KINDS, MUTATIONS, Mutation, flip, frames, items};
use crate::probes::{self, Probe, Start};
use crate::scene::kind;
use rand::prelude::*;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use timecrypt::{ErrorKind, Result};
use timecrypt_testkit::tape::{Reply, Served};

pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

pub fn subject(reply: &Reply) -> &'static str {
    ["read_tokens", "catalog"].into_iter().find(|name| reply.sql.contains(name)).unwrap_or("read")
}

impl Probe {
    /// Runs with `served` for its reply number `at`. Fails the test on any line that is not the truth's.
    fn run_with(&self, at: usize, served: impl FnOnce() -> Served + Send + 'static, what: &str) -> Result<()> {
        let (mut served, mut numbers, was_served) = (Some(served), 0.., Arc::new(AtomicBool::new(false)));
        let flag = was_served.clone();
        self.seat.tape.play(move |_| {
            let served = served.take_if(|_| numbers.next() == Some(at))?;
            flag.store(true, SeqCst);
            Some(served())
        });
        let mut lines = Vec::new();
        let result = self.run(&mut lines);
        assert!(was_served.load(SeqCst), "{what}: it was not asked for: {result:?}");
        let is_right =
            if result.is_ok() { lines == self.truth } else { lines.iter().all(|line| self.truth.contains(line)) };
        assert!(is_right, "{what}: a wrong answer:\n{lines:?}\nfor\n{:?}", self.truth);
        result
    }

    /// Nothing that it has refused may have stayed with it.
    fn check_recovers(&self, after: &str) {
        let mut lines = Vec::new();
        self.seat.tape.play(|_| None);
        self.run(&mut lines).unwrap_or_else(|error| panic!("{} after {after}: {error}", self.name));
        assert_eq!(lines, self.truth, "{} after {after}", self.name);
    }
}

/// What to send for `reply`, and what in it was changed. `None` if nothing was.
pub fn mutated(
    mutation: Mutation,
    reply: &Reply,
    (other, forger): (&Reply, &Forger),
    more: usize,
    rng: &mut StdRng,
) -> Option<(Served, &'static str)> {
    if mutation == Mutation::Garble {
        let mut bytes = reply.bytes();
        // Most of the protocol's own bytes are at the start.
        let end = if rng.random() { bytes.len() } else { bytes.len().min(100) };
        if rng.random_ratio(1, 4) {
            bytes.truncate(rng.random_range(0..end))
        } else {
            flip(&mut bytes[..end], rng)
        }
        return Some((Served::LastBytes(bytes), "protocol"));
    }
    if subject(reply) != "read" {
        let mut rows = reply.rows.clone();
        mutations::mutate_rows(mutation, &mut rows, &other.rows, rng)?;
        return (rows != reply.rows).then(|| (Served::Bytes(reply.with_rows(&rows)), subject(reply)));
    }
    let (genuine, other): (Items, Items) = (items(&reply.rows), items(&other.rows));
    let mut changed = genuine.clone();
    let target = mutations::mutate(mutation, &mut changed, (&other, forger), rng)?;
    for _ in 0..more {
        mutations::mutate(*MUTATIONS.choose(rng)?, &mut changed, (&other, forger), rng);
    }
    let rows = frames(&changed, *[3, usize::MAX].choose(rng)?);
    (changed != genuine).then(|| (Served::Bytes(reply.with_rows(&rows)), target))
}

/// `TIMECRYPT_MUTATIONS` is the number of replies, and `TIMECRYPT_SEED` picks them.
#[test]
fn mutated_replies_give_the_right_answer_or_none() {
    let (wanted, seed) = (setting("TIMECRYPT_MUTATIONS", 2000), setting("TIMECRYPT_SEED", 0));
    let ((mut twin, probes), mut rng) = (probes::eventful(), StdRng::seed_from_u64(seed));
    let forger = Forger::new(&mut twin);
    // How many were refused, and how many answered rightly.
    let (mut total, mut counts) = ([0; 2], BTreeMap::<String, [u64; 2]>::new());
    while total[0] + total[1] < wanted {
        // Opening a table checks each signature of its directory, which costs many reads.
        let probe = probes.choose_weighted(&mut rng, |probe| if probe.start == Start::Open { 2 } else { 1 }).unwrap();
        let at = rng.random_range(0..probe.replies.len());
        let (reply, remembers) = (&probe.replies[at], probe.start != Start::Blank);
        let lender = if rng.random_ratio(1, 3) { probes.choose(&mut rng).unwrap() } else { probe };
        let others = if remembers && rng.random_ratio(3, 4) { &lender.past } else { &lender.replies };
        let other = others.iter().filter(|other| subject(other) == subject(reply)).choose(&mut rng).unwrap_or(reply);
        let more = if remembers && rng.random_ratio(1, 4) { rng.random_range(1..=3) } else { 0 };
        // Several tries, or mutations that suit few items would be rare.
        let (mutation, (served, target)) = loop {
            let mutation = *MUTATIONS.choose(&mut rng).unwrap();
            if let Some(changed) = (0..4).find_map(|_| mutated(mutation, reply, (other, &forger), more, &mut rng)) {
                break (mutation, changed);
            }
        };

        let number = total[0] + total[1];
        let what = format!("seed {seed}, number {number}: {mutation:?} and {more} more of {target} in {}", probe.name);
        let result = probe.run_with(at, || served, &what);
        if let Err(error) = &result {
            let is_apt = match error.kind() {
                ErrorKind::Unverified => true,
                ErrorKind::Interrupted | ErrorKind::Local => false,
                // A record outside a view has no key there, and is refused for that.
                ErrorKind::NotGranted => !probe.name.starts_with("owner"),
                // A scan believes a store that says that even one window is over its budget.
                ErrorKind::Limit => mutation == Mutation::GiveUp || more > 0 || target == "protocol",
                _ => ["protocol", "catalog"].contains(&target),
            };
            assert!(is_apt, "{what}: {:?}: {error}", error.kind());
        }
        let outcome = usize::from(result.is_ok());
        total[outcome] += 1;
        for key in [format!("by {mutation:?}"), format!("of {target}"), format!("to {}", probe.name)] {
            counts.entry(key).or_default()[outcome] += 1;
        }
        if number % 50 == 0 {
            probe.check_recovers(&what);
        }
    }
    stalls_and_floods_are_errors(probes.iter().find(|probe| probe.start == Start::Closed).unwrap());
    probes.iter().for_each(|probe| probe.check_recovers("all"));

    println!("{:30}{:>9}{:>9}", "", "refused", "right");
    counts.iter().for_each(|(key, [refused, right])| println!("{key:30}{refused:9}{right:9}"));
    println!("{wanted} mutated replies served: {} refused, {} answered rightly, none wrong", total[0], total[1]);
    if wanted >= 2000 {
        let targets = KINDS.iter().chain(&["read_tokens", "catalog", "protocol"]).map(|kind| format!("of {kind}"));
        for key in targets.chain(MUTATIONS.map(|mutation| format!("by {mutation:?}"))) {
            let is_refused = counts.get(&key).is_some_and(|[refused, _]| *refused > 0);
            assert!(is_refused || key == "of end" || key == "of over budget", "no mutation {key} was refused");
        }
    }
}

/// Only the signature stands between the forger and a wrong answer, so its forgeries are real ones.
#[test]
fn under_the_owners_signature_each_kind_of_forgery_changes_the_answer() {
    let ((mut twin, probes), mut rng) = (probes::eventful(), StdRng::seed_from_u64(0));
    let (forger, mut deceived) = (Forger::new(&mut twin).with_owners_identity(&twin), BTreeSet::new());
    for probe in probes.iter().filter(|probe| probe.start == Start::Open && probe.replies.len() == 1) {
        for mutation in [Mutation::Forge(Depth::Signed), Mutation::Omit].repeat(6) {
            let reply = &probe.replies[0];
            let (served, target) = std::iter::repeat_with(|| mutated(mutation, reply, (reply, &forger), 0, &mut rng))
                .flatten()
                .next()
                .unwrap();
            let (mut served, mut lines) = (Some(served), Vec::new());
            probe.seat.tape.play(move |_| served.take());
            if probe.run(&mut lines).is_ok() && lines != probe.truth {
                deceived.insert(target);
            }
            probe.seat.forget();
        }
    }
    assert_eq!(Vec::from_iter(deceived), ["children or chunks", "digests", "extremes", "head"]);
}

fn stalls_and_floods_are_errors(probe: &Probe) {
    for (at, reply) in probe.replies.iter().enumerate() {
        let (bytes, deadline) = (reply.bytes(), probe.seat.deadline.clone());
        let stalls = move || {
            *deadline.lock().unwrap() = Instant::now() + Duration::from_millis(100);
            Served::Bytes(bytes[..bytes.len() / 2].to_vec())
        };
        assert_eq!(kind(probe.run_with(at, stalls, "a stall")), Some(ErrorKind::Interrupted));

        let flood =
            reply.with_rows(&vec![reply.rows[0].clone(); if subject(reply) == "catalog" { 100_001 } else { 2000 }]);
        // Of a reply that names new tokens, the rest is passed over and asked for again.
        let is_used = probe.replies.get(at + 1).is_none_or(|next| subject(next) != "read_tokens");
        let outcome = kind(probe.run_with(at, || Served::Bytes(flood), "a flood"));
        assert!(outcome == Some(ErrorKind::Unverified) || outcome.is_none() && !is_used, "{outcome:?}");
        probe.check_recovers("a stall and a flood");
    }

    let (at, reply) = (probe.replies.len() - 1, probe.replies.last().unwrap());
    let huge = reply.with_rows(&[vec![vec![0; 160 << 20]]]);
    let error = probe.run_with(at, || Served::Bytes(huge), "a huge row").unwrap_err();
    assert!(error.to_string().contains("larger than any"), "{error}");

    let singly = reply.with_rows(&frames(&items(&reply.rows), 1));
    probe.run_with(at, || Served::Bytes(singly), "one item in each frame").unwrap();
}
