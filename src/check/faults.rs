//! Faults planted in kernels, which the emulator must catch.

use std::{fs, path::Path, thread};

use crate::{
    DType, Device, Gemm, Operand, Result, Stream, Target, Tensor,
    cache::Disk,
    device::{Argument, Grid},
    jit::Builder,
    mxfp4,
    ops::Work,
    ops::gemm::{
        main_loop::{self, CDNA, Loop, TCGEN05, WARP, WGMMA},
        shape::Grouping,
        tiling::{Pair, Tiling},
        trial,
    },
    runtime::Step,
    template::{Template, Value},
    testing::{assert_refused, recorder},
    view::DeviceId,
};

fn stream_on(target: Target) -> Stream {
    Stream::new(&Device::open(DeviceId::Emulator(target)).unwrap()).unwrap()
}

/// Launches the first of `files`, which stand in for the built-in ones of the same names.
fn launch(
    stream: &Stream,
    files: &[(&str, String)],
    settings: &[(String, Value)],
    grid: Grid,
    arguments: &[Argument],
) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
        fs::write(folder.path().join(name), text).unwrap();
    }
    let template = Template::open(&folder.path().join(files[0].0))?;
    let built =
        Builder::shared().build(&template.bind(settings)?, stream.device().facts().platform)?;
    let (backend, made) = (stream.device().backend(), &built.entry.description);
    // SAFETY: the emulator keeps even a faulty kernel inside its arguments' memory.
    unsafe {
        let function =
            backend.load(&built.entry.binary, &made.kernel, made.dynamic_shared_bytes)?;
        backend.launch(stream.handle(), function, grid, arguments)
    }
}

/// Whether a GEMM is still right after `from` has become `to` in one of its headers.
fn survives(target: Target, main_loop: Loop, header: &str, from: &str, to: &str) -> Result<bool> {
    survives_in((target, main_loop, None, LONG), header, from, to)
}

/// The last is K. Without a tiling, the planner chooses one.
type Setting = (Target, Loop, Option<Tiling>, usize);

/// Without a split of K, its 19 k-blocks go round every pipeline.
const LONG: usize = 1200;

fn survives_in(
    (target, main_loop, tiling, k): Setting,
    header: &str,
    from: &str,
    to: &str,
) -> Result<bool> {
    let (m, n) = (if k == LONG { 150 } else { 700 }, 200);
    let stream = stream_on(target);
    let numbers =
        |count: usize| -> Vec<f64> { (0..count).map(|i| (i * i / 7 % 5) as f64 - 2.0).collect() };
    let (a_values, b_values) = (numbers(m * k), numbers(n * k));
    let (a, b) = (
        Tensor::from_values(&stream, DType::Bf16, &[m, k], &a_values)?,
        Tensor::from_values(&stream, DType::Bf16, &[n, k], &b_values)?,
    );
    let out = Tensor::zeros(&stream, DType::Fp32, &[m, n])?;
    let mut work = Work::new(DeviceId::Emulator(target), target, 1);
    work.forced = Some(main_loop.name());
    work.is_batch_invariant = true;
    Gemm::new(&a, &b, &out).tiled(tiling).plan(&mut work)?;
    let [Step::Launch(planned)] = &work.steps[..] else { panic!("a product is one launch") };

    let read = |name: &str| {
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("templates").join(name))
            .unwrap()
    };
    assert!(read(header).contains(from), "{header} no longer holds {from:?}");
    let files = [
        ("main.cu", read(&planned.variant.template.path())),
        (header, read(header).replace(from, to)),
    ];
    let settings: Vec<_> = planned.variant.bind()?.values.into_iter().collect();
    launch(&stream, &files, &settings, planned.grid, &planned.arguments)?;

    let expected = |i: usize| {
        a_values[i / n * k..][..k]
            .iter()
            .zip(&b_values[i % n * k..])
            .map(|(a, b)| a * b)
            .sum::<f64>()
    };
    Ok(out.to_values(&stream)?.into_iter().eq((0..m * n).map(expected)))
}

