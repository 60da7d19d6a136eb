//! Memory for several ranks, through HIP's IPC handles.

use std::{
    ffi::{CStr, c_void},
    ptr,
    sync::{Arc, LazyLock, Mutex, Weak},
};

use bytemuck::{Pod, Zeroable};
use memmap2::MmapMut;

use super::{
    Hip,
    api::{self, Api, IpcHandle, call},
};
use crate::{
    Error, Result,
    device::sharing::{HOST_WORDS, Link, Mapping, Release, Sharing, Ticket},
    sync::locked,
};

/// The runtime gives smaller allocations a part of a larger one, which cannot be shared alone.
const PAGE_BYTES: usize = 2 << 20;

/// Process numbers repeat between containers.
static PROCESS: LazyLock<u64> =
    LazyLock::new(|| std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0));

/// This process's own memory by address. It must outlive its rank while another thread's maps it.
static OWN: Mutex<Vec<(u64, Weak<Mapping>)>> = Mutex::new(Vec::new());

fn holding(memory: Arc<Mapping>) -> Mapping {
    Mapping::new(memory.address, [Release::new(move || drop(memory))])
}

/// HIP's own message says only that an argument is invalid.
fn hinting(hint: &str) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::Device { call, message } => {
            Error::Device { call, message: format!("{message}; {hint}") }
        }
        other => other,
    }
}

/// A ticket's bytes. The process that made a handle cannot open it, and uses the address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Shared {
    handle: [u8; 64],
    process: u64,
    address: u64,
    ordinal: i64,
}

impl Hip {
    /// `release` is given the address once the device has nothing left to run.
    fn mapping(
        &self,
        address: *mut c_void,
        release: fn(&Api, *mut c_void) -> Result<()>,
    ) -> Mapping {
        let (hip, address) = (self.clone(), address as u64);
        let release = move |api: &Api| {
            // SAFETY: the call has no preconditions.
            unsafe { call!(api, hipDeviceSynchronize()) }.and(release(api, address as _))
        };
        Mapping::new(address, [Release::new(move || drop(hip.current(release)))])
    }
}

impl Sharing for Hip {
    fn link(&self) -> Result<Link> {
        let mut bus = [0u8; 64];
        // SAFETY: the buffer is one longer than the runtime is told.
        unsafe {
            call!(self.api, hipDeviceGetPCIBusId(bus.as_mut_ptr().cast(), 63, self.ordinal))?
        };
        let bus = CStr::from_bytes_until_nul(&bus).unwrap_or_default().to_string_lossy();
        Ok(Link { gpu: Some(bus.into()), page_bytes: PAGE_BYTES, has_multicast: false })
    }

    fn create_shared(&self, bytes: usize, is_coherent: bool) -> Result<(Mapping, Ticket)> {
        let (mut address, mut handle) = (ptr::null_mut(), IpcHandle([0; 64]));
        let flags = if is_coherent { api::UNCACHED } else { api::CACHED };
        // SAFETY: what is written outlives the calls, and the mapping alone frees the memory.
        let mapping = self.current(|api| unsafe {
            call!(api, hipExtMallocWithFlags(&mut address, bytes, flags))?;
            let mapping = self.mapping(address, |api, address| call!(api, hipFree(address)));
            let exported = call!(api, hipIpcGetMemHandle(&mut handle, address));
            exported
                .map(|()| mapping)
                .map_err(hinting("some hosts need HSA_ENABLE_IPC_MODE_LEGACY=0"))
        })?;
        let (process, address, ordinal) = (*PROCESS, mapping.address, self.ordinal.into());
        let shared = Shared { handle: handle.0, process, address, ordinal };
        let (memory, mut own) = (Arc::new(mapping), locked(&OWN));
        own.retain(|(_, memory)| memory.strong_count() > 0);
        own.push((address, Arc::downgrade(&memory)));
        Ok((
            holding(memory),
            Ticket { bytes: bytemuck::bytes_of(&shared).into(), descriptor: None },
        ))
    }

    fn map_shared(&self, ticket: &Ticket, _: usize) -> Result<Mapping> {
        let shared: Shared = bytemuck::try_pod_read_unaligned(&ticket.bytes)
            .map_err(|_| Error::Unavailable("another rank's memory is not HIP's".into()))?;
        let mut address = ptr::null_mut();
        // SAFETY: the runtime checks the ordinal and the handle, and the mapping alone closes it.
        self.current(|api| unsafe {
            if shared.process != *PROCESS {
                let handle = IpcHandle(shared.handle);
                call!(api, hipIpcOpenMemHandle(&mut address, handle, api::LAZY_PEER_ACCESS))
                    .map_err(hinting(
                        "HIP refuses ranks that have the same process id in different containers",
                    ))?;
                return Ok(self.mapping(address, |api, it| call!(api, hipIpcCloseMemHandle(it))));
            }
            if shared.ordinal != i64::from(self.ordinal) {
                match (api.hipDeviceEnablePeerAccess)(shared.ordinal as i32, api::Flags(0)) {
                    // The runtime would report it again to whoever asks next.
                    api::PEER_ALREADY_ENABLED => drop((api.hipGetLastError)()),
                    status => api.check("hipDeviceEnablePeerAccess", status)?,
                }
            }
            let own = locked(&OWN);
            let memory =
                own.iter().filter(|it| it.0 == shared.address).find_map(|it| it.1.upgrade());
            let memory = memory
                .ok_or_else(|| Error::Unavailable("another rank has freed its memory".into()))?;
            let wait = self.mapping(shared.address as _, |_, _| Ok(()));
            Ok(Mapping::new(shared.address, [Release::new(move || drop((wait, memory)))]))
        })
    }

    fn register(&self, mut memory: MmapMut) -> Result<Mapping> {
        let (host, mut address) = (memory.as_mut_ptr().cast(), ptr::null_mut());
        // SAFETY: the memory stays mapped until it is unregistered, which waits for the device.
        self.current(|api| unsafe {
            call!(api, hipHostRegister(host, memory.len(), api::REGISTER_MAPPED))?;
            let registered = self.mapping(host, |api, host| call!(api, hipHostUnregister(host)));
            call!(api, hipHostGetDevicePointer(&mut address, host, api::Flags(0)))?;
            Ok(Mapping::new(address as u64, [Release::new(move || drop((registered, memory)))]))
        })
    }

    fn host_words(&self) -> Result<Mapping> {
        let mut word = ptr::null_mut();
        let flags = api::Flags(api::PORTABLE.0 | api::MAPPED.0 | api::COHERENT.0);
        // SAFETY: `word` outlives the call, and the mapping alone frees it.
        self.current(|api| unsafe {
            call!(api, hipHostMalloc(&mut word, 8 * HOST_WORDS, flags))?;
            Ok(self.mapping(word, |api, word| call!(api, hipHostFree(word))))
        })
    }
}
