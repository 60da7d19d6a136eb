"""The layouts that the GEMMs read fastest."""

from typing import Any

import torch
from torch import Tensor
from warpsmith._allocate import padded
from warpsmith._torch import SCALE_BLOCK
from warpsmith.compat._upstream import DEEP_GEMM, refuse

from ..settings import getter, setter
from .math import align, ceil_div, pack_ue8m0_to_int

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]
KNOWN = ["get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor"]

# Our GEMMs take groups at any row.
set_mk_alignment_for_contiguous_layout = setter("set_mk_alignment_for_contiguous_layout")
get_mk_alignment_for_contiguous_layout = getter("set_mk_alignment_for_contiguous_layout")
get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """The alignment at which no tile of ours holds rows of two groups."""
    return 128


def get_tma_aligned_size(x: int, element_size: int) -> int:
    return align(x, 16 // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The same scales in columns that start at multiples of 16 bytes. Copied only if need be."""
    *lead, rows, columns = sf.shape
    pitch = get_tma_aligned_size(rows, sf.element_size())
    if sf.stride() == (pitch * columns, 1, pitch)[-sf.dim() :] and sf.data_ptr() % 16 == 0:
        return sf
    return padded(sf, (*lead, columns, rows), sf.dtype).mT.copy_(sf)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Tensor) -> Tensor:
    """The same for powers of two, as words of four exponents. Zeros fill a row's last word."""
    whole_words = torch.nn.functional.pad(sf, (0, -sf.shape[-1] % 4))
    return get_mn_major_tma_aligned_tensor(pack_ue8m0_to_int(whole_words))


@DEEP_GEMM.or_else
def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: tuple[int, ...],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
) -> Tensor:
    block = (recipe[0 if is_sfa else 1], recipe[2]) if len(recipe) == 3 else tuple(recipe)
    if block not in ((1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK)):
        refuse(f"the recipe {recipe}")
    depth = SCALE_BLOCK * (4 if sf.dtype == torch.int32 else 1)
    if sf.shape[-2:] != (ceil_div(mn, block[0]), ceil_div(k, depth)):
        raise ValueError(
            f"sf: must have a scale for each {block} of {(mn, k)}, not {list(sf.shape)}"
        )
    return get_mn_major_tma_aligned_tensor(sf) if block[0] == 1 else sf


def __getattr__(name: str) -> Any:
    return DEEP_GEMM.missing(f"utils.layout.{name}", KNOWN)
