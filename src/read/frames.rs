//! Packs the items of a reply into frames, and holds those until they are returned.

use crate::pg::bytes_of;
use pgrx::prelude::*;
use std::collections::VecDeque;
use timecrypt_core::codec::Format;
use timecrypt_core::reply::Item;

/// Large enough to make the cost of a row negligible, small enough to stay in the processor's cache.
const FRAME_BYTES: usize = 32 << 10;
/// Past this many bytes, frames wait in a temporary file.
const HELD_BYTES: usize = 32 << 20;
const SPILL_KILOBYTES: i32 = 1024;

/// Frames in a tuplestore, which lasts until its expression is shut down.
struct Spill {
    store: *mut pg_sys::Tuplestorestate,
    slot: *mut pg_sys::TupleTableSlot,
}

#[pg_guard]
unsafe extern "C-unwind" fn end_spill(store: pg_sys::Datum) {
    // SAFETY: `Spill::new` registers this once for each tuplestore.
    unsafe { pg_sys::tuplestore_end(store.cast_mut_ptr()) }
}

impl Spill {
    fn new(expression: *mut pg_sys::ExprContext) -> Self {
        // SAFETY: `expression` is the current call's, and all is made in the memory of its query.
        unsafe {
            let outer = pg_sys::MemoryContextSwitchTo((*expression).ecxt_per_query_memory);
            let descriptor = pg_sys::CreateTemplateTupleDesc(1);
            pg_sys::TupleDescInitEntry(descriptor, 1, c"frame".as_ptr(), pg_sys::BYTEAOID, -1, 0);
            let slot = pg_sys::MakeSingleTupleTableSlot(descriptor, &raw const pg_sys::TTSOpsMinimalTuple);
            let store = pg_sys::tuplestore_begin_heap(false, false, SPILL_KILOBYTES);
            pg_sys::RegisterExprContextCallback(expression, Some(end_spill), store.into());
            pg_sys::MemoryContextSwitchTo(outer);
            Self { store, slot }
        }
    }

    fn push(&self, frame: &[u8]) {
        let Some(mut datum) = frame.into_datum() else { return };
        // SAFETY: the descriptor has one `bytea`, and the tuplestore copies the freshly palloc'd datum.
        unsafe {
            pg_sys::tuplestore_putvalues(
                self.store,
                (*self.slot).tts_tupleDescriptor,
                &raw mut datum,
                [false].as_mut_ptr(),
            );
            pg_sys::pfree(datum.cast_mut_ptr());
        }
    }

    fn pop(&self, is_last: bool) -> Option<Vec<u8>> {
        // SAFETY: as in `push`. The slot lets go of its tuple before that tuple's memory is reset.
        unsafe {
            if !pg_sys::tuplestore_gettupleslot(self.store, true, false, self.slot) {
                return None;
            }
            let frame = bytes_of(pg_sys::slot_getattr(self.slot, 1, &mut false)).to_vec();
            pg_sys::ExecClearTuple(self.slot);
            if is_last {
                pg_sys::tuplestore_clear(self.store);
            }
            Some(frame)
        }
    }
}

/// Once one frame has been taken, all full ones must be before more is sent.
pub struct Frames {
    expression: *mut pg_sys::ExprContext,
    frame: Vec<u8>,
    held: VecDeque<Vec<u8>>,
    bytes: usize,
    spilt: usize,
    spill: Option<Spill>,
}

impl Frames {
    pub fn returned_by(fcinfo: pg_sys::FunctionCallInfo) -> Self {
        // SAFETY: `fcinfo` is the current call's, and a node starts with its tag.
        let result = unsafe { (*fcinfo).resultinfo.cast::<pg_sys::ReturnSetInfo>().as_ref() };
        let Some(result) = result.filter(|result| result.type_ == pg_sys::NodeTag::T_ReturnSetInfo) else {
            error!("set-valued function called in context that cannot accept a set");
        };
        Self { expression: result.econtext, frame: Vec::new(), held: VecDeque::new(), bytes: 0, spilt: 0, spill: None }
    }

    pub fn has_full(&self) -> bool {
        !self.held.is_empty() || self.spilt > 0
    }

    #[inline]
    pub fn send(&mut self, item: &Item<'_>) {
        if self.frame.is_empty() {
            self.frame.reserve(FRAME_BYTES + FRAME_BYTES / 4);
            self.frame.push(Format::FRAME.version());
        }
        item.write(&mut self.frame);
        if self.frame.len() >= FRAME_BYTES {
            let frame = std::mem::take(&mut self.frame);
            self.bytes += frame.len();
            if self.bytes <= HELD_BYTES {
                self.held.push_back(frame);
            } else {
                self.spill.get_or_insert_with(|| Spill::new(self.expression)).push(&frame);
                self.spilt += 1;
            }
        }
    }
}

impl Iterator for Frames {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        self.bytes = 0;
        let full = self.held.pop_front().or_else(|| {
            self.spilt = self.spilt.checked_sub(1)?;
            self.spill.as_ref()?.pop(self.spilt == 0)
        });
        full.or_else(|| Some(std::mem::take(&mut self.frame)).filter(|frame| !frame.is_empty()))
    }
}
