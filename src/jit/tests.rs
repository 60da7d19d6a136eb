use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Barrier},
    thread,
};

use super::{
    Builder, Built, OnMiss, Origin, Settings, Variant,
    budget::{BUDGET, Budget},
    identify,
};
use crate::{
    DType, Result, Target,
    cache::{Disk, Entry, Id, Maker, bundle::Writer},
    compiler::{
        Compiler, OPTIONS,
        found::{Found, Kind},
    },
    platform::{Output, Platform},
    template::{Template, Value, builtin},
    testing::{HOPPER, assert_refused, recorder},
};

const TEMPLATE: &str = r#"/* warpsmith
format = 1
kernel = "fill"
[parameters]
N = { type = "int" }
*/
#include "outer.cuh"
extern "C" __global__ void fill(int* out) { *out = {{N}} + INNER; }
"#;

/// A user's template with nested headers, beside an empty cache.
struct Project(tempfile::TempDir);

impl Project {
    fn new() -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        project.write("fill.cu", TEMPLATE);
        project.write("outer.cuh", "#include \"inner.cuh\"\n");
        project.write("inner.cuh", "#define INNER 1\n");
        project
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn disk(&self) -> Disk {
        Disk::new(Some(self.path("cache")))
    }

    fn build_with(&self, builder: &Builder, n: i64, platform: Platform) -> Result<Built> {
        let template = Template::open(&self.path("fill.cu"))?;
        builder.build(&template.bind(&[("N", Value::Int(n))])?, platform)
    }

    /// As a new process would.
    fn build(&self, n: i64) -> Built {
        self.build_with(&Builder::new(self.disk()), n, HOPPER).unwrap()
    }

    fn entry_path(&self, built: &Built) -> PathBuf {
        let made = &built.entry.description;
        self.disk().path(&made.id, &made.compiler_fingerprint, Maker::Here).unwrap()
    }
}

#[test]
fn a_second_start_reads_the_same_kernel_from_disk() {
    let project = Project::new();
    let (first, second) = (project.build(1), project.build(1));
    assert_eq!((first.origin, second.origin), (Origin::Compiler, Origin::Disk));
    assert_eq!(first.entry, second.entry);
}

