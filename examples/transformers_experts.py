"""Tokens per second of a Qwen3-MoE model with random weights: Warpsmith's experts and grouped_mm.

Its layers are those of Qwen3-30B-A3B, but fewer. It needs a GPU.
"""

import statistics
import time

import torch
import warpsmith
from transformers import AutoConfig, AutoModelForCausalLM

LAYERS, ROUNDS = 8, 9
SIDES = "warpsmith", "grouped_mm"

warpsmith.register_transformers()
config = AutoConfig.for_model(
    "qwen3_moe",
    num_hidden_layers=LAYERS,
    hidden_size=2048,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def seconds(side: str, tokens: torch.Tensor) -> float:
    model.set_experts_implementation(side)
    torch.cuda.synchronize()
    start = time.perf_counter()
    with torch.inference_mode():
        model(tokens, use_cache=False, logits_to_keep=1)
    torch.cuda.synchronize()
    return time.perf_counter() - start


print(f"{torch.cuda.get_device_name()}, {LAYERS} layers, tokens per second")
for batch, length in [(1, 1), (64, 1), (1, 1024), (4, 2048)]:
    tokens = torch.randint(config.vocab_size, (batch, length), device="cuda")
    # The sides take turns, and the median leaves out the first call's compile.
    rounds = [[seconds(side, tokens) for side in SIDES] for _ in range(ROUNDS)]
    rates = [batch * length / statistics.median(times) for times in zip(*rounds, strict=True)]
    print(
        f"{batch:3} x {length:4}:",
        *(f"{side} {rate:9.0f}" for side, rate in zip(SIDES, rates, strict=True)),
    )
