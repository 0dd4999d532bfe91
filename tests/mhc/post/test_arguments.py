"""What `mhc_post` refuses, eagerly and in a fake."""

import re

import pytest
import torch

from cann_ops_tilelang import mhc_post
from tests.mhc.post.inputs import make

NAMES = ("x", "residual", "post", "comb")


def arguments(device="cpu", streams=4):
    return dict(zip(NAMES, make([2, 3], streams, 8, device)[0], strict=True))


BAD = [
    ("x", lambda t: t.int(), TypeError, "torch.float16 or torch.float32, got torch.int32"),
    ("residual", lambda t: t.int(), TypeError, "residual must have dtype torch.bfloat16, torch."),
    ("post", lambda t: t.int(), TypeError, "post must have dtype torch.bfloat16, torch.float16 or"),
    ("comb", lambda t: t.int(), TypeError, "comb must have dtype torch.bfloat16, torch.float16 or"),
    ("x", lambda t: t.sum(), ValueError, "x must have shape [..., C], got []"),
    ("residual", lambda t: t[0], ValueError, "residual must have shape [..., n, C], with 4 dim"),
    ("residual", lambda t: t[..., :7], ValueError, "[..., n, C] = [2, 3, 4, 8], got [2, 3, 4, 7]"),
    ("residual", lambda t: t[:1], ValueError, "[..., n, C] = [2, 3, 4, 8], got [1, 3, 4, 8]"),
    ("post", lambda t: t[..., None], ValueError, "[..., n] = [2, 3, 4], got [2, 3, 4, 1]"),
    ("comb", lambda t: t[0, 0], ValueError, "[..., n, n] = [2, 3, 4, 4], got [4, 4]"),
    ("comb", lambda t: t[..., :3], ValueError, "[..., n, n] = [2, 3, 4, 4], got [2, 3, 4, 3]"),
]


@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD)
def test_a_bad_tensor_is_named(backend, name, spoil, error, message):
    for given in arguments(backend.device), arguments("meta"):
        with pytest.raises(error, match=re.escape(message)) as raised:
            mhc_post(**given | {name: spoil(given[name])})
        assert str(raised.value).startswith(f"{name} must")


@pytest.mark.parametrize("name", NAMES)
def test_what_is_no_tensor_is_named(name):
    with pytest.raises(TypeError, match=f"^{name} must be .*Tensor.*, got list"):
        mhc_post(**arguments() | {name: [1.0]})


@pytest.mark.parametrize("name", NAMES[1:])
def test_another_device_is_named(device, name):
    given = arguments(device)
    elsewhere = given[name].to("meta" if device == "cpu" else "cpu")
    with pytest.raises(ValueError, match=f"^{name} must be on {device}"):
        mhc_post(**given | {name: elsewhere})


@pytest.mark.parametrize("streams", [0, 9])
def test_streams_are_limited(backend, streams):
    with pytest.raises(ValueError, match=f"streams n must be from 1 to 8, got {streams}"):
        mhc_post(**arguments(backend.device, streams))


@pytest.mark.parametrize(
    ("leading", "channels", "message"),
    [
        ([2**15, 2**15 + 1], 1, f"tokens must be from 0 to {2**30}, got {2**30 + 2**15}"),
        ([1], 2**27 + 1, f"channels C must be from 0 to {2**27}, got {2**27 + 1}"),
    ],
)
def test_sizes_are_limited(backend, leading, channels, message):
    (x, residual, post), _ = make([], 4, 1, backend.device, mixes=False)
    shapes = (channels,), (4, channels), (4,)
    huge = [t.expand(*leading, *s) for t, s in zip((x, residual, post), shapes, strict=True)]
    with pytest.raises(ValueError, match=message):
        mhc_post(*huge)


@pytest.mark.compiled
def test_the_message_survives_compilation():
    given = arguments()
    compiled = torch.compile(mhc_post, backend="aot_eager", fullgraph=True)
    with pytest.raises(Exception, match=re.escape("post must have shape [..., n] = [2, 3, 4]")):
        compiled(**given | {"post": given["post"][..., :3]})
