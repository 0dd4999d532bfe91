"""How the forward pass divides two lists and many heads, and what it launches. No GPU is needed."""

import itertools

import pytest
import torch

from cann_ops_tilelang import sparse_mla
from cann_ops_tilelang._cuda import ADA, AMPERE, HOPPER
from cann_ops_tilelang.attention.mla.cache import divider
from cann_ops_tilelang.attention.mla.cuda import plan
from tests.cuda.recorder import Recorder


@pytest.mark.parametrize(
    ("entries", "extra_entries", "first_tiles", "tiles"),
    [(128, 512, 2, 10), (1, 1, 1, 2), (65, 63, 2, 3), (0, 70, 0, 2), (70, 0, 2, 2)],
)
def test_each_list_has_tiles_of_its_own(entries, extra_entries, first_tiles, tiles):
    work = plan.forward(1, 64, entries, extra_entries, HOPPER, 132)
    assert (work.first_tiles, work.tiles) == (first_tiles, tiles)


@pytest.mark.parametrize(("arch", "sms"), [(HOPPER, 132), (AMPERE, 108), (ADA, 24)])
def test_groups_cover_the_heads_and_every_cta_has_work(arch, sms):
    lists = (1, 0), (128, 512), (8192, 8192)
    for tokens, heads, lengths in itertools.product((1, 2, 7, 33, 4096), range(17, 129), lists):
        work = plan.forward(tokens, heads, *lengths, arch, sms)
        assert work.group_heads % 16 == 0
        assert work.group_heads <= plan.forward_heads(heads, arch)
        assert (work.groups - 1) * work.group_heads < heads <= work.groups * work.group_heads
        assert 1 <= work.splits <= min(work.tiles, 32)
        assert work.ctas == min(tokens * work.groups * work.splits, sms)


def test_only_idle_sms_make_the_groups_smaller():
    sizes = [plan.forward(n, 64, 128, 512, HOPPER, 132).group_heads for n in (1, 3, 32, 4096)]
    assert sizes == [16, 32, 64, 64]


@pytest.fixture
def launch(monkeypatch):
    """The arguments of the main kernel, for two caches of 584 bytes with pages of 64 and of 6."""
    launches = Recorder(monkeypatch, HOPPER).launches

    def call(entries, extra_entries, pages=3):
        kv, extra_kv = (torch.empty(*n, 584, dtype=torch.uint8) for n in ((pages, 64), (5, 6)))
        indices, extra = (torch.zeros(2, n, dtype=torch.int32) for n in (entries, extra_entries))
        q = torch.empty(2, 64, 512, dtype=torch.bfloat16)
        sparse_mla(q, kv, indices, 0.1, extra_kv=extra_kv, extra_indices=extra)
        return kv, extra_kv, launches[0].arguments

    return call


def test_both_caches_are_passed_in_place_with_their_own_page_sizes(launch):
    kv, extra_kv, got = launch(128, 70)
    assert got["latent"].data_ptr() == kv.data_ptr()
    assert got["extra_kv"].data_ptr() == extra_kv.data_ptr()
    assert (got["page_factor"], got["page_shift"]) == divider(64)
    assert (got["extra_page_factor"], got["extra_page_shift"]) == divider(6)
    assert (got["first_tiles"], got["tiles"]) == (2, 4)


@pytest.mark.parametrize(
    ("lengths", "first_tiles"), [((0, 70), 0), ((128, 70, 0), 0), ((128, 0), 2)]
)
def test_an_empty_list_or_cache_has_no_tiles_and_is_not_passed(launch, lengths, first_tiles):
    *_, got = launch(*lengths)
    assert (got["first_tiles"], got["tiles"]) == (first_tiles, 2)
    assert all(got[name].numel() for name in ("latent", "indices", "extra_kv", "extra_indices"))
