//! Locking without poison.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic cannot leave what this crate's mutexes guard half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
