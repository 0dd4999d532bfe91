"""Inputs that have broken other implementations, and the edges of the contract."""

import math

import pytest
import torch

from tests.attention.indexer_loss.dense import oracle
from tests.attention.indexer_loss.dense.inputs import documents, draw
from tests.attention.mla.inputs import Random

BOTH_TEACHERS = pytest.mark.parametrize("teacher", [(3, 576), (4, 2, 128)], ids=str)


def assert_nothing(loss, grads):
    assert loss == 0
    assert not any(grad.any() for grad in grads.values())


def compressed(tokens):
    """DeepSeek-V4's windows: a key for every four tokens, so the first three rows see none."""
    ends = torch.arange(1, tokens + 1) // 4
    return torch.zeros_like(ends), ends


def test_a_sink_and_a_sliding_window_count_through_lse(device):
    case = draw(device, compressed(90), teacher=(3, 512), indexer=(3, 64), keys=22)
    own = oracle.lse_of(case)
    window = 3 + Random(device).normal(90, 3, dtype=torch.float64)
    sinks = torch.tensor([0.0, 1.0, 2.0], dtype=torch.float64, device=device)
    others = [(window, sinks), (window + 2, sinks), (window, sinks + 9 * (sinks == 1))]
    losses = [case.check()[0]]
    losses += [case.but(lse=own.logaddexp(x).logaddexp(y).float()).check()[0] for x, y in others]
    assert torch.stack(losses).sort().values.diff().min() > 1e-3 * losses[0]


@BOTH_TEACHERS
@pytest.mark.parametrize("has_lse", [True, False])
def test_first_rows_without_a_key(device, teacher, has_lse):
    case = draw(device, compressed(70), teacher=teacher, keys=17)
    _, grads = case.but(lse=oracle.lse_of(case).float() if has_lse else None).check()
    assert not grads["q"][:3].any()
    assert not grads["weights"][:3].any()


@pytest.mark.parametrize("has_lse", [True, False])
def test_nothing_but_padding(device, has_lse):
    case = draw(device, (torch.arange(150), torch.arange(150)))
    for tensor in (case.q, case.k, case.weights, case.teacher_q, case.teacher_k):
        tensor.fill_(torch.nan)
    lse = torch.full((150, 3), -torch.inf, device=device) if has_lse else None
    assert_nothing(*case.but(lse=lse).with_gradients())


@BOTH_TEACHERS
@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, -torch.inf])
def test_padding_between_documents_may_hold_anything(device, teacher, garbage):
    starts, ends = documents(50, 30, 70, 140, 20)
    padding = ((starts == 50) | (starts == 150)).to(device)
    case = draw(device, (starts, ends), teacher=teacher)
    case.cu_seqlen_ke[padding] = 0
    for tensor in (case.q, case.k, case.weights, case.teacher_q, case.teacher_k, case.row_weights):
        tensor[padding] = garbage
    case.check()


def test_a_weight_of_0_or_a_target_of_zeros_leaves_a_row_out(device):
    case = draw(device, documents(100)).with_sinks()
    case.row_weights[10:20], case.lse[60:70] = 0, torch.inf
    for rows in (slice(10, 20), slice(60, 70)):
        case.q[rows], case.weights[rows] = torch.nan, torch.nan
    case.teacher_q[10:20] = torch.nan
    case.check()


@pytest.mark.parametrize("name", ["q", "k", "weights", "teacher_q", "teacher_k", "lse"])
def test_a_nan_that_counts_shows(device, name):
    case = draw(device, documents(100)).with_sinks()
    getattr(case, name)[50].view(-1)[1] = torch.nan
    loss, grads = case.with_gradients()
    assert loss.isnan()
    assert grads["k"].isnan().any()


@BOTH_TEACHERS
@pytest.mark.parametrize("lengths", [(1,), (1, 1, 1), (63, 1, 1, 62, 1, 1), (127, 2, 130)], ids=str)
def test_documents_of_one_token_and_windows_that_end_inside_a_tile(device, teacher, lengths):
    draw(device, documents(*lengths), teacher=teacher).check()


def test_keys_outside_a_window_do_not_count_however_high_they_score(device):
    case = draw(device, (torch.full((40,), 100), torch.arange(101, 141)), keys=300)
    for keys in (case.k, case.teacher_k):
        keys[:100] *= 1e4
        keys[140:] *= 1e4
    _, grads = case.check()
    assert not grads["k"][:100].any()
    assert not grads["k"][140:].any()


def test_predictions_below_e_to_the_minus_100(device):
    case = draw(device, documents(150))
    loss, _ = case.but(weights=case.weights * 200).check()
    assert loss > 100 * 150


@pytest.mark.parametrize("has_lse", [True, False])
def test_a_teacher_whose_probabilities_underflow(device, has_lse):
    case = draw(device, documents(150), softmax_scale=2.0)
    # Its logits are large, so these make them exact in FP32.
    case.teacher_q, case.teacher_k = case.teacher_q.round(), case.teacher_k.round()
    loss, grads = case.but(lse=oracle.lse_of(case).float() if has_lse else None).with_gradients()
    assert (oracle.as_lists(case).target.float()[-1] == 0).any()
    oracle.check(case, loss, grads)


def test_dot_products_of_exactly_0_pass_no_gradient(device):
    case = draw(device, documents(70))
    case.q[:, 1], case.k[5] = 0, 0
    _, grads = case.check()
    assert not grads["q"][:, 1].any()
    assert not grads["k"][5].any()


def test_a_uniform_indexer_loses_what_the_teacher_knows(device):
    """One head that attends to one of n keys is log(n) away from scores that are all equal."""
    case = draw(device, documents(70), teacher=(1, 576), row_weights=None)
    case.teacher_q.fill_(1), case.teacher_k.zero_()[0].fill_(10), case.weights.zero_()
    assert case.run().item() == pytest.approx(math.lgamma(71), rel=1e-6)


def test_32_index_heads(device):
    draw(device, documents(70, 45), indexer=(32, 128)).check()


def test_windows_far_outside_the_keys_are_clamped(device):
    for dtype, far in [
        (torch.int32, 2**31 - 1),
        (torch.int64, 2**32 + 5),
        (torch.int64, 2**63 - 1),
    ]:
        starts = torch.tensor([-far - 1, 3, far, -far, far, -far - 1], dtype=dtype)
        ends = torch.tensor([far, far, -far - 1, 7, far, -far - 1], dtype=dtype)
        draw(device, (starts, ends), keys=200).check()


@pytest.mark.parametrize(("tokens", "keys"), [(0, 0), (0, 9), (9, 0)])
def test_no_queries_or_no_keys(device, tokens, keys):
    windows = torch.zeros(tokens, dtype=torch.int32), torch.full((tokens,), 5)
    case = draw(device, windows, keys=keys)
    loss, grads = case.with_gradients()
    assert_nothing(loss, grads)
    assert all(grad.shape == getattr(case, name).shape for name, grad in grads.items())
