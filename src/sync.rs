//! Locking that outlives a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// One thread's panic must not fail every later call of the process, so poison is ignored.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
