//! Lets the program that hosts the library end a wait or a compile, as Python must for Ctrl-C.

use std::{
    cell::{Cell, RefCell},
    ffi::{c_int, c_void},
    ptr,
    sync::{
        Arc, Mutex, MutexGuard, Once, TryLockError,
        atomic::{AtomicBool, AtomicUsize, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{Error, Result, fork, parallel::STACK_BYTES, sync::locked};

/// A wait looks up this often.
pub(crate) const POLL: Duration = Duration::from_millis(40);

/// Tells other threads that the one they work for has been interrupted.
pub(crate) type Flag = Arc<AtomicBool>;

thread_local! {
    static HOST: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
    static FLAG: RefCell<Option<Flag>> = const { RefCell::new(None) };
}

/// Runs `work`, whose waits end with an error once `is_interrupted` says so. It is asked on this
/// thread alone, and must keep to a yes.
pub fn asking<T>(is_interrupted: fn() -> bool, work: impl FnOnce() -> T) -> T {
    let outer = HOST.replace(Some(is_interrupted));
    let result = work();
    HOST.set(outer);
    result
}

/// The same for a thread that works for another.
pub(crate) fn obeying<T>(flag: Option<&Flag>, work: impl FnOnce() -> T) -> T {
    let outer = FLAG.replace(flag.cloned());
    let result = work();
    FLAG.set(outer);
    result
}

/// Whether anything could interrupt this thread.
pub(crate) fn is_possible() -> bool {
    HOST.get().is_some() || FLAG.with_borrow(Option::is_some)
}

pub(crate) fn is_pending() -> bool {
    FLAG.with_borrow(|flag| flag.as_ref().is_some_and(|it| it.load(Ordering::Relaxed)))
        || HOST.get().is_some_and(|ask| ask())
}

pub(crate) fn error() -> Error {
    Error::Unavailable("the call was interrupted".into())
}

pub(crate) fn check() -> Result<()> {
    if is_pending() { Err(error()) } else { Ok(()) }
}

/// For a lock that is held while kernels are built.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    while is_possible() {
        match mutex.try_lock() {
            Ok(guard) => return Ok(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => check().map(|()| thread::sleep(POLL / 10))?,
        }
    }
    Ok(locked(mutex))
}

/// `None` if the `patience` ends first, or the sender does.
pub(crate) fn receive<T>(from: &Receiver<T>, patience: Duration) -> Result<Option<T>> {
    let started = Instant::now();
    loop {
        match from.recv_timeout(POLL.min(patience)) {
            Err(RecvTimeoutError::Timeout) if started.elapsed() < patience => check()?,
            received => return Ok(received.ok()),
        }
    }
}

/// Runs `work` that may take long to notice its flag. An interrupt leaves it behind on a thread.
pub(crate) fn abandonable<T: Send + 'static>(
    work: impl FnOnce(&AtomicBool) -> T + Send + 'static,
) -> Result<T> {
    if !is_possible() {
        return Ok(work(&AtomicBool::new(false)));
    }
    let (flag, (sender, receiver)) = (Flag::default(), mpsc::channel());
    let (obeyed, no_fork) = (flag.clone(), fork::hold_off());
    let run = move || {
        UNFINISHED.fetch_add(1, Ordering::Relaxed);
        let result = work(&obeyed);
        UNFINISHED.fetch_sub(1, Ordering::Relaxed);
        drop(no_fork);
        let _ = sender.send(result);
    };
    let failed = |why: &dyn std::fmt::Display| Error::Unavailable(format!("a thread {why}"));
    let builder = thread::Builder::new().name("warpsmith-work".into()).stack_size(STACK_BYTES);
    builder.spawn(run).map_err(|error| failed(&format_args!("did not start: {error}")))?;
    let abandon = |_: &Error| {
        flag.store(true, Ordering::Relaxed);
        guard_exit();
    };
    receive(&receiver, Duration::MAX).inspect_err(abandon)?.ok_or_else(|| failed(&"panicked"))
}

static UNFINISHED: AtomicUsize = AtomicUsize::new(0);

/// `exit` would destroy a compiler's statics under a thread that still uses them, and crash.
fn guard_exit() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn leave_at_once(status: c_int, _: *mut c_void) {
        if UNFINISHED.load(Ordering::Relaxed) > 0 {
            // SAFETY: a null stream means all of them, and the process is ending anyway.
            unsafe {
                libc::fflush(ptr::null_mut());
                libc::_exit(status);
            }
        }
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: this is glibc's signature, and the handler lives as long as the process.
    REGISTERED.call_once(|| _ = unsafe { on_exit(leave_at_once, ptr::null_mut()) });
}
