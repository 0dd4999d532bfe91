"""What the kernels of `norm_rope` are compiled for, on any accelerator."""

from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang._torch.arguments import dtype_name


class Form(NamedTuple):
    dim: int
    rope_dim: int
    norms: bool
    dtype: str = "bfloat16"
    angles_dtype: str = "bfloat16"  # of `cos` and `sin`

    @classmethod
    def of(cls, x: Tensor, cos: Tensor, eps: float | None) -> "Form":
        return cls(x.shape[2], cos.shape[1], eps is not None, dtype_name(x), dtype_name(cos))

    @property
    def rope_start(self) -> int:
        return self.dim - self.rope_dim


# Those of DeepSeek-V4's attention, which CMake and the build tests compile.
QUERIES, OUTPUT = Form(512, 64, norms=True), Form(512, 64, norms=False)
