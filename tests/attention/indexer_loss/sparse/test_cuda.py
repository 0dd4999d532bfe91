"""What `indexer_loss` promises on a GPU: the same bits, streams, memory and no new kernels."""

import pytest
import torch

from cann_ops_tilelang._cuda import ADA, AMPERE
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda import plan
from tests.attention.indexer_loss.sparse import oracle, test_hard_inputs
from tests.attention.indexer_loss.sparse.inputs import Case, draw
from tests.attention.mla.inputs import Random, same_bits
from tests.backends import deterministic
from tests.levels import up_to_level

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("tokens", "count", "heads", "dim"),
    up_to_level([(900, 700, 64, 128)], [(1700, 8192, 32, 128), (900, 200, 1, 32)]),
)
def test_the_deterministic_mode_gives_the_same_bits_in_every_run(device, tokens, count, heads, dim):
    case = draw(device, tokens, count, heads, dim)
    with deterministic():
        runs = [case.with_gradients() for _ in range(3)]
    loss, grads = runs[0]
    oracle.check(case, loss, grads)
    for other_loss, others in runs[1:]:
        assert all(map(same_bits, (loss, *grads.values()), (other_loss, *others.values())))


def test_the_deterministic_mode_on_hard_inputs(device):
    with deterministic():
        draw(device, 6, 200).check(names=["k"])
        test_hard_inputs.test_row_weights_of_either_sign_and_any_size(device)
        test_hard_inputs.test_predictions_below_e_to_the_minus_100_keep_their_gradient(device)
        test_hard_inputs.test_a_nan_that_counts_shows_in_the_loss_and_the_gradients(device, "q")
        test_hard_inputs.test_a_row_that_does_not_count_gives_nothing_even_if_it_holds_nan(
            device, "no weight", slice(3)
        )


def test_calls_queue_on_the_current_stream_and_do_not_wait(device):
    case = draw(device, 140, 1100)
    late = torch.zeros_like(case.q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        case.with_gradients()
        torch.cuda._sleep(10**9)
        results = case.but(q=late.copy_(case.q)).with_gradients()
        assert not torch.cuda.current_stream().query()
        oracle.check(case, *results)


def test_new_lengths_and_strides_compile_nothing(device, forbid_loading):
    draw(device, 0, 0).check()
    forbid_loading()
    for tokens, count, heads in [(1, 8192, 64), (40, 70, 33), (300, 513, 64)]:
        case = draw(device, tokens, count, heads)
        q, k = (torch.cat((x, x), -1)[..., 128:] for x in (case.q, case.k))
        case.but(q=q, k=k).check()


def test_several_chunks(device):
    assert plan.chunks_for(1700, 8192).queries < 1700
    draw(device, 1700, 8192, 32).check()


@pytest.mark.parametrize(("tokens", "count"), up_to_level([(262_200, 128)], [], [(262_200, 8192)]))
def test_more_than_262144_tokens_in_under_256_mib(device, tokens, count):
    """`q` has more than 2**31 elements, and so have the longest lists."""
    random, rows = Random(device), torch.tensor([0, 131_072, 262_144, tokens - 1], device=device)
    q = torch.randn(tokens, 64, 128, dtype=torch.bfloat16, device=device)
    indices = torch.randint(tokens, (tokens, count), dtype=torch.int32, device=device)
    weights = random.normal(tokens, 64, dtype=torch.float32) / 50
    case = Case(q, random.normal(tokens, 128), weights, indices, random.uniform(tokens, count))
    case.row_weights = torch.zeros(tokens, device=device).index_fill(0, rows, 1)
    leaves = {name: getattr(case, name).requires_grad_() for name in ("q", "k", "weights")}

    torch.cuda.reset_peak_memory_stats()
    loss = case.run()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256 * 2**20
    grad_q, grad_k, grad_weights = torch.autograd.grad(loss, list(leaves.values()))
    some = case.but(**{name: x[rows] for name, x in case.tensors().items() if name != "k"})
    oracle.check(some, loss, {"q": grad_q[rows], "k": grad_k, "weights": grad_weights[rows]})
    assert not grad_q.index_fill_(0, rows, 0).any()


def test_keys_past_2_to_the_31_elements(device):
    case = draw(device, 5, 200)
    k = case.k.new_empty(2**24, 2, 128)[:, 1]
    k[-len(case.k) :] = case.k
    offsets = torch.full((5,), len(k) - len(case.k), device=device)
    loss, grads = case.but(k=k, offsets=offsets).with_gradients()
    oracle.check(case, loss, grads | {"k": grads["k"][-len(case.k) :]})


@pytest.mark.parametrize(
    ("arch", "heads", "dim"), up_to_level([(AMPERE, 64, 128)], [], [(ADA, 20, 32)])
)
def test_the_kernels_for_older_gpus_are_right_on_this_one(device, arch, heads, dim, run_as):
    run_as(arch)
    case = draw(device, 70, 700, heads, dim)
    case.check()
    with deterministic():
        case.check()
