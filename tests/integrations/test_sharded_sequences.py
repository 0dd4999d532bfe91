"""Neither call may attend to one rank's shard of a sequence as if that were all of it."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cann_ops_tilelang.integrations.transformers import enable_dsa, enable_xattention
from tests.integrations.models import batch, build


@pytest.fixture(
    params=[(enable_dsa, "deepseek_v32"), (enable_xattention, "llama")], ids=["dsa", "xattention"]
)
def model(request):
    enable, family = request.param
    return enable(build(family, num_hidden_layers=1))


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.compiled)], ids=["eager", "compiled"]
)
@torch.no_grad()
def test_pytorchs_context_parallel_is_refused(model, mesh, compiled):
    call, (ids, _) = (
        torch.compile(model, backend="eager") if compiled else model,
        batch(lengths=(256,)),
    )
    before, shard = call(ids[:, :128]).logits, ids.clone()
    # It does not restore itself after an exception.
    with context_parallel(mesh, buffers=[shard], buffer_seq_dims=[1]):  # noqa: SIM117
        with pytest.raises(ValueError, match=r"whole sequences .* PyTorch's context_parallel"):
            call(shard)
    assert torch.equal(call(ids[:, :128]).logits, before)


def test_deepspeeds_sequence_parallelism_is_refused(model, monkeypatch):
    """It puts its wrapper in the place of the model's attention."""

    def wrapper(*arguments, **keywords):
        raise AssertionError

    wrapper.__module__ = "deepspeed.runtime.sequence_parallel.ulysses_sp"
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", wrapper)
    with pytest.raises(ValueError, match="under DeepSpeed's sequence parallelism"):
        model(batch(lengths=(200,))[0])
