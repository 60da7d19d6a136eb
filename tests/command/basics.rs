//! `compile`, `list`, `doctor`, and what all commands share.

use serde_json::json;

use crate::support::{Machine, PACK, text};

#[test]
fn compile_reports_resources_and_emits_each_form() {
    let machine = Machine::new();
    let line = "compile gemm --target sm_90a --set N=4096 K=7168 DTYPE=fp8 --set A_SCALES=block B_SCALES=block";
    let made = machine.json(line);
    assert_eq!((&made["resources"]["spill_bytes"], &made["cached"]), (&json!(0), &json!(false)));
    assert_eq!(made["dynamic_shared_bytes"], 232_448);

    let emit = |form| machine.run(&format!("{line} --emit {form}")).stdout;
    assert!(text(&emit("source")).contains("constexpr int N = 4096;"));
    assert!(emit("binary").starts_with(b"\x7fELF"));
    let code = text(&emit("asm"));
    assert!(["QGMMA.64x128x32", "UTMALDG", "UTMASTG"].iter().all(|name| code.contains(name)));
}

#[test]
fn wrong_calls_exit_with_2_and_failed_work_with_1() {
    let machine = Machine::new();
    for (line, status, part) in [
        ("compile gem", 2, "gemm, gemm_warp, gemm_fp32"),
        ("compile gemm --set N=8", 2, "parameter K is not set"),
        ("compile gemm --set N=8 K=9", 2, "multiple of 8"),
        ("compile gemm --target sm_75", 2, "must be sm_90a"),
        (
            "compile gemm --target gfx942 --set N=8 K=8",
            2,
            "is written for sm_90a, sm_100a or sm_103",
        ),
        ("check --device emulator:gfx90a", 2, "gfx942"),
        ("compile gemm --set N=8 K=8 TILE_M=72", 1, "the M side of a tile"),
        ("prewarm", 2, "MANIFEST"),
        ("prewarm --model missing.json", 2, "missing.json"),
        ("prewarm --model @/Cargo.toml", 2, "not valid JSON"),
        ("prewarm @/examples/deepseek-v3.json", 2, "--model"),
        (
            "prewarm --model @/examples/deepseek-v3.json --ep 300",
            2,
            "256 experts, which are fewer than ep 300",
        ),
        ("prewarm --model @/examples/deepseek-v3.json --bundle /dev/null", 2, "plain file"),
        ("cache gc --max-bytes lots", 2, "number of bytes"),
        ("cache import @/Cargo.toml", 2, "not a Warpsmith bundle"),
        ("serve --json", 2, "does not apply"),
        ("check --filter nothing-like-this", 2, "matches no case"),
        ("check --device gpu", 2, "cuda:0"),
        ("check --device cuda:4000", 1, "error: "),
        ("bench gemm --m 8 --n 8 --k 7", 2, "multiple of 8"),
        ("bench moe --experts 4", 2, "--top-k"),
    ] {
        machine.assert_fails(line, status, part);
        assert!(line.ends_with("--json") || machine.run(line).stdout.is_empty(), "{line}");
    }
}

#[test]
fn a_variable_that_makes_no_sense_is_refused_by_name() {
    for (name, value) in [
        ("WARPSMITH_ON_MISS", "eror"),
        ("WARPSMITH_CACHE_MAX_BYTES", "-1"),
        ("WARPSMITH_CACHE_MAX_BYTES", "0"),
        ("WARPSMITH_REMOTE", "ftp://127.0.0.1"),
        ("WARPSMITH_REMOTE", "http://me:hunter2@127.0.0.1"),
        ("WARPSMITH_REMOTE_TIMEOUT", "NaN"),
    ] {
        let machine = Machine::new().with(name, value);
        machine.assert_fails(PACK, 2, name);
        let report = text(&machine.run("doctor").stdout);
        assert!(report.contains(name) && !report.contains("hunter2"), "{report}");
    }
}

