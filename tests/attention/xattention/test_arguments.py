"""What XAttention's functions refuse."""

import re

import pytest

from cann_ops_tilelang import xattn_estimate
from cann_ops_tilelang.testing import ascend_model
from tests.attention.xattention.calls import (
    BAD_ARGUMENTS,
    FUNCTIONS,
    bad_call,
    every_function,
    good_arguments,
)
from tests.attention.xattention.oracle import states


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_a_bad_argument_is_named(device, message):
    function, arguments = bad_call(message, device)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        function(**arguments)


@pytest.mark.cuda
def test_a_gpu_refuses_fp32_and_tensors_left_on_the_cpu(device):
    q, k, _ = states(device, 10)
    with pytest.raises(TypeError, match=r"bfloat16 or torch\.float16, got torch\.float32"):
        xattn_estimate(q.float(), k.float())
    with pytest.raises(ValueError, match="key_states must be on cuda:0"):
        xattn_estimate(q, k.cpu())


@every_function
def test_an_npu_is_refused(name):
    with ascend_model(), pytest.raises(NotImplementedError, match="has no Ascend kernels"):
        FUNCTIONS[name](**good_arguments(name, "cpu"))
