//! The CDNA loop, as its machine code runs.

use super::{Built, build, hold};
use crate::{
    DType, Target,
    check::cdna_order::{Instruction, parse},
    jit::Variant,
    ops::{
        Scaling,
        gemm::{epilogue::Epilogue, main_loop::CDNA, partials::sums_in_layer, plan, shape::Shape},
    },
};

const TARGETS: [Target; 2] = [Target::Gfx942, Target::Gfx950];

/// The shortest loop that loads and multiplies.
struct MainLoop<'c> {
    body: Vec<Instruction<'c>>,
    /// Those of one k-block, in one wave.
    step_mfmas: usize,
}

fn is_mfma(it: &Instruction<'_>) -> bool {
    it.is("v_mfma")
}

impl<'c> MainLoop<'c> {
    fn of(built: &'c Built, target: Target) -> Self {
        let mut code = parse(&built.code);
        let loops = code
            .iter()
            .enumerate()
            .flat_map(|(end, it)| it.next.iter().map(move |&start| start..end + 1));
        let works = |range: &std::ops::Range<usize>| {
            let body = code.get(range.clone()).unwrap_or_default();
            body.iter().any(is_mfma) && body.iter().any(|it| it.is("buffer_load"))
        };
        let range =
            loops.filter(works).min_by_key(|it| it.len()).expect("a loop loads and multiplies");
        let atoms = built.number("TILE_M") * built.number("TILE_N") * built.matrices() / 256;
        let per_atom = match (target, built.word("DTYPE").as_str()) {
            (Target::Gfx942, _) => 4,
            (_, "e4m3fn") => 1,
            _ => 2,
        };
        let waves = built.number("WARPS_M") * built.number("WARPS_N");
        Self { body: code.drain(range).collect(), step_mfmas: atoms * per_atom / waves }
    }

    fn count(&self, counts: impl Fn(&Instruction<'_>) -> bool) -> usize {
        self.body.iter().filter(|it| counts(it)).count()
    }

    /// The fewest k-blocks' worth of MFMAs between a load and the wait that needs it. Loads end in order.
    fn steps_hiding_a_load(&self) -> f32 {
        let (mut in_flight, mut mfmas, mut fewest) = (Vec::new(), 0, usize::MAX);
        for it in self.body.iter().cycle().take(12 * self.body.len()) {
            mfmas += usize::from(is_mfma(it));
            if ["buffer_load", "global_load", "flat_load"].iter().any(|name| it.is(name)) {
                in_flight.push(mfmas);
            } else if let Some((_, count)) = it.text.split_once("vmcnt(") {
                let later: usize = count.split(')').next().unwrap().parse().unwrap();
                let ended = in_flight.drain(..in_flight.len().saturating_sub(later));
                fewest = ended.fold(fewest, |fewest, start| fewest.min(mfmas - start));
            }
        }
        fewest as f32 / self.step_mfmas as f32
    }
}

fn flaws(built: &Built, target: Target) -> Vec<String> {
    let (main_loop, mut found) = (MainLoop::of(built, target), Vec::new());
    let mut require = |holds: bool, what: String| found.extend((!holds).then_some(what));
    // Smaller tiles are for GEMMs that memory bounds.
    let is_largest =
        built.number("TILE_M") * built.number("TILE_N") * built.matrices() == 256 * 256;
    let (mfmas, is_packed) = (main_loop.count(is_mfma), built.word("B_SCALES") == "mxfp4");

    let registers = built.entry.description.resources.registers;
    require(registers <= 256, format!("{registers} registers"));
    require(!built.code.contains("v_accvgpr"), "copies of accumulators".into());
    require(
        main_loop.count(|it| it.is("s_cbranch_exec") || it.text.contains("saveexec")) == 0,
        "a branch on the lane mask".into(),
    );
    let hiding = main_loop.steps_hiding_a_load();
    require(hiding >= 0.75, format!("only {hiding} of a step behind a load"));
    if target == Target::Gfx950 {
        require(main_loop.count(|it| it.is("ds_write")) == 0, "writes to LDS".into());
        let others = (main_loop.body.len() - mfmas) as f32 / mfmas as f32;
        let is_plain = built.word("DTYPE") == "bf16" && !is_packed;
        require(
            !is_largest || !is_plain || others <= 1.5,
            format!("{others} others for each MFMA"),
        );
        if is_packed && built.word("DTYPE") == "bf16" {
            // An MFMA takes four pairs from a lane, and each atom of rows takes the same ones.
            let pairs = 4 * mfmas / (built.number("TILE_M") / 16 / built.number("WARPS_M"));
            let each = main_loop.count(|it| it.is("v_") && !is_mfma(it)) as f32 / pairs as f32;
            require(each <= 2.0, format!("{each} vector instructions for each pair"));
        }
    }
    found
}

#[test]
fn the_models_variants_hide_their_loads_and_keep_to_their_registers() {
    let is_cdna = |it: &Variant| it.setting("LOOP").is_some();
    TARGETS.into_iter().for_each(|target| hold(target, is_cdna, |it| flaws(it, target)));
}

#[test]
fn dense_gemms_of_16_rows_fill_half_the_chip_in_16_round_trips() {
    for target in TARGETS {
        let plain = |dtype, n, k| Shape::plain(target, CDNA, dtype, n, k);
        let in_layer = |shape| Shape { has_partials: true, ..shape };
        let gate = |n, k| in_layer(Shape { out: DType::Fp32, ..plain(DType::Bf16, n, k) });
        let fp8 = |n, k| plain(target.fp8(), n, k);
        let gated = Shape {
            out: target.fp8(),
            out_scaling: Scaling::Block,
            epilogue: Epilogue::of("silu", true),
            ..fp8(2048, 7168)
        };
        // The three gates, DeepSeek-V3's shared expert, and one of its GEMMs outside a layer.
        let sums = |top_k, sizes| sums_in_layer([16, top_k], sizes, target.fp8());
        let [deepseek_gate, deepseek_shared] = sums(8, [7168, 2048]);
        let shapes = [
            (gate(256, 7168), deepseek_gate),
            (gate(128, 4096), sums(8, [4096, 1536])[0]),
            (gate(128, 2880), sums(4, [2880, 2880])[0]),
            (in_layer(gated), deepseek_shared),
            (in_layer(fp8(7168, 2048)), deepseek_shared),
            (fp8(4608, 7168), 0),
        ];
        for (shape, room) in shapes {
            let units = target.nominal_sms();
            let plan::Choice { tiling, variant } = plan::choose(&shape, 16.0, units);
            let tiling = tiling.within(&shape, 16, room);
            let blocks = shape.n.div_ceil(tiling.columns) * tiling.parts;
            let steps = MainLoop::of(&build(variant, target), target).steps_hiding_a_load();
            let trips = (shape.k_blocks().div_ceil(tiling.parts) as f32 / steps).ceil() as usize
                + tiling.trips_to_add_parts(&shape);
            let found =
                format!("{target} {shape}: {tiling} has {blocks} blocks and {trips} round trips");
            println!("{found}");
            assert!(2 * blocks >= units && trips <= 16, "{found}");
        }
    }
}
