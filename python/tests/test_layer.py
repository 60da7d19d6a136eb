import pytest
import warpsmith
from warpsmith import moe


@pytest.fixture
def weights(torch, fp8):
    """Makes random weights, in our format and dequantised."""

    def make(shape, quantized=True):
        dense = torch.randn(shape) / shape[-1] ** 0.5
        if not quantized:
            return dense.bfloat16(), dense.bfloat16().float()
        pair = fp8.quantize(dense)
        return pair, fp8.dequantize(pair)

    return make


@pytest.fixture
def experts(weights):
    def make(count, hidden, intermediate):
        shapes = [(count, intermediate, hidden)] * 2 + [(count, hidden, intermediate)]
        ours, dense = zip(*map(weights, shapes), strict=True)
        return moe.Mlp(*ours), dense

    return make


def reference(torch, x, ids, factors, dense):
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, (gate, up, down) in enumerate(zip(*dense, strict=True)):
        tokens, slots = torch.where(ids == expert)
        rows = x[tokens].float()
        result = (torch.nn.functional.silu(rows @ gate.T) * (rows @ up.T)) @ down.T
        out.index_add_(0, tokens, result * factors[tokens, slots, None])
    return out


def load_experts(block, weights, quantized):
    gate_up, block.experts.gate_up_proj.data = weights(block.experts.gate_up_proj.shape, quantized)
    down, block.experts.down_proj.data = weights(block.experts.down_proj.shape, quantized)
    gate, block.gate.weight.data = weights(block.gate.weight.shape, False)
    return moe.Mlp.fused(gate_up, down), gate


def assert_matches(torch, calc_diff, layer, block, hidden, record_property):
    for tokens in (1, 100, 2000):
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16)
        with torch.no_grad():
            expected = block(x.float()[None])[0]
        got = layer(x)
        whole, worst = calc_diff(got, expected).item(), calc_diff(got, expected, -1).max().item()
        record_property(f"calc_diff of {tokens} tokens, and of the worst row", (whole, worst))
        assert whole < 0.003
        assert worst < 0.005


@pytest.mark.parametrize("quantized", [True, False])
def test_matches_transformers_deepseek_v3(
    torch, gpu, weights, calc_diff, quantized, record_property
):
    model = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    # The real layer with a quarter of its experts, so that a float32 copy fits beside it.
    config = model.DeepseekV3Config(n_routed_experts=64, experts_implementation="eager")
    block = model.DeepseekV3MoE(config)
    routed, gate = load_experts(block, weights, quantized)
    shared = []
    for name in ("gate_proj", "up_proj", "down_proj"):
        parameter = getattr(block.shared_experts, name).weight
        ours, parameter.data = weights(parameter.shape, quantized)
        shared.append(ours)
    router = moe.Router(
        "sigmoid",
        config.num_experts_per_tok,
        bias=block.gate.e_score_correction_bias.normal_(0, 0.1),
        groups=config.n_group,
        top_groups=config.topk_group,
        renormalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )
    layer = moe.Layer(routed, shared=moe.Mlp(*shared), gate=gate, router=router)
    assert_matches(torch, calc_diff, layer, block, config.hidden_size, record_property)


@pytest.mark.parametrize("quantized", [True, False])
def test_matches_transformers_qwen3(torch, gpu, weights, calc_diff, quantized, record_property):
    model = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = model.Qwen3MoeConfig(
        hidden_size=4096,
        moe_intermediate_size=1536,
        norm_topk_prob=True,
        experts_implementation="eager",
    )
    block = model.Qwen3MoeSparseMoeBlock(config)
    routed, gate = load_experts(block, weights, quantized)
    router = moe.Router("softmax", config.num_experts_per_tok, renormalize=True)
    layer = moe.Layer(routed, gate=gate, router=router)
    assert_matches(torch, calc_diff, layer, block, config.hidden_size, record_property)


def test_the_stages_give_the_bits_of_the_one_call(torch, experts):
    mlp, _ = experts(16, 512, 256)
    gate, x = torch.randn(16, 512).bfloat16() / 20, torch.randn(70, 512).bfloat16()
    router = moe.Router("top_k_softmax", 4)

    ids, factors = moe.route(warpsmith.gemm(x, gate, out_dtype=torch.float32), router)
    rows, ends = moe.sort(ids, 16)
    tokens = moe.scatter(x, rows, out_dtype=torch.float8_e4m3fn)
    hidden = warpsmith.gemm(tokens, mlp.gate, up=mlp.up, ends=ends, out_dtype=torch.float8_e4m3fn)
    staged = moe.combine(warpsmith.gemm(hidden, mlp.down, ends=ends), rows, factors)

    layer = moe.Layer(mlp, gate=gate, router=router)
    assert torch.equal(layer(x), staged)
    assert torch.equal(layer(warpsmith.quantize(x), ids.long(), factors), staged)
    assert torch.equal(layer(x, out=x), staged)


def test_both_orders_of_a_fused_matrix_give_the_same_bits(torch, experts):
    mlp, _ = experts(4, 256, 128)
    x, ids = torch.randn(9, 256).bfloat16(), torch.randint(4, (9, 2))
    expected = moe.Layer(mlp)(x, ids, torch.ones(9, 2))
    for up_first, halves in [(False, (mlp.gate, mlp.up)), (True, (mlp.up, mlp.gate))]:
        fused = tuple(torch.cat(parts, 1) for parts in zip(*halves, strict=True))
        layer = moe.Layer(moe.Mlp.fused(fused, mlp.down, up_first=up_first))
        assert torch.equal(layer(x, ids, torch.ones(9, 2)), expected)


