//! Runs a request from blocking code, under a deadline.

use std::{error::Error, io, iter, time::Duration};

use tokio::sync::Notify;

use super::Reply;
use crate::parallel;

/// A host that is up accepts a connection sooner than this.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Each request gets a thread and a runtime of its own. So the caller may be in another runtime,
/// and nothing is left running when the program forks.
pub(super) fn within<T: Send>(
    limit: Duration,
    request: impl Future<Output = Result<T, String>> + Send,
) -> Result<T, String> {
    let interrupted = Notify::new();
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| error.to_string())?;
        let result = runtime.block_on(async {
            tokio::select! {
                result = tokio::time::timeout(limit, request) => result,
                () = interrupted.notified() => Ok(Err("the call was interrupted".into())),
            }
        });
        // A name look-up cannot be cancelled, and is not waited for.
        runtime.shutdown_background();
        result.map_err(|_| format!("no answer within {:.1} s", limit.as_secs_f64()))?
    };
    parallel::apart(run, || interrupted.notify_one()).map_err(|error| error.to_string())?
}

/// For a request that got no answer. Waiting may help, unless TLS has refused the other side.
pub(super) fn unanswered(error: impl Error) -> Result<Reply, String> {
    let is_of_tls = |cause: &(dyn Error + 'static)| {
        let outer = cause.downcast_ref::<io::Error>();
        let nested = iter::successors(outer, |error| error.get_ref()?.downcast_ref());
        nested.map(io::Error::kind).any(|kind| kind == io::ErrorKind::InvalidData)
    };
    let is_final = iter::successors(error.source(), |&error| error.source()).any(is_of_tls);
    if is_final { Err(cause(error)) } else { Ok(Reply::Unreachable(cause(error))) }
}

/// The innermost cause, which is the one that says what happened.
pub(super) fn cause(error: impl Error) -> String {
    let innermost = iter::successors(error.source(), |&error| error.source()).last();
    printable(&innermost.map_or(error.to_string(), ToString::to_string))
}

/// Text from the network, made fit for one line of a log.
pub(super) fn printable(text: &str) -> String {
    text.chars().take(300).map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}
