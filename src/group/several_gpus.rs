//! Tests on the stand-in CUDA driver of tests/data/cuda_stand_in.cpp.

use std::{
    env,
    ffi::{CString, c_char, c_int},
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Barrier, LazyLock, Mutex},
    thread,
    time::Duration,
};

use fastrand::Rng;

use super::{Deadlines, Group};
use crate::{
    DType, Device, Result, Stream, Tensor,
    check::ranks::{OnEachGpu, crossed_links, on_devices, on_ranks},
    collective::{Algorithm, Collectives, Options},
    device::nccl::{AllToAll, Nccl},
    runtime::Step,
    testing::assert_refused,
};

static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let folder = env::current_exe().unwrap().with_file_name("cuda-stand-in");
    std::fs::create_dir_all(&folder).unwrap();
    let mut command = Command::new(env!("WARPSMITH_TEST_CXX"));
    command.args(["-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-isystem"]);
    command.args([".toolchain/cuda", "tests/data/cuda_stand_in.cpp", "-o"].map(Path::new));
    let done = command.arg(folder.join("libcuda.so")).current_dir(root).output().unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    folder.join("libcuda.so")
});

/// A process has one driver, so the test runs again in a child, where `body` is called.
fn on_stand_in(islands: &str, has_nccl: bool, body: impl FnOnce()) {
    if env::var_os("STAND_IN_ISLANDS").is_some() {
        return body();
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap()]).env("STAND_IN_ISLANDS", islands);
    child.env("WARPSMITH_NCCL", if has_nccl { &DRIVER } else { Path::new("/nowhere") });
    let done = child.env("LD_LIBRARY_PATH", DRIVER.parent().unwrap()).output().unwrap();
    let report = String::from_utf8_lossy(&done.stdout);
    assert!(done.status.success() && report.contains(" 1 passed"), "{}: {report}", done.status);
}

/// How often the stand-in has seen that.
fn count(event: &str) -> c_int {
    let event = CString::new(event).unwrap();
    // SAFETY: the stand-in is loaded, and has this function.
    unsafe {
        let count = cudarc::driver::sys::culib().get("stand_in_count");
        let count: unsafe extern "C" fn(*const c_char) -> c_int = *count.unwrap();
        count(event.as_ptr())
    }
}

fn gpus() -> [Device; 4] {
    [0, 1, 2, 3].map(|ordinal| Device::cuda(ordinal).unwrap())
}

