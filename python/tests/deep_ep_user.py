"""A program written for DeepEP, which checks every row that it gets."""

import deep_ep
import torch
import warpsmith
from deep_ep.utils.envs import init_dist
from deep_ep.utils.math import calc_diff, hash_tensor, per_token_cast_back, per_token_cast_to_fp8
from throughput import LOCAL, Traffic

RANKS, TOKENS, HIDDEN, EXPERTS, TOP_K = 2, 6, 512, 4, 3


def batch(rank):
    torch.manual_seed(rank)
    tokens = TOKENS - rank
    ids = torch.randint(-1, EXPERTS, (tokens, TOP_K))
    return torch.randn(tokens, HIDDEN), ids, torch.rand(tokens, TOP_K, dtype=torch.float32)


def low_latency(rank, group):
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, RANKS, EXPERTS)
    buffer = deep_ep.Buffer(group, 0, size, True, explicitly_destroy=True, enable_shrink=True)
    batches, local = [batch(sender) for sender in range(RANKS)], EXPERTS // RANKS
    x, ids, weights = batches[rank]
    received = torch.zeros(local, dtype=torch.int32)
    modes = [{"use_fp8": False}, {}, {"round_scale": True, "use_ue8m0": True}]
    manners = [{}, {"async_finish": True}, {"return_recv_hook": True}]
    for mode, manner in zip(modes, manners, strict=True):

        def finish(event, hook, manner=manner):
            hook() if hook else event.current_stream_wait() if manner else None

        rows, counts, handle, *rest = buffer.low_latency_dispatch(
            x, ids, TOKENS, EXPERTS, received, **mode, **manner
        )
        finish(*rest)
        results = (
            buffer.get_next_low_latency_combine_buffer(handle) if manner else torch.empty_like(rows)
        )
        for index in range(local):
            expert, count = rank * local + index, counts[index].item()
            chosen = [(their_ids == expert).any(1) for _, their_ids, _ in batches]
            sent = torch.cat([it[0][mask] for it, mask in zip(batches, chosen, strict=True)])
            assert (
                handle[0][index, :count].tolist()
                == torch.cat([it.nonzero() for it in chosen]).flatten().tolist()
            )
            assert (handle[1][index] & 0xFFFFFFFF).tolist() == [it.sum().item() for it in chosen]
            if mode == {"use_fp8": False}:
                assert torch.equal(rows[index, :count], sent)
            else:
                values, scales = (it[index, :count] for it in rows)
                assert scales.stride() == (1, RANKS * TOKENS)
                torch.testing.assert_close(
                    per_token_cast_back(values, scales), sent, rtol=0.07, atol=1e-4
                )
                if not mode:
                    assert torch.equal(values.float(), per_token_cast_to_fp8(sent)[0].float())
            results[index, :count] = sent * 2**expert
        out, *rest = buffer.low_latency_combine(
            results, ids, weights, handle, zero_copy=bool(manner), **manner
        )
        finish(*rest)
        factors = (weights * (ids >= 0) * 2.0 ** ids.float()).sum(1, keepdim=True)
        torch.testing.assert_close(out, (x * factors).bfloat16())
    assert torch.equal(received, 3 * counts)

    buffer.low_latency_update_mask_buffer(1 - rank, True)
    _, counts, handle, *_ = buffer.low_latency_dispatch(x, ids, TOKENS, EXPERTS)
    assert counts.tolist() == [
        (ids == rank * local + it).any(1).sum().item() for it in range(local)
    ]
    buffer.destroy()


