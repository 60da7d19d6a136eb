//! Tells which argument or shared array an address of a user's kernel was made from.
//!
//! Each gets a tag in bits of its address that the host does not use, and arithmetic keeps the tag.
//! So an access that leaves one tensor is caught even if it lands in another.

use crate::{
    Result,
    abi::{Region, Tensor},
};

const TAG_SHIFT: u32 = 48;
const MAX_TAGS: usize = 255;

/// The address of the `index`-th tensor or shared array. Those past the last tag go without.
pub fn tagged(address: u64, index: usize) -> u64 {
    if index < MAX_TAGS { address | (index as u64 + 1) << TAG_SHIFT } else { address }
}

/// The address without its tag, and the index that the tag stood for.
pub fn untagged(address: u64) -> (u64, Option<usize>) {
    // A shared address that has fallen below its start has borrowed from the tag.
    let tag = (address.wrapping_add(1 << 32) >> TAG_SHIFT) as u8;
    (address.wrapping_sub(u64::from(tag) << TAG_SHIFT), usize::from(tag).checked_sub(1))
}

/// A copy of an argument, aligned as any is.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Copied([u8; 128]);

/// Points `arguments` at copies of the `tensors` that have tagged addresses, and gives the copies.
///
/// # Safety
/// The arguments are live memory.
pub unsafe fn tag_arguments(arguments: &mut [Region], tensors: &[Tensor]) -> Vec<Copied> {
    let mut copies = vec![Copied([0; 128]); tensors.len()];
    for (index, (tensor, Copied(copy))) in tensors.iter().zip(&mut copies).enumerate() {
        let argument = &mut arguments[tensor.argument];
        // SAFETY: the caller vouches for it.
        let bytes = unsafe {
            std::slice::from_raw_parts(argument.address as *const u8, argument.bytes as usize)
        };
        copy[..bytes.len()].copy_from_slice(bytes);
        // A kernel may ask whether the address is null.
        if tensor.region.address != 0 {
            let address = tagged(tensor.region.address, index).to_le_bytes();
            copy[tensor.address_offset..][..8].copy_from_slice(&address);
        }
        argument.address = copy.as_ptr() as u64;
    }
    copies
}

impl Tensor {
    /// As in `x[3, 70]; its shape is [3, 70]`.
    pub fn outside(&self, name: &str, indices: [i64; 4]) -> String {
        let (indices, shape) = (&indices[4 - self.rank..], &self.shape[4 - self.rank..]);
        format!("{name}{indices:?}; its shape is {shape:?}")
    }

    /// The same for an address. The index is one of those that lead there.
    pub fn outside_at(&self, name: &str, address: u64) -> String {
        let offset = address.wrapping_sub(self.region.address) as i64;
        let last: u64 = (0..4).map(|it| self.shape[it].saturating_sub(1) * self.strides[it]).sum();
        if self.rank == 0 || self.region.bytes == 0 {
            return format!("byte {offset} of {name}, which has {}", self.region.bytes);
        }
        let mut left = offset.div_euclid((self.region.bytes / (last + 1)) as i64);
        let (mut axes, mut indices) = ([0, 1, 2, 3], [0; 4]);
        axes.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis]));
        for axis in axes.into_iter().filter(|&axis| self.strides[axis] > 0) {
            (indices[axis], left) =
                (left / self.strides[axis] as i64, left % self.strides[axis] as i64);
        }
        indices[3] += left;
        self.outside(name, indices)
    }
}

/// A `__shared__` variable.
pub struct SharedArray {
    pub name: String,
    pub offset: usize,
    /// Dynamic shared memory has no size of its own.
    pub bytes: Option<usize>,
}

impl SharedArray {
    /// A function's variable has its own name at the end of its symbol, after an `E` and a length.
    pub fn name_in(symbol: &str) -> String {
        let own = symbol.char_indices().filter(|it| it.1.is_ascii_digit()).find_map(|(at, _)| {
            let digits = symbol[at..].bytes().take_while(u8::is_ascii_digit).count();
            let (length, rest) = symbol[at..].split_at(digits);
            let (name, after) = rest.split_at_checked(length.parse().ok()?)?;
            (after.is_empty() || after == "E" || after.starts_with(['_', '.']) && after.len() <= 3)
                .then_some(name)
        });
        own.filter(|_| symbol.starts_with("_Z")).unwrap_or(symbol).into()
    }

    pub fn check(&self, offset: usize, bytes: usize) -> Result<()> {
        let start = offset.wrapping_sub(self.offset) as isize;
        match self.bytes {
            Some(size) if start < 0 || start as usize + bytes > size => Err(format!(
                "accesses byte {start} of the shared array `{}` out of bounds; it has {size}",
                self.name
            )),
            _ => Ok(()),
        }
    }
}