def test_a_scale_block_across_both_halves_is_refused(torch, weights):
    with pytest.raises(ValueError, match="^gate_up: has halves of 200 rows"):
        moe.Mlp.fused(weights((2, 400, 256))[0], weights((2, 256, 200))[0])


def test_zero_tokens_and_every_slot_on_one_expert(torch, experts, calc_diff):
    mlp, dense = experts(8, 256, 128)
    x, factors = torch.randn(500, 256).bfloat16(), torch.rand(500, 6)
    ids = torch.full((500, 6), 7)
    layer = moe.Layer(mlp)
    assert layer(x[:0], ids[:0], factors[:0]).shape == (0, 256)
    expected = reference(torch, x, ids, factors, dense)
    assert calc_diff(layer(x, ids, factors), expected, -1).max() < 0.006


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_ids_that_name_no_expert_add_nothing_and_are_counted(torch, experts, dtype):
    mlp, _ = experts(8, 256, 128)
    ids = torch.tensor([[-1, 8, 2**31 - 1]] * 5, dtype=getattr(torch, dtype))
    before, invalid = ids.clone(), torch.zeros(1, dtype=torch.int32)
    x, factors = torch.randn(5, 256).bfloat16(), torch.full((5, 3), torch.nan)
    assert (moe.Layer(mlp)(x, ids, factors, invalid_ids=invalid) == 0).all()
    assert invalid.item() == 10
    assert torch.equal(ids, before)


def test_real_rows_keep_their_bits_whatever_the_padding_holds(torch, experts):
    mlp, _ = experts(8, 256, 128)
    layer = moe.Layer(mlp, gate=torch.randn(8, 256).bfloat16(), router=moe.Router("softmax", 2))
    for real in (1, 30):
        x = torch.randn(64, 256).bfloat16()
        x[real // 2 : real // 2 + real // 30] = 0
        results = []
        for byte in (0, 255, None):
            workspace = torch.empty(layer.workspace_bytes(64), dtype=torch.uint8)
            out = torch.empty_like(x)
            for garbage in (workspace, out.view(torch.uint8), x[real:].view(torch.uint8)):
                garbage.random_(256) if byte is None else garbage.fill_(byte)
            results.append(layer(x, out=out, workspace=workspace)[:real])
        assert results[0].isfinite().all()
        assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def needs_memory(torch, gigabytes):
    if torch.cuda.mem_get_info()[0] < gigabytes << 30:
        pytest.skip(f"needs {gigabytes} GiB of GPU memory")


def test_rows_past_2_to_the_32_elements(torch, gpu, experts, calc_diff):
    needs_memory(torch, 24)
    tokens, hidden = 76_000, 7168
    assert tokens * 8 * hidden > 2**32
    mlp, dense = experts(8, hidden, 256)
    x, factors = torch.randn(tokens, hidden, dtype=torch.bfloat16), torch.rand(tokens, 8)
    ids = torch.arange(8).repeat(tokens, 1)
    out = moe.Layer(mlp)(x, ids, factors)
    for part in (slice(0, 200), slice(-200, None)):
        expected = reference(torch, x[part], ids[part], factors[part], dense)
        assert calc_diff(out[part], expected, -1).max() < 0.004


def test_weights_past_2_to_the_32_elements(torch, gpu, experts, calc_diff):
    needs_memory(torch, 24)
    count, last = 300, 299
    small, dense = experts(1, 7168, 2048)
    assert last * small.gate[0].numel() > 2**32

    def widen(part):
        whole = torch.full((count, *part.shape[1:]), torch.nan, dtype=part.dtype)
        whole[last] = part[0]
        return whole

    layer = moe.Layer(moe.Mlp(*[tuple(map(widen, pair)) for pair in small[:3]]))
    x, ids, factors = torch.randn(20, 7168).bfloat16(), torch.full((20, 1), last), torch.ones(20, 1)
    expected = reference(torch, x, ids - last, factors, dense)
    assert calc_diff(layer(x, ids, factors), expected, -1).max() < 0.003


def test_a_small_workspace_is_refused_with_the_size_needed(torch, experts):
    layer = moe.Layer(experts(4, 256, 128)[0])
    x, ids = torch.randn(9, 256).bfloat16(), torch.randint(4, (9, 2))

    def run(size):
        layer(x, ids, ids.float(), workspace=torch.empty(size, dtype=torch.uint8))

    with pytest.raises(
        ValueError, match=r"^workspace: must have \d+ bytes for 9 tokens"
    ) as refusal:
        run(16)
    needed = int(str(refusal.value).split()[3])
    assert needed <= layer.workspace_bytes(9, 2)
    run(needed)
    with pytest.raises(ValueError, match=f"must have {needed} bytes"):
        run(needed - 1)


def test_replay_equals_eager_after_routing_weights_and_memory_change(torch, gpu, experts):
    mlp, _ = experts(32, 1024, 256)
    router = moe.Router("sigmoid", 4, bias=torch.zeros(32), groups=4, top_groups=2)
    layer = moe.Layer(mlp, gate=torch.randn(32, 1024).bfloat16() / 30, router=router)
    x = torch.zeros(48, 1024, dtype=torch.bfloat16)
    workspace = torch.empty(layer.workspace_bytes(48), dtype=torch.uint8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x, workspace=workspace)

    for _ in range(20):
        layer(torch.randn(3000, 1024).bfloat16())
        torch.cuda.empty_cache()
        x.normal_()
        router.bias.normal_()
        warpsmith.pack(torch.randn(1024, 256).to(torch.float8_e4m3fn), out=mlp.down[0][5])
        workspace.fill_(255)
        graph.replay()
        assert torch.equal(out, layer(x))
