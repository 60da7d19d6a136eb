//! Weights of four bits, in the OCP's MXFP4 format.
//!
//! A checkpoint holds a matrix `[.., N, K]` as uint8 `codes` `[.., N, K/2]`, the even term in the
//! low bits, and uint8 `scales` `[.., N, ceil(K/32)]`, each a power of two biased by 127. Scale 255
//! makes its block NaN. K is a multiple of 8.
//!
//! Products read a packed form, and multiply it by bf16 activations or, through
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
    ROW_ALIGNMENT, Work,
    rules::{Checked, FLOATS},
};
use crate::{
    DType, Operand, Result, Stream, TensorView, device::Argument, error::require, jit::Variant,
    template::builtin,
};

/// Terms that share a scale.
pub(crate) const BLOCK: usize = 32;
// The sides and the size of `mxfp4::Unit` in templates/include/mxfp4.cuh.
pub(crate) const UNIT_ROWS: usize = 16;
const UNIT_DEPTH: usize = 64;
pub(crate) const UNIT_BYTES: usize = 544;
const THREADS: usize = 256;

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
        let [codes, scales] = check_pair(work, x, codes, scales)?;
        scales.writable()?.apart_from([x, codes.writable()?.apart_from([x])?])?;
        let variant = Variant::new(&builtin::MXFP4_QUANTIZE, vec![("DTYPE", x.dtype().into())]);
        launch(work, variant, [x, codes, scales], x.extents(), Some(rule == ScaleRule::Ocp));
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
        let [codes, scales] = check_pair(work, out, codes, scales)?;
        out.apart_from([codes, scales])?;
        let variant = Variant::new(&builtin::MXFP4_DEQUANTIZE, vec![("OUT", out.dtype().into())]);
        launch(work, variant, [codes, scales, out], out.extents(), None);
        Ok(())
    })
}

/// The shape of one packed matrix, in bytes: as many as its codes and scales have, once `n` is
/// rounded up to 16 and `k` to 64.
pub fn packed_shape(n: usize, k: usize) -> [usize; 2] {
    [k.div_ceil(UNIT_DEPTH), n.div_ceil(UNIT_ROWS).saturating_mul(UNIT_BYTES)]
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
    let (codes, scales, packed) = (codes.into(), scales.into(), packed.into());
    Work::run(stream, |work| plan_pack(work, codes, scales, packed))
}

/// The inverse of [`pack`], for `codes` and `scales` of any strides. A block of scale 255 gets
/// codes of zero.
pub fn unpack<'a>(
    stream: &Stream,
    packed: impl Into<TensorView<'a>>,
    codes: impl Into<TensorView<'a>>,
    scales: impl Into<TensorView<'a>>,
) -> Result<()> {
    let (codes, scales, packed) = (codes.into(), scales.into(), packed.into());
    Work::run(stream, |work| plan_unpack(work, codes, scales, packed))
}

/// What [`pack`] made of matrices of `n` by `k`, as the weights of a [`Gemm`](crate::Gemm) or an
/// [`Mlp`](crate::moe::Mlp).
pub fn weights<'a>(packed: impl Into<TensorView<'a>>, n: usize, k: usize) -> Result<Operand<'a>> {
    weights_for(DType::Bf16, packed.into(), n, k)
}

/// The same weights, for e4m3fn activations. Only sm_100a and gfx950 multiply those.
pub fn weights_for_fp8<'a>(
    packed: impl Into<TensorView<'a>>,
    n: usize,
    k: usize,
) -> Result<Operand<'a>> {
    weights_for(DType::E4m3fn, packed.into(), n, k)
}

pub(crate) fn weights_for(
    activations: DType,
    packed: TensorView<'_>,
    n: usize,
    k: usize,
) -> Result<Operand<'_>> {
    let shape = [lead(&packed), &[n, k]].concat();
    // It says what the products see, and is never read.
    let strides = &[0; 3][..shape.len()];
    let values =
        TensorView::new(packed.device, packed.address, activations, &shape, Some(strides))?;
    Ok(Operand { packed: Some(packed), ..values.into() })
}

fn lead<'v>(view: &'v TensorView<'_>) -> &'v [usize] {
    &view.shape()[..view.shape().len().saturating_sub(2)]
}

