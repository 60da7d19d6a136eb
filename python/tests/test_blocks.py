"""Each family's block, as transformers computes it and in both of the forms that it saves."""

import pytest
import warpsmith
from warpsmith import ep, moe

transformers = pytest.importorskip("transformers")
import blocks  # noqa: E402

pytestmark = pytest.mark.slow

GEMMA = {
    "enable_moe_block": True,
    "num_experts": 16,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
# With the keys that their defaults lack, or that turn more of their block on.
FAMILIES = dict.fromkeys(
    """afmoe aria_text axk2 deepseek_v3 deepseek_v32 deepseek_v4 ernie4_5_moe exaone_moe
    flex_olmo glm4_moe glm4_moe_lite glm4v_moe_text glm5_next_text glm_moe_dsa gpt_oss
    granitemoe granitemoe_swa hy_v3 hy_v4 jamba jetmoe kimi_linear laguna mellum
    mimo_v2_flash minimax minimax_m2 minimax_m3_vl_text mistral4 mixtral olmoe
    openai_privacy_filter qwen2_moe qwen3_5_moe_text qwen3_moe qwen3_next
    qwen3_omni_moe_text qwen3_vl_moe_text solar_open""".split(),
    {},
) | {
    "cohere2_moe": {"num_shared_experts": 2},
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
        "attn_config": {"rope_theta": 1e4},
    },
    "deepseek_ocr2_text": {
        "num_experts_per_tok": 2,
        "mlp_layer_types": ["sparse"],
        "num_hidden_layers": 1,
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma_text": GEMMA,
    "dots1": {"n_routed_experts": 16, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gemma4_text": GEMMA,
    "granitemoehybrid": {"mamba_n_heads": 2, "mamba_d_head": 64},
    "granitemoeshared": {"shared_intermediate_size": 40},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv"] * 32},
    "llama4_text": {"num_experts_per_tok": 1},
    "nemotron_h": {"moe_latent_size": 32},
    "qwen4_exp_text": {"layer_types": ["linear_attention"], "num_hidden_layers": 1},
    "step3p5": {
        "num_hidden_layers": 1,
        "mlp_layer_types": ["sparse"],
        "layer_types": ["full_attention"],
        "swiglu_limits": [0.5],
        "swiglu_limits_shared": [0.25],
    },
}


@pytest.fixture
def device(torch):
    torch.set_default_device(None)
    return "cuda" if torch.cuda.is_available() else "cpu"


def config_of(family):
    return blocks.shrunk(transformers.AutoConfig.for_model(family).to_dict()) | FAMILIES[family]


def batch(torch):
    return torch.randn(6, 64).bfloat16(), torch.randint(50, (6,))


def assert_near(got, expected):
    assert (
        (got.cpu() - expected).abs() / expected.square().mean(-1, keepdim=True).sqrt()
    ).max() < 0.04


@pytest.mark.parametrize(("family", "which"), [*((it, 0) for it in FAMILIES), ("deepseek_v4", -1)])
def test_a_block_is_transformers_own(torch, device, tmp_path, family, which):
    config = config_of(family)
    block, (x, ids) = blocks.Block(config, which), batch(torch)
    for is_original in (True, False):
        layer = moe.Layer.load(
            blocks.save(tmp_path, config, block.stored(is_original)), block.index, device=device
        )
        assert_near(layer(x.to(device), token_ids=ids.to(device)), block(x, ids))


@pytest.mark.parametrize(
    "family", ["deepseek_v4", "gemma4_text", "llama4_text", "nemotron_h", "qwen2_moe"]
)
def test_uneven_shares_with_redundant_copies(torch, device, on_ranks, tmp_path, family):
    config = config_of(family)
    block, (x, ids) = blocks.Block(config), batch(torch)
    blocks.save(tmp_path, config, block.stored())
    expected, x, ids, options = (
        block(x, ids),
        x.to(device),
        ids.to(device),
        {"redundant_experts": [0, 0, 5]},
    )
    shares = [
        moe.Layer.load(tmp_path, block.index, ep=3, rank=it, device=device, **options)
        for it in range(3)
    ]
    assert [len(it.experts.up) for it in shares] == [7, 6, 6]
    assert_near(sum(it(x, token_ids=ids).float() for it in shares), expected)

    def rank(group):
        sizes = {
            "top_k": 1 if family == "llama4_text" else 2,
            "hidden": config.get("moe_latent_size", 64),
        }
        exchange, own = (
            ep.Exchange(group, experts=20, max_tokens=3, **sizes),
            slice(3 * group.rank, 3 * group.rank + 3),
        )
        return moe.Layer.load(tmp_path, block.index, exchange=exchange, **options)(
            x[own], token_ids=ids[own]
        )

    assert_near(torch.cat(on_ranks(2, rank, device)), expected)


@pytest.mark.parametrize("family", ["deepseek_v4", "gemma4_text", "nemotron_h"])
def test_the_module_traces_every_step(torch, device, tmp_path, family):
    from warpsmith.nn import Moe

    config = config_of(family)
    block, (x, ids) = blocks.Block(config), batch(torch)
    module = Moe(
        moe.Layer.load(blocks.save(tmp_path, config, block.stored()), block.index, device=device)
    )
    traced = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_near(traced(x[None].to(device), token_ids=ids[None].to(device))[0], block(x, ids))


def test_kimi_k3_with_its_latent_norm_and_its_activation(torch, device, tmp_path):
    config = config_of("kimi_linear") | {
        "routed_expert_hidden_size": 32,
        "latent_moe_use_norm": True,
    }
    config |= {
        "hidden_act": "situ",
        "activation_situ_beta": 0.5,
        "activation_situ_linear_beta": 0.75,
    }
    block, (x, _) = blocks.KimiK3(config), batch(torch)
    blocks.save(tmp_path, config, block.stored())
    assert_near(moe.Layer.load(tmp_path, block.index, device=device)(x.to(device)), block(x))
    with pytest.raises(ValueError, match="latent_moe_use_norm normalises the sum of all experts"):
        moe.Layer.load(tmp_path, block.index, ep=2, device=device)


def test_gemmas_gate_reads_other_rows_than_its_experts(torch, device, tmp_path):
    config = config_of("gemma4_text")
    block, x, other = blocks.Block(config), batch(torch)[0], batch(torch)[0]
    layer = moe.Layer.load(blocks.save(tmp_path, config, block.stored()), 0, device=device)
    *_, weights, ids = block.parts["router"](other.float())
    assert_near(
        layer(x.to(device), gate_input=other.to(device)),
        block.parts["experts"](x.float(), ids, weights),
    )


def test_an_unknown_model_type_is_read_as_a_named_family(torch, device, tmp_path):
    config = config_of("deepseek_v3")
    block, (x, _) = blocks.Block(config), batch(torch)
    blocks.save(tmp_path, config | {"model_type": "next_year"}, block.stored())
    with pytest.raises(ValueError, match="next_year.*family"):
        moe.Layer.load(tmp_path, block.index, device=device)
    assert_near(
        moe.Layer.load(tmp_path, block.index, device=device, family="deepseek_v3")(x.to(device)),
        block(x),
    )
    with pytest.raises(ValueError, match="family.*nonesuch"):
        warpsmith.preload(tmp_path, device=device, family="nonesuch")
