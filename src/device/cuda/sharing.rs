//! Memory for several ranks, through the driver's virtual memory management. It travels as file
//! descriptors, and lives until its last mapping is gone, so a dead rank's can still be written.

use std::{
    ffi::{c_int, c_void},
    mem,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    ptr,
};

use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP,
    CUdevice_attribute as Attribute, CUmemAccess_flags, CUmemAccessDesc,
    CUmemAllocationGranularity_flags, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemAllocationType, CUmemLocation, CUmemLocationType, CUmulticastGranularity_flags,
    CUmulticastObjectProp, CUuuid,
};
use memmap2::MmapMut;

use super::{Context, Cuda, driver::call};
use crate::{
    Result,
    device::sharing::{Binder, HOST_WORDS, Link, Mapping, Release, Sharing, Ticket},
};

const AS_DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const MAX_ALIGNMENT: usize = 512 << 20;

/// Physical memory, or a multicast object.
struct Object {
    context: Context,
    handle: u64,
}

impl Object {
    /// `make` is a driver call that writes a handle.
    fn new(context: Context, make: impl FnOnce(&mut u64) -> Result<()>) -> Result<Self> {
        let mut handle = 0;
        context.current(|| make(&mut handle))?;
        Ok(Self { context, handle })
    }

    fn import(context: Context, ticket: &Ticket) -> Result<Self> {
        let descriptor = ticket.descriptor()?.as_raw_fd() as usize as *mut c_void;
        // SAFETY: the descriptor is open, and the driver checks what it stands for.
        Self::new(context, |handle| unsafe {
            call!(cuMemImportFromShareableHandle(handle, descriptor, AS_DESCRIPTOR))
        })
    }

    fn export(&self) -> Result<Ticket> {
        let mut descriptor: c_int = -1;
        // SAFETY: for this kind of handle the driver writes an int, which is a new descriptor.
        self.context.current(|| unsafe {
            let place = (&raw mut descriptor).cast();
            call!(cuMemExportToShareableHandle(place, self.handle, AS_DESCRIPTOR, 0))?;
            Ok(OwnedFd::from_raw_fd(descriptor).into())
        })
    }

    /// `then` runs after the unmapping.
    fn map(self, bytes: usize, then: Option<Release>) -> Result<Mapping> {
        let (context, mut address) = (self.context, 0);
        let access = CUmemAccessDesc {
            location: location(context),
            flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // A multicast binding wants the address to be a multiple of its pages, as the size is.
        let alignment = 1 << bytes.trailing_zeros().min(MAX_ALIGNMENT.ilog2());
        // SAFETY: the range is reserved and mapped here, and given back only once the device has
        // nothing left to run. Unmapping a range that was never mapped only returns an error.
        context.current(|| unsafe {
            call!(cuMemAddressReserve(&mut address, bytes, alignment, 0, 0))?;
            let unmap = Release::new(move || {
                let _ = context.current(|| {
                    let _ = (call!(cuCtxSynchronize()), call!(cuMemUnmap(address, bytes)));
                    call!(cuMemAddressFree(address, bytes))
                });
            });
            call!(cuMemMap(address, bytes, 0, self.handle, 0))?;
            call!(cuMemSetAccess(address, bytes, &access, 1))?;
            let releases = [Some(unmap), then, Some(Release::new(move || drop(self)))];
            Ok(Mapping::new(address, Vec::from_iter(releases.into_iter().flatten())))
        })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the handle.
        let _ = self.context.current(|| unsafe { call!(cuMemRelease(self.handle)) });
    }
}

fn location(context: Context) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: context.device }
}

fn properties(context: Context) -> Result<CUmemAllocationProp> {
    let mut properties = CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: AS_DESCRIPTOR,
        location: location(context),
        // SAFETY: the rest are numbers and a pointer, for which zero means none.
        ..unsafe { mem::zeroed() }
    };
    // NCCL can then have a network card reach the memory, with no copy in between.
    let takes_flag = Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    properties.allocFlags.gpuDirectRDMACapable = has(context, takes_flag)?.into();
    Ok(properties)
}

fn has(context: Context, attribute: Attribute) -> Result<bool> {
    let mut value = 0;
    // SAFETY: the device is valid, and `value` outlives the call.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, context.device))? };
    Ok(value != 0)
}

fn team_of(ranks: usize, bytes: usize) -> CUmulticastObjectProp {
    let handle_types = AS_DESCRIPTOR.0.into();
    CUmulticastObjectProp {
        numDevices: ranks as u32,
        size: bytes,
        handleTypes: handle_types,
        flags: 0,
    }
}

