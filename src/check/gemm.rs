//! Conformance cases of the GEMM.

use std::collections::HashSet;

use fastrand::Rng;
use indexmap::IndexMap;

use super::{
    Case, Machine, Outcome, ensure,
    gemm_inputs::{Inputs, Layout, Operands, partials},
    host::{Host, HostOperand},
    placed::{Placed, PlacedOperand, Placement},
    reference::{Expected, compare_row, expect_untouched},
};
use crate::{
    DType::{self, Bf16, E4m3fn, Fp16, Fp32, Int32, Uint8},
    Gemm, Stream,
    ops::{
        Format, Scaling, format,
        gemm::{
            Links,
            epilogue::Epilogue,
            main_loop,
            partials::partial_sums,
            shape::{Grouping, Role, Shape},
            tiling::{Pair, Tiling},
        },
    },
    pack,
};

/// Between them these have every type, scaling, grouping and epilogue. N and K are ragged: no tile
/// divides N, and K ends inside a scale block, for FP8 even inside 16 bytes.
pub(super) fn shapes(machine: Machine) -> Vec<Shape> {
    use Grouping::{Dense, Ends, Masked, RowIds};
    use Scaling::{Block, None, Row, Tensor};
    const HALF: Format = Format::UNSCALED;
    const TENSOR: Format = Format::TENSOR;
    const ROW: Format = Format::ROW;
    const BLOCK: Format = Format::BLOCK;
    const ROW_BLOCK: Format = Format::ROW_BLOCK;
    const MXFP4: Format = crate::mxfp4::FORMAT;
    // The CDNA loop would leave that to the warp-level one.
    let fp8_k = if machine.main_loop == main_loop::CDNA { 2192 } else { 2184 };
    let shape = |(dtype, a_scaling, format, out, grouping, gated)| Shape {
        groups: if grouping == Dense { 1 } else { 3 },
        grouping,
        out: machine.native(out),
        a_scaling,
        format,
        out_scaling: if out == E4m3fn { Block } else { None },
        epilogue: if gated { Epilogue::of("silu", true) } else { Epilogue::default() },
        ..Shape::plain(
            machine.target,
            machine.main_loop,
            machine.native(dtype),
            328,
            if dtype == E4m3fn { fp8_k } else { 1096 },
        )
    };
    let plain = [
        (E4m3fn, Block, BLOCK, Bf16, Dense, false),
        (E4m3fn, Block, BLOCK, Bf16, Masked, false),
        (E4m3fn, Block, BLOCK, Fp16, RowIds, false),
        (E4m3fn, Block, BLOCK, E4m3fn, Ends, true),
        (E4m3fn, Row, ROW, Fp32, Ends, false),
        (E4m3fn, Row, TENSOR, Bf16, Dense, true),
        (E4m3fn, Block, ROW, E4m3fn, Masked, true),
        (Bf16, None, HALF, Bf16, Dense, false),
        (Bf16, None, HALF, Bf16, Ends, true),
        (Bf16, None, HALF, Fp32, Dense, false),
        (Fp16, None, HALF, Fp16, Masked, false),
        (Fp16, None, HALF, E4m3fn, RowIds, false),
        (Bf16, None, MXFP4, Fp32, Dense, false),
        (Bf16, None, MXFP4, E4m3fn, Masked, true),
    ];
    let biased = |(types, function, is_static): (_, Option<&'static str>, bool)| {
        let shape: Shape = shape(types);
        Shape {
            epilogue: function
                .map_or(shape.epilogue, |it| Epilogue::of(it, shape.epilogue.is_gated)),
            biased: true,
            out_scaling: if is_static { Tensor } else { shape.out_scaling },
            ..shape
        }
    };
    let others = [
        ((Bf16, None, MXFP4, Bf16, Ends, true), Some("clamped_silu"), false),
        ((Bf16, None, MXFP4, Bf16, RowIds, false), Option::None, false),
        ((E4m3fn, Row, TENSOR, E4m3fn, Ends, true), Some("clamped_silu"), true),
        ((E4m3fn, Row, TENSOR, E4m3fn, Dense, false), Option::None, true),
        ((E4m3fn, Block, BLOCK, E4m3fn, Dense, true), Some("gelu_tanh"), false),
        ((Bf16, None, HALF, Bf16, Masked, true), Some("gelu"), false),
        ((Fp16, None, HALF, Fp32, Ends, false), Option::None, false),
        ((Bf16, None, HALF, Fp32, Ends, true), Some("limited_silu"), false),
    ];
    let scaled = [
        ((E4m3fn, Block, MXFP4, Fp32, Dense, false), Option::None, false),
        ((E4m3fn, Block, MXFP4, E4m3fn, Masked, true), Some("silu"), false),
        ((E4m3fn, Row, MXFP4, E4m3fn, Ends, true), Some("clamped_silu"), true),
    ];
    let stored = [
        ((E4m3fn, Block, BLOCK, E4m3fn, Ends, true), [Fp32, Bf16]),
        ((E4m3fn, Block, BLOCK, Fp16, Masked, false), [Uint8, Uint8]),
        ((E4m3fn, Block, ROW_BLOCK, Bf16, RowIds, false), [Int32, Int32]),
        ((E4m3fn, Block, ROW_BLOCK, Bf16, Dense, true), [Fp32, Fp32]),
        ((E4m3fn, Row, ROW, Bf16, Ends, false), [Bf16, Fp16]),
    ];
    // An instruction applies all of these scales.
    let powers_of_two = [
        ((E4m3fn, Block, BLOCK, E4m3fn, Ends, true), [Int32, Uint8]),
        ((E4m3fn, Block, MXFP4, Bf16, Dense, true), [Uint8, Uint8]),
    ];
    let powers_of_two = powers_of_two.into_iter().filter(|_| machine.has_scaled_mma());
    let stored = stored.into_iter().chain(powers_of_two).map(|(types, [a_scale, scale])| {
        let shape: Shape = shape(types);
        Shape { a_scale, format: Format { scale, ..shape.format }, ..shape }
    });
    let squared = [
        ((E4m3fn, Block, BLOCK, E4m3fn, Ends, false), Some("relu2"), false),
        ((Bf16, None, HALF, Fp32, Dense, false), Some("relu2"), false),
        ((Fp16, None, HALF, Fp16, Masked, true), Some("relu2"), false),
    ];
    let all = plain.map(shape).into_iter().chain(others.into_iter().chain(scaled).map(biased));
    let all = all.chain(stored).chain(squared.map(biased));
    let named = |name| *format::all().find(|it| it.name == name).expect("it is a format");
    let packed = [
        ((Bf16, None, named("int4_g32"), Bf16, Ends, true), Some("situ"), false),
        ((Fp16, None, named("int4_g128_zp"), Fp16, Dense, false), Option::None, false),
        ((Bf16, None, named("nvfp4"), Bf16, Masked, true), Some("capped_silu"), false),
        ((Bf16, None, named("mxfp8"), Fp32, RowIds, false), Option::None, false),
        ((Fp16, None, named("w8a16_block"), Fp16, Ends, false), Option::None, false),
        ((E4m3fn, Block, named("mxfp4_fp8"), E4m3fn, Ends, true), Some("clamped_silu"), false),
        ((E4m3fn, Block, named("mxfp4_fp8"), Bf16, Ends, false), Option::None, false),
        ((E4m3fn, Row, named("int4_g32_fp8"), Bf16, Dense, false), Option::None, false),
        ((E4m3fn, Block, named("int4_g128_fp8"), E4m3fn, Masked, true), Some("silu"), false),
        ((E4m3fn, Block, named("mxfp8_fp8"), E4m3fn, Ends, true), Some("silu"), false),
        ((E4m3fn, Row, named("mxfp8_fp8"), Bf16, Dense, false), Option::None, false),
        ((Bf16, None, named("nvfp4_fp4"), Bf16, Ends, true), Some("silu"), false),
        ((Fp16, None, named("nvfp4_fp4"), Fp32, Masked, false), Option::None, false),
    ];
    let all = all.chain(packed.map(biased));
    let mut all = Vec::from_iter(all.map(Shape::settled).filter(Shape::has_instruction));
    let could_gather =
        |it: &&Shape| machine.gathers() && it.grouping == Ends && it.epilogue.function.is_some();
    let gathered = all.iter().filter(could_gather).map(|&it| Shape { is_gathered: true, ..it });
    all.extend(Vec::from_iter(gathered));
    all
}

