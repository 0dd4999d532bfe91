"""What `attention_mass` promises on a GPU: the same bits, streams, large sizes, no new kernels."""

import pytest
import torch

from cann_ops_tilelang import attention_mass
from cann_ops_tilelang._cuda import ADA, AMPERE
from tests.attention.mla.inputs import Case, Random, draw, same_bits
from tests.attention.mla.mass import oracle
from tests.attention.mla.mass.inputs import any_lse, arguments, check
from tests.levels import up_to_level

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("heads", [64, 128])
def test_the_bits_depend_neither_on_the_run_nor_on_the_other_queries(device, heads):
    case = draw(device, 300, heads, 1100)
    lse, mass = any_lse(case), check(case)
    for rows in (300, 300, 133, 1):
        some = case.but(q=case.q[:rows], indices=case.indices[:rows])
        assert same_bits(attention_mass(**arguments(some, lse[:rows])), mass[:rows])


def test_calls_queue_on_the_current_stream_and_do_not_wait(device):
    case = draw(device, 140, 64, 1100)
    lse, late = any_lse(case), torch.zeros_like(case.q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        attention_mass(**arguments(case, lse))
        torch.cuda._sleep(10**9)
        mass = attention_mass(**arguments(case.but(q=late.copy_(case.q)), lse))
        assert not torch.cuda.current_stream().query()
        oracle.check(case, lse, mass)


def test_new_lengths_page_sizes_and_strides_compile_nothing(device, forbid_loading):
    check(draw(device, 0, 64, 0))
    forbid_loading()
    for tokens, count, form in [(1, 8192, "paged"), (40, 70, "strided"), (300, 513, "split")]:
        check(draw(device, tokens, 64, count, form))


@pytest.mark.parametrize("count", up_to_level([64], [], [8192]))
def test_more_than_262144_tokens_without_a_workspace(device, count):
    """`q` and `kv` have more than 2**31 elements, and so have the longest lists."""
    tokens, keys = 262_200, 3_800_000
    q = torch.randn(tokens, 16, 576, dtype=torch.bfloat16, device=device)
    kv = torch.randn(keys, 576, dtype=torch.bfloat16, device=device)
    case = Case(q, kv, torch.randint(keys, (tokens, count), dtype=torch.int32, device=device))
    lse, rows = any_lse(case), torch.tensor([0, 131_072, 262_144, tokens - 1], device=device)
    case.indices[rows, :20] = keys - 1 - Random(device).integers(0, 99, 20)

    torch.cuda.reset_peak_memory_stats()
    mass = attention_mass(**arguments(case, lse))
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    oracle.check(case.but(q=q[rows], indices=case.indices[rows]), lse[rows], mass[rows])


@pytest.mark.parametrize(
    ("arch", "heads", "dim"), up_to_level([(AMPERE, 128, 576)], [], [(ADA, 100, 512)])
)
def test_the_kernels_for_older_gpus_are_right_on_this_one(device, arch, heads, dim, run_as):
    run_as(arch)
    for tokens in (2, 73):
        check(draw(device, tokens, heads, 700, dim=dim))
