"""Which tensors reach a kernel as they lie, and which are copied first."""

import pytest
import torch

from cann_ops_tilelang._torch.layouts import as_aligned

# For a view of a BF16 [4, 6, 32] tensor: whether it is kept, without `strided` and with it.
VIEWS = {
    "whole": (lambda x: x, True, True),
    "64 bytes on": (lambda x: x.flatten(0, 1)[1:], True, True),
    "16 bytes on": (lambda x: x.view(-1, 8)[1:], False, True),
    "2 bytes on": (lambda x: x[..., 1:9], False, False),
    "slice of each row": (lambda x: x[..., 8:24], False, True),
    "outer axes swapped": (lambda x: x.transpose(0, 1), False, True),
    "rows 8 bytes apart": (lambda x: x.view(-1, 4), True, False),
    "every other element": (lambda x: x[..., ::2], False, False),
    "broadcast": (lambda x: x[:1].expand(4, -1, -1), False, False),
}


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_only_what_a_kernel_cannot_address_is_copied(name, strided):
    cut, *kept = VIEWS[name]
    view = cut(torch.randn(4, 6, 32).bfloat16())
    result = as_aligned(view, strided)
    assert (result is view) == kept[strided]
    assert torch.equal(result, view)
    assert result is view or (result.is_contiguous() and result.data_ptr() % 64 == 0)
