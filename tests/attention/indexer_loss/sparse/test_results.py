"""The loss and its gradients on ordinary inputs."""

import pytest
import torch

from tests.attention.indexer_loss.sparse import oracle
from tests.attention.indexer_loss.sparse.inputs import LEAVES, draw
from tests.attention.mla.inputs import Random, large, same_bits
from tests.tensors import strided, transposed, unaligned

pytestmark = pytest.mark.slow_on_model


@pytest.mark.parametrize(
    ("tokens", "count", "heads", "dim"),
    [
        (13, 200, 64, 128),
        (13, 333, 32, 128),
        (7, 64, 1, 32),
        (7, 129, 24, 64),
        (7, 65, 47, 128),
        (1, 1, 64, 128),
        large(700, 2048, 64, 128),
        large(700, 2048, 32, 128),
        large(1500, 512, 64, 128),
        large(300, 8192, 64, 128),
        large(300, 2051, 16, 64),
        large(300, 700, 64, 32),
    ],
)
def test_the_loss_and_its_gradients(device, tokens, count, heads, dim):
    draw(device, tokens, count, heads, dim, keys=3 * count).check()


def test_the_cpu_takes_fp32_and_any_sizes():
    case = draw("cpu", 9, 50, 70, 24)
    case.but(q=case.q.float() * 1.001, k=case.k.float() * 1.001).check()


def test_bf16_weights_and_no_row_weights(device):
    case = draw(device, 9, 70, row_weights=None)
    case.but(weights=case.weights.bfloat16()).check()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_offsets_move_the_lists(device, dtype):
    draw(device, 12, 70, offsets=Random(device).integers(-200, 200, 12).to(dtype)).check()


@pytest.mark.parametrize("layout", [strided, transposed, unaligned])
def test_any_layout(device, layout):
    case = draw(device, 6, 70, offsets=torch.arange(6, device=device))
    case.indices = case.indices[:, None]
    case.but(**{name: layout(x) for name, x in case.tensors().items()}).check()


@pytest.mark.parametrize("factor", [-3.0, 1 / 3, 2.0**-20])
def test_the_gradients_follow_that_of_the_loss(device, factor):
    draw(device, 6, 70).check(factor=factor)


@pytest.mark.parametrize("names", [("q",), ("k",), ("weights",), ("k", "weights")], ids="+".join)
def test_some_gradients_alone(device, names):
    draw(device, 6, 200).check(names=names)


def test_a_graph_that_is_kept_gives_its_gradients_again(device):
    case = draw(device, 6, 70)
    leaves = [getattr(case, name).requires_grad_() for name in LEAVES]
    loss = case.run() * 3
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    assert all(map(same_bits, first, second))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_is_made_where_none_is_recorded(device, mode):
    class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.cann_ops_tilelang.indexer_loss.default:
                with self:
                    return op.decompose(*args)
            results = op(*args, **kwargs or {})
            if op is torch.ops.cann_ops_tilelang._indexer_loss.default:
                self.seen = [each.numel() for each in results]
            return results

    case = draw(device, 6, 70)
    for name in LEAVES:
        getattr(case, name).requires_grad_()
    with mode(), Sizes() as sizes:
        loss = case.run()
    assert sizes.seen == [1, 0, 0, 0]
    oracle.check(case, loss)


def test_the_target_and_the_row_weights_get_no_gradient(device):
    case = draw(device, 6, 70)
    case.target.requires_grad_(), case.row_weights.requires_grad_()
    assert not case.run().requires_grad


def test_the_inputs_stay_as_they_were(device):
    case = draw(device, 6, 70, offsets=torch.arange(6, device=device))
    before = {name: x.clone() for name, x in case.tensors().items()}
    case.with_gradients()
    assert all(same_bits(x, before[name]) for name, x in case.tensors().items())


def test_descent_brings_the_indexer_to_its_target(device):
    case = draw(device, 8, 16, 8, 32, row_weights=None)
    case.k = Random(device, 1).normal(16, 32)
    leaves = {name: getattr(case, name).float().requires_grad_() for name in LEAVES}
    case.indices = torch.arange(16, dtype=torch.int32, device=device).repeat(8, 1)
    case.target = Random(device).uniform(8, 16) ** 4
    optimizer, losses = torch.optim.Adam(leaves.values(), 0.02), []
    for _ in range(60):
        with torch.autocast(device, torch.bfloat16):
            losses.append(case.but(**leaves).run())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20
