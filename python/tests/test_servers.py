"""The README's commands for serving, on a small random model that has the name of the README's."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from engines.offline import OFFLINE

pytestmark = pytest.mark.slow

README = Path(__file__).parents[2] / "README.md"
SERVE = Path(__file__).with_name("engines") / "serve.py"
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
PORTS = {"vllm": 8000, "sglang": 30000}
WORDS, NEW_TOKENS = 1024, 16
# In PyTorch, rounding the activations to FP8 gives up to 0.12, and swapping experts 0.5 or more.
TOLERANCE = 0.3


def write_tokenizer(folder):
    """Each token is its own number, so that an answer's text gives the ids."""
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({str(it): it for it in range(WORDS)}, unk_token="0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def write_model(torch, fp8, folder):
    """Writes a checkpoint in block FP8, and returns the fp32 model that it stands for."""
    import transformers
    from safetensors.torch import load_file, save_file

    config = transformers.Qwen3MoeConfig(
        vocab_size=WORDS,
        hidden_size=512,
        moe_intermediate_size=768,
        num_experts=16,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=128,
        max_position_embeddings=1024,
    )
    kind, file = transformers.Qwen3MoeForCausalLM, folder / "model.safetensors"
    kind(config).bfloat16().save_pretrained(folder)
    stored = {name: it.clone() for name, it in load_file(file).items()}
    real = dict(stored)
    for name in filter(lambda name: name.endswith("_proj.weight"), real):
        # So that the experts, rather than attention, decide the logits.
        gain = 16 if "down_proj" in name else 1
        stored[name], stored[f"{name}_scale_inv"] = pair = fp8.quantize(real[name] * gain)
        real[name] = fp8.dequantize(pair)
    save_file(stored, file)
    settings = json.loads((folder / "config.json").read_text())
    gates = [name.removesuffix(".weight") for name in stored if name.endswith(".gate.weight")]
    settings["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", *gates],
    }
    (folder / "config.json").write_text(json.dumps(settings))
    return kind.from_pretrained(None, config=config, state_dict=real, dtype=torch.float32)


def serve(engine, command, request, folder):
    """The server's completions, and its log."""
    caches = ["XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR"]
    env = os.environ | OFFLINE | {name: str(folder / name) for name in caches}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    command += " " + os.environ.get("WARPSMITH_TEST_SERVER_FLAGS", "")
    log = folder / "server.log"
    with log.open("w") as errors:
        done = subprocess.run(
            [*ISOLATED, sys.executable, SERVE, str(PORTS[engine]), command],
            input=json.dumps(request).encode(),
            stdout=subprocess.PIPE,
            stderr=errors,
            cwd=folder,
            env=env,
        )
    assert done.returncode == 0, log.read_text()
    return sorted(json.loads(done.stdout)["choices"], key=lambda it: it["index"]), log.read_text()


def errors_of(torch, model, prompt, completion):
    """Of each new token's log-probability, as a share of the spread of the model's logits."""
    new = [int(it) for it in completion["logprobs"]["tokens"]]
    assert len(new) == NEW_TOKENS
    with torch.no_grad():
        logits = model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(NEW_TOKENS), new]
    return (torch.tensor(completion["logprobs"]["token_logprobs"]) - expected).abs() / logits.std()


@pytest.mark.parametrize("engine", PORTS)
def test_the_readmes_command_serves_and_restarts(engine, gpu, torch, fp8, tmp_path):
    if not importlib.util.find_spec(engine):
        pytest.skip(f"needs {engine}")
    if subprocess.run([*ISOLATED, "true"]).returncode != 0:
        pytest.skip("needs namespaces, to keep the server off the network")
    (command,) = re.findall(rf"^WARPSMITH_PLUGIN=1 .*{engine}.*", README.read_text(), re.MULTILINE)
    name = command.split()[-1]
    # The GPU's memory is the server's.
    torch.set_default_device("cpu")
    model = write_model(torch, fp8, tmp_path / name)
    write_tokenizer(tmp_path / name)
    prompts = [torch.randint(WORDS, (length,)).tolist() for length in (1, 2, 7, 33, 130, 600)]
    request = {"model": name, "prompt": prompts, "max_tokens": NEW_TOKENS, "logprobs": 1}

    # The second start loads what the first has compiled.
    for _ in range(2):
        completions, log = serve(engine, command, request | {"ignore_eos": True}, tmp_path)
        assert "Warpsmith runs the block fp8 experts" in log and "Warpsmith leaves" not in log
        assert "DeepGEMM warmup:" not in log
        for prompt, completion in zip(prompts, completions, strict=True):
            assert errors_of(torch, model, prompt, completion).median() < TOLERANCE
