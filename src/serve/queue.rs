//! Compiles that are running or waiting. Equal requests share one.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use axum::body::Bytes;
use tokio::{
    sync::{Semaphore, watch},
    task::spawn_blocking,
    time::timeout,
};

use crate::{Error, Result, cache::Id, interrupt, sync::locked};

/// A variant, and the fingerprint of the compiler that suits its client.
pub(super) type Key = (Id, Option<String>);
type Answer = Option<Result<Bytes>>;
type Pending = HashMap<Key, watch::Sender<Answer>>;

pub(super) struct Queue {
    pending: Arc<Mutex<Pending>>,
    turns: Arc<Semaphore>,
    running: usize,
    capacity: usize,
    merged: AtomicU64,
}

impl Queue {
    pub fn new(running: usize, waiting: usize) -> Self {
        Self {
            pending: Arc::default(),
            turns: Arc::new(Semaphore::new(running)),
            running,
            capacity: running + waiting,
            merged: AtomicU64::new(0),
        }
    }

    pub fn depth(&self) -> usize {
        locked(&self.pending).len()
    }

    /// Requests that have joined another's compile.
    pub fn merged(&self) -> u64 {
        self.merged.load(Ordering::Relaxed)
    }

    /// The result of `build`, or of the one that has this key already. `None` if the queue is full.
    /// A build whose clients have all left is dropped, unless it is running and holds nobody up.
    pub async fn join(
        &self,
        key: Key,
        build: impl FnOnce() -> Result<Bytes> + Send + 'static,
    ) -> Answer {
        let mut answer = {
            let mut pending = locked(&self.pending);
            if let Some(answer) = pending.get(&key) {
                self.merged.fetch_add(1, Ordering::Relaxed);
                answer.subscribe()
            } else if pending.len() == self.capacity {
                return None;
            } else {
                let (tell, answer) = watch::channel(None);
                pending.insert(key.clone(), tell.clone());
                self.start(key, tell, build);
                answer
            }
        };
        answer.wait_for(Option::is_some).await.ok()?.clone()
    }

    fn start(
        &self,
        key: Key,
        tell: watch::Sender<Answer>,
        build: impl FnOnce() -> Result<Bytes> + Send + 'static,
    ) {
        let (pending, turns, running) = (self.pending.clone(), self.turns.clone(), self.running);
        tokio::spawn(async move {
            // Under the lock, so that no client joins a build that is being dropped.
            let is_dropped = |has_turn: bool| {
                let mut pending = locked(&pending);
                let holds_up = || pending.len() > running;
                tell.is_closed() && (!has_turn || holds_up()) && pending.remove(&key).is_some()
            };
            let mut turn = pin!(turns.acquire());
            let _turn = loop {
                tokio::select! {
                    biased;
                    () = tell.closed() => if is_dropped(false) { return },
                    turn = &mut turn => break turn,
                }
            };

            let flag = interrupt::Flag::default();
            let obeyed = flag.clone();
            let mut building = spawn_blocking(move || interrupt::obeying(Some(&obeyed), build));
            let built = loop {
                match timeout(interrupt::POLL, &mut building).await {
                    Ok(built) => break built,
                    Err(_) if is_dropped(true) => {
                        flag.store(true, Ordering::Relaxed);
                        let _ = building.await;
                        return;
                    }
                    Err(_) => {}
                }
            };
            locked(&pending).remove(&key);
            tell.send_replace(Some(
                built.unwrap_or_else(|why| Err(Error::Unavailable(why.to_string()))),
            ));
        });
    }
}
