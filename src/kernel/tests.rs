use std::{fs, sync::Arc};

use super::*;
use crate::{
    DType, Device, Target, Tensor,
    cache::Disk,
    compiler::{Compiler, Resources, disassemble, found::Kind},
    device,
    jit::Builder,
    platform::Platform,
    testing::{HOPPER, assert_refused, recorder},
};

fn tutorial(name: &str) -> Kernel {
    Kernel::open(format!("{}/examples/tutorial/{name}.cu", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn of_format_1(name: &str) -> Kernel {
    let root = env!("CARGO_MANIFEST_DIR");
    Kernel::open(format!("{root}/tests/data/format-1-tutorial/{name}.cu")).unwrap()
}

fn launch(
    kernel: &Kernel,
    stream: &Stream,
    arguments: &[Argument<'_>],
    settings: &[(&str, Value)],
) -> Result<()> {
    // SAFETY: these tests' devices run nothing, or check every access.
    unsafe { kernel.launch(stream, |_| Ok([1; 3]), arguments, settings) }
}

/// The emulator's compiler for NVIDIA is clang, so only this shows that NVRTC takes the headers.
#[test]
fn tiles_compile_to_wide_loads_and_tensor_cores_without_spills() {
    use Target::{Gfx942, Gfx950, Sm90a, Sm100a};
    let ty = |dtype: DType| ("T", Value::from(dtype));
    let tiles = || Kernel::from_source(include_str!("../../python/tests/tiles.cu")).unwrap();
    let stored = || Kernel::from_source(include_str!("../../tests/data/format-1.cu")).unwrap();
    let sized = |from, to: DType| vec![ty(from), ("OUT", to.into()), ("N", 1024.into())];
    for (target, nvrtc) in [(Sm90a, 12), (Sm90a, 13), (Sm100a, 13), (Gfx942, 13), (Gfx950, 13)] {
        let mut compilers = Compiler::discover();
        compilers.retain(|it| it.found.kind != Kind::Nvrtc || it.found.major == nvrtc);
        let builder = Builder::with_compilers(Disk::new(None), compilers);
        let [wide, product] =
            if target.is_amd() { ["global_load_dwordx4", "v_mfma"] } else { ["LDG.E.128", "HMMA"] };
        let fastest = if target == Sm90a { "HGMMA" } else { product };
        let small_product = vec![ty(DType::Bf16), ("BN", 128.into())];
        for (kernel, settings, instruction) in [
            (tutorial("softmax"), vec![ty(DType::Fp32), ("BLOCK", 4096.into())], wide),
            (tutorial("all_reduce_norm"), vec![ty(DType::Bf16), ("H", 4096.into())], wide),
            (tutorial("matmul"), small_product.clone(), fastest),
            (tutorial("attention"), vec![ty(DType::Fp16), ("D", 64.into())], fastest),
            (of_format_1("softmax"), vec![ty(DType::Fp32), ("BLOCK", 4096.into())], wide),
            (of_format_1("matmul"), vec![ty(DType::Bf16)], product),
            (stored(), vec![("N", 64.into())], product),
            (of_format_1("pass_on"), vec![ty(DType::Int64)], wide),
            (tiles(), sized(DType::Int64, DType::Fp16), wide),
            (tiles(), sized(DType::Fp32, DType::E4m3fn), wide),
        ] {
            let bound = kernel.template.bind(&settings).unwrap();
            let entry = builder.build(&bound, Platform { target, ..HOPPER }).unwrap().entry;
            let made = &entry.description;
            let Resources { spill_bytes, stack_bytes, .. } = made.resources;
            assert!(spill_bytes + stack_bytes == 0 && made.warnings.is_empty(), "{made:?}");
            assert!(disassemble(&entry.binary, target).unwrap().contains(instruction), "{made:?}");
        }
    }
}

#[test]
fn in_format_1_alignment_chooses_the_variant_and_a_kernel_never_starts_early() {
    let (device, record) = recorder(Builder::shared().clone(), Target::Sm90a);
    let stream = Stream::new(&device).unwrap();
    let x = Tensor::zeros(&stream, DType::Fp16, &[64]).unwrap();
    let part = |range| Argument::from(x.view().slice(0, range).unwrap());
    // Each call opens the template anew, which loads nothing twice.
    for (range, loads) in [(0..64, 1), (1..9, 2), (8..24, 2), (0..7, 2)] {
        launch(&of_format_1("add"), &stream, &[part(range); 3], &[("BLOCK", 64.into())]).unwrap();
        assert_eq!(record.lock().unwrap().loaded.len(), loads);
    }
    let launches = &record.lock().unwrap().launches;
    assert!(launches.len() == 4 && launches.iter().all(|(_, grid)| !grid.may_overlap));
}

#[test]
fn a_wrong_call_is_refused_by_name() {
    let (stream, add) =
        (Stream::new(&Device::imaginary("gfx942").unwrap()).unwrap(), of_format_1("add"));
    let [x, ints] = [DType::Fp32, DType::Int32].map(|it| Tensor::zeros(&stream, it, &[8]).unwrap());
    let (x, ints, block) = (x.view().into(), ints.view().into(), ("BLOCK", Value::from(64)));
    let call =
        |arguments: &[Argument<'_>], settings: &[_]| launch(&add, &stream, arguments, settings);
    call(&[x; 3], &[block.clone(), ("T", "float32".into())]).unwrap();
    assert_refused(call(&[x; 2], &[]), "add: ", "3 arguments (x, y, out), not 2");
    assert_refused(call(&[x; 3], &[("BLOK", 64.into())]), "add: ", "takes T or BLOCK");
    assert_refused(call(&[x; 3], &[("x_layout", "aligned".into())]), "add: ", "no parameter");
    assert_refused(call(&[x; 3], &[]), "/", "parameter BLOCK is not set");
    assert_refused(
        call(&[x, ints, x], &[]),
        "y: ",
        "must be fp32, as T is in this call, not int32",
    );
    assert_refused(call(&[x, x, Argument::Int(3)], &[]), "out: ", "must be a tensor, not 3");
    assert_refused(call(&[x; 3], &[block.clone(), block]), "BLOCK: ", "twice");

    let settings = [("BLOCK", 8.into()), ("THREADS", 32.into())];
    assert_refused(
        launch(&of_format_1("softmax"), &stream, &[x; 2], &settings),
        "/",
        "multiple of 64",
    );
}

/// Each call adds one to `count`, and notes its configuration. The first is slow, and the last
/// does not compile. A launch that finds another's work writes out of bounds.
const TUNED: &str = r#"/* warpsmith
format = 1
kernel = "tuned"
threads = 64
[parameters]
TURNS = { type = "int" }
[arguments]
state = "Tensor<int32>"
count = "int32"
size = "int64"
[autotune]
key = ["size"]
configurations = [{ TURNS = 2000 }, { TURNS = 1 }, { TURNS = 0 }]
*/
#include "include/tile.cuh"
WS_KERNEL tuned({{arguments}}) {
  static_assert({{TURNS}} > 0, "it needs a turn");
  for (int turn = 0; turn < {{TURNS}}; ++turn) sync_block();
  if (thread_index() > 0) return;
  state(state(0) == count ? 0 : -1) = count + 1;
  state(1) = {{TURNS}};
}
"#;

fn emulated(builder: &Arc<Builder>) -> (Stream, Tensor) {
    let backend = device::open(DeviceId::Emulator(Target::Sm90a)).unwrap();
    let stream = Stream::new(&Device::new(backend, builder.clone())).unwrap();
    let state = Tensor::zeros(&stream, DType::Int32, &[2]).unwrap();
    (stream, state)
}

#[test]
fn tuning_leaves_no_trace_is_kept_and_never_runs_under_capture() {
    let cache = tempfile::tempdir().unwrap();
    let builder = || Arc::new(Builder::new(Disk::new(Some(cache.path().into()))));
    let (kernel, first) = (Kernel::from_source(TUNED).unwrap(), builder());
    let (stream, state) = emulated(&first);
    let arguments = |count, size| [state.view().into(), Argument::Int(count), Argument::Int(size)];

    let graph = stream.capture(|| launch(&kernel, &stream, &arguments(0, 7), &[])).unwrap();
    graph.replay(&stream).unwrap();
    assert_eq!((state.to_values(&stream).unwrap(), first.stats().compiled), (vec![1.0, 2000.0], 1));
    launch(&kernel, &stream, &arguments(1, 7), &[]).unwrap();
    assert_eq!(state.to_values(&stream).unwrap(), [2.0, 1.0]);
    launch(&kernel, &stream, &arguments(2, 7), &[("TURNS", 5.into())]).unwrap();
    assert_eq!(state.to_values(&stream).unwrap(), [3.0, 5.0]);

    // Another process reads the choice and its one kernel, but has none for another key.
    let (kernel, second) = (Kernel::from_source(TUNED).unwrap(), builder());
    let (stream, state) = emulated(&second);
    for (count, size, turns) in [(0, 7, 1.0), (1, 8, 2000.0)] {
        let arguments = [state.view().into(), Argument::Int(count), Argument::Int(size)];
        stream
            .capture(|| launch(&kernel, &stream, &arguments, &[]))
            .unwrap()
            .replay(&stream)
            .unwrap();
        assert_eq!(state.to_values(&stream).unwrap()[1], turns);
        assert_eq!((second.stats().cached, second.stats().misses), (count as u64 + 1, 0));
    }
}

#[test]
fn a_faulty_autotune_table_is_refused_by_its_cause() {
    for (from, to, part) in [
        ("[\"size\"]", "[\"sise\"]", "(state, count or size), not \"sise\""),
        ("{ TURNS = 1 }", "{ TURN = 1 }", "no parameter \"TURN\"; it takes TURNS"),
        ("{ TURNS = 1 }", "{}", "in configuration 2, TURNS is not set"),
        ("{ TURNS = 1 }", "{ TURNS = true }", "configuration 2, TURNS must be a whole number"),
        ("Tensor<int32>", "Peers<int32>", "other ranks through state"),
        ("count = ", "state_layout = ", "state_layout is taken"),
        ("threads = 64", "threads = \"THREADS\"", "threads must be a size or an int parameter"),
    ] {
        assert_refused(Kernel::from_source(&TUNED.replace(from, to)), "the source: ", part);
    }
}

#[test]
fn a_function_that_differs_from_its_header_is_refused() {
    for other in ["tune({{arguments}})", "tuned(int* state)", "tuned({{arguments}}, int more)"] {
        let refusal = Kernel::from_source(&TUNED.replace("tuned({{arguments}})", other));
        assert_refused(refusal, "tuned.cu: ", "define its kernel as tuned({{arguments}})");
    }
    Kernel::from_source(&TUNED.replace("({{arguments}})", " (\n  {{ arguments }} )")).unwrap();
}

#[test]
fn a_mistake_is_reported_at_its_file_and_line() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mine.cu");
    fs::write(&path, TUNED.replace("state(1) =", "stat(1) =")).unwrap();
    for (target, place) in
        [(Target::Sm90a, "\nmine.cu(21): error"), (Target::Gfx942, "\nmine.cu:21:3: error")]
    {
        let stream = Stream::new(&recorder(Builder::shared().clone(), target).0).unwrap();
        let state = Tensor::zeros(&stream, DType::Int32, &[2]).unwrap();
        let arguments = [state.view().into(), Argument::Int(0), Argument::Int(0)];
        let refusal = launch(&Kernel::open(&path).unwrap(), &stream, &arguments, &[]);
        assert_refused(refusal, path.to_str().unwrap(), place);
    }
}