#[track_caller]
fn assert_caught(target: Target, main_loop: Loop, header: &str, from: &str, to: &str) {
    assert_caught_in((target, main_loop, None, LONG), header, from, to);
}

#[track_caller]
fn assert_caught_in(setting: Setting, header: &str, from: &str, to: &str) {
    let (target, ..) = setting;
    assert!(survives_in(setting, header, from, from).unwrap(), "the sound kernel fails");
    match survives_in(setting, header, from, to) {
        Ok(is_right) => assert!(!is_right, "the fault in {from:?} went unseen on {target}"),
        Err(error) => {
            assert!(error.to_string().starts_with("the emulator failed: kernel gemm"), "{error}")
        }
    }
}

#[test]
fn a_removed_barrier_is_caught() {
    let (header, barrier) =
        ("gemm/warp/main_loop.cuh", "Transfer::await<AHEAD - 1>();\n    sync_block();");
    for target in [Target::Gfx942, Target::Sm90a] {
        assert_caught(target, WARP, header, barrier, "Transfer::await<AHEAD - 1>();");
    }
    assert_caught(Target::Sm90a, WARP, header, barrier, "sync_block();");
}

#[test]
fn a_removed_wait_or_barrier_of_the_cdna_loop_is_caught() {
    let caught = |target, tiling, from, to| {
        assert_caught_in((target, CDNA, Some(tiling), LONG), "gemm/cdna/main_loop.cuh", from, to)
    };
    // On gfx942 the first has two stages and the second one.
    let (low, high) = (Tiling::plain(16, 64), Tiling::plain(128, 256));
    caught(
        Target::Gfx950,
        low,
        "(AHEAD - 1) * InFlight::LOADS>",
        "(AHEAD - 1) * InFlight::LOADS + 1>",
    );
    caught(Target::Gfx950, low, "if constexpr (LOADS_TO_LDS) buffer::await_loads<0>();", "");
    caught(Target::Gfx942, high, "if constexpr (STAGES == 1) buffer::sync_lds();", "");
    for target in [Target::Gfx942, Target::Gfx950] {
        caught(target, low, "    buffer::sync_lds();\n    const BlockScales", "const BlockScales");
    }
    let (past_k, header) = ("is_past_k ? buffer::OUTSIDE : 0", "gemm/cdna/loader.cuh");
    assert_caught(Target::Gfx950, CDNA, header, past_k, "0");
}

#[test]
fn a_removed_mbarrier_wait_is_caught() {
    let full = "shared.full[pipeline.stage].wait(pipeline.phase);\n    Choice::";
    assert_caught(Target::Sm90a, WGMMA, "gemm/sm_90a/main_loop.cuh", full, "Choice::");
    assert_caught(
        Target::Sm90a,
        WGMMA,
        "gemm/tma/producer.cuh",
        "shared.empty[own.stage].wait(own.phase ^ 1);",
        "",
    );
}

#[test]
fn a_removed_wait_of_the_tcgen05_loop_is_caught() {
    let pair = Tiling { pair: Pair::ShareB, ..Tiling::plain(128, 128) };
    let split = Tiling { swapped: true, split: 2, ..Tiling::plain(16, 128) };
    // With few k-blocks to a tile, the warps that feed a cluster run several tiles ahead.
    let short = 128;
    for (tiling, k, file, wait) in [
        (
            Tiling::plain(128, 128),
            LONG,
            "issuer",
            "Stage& stage = shared.stages[pipeline.stage];\n      shared.full[pipeline.stage].wait(pipeline.phase);",
        ),
        (pair, LONG, "issuer", "loop.forwarded[pipeline.stage].wait(pipeline.phase);"),
        (pair, short, "issuer", "loop.drained[buffers.stage].wait(buffers.phase ^ 1);"),
        (pair, short, "consumer", "shared.loop.peer_ended.wait(0);"),
        (split, short, "split_k", "loop.inbox_read.wait(phase ^ 1);"),
        (split, short, "split_k", "loop.received.wait(phase);"),
    ] {
        // All but the last line stays.
        let kept = format!("{};", wait.rsplit_once('\n').map_or("", |it| it.0));
        let header = format!("gemm/sm_100a/{file}.cuh");
        assert_caught_in((Target::Sm100a, TCGEN05, Some(tiling), k), &header, wait, &kept);
    }
}

