"""Weights as other libraries quantise them, against what their own dequantisers make of them."""

import json
import multiprocessing
import pickle
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import warpsmith
from warpsmith import ep, formats, moe, mxfp4

pytest.importorskip("transformers")
import blocks  # noqa: E402
import writers  # noqa: E402

pytestmark = pytest.mark.slow

QWEN = {
    "model_type": "qwen2_moe",
    "hidden_size": 128,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 128,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 1,
}
INT4 = [name for name in writers.CONFIGS if "int4" in name or name.startswith(("awq", "gptq"))]
FIRST = "model.layers.0.mlp.experts.0.gate_proj."


@pytest.fixture(scope="module")
def write():
    if not (writers.PACKAGES / "writers").is_dir():
        pytest.skip("`scripts/setup.sh tests` installs the libraries")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), writers.start) as pool:
        yield lambda name, matrix: pool.submit(writers.write, name, matrix.bfloat16()).result()


@pytest.fixture
def device(torch):
    torch.set_default_device(None)
    return "cuda" if torch.cuda.is_available() else "cpu"


def packed(name, tensors, **options):
    """By the function for that format."""
    config = writers.CONFIGS[name]
    if "qweight" in tensors:
        zero_points = None if config.get("sym") else tensors["qzeros"]
        options |= {"group_size": config["group_size"], "layout": config["quant_method"]}
        return formats.pack_int4(tensors["qweight"], tensors["scales"], zero_points, **options)
    given = tensors.get("weight_packed", tensors.get("weight")), tensors["weight_scale"]
    if "int4" in name:
        group = writers.COMPRESSED[name][1]["group_size"]
        return formats.pack_int4(
            *given, tensors.get("weight_zero_point"), group_size=group, **options
        )
    if "nvfp4" in name:
        factor = (
            tensors["weight_scale_2"] if "modelopt" in name else 1 / tensors["weight_global_scale"]
        )
        return formats.pack_nvfp4(*given, factor, **options)
    pack = {"mxfp4": mxfp4.pack, "mxfp8": formats.pack_mxfp8, "fp8": formats.pack_fp8}
    return pack[name.split("_")[1]](*given, **options)


def on(device, tensors):
    return {name: it.to(device) for name, it in tensors.items()}


def stacked(torch, write, name, device, shape=(128, 256)):
    tensors, values = zip(
        *(write(name, torch.randn(shape) * size) for size in (0.1, 3)), strict=True
    )
    return on(
        device, {end: torch.stack([it[end] for it in tensors]) for end in tensors[0]}
    ), torch.stack(values)


def weights_of(torch, device, weights, dtype):
    """Each weight alone, as the product with the identity."""
    x = torch.eye(weights.k, dtype=dtype, device=device)
    if dtype == torch.float8_e4m3fn:
        x = x, torch.ones(1, device=device)
    return warpsmith.gemm(x, weights, out_dtype=torch.float32).T.cpu()


@pytest.mark.parametrize("name", writers.CONFIGS)
def test_each_packed_weight_is_the_librarys_own(torch, write, device, name):
    tensors, expected = stacked(torch, write, name, device)
    dtype = torch.float16 if "qweight" in tensors else torch.bfloat16
    both = packed(name, tensors)
    # Either side may round a weight to 16 bits, and compressed-tensors its scale too.
    torch.testing.assert_close(
        weights_of(torch, device, both.expert(1), dtype), expected[1], rtol=2**-6.5, atol=0
    )
    packed(name, {end: it[0] for end, it in tensors.items()}, out=both.expert(1))
    torch.testing.assert_close(
        weights_of(torch, device, both.expert(1), dtype), expected[0], rtol=2**-6.5, atol=0
    )