pub(super) fn cases(machine: Machine) -> Vec<Case> {
    let mut cases = Vec::new();
    let case_of = |shape, m| GemmCase {
        shape,
        m,
        tiling: None,
        sms: None,
        inputs: Placement::Padded,
        output: Placement::Padded,
    };

    // Every tiling meets a shape of each type of operands that it suits, the shapes taking turns.
    // Few SMs make every block take several tiles.
    let shapes = shapes(machine);
    let mut trials: IndexMap<(Tiling, [bool; 5]), Vec<Shape>> = IndexMap::new();
    for shape in &shapes {
        for tiling in Tiling::all(shape) {
            trials
                .entry((
                    tiling,
                    [
                        shape.dtype.is_fp8(),
                        shape.format.is_packed(),
                        shape.writes_scales(),
                        shape.is_gathered,
                        shape.main_loop == main_loop::TCGEN05
                            && matches!(shape.a_scale, Uint8 | Int32),
                    ],
                ))
                .or_default()
                .push(*shape);
        }
    }
    let mut pairs = HashSet::new();
    for (turn, (&(tiling, ..), suited)) in trials.iter().enumerate() {
        let shape = suited[turn % suited.len()];
        let launches = Vec::from_iter(tiling.launches(&shape, 1e6));
        let tiling = launches[turn % launches.len()];
        let m = tiling.cluster_tile().0 * 9 / 4 + 3;
        let case =
            GemmCase { tiling: Some(tiling), sms: Some(1), ..case_of(shape, m) }.case("tiling");
        cases.push(Case { in_cover: adds_a_pair(&mut pairs, &shape, &tiling), ..case });
    }
    // Each of these is a kernel of its own, so in the cover the shapes and the targets take turns.
    for (turn, &shape) in shapes.iter().enumerate() {
        let narrow = Shape { n: 131, k: 72, ..shape };
        let unaligned = GemmCase { output: Placement::Unaligned, ..case_of(narrow, 300) };
        let planned = [1, 100, 300].map(|m| case_of(shape, m).case("planned"));
        let all = planned.into_iter().chain([unaligned.case("unaligned")]).enumerate();
        // A format's own cases leave less to show of it.
        let is_thinned = shape.format.is_packed() && shape.format != crate::mxfp4::FORMAT;
        let covered = (turn + machine.target as usize) % if is_thinned { 8 } else { 4 };
        cases.extend(all.map(|(i, case)| Case { in_cover: i == covered, ..case }));
    }

    let splits =
        |it: &&Shape| it.grouping == Grouping::Dense && it.main_loop.splits_through_memory();
    for (turn, &shape) in shapes.iter().filter(splits).enumerate() {
        let shape = Shape { has_partials: true, ..shape };
        let low = Vec::from_iter(Tiling::all(&shape).into_iter().filter(|it| it.rows <= 64));
        let tiling = Tiling { parts: [3, 2, 8][turn % 3], ..low[turn * 3 % low.len()] };
        let case =
            GemmCase { tiling: Some(tiling), sms: Some(3), ..case_of(shape, tiling.rows + 3) };
        cases
            .push(Case { in_cover: turn % 4 == machine.target as usize % 4, ..case.case("split") });
    }

    let [fp8, gated, bf16, masked, mxfp4] = [0, 3, 7, 10, 12].map(|index| shapes[index]);
    cases.extend([720, 360].map(|k| case_of(Shape { k, ..mxfp4 }, 40).case("partial block")));
    let scaled = shapes.iter().copied().find(|it| it.format.is_packed() && it.dtype.is_fp8());
    for shape in [fp8, bf16, mxfp4].into_iter().chain(scaled) {
        cases.extend(
            [(1, 8), (8, 128), (129, 136)]
                .map(|(n, k)| case_of(Shape { n, k, ..shape }, 5).case("small")),
        );
    }
    if machine.main_loop == main_loop::WGMMA {
        // Only large weights are streamed by a dense GEMM.
        let tiling = Tiling { pair: Pair::ShareB, ..Tiling::plain(64, 64) };
        let large = case_of(Shape { n: 2048, k: 4096, ..fp8 }, 70);
        let case = GemmCase { tiling: Some(tiling), ..large }.case("streamed");
        cases.push(Case { in_cover: false, ..case });
    }
    let format = Format { layout: format::Layout::Interleaved, ..gated.format };
    let interleaved = Shape { n: 256, k: 400, format, ..gated };
    cases.extend([3, 150].map(|m| case_of(interleaved, m).case("interleaved")));
    for (dtype, m) in [(Bf16, 5), (Fp16, 101)] {
        let name = format!("gemm of {dtype} by fp32: M={m}");
        cases.push(Case::new(name, move |stream, rng| with_fp32_weights(stream, rng, dtype, m)));
    }
    cases.push(case_of(Shape { k: 0, ..bf16 }, 5).case("small"));
    cases.push(case_of(Shape { groups: 100, n: 136, k: 256, ..gated }, 3).case("many groups"));
    cases.push(case_of(Shape { groups: 70, n: 64, k: 64, ..masked }, 20).case("many groups"));
    for (shape, m) in [
        (fp8, 300),
        (fp8, 9),
        (Shape { groups: 3, ..gated }, 150),
        (Shape { groups: 3, ..masked }, 150),
    ] {
        let far = GemmCase { inputs: Placement::Far, output: Placement::Far, ..case_of(shape, m) };
        cases.push(far.case("far offsets").alone());
    }
    cases.extend([E4m3fn, Bf16].map(|dtype| {
        Case::new(format!("pack {dtype}"), move |stream, rng| packing(stream, rng, dtype))
    }));
    cases.push(Case::new("convert e4m3fn to e4m3fnuz".into(), conversion));
    cases
}

