//! Weights of four bits, in the OCP's MXFP4 format.
//!
//! A checkpoint holds a matrix `[.., N, K]` as uint8 `codes` `[.., N, K/2]`, the even term in the
//! low bits, and uint8 `scales` `[.., N, ceil(K/32)]`, each a power of two biased by 127. Scale 255
//! makes its block NaN. K is a multiple of 8.
//!
//! GEMMs read a packed form, and multiply it by bf16 activations or, through
//! [`weights_for_fp8`], by FP8 ones:
//!
//! ```no_run
//! use warpsmith::{DType, Device, Gemm, Stream, Tensor, mxfp4};
//!
//! let stream = Stream::new(&Device::cuda(0)?)?;
//! let tensor = |dtype, shape: &[usize]| Tensor::zeros(&stream, dtype, shape);
//! let (codes, scales) = (tensor(DType::Uint8, &[512, 360])?, tensor(DType::Uint8, &[512, 23])?);
//! let packed = tensor(DType::Uint8, &mxfp4::packed_shape(512, 720))?;
//! mxfp4::pack(&stream, &codes, &scales, &packed)?;
//!
//! let (a, out) = (tensor(DType::Bf16, &[4, 720])?, tensor(DType::Bf16, &[4, 512])?);
//! Gemm::new(&a, mxfp4::weights(&packed, 512, 720)?, &out).run(&stream)?;
//! # Ok::<(), warpsmith::Error>(())
//! ```

use super::{
    Element, Format, Layout, Packing, RowScales,
    packed::{Packed, Source, launch_over_rows},
    packing::DecodeCost,
};
use crate::{
    DType, Operand, Result, Stream, TensorView,
    jit::Variant,
    ops::{Work, rules::FLOATS},
    runtime::arguments,
    template::builtin,
};

pub(crate) const FORMAT: Format = Format {
    name: "mxfp4",
    element: Element::Code { bits: 4 },
    scale: DType::Uint8,
    block: [1, 32],
    layout: Layout::Packed(&PACKING),
};

const PACKING: Packing = Packing {
    title: "MXFP4",
    header: "mxfp4",
    atom_bytes: 544,
    decoded: &[DType::Bf16],
    suits_scaled_mma: true,
    scale_types: &[DType::Uint8, DType::E8m0],
    zero_points: None,
    row_scales: RowScales::None,
    cost: DecodeCost { time: 1.0, token_time: 1.0, registers: 32 },
};

/// For Hopper, which has no block-scaled instruction.
pub(crate) const FOR_FP8: Format = Format {
    name: "mxfp4_fp8",
    layout: Layout::Packed(&Packing {
        header: "mxfp4_fp8",
        decoded: &[DType::E4m3fn],
        suits_scaled_mma: false,
        row_scales: RowScales::Derived,
        cost: DecodeCost { time: 1.2, token_time: 1.05, registers: 20 },
        ..PACKING
    }),
    ..FORMAT
};

pub(super) const ALL: &[Format] = &[FORMAT, FOR_FP8];
pub(crate) const PACKED: Packed = Packed { format: &FORMAT, activations: DType::Bf16 };

/// How a block's scale follows from its largest magnitude.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleRule {
    /// The least power of two from a sixth of it up, so that nothing is clipped.
    RoundUp,
    /// The greatest power of two up to a quarter of it, as the OCP specifies. It can clip.
    Ocp,
}

/// Rounds `x` (bf16, fp16 or fp32), with ties to even. Any strides will do. A block of zeros gets
/// scale 0, and one with a NaN or an infinity gets 255.
pub fn quantize<'a>(
    stream: &Stream,
    x: impl Into<TensorView<'a>>,
    rule: ScaleRule,
    codes: impl Into<TensorView<'a>>,
    scales: impl Into<TensorView<'a>>,
) -> Result<()> {
    let (x, codes, scales) = (x.into(), codes.into(), scales.into());
    Work::run(stream, |work| {
        let x = work.check("x", x)?.of_type(&FLOATS)?;
        let [codes, scales] = PACKED.check_pair(work, x, codes, scales)?;
        scales.writable()?.apart_from([x, codes.writable()?.apart_from([x])?])?;
        let variant = Variant::new(&builtin::MXFP4_QUANTIZE, vec![("DTYPE", x.dtype().into())]);
        let may_clip = rule == ScaleRule::Ocp;
        let own = arguments![x: x.view, codes: codes.view, scales: scales.view, may_clip];
        launch_over_rows(work, variant, x.extents(), &own);
        Ok(())
    })
}

