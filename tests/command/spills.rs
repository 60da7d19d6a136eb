//! `warpsmith spills`.

use serde_json::{Value, json};

use crate::support::{Machine, json_of, text};

/// A thread holds `BLOCK / 1024` values from its load until their sum is known.
const NORMALIZE: &str = r#"/* warpsmith
format = 2
kernel = "normalize"
threads = "THREADS"

[parameters]
BLOCK = 1024
THREADS = 1024

[arguments]
x = "Tensor<fp32>[N]"

[autotune]
configurations = [{ BLOCK = 1024 }, { BLOCK = 131072 }, { THREADS = 32 }]
*/
WS_KERNEL {
  const auto values = load(x(arange<BLOCK>()));
  store(x(arange<BLOCK>()), values * sum(values));
}
"#;

#[test]
fn each_configuration_is_judged_on_each_target() {
    let machine = Machine::new();
    machine.write("normalize.cu", NORMALIZE);
    let output = machine.run("spills normalize.cu --target sm_90a,gfx942 --json");
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let verdict = |it: &Value| json!([it["target"], it["spill_bytes"].as_u64().map(|it| it > 0)]);
    let verdicts = Vec::from_iter(report["variants"].as_array().unwrap().iter().map(verdict));
    // Half a wave is no block on AMD.
    let expected = json!([
        ["sm_90a", false],
        ["sm_90a", true],
        ["sm_90a", false],
        ["gfx942", false],
        ["gfx942", true],
        ["gfx942", null],
    ]);
    assert_eq!(json!(verdicts), expected);

    let chosen = json_of(&machine.run("spills normalize.cu --set BLOCK=2048 --json"));
    assert_eq!((chosen["variants"].as_array().unwrap().len(), &chosen["spilling"]), (4, &json!(0)));
}

#[test]
fn what_cannot_be_judged_is_no_pass() {
    let machine = Machine::new();
    machine.write("broken.cu", NORMALIZE.replace("sum(values)", "total"));
    let output = machine.run("spills broken.cu --set BLOCK=1024 --target sm_90a");
    assert_eq!(output.status.code(), Some(1));
    assert!(text(&output.stdout).contains("1 variants: 0 spill, 1 failed"), "{output:?}");
    machine.assert_fails("spills missing.cu", 2, "missing.cu");
    machine.assert_fails("spills used.toml --set N=1", 2, "applies to templates");
}
