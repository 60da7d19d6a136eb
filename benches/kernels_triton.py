"""The kernels of examples/ in Triton, for kernels.py. Every tensor is contiguous."""

import triton
import triton.language as tl


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    slope: float,
    m: int,
    n: int,
    k: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """With a residual it squares what is positive, and else it leaks by `slope`."""
    row, column = tl.swizzle2d(
        tl.program_id(0) // tl.cdiv(n, BN),
        tl.program_id(0) % tl.cdiv(n, BN),
        tl.cdiv(m, BM),
        tl.cdiv(n, BN),
        8,
    )
    left = tl.make_block_ptr(a, (m, k), (k, 1), (row * BM, 0), (BM, 64), (1, 0))
    right = tl.make_block_ptr(b, (k, n), (1, k), (0, column * BN), (64, BN), (0, 1))
    sums = tl.zeros((BM, BN), tl.float32)
    for _ in range(tl.cdiv(k, 64)):
        x = tl.load(left, boundary_check=(0, 1), padding_option="zero")
        sums = tl.dot(x, tl.load(right, boundary_check=(0, 1), padding_option="zero"), sums)
        left, right = tl.advance(left, (0, 64)), tl.advance(right, (64, 0))
    rows, columns = row * BM + tl.arange(0, BM)[:, None], column * BN + tl.arange(0, BN)[None, :]
    inside = (rows < m) & (columns < n)
    if residual is None:
        result = tl.where(sums < 0, slope * sums, sums)
    else:
        positive = tl.maximum(sums + tl.load(residual + rows * n + columns, inside), 0)
        result = positive * positive
    tl.store(out + rows * n + columns, result, inside)


@triton.jit
def grouped(
    a: tl.tensor,
    b: tl.tensor,
    ids: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    n: int,
    k: int,
    BN: tl.constexpr,
) -> None:
    rows = tl.load(ids + 128 * tl.program_id(1) + tl.arange(0, 128))[:, None]
    columns, terms = BN * tl.program_id(0) + tl.arange(0, BN)[None, :], tl.arange(0, 64)
    weights = b + (tl.load(experts + tl.program_id(1)) * n + columns) * k + terms[:, None]
    tokens, sums = a + rows * k + terms[None, :], tl.zeros((128, BN), tl.float32)
    for first in range(0, k, 64):
        sums = tl.dot(tl.load(tokens + first, rows >= 0, 0), tl.load(weights + first), sums)
    tl.store(out + rows * n + columns, sums, rows >= 0)


@triton.jit
def attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    scale: float,
    tokens: int,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    first = BM * (tl.num_programs(0) - 1 - tl.program_id(0))
    channels = tl.program_id(1) * tokens * D + tl.arange(0, D)[None, :]
    queries = first + tl.arange(0, BM)[:, None]
    own, to_log2 = tl.load(q + queries * D + channels), scale * 1.44269504
    top, total = tl.full((BM, 1), float("-inf"), tl.float32), tl.zeros((BM, 1), tl.float32)
    sums = tl.zeros((BM, D), tl.float32)
    # Only the second loop, on the diagonal, needs the mask.
    for is_diagonal in tl.static_range(2):
        for start in range(first * is_diagonal, first + BM * is_diagonal, BN):
            keys = start + tl.arange(0, BN)
            scores = tl.dot(own, tl.trans(tl.load(k + keys[:, None] * D + channels)))
            if is_diagonal:
                scores = tl.where(keys[None, :] <= queries, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True) * to_log2)
            weights, fading = tl.exp2(scores * to_log2 - new_top), tl.exp2(top - new_top)
            top, total = new_top, total * fading + tl.sum(weights, 1, keep_dims=True)
            values = tl.load(v + keys[:, None] * D + channels)
            sums = tl.dot(weights.to(values.dtype), values, sums * fading)
    tl.store(out + queries * D + channels, sums / total)