/// Forms a group as processes do, with a rank on each GPU and a letter for each one's machine.
/// Each gives its number of nodes and of all-gathers, once it has made a symmetric tensor.
fn as_processes(machines: &str) -> Vec<Result<(usize, usize)>> {
    let (barrier, said) = (Barrier::new(4), Mutex::new(vec![Vec::new(); 4]));
    let rank = |rank: usize, device: Device| {
        let mut gathers = 0;
        let all_gather = |own: &[u8]| {
            gathers += 1;
            barrier.wait();
            said.lock().unwrap()[rank] = own.into();
            barrier.wait();
            Ok(said.lock().unwrap().clone())
        };
        let machine = machines[rank..=rank].into();
        let group = Group::on_node(machine, &device, Deadlines::default(), all_gather)?;
        group.zeros(&Stream::new(&device)?, DType::Fp32, &[8])?;
        Ok((group.nodes(), gathers))
    };
    thread::scope(|scope| {
        let start = |(index, device)| scope.spawn(move || rank(index, device));
        let threads = Vec::from_iter(gpus().into_iter().enumerate().map(start));
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

fn assert_formed(machines: &str, nodes: usize, gathers: usize) {
    as_processes(machines).into_iter().for_each(|it| assert_eq!(it.unwrap(), (nodes, gathers)));
}

#[test]
fn gpus_with_peer_access_are_one_node_whose_memory_suits_gpudirect() {
    on_stand_in("aaaa", false, || {
        assert_formed("mmmm", 1, 1);
        assert!(count("with GPUDirect") > 0 && count("without GPUDirect") == 0);
    });
}

#[test]
fn gpus_without_peer_access_become_nodes_and_nccl_closes_on_their_own() {
    on_stand_in("aabb", true, || {
        assert_formed("mmmm", 2, 2);
        assert_eq!([count("closed on its GPU"), count("closed on another GPU")], [4, 0]);
    });
}

#[test]
fn a_transfer_that_never_ends_is_not_aborted_within_a_call() {
    on_stand_in("aaaa", true, || {
        let (device, mut joined) = (Device::cuda(1).unwrap(), None);
        let (nccl, stream) =
            (Nccl::open_for(device.facts().id).unwrap(), Stream::new(&device).unwrap());
        let mut join =
            || joined = nccl.join(&nccl.new_id().unwrap(), 0, 2, Duration::from_secs(9)).ok();
        device.backend().as_current(&mut join).unwrap();
        let (communicator, boxes) =
            (Arc::new(joined.unwrap()), Tensor::zeros(&stream, DType::Uint8, &[3]).unwrap());
        let from = boxes.view().address;
        let transfer = [Step::AllToAll(
            communicator.clone(),
            AllToAll { bytes: 1, from, to: from + 1, pitches: [0, 1] },
        )];
        thread::scope(|scope| {
            // SAFETY: the messages lie in the tensor.
            scope.spawn(|| unsafe { stream.submit(&transfer) });
            while count("calls begun") == 0 {
                thread::yield_now();
            }
            communicator.give_up("the other member is missing".into());
            communicator.close();
        });
        assert_eq!([count("calls ended"), count("closed during a call")], [1, 0]);
    });
}

#[test]
fn a_gap_on_one_machine_parts_the_others_too() {
    on_stand_in("aabc", true, || assert_formed("mmnn", 4, 2));
}

#[test]
fn what_cannot_go_through_nccl_says_why() {
    on_stand_in("aabb", false, || {
        for outcome in as_processes("mmmm") {
            let why = "no peer access to rank 2's GPU (cuMemSetAccess failed";
            assert_refused(outcome.clone(), "rank 0 has ", why);
            assert_refused(outcome, "rank 0 has ", "need NCCL");
        }
        let threads = Group::of_threads(&gpus(), Deadlines::default());
        assert_refused(threads, "rank 2 has no peer access to rank 0's GPU", "all-gather");
        Group::of_threads(&gpus()[2..], Deadlines::default()).unwrap();
    });
}

#[test]
fn only_a_tensor_that_is_asked_to_takes_a_multicast_slot() {
    on_stand_in("aaaa", false, || {
        let addresses = on_devices(&gpus(), Deadlines::default(), |group, stream| {
            let everywhere = || -> Result<bool> {
                let tensor = group.zeros(stream, DType::Fp32, &[8])?;
                Ok(group.locate(&tensor.view()).unwrap().raw.everywhere != 0)
            };
            let before = everywhere()?;
            group.bind_later_tensors();
            Ok([before, everywhere()?])
        });
        assert_eq!(addresses.unwrap(), [[false, true]; 4]);
        assert_eq!(count("multicast objects"), 1);
    });
}

#[test]
fn only_the_algorithm_that_reads_tensors_through_the_switch_asks_for_that() {
    let device = Device::emulator("sm_90a").unwrap();
    for (algorithm, asks) in [(Algorithm::NvlsPacket, false), (Algorithm::NvlsZeroCopy, true)] {
        let bound = on_ranks(&device, 2, Deadlines::default(), |group, stream| {
            let options = Options::new(&[DType::Fp32]).scratch_bytes(1 << 20);
            Collectives::new(group, stream, &options.algorithm(algorithm))?;
            let tensor = group.zeros(stream, DType::Fp32, &[8])?;
            Ok(group.locate(&tensor.view()).unwrap().raw.everywhere != 0)
        });
        assert_eq!(bound.unwrap(), [asks; 2]);
    }
}

#[test]
fn checks_spread_their_ranks_over_the_gpus_that_can_be_a_group() {
    on_stand_in("abaa", false, || {
        let own = |group: &Group, _: &Stream| Ok(group.device().facts().id.to_string());
        let places = on_ranks(&gpus()[2], 4, Deadlines::default(), own).unwrap();
        assert_eq!(places, ["cuda:2", "cuda:0", "cuda:3", "cuda:2"]);
        let links = [["cuda:0", "cuda:2"], ["cuda:0", "cuda:3"], ["cuda:2", "cuda:3"]];
        assert_eq!(crossed_links(), links);

        let draw = |stream: &Stream, rng: &mut Rng| Ok((stream.device().facts().id, rng.u64(..)));
        let streams = gpus().map(|gpu| Stream::new(&gpu).unwrap());
        let copies = OnEachGpu::new(&streams[2], &mut Rng::with_seed(7), draw).unwrap();
        let expected = (streams[3].device().facts().id, Rng::with_seed(7).u64(..));
        assert_eq!(*copies.on(&streams[3]), expected);
    });
}
