"""A program written for DeepGEMM, which compares its results with PyTorch's."""

import deep_gemm
import torch
import warpsmith
from deep_ep.utils.envs import init_dist

RANKS, EXPERTS, TOP_K, HIDDEN, INNER = 2, 4, 3, 256, 128


def quantized(block_rows, *shape):
    """FP8 with scales, and its real values."""
    *lead, rows, columns = shape
    values = (30 * torch.randn(shape, dtype=torch.float32)).to(torch.float8_e4m3fn)
    scales = (1 + torch.rand(*lead, rows // block_rows, columns // 128, dtype=torch.float32)) / 45
    scales /= 1 if block_rows == 1 else columns**0.5
    spread = scales.repeat_interleave(block_rows, -2).repeat_interleave(128, -1)
    return (values, scales), values.float() * spread


def assert_near(got, expected, share=0.01):
    assert ((got - expected).norm(dim=-1) <= share * expected.norm(dim=-1)).all()


def products():
    (a, real_a), (b, real_b) = quantized(1, 2, 130, HIDDEN), quantized(128, 2, 128, HIDDEN)
    a = a[0], deep_gemm.get_mn_major_tma_aligned_tensor(a[1])
    assert a[1].stride() == (264, 1, 132)
    expected, d = real_a @ real_b.mT, torch.full((2, 130, 128), torch.nan)
    deep_gemm.set_num_sms(3)
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(a, b, d, torch.tensor([130, 7]).int(), 64)
    assert_near(d[0], expected[0])
    assert_near(d[1, :7], expected[1, :7])

    first_a, first_b = ([it[0] for it in pair] for pair in (a, b))
    deep_gemm.fp8_gemm_nt(first_a, first_b, d[0], c=d[0])
    assert_near(d[0], 2 * expected[0])
    layout = torch.tensor([1] * 100 + [-1] * 28 + [0] * 2).int()
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(
        real_a[0].bfloat16(), real_b.bfloat16(), d[1], layout
    )
    assert_near(d[1, :100], real_a[0, :100] @ real_b[1].T)
    assert_near(d[1, 128:], expected[0, 128:])
    assert (d[1, 100:128] == 0).all()


def layouts():
    a, b = torch.randn(200, HIDDEN), torch.randn(3, 128, HIDDEN)
    expected = a.float() @ b.float().mT
    d = torch.full((200, 128), torch.nan)
    deep_gemm.set_mk_alignment_for_contiguous_layout(64)
    ends = torch.tensor([5, 64, 130]).int()
    deep_gemm.m_grouped_bf16_gemm_nn_contiguous(a, b.mT.contiguous(), d, ends, use_psum_layout=True)
    assert_near(d[:5], expected[0, :5])
    assert_near(d[64:130], expected[2, 64:130])
    assert (d[5:64] == 0).all() and (d[130:192] == 0).all() and d[192:].isnan().all()
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)

    by_token = deep_gemm.per_token_cast_to_fp8(a, use_ue8m0=True)
    by_block = deep_gemm.per_block_cast_to_fp8(b[0], use_ue8m0=False)
    assert (by_token[1].log2() % 1 == 0).all() and 224 <= by_token[0].float().abs().max() <= 448
    turned = [[it.T.contiguous() for it in pair] for pair in (by_token, by_block)]
    deep_gemm.fp8_gemm_tn(*map(tuple, turned), d, alpha=0.5)
    assert deep_gemm.testing.calc_diff(d, expected[0] / 2) < 0.001

    values, scales = deep_gemm.per_token_cast_to_fp8(b[1], use_ue8m0=True)
    words = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
    assert torch.equal(deep_gemm.unpack_ue8m0_from_int(words)[:, :2], scales)
    deep_gemm.fp8_gemm_nt(by_token, (values, words), d, recipe=(1, 1, 128))
    assert deep_gemm.testing.calc_diff(d, expected[1]) < 0.001

    deep_gemm.set_compile_mode(1)
    deep_gemm.bf16_gemm_nt(a, b[2], d)
    deep_gemm.set_compile_mode(0)
    assert deep_gemm.testing.calc_diff(d, expected[1]) < 0.001
    before = warpsmith.stats()
    deep_gemm.bf16_gemm_nt(a[:3], b[2], d[:3])
    assert_near(d[:3], expected[2, :3])
    assert warpsmith.stats() == before


def requantizing():
    values = torch.randn(128, 256).to(torch.float8_e4m3fn)
    exponents = torch.randint(126, 128, (128, 8), dtype=torch.uint8)
    real = values.float() * torch.exp2(exponents - 127.0).repeat_interleave(32, 1)
    stored_rows = torch.arange(128).view(4, 32).T.flatten()
    stored = values, exponents.view(torch.int32)[stored_rows]
    values, words = deep_gemm.requantize_fp8_weights_for_sm90_mega_moe(stored, True)
    scales = deep_gemm.unpack_ue8m0_from_int(words)[stored_rows.argsort()]
    assert torch.equal(scales[:, ::4], scales[:, 3::4])
    got = values.float() * scales.repeat_interleave(32, 1)
    torch.testing.assert_close(got, real.float(), rtol=0, atol=2**-9)


def layer(rank, group):
    torch.manual_seed(0)
    first, real_first = quantized(128, EXPERTS, 2 * INNER, HIDDEN)
    second, real_second = quantized(128, EXPERTS, HIDDEN, INNER)
    own = slice(2 * rank, 2 * rank + 2)
    weights = deep_gemm.transform_weights_for_mega_moe(
        *([it[own] for it in pair] for pair in (first, second))
    )
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(group, EXPERTS, 5, TOP_K, HIDDEN, INNER)
    all_ids, stats = torch.randint(-1, EXPERTS, (RANKS, 9, TOP_K)), torch.ones(2, dtype=torch.int32)
    (x, real_x), ids = quantized(1, 9, HIDDEN), all_ids[rank]
    buffer.x[:9], buffer.x_sf[:9], buffer.topk_idx[:9] = *x, ids
    factors = buffer.topk_weights.uniform_()[:9] * (ids >= 0)
    y = torch.full((9, HIDDEN), torch.nan)
    deep_gemm.fp8_mega_moe(y, *weights, buffer, stats, activation_clamp=0.5)

    gate, up = torch.einsum("th,tkih->tki", real_x, real_first[ids]).chunk(2, -1)
    inner = torch.nn.functional.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)
    assert_near(y, torch.einsum("tki,tkhi,tk->th", inner, real_second[ids], factors), 0.06)
    assert stats.tolist() == [1 + (all_ids == 2 * rank + it).sum().item() for it in range(2)]

    # As the engines do it: they interleave for themselves, and fill the buffer from bf16 tokens.
    by_turns = torch.stack(
        [it.unflatten(1, (-1, 8)) for it in first[0][own].float().chunk(2, 1)], 2
    )
    l1 = by_turns.flatten(1, 3).to(first[0].dtype), first[1][own]
    l1 = l1[0], deep_gemm.transform_fp8_block_sf_for_sm90_mega_moe(*l1, is_l1=True)
    places = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
    deep_gemm.mega_moe_pre_dispatch_sm90(real_x.bfloat16(), ids, factors, *places, 9, 128, 2.0)
    twice = torch.full_like(y, torch.nan)
    deep_gemm.fp8_fp4_mega_moe(twice, l1, weights[1], buffer, activation_clamp=0.5)
    assert_near(twice.float(), 2 * y.float(), 0.1)
    buffer.destroy()


def memory(group):
    """Beside DeepGEMM's own layout on Hopper, without its counters and tables."""
    for experts, tokens, top_k, hidden, inner in (16, 384, 8, 2048, 512), (4, 7680, 2, 1024, 512):
        local = experts // RANKS
        pool = deep_gemm.align(RANKS * tokens * min(top_k, local) + 191 * local, 384)
        theirs = pool * (hidden + inner) * (1 + 16 / 32) + 2 * top_k * tokens * hidden
        buffer = deep_gemm.get_symm_buffer_for_mega_moe(
            group, experts, tokens, top_k, hidden, inner
        )
        assert buffer._exchange.bytes + buffer.buffer.nbytes <= theirs
        buffer.destroy()


def main(rank):
    warpsmith.emulate(None if torch.cuda.is_available() else "sm_90a")
    _, _, group = init_dist(rank, RANKS)
    if rank == 0:
        products()
        layouts()
        requantizing()
    layer(rank, group)
    memory(group)
    torch.distributed.destroy_process_group()
    print("done")


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=RANKS)
