//! Building ahead of time, and what a miss then says.

use std::{fs, os::unix::process::CommandExt};

use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use serde_json::json;

use crate::support::{
    Machine, PACK, Running, SLOW_KERNEL, THREE_KERNELS, is_alive, json_of, pack_template, signal,
    text, wait_until,
};

const MODEL: &str = "prewarm --model @/examples/deepseek-v3.json --max-tokens 4 --ep 8";

#[test]
fn prewarm_compiles_once_and_then_needs_no_compiler() {
    let machine = Machine::new();
    let cold = machine.json(&format!("{MODEL} --target SM_90A,sm_90a --dump dump"));
    let count = cold["variants"].as_u64().unwrap();
    assert_eq!(cold, json!({ "variants": count, "compiled": count, "cached": 0, "failed": 0 }));
    assert_eq!(fs::read_dir(machine.path("dump")).unwrap().count() as u64, 2 * count);

    let warm = json!({ "variants": count, "compiled": 0, "cached": count, "failed": 0 });
    assert_eq!(machine.json(MODEL), warm);
    assert_eq!(machine.without_compiler().json(MODEL), warm);
}

#[test]
fn a_missing_compiler_is_one_message_that_says_what_to_install() {
    let machine = Machine::new().without_compiler();
    let output = machine.run(&format!("{MODEL} --bundle out"));
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(text(&output.stderr).matches("pip install nvidia-cuda-nvrtc-cu12").count(), 1);
    assert!(!machine.path("out").exists());
    assert!(text(&machine.run("doctor").stdout).contains("pip install"));
}

#[test]
fn the_hiprtc_in_pytorchs_wheels_is_found() {
    let installed = concat!(env!("CARGO_MANIFEST_DIR"), "/.toolchain/llvm/lib/libhiprtc.so.6");
    for file in ["torch/lib/libhiprtc.so", "_rocm_sdk_core/lib/libhiprtc.so.6"] {
        let machine = Machine::new();
        let (packages, library) = (machine.path("packages"), machine.path("packages").join(file));
        fs::create_dir_all(library.parent().unwrap()).unwrap();
        fs::copy(installed, &library).unwrap();
        let report = text(&machine.with("PYTHONPATH", packages).run("doctor").stdout);
        assert!(report.contains(library.to_str().unwrap()), "{report}");
    }
}

#[test]
fn a_cache_that_cannot_keep_the_kernels_fails_a_prewarm_but_not_its_bundle() {
    for (name, value, part) in [
        ("WARPSMITH_CACHE_DIR", "/dev/null/cache", "cannot be written"),
        ("WARPSMITH_CACHE_MAX_BYTES", "20kB", "do not fit in WARPSMITH_CACHE_MAX_BYTES"),
    ] {
        let machine = Machine::new().with(name, value);
        machine.write("three.toml", THREE_KERNELS).assert_fails("prewarm three.toml", 1, part);
        assert!(machine.bundle().is_file());
    }
}

#[test]
fn a_killed_compile_is_reported_and_a_killed_prewarm_resumes() {
    let machine = Machine::new();
    let line = format!("{MODEL} --jobs 1 --json");
    let entries = || machine.json("cache stats")["entries"].as_u64().unwrap();
    let first = Running::start(&mut machine.command(&line));
    wait_until(|| entries() >= 2);
    drop(first);
    let done = entries();

    let second = Running::start(&mut machine.command(&line));
    wait_until(|| !second.workers().is_empty());
    signal(second.workers()[0], Signal::KILL);
    let output = second.finish();
    assert!(text(&output.stderr).contains("died (signal: 9"), "{output:?}");
    let counts = json_of(&output);
    assert_eq!((&counts["cached"], &counts["failed"]), (&json!(done), &json!(0)));
    assert_eq!(counts["variants"], entries());
}

#[test]
fn a_compile_past_its_deadline_is_a_failure_that_says_so() {
    let machine = Machine::new();
    machine.write("three.toml", THREE_KERNELS);
    machine.assert_fails("prewarm three.toml --deadline 0.001", 1, "passed its deadline");
}

