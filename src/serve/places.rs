//! The connections that the server holds. When there is no room, one that has not shown the token
//! makes way.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::sync::locked;

/// Under the usual limit on open files.
const MAX_CONNECTIONS: usize = 512;
/// A client has at least this long to show the token.
const FIRST_REQUEST: Duration = Duration::from_millis(250);

/// What a connection's requests know of it.
#[derive(Default)]
pub(super) struct Standing {
    is_admitted: AtomicBool,
    evicted: Notify,
}

impl Standing {
    pub fn admit(&self) {
        self.is_admitted.store(true, Ordering::Relaxed);
    }

    pub async fn evicted(&self) {
        self.evicted.notified().await;
    }
}

/// By the time of arrival, and a number to tell those of one instant apart.
type Held = BTreeMap<(Instant, u64), Arc<Standing>>;

pub(super) struct Places {
    free: Arc<Semaphore>,
    held: Arc<Mutex<Held>>,
    given: u64,
}

pub(super) struct Place {
    pub standing: Arc<Standing>,
    key: (Instant, u64),
    held: Arc<Mutex<Held>>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Places {
    pub fn new() -> Self {
        Self { free: Semaphore::new(MAX_CONNECTIONS).into(), held: Arc::default(), given: 0 }
    }

    /// For a connection that has just been accepted.
    pub async fn take(&mut self) -> Place {
        let permit = loop {
            if self.free.available_permits() == 0 {
                self.evict_one();
            }
            if let Ok(permit) = timeout(FIRST_REQUEST / 10, self.free.clone().acquire_owned()).await
            {
                break permit.ok();
            }
        };
        self.given += 1;
        let (key, standing) = ((Instant::now(), self.given), Arc::<Standing>::default());
        locked(&self.held).insert(key, standing.clone());
        Place { standing, key, held: self.held.clone(), _permit: permit }
    }

    fn evict_one(&self) {
        let held = locked(&self.held);
        let mut old = held.iter().take_while(|((since, _), _)| since.elapsed() > FIRST_REQUEST);
        if let Some((_, oldest)) = old.find(|(_, it)| !it.is_admitted.load(Ordering::Relaxed)) {
            oldest.evicted.notify_one();
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        locked(&self.held).remove(&self.key);
    }
}
