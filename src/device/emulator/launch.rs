//! Hands a launch to the emulator's library.

use std::{mem::offset_of, ptr};

use super::{
    Emulator, SMS,
    abi::{self, Region},
    failure,
};
use crate::{
    Error, Result,
    device::{Argument, Function, Grid, RawArray, RawPeers, RawSymmetric, RawTensor, TensorMap},
};

impl Emulator {
    /// The kernel may touch nothing but its own arguments' memory.
    pub(super) unsafe fn run_kernel(
        &self,
        function: Function,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()> {
        let maps: Vec<abi::TensorMap> = arguments
            .iter()
            .map(|argument| {
                if let Argument::TensorMap(Some(map)) = argument {
                    encode(map)
                } else {
                    Default::default()
                }
            })
            .collect();
        let place = |(argument, map): (&Argument, &abi::TensorMap)| {
            let (address, bytes) =
                argument.place().unwrap_or((ptr::from_ref(map) as _, size_of_val(map)));
            Region { address: address as u64, bytes: bytes as u64 }
        };
        let places: Vec<Region> = arguments.iter().zip(&maps).map(place).collect();
        let (mut regions, mut teams) = (Vec::new(), Vec::new());
        for argument in arguments {
            match *argument {
                Argument::View(view) | Argument::Tensor(RawTensor { view, .. }) => {
                    regions.push(Region { address: view.address, bytes: view.span })
                }
                Argument::Array(RawArray { address, span: bytes, .. }) => {
                    regions.push(Region { address, bytes })
                }
                Argument::Peers(RawPeers { copies, ranks, own, .. }) => {
                    let present = copies.into_iter().take(ranks as usize);
                    regions.extend(present.map(|address| Region { address, bytes: own.view.span }));
                }
                Argument::Symmetric(RawSymmetric { copies, everywhere, span: bytes, .. }) => {
                    let present = copies.into_iter().filter(|&address| address != 0);
                    regions.extend(present.map(|address| Region { address, bytes }));
                    let addresses = Region { address: everywhere, bytes };
                    teams.extend((everywhere != 0).then_some(abi::Team { addresses, copies }));
                }
                _ => {}
            }
        }
        let tensors = Vec::from_iter(arguments.iter().enumerate().filter_map(described));
        let extents = [grid.blocks, grid.layers[0], grid.layers[1]];
        let blocks = u32::try_from(extents.iter().product::<usize>())
            .map_err(|_| Error::argument("grid", "must have under 2^32 blocks on the emulator"))?;
        let launch = abi::Launch {
            blocks,
            extents: extents.map(|extent| extent as u32),
            threads: grid.threads as u32,
            cluster: grid.cluster as u32,
            shared_bytes: function.shared_bytes,
            shared_limit: self.facts.platform.target.shared_bytes() as u32,
            resident_blocks: (2 * SMS) as u32,
            seed: self.seed,
            arguments: places.as_ptr(),
            argument_count: places.len(),
            regions: regions.as_ptr(),
            region_count: regions.len(),
            teams: teams.as_ptr(),
            team_count: teams.len(),
            tensors: tensors.as_ptr(),
            tensor_count: tensors.len(),
            is_interrupted,
        };
        let mut message = [0; 1024];
        // SAFETY: all that `launch` points to outlives the call, and the caller vouches for the rest.
        let succeeded = unsafe { (self.run)(function.handle.0 as _, &launch, &mut message) };
        if succeeded { Ok(()) } else { Err(failure(&message)) }
    }
}

fn described((argument, given): (usize, &Argument)) -> Option<abi::Tensor> {
    let padded = |first, [a, b, c]: [u64; 3]| [first, a, b, c];
    let (address_offset, address, bytes, rank, shape, strides) = match *given {
        Argument::View(view) => (0, view.address, view.span, 0, [1; 4], [0; 4]),
        Argument::Tensor(RawTensor { shape, view }) => {
            let rank = 3 - shape[..2].iter().take_while(|&&extent| extent == 1).count();
            let (shape, strides) = (padded(1, shape), padded(0, view.strides));
            (offset_of!(RawTensor, view), view.address, view.span, rank, shape, strides)
        }
        Argument::Array(it) => (0, it.address, it.span, it.rank as usize, it.shape, it.strides),
        _ => return None,
    };
    let region = Region { address, bytes };
    Some(abi::Tensor { argument, address_offset, region, rank, shape, strides })
}

extern "C" fn is_interrupted() -> bool {
    crate::interrupt::is_pending()
}

fn encode(map: &TensorMap) -> abi::TensorMap {
    abi::TensorMap {
        address: map.address,
        element_bytes: map.element_bytes as u64,
        extents: map.extents,
        pitches: map.pitches,
        box_row_bytes: map.box_row_bytes as u64,
        box_rows: map.box_rows as u64,
        box_batches: map.box_batches as u64,
        is_swizzled: map.is_swizzled,
        pads_codes: map.pads_codes,
    }
}
