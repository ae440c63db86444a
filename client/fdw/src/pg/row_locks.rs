//! Locks on rows that have no place on this server's disk.
//!
//! As in a heap, a lock is the id of its transaction, so nothing is ever released and waiting for one is waiting for
//! that transaction. The ids are in a table of fixed size in shared memory, by a hash of the row.

use super::Ref;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, LWLock, SnapshotData, TransactionId};
use std::cell::Cell;
use std::ffi::CStr;
use std::sync::OnceLock;

const NAME: &CStr = c"timecrypt row locks";
const BUCKETS: usize = 1 << 17;

/// From the top: 32 bits of a transaction's id, 30 of a row's hash, `MOVED` and `SHARED`.
type Bucket = [u64; 8];
const SHARED: u64 = 1;
const MOVED: u64 = 2;
const OF_HASH: u64 = 0xffff_fffc;

static PREVIOUS: OnceLock<(pg_sys::shmem_request_hook_type, pg_sys::shmem_startup_hook_type)> = OnceLock::new();

thread_local! {
    /// Set before any backend is forked.
    static TABLE: Cell<Option<(*mut Bucket, *mut LWLock)>> = const { Cell::new(None) };
}

#[pg_guard]
unsafe extern "C-unwind" fn request() {
    // SAFETY: this is the hook in which both may be asked for, and the name is static.
    unsafe {
        PREVIOUS.get().and_then(|hooks| hooks.0).inspect(|hook| hook());
        pg_sys::RequestAddinShmemSpace(BUCKETS * size_of::<Bucket>());
        pg_sys::RequestNamedLWLockTranche(NAME.as_ptr(), 1);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn start() {
    // SAFETY: only the postmaster runs, and gets what `request` has asked for. New shared memory is all zeros.
    unsafe {
        PREVIOUS.get().and_then(|hooks| hooks.1).inspect(|hook| hook());
        let buckets = pg_sys::ShmemInitStruct(NAME.as_ptr(), BUCKETS * size_of::<Bucket>(), &mut false);
        TABLE.set(Some((buckets.cast(), pg_sys::GetNamedLWLockTranche(NAME.as_ptr()).cast())));
    }
}

/// Call once, while the library is preloaded.
pub fn reserve_row_locks() {
    // SAFETY: only this thread uses the variables.
    PREVIOUS.get_or_init(|| unsafe {
        (
            (&raw mut pg_sys::shmem_request_hook).replace(Some(request)),
            (&raw mut pg_sys::shmem_startup_hook).replace(Some(start)),
        )
    });
}

fn with_bucket<T>(hash: u64, work: impl FnOnce(&mut Bucket) -> T) -> T {
    let (buckets, lock) = TABLE.get().expect("the row locks have no shared memory");
    // SAFETY: the index is within the table, and the lock makes the reference the only one. An abort releases it.
    unsafe {
        pg_sys::LWLockAcquire(lock, pg_sys::LWLockMode::LW_EXCLUSIVE);
        let result = work(&mut *buckets.add((hash >> 32) as usize % BUCKETS));
        pg_sys::LWLockRelease(lock);
        result
    }
}

fn holder(entry: u64) -> TransactionId {
    TransactionId::from((entry >> 32) as u32)
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Own,
    Running,
    /// It has ended, and the snapshot does not see what it did.
    Unseen,
    Past,
}

/// How many ids ago an entry was made. One from before a wraparound looks older than any other.
fn age(entry: u64) -> u32 {
    // SAFETY: takes no pointer.
    let next = unsafe { pg_sys::ReadNextFullTransactionId() }.value as u32;
    if entry == 0 { u32::MAX } else { next.wrapping_sub((entry >> 32) as u32 + 1) }
}

fn state(entry: u64, snapshot: Ref<'_, SnapshotData>) -> State {
    let (id, snapshot) = (holder(entry), snapshot.as_ptr());
    // SAFETY: the snapshot is valid, and only ids from its oldest up to the next are looked up.
    unsafe {
        if entry == 0 || age(entry) > i32::MAX as u32 || pg_sys::TransactionIdPrecedes(id, (*snapshot).xmin) {
            State::Past
        } else if pg_sys::TransactionIdIsCurrentTransactionId(id) {
            State::Own
        } else if pg_sys::TransactionIdIsInProgress(id) {
            State::Running
        } else if pg_sys::XidInMVCCSnapshot(id, snapshot) {
            State::Unseen
        } else {
            State::Past
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    /// Only waits for an exclusive holder.
    None,
    Shared,
    Exclusive,
}

#[derive(Default)]
pub struct Claimed {
    /// The exclusive holders that have ended since the snapshot was taken.
    pub unseen: Vec<TransactionId>,
    /// Whether one of those gave the row another identity.
    pub has_moved: bool,
    /// False if the table had no room for the lock.
    pub is_held: bool,
}

/// One try. The error is the transaction to wait for.
fn try_claim(hash: u64, claim: Claim, snapshot: Ref<'_, SnapshotData>) -> Result<Claimed, TransactionId> {
    let own = if claim == Claim::None { 0 } else { u64::from(super::transaction_id().into_inner()) << 32 };
    with_bucket(hash, |bucket| {
        let (mut claimed, mut taken_over) = (Claimed::default(), None);
        for (at, &entry) in bucket.iter().enumerate().filter(|(_, entry)| (**entry ^ hash) & OF_HASH == 0) {
            let is_exclusive = entry & SHARED == 0;
            match state(entry, snapshot) {
                State::Running if is_exclusive || claim == Claim::Exclusive => return Err(holder(entry)),
                State::Own => claimed.is_held |= is_exclusive || claim != Claim::Exclusive,
                State::Unseen if is_exclusive => {
                    claimed.unseen.push(holder(entry));
                    claimed.has_moved |= entry & MOVED != 0;
                    taken_over = Some(at).filter(|_| claim == Claim::Exclusive);
                }
                _ => {}
            }
        }
        if claim != Claim::None && !claimed.is_held {
            let oldest = || {
                let empty = bucket.iter().position(|&entry| entry == 0);
                let ended =
                    (0..bucket.len()).filter(|&at| matches!(state(bucket[at], snapshot), State::Past | State::Unseen));
                empty.or_else(|| ended.max_by_key(|&at| age(bucket[at])))
            };
            if let Some(at) = taken_over.or_else(oldest) {
                let flags = if claim == Claim::Shared { SHARED } else { u64::from(claimed.has_moved) * MOVED };
                (bucket[at], claimed.is_held) = (own | hash & OF_HASH | flags, true);
            }
        }
        Ok(claimed)
    })
}

/// Locks the row with this hash. `None` if that would wait and must not.
pub fn claim_row(hash: u64, claim: Claim, snapshot: Ref<'_, SnapshotData>, may_wait: bool) -> Option<Claimed> {
    loop {
        match try_claim(hash, claim, snapshot) {
            Ok(claimed) => return Some(claimed),
            Err(_) if !may_wait => return None,
            // SAFETY: without a reason to report, the relation and the row may be NULL.
            Err(holder) => unsafe {
                pg_sys::XactLockTableWait(
                    holder,
                    std::ptr::null_mut(),
                    std::ptr::null_mut(),
                    pg_sys::XLTW_Oper::XLTW_None,
                );
            },
        }
    }
}

/// Tells those who wait for a row that this transaction has locked that they will not find it by its hash.
pub fn mark_moved(hash: u64, snapshot: Ref<'_, SnapshotData>) {
    with_bucket(hash, |bucket| {
        let is_it = |entry: &&mut u64| (**entry ^ hash) & OF_HASH == 0 && state(**entry, snapshot) == State::Own;
        bucket.iter_mut().filter(is_it).for_each(|entry| *entry |= MOVED);
    });
}
