"""Times the fused layer beside its four stages, with ranks as streams of one GPU."""

from __future__ import annotations

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor

import torch
from common import Pair, describe_machine, random_fp8, require_close
from torch import Tensor
from warpsmith import Group, ep, moe

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 32, 8, 7168, 2048
CALLS, ROUNDS = 4, 16


class Side:
    """A graph of some calls for each rank."""

    def __init__(
        self,
        groups: list[Group],
        weights: list[Pair],
        batches: list[tuple[Pair, Tensor, Tensor]],
        fused: bool,
    ) -> None:
        tokens, held = len(batches[0][1]), EXPERTS // len(groups)
        self.streams = [torch.cuda.Stream() for _ in groups]

        def make(group: Group) -> moe.Layer:
            own = slice(group.rank * held, (group.rank + 1) * held)
            gate_up, down = ((values[own], scales[own]) for values, scales in weights)
            with torch.cuda.stream(self.streams[group.rank]):
                exchange = ep.Exchange(
                    group,
                    experts=EXPERTS,
                    top_k=TOP_K,
                    hidden=HIDDEN,
                    max_tokens=tokens,
                    fused=fused,
                )
                return moe.Layer(moe.Mlp.fused(gate_up, down), exchange=exchange)

        with ThreadPoolExecutor(len(groups)) as threads:
            self.layers = list(threads.map(make, groups))
        self.out = torch.full((len(groups), tokens, HIDDEN), torch.nan, device="cuda").bfloat16()
        self.graphs = [torch.cuda.CUDAGraph() for _ in groups]
        size = self.layers[0].workspace_bytes(tokens, TOP_K)
        self.rooms = [self.out.new_empty(size, dtype=torch.uint8) for _ in groups]
        for rank, (layer, graph) in enumerate(zip(self.layers, self.graphs, strict=True)):
            with torch.cuda.graph(graph):
                for _ in range(CALLS):
                    layer(*batches[rank], out=self.out[rank], workspace=self.rooms[rank])

    def time(self) -> float:
        """Microseconds for a call. The first replay brings the ranks into step."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        torch.cuda.synchronize()
        for event in events:
            for stream, graph in zip(self.streams, self.graphs, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
            event.record(self.streams[0])
        torch.cuda.synchronize()
        return float(events[0].elapsed_time(events[1])) * 1000 / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 128, 16, 1])
    arguments = parser.parse_args()
    print(describe_machine())
    torch.manual_seed(0)
    weights = [
        random_fp8((EXPERTS, 2 * INTERMEDIATE, HIDDEN), 128, HIDDEN**-0.5),
        random_fp8((EXPERTS, HIDDEN, INTERMEDIATE), 128, INTERMEDIATE**-0.5),
    ]
    groups = Group.of_threads(["cuda"] * arguments.ranks, deadline=5)
    print(f"{arguments.ranks} ranks, us\ntokens of each     fused    staged   ratio")
    for tokens in arguments.tokens:
        choices = [torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K) for _ in groups]
        batches = [(random_fp8((tokens, HIDDEN), 1), it.indices, it.values) for it in choices]
        sides = [Side(groups, weights, batches, fused) for fused in (True, False)]
        # Each side goes first in every other round, as a card slows down while it heats up.
        orders = [1, -1] * (ROUNDS // 2)
        rounds = [[side.time() for side in sides[::order]][::order] for order in orders]
        groups[0].check()
        require_close("the fused layer", sides[0].out, sides[1].out, 1e-4)
        fused, staged = map(statistics.median, zip(*rounds, strict=True))
        print(f"{tokens:>14} {fused:>9.1f} {staged:>9.1f}  {staged / fused:5.2f}x", flush=True)


if __name__ == "__main__":
    main()
