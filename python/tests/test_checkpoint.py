"""Layers loaded from checkpoints, against transformers' own modules."""

import json

import pytest
import warpsmith
from warpsmith import moe

TARGETS = ["sm_90a", "sm_100a", "gfx942", "gfx950"]
PREFIX = "model.layers.1.mlp."
GPT_OSS = {
    "model_type": "gpt_oss",
    "hidden_size": 160,
    "intermediate_size": 96,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "swiglu_limit": 7.0,
    "quantization_config": {"quant_method": "mxfp4"},
}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 256,
    "moe_intermediate_size": 384,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@pytest.fixture(params=["gpu", *TARGETS])
def device(request, torch):
    torch.set_default_device(None)
    if request.param == "gpu":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return "cuda"
    try:
        warpsmith.emulate(request.param)
    except warpsmith.Error as error:
        if not torch.cuda.is_available():
            raise
        pytest.skip(str(error))
    return "cpu"


@pytest.fixture
def here(torch):
    """The GPU, or else the emulated Hopper. Checkpoints are made on the CPU."""
    device = torch.get_default_device()
    torch.set_default_device(None)
    return device


def save(folder, config, tensors, files=2):
    from safetensors.torch import save_file

    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    places = {PREFIX + name: f"model-{i % files}.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        part = {PREFIX + name: it for name, it in tensors.items() if places[PREFIX + name] == file}
        save_file(part, folder / file)
    if files > 1:
        places["model.layers.0.mlp.gate.weight"] = "not-downloaded.safetensors"
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def gpt_oss(torch, config=GPT_OSS):
    """A checkpoint's tensors, and transformers' MLP with the same weights in float32."""
    from transformers import GptOssConfig
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

    experts, hidden, inner = (
        config[key] for key in ("num_local_experts", "hidden_size", "intermediate_size")
    )
    tensors = {
        "router.weight": (torch.randn(experts, hidden) / hidden**0.5).bfloat16(),
        "router.bias": torch.randn(experts).bfloat16() / 4,
    }
    state = dict(tensors)
    for name, n, k in [
        ("experts.gate_up_proj", 2 * inner, hidden),
        ("experts.down_proj", hidden, inner),
    ]:
        # Sums of about 4, so that many are clamped.
        usual = 127 - (k.bit_length() - 1) // 2
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(usual - 1, usual + 2, blocks.shape[:-1], dtype=torch.uint8)
        state[f"{name}_bias"] = tensors[f"{name}_bias"] = torch.randn(experts, n).bfloat16()
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        state[name] = convert_moe_packed_tensors(blocks, scales).cpu()
    plain = {
        key: it for key, it in config.items() if key not in ("model_type", "quantization_config")
    }
    module = GptOssMLP(GptOssConfig(**plain, experts_implementation="eager"))
    module.load_state_dict(state)
    return tensors, lambda x: module.requires_grad_(False)(x.float()[None])[0][0]


def deepseek(torch, fp8):
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

    tensors = {
        "gate.weight": (torch.randn(4, 256) / 16).bfloat16(),
        "gate.e_score_correction_bias": torch.rand(4) / 8,
    }
    state, exact = dict(tensors), {}
    for stem in ["shared_experts", *(f"experts.{expert}" for expert in range(4))]:
        for name, shape in [("gate", (384, 256)), ("up", (384, 256)), ("down", (256, 384))]:
            pair, name = fp8.quantize(torch.randn(shape) / 16), f"{stem}.{name}_proj.weight"
            tensors[name], tensors[f"{name}_scale_inv"] = pair
            exact[name] = fp8.dequantize(pair)
    gate, up, down = (
        torch.stack([exact.pop(f"experts.{expert}.{name}_proj.weight") for expert in range(4)])
        for name in ("gate", "up", "down")
    )
    state |= exact | {"experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}
    plain = {
        key: it for key, it in DEEPSEEK.items() if key not in ("model_type", "quantization_config")
    }
    module = DeepseekV3MoE(DeepseekV3Config(**plain, experts_implementation="eager"))
    module.load_state_dict(state)
    return tensors, lambda x: module.requires_grad_(False)(x.float()[None])[0]


def assert_near(got, expected, share):
    """Each element, within a share of its row's size."""
    size = expected.square().mean(-1, keepdim=True).sqrt()
    assert ((got.cpu().float() - expected).abs() / size).max() < share


def test_gpt_oss_matches_transformers(torch, device, tmp_path):
    tensors, expected = gpt_oss(torch)
    layer = moe.Layer.load(save(tmp_path, GPT_OSS, tensors), 1, device=device)
    x = torch.randn(23, 160).bfloat16()
    assert_near(layer(x.to(device)), expected(x), 0.03)


def test_gpt_oss_at_its_real_widths_takes_the_checkpoints_bytes(torch, gpu, here, tmp_path):
    config = GPT_OSS | {
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 8,
        "num_experts_per_tok": 4,
    }
    tensors, expected = gpt_oss(torch, config)
    x, folder = torch.randn(300, 2880).bfloat16(), save(tmp_path, config, tensors)
    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    layer = moe.Layer.load(folder, 1)
    held = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
    assert held <= 1.01 * sum(tensor.nbytes for tensor in tensors.values())
    whole = expected(x)
    for tokens in (1, 20, 300):
        assert_near(layer(x[:tokens].cuda()), whole[:tokens], 0.03)
    ranks = [moe.Layer.load(folder, 1, tp=8, rank=rank)(x.cuda()).float() for rank in range(8)]
    assert_near(sum(ranks), whole, 0.03)


def test_deepseek_matches_transformers(torch, fp8, device, tmp_path):
    tensors, expected = deepseek(torch, fp8)
    layer = moe.Layer.load(save(tmp_path, DEEPSEEK, tensors, files=1), 1, device=device)
    x = torch.randn(9, 256).bfloat16()
    assert_near(layer(x.to(device)), expected(x), 0.25)


@pytest.mark.parametrize(
    ("family", "ep", "tp"), [("gpt_oss", 2, 4), ("deepseek", 2, 2), ("deepseek", 1, 6)]
)
def test_shards_that_cut_scale_blocks_add_up_to_the_layer(
    torch, fp8, here, tmp_path, family, ep, tp
):
    is_fp8 = family == "deepseek"
    config, (tensors, expected) = (
        (DEEPSEEK, deepseek(torch, fp8)) if is_fp8 else (GPT_OSS, gpt_oss(torch))
    )
    folder, x = save(tmp_path, config, tensors), torch.randn(5, config["hidden_size"]).bfloat16()
    ranks = [
        moe.Layer.load(folder, 1, ep=ep, tp=tp, rank=rank, device=here) for rank in range(ep * tp)
    ]
    assert_near(
        sum(rank(x.to(here)).float() for rank in ranks), expected(x), 0.25 if is_fp8 else 0.03
    )

    if is_fp8:
        # The second rank's own channels keep their very bytes.
        width = 384 // tp
        stored = tensors["experts.0.up_proj.weight"].view(torch.uint8)[width : 2 * width]
        held = ranks[1].experts.up[0][0].view(torch.uint8).cpu()
        assert torch.equal(held[width % 128 :][:width], stored)
        assert held.count_nonzero() == stored.count_nonzero()


def test_reloading_under_a_captured_graph_equals_a_fresh_load(torch, here, tmp_path):
    first, second = (save(tmp_path / name, GPT_OSS, gpt_oss(torch)[0]) for name in "ab")
    layer, x = moe.Layer.load(first, 1, device=here), torch.randn(7, 160).bfloat16().to(here)
    out = layer(x)
    replay = lambda: layer(x, out=out)  # noqa: E731
    if x.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replay()
        replay = graph.replay

    before = out.clone()
    layer.reload(second, 1)
    replay()
    assert torch.equal(out, moe.Layer.load(second, 1, device=here)(x))
    assert not torch.equal(out, before)


def test_a_faulty_checkpoint_is_refused_by_tensor_and_changes_nothing(torch, here, tmp_path):
    tensors, other = gpt_oss(torch)[0], gpt_oss(torch)[0]
    layer = moe.Layer.load(save(tmp_path / "good", GPT_OSS, tensors), 1, device=here)
    x, last = torch.randn(3, 160).bfloat16().to(here), "experts.down_proj_scales"
    before = layer(x)

    def refused(folder, message):
        with pytest.raises(ValueError, match=message):
            layer.reload(folder, 1)
        assert torch.equal(layer(x), before)

    missing = {name: it for name, it in other.items() if name != last}
    refused(save(tmp_path / "missing", GPT_OSS, missing), f"lacks the tensor {PREFIX}{last}")
    narrow = other | {last: other[last][..., :2].contiguous()}
    refused(
        save(tmp_path / "narrow", GPT_OSS, narrow), rf"{last} must have the shape \[6, 160, 3\]"
    )
    floats = other | {last: other[last].float()}
    refused(
        save(tmp_path / "floats", GPT_OSS, floats), f"{last} must be uint8, not F32; e8m0 is taken"
    )

    file = save(tmp_path / "cut", GPT_OSS, other) / "model-1.safetensors"
    whole = file.read_bytes()
    for contents, message in [
        (whole[:-1], f"is cut off inside the tensor {PREFIX}experts"),
        (whole[:20], f"the tensor {PREFIX}experts.* is cut off inside its header"),
        (b"version 1 of a pointer to a large file", "Git LFS"),
    ]:
        file.write_bytes(contents)
        refused(file.parent, message)
    index = {"weight_map": {PREFIX + last: "../good/model-1.safetensors"}}
    (file.parent / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(file.parent, "outside its folder")
    with pytest.raises(ValueError, match="^rank: "):
        moe.Layer.load(tmp_path / "good", 1, tp=2, rank=2, device=here)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"routed_scaling_factor": 1.0}, "has scale 1.0, but the loaded one has 2.5"),
        ({"num_experts_per_tok": 1}, "has top_k 1, but the loaded one has 2"),
        ({"hidden_act": "gelu"}, "has activation gelu, but the loaded one has silu"),
        ({"n_shared_experts": 0}, "lacks shared, unlike the loaded one"),
    ],
)
def test_a_reload_that_changes_more_than_weights_is_refused(
    torch, fp8, here, tmp_path, change, message
):
    first = save(tmp_path / "a", DEEPSEEK, deepseek(torch, fp8)[0])
    tensors = deepseek(torch, fp8)[0]
    if "n_shared_experts" in change:
        tensors = {name: it for name, it in tensors.items() if "shared_experts" not in name}
    second = save(tmp_path / "b", DEEPSEEK | change, tensors)
    layer = moe.Layer.load(first, 1, device=here)
    before = layer.experts.down[1].clone()
    with pytest.raises(ValueError, match=message):
        layer.reload(second, 1)
    assert torch.equal(layer.experts.down[1], before)
    with pytest.raises(ValueError, match="the loaded one"):
        moe.Layer.load(second, 1, device=here).reload(first, 1)


def test_shards_loaded_for_an_exchange_give_each_rank_its_tokens(
    torch, fp8, here, on_ranks, tmp_path
):
    tensors, expected = deepseek(torch, fp8)
    folder, x = save(tmp_path, DEEPSEEK, tensors), torch.randn(4, 2, 256).bfloat16()
    tokens = x.to(here)

    def rank(group):
        exchange = warpsmith.ep.Exchange(group, experts=4, top_k=2, hidden=256, max_tokens=2, tp=2)
        return moe.Layer.load(folder, 1, exchange=exchange)(tokens[group.rank])

    assert_near(torch.cat(on_ranks(4, rank, here)), expected(x.flatten(0, 1)), 0.25)
