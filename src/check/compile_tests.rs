//! Compiles the conformance cases' kernels to machine code, for each target.

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use super::{Case, Failure, Machine, cases, machine_code::flaw_of, run};
use crate::{
    DType, Device, Model, Target,
    cache::Disk,
    collective::{Accumulation, variants},
    compiler::{
        Compiler,
        found::{Found, Kind},
    },
    engram::relay,
    ep::{Options, plan::Planner, throughput},
    group::Topology,
    jit::{Builder, Variant},
    locate,
    ops::gemm::main_loop::{self, CDNA, TCGEN05, WARP, WGMMA},
    parallel,
    testing::recorder,
};

/// So that only kernels whose source has changed are compiled.
fn kept_between_runs() -> Disk {
    let folder = locate::checkout().map_or_else(std::env::temp_dir, |it| it.join("target"));
    Disk::new(Some(PathBuf::from_iter([folder, "compiled".into()])))
}

/// Under `make test-full`.
pub(super) fn is_full() -> bool {
    std::env::var_os("WARPSMITH_TEST_FULL").is_some()
}

/// With NVRTC of one major version.
pub(super) fn builder(nvrtc: u32) -> Builder {
    let is_wanted =
        |compiler: &Compiler| compiler.found.kind != Kind::Nvrtc || compiler.found.major == nvrtc;
    let compilers = Compiler::discover().into_iter().filter(is_wanted).collect();
    Builder::with_compilers(kept_between_runs(), compilers)
}

/// Runs the cases that `is_kept` on a device that computes nothing, which compiles their kernels.
/// Each must get as far as comparing, and then fail: a case that passed here would prove nothing.
fn compile_cases(machine: Machine, nvrtc: u32, is_kept: impl Fn(usize, &Case) -> bool) {
    let builder = Arc::new(builder(nvrtc));
    let (device, _) = recorder(builder.clone(), machine.target);
    let cases: Vec<_> = cases(machine)
        .into_iter()
        .enumerate()
        .filter(|(index, case)| is_kept(*index, case))
        .map(|(_, case)| case)
        .collect();
    let faults = std::sync::Mutex::new(Vec::new());
    run(&device, machine.main_loop, &cases, 0, crate::resources::cores(), |case, outcome| {
        match outcome {
            Err(Failure::Wrong(_)) => {}
            other => faults.lock().unwrap().push(format!("{}: {other:?}", case.name)),
        }
    });

    let of_nodes = between_nodes()
        .into_iter()
        .filter(|_| nvrtc == 13 && machine.main_loop == main_loop::fastest(machine.target));
    device.kernels().get(device.backend(), Vec::from_iter(of_nodes).iter()).unwrap();

    let flaws = parallel::map(&device.kernels().loaded(), crate::resources::cores(), |variant| {
        let built = builder.build(&variant.bind().unwrap(), device.facts().platform).unwrap();
        flaw_of(&built.entry, machine)
    });
    let mut faults = faults.into_inner().unwrap();
    faults.extend(flaws.into_iter().flatten());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// Only the emulator has cases for these.
fn between_nodes() -> Vec<Variant> {
    let [small, large] = [(2, 2), (32, 8)].map(|(nodes, node_size)| Topology { nodes, node_size });
    let widest = Topology { nodes: 4, node_size: 16 };
    let sums = |topology, dtypes: &[DType]| variants(topology, dtypes, Accumulation::Fp32, false);
    [
        Planner::variants(Options::new(256, 8, 7168, 128), large),
        Planner::variants(Options::new(1024, 32, 2880, 128).tp(2).dtype(DType::Fp16), small),
        sums(large, &[DType::Bf16, DType::E4m3fnuz]),
        sums(widest, &[DType::Int32, DType::E4m3fn]),
        throughput::variants(large, DType::Fp16),
        relay::variants(256).into(),
    ]
    .concat()
}

/// The pairwise cover, or everything under `make test-full`.
fn is_covered(_: usize, case: &Case) -> bool {
    case.in_cover || is_full()
}

/// Every template, but only some of its variants.
fn is_sampled(index: usize, case: &Case) -> bool {
    let stands_for_others = [
        "layer: bf16",
        "mxfp4",
        "engram",
        "ep 3",
        "fused layer",
        "collective with",
        "collective norm on",
        "throughput on nodes 1 x 3",
    ];
    is_covered(index, case)
        && (index.is_multiple_of(9) || stands_for_others.iter().any(|it| case.name.starts_with(it)))
}

macro_rules! compile_tests {
    ($($name:ident: $target:ident, $main_loop:ident, $nvrtc:literal, $is_kept:ident;)*) => {$(
        #[test]
        fn $name() {
            compile_cases(Machine { target: Target::$target, main_loop: $main_loop }, $nvrtc, $is_kept);
        }
    )*};
}

compile_tests! {
    sm_90a_compiles_to_wgmma_without_spills: Sm90a, WGMMA, 13, is_covered;
    sm_90a_compiles_to_wgmma_without_spills_on_nvrtc_12: Sm90a, WGMMA, 12, is_sampled;
    sm_90a_compiles_to_mma_without_spills: Sm90a, WARP, 13, is_sampled;
    sm_100a_compiles_to_tcgen05_without_spills: Sm100a, TCGEN05, 13, is_covered;
    sm_100a_compiles_to_tcgen05_without_spills_on_nvrtc_12: Sm100a, TCGEN05, 12, is_sampled;
    sm_103_compiles_to_tcgen05_without_spills: Sm103, TCGEN05, 13, is_sampled;
    gfx942_compiles_to_mfma_without_spills: Gfx942, CDNA, 13, is_covered;
    gfx950_compiles_to_mfma_without_spills: Gfx950, CDNA, 13, is_covered;
    sm_89_compiles_to_mma_without_spills: Sm89, WARP, 12, is_sampled;
    sm_120_compiles_to_mma_without_spills: Sm120, WARP, 13, is_sampled;
}

/// `pip install` brings this one. Its optimiser needs more registers than that of 13.0.
#[test]
fn deepseek_v3_compiles_without_spills_on_the_newest_nvrtc() {
    let checkout = locate::checkout().unwrap();
    let path = checkout.join(".toolchain/engines/nvrtc/nvidia/cu13/lib/libnvrtc.so.13");
    let newest = Compiler::at(Found { kind: Kind::Nvrtc, path, major: 13, origin: "tests" });
    let newest = newest.expect("`scripts/setup.sh tests` installs it");
    let builder = Builder::with_compilers(kept_between_runs(), vec![newest]);
    let model = Model::open(checkout.join("examples/deepseek-v3.json")).unwrap();
    let model = model.sharded(8, 1).unwrap();
    for target in [Target::Sm90a, Target::Sm100a] {
        let platform = Device::imaginary(target.name()).unwrap().facts().platform;
        let mut variants = model.variants(target, 8192).unwrap();
        // The last of each template has its largest tiles.
        let mut seen = HashSet::new();
        variants.reverse();
        variants.retain(|it| is_full() || seen.insert(it.template.name()));
        let spilling = parallel::map(&variants, crate::resources::cores(), |variant| {
            let bound = variant.bind().unwrap();
            let used = builder.build(&bound, platform).unwrap().entry.description.resources;
            (used.spill_bytes > 0).then(|| bound.describe())
        });
        assert_eq!(Vec::from_iter(spilling.into_iter().flatten()), [""; 0], "on {target}");
    }
}