pub(crate) fn plan_pack(
    work: &mut Work,
    codes: TensorView<'_>,
    scales: TensorView<'_>,
    packed: TensorView<'_>,
) -> Result<()> {
    let (tensors, extents) = check_both_forms(work, codes, scales, packed)?;
    launch(work, Variant::new(&builtin::MXFP4_PACK, Vec::new()), tensors, extents, None);
    Ok(())
}

pub(crate) fn plan_unpack(
    work: &mut Work,
    codes: TensorView<'_>,
    scales: TensorView<'_>,
    packed: TensorView<'_>,
) -> Result<()> {
    let (tensors, extents) = check_both_forms(work, codes, scales, packed)?;
    tensors[1].writable()?.apart_from([tensors[0].writable()?])?;
    launch(work, Variant::new(&builtin::MXFP4_UNPACK, Vec::new()), tensors, extents, None);
    Ok(())
}

/// The three tensors in the order given, and the matrices' extents.
fn check_both_forms<'a>(
    work: &Work,
    codes: TensorView<'a>,
    scales: TensorView<'a>,
    packed: TensorView<'a>,
) -> Result<([Checked<'a>; 3], [usize; 3])> {
    let [_, n, half] = work.check("codes", codes)?.extents();
    let k = 2 * half;
    require!(k.is_multiple_of(8), "codes", "must have rows of a multiple of 4 bytes, not {half}");
    let values = Checked { name: "codes".into(), view: weights(codes, n, k)?.values };
    let [codes, scales] = check_pair(work, values, codes, scales)?;
    let packed =
        check_packed(work.check("packed", packed)?, &values)?.apart_from([codes, scales])?;
    Ok(([codes, scales, packed], values.extents()))
}

/// The codes and the scales of `values`.
fn check_pair<'a>(
    work: &Work,
    values: Checked<'_>,
    codes: TensorView<'a>,
    scales: TensorView<'a>,
) -> Result<[Checked<'a>; 2]> {
    let rank = values.shape().len().max(2);
    let [groups, n, k] =
        values.of_rank(&["groups", "N", "K"][3 - rank..])?.with_columns_in_eights()?.extents();
    let check = |name, view, last, columns| {
        let checked = work.check(name, view)?.of_type(&[DType::Uint8])?;
        checked.of_shape(&["groups", "N", last][3 - rank..], &[groups, n, columns][3 - rank..])
    };
    Ok([
        check("codes", codes, "K/2", k / 2)?,
        check("scales", scales, "ceil(K/32)", k.div_ceil(BLOCK))?,
    ])
}

pub(super) fn check_packed<'a>(
    packed: Checked<'a>,
    values: &TensorView<'_>,
) -> Result<Checked<'a>> {
    let [groups, n, k] = values.extents();
    let ([slices, bytes], from) = (packed_shape(n, k), 3 - values.shape().len());
    let dimensions = &["groups", "ceil(K/64)", "544 ceil(N/16)"][from..];
    packed.of_type(&[DType::Uint8])?.of_shape(dimensions, &[groups, slices, bytes][from..])?;
    require!(
        packed.is_contiguous() && packed.address.is_multiple_of(ROW_ALIGNMENT as u64),
        packed.name,
        "must be contiguous and start at a multiple of {ROW_ALIGNMENT} bytes"
    );
    require!(groups * slices <= super::MAX_EXTENT, packed.name, "may have 2^30 slices of 64 terms");
    Ok(packed)
}

/// Each of the kernels takes three tensors and the matrices' extents.
fn launch(
    work: &mut Work,
    variant: Variant,
    tensors: [Checked<'_>; 3],
    extents: [usize; 3],
    flag: Option<bool>,
) {
    let arguments = (tensors.into_iter().map(|tensor| tensor.view.into()))
        .chain(extents.map(Argument::from))
        .chain(flag.map(Argument::from));
    let rows = if extents[2] == 0 { 0 } else { extents[0] * extents[1] };
    let blocks = rows.div_ceil(THREADS / work.target.warp_size());
    work.launch_over(variant, blocks, THREADS, arguments.collect());
}
