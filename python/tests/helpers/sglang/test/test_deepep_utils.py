"""What DeepEP's low-latency script imports from SGLang. Its timers leave the L2 cache warm."""

from functools import partial

from deep_ep.utils import testing
from deep_ep.utils.envs import init_dist
from deep_ep.utils.math import calc_diff, hash_tensor, per_token_cast_back

__all__ = ["bench", "bench_kineto", "calc_diff", "hash_tensor", "init_dist", "per_token_cast_back"]

bench = partial(testing.bench, flush_l2=False)
bench_kineto = partial(testing.bench_kineto, flush_l2=False)
