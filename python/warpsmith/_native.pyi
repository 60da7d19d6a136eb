import os
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias, final

from torch import Tensor
from typing_extensions import Self

from ._activations import Activation
from ._latent import Latent
from ._mlp import Mlp
from ._router import Router
from ._torch import Operand
from ._weights import Weights

_Options: TypeAlias = tuple[int | None, bool]
_Spread: TypeAlias = tuple[Exchange | None, tuple[Tensor | None, Tensor | None, Tensor | None]]
_Steps: TypeAlias = tuple[Tensor | None, Latent | None, bool]
_Parts: TypeAlias = tuple[Mlp, Mlp | None, tuple[int, int] | None, _Steps | None, _Spread]
_Reading: TypeAlias = tuple[str | None, list[int], bool | None, bool]
_Pair: TypeAlias = tuple[Tensor, Tensor | None]
_Gate: TypeAlias = tuple[
    Literal["gate"],
    tuple[Tensor, Tensor | None, tuple[Tensor, float] | None],
    tuple[Tensor | None, Tensor | None],
    Router,
]
_Routing: TypeAlias = _Gate | tuple[Literal["given"], Tensor, Tensor, Tensor | None]

__version__: str

class Error(RuntimeError):
    """A compiler, driver, device or kernel is missing, or has failed."""

class RankError(Error):
    """The rank in the attribute `rank` has died, stalled, failed or disagreed."""

    rank: int

@final
class Memory:
    @property
    def address(self) -> int: ...

@final
class Group:
    def __new__(
        cls, like: Tensor, seconds: tuple[float, float], all_gather: Callable[[bytes], list[bytes]]
    ) -> Self: ...
    @staticmethod
    def of_threads(likes: list[Tensor], seconds: tuple[float, float]) -> list[Group]: ...
    def max_blocks(self) -> int: ...
    def rank_size_and_nodes(self) -> tuple[int, int, int]: ...
    def check(self) -> None: ...
    def zeros(self, like: Tensor, bytes: int, dtype: str, shape: str) -> Memory: ...

@final
class Collectives:
    def __new__(cls, group: Group, like: Tensor, settings: Mapping[str, object]) -> Self: ...
    def scratch_bytes(self) -> int: ...
    def all_reduce(self, input: Tensor, out: Tensor, dtype: str | None) -> None: ...
    def all_reduce_norm(
        self, input: Tensor, residual: Tensor, norm: tuple[Tensor, float, float], out: Operand
    ) -> None: ...
    def reduce_scatter(self, input: Tensor, out: Tensor, dtype: str | None) -> None: ...
    def all_gather(
        self, input: Tensor, out: Tensor, bytes: tuple[Tensor, Tensor], dtype: str
    ) -> None: ...
    def barrier(self, like: Tensor) -> None: ...

@final
class Peers:
    def __new__(cls, group: Group, tensor: Tensor) -> Self: ...

@final
class Kernel:
    @staticmethod
    def open(path: str | os.PathLike[str]) -> Kernel: ...
    @staticmethod
    def from_source(source: str) -> Kernel: ...
    def outline(self) -> str: ...
    def launch(self, grid: object, /, *positional: object, **named: object) -> None: ...

@final
class Epilogue:
    @staticmethod
    def open(path: str | os.PathLike[str]) -> Epilogue: ...
    @staticmethod
    def from_source(source: str) -> Epilogue: ...

def dtype_name(name: str) -> str: ...

@final
class Half:
    def finish(self, like: Tensor) -> None: ...

@final
class Exchange:
    def __new__(cls, group: Group, like: Tensor, sizes: Mapping[str, object]) -> Self: ...
    def set_bound(self, tokens: int) -> None: ...
    def bytes_and_capacity(self) -> tuple[int, int]: ...
    def area(self, is_contiguous: bool) -> tuple[int, list[int]]: ...
    def dispatch(
        self,
        given: tuple[_Pair, Tensor],
        results: tuple[_Pair, Tensor, tuple[Tensor, Tensor, Tensor | None]],
        optional: tuple[Tensor | None, ...],
        flags: tuple[bool, bool],
    ) -> Half | None: ...
    def combine(
        self,
        given: tuple[Tensor, Tensor | None, tuple[Tensor, Tensor, Tensor | None]],
        out: _Pair,
        optional: tuple[Tensor | None, ...],
        is_split: bool,
    ) -> Half | None: ...

