//! Input and output of the type `timecrypt.digest`. A stored digest is always well formed.

use crate::error::{OrRaise, malformed};
use crate::pg::received;
use pgrx::prelude::*;
use pgrx::{Internal, PgSqlErrorCode};
use std::ffi::{CStr, CString};
use timecrypt_core::digest::{self, GroupKey, TEXT_PREFIX, Wrap, for_each_group, from_text};
use timecrypt_core::field::Element;
use timecrypt_core::ids::{ChainId, ColumnId, Nonce, Scheme, StreamId, Window};
use timecrypt_core::link::{Link, Node, Run};

#[pg_extern(sql = false)]
fn digest_in(text: &CStr) -> Vec<u8> {
    from_text(text.to_bytes())
        .unwrap_or_else(|error| malformed(PgSqlErrorCode::ERRCODE_INVALID_TEXT_REPRESENTATION, "digest", error))
}

#[pg_extern(sql = false)]
fn digest_out(digest: &[u8]) -> CString {
    CString::new(TEXT_PREFIX.to_owned() + &hex::encode(digest)).unwrap_or_default()
}

#[pg_extern(sql = false)]
fn digest_recv(mut message: Internal) -> Option<Vec<u8>> {
    received(&mut message).map(digest_from_bytea)
}

#[pg_extern(sql = false)]
fn digest_from_bytea(bytes: &[u8]) -> Vec<u8> {
    for_each_group(bytes, |_| Ok(())).or_raise("digest");
    bytes.to_vec()
}

#[pg_extern(sql = false)]
fn placeholder() -> Vec<u8> {
    let node = Node { chain: ChainId(0), seq: 1, window: Window(0), nonce: Nonce(Default::default()) };
    let run = Run::from(Link { node, previous: Node { seq: 0, ..node }, starts_run: true, mac: [0; 16] });
    let key =
        GroupKey { stream: StreamId([0; 16]), column: ColumnId::TIME, scheme: Scheme { generation: 0, schema: 1 } };
    let mut out = digest::begin(1);
    digest::write_group(&mut out, &key, &[1], &[Element::default(); 2], [(&run, &[Wrap::default()][..])].into_iter());
    out
}
