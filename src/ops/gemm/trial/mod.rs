//! A small GEMM that must come out right, before a device runs a kind of kernel that has not met
//! hardware. A kind is a main loop, a form of tiling, and the formats of both operands.
//!
//! This catches wrong results and kernels that do not compile or load. It cannot recover from a
//! kernel that hangs or faults.

mod operands;

use std::sync::LazyLock;

use dashmap::DashMap;

use self::operands::{Drawn, Source};
use super::{Links, fp4, main_loop::WARP, partials::partial_sums, shape::Shape, tiling::Tiling};
use crate::{
    DType, Device, Gemm, Result, Tensor, interrupt,
    jit::Variant,
    ops::{Format, Work, format::Layout, work::Trial},
    packed::Packed,
};

/// Ragged, and deep enough to go round every pipeline.
pub(crate) const N: usize = 200;
const K: usize = 1200;

#[derive(Debug)]
struct Kind {
    name: String,
    shape: Shape,
    tiling: Tiling,
}

/// Whether the plan may count on this tiling.
pub(crate) fn passes(work: &mut Work, shape: &Shape, tiling: &Tiling) -> bool {
    // Only a memo of a pure function, with a few entries for each format.
    static KINDS: LazyLock<DashMap<(Shape, Tiling), &'static Kind>> = LazyLock::new(DashMap::new);
    let Some(tiling) = shape.main_loop.kind_of(shape, tiling) else { return true };
    let shape = stand_in(shape, &tiling);
    let new = || {
        let name =
            format!("the {} main loop for {shape} in tiles of {tiling}", shape.main_loop.name());
        &*Box::leak(Box::new(Kind { name, shape, tiling }))
    };
    let kind = *KINDS.entry((shape, tiling)).or_insert_with(new);
    work.passes(kind)
}

/// Scales count as powers of two or not, which decides the instruction that applies them.
fn stand_in(shape: &Shape, tiling: &Tiling) -> Shape {
    let usual = |scale| match scale {
        DType::Uint8 | DType::Int32 => DType::Uint8,
        _ => DType::Fp32,
    };
    let format = match shape.format.is_packed() {
        true => shape.format,
        false => Format { scale: usual(shape.format.scale), layout: Layout::Rows, ..shape.format },
    };
    Shape {
        format,
        a_scaling: shape.a_scaling,
        a_scale: usual(shape.a_scale),
        has_partials: tiling.parts > 1,
        ..Shape::plain(shape.target, shape.main_loop, shape.dtype, N, K)
    }
}

impl Trial for Kind {
    fn name(&self) -> &str {
        &self.name
    }

    fn variants(&self) -> Vec<Variant> {
        let packed = Packed::of(self.shape.format, self.shape.dtype).ok().flatten();
        let packer = packed.map(|it| it.packer(self.shape.format.scale));
        let quantizer = self.shape.format.takes_fp4().then(|| fp4::variant(self.shape.dtype, K));
        [self.tiling.variant(&self.shape)].into_iter().chain(packer).chain(quantizer).collect()
    }

    /// A kernel that does not compile or load fails it too.
    fn run(&self, device: &Device) -> Result<bool> {
        let why = match self.is_right_on(device) {
            Ok(true) => return Ok(true),
            Ok(false) => "its results are wrong".into(),
            Err(error) if interrupt::is_pending() => return Err(error),
            Err(error) => error.to_string(),
        };
        let has_fallback = self.shape.main_loop != WARP
            && Shape { main_loop: WARP, ..self.shape }.has_instruction();
        let remedy =
            if has_fallback { "using the slower warp-level loop" } else { "refusing such calls" };
        tracing::warn!("{} failed its trial on {device} ({why}); {remedy}", self.name);
        Ok(false)
    }
}

impl Kind {
    fn is_right_on(&self, device: &Device) -> Result<bool> {
        let Self { shape, tiling, .. } = self;
        let (m, mut source) = (tiling.cluster_tile().0 + 5, Source::new(device)?);
        let a_format = Format { scale: shape.a_scale, ..shape.a_scaling.format() };
        let (a, b) = (
            source.draw(shape.dtype, a_format, [m, K])?,
            source.draw(shape.dtype, shape.format, [N, K])?,
        );
        // No sum has a quarter.
        let out = source.tensor(shape.out, &[m, N], &vec![0.125; m * N])?;
        let room = |is_needed: bool, dtype, count| {
            is_needed
                .then(|| source.tensor(dtype, &[count], &vec![255.0; count]).map(Tensor::view))
                .transpose()
        };
        let links = Links {
            partials: room(shape.has_partials, DType::Fp32, partial_sums(m))?,
            quantized: room(shape.format.takes_fp4(), DType::Uint8, fp4::quantized_bytes(m, K))?,
            ..Links::default()
        };

        source.stream.force(shape.main_loop.name());
        Gemm::new(a.operand, b.operand, out)
            .tiled(Some(*tiling))
            .linked(links)
            .run(&source.stream)?;
        // Only the result is rounded, to 16 bits.
        let is_right = |(i, got): (usize, f64)| {
            let sum = f64::from(exact_sum(&a, i / N, &b, i % N));
            (got - sum).abs() <= sum.abs() / 255.0
        };
        Ok(out.to_values(&source.stream)?.into_iter().enumerate().all(is_right))
    }
}

/// The terms are small multiples of a half, so any order gives it.
fn exact_sum(a: &Drawn, row: usize, b: &Drawn, column: usize) -> f32 {
    let [a, b] =
        [(a, row), (b, column)].map(|(it, at)| it.values[at * K..][..K].as_chunks::<8>().0);
    let lanes = a
        .iter()
        .zip(b)
        .fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|i| sums[i] + a[i] * b[i]));
    lanes.iter().sum()
}
