//! Runs independent jobs on a few threads.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use crate::interrupt;

/// Compilers recurse deeply.
pub(crate) const STACK_BYTES: usize = 16 << 20;

/// `job` of each item, in order. The caller's thread works too, so this finishes even where no
/// thread can be started.
pub(crate) fn map<T: Sync, R: Send + Sync>(
    items: &[T],
    threads: usize,
    job: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let results: Vec<OnceLock<R>> = items.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let work_on_next = || {
        let index = next.fetch_add(1, Ordering::Relaxed);
        items.get(index).map(|item| results[index].get_or_init(|| job(item))).is_some()
    };
    let flag = interrupt::is_possible().then(interrupt::Flag::default);
    let pass_interrupt_on =
        || flag.iter().for_each(|it| it.store(interrupt::is_pending(), Ordering::Relaxed));
    thread::scope(|scope| {
        let (working, all_done) = mpsc::channel::<()>();
        for _ in 1..threads.min(items.len()) {
            let (working, flag) = (working.clone(), flag.as_ref());
            let _ = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || {
                interrupt::obeying(flag, || while work_on_next() {});
                drop(working);
            });
        }
        drop(working);
        while work_on_next() {
            pass_interrupt_on();
        }
        let _ = interrupt::receive(&all_done, Duration::MAX);
        pass_interrupt_on();
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// Runs `job` on a thread of its own. An interrupt calls `end`, which must make it return.
pub(crate) fn apart<R: Send>(
    job: impl FnOnce() -> R + Send,
    end: impl FnOnce(),
) -> std::io::Result<R> {
    thread::scope(|scope| {
        let (working, done) = mpsc::channel::<()>();
        let thread =
            thread::Builder::new().spawn_scoped(scope, move || (job(), drop(working)).0)?;
        if interrupt::receive(&done, Duration::MAX).is_err() {
            end();
        }
        thread.join().map_err(|_| std::io::Error::other("a thread panicked"))
    })
}
