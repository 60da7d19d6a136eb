"""The loader against transformers itself, on random configs that are saved in each of its ways."""

import json
import os
import random
import subprocess
import sys

import pytest
from warpsmith import moe

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 48,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 1,
    "vocab_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
DEEPSEEK = {"first_k_dense_replace": 0, "q_lora_rank": 16, "kv_lora_rank": 16}
SPARSE = DEEPSEEK | {"mlp_layer_types": ["sparse"], "index_n_heads": 2}
FAMILIES = {
    "deepseek_v2": DEEPSEEK | {"n_routed_experts": 16},
    "deepseek_v3": DEEPSEEK | {"n_routed_experts": 16},
    "deepseek_v32": SPARSE | {"n_routed_experts": 16},
    "glm4_moe": DEEPSEEK | {"n_routed_experts": 16},
    "glm4_moe_lite": SPARSE | {"n_routed_experts": 16},
    "glm_moe_dsa": SPARSE | {"n_routed_experts": 16},
    "kimi_linear": SPARSE | {"num_experts": 16, "layer_types": ["full_attention"]},
    "minimax_m2": {"num_local_experts": 16},
    "mixtral": {"num_local_experts": 16},
    "qwen2_moe": {"num_experts": 16, "shared_expert_intermediate_size": 24},
    "qwen3_5_moe_text": {"num_experts": 16, "shared_expert_intermediate_size": 24},
    "qwen3_moe": {"num_experts": 16},
    "qwen3_next": {"num_experts": 16, "shared_expert_intermediate_size": 24},
}
# Every family is given every key, so most meet some that their own block ignores.
CHANGES = {
    "num_experts_per_tok": [2, 4],
    "num_experts_per_token": [2],
    "norm_topk_prob": [False, True, None],
    "moe_renormalize": [False, True],
    "routed_scaling_factor": [1.0, 1.5],
    "n_group": [1, 4],
    "topk_group": [1, 2],
    "topk_method": ["greedy", "group_limited_greedy", "noaux_tc"],
    "scoring_func": ["softmax", "sigmoid"],
    "use_routing_bias": [False, True],
    "hidden_act": ["gelu", "relu", "gelu_pytorch_tanh"],
    "n_shared_experts": [1, 2],
    "swiglu_limit": [0.5],
}
WAYS = [{}, {}, {"max_shard_size": "20KB"}, {"save_original_format": False}]


@pytest.fixture
def transformers(torch):
    torch.set_default_device(None)
    return pytest.importorskip("transformers")


@pytest.fixture
def device(torch):
    return "cuda" if torch.cuda.is_available() else "cpu"


def block_of(model):
    return next(module for module in model.modules() if hasattr(module, "experts"))


def make(torch, transformers, family, **keys):
    given = SIZES | FAMILIES[family] | keys
    if family in ("qwen3_5_moe_text", "qwen3_next"):
        given["layer_types"] = ["full_attention"]
    config = transformers.AutoConfig.for_model(family, **given)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for tensor in [*block_of(model).parameters(), *block_of(model).buffers()]:
        tensor.data.normal_(0, 0.15)
    return model


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def expected_of(torch, transformers, folder, x):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        result = block_of(model)(x.float()[None])
    return (result[0] if isinstance(result, tuple) else result).view(x.shape)


def assert_near(layer, device, x, expected, context=None):
    error = (layer(x.to(device)).cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < 0.02, context


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_is_transformers_own_or_is_refused(torch, transformers, device, tmp_path, family):
    rng, loaded = random.Random(family), 0
    model, x = (
        make(torch, transformers, family, num_experts_per_tok=2),
        torch.randn(6, 64).bfloat16(),
    )
    for round in range(14):
        folder = tmp_path / str(round)
        model.save_pretrained(folder, **WAYS[round % len(WAYS)])
        removed = list(CHANGES) if round == 0 else rng.sample(list(CHANGES), rng.randrange(8))
        changed = {
            key: rng.choice(CHANGES[key]) for key in rng.sample(list(CHANGES), min(round, 2))
        }
        if family == "deepseek_v2":
            changed.setdefault("num_experts_per_tok", 2)
        config = json.loads((folder / "config.json").read_text())
        config = {key: it for key, it in config.items() if key not in removed} | changed
        (folder / "config.json").write_text(json.dumps(config))
        try:
            layer = moe.Layer.load(folder, 0, device=device)
            layer(x.to(device))
        except ValueError:
            assert round > 0, "a config with every setting left to its default was refused"
            continue
        try:
            expected = expected_of(torch, transformers, folder, x)
        except Exception:
            assert round > 0
            continue
        assert_near(layer, device, x, expected, (removed, changed))
        loaded += 1
    assert loaded >= 2


def rewrite(folder, change):
    from safetensors.torch import load_file, save_file

    for file in folder.glob("*.safetensors"):
        save_file(change(load_file(file)), file, {"format": "pt"})


@pytest.fixture
def saved(torch, transformers, tmp_path):
    """A model, and its folder."""
    model = make(torch, transformers, "qwen3_moe", num_experts_per_tok=2)
    model.save_pretrained(tmp_path)
    return model, tmp_path


@pytest.mark.parametrize("beside", ["shards", "loose file", "macOS", "named file", "patch", "dot"])
def test_files_are_chosen_as_transformers_chooses(torch, transformers, device, saved, beside):
    model, folder = saved
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    block_of(model).experts.down_proj.data.neg_()
    model.save_pretrained(folder / "new", max_shard_size="20KB" if beside == "shards" else "1GB")
    new = folder / "new/model.safetensors"
    if beside == "shards":
        for file in (folder / "new").glob("model*"):
            file.rename(folder / file.name)
    elif beside == "macOS":
        (folder / "._model.safetensors").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X")
    elif beside in ("loose file", "named file"):
        new.rename(folder / "a.safetensors")
        if beside == "named file":
            edit(folder / "config.json", lambda it: it.update(transformers_weights="a.safetensors"))
    else:
        from safetensors.torch import load_file

        start = "./" if beside == "dot" else ""
        files = {
            it: start + ("b" if "down" in it else "a") + ".safetensors" for it in load_file(new)
        }
        single.rename(folder / "a.safetensors")
        new.rename(folder / "b.safetensors")
        index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    x = torch.randn(4, 64).bfloat16()
    expected = expected_of(torch, transformers, folder, x)
    assert_near(moe.Layer.load(folder, 0, device=device), device, x, expected)
    if beside == "macOS":
        single.rename(folder / "weights.safetensors")
        assert_near(moe.Layer.load(folder, 0, device=device), device, x, expected)


def test_a_tensor_that_two_files_give_differently_is_refused(saved, device):
    model, folder = saved
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    block_of(model).experts.down_proj.data.neg_()
    model.save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "b.safetensors")
    with pytest.raises(ValueError, match="a.safetensors: .*down_proj.*b.safetensors has another"):
        moe.Layer.load(folder, 0, device=device)


