"""What a high-throughput dispatch and combine must give, in PyTorch alone."""

from types import SimpleNamespace

import torch

LOCAL, TOP_K, HIDDEN, TOKENS = 3, 4, 128, 11


class Traffic:
    """All ranks' batches, the same wherever it is made. Rank 1 has no tokens."""

    def __init__(self, ranks, seed, expand=False, alignment=1):
        generator = torch.Generator().manual_seed(seed)
        random = {"generator": generator, "device": "cpu"}
        self.ranks, self.expand, self.alignment = ranks, expand, alignment
        self.counts = [0 if rank == 1 else TOKENS - rank for rank in range(ranks)]
        total = sum(self.counts)
        self.x = torch.randn(total, HIDDEN, **random, dtype=torch.float32).bfloat16()
        self.ids = torch.randint(-1, LOCAL * ranks, (total, TOP_K), **random)
        self.ids[2] = -1
        self.weights = torch.rand(total, TOP_K, **random, dtype=torch.float32)

    def of(self, rank, tensor):
        return tensor.split(self.counts)[rank]

    def received(self, rank):
        """`tokens` has each row's token among all, or -1 for padding."""
        local = torch.where(self.ids // LOCAL == rank, self.ids % LOCAL, -1)
        counts = [int((local == expert).sum()) for expert in range(LOCAL)]
        if not self.expand:
            (tokens,) = (local >= 0).any(1).nonzero().unbind(1)
            weights = (self.weights * (local >= 0))[tokens]
            return SimpleNamespace(tokens=tokens, ids=local[tokens], weights=weights, counts=counts)
        slots = [(local.flatten() == expert).nonzero()[:, 0] for expert in range(LOCAL)]
        pad = torch.nn.functional.pad
        slots = torch.cat([pad(it, (0, -len(it) % self.alignment), value=-1) for it in slots])
        weights = self.weights.flatten()[slots]
        return SimpleNamespace(tokens=slots // TOP_K, ids=None, weights=weights, counts=counts)

    def results(self, rank, rows):
        """What its experts make of the rows: whole numbers, so that every sum is exact."""
        generator = torch.Generator().manual_seed(rank)
        numbers = torch.randint(
            -8, 8, (TOKENS * TOP_K * 16, HIDDEN), generator=generator, device="cpu"
        )
        return numbers[:rows].bfloat16()

    def sums(self, rank):
        sums = torch.zeros_like(self.x, dtype=torch.float32)
        for holder in range(self.ranks):
            tokens = self.received(holder).tokens
            results = self.results(holder, len(tokens)).float()
            sums.index_add_(0, tokens[tokens >= 0], results[tokens >= 0])
        return self.of(rank, sums).bfloat16()

    def assert_received(self, rank, rows, ids, weights):
        expected = self.received(rank)
        count, is_row = len(expected.tokens), expected.tokens >= 0
        assert torch.equal(rows.cpu()[:count][is_row], self.x[expected.tokens[is_row]])
        assert torch.equal(weights.cpu()[:count][is_row], expected.weights[is_row])
        assert (ids is None) == self.expand
        if ids is not None:
            assert torch.equal(ids[:count].cpu(), expected.ids) and (ids[count:] == -1).all()

    def prepare(self, rank, device):
        """A call for an exchange, and a check of what it gives. The call runs no PyTorch kernel."""
        x, ids, weights = (self.of(rank, it).to(device) for it in (self.x, self.ids, self.weights))
        results = self.results(rank, None).to(device)

        def call(exchange, **limits):
            layout = exchange.layout(ids, expand=self.expand, alignment=self.alignment, **limits)
            got = exchange.dispatch(x, layout, weights)
            return layout, got, exchange.combine(results[: layout.rows], layout)

        def check(layout, got, sums):
            expected = self.received(rank)
            self.assert_received(rank, *got)
            assert layout.counts.tolist() == expected.counts
            if layout.host_counts is not None:
                assert (layout.host_counts, layout.rows) == (expected.counts, len(expected.tokens))
            assert torch.equal(sums.cpu(), self.sums(rank))

        return call, check
