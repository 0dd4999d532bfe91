"""Ampere's expansion of E4M3, and the indexer's GEMM on each kind of tensor core."""

from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

from cann_ops_tilelang._cuda import ADA, AMPERE, compiler, e4m3, gpu
from tests.cuda.dot_products import SLAB, SLABS, dot_products_program

FP8 = torch.float8_e4m3fn


def byte_perm(dtype, name, first, second, selector):
    assert name == "__byte_perm"
    both = np.stack([first, second], 1).view(np.uint8)
    return both[:, [selector >> 4 * i & 7 for i in range(4)]].copy().view(dtype)[:, 0]


def test_every_code_expands_exactly_in_any_byte_beside_any_other(monkeypatch):
    """NumPy stands in for TileLang, so the kernels' own expression is evaluated."""
    monkeypatch.setattr(e4m3, "T", SimpleNamespace(uint32=np.uint32, call_extern=byte_perm))
    words = np.arange(2**16, dtype=np.uint32) * np.uint32(0x00010001)
    halves = np.stack(e4m3.expand(words), 1).view(np.float16).ravel()
    expected = words.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(halves.astype(np.float32) * e4m3.DIVISOR, expected)
    np.testing.assert_array_equal(np.signbit(halves), np.signbit(expected))


def dot_products(q, k):
    """`[ctas, keys, queries]`, by the kernels that an op would get."""
    arch, (ctas, width, dim) = gpu.gpu_of(q).arch, q.shape
    (built,) = compiler.build(
        {"dots": partial(dot_products_program, width, dim, arch)}, arch
    ).values()
    out = torch.empty(ctas, SLABS, SLAB, width, device=q.device)
    built.entry_point.call(q.contiguous(), k.view(ctas, SLABS, SLAB, dim), out)
    return out.flatten(1, 2)


def in_fp64(q, k):
    return k.double() @ q.double().mT


@pytest.mark.cuda
def test_ampere_multiplies_every_pair_of_codes_exactly_at_every_depth(device, run_as):
    run_as(AMPERE)
    codes, depths = torch.arange(256, device=device), torch.eye(128, device=device).long()
    # Each CTA has one depth that is not zero, a half of the keys' codes and a quarter of the
    # queries'.
    k = codes.view(2, 1, 1, 128, 1) * depths.view(128, 1, 128)
    q = codes.view(1, 4, 1, 64, 1) * depths.view(128, 1, 128)
    q, k = (x.expand(2, 4, -1, -1, -1).flatten(0, 2).byte().view(FP8) for x in (q, k))
    got = dot_products(q, k).double()
    torch.testing.assert_close(got, in_fp64(q, k), rtol=0, atol=0, equal_nan=True)


@pytest.mark.cuda
@pytest.mark.parametrize("arch", [None, ADA, AMPERE], ids=["native", "ada", "ampere"])
@pytest.mark.parametrize(("dim", "width"), [(128, 8), (128, 32), (64, 16)])
def test_a_dot_product_has_the_same_bits_among_any_number_of_queries(
    device, run_as, arch, dim, width
):
    if arch:
        run_as(arch)
    rng = torch.Generator().manual_seed(0)
    shapes = (4, 64, dim), (4, SLABS * SLAB, dim)

    q, k = (torch.randint(-4, 5, shape, generator=rng).to(FP8).to(device) for shape in shapes)
    assert torch.equal(dot_products(q[:, :width], k).double(), in_fp64(q[:, :width], k))

    q, k = ((20 * torch.randn(shape, generator=rng)).to(FP8).to(device) for shape in shapes)
    assert torch.equal(dot_products(q[:, :width], k), dot_products(q, k)[..., :width])
