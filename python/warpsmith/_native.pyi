from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

from ._gemm import Activation
from ._torch import Operand, Weights
from .moe import Mlp, Router

Options: TypeAlias = tuple[int | None, bool]
Parts: TypeAlias = tuple[Mlp, Mlp | None, tuple[int, int] | None]
Routing: TypeAlias = (
    tuple[tuple[Tensor, Tensor | None], Router] | tuple[Tensor, Tensor, Tensor | None]
)

__version__: str

class Error(RuntimeError): ...

def stats() -> tuple[int, int, int, int, int, int, float]: ...
def preload(
    config: str, ranks: tuple[int, int], max_tokens: int, batch_invariant: bool, like: Tensor
) -> int: ...
def load(
    folder: str,
    ranks: tuple[int, int],
    layer_and_rank: tuple[int, int],
    like: Tensor,
    place: Callable[[str, str, list[int]], Tensor],
) -> str: ...
def mxfp4_quantize(x: Tensor, rule: str, codes: Tensor, scales: Tensor) -> None: ...
def mxfp4_dequantize(codes: Tensor, scales: Tensor, out: Tensor) -> None: ...
def mxfp4_pack(codes: Tensor, scales: Tensor, out: Tensor) -> None: ...
def mxfp4_packed_shape(n: int, k: int) -> list[int]: ...
def gemm(
    a: Operand,
    b: Weights,
    out: Operand,
    epilogue: tuple[Weights | None, Activation, Tensor | None, Tensor | None],
    groups: tuple[Tensor | None, Tensor | None, Tensor | None],
    expected_rows: int | None,
    options: Options,
) -> None: ...
def quantize(x: Tensor, out: Operand, sms: int | None) -> None: ...
def to_fnuz(source: Operand, converted: Operand) -> None: ...
def emulate(target: str | None) -> None: ...
def takes_fnuz(name: str, tensor: Tensor) -> bool: ...
def pack(source: Tensor, packed: Tensor) -> None: ...
def route(
    router: Router, logits: Tensor, ids: Tensor, weights: Tensor, sms: int | None
) -> None: ...
def sort(
    ids: Tensor, rows: Tensor, ends: Tensor, invalid_ids: Tensor | None, sms: int | None
) -> None: ...
def scatter(x: Operand, rows: Tensor, out: Operand, sms: int | None) -> None: ...
def combine(
    sorted: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    shared: Tensor | None,
    out: Operand,
    sms: int | None,
) -> None: ...
def mlp_workspace_bytes(mlp: Mlp, tokens: int) -> int: ...
def mlp(mlp: Mlp, x: Operand, out: Operand, workspace: Tensor, options: Options) -> None: ...
def workspace_bytes(layer: Parts, tokens: int, top_k: int) -> int: ...
def layer(
    layer: Parts,
    x: Operand,
    routing: Routing,
    is_weighted: bool,
    out: Operand,
    workspace: Tensor,
    options: Options,
) -> None: ...
