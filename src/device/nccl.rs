//! NCCL and RCCL, which have the same functions. Only their sends and receives are used.
//!
//! The types are cudarc's. Its loader is not used, as it looks for `libnccl.so`, which is not the
//! name of PyTorch's copy, and panics without one.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    mem::{self, offset_of},
    path::{Path, PathBuf},
    ptr,
    sync::{
        Mutex, OnceLock, TryLockError,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use cudarc::nccl::sys::{
    cudaStream_t, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclResult_t, ncclUniqueId,
};
use libloading::Library;

use super::{Handle, emulator};
use crate::{Error, Result, locate, sync::locked, view::DeviceId};

/// That of ROCm 6.0.
const OLDEST_VERSION: c_int = 21800;
/// What a communicator that does not block says of a call that its own thread is still making.
const IN_PROGRESS: c_int = ncclResult_t::ncclInProgress as c_int;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        /// Results are numbers, since a later release may have more than cudarc's enum.
        #[derive(Clone, Copy, Debug)]
        #[allow(non_snake_case)]
        struct Api {
            $($name: unsafe extern "C" fn($($argument),*) -> c_int,)*
            ncclGetErrorString: unsafe extern "C" fn(c_int) -> *const c_char,
            ncclGetLastError: unsafe extern "C" fn(ncclComm_t) -> *const c_char,
        }

        $(const _: unsafe fn($($argument),*) -> ncclResult_t = cudarc::nccl::sys::$name;)*

        impl Api {
            /// # Safety
            /// `library` is NCCL or RCCL, and is never unloaded.
            unsafe fn of(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of cudarc's bindings to nccl.h.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name))?,)*
                        ncclGetErrorString: *library.get("ncclGetErrorString")?,
                        ncclGetLastError: *library.get("ncclGetLastError")?,
                    })
                }
            }
        }
    };
}

functions! {
    ncclGetVersion(*mut c_int);
    ncclGetUniqueId(*mut ncclUniqueId);
    ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut ncclConfig_t);
    ncclCommGetAsyncError(ncclComm_t, *mut ncclResult_t);
    ncclCommAbort(ncclComm_t);
    ncclCommDestroy(ncclComm_t);
    ncclGroupStart();
    ncclGroupEnd();
    ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t);
    ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t);
}

/// Calls a function of `api` and names it in the error.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($function), ($api.$function)($($argument),*))
    };
}

impl Api {
    fn check(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == 0 || status == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: both give a static string, for any status and without a communicator.
        let [kind, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let message = if detail.is_empty() { kind.into() } else { format!("{kind}: {detail}") };
        Err(Error::Device { call, message })
    }
}

/// The library, loaded.
#[derive(Clone, Debug)]
pub(crate) struct Nccl {
    api: Api,
    pub path: PathBuf,
    /// Such as "2.28.9".
    pub version: String,
}

impl Nccl {
    /// The one that `WARPSMITH_NCCL` names; or that this process has loaded, as PyTorch's is; or
    /// else the machine's.
    pub fn open_for(device: DeviceId) -> Result<Self> {
        let (stem, name, advice) = match device {
            DeviceId::Hip(_) => ("librccl.so", "librccl.so.1", "RCCL, which comes with ROCm"),
            _ => ("libnccl.so", "libnccl.so.2", "NCCL 2.18 or later, such as nvidia-nccl-cu13"),
        };
        let is_it = |file: &PathBuf| {
            file.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(stem.as_bytes()))
        };
        let path = match (locate::variable("WARPSMITH_NCCL"), device) {
            (Some(named), _) => named,
            (None, DeviceId::Emulator(_)) => emulator::locate()?,
            (None, _) => (locate::loaded_files().into_iter().find(is_it))
                .or_else(|| locate::library(&[name]))
                .unwrap_or(name.into()),
        };
        Self::open(&path).map_err(|why| {
            Error::Unavailable(format!(
                "ranks on several nodes need {advice}, and WARPSMITH_NCCL can name its file; {why}"
            ))
        })
    }

    fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the library's initialisers have no preconditions, and it is leaked.
        let api = unsafe { Library::new(path).and_then(|it| Api::of(Box::leak(Box::new(it)))) };
        let api = api.map_err(|it| std::error::Error::source(&it).unwrap_or(&it).to_string())?;
        let mut code = 0;
        // SAFETY: `code` outlives the call.
        unsafe { call!(api, ncclGetVersion(&mut code)) }.map_err(|error| error.to_string())?;
        let version = format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100);
        if code < OLDEST_VERSION {
            return Err(format!("{} is version {version}", path.display()));
        }
        Ok(Self { api, path: path.into(), version })
    }

    /// What the members of a new communicator must all be given.
    pub fn new_id(&self) -> Result<Vec<u8>> {
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: `id` outlives the call.
        unsafe { call!(self.api, ncclGetUniqueId(&mut id))? };
        Ok(bytemuck::cast_slice(&id.internal).into())
    }

    /// Joins with the current device, and waits for all `members`. NCCL allows an abort only while
    /// no call is under way, so the communicator is one whose calls never block.
    pub fn join(
        &self,
        id: &[u8],
        member: usize,
        members: usize,
        deadline: Duration,
    ) -> Result<Communicator> {
        let internal = std::array::from_fn(|at| id.get(at).map_or(0, |&byte| byte as c_char));
        let (id, mut handle, until) =
            (ncclUniqueId { internal }, ptr::null_mut(), Instant::now() + deadline);
        // NCCL reads only so much of it, and keeps its own defaults for the rest.
        let (size, version) = (offset_of!(ncclConfig_t, cgaClusterSize), 21400);
        // SAFETY: its fields are numbers and pointers.
        let mut config = ncclConfig_t {
            size,
            magic: 0xcafe_beef,
            version,
            blocking: 0,
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: `handle` and `config` outlive the call.
        unsafe {
            call!(
                self.api,
                ncclCommInitRankConfig(&mut handle, members as _, id, member as _, &mut config)
            )?
        };
        let communicator = Communicator {
            api: self.api,
            handle: Handle(handle as usize),
            members,
            turn: Mutex::default(),
            failure: OnceLock::new(),
            is_closed: AtomicBool::new(false),
        };
        // SAFETY: it is open, and no other thread has it.
        let joined =
            unsafe { communicator.complete("ncclCommInitRankConfig", || Instant::now() >= until) };
        if let Err(error) = &joined {
            communicator.give_up(error.to_string());
            communicator.close();
        }
        joined.map(|()| communicator)
    }
}

