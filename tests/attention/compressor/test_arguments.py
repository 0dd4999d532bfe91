"""What `compress_kv` refuses, eagerly and in a fake."""

import re

import numpy as np
import pytest
import torch

from cann_ops_tilelang import compress_kv
from tests.attention.compressor.inputs import Shape, make
from tests.backends import of_dtype
from tests.tensors import becomes, elsewhere


def arguments(device="cpu", width=8):
    given = make(Shape(4, True, width), [9, 3], device)._asdict()
    del given["grad"]
    return given


def repeated(*shape):
    return lambda tensor: tensor.new_empty(1).expand(shape)


BAD = [
    ("values", becomes([1.0]), TypeError, "must be a torch.Tensor, got list"),
    ("gates", becomes(None), TypeError, "must be a torch.Tensor, got NoneType"),
    ("cu_seqlens", becomes([0, 12]), TypeError, "must be a torch.Tensor, got list"),
    ("bias", becomes(0.0), TypeError, "must be Tensor or None, got float"),
    ("ratio", becomes(4.0), TypeError, "must be an int, got float"),
    ("overlap", becomes(1), TypeError, "must be True or False, got int"),
    ("ratio", becomes(1), ValueError, "must be from 2 to 128, got 1"),
    ("ratio", becomes(129), ValueError, "must be from 2 to 128, got 129"),
    ("values", of_dtype(torch.int32), TypeError, "or torch.float32, got torch.int32"),
    ("gates", of_dtype(torch.int32), TypeError, "or torch.float32, got torch.int32"),
    ("bias", of_dtype(torch.int32), TypeError, "or torch.float32, got torch.int32"),
    ("cu_seqlens", of_dtype(torch.int64), TypeError, "dtype torch.int32, got torch.int64"),
    ("values", lambda t: t[None], ValueError, "must have shape [T, W], got [1, 12, 8]"),
    ("values", repeated(12, 0), ValueError, "width W must be from 1 to 16384, got 0"),
    ("values", repeated(12, 2**14 + 2), ValueError, "from 1 to 16384, got 16386"),
    ("values", repeated(2**24 + 1, 8), ValueError, "from 0 to 16777216, got 16777217"),
    ("gates", lambda t: t[1:], ValueError, "[T, W] = [12, 8], got [11, 8]"),
    ("bias", lambda t: t[:, :4], ValueError, "[ratio, W] = [4, 8], got [4, 4]"),
    ("cu_seqlens", lambda t: t[None], ValueError, "[sequences + 1], got [1, 3]"),
    ("cu_seqlens", lambda t: t[:1], ValueError, "length must be from 2 to 1048577, got 1"),
]


@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD)
def test_a_bad_argument_is_named(backend, name, spoil, error, message):
    for given in arguments(backend.device), arguments("meta"):
        with pytest.raises(error, match=f"^{name}.*{re.escape(message)}"):
            compress_kv(**given | {name: spoil(given[name])})


def test_overlap_needs_an_even_width(backend):
    with pytest.raises(ValueError, match="with overlap, values' width W must be even, got 7"):
        compress_kv(**arguments(backend.device, width=7))


@pytest.mark.parametrize("name", ["gates", "cu_seqlens", "bias"])
def test_another_device_is_named(device, name):
    given = arguments(device)
    with pytest.raises(ValueError, match=f"^{name} must be on {device}"):
        compress_kv(**given | {name: elsewhere(given[name])})


def test_settings_may_be_numpys():
    entries, _ = compress_kv(**arguments() | {"ratio": np.int8(4), "overlap": np.True_})
    assert torch.equal(entries, compress_kv(**arguments())[0])
