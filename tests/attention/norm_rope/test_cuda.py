"""What only the CUDA back end of `norm_rope` has."""

import pytest
import torch

from cann_ops_tilelang._cuda import HOPPER
from cann_ops_tilelang.attention.norm_rope.op import norm_rope
from tests.attention.norm_rope import oracle
from tests.attention.norm_rope.inputs import OUTPUT, QUERIES, make
from tests.cuda.recorder import Recorder


def test_strided_heads_are_not_copied(monkeypatch):
    launches, case = Recorder(monkeypatch, HOPPER).launches, make(QUERIES, 5, 4)
    case._replace(x=case.x[:, 1::2]).call(norm_rope)
    assert launches[0].arguments["x"].data_ptr() == case.x[0, 1].data_ptr()


@pytest.mark.cuda
def test_new_lengths_compile_nothing(device, forbid_loading):
    oracle.results(norm_rope, make(QUERIES, 0, 64, device))
    forbid_loading()
    case = make(QUERIES, 130, 64, device)
    oracle.check(oracle.results(norm_rope, case), case)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [QUERIES, OUTPUT], ids=["queries", "output"])
def test_offsets_past_32_bits(device, shape):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")

    def at_the_end(tensor):
        whole = tensor.new_zeros(2**16 + 3, *tensor.shape[1:])
        whole[-2:] = tensor
        return whole

    last = make(shape, 2, 64, device)
    case = last._make(at_the_end(t) if torch.is_tensor(t) else t for t in last)
    got = oracle.results(norm_rope, case)
    oracle.check([each[-2:] for each in got], last)
    assert torch.equal(case.call(norm_rope, overwrite=True)[-9:], got[0][-9:])
