import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import warpsmith

SMALL = {"scratch_bytes": 2 << 20}
PROGRAM = str(Path(__file__).with_name("ranks.py"))


def test_sums_and_gathers_of_any_shape_match_torch(torch, on_ranks):
    terms = torch.randn(3, 6, 2, 3, 5, 7).bfloat16()
    expected = sum(terms.float()).bfloat16()

    def rank(group):
        collectives = warpsmith.Collectives(group, torch.bfloat16, **SMALL)
        x = terms[group.rank]
        symmetric = group.zeros(x.shape, dtype=x.dtype)
        return [
            collectives.all_reduce(x, out=symmetric),
            collectives.reduce_scatter(x),
            collectives.all_gather(x),
            collectives.all_gather(flags[group.rank]),
        ]

    flags = [torch.tensor(rank == 1) for rank in range(3)]
    for index, (summed, part, gathered, bools) in enumerate(on_ranks(3, rank)):
        assert torch.equal(summed, expected)
        assert torch.equal(part, expected[2 * index : 2 * index + 2])
        assert torch.equal(gathered, terms.flatten(0, 1))
        assert bools.tolist() == [False, True, False]


def test_the_norm_matches_torch_in_each_form(torch, on_ranks):
    terms, before = torch.randn(2, 5, 384).bfloat16(), torch.randn(5, 384).bfloat16()
    weight, given = torch.randn(384).bfloat16(), torch.full([1], 0.05)
    added = terms[0] + terms[1] + before
    expected = torch.rms_norm(added.float(), [384], weight.float() + 1, 1e-5)

    def forms(rank):
        scales = [None, given, torch.empty(5, 1), torch.empty(3, 5).T]
        outs = [it if it is None else (terms[0].to(torch.float8_e4m3fn), it) for it in scales]
        return [(terms[rank].clone(), before.clone(), out) for out in outs]

    def rank(group):
        collectives = warpsmith.Collectives(group, torch.bfloat16, norm=True, **SMALL)
        return [
            (
                residual,
                collectives.all_reduce_norm(x, residual, weight, 1e-5, weight_offset=1, out=out),
            )
            for x, residual, out in calls[group.rank]
        ]

    calls = [forms(0), forms(1)]
    for residual, out in sum(on_ranks(2, rank), []):
        assert torch.equal(residual, added)
        if isinstance(out, tuple):
            got = out[0].float() * out[1].repeat_interleave(384 // out[1].shape[-1], -1)
            torch.testing.assert_close(got, expected, rtol=2**-4, atol=1e-4)
        else:
            torch.testing.assert_close(out.float(), expected, rtol=2**-8, atol=0)


def test_the_norm_refuses_bad_arguments_by_name(torch):
    (group,) = warpsmith.Group.of_threads([torch.empty(0).device])
    plain, able = (
        warpsmith.Collectives(group, "bfloat16", norm=it, **SMALL) for it in (False, True)
    )
    x, residual = torch.ones(2, 3, 64).bfloat16()
    weight, codes, wide = x[0].clone(), x.to(torch.float8_e4m3fn), x.repeat(1, 257)
    for owner, arguments, out, start in [
        (plain, (x, residual, weight, 0), None, "collectives: were made without"),
        (able, (x.half(), residual, weight, 0), None, "input: is fp16"),
        (able, (wide, wide.clone(), wide[0], 0), None, "input: must have a multiple of 8 columns"),
        (able, (x, x, weight, 0), None, "residual: must not overlap input"),
        (able, (x, residual[:2], weight, 0), None, "residual: must have the shape"),
        (able, (x, residual, weight.float(), 0), None, "weight: must be bf16"),
        (able, (x, residual, weight, -1), None, "eps: must be"),
        (able, (x, residual, weight, 0), codes, "out: is e4m3fn and needs scales"),
        (able, (x, residual, weight, 0), (codes, torch.ones(2, 1)), "scales of out: must have"),
    ]:
        with pytest.raises(ValueError, match=f"^{start}"):
            owner.all_reduce_norm(*arguments, out=out)
    assert (residual == 1).all()


def test_fp8_matches_torch_and_b15_travels_as_bytes(torch, on_ranks):
    terms = torch.randn(2, 999).to(torch.float8_e4m3fn)
    halves = [torch.full((4,), 0x70, dtype=torch.uint8) for _ in range(2)]

    def rank(group):
        collectives = warpsmith.Collectives(group, [terms.dtype, "e4m3b15"], **SMALL)
        own = terms[group.rank]
        return (
            collectives.all_reduce(own, out=torch.empty_like(own)),
            collectives.all_reduce(halves[group.rank], dtype="e4m3b15"),
        )

    for summed, one in on_ranks(2, rank):
        assert torch.equal(summed.float(), terms.float().sum(0).to(terms.dtype).float())
        assert one.tolist() == [0x78] * 4


def test_bad_arguments_are_refused_by_name(torch):
    (group,) = warpsmith.Group.of_threads([torch.empty(0).device])
    collectives = warpsmith.Collectives(group, torch.bfloat16, **SMALL)
    x = torch.ones(4, 4, dtype=torch.bfloat16)
    for call, start in [
        (lambda: collectives.all_reduce(x.T), "input: must be contiguous"),
        (lambda: collectives.all_reduce(x.float()), "input: is fp32"),
        (lambda: collectives.all_reduce(x, dtype="e4m3b15"), "input: must be uint8"),
        (lambda: collectives.all_gather(x, out=x[:2]), "out: must have 16 elements"),
        (lambda: collectives.all_gather(x, out=x.half()), "out: must be torch.bfloat16"),
        (lambda: collectives.reduce_scatter([1]), "input: must be a torch tensor"),
        (lambda: warpsmith.Collectives(group, algorithm="ring"), "algorithm: must be"),
        (lambda: warpsmith.Collectives(group, scratch_bytes=1), "scratch_bytes: must be"),
        (lambda: warpsmith.Group.of_threads([x.device], deadline=-1), "deadline: must be"),
        (lambda: warpsmith.Group("world", device=x.device), "ranks: must be"),
        (lambda: group.zeros([-1], dtype=x.dtype), "shape: must be"),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"^{start}"):
            call()


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
@pytest.mark.slow
def test_a_launchers_processes_form_groups_with_expandable_segments(torch, launcher):
    ranks = 8 if torch.cuda.is_available() else 3
    if launcher == "mpirun":
        pytest.importorskip("mpi4py")
        if not shutil.which("mpirun"):
            pytest.skip("needs mpirun")
        start = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]
        # This runner ends all ranks if one raises. They would otherwise wait for it.
        start += [sys.executable, "-m", "mpi4py"]
    else:
        start = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        start += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    done = subprocess.run(
        [*start, PROGRAM, launcher], env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    expected = (0, ranks) if launcher == "mpirun" else (ranks - 1, ranks - 1)
    assert (done.stdout.count(f"rank {ranks - 1} is gone"), done.stdout.count("done")) == expected


def test_a_graph_sums_fresh_data(torch, gpu):
    (group,) = warpsmith.Group.of_threads(["cuda"])
    collectives = warpsmith.Collectives(group, torch.bfloat16, **SMALL)
    x, out = torch.zeros(2, 1 << 21, dtype=torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        collectives.all_reduce(x, out=out)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(out, x)
