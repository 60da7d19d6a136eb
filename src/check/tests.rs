use std::{collections::HashSet, path::Path, sync::Arc};

use super::{Case, Failure, Machine, cases, reference::Expected, run};
use crate::{
    DType, Target,
    cache::{Disk, Entry},
    collective::{Accumulation, algorithm},
    compiler::{Compiler, disassemble, found::Kind},
    engram::relay,
    ep::{Options, plan::Planner},
    group::Topology,
    jit::{Builder, Variant},
    parallel,
    target::MainLoop,
    template::Value,
    testing::recorder,
};

fn entries(folder: &Path) -> Vec<Entry> {
    Disk::new(Some(folder.into())).list().map(|listed| listed.read().unwrap()).collect()
}

/// Runs the cases that `is_kept` on a device that computes nothing, which compiles their kernels.
/// Each must get as far as comparing, and then fail: a case that passed here would prove nothing.
fn compile_cases(machine: Machine, nvrtc: u32, is_kept: impl Fn(usize, &Case) -> bool) {
    let folder = tempfile::tempdir().unwrap();
    let is_wanted =
        |compiler: &Compiler| compiler.found.kind != Kind::Nvrtc || compiler.found.major == nvrtc;
    let compilers = Compiler::discover().into_iter().filter(is_wanted).collect();
    let builder = Builder::with_compilers(Disk::new(Some(folder.path().into())), compilers);
    let (device, _) = recorder(Arc::new(builder), machine.target);
    let cases: Vec<_> = cases(machine)
        .into_iter()
        .enumerate()
        .filter(|(index, case)| is_kept(*index, case))
        .map(|(_, case)| case)
        .collect();
    let faults = std::sync::Mutex::new(Vec::new());
    run(&device, machine.main_loop, &cases, 0, parallel::cores(), |case, outcome| match outcome {
        Err(Failure::Wrong(_)) => {}
        other => faults.lock().unwrap().push(format!("{}: {other:?}", case.name)),
    });

    let of_nodes = between_nodes()
        .into_iter()
        .filter(|_| nvrtc == 13 && machine.main_loop == machine.target.main_loop());
    device.kernels().get(device.backend(), Vec::from_iter(of_nodes).iter()).unwrap();

    let flaws = parallel::map(&entries(folder.path()), parallel::cores(), |entry| {
        let made = &entry.description;
        let mut needed = Vec::new();
        // Disassembling costs as much as compiling, so it takes a sample.
        let uses_tensor_cores = made.kernel.starts_with("gemm") && made.kernel != "gemm_fp32";
        if uses_tensor_cores && made.id.as_str().ends_with(['0', '1', '2']) {
            let is_fp8 = made.parameters["DTYPE"] == Value::from(machine.target.fp8());
            let code = disassemble(&entry.binary, machine.target).unwrap();
            let main_loop = if made.kernel == "gemm" { machine.main_loop } else { MainLoop::Warp };
            needed = instructions(Machine { main_loop, ..machine }, is_fp8);
            // Rows shorter than a wide load cannot use one.
            let is_short = matches!(made.parameters["K"], Value::Int(..16));
            needed.retain(|name| !(code.contains(name) || is_short && name.ends_with("dwordx4")));
        }
        let is_sound = made.resources.spill_bytes == 0
            && !uses_stack(entry, machine.target)
            && made.warnings.is_empty()
            && needed.is_empty();
        (!is_sound).then(|| {
            format!(
                "{} {}: {:?} {:?}, lacks {needed:?}",
                made.kernel,
                serde_json::json!(made.parameters),
                made.resources,
                made.warnings
            )
        })
    });
    let mut faults = faults.into_inner().unwrap();
    faults.extend(flaws.into_iter().flatten());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// Only the emulator has cases for these.
fn between_nodes() -> Vec<Variant> {
    let [small, large] = [(2, 2), (32, 8)].map(|(nodes, node_size)| Topology { nodes, node_size });
    let widest = Topology { nodes: 4, node_size: 16 };
    let sums = |topology, dtypes: &[DType]| {
        algorithm::variants(topology, dtypes, Accumulation::Fp32, false)
    };
    [
        Planner::variants(Options::new(256, 8, 7168, 128), large),
        Planner::variants(Options::new(1024, 32, 2880, 128).tp(2).dtype(DType::Fp16), small),
        sums(large, &[DType::Bf16, DType::E4m3fnuz]),
        sums(widest, &[DType::Int32, DType::E4m3fn]),
        relay::variants(256).into(),
    ]
    .concat()
}

/// AMD's compiler can leave a frame for a spill that it has then done without.
fn uses_stack(entry: &Entry, target: Target) -> bool {
    let is_touched = || {
        let code = disassemble(&entry.binary, target).unwrap();
        ["scratch_load", "scratch_store", "src_private_base"].iter().any(|it| code.contains(it))
    };
    let is_amd = matches!(target, Target::Gfx942 | Target::Gfx950);
    entry.description.resources.stack_bytes > 0 && (!is_amd || is_touched())
}

/// What a product's machine code must hold.
fn instructions(machine: Machine, is_fp8: bool) -> Vec<&'static str> {
    match (machine.main_loop, machine.target, is_fp8) {
        (MainLoop::Wgmma, _, true) => vec!["QGMMA", "UTMALDG"],
        (MainLoop::Wgmma, _, false) => vec!["HGMMA", "UTMALDG"],
        (MainLoop::Tcgen05, _, true) => vec!["UTCQMMA", "LDTM", "UTMALDG"],
        (MainLoop::Tcgen05, _, false) => vec!["UTCHMMA", "LDTM", "UTMALDG"],
        (_, Target::Gfx942, true) => vec!["v_mfma_f32_16x16x32_fp8_fp8", "global_load_dwordx4"],
        (_, Target::Gfx942, false) => vec!["v_mfma_f32_16x16x16_", "global_load_dwordx4"],
        (_, Target::Gfx950, true) => {
            vec!["v_mfma_scale_f32_16x16x128_f8f6f4", "global_load_dwordx4"]
        }
        (_, Target::Gfx950, false) => vec!["v_mfma_f32_16x16x32_", "global_load_dwordx4"],
        (_, Target::Sm89 | Target::Sm120, true) => vec!["QMMA", "LDGSTS"],
        _ => vec!["HMMA", "LDGSTS"],
    }
}

