//! The part of NCCL that Warpsmith calls, between emulated ranks of one machine.
//!
//! Messages pass through a file in memory, while their thread asks whether its call has ended.
//! As on InfiniBand,
//! nothing tells of a peer that has died. A group has at most one send and one receive for a peer.

use std::{
    cell::RefCell,
    ffi::{c_char, c_int},
    fs::File,
    os::fd::{AsRawFd, OwnedFd},
    process, ptr,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, memfd_create};

// Of nccl.h.
const SUCCESS: c_int = 0;
const SYSTEM_ERROR: c_int = 2;
const INVALID_ARGUMENT: c_int = 4;
const INVALID_USAGE: c_int = 5;
const IN_PROGRESS: c_int = 7;
const UINT8: c_int = 1;

const CHUNK: usize = 32 << 10;
const PAUSE: Duration = Duration::from_micros(200);

/// The process that has the file, and its descriptor there.
#[repr(C)]
struct Id([u32; 32]);

/// The files of this process's ids, which the other members have yet to open.
static OFFERED: Mutex<Vec<OwnedFd>> = Mutex::new(Vec::new());

/// The file has the number of members that have joined, then a flag for each pair of them, and then
/// a chunk for each pair. A flag is zero, or else one more than the size of the chunk's message.
struct Member {
    file: MmapRaw,
    index: usize,
    members: usize,
    is_aborted: AtomicBool,
    trouble: AtomicI32,
}

impl Member {
    fn join(id: &Id, index: usize, members: usize) -> std::io::Result<Self> {
        let [owner, descriptor, ..] = id.0;
        let path = format!("/proc/{owner}/fd/{descriptor}");
        let file = File::options().read(true).write(true).open(path)?;
        file.set_len((8 + members * members * (8 + CHUNK)) as u64)?;
        let (file, is_aborted) = (MmapRaw::map_raw(&file)?, AtomicBool::new(false));
        let this = Self { file, index, members, is_aborted, trouble: AtomicI32::new(SUCCESS) };
        this.word(0).fetch_add(1, SeqCst);
        while this.word(0).load(SeqCst) < members {
            thread::sleep(10 * PAUSE);
        }
        if owner == process::id() && index == 0 {
            let mut offered = OFFERED.lock().unwrap_or_else(PoisonError::into_inner);
            offered.retain(|file| file.as_raw_fd() as u32 != descriptor);
        }
        Ok(this)
    }

    fn word(&self, index: usize) -> &AtomicUsize {
        // SAFETY: the file starts with these words, which all members use only atomically.
        unsafe { AtomicUsize::from_ptr(self.file.as_mut_ptr().cast::<usize>().add(index)) }
    }
}

struct Transfer {
    member: Arc<Member>,
    peer: usize,
    is_send: bool,
    data: *mut u8,
    bytes: usize,
    moved: usize,
}

impl Transfer {
    /// Moves a chunk, if its turn has come.
    fn advance(&mut self) -> bool {
        let Member { file, index, members, trouble, .. } = &*self.member;
        let (from, to) = if self.is_send { (*index, self.peer) } else { (self.peer, *index) };
        let pair = from * members + to;
        let (flag, size) = (self.member.word(1 + pair), CHUNK.min(self.bytes - self.moved));
        let (seen, full) = (flag.load(SeqCst), self.bytes + 1);
        if !self.is_send && seen != 0 && seen != full {
            trouble.store(INVALID_USAGE, SeqCst);
        }
        if seen != if self.is_send { 0 } else { full } {
            return false;
        }
        // SAFETY: the flag gives this member the chunk, and the caller has vouched for `data`.
        unsafe {
            let chunk = file.as_mut_ptr().add(8 + members * members * 8 + pair * CHUNK);
            let data = self.data.add(self.moved);
            if self.is_send { ptr::copy(data, chunk, size) } else { ptr::copy(chunk, data, size) }
        }
        flag.store(if self.is_send { full } else { 0 }, SeqCst);
        self.moved += size;
        true
    }

    fn is_over(&self) -> bool {
        self.moved == self.bytes || self.member.is_aborted.load(SeqCst)
    }
}

