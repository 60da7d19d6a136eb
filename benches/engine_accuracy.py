"""How near each MoE layer's output is to an fp32 reference, inside vLLM or SGLang.

Usage: engine_accuracy.py vllm|sglang FORMAT... [--arguments JSON]

For each format it writes a random model, serves one prompt and a few decoding steps with the stock
back end and with the plug-in, and prints every layer's error under both. bf16 and fp8 are a
Qwen3-MoE, and mxfp4 is a gpt-oss.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from common import dequantize, describe_machine, random_fp8
from safetensors.torch import load_file, save_file
from torch import Tensor

LAYERS, VOCABULARY, HEADS, HEAD = 3, 1024, 8, 128
PROMPT_TOKENS, NEW_TOKENS = 777, 24
# The plug-in's error may be so many times the stock back end's.
LIMIT = 1.1
FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
RECORDS = "ENGINE_ACCURACY_RECORDS"


def write_model(folder: Path, format: str) -> None:
    is_gpt_oss = format == "mxfp4"
    hidden, inner, experts, top_k = (2880, 2880, 16, 4) if is_gpt_oss else (2048, 768, 64, 8)
    tensors: dict[str, Tensor] = {}

    def normal(*shape: int, deviation: float) -> Tensor:
        return (torch.randn(shape, device="cuda") * deviation).bfloat16()

    def linear(name: str, rows: int, columns: int) -> None:
        if format == "fp8":
            pair = random_fp8((rows, columns), 128, columns**-0.5)
            tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"] = pair
        else:
            tensors[f"{name}.weight"] = normal(rows, columns, deviation=columns**-0.5)
        if is_gpt_oss:
            tensors[f"{name}.bias"] = normal(rows, deviation=0.1)

    for name in ("model.embed_tokens", "lm_head"):
        tensors[f"{name}.weight"] = normal(VOCABULARY, hidden, deviation=1)
    norms = {"model.norm": hidden}
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        norms |= {f"{layer}.{it}_layernorm": hidden for it in ("input", "post_attention")}
        for name in "qkv":
            linear(f"{layer}.self_attn.{name}_proj", HEADS * HEAD, hidden)
        linear(f"{layer}.self_attn.o_proj", hidden, HEADS * HEAD)
        if is_gpt_oss:
            tensors[f"{layer}.self_attn.sinks"] = normal(HEADS, deviation=1)
            linear(f"{layer}.mlp.router", experts, hidden)
            for name, n, k in [("gate_up", 2 * inner, hidden), ("down", hidden, inner)]:
                stem, blocks = f"{layer}.mlp.experts.{name}_proj", (experts, n, k // 32)
                tensors[f"{stem}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
                tensors[f"{stem}_scales"] = torch.randint(118, 122, blocks, dtype=torch.uint8)
                tensors[f"{stem}_bias"] = normal(experts, n, deviation=0.1)
            continue
        norms |= {f"{layer}.self_attn.{it}_norm": HEAD for it in "qk"}
        tensors[f"{layer}.mlp.gate.weight"] = normal(experts, hidden, deviation=hidden**-0.5)
        for stem in (f"{layer}.mlp.experts.{index}" for index in range(experts)):
            linear(f"{stem}.gate_proj", inner, hidden)
            linear(f"{stem}.up_proj", inner, hidden)
            linear(f"{stem}.down_proj", hidden, inner)
    tensors |= {f"{name}.weight": torch.ones(size).bfloat16() for name, size in norms.items()}
    save_file(tensors, folder / "model.safetensors")

    config: dict[str, object] = {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "head_dim": HEAD,
        "vocab_size": VOCABULARY,
        "num_experts_per_tok": top_k,
        "dtype": "bfloat16",
    }
    if is_gpt_oss:
        config |= {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
        config |= {"num_local_experts": experts, "quantization_config": {"quant_method": "mxfp4"}}
    else:
        config |= {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
        config |= {"num_experts": experts, "moe_intermediate_size": inner, "norm_topk_prob": True}
    if format == "fp8":
        scheme = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        spared = [f"model.layers.{index}.mlp.gate" for index in range(LAYERS)]
        config["quantization_config"] = {
            "quant_method": "fp8",
            "modules_to_not_convert": ["lm_head", *spared],
            **scheme,
        }
    (folder / "config.json").write_text(json.dumps(config))


def expert_output(tensors: dict[str, Tensor], stem: str, expert: int, x: Tensor) -> Tensor:
    def project(name: str, rows: Tensor) -> Tensor:
        if (blocks := tensors.get(f"{stem}.{name}_blocks")) is not None:
            codes = torch.stack([blocks[expert] & 15, blocks[expert] >> 4], -1).flatten(-2).long()
            scales = torch.exp2(tensors[f"{stem}.{name}_scales"][expert] - 127.0)
            weight = (x.new_tensor(FP4)[codes] * scales[..., None]).flatten(1)
            return rows @ weight.T + tensors[f"{stem}.{name}_bias"][expert]
        weight = tensors[f"{stem}.{expert}.{name}.weight"]
        scales = tensors.get(f"{stem}.{expert}.{name}.weight_scale_inv")
        return rows @ (weight.float() if scales is None else dequantize((weight, scales), 128)).T

    if f"{stem}.down_proj_blocks" not in tensors:
        inner = torch.nn.functional.silu(project("gate_proj", x)) * project("up_proj", x)
        return project("down_proj", inner)
    gate, up = project("gate_up_proj", x).unflatten(1, (-1, 2)).clamp(max=7).unbind(2)
    return project("down_proj", gate * torch.sigmoid(1.702 * gate) * (up.clamp(min=-7) + 1))


def error_of(tensors: dict[str, Tensor], layer: int, top_k: int, x: Tensor, got: Tensor) -> float:
    """The relative error over the tokens whose choice of experts no rounding can change."""
    block = f"model.layers.{layer}.mlp"
    router = f"{block}.router" if f"{block}.router.weight" in tensors else f"{block}.gate"
    logits = torch.nn.functional.linear(
        x, tensors[f"{router}.weight"], tensors.get(f"{router}.bias")
    )
    best, ids = logits.float().topk(top_k + 1)
    is_clear = best[:, -2] - best[:, -1] > 0.04
    weights, expected = best[:, :top_k].softmax(1), torch.zeros_like(x, dtype=torch.float32)
    for expert in range(logits.shape[1]):
        tokens, slots = (ids[:, :top_k] == expert).nonzero().unbind(1)
        rows = expert_output(tensors, f"{block}.experts", expert, x[tokens].float())
        expected.index_add_(0, tokens, rows * weights[tokens, slots, None])
    return float((got - expected)[is_clear].norm() / expected[is_clear].norm())


def record_blocks(folder: Path) -> None:
    """Saves what goes into each MoE block and what comes out, once the engine has started."""
    inputs: list[Tensor] = []
    layers: dict[object, int] = {}

    def is_wanted(module: object) -> bool:
        is_block = type(module).__name__ in ("Qwen3MoeSparseMoeBlock", "MLPBlock")
        return is_block and (folder / "started").exists()

    def before(module: object, arguments: tuple[Tensor, ...]) -> None:
        if is_wanted(module):
            inputs.append(arguments[0].clone())

    def after(module: object, _: object, output: Tensor) -> None:
        if is_wanted(module):
            layer = layers.setdefault(module, len(layers))
            torch.save((inputs[-1], output.clone()), folder / f"{layer}-{len(inputs)}.pt")

    torch.nn.modules.module.register_module_forward_pre_hook(before)
    torch.nn.modules.module.register_module_forward_hook(after)


def serve(engine: str, model: str, arguments: dict[str, Any], records: Path) -> None:
    prompt = torch.randint(VOCABULARY, [PROMPT_TOKENS], generator=torch.manual_seed(0)).tolist()
    # The ranks meet through a file, so that nothing listens on the network.
    meeting = os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{records}/meeting"
    module: Any = importlib.import_module(engine)
    if engine == "vllm":
        executor: Any = importlib.import_module("vllm.v1.executor.uniproc_executor")
        executor.get_distributed_init_method = lambda *_: meeting
        memory = {"kv_cache_memory_bytes": 1 << 28, "gpu_memory_utilization": 0.05}
        usual = {"enforce_eager": True, "max_model_len": 1024, **memory}
        server = module.LLM(model, skip_tokenizer_init=True, **usual | arguments)
        (records / "started").touch()
        sampling = module.SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, temperature=0)
        server.generate({"prompt_token_ids": prompt}, sampling)
    else:
        usual = {"disable_cuda_graph": True, "max_total_tokens": 4096, "nccl_port": 29500}
        server = module.Engine(model_path=model, skip_tokenizer_init=True, **usual | arguments)
        (records / "started").touch()
        sampling = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0}
        server.generate(input_ids=prompt, sampling_params=sampling)
        server.shutdown()


def errors_of(model: Path, records: Path) -> dict[str, float]:
    tensors = load_file(model / "model.safetensors", device="cuda")
    top_k = json.loads((model / "config.json").read_text())["num_experts_per_tok"]
    errors = {}
    for layer in range(LAYERS):
        calls = [torch.load(path) for path in records.glob(f"{layer}-*.pt")]
        for phase, is_prefill in [("prefill", True), ("decode", False)]:
            chosen = [call for call in calls if (len(call[0]) > 1) == is_prefill]
            x, got = (torch.cat(side) for side in zip(*chosen, strict=True))
            errors[f"layer {layer}, {phase}"] = error_of(tensors, layer, top_k, x, got)
    return errors


def compare(engine: str, formats: list[str], arguments: str, root: Path) -> bool:
    servers = {}
    for format in formats:
        (root / format).mkdir()
        write_model(root / format, format)
        for side in "01":
            (records := root / f"{format}-{side}").mkdir()
            env = {RECORDS: records, "WARPSMITH_PLUGIN": side, "WARPSMITH_CACHE_DIR": records}
            env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
            command = [sys.executable, __file__, engine, root / format, "--arguments", arguments]
            with (records / "log").open("w") as log:
                servers[records] = subprocess.Popen(
                    list(map(str, command)),
                    env=os.environ | {name: str(value) for name, value in env.items()},
                    stdout=log,
                    stderr=log,
                )
    failed = [records for records, server in servers.items() if server.wait()]
    for records in failed:
        print(
            f"{records.name} failed:", *(records / "log").read_text().splitlines()[-25:], sep="\n"
        )
    worst = 0.0
    for format in formats:
        sides = [root / f"{format}-{side}" for side in "01"]
        if not set(sides).isdisjoint(failed):
            continue
        if not any(sides[1].rglob("*.kernel")):
            raise SystemExit(f"the plug-in did not take the {format} layers")
        stock, ours = (errors_of(root / format, records) for records in sides)
        if max(stock.values()) > 0.1:
            raise SystemExit(f"the engine does not read the {format} model as the reference does")
        for name in stock:
            worst = max(worst, ratio := ours[name] / stock[name])
            print(f"{format}, {name}: stock {stock[name]:.5f}, ours {ours[name]:.5f}, {ratio:.2f}x")
    return not failed and worst <= LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("formats", nargs="+")
    parser.add_argument("--arguments", default="{}", help="more of the engine's arguments")
    given = parser.parse_args()
    if RECORDS in os.environ:
        serve(
            given.engine, given.formats[0], json.loads(given.arguments), Path(os.environ[RECORDS])
        )
        return
    if unknown := set(given.formats) - {"bf16", "fp8", "mxfp4"}:
        parser.error(f"formats: must be bf16, fp8 or mxfp4, not {unknown}")
    print(describe_machine())
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as root:
        sys.exit(not compare(given.engine, given.formats, given.arguments, Path(root)))


# The processes that an engine spawns import this file too.
if RECORDS in os.environ:
    record_blocks(Path(os.environ[RECORDS]))
if __name__ == "__main__":
    main()
