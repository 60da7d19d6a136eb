"""The six helpers that DeepEP's low-latency script imports from SGLang."""

import torch
from deep_ep.utils import testing
from deep_ep.utils.envs import init_dist
from deep_ep.utils.math import calc_diff, per_token_cast_back

__all__ = ["bench", "bench_kineto", "calc_diff", "hash_tensor", "init_dist", "per_token_cast_back"]


def hash_tensor(tensor):
    return tensor.contiguous().view(torch.int64).sum().item()


def bench(fn, num_warmups=20, num_tests=30, post_fn=None):
    return testing.bench(fn, num_warmups, num_tests, post_fn, flush_l2=False)


def bench_kineto(fn, kernel_names, **options):
    times = testing.bench_kineto(fn, kernel_names, flush_l2=False, **options)
    return tuple(times) if isinstance(kernel_names, tuple) else times
