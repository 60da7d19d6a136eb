use std::{collections::HashSet, fs, path::Path, sync::Arc};

use super::{Failure, cases, reference::Expected, run};
use crate::{
    DType,
    cache::{Disk, Entry},
    compiler::{Compiler, disassemble},
    device::recorder,
    jit::Builder,
    parallel,
    template::Value,
};

fn entries(folder: &Path) -> Vec<Entry> {
    let read = |item: fs::DirEntry| match item.path().is_dir() {
        true => entries(&item.path()),
        false => vec![Entry::decode(&fs::read(item.path()).unwrap()).unwrap()],
    };
    fs::read_dir(folder).unwrap().flatten().flat_map(read).collect()
}

/// Runs every `step`-th case on a device that computes nothing, which compiles its kernels. Each
/// must get as far as comparing, and then fail: a case that passed here would prove nothing.
fn compile_cases(major: u32, step: usize) {
    let folder = tempfile::tempdir().unwrap();
    let compilers =
        Compiler::discover().into_iter().filter(|compiler| compiler.found.major == major).collect();
    let builder = Builder::with_compilers(Disk::new(Some(folder.path().into())), compilers);
    let (device, _) = recorder::device(Arc::new(builder));
    let is_kept =
        |(index, case): &(usize, super::Case)| index % step == 0 || !case.name.starts_with("gemm");
    let cases: Vec<_> =
        cases().into_iter().enumerate().filter(is_kept).map(|(_, case)| case).collect();
    let faults = std::sync::Mutex::new(Vec::new());
    run(&device, &cases, 0, parallel::cores(), |case, outcome| match outcome {
        Err(Failure::Wrong(_)) => {}
        other => faults.lock().unwrap().push(format!("{}: {other:?}", case.name)),
    });

    let flaws = parallel::map(&entries(folder.path()), parallel::cores(), |entry| {
        let made = &entry.description;
        let mut needed = Vec::new();
        // Disassembling costs as much as compiling, so it takes a sample.
        if made.kernel == "gemm" && made.id.as_str().ends_with(['0', '1']) {
            let is_fp8 = made.parameters["DTYPE"] == Value::from(DType::E4m3fn);
            let code = disassemble(&entry.binary).unwrap();
            needed = vec![if is_fp8 { "QGMMA" } else { "HGMMA" }, "UTMALDG"];
            needed.retain(|instruction| !code.contains(instruction));
        }
        let is_sound = made.resources.spill_bytes == 0
            && made.resources.stack_bytes == 0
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

#[test]
fn every_case_compiles_to_tensor_core_code_without_spills_on_nvrtc_13() {
    compile_cases(13, 1);
}

#[test]
fn every_kind_of_case_compiles_to_tensor_core_code_without_spills_on_nvrtc_12() {
    compile_cases(12, 5);
}

#[test]
fn cases_have_distinct_names() {
    let cases = cases();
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
