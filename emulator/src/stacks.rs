//! The fibers' stacks.

use std::sync::{Mutex, PoisonError};

use corosensei::stack::{Stack, StackPointer};
use memmap2::{MmapMut, MmapOptions};

use crate::{Result, abi::Region};

/// Unoptimised host code keeps every value on the stack. Only touched pages take memory.
const STACK_BYTES: usize = 256 << 10;
const MAX_SPARE: usize = 16;

/// From earlier launches. Faulting in a page for each thread takes longer than a small kernel does.
static SPARE: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());

/// Those of one launch, in one mapping: a mapping for each fiber would exhaust the system's.
pub struct Stacks(Option<MmapMut>);

impl Stacks {
    pub fn new(count: usize) -> Result<Self> {
        let bytes = (count * STACK_BYTES).max(1);
        let spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let mapping = match spare.filter(|mapping| mapping.len() >= bytes) {
            Some(mapping) => Ok(mapping),
            None => MmapOptions::new().len(bytes).no_reserve_swap().map_anon(),
        };
        mapping.map(|mapping| Self(Some(mapping))).map_err(|error| error.to_string())
    }

    /// Gives each one's place by its index.
    pub fn regions(&mut self) -> impl Fn(usize) -> Region {
        let first = self.0.as_mut().map_or(0, |mapping| mapping.as_mut_ptr() as u64);
        // Tops that differ in their low bits do not all fall into the same few cache sets.
        move |index| Region {
            address: first + (index * STACK_BYTES) as u64,
            bytes: (STACK_BYTES - index % 64 * 576) as u64,
        }
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        if spare.len() < MAX_SPARE {
            spare.extend(self.0.take());
        }
    }
}

/// One of the regions.
pub struct Slab(pub Region);

// SAFETY: the region is page-aligned memory that outlives its fiber. It has no guard page, but
// kernels do not recurse, and their frames take a small part of it.
unsafe impl Stack for Slab {
    fn base(&self) -> StackPointer {
        StackPointer::new((self.0.address + self.0.bytes) as usize)
            .expect("a mapping is not at zero")
    }

    fn limit(&self) -> StackPointer {
        StackPointer::new(self.0.address as usize).expect("a mapping is not at zero")
    }
}
