//! A cache on another machine. It may be slow, absent or wrong, and a job goes on without it.

#[cfg(feature = "remote")]
mod network;
#[cfg(feature = "remote")]
pub(crate) mod server;
#[cfg(feature = "remote")]
mod store;

use std::{
    sync::{
        Mutex, Once,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use super::{Entry, Wanted};
use crate::{interrupt, platform::Output, sync::locked};

const TIMEOUT: Duration = Duration::from_secs(10);
/// For a caller that cannot compile, and so has nothing better to do than wait.
const PATIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// After a failure the remote is left alone, so that a start pays for one time-out and not for many.
const REST: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A kernel that is asked for so soon after a wait was in vain gets one try. Otherwise a list of
/// kernels would wait for a dead remote once for each.
const SAME_OUTAGE: Duration = Duration::from_secs(1);

enum Reply {
    Entry(Vec<u8>),
    Absent,
    /// It is sound but will not give this kernel, for a reason that the user should know.
    Declined(String),
    Busy,
    /// It may be starting, or out of reach for a while.
    Unreachable(String),
}

/// Failures are in words. Each call returns within `limit`.
trait Transport: Send + Sync {
    fn get(&self, wanted: &Wanted<'_>, limit: Duration) -> Result<Reply, String>;

    /// Stores the entry unless the remote has it, or takes none.
    fn put(&self, _: &Entry, _limit: Duration) -> Result<(), String> {
        Ok(())
    }
}

pub(crate) struct Remote {
    pub url: String,
    transport: Box<dyn Transport>,
    timeout: Option<Duration>,
    failed_at: Mutex<Option<Instant>>,
    unreachable_at: Mutex<Option<Instant>>,
    refuses_writes: AtomicBool,
    declined_warning: Once,
}

impl Remote {
    /// Only checks the address; nothing is sent until a kernel is missing.
    pub fn new(url: &str, token: Option<&str>, timeout: Option<Duration>) -> Result<Self, String> {
        Ok(Self {
            url: url.into(),
            transport: transport(url, token)?,
            timeout,
            failed_at: Mutex::new(None),
            unreachable_at: Mutex::new(None),
            refuses_writes: AtomicBool::new(false),
            declined_warning: Once::new(),
        })
    }

    fn is_resting(&self) -> bool {
        let failed_at = locked(&self.failed_at);
        failed_at.is_some_and(|time| time.elapsed() < REST)
    }

    /// The kernel, checked to be the one that was asked for. `can_compile` says whether the caller
    /// has another way to get it.
    pub fn fetch(&self, wanted: &Wanted<'_>, can_compile: bool) -> Option<Entry> {
        // The emulator runs bitcode on the host, so it takes none from the network.
        if wanted.platform.output == Output::Bitcode || (can_compile && self.is_resting()) {
            return None;
        }
        let _span = tracing::debug_span!("fetch", remote = self.url).entered();
        let limit = self.timeout.unwrap_or(if can_compile { TIMEOUT } else { PATIENT_TIMEOUT });
        let started = Instant::now();
        let is_down = locked(&self.unreachable_at).is_some_and(|time| time.elapsed() < SAME_OUTAGE);
        let failure = loop {
            let may_retry = || !can_compile && started.elapsed() + 2 * RETRY_PAUSE < limit;
            let left = limit.saturating_sub(started.elapsed());
            match self.transport.get(wanted, left) {
                _ if interrupt::is_pending() => return None,
                Ok(Reply::Entry(bytes)) => match Entry::decode(&bytes) {
                    Ok(entry) if wanted.is_met_by(&entry) => return Some(entry),
                    Ok(entry) if wanted.refused.contains(&entry.binary) => return None,
                    Ok(_) => break "it sent another kernel than the one asked for".to_owned(),
                    Err(why) => break format!("it sent a bad entry: {why}"),
                },
                Ok(Reply::Busy) if may_retry() => thread::sleep(RETRY_PAUSE),
                Ok(Reply::Unreachable(_)) if may_retry() && !is_down => thread::sleep(RETRY_PAUSE),
                Ok(Reply::Unreachable(why)) => {
                    *locked(&self.unreachable_at) = Some(Instant::now());
                    break why;
                }
                Ok(Reply::Absent | Reply::Busy) => return None,
                Ok(Reply::Declined(why)) => {
                    self.declined_warning.call_once(|| tracing::warn!("{}: {why}", self.url));
                    return None;
                }
                Err(why) => break why,
            }
        };
        let mut failed_at = locked(&self.failed_at);
        if failed_at.is_none_or(|time| time.elapsed() >= REST) {
            tracing::warn!("doing without the remote {}: {failure}", self.url);
            *failed_at = Some(Instant::now());
        }
        None
    }

    /// Offers an entry to other machines. Says whether nothing has gone wrong with that.
    pub fn share(&self, entry: &Entry) -> bool {
        if self.refuses_writes.load(Ordering::Relaxed) || self.is_resting() {
            return false;
        }
        let shared = self.transport.put(entry, self.timeout.unwrap_or(TIMEOUT));
        if let Err(why) = &shared
            && !interrupt::is_pending()
            && !self.refuses_writes.swap(true, Ordering::Relaxed)
        {
            tracing::warn!("compiled kernels are not being sent to {}: {why}", self.url);
        }
        shared.is_ok()
    }
}

#[cfg(feature = "remote")]
fn transport(url: &str, token: Option<&str>) -> Result<Box<dyn Transport>, String> {
    // The text is not repeated in these messages, as it may hold a password.
    let refuse = || "must be an http://, https:// or s3:// address".to_owned();
    let url = reqwest::Url::parse(url).ok().filter(|url| url.has_host()).ok_or_else(refuse)?;
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
        return Err(
            "must hold no password or query; a server's token goes in WARPSMITH_TOKEN".into()
        );
    }
    match url.scheme() {
        "http" | "https" => Ok(Box::new(server::Server::new(url, token))),
        "s3" => Ok(Box::new(store::Store::new(url)?)),
        _ => Err(refuse()),
    }
}

#[cfg(not(feature = "remote"))]
fn transport(_: &str, _: Option<&str>) -> Result<Box<dyn Transport>, String> {
    Err("needs the crate's `remote` feature, which this program was built without".into())
}