#[test]
fn a_miss_names_the_parameter_that_differs_from_the_nearest_variant() {
    let machine = Machine::new();
    machine.bundle();
    let strict = machine.with("WARPSMITH_ON_MISS", "Error");
    assert_eq!(strict.json("compile sort --set EXPERTS=16 TOP_K=2")["cached"], true);
    for (line, part) in [
        ("compile sort --set EXPERTS=16 TOP_K=4", "differs in TOP_K (2, not 4);"),
        ("compile sort --set EXPERTS=30 TOP_K=2", "differs in EXPERTS (32, not 30);"),
        ("compile sort --set EXPERTS=8 TOP_K=2 --target gfx942", "its target (sm_90a, not gfx942)"),
        (PACK, "no variant of pack is cached"),
    ] {
        strict.assert_fails(line, 1, part);
    }
    assert_eq!(strict.json("cache stats")["entries"], 3);

    let output =
        strict.with("WARPSMITH_ON_MISS", "warn").run("compile sort --set EXPERTS=9 TOP_K=2");
    assert!(output.status.success() && text(&output.stderr).contains("EXPERTS (8, not 9)"));
}

#[test]
fn what_processes_record_can_be_prewarmed_elsewhere() {
    let job = Machine::new().with("WARPSMITH_RECORD", "used.toml");
    job.write("own \"kernel\".cu", pack_template());
    let lines = [PACK, PACK, "compile sort --set EXPERTS=8 TOP_K=2 --target gfx942"];
    let mut commands = Vec::from(lines.map(|line| job.command(line)));
    commands.push(job.command("compile --set DTYPE=fp16 OUT=fp16"));
    commands[3].args(["--", "own \"kernel\".cu"]);
    for rank in commands.iter_mut().map(Running::start).collect::<Vec<_>>() {
        assert!(rank.finish().status.success());
    }
    let recorded = fs::read(job.path("used.toml")).unwrap();
    job.json(PACK);
    assert_eq!(fs::read(job.path("used.toml")).unwrap(), recorded);

    let other = Machine::new();
    assert_eq!(other.write("used.toml", recorded).json("prewarm used.toml")["compiled"], 3);
    let strict = other.with("WARPSMITH_ON_MISS", "error");
    assert!(lines.iter().all(|line| strict.json(line)["cached"] == true));
}

#[test]
fn recording_leaves_another_kind_of_file_alone() {
    let job = Machine::new().with("WARPSMITH_RECORD", "notes.txt");
    let output = job.write("notes.txt", "my notes").run(PACK);
    assert!(output.status.success() && text(&output.stderr).contains("not being recorded"));
    assert_eq!(fs::read_to_string(job.path("notes.txt")).unwrap(), "my notes");
}

#[test]
fn a_worker_ends_with_its_parent_in_the_middle_of_a_compile() {
    let machine = Machine::new();
    let manifest = "format = 1\n[[kernel]]\nfile = \"slow.cu\"";
    machine.write("slow.cu", SLOW_KERNEL).write("slow.toml", manifest);
    let prewarm = Running::start(&mut machine.command("prewarm slow.toml --deadline 1000"));
    let is_compiling = |worker: &u32| {
        fs::read_to_string(format!("/proc/{worker}/maps")).is_ok_and(|it| it.contains("libnvrtc"))
    };
    wait_until(|| prewarm.workers().iter().any(is_compiling));
    let worker = prewarm.workers()[0];
    signal(prewarm.0.id(), Signal::KILL);
    wait_until(|| !is_alive(worker));
}

#[test]
fn a_record_stays_whole_when_the_disk_fills() {
    let machine = Machine::new().with("WARPSMITH_RECORD", "used.toml");
    let line = |experts: usize| format!("compile sort --set EXPERTS={experts} TOP_K=1");
    machine.json(&line(2));
    machine.json(&line(3));
    let whole = fs::read_to_string(machine.path("used.toml")).unwrap();
    let before = &whole[..whole.rfind("\n[[kernel]]").unwrap()];
    machine.write("used.toml", before);

    let (mut command, room) = (machine.command(&line(3)), Some(before.len() as u64 + 20));
    let limit = Rlimit { current: room, maximum: room };
    let fill = move || Ok(setrlimit(Resource::Fsize, limit)?);
    // SAFETY: the child makes one system call before it runs the command.
    let output = unsafe { command.pre_exec(fill) }.output().unwrap();
    assert!(
        output.status.success() && text(&output.stderr).contains("not being recorded"),
        "{output:?}"
    );
    assert_eq!(fs::read_to_string(machine.path("used.toml")).unwrap(), before);
}
