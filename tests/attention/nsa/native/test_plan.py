"""How the compressed keys' gradients are split. No GPU is needed."""

import pytest

from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.native.cuda.plan import band_splits
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks, Limits, Shape

HEADS = Heads(8, 4, 128, "bfloat16")


@pytest.mark.parametrize(
    ("tokens", "sequences", "expected"),
    [(2048, 1, 16), (65_536, 8, 8), (65_536, 1024, 1), (131_072, 1, 15), (2**24, 1, 1)],
)
def test_the_splits_of_the_compressed_gradients_fit_the_workspace(tokens, sequences, expected):
    shape = Shape(HEADS, Blocks(64, 16), tokens, tokens, sequences)
    assert band_splits(shape, tokens // 16, 132, Limits()) == expected
