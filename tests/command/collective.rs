//! `bench collective` on the emulator, as threads and as a launcher's processes.

use std::fs;

use serde_json::Value;

use crate::support::{Machine, Running, json_of, text, wait_until};

const SMALL: &str = "bench collective --device emulator:gfx942 --d-model 100 --batch-sizes 3,1 \
    --scratch-buffer-size 200000 --warmup 0 --graph-launches 1 --iterations 2";

fn choices(report: &Value) -> Vec<[Value; 3]> {
    let choice = |it: &Value| ["algorithm", "nblocks", "nthreads"].map(|key| it[key].clone());
    report["timings"].as_array().unwrap().iter().map(choice).collect()
}

#[test]
fn a_tuned_table_gives_the_same_choices_again() {
    let machine = Machine::new();
    let tuning = "--tune-warmup 0 --tune-graph-launches 1 --tune-iterations 1 --candidate-nblocks 1,2,500 --candidate-nthreads 64";
    let tuned =
        machine.json(&format!("{SMALL} --ranks 3 --autotune {tuning} --write-config tuned.json"));
    assert_eq!(tuned["scratch_bytes"], 196_608);
    let again = machine.json(&format!("{SMALL} --ranks 3 --config-path tuned.json"));
    assert_eq!(choices(&again), choices(&tuned));
    assert_eq!(again["timings"][1]["check"], "PASS");

    let table = fs::read_to_string(machine.path("tuned.json")).unwrap();
    machine.write("unknown.json", table.replace("default_allreduce_", "ring_"));
    let output = machine.run(&format!("{SMALL} --ranks 3 --config-path unknown.json"));
    let (errors, lines) = (text(&output.stderr), text(&output.stdout));
    assert!(
        output.status.success() && errors.contains("is not used; algorithm: must be"),
        "{errors}"
    );
    let heading: Vec<&str> = lines.lines().nth(1).unwrap().split('|').map(str::trim).collect();
    assert_eq!(
        heading.join(" "),
        "batch msg total algorithm nblocks nthreads time_us algBW_GB/s busBW_GB/s check max_diff mean_diff mismatch"
    );
}

#[test]
fn bad_flags_are_refused_by_name() {
    let machine = Machine::new();
    machine.write("cut.json", "{\"profiles\": [");
    for (flags, part) in [
        ("--ranks 17", "--ranks"),
        ("--dtype int64", "--dtype"),
        ("--accum-type int32", "native, float16 or float32"),
        ("--candidate-nblocks 0", "--candidate-nblocks"),
        ("--config-path cut.json", "cut.json: is not valid JSON"),
        ("--write-config nowhere/table.json", "a folder that exists"),
        ("--ranks 2 --algorithm nvls_packet", "multicast"),
    ] {
        machine.assert_fails(&format!("{SMALL} {flags}"), 2, part);
    }
}

#[test]
fn a_bundle_serves_eight_ranks_that_may_not_compile() {
    let machine = Machine::new();
    machine.write("ranks.toml", "format = 1\n[[collectives]]\nranks = 8\ndtype = \"fp16\"\n");
    assert_eq!(machine.json("prewarm ranks.toml --bundle ranks.bundle")["variants"], 6);
    // The emulator runs other code than a bundle's, so its kernels are recorded and compared.
    let used = Machine::new().with("WARPSMITH_RECORD", machine.path("used.toml"));
    used.json(&format!("{SMALL} --ranks 8").replace("gfx942", "sm_90a"));
    let serving = Machine::new()
        .with("WARPSMITH_BUNDLES", machine.path("ranks.bundle"))
        .with("WARPSMITH_ON_MISS", "error");
    assert_eq!(
        serving.json(&format!("prewarm {}", machine.path("used.toml").display()))["cached"],
        6
    );
}

fn launch(machine: &Machine, names: [&str; 4], flags: &str) -> Vec<Running> {
    let start = |rank: usize| {
        let mut command = machine.command(flags);
        let job = machine.path("job").display().to_string();
        Running::start(command.envs(names.into_iter().zip([&rank.to_string(), "3", "3", &job])))
    };
    (0..3).map(start).collect()
}

const TORCHRUN: [&str; 4] = ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"];

#[test]
fn a_launchers_processes_form_a_group_and_only_the_first_reports() {
    let mpirun = [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "PMIX_NAMESPACE",
    ];
    let machine = Machine::new();
    for (names, flags) in
        [(TORCHRUN, "--algorithm rsag_zero_copy"), (mpirun, "--collective allgather")]
    {
        let ranks = launch(&machine, names, &format!("{SMALL} --symmetric-memory --json {flags}"));
        let outputs: Vec<_> = ranks.into_iter().map(Running::finish).collect();
        let report = json_of(&outputs[0]);
        assert_eq!((&report["ranks"], &report["timings"][1]["mismatches"]), (&3.into(), &0.into()));
        assert!(outputs[1..].iter().all(|it| it.status.success() && it.stdout.is_empty()));
    }
}

#[test]
fn a_killed_process_is_named_by_the_others() {
    let machine = Machine::new();
    let endless = SMALL.replace("--warmup 0", "--warmup 100000 --deadline 3");
    let mut ranks = launch(&machine, TORCHRUN, &endless);
    let maps = format!("/proc/{}/maps", ranks[1].0.id());
    wait_until(|| fs::read_to_string(&maps).unwrap().matches("memfd:warpsmith").count() == 3);
    // The replays start soon after the scratch is mapped. Dying before them must be named too.
    std::thread::sleep(std::time::Duration::from_secs(1));
    drop(ranks.remove(1));
    for output in ranks.into_iter().map(Running::finish) {
        assert!(
            output.status.code() == Some(1) && text(&output.stderr).contains("error: rank 1 "),
            "{output:?}"
        );
    }
}

#[test]
fn writing_a_table_keeps_what_it_held_and_names_what_is_not_read() {
    let machine = Machine::new();
    let entry = r#"{"message_size": 64, "algorithm": "packet", "nBlocks": 2, "blocks": 3}"#;
    machine.write(
        "tuned.json",
        format!(
            r#"{{"profiles": [{{"sku": "A100", "collectives": {{"All_Reduce": [{entry}]}}}}]}}"#
        ),
    );
    let output = machine.run(&format!("{SMALL} --ranks 2 --write-config tuned.json"));
    let warnings = text(&output.stderr);
    assert!(
        output.status.success()
            && warnings.contains("ignoring profiles[1].collectives.allreduce[1].blocks"),
        "{output:?}"
    );
    let table: Value =
        serde_json::from_slice(&fs::read(machine.path("tuned.json")).unwrap()).unwrap();
    assert_eq!(table["profiles"][0]["collectives"]["allreduce"][0]["nblocks"], 2);
}
