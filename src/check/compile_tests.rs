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

/// Runs the cases that `keep` leaves on a device that computes nothing, which compiles their kernels.
/// Each must get as far as comparing, and then fail: a case that passed here would prove nothing.
fn compile_cases(machine: Machine, nvrtc: u32, keep: fn(Vec<Case>) -> Vec<Case>) {
    let builder = Arc::new(builder(nvrtc));
    let (device, _) = recorder(builder.clone(), machine.target);
    let cases = keep(cases(machine));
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

/// Everything under `make test-full`. Otherwise the pairwise cover with a fifth of its GEMMs, since
/// chips/ compiles those of three models besides.
fn most(mut cases: Vec<Case>) -> Vec<Case> {
    let mut gemms = 0..;
    let mut has_turn = |it: &Case| !it.name.starts_with("gemm") || gemms.next().unwrap() % 5 == 0;
    cases.retain(|it| is_full() || it.in_cover && has_turn(it));
    cases
}

/// Every template, but only some of its variants.
fn few(cases: Vec<Case>) -> Vec<Case> {
    let mut unseen = vec![
        "layer: bf16",
        "mxfp4",
        "engram",
        "ep 3",
        "fused layer",
        "collective with",
        "collective norm on",
        "throughput on nodes 1 x 3",
    ];
    let is_kept = |(index, case): &(usize, Case)| {
        let kind = unseen.iter().position(|it| case.name.starts_with(it));
        if let Some(kind) = kind.filter(|_| !is_full()) {
            unseen.swap_remove(kind);
        }
        kind.is_some() || index.is_multiple_of(if is_full() { 9 } else { 18 })
    };
    let covered = cases.into_iter().filter(|it| it.in_cover || is_full());
    covered.enumerate().filter(is_kept).map(|it| it.1).collect()
}

macro_rules! compile_tests {
    ($($name:ident: $target:ident, $main_loop:ident, $nvrtc:literal, $keep:ident;)*) => {$(
        #[test]
        fn $name() {
            compile_cases(Machine { target: Target::$target, main_loop: $main_loop }, $nvrtc, $keep);
        }
    )*};
}

compile_tests! {
    sm_90a_compiles_to_wgmma_without_spills: Sm90a, WGMMA, 13, most;
    sm_90a_compiles_to_wgmma_without_spills_on_nvrtc_12: Sm90a, WGMMA, 12, few;
    sm_90a_compiles_to_mma_without_spills: Sm90a, WARP, 13, few;
    sm_100a_compiles_to_tcgen05_without_spills: Sm100a, TCGEN05, 13, most;
    sm_100a_compiles_to_tcgen05_without_spills_on_nvrtc_12: Sm100a, TCGEN05, 12, few;
    sm_103_compiles_to_tcgen05_without_spills: Sm103, TCGEN05, 13, few;
    gfx942_compiles_to_mfma_without_spills: Gfx942, CDNA, 13, most;
    gfx950_compiles_to_mfma_without_spills: Gfx950, CDNA, 13, most;
    sm_89_compiles_to_mma_without_spills: Sm89, WARP, 12, few;
    sm_120_compiles_to_mma_without_spills: Sm120, WARP, 13, few;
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
