"""Context-parallel prefill: two processes, each with half of the rows and all of the keys."""

import datetime

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

from cann_ops_tilelang import hisa_indexer
from tests.attention.hisa.inputs import Inputs, normal, scattered

ROWS, WHOLE = Shard(0), Replicate()
BY_ROW = Inputs(ROWS, WHOLE, WHOLE, ROWS, ROWS, ROWS)


def check(mesh, rows, placements, topk_tokens, block_topk=6, offsets=None, candidate_topk=None):
    """Returns the result's placement, and the number of collectives in the call."""
    inputs = normal(scattered(rows, 2000), 2000, 16, 64)
    if offsets is not None:
        inputs = *inputs, torch.tensor(offsets, dtype=torch.int32)
    kwargs = {"k_block_size": 64, "block_topk": block_topk, "topk_tokens": topk_tokens}
    kwargs["candidate_topk"] = candidate_topk
    spread = [
        distribute_tensor(tensor, mesh, [placement], src_data_rank=None)
        for tensor, placement in zip(inputs, placements, strict=True)
    ]
    with CommDebugMode() as collectives:
        out = hisa_indexer(*spread, **kwargs)
    assert out.shape == (rows, topk_tokens)
    assert torch.equal(out.full_tensor(), hisa_indexer(*inputs, **kwargs))
    return *out.placements, collectives.get_total_counts()


def worker(rank, store):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    # Even and uneven shards. Then another width, which must not hit a cache.
    for rows, topk_tokens in [(8, 100), (7, 100), (8, 50)]:
        assert check(mesh, rows, BY_ROW, topk_tokens) == (ROWS, 0)
    assert check(mesh, 8, [WHOLE] * 6, 100) == (WHOLE, 0)
    # What is replicated is split for free; key factors that are split are gathered.
    assert check(mesh, 8, BY_ROW._replace(cu_seqlen_ks=WHOLE, weights=WHOLE), 100) == (ROWS, 0)
    assert check(mesh, 8, BY_ROW._replace(k_scale=ROWS), 100) == (ROWS, 1)
    assert check(mesh, 8, BY_ROW, 100, block_topk=None) == (ROWS, 0)
    assert check(mesh, 7, BY_ROW, 100, block_topk=None, candidate_topk=130) == (ROWS, 0)
    assert check(mesh, 8, [*BY_ROW, WHOLE], 100, offsets=[0, 77, 1500, 2000]) == (ROWS, 0)
    assert check(mesh, 8, [*BY_ROW, ROWS], 100, offsets=[0, 77, 1500, 2000]) == (ROWS, 1)
    dist.destroy_process_group()


def test_two_processes_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
