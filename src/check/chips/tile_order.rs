//! How much of what the blocks of one chiplet load at a time they load in common.

use std::collections::HashSet;

use crate::{
    DType, Device, Stream, Target, Tensor,
    kernel::{Argument, Kernel},
    ops::gemm::{
        epilogue::Epilogue,
        main_loop::CDNA,
        plan,
        shape::{Grouping, Shape},
        tiling::Tiling,
    },
    view::DeviceId,
};

const CHIPLETS: usize = 8;
const EXPERTS: usize = 32;
const ROUNDS: usize = 2;

/// The GEMM's own scheduler, which here writes down each block's first tiles.
const PROBE: &str = r#"/* warpsmith
format = 1
kernel = "tiles"
threads = 64
[parameters]
#include "gemm/parameters.toml"
TILE_M = "int"
TILE_N = "int"
SHARED_BYTES = 0
[arguments]
ends = "View<const int32>"
tiles = "View<int32>"
experts = "int32"
rounds = "int32"
*/
#include "gemm/hooks.cuh"
#include "gemm/problem.cuh"
constexpr Pair PAIR = Pair::none;
constexpr int SPLIT_K = 1, ROW_STEPS = 1;
constexpr bool USES_TMA = false;
#include "gemm/scheduler.cuh"
extern "C" __global__ void __launch_bounds__(64) tiles({{arguments}}) {
  const NoHooks hooks;
  StaticSchedule<NoHooks> schedule{hooks};
  TileScheduler scheduler{ {ends, experts, nullptr, experts}, ends(experts - 1), TILE_M};
  Tile tile;
  for (int round = 0; round < rounds && scheduler.next(schedule, tile); ++round)
    reinterpret_cast<Tile*>(tiles.data)[round * block_count() + block_index()] = tile;
}
"#;

/// The share of the bytes that another block of the same chiplet and round loads too.
fn reuse(shape: &Shape, tiling: &Tiling, rows: usize) -> f64 {
    let stream = &Stream::new(&Device::open(DeviceId::Emulator(shape.target)).unwrap()).unwrap();
    let blocks = shape.target.nominal_sms() * tiling.per_sm();
    let ends = Vec::from_iter((1..=EXPERTS).map(|it| (it * rows) as f64));
    let ends = Tensor::from_values(stream, DType::Int32, &[EXPERTS], &ends).unwrap();
    let tiles = Tensor::zeros(stream, DType::Int32, &[ROUNDS * blocks * 4]).unwrap();
    let (variant, mut arguments) =
        (tiling.variant(shape), [&ends, &tiles].map(|it| it.view().into()).to_vec());
    arguments.extend([EXPERTS, ROUNDS].map(|it| Argument::Int(it as i64)));
    let is_known = |it: &&(&str, _)| ["N", "K", "GROUPING", "TILE_M", "TILE_N"].contains(&it.0);
    let settings = Vec::from_iter(variant.settings().iter().filter(is_known).cloned());
    let kernel = Kernel::from_source(PROBE).unwrap();
    // SAFETY: the emulator checks every access.
    unsafe { kernel.launch(stream, |_| Ok([blocks, 1, 1]), &arguments, &settings) }.unwrap();

    let tiles = tiles.to_values(stream).unwrap();
    let weights = (tiling.columns * shape.matrices()) as f64 * f64::from(shape.weight_ratio());
    let (mut seen, mut loaded, mut again) = (HashSet::new(), 0.0, 0.0);
    for (index, &[group, row, column, rows]) in tiles.as_chunks().0.iter().enumerate() {
        assert!(rows > 0.0, "the experts have too few tiles");
        let place = (index / blocks, index % blocks % CHIPLETS);
        for (panel, bytes) in [([-1.0, row], rows), ([group, column], weights)] {
            loaded += bytes;
            again += if seen.insert((place, panel.map(f64::to_bits))) { 0.0 } else { bytes };
        }
    }
    again / loaded
}

#[test]
fn a_chiplet_finds_three_quarters_of_an_experts_operands_in_its_cache() {
    for target in [Target::Gfx942, Target::Gfx950] {
        let (fp8, mxfp4) = (target.fp8(), Some(crate::mxfp4::FORMAT));
        for (dtype, format, hidden, intermediate) in [
            (fp8, None, 7168, 2048),
            (DType::Bf16, None, 4096, 1536),
            (DType::Bf16, mxfp4, 2880, 2880),
        ] {
            let routed = |n, k| {
                let plain = Shape::plain(target, CDNA, dtype, n, k);
                Shape {
                    grouping: Grouping::Ends,
                    groups: EXPERTS,
                    format: format.unwrap_or(plain.format),
                    ..plain
                }
            };
            let first =
                Shape { epilogue: Epilogue::of("silu", true), ..routed(intermediate, hidden) };
            for shape in [first, routed(hidden, intermediate)] {
                let rows = 1024;
                let tiling = plan::choose(&shape, rows as f32, target.nominal_sms()).tiling;
                let reuse = reuse(&shape, &tiling, rows);
                println!("{target} {shape}: {tiling} reuses {reuse}");
                assert!(reuse >= 0.75, "{target} {shape}: {tiling} reuses {reuse}");
            }
        }
    }
}
