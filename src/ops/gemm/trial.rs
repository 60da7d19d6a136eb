//! The tcgen05 main loop has never met hardware. So before a device uses it, small products are
//! compared with the warp-level loop's, and a device that fails gets that loop instead. FP8 times MXFP4
//! is compared in the same way with bf16 times MXFP4, and refused if they differ.
//!
//! This catches wrong results and kernels that do not compile or load. It cannot recover from a
//! kernel that hangs or faults.

use std::sync::Mutex;

use super::{shape::Shape, tiling::Tiling};
use crate::{
    DType, Device, Gemm, Operand, Result, Stream, Target, Tensor, error::require, fork, interrupt,
    jit::Variant, mxfp4, ops::Scaling, target::MainLoop, template::builtin,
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
    device.trusted_loop().get().copied().unwrap_or_else(|| try_main_loop(device))
}

#[cold]
fn try_main_loop(device: &Device) -> MainLoop {
    let (preferred, trusted) = (preferred(device.target()), device.trusted_loop());
    if preferred != MainLoop::Tcgen05 {
        return *trusted.get_or_init(|| preferred);
    }
    static TURN: Mutex<()> = Mutex::new(());
    let (_no_fork, _turn) = (fork::hold_off(), interrupt::lock(&TURN));
    if let Some(verdict) = trusted.get() {
        return *verdict;
    }
    let mut verdict = Ok(false);
    device.backend().beside_capture(&mut || verdict = loops_agree(device));
    let why = match verdict {
        Ok(true) => return *trusted.get_or_init(|| MainLoop::Tcgen05),
        Ok(false) => "its results differ".into(),
        // That is no verdict, and the call that asked is about to fail as well.
        Err(_) if interrupt::is_pending() => return MainLoop::Warp,
        Err(error) => error.to_string(),
    };
    tracing::warn!(
        "the tcgen05 main loop failed its trial on {device} ({why}); using the slower warp-level loop"
    );
    *trusted.get_or_init(|| MainLoop::Warp)
}

/// What the trial launches, for prewarming.
pub(crate) fn variants() -> impl Iterator<Item = Variant> {
    let [_, n, k] = SIZES;
    TYPES.into_iter().flat_map(move |dtype| {
        LOOPS.map(|main_loop| TILING.variant(&Shape::plain(Target::Sm100a, main_loop, dtype, n, k)))
    })
}

/// An error that stops the trial is no verdict, so the next call tries again.
pub(crate) fn require_scaled(device: &Device) -> Result<()> {
    if device.trusts_scaled().get().is_none() {
        let mut verdict = Ok(false);
        device.backend().beside_capture(&mut || verdict = scaled_agrees(device));
        let verdict = verdict?;
        device.trusts_scaled().get_or_init(|| verdict);
    }
    require!(
        device.trusts_scaled().get() == Some(&true),
        "weights",
        "are MXFP4 for FP8 activations, which gave wrong results in a trial on {device}; use bf16 ones"
    );
    Ok(())
}

pub(crate) fn scaled_variants(target: Target) -> impl Iterator<Item = Variant> {
    let [_, n, k] = SIZES;
    let product = move |dtype| {
        let plain = Shape::plain(target, target.main_loop(), dtype, n, k);
        TILING.variant(&Shape { b_scaling: Scaling::Mxfp4, ..plain }.settled())
    };
    TYPES.map(product).into_iter().chain([Variant::new(&builtin::MXFP4_PACK, Vec::new())])
}

/// Makes tensors of small numbers, whose sums are exact in any order.
struct Data {
    stream: Stream,
    state: u32,
}

const SMALL: [f32; 5] = [-2.0, -1.0, 0.0, 1.0, 2.0];

impl Data {
    fn new(device: &Device) -> Result<Self> {
        let mut stream = Stream::new(device)?;
        stream.limit_sms(2)?;
        Ok(Self { stream, state: 1 })
    }

    /// It is leaked: freeing would wait for the whole device, which another stream's capture does
    /// not allow.
    fn tensor(
        &mut self,
        dtype: DType,
        shape: [usize; 2],
        choices: &[f32],
    ) -> Result<&'static Tensor> {
        let mut draw = || {
            self.state = self.state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            choices[(self.state >> 16) as usize % choices.len()]
        };
        let values: Vec<f32> = (0..shape[0] * shape[1]).map(|_| draw()).collect();
        Ok(Box::leak(Box::new(Tensor::from_values(&self.stream, dtype, &shape, &values)?)))
    }

    fn operand(
        &mut self,
        dtype: DType,
        [rows, scale_rows]: [usize; 2],
        scales: &[f32],
    ) -> Result<Operand<'static>> {
        let k = SIZES[2];
        let values = self.tensor(dtype, [rows, k], &SMALL)?;
        if !dtype.is_fp8() {
            return Ok(values.into());
        }
        Ok(Operand::scaled(
            values,
            self.tensor(DType::Fp32, [scale_rows, k.div_ceil(128)], scales)?,
        ))
    }

    /// What a product leaves unwritten differs from one to the next.
    fn agree(&mut self, products: [(MainLoop, Operand<'_>, Operand<'_>); 2]) -> Result<bool> {
        let mut results = Vec::new();
        for ((main_loop, a, b), unwritten) in products.into_iter().zip([0.125, 0.375]) {
            let out = self.tensor(DType::Bf16, [SIZES[0], SIZES[1]], &[unwritten])?;
            self.stream.use_main_loop(main_loop);
            Gemm::new(a, b, out).tiled(Some(TILING)).run(&self.stream)?;
            results.push(out.to_values(&self.stream)?);
        }
        Ok(results[0] == results[1])
    }
}

fn loops_agree(device: &Device) -> Result<bool> {
    let ([m, n, _], mut data) = (SIZES, Data::new(device)?);
    for dtype in TYPES {
        let a = data.operand(dtype, [m, m], &[1.0, 2.0])?;
        let b = data.operand(dtype, [n, n.div_ceil(128)], &[1.0, 2.0])?;
        if !data.agree(LOOPS.map(|main_loop| (main_loop, a, b)))? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn scaled_agrees(device: &Device) -> Result<bool> {
    let ([m, n, k], mut data) = (SIZES, Data::new(device)?);
    let main_loop = device.target().main_loop();
    data.stream.use_main_loop(main_loop);
    let codes =
        data.tensor(DType::Uint8, [n, k / 2], &Vec::from_iter((0..=255u8).map(f32::from)))?;
    let scales = data.tensor(DType::Uint8, [n, k.div_ceil(mxfp4::BLOCK)], &[127.0, 128.0])?;
    let packed = data.tensor(DType::Uint8, mxfp4::packed_shape(n, k), &[0.0])?;
    mxfp4::pack(&data.stream, codes, scales, packed)?;
    let [wide, narrow] = TYPES.map(|dtype| -> Result<_> {
        // Both get the same activations.
        data.state = 1;
        let a = data.operand(dtype, [m, m], &[1.0])?;
        Ok((main_loop, a, mxfp4::weights_for(dtype, packed.view(), n, k)?))
    });
    data.agree([wide?, narrow?])
}
