//! Conformance cases of batch-invariant calls.

use fastrand::Rng;

use super::{
    Case, Machine, Outcome, ensure,
    gemm_inputs::{Inputs, Layout, Operands},
    placed::Placement,
};
use crate::{
    DType::{Bf16, Fp32},
    Stream,
    ops::{
        Format, Scaling,
        gemm::{
            epilogue::Epilogue,
            shape::{Grouping, Shape},
            tiling::Tiling,
        },
    },
};

/// A batch decides a GEMM's tiling and a token's place in a tile, so neither may show.
pub(super) fn cases(machine: Machine) -> Vec<Case> {
    let fp8 = machine.target.fp8();
    let plain = |dtype| Shape {
        grouping: Grouping::Ends,
        groups: 2,
        out: Fp32,
        is_batch_invariant: true,
        ..Shape::plain(machine.target, machine.main_loop, dtype, 136, 656)
    };
    let gated =
        |shape, function| Shape { epilogue: Epilogue::of(function, true), biased: true, ..shape };
    let shapes = [
        plain(Bf16),
        plain(fp8),
        Shape { out: fp8, out_scaling: Scaling::Block, ..gated(plain(fp8), "silu") },
        Shape { a_scaling: Scaling::Row, format: Format::TENSOR, ..gated(plain(fp8), "gelu") },
        Shape { format: crate::mxfp4::FORMAT, ..gated(plain(Bf16), "clamped_silu") }.settled(),
    ];
    let mut cases = Vec::new();
    for shape in shapes {
        let tilings = Tiling::all(&shape);
        // The first and the last differ the most.
        for (index, &tiling) in tilings.iter().enumerate().skip(1) {
            let (name, pair) =
                (format!("invariant: {shape} {} and {tiling}", tilings[0]), [tilings[0], tiling]);
            let case = Case::new(name, move |stream, rng| compare(stream, rng, &shape, pair));
            if index + 1 == tilings.len() || index % 5 == 0 {
                cases.push(Case { in_cover: index + 1 == tilings.len(), ..case });
            }
        }
    }
    cases
}

/// The second group's rows stay the same, and start elsewhere in their tiles.
fn compare(stream: &mut Stream, rng: &mut Rng, shape: &Shape, tilings: [Tiling; 2]) -> Outcome {
    const ROWS: usize = 150;
    stream.set_batch_invariant(true);
    let inputs = Inputs::random(rng, shape, &Layout::new(shape.grouping, &[ROWS, 0], 0));
    let skipped = rng.usize(1..ROWS / 2);
    let mut results = Vec::new();
    for (tiling, counts) in tilings.into_iter().zip([[0, ROWS], [skipped, ROWS - skipped]]) {
        let layout = Layout::new(shape.grouping, &counts, 0);
        let operands =
            Operands::new(stream, shape, &inputs, &layout, [Placement::Padded; 2], || false)?;
        operands.gemm(0).tiled(Some(tiling)).run(stream)?;
        let out = operands.out.read(stream)?;
        results.push(Vec::from_iter((skipped..ROWS).flat_map(|row| out.row(0, row))));
    }
    let differing =
        results[0].iter().zip(&results[1]).filter(|(first, second)| first != second).count();
    ensure!(differing == 0, "{differing} of {} elements differ", results[0].len());
    Ok(())
}
