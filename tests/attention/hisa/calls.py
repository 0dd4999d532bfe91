"""Settings of the indexer, and ways to call it, that several test files share."""

import torch

from cann_ops_tilelang import hisa_indexer
from tests.attention.hisa.inputs import integers, sample, scattered
from tests.attention.hisa.oracle import Oracle


def options(k_block_size, block_topk, topk_tokens):
    return {"k_block_size": k_block_size, "block_topk": block_topk, "topk_tokens": topk_tokens}


OP = torch.ops.cann_ops_tilelang.hisa_indexer

# Drops blocks and tokens on a few thousand keys.
SMALL = options(64, 6, 100)


def run(backend, inputs, **kwargs):
    return hisa_indexer(*inputs.to(backend.device), **kwargs).cpu()


def case_id(case):
    return "-".join(map(str, case))


def small_inputs(backend, rows=9, keys=2000, seed=0):
    return integers(scattered(rows, keys, seed), keys, 64, 16, 64, seed).to(backend.device)


def run_setting(inputs, setting, device):
    return hisa_indexer(*inputs.to(device), **setting.flat)


def check_integers(windows, keys, setting, device):
    inputs = integers(windows, keys, setting.page, setting.heads, setting.dim)
    inputs = inputs._replace(weights=inputs.weights.to(setting.weights))
    out = run_setting(inputs, setting, device)
    Oracle(inputs, **setting.flat).assert_equal(out, sample(len(windows), 24))