/// Notes each pair of the case's features, and says whether any was new.
fn adds_a_pair(seen: &mut HashSet<[(usize, usize); 2]>, shape: &Shape, tiling: &Tiling) -> bool {
    let form = 2 * tiling.pair as usize
        + usize::from(tiling.swapped)
        + 8 * tiling.split.min(3)
        + 32 * tiling.store_passes.min(2)
        + 128 * usize::from(tiling.is_compact)
        + 256 * usize::from(tiling.swapped && tiling.consumer_groups() == 3);
    let types = if shape.format.is_packed() {
        shape.dtype.size()
    } else {
        shape.dtype.size() + 4 * shape.out.size()
    };
    let features = [
        form,
        types,
        shape.grouping as usize + 4 * usize::from(shape.is_gathered),
        shape.epilogue.is_gated.into(),
        tiling.rows.ilog2() as usize,
    ];
    let before = seen.len();
    for (i, first) in features.into_iter().enumerate() {
        seen.extend(
            features.into_iter().enumerate().skip(i + 1).map(|second| [(i, first), second]),
        );
    }
    seen.len() > before
}

#[derive(Clone, Copy, Debug)]
struct GemmCase {
    shape: Shape,
    /// The most rows of a group.
    m: usize,
    tiling: Option<Tiling>,
    sms: Option<usize>,
    inputs: Placement,
    output: Placement,
}