@final
class ThroughputExchange:
    def __new__(cls, group: Group, like: Tensor, settings: Mapping[str, object]) -> Self: ...
    def bytes_and_table_len(self) -> tuple[int, int]: ...
    def lay_out(self, ids: Tensor, alignment: int, places: Tensor, table: Tensor) -> None: ...
    def dispatch(
        self,
        x: Operand,
        fields: tuple[Tensor, Tensor, Tensor, bool],
        out: Operand,
        ids: Tensor | None,
        weights: tuple[Tensor, Tensor] | None,
    ) -> None: ...
    def combine(
        self,
        rows: Tensor,
        fields: tuple[Tensor, Tensor, Tensor, bool],
        out: Tensor,
        biases: Sequence[Tensor],
        weights: tuple[Tensor, Tensor] | None,
    ) -> None: ...

@final
class Table:
    def __new__(
        cls, group: Group, like: Tensor, dtype: str, shape: tuple[int, int], on_host: bool
    ) -> Self: ...
    def write(self, first: int, values: Tensor) -> None: ...
    def fetch(
        self,
        tensors: tuple[Tensor, Tensor],
        scales: tuple[Tensor, Tensor] | None,
        invalid: Tensor | None,
        manner: tuple[int | None, bool],
    ) -> Half | None: ...

def exchange_bytes(sizes: Mapping[str, object], ranks: int, nodes: int) -> int: ...
def prepare(layer: _Parts, gate: _Routing | None, like: Tensor, options: _Options) -> None: ...
def stats() -> tuple[int, int, int, int, int, int, float]: ...
def preload(
    config: str,
    reading: _Reading,
    ranks: tuple[int, int],
    max_tokens: int,
    batch_invariant: bool,
    like: Tensor,
) -> int: ...
def before_fork() -> None: ...
def after_fork() -> None: ...
def load(
    folder: str,
    reading: _Reading,
    ranks: tuple[int, int, bool],
    layer_and_rank: tuple[int, int],
    loaded: str | None,
    like: Tensor,
    place: Callable[[list[tuple[str, str, list[int]]], str], list[Tensor]],
) -> None: ...
def mxfp4_quantize(x: Tensor, rule: str, codes: Tensor, scales: Tensor) -> None: ...
def mxfp4_dequantize(codes: Tensor, scales: Tensor, out: Tensor) -> None: ...
def mxfp4_unpack(packed: Tensor, codes: Tensor, scales: Tensor) -> None: ...
def packed_shape(format: tuple[str, str], n: int, k: int) -> list[int]: ...
def pack_codes(
    format: tuple[str, str],
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    written: tuple[Tensor | None, Tensor] | None,
    out: Tensor,
) -> None: ...
def gemm(
    a: Operand,
    b: Weights,
    out: Operand,
    epilogue: tuple[Weights | None, Activation, Tensor | None, Tensor | None, object],
    groups: tuple[Tensor | None, Tensor | None, Tensor | None],
    expected_rows: int | None,
    options: _Options,
) -> None: ...
def quantize(x: Tensor, out: Operand, sms: int | None) -> None: ...
def to_fnuz(source: Operand, converted: Operand) -> None: ...
def emulate(target: str | None) -> None: ...
def imagine(target: str | None) -> str | None: ...
def preload_on(like: Tensor | None) -> None: ...
def command(host: list[str], arguments: list[str]) -> int: ...
def target_of(name: str, tensor: Tensor) -> str: ...
def takes_fnuz(name: str, tensor: Tensor) -> bool: ...
def pack(source: Tensor, packed: Tensor) -> None: ...
def route(
    router: Router,
    logits: Tensor,
    token_ids: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    sms: int | None,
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
def mlp(fields: Mlp, x: Operand, out: Operand, workspace: Tensor, options: _Options) -> None: ...
def masked_mlp(
    fields: Mlp,
    x: Operand,
    groups: tuple[Tensor, int | None],
    out: Operand,
    workspace: Tensor,
    options: _Options,
) -> None: ...
def workspace_bytes_for(
    tokens: int, top_k: int, sizes: tuple[int, int, int], has_shared_experts: bool
) -> int: ...
def workspace_bytes(layer: _Parts, tokens: int, top_k: int) -> int: ...
def layer(
    fields: _Parts,
    x: Operand,
    choice: _Routing,
    weighting: tuple[bool, float],
    out: Operand,
    workspace: Tensor,
    options: _Options,
) -> None: ...
