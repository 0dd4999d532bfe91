"""The oracle against transformers, which pairs neighbours and not halves."""

import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from tests.attention.norm_rope import oracle
from tests.attention.norm_rope.inputs import ODD, make


def test_it_is_the_norm_and_the_rotation_of_transformers():
    case = make(ODD, 5, 3)
    normed = stock.DeepseekV4UnweightedRMSNorm(case.eps)(case.x)
    for inverse, sin in (False, case.sin), (True, -case.sin):
        got = case._replace(inverse=inverse).call(oracle.normed_and_rotated)
        torch.testing.assert_close(got, stock.apply_rotary_pos_emb(normed, case.cos, sin))
