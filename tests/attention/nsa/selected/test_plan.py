"""How the selected branch is cut into chunks, and which schedule it takes. No GPU is needed."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks, Limits, Shape, make_chunking
from cann_ops_tilelang.attention.nsa.selected.cuda.schedule import first_key_major_position

HEADS, WIDE, BLOCKS = Heads(8, 4, 128, "bfloat16"), Heads(4, 16, 128, "bfloat16"), Blocks(64, 16)


@settings(max_examples=500)
@given(
    heads=st.builds(
        Heads, st.integers(1, 8), st.integers(1, 32), st.sampled_from([64, 128]), st.just("float16")
    ),
    blocks=st.builds(Blocks, st.sampled_from([32, 64, 128]), st.integers(1, 64)),
    tokens=st.integers(1, 2**17) | st.just(2**17),
    sequences=st.integers(1, 1000),
    kind=st.sampled_from([(True, False), (True, True), (False, True)]),
)
def test_property_the_workspace_is_bounded_and_large_enough(heads, blocks, tokens, sequences, kind):
    _, backward = kind
    plan = make_chunking(Shape(heads, blocks, tokens, tokens, sequences), 132, Limits(), *kind)
    # The statistics, and the row constants of a chunk's heads.
    of_rows = tokens * (8 * heads.query + backward * 16 * plan.heads * heads.group)
    assert plan.workspace.nbytes + of_rows < (506 + 128 * (heads.query > 192)) * 2**20
    queue = plan.workspace.allocate(torch.empty(0, device="meta")).queue
    lists, entries = plan.heads * plan.head_tiles, plan.heads * plan.tokens * blocks.picks
    assert 32 <= plan.item_tokens <= 1024
    assert len(queue) >= min(lists, entries) + (entries - min(lists, entries)) // plan.item_tokens


@pytest.mark.parametrize(
    ("heads", "tokens", "keys", "sequences", "key_major"),
    [
        (HEADS, 2048, 2048, 1, False),
        (HEADS, 65_536, 65_536, 1, True),
        (HEADS, 65_536, 65_536, 64, False),
        (WIDE, 8192, 8192, 1, False),
        (HEADS, 64, 64 * 131_072, 64, False),
        (HEADS, 4096, 131_072, 1, True),
    ],
)
def test_auto_follows_the_shapes(heads, tokens, keys, sequences, key_major):
    first = first_key_major_position(Shape(heads, BLOCKS, tokens, keys, sequences))
    assert (first is not None) == key_major
