"""After `preload`, no call builds a kernel."""

import json

import pytest
import warpsmith
from warpsmith import moe

CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 136,
    "moe_intermediate_size": 80,
    "num_experts": 6,
    "num_experts_per_tok": 2,
}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def test_every_token_count_uses_preloaded_kernels(torch, config):
    before = warpsmith.stats()
    count = warpsmith.preload(config, max_tokens=40, tp=2, device=torch.get_default_device())
    loaded = warpsmith.stats()
    assert 0 < loaded.compiled + loaded.cached - before.compiled - before.cached <= count

    shapes = [(6, 40, 136), (6, 40, 136), (6, 136, 40), (6, 136)]
    *experts, gate = (torch.randn(shape).bfloat16() / 8 for shape in shapes)
    layer = moe.Layer(moe.Mlp(*experts), gate=gate, router=moe.Router("softmax", 2))
    x = torch.randn(40, 136).bfloat16()
    whole = layer(x)
    for tokens in (1, 3, 16, 17, 33):
        torch.testing.assert_close(layer(x[:tokens]), whole[:tokens], rtol=0.02, atol=0.02)
    assert warpsmith.stats() == loaded


def test_a_model_that_cannot_be_sharded_is_refused_by_file(torch, config):
    with pytest.raises(ValueError, match=r"config\.json: has 6 experts, .* ep 7"):
        warpsmith.preload(config, ep=7, device=torch.get_default_device())
    with pytest.raises(ValueError, match="^tp: "):
        warpsmith.preload(config, tp=-1)
