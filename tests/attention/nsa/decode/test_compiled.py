"""The two ops that extend a cache pass `opcheck`."""

import pytest
import torch

from tests.attention.nsa.decode.inputs import COMMIT, EXTEND, Cache
from tests.attention.nsa.inputs import (
    SMALL,
    qkv,
)

pytestmark = pytest.mark.compiled


def test_nsa_compile_opcheck(device):
    cache = Cache(SMALL, [40, 40], 44, device)
    for rows in cache.contents[:4]:
        rows.nan_to_num_()  # opcheck takes NaN for a difference
    arguments = cache.arguments(*qkv(SMALL, 5, device), [4, 1])
    for result in arguments[:2]:
        result.zero_()
    assert set(torch.library.opcheck(EXTEND.default, arguments).values()) == {"SUCCESS"}
    EXTEND(*arguments)
    arguments = cache.commit_arguments(arguments[0].clone(), *arguments[1:])
    assert set(torch.library.opcheck(COMMIT.default, arguments).values()) == {"SUCCESS"}
