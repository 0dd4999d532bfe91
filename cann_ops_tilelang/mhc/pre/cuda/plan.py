"""What the forward kernels are compiled for, and which of two routes a call takes.

The route follows the dtypes, the sizes of a token and the GPU. It ignores the number of tokens, as
does the order of every sum within a route, so a token's results have the same bits in any batch.
"""

from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang._cuda import HOPPER
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang.mhc.pre.contract import gate_rows

# In two passes, a CTA projects this many of a token's n * C values.
SPLIT = 1024

# In one pass, these are the most channels whose part of the weight fits in a CTA's registers.
_WIDEST_SLICE = 512
# Each lane takes whole pairs of channels.
_SLICE_STEP = 64
_CLUSTER_SIZES = 8, 16


class Form(NamedTuple):
    streams: int = 4
    gates: int = 3
    dtype: str = "bfloat16"  # of the streams
    weight_dtype: str = "float32"
    norm_dtype: str | None = "float32"  # None without a norm
    given_pre: bool = False

    @classmethod
    def of(
        cls,
        residual: Tensor,
        weight: Tensor,
        scale: Tensor,
        norm_weight: Tensor | None,
        pre: Tensor | None,
    ) -> "Form":
        norm_dtype = None if norm_weight is None else dtype_name(norm_weight)
        dtypes = dtype_name(residual), dtype_name(weight), norm_dtype
        return cls(residual.shape[-2], scale.shape[0], *dtypes, pre is not None)

    @property
    def rows(self) -> int:
        return sum(gate_rows(self.streams)[: self.gates])

    @property
    def octets(self) -> int:
        """An MMA takes the weight's rows in eights."""
        return ceil_div(self.rows, 8)

    @property
    def has_norm(self) -> bool:
        return self.norm_dtype is not None


class Cluster(NamedTuple):
    """CTAs that take the same tokens, and each a slice of their channels."""

    size: int
    slice: int
    warps: int = 8

    @property
    def channels(self) -> int:
        return self.size * self.slice


def cluster_for(form: Form, channels: int, arch: str) -> Cluster | None:
    """The smallest that can hold the weight, or None if this call needs two passes."""
    if arch == HOPPER and form.streams == 4 and form.dtype == "bfloat16":
        for size in _CLUSTER_SIZES:
            if channels % (size * _SLICE_STEP) == 0 and channels <= size * _WIDEST_SLICE:
                return Cluster(size, channels // size)
    return None