/// The pairwise cover, or everything under `make test-full`.
fn is_covered(_: usize, case: &Case) -> bool {
    case.in_cover || std::env::var_os("WARPSMITH_TEST_FULL").is_some()
}

/// Every template, but only some of its variants.
fn is_sampled(index: usize, case: &Case) -> bool {
    let stands_for_others =
        ["layer: bf16", "mxfp4", "engram", "ep 3", "fused layer", "collective with"];
    is_covered(index, case)
        && (index.is_multiple_of(9) || stands_for_others.iter().any(|it| case.name.starts_with(it)))
}

macro_rules! compile_tests {
    ($($name:ident: $target:ident, $main_loop:ident, $nvrtc:literal, $is_kept:ident;)*) => {$(
        #[test]
        fn $name() {
            compile_cases(Machine { target: Target::$target, main_loop: MainLoop::$main_loop }, $nvrtc, $is_kept);
        }
    )*};
}

compile_tests! {
    sm_90a_compiles_to_wgmma_without_spills: Sm90a, Wgmma, 13, is_covered;
    sm_90a_compiles_to_wgmma_without_spills_on_nvrtc_12: Sm90a, Wgmma, 12, is_sampled;
    sm_90a_compiles_to_mma_without_spills: Sm90a, Warp, 13, is_sampled;
    sm_100a_compiles_to_tcgen05_without_spills: Sm100a, Tcgen05, 13, is_covered;
    sm_100a_compiles_to_tcgen05_without_spills_on_nvrtc_12: Sm100a, Tcgen05, 12, is_sampled;
    gfx942_compiles_to_mfma_without_spills: Gfx942, Warp, 13, is_covered;
    gfx950_compiles_to_mfma_without_spills: Gfx950, Warp, 13, is_covered;
    sm_89_compiles_to_mma_without_spills: Sm89, Warp, 12, is_sampled;
    sm_120_compiles_to_mma_without_spills: Sm120, Warp, 13, is_sampled;
}

#[test]
fn cases_have_distinct_names() {
    let machine = Machine::new(Target::Sm90a);
    let cases = Vec::from_iter(cases(machine).into_iter().chain(super::nodes::cases(machine)));
    assert_eq!(cases.iter().map(|case| &case.name).collect::<HashSet<_>>().len(), cases.len());
}

#[test]
fn the_tolerance_admits_rounding_and_nothing_more() {
    let expected = Expected::exactly(1.0 + 1.0 / 256.0);
    assert!(expected.admits(1.0, DType::Bf16, 1.0));
    assert!(!expected.admits(1.0 - 1.0 / 256.0, DType::Bf16, 1.0));
    assert!(!expected.admits(f64::NAN, DType::Bf16, 1.0));
    assert!(!expected.admits(1.0, DType::Fp16, 1.0));
}
