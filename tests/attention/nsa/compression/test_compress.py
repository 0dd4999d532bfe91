"""`compress` and its gradients against their definition."""

import pytest
import torch

from cann_ops_tilelang.attention.nsa import (
    compress,
)
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import (
    DEFAULT,
    SMALL,
    normal,
    offsets,
    qkv,
)


@pytest.mark.parametrize(
    ("build", "size", "stride"),
    [(DEFAULT, 32, 16), (SMALL, 12, 4), (SMALL, 16, 16), (SMALL, 128, 8)],
    ids=str,
)
@pytest.mark.parametrize("learned", ["", "weight", "position", "weight position"])
def test_compress(device, build, size, stride, learned):
    lengths = (size - 1, 0, size, 3 * size + 5, size + stride - 1)
    cu_seqlens, like = offsets(lengths, device), (build.dtype, device)
    parameters = {
        "weight": normal(build.kv_heads, size * build.dim, build.dim, like=like, seed=3) / 64,
        "position": normal(build.kv_heads, size, build.dim, like=like, seed=4),
    }
    names = learned.split()

    def bind(function):
        kernel = {"kernel_size": size, "kernel_stride": stride}
        return lambda x, *rest: function(
            x, cu_seqlens, **dict(zip(names, rest, strict=True)), **kernel
        )

    inputs = [qkv(build, sum(lengths), device)[1], *map(parameters.get, names)]
    oracle.assert_matches(bind(compress), bind(oracle.compress), inputs, f"x {learned}")
    used = bind(oracle.compress)(*inputs).flatten(1).any(1)
    assert torch.equal(bind(compress)(*inputs).flatten(1).any(1), used)