@pytest.mark.parametrize("name", [*INT4, "ct_mxfp4"])
def test_fp8_activations_round_no_weight(torch, write, device, name):
    tensors, expected = write(name, torch.randn(128, 256))
    with warnings.catch_warnings(action="error"):
        tensors = on(device, tensors)
        weights = (
            packed(name, tensors, for_fp8=True) if name in INT4 else packed(name, tensors).for_fp8()
        )
    got = weights_of(torch, device, weights, torch.float8_e4m3fn)
    torch.testing.assert_close(got, expected, rtol=2**-8 if name in INT4 else 0, atol=0)


def test_folding_that_rounds_says_so(torch, device):
    codes = torch.full((16, 32), 0x77, dtype=torch.uint8, device=device)
    scales = torch.full((16, 2), 127, dtype=torch.uint8, device=device)
    scales[:, 0], scales[:3, 0] = 127 - 11, 127 - 16
    with pytest.warns(UserWarning, match="^3 rows have blocks"):
        weights = mxfp4.pack(codes, scales).for_fp8()
    got = weights_of(torch, device, weights, torch.float8_e4m3fn)
    assert torch.equal(got[3:], mxfp4.dequantize(codes, scales)[3:].float().cpu())


def test_packed_weights_trace_and_pickle(torch, write, device):
    tensors, _ = stacked(torch, write, "modelopt_nvfp4", device, (128, 128))
    weights = pickle.loads(pickle.dumps(packed("modelopt_nvfp4", tensors).expert(0)))
    x = torch.randn(3, 128, dtype=torch.bfloat16, device=device)
    traced = torch.compile(
        lambda x: warpsmith.gemm(x, weights), backend="aot_eager", fullgraph=True
    )
    assert torch.equal(traced(x), warpsmith.gemm(x, weights))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"group_size": 48}, "group_size: must be 32, 64 or 128"),
        ({"group_size": 128}, "group_size: 128 does not divide the 192 columns"),
        ({"group_size": 32}, "scales: must have the shape"),
        ({"layout": "marlin"}, "layout: must be one of"),
        ({"layout": "awq"}, "zero_points: must be a torch tensor"),
        ({"dtype": "int8"}, "dtype: must be"),
    ],
)
def test_int4_that_does_not_add_up_is_refused(torch, device, change, cause):
    codes, scales = (
        torch.zeros(16, 24, dtype=torch.int32, device=device),
        torch.ones(16, 3, device=device),
    )
    with pytest.raises((ValueError, TypeError), match=cause):
        formats.pack_int4(codes, scales, **{"group_size": 64} | change)


def checkpoint(write, name, config=QWEN, spared=()):
    """A block, which now holds the dequantised weights, and its config and tensors."""
    block = blocks.Block(config)
    tensors = block.quantized(lambda matrix: write(name, matrix), spared)
    return (
        block,
        config | {"quantization_config": json.loads(json.dumps(writers.CONFIGS[name]))},
        tensors,
    )


def assert_near(torch, block, layers, share):
    x = torch.randn(5, 128).bfloat16()
    got, expected = sum(it(x.to(it.experts.up[0].device)).float().cpu() for it in layers), block(x)
    assert ((got - expected).abs() / expected.square().mean(-1, keepdim=True).sqrt()).max() < share


@pytest.mark.parametrize("name", writers.CONFIGS)
def test_a_checkpoint_loads_in_shares_that_add_up(torch, write, device, tmp_path, name):
    block, config, tensors = checkpoint(write, name)
    blocks.save(tmp_path, config, tensors)
    shares = [moe.Layer.load(tmp_path, 0, ep=2, tp=2, rank=it, device=device) for it in range(4)]
    assert_near(torch, block, shares, 0.2 if name == "modelopt_fp8" else 0.04)


@pytest.mark.parametrize("name", ["ct_int4_g64_zp", "ct_mxfp4", "ct_fp8_channel", "ct_fp8_block"])
def test_a_checkpoint_takes_fp8_activations_on_request(torch, write, device, tmp_path, name):
    block, config, tensors = checkpoint(write, name)
    layer = moe.Layer.load(
        blocks.save(tmp_path, config, tensors), 0, device=device, fp8_activations=True
    )
    assert getattr(layer.experts.up, "activations", "e4m3fn") == "e4m3fn"
    assert_near(torch, block, [layer], 0.2)


