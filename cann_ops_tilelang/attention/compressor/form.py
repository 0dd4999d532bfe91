"""What the kernels of `compress_kv` are compiled for, on any accelerator."""

from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang._torch.arguments import dtype_name


class Form(NamedTuple):
    ratio: int
    overlap: bool
    width: int
    values_dtype: str = "bfloat16"
    gates_dtype: str = "bfloat16"
    bias_dtype: str | None = "float32"

    @classmethod
    def of(
        cls, values: Tensor, gates: Tensor, ratio: int, bias: Tensor | None, overlap: bool
    ) -> "Form":
        bias_dtype = None if bias is None else dtype_name(bias)
        dtypes = dtype_name(values), dtype_name(gates), bias_dtype
        return cls(ratio, overlap, values.shape[1], *dtypes)

    @property
    def has_bias(self) -> bool:
        return self.bias_dtype is not None

    @property
    def dim(self) -> int:
        """An entry's columns."""
        return self.width // 2 if self.overlap else self.width

    @property
    def terms(self) -> int:
        """The tokens that an entry's softmax covers."""
        return 2 * self.ratio if self.overlap else self.ratio


# DeepSeek-V4's two compressors, which CMake and the build tests compile.
TYPICAL = {"csa": Form(4, True, 1024), "hca": Form(128, False, 512)}
