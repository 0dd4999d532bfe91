"""What the dense loss promises on a GPU: its memory, its bits, streams and no new kernels."""

import pytest
import torch

from cann_ops_tilelang._cuda import ADA, AMPERE, gpu
from cann_ops_tilelang.attention.indexer_loss.dense.cuda import launcher, plan
from tests.attention.indexer_loss.dense import oracle, test_hard_inputs
from tests.attention.indexer_loss.dense.inputs import LEAVES, documents, draw
from tests.attention.mla.inputs import Random, same_bits
from tests.backends import deterministic
from tests.levels import up_to_level

pytestmark = pytest.mark.cuda

MIB = 2**20


def check_some_rows(case, count=48):
    """Only those get a weight, so the oracle can leave out the others. Returns the workspace."""
    rows = torch.linspace(0, len(case.q) - 1, count, dtype=torch.float64).long().cuda()
    row_weights = torch.zeros_like(case.row_weights).index_copy_(0, rows, case.row_weights[rows])
    leaves = {name: getattr(case, name).detach().requires_grad_() for name in LEAVES}
    torch.cuda.reset_peak_memory_stats()
    loss = case.but(**leaves, row_weights=row_weights).run()
    workspace = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    grad_q, grad_k, grad_weights = torch.autograd.grad(loss, list(leaves.values()))
    some = case.but(
        **{n: x[rows] for n, x in case.tensors().items() if n not in ("k", "teacher_k")}
    )
    grads = {"q": grad_q[rows], "k": grad_k, "weights": grad_weights[rows]}
    oracle.check(some, loss.detach(), grads)
    assert not grad_q.index_fill_(0, rows, 0).any()
    return workspace


@pytest.mark.parametrize("has_lse", [True, False], ids=["lse", "no_lse"])
@pytest.mark.parametrize(
    ("strips", "lengths"),
    [(64 * 5, (500, 60, 1, 70)), (64 * 3, (90,) * 7), (64 * 3, (600, 31)), (9, (200, 3, 400))],
    ids=["rounds", "narrow_windows", "low_groups", "chunks_of_single_rows"],
)
def test_a_small_workspace(device, strips, lengths, has_lse, monkeypatch):
    monkeypatch.setattr(plan, "MAX_STRIPS", strips)
    monkeypatch.setattr(launcher, "plan_for", plan.plan_for.__wrapped__)
    case = draw(device, documents(*lengths))
    (case.with_sinks() if has_lse else case).check()


def test_the_warm_up_of_deepseek_v32(device):
    case = draw(device, documents(8192, 8192, 4096), (64, 128), (128, 576))
    lse = 9 + Random(device).uniform(len(case.q), 128)
    assert check_some_rows(case.but(weights=case.weights.bfloat16(), lse=lse), 321) < 256 * MIB


def test_262144_tokens(device):
    """The queries of both the indexer and the teacher have more than 2**31 elements."""
    case = draw(device, documents(*[1000] * 262, 300), (64, 128), (16, 576))
    assert check_some_rows(case) < 256 * MIB


@pytest.mark.parametrize("keys", [262_144, 500_000])
def test_very_long_windows(device, keys):
    ends = torch.arange(keys - 149, keys + 1)
    assert check_some_rows(draw(device, (0 * ends, ends), keys=keys), 5) < 256 * MIB


@pytest.mark.parametrize("keys", up_to_level([2**22 + 300], [], [2**24]))
def test_keys_past_2_to_the_31_bytes(device, keys):
    case, before = draw(device, documents(300), teacher=(4, 2, 128)), keys - 300

    def after_zeros(x):
        return torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1) + (before, 0))

    moved = {name: getattr(case, name) + before for name in ("cu_seqlen_ks", "cu_seqlen_ke")}
    moved |= {name: after_zeros(getattr(case, name)) for name in ("k", "teacher_k")}
    loss, grads = case.but(**moved).with_gradients()
    oracle.check(case, loss, grads | {"k": grads["k"][before:]})
    assert not grads["k"][:before].any()


@pytest.mark.parametrize("lengths", [(9000,), (700, 50, 3000) * 5], ids=["one", "packed"])
def test_every_run_gives_the_same_bits(device, lengths, monkeypatch):
    """With fewer CTAs too, and in deterministic mode, which fills the workspace with NaN."""
    case = draw(device, documents(*lengths), (7, 128))

    def results():
        loss, grads = case.with_gradients()
        return loss[None], *grads.values()

    first, *others = (results() for _ in range(4))
    monkeypatch.setattr(gpu.gpu_of(case.q), "sms", 7)
    with deterministic():
        others.append(results())
    assert first[0].isfinite()
    assert all(all(map(same_bits, first, other)) for other in others)


def test_more_ctas_than_are_resident_do_not_deadlock(device, monkeypatch):
    case = draw(device, documents(900))
    monkeypatch.setattr(gpu.gpu_of(case.q), "sms", 1000)
    case.check()


def test_calls_queue_on_the_current_stream_and_do_not_wait(device):
    case = draw(device, documents(200, 70))
    late = case.but(q=torch.zeros_like(case.q), cu_seqlen_ke=case.cu_seqlen_ke.long())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late.with_gradients()
        torch.cuda._sleep(10**9)
        late.q.copy_(case.q)
        loss, grads = late.with_gradients()
        assert not torch.cuda.current_stream().query()
        oracle.check(case, loss, grads)


def test_new_lengths_and_numbers_of_heads_compile_nothing(device, forbid_loading):
    first = draw(device, documents(), teacher=(1, 1, 128))
    first.with_gradients()
    first.with_gradients(names=["k"])  # The scaling kernel is built for the gradients it gets.
    forbid_loading()
    draw(device, documents(70), (3, 128), (6, 2, 128)).check()
    draw(device, documents(9, 200), (8, 128), (5, 5, 128)).check(names=["k"])


@pytest.mark.parametrize(
    ("arch", "indexer", "teacher"),
    up_to_level([(ADA, (5, 128), (3, 576))], [], [(AMPERE, (4, 32), (6, 2, 192))]),
    ids=str,
)
def test_the_kernels_for_older_gpus_are_right_on_this_one(device, arch, indexer, teacher, run_as):
    run_as(arch)
    case = draw(device, documents(400, 1, 170), indexer, teacher)
    case.check()
    case.with_sinks().check()


def test_older_gpus_ignore_padding_too(device, run_as):
    run_as(ADA)
    test_hard_inputs.test_padding_between_documents_may_hold_anything(device, (3, 576), torch.nan)
