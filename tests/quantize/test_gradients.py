"""The quantiser has no backward pass."""

import pytest
import torch

from cann_ops_tilelang import quantize_fp8
from tests.quantize.calls import assert_quantized
from tests.quantize.inputs import wide_range


@pytest.mark.slow_on_model
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_an_input_may_require_grad_but_a_backward_is_refused(backend, compiled):
    x = wide_range(9, 128).to(backend.device).requires_grad_()
    function = torch.compile(
        quantize_fp8, fullgraph=True, backend="aot_eager", disable=not compiled
    )
    values, scale = function(x)
    assert_quantized((values, scale), x)
    with pytest.raises(NotImplementedError, match="quantize_fp8 is forward only"):
        (x.sum() + scale.sum()).backward()