/// A message of `bytes` to every member and one from each, this one included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AllToAll {
    pub bytes: usize,
    pub from: u64,
    pub to: u64,
    /// Bytes between the members' messages, at `from` and at `to`.
    pub pitches: [usize; 2],
}

/// One member's end. It lasts until it is closed.
#[derive(Debug)]
pub(crate) struct Communicator {
    api: Api,
    handle: Handle,
    members: usize,
    /// NCCL takes one thread's calls at a time.
    turn: Mutex<()>,
    failure: OnceLock<String>,
    is_closed: AtomicBool,
}

impl Communicator {
    /// Puts the messages on `stream`. From a failure on nothing arrives, which the receiver finds
    /// out in the same way whether NCCL fails now, later or in a graph.
    ///
    /// # Safety
    /// The stream and the memory are alive, and of the communicator's device, which is current.
    pub unsafe fn all_to_all(&self, stream: Handle, all_to_all: AllToAll) {
        let _turn = locked(&self.turn);
        if self.is_closed.load(Ordering::SeqCst) || self.failure().is_some() {
            return;
        }
        let AllToAll { bytes, from, to, pitches } = all_to_all;
        let (api, this, stream) = (self.api, self.handle.0 as _, stream.0 as _);
        let kind = ncclDataType_t::ncclUint8;
        // SAFETY: the communicator is open, and the caller vouches for the rest.
        let send = || unsafe {
            call!(api, ncclGroupStart())?;
            let listed = (0..self.members).try_for_each(|peer| {
                let [from, to] =
                    [from + (peer * pitches[0]) as u64, to + (peer * pitches[1]) as u64];
                call!(api, ncclSend(from as _, bytes, kind, peer as _, this, stream))?;
                call!(api, ncclRecv(to as _, bytes, kind, peer as _, this, stream))
            });
            listed.and(call!(api, ncclGroupEnd()))?;
            self.complete("a transfer", || self.is_closed.load(Ordering::SeqCst))
        };
        if let Err(error) = send() {
            self.give_up(error.to_string());
        }
    }

    /// Whether a call is in progress, or else what has gone wrong with it or with earlier messages.
    ///
    /// # Safety
    /// It is open, and this thread has the turn.
    unsafe fn is_busy(&self, call: &'static str) -> Result<bool> {
        let mut status: c_int = 0;
        // SAFETY: the caller vouches for the communicator, and the enum has the size of an int.
        unsafe {
            call!(self.api, ncclCommGetAsyncError(self.handle.0 as _, (&raw mut status).cast()))?
        };
        self.api.check(call, status).map(|()| status == IN_PROGRESS)
    }

    /// Waits until the last call has taken effect, which for a transfer is once it is on its stream.
    ///
    /// # Safety
    /// As for `is_busy`.
    unsafe fn complete(&self, call: &'static str, is_over: impl Fn() -> bool) -> Result<()> {
        /// A launch takes far less, so whatever lasts longer is waiting for another node.
        const EAGER: Duration = Duration::from_millis(2);
        let started = Instant::now();
        // SAFETY: the caller vouches for it.
        while is_over() || unsafe { self.is_busy(call)? } {
            if is_over() {
                return Err(Error::Device { call, message: "it did not end in time".into() });
            }
            if started.elapsed() < EAGER { thread::yield_now() } else { thread::sleep(EAGER) }
        }
        Ok(())
    }

    /// The first reason stands.
    pub fn give_up(&self, why: String) {
        let _ = self.failure.set(why);
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// What has gone wrong with earlier messages, such as a connection that has closed.
    ///
    /// # Safety
    /// It is not closed, and no other thread closes it.
    pub unsafe fn trouble(&self) -> Option<String> {
        // A thread that has the turn is asking already.
        let turn = self.turn.try_lock().ok();
        // SAFETY: the caller vouches that it is open, and this thread has the turn.
        let found = turn.as_ref().and_then(|_| unsafe { self.is_busy("a transfer") }.err());
        self.failure.get().cloned().or(found.map(|error| error.to_string()))
    }

    /// Lets its last messages leave; or, after a failure, ends its kernels. NCCL then holds
    /// the thread until every graph with its kernels has been destroyed.
    pub fn close(&self) {
        if self.is_closed.swap(true, Ordering::SeqCst) {
            return;
        }
        // A transfer that is waiting sees that and gives up its turn, unless NCCL_COMM_BLOCKING has
        // overruled the configuration. Only an abort frees it then.
        let until = Instant::now() + Duration::from_secs(1);
        while matches!(self.turn.try_lock(), Err(TryLockError::WouldBlock))
            && Instant::now() < until
        {
            thread::sleep(Duration::from_millis(1));
        }
        let close = self.failure().map_or(self.api.ncclCommDestroy, |_| self.api.ncclCommAbort);
        // SAFETY: this happens once, and no call starts after it. `complete` asks nothing more.
        unsafe { close(self.handle.0 as _) };
    }
}
