"""The models' RoPE, for one tensor at a time.

Their own functions take queries and keys together, but our queries come in chunks after the keys.
"""

import torch
from torch import Tensor


def half_angles(position_embeddings: tuple[Tensor, Tensor] | None, hidden: Tensor) -> list[Tensor]:
    """The cosine and sine for each pair, `[batch, tokens, 1, pairs]`. Models list them twice.

    A layer without RoPE has no pairs.
    """
    if position_embeddings is None:
        return [hidden.new_empty(1, hidden.shape[1], 1, 0)] * 2
    return [each[:, :, None, : each.shape[2] // 2] for each in position_embeddings]


def rotated(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = True) -> list[Tensor]:
    """The two halves of the result, for `[batch, tokens, heads, 2 * pairs]`.

    A pair is two neighbours of `x` if `interleaved`, and else the same place in its two halves.
    """
    if not x.shape[3]:
        return [x]
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.tensor_split(2, 3)
    return [
        torch.addcmul(first * cos, second, sin, value=-1),
        torch.addcmul(second * cos, first, sin),
    ]