/// The emulator marks registers that a GEMM will write, and an old mark may lie in new ones.
#[test]
fn what_a_product_overwrites_does_not_matter() {
    let first = "wgmma::commit();\n    });";
    let and_another = format!(
        "{first} wgmma::Accumulators unused; unused[0] = acc.values[0]; wgmma::fence();
         operands.multiply(unused, 0, false); wgmma::commit(); wgmma::await(unused);"
    );
    let header = "gemm/sm_90a/main_loop.cuh";
    assert!(survives(Target::Sm90a, WGMMA, header, first, &and_another).unwrap());
}

#[test]
fn a_removed_wait_for_the_tensor_cores_is_caught() {
    assert_caught(
        Target::Sm90a,
        WGMMA,
        "gemm/sm_90a/main_loop.cuh",
        "wgmma::await(acc.part<Choice::COLUMNS>(part));",
        ";",
    );
    assert_caught(
        Target::Sm100a,
        TCGEN05,
        "gemm/sm_100a/consumer.cuh",
        "tcgen05::await_loads(partial);",
        "",
    );
}

#[test]
fn a_wrong_fragment_layout_is_caught() {
    assert_caught(Target::Gfx950, WARP, "include/amd_matrix.cuh", "mfma(b, a,", "mfma(a, b,");
    assert_caught(
        Target::Sm90a,
        WARP,
        "include/nvidia_matrix.cuh",
        "c / 2 * 4 + r * 2",
        "c / 2 * 2 + r * 4",
    );
    assert_caught(
        Target::Sm90a,
        WGMMA,
        "gemm/sm_90a/fragment.cuh",
        "warp * 16 + i % 2 * 8",
        "warp * 8 + i % 2 * 32",
    );
}

#[test]
fn a_write_past_a_buffer_names_the_kernel_and_the_thread() {
    let result = survives(
        Target::Gfx942,
        WARP,
        "gemm/staging.cuh",
        "i < rows * PER_ROW",
        "i < ROWS * PER_ROW",
    );
    let message = result.unwrap_err().to_string();
    assert!(
        ["kernel gemm_warp: block ", ", thread ", "writes out of bounds, at byte "]
            .iter()
            .all(|part| message.contains(part)),
        "{message}"
    );
}

/// Runs `body` in blocks of 128 threads, with the int32 view `x`.
fn run_body(stream: &Stream, blocks: usize, x: &Tensor, body: &str) -> Result<()> {
    run_on_grid(stream, Grid::new(blocks, 128), x, body)
}

fn run_on_grid(stream: &Stream, grid: Grid, x: &Tensor, body: &str) -> Result<()> {
    let text = format!(
        "/* warpsmith\nformat = 1\nkernel = \"planted\"\n[arguments]\nx = \"View<int32>\"\n*/\n#include \"include/numeric.cuh\"\n\
         extern \"C\" __global__ void __launch_bounds__(128) planted({{{{arguments}}}}) {{ volatile int* flags = x.data; {body} }}"
    );
    launch(stream, &[("planted.cu", text)], &[], grid, &[x.view().into()])
}

#[test]
fn faults_of_control_are_errors_that_name_their_place() {
    for (target, body, part) in [
        (Target::Gfx942, "if (thread_index() % 2) sync_block();", "a divergent barrier"),
        (Target::Sm90a, "if (thread_index() % 2) sync_block();", "a divergent barrier"),
        (
            Target::Sm90a,
            "sync_threads<256>(1);",
            "thread 0 (planted.cu, line 8) waits at `bar.sync`",
        ),
        (
            Target::Gfx950,
            "while (flags[0] == 0) {}",
            "deadlock: block 0, thread 0 (planted.cu, line 8) polls",
        ),
        (
            Target::Gfx950,
            "__shared__ volatile int s[4]; s[thread_index()] = 1;",
            "of the shared array `s` out of bounds; it has 16",
        ),
        (
            Target::Sm90a,
            "asm volatile(\"nanosleep.u32 5;\");",
            "the instruction `nanosleep.u32` has no model",
        ),
        (
            Target::Gfx942,
            "__builtin_amdgcn_s_sleep(1);",
            "the instruction `llvm.amdgcn.s.sleep` has no model",
        ),
    ] {
        let stream = stream_on(target);
        let x = Tensor::zeros(&stream, DType::Int32, &[4]).unwrap();
        assert_refused(
            run_body(&stream, 1, &x, body),
            "the emulator failed: kernel planted: ",
            part,
        );
    }
}

