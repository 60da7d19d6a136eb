//! Shipping kernels, and looking after the cache.

use std::fs;

use serde_json::json;

use crate::support::{Machine, THREE_KERNELS, text};

fn assert_all_cached(machine: &Machine) {
    let counts = machine.write("three.toml", THREE_KERNELS).json("prewarm three.toml");
    assert_eq!(counts, json!({ "variants": 3, "compiled": 0, "cached": 3, "failed": 0 }));
}

#[test]
fn a_bundle_has_the_same_bytes_wherever_and_however_it_is_made() {
    let (first, second) = (Machine::new(), Machine::new());
    let bytes = fs::read(first.bundle()).unwrap();
    second.write("other.toml", THREE_KERNELS.replace("8, 16, 32", "32, 8, 16, 8"));
    second.json("prewarm other.toml --jobs 1 --bundle made");
    second.json("cache export exported");
    for name in ["made", "exported"] {
        assert_eq!(fs::read(second.path(name)).unwrap(), bytes);
    }
    assert_eq!(second.json("cache export none --target gfx942")["entries"], 0);
}

#[test]
fn a_bundle_or_a_cache_serves_in_place_with_another_compiler_or_none() {
    let maker = Machine::new();
    let bundle = maker.bundle();
    maker.write("libnvrtc.so.13", "another build, which must not be loaded");
    for layer in [bundle, maker.path("cache")] {
        for compiler in [maker.path("libnvrtc.so.13"), "/nonexistent".into()] {
            let user = Machine::new()
                .with("WARPSMITH_BUNDLES", format!(":/nonexistent:{}", layer.display()))
                .with("WARPSMITH_NVRTC", compiler)
                .with("WARPSMITH_ON_MISS", "error");
            assert_all_cached(&user);
            assert!(!user.path("cache").exists());
        }
    }
}

#[test]
fn an_imported_bundle_serves_a_machine_with_another_compiler() {
    let maker = Machine::new();
    let user = Machine::new().with("WARPSMITH_NVRTC", "libnvrtc.so.13");
    user.write("libnvrtc.so.13", "another build").write("in", fs::read(maker.bundle()).unwrap());
    assert_eq!(user.json("cache import in")["entries"], 3);
    assert_all_cached(&user);
    user.json("cache export out");
    assert_eq!(fs::read(user.path("out")).unwrap(), fs::read(user.path("in")).unwrap());
}

#[test]
fn a_damaged_bundle_changes_nothing_and_takes_no_job_down() {
    let maker = Machine::new();
    let good = fs::read(maker.bundle()).unwrap();
    let flipped = |at: usize| [&good[..at], &[good[at] ^ 1], &good[at + 1..]].concat();
    for (bad, part) in [
        (good[..good.len() - 1].to_vec(), "is cut short"),
        (good[..60].to_vec(), "is cut short"),
        (flipped(8), "has format 0"),
        (flipped(60), "checksum of its index"),
        (flipped(good.len() - 1), "its checksum is wrong"),
    ] {
        let user = Machine::new();
        user.write("good", &good).write("bad", bad).assert_fails("cache import good bad", 2, part);
        assert!(!user.path("cache").exists() && !user.run("cache verify bad").status.success());

        let user = user.with("WARPSMITH_BUNDLES", "bad");
        let output = user.write("three.toml", THREE_KERNELS).run("prewarm three.toml");
        assert!(output.status.success() && text(&output.stderr).contains(part), "{output:?}");
    }
}

#[test]
fn verify_finds_damage_and_gc_removes_it_and_only_what_the_cache_made() {
    let machine = Machine::new();
    assert_eq!(machine.json("cache stats")["entries"], 0);
    machine.bundle();
    let listed = machine.json("cache ls")["entries"].clone();
    assert_eq!(listed[0]["parameters"]["TOP_K"], 2);
    assert_eq!(machine.json("cache ls three.bundle")["entries"][2]["id"], listed[2]["id"]);
    assert_eq!(machine.json("cache stats")["targets"], json!({ "sm_90a": { "sort": 3 } }));

    let path = listed[1]["path"].as_str().unwrap();
    fs::write(path, "torn").unwrap();
    let output = machine.run("cache verify");
    assert!(output.status.code() == Some(1) && text(&output.stdout).contains(path));
    machine.write("cache/v1/work/left.partial", "half").write("cache/notes.kernel", "mine");
    let swept = machine.json("cache gc");
    assert_eq!(["damaged", "orphans", "entries"].map(|key| swept[key].clone()), [1, 1, 2]);

    machine.json("prewarm three.toml --pin");
    assert_eq!(machine.json("cache gc --max-bytes 0")["entries"], 3);
    assert_eq!(machine.json("cache gc --max-bytes 0 --unpin")["entries"], 0);
    assert!(machine.path("cache/notes.kernel").exists());
}