impl GemmCase {
    fn case(self, kind: &str) -> Case {
        let tiling = self.tiling.map_or(String::new(), |tiling| format!(" {tiling}"));
        let name = format!("gemm {kind}: {} M={}{tiling}", self.shape, self.m);
        Case::new(name, move |stream, rng| self.run(stream, rng))
    }

    /// A full group, an empty one, and others of any size.
    fn layout(&self, rng: &mut Rng) -> Layout {
        let Self { shape, m, .. } = *self;
        let counts: Vec<usize> = (0..shape.groups)
            .map(|group| {
                if group + 1 == shape.groups {
                    m
                } else if group == 1 {
                    0
                } else {
                    rng.usize(..=m)
                }
            })
            .collect();
        let mut layout = Layout::aligned(
            shape.grouping,
            &counts,
            if shape.grouping == Grouping::Masked { m } else { 5 },
            [128, 24, 1][rng.usize(..3)],
        );
        // Counts outside the tensor mean the same as those at its edges.
        let wild = |count: f64| match shape.grouping {
            Grouping::Masked if count == m as f64 => i32::MAX.into(),
            Grouping::Masked if count == 0.0 => -7.0,
            _ => count,
        };
        layout.described =
            Host::new(DType::Int32, &layout.described.shape, layout.described.iter().map(wild));
        layout
    }

