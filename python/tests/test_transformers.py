"""Whole models of transformers, with their experts on Warpsmith."""

import copy

import pytest
import warpsmith

COMMON = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 64,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
    },
    "gpt_oss": {"num_local_experts": 4},
}


@pytest.fixture
def model(torch):
    transformers = pytest.importorskip("transformers")
    warpsmith.register_transformers()

    def make(family, dtype=torch.bfloat16, **changes):
        config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)
        made = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, experts_implementation="warpsmith"
        )
        for name, parameter in made.named_parameters():
            if name.endswith("proj_bias"):
                parameter.data.normal_(0, 0.5)
        return made.eval()

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_the_eager_experts(torch, model, family):
    ours, tokens = model(family), torch.randint(64, (2, 9))
    eager = copy.deepcopy(ours)
    eager.set_experts_implementation("eager")

    # A rounding could tip a router, so both take the experts that the first model chose.
    chosen, hooks = (
        [],
        {
            ours: lambda _, given: chosen.append(given[1:]),
            eager: lambda _, given: (given[0], *chosen.pop(0)),
        },
    )
    for it, hook in hooks.items():
        for layer in it.model.layers:
            layer.mlp.experts.register_forward_pre_hook(hook)
    with torch.inference_mode():
        got, expected = (it(tokens).logits.float() for it in hooks)
    assert not torch.equal(got, expected), "both ran the same experts"
    assert (got - expected).abs().max() < 2**-5 * expected.abs().max()
    assert (got - expected).norm() < 2**-6 * expected.norm()
    for (name, value), same in zip(
        ours.state_dict().items(), eager.state_dict().values(), strict=True
    ):
        assert torch.equal(value, same), name


def test_experts_compile_whole_and_see_new_weights(torch, model):
    experts = model("gpt_oss").model.layers[0].mlp.experts
    given = torch.randn(5, 128).bfloat16(), torch.randint(5, (5, 2)), torch.rand(5, 2).bfloat16()
    with torch.no_grad():
        compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")(*given)
        assert torch.equal(compiled, experts(*given)) and compiled.any()
        experts.down_proj.zero_()
        experts.down_proj_bias.zero_()
        assert not experts(*given).any()


def test_what_it_cannot_run_is_refused(torch, model):
    tokens = torch.randint(64, (1, 3))
    with pytest.raises(ValueError, match="not torch.float32"):
        model("mixtral", torch.float32)(tokens)
    with pytest.raises(NotImplementedError, match="not ReLU"):
        model("mixtral", hidden_act="relu")(tokens)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        model("mixtral")(tokens).logits.sum().backward()


def experts_of(torch, name, **settings):
    import transformers

    module = __import__(f"transformers.models.{name}.modeling_{name}", fromlist=[""])
    (kind,) = [it for key, it in vars(module).items() if key.endswith("Experts")]
    sizes = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}
    config = transformers.AutoConfig.for_model(name, **sizes, num_local_experts=8, **settings)
    config._experts_implementation = "warpsmith"
    warpsmith.register_transformers()
    experts = kind(config).bfloat16().requires_grad_(False)
    for parameter in experts.parameters():
        parameter.normal_(0, 1)
    return experts


def tokens_for(torch, count):
    ids = torch.stack([torch.randperm(8)[:2] for _ in range(count)])
    return torch.randn(count, 64).bfloat16(), ids, torch.rand(count, 2)


@pytest.mark.parametrize("name", ["deepseek_v4", "gpt_oss", "openai_privacy_filter"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_clamps_are_found_by_what_they_do_and_parameters_stay_savable(torch, name, tokens):
    experts, (x, ids, weights) = experts_of(torch, name), tokens_for(torch, tokens)
    for limit in (experts.limit, 2.5):
        experts.limit = limit
        eager = copy.deepcopy(experts).float()
        eager.config._experts_implementation = "eager"
        expected = eager(x.float(), ids, weights)
        assert (experts(x, ids, weights) - expected).norm() < 0.01 * expected.norm()
    assert all(parameter.is_contiguous() for parameter in experts.parameters())


@pytest.mark.parametrize("activation", ["ungated", "capped", "situ", "situ of the gate alone"])
def test_the_activations_of_nemotron_step_and_kimi_are_found(torch, activation):
    def situ(gate, up):
        return (
            2
            * torch.tanh(gate / 2)
            * gate.sigmoid()
            * (up if "alone" in activation else 3 * torch.tanh(up / 3))
        )

    def capped(gate, up):
        return torch.nn.functional.silu(gate).clamp(max=1.5) * up.clamp(-1.5, 1.5)

    experts, given = (
        experts_of(torch, "nemotron_h" if activation == "ungated" else "mixtral"),
        tokens_for(torch, 9),
    )
    if activation != "ungated":
        from transformers.integrations.moe import use_experts_implementation

        @use_experts_implementation
        class Experts(type(experts)):
            def _apply_gate(self, both):
                return (capped if activation == "capped" else situ)(*both.chunk(2, -1))

            def forward(self, x, ids, weights):
                hidden = self._apply_gate(torch.einsum("tsnk,tk->tsn", self.gate_up_proj[ids], x))
                return torch.einsum("ts,tsnk,tsk->tn", weights, self.down_proj[ids], hidden)

        experts.__class__ = Experts
    eager = copy.deepcopy(experts).float()
    eager.config._experts_implementation = "eager"
    expected = eager(given[0].float(), *given[1:])
    assert (experts(*given) - expected).norm() < 0.01 * expected.norm()


def test_a_step_that_is_not_performed_is_refused_whatever_the_class_is_called(torch):
    from transformers.integrations.moe import use_experts_implementation

    plain, given = experts_of(torch, "mixtral"), tokens_for(torch, 3)
    for step in (lambda self, y: y * self.scale, lambda self, y: y.clamp(max=100)):

        @use_experts_implementation
        class GptOssExperts(type(plain)):
            def forward(self, *arguments, step=step):
                return step(self, type(plain).forward.__wrapped__(self, *arguments))

        experts = GptOssExperts(plain.config).bfloat16()
        experts.scale = torch.nn.Parameter(torch.ones(64))
        with pytest.raises(NotImplementedError, match="has a step that Warpsmith does not perform"):
            experts(*given)
    plain.has_post_expert_norm = True
    with pytest.raises(NotImplementedError, match="has_post_expert_norm"):
        plain(*given)