#[test]
fn a_block_past_its_launch_bound_is_refused() {
    for target in [Target::Sm90a, Target::Gfx942] {
        let stream = stream_on(target);
        let x = Tensor::zeros(&stream, DType::Int32, &[1]).unwrap();
        assert_refused(
            run_on_grid(&stream, Grid::new(1, 192), &x, "flags[0] = 1;"),
            "the emulator failed: kernel planted: ",
            "blocks of 192 threads exceed its bound of 128",
        );
        assert_eq!(x.to_values(&stream).unwrap(), [0.0]);
    }
}

#[test]
fn blocks_and_launches_that_wait_on_each_other_make_progress() {
    let stream = stream_on(Target::Gfx942);
    let x = Tensor::zeros(&stream, DType::Int32, &[8]).unwrap();
    // Each block waits for the one after it, and the last for the other launch, which waits too.
    let chain = "const int i = block_index(); if (thread_index() == 0) { flags[7] = 1; while (!flags[i + 1]) {} flags[i] = flags[i + 1] + 1; }";
    thread::scope(|scope| {
        scope.spawn(|| run_body(&stream_on(Target::Gfx942), 4, &x, chain).unwrap());
        run_body(&stream, 1, &x, "while (!flags[7]) {} flags[4] = 1;").unwrap();
    });
    assert_eq!(x.to_values(&stream).unwrap()[..5], [5.0, 4.0, 3.0, 2.0, 1.0]);
}

#[test]
fn a_loop_that_has_not_met_hardware_is_trusted_only_if_it_passes_its_trial() {
    let run = |stream: &Stream| {
        let [a, b, out] = [(); 3].map(|()| Tensor::zeros(stream, DType::Fp16, &[8, 8]).unwrap());
        Gemm::new(&a, &b, &out).run(stream).unwrap();
    };
    for (target, name) in [(Target::Sm100a, "tcgen05"), (Target::Gfx942, "cdna")] {
        let stream = stream_on(target);
        run(&stream);
        assert!(has_passed(&stream, &format!("the {name} main loop for fp16")));

        // On a device that computes nothing it fails, once, and GEMMs go to the other loop.
        let (device, record) = recorder(Builder::new(Disk::new(None)).into(), target);
        let stream = Stream::new(&device).unwrap();
        (0..2).for_each(|_| run(&stream));
        assert_eq!(record.lock().unwrap().launches.len(), 3);
        let loaded = device.kernels().loaded();
        let fallback =
            Vec::from_iter(loaded.iter().filter(|it| it.setting("N") == Some(&8.into())));
        assert!(
            matches!(fallback[..], [it] if it.template.name() == "gemm_warp" && it.setting("LOOP").is_none())
        );
    }
}

fn has_passed(stream: &Stream, trial: &str) -> bool {
    stream.device().verdicts().iter().any(|&(name, has_passed)| name.contains(trial) && has_passed)
}

/// A sound kernel that failed one would leave its chip on the slow loop.
#[test]
fn every_format_passes_its_trials() {
    for target in [Target::Gfx950, Target::Sm100a] {
        let (stream, main_loop) = (stream_on(target), main_loop::fastest(target));
        for shape in super::gemm::shapes(super::Machine::new(target)) {
            let is_new = shape.grouping != Grouping::Ends || shape.format.is_packed();
            let all = Tiling::all(&shape);
            let ends = [Tiling { parts: 2, ..all[0] }, all[all.len() - 1]];
            let is_full = super::compile_tests::is_full();
            for tiling in if is_full { &all[..] } else { &ends[usize::from(is_new)..][..1] } {
                let plan = |work: &mut Work| {
                    assert!(trial::passes(work, &shape, tiling), "{main_loop:?} {shape} {tiling}");
                    Ok(())
                };
                Work::run(&stream, plan).unwrap();
            }
        }
    }
}

