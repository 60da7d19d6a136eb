//! Hands a launch to the CUDA driver: tensor maps, clusters and overlap with the previous kernel.

use std::{
    cell::RefCell,
    ffi::c_void,
    hash::BuildHasher,
    mem::{self, MaybeUninit},
    ptr,
};

use cudarc::driver::sys::{
    CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, CUtensorMap, CUtensorMapDataType,
    CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion, CUtensorMapSwizzle,
};

use super::driver::call;
use crate::{
    Result,
    device::{Argument, Function, Grid, Handle, TensorMap},
    error::require,
};

const MAX_ARGUMENTS: usize = 144;
const MAX_TENSOR_MAPS: usize = 10;
const UNUSED_MAP: CUtensorMap = CUtensorMap { opaque: [0; 16] };

/// # Safety
/// As for `Backend::launch`, with the function's context current. Only GPUs that `can_overlap`
/// kernels have clusters.
pub(super) unsafe fn launch(
    stream: Handle,
    function: Function,
    grid: Grid,
    arguments: &[Argument],
    can_overlap: bool,
) -> Result<()> {
    require!(arguments.len() <= MAX_ARGUMENTS, "arguments", "may be at most {MAX_ARGUMENTS}");
    let mut maps = [MaybeUninit::<CUtensorMap>::uninit(); MAX_TENSOR_MAPS];
    let mut free_maps = maps.iter_mut();
    let mut pointers = [ptr::null_mut::<c_void>(); MAX_ARGUMENTS];
    for (pointer, argument) in pointers.iter_mut().zip(arguments) {
        *pointer = match argument {
            Argument::TensorMap(map) => {
                require!(
                    free_maps.len() > 0,
                    "arguments",
                    "may hold {MAX_TENSOR_MAPS} tensor maps"
                );
                let encoded = map.as_ref().map_or(Ok(UNUSED_MAP), encoded)?;
                free_maps.next().map_or(ptr::null_mut(), |free| free.write(encoded)).cast()
            }
            plain => plain.pointer().unwrap_or(ptr::null_mut()),
        };
    }

    // SAFETY: zero is a valid attribute, the one that the driver ignores.
    let mut attributes: [CUlaunchAttribute; 2] = unsafe { mem::zeroed() };
    attributes[0].id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[0].value.programmaticStreamSerializationAllowed = grid.may_overlap.into();
    attributes[1].id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[1].value.clusterDim.x = grid.cluster as u32;
    attributes[1].value.clusterDim.y = 1;
    attributes[1].value.clusterDim.z = 1;
    let config = CUlaunchConfig {
        gridDimX: grid.blocks as u32,
        gridDimY: grid.layers[0] as u32,
        gridDimZ: grid.layers[1] as u32,
        blockDimX: grid.threads as u32,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: function.shared_bytes,
        hStream: stream.0 as _,
        attrs: attributes.as_mut_ptr(),
        numAttrs: u32::from(can_overlap) + u32::from(grid.cluster > 1),
    };
    // SAFETY: the caller vouches for the handles and arguments. The driver copies what the
    // pointers lead to before it returns, and writes through none of them.
    unsafe {
        call!(cuLaunchKernelEx(
            &config,
            function.handle.0 as _,
            pointers.as_mut_ptr(),
            ptr::null_mut()
        ))
    }
}

/// An encoding depends on nothing but the map, so each thread keeps some recent ones.
fn encoded(map: &TensorMap) -> Result<CUtensorMap> {
    const PLACES: usize = 1024;
    thread_local! {
        static RECENT: RefCell<Vec<Option<(TensorMap, CUtensorMap)>>> =
            RefCell::new(vec![None; PLACES]);
    }
    let place = foldhash::fast::FixedState::default().hash_one(map) as usize % PLACES;
    let recall = |recent: &RefCell<Vec<_>>| match &mut recent.borrow_mut()[place] {
        Some((known, encoded)) if known == map => Ok(*encoded),
        other => Ok(other.insert((*map, encode(map)?)).1),
    };
    RECENT.try_with(recall).unwrap_or_else(|_| encode(map))
}

fn encode(map: &TensorMap) -> Result<CUtensorMap> {
    // Copies only move bits, so the element's size is all that matters.
    let element = match map.element_bytes {
        _ if map.pads_codes => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B,
        1 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
        _ => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT64,
    };
    let swizzle = match map.box_row_bytes {
        _ if !map.is_swizzled => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
        32 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_32B,
        64 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
        _ => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    };
    // Such a map counts codes.
    let (widening, mut extents) = (1 + usize::from(map.pads_codes), map.extents);
    extents[0] *= widening as u64;
    let box_columns = widening * map.box_row_bytes / map.element_bytes;
    let box_extents = [box_columns, map.box_rows, map.box_batches].map(|it| it as u32);
    let mut encoded = UNUSED_MAP;
    // SAFETY: the arrays have the lengths that a rank of 3 asks for. The tensor is not touched.
    unsafe {
        call!(cuTensorMapEncodeTiled(
            &mut encoded,
            element,
            3,
            map.address as *mut c_void,
            extents.as_ptr(),
            map.pitches.as_ptr(),
            box_extents.as_ptr(),
            [1u32; 3].as_ptr(),
            CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))?
    };
    Ok(encoded)
}

#[test]
fn every_built_in_template_has_room_for_its_arguments() {
    for template in crate::template::builtin::all() {
        assert!(template.header.arguments.len() <= MAX_ARGUMENTS, "{}", template.name());
    }
}
