"""Quantises matrices with the libraries that write checkpoints, in a process of their own.

`write(name, matrix)` gives the tensors that the library would save for a module, by the ends of
their names, and the weights that its own dequantiser makes of them.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch

PACKAGES = Path(__file__).parents[2] / ".toolchain/engines"


def _integers(group, symmetric=True):
    kind = {"num_bits": 4, "type": "int", "strategy": "group"}
    return "pack-quantized", kind | {"group_size": group, "symmetric": symmetric}


def _floats(format, bits, strategy, **more):
    return format, {"num_bits": bits, "type": "float", "strategy": strategy, **more}


COMPRESSED = {
    "ct_int4_g32": _integers(32),
    "ct_int4_g64_zp": _integers(64, False),
    "ct_int4_g128": _integers(128),
    "ct_nvfp4": _floats(
        "nvfp4-pack-quantized", 4, "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn"
    ),
    "ct_mxfp4": _floats(
        "mxfp4-pack-quantized", 4, "group", group_size=32, scale_dtype="torch.uint8"
    ),
    "ct_mxfp8": _floats("mxfp8-quantized", 8, "group", group_size=32, scale_dtype="torch.uint8"),
    "ct_fp8_tensor": _floats("float-quantized", 8, "tensor"),
    "ct_fp8_channel": _floats("float-quantized", 8, "channel"),
    "ct_fp8_block": _floats("float-quantized", 8, "block", block_structure=[128, 128]),
}
CONFIGS = {
    name: {
        "quant_method": "compressed-tensors",
        "format": format,
        "ignore": [],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    for name, (format, weights) in COMPRESSED.items()
} | {
    "awq": {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 64,
        "version": "gemm",
        "zero_point": True,
    },
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
    "gptq_zp": {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 128,
        "sym": False,
        "desc_act": False,
    },
    "modelopt_nvfp4": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": [],
    },
    "modelopt_mxfp8": {"quant_method": "modelopt", "quant_algo": "MXFP8"},
    "modelopt_fp8": {"quant_method": "modelopt", "quant_algo": "FP8"},
}


def start():
    """The packers need little of their packages, whose own start-up needs a great deal."""
    sys.path += [str(PACKAGES / "writers"), str(PACKAGES / "common")]
    quantization = "modelopt.torch.quantization"
    for name in [
        *["awq", "awq.modules.linear", "auto_gptq", "auto_gptq.nn_modules"],
        *["modelopt", "modelopt.torch", quantization, f"{quantization}.qtensor"],
    ]:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(PACKAGES.joinpath("writers", *name.split(".")))]
    for name in [
        "awq.utils.utils",
        "modelopt.torch.utils",
        "modelopt.torch.utils.network",
        f"{quantization}.utils.shared_input",
        f"{quantization}.utils.layerwise_calib",
        f"{quantization}.config",
        f"{quantization}.backends.utils",
    ]:
        sys.modules[name] = MagicMock(fp4_compatible=lambda: False, get_best_device=lambda: "cpu")


def write(name, matrix):
    library = {"ct": _compressed_tensors, "awq": _awq, "gptq": _gptq, "modelopt": _modelopt}
    tensors, values = library[name.split("_")[0]](name, matrix)
    return {end: it.contiguous().clone() for end, it in tensors.items()}, values.float()


def _compressed_tensors(name, matrix):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, utils

    format, weights = COMPRESSED[name]
    scheme, state = QuantizationScheme(targets=["Linear"], weights=weights), {"weight": matrix}
    (n, k), how = matrix.shape, scheme.weights
    whole = {"tensor": (n, k), "channel": (1, k), "block": (128, 128)}
    rows, columns = whole.get(how.strategy, (1, how.group_size))
    blocks = matrix.view(n // rows, rows, k // columns, columns)
    if how.strategy == "tensor_group":
        state["weight_global_scale"] = utils.generate_gparam(matrix.min(), matrix.max())
    bounds = [it((1, 3)) for it in (blocks.amin, blocks.amax)]
    bounds = [it.view(1) for it in bounds] if how.strategy == "tensor" else bounds
    found = utils.calculate_qparams(*bounds, how, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = found
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"]


def _rounded(name, matrix):
    """A Linear whose weights lie on a grid, with that grid's scales and zero points."""
    config = CONFIGS[name]
    groups = matrix.float().view(len(matrix), -1, config["group_size"])
    scales = (groups.abs().amax(-1) / 7).half()
    zeros = (
        torch.randint(6, 11, scales.shape) if not config.get("sym") else torch.full(scales.shape, 8)
    )
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    linear = torch.nn.Linear(*matrix.shape[::-1], bias=False)
    linear.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1).half()
    return linear, scales, zeros


def _awq(name, matrix):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    (linear, scales, zeros), group = _rounded(name, matrix), CONFIGS[name]["group_size"]
    it = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
    return it.state_dict(), dequantize_gemm(it.qweight, it.qzeros, it.scales, 4, group).T


def _gptq(name, matrix):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear

    (linear, scales, zeros), (n, k) = _rounded(name, matrix), matrix.shape
    it = QuantLinear(4, CONFIGS[name]["group_size"], k, n, bias=False)
    it.pack(linear, scales, zeros.float(), None)
    return it.state_dict(), it(torch.eye(k, dtype=torch.float16)).T


def _modelopt(name, matrix):
    kind = name.split("_")[1]
    module = importlib.import_module(f"modelopt.torch.quantization.qtensor.{kind}_tensor")
    quantize = getattr(module, f"{kind.upper()}QTensor").quantize
    if kind == "nvfp4":
        codes, scale, second = quantize(matrix, 16)
        more = {"weight_scale_2": second, "input_scale": torch.tensor(0.01)}
        known = {"double_scale": second, "block_sizes": {-1: 16}}
    else:
        (codes, scale), more, known = quantize(matrix), {}, {}
        if kind == "fp8":
            scale, more = scale.float(), {"input_scale": torch.tensor(0.05)}
    values = codes.dequantize(torch.float32, scale=scale, **known)
    return {"weight": codes._quantized_data, "weight_scale": scale} | more, values
