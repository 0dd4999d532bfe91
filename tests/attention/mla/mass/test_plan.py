"""How a call's lists are dealt out to the CTAs."""

import pytest

from cann_ops_tilelang._cuda import AMPERE, HOPPER
from cann_ops_tilelang.attention.mla.mass.cuda.plan import Waves, shape_for, waves


@pytest.mark.parametrize(
    ("arch", "tokens", "entries", "expected"),
    [
        (HOPPER, 4096, 2048, Waves(ctas=132, whole_lists=4092, splits=32)),
        (HOPPER, 4096, 100, Waves(ctas=132, whole_lists=4092, splits=2)),
        (HOPPER, 100, 2048, Waves(ctas=100, whole_lists=0, splits=1)),
        (HOPPER, 1, 2048, Waves(ctas=32, whole_lists=0, splits=32)),
        (AMPERE, 20, 2048, Waves(ctas=120, whole_lists=0, splits=3)),
    ],
)
def test_only_the_lists_of_a_partial_wave_are_split(arch, tokens, entries, expected):
    assert waves(tokens, 128, entries, shape_for(128, arch), sms=132) == expected
