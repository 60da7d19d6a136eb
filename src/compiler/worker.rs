//! Compilers in child processes, so that one that crashes, hangs or runs out of memory fails a
//! compile and not the program. Only the command uses them: a library cannot start itself again.
//!
//! A worker's standard input is a socket. It reads a line of JSON, and answers with another and
//! then the binary. It ends as soon as the socket closes, and so does not outlive its parent.

use std::{
    collections::HashMap,
    ffi::OsString,
    io::{self, BufRead, BufReader, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::{
        Mutex, OnceLock, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, Signal, WaitId, WaitIdOptions, getpid, kill_process_group, waitid},
};
use serde::{Deserialize, Serialize};

use super::{Compiled, Compiler, Refusal, found::Found};
use crate::{interrupt, platform::Platform, sync::locked, template::Source};

/// The hidden subcommand that runs [`work`].
pub(crate) const COMMAND: &str = "worker";
/// What starts the command, if it runs inside another program, such as Python.
pub(crate) static HOST: OnceLock<Vec<OsString>> = OnceLock::new();
/// Compilers leak, so a worker is replaced after this many compiles.
const MAX_COMPILES: usize = 200;
/// For so long, a compile that passed its deadline is refused without another try.
const OVERDUE_FOR: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
struct Job {
    compiler: Found,
    kernel: String,
    source: Source,
    platform: Platform,
}

/// What was compiled, and the length of the binary that follows.
type Answer = Result<(Compiled, usize), Refusal>;

/// The life of a worker.
pub(crate) fn work() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let watched = socket.try_clone()?;
    // A compile cannot look up from its work.
    thread::Builder::new().spawn(move || {
        let hang_up = || poll(&mut [PollFd::new(&watched, PollFlags::RDHUP)], None);
        let _ = rustix::io::retry_on_intr(hang_up);
        let _ = kill_process_group(getpid(), Signal::KILL);
    })?;
    let mut compilers: HashMap<PathBuf, Option<Compiler>> = HashMap::new();
    for line in BufReader::new(&socket).lines() {
        let Job { compiler: found, kernel, source, platform } = serde_json::from_str(&line?)?;
        let gone = Refusal::Unusable(format!("{} cannot be read", found.path.display()));
        let compiler = compilers.entry(found.path.clone()).or_insert_with(|| Compiler::at(found));
        let compiled =
            compiler.as_ref().ok_or(gone).and_then(|it| it.compile(&kernel, &source, platform));
        let mut binary = Vec::new();
        let answer: Answer = compiled.map(|mut compiled| {
            binary = std::mem::take(&mut compiled.binary);
            (compiled, binary.len())
        });
        (&socket).write_all(&[serde_json::to_vec(&answer)?, b"\n".into(), binary].concat())?;
    }
    Ok(())
}

struct Worker {
    child: Child,
    socket: BufReader<UnixStream>,
    compiles: usize,
}

impl Worker {
    fn start(deadline: Duration) -> io::Result<Self> {
        let (socket, other_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(deadline))?;
        socket.set_write_timeout(Some(deadline))?;
        // By this name it is the same program, even if an upgrade has replaced its file. In a group
        // of its own it is spared a terminal's Ctrl-C, and can be ended with its children.
        let host = HOST.get().and_then(|words| words.split_first());
        let (name, first_arguments) =
            host.map_or(("warpsmith".as_ref(), &[][..]), |it| (it.0.as_os_str(), it.1));
        let child = Command::new(if host.is_some() { name } else { "/proc/self/exe".as_ref() })
            .arg0(name)
            .args(first_arguments)
            .arg(COMMAND)
            .process_group(0)
            .stdin(OwnedFd::from(other_end))
            .stdout(Stdio::null())
            .spawn()?;
        Ok(Self { child, socket: BufReader::new(socket), compiles: 0 })
    }

