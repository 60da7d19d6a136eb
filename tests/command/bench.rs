//! `bench mlp` on the emulator, whose times mean nothing but whose counts and files do.

use std::fs;

use crate::support::Machine;

const SMALL: &str = "bench mlp --device emulator:gfx950 --dim1 64 --dim2 96 --batch-sizes 3,2";

#[test]
fn a_sweep_writes_the_scripts_table_and_a_picture() {
    let machine = Machine::new();
    machine.json(&format!("{SMALL} --name dense --tp 2"));
    let table = "logs/dense/fp8x-fp8w-TP2-EP1.csv";
    let text = fs::read_to_string(machine.path(table)).unwrap();
    // 100 calls of 2 tokens, through 3 matrices of 64 by 24.
    let first = format!(
        "x,flops,bytes,time_ns\n2,{},{},",
        100 * 2 * 2 * 3 * 64 * 24,
        100 * (3 * 64 * 24 + 2 * 2 * (64 + 24))
    );
    assert!(text.starts_with(&first), "{text}");

    machine.json(&format!(
        "{SMALL} --quantized --experts 4 --top-k 2 --ep 2 --out here --overlay {table}"
    ));
    let picture = fs::read(machine.path("here/gpt-oss-x2/fp8x-mx4w-TP1-EP2.png")).unwrap();
    assert!(picture.starts_with(b"\x89PNG"));
}

#[test]
fn a_sweep_that_cannot_run_says_so_before_it_starts() {
    let machine = Machine::new();
    let huge = "bench mlp --device emulator:sm_90a --dim1 1048576 --dim2 1048576 --experts 1024";
    machine.assert_fails(huge, 2, "GB, which emulator:sm_90a");
    for (options, part) in [
        ("--ep 3", "must divide the 128 experts"),
        ("--tp 4", "multiple of 16 x --tp"),
        ("--x-dtype fp16 --w-dtype mx4", "bf16 for mx4"),
        ("--overlay @/Cargo.toml", "must be a table"),
    ] {
        machine.assert_fails(&format!("{SMALL} {options}"), 2, part);
    }
    assert!(!machine.path("logs").exists());
}