thread_local! {
    static GROUP: RefCell<Option<Vec<Transfer>>> = const { RefCell::new(None) };
    static UNDER_WAY: RefCell<Vec<Transfer>> = const { RefCell::new(Vec::new()) };
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: &mut c_int) -> c_int {
    *version = 22800;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: c_int) -> *const c_char {
    let text = match status {
        SYSTEM_ERROR => c"the emulator reaches only the same user's processes on this machine",
        INVALID_USAGE => c"a message has another size than its receiver expects",
        _ => c"invalid argument",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: *const Member) -> *const c_char {
    c"".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: *mut Id) -> c_int {
    let Ok(file) = memfd_create("nccl", MemfdFlags::CLOEXEC) else { return SYSTEM_ERROR };
    let mut words = [0; 32];
    words[..2].copy_from_slice(&[process::id(), file.as_raw_fd() as u32]);
    OFFERED.lock().unwrap_or_else(PoisonError::into_inner).push(file);
    // SAFETY: nccl.h asks for room for an id, whose alignment is one.
    unsafe { id.write_unaligned(Id(words)) };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    member: &mut *const Member,
    members: c_int,
    id: Id,
    index: c_int,
    _config: *const u8,
) -> c_int {
    let Ok(joined) = Member::join(&id, index as usize, members as usize) else {
        return SYSTEM_ERROR;
    };
    *member = Arc::into_raw(Arc::new(joined));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(member: &Member, status: &mut c_int) -> c_int {
    let is_done = UNDER_WAY.with_borrow_mut(advance_all);
    *status = match member.trouble.load(SeqCst) {
        SUCCESS if !is_done => IN_PROGRESS,
        trouble => trouble,
    };
    SUCCESS
}

/// # Safety
/// `member` is open, and is not used again.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommAbort(member: *const Member) -> c_int {
    // SAFETY: it came from `into_raw`.
    unsafe { Arc::from_raw(member) }.is_aborted.store(true, SeqCst);
    SUCCESS
}

/// # Safety
/// As for an abort, which loses nothing here that has been sent.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommDestroy(member: *const Member) -> c_int {
    // SAFETY: the caller vouches for it.
    unsafe { ncclCommAbort(member) }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> c_int {
    GROUP.set(Some(Vec::new()));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> c_int {
    let Some(transfers) = GROUP.take() else { return INVALID_ARGUMENT };
    UNDER_WAY.set(transfers);
    IN_PROGRESS
}

/// Says whether all are over, or else returns once none has moved for a fifth of a second.
fn advance_all(transfers: &mut Vec<Transfer>) -> bool {
    let mut idle_rounds = 0;
    while idle_rounds < 20 {
        transfers.retain(|transfer| !transfer.is_over());
        if transfers.is_empty() {
            return true;
        }
        if transfers.iter_mut().fold(false, |any, transfer| transfer.advance() | any) {
            idle_rounds = 0;
        } else {
            // Hundreds of ranks may be waiting for the few that have a core.
            thread::sleep(PAUSE * (1 << idle_rounds.min(6)));
            idle_rounds += 1;
        }
    }
    false
}

macro_rules! transfer {
    ($name:ident, $is_send:literal) => {
        /// # Safety
        /// `member` is open, and `data` has that many bytes until the transfer is over or aborted.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            data: *mut u8,
            bytes: usize,
            kind: c_int,
            peer: c_int,
            member: *const Member,
            _stream: usize,
        ) -> c_int {
            // SAFETY: it came from `into_raw`, whose count it keeps.
            let member = unsafe {
                Arc::increment_strong_count(member);
                Arc::from_raw(member)
            };
            let peer = peer as usize;
            GROUP.with_borrow_mut(|group| match group {
                Some(group) if kind == UINT8 && peer < member.members => {
                    group.push(Transfer { member, peer, is_send: $is_send, data, bytes, moved: 0 });
                    SUCCESS
                }
                _ => INVALID_ARGUMENT,
            })
        }
    };
}

transfer!(ncclSend, true);
transfer!(ncclRecv, false);
