"""What only the CUDA back end of `compress_kv` has."""

import pytest
import torch

from cann_ops_tilelang import compress_kv
from cann_ops_tilelang._cuda import HOPPER
from tests.attention.compressor import oracle
from tests.attention.compressor.checks import assert_identical, check, run, v4_shapes
from tests.attention.compressor.inputs import CSA, make
from tests.cuda.recorder import Recorder


def test_the_halves_of_one_projection_are_not_copied(monkeypatch):
    launches, case = Recorder(monkeypatch, HOPPER).launches, make(CSA, [8])
    values, gates = torch.cat(case[:2], 1).chunk(2, 1)
    case._replace(values=values, gates=gates).call(compress_kv)
    assert launches[-1].arguments["values"].data_ptr() == values.data_ptr()
    assert launches[-1].arguments["gates"].data_ptr() == gates.data_ptr()


@pytest.mark.cuda
@v4_shapes
def test_new_lengths_compile_nothing(device, shape, forbid_loading):
    run(make(shape, [0], device))
    forbid_loading()
    check(make(shape, [1, 300], device))


@pytest.mark.cuda
@v4_shapes
def test_more_entries_than_ctas(device, shape):
    """The bias's gradient then has parts of several entries. Each copy adds the same to it."""
    copies, length = 1024, 2 * shape.ratio + 1
    one = make(shape, [length], device)
    case = one._replace(values=one.values.repeat(copies, 1), gates=one.gates.repeat(copies, 1))
    case = case.with_offsets(range(0, copies * length + 1, length))
    case = case._replace(grad=one.grad.repeat(2 * copies, 1)[: copies * length // shape.ratio])
    entries, _, *grads, grad_bias = got = run(case)
    assert_identical(run(case), got)
    entry, _, *alone, own_grad_bias = run(one)
    assert_identical(
        [entries[: 2 * copies], *grads], [t.repeat(copies, 1) for t in (entry, *alone)]
    )
    torch.testing.assert_close(grad_bias / copies, own_grad_bias, rtol=1e-5, atol=1e-5)


@pytest.mark.cuda
def test_offsets_past_32_bits(device):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    last, tokens = make(CSA, [12], device), 2**21 + 16
    values, gates = (torch.zeros(tokens, 1024, dtype=t.dtype, device=device) for t in last[:2])
    grad = last.grad.new_zeros(tokens // 4, 512)
    values[-12:], gates[-12:], grad[-3:] = last.values, last.gates, last.grad
    case = last._replace(values=values, gates=gates, grad=grad)
    entries, _, *grads, grad_bias = run(case.with_offsets([0, tokens - 12, tokens]))
    ends = entries[-3:], last.cu_seqlens // 4, *(each[-12:] for each in grads), grad_bias
    oracle.check(ends, last)
    assert not any(each[:-12].any() for each in grads)
