"""A mixture-of-experts layer: `Layer` as one call, on one GPU or several, and its stages."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import _native
from ._allocate import new_operand, new_workspace, result_type
from ._calls import calls, is_compiling
from ._checkpoint import Share, reading
from ._latent import Latent
from ._mlp import Mlp
from ._router import Router
from ._torch import Operand, Out, require_counts, torch, values_of

if TYPE_CHECKING:
    from torch import Tensor, device, dtype

    from .ep import Exchange

__all__ = [
    "Latent",
    "Layer",
    "Mlp",
    "Router",
    "combine",
    "route",
    "scatter",
    "sort",
    "workspace_bytes",
]


class Layer:
    """Routed experts, and optionally shared ones.

    It keeps the tensors that it is given and no other state, so weights can be overwritten between
    calls or replays. With `gate` ([experts, hidden], of the tokens' type or float32) and `router`
    it routes for itself.

    Args:
        gate_bias: [experts], added to the gate's logits.
        gate_norm: The weight, [hidden], and the epsilon of an RMSNorm of the gate's input.
        shared_gate: [hidden]. The shared experts' result is multiplied by the sigmoid of each
            token's product with it, as in Qwen.
        weight_on_input: The routing weight multiplies an expert's input and not its result, as in
            Llama 4. It needs a top_k of 1.
        part_of: The id of its first expert, and how many the model has. Routing then covers all,
            and the others add nothing.
        weighted: Whether the experts' results are multiplied by their routing weights.
        scale: Multiplies the routed experts' sum, but not the shared ones'. Not with an exchange.
        batch_invariant: Gives a token the same bits whatever else is in its batch, at some cost.
        exchange: Runs the layer over several ranks, each with its own tokens and its share of the
            routed experts. Shared experts are whole on every rank. All ranks make the layer
            together, which loads every kernel that it can need.
        expert_map: int32 [any]: the expert that serves each id, or -1 for none. It is read on the
            device, so a graph follows its contents.
        masked: With an exchange, as for its `dispatch`. All ranks mask, or none.
        received: With an exchange, int32 [local experts], increased by the slots that name each.
    """

    def __init__(
        self,
        experts: Mlp,
        *,
        shared: Mlp | None = None,
        gate: Tensor | None = None,
        gate_bias: Tensor | None = None,
        router: Router | None = None,
        part_of: tuple[int, int] | None = None,
        weighted: bool = True,
        scale: float = 1.0,
        batch_invariant: bool = False,
        exchange: Exchange | None = None,
        expert_map: Tensor | None = None,
        masked: Tensor | None = None,
        received: Tensor | None = None,
        gate_norm: tuple[Tensor, float] | None = None,
        shared_gate: Tensor | None = None,
        latent: Latent | None = None,
        weight_on_input: bool = False,
    ) -> None:
        if exchange is None and (masked is not None or received is not None):
            raise ValueError("masked and received: apply only with an exchange")
        if exchange is not None and scale != 1.0:
            raise ValueError("scale: applies only without an exchange; give it to the router")
        spread = None if exchange is None else exchange._native, (expert_map, masked, received)
        if (gate is None) != (router is None) or (gate is None and gate_bias is not None):
            raise ValueError(
                "gate and router: must be given together, and gate_bias only with them"
            )
        if gate is None and gate_norm is not None:
            raise ValueError("gate_norm: applies only with a gate")
        steps = None
        if shared_gate is not None or latent is not None or weight_on_input:
            steps = shared_gate, None if latent is None else Latent(*latent), weight_on_input
        self._parts = (
            Mlp(*experts),
            None if shared is None else Mlp(*shared),
            part_of,
            steps,
            spread,
        )
        self._own_routing: _native._Gate | None = None
        if gate is not None and router is not None:
            self._own_routing = "gate", (gate, gate_bias, gate_norm), (None, None), router
        self._weighting, self._batch_invariant = (weighted, float(scale)), batch_invariant
        self._share: Share | None = None
        self._last_workspace: tuple[tuple[int, int | None] | None, int] = None, 0
        self._exchange = exchange
        # Refuses bad weights now, not at the first call.
        if not is_compiling():
            self.workspace_bytes(0, 1)
        if exchange is not None:
            options = None, batch_invariant
            _native.prepare(self._parts, self._own_routing, exchange.group._like, options)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        layer: int,
        *,
        ep: int = 1,
        tp: int = 1,
        rank: int = 0,
        batch_invariant: bool = False,
        device: device | str | int = "cuda",
        exchange: Exchange | None = None,
        family: str | None = None,
        redundant_experts: Sequence[int] = (),
        fp8_activations: bool | None = None,
        fp4_activations: bool = False,
    ) -> Layer:
        """The MoE layer with the index `layer`, from a folder with a config.json and safetensors.

        `rank` is `ep_index * tp + tp_index`; the results of all ranks add up to the whole layer's.
        An `exchange` gives the rank, the sharding and the device, and the layer then runs over it.
        A tensor that is missing, misshapen or cut off raises a ValueError that names it.

        Args:
            family: A known `model_type` to read the model as, if its own is not known.
            redundant_experts: Experts of which the ranks hold one more copy for each mention.
            fp8_activations: Whether quantised weights are multiplied by FP8 activations, or by
                16-bit ones. By default only FP8 weights take FP8.
            fp4_activations: Whether NVFP4 weights are multiplied by NVFP4 activations, which only
                sm_100a and sm_103 can.
        """
        if exchange is not None:
            group, tp = exchange.group, exchange.tp
            ep, rank, device = group.size // tp, group.rank, group.device
        share = Share(
            reading(family, redundant_experts, fp8_activations, fp4_activations),
            ep,
            tp,
            rank,
            exchange is not None,
            device,
        )
        share.read(folder, layer)
        loaded = cls(**share.layer_arguments(), batch_invariant=batch_invariant, exchange=exchange)
        loaded._share = share
        return loaded

    def reload(self, folder: str | os.PathLike[str], layer: int) -> None:
        """Overwrites a loaded layer's weights in place, so that captured graphs get the new ones.

        The checkpoint is checked whole first, and a faulty one changes nothing. Its config must
        give the same sizes, router and activation.
        """
        if self._share is None:
            raise ValueError("the layer was not made by load; overwrite its tensors instead")
        self._share.read(folder, layer)

    @property
    def experts(self) -> Mlp:
        """The routed experts' weights."""
        return self._parts[0]

    def workspace_bytes(self, tokens: int, top_k: int | None = None) -> int:
        """Bytes of workspace for up to `tokens`. `top_k` is the router's unless it is given."""
        if top_k is None:
            if self._own_routing is None:
                raise ValueError("top_k: must be given, as the layer has no router")
            top_k = self._own_routing[3].top_k
        return _native.workspace_bytes(self._parts, tokens, top_k)

    def _new_workspace(self, x: Operand, top_k: int | None) -> Tensor:
        def bytes_for(tokens: int) -> int:
            # Sizing it checks the weights, which takes longer than the rest of a call.
            sizes, count = self._last_workspace
            if sizes != (tokens, top_k):
                count = self.workspace_bytes(tokens, top_k)
                self._last_workspace = (tokens, top_k), count
            return count

        return new_workspace(x, bytes_for)

    def __call__(
        self,
        x: Operand,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        out: Out | None = None,
        workspace: Tensor | None = None,
        invalid_ids: Tensor | None = None,
        sms: int | None = None,
        token_ids: Tensor | None = None,
        gate_input: Tensor | None = None,
    ) -> Out | Tensor:
        """The layer's result for `x` of [tokens, hidden].

        Args:
            x: bfloat16 or float16; with FP8 weights and `ids`, also a quantised pair.
            ids: int32, int64 or uint32 [tokens, top_k], in place of the router. -1, or the largest
                uint32, marks an unused slot.
            weights: [tokens, top_k], to go with `ids`.
            out: Where to write; it may be `x`, or FP8 with one scale. Allocated if not given.
            workspace: uint8 of `workspace_bytes`, with any contents. Allocated if not given.
            invalid_ids: One int32, increased by the number of other `ids` that name no expert.
            sms: The most multiprocessors to use. An exchange has its own limit.
            token_ids: int32 or int64 [tokens], which a router with a table needs.
            gate_input: Rows like those of `x`, which the gate reads instead, as in Gemma 4.
        """
        routing: _native._Routing
        if ids is not None and weights is not None:
            if gate_input is not None or token_ids is not None:
                raise ValueError("gate_input and token_ids: apply only to routing by a gate")
            routing = "given", ids, weights, invalid_ids
        elif ids is None and weights is None and self._own_routing is not None:
            routing = self._own_routing
            if gate_input is not None or token_ids is not None:
                routing = "gate", routing[1], (gate_input, token_ids), routing[3]
        else:
            raise ValueError("ids and weights: must both be given, or neither if there is a router")
        if out is None:
            values = values_of("x", x)
            out = values.new_empty(values.shape, dtype=result_type(values))
        options = sms, self._batch_invariant
        if is_compiling():
            link = None if self._exchange is None else self._exchange._link
            calls().layer(
                self._parts, x, routing, self._weighting, out, workspace, options, link=link
            )
            return out
        if workspace is None:
            workspace = self._new_workspace(x, None if ids is None else _slots("ids", ids)[1])
        _native.layer(self._parts, x, routing, self._weighting, out, workspace, options)
        return out


def workspace_bytes(
    tokens: int,
    top_k: int,
    *,
    experts: int,
    hidden: int,
    intermediate: int,
    shared_intermediate: int = 0,
) -> int:
    """Bytes of workspace for any `Layer` of these sizes without an exchange, whatever its format.

    It is for callers that reserve memory before they have the weights. `experts` are its own.
    Only weights that are packed for FP4 activations need more.
    """
    require_counts(0, tokens=tokens, shared_intermediate=shared_intermediate)
    require_counts(1, top_k=top_k, experts=experts, hidden=hidden, intermediate=intermediate)
    sizes = experts, hidden, max(intermediate, shared_intermediate)
    return _native.workspace_bytes_for(tokens, top_k, sizes, shared_intermediate > 0)


def _slots(name: str, tensor: Tensor) -> tuple[int, int]:
    shape = values_of(name, tensor).shape
    if len(shape) != 2:
        raise ValueError(f"{name}: must have the shape [tokens, top_k], not {list(shape)}")
    return shape[0], shape[1]


def route(
    logits: Tensor,
    router: Router,
    *,
    out: tuple[Tensor, Tensor] | None = None,
    sms: int | None = None,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """int32 ids and float32 weights, both [tokens, top_k], from `logits` of [tokens, experts]."""
    if out is None:
        shape = (*values_of("logits", logits).shape[:1], router.top_k)
        out = (
            logits.new_empty(shape, dtype=torch().int32),
            logits.new_empty(shape, dtype=torch().float32),
        )
    calls().route(router, logits, token_ids, *out, sms)
    return out


def sort(
    ids: Tensor,
    experts: int,
    *,
    out: tuple[Tensor, Tensor] | None = None,
    invalid_ids: Tensor | None = None,
    sms: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each slot's row in a stable order by expert, and where each expert's rows end.

    An id that names no expert gets row -1. Unless it is -1 itself, it is counted in `invalid_ids`.
    """
    if out is None:
        if experts < 0:
            raise ValueError(f"experts: must not be negative, as {experts} is")
        shape, int32 = _slots("ids", ids), torch().int32
        out = ids.new_empty(shape, dtype=int32), ids.new_empty(experts, dtype=int32)
    elif hasattr(out[1], "shape") and tuple(out[1].shape) != (experts,):
        raise ValueError(f"ends: must have the shape [{experts}], not {list(out[1].shape)}")
    calls().sort(ids, *out, invalid_ids, sms)
    return out


def scatter(
    x: Operand,
    rows: Tensor,
    *,
    out: Operand | None = None,
    out_dtype: dtype | None = None,
    sms: int | None = None,
) -> Operand:
    """Each token of `x` copied to its `rows`; quantised, if `out_dtype` is FP8 and `x` is not."""
    if out is None:
        values, (tokens, top_k) = values_of("x", x), _slots("rows", rows)
        out = new_operand(values, (tokens * top_k, *values.shape[-1:]), out_dtype or values.dtype)
    elif out_dtype is not None and values_of("out", out).dtype != out_dtype:
        raise ValueError(f"out: must have out_dtype, {out_dtype}")
    calls().scatter(x, rows, out, sms)
    return out


def combine(
    sorted: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    *,
    shared: Tensor | None = None,
    out: Operand | None = None,
    sms: int | None = None,
) -> Operand:
    """For each token, its `rows` of `sorted` summed by `weights`, plus its row of `shared`.

    Without `weights` each is 1. `out` may be FP8 with one scale.
    """
    if out is None:
        hidden = values_of("sorted", sorted).shape[-1:]
        out = sorted.new_empty((_slots("rows", rows)[0], *hidden))
    calls().combine(sorted, rows, weights, shared, out, sms)
    return out
