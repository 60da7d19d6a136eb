//! The command, as a user runs it.

use std::{
    fs,
    path::Path,
    process::{Command, Output},
};

use serde_json::{Value, json};

fn run(cache: &Path, environment: &[(&str, &str)], line: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_warpsmith"))
        .args(line.split_whitespace())
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .env_clear()
        .env("WARPSMITH_CACHE_DIR", cache)
        .envs(environment.iter().copied())
        .output()
        .unwrap()
}

fn json_of(cache: &Path, line: &str) -> Value {
    let output = run(cache, &[], &format!("{line} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

const PREWARM: &str = "prewarm --model examples/deepseek-v3.json --max-tokens 4";
const NO_COMPILER: [(&str, &str); 1] = [("WARPSMITH_NVRTC", "/nonexistent")];

#[test]
fn prewarm_compiles_once_and_then_needs_no_compiler() {
    let cache = tempfile::tempdir().unwrap();
    let dump = cache.path().join("dump");
    let cold = json_of(
        cache.path(),
        &format!("{PREWARM} --target SM_90A,sm_90a --dump {}", dump.display()),
    );
    let count = cold["variants"].as_u64().unwrap();
    assert_eq!(cold, json!({ "variants": count, "compiled": count, "cached": 0, "failed": 0 }));
    assert_eq!(fs::read_dir(dump).unwrap().count() as u64, 2 * count);

    let warm = json!({ "variants": count, "compiled": 0, "cached": count, "failed": 0 });
    assert_eq!(json_of(cache.path(), PREWARM), warm);
    assert!(run(cache.path(), &NO_COMPILER, PREWARM).status.success());
}

#[test]
fn a_missing_compiler_is_one_message_that_says_what_to_install() {
    let cache = tempfile::tempdir().unwrap();
    let output = run(cache.path(), &NO_COMPILER, PREWARM);
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(text(&output.stderr).matches("pip install nvidia-cuda-nvrtc-cu12").count(), 1);
    assert!(text(&run(cache.path(), &NO_COMPILER, "doctor").stdout).contains("pip install"));
}

#[test]
fn a_cache_that_cannot_be_written_warns_a_compile_and_fails_a_prewarm() {
    let unwritable = Path::new("/dev/null/cache");
    let output = run(unwritable, &[], "compile pack");
    assert!(output.status.success() && text(&output.stderr).contains("WARPSMITH_CACHE_DIR"));
    let output = run(unwritable, &[], PREWARM);
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(text(&output.stderr).matches("not being kept").count(), 1);
}

#[test]
fn compile_reports_resources_and_emits_each_form() {
    let cache = tempfile::tempdir().unwrap();
    let line = "compile gemm --target sm_90a --set N=4096 K=7168 DTYPE=fp8 --set A_SCALES=block B_SCALES=block";
    let made = json_of(cache.path(), line);
    assert_eq!((&made["resources"]["spill_bytes"], &made["cached"]), (&json!(0), &json!(false)));
    assert_eq!(made["dynamic_shared_bytes"], 232_448);

    let emit = |form| run(cache.path(), &[], &format!("{line} --emit {form}")).stdout;
    assert!(text(&emit("source")).contains("constexpr int N = 4096;"));
    assert!(emit("binary").starts_with(b"\x7fELF"));
    let code = text(&emit("asm"));
    assert!(
        ["QGMMA.64x128x32", "UTMALDG", "UTMASTG"]
            .iter()
            .all(|instruction| code.contains(instruction))
    );
}

#[test]
fn wrong_calls_exit_with_2_and_failed_work_with_1() {
    let cache = tempfile::tempdir().unwrap();
    for (line, status, part) in [
        ("compile gem", 2, "gemm, gemm_warp, pack"),
        ("compile gemm --set N=8", 2, "parameter K is not set"),
        ("compile gemm --set N=8 K=9", 2, "multiple of 8"),
        ("compile gemm --target sm_75", 2, "must be sm_90a"),
        ("compile gemm --target gfx942 --set N=8 K=8", 2, "is written for sm_90a or sm_100a"),
        ("check --device emulator:gfx90a", 2, "gfx942"),
        ("compile gemm --set N=8 K=8 TILE_M=72", 1, "the tall side of a tile"),
        ("prewarm --model missing.json", 2, "missing.json"),
        ("prewarm --model Cargo.toml", 2, "not valid JSON"),
        ("check --filter nothing-like-this", 2, "matches no case"),
        ("check --device gpu", 2, "cuda:0"),
        ("check --device cuda:4000", 1, "error: "),
        ("bench gemm --m 8 --n 8 --k 7", 2, "multiple of 8"),
        ("bench moe --experts 4", 2, "--top-k"),
    ] {
        let output = run(cache.path(), &[], line);
        assert_eq!(output.status.code(), Some(status), "{line}");
        assert!(
            output.stdout.is_empty() && text(&output.stderr).contains(part),
            "{line}: {}",
            text(&output.stderr)
        );
    }
}

#[test]
fn list_and_doctor_describe_what_there_is() {
    let cache = tempfile::tempdir().unwrap();
    let listed = json_of(cache.path(), "list");
    assert_eq!(listed["templates"][0]["parameters"]["K"]["multiple_of"], 8);
    let found = json_of(cache.path(), "doctor");
    assert_eq!(found["compilers"][0]["origin"], "`make setup`");
    assert_eq!(found["cache"][0]["writable"], true);
}
