"""The layouts that the GEMMs read fastest."""

from torch import Tensor
from warpsmith._torch import padded
from warpsmith.compat._missing import refuse


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def get_tma_aligned_size(x: int, element_size: int) -> int:
    return align(x, 16 // element_size)


def get_mk_alignment_for_contiguous_layout() -> int:
    return 128


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The same scales in columns that start at multiples of 16 bytes. Copied only if need be."""
    *lead, rows, columns = sf.shape
    pitch = get_tma_aligned_size(rows, sf.element_size())
    if sf.stride() == (pitch * columns, 1, pitch)[-sf.dim() :] and sf.data_ptr() % 16 == 0:
        return sf
    return padded(sf, (*lead, columns, rows), sf.dtype).mT.copy_(sf)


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
    if block not in ((1, 128), (128, 128)):
        refuse(f"the recipe {recipe}")
    if sf.shape[-2:] != (ceil_div(mn, block[0]), ceil_div(k, 128)):
        raise ValueError(
            f"sf: must have a scale for each {block} of {(mn, k)}, not {list(sf.shape)}"
        )
    return get_mn_major_tma_aligned_tensor(sf) if block[0] == 1 else sf
