"""The estimate's account of GM and L2, and of how blocks share the cores."""

import pytest
import torch

from cann_ops_tilelang.traffic import ASCEND_950PR
from tests.ascend.snippets import Snippets

pytestmark = pytest.mark.ascend

CYCLES_PER_SECOND = 1.65e9
KIB, MIB, SECTOR = 1 << 10, 1 << 20, 128
KEEP, BYPASS = 0, 4
OPTIONS = SECTOR  # each launch also reads its options

# Each block moves option[0] bytes, from option[1] times its number on, under the hint option[2].
snippets = Snippets()
_EACH_KIB = """
  const long size = option[0], first = option[1] * block_idx, hint = option[2];
  for (long i = 0; i < size; i += 1024) {{ {}; if (i % 4096 == 3072) asc_sync_pipe(PIPE_MTE2); }}"""
read = snippets.add(
    _EACH_KIB.format(
        "asc_copy_gm2ub_align(ub + i % 4096, x + first + i, 1, 1024, 0, 0, false,"
        " asc_load_l2_cache_mode(hint), 1024, 1024)"
    )
)
write = snippets.add(
    _EACH_KIB.format(
        "asc_copy_ub2gm_align(out + first + i, ub, 1, 1024, asc_store_l2_cache_mode(hint), 0, 1024)"
    )
)
gather = snippets.add("asc_copy_gm2ub_align(ub, x, 64, 4, 0, 0, false, kLoadKeeps, option[0], 32);")


def some_bytes(count):
    return torch.zeros(count, dtype=torch.uint8)


def from_gm(model):
    """Of the last launch."""
    return model.estimates[-1].gm_bytes - OPTIONS


def test_all_cores_together_are_held_to_gms_bandwidth_and_then_to_l2s():
    x = some_bytes(64 * 64 * KIB)
    with snippets.model() as model:
        for _ in range(2):
            read(x, 64 * KIB, 64 * KIB, KEEP, blocks=64, model=model)
    cold, warm = model.estimates
    rates = ASCEND_950PR.gm_bytes_per_second, ASCEND_950PR.l2_bytes_per_second
    for estimate, rate in zip((cold, warm), rates, strict=True):
        assert estimate.memory_cycles == pytest.approx(len(x) / rate * CYCLES_PER_SECOND, rel=0.01)
    assert cold.cycles == cold.memory_cycles > cold.core_cycles
    assert warm.cycles == warm.core_cycles == cold.core_cycles > warm.memory_cycles


def test_a_share_of_the_cores_takes_as_long_over_that_share_of_the_work():
    cycles = []
    for cores in (32, 2):
        with snippets.model(cores=cores) as model:
            x = some_bytes(2 * cores * 64 * KIB)
            read(x, 64 * KIB, 64 * KIB, KEEP, blocks=2 * cores, model=model)
        assert model.l2_bytes == ASCEND_950PR.l2_bytes * cores // 32
        cycles.append(model.estimates[0].cycles)
    assert cycles[0] == pytest.approx(cycles[1], rel=0.001)


def test_blocks_beyond_the_cores_wait_their_turn():
    with snippets.model(cores=2) as model:
        for blocks in (1, 4, 5):
            read(some_bytes(4 * KIB), 4 * KIB, 0, KEEP, blocks=blocks, model=model)
    one, four, five = model.estimates
    assert five.core_cycles == 2 * four.core_cycles == 2 * one.core_cycles
    assert five.busy["vector MTE2"] == 2 * one.busy["vector MTE2"]


@pytest.mark.parametrize(("hint", "times"), [(KEEP, 1), (BYPASS, 3)])
def test_what_blocks_share_comes_from_gm_once_whatever_their_order(hint, times):
    for seed in (0, 1):
        with snippets.model(seed) as model:
            read(some_bytes(8 * KIB), 8 * KIB, 0, hint, blocks=3, model=model)
        assert from_gm(model) == times * 8 * KIB


def test_only_a_store_with_the_hint_leaves_its_bytes_in_l2():
    x, costs = some_bytes(8 * KIB), []
    with snippets.model() as model:
        for hint in (KEEP, BYPASS):
            write(None, len(x), 0, hint, model=model, out=x)
            costs.append(from_gm(model))
            read(x[4 * KIB :], 4 * KIB, 0, KEEP, model=model)
            costs.append(from_gm(model))
    assert costs == [0, 0, 8 * KIB, 4 * KIB]


def test_a_new_tensor_is_cold_even_at_an_old_address():
    with snippets.model() as model:
        memory = bytearray(8 * KIB)
        for _ in range(2):
            read(torch.frombuffer(memory, dtype=torch.uint8), 8 * KIB, 0, KEEP, model=model)
            assert from_gm(model) == 8 * KIB


def test_l2_keeps_no_more_than_it_holds():
    small, large = some_bytes(MIB), some_bytes(15 * MIB)
    with snippets.model(cores=1) as model:
        assert model.l2_bytes == 4 * MIB
        read(small, MIB, 0, KEEP, model=model)
        write(None, len(large), 0, KEEP, model=model, out=large)
        assert from_gm(model) == pytest.approx(11 * MIB, rel=0.001)
        read(small, MIB, 0, KEEP, model=model)
        assert from_gm(model) == pytest.approx(MIB * (1 - 4 / 16), rel=0.001)


@pytest.mark.parametrize(("stride", "sectors"), [(4, 2), (SECTOR, 64)])
def test_a_gather_pays_for_whole_sectors(stride, sectors):
    with snippets.model() as model:
        gather(some_bytes(8 * KIB), stride, model=model)
    assert (from_gm(model), model.estimates[0].l2_bytes) == (sectors * SECTOR, 0)
