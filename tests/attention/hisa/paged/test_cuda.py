"""What only a GPU can show: streams, memory, recompilation and Ada's kernels."""

import pytest
import torch

from cann_ops_tilelang._cuda import ADA
from tests.attention.hisa.paged.engine import BOTH_MODES, EXACT, PAGES_128, Batch, last_rows
from tests.attention.hisa.paged.step import Step

pytestmark = pytest.mark.cuda


@BOTH_MODES
def test_a_step_queues_on_the_current_stream_and_does_not_wait(device, setting):
    step = Step(setting, "packed", device, [(2, 9000), (1, 1300)])
    late = step.inputs | {"k": torch.zeros_like(step.inputs["k"])}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step.run(late, *step.held)
        late["k"].copy_(late["k"].clone())
        torch.cuda._sleep(2 * 10**9)
        late["k"].copy_(step.inputs["k"])
        out = step.run(late, *step.held)
        assert not torch.cuda.current_stream().query()
        step.check(out)


@BOTH_MODES
def test_new_lengths_compile_nothing(device, setting, forbid_loading):
    first = Step(setting, "packed", device, [])
    nothing = {name: first.inputs[name][:0] for name in ("k", "slots", "pages")}
    first.run(first.inputs | nothing, *first.held)
    forbid_loading()
    for requests in [[(1, 1)], [(1, 600_000)], [(3, 900)] * 300, [(2000, 30_000), (1, 77)]]:
        step = Step(setting, "packed", device, requests)
        step.check(step.run(step.inputs, *step.held))


@pytest.mark.parametrize("setting", [EXACT, PAGES_128], ids=str)
@pytest.mark.parametrize(
    ("requests", "rows", "length", "width"),
    [
        (1, 8192, 131_072, 2048),
        (3, 15_000, 15_000, 2560),
        (1024, 4, 32_768, 2560),
        (128, 1, 2**18, 2**14),
        (40, 1, 1000, 2**18),
        (2, 300, 1000, 2**18),
    ],
)
def test_workspace_stays_under_256_mib(device, setting, requests, rows, length, width):
    batch = Batch(setting, "packed", device, [last_rows(rows, length)] * requests, width=width)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = batch.run()
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 256 * 2**20
    batch.check(out, most_rows=8)


@pytest.mark.parametrize("setting", [EXACT, PAGES_128], ids=str)
def test_the_kernels_for_ada_are_right_on_this_gpu(device, setting, run_as):
    run_as(ADA)
    for requests in ([(1, 40_000), (3, 9000), (1, 5)], [(300, 20_000), (1, 9000), (20, 12_000)]):
        step = Step(setting, "packed-tails", device, requests)
        step.check(step.run(step.inputs, *step.held))
