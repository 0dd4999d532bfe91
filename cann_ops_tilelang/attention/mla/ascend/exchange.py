"""What an AI core's three cores share in the forward pass."""

import tilelang.ascend.language as T
from tilelang.layout import make_ascend_major_k_layout

from cann_ops_tilelang._ascend.semaphores import Semaphore
from cann_ops_tilelang._ascend.sparse.operands import PANEL
from cann_ops_tilelang._ascend.sparse.steps import KEY_STAGES
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM

from .plan import TILE

PANELS = LATENT_DIM // PANEL
SUM_STAGES = 2

PROBS_READY = Semaphore(1, "MTE3", "MTE1")  # 0 is `KEYS_READY`
SCORES_READY, SCORES_FREE = Semaphore(2, "FIX", "V"), Semaphore(3, "V", "FIX")
SUMS_READY, SUMS_FREE = Semaphore(4, "FIX", "V"), Semaphore(5, "V", "FIX")


class Exchange:
    """The buffers that one kind of core writes for the other. Each vector core has half the heads.

    Those in L1 need no semaphore to free them: a vector core writes one only after it has received
    the result of the GEMM that read it last.
    """

    def __init__(self, group: int) -> None:
        self.latent = T.alloc_l1((KEY_STAGES, TILE, LATENT_DIM), "bfloat16")
        self.rope = T.alloc_l1((KEY_STAGES, TILE, ROPE_DIM), "bfloat16")
        # L1 is full, so a scored tile's probabilities take the place of its RoPE values.
        self.probs = T.view(self.rope, (KEY_STAGES, ROPE_DIM, TILE))
        operands = self.latent, self.rope, self.probs
        T.annotate_layout({each: make_ascend_major_k_layout(each) for each in operands})
        self.scores = T.alloc_shared((1, group // 2, TILE), "float32")
        self.sums = T.alloc_shared((SUM_STAGES, group // 2, PANEL), "float32")