#[test]
fn fp8_times_mxfp4_is_refused_where_it_fails_its_trial() {
    let run = |stream: &Stream| {
        let zeros = |dtype, shape: [usize; 2]| Tensor::zeros(stream, dtype, &shape).unwrap();
        let (a, scale) = (zeros(DType::E4m3fn, [8, 64]), zeros(DType::Fp32, [1, 1]));
        let (b, out) =
            (zeros(DType::Uint8, mxfp4::packed_shape(16, 64)), zeros(DType::Bf16, [8, 16]));
        Gemm::new(Operand::scaled(&a, &scale), mxfp4::weights_for_fp8(&b, 16, 64)?, &out)
            .run(stream)
    };
    for target in [Target::Sm100a, Target::Sm103, Target::Gfx950] {
        let stream = stream_on(target);
        run(&stream).unwrap();
        assert!(has_passed(&stream, "e4m3fn(row,mxfp4)"));
    }
    let (device, _) = recorder(Builder::new(Disk::new(None)).into(), Target::Gfx950);
    assert_refused(run(&Stream::new(&device).unwrap()), "weights", "gave wrong results in a trial");
}

/// Each row must show the fault by itself.
#[test]
fn a_wrong_scale_or_a_missing_expert_in_one_fp8_row_is_caught() {
    use super::{
        host::Host,
        mlp::{Recipe, Weights},
        placed::{Placed, Placement},
        reference::compare_layer_row,
    };
    use crate::{
        moe::{Layer, Routing},
        ops::Format,
    };

    let (stream, rng) = (&stream_on(Target::Sm90a), &mut fastrand::Rng::with_seed(1));
    let [tokens, top_k, hidden] = [100, 8, 256];
    let recipe = Recipe::plain(DType::E4m3fn, Format::BLOCK);
    let experts =
        Weights::random(stream, rng, recipe, &[top_k, 128, hidden], Placement::Dense).unwrap();
    let layer = Layer::new(experts.mlp(), None).unwrap();
    let x = Host::normal(rng, DType::Bf16, &[tokens, hidden], 1.0);
    let slots = |dtype, slot: &dyn Fn(usize) -> f64| {
        Host::new(dtype, &[tokens, top_k], (0..tokens * top_k).map(|it| slot(it % top_k)))
    };
    let weight = |slot| 0.1 + slot as f64 / 8.0;
    let (ids, weights) = (slots(DType::Int32, &|slot| slot as f64), slots(DType::Fp32, &weight));
    let terms = Vec::from_iter(
        (0..tokens)
            .map(|it| experts.terms(None, &x.row(0, it), &ids.row(0, it), &weights.row(0, it))),
    );

    let passing_rows = |ids: &Host, scale: f32| {
        let [x, ids, weights] =
            [&x, ids, &weights].map(|it| Placed::new(stream, it, Placement::Dense).unwrap());
        let workspace =
            Tensor::zeros(stream, DType::Uint8, &[layer.workspace_bytes(tokens, top_k).unwrap()])
                .unwrap();
        let routing = Routing::given(ids.view(), weights.view(), None).scale(scale);
        layer.run(stream, x.view(), &routing, x.view(), &workspace).unwrap();
        let got = x.read(stream).unwrap();
        (0..tokens)
            .filter(|&it| compare_layer_row(it, &got.row(0, it), &terms[it], true).is_ok())
            .count()
    };
    let without_lightest = slots(DType::Int32, &|slot| if slot == 0 { -1.0 } else { slot as f64 });
    let found = [(&ids, 1.0), (&ids, 1.1), (&ids, 0.9), (&without_lightest, 1.0)];
    assert_eq!(found.map(|(ids, scale)| passing_rows(ids, scale)), [tokens, 0, 0, 0]);
}
