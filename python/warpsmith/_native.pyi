from torch import Tensor

from ._torch import Operand
from .moe import Mlp, Router

__version__: str

class Error(RuntimeError): ...

def stats() -> tuple[int, int, int, int, int, int, float]: ...
def preload(config: str, max_tokens: int, ep: int, tp: int, like: Tensor) -> int: ...
def gemm(
    a: Operand,
    b: Operand,
    up: Operand | None,
    out: Operand,
    groups: tuple[Tensor | None, Tensor | None, Tensor | None],
    expected_rows: int | None,
    sms: int | None,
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
    weights: Tensor,
    shared: Tensor | None,
    out: Tensor,
    sms: int | None,
) -> None: ...
def workspace_bytes(experts: Mlp, shared: Mlp | None, tokens: int, top_k: int) -> int: ...
def layer(
    experts: Mlp,
    shared: Mlp | None,
    x: Operand,
    routing: tuple[Tensor, Router] | tuple[Tensor, Tensor, Tensor | None],
    out: Tensor,
    workspace: Tensor,
    sms: int | None,
) -> None: ...
