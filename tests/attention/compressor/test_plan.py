"""How the kernels divide an entry."""

import itertools

from cann_ops_tilelang.attention.compressor.ascend import plan as ascend
from cann_ops_tilelang.attention.compressor.cuda.plan import parts_for, tile_of
from cann_ops_tilelang.attention.compressor.form import Form


def test_the_cuda_tiles_cover_an_entry_and_can_be_launched():
    widths = 2, 38, 256, 1024, 2**14 - 2, 2**14
    for form in itertools.starmap(Form, itertools.product(range(2, 129), (False, True), widths)):
        tile = tile_of(form)
        assert form.dim % tile.vector == 0
        assert 0 <= tile.rows * tile.splits - form.terms < tile.rows
        assert 0 <= tile.columns * tile.per_entry - form.dim < tile.columns
        assert tile.threads <= 512
        assert 2**24 // form.ratio * tile.per_entry < 2**31
        assert 1 <= parts_for(form, 2**17, sms=1) <= parts_for(form, 2**17, sms=132) < 2**13


def test_the_ascend_tiles_cover_an_entry_and_fit_in_ub():
    dtypes = {("bfloat16", "bfloat16"): 4, ("float32", "float16"): 6, ("float32", "float32"): 8}
    shapes = itertools.product(range(2, 129), (False, True), (2, 130, 2**14))
    for shape, pair, bias in itertools.product(shapes, dtypes, ("float32", None)):
        tile = ascend.tile_of(form := Form(*shape, *pair, bias))
        assert tile.columns % 64 == 0 or tile.columns in (16, 32)  # rows start at 32 bytes
        assert 0 <= tile.columns * tile.per_entry - form.dim < tile.columns
        assert (tile.rows - form.terms + 1) * tile.columns >= 64
        terms = tile.rows * tile.columns * (ascend.STAGES * dtypes[pair] + 8 * form.has_bias)
        assert terms + ascend.STAGES * 4 * max(tile.columns, 64) <= 248 * 1024