def as_engines_call_it(rank, group):
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(16, HIDDEN, RANKS, EXPERTS)
    buffer = deep_ep.Buffer(group, 0, size, True)
    x, _, weights = batch(rank)
    ids = torch.rand(len(x), EXPERTS).topk(TOP_K).indices
    # The combine names the same experts in another order, and leaves one out.
    fewer = ids.flip(1).index_fill(1, torch.tensor([1]), -1)
    factors = (weights * (fewer >= 0) * 2.0 ** fewer.float()).sum(1, keepdim=True)
    own = 2.0 ** torch.arange(EXPERTS).view(RANKS, -1, 1, 1)[rank]
    for limit in (TOKENS, 16, 9):
        rows, _, handle, *_ = buffer.low_latency_dispatch(x, ids, limit, EXPERTS, use_fp8=False)
        assert rows.shape == (EXPERTS // RANKS, RANKS * limit, HIDDEN)
        results = buffer.get_next_low_latency_combine_buffer(handle).copy_(rows * own)
        out, *_ = buffer.low_latency_combine(results, fewer, weights, handle, zero_copy=limit == 9)
        torch.testing.assert_close(out, (x * factors).bfloat16())
    assert [len(it) for it in buffer._exchanges.values()] == [1]

    values, scales = per_token_cast_to_fp8(x)
    assert calc_diff(per_token_cast_back(values, scales.view(-1, 2)), x) < 1e-3
    assert per_token_cast_back(values[:0], scales[:0]).shape == (0, HIDDEN)
    assert hash_tensor(x.flip(0)) == hash_tensor(x) != hash_tensor(-x)


def own_batch(traffic, rank):
    device = torch.empty(0).device
    return [traffic.of(rank, it).to(device) for it in (traffic.x, traffic.ids, traffic.weights)]


def high_throughput(rank, group):
    traffic, experts = Traffic(RANKS, 0), LOCAL * RANKS
    (x, ids, weights), expected = own_batch(traffic, rank), traffic.received(rank)
    config = deep_ep.Buffer.get_dispatch_config(RANKS)
    buffer = deep_ep.Buffer(group, config.get_nvl_buffer_size_hint(256, RANKS))
    by_rank, by_node, by_expert, is_in_rank, _ = buffer.get_dispatch_layout(ids, experts)
    assert torch.equal(is_in_rank, (ids[..., None] // LOCAL == torch.arange(RANKS)).any(1))
    assert by_node is None and by_rank.tolist() == is_in_rank.sum(0).tolist()
    assert by_expert.tolist() == [(ids == expert).sum() for expert in range(experts)]
    layout = {
        "num_tokens_per_rank": by_rank,
        "is_token_in_rank": is_in_rank,
        "num_tokens_per_expert": by_expert,
    }
    routed = layout | {"topk_idx": ids, "topk_weights": weights}

    for is_async in (False, True):
        manner = {"previous_event": buffer.capture(), "async_finish": is_async, "config": config}
        *got, counts, handle, event = buffer.dispatch(x, **routed, **manner, expert_alignment=4)
        with event:
            assert counts == [it + -it % 4 for it in expected.counts]
        traffic.assert_received(rank, *got)
        assert handle[0][-1, rank] == len(got[0]) == len(expected.tokens)
        results = traffic.results(rank, len(got[0])).to(x.device)
        ones = torch.ones_like(x)
        sums, returned, event = buffer.combine(
            results, handle, got[2], (ones, ones), async_finish=True
        )
        event.current_stream_wait()
        assert torch.equal(sums.cpu(), traffic.sums(rank) + 2)
        assert torch.equal(returned, weights * (ids >= 0))

    (codes, scales), *nothing, _ = buffer.dispatch(per_token_cast_to_fp8(x), handle=handle)
    wanted = per_token_cast_to_fp8(got[0])
    assert nothing == [None] * 4 and torch.equal(scales, wanted[1])
    assert torch.equal(codes.float(), wanted[0].float())
    rows, no_ids, no_weights, counts, _, _ = buffer.dispatch(x, **layout)
    assert torch.equal(rows, got[0]) and (no_ids, no_weights, counts) == (
        None,
        None,
        expected.counts,
    )
    *got, counts, _, _ = buffer.dispatch(x, **routed, num_worst_tokens=30 + rank)
    assert counts == [] and len(got[0]) == 30 + rank
    traffic.assert_received(rank, *got)


def elastic(rank, group):
    buffer = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=16, hidden=128, num_topk=4)
    for expand, waits in [(False, True), (False, False), (True, True), (True, False)]:
        traffic = Traffic(RANKS, 1, expand, alignment=8)
        (x, ids, weights), expected = own_batch(traffic, rank), traffic.received(rank)
        stats = torch.ones(LOCAL, dtype=torch.int32)
        *got, handle, event = buffer.dispatch(
            x, ids, weights, stats, LOCAL * RANKS, expert_alignment=8, do_cpu_sync=waits,
            do_expand=expand, async_with_compute_stream=True, previous_event=buffer.capture(),
        )  # fmt: skip
        event.current_stream_wait()
        traffic.assert_received(rank, *got)
        assert (stats - 1).tolist() == expected.counts
        aligned = [it + -it % 8 for it in expected.counts]
        assert handle.num_recv_tokens_per_expert_list == (aligned if waits else [])
        ends = [
            sum(aligned[:i]) + (expected.counts if expand else aligned)[i] for i in range(LOCAL)
        ]
        assert handle.psum_num_recv_tokens_per_expert.tolist() == ends
        # Only rank 0 has tokens, so they keep their numbers.
        tokens = expected.tokens[expected.tokens >= 0].unique()
        assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == [len(tokens)] * 2
        assert handle.recv_src_metadata[: len(tokens), 0].tolist() == tokens.tolist()
        results = traffic.results(rank, len(got[0])).to(x.device)
        sums, returned, _ = buffer.combine(results, handle, got[2])
        assert torch.equal(sums.cpu(), traffic.sums(rank))
        assert torch.equal(returned, weights * (ids >= 0))

    (codes, scales), _, again, _, _ = buffer.dispatch(
        per_token_cast_to_fp8(x.repeat(1, 2)), topk_weights=weights, handle=handle, do_expand=True,
        do_zero_padding=True, use_tma_aligned_col_major_sf=True,
    )  # fmt: skip
    rows = handle.recv_src_metadata[:, 2:]
    is_row = torch.isin(torch.arange(len(codes)), rows)
    assert is_row.sum() == sum(expected.counts) and scales.stride(0) == 1
    assert torch.equal(again, got[2].where(is_row, 0))
    wanted = got[0].where(is_row[:, None], 0).repeat(1, 2)
    assert calc_diff(per_token_cast_back(codes, scales), wanted) < 1e-3


def engram(rank, group):
    torch.manual_seed(0)
    values, scales = per_token_cast_to_fp8(torch.randn(RANKS * 50, 256))
    sizes = deep_ep.ElasticBuffer.get_engram_storage_size_hint(50, 256, 21, values.dtype)
    buffer = deep_ep.ElasticBuffer(group, sum(sizes), sizes[1], explicitly_destroy=True)
    buffer.engram_write(values[50 * rank : 50 * rank + 50], scales)
    indices = torch.randint(RANKS * 50, (7, 3), dtype=torch.int32)
    rows, fetched = buffer.engram_fetch(indices, use_tma_aligned_col_major_sf=True)()
    assert torch.equal(rows.float(), values.float()[indices].flatten(1))
    assert torch.equal(fetched, scales[indices].flatten(1)) and fetched.stride() == (1, 8)
    buffer.destroy()


def main(rank):
    warpsmith.emulate(None if torch.cuda.is_available() else "sm_90a")
    _, _, group = init_dist(rank, RANKS)
    low_latency(rank, group)
    as_engines_call_it(rank, group)
    high_throughput(rank, group)
    elastic(rank, group)
    engram(rank, group)
    torch.distributed.destroy_process_group()
    print("done")


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=RANKS)
