"""How sparse MLA divides its work on a GPU. None is needed."""

import itertools
import random

import pytest

from cann_ops_tilelang._cuda import ADA, AMPERE, HOPPER
from cann_ops_tilelang.attention.mla.cache import divider
from cann_ops_tilelang.attention.mla.cuda import plan

MIB = 2**20
LARGEST = 2**31 - 1


def test_the_divider_is_exact_at_both_ends_of_every_range():
    draw = random.Random(0)
    sizes = [2**n + near for n in range(1, 31) for near in (-1, 0, 1)] + [LARGEST]
    for size in sizes + [draw.randrange(1, 2 ** draw.randrange(1, 32)) for _ in range(500)]:
        factor, shift = divider(size)
        assert factor < 2**32
        last_page = LARGEST // size * size
        for slot in (0, size - 1, size, last_page - 1, last_page, LARGEST):
            assert slot * factor >> shift == slot // size


@pytest.mark.parametrize(("arch", "sms"), [(HOPPER, 132), (AMPERE, 108), (ADA, 24)])
def test_workspaces_stay_within_their_limit(arch, sms):
    tokens = [*range(1, 300), 4096, 131_072]
    for shape in itertools.product(tokens, (1, 16, 40, 128), (1, 2048, 8192)):
        forward = plan.forward(*shape, 0, arch, sms)
        assert 1 <= forward.splits <= 32
        assert forward.workspace.nbytes <= 128 * MIB
        assert plan.backward(*shape).workspace.nbytes <= 129 * MIB


def test_only_few_queries_split_their_lists():
    splits = [
        plan.forward(tokens, 64, 2048, 0, HOPPER, 132).splits for tokens in (1, 32, 128, 4096)
    ]
    assert splits == [32, 4, 1, 1]
