//! Checks every access, and finds the host memory behind it.

use crate::{Result, abi::Region, machine::Machine, provenance::untagged};

/// Where kernels see their block's shared memory. No host memory lies here, and the low 32 bits are
/// zero, so that cutting an address to 32 bits gives the offset, as on a GPU.
pub const SHARED_BASE: u64 = 0x0100_0000_0000_0000;

// The flags of an access.
pub const WRITES: u64 = 1;
/// A volatile or atomic load, by which a thread may be waiting for another.
pub const POLLS: u64 = 2;
/// Any volatile or atomic access.
pub const ORDERED: u64 = 4;
/// A load or store of the kernel's own code, and not of an instruction's model. It has a line.
pub const PLAIN: u64 = 8;
/// The alignment that it needs lies above this bit, and the number of its line above that.
pub const ALIGNMENT_SHIFT: u64 = 8;
pub const LINE_SHIFT: u64 = 32;

/// A cluster address holds its block's rank plus one from this bit on.
pub const RANK_SHIFT: u32 = 24;

/// NaN in the float formats of NVIDIA and in 16 bits, and a large value in e4m3fnuz.
pub const POISON: u8 = 0xff;

impl Region {
    pub fn holds(&self, address: u64, bytes: u64) -> bool {
        address.wrapping_sub(self.address) < self.bytes
            && bytes <= self.bytes - (address - self.address)
    }
}

/// Bytes of some block's shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedPlace {
    pub block: usize,
    pub offset: usize,
}

fn alignment_in(flags: u64) -> u64 {
    u64::from(flags as u32 >> ALIGNMENT_SHIFT).max(1)
}

impl Machine<'_> {
    /// What `translate` gives, for the accesses that need neither a search nor a record. A GEMM makes
    /// hardly any others.
    #[inline]
    pub fn translate_usual(
        &mut self,
        thread: usize,
        address: u64,
        bytes: u64,
        flags: u64,
    ) -> Option<u64> {
        if self.kernel.is_traced || address & (alignment_in(flags) - 1) != 0 {
            return None;
        }
        let (own, writes) = (&self.threads[thread], flags & WRITES != 0);
        let block = &mut self.blocks[own.block];
        let shared = Region { address: SHARED_BASE, bytes: block.shared_bytes as u64 };
        let holds = |region: &Region| region.holds(address, bytes);
        let host = if holds(&shared) {
            block.shared.as_mut_ptr() as u64 + (address - SHARED_BASE)
        } else if holds(&own.stack)
            || holds(&self.latest_region)
            || (!writes && holds(&self.latest_constant))
        {
            address
        } else {
            return None;
        };
        self.progress += u64::from(writes);
        Some(host)
    }

    /// The host address of a load or store by `thread`.
    pub fn translate(
        &mut self,
        thread: usize,
        address: u64,
        bytes: u64,
        flags: u64,
    ) -> Result<u64> {
        let (alignment, writes) = (alignment_in(flags), flags & WRITES != 0);
        let deed = if writes { "writes" } else { "reads" };
        let (mut address, mut origin) = (address, None);
        if self.kernel.is_traced {
            self.judge_overwrites()?;
            (address, origin) = untagged(address);
            if flags & PLAIN != 0 {
                self.threads[thread].line = (flags >> LINE_SHIFT) as usize;
            }
        }
        if address & (alignment - 1) != 0 {
            return Err(format!("accesses {address:#x}, which is not a multiple of {alignment}"));
        }
        self.progress += u64::from(writes);
        if address.wrapping_sub(SHARED_BASE - (1 << 32)) < 2 << 32 {
            let (block, bytes) = (self.threads[thread].block, bytes as usize);
            let place = SharedPlace { block, offset: address.wrapping_sub(SHARED_BASE) as usize };
            if let Some(array) = origin.and_then(|index| self.kernel.shared_arrays.get(index)) {
                array.check(place.offset, bytes)?;
            }
            let host = self.shared(place, bytes)?.as_mut_ptr() as u64;
            match flags & (PLAIN | ORDERED) {
                _ if !self.kernel.is_traced => {}
                PLAIN => self.watch(thread, place, bytes, writes)?,
                _ => self.note_block_barrier(block),
            }
            return Ok(host);
        }
        if let Some(tensor) = origin.and_then(|index| self.tensors.get(index)) {
            if bytes == 0 || tensor.region.holds(address, bytes) {
                return Ok(address);
            }
            let name = &self.kernel.parameters[tensor.argument];
            return Err(format!("{deed} out of bounds, at {}", tensor.outside_at(name, address)));
        }
        let holds = |region: &&Region| region.holds(address, bytes);
        if bytes == 0 || holds(&&self.latest_region) || holds(&&self.threads[thread].stack) {
            return Ok(address);
        }
        if let Some(&region) = self.regions.iter().find(holds) {
            self.latest_region = region;
        } else if let Some(&constant) = self.constants.iter().find(holds).filter(|_| !writes) {
            self.latest_constant = constant;
        } else {
            return Err(format!("{deed} {bytes} bytes out of bounds, at {address:#x}"));
        }
        Ok(address)
    }

    /// The block and offset of a 32-bit shared address, which may be another block's.
    pub fn locate(&self, thread: usize, address: u32) -> Result<SharedPlace> {
        let (own, offset) =
            (self.threads[thread].block, (address & ((1 << RANK_SHIFT) - 1)) as usize);
        match (address >> RANK_SHIFT).checked_sub(1) {
            None => Ok(SharedPlace { block: own, offset }),
            Some(rank) => Ok(SharedPlace { block: self.block_of_rank(own, rank)?, offset }),
        }
    }

    pub fn block_of_rank(&self, own: usize, rank: u32) -> Result<usize> {
        let size = self.launch.cluster;
        (rank < size)
            .then_some(own - own % size as usize + rank as usize)
            .ok_or_else(|| format!("names block {rank} of a cluster of {size}"))
    }

    pub fn shared(&mut self, place: SharedPlace, bytes: usize) -> Result<&mut [u8]> {
        let block = &mut self.blocks[place.block];
        if block.live_warps == 0 {
            return Err(format!(
                "touches the shared memory of block {}, which has ended",
                block.index
            ));
        }
        let (size, offset) = (block.shared_bytes, place.offset);
        let inside = block.shared[..size].get_mut(offset..offset.saturating_add(bytes));
        inside.ok_or_else(|| {
            format!(
                "accesses {bytes} bytes out of bounds, at {} of {size} bytes of shared memory",
                offset as isize
            )
        })
    }

    /// Reads global memory for an asynchronous copy.
    pub fn global(&mut self, thread: usize, address: u64, bytes: usize) -> Result<&[u8]> {
        let start = self.translate(thread, address, bytes as u64, 0)?;
        Ok(if bytes == 0 {
            &[]
        } else {
            // SAFETY: `translate` has found the bytes inside live memory.
            unsafe { std::slice::from_raw_parts(start as *const u8, bytes) }
        })
    }

    pub fn write_global(&mut self, thread: usize, address: u64, bytes: &[u8]) -> Result<()> {
        let start = self.translate(thread, address, bytes.len() as u64, WRITES)?;
        // SAFETY: `translate` has found that much writable memory, which `bytes` is no part of.
        unsafe { (start as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}

/// Where the hardware's swizzle of `width` bytes puts a shared-memory address: bits 7 and up
/// exchange the 16-byte pieces of a row (PTX ISA, "Tensor Swizzling Modes").
pub fn swizzled(address: usize, width: usize) -> usize {
    address ^ (address >> 7 & (width / 16 - 1)) << 4
}
