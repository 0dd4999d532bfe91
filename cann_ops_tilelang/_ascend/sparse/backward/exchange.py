"""What an AI core's three cores share in the backward pass."""

from dataclasses import dataclass

import tilelang.ascend.language as T
from tilelang.layout import make_ascend_major_k_layout

from cann_ops_tilelang._ascend.dialect import LANES, Scalar
from cann_ops_tilelang._ascend.semaphores import Semaphore
from cann_ops_tilelang._ascend.sparse.steps import KEY_STAGES

# Heads and keys of a step. With MLA's widths, no more of either would fit L1 or L0C.
GROUP, TILE = 64, 64

KEYS_FREE = Semaphore(1, "MTE1", "MTE3")  # 0 is `KEYS_READY`
SCORES_READY, SCORES_FREE = Semaphore(2, "FIX", "V"), Semaphore(3, "V", "FIX")
GRAD_SCORES_READY, GRAD_SCORES_FREE = Semaphore(4, "MTE3", "MTE1"), Semaphore(5, "MTE1", "MTE3")
GRAD_Q_READY, GRAD_Q_FREE = Semaphore(6, "FIX", "V"), Semaphore(7, "V", "FIX")
GRAD_KEYS_READY, GRAD_KEYS_FREE = Semaphore(8, "FIX", "MTE3"), Semaphore(9, "MTE3", "FIX")


@dataclass(frozen=True)
class Wanted:
    """Whether to compute each gradient. Each is a bool, or a condition on the device."""

    queries: Scalar
    keys: Scalar


class Exchange:
    """Each vector core has half the heads of `scores` and `grad_q`, and half of `grad_keys`."""

    def __init__(self, dim: int, has_values: bool, wanted: Wanted) -> None:
        self.dim, self.wanted = dim, wanted
        self.keys = T.alloc_l1((KEY_STAGES, TILE, dim), "bfloat16")
        self.grad_scores = T.alloc_l1((GROUP, 2 * TILE), "bfloat16")  # X beside Y
        operands = self.keys, self.grad_scores
        T.annotate_layout({each: make_ascend_major_k_layout(each) for each in operands})
        self.scores = T.alloc_shared((1 + has_values, GROUP // 2, TILE), "float32")  # S and dP
        self.grad_q = T.alloc_shared((1, GROUP // 2, max(dim, LANES)), "float32")
        self.grad_keys = T.alloc_shared((1, TILE // 2, dim), "float32")
