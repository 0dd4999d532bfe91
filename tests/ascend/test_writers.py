"""Each form of the quantiser and of the caches' writers lowers and fits, and needs its guards."""

import itertools
import re

import pytest
import torch

from cann_ops_tilelang import pool_index_pages, store_index_keys
from cann_ops_tilelang.attention.hisa.contract import HEAD_DIMS
from cann_ops_tilelang.attention.hisa.paged.ascend import programs as paged
from cann_ops_tilelang.attention.hisa.paged.cache import PAGE_SIZES
from cann_ops_tilelang.attention.mla.ascend import programs as mla
from cann_ops_tilelang.quantize.ascend import programs as quantize
from cann_ops_tilelang.testing import AscendModelError, ascend_model
from tests.ascend.test_lowering import assert_lower_and_fit
from tests.backends import MODEL_CORES
from tests.levels import up_to_level

pytestmark = pytest.mark.ascend

FLOATS, INDICES = ("bfloat16", "float16", "float32"), ("int32", "int64")
FORMS = up_to_level(
    [(quantize.quantizer, 33, "float16")],
    [],
    [
        *itertools.product([quantize.quantizer], (1, 128, 7168, 8192, 70_001), FLOATS),
        *itertools.product([paged.writer], HEAD_DIMS, PAGE_SIZES, FLOATS, INDICES),
        *itertools.product([mla.writer], (False, True), INDICES),
    ],
)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form[1:])))
def test_each_form_lowers_and_fits(form):
    listing, *settings = form
    assert_lower_and_fit(listing(*settings, 32))


@pytest.mark.parametrize("writer", up_to_level(["store"], [], ["pool"]))
def test_without_the_search_two_cores_would_write_a_place_that_is_named_twice(writer):
    def without_the_search(source):
        edited, count = re.subn(r"::vmin\(.*MODE_MERGING\);", "", source)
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