    fn ask(&mut self, job: &str, deadline: Duration) -> io::Result<Result<Compiled, Refusal>> {
        self.compiles += 1;
        self.socket.get_ref().write_all(job.as_bytes())?;
        let (started, pause) = (Instant::now(), interrupt::POLL.try_into().unwrap_or_default());
        while poll(&mut [PollFd::new(self.socket.get_ref(), PollFlags::IN)], Some(&pause)) != Ok(1)
        {
            interrupt::check().map_err(io::Error::other)?;
            if started.elapsed() > deadline {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        let mut line = String::new();
        self.socket.read_line(&mut line)?;
        match serde_json::from_str::<Answer>(&line)? {
            Ok((compiled, length)) => {
                let mut binary = vec![0; length];
                self.socket.read_exact(&mut binary)?;
                Ok(Ok(Compiled { binary, ..compiled }))
            }
            Err(refusal) => Ok(Err(refusal)),
        }
    }

    fn is_stopped(&self) -> bool {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        matches!(waitid(WaitId::Pid(Pid::from_child(&self.child)), options), Ok(Some(_)))
    }

    /// Ends it, and says how it ended.
    fn end(mut self) -> String {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        self.child.wait().map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}

/// It has as many workers as there have been callers at once.
pub(crate) struct Pool {
    deadline: Duration,
    idle: Mutex<Vec<Worker>>,
    lost: AtomicU64,
    /// When each job passed its deadline.
    overdue: Mutex<HashMap<blake3::Hash, Instant>>,
}

impl Pool {
    pub fn new(deadline: Duration) -> Self {
        Self {
            deadline,
            idle: Mutex::default(),
            lost: AtomicU64::new(0),
            overdue: Mutex::default(),
        }
    }

    /// Workers that died or passed the deadline.
    pub fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }

    /// If the worker dies, a new one gets one more try.
    pub fn compile(
        &self,
        compiler: &Compiler,
        kernel: &str,
        source: &Source,
        platform: Platform,
    ) -> Result<Compiled, Refusal> {
        let unusable = |why: String| Refusal::Unusable(format!("compiling {kernel} failed: {why}"));
        let (compiler, source) = (compiler.found.clone(), source.clone());
        let job = serde_json::to_string(&Job { compiler, kernel: kernel.into(), source, platform })
            .map_err(|error| unusable(error.to_string()))?
            + "\n";
        let (hash, late) = (
            blake3::hash(job.as_bytes()),
            format!("it passed its deadline of {:?}", self.deadline),
        );
        let mut overdue = locked(&self.overdue);
        overdue.retain(|_, since| since.elapsed() < OVERDUE_FOR);
        if overdue.contains_key(&hash) {
            return Err(unusable(format!("{late}, and is not tried again for {OVERDUE_FOR:?}")));
        }
        drop(overdue);
        let mut idle = locked(&self.idle).pop();
        let mut tries_left = 2;
        loop {
            let mut worker = (idle.take().map_or_else(|| Worker::start(self.deadline), Ok))
                .map_err(|error| unusable(format!("no worker could be started: {error}")))?;
            let error = match worker.ask(&job, self.deadline) {
                Ok(result) => {
                    self.keep(worker);
                    return result;
                }
                Err(error) => error,
            };
            let (is_stopped, ending) = (worker.is_stopped(), worker.end());
            interrupt::check()?;
            self.lost.fetch_add(1, Ordering::Relaxed);
            if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut) {
                // A worker that has been stopped says nothing about its job.
                locked(&self.overdue).extend((!is_stopped).then(|| (hash, Instant::now())));
                return Err(unusable(late));
            }
            tries_left -= 1;
            if tries_left == 0 {
                return Err(unusable(format!(
                    "the compiler died twice ({ending}); if memory is short, lower --jobs"
                )));
            }
            tracing::warn!("the compiler of {kernel} died ({ending}); starting another");
        }
    }

    fn keep(&self, worker: Worker) {
        if worker.compiles < MAX_COMPILES {
            locked(&self.idle).push(worker);
        } else {
            worker.end();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for worker in self.idle.get_mut().unwrap_or_else(PoisonError::into_inner).drain(..) {
            worker.end();
        }
    }
}
