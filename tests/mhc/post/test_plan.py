"""How many threads the CUDA backward pass gives a token. No GPU is needed."""

import pytest

from cann_ops_tilelang.mhc.post.cuda.plan import threads_for
from cann_ops_tilelang.mhc.post.form import Form


@pytest.mark.parametrize(
    ("channels", "threads"), [(7168, 512), (4096, 512), (2048, 256), (5120, 128), (7167, 128)]
)
def test_a_cta_is_as_large_as_a_row_keeps_busy(channels, threads):
    assert threads_for(Form(4, mixes=True), channels) == threads
