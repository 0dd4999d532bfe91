"""What XAttention's ops accept, on every back end."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang._arguments import (
    require_device,
    require_dtype,
    require_one_of,
    require_range,
    require_rank,
    require_shape,
)
from cann_ops_tilelang._sizes import ceil_div

HEAD_DIMS = (64, 128)
BLOCK_SIZES = (64, 128)
STRIDES = (4, 8, 16)
# Strided rows in a block.
BLOCK_ROWS = (4, 8, 16, 32)
MODES = ("prefill", "decode", "both")
CHUNK_SIZE = 16_384
MAX_LENGTH = 2**24
# Kernels count the rows of all heads in 32 bits.
MAX_ROWS = 2**30
MAX_TOKENS = MAX_ROWS * min(STRIDES)

Threshold = float | Sequence[float] | Tensor

_HALF_DTYPES = (torch.bfloat16, torch.float16)


def mask_shape(q: Tensor, k: Tensor, block_size: int) -> tuple[int, ...]:
    return *q.shape[:2], ceil_div(q.shape[2], block_size), ceil_div(k.shape[2], block_size)


def logit_scale(dim: int, stride: int, norm: float) -> float:
    """What turns a strided score into a base-2 logit."""
    return math.log2(math.e) / (math.sqrt(dim) * stride * norm)


def diagonal(offset: int, causal: bool, rows: int, columns: int) -> int:
    """The last column that the first row sees, brought within 32 bits. Row i sees i more."""
    return min(max(offset, -rows), columns) if causal else columns


def choice(
    blocks: int, num_to_choose: int | None, decoding: bool, mode: str, causal: bool
) -> tuple[int | None, bool]:
    """How many blocks a row keeps, unless the threshold decides, and whether it is causal."""
    if decoding and mode == "prefill":
        return blocks, False
    if not decoding and mode == "decode":
        return blocks, causal
    return num_to_choose, causal


def require_flags(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {type(value).__name__}")


def as_float(name: str, value: object, allowed: str = "a number") -> float:
    if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} must be {allowed}, got {type(value).__name__}")
    return torch.sym_float(value)


def split_threshold(threshold: Threshold, device: torch.device) -> tuple[float, Tensor | None]:
    """`threshold` as an op takes it: a number, and a tensor that overrides it."""
    if isinstance(threshold, (list, tuple)):
        shares = [as_float("each threshold", share) for share in threshold]
        for share in shares:
            _require_share(share)
        threshold = torch.tensor(shares, dtype=torch.float64, device="cpu")
    if isinstance(threshold, Tensor):
        return 0.0, threshold.detach().to(device, non_blocking=threshold.is_cpu)
    return as_float("threshold", threshold, "a number, or a list or tensor of one a head"), None


def check_threshold(name: str, like: Tensor, threshold: float, per_head: Tensor | None) -> None:
    _require_share(threshold)
    if per_head is not None:
        require_dtype("threshold", per_head, torch.float64, torch.float32, *_HALF_DTYPES)
        require_device(name, like, threshold=per_head)
        if per_head.dim() > 1 or per_head.numel() != 1:
            require_shape("threshold", per_head, "[], [1] or [H]", like.shape[1])


def head_thresholds(like: Tensor, threshold: float, per_head: Tensor | None) -> Tensor:
    """One FP64 threshold for each head of `like`."""
    thresholds = like.new_empty(like.shape[1], dtype=torch.float64)
    return thresholds.fill_(threshold) if per_head is None else thresholds.copy_(per_head)


def check_states(q_name: str, q: Tensor, k_name: str, k: Tensor) -> None:
    require_device(q_name, q, **{k_name: k})
    require_dtype(q_name, q, *_HALF_DTYPES, *([] if q.is_cuda else [torch.float32]))
    require_dtype(k_name, k, q.dtype)
    require_rank(q_name, q, "batch", "H", "Lq", "D")
    require_rank(k_name, k, "batch", "Hkv", "Lk", "D")
    batch, heads, q_length, dim = q.shape
    _, key_heads, k_length, _ = k.shape
    require_one_of(f"D, the last size of {q_name},", dim, HEAD_DIMS)
    require_shape(k_name, k, "[batch, Hkv, Lk, D]", batch, key_heads, k_length, dim)
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError(
            f"H, the second size of {q_name}, must be a multiple of Hkv, that of {k_name}, "
            f"got {int(heads)} and {int(key_heads)}"
        )
    require_range(f"Lq, the third size of {q_name},", q_length, 0, MAX_LENGTH)
    require_range(f"Lk, the third size of {k_name},", k_length, 0, MAX_LENGTH)
    require_range("batch * H * Lq", batch * heads * q_length, 0, MAX_TOKENS)


def require_last_positions(q_name: str, q: Tensor, k: Tensor, why: str, multiple: int = 1) -> None:
    """Wherever a diagonal matters, the queries are the last positions of the keys."""
    q_length, k_length = q.shape[2], k.shape[2]
    require_range(f"Lq, the third size of {q_name},", q_length, 0, k_length, f" (Lk, with {why})")
    if (k_length - q_length) % multiple != 0:
        raise ValueError(
            f"with {why}, Lk - Lq must be a multiple of block_size ({int(multiple)}), "
            f"got {int(k_length)} - {int(q_length)}"
        )


def check_matrix(name: str, matrix: Tensor) -> None:
    """Scores or sums. Narrower ones are widened, though what they lost stays lost."""
    require_dtype(name, matrix, torch.float32, *_HALF_DTYPES)
    require_rank(name, matrix, "batch", "H", "rows", "columns")
    batch, heads, rows, columns = matrix.shape
    require_range(f"batch * H * rows, in {name},", batch * heads * rows, 0, MAX_ROWS)
    require_range(f"the columns of {name}", columns, 0, MAX_LENGTH)


def check_statistics(like_name: str, like: Tensor, shape: Sequence[int], **given: Tensor) -> None:
    require_device(like_name, like, **given)
    for name, tensor in given.items():
        require_dtype(name, tensor, torch.float32, *_HALF_DTYPES)
        require_shape(name, tensor, "[batch, H, rows]", *shape)


def _require_share(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be from 0 to 1, got {threshold}")
