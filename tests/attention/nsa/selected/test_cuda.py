"""`selected_attention` on a GPU: many chunks, long inputs and its workspace."""

import pytest
import torch

from cann_ops_tilelang.attention.nsa import (
    selected_attention,
)
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import (
    BUILDS,
    Build,
    offsets,
    qkv,
    random_blocks,
)
from tests.attention.nsa.selected.checks import check_random

HEADS, WIDE = Heads(8, 4, 128, "bfloat16"), Heads(4, 16, 128, "bfloat16")


@pytest.mark.cuda
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("build", BUILDS[:3], ids=str)
def test_many_chunks(device, schedule, build):
    check_random(build, (700, 1, 299), device, schedule)


@pytest.mark.cuda
@pytest.mark.parametrize("schedule", ["nsa", "fsa"])
def test_offsets_beyond_32_bits(device, schedule):
    """The last sequence lies past 2**31 elements of `q`, and must give what it gives alone."""
    build, tokens, tail = Build(16, kv_heads=4), 262_208, 200
    alone = offsets([tail], device)
    listed, inputs = random_blocks(build, tail, alone), qkv(build, tail, device)

    def after_a_long_one(*inputs):
        padded = [torch.nn.functional.pad(x, (0, 0, 0, 0, tokens - tail, 0)) for x in inputs]
        blocks = torch.nn.functional.pad(listed, (0, 0, tokens - tail, 0))
        cu_seqlens = offsets([tokens - tail, tail], device)
        return selected_attention(*padded, blocks, 64, cu_seqlens, schedule=schedule)[
            -tail:
        ].clone()

    oracle.assert_matches(
        after_a_long_one, lambda *x: oracle.selected(*x, listed, 64, alone), inputs
    )


@pytest.mark.cuda
@pytest.mark.parametrize("heads", [HEADS, WIDE], ids=["32/8", "64/4"])
def test_the_workspace_at_131072_tokens(device, heads):
    tokens = 131_072
    q, k, v, grad = (
        torch.zeros(tokens, count, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
        for count in (heads.query, heads.kv, heads.kv, heads.query)
    )
    listed = torch.randint(2048, (heads.kv, tokens, 16), dtype=torch.int32, device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = selected_attention(q, k, v, listed, 64, offsets([tokens], device))
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 512 * 2**20
    results = out, *torch.autograd.grad(out, (q, k, v), grad)
    assert torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results) < 512 * 2**20
