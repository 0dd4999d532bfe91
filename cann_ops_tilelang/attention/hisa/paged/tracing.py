"""The layout of a cache and its means that `torch.compile` would get wrong without an error."""

from collections.abc import Mapping

from torch import Tensor

from cann_ops_tilelang._torch.written_views import base_of


def require_one_layer(tensors: Mapping[str, Tensor]) -> None:
    """Interleaved inputs are replaced by their base, at offsets that no guard looks at."""
    if "page_means" not in tensors:
        return
    cache, page_means = tensors["cache"], tensors["page_means"]
    base = base_of(cache)
    if base is not base_of(page_means) or cache.stride(0) != page_means.stride(0):
        return
    if 0 < 2 * (cache.numel() + page_means.numel()) <= base.numel():
        raise ValueError(
            "page_means lies in the tails of cache, so in a compiled graph their buffer must have "
            "no room for a second layer: allocate each layer, or page_means, by itself"
        )
