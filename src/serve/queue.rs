//! Compiles that are running or waiting. Equal requests share one.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use axum::body::Bytes;
use tokio::sync::{Semaphore, watch};

use crate::{Error, Result, cache::Id, sync::locked};

/// A variant, and the fingerprint of the compiler that suits its client.
pub(super) type Key = (Id, Option<String>);
type Answer = Option<Result<Bytes>>;
type Pending = HashMap<Key, watch::Receiver<Answer>>;

pub(super) struct Queue {
    pending: Arc<Mutex<Pending>>,
    turns: Arc<Semaphore>,
    capacity: usize,
    merged: AtomicU64,
}

impl Queue {
    pub fn new(running: usize, waiting: usize) -> Self {
        Self {
            pending: Arc::default(),
            turns: Arc::new(Semaphore::new(running)),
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
    /// A build goes on when its clients leave, as others will want it.
    pub async fn join(
        &self,
        key: Key,
        build: impl FnOnce() -> Result<Bytes> + Send + 'static,
    ) -> Answer {
        let mut answer = {
            let mut pending = locked(&self.pending);
            if let Some(answer) = pending.get(&key) {
                self.merged.fetch_add(1, Ordering::Relaxed);
                answer.clone()
            } else if pending.len() == self.capacity {
                return None;
            } else {
                let answer = self.start(key.clone(), build);
                pending.insert(key, answer.clone());
                answer
            }
        };
        answer.wait_for(Option::is_some).await.ok()?.clone()
    }

    fn start(
        &self,
        key: Key,
        build: impl FnOnce() -> Result<Bytes> + Send + 'static,
    ) -> watch::Receiver<Answer> {
        let (tell, answer) = watch::channel(None);
        let (pending, turns) = (self.pending.clone(), self.turns.clone());
        tokio::spawn(async move {
            let _turn = turns.acquire().await;
            let built = tokio::task::spawn_blocking(build).await;
            locked(&pending).remove(&key);
            tell.send_replace(Some(
                built.unwrap_or_else(|why| Err(Error::Unavailable(why.to_string()))),
            ));
        });
        answer
    }
}
