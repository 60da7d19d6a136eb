//! What the unit tests share.

use std::sync::{Arc, LazyLock};

use proptest::test_runner::{Config, RngSeed};

use crate::{
    DType, Result, TensorView,
    cache::Disk,
    compiler::Compiler,
    jit::{Builder, Platform},
    target::Target,
    view::DeviceId,
};

pub const HOPPER: Platform = Platform { target: Target::Sm90a, driver: None };

/// The same cases on every run.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A builder that keeps nothing on disk, with the machine's compiler of that CUDA version.
pub fn builder_with(major: u32) -> Arc<Builder> {
    let compilers: Vec<_> =
        Compiler::discover().into_iter().filter(|compiler| compiler.found.major == major).collect();
    assert!(!compilers.is_empty(), "NVRTC {major} is missing; `make setup` installs it");
    Arc::new(Builder::with_compilers(Disk::new(None), compilers))
}

/// A dense tensor that overlaps no other and has no memory behind it.
pub fn imaginary(dtype: DType, shape: &[usize]) -> TensorView<'static> {
    strided(dtype, shape, None, 0)
}

pub fn strided(
    dtype: DType,
    shape: &[usize],
    strides: Option<&[usize]>,
    misalignment: u64,
) -> TensorView<'static> {
    static NEXT: LazyLock<std::sync::Mutex<u64>> = LazyLock::new(|| 4096.into());
    let mut next = NEXT.lock().unwrap();
    let view =
        TensorView::new(DeviceId::Imaginary, *next + misalignment, dtype, shape, strides).unwrap();
    *next += (view.span() as u64).next_multiple_of(4096) + 4096;
    view
}

/// Asserts an error whose text starts with `start` and holds `part`.
#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, start: &str, part: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.starts_with(start) && message.contains(part), "{message}");
}