/// Writes the values to `out` (bf16, fp16 or fp32). Any strides will do.
pub fn dequantize<'a>(
    stream: &Stream,
    codes: impl Into<TensorView<'a>>,
    scales: impl Into<TensorView<'a>>,
    out: impl Into<TensorView<'a>>,
) -> Result<()> {
    let (codes, scales, out) = (codes.into(), scales.into(), out.into());
    Work::run(stream, |work| {
        let out = work.check("out", out)?.of_type(&FLOATS)?.writable()?;
        let [codes, scales] = PACKED.check_pair(work, out, codes, scales)?;
        out.apart_from([codes, scales])?;
        let variant = Variant::new(&builtin::MXFP4_DEQUANTIZE, vec![("OUT", out.dtype().into())]);
        let own = arguments![codes: codes.view, scales: scales.view, out: out.view];
        launch_over_rows(work, variant, out.extents(), &own);
        Ok(())
    })
}

/// The shape of one packed matrix, in bytes: as many as its codes and scales have, once `n` is
/// rounded up to 16 and `k` to 64.
pub fn packed_shape(n: usize, k: usize) -> [usize; 2] {
    PACKED.shape(n, k)
}

/// Reorders `codes` and `scales`, of any strides, into `packed`: contiguous uint8 of their leading
/// dimension, if any, and then [`packed_shape`].
///
/// The order suits the stream's device and this release, so it is not for storing. Experts are
/// independent: one can be replaced under a captured graph by packing into
/// [`select`](TensorView::select) of the whole.
pub fn pack<'a>(
    stream: &Stream,
    codes: impl Into<TensorView<'a>>,
    scales: impl Into<TensorView<'a>>,
    packed: impl Into<TensorView<'a>>,
) -> Result<()> {
    PACKED.pack(stream, &Source::new(codes, scales), packed)
}

/// The inverse of [`pack`], for `codes` and `scales` of any strides. A block of scale 255 gets
/// codes of zero.
pub fn unpack<'a>(
    stream: &Stream,
    packed: impl Into<TensorView<'a>>,
    codes: impl Into<TensorView<'a>>,
    scales: impl Into<TensorView<'a>>,
) -> Result<()> {
    let (source, packed) = (Source::new(codes, scales), packed.into());
    Work::run(stream, |work| plan_unpack(work, &source, packed))
}

pub(crate) fn plan_unpack(work: &mut Work, to: &Source<'_>, packed: TensorView<'_>) -> Result<()> {
    let ([codes, scales, packed], extents) = PACKED.check_both_forms(work, to, packed)?;
    scales.writable()?.apart_from([codes.writable()?])?;
    let tensors = arguments![codes: codes.view, scales: scales.view, packed: packed.view];
    launch_over_rows(work, Variant::new(&builtin::MXFP4_UNPACK, Vec::new()), extents, &tensors);
    Ok(())
}

/// What [`pack`] made of matrices of `n` by `k`, as the weights of a [`Gemm`](crate::Gemm) or an
/// [`Mlp`](crate::moe::Mlp).
pub fn weights<'a>(packed: impl Into<TensorView<'a>>, n: usize, k: usize) -> Result<Operand<'a>> {
    PACKED.weights(packed, [n, k], None)
}

/// The same weights, for e4m3fn activations on Blackwell and gfx950. Hopper needs them
/// [packed](crate::packed) as `mxfp4_fp8` instead.
pub fn weights_for_fp8<'a>(
    packed: impl Into<TensorView<'a>>,
    n: usize,
    k: usize,
) -> Result<Operand<'a>> {
    Packed { activations: DType::E4m3fn, ..PACKED }.weights(packed, [n, k], None)
}
