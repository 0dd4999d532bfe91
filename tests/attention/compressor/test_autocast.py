"""`compress_kv` under autocast."""

import torch

from tests.attention.compressor.checks import assert_identical, run
from tests.attention.compressor.inputs import ODD, make


def test_autocast_changes_nothing(device):
    case = make(ODD, [12, 7], device)
    with torch.autocast(device, torch.bfloat16):
        got = run(case)
    assert_identical(got, run(case))
