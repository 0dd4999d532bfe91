"""How many threads share a token in the backward pass."""

import math

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang.mhc.form import Form

# Up to here, the weights, their gradients and 16 bytes of every row fit in 128 registers.
FEW_STREAMS = 4
RESIDENT_THREADS = 512  # on an SM, at 128 registers each
_FEWEST_THREADS = 128


def threads_for(form: Form, channels: int) -> int:
    """The most that a row keeps busy. With fewer tokens in flight, memory is walked more in order.

    The number of tokens has no say, so a token's gradients are the same in any batch.
    """
    if form.mixes and form.streams <= FEW_STREAMS and channels % VECTOR == 0:
        vectors = channels // VECTOR
        for threads in (RESIDENT_THREADS, RESIDENT_THREADS // 2):
            if vectors >= 7 / 8 * threads * math.ceil(vectors / threads):
                return threads
    return _FEWEST_THREADS
