"""What the paged ops refuse, on every device alike."""

import re

import pytest
import torch

from cann_ops_tilelang import hisa_indexer_paged, pool_index_pages, store_index_keys
from tests.attention.hisa.paged.calls import call, good_arguments
from tests.backends import of_dtype
from tests.tensors import becomes, elsewhere, strided, transposed, unaligned

INDEX, STORE, POOL = [hisa_indexer_paged], [store_index_keys], [pool_index_pages]

ALL = INDEX + STORE + POOL


def apart(stride):
    def view(x):
        return x.new_empty(5 * 8192).as_strided(x.shape, (stride, *x.stride()[1:]))

    return view


# The ops, the argument, what is done to it, and the end of a message that starts with its name.
WRONG_TYPES = [
    (ALL, "cache", becomes(None), "must be a torch.Tensor, got NoneType"),
    (ALL, "cache", torch.Tensor.char, "torch.uint8 or torch.float8_e4m3fn, got torch.int8"),
    (ALL, "page_means", torch.Tensor.char, "must have dtype torch.uint8, got torch.int8"),
    (ALL, "k_scale", torch.Tensor.half, "must have dtype torch.float32, got torch.float16"),
    (ALL, "k_scale", becomes(1.0), "must be Tensor or None, got float"),
    (STORE, "k", of_dtype(torch.int32), "or torch.float32, got torch.int32"),
    (STORE, "slot_mapping", torch.Tensor.short, "torch.int32 or torch.int64, got torch.int16"),
    (STORE, "power_of_two", becomes(1), "must be True or False, got int"),
    (POOL, "page_means", becomes(None), "must be a torch.Tensor, got NoneType"),
    (POOL, "pages", becomes([0]), "must be a torch.Tensor, got list"),
    (POOL, "pages", torch.Tensor.bool, "torch.int32 or torch.int64, got torch.bool"),
    (INDEX, "q", of_dtype(torch.half), "must have dtype torch.float8_e4m3fn, got torch.float16"),
    (INDEX, "weights", of_dtype(torch.int32), "or torch.float32, got torch.int32"),
    (INDEX, "block_table", torch.Tensor.long, "must have dtype torch.int32, got torch.int64"),
    (INDEX, "cu_seqlens_q", torch.Tensor.long, "must have dtype torch.int32, got torch.int64"),
    (INDEX, "context_lens", torch.Tensor.long, "must have dtype torch.int32, got torch.int64"),
    (INDEX, "out", torch.Tensor.long, "must have dtype torch.int32, got torch.int64"),
    (INDEX, "block_topk", becomes(6.0), "must be an int or None, got float"),
    (INDEX, "candidate_topk", becomes(1e3), "must be an int or None, got float"),
    (INDEX, "topk_tokens", becomes(None), "must be an int, got NoneType"),
    (INDEX + POOL, "slots", becomes(0), "must be True or False, got int"),
    (INDEX, "per_request", becomes(0), "must be True or False, got int"),
]

