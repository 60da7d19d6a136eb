//! Races, kills and file systems that fail. tests/data/file_faults.cpp makes the faults.

use std::{
    collections::HashSet,
    fs,
    os::unix::{fs::PermissionsExt, process::ExitStatusExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use rustix::io::Errno;

use crate::support::{Machine, PACK, Running, json_of, text, wait_until};

const BINARY: &str = "compile pack --emit binary";

static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let name = format!("file_faults_{}.so", std::process::id());
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/file_faults.cpp");
    let built = Command::new(env!("WARPSMITH_TEST_CXX"))
        .args(["-shared", "-fPIC", source, "-o"])
        .arg(&library)
        .status();
    assert!(built.unwrap().success());
    library
});

fn faulty(machine: &Machine, line: &str, fault: impl ToString) -> Command {
    let mut command = machine.command(line);
    command.env("LD_PRELOAD", &*LIBRARY).env("FAULT_ROOT", machine.path("cache"));
    command.env("FAULT", fault.to_string());
    command
}

#[test]
fn the_caller_gets_its_kernel_whichever_file_call_fails() {
    let machine = Machine::new();
    let expected = machine.run(BINARY).stdout;
    let mut calls = HashSet::new();
    for errno in [Errno::NOENT, Errno::STALE, Errno::BUSY, Errno::NOSPC] {
        for is_warm in [true, false] {
            for at in 1.. {
                if is_warm {
                    machine.json(PACK);
                } else {
                    let _ = fs::remove_dir_all(machine.path("cache"));
                }
                let mut command = faulty(&machine, BINARY, errno.raw_os_error());
                let output = command.env("FAULT_AT", at.to_string()).output().unwrap();
                let errors = text(&output.stderr);
                assert!(output.status.success() && output.stdout == expected, "{at}: {errors}");
                assert_eq!(machine.json("cache verify")["damaged"], 0);
                let Some(call) = errors.lines().find_map(|it| it.strip_prefix("fault in ")) else {
                    break;
                };
                calls.insert(call.to_owned());
            }
        }
    }
    for call in ["open", "read", "write", "mkdir", "rename", "unlink", "flock", "opendir"] {
        assert!(calls.contains(call), "{call} never failed");
    }
}

#[test]
fn thirty_two_processes_on_one_cold_key_compile_it_once() {
    let machine = Machine::new();
    for round in 1..=50 {
        let line = format!("compile sort --set EXPERTS={round} TOP_K=1 --emit binary --json");
        let program = machine.command(&line);
        // Each waits for its input to close, so that all start together.
        let gated = |_| {
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", "read _; exec \"$@\"", "sh"]).arg(program.get_program());
            shell.args(program.get_args()).env_clear();
            shell.env("WARPSMITH_CACHE_DIR", machine.path("cache"));
            Running::start(
                shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()),
            )
        };
        let mut ranks: Vec<_> = (0..32).map(gated).collect();
        ranks.iter_mut().for_each(|rank| drop(rank.0.stdin.take()));
        let results: Vec<_> = ranks.into_iter().map(|rank| json_of(&rank.finish())).collect();
        assert_eq!(results.iter().filter(|result| result["cached"] == false).count(), 1);
        assert!(results.iter().all(|result| result["binary"] == results[0]["binary"]));
    }
    assert_eq!(fs::read_dir(machine.path("cache/v1/work")).unwrap().count(), 0);
}

/// It has compiled, and is stopped before it can publish.
fn stopped_holder(machine: &Machine) -> Running {
    let holder = Running::start(faulty(machine, PACK, "stop").env("FAULT_CALL", "rename"));
    wait_until(|| holder.is_stopped());
    holder
}

#[test]
fn a_waiter_takes_over_from_a_killed_holder_without_waiting_out_its_limit() {
    let machine = Machine::new();
    let holder = stopped_holder(&machine);
    let waiter = Running::start(&mut machine.command("compile pack --json"));
    drop(holder);
    let output = waiter.finish();
    assert_eq!((&json_of(&output)["cached"], &*text(&output.stderr)), (&false.into(), ""));
}

#[test]
fn a_waiter_compiles_for_itself_when_the_holder_is_stopped() {
    let machine = Machine::new();
    let _holder = stopped_holder(&machine);
    let output = machine.run("compile pack --json");
    assert_eq!(json_of(&output)["cached"], false);
    assert!(text(&output.stderr).contains("compiling without it"));
    // The holder lives, so its files are not orphans.
    assert_eq!(machine.json("cache gc")["orphans"], 0);
}

#[test]
fn a_file_system_without_locks_still_caches() {
    let machine = Machine::new();
    let mut command = faulty(&machine, "compile pack --json", Errno::NOLCK.raw_os_error());
    command.env("FAULT_CALL", "flock");
    let [first, second] = [(); 2].map(|()| command.output().unwrap());
    assert!(text(&first.stderr).contains("fault in flock"));
    assert_eq!([first, second].map(|output| json_of(&output)["cached"].clone()), [false, true]);
}

#[test]
fn two_hundred_writers_killed_at_random_points_leave_nothing_bad() {
    let (maker, machine) = (Machine::new(), Machine::new().with("WARPSMITH_ON_MISS", "error"));
    machine.write("in", fs::read(maker.bundle()).unwrap());
    let line = "compile sort --set EXPERTS=16 TOP_K=2 --emit binary";
    let expected = maker.run(line).stdout;
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut kills, mut hits, mut orphans) = (0, 0, 0);
    while kills < 200 {
        if rng.bool() {
            orphans += machine.json("cache gc --max-bytes 0")["orphans"].as_u64().unwrap();
        }
        let mut writer = faulty(&machine, "cache import in", "kill");
        writer.env("FAULT_CALL", "change").env("FAULT_AT", rng.u32(1..40).to_string());
        kills += usize::from(writer.output().unwrap().status.signal() == Some(9));

        assert_eq!(machine.json("cache verify")["damaged"], 0);
        let served = machine.run(line);
        assert!(served.stdout == expected || text(&served.stderr).contains("is not cached"));
        hits += usize::from(served.status.success());
    }
    assert!(orphans > 0 && hits > 0, "{orphans} orphans, {hits} hits");
}

#[test]
fn a_read_only_cache_hits_without_a_write_and_misses_with_one_warning() {
    let machine = Machine::new();
    machine.json(PACK);
    for file in machine.cached_files() {
        fs::set_permissions(file, fs::Permissions::from_mode(0o444)).unwrap();
    }
    let run = |line| {
        let mut command = faulty(&machine, line, Errno::ROFS.raw_os_error());
        command.env("FAULT_CALL", "change").output().unwrap()
    };
    let hit = run("compile pack --json");
    assert_eq!((&json_of(&hit)["cached"], &*text(&hit.stderr)), (&true.into(), ""));
    let miss = run("compile pack --set DTYPE=fp16 OUT=fp16 --json");
    assert_eq!(json_of(&miss)["cached"], false);
    assert_eq!(text(&miss.stderr).matches("WARN").count(), 1);

    let homeless = machine.command(PACK).env_remove("WARPSMITH_CACHE_DIR").output().unwrap();
    assert!(homeless.status.success() && text(&homeless.stderr).contains("HOME is not set"));
}
