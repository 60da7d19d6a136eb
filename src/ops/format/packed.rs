//! What all packed formats share. The Python package reaches them through [`Packed`], by name.
//!
//! A packed matrix is its slices along K, one after another. A slice is a column of atoms, and an
//! atom holds the codes and the scales of 16 rows by 64 columns, which is what a warp decodes at once.

use std::sync::LazyLock;

use super::{ALL, Element, Format};
use crate::{
    DType, Error, Operand, Result, Stream, TensorView,
    device::TensorMap,
    error::{one_of, require},
    jit::Variant,
    ops::{MAX_EXTENT, ROW_ALIGNMENT, Work, rules::Checked},
    runtime::{Named, arguments},
    template::Template,
};

/// As in include/format.cuh.
const ATOM_ROWS: usize = 16;
const ATOM_K: usize = 64;

/// What is particular to a packed format.
#[derive(Debug)]
pub(crate) struct Packing {
    /// For messages.
    pub title: &'static str,
    /// The size of the header's `Atom`.
    pub atom_bytes: usize,
    /// What its codes decode to, and so the type of the activations.
    pub decoded: DType,
    /// Whether block-scaled matrix instructions can also multiply it by FP8.
    pub suits_scaled_mma: bool,
    pub pack: &'static LazyLock<Template>,
    /// Only those who change weights in place need it.
    pub unpack: Option<&'static LazyLock<Template>>,
    pub cost: DecodeCost,
}

/// What decoding in registers costs the WGMMA loop.
#[derive(Debug)]
pub(crate) struct DecodeCost {
    /// As a multiple of MXFP4's, which the cost model is fitted to.
    pub time: f32,
    /// For two batches of decoded operands, when each thread has one row of weights.
    pub registers: usize,
}

impl Packing {
    pub(super) fn row_bytes(&self, k: usize) -> usize {
        k / ATOM_K * self.atom_bytes / ATOM_ROWS
    }

    /// An atom is a row of the map, and a slice of any matrix is a batch. A box has at most 256
    /// elements across, so they are words.
    pub(super) fn tensor_map(&self, packed: &TensorView<'_>, tile_rows: usize) -> TensorMap {
        let ([groups, slices, bytes], atom) = (packed.extents(), self.atom_bytes);
        TensorMap {
            address: packed.address,
            element_bytes: 4,
            extents: [atom / 4, bytes / atom, groups * slices].map(|extent| extent as u64),
            pitches: [atom, bytes].map(|pitch| pitch as u64),
            box_row_bytes: atom,
            box_rows: tile_rows / ATOM_ROWS,
            box_batches: 1,
            is_swizzled: false,
        }
    }
}

/// A format that is known to be packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packed(pub(super) &'static Format);

impl Packed {
    /// Such as `"mxfp4"`.
    pub fn named(name: &str) -> Result<Self> {
        let all = || ALL.iter().filter(|format| format.is_packed());
        all().find(|format| format.name == name).map(Self).ok_or_else(|| {
            let known = one_of(all().map(|format| format.name));
            Error::argument("format", format!("must be {known}, not {name:?}"))
        })
    }

    pub(crate) fn of(format: Format) -> Option<Self> {
        ALL.iter().find(|it| it.is_packed() && **it == format).map(Self)
    }

    pub(crate) fn format(self) -> Format {
        *self.0
    }

    pub(crate) fn packing(self) -> &'static Packing {
        self.0.packing().expect("only packed formats are wrapped")
    }

    pub(crate) fn codes_per_byte(self) -> usize {
        if let Element::Code { bits } = self.0.element { 8 / bits } else { 1 }
    }

    /// The shape of one packed matrix, in bytes.
    pub fn shape(self, n: usize, k: usize) -> [usize; 2] {
        [k.div_ceil(ATOM_K), n.div_ceil(ATOM_ROWS).saturating_mul(self.packing().atom_bytes)]
    }

    /// Packed matrices of `n` by `k` as weights, for 16-bit activations or for FP8 ones.
    pub fn weights(
        self,
        packed: TensorView<'_>,
        [n, k]: [usize; 2],
        takes_fp8: bool,
    ) -> Result<Operand<'_>> {
        let lead = &packed.shape()[..packed.shape().len().saturating_sub(2)];
        let shape = [lead, &[n, k]].concat();
        let dtype = if takes_fp8 { DType::E4m3fn } else { self.packing().decoded };
        // It says what the GEMMs see, and is never read.
        let strides = &[0; 3][..shape.len()];
        let values = TensorView::new(packed.device, packed.address, dtype, &shape, Some(strides))?;
        Ok(Operand { packed: Some((self, packed)), ..values.into() })
    }

    /// Reorders a checkpoint's codes and scales into the last tensor.
    pub fn pack(self, stream: &Stream, tensors: [TensorView<'_>; 3]) -> Result<()> {
        Work::run(stream, |work| self.plan_pack(work, tensors))
    }

    /// The inverse, with the tensors in the same order.
    pub fn unpack(self, stream: &Stream, tensors: [TensorView<'_>; 3]) -> Result<()> {
        Work::run(stream, |work| self.plan_unpack(work, tensors))
    }

    pub(crate) fn plan_pack(self, work: &mut Work, tensors: [TensorView<'_>; 3]) -> Result<()> {
        let ([codes, scales, packed], extents) = self.check_both_forms(work, tensors)?;
        let variant = Variant::new(self.packing().pack, Vec::new());
        let tensors = arguments![codes: codes.view, scales: scales.view, packed: packed.view];
        launch_over_rows(work, variant, extents, &tensors);
        Ok(())
    }

    pub(crate) fn plan_unpack(self, work: &mut Work, tensors: [TensorView<'_>; 3]) -> Result<()> {
        let ([codes, scales, packed], extents) = self.check_both_forms(work, tensors)?;
        scales.writable()?.apart_from([codes.writable()?])?;
        let Packing { title, unpack, .. } = self.packing();
        let refusal = || Error::argument("packed", format!("{title} cannot be unpacked"));
        let variant = Variant::new(unpack.ok_or_else(refusal)?, Vec::new());
        let tensors = arguments![codes: codes.view, scales: scales.view, packed: packed.view];
        launch_over_rows(work, variant, extents, &tensors);
        Ok(())
    }

    /// The three tensors, and the matrices' extents.
    fn check_both_forms<'a>(
        self,
        work: &Work,
        [codes, scales, packed]: [TensorView<'a>; 3],
    ) -> Result<([Checked<'a>; 3], [usize; 3])> {
        let [_, n, bytes] = work.check("codes", codes)?.extents();
        let (k, unit) = (bytes * self.codes_per_byte(), 8 / self.codes_per_byte());
        require!(
            k.is_multiple_of(8),
            "codes",
            "must have rows of a multiple of {unit} bytes, not {bytes}"
        );
        let view = self.weights(codes, [n, k], false)?.values;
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
        let check = |name, view, dtype, last, [rows, columns]: [usize; 2]| {
            let checked = work.check(name, view)?.of_type(&[dtype])?;
            checked.of_shape(&["groups", "N", last][from..], &[groups, rows, columns][from..])
        };
        Ok([
            check("codes", codes, DType::Uint8, "bytes of a row", [n, k / self.codes_per_byte()])?,
            check("scales", scales, self.0.scale, "blocks of a row", self.0.blocks([n, k]))?,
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