@pytest.mark.parametrize(
    ("name", "asked", "format", "error"),
    [
        ("modelopt_nvfp4", "fp4_activations", "nvfp4_fp4", 0.3),
        ("modelopt_mxfp8", "fp8_activations", "mxfp8_fp8", 0.08),
    ],
)
def test_blackwell_alone_takes_narrow_activations_for_nvfp4_and_mxfp8(
    torch, cpu, write, tmp_path, name, asked, format, error
):
    block, config, tensors = checkpoint(write, name)
    blocks.save(tmp_path, config, tensors)
    x = torch.randn(9, 128).bfloat16()
    warpsmith.emulate("sm_100a")
    layer = moe.Layer.load(tmp_path, 0, device="cpu", **{asked: True})
    assert layer.experts.up.format == format
    expected = block(x)
    assert ((layer(x) - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < error

    warpsmith.emulate("sm_90a")
    with pytest.raises(ValueError, match="take no FP[48] activations on sm_90a"):
        moe.Layer.load(tmp_path, 0, device="cpu", **{asked: True})


@pytest.mark.parametrize(
    ("name", "fp8"), [("ct_int4_g32", None), ("modelopt_nvfp4", None), ("ct_mxfp4", True)]
)
def test_a_checkpoint_runs_over_ranks(torch, write, device, on_ranks, tmp_path, name, fp8):
    block, config, tensors = checkpoint(write, name)
    blocks.save(tmp_path, config, tensors)
    x = torch.randn(2, 3, 128).bfloat16().to(device)

    def rank(group):
        exchange = ep.Exchange(group, experts=4, top_k=2, hidden=128, max_tokens=3, fused=False)
        return moe.Layer.load(tmp_path, 0, exchange=exchange, fp8_activations=fp8)(x[group.rank])

    got, expected = torch.cat(on_ranks(2, rank, device)).cpu(), block(x.cpu().flatten(0, 1))
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < (0.07 if fp8 else 0.01)


def test_shared_experts_may_stay_in_16_bits(torch, write, device, tmp_path):
    block, config, tensors = checkpoint(write, "ct_nvfp4", spared=["shared_expert"])
    config["quantization_config"]["ignore"] = ["re:.*shared_expert.*"]
    assert_near(
        torch,
        block,
        [moe.Layer.load(blocks.save(tmp_path, config, tensors), 0, device=device)],
        0.04,
    )


@pytest.mark.parametrize(
    ("name", "end", "change", "cause"),
    [
        ("ct_int4_g64_zp", "weight_zero_point", None, "lacks the tensor .*weight_zero_point"),
        ("ct_int4_g32", "weight_scale", None, "lacks the tensor .*weight_scale"),
        ("ct_int4_g32", "weight_scale", lambda it: it[:, ::2], "weight_scale must have the shape"),
        ("ct_int4_g32", "weight_packed", lambda it: it.byte(), "weight_packed is uint8"),
        ("modelopt_nvfp4", "weight_scale_2", None, "lacks the tensor .*weight_scale_2"),
        ("awq", "qzeros", None, "lacks the tensor .*qzeros"),
        ("gptq", "g_idx", lambda it: it.flip(0), "g_idx has activation order"),
    ],
)
def test_a_faulty_checkpoint_overwrites_nothing(
    torch, write, device, tmp_path, name, end, change, cause
):
    block, config, tensors = checkpoint(write, name)
    layer = moe.Layer.load(blocks.save(tmp_path, config, tensors), 0, device=device)
    *_, others = checkpoint(write, name)
    faulty = others.pop(FIRST + end)
    blocks.save(tmp_path, config, others | ({FIRST + end: change(faulty)} if change else {}))
    with pytest.raises(ValueError, match=cause):
        layer.reload(tmp_path, 0)
    assert_near(torch, block, [layer], 0.04)
