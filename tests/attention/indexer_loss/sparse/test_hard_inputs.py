"""Inputs that have broken other implementations, and values at the ends of their ranges."""

import pytest
import torch

from tests.attention.indexer_loss.sparse import oracle
from tests.attention.indexer_loss.sparse.inputs import draw
from tests.attention.mla.inputs import INT32, INT64, Random

pytestmark = pytest.mark.slow_on_model


def is_zero(loss, grads):
    return all(not x.count_nonzero() for x in (loss, *grads.values()))


@pytest.mark.nan_in_cube
@pytest.mark.parametrize("reason", ["no key", "no target", "no weight"])
@pytest.mark.parametrize("rows", [slice(3), slice(None)], ids=["the first rows", "all"])
def test_a_row_that_does_not_count_gives_nothing_even_if_it_holds_nan(device, reason, rows):
    """Such as DeepSeek-V4's first three, or a rank with nothing but padding."""
    case = draw(device, 9, 70)
    emptied = {"no key": case.indices, "no target": case.target, "no weight": case.row_weights}
    emptied[reason][rows] = -1 if reason == "no key" else 0
    case.q[rows], case.weights[rows] = torch.nan, torch.nan
    loss, grads = case.check()
    assert is_zero(loss, grads) == (rows.stop is None)
    assert not grads["q"][rows].count_nonzero() + grads["weights"][rows].count_nonzero()


@pytest.mark.parametrize(("tokens", "count", "keys"), [(0, 70, 9), (4, 0, 9), (4, 70, 0)])
def test_an_axis_without_entries(device, tokens, count, keys):
    assert is_zero(*draw(device, tokens, count, keys=keys).check())


def test_packed_sequences_of_one_token_and_of_lengths_that_end_inside_a_tile(device):
    lengths = torch.tensor([1, 67, 1, 1, 30], device=device)
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    places = torch.arange(len(starts), device=device) - starts
    indices = torch.arange(128, dtype=torch.int32, device=device).expand(len(starts), -1)
    indices = indices.where(indices <= places[:, None], -1)
    case = draw(device, len(starts), 128, 32, keys=len(starts), indices=indices, offsets=starts)
    _, grads = case.check()
    # The softmax of one key is 1, whatever its score.
    assert not grads["q"][places == 0].count_nonzero()


def test_tiles_without_a_key_before_the_last_one(device):
    case = draw(device, 3, 700)
    case.indices[:, :130], case.indices[:, 200:699] = -1, -1
    case.poisoned().check()


def test_predictions_below_e_to_the_minus_100_keep_their_gradient(device):
    case = draw(device, 6, 200, row_weights=None)
    loss, grads = case.but(weights=case.weights * 200).check()
    assert loss > 5 * 300
    assert grads["k"].count_nonzero()


def test_terms_without_a_target_are_zero(device):
    case = draw(device, 6, 200)
    case.target[:, 1::2] = 0
    case.but(weights=case.weights * 200).check()


@pytest.mark.parametrize("factor", [1e-38, 1e30])
def test_the_target_need_not_add_up_to_one(device, factor):
    case = draw(device, 6, 70)
    case.but(target=case.target * factor).check()


def test_row_weights_of_either_sign_and_any_size(device):
    factors = torch.tensor([-1, 1e-20, 0, 1e20, 1, -3e5], device=device)
    draw(device, 6, 70, row_weights=factors).check()


def test_a_dot_product_of_exactly_zero_has_no_gradient(device):
    case, random = draw(device, 6, 70), Random(device)
    q, k = random.integers(-1, 2, *case.q.shape), random.integers(-1, 2, *case.k.shape)
    case.but(q=q.bfloat16(), k=k.bfloat16()).check()


def test_a_key_that_every_query_lists_many_times(device):
    draw(device, 40, 200, keys=3).check()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_indices_and_offsets_at_the_ends_of_their_ranges(device, dtype):
    ends = [0, 7, -7, INT32.max, INT32.min, 9 - INT32.max]
    ends += [2**32, -(2**32), INT64.max, INT64.min] * (dtype == torch.int64)
    indices = [0, 8, 499, 500, -2, INT32.max, INT32.max - 1, INT32.min]
    offsets = torch.tensor(ends, dtype=dtype, device=device)
    indices = torch.tensor([indices] * len(ends), dtype=torch.int32, device=device)
    draw(device, *indices.shape, indices=indices, offsets=offsets).check()


@pytest.mark.nan_in_cube
@pytest.mark.parametrize("name", ["q", "k", "weights", "target", "row_weights"])
def test_a_nan_that_counts_shows_in_the_loss_and_the_gradients(device, name):
    case = draw(device, 1, 70)
    getattr(case, name)[oracle.slots_of(case)[0, 0] if name == "k" else 0].view(-1)[0] = torch.nan
    loss, grads = case.with_gradients()
    assert loss.isnan()
    assert all(grad.isnan().any() for grad in grads.values())