#[test]
fn damaged_entries_are_noticed_rebuilt_and_counted() {
    let project = Project::new();
    let good = project.build(1);
    let (path, bytes) = (project.entry_path(&good), good.entry.encode());
    let flipped = |at: usize| [&bytes[..at], &[bytes[at] ^ 1], &bytes[at + 1..]].concat();
    let other = project.build(2).entry.encode();
    for damage in [
        vec![],
        bytes[..bytes.len() / 2].to_vec(),
        flipped(9),
        flipped(60),
        flipped(bytes.len() - 1),
        other,
    ] {
        fs::write(&path, damage).unwrap();
        let builder = Builder::new(project.disk());
        let rebuilt = project.build_with(&builder, 1, HOPPER).unwrap();
        assert_eq!((rebuilt.origin, builder.stats().damaged), (Origin::Compiler, 1));
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
}

#[test]
fn nothing_that_a_killed_writer_leaves_is_served() {
    let project = Project::new();
    let good = project.build(1);
    let (path, bytes) = (project.entry_path(&good), good.entry.encode());
    assert!((0..bytes.len()).all(|length| Entry::decode(&bytes[..length]).is_err()));

    // Killed before the rename, it leaves a temporary file of any length.
    fs::rename(&path, path.with_extension("partial")).unwrap();
    assert_eq!(project.disk().all(&good.entry.description.id).count(), 0);
    assert_eq!(project.build(1).origin, Origin::Compiler);
}

#[test]
fn one_byte_in_a_nested_header_is_a_miss_whatever_its_size_and_time() {
    let project = Project::new();
    let before = project.build(1);
    let modified = fs::metadata(project.path("inner.cuh")).unwrap().modified().unwrap();
    project.write("inner.cuh", "#define INNER 2\n");
    fs::File::options()
        .write(true)
        .open(project.path("inner.cuh"))
        .unwrap()
        .set_modified(modified)
        .unwrap();
    let after = project.build(1);
    assert_eq!(after.origin, Origin::Compiler);
    assert_ne!(after.entry.binary, before.entry.binary);
}

#[test]
fn each_option_enters_the_id() {
    let source = Project::new().build(1).source;
    let id =
        |options: &[&str], shared_bytes| Id::of(&source, "fill", shared_bytes, options, HOPPER);
    let ids =
        [id(&OPTIONS, 0), id(&OPTIONS, 16), id(&[], 0), id(&["-a", "-b"], 0), id(&["-a-b"], 0)];
    assert_eq!(ids.iter().collect::<std::collections::HashSet<_>>().len(), ids.len());
}

fn fake_compiler(path: &Path, contents: &str) -> Compiler {
    fs::write(path, contents).unwrap();
    Compiler::at(Found { kind: Kind::Nvrtc, path: path.into(), major: 13, origin: "the test" })
        .unwrap()
}

#[test]
fn another_build_of_the_compiler_is_a_miss_and_a_moved_one_is_not() {
    let project = Project::new();
    let fingerprint = |name, contents| fake_compiler(&project.path(name), contents).fingerprint;
    assert_eq!(fingerprint("a", "13.0.88"), fingerprint("b", "13.0.88"));
    assert_ne!(fingerprint("a", "13.0.88"), fingerprint("a", "13.0.89"));

    // It tries to compile, which this one cannot.
    project.build(1);
    let builder =
        Builder::with_compilers(project.disk(), vec![fake_compiler(&project.path("a"), "13.0.89")]);
    assert_refused(project.build_with(&builder, 1, HOPPER), "/", "does not load");
}

#[test]
fn moving_everything_reordering_and_unrelated_edits_all_hit() {
    let project = Project::new();
    let _ = [1, 2].map(|n| project.build(n));
    project.write("unrelated.cuh", "#error");
    project.write(
        "fill.cu",
        &TEMPLATE
            .replace("type = \"int\"", "type = \"int\", about = \"reworded\"")
            .replace('\n', "\r\n"),
    );
    let moved = Project(tempfile::tempdir().unwrap());
    fs::rename(project.0.path(), moved.0.path()).unwrap();
    assert_eq!([2, 1].map(|n| moved.build(n).origin), [Origin::Disk; 2]);
}

/// If this changes, every cache in the world misses.
#[test]
fn the_id_of_a_fixed_template_never_changes() {
    let project = Project::new();
    let template = Template::open(&project.path("fill.cu")).unwrap();
    let (_, id) = identify(&template.bind(&[("N", Value::Int(1))]).unwrap(), HOPPER).unwrap();
    assert_eq!(id.as_str(), "695aadd834343359b7ee9472db7b2b956d270f758e12415502b8d0e363d0d7e9");
}

#[test]
fn the_target_and_the_kind_of_output_enter_the_id() {
    let source = Project::new().build(1).source;
    let platforms = [
        HOPPER,
        Platform { target: Target::Sm100a, ..HOPPER },
        Platform { output: Output::Bitcode, ..HOPPER },
    ];
    let [first, second, third] =
        platforms.map(|platform| Id::of(&source, "fill", 0, &OPTIONS, platform));
    assert!(first != second && first != third);
}

#[test]
fn amd_code_has_the_same_bytes_every_time() {
    for target in [Target::Gfx942, Target::Gfx950] {
        let build = || {
            Builder::new(Disk::new(None))
                .build(&pack_variants()[0].bind().unwrap(), Platform { target, ..HOPPER })
                .unwrap()
                .entry
        };
        let entry = build();
        assert!(entry.description.resources.registers > 0);
        assert_eq!(entry, build());
    }
}

#[test]
fn a_hiprtc_that_does_not_know_the_target_is_never_asked() {
    let old = Compiler::discover()
        .into_iter()
        .filter(|compiler| (compiler.found.kind, compiler.found.major) == (Kind::Hiprtc, 6));
    let builder = Builder::with_compilers(Disk::new(None), old.collect());
    let built = builder
        .build(&pack_variants()[0].bind().unwrap(), Platform { target: Target::Gfx950, ..HOPPER });
    assert_refused(built, "/", "does not know gfx950; install ROCm");
}

#[test]
fn an_entry_of_format_1_opens() {
    let entry = Entry::decode(include_bytes!("../../tests/data/format-1.kernel")).unwrap();
    assert_eq!(entry.description.kernel, "fill");
    assert_eq!(entry.description.parameters["N"], Value::Int(1));
    assert!(entry.binary.starts_with(b"\x7fELF"));
}

#[test]
fn without_a_compiler_any_entry_that_the_driver_loads_will_do() {
    let project = Project::new();
    let min_driver = project.build(1).entry.description.min_driver;
    let bare = Builder::with_compilers(project.disk(), Vec::new());
    let on = |driver| Platform { driver: Some(driver), ..HOPPER };
    assert_eq!(project.build_with(&bare, 1, on(min_driver)).unwrap().origin, Origin::Disk);
    assert_refused(project.build_with(&bare, 1, on(min_driver - 10)), "NVRTC", "pip install");
    assert_refused(project.build_with(&bare, 2, HOPPER), "NVRTC", "pip install");
}

#[test]
fn an_older_driver_gets_an_older_compiler() {
    let project = Project::new();
    let built = project.build_with(
        &Builder::new(project.disk()),
        1,
        Platform { driver: Some(12080), ..HOPPER },
    );
    assert!(built.unwrap().entry.description.compiler.starts_with("NVRTC 12"));
}

#[test]
fn a_cache_that_cannot_be_written_does_not_fail_the_build() {
    let project = Project::new();
    project.write("cache", "a file is in the way");
    assert_eq!(project.build(1).origin, Origin::Compiler);
}

#[test]
fn a_typo_names_the_file_line_and_parameters_and_caches_nothing() {
    let project = Project::new();
    project.write(
        "fill.cu",
        &format!("{TEMPLATE}{{{{#each (range 9)}}}}\n\n{{{{/each}}}}\nconstexpr int x = tpyo;\n"),
    );
    let message =
        project.build_with(&Builder::new(project.disk()), 7, HOPPER).unwrap_err().to_string();
    for part in ["fill.cu(12): error", "tpyo", "N=7", "sm_90a"] {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!(project.disk().list().count(), 0);

    project.write("fill.cu", &TEMPLATE.replace("void fill", "void other"));
    assert_refused(
        project.build_with(&Builder::new(project.disk()), 7, HOPPER),
        "/",
        "function named fill",
    );
}

fn pack_variants() -> [Variant; 2] {
    [DType::Bf16, DType::Fp16].map(|dtype| {
        Variant::new(&builtin::PACK, vec![("DTYPE", dtype.into()), ("OUT", dtype.into())])
    })
}

#[test]
fn threads_that_want_the_same_kernels_compile_and_load_each_once() {
    let builder = Arc::new(Builder::new(Disk::new(None)));
    let (device, record) = recorder(builder.clone(), Target::Sm90a);
    let start = Barrier::new(16);
    thread::scope(|scope| {
        for index in 0..16 {
            let (device, start) = (&device, &start);
            scope.spawn(move || {
                let mut variants = pack_variants();
                variants.rotate_left(index % 2);
                start.wait();
                device.kernels().get(device.backend(), variants.iter()).unwrap();
            });
        }
    });
    assert_eq!(builder.stats().compiled, 2);
    assert_eq!(record.lock().unwrap().loaded.len(), 2);
}

#[test]
fn each_device_loads_its_own_copy_and_a_refused_entry_is_compiled_again() {
    let folder = tempfile::tempdir().unwrap();
    let builder = Arc::new(Builder::new(Disk::new(Some(folder.path().into()))));
    for (refusals, compiled, cached) in [(0, 1, 0), (0, 1, 1), (1, 2, 2)] {
        let (device, record) = recorder(builder.clone(), Target::Sm90a);
        record.lock().unwrap().refusals = refusals;
        for _ in 0..2 {
            device.kernels().get(device.backend(), pack_variants()[..1].iter()).unwrap();
        }
        assert_eq!(record.lock().unwrap().loaded.len(), 1);
        assert_eq!((builder.stats().compiled, builder.stats().cached), (compiled, cached));
    }
}

#[test]
fn a_shipped_kernel_that_the_driver_cannot_load_is_a_miss_that_says_why() {
    let project = Project::new();
    let variant = &pack_variants()[0];
    let entry =
        Builder::new(Disk::new(None)).build(&variant.bind().unwrap(), HOPPER).unwrap().entry;
    let mut writer = Writer::new(&project.path("bundle")).unwrap();
    writer.add(&entry).and_then(|()| writer.finish()).unwrap();
    let builder = |on_miss| {
        Builder::new(Settings {
            layers: vec![project.path("bundle")],
            on_miss,
            ..project.disk().into()
        })
    };

    let old = Platform { driver: Some(entry.description.min_driver - 10), ..HOPPER };
    let built = builder(OnMiss::Error).build(&variant.bind().unwrap(), old);
    assert_refused(built, "pack for sm_90a", "too new for this driver");

    let load = |on_miss| {
        let builder = Arc::new(builder(on_miss));
        let (device, record) = recorder(builder.clone(), Target::Sm90a);
        record.lock().unwrap().refusals = 1;
        device.kernels().get(device.backend(), [variant].into_iter()).map(|_| builder.stats())
    };
    assert_refused(load(OnMiss::Error), "pack for sm_90a", "the driver refused the cached code");
    let stats = load(OnMiss::Compile).unwrap();
    assert_eq!((stats.cached, stats.misses, stats.compiled), (1, 1, 1));
}

#[test]
fn the_parameter_that_passes_the_variant_budget_is_named_once() {
    let mut budget = Budget::default();
    let mut spend = |experts: u32, top_k: i64| {
        let settings = [("EXPERTS", Value::Int(experts.into())), ("TOP_K", Value::Int(top_k))];
        budget.spend(&builtin::SORT.bind(&settings).unwrap(), Target::Sm90a).map(str::to_owned)
    };
    assert!((1..=BUDGET).all(|experts| (1..=8).all(|top_k| spend(experts, top_k).is_none())));
    assert_eq!([1, 2].map(|more| spend(BUDGET + more, 1)), [Some("EXPERTS".into()), None]);
}

#[test]
fn an_old_nvrtc_does_not_hide_one_that_knows_the_target() {
    let project = Project::new();
    project.write("libnvrtc.so.12", "");
    project.write("libnvrtc-builtins.so.12.8", "");
    let newest = Compiler::discover().into_iter().find(|it| it.serves(HOPPER)).unwrap();
    let old = Found { path: project.path("libnvrtc.so.12"), major: 12, ..newest.found.clone() };
    let builder =
        Builder::with_compilers(Disk::new(None), vec![Compiler::at(old).unwrap(), newest]);
    for (target, index) in [(Target::Sm90a, 0), (Target::Sm100a, 0), (Target::Sm103, 1)] {
        let chosen = builder.compiler(Platform { target, ..HOPPER }).unwrap();
        assert_eq!(chosen.found.path, builder.compilers()[index].found.path, "{target}");
    }
}
