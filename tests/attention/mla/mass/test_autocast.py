"""`attention_mass` under autocast."""

import pytest
import torch

from cann_ops_tilelang import attention_mass
from tests.attention.mla.inputs import draw
from tests.attention.mla.mass import oracle
from tests.attention.mla.mass.inputs import any_lse, arguments

pytestmark = pytest.mark.slow_on_model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_queries_and_keys_to_bf16_but_not_the_lse(device, dtype):
    case = draw(device, 4, 8, 70, "split")
    case.q, case.q_rope = case.q.split([512, 64], 2)
    wide = {name: getattr(case, name).float() * 1.001 for name in ("q", "q_rope", "kv", "rope")}
    with torch.autocast(device, dtype):
        mass = attention_mass(**arguments(case.but(**wide), any_lse(case)))
    oracle.check(case, any_lse(case), mass)