#[test]
fn list_and_doctor_describe_what_there_is() {
    let machine = Machine::new();
    assert_eq!(machine.json("list")["templates"][0]["parameters"]["K"]["multiple_of"], 8);
    let found = machine.json("doctor");
    assert_eq!(found["compilers"][0]["origin"], "`make setup`");
    assert_eq!(found["cache"][0]["writable"], true);
}

#[test]
fn a_driver_that_lacks_a_function_is_an_error() {
    let machine = Machine::new();
    machine.write("stub.c", "int cuDriverGetVersion(int* version) { *version = 12080; return 0; }");
    let mut compiler = std::process::Command::new("cc");
    compiler.current_dir(machine.path("")).args(["-shared", "-fPIC", "stub.c", "-o", "libcuda.so"]);
    assert!(compiler.status().unwrap().success());
    let folder = machine.path("");
    let machine = machine.with("LD_LIBRARY_PATH", folder);
    let output = machine.run("doctor");
    assert!(text(&output.stdout).contains("lacks cuInit"), "{output:?}");
    machine.assert_fails("check --device cuda:0", 1, "lacks cuInit");
}

#[test]
fn doctor_says_which_gpus_have_peer_access() {
    let machine = Machine::new();
    let mut compiler = std::process::Command::new(env!("WARPSMITH_TEST_CXX"));
    compiler.args(["-std=c++17", "-shared", "-fPIC", "-isystem", ".toolchain/cuda"]);
    compiler.args(["tests/data/cuda_stand_in.cpp", "-o"]).arg(machine.path("libcuda.so"));
    assert!(compiler.status().unwrap().success());
    let folder = machine.path("");
    let machine = machine.with("LD_LIBRARY_PATH", folder);
    let found = machine.with("STAND_IN_ISLANDS", "aaab").json("doctor");
    let first = json!({ "device": "cuda:0", "reaches": ["cuda:1", "cuda:2"], "lacks": ["cuda:3"] });
    assert_eq!(found["peers"][0], first);
}

#[test]
fn includes_are_read_as_a_c_compiler_reads_them_and_no_file_escapes_the_id() {
    let machine = Machine::new();
    std::fs::create_dir(machine.path("parts")).unwrap();
    machine
        .write("parts/outer.h", "#include \"inner.h\"")
        .write("parts/inner.h", "#include \"v.h\"");
    let write = |includes: &str| {
        let head = "/* warpsmith\nformat = 1\nkernel = \"k\"\n*/\n#include \"include/types.cuh\"";
        let body = "__device__ int result;\nextern \"C\" __global__ void k() { result = VALUE; }";
        machine.write("k.cu", format!("{head}\n{includes}\n{body}"));
    };
    for includes in [
        "#include \"./v.h\"",
        "/* the value */ #include \"v.h\"",
        "/*\n#include \"../old.h\"\n*/\n#include \"v.h\"",
        "#include \\\n  \"parts//outer.h\"",
        "#if 0\n#include CHOSEN\n#elif __has_include(\"v.h\")\n#include \"v.h\"\n#endif",
    ] {
        write(includes);
        for target in ["sm_90a", "gfx942"] {
            let line = format!("compile k.cu --target {target} --emit binary");
            let [first, second] = ["#define VALUE 1", "#define VALUE 2"]
                .map(|it| machine.write("v.h", it).json(&line));
            assert_ne!(first["binary"], second["binary"], "{includes}");
        }
    }
    let outside = machine.path("v.h").display().to_string();
    for (includes, status, part) in [
        (format!("#define CHOSEN \"{outside}\"\n#include CHOSEN"), 1, "not through a macro"),
        (format!("/**/ #include \"{outside}\""), 2, "does not lead straight down"),
        (format!("#if __has_include(\"{outside}\")\n#endif"), 2, "does not lead straight down"),
    ] {
        write(&includes);
        machine.assert_fails("compile k.cu", status, part);
    }
}