WRONG_VALUES = [
    (ALL, "cache", lambda x: x.flatten(1), "[pages, page, 1, D + 4], got [5, 4352]"),
    (ALL, "cache", lambda x: x.view(5, 64, 2, 34), "got [5, 64, 2, 34]"),
    (ALL, "cache", lambda x: x[:, :16], "must be 32, 64 or 128, got 16"),
    (ALL, "cache", lambda x: x[..., :64], "must be 36, 68 or 132, got 64"),
    (ALL, "cache", lambda x: x[:1].expand(2**25 + 1, -1, -1), "is an int32), got 33554433"),
    (ALL, "cache", strided, "must be dense, got shape [5, 64, 68] with strides [8704, 136, 2]"),
    (ALL, "cache", transposed, "must be dense, got shape [5, 64, 68] with strides [1, 5, 320]"),
    (ALL, "cache", apart(4360), "stride(0) must be a multiple of 16 bytes, got 4360"),
    (ALL, "cache", unaligned, "address must be a multiple of 16 bytes, got one that is 1 past"),
    (STORE, "cache", apart(4336), "must not overlap: stride(0) must be at least 4352, got 4336"),
    (ALL, "k_scale", becomes(None), "must be given with a float8_e4m3fn cache, got None"),
    (ALL, "k_scale", lambda x: x[:4], "must have shape [pages, page] = [5, 64], got [4, 64]"),
    (ALL, "k_scale", lambda x: x[:, None], "[pages, page, 1] = [5, 64, 1], got [5, 1, 64]"),
    (ALL, "k_scale", strided, "must be dense, got shape [5, 64] with strides [128, 2]"),
    (ALL, "k_scale", elsewhere, "like cache, got"),
    (STORE, "k_scale", apart(0), "must not overlap: stride(0) must be at least 64, got 0"),
    (ALL, "page_means", lambda x: x[:, :68], "[pages, D + 16] = [5, 80], got [5, 68]"),
    (ALL, "page_means", strided, "must be dense, got shape [5, 80] with strides [160, 2]"),
    (ALL, "page_means", apart(84), "stride(0) must be a multiple of 16 bytes, got 84"),
    (ALL, "page_means", unaligned, "address must be a multiple of 16 bytes"),
    (ALL, "page_means", elsewhere, "like cache, got"),
    (STORE + POOL, "page_means", apart(64), "stride(0) must be at least 80, got 64"),
    (INDEX, "page_means", becomes(None), "must be given unless block_topk is None, got None"),
    (STORE, "k", lambda x: x[:, None], "must have shape [T, D], got [3, 1, 64]"),
    (STORE, "k", lambda x: x[:, :32], "[T, the cache's D] = [3, 64], got [3, 32]"),
    (STORE, "slot_mapping", lambda x: x.repeat(2), "must be from 0 to 3 (the rows of k), got 6"),
    (STORE, "slot_mapping", lambda x: x[None], "must have shape [T], got [1, 3]"),
    (STORE, "slot_mapping", elsewhere, "like k, got"),
    (POOL, "pages", lambda x: x[None], "must have shape [L], got [1, 2]"),
    (POOL, "pages", elsewhere, "like cache, got"),
    (INDEX, "q", lambda x: x[..., :32], "the cache's D] = [3, 16, 64], got [3, 16, 32]"),
    (INDEX, "q", lambda x: x[:, :1].expand(3, 65, 64), "must be from 1 to 64, got 65"),
    (INDEX, "weights", lambda x: x[:2], "must have shape [M, H] = [3, 16], got [2, 16]"),
    (INDEX, "block_table", lambda x: x[0], "must have shape [R, P], got [4]"),
    (INDEX, "block_table", lambda x: x[:, :1].expand(2, 2**18 + 1), "keys), got 262145"),
    (INDEX, "block_table", elsewhere, "like q, got"),
    (INDEX, "cu_seqlens_q", lambda x: x[1:], "must have shape [R + 1] = [3], got [2]"),
    (INDEX, "context_lens", lambda x: x[1:], "must have shape [M] = [3], got [2]"),
    (INDEX, "block_topk", becomes(1), "the page size is at most 32768), got 1"),
    (INDEX, "block_topk", becomes(513), "must be from 2 to 512"),
    (INDEX, "topk_tokens", becomes(8193), "must be from 1 to 8192, got 8193"),
    (INDEX, "out", lambda x: x[:, :99], "[M, topk_tokens] = [3, 100], got [3, 99]"),
    (INDEX, "out", apart(0), "must not overlap, got shape [3, 100] with strides [0, 1]"),
    (INDEX, "out", apart(99), "must not overlap, got shape [3, 100] with strides [99, 1]"),
    (INDEX, "out", elsewhere, "like q, got"),
]


@pytest.mark.parametrize(
    ("error", "functions", "name", "spoil", "message"),
    [
        pytest.param(error, *case, id=f"{case[1]} {case[3]}")
        for error, table in [(TypeError, WRONG_TYPES), (ValueError, WRONG_VALUES)]
        for case in table
    ],
)
def test_bad_arguments_are_named(device, error, functions, name, spoil, message):
    good = good_arguments("split" if name == "k_scale" else "packed", device)
    for function in functions:
        call(function, good)  # what passed with these shapes must not vouch for other strides
        with pytest.raises(error, match=rf"\b{name}\b.*{re.escape(message)}"):
            call(function, good | {name: spoil(good[name])})


@pytest.mark.parametrize("function", ALL)
def test_a_packed_cache_takes_no_other_scales(function):
    k_scale = good_arguments("split", "cpu")["k_scale"]
    with pytest.raises(ValueError, match="k_scale must be None with a uint8 cache"):
        call(function, good_arguments("packed", "cpu") | {"k_scale": k_scale})


def test_the_exact_mode_checks_the_means_that_it_ignores():
    good = good_arguments("packed", "cpu") | {"block_topk": None}
    with pytest.raises(ValueError, match="page_means must have shape"):
        call(hisa_indexer_paged, good | {"page_means": good["page_means"][:4]})
