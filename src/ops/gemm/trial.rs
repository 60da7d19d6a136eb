//! The tcgen05 main loop has never met hardware. So before a device uses it, small products are
//! compared with the warp-level loop's, and a device that fails gets that loop instead.
//!
//! This catches wrong results and kernels that do not compile or load. It cannot recover from a
//! kernel that hangs or faults.

use super::{problem::Shape, tiling::Tiling};
use crate::{
    DType, Device, Gemm, Operand, Result, Stream, Target, Tensor, jit::Variant, target::MainLoop,
};

/// Ragged, and deep enough to wrap the ring of stages and both buffers.
const SIZES: [usize; 3] = [150, 200, 1200];
/// One of each kind of instruction.
const TYPES: [DType; 2] = [DType::Bf16, DType::E4m3fn];
const TILING: Tiling = Tiling::plain(128, 128);
const LOOPS: [MainLoop; 2] = [MainLoop::Tcgen05, MainLoop::Warp];

/// The target's fastest main loop, unless `WARPSMITH_MAIN_LOOP` is `warp`.
pub(crate) fn preferred(target: Target) -> MainLoop {
    match std::env::var("WARPSMITH_MAIN_LOOP").unwrap_or_default().as_str() {
        "warp" => return MainLoop::Warp,
        "" => {}
        other => tracing::warn!("WARPSMITH_MAIN_LOOP can only be \"warp\"; ignoring {other:?}"),
    }
    target.main_loop()
}

/// The main loop for a device's products. The verdict is kept for the life of the process.
pub(crate) fn main_loop(device: &Device) -> MainLoop {
    *device.trusted_loop().get_or_init(|| {
        let preferred = preferred(device.target());
        if preferred != MainLoop::Tcgen05 {
            return preferred;
        }
        let mut verdict = Ok(false);
        device.backend().beside_capture(&mut || verdict = loops_agree(device));
        let why = match verdict {
            Ok(true) => return MainLoop::Tcgen05,
            Ok(false) => "its results differ".into(),
            Err(error) => error.to_string(),
        };
        tracing::warn!("the tcgen05 main loop failed its trial on {device} ({why}); using the slower warp-level loop");
        MainLoop::Warp
    })
}

/// What the trial launches, for prewarming.
pub(crate) fn variants() -> impl Iterator<Item = Variant> {
    let [_, n, k] = SIZES;
    TYPES.into_iter().flat_map(move |dtype| {
        LOOPS.map(|main_loop| TILING.variant(&Shape::plain(Target::Sm100a, main_loop, dtype, n, k)))
    })
}

/// The data are small whole numbers, whose sums are exact in any order.
fn loops_agree(device: &Device) -> Result<bool> {
    let [m, n, k] = SIZES;
    let mut stream = Stream::new(device)?;
    stream.limit_sms(2)?;
    let mut state = 1u32;
    // Freeing would wait for the whole device, which another stream's capture does not allow.
    let mut tensor = |stream: &Stream, dtype, shape: [usize; 2], choices: &[f32]| {
        let mut draw = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            choices[(state >> 16) as usize % choices.len()]
        };
        let values: Vec<f32> = (0..shape[0] * shape[1]).map(|_| draw()).collect();
        Tensor::from_values(stream, dtype, &shape, &values)
            .map(|tensor| &*Box::leak(Box::new(tensor)))
    };
    for dtype in TYPES {
        let mut operand = |rows: usize, scale_rows| -> Result<Operand<'_>> {
            let values = tensor(&stream, dtype, [rows, k], &[-2.0, -1.0, 0.0, 1.0, 2.0])?.view();
            let scales = dtype
                .is_fp8()
                .then(|| tensor(&stream, DType::Fp32, [scale_rows, k.div_ceil(128)], &[1.0, 2.0]));
            Ok(scales.transpose()?.map_or(values.into(), |scales| Operand::scaled(values, scales)))
        };
        let (a, b) = (operand(m, m)?, operand(n, n.div_ceil(128))?);
        let mut results = Vec::new();
        for (main_loop, unwritten) in LOOPS.into_iter().zip([0.25, 0.5]) {
            let out = tensor(&stream, DType::Bf16, [m, n], &[unwritten])?;
            stream.use_main_loop(main_loop);
            Gemm::new(a, b, out).tiled(Some(TILING)).run(&stream)?;
            results.push(out.to_values(&stream)?);
        }
        if results[0] != results[1] {
            return Ok(false);
        }
    }
    Ok(true)
}