    fn run(&self, stream: &mut Stream, rng: &mut Rng) -> Outcome {
        let shape = &self.shape;
        self.sms.map(|sms| stream.limit_sms(sms)).transpose()?;
        let layout = self.layout(rng);
        let mut inputs = Inputs::random(rng, shape, &layout);
        inputs.vary_biases(rng);
        for (batch, row) in (0..layout.owners.len())
            .filter(|&i| layout.owners[i].is_none())
            .map(|i| layout.place(i))
        {
            inputs.a.spoil_row(batch, row);
        }

        let placements = [self.inputs, self.output];
        let mut operands =
            Operands::new(stream, shape, &inputs, &layout, placements, || rng.bool())?;
        if shape.is_gathered {
            operands.shuffle_rows(stream, rng, &inputs.a)?;
        }
        let partials =
            shape.has_partials.then(|| partials(stream, partial_sums(self.m))).transpose()?;
        let links = Links { partials: partials.as_ref().map(Placed::view), ..operands.links() };
        let (gemm, out) = (operands.gemm(0).tiled(self.tiling).linked(links), &operands.out);
        gemm.run(stream)?;

        let result = out.read(stream)?;
        let mut channels = (usize::MAX, Vec::new());
        for (index, owner) in layout.owners.iter().enumerate() {
            let (batch, row) = layout.place(index);
            let Some(group) = *owner else {
                expect_untouched(&result, batch, row)?;
                continue;
            };
            if channels.0 != group {
                channels =
                    (group, (0..shape.n).map(|column| inputs.channel(group, column)).collect());
            }
            let values = inputs.a.row(batch, row);
            let expected: Vec<Expected> =
                channels.1.iter().map(|channel| inputs.expected(&values, channel)).collect();
            compare_row(&result, batch, row, &expected)?;
        }

        let first = out.values.read_bytes(stream)?;
        gemm.run(stream)?;
        ensure!(out.values.read_bytes(stream)? == first, "a second run gave other bits");

        // In a layer the same kernel has a dynamic schedule. Two pairs of blocks compete for the tiles here.
        if self.tiling.is_some() && shape.grouping == Grouping::Ends {
            let zero = Host::new(DType::Int32, &[1], [0.0]);
            let counter = Placed::new(stream, &zero, Placement::Padded)?;
            out.values.poison_again(stream)?;
            stream.limit_sms(4)?;
            let groups_are_ready = shape.main_loop == main_loop::WGMMA;
            let links =
                Links { tile_counter: Some(counter.view()), groups_are_ready, ..operands.links() };
            gemm.in_layer(Role::Stage, self.m as f32, links).run(stream)?;
            ensure!(out.values.read_bytes(stream)? == first, "a dynamic schedule gave other bits");
        }
        Ok(())
    }
}

/// A router's gate, with a bias in the tokens' type.
fn with_fp32_weights(stream: &mut Stream, rng: &mut Rng, dtype: DType, m: usize) -> Outcome {
    let (n, k) = (37, 2184);
    let hosts = [(dtype, &[m, k][..]), (Fp32, &[n, k]), (dtype, &[n])]
        .map(|(dtype, shape)| Host::normal(rng, dtype, shape, 1.0));
    let [a, b, bias] = hosts.each_ref().map(|host| Placed::new(stream, host, Placement::Padded));
    let out = PlacedOperand::poisoned(stream, Fp32, &[m, n], Placement::Unaligned)?;
    let (a, b, bias) = (a?, b?, bias?);
    Gemm::new(a.view(), b.view(), out.operand()).bias(bias.view()).run(stream)?;
    let ([a, b, bias], result) = (hosts, out.read(stream)?);
    (0..m).try_for_each(|row| {
        let sum = |column| {
            Expected::dot(&a.row(0, row), &b.row(0, column), Fp32).plus(bias.at(0, 0, column))
        };
        compare_row(&result, 0, row, &Vec::from_iter((0..n).map(sum)))
    })
}

/// Packs transposed weights whole, then replaces one expert.
fn packing(stream: &mut Stream, rng: &mut Rng, dtype: DType) -> Outcome {
    let [weights, other] = [(); 2].map(|()| Host::normal(rng, dtype, &[3, 37, 360], 1.0));
    let [source, replacement] = [&weights, &other]
        .map(|host| Placed::new(stream, &host.transposed(), Placement::Unaligned));
    let packed = Placed::poisoned(stream, dtype, &weights.shape, Placement::Padded)?;
    let (source, replacement) = (source?, replacement?);
    pack(stream, source.view().transposed(), packed.view())?;
    pack(stream, replacement.view().transposed().select(1)?, packed.view().select(1)?)?;
    let result = packed.read(stream)?;
    for (expert, row) in (0..3 * 37).map(|i| (i / 37, i % 37)) {
        let expected = if expert == 1 { &other } else { &weights };
        ensure!(
            result.row(expert, row) == expected.row(expert, row),
            "row [{expert}, {row}] differs"
        );
    }
    Ok(())
}

/// Every code must keep its real value.
fn conversion(stream: &mut Stream, _: &mut Rng) -> Outcome {
    let values = Host::new(E4m3fn, &[2, 128], (0..=255).map(|code| E4m3fn.decode(&[code])));
    let source = HostOperand::blockwise(values, Some(Host::new(Fp32, &[2, 1], [0.3, 7.0])));
    let placed = PlacedOperand::new(stream, &source, Placement::Unaligned, false)?;
    let converted = PlacedOperand::poisoned(stream, DType::E4m3fnuz, &[2, 128], Placement::Padded)?;
    crate::to_fnuz(stream, placed.operand(), converted.operand())?;
    let result = converted.read(stream)?;
    for (got, expected) in
        (0..2).flat_map(|row| result.row(0, row).into_iter().zip(source.row(0, row)))
    {
        ensure!(got == expected || (got.is_nan() && expected.is_nan()), "{expected} became {got}");
    }
    Ok(())
}
