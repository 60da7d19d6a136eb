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
    second.assert_fails("cache export none --target gfx942", 1, "no entries for gfx942");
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

#[test]
fn export_leaves_a_good_bundle_alone_unless_it_has_all_that_was_asked_for() {
    let machine = Machine::new();
    let good = fs::read(machine.bundle()).unwrap();
    let refused = |machine: &Machine, options: &str, part| {
        machine.write("kept.bundle", &good);
        machine.assert_fails(&format!("cache export kept.bundle {options}"), 1, part);
        assert_eq!(fs::read(machine.path("kept.bundle")).unwrap(), good);
    };
    refused(&Machine::new(), "", "has no entries");
    refused(&machine, "--target sm_90a,gfx942", "no entries for gfx942");
    fs::write(machine.json("cache ls")["entries"][0]["path"].as_str().unwrap(), "torn").unwrap();
    refused(&machine, "", "1 entries that cannot be read");
    machine.assert_fails("cache ls", 1, "1 more entries cannot be read");
}

#[test]
fn a_folder_that_cannot_be_read_is_not_taken_for_an_empty_one() {
    for folder in ["cache/v1", "cache/v1/zz"] {
        let machine = Machine::new();
        fs::create_dir_all(machine.path(folder).parent().unwrap()).unwrap();
        // Unlike a lack of rights, a loop stops root too.
        std::os::unix::fs::symlink(machine.path(folder), machine.path(folder)).unwrap();
        for action in ["verify", "ls", "stats", "gc", "export all.bundle"] {
            machine.assert_fails(&format!("cache {action}"), 2, folder);
        }
    }
}

#[test]
fn import_counts_what_remains() {
    let maker = Machine::new();
    let bundle = fs::read(maker.bundle()).unwrap();
    let machine = Machine::new().with("WARPSMITH_CACHE_MAX_BYTES", bundle.len().to_string());
    let pinned = THREE_KERNELS.replace("[8, 16, 32]", "4");
    machine
        .write("pinned.toml", pinned)
        .write("three.bundle", bundle)
        .json("prewarm pinned.toml --pin");
    let output = machine.run("cache import three.bundle");
    let remaining = machine.json("cache stats")["entries"].as_u64().unwrap() - 1;
    assert!(remaining < 3 && output.status.code() == Some(1), "{output:?}");
    assert!(
        text(&output.stdout).starts_with(&format!("imported {remaining} entries")),
        "{output:?}"
    );
}

#[test]
fn prewarm_fails_where_the_next_job_would_miss() {
    for is_damaged in [true, false] {
        let machine = Machine::new();
        machine.bundle();
        for entry in machine.json("cache ls")["entries"].as_array().unwrap() {
            let path = std::path::Path::new(entry["path"].as_str().unwrap());
            let another_compilers = path.with_file_name("0123456789abcdef.kernel");
            if is_damaged { fs::write(path, "torn") } else { fs::rename(path, another_compilers) }
                .unwrap();
        }
        // Nothing can be written without this folder.
        fs::remove_dir_all(machine.path("cache/v1/work")).unwrap();
        machine.write("cache/v1/work", "").assert_fails(
            "prewarm three.toml",
            1,
            "cannot be written",
        );
    }
}
