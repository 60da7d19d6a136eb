"""One MoE block of a transformers model with random weights, and the checkpoint that holds it."""

import importlib
import json
import re

import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

# Whichever of these a config has are set, so that its block is small.
SIZES = {
    "hidden_size": 64,
    "d_model": 64,
    "intermediate_size": 48,
    "ffn_hidden_size": 48,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 40,
    "shared_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 40,
    "share_expert_dim": 40,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 50,
    "pad_token_id": 0,
    **dict.fromkeys(
        ["num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"], 16
    ),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "moe_top_k", "top_k_experts"], 2),
}
# The modules of a decoder layer that can be part of its block.
PARTS = "mlp", "block_sparse_moe", "feed_forward", "ffn", "mixer", "shared_mlp", "router", "experts"


def shrunk(config, sizes=SIZES):
    """Of a config as a dictionary, with its sections."""
    return {
        key: shrunk(it, sizes)
        if key in ("text_config", "ffn_config")
        else sizes.get(key, it)
        if it
        else it
        for key, it in config.items()
    }


def _model_class(config):
    """One that takes this very config: with a head if there is one, as checkpoints have."""
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    stem = type(config).__name__.removesuffix("Config")
    names = [stem + it for it in ("ForCausalLM", "ForConditionalGeneration", "Model")]
    names += [f"{stem.removesuffix('Text')}{it}TextModel" for it in ("Encoder", "Thinker")]
    return next(getattr(module, name) for name in names if hasattr(module, name))


def _is_sparse(module):
    return any(
        it.dim() == 3 and "conv" not in name or "experts." in name
        for name, it in module.named_parameters()
    )


class Block:
    """The model stays on the meta device, except for the block of its `which`th sparse layer."""

    def __init__(self, config, which=0):
        config = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(
            json.loads(json.dumps(config))
        )
        config._experts_implementation = "eager"
        with torch.device("meta"):
            self.model = _model_class(config)(config).eval()
        layers = [
            (name, layer)
            for name, layer in self.model.named_modules()
            if re.search(r"(layers|blocks)\.\d+$", name)
            and any(_is_sparse(it) for key, it in layer.named_children() if key in PARTS)
        ]
        self.prefix, layer = layers[which]
        self.index = int(self.prefix.rpartition(".")[2])
        self.parts = {key: it for key, it in layer.named_children() if key in PARTS}
        # Gemma's dense MLP is no part of the block.
        if "router" in self.parts:
            del self.parts["mlp"]
        for part in self.parts.values():
            part.to_empty(device="cpu").float().requires_grad_(False)
        for name, tensor in self.tensors().items():
            if name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, : tensor.shape[1]])
            else:
                size = tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 0.3
                tensor.copy_((torch.randn(tensor.shape) * size + ("scale" in name)).bfloat16())

    def tensors(self):
        return {
            f"{self.prefix}.{key}.{name}": tensor
            for key, part in self.parts.items()
            for name, tensor in part.state_dict().items()
        }

    def stored(self, is_original=True):
        """As the family's own checkpoints have them, or as transformers keeps them."""
        tensors = {
            name: it.bfloat16() if it.is_floating_point() else it
            for name, it in self.tensors().items()
        }
        return revert_weight_conversion(self.model, tensors) if is_original else tensors

    def quantized(self, write, spared=()):
        """Its tensors with each expert's matrices as `write` stores them. It takes their values."""
        stored = {}
        for name, tensor in self.tensors().items():
            if not re.search(r"experts?\.\w+_proj(\.weight)?$", name) or any(
                it in name for it in spared
            ):
                stored[name] = tensor.bfloat16() if tensor.is_floating_point() else tensor
                continue
            prefix, _, projection = name.removesuffix(".weight").rpartition(".")
            stems = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
            owners = (
                {f"{prefix}.{index}": it for index, it in enumerate(tensor)}
                if tensor.dim() == 3
                else {prefix: tensor}
            )
            for owner, matrices in owners.items():
                for stem, matrix in zip(stems, matrices.chunk(len(stems)), strict=True):
                    tensors, values = write(matrix)
                    matrix.copy_(values)
                    stored |= {f"{owner}.{stem}.{end}": it for end, it in tensors.items()}
        return stored

    def __call__(self, x, token_ids=None):
        x = x.float()
        if "router" in self.parts:
            *_, weights, ids = self.parts["router"](x)
            return self.parts["experts"](x, ids, weights)
        total = 0
        for part in self.parts.values():
            more = [token_ids[None]] if getattr(part, "is_hash", False) else []
            result = part(x[None].clone(), *more)
            total = total + (result[0] if isinstance(result, tuple) else result).view(x.shape)
        return total


class KimiK3(Block):
    """transformers lacks its latent space and its activation, which follow vLLM's model here."""

    def __init__(self, config):
        width, hidden = config["routed_expert_hidden_size"], config["hidden_size"]
        super().__init__(config | {"hidden_act": "silu"})
        (block,), self.config = self.parts.values(), config
        experts = block.experts
        experts.gate_up_proj.data = experts.gate_up_proj[..., :width].contiguous()
        experts.down_proj.data = experts.down_proj[:, :width].contiguous()
        block.routed_expert_down_proj = torch.nn.Linear(hidden, width, bias=False)
        block.routed_expert_up_proj = torch.nn.Linear(width, hidden, bias=False)
        block.routed_expert_norm = torch.nn.RMSNorm(width, config["rms_norm_eps"])
        block.routed_expert_norm.weight.data.uniform_(0.5, 2)
        block.requires_grad_(False).bfloat16().float()

    def situ(self, gate, up):
        beta, linear = (self.config[f"activation_situ_{it}"] for it in ("beta", "linear_beta"))
        return (
            beta * torch.tanh(gate / beta) * torch.sigmoid(gate) * linear * torch.tanh(up / linear)
        )

    def __call__(self, x, token_ids=None):
        (block,), x = self.parts.values(), x.float()
        *_, weights, ids = block.gate(x)
        both = torch.einsum(
            "tsnk,tk->tsn", block.experts.gate_up_proj[ids], block.routed_expert_down_proj(x)
        )
        routed = torch.einsum(
            "ts,tsnk,tsk->tn", weights, block.experts.down_proj[ids], self.situ(*both.chunk(2, -1))
        )
        shared = block.shared_experts
        shared = shared.down_proj(self.situ(shared.gate_proj(x), shared.up_proj(x)))
        return block.routed_expert_up_proj(block.routed_expert_norm(routed)) + shared


def save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: it.contiguous().clone() for name, it in tensors.items()},
        folder / "model.safetensors",
    )
    return folder
