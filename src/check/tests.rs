use std::collections::HashSet;

use super::{Machine, cases_on, reference::Expected};
use crate::{DType, Target};

#[test]
fn cases_have_distinct_names() {
    for is_emulated in [false, true] {
        let cases = cases_on(Machine::new(Target::Sm90a), is_emulated);
        assert_eq!(cases.iter().map(|case| &case.name).collect::<HashSet<_>>().len(), cases.len());
    }
}

#[test]
fn the_tolerance_admits_rounding_and_nothing_more() {
    let expected = Expected::exactly(1.0 + 1.0 / 256.0);
    assert!(expected.admits(1.0, DType::Bf16, 1.0));
    assert!(!expected.admits(1.0 - 1.0 / 256.0, DType::Bf16, 1.0));
    assert!(!expected.admits(f64::NAN, DType::Bf16, 1.0));
    assert!(!expected.admits(1.0, DType::Fp16, 1.0));
}
