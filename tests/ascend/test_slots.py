"""The search for repeated slots, without which two cores of a writer would race."""

import re

import pytest
import torch

from cann_ops_tilelang import pool_index_pages, store_index_keys
from cann_ops_tilelang.testing import AscendModelError, ascend_model
from tests.backends import MODEL_CORES
from tests.levels import up_to_level

pytestmark = pytest.mark.ascend


@pytest.mark.parametrize("writer", up_to_level(["store"], [], ["pool"]))
def test_without_the_search_two_cores_would_write_a_place_that_is_named_twice(writer):
    def without_the_search(source):
        edited, count = re.subn(r"nearest = simd_inst::vsel\(.*;", "", source)
        assert count == 1
        return edited

    cache, twice = torch.zeros(9, 64, 68, dtype=torch.uint8), torch.tensor([7, 1, 7])
    calls = {
        "store": lambda: store_index_keys(torch.ones(3, 64).bfloat16(), cache, twice),
        "pool": lambda: pool_index_pages(cache, cache.new_zeros(9, 80), twice),
    }
    with (
        ascend_model(cores=MODEL_CORES, edit=without_the_search),
        pytest.raises(AscendModelError, match=r"race: block \d also writes"),
    ):
        calls[writer]()
