//! Small GEMMs that must agree, before a device runs kernels that have not met hardware.
//!
//! This catches wrong results and kernels that do not compile or load. It cannot recover from a
//! kernel that hangs or faults.

use super::{
    main_loop::{self, Loop},
    shape::Shape,
    tiling::Tiling,
};
use crate::{
    DType, Device, Gemm, Operand, Result, Stream, Target, Tensor, jit::Variant, mxfp4,
    ops::work::Trial, packed::Packed, template::builtin,
};

/// Ragged, and deep enough to wrap the pipeline and both of tcgen05's buffers.
pub(super) const SIZES: [usize; 3] = [150, 200, 1200];
/// One of each kind of instruction.
pub(super) const TYPES: [DType; 2] = [DType::Bf16, DType::E4m3fn];
pub(super) const TILING: Tiling = Tiling::plain(128, 128);

/// Compares FP8 times MXFP4, by the block-scaled instruction, with bf16 times MXFP4.
pub(super) static SCALED_MMA: Trial =
    Trial { name: "scaled_mma", variants: scaled_variants, run: scaled_agrees };

fn scaled_variants(target: Target) -> Vec<Variant> {
    let [_, n, k] = SIZES;
    let gemm = move |dtype| {
        let plain = Shape::plain(target, main_loop::fastest(target), dtype, n, k);
        TILING.variant(&Shape { format: mxfp4::FORMAT, ..plain }.settled())
    };
    TYPES.map(gemm).into_iter().chain([Variant::new(&builtin::MXFP4_PACK, Vec::new())]).collect()
}

/// Makes tensors of small numbers, whose accumulators are exact in any order.
pub(super) struct Data {
    stream: Stream,
    state: u32,
}

const SMALL: [f32; 5] = [-2.0, -1.0, 0.0, 1.0, 2.0];

impl Data {
    pub fn new(device: &Device) -> Result<Self> {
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

    pub fn operand(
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

    /// What a GEMM leaves unwritten differs from one to the next.
    pub fn agree(&mut self, gemms: [(Loop, Operand<'_>, Operand<'_>); 2]) -> Result<bool> {
        let mut results = Vec::new();
        for ((main_loop, a, b), unwritten) in gemms.into_iter().zip([0.125, 0.375]) {
            let out = self.tensor(DType::Bf16, [SIZES[0], SIZES[1]], &[unwritten])?;
            self.stream.force(main_loop.name());
            Gemm::new(a, b, out).tiled(Some(TILING)).run(&self.stream)?;
            results.push(out.to_values(&self.stream)?);
        }
        Ok(results[0] == results[1])
    }
}

fn scaled_agrees(device: &Device) -> Result<bool> {
    let ([m, n, k], mut data) = (SIZES, Data::new(device)?);
    let main_loop = main_loop::fastest(device.target());
    let codes =
        data.tensor(DType::Uint8, [n, k / 2], &Vec::from_iter((0..=255u8).map(f32::from)))?;
    let scales = data.tensor(DType::Uint8, mxfp4::FORMAT.blocks([n, k]), &[127.0, 128.0])?;
    let packed = data.tensor(DType::Uint8, mxfp4::packed_shape(n, k), &[0.0])?;

    mxfp4::pack(&data.stream, codes, scales, packed)?;
    let [wide, narrow] = TYPES.map(|dtype| -> Result<_> {
        // Both get the same activations.
        data.state = 1;
        let a = data.operand(dtype, [m, m], &[1.0])?;
        Ok((main_loop, a, Packed::named("mxfp4", dtype)?.weights(packed.view(), [n, k], None)?))
    });
    data.agree([wide?, narrow?])
}
