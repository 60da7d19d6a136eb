use std::{
    io::Write,
    os::unix::net::UnixStream,
    sync::{Barrier, Mutex},
    thread,
    time::Duration,
};

use proptest::prelude::*;

use super::{Deadlines, Group, Topology, forming::Hello, status::ABORTED};
use crate::{
    DType, Device, Error, Result, Stream, Tensor,
    check::{Failure, ranks::on_nodes},
    collective,
    testing::{assert_refused, seeded},
};

fn device() -> Device {
    Device::emulator("sm_90a").unwrap()
}

/// Ranks that meet over sockets, as processes do. `meddle` sees each rank's gathered bytes.
fn joined<T: Send>(
    ranks: usize,
    deadlines: Deadlines,
    meddle: impl Fn(usize, &mut Vec<Vec<u8>>) -> Result<()> + Sync,
    body: impl Fn(Group) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let (barrier, all) = (Barrier::new(ranks), Mutex::new(vec![Vec::new(); ranks]));
    let rank = |rank: usize| {
        let all_gather = |own: &[u8]| {
            all.lock().unwrap()[rank] = own.into();
            barrier.wait();
            let mut gathered = all.lock().unwrap().clone();
            meddle(rank, &mut gathered).map(|()| gathered)
        };
        body(Group::new(&device(), deadlines, all_gather)?)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks).map(|it| scope.spawn(move || rank(it))).collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

fn plainly<T: Send>(ranks: usize, body: impl Fn(Group) -> Result<T> + Sync) -> Vec<Result<T>> {
    joined(ranks, Deadlines::default(), |_, _| Ok(()), body)
}

#[track_caller]
fn assert_blames<T: std::fmt::Debug>(result: &Result<T>, culprit: usize, part: &str) {
    let is_right = matches!(result, Err(Error::Rank { rank, message }) if *rank == culprit && message.contains(part));
    assert!(is_right, "{result:?}");
}

#[test]
fn every_rank_sees_the_others_copies() {
    for ranks in [1, 5, 16] {
        let seen = plainly(ranks, |group| {
            let stream = Stream::new(group.device())?;
            let tensor = group.zeros(&stream, DType::Uint8, &[2, 5000])?;
            group.together(
                "writing",
                tensor.write_bytes(&stream, &[group.rank() as u8 + 1; 10_000]),
            )?;
            let located = group.locate(&tensor.view().select(1)?).unwrap();
            assert_eq!(located.name, [1, 5000]);
            // SAFETY: the emulator's memory is the host's, and the tensor is alive.
            Ok(located.raw.copies.map(|at| if at == 0 { 0 } else { unsafe { *(at as *const u8) } }))
        });
        let expected: [u8; 16] =
            std::array::from_fn(|it| if it < ranks { it as u8 + 1 } else { 0 });
        assert!(seen.into_iter().all(|it| it.unwrap() == expected));
    }
}

#[test]
fn a_freed_tensor_is_forgotten() {
    let group = Group::of_threads(&[device()], Deadlines::default()).unwrap().remove(0);
    let tensor = group.zeros(&Stream::new(&device()).unwrap(), DType::Uint8, &[64]).unwrap();
    // SAFETY: the view is given to no kernel.
    let view =
        unsafe { device().view(tensor.view().address(), DType::Uint8, &[64], &[1]) }.unwrap();
    assert!(group.locate(&view).is_some());
    drop(tensor);
    assert!(group.locate(&view).is_none());
}

#[test]
fn ranks_that_differ_are_refused_together_and_can_try_again() {
    for outcome in plainly(3, |group| {
        let stream = Stream::new(group.device())?;
        let is_odd = group.rank() == 2;
        let refused = group.zeros(&stream, DType::Bf16, &[4 + usize::from(is_odd)]);
        assert_blames(&refused, 2, "its shape: [5], not [4]");
        let refused = group.zeros(&stream, DType::Bf16, &[1; 4][usize::from(!is_odd)..]);
        assert!(refused.unwrap_err().to_string().contains("may have 3 dimensions"));
        group.zeros(&stream, DType::Bf16, &[4]).map(drop)
    }) {
        outcome.unwrap();
    }
}

#[test]
fn another_version_or_a_lone_node_is_refused_on_every_rank() {
    for (key, part) in
        [("version", "its version"), ("node", "consecutive"), ("address", "understood")]
    {
        let meddle = |rank, all: &mut Vec<Vec<u8>>| {
            let mut hello: serde_json::Value = serde_json::from_slice(&all[1]).unwrap();
            hello[key] = "other".into();
            all[1] = hello.to_string().into();
            if rank == 1 { Err(Error::Unavailable(String::new())) } else { Ok(()) }
        };
        let outcomes = joined(3, Deadlines::default(), meddle, Ok);
        let culprit = if key == "node" { 2 } else { 1 };
        [0, 2].into_iter().for_each(|rank| assert_blames(&outcomes[rank], culprit, part));
    }
    let mixed = [device(), Device::emulator("gfx942").unwrap()];
    assert_blames(&Group::of_threads(&mixed, Deadlines::default()), 1, "its GPU: gfx942");
    assert_refused(
        Group::of_threads(&vec![device(); 17], Deadlines::default()),
        "ranks",
        "1 to 16",
    );
}

#[test]
fn a_rank_that_leaves_or_never_comes_is_named() {
    let step =
        |group: Group| if group.rank() == 1 { Ok(()) } else { group.together("a step", Ok(())) };
    let outcomes = plainly(3, step);
    [0, 2].into_iter().for_each(|rank| assert_blames(&outcomes[rank], 1, "has left"));

    let brief = Deadlines::default().set_up(Duration::from_millis(200));
    let leave =
        |rank, _: &mut _| if rank == 1 { Err(Error::Unavailable(String::new())) } else { Ok(()) };
    assert_blames(&joined(2, brief, leave, Ok)[0], 1, "did not join");
    let groups = Group::of_threads(&[device(), device()], brief).unwrap();
    assert_blames(&groups[0].together("a step", Ok(())), 1, "did not come");
}

#[test]
fn a_caller_without_the_secret_is_not_let_in() {
    let strangers = Mutex::new(Vec::new());
    let meddle = |rank, all: &mut Vec<Vec<u8>>| {
        let address = serde_json::from_slice::<Hello>(&all[0]).unwrap().address.socket()?;
        for greeting in [&[1u8; 33][..], &[]].into_iter().filter(|_| rank == 1) {
            let mut stranger = UnixStream::connect_addr(&address).unwrap();
            stranger.write_all(greeting).unwrap();
            strangers.lock().unwrap().push(stranger);
        }
        Ok(())
    };
    for ranks in
        joined(2, Deadlines::default(), meddle, |group| group.share("a step", Ok(group.rank())))
    {
        assert_eq!(ranks.unwrap(), [0, 1]);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn only_equal_nodes_of_consecutive_ranks_are_taken(
        sizes in prop::collection::vec(1..19usize, 1..40), is_equal: bool, revisits: bool,
    ) {
        let size = |node: usize| sizes[if is_equal { 0 } else { node }];
        let revisits = revisits && sizes.len() > 2;
        let name = |node: usize| if revisits && node == 2 { "0".into() } else { node.to_string() };
        let names = Vec::from_iter((0..sizes.len()).flat_map(|node| vec![name(node); size(node)]));
        let found = Topology::of_names(&Vec::from_iter(names.iter().map(String::as_str)));
        let is_even = (0..sizes.len()).all(|node| size(node) == size(0));
        let suits = is_even && !revisits && size(0) <= 16 && names.len() <= 256;
        prop_assert_eq!(found.ok(), suits.then_some(Topology { nodes: sizes.len(), node_size: size(0) }));
    }
}

const THREE_PAIRS: Topology = Topology { nodes: 3, node_size: 2 };

#[test]
fn nodes_share_long_values_and_failures_and_can_try_again() {
    let text = |rank: usize| rank.to_string().repeat(1500 * rank);
    let outcome = on_nodes(&device(), THREE_PAIRS, Deadlines::default(), |group, stream| {
        let all = group.share("a step", Ok(text(group.rank())))?;
        assert_eq!(all, Vec::from_iter((0..6).map(text)));
        let refused = group.zeros(stream, DType::Bf16, &[4 + usize::from(group.rank() == 5)]);
        assert_blames(&refused, 5, "its shape: [5], not [4]");
        let tensor = group.zeros(stream, DType::Bf16, &[4])?;
        let copies = group.locate(&tensor.view()).unwrap().raw.copies;
        assert_eq!((copies[group.rank() % 2], copies[2]), (tensor.view().address(), 0));
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_rank_that_leaves_set_up_is_named_on_every_node() {
    let brief = Deadlines::default().set_up(Duration::from_secs(2));
    let told = on_nodes(&device(), THREE_PAIRS, brief, |group, _| {
        Ok::<_, Failure>((group.rank() != 3).then(|| group.together("a step", Ok(()))))
    });
    for (rank, told) in told.unwrap().iter().enumerate().filter(|(rank, _)| *rank != 3) {
        assert_blames(
            told.as_ref().unwrap(),
            3,
            if rank % 2 == 0 { "has left" } else { "deadline" },
        );
    }
}

#[test]
fn an_abort_after_the_headers_have_come_also_fails_the_ranks_that_share_the_messages() {
    let options = collective::Options::new(&[]).scratch_bytes(1 << 20);
    let told = on_nodes(&device(), THREE_PAIRS, Deadlines::default(), |group, stream| {
        let collectives = collective::Collectives::new(group, stream, &options)?;
        let all = Tensor::zeros(stream, DType::Bf16, &[6, 8])?;
        group.0.status.set(ABORTED, u64::from(group.rank() == 3));
        collectives.all_gather(stream, all.view().select(group.rank())?, &all)?;
        Ok(group.check())
    });
    for (rank, told) in told.unwrap().iter().enumerate() {
        match rank {
            2 | 3 => assert_blames(told, 3, "has lost its link"),
            _ => assert!(told.is_ok(), "{told:?}"),
        }
    }
}