impl Sharing for Cuda {
    fn link(&self) -> Result<Link> {
        let (device, properties) = (self.context.device, properties(self.context)?);
        let (mut uuid, mut page_bytes) = (CUuuid { bytes: [0; 16] }, 0);
        let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: all that is written outlives the calls.
        self.context.current(|| unsafe {
            call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
            call!(cuMemGetAllocationGranularity(&mut page_bytes, &properties, least))
        })?;
        let has_switch = has(self.context, Attribute::CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)?;
        Ok(Link {
            gpu: Some(format!("{:?}", uuid.bytes)),
            page_bytes,
            has_multicast: has_switch && self.facts.platform.target.has_multicast(),
        })
    }

    fn create_shared(&self, bytes: usize, _: bool) -> Result<(Mapping, Ticket)> {
        let properties = properties(self.context)?;
        // SAFETY: the handle and the properties outlive the call.
        let memory = Object::new(self.context, |handle| unsafe {
            call!(cuMemCreate(handle, bytes, &properties, 0))
        })?;
        let ticket = memory.export()?;
        Ok((memory.map(bytes, None)?, ticket))
    }

    fn map_shared(&self, ticket: &Ticket, bytes: usize) -> Result<Mapping> {
        Object::import(self.context, ticket)?.map(bytes, None)
    }

    fn multicast_page_bytes(&self, ranks: usize, bytes: usize) -> Result<usize> {
        let (team, mut page_bytes) = (team_of(ranks, bytes), 0);
        let least = CUmulticastGranularity_flags::CU_MULTICAST_GRANULARITY_MINIMUM;
        // SAFETY: both outlive the call.
        let ask = || unsafe { call!(cuMulticastGetGranularity(&mut page_bytes, &team, least)) };
        self.context.current(ask)?;
        Ok(page_bytes)
    }

    fn create_multicast(&self, ranks: usize, bytes: usize) -> Result<Ticket> {
        let properties = team_of(ranks, bytes);
        // SAFETY: the handle and the properties outlive the call.
        let create = |handle: &mut u64| unsafe { call!(cuMulticastCreate(handle, &properties)) };
        Object::new(self.context, create)?.export()
    }

    fn join_multicast(&self, ticket: &Ticket, bytes: usize) -> Result<Binder> {
        let (context, team) = (self.context, Object::import(self.context, ticket)?);
        let (handle, device) = (team.handle, context.device);
        // SAFETY: the handle lives in `team` until after the unbinding, and the driver checks that
        // the address is that of memory which can be bound.
        unsafe {
            context.current(|| call!(cuMulticastAddDevice(handle, device)))?;
            Ok(Box::new(move |own| {
                context.current(|| call!(cuMulticastBindAddr(handle, 0, own, bytes, 0)))?;
                let unbind =
                    move || context.current(|| call!(cuMulticastUnbind(handle, device, 0, bytes)));
                team.map(bytes, Some(Release::new(move || drop(unbind()))))
            }))
        }
    }

    fn register(&self, mut memory: MmapMut) -> Result<Mapping> {
        let (context, host, mut address) = (self.context, memory.as_mut_ptr().cast(), 0);
        // SAFETY: the memory stays mapped until it is unregistered, which waits for the device.
        context.current(|| unsafe {
            call!(cuMemHostRegister_v2(host, memory.len(), CU_MEMHOSTREGISTER_DEVICEMAP))?;
            let release = Release::new(move || {
                let host = memory.as_mut_ptr().cast();
                let _ = context
                    .current(|| call!(cuCtxSynchronize()).and(call!(cuMemHostUnregister(host))));
                drop(memory);
            });
            call!(cuMemHostGetDevicePointer_v2(&mut address, host, 0))?;
            Ok(Mapping::new(address, [release]))
        })
    }

    fn host_words(&self) -> Result<Mapping> {
        let (context, mut word) = (self.context, ptr::null_mut());
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: `word` outlives the call.
        context.current(|| unsafe { call!(cuMemHostAlloc(&mut word, 8 * HOST_WORDS, flags)) })?;
        let address = word as u64;
        // SAFETY: it was allocated above, and is freed once the device has nothing left to run.
        let free =
            move || unsafe { call!(cuCtxSynchronize()).and(call!(cuMemFreeHost(address as _))) };
        Ok(Mapping::new(address, [Release::new(move || drop(context.current(free)))]))
    }
}
