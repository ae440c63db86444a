//! The type `timecrypt.digest` and its aggregate `timecrypt.sum`. A stored digest is always well formed.

use std::ffi::{CStr, CString, c_void};

use pgrx::prelude::*;
use pgrx::{Internal, PgMemoryContexts, PgSqlErrorCode};
use timecrypt_core::digest::{self, GroupKey, TEXT_PREFIX, Wrap, for_each_group, from_text};
use timecrypt_core::field::Element;
use timecrypt_core::ids::{ChainId, ColumnId, Nonce, Scheme, StreamId, Window};
use timecrypt_core::link::{Link, Node, Run};
use timecrypt_core::sum::Sum;

use crate::error::{OrRaise, malformed};
use crate::pg::{aggregate_context, bytes_of, received};

#[pg_extern(sql = false)]
fn digest_in(text: &CStr) -> Vec<u8> {
    // A backup has digests as `bytea`.
    let as_bytea = text.to_bytes().strip_prefix(b"\\x").map(|digits| [TEXT_PREFIX.as_bytes(), digits].concat());
    from_text(as_bytea.as_deref().unwrap_or(text.to_bytes()))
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

/// The aggregate's state, in its memory context. The usual one fits in there whole, so that a hash
/// aggregate knows its size and spills in time.
#[repr(C)]
struct State {
    callback: pg_sys::MemoryContextCallback,
    sum: Sum,
}

/// Frees what a sum of many streams or runs keeps on Rust's heap. Calls nothing of PostgreSQL's.
unsafe extern "C-unwind" fn drop_state(state: *mut c_void) {
    // SAFETY: `new_state` registers this once, for a state that lives until its context is reset.
    unsafe { state.cast::<State>().drop_in_place() }
}

fn new_state(context: pg_sys::MemoryContext) -> Internal {
    let (size, align) = (size_of::<State>(), align_of::<State>());
    // SAFETY: `context` is live. palloc aligns to 8 bytes only, so the allocation has room to
    // align the state, which is initialised before its callback is registered.
    unsafe {
        let memory = pg_sys::MemoryContextAlloc(context, size + align).cast::<u8>();
        let state = memory.add(memory.align_offset(align)).cast::<State>();
        let callback =
            pg_sys::MemoryContextCallback { func: Some(drop_state), arg: state.cast(), next: std::ptr::null_mut() };
        state.write(State { callback, sum: Sum::default() });
        pg_sys::MemoryContextRegisterResetCallback(context, &raw mut (*state).callback);
        Internal::from(Some(pg_sys::Datum::from(state)))
    }
}

fn sum_of(state: &mut Internal) -> Option<&mut Sum> {
    // SAFETY: the aggregate hands its functions only states that `new_state` made.
    unsafe { state.get_mut::<State>() }.map(|state| &mut state.sum)
}

#[inline]
fn add(mut state: Internal, digest: Option<&[u8]>, fcinfo: pg_sys::FunctionCallInfo) -> Internal {
    if let Some(digest) = digest {
        if !state.initialized() {
            state = new_state(aggregate_context(fcinfo));
        }
        if let Some(sum) = sum_of(&mut state) {
            sum.add(digest).or_raise("digest");
        }
    }
    state
}

/// It takes the digest as a datum, since pgrx would call into PostgreSQL to detoast each one.
#[pg_extern(sql = false)]
fn sum_step(state: Internal, fcinfo: pg_sys::FunctionCallInfo) -> Internal {
    // SAFETY: the function is declared to take a digest second, which has the form of a `bytea`.
    add(state, unsafe { pgrx::pg_getarg_datum(fcinfo, 1).map(|digest| bytes_of(digest)) }, fcinfo)
}

#[pg_extern(sql = false)]
fn sum_combine(state: Internal, other: Internal, fcinfo: pg_sys::FunctionCallInfo) -> Internal {
    add(state, sum_final(other).as_deref(), fcinfo)
}

/// Also serialises a partial state. It leaves the state fit for more rows, as windows need.
#[pg_extern(sql = false)]
fn sum_final(mut state: Internal) -> Option<Vec<u8>> {
    sum_of(&mut state)?.encode()
}

#[pg_extern(sql = false)]
fn sum_deserialize(digest: &[u8], _unused: Internal, fcinfo: pg_sys::FunctionCallInfo) -> Internal {
    aggregate_context(fcinfo);
    let mut state = new_state(PgMemoryContexts::CurrentMemoryContext.value());
    if let Some(sum) = sum_of(&mut state) {
        sum.add(digest).or_raise("digest");
    }
    state
}
