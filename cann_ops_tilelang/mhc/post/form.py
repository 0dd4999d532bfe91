"""What the kernels of `mhc_post` are compiled for, on any accelerator."""

from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang._torch.arguments import dtype_name


class Form(NamedTuple):
    streams: int
    mixes: bool  # false if `comb` is None, which stands for the identity matrix
    x_dtype: str = "bfloat16"
    streams_dtype: str = "bfloat16"

    @classmethod
    def of(cls, x: Tensor, streams: Tensor, comb: Tensor | None) -> "Form":
        return cls(streams.shape[-2], comb is not None, dtype_name(x), dtype_name(streams))

    @property
    def has_fp32_rows(self) -> bool:
        return "float32" in (self.x_dtype, self.streams_dtype)


# The forms that CMake and the build tests compile.
TYPICAL = Form(4, mixes=True), Form(4, mixes=False)
