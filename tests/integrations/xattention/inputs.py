"""The models that the tests of `enable_xattention` share."""

import copy

from cann_ops_tilelang.integrations.transformers import enable_xattention
from tests.integrations.models import Watch, build


def pair(family, device="cpu", **changes):
    stock = build(family, device, **changes)
    return enable_xattention(copy.deepcopy(stock), threshold=1), stock


def sparse_lengths(run):
    """The batch, queries and keys of each call."""
    with Watch() as watch:
        run()
    calls = watch.calls.get("xattention_prefill", [])
    return [(len(q), q.shape[2], k.shape[2]) for q, k, *_ in calls]