@pytest.mark.parametrize(
    "name",
    [
        "shared_experts.up_proj.weight",
        "experts.3.down_proj.bias",
        "gate.bias",
        "experts.16.up_proj.weight",
    ],
)
def test_a_tensor_that_would_be_dropped_is_refused(torch, saved, device, name):
    _, folder = saved
    rewrite(folder, lambda it: it | {f"model.layers.0.mlp.{name}": torch.ones(64).bfloat16()})
    for rank in range(2):
        with pytest.raises(ValueError, match=f"{name} has no place"):
            moe.Layer.load(folder, 0, ep=2, rank=rank, device=device)


@pytest.mark.parametrize(
    ("family", "keys", "layer", "cause"),
    [
        ("qwen3_moe", {"mlp_only_layers": [0], "num_hidden_layers": 2}, 0, "layer 0 is dense"),
        ("qwen3_moe", {}, 1, "has no layer 1: its last layer is 0"),
        ("qwen3_moe", {"routed_scaling_factor": 2.0}, 0, "routed_scaling_factor is 2.0, but"),
    ],
)
def test_a_refusal_gives_the_true_cause(
    torch, transformers, device, tmp_path, family, keys, layer, cause
):
    make(torch, transformers, family, **keys).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        moe.Layer.load(tmp_path, layer, device=device)


def test_an_fp32_gate_chooses_as_it_is_stored(torch, transformers, device, saved):
    model, folder = saved
    gate = block_of(model).gate.float().weight.data.normal_(0, 0.15)
    model.save_pretrained(folder)
    edit(folder / "config.json", lambda it: it.update(dtype="bfloat16"))
    x = torch.randn(4000, 64).bfloat16()
    exact, rounded = (
        (x.float() @ it.float().T).topk(2).indices.sort().values for it in (gate, gate.bfloat16())
    )
    x = x[(exact != rounded).any(1)][:4]
    assert len(x) == 4
    assert_near(
        moe.Layer.load(folder, 0, device=device),
        device,
        x,
        expected_of(torch, transformers, folder, x),
    )


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_file_that_changes_under_a_reload_changes_nothing(
    torch, device, saved, monkeypatch, is_cut
):
    model, folder = saved
    layer, x = moe.Layer.load(folder, 0, device=device), torch.randn(4, 64).bfloat16().to(device)
    before, file = layer(x), folder / "model.safetensors"
    block_of(model).experts.down_proj.data.neg_()
    model.save_pretrained(folder)

    class WritesMeanwhile(dict):
        # The loader asks for them once it has checked the headers, and before it reads a tensor.
        def values(self):
            file.write_bytes(file.read_bytes()[: 1 << 10 if is_cut else None])
            return super().values()

    monkeypatch.setattr(layer._share, "tensors", WritesMeanwhile(layer._share.tensors))
    with pytest.raises(ValueError, match="was changed while it was being read"):
        layer.reload(folder, 0)
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize(
    "family", [*FAMILIES, "glm4v_moe_text", "gpt_oss", "minimax", "qwen3_vl_moe_text"]
)
def test_an_absent_size_is_that_of_the_config_class(transformers, tmp_path, family):
    def needed_kernels(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        env = os.environ | {
            "WARPSMITH_ON_MISS": "error",
            "WARPSMITH_CACHE_DIR": str(tmp_path / "cache"),
        }
        command = [
            sys.executable,
            "-m",
            "warpsmith",
            "prewarm",
            "--model",
            tmp_path,
            "--max-tokens",
            "1",
        ]
        return subprocess.run(command, env=env, capture_output=True, text=True).stderr

    # Its defaults have no top-k, and a width that no product takes.
    given = {"deepseek_v2": {"num_experts_per_tok": 6, "moe_intermediate_size": 1408}}.get(
        family, {}
    )
    whole = needed_kernels(transformers.AutoConfig.for_model(family, **given).to_dict())
    assert "is not cached" in whole and needed_kernels({"model_type": family} | given) == whole
