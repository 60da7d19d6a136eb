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
        ("compile gemm --target gfx942 --set N=8 K=8", 2, "is written for sm_90a or sm_100a"),
        ("check --device emulator:gfx90a", 2, "gfx942"),
        ("compile gemm --set N=8 K=8 TILE_M=72", 1, "the tall side of a tile"),
        ("prewarm", 2, "MANIFEST"),
        ("prewarm --model missing.json", 2, "missing.json"),
        ("prewarm --model @/Cargo.toml", 2, "not valid JSON"),
        ("prewarm @/examples/deepseek-v3.json", 2, "--model"),
        (
            "prewarm --model @/examples/deepseek-v3.json --ep 7",
            2,
            "256 experts, which do not divide by ep 7",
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
