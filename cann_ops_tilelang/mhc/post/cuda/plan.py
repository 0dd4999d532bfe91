"""How many threads share a token in the backward pass."""

import math

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang.mhc.post.form import Form

# With up to this many streams, the weights, their gradients and 16 bytes of every row fit in
# 128 registers.
FEW_STREAMS = 4
RESIDENT_THREADS = 512  # on an SM, at 128 registers each
_FEWEST_THREADS = 128


def threads_for(form: Form, channels: int) -> int:
    """The largest CTA of whose threads a row keeps 7/8 busy.

    Larger CTAs mean fewer tokens in flight, so memory is accessed more nearly in order. The choice
    ignores the number of tokens, so a token's gradients have the same bits in any batch.
    """
    if form.mixes and form.streams <= FEW_STREAMS and channels % VECTOR == 0:
        vectors = channels // VECTOR
        for threads in (RESIDENT_THREADS, RESIDENT_THREADS // 2):
            if vectors >= 7 / 8 * threads * math.ceil(vectors / threads):
                return threads
    return _FEWEST_THREADS