@triton.jit
def norm_quant(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    new_residual: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    epsilon: float,
    H: tl.constexpr,
) -> None:
    channels = 128 * tl.arange(0, H // 128)[:, None] + tl.arange(0, 128)[None, :]
    places = tl.program_id(0) * H + channels
    gain = tl.load(weight + channels)
    hidden = tl.load(x + places).to(tl.float32) + tl.load(residual + places)
    tl.store(new_residual + places, hidden)
    normed = hidden * gain * tl.rsqrt(tl.sum(hidden * hidden) / H + epsilon)
    scale = tl.maximum(tl.max(tl.abs(normed), 1), 1e-10) * (1 / 448)
    tl.store(scales + tl.program_id(0) * (H // 128) + tl.arange(0, H // 128), scale)
    tl.store(codes + places, normed * (1 / scale)[:, None])


@triton.jit
def _rotate(
    source: tl.tensor,
    destination: tl.tensor,
    angles: tl.tensor,
    is_kept: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
) -> None:
    half = tl.arange(0, D // 2)[None, :]
    low = tl.arange(0, HEADS)[:, None] * D + half
    cosine, sine = tl.load(angles + half), tl.load(angles + D // 2 + half)
    a, b = tl.load(source + low), tl.load(source + low + D // 2)
    tl.store(destination + low, a * cosine - b * sine, is_kept)
    tl.store(destination + low + D // 2, b * cosine + a * sine, is_kept)


@triton.jit
def rope(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    HQ: tl.constexpr,
    HK: tl.constexpr,
    D: tl.constexpr,
) -> None:
    token, row = tl.program_id(0), tl.arange(0, HK * D)
    angles, slot = cos_sin + D * tl.load(positions + token), tl.load(slots + token)
    values = tl.load(v + token * HK * D + row)
    _rotate(q + token * HQ * D, q + token * HQ * D, angles, token >= 0, HQ, D)
    _rotate(k + token * HK * D, k_cache + slot * HK * D, angles, slot >= 0, HK, D)
    tl.store(v_cache + slot * HK * D + row, values, slot >= 0)


@triton.jit
def transpose(x: tl.tensor, out: tl.tensor, m: int, n: int, BLOCK: tl.constexpr) -> None:
    corner = BLOCK * tl.program_id(1), BLOCK * tl.program_id(0)
    source = tl.make_block_ptr(x, (m, n), (n, 1), corner, (BLOCK, BLOCK), (1, 0))
    destination = tl.make_block_ptr(out, (m, n), (1, m), corner, (BLOCK, BLOCK), (0, 1))
    tl.store(destination, tl.load(source, boundary_check=(0, 1)), boundary_check=(0, 1))


@triton.jit
def layer_norm_backward(
    x: tl.tensor,
    dy: tl.tensor,
    weight: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    dx: tl.tensor,
    shares: tl.tensor,
    m: int,
    N: tl.constexpr,
) -> None:
    columns = tl.arange(0, N)
    gain = tl.load(weight + columns).to(tl.float32)
    d_weight, d_bias = tl.zeros_like(gain), tl.zeros_like(gain)
    for row in range(tl.program_id(0), m, tl.num_programs(0)):
        given, gradient = tl.load(x + row * N + columns), tl.load(dy + row * N + columns)
        inverse = tl.load(rstd + row)
        normed, pulled = (given - tl.load(mean + row)) * inverse, gain * gradient
        centred = pulled - normed * (tl.sum(normed * pulled) / N) - tl.sum(pulled) / N
        tl.store(dx + row * N + columns, centred * inverse)
        d_weight += gradient * normed
        d_bias += gradient
    own = shares + tl.program_id(0) * N + columns
    tl.store(own, d_weight)
    tl.store(own + tl.num_programs(0) * N, d_bias)


@triton.jit
def cumsum(x: tl.tensor, out: tl.tensor, N: tl.constexpr) -> None:
    row = N * tl.program_id(0) + tl.arange(0, N)
    tl.store(out + row, tl.cumsum(tl.load(x + row)))


@triton.jit
def histogram(
    x: tl.tensor, counts: tl.tensor, length: int, BINS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places = BLOCK * tl.program_id(0) + tl.arange(0, BLOCK)
    own = tl.histogram(tl.load(x + places, places < length), BINS, places < length)
    tl.atomic_add(counts + tl.arange(0, BINS), own, sem="relaxed")
