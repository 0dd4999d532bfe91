"""The layer under FSDP2, in two processes. Its parameters are then DTensors."""

import datetime

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, init_device_mesh

from cann_ops_tilelang import NativeSparseAttention
from tests.attention.nsa.inputs import normal, offsets


def check(mesh, kv_heads, axis):
    layer = NativeSparseAttention(8, 4, kv_heads, 64, device="meta")
    fully_shard(layer, mesh=mesh, shard_placement_fn=lambda parameter: Shard(axis))
    layer.to_empty(device="cpu")
    for module in layer.modules():
        module.reset_parameters()
    cache = layer.new_cache(1, 64)

    plain = NativeSparseAttention(8, 4, kv_heads, 64)
    whole = {name: value.full_tensor() for name, value in layer.state_dict().items()}
    for name in ("k_compress_weight", "v_compress_weight", "k_compress_position"):
        assert torch.equal(whole[name], plain.state_dict()[name])
    plain.load_state_dict(whole)
    x, cu_seqlens = normal(50, 8, like=(torch.float32, "cpu"), seed=0), offsets([50], "cpu")
    torch.testing.assert_close(layer(x, cu_seqlens, cache), plain(x, cu_seqlens))


def worker(rank, store):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    # Even shards, an empty shard, and shards that cut through a head.
    for kv_heads, axis in [(2, 0), (1, 0), (2, 1)]:
        check(mesh, kv_heads, axis)
    dist.destroy_process_group()


def test_a_layer_made_on_the_meta_device_resets_and_decodes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
