//! The tcgen05 loop, as its machine code runs.

use std::{collections::HashMap, ops::Range};

use super::{Built, build, hold};
use crate::{
    DType::{self, Bf16, E4m3fn, Fp32, Int32, Uint8},
    Target,
    jit::Variant,
    ops::{
        Format, Scaling, format,
        gemm::{
            epilogue::Epilogue,
            main_loop::TCGEN05,
            plan,
            shape::{Grouping, Shape},
        },
    },
};

/// The instructions of nvdisasm's listing, and its loops.
struct Listing<'c> {
    instructions: Vec<&'c str>,
    loops: Vec<Range<usize>>,
}

impl<'c> Listing<'c> {
    fn of(built: &'c Built) -> Self {
        let (mut instructions, mut labels, mut loops) = (Vec::new(), HashMap::new(), Vec::new());
        for line in built.code.lines().map(str::trim) {
            if let Some(label) = line.strip_suffix(':') {
                labels.insert(label, instructions.len());
            } else if let Some((_, text)) = line.split_once("*/") {
                instructions.push(text.trim());
                let target = text.split_once("BRA").and_then(|it| it.1.split(['(', ')']).nth(1));
                // A wait that has failed comes back from the end, and is no loop of the source.
                let is_conditional = text.contains('@') || text.contains("UP");
                let start = target.and_then(|it| labels.get(it)).filter(|_| is_conditional);
                loops.extend(start.map(|&start| start..instructions.len()));
            }
        }
        Self { instructions, loops }
    }

    fn with(&self, name: &'static str) -> impl Iterator<Item = (usize, &'c str)> {
        self.instructions.iter().copied().enumerate().filter(move |it| it.1.contains(name))
    }

    /// Whether a loop adds up what it reads from tensor memory, and neither stores nor sends it.
    fn reads_sums_along_k(&self) -> bool {
        self.loops.iter().any(|body| {
            let has = |name| self.with(name).any(|it| body.contains(&it.0));
            has("LDTM") && (has("FFMA") || has("FADD")) && !has("STS") && !has("STAS")
        })
    }
}

fn flaws(built: &Built) -> Vec<String> {
    let (listing, mut found) = (Listing::of(built), Vec::new());
    let mut require = |holds: bool, what: &str| found.extend((!holds).then(|| what.to_owned()));
    let mmas = Vec::from_iter(listing.with("UTC").map(|it| it.1).filter(|it| it.contains("MMA")));
    require(!mmas.is_empty(), "no MMA");
    let is_paired = built.word("PAIR") == "share_b";
    require(mmas.iter().all(|it| it.contains(".2CTA") == is_paired), "MMAs of the wrong group");

    let is_fp32 = |name| built.word(name) == "fp32";
    let promotes = (built.word("A_SCALES") == "block" && is_fp32("A_SCALE"))
        || (built.word("B_SCALES") == "block" && is_fp32("B_SCALE"));
    require(listing.reads_sums_along_k() == promotes, "reads of sums in the wrong place");

    let is_packed = format::all().any(|it| it.is_packed() && it.name == built.word("B_SCALES"));
    if is_packed || (built.word("B_SCALES") == "block" && !promotes) {
        // The accumulators, and the scales of each operand, besides the instruction's descriptor.
        require(mmas.iter().all(|it| it.matches("tmem[").count() >= 3), "MMAs without scales");
        require(listing.with("UTCCP").count() > 0, "no copy of scales");
    }
    found
}

/// A layer's GEMMs in the formats that the three models do not have.
fn other_formats(target: Target) -> Vec<Shape> {
    let named = |name| *format::all().find(|it| it.name == name).unwrap();
    let shape = |(dtype, a_scaling, a_scale, format): (DType, _, _, _), is_first: bool| Shape {
        grouping: Grouping::Ends,
        groups: 32,
        a_scaling,
        a_scale,
        format,
        epilogue: if is_first { Epilogue::of("silu", true) } else { Epilogue::default() },
        ..Shape::plain(target, TCGEN05, dtype, 2048, 7168)
    };
    let types = [
        (E4m3fn, Scaling::Row, Fp32, Format::TENSOR),
        (E4m3fn, Scaling::Row, Fp32, Format::ROW),
        (E4m3fn, Scaling::Block, Int32, Format { scale: Uint8, ..Format::BLOCK }),
        (E4m3fn, Scaling::Block, Uint8, named("mxfp4")),
        (E4m3fn, Scaling::Row, Fp32, named("mxfp8_fp8")),
        (Bf16, Scaling::None, Fp32, named("nvfp4_fp4")),
    ];
    types.into_iter().enumerate().map(|(turn, it)| shape(it, turn % 2 == 1)).collect()
}

/// Both targets have the same source, so they take turns unless `make test-full` asks for both.
fn targets(turn: usize) -> Vec<Target> {
    let both = [Target::Sm100a, Target::Sm103];
    if crate::check::compile_tests::is_full() { both.into() } else { vec![both[turn]] }
}

#[test]
fn the_models_variants_keep_their_sums_where_their_scales_allow() {
    let is_tcgen05 = |it: &Variant| it.template.name() == "gemm";
    targets(0).into_iter().for_each(|target| hold(target, is_tcgen05, flaws));
}

#[test]
fn other_scales_are_applied_without_reading_a_sum() {
    for shape in targets(1).into_iter().flat_map(other_formats) {
        for rows in [8.0, 4096.0] {
            let built = build(plan::choose(&shape, rows, 148).variant, shape.target);
            assert_eq!(flaws(&built), [""; 0], "{shape} at {rows} rows");
            assert!(!Listing::of(&built).reads_sums_along_k(), "{shape} at {rows} rows");
        }
    }
}

#[test]
fn many_rows_get_a_pair_and_few_a_swapped_tile() {
    let target = Target::Sm100a;
    let routed = |dtype, n, k| Shape {
        grouping: Grouping::Ends,
        groups: 32,
        ..Shape::plain(target, TCGEN05, dtype, n, k)
    };
    let gpt_oss = Shape { format: crate::mxfp4::FORMAT, ..routed(E4m3fn, 2880, 2880) };
    let models = [routed(E4m3fn, 7168, 2048), routed(Bf16, 4096, 1536), gpt_oss];
    for shape in models.into_iter().chain(other_formats(target)) {
        let [few, many] = [8.0, 4096.0].map(|rows| plan::choose(&shape, rows, 148).tiling);
        assert!(few.swapped && many.cluster_tile().0 == 256, "{shape} gets {few} and {many}");
    }
    let dense = Shape::plain(target, TCGEN05, E4m3fn, 4608, 7168);
    assert!(plan::choose(&dense, 16.0, 148).tiling.split > 1);
}
