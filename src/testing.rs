//! What the unit tests share.

use std::sync::{Arc, Mutex};

use proptest::test_runner::{Config, RngSeed};

use crate::{
    DType, Device, Result, Target, TensorView,
    device::imaginary::{Imaginary, Record},
    jit::Builder,
    platform::{Output, Platform},
    runtime::Step,
    view::DeviceId,
};

pub const HOPPER: Platform =
    Platform { target: Target::Sm90a, output: Output::MachineCode, driver: None };

/// The same cases on every run.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A device that builds its kernels and runs nothing.
pub fn recorder(builder: Arc<Builder>, target: Target) -> (Device, Arc<Mutex<Record>>) {
    let (backend, record) = Imaginary::recording(target);
    (Device::new(Box::new(backend), builder), record)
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
    static NEXT: Mutex<u64> = Mutex::new(4096);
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

/// What tells one plan from another.
pub(crate) fn launches_of(
    steps: crate::Result<std::rc::Rc<[Step]>>,
) -> std::result::Result<Vec<impl PartialEq + std::fmt::Debug>, String> {
    let launch = |step: &Step| match step {
        Step::Launch(it) => (it.variant.clone(), it.grid, it.arguments.clone()),
        other => panic!("{other:?}"),
    };
    steps.map(|it| it.iter().map(launch).collect()).map_err(|error| error.to_string())
}
