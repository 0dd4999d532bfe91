"""How the CUDA kernels divide an entry."""

import itertools

from cann_ops_tilelang.attention.compressor.cuda.plan import parts_for, tile_of
from cann_ops_tilelang.attention.compressor.form import Form


def test_the_tiles_cover_an_entry_and_can_be_launched():
    widths = 2, 38, 256, 1024, 2**14 - 2, 2**14
    for form in itertools.starmap(Form, itertools.product(range(2, 129), (False, True), widths)):
        tile = tile_of(form)
        assert form.dim % tile.vector == 0
        assert 0 <= tile.rows * tile.splits - form.terms < tile.rows
        assert 0 <= tile.columns * tile.count - form.dim < tile.columns
        assert tile.threads <= 512
        assert 2**24 // form.ratio * tile.count < 2**31
        assert 1 <= parts_for(form, 2**17, sms=1) <= parts_for(form, 2**17, sms=132) < 2**13
