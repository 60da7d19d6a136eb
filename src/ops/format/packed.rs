//! Quantised weights that are reordered once, so that a GEMM can decode them in registers.
//!
//! A checkpoint's matrix `[.., N, K]` comes as a [`Source`]. Four-bit codes are uint8 `[.., N, K/2]`,
//! with the even column in the low bits, and FP8 ones are e4m3fn `[.., N, K]`. K is a multiple of 8.
//!
//! | Format | A scale for each | Its type | Activations |
//! |---|---|---|---|
//! | `int4_g32`, `int4_g64`, `int4_g128` | 32, 64 or 128 columns | bf16, fp16, fp32 | bf16, fp16 |
//! | The same with `_zp` appended, for zero points | The same | The same | bf16, fp16 |
//! | The same with `_fp8` appended, with or without them | The same | bf16, fp16 | e4m3fn on Hopper |
//! | `nvfp4` | 16 columns | e4m3fn | bf16, fp16 |
//! | `nvfp4_fp4` | The same | The same | bf16 or fp16, which an MLP rounds to NVFP4, on sm_100a and sm_103 |
//! | [`mxfp4`](crate::mxfp4) | 32 columns | e8m0 | bf16; e4m3fn on Blackwell and gfx950 |
//! | `mxfp4_fp8` | 32 columns | e8m0 | e4m3fn on Hopper |
//! | `mxfp8` | 32 columns | e8m0 | bf16, fp16 |
//! | `mxfp8_fp8` | 32 columns | e8m0 | e4m3fn on sm_100a and sm_103 |
//! | `w8a16` | Row, or matrix | A float | bf16, fp16 |
//! | `w8a16_block` | 128x128 block | A float | bf16, fp16 |
//!
//! An int4 weight is its code less its zero point, which is 8 unless it is given, times its scale.
//!
//! ```no_run
//! use warpsmith::{DType, Device, Gemm, Stream, Tensor, packed::{Packed, Source}};
//!
//! let stream = Stream::new(&Device::cuda(0)?)?;
//! let tensor = |dtype, shape: &[usize]| Tensor::zeros(&stream, dtype, shape);
//! let (codes, scales) = (tensor(DType::Uint8, &[512, 128])?, tensor(DType::Bf16, &[512, 8])?);
//! let format = Packed::named("int4_g32", DType::Bf16)?;
//! let packed = tensor(DType::Uint8, &format.shape(512, 256))?;
//! format.pack(&stream, &Source::new(&codes, &scales), &packed)?;
//!
//! let (a, out) = (tensor(DType::Bf16, &[4, 256])?, tensor(DType::Bf16, &[4, 512])?);
//! Gemm::new(&a, format.weights(&packed, [512, 256], None)?, &out).run(&stream)?;
//! # Ok::<(), warpsmith::Error>(())
//! ```

use super::{
    Element, Format, Packing, RowScales, mxfp4,
    packing::{ATOM_K, ATOM_ROWS},
};
use crate::{
    DType, Error, Operand, Result, Stream, TensorView,
    error::{one_of, require},
    jit::Variant,
    ops::{MAX_EXTENT, ROW_ALIGNMENT, Work, rules::Checked},
    runtime::{Named, arguments},
    template::builtin,
};

/// A packed format, with the type of the activations that it is multiplied by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packed {
    pub(super) format: &'static Format,
    pub(super) activations: DType,
}

/// The tensors of matrices as a checkpoint has them. Any strides will do.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Source<'a> {
    codes: TensorView<'a>,
    scales: TensorView<'a>,
    zero_points: Option<TensorView<'a>>,
    derived: Option<[TensorView<'a>; 2]>,
}

impl<'a> Source<'a> {
    /// `scales` are `[.., rows of blocks, blocks of a row]`. Bytes may stand for 8-bit floats.
    pub fn new(codes: impl Into<TensorView<'a>>, scales: impl Into<TensorView<'a>>) -> Self {
        Self { codes: codes.into(), scales: scales.into(), zero_points: None, derived: None }
    }

    /// uint8 of the scales' shape, each from 0 to 15.
    pub fn zero_points(self, zero_points: impl Into<TensorView<'a>>) -> Self {
        Self { zero_points: Some(zero_points.into()), ..self }
    }

    /// `mxfp4_fp8` needs these two results. `row_scales`, fp32 `[.., N]`, go with the packed weights.
    /// `rounded_rows`, one int32, gains the number of rows in which a weight had to be rounded.
    /// That happens only in a block whose scale is under 2^-11 of its row's largest.
    pub fn writing(
        self,
        row_scales: impl Into<TensorView<'a>>,
        rounded_rows: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { derived: Some([row_scales.into(), rounded_rows.into()]), ..self }
    }
}

impl Packed {
    /// A format of the [table](self), for activations of a type that it takes.
    pub fn named(name: &str, activations: DType) -> Result<Self> {
        let all = || super::all().filter(|format| format.is_packed());
        let format = all().find(|format| format.name == name).ok_or_else(|| {
            let known = one_of(all().map(|format| format.name));
            Error::argument("format", format!("must be {known}, not {name:?}"))
        })?;
        let packed = Self { format, activations };
        let taken = packed.packing().activations();
        require!(
            taken.contains(&activations)
                || packed.packing().suits_scaled_mma && activations.is_fp8(),
            "format",
            "{name} takes {} activations, not {activations}",
            one_of(taken)
        );
        Ok(packed)
    }

