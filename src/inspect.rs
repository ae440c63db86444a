//! What SQL can see of digests and heads: everything that is not encrypted.

use crate::clock::Clock;
use crate::error::OrRaise;
use pgrx::Uuid;
use pgrx::prelude::*;
use timecrypt_core::head::{Head, SignedHead};
use timecrypt_core::{digest, first_format, ladder, outline};

fn decode_head(signed: &[u8]) -> Head {
    SignedHead::decode(signed).and_then(|signed| Head::decode(signed.head)).or_raise("head")
}

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity)]
fn runs(
    digest: &[u8],
) -> TableIterator<
    'static,
    (
        name!(stream, Uuid),
        name!(column_id, i32),
        name!(chain, i64),
        name!(first_seq, i64),
        name!(last_seq, i64),
        name!(first_window, i64),
        name!(last_window, i64),
    ),
> {
    let mut rows = Vec::new();
    for group in digest::groups(digest).or_raise("digest") {
        rows.extend(group.runs().map(|(run, _)| {
            let (first, last) = (run.first.node, run.last);
            let (stream, column) = (Uuid::from_bytes(group.key.stream.0), group.key.column.0.into());
            (stream, column, first.chain.0, first.seq as i64, last.seq as i64, first.window.0, last.window.0)
        }));
    }
    TableIterator::new(rows)
}

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity)]
fn spans(
    head: &[u8],
) -> TableIterator<
    'static,
    (
        name!(chain, i64),
        name!(first_seq, i64),
        name!(last_seq, i64),
        name!(first_window, i64),
        name!(last_window, i64),
        name!(tail, bool),
    ),
> {
    let head = SignedHead::decode(head).and_then(|signed| first_format::decode_any(signed.head)).or_raise("head");
    TableIterator::new(head.spans.into_iter().map(|span| {
        let last = span.last;
        (last.chain.0, span.first_seq as i64, last.seq as i64, span.first_window.0, last.window.0, span.tail)
    }))
}

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity)]
fn dead_records(
    old_head: &[u8],
    new_head: &[u8],
    window_seconds: i32,
) -> TableIterator<
    'static,
    (
        name!(chain, i64),
        name!(first_seq, i64),
        name!(last_seq, i64),
        name!(from_time, TimestampWithTimeZone),
        name!(to_time, TimestampWithTimeZone),
        name!(tail, bool),
    ),
> {
    let (clock, old) = (Clock::new(window_seconds), decode_head(old_head));
    TableIterator::new(old.dead_in(&decode_head(new_head)).into_iter().map(move |dead| {
        let (from, to) = (clock.start(dead.windows.start), clock.start(dead.windows.end));
        let tail = old.spans.iter().filter(|span| span.last.chain == dead.chain).all(|span| span.tail);
        (dead.chain.0, *dead.seqs.start() as i64, *dead.seqs.end() as i64, from, to, tail)
    }))
}

#[pg_extern(sql = false)]
fn head_stream(head: &[u8]) -> Uuid {
    Uuid::from_bytes(decode_head(head).stream.0)
}

#[pg_extern(sql = false)]
fn head_body(head: &[u8]) -> Vec<u8> {
    SignedHead::decode(head).or_raise("head").head.to_vec()
}

#[pg_extern(sql = false)]
fn head_version(head: &[u8]) -> i64 {
    decode_head(head).version() as i64
}

#[pg_extern(sql = false)]
fn outline_head(head: &[u8]) -> Option<Vec<i64>> {
    let is_first = first_format::is_first(SignedHead::decode(head).or_raise("head").head);
    (!is_first).then(|| outline::of_head(&decode_head(head)))
}

#[pg_extern(sql = false)]
fn outline_node(children: &[u8]) -> Vec<i64> {
    outline::of_node(children).or_raise("node")
}

#[pg_extern(sql = false)]
fn ladder(window_seconds: i32) -> Vec<i64> {
    ladder::ladder(Clock::new(window_seconds).seconds()).into_iter().map(|width| width as i64).collect()
}

#[pg_extern(sql = false)]
fn partition_seconds(window_seconds: i32) -> i64 {
    ladder::partition(Clock::new(window_seconds).seconds()) as i64
}