    /// `None` if the format is not packed.
    pub(crate) fn of(format: Format, activations: DType) -> Result<Option<Self>> {
        format.is_packed().then(|| Self::named(format.name, activations)).transpose()
    }

    pub(crate) fn format(self) -> Format {
        *self.format
    }

    pub(crate) fn activations(self) -> DType {
        self.activations
    }

    pub(crate) fn packing(self) -> &'static Packing {
        self.format.packing().expect("only packed formats are wrapped")
    }

    pub(crate) fn codes_per_byte(self) -> usize {
        if let Element::Code { bits } = self.format.element { 8 / bits } else { 1 }
    }

    pub(crate) fn code_type(self) -> DType {
        if self.codes_per_byte() == 1 { DType::E4m3fn } else { DType::Uint8 }
    }

    /// The shape of one packed matrix of `n` by `k`, in bytes.
    pub fn shape(self, n: usize, k: usize) -> [usize; 2] {
        [k.div_ceil(ATOM_K), n.div_ceil(ATOM_ROWS).saturating_mul(self.packing().atom_bytes)]
    }

    /// Reorders `source` into `packed`: contiguous uint8 of its leading dimension, if any, and then
    /// [`shape`](Self::shape). The order suits the stream's device and this release, so it is not
    /// for storing. Experts are independent, so one can be replaced under a captured graph.
    pub fn pack<'a>(
        self,
        stream: &Stream,
        source: &Source<'_>,
        packed: impl Into<TensorView<'a>>,
    ) -> Result<()> {
        let packed = packed.into();
        Work::run(stream, |work| self.plan_pack(work, source, packed))
    }

    /// What [`pack`](Self::pack) made of matrices of `n` by `k`, as the weights of a
    /// [`Gemm`](crate::Gemm) or an [`Mlp`](crate::moe::Mlp).
    ///
    /// `nvfp4` and `mxfp4_fp8` also need fp32 `scales`, for each matrix or each row, which the weights
    /// are multiplied by. For `nvfp4` these are its global scales.
    pub fn weights<'a>(
        self,
        packed: impl Into<TensorView<'a>>,
        [n, k]: [usize; 2],
        scales: Option<TensorView<'a>>,
    ) -> Result<Operand<'a>> {
        let packed = packed.into();
        let lead = &packed.shape()[..packed.shape().len().saturating_sub(2)];
        let (shape, dtype) = ([lead, &[n, k]].concat(), self.activations);
        // It says what the GEMMs see, and is never read.
        let strides = &[0; 3][..shape.len()];
        let values = TensorView::new(packed.device, packed.address, dtype, &shape, Some(strides))?;
        Ok(Operand { packed: Some((self, packed)), scales, ..values.into() })
    }

    pub(crate) fn plan_pack(
        self,
        work: &mut Work,
        source: &Source<'_>,
        packed: TensorView<'_>,
    ) -> Result<()> {
        let (name, packing) = (self.format.name, self.packing());
        require!(
            !self.format.decodes_to_fp8() || self.format.for_fp8(work.target) == Some(*self.format),
            "format",
            "{name} is for sm_90a alone"
        );
        require!(
            !self.format.is_for_tcgen05() || work.target.has_tcgen05(),
            "format",
            "{name} is for sm_100a and sm_103 alone"
        );
        let ([codes, scales, packed], extents) = self.check_both_forms(work, source, packed)?;
        let tensors = arguments![codes: codes.view, scales: scales.view, packed: packed.view];
        match (source.zero_points, packing.zero_points) {
            (Some(zero_points), Some(true)) => {
                let zero_points =
                    work.check("zero_points", zero_points)?.of_type(&[DType::Uint8])?;
                packed.apart_from([zero_points.of_shape(&["as the scales"], scales.shape())?])?;
            }
            (None, Some(true)) if !self.format.decodes_to_fp8() => {
                return Err(Error::argument(
                    "zero_points",
                    format!("are missing, which {name} has"),
                ));
            }
            (given, _) => {
                require!(given.is_none(), "zero_points", "do not apply to {name}");
            }
        }
        require!(
            source.derived.is_some() == (packing.row_scales == RowScales::Derived),
            "row_scales",
            "are written for mxfp4_fp8, and for no other format"
        );
        if let Some([row_scales, rounded_rows]) = source.derived {
            let rows = &codes.shape()[..codes.shape().len() - 1];
            let counter = work.check("rounded_rows", rounded_rows)?.of_type(&[DType::Int32])?;
            let others = [codes, scales, packed, counter.of_one_element()?];
            let written = work.check("row_scales", row_scales)?.of_type(&[DType::Fp32])?;
            written
                .of_shape(&["groups", "N"][2 - rows.len()..], rows)?
                .writable()?
                .apart_from(others)?;
            let own = arguments![codes: codes.view, scales: scales.view, row_scales, rounded_rows];
            launch_over_rows(
                work,
                Variant::new(&builtin::MXFP4_ROW_SCALES, Vec::new()),
                extents,
                &own,
            );
        }
        let variant = self.packer(scales.dtype());
        if *self.format == mxfp4::FORMAT {
            launch_over_rows(work, variant, extents, &tensors);
            return Ok(());
        }

        let [block_rows, block_columns] = self.format.block.map(|side| side.min(MAX_EXTENT));
        let more = arguments![
            zero_points: source.zero_points,
            channel_scales: source.derived.map(|[row_scales, _]| row_scales),
            block_rows,
            block_columns,
        ];
        launch_over_rows(work, variant, extents, &[&tensors[..], &more].concat());
        Ok(())
    }

    /// The kernel that packs it from scales of this type.
    pub(crate) fn packer(self, scale: DType) -> Variant {
        // Recorded manifests name MXFP4's own template.
        if *self.format == mxfp4::FORMAT {
            return Variant::new(&builtin::MXFP4_PACK, Vec::new());
        }
        let mut settings = self.format.settings();
        settings.extend([
            ("BITS", (8 / self.codes_per_byte()).into()),
            ("DTYPE", self.activations.into()),
            ("SCALE", if scale.size() == 1 { DType::Uint8 } else { scale }.into()),
        ]);
        Variant::new(&builtin::PACK_CODES, settings)
    }

    /// The codes, the scales and the packed form, and the matrices' extents.
    pub(super) fn check_both_forms<'a>(
        self,
        work: &Work,
        &Source { codes, scales, .. }: &Source<'a>,
        packed: TensorView<'a>,
    ) -> Result<([Checked<'a>; 3], [usize; 3])> {
        let [_, n, bytes] = work.check("codes", codes)?.extents();
        let (k, unit) = (bytes * self.codes_per_byte(), 8 / self.codes_per_byte());
        require!(
            k.is_multiple_of(8),
            "codes",
            "must have rows of a multiple of {unit} bytes, not {bytes}"
        );
        let view = self.weights(codes, [n, k], None)?.values;
        let values = Checked { name: "codes".into(), view };
        let [codes, scales] = self.check_pair(work, values, codes, scales)?;
        let packed = self.check(work.check("packed", packed)?, &values)?;
        Ok(([codes, scales, packed.apart_from([codes, scales])?], values.extents()))
    }

    /// The codes and the scales of `values`, as a checkpoint has them.
    pub(super) fn check_pair<'a>(
        self,
        work: &Work,
        values: Checked<'_>,
        codes: TensorView<'a>,
        scales: TensorView<'a>,
    ) -> Result<[Checked<'a>; 2]> {
        let from = 3 - values.shape().len().max(2);
        let [groups, n, k] =
            values.of_rank(&["groups", "N", "K"][from..])?.with_columns_in_eights()?.extents();
        let check = |name, view, types: &[DType], last, [rows, columns]: [usize; 2]| {
            let checked = work.check(name, view)?.of_type(types)?;
            checked.of_shape(&["groups", "N", last][from..], &[groups, rows, columns][from..])
        };
        let mut blocks = self.format.blocks([n, k]);
        // One scale for a matrix is one for each row, with stride 0.
        if self.format.block[1] == super::WHOLE && scales.extents()[1] == 1 {
            blocks[0] = 1;
        }
        let bytes = [n, k / self.codes_per_byte()];
        Ok([
            check("codes", codes, &[self.code_type()], "bytes of a row", bytes)?,
            check("scales", scales, self.packing().scale_types, "blocks of a row", blocks)?,
        ])
    }

    /// That `packed` holds matrices of the shape of `values`.
    pub(in crate::ops) fn check<'a>(
        self,
        packed: Checked<'a>,
        values: &TensorView<'_>,
    ) -> Result<Checked<'a>> {
        let [groups, n, k] = values.extents();
        let ([slices, bytes], from) = (self.shape(n, k), 3 - values.shape().len());
        let dimensions = &["groups", "slices along K", "bytes of a slice"][from..];
        packed.of_type(&[DType::Uint8])?.of_shape(dimensions, &[groups, slices, bytes][from..])?;
        require!(
            packed.is_contiguous() && packed.address.is_multiple_of(ROW_ALIGNMENT as u64),
            packed.name,
            "must be contiguous and start at a multiple of {ROW_ALIGNMENT} bytes"
        );
        require!(groups * slices <= MAX_EXTENT, packed.name, "may have 2^30 slices along K");
        Ok(packed)
    }
}

/// For a kernel that converts matrices of these extents, with a warp for each row at most.
pub(super) fn launch_over_rows(
    work: &mut Work,
    variant: Variant,
    [matrices, rows, columns]: [usize; 3],
    own: &[Named],
) {
    const THREADS: usize = 256;
    let warps = if columns == 0 { 0 } else { matrices * rows };
    let blocks = warps.div_ceil(THREADS / work.target.warp_size());
    let arguments = own.iter().copied().chain(arguments![matrices, rows, columns]);
    work.launch_over(variant, blocks, THREADS, arguments);
}
