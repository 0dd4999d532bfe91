"""Probabilities add up to 1 for any finite logits, in every attention op and in both passes."""

import pytest
import torch

from cann_ops_tilelang import (
    block_sparse_attention,
    native_sparse_attention,
    selected_attention,
    xattention_prefill,
    xattn_estimate,
)
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import (
    DEFAULT,
    SCHEDULES,
    SMALL,
    make_inputs,
    offsets,
    random_blocks,
    settings_of,
)
from tests.attention.nsa.native.checks import picks_of
from tests.attention.xattention.oracle import random_mask, states

BF16_EPS = torch.finfo(torch.bfloat16).eps
both_schedules = pytest.mark.parametrize("schedule", SCHEDULES[:2])
# Every element of `q` and of `k`, and the scale.
extremes = pytest.mark.parametrize(
    ("query", "key", "scale"),
    [
        (3000, 3000, None),
        (3000, -3000, None),
        (1e5, 1e5, None),
        (1e18, 1e18, None),
        (3e3, 3e3, 1e30),
    ],
)


def assert_ones(out):
    torch.testing.assert_close(out, torch.ones_like(out), rtol=0, atol=BF16_EPS)


@extremes
@both_schedules
@pytest.mark.parametrize("tokens", [8, 400])
def test_equal_logits_in_nsa(device, schedule, tokens, query, key, scale):
    cu_seqlens, options = offsets([tokens], device), settings_of(DEFAULT)
    listed = random_blocks(DEFAULT, tokens, cu_seqlens)

    def results(query, key):
        """The outputs, and the gradients of the values, which are sums of probabilities."""
        q, k, v, k_compressed, v_compressed, gates = make_inputs(DEFAULT, tokens, device)
        q.fill_(query), k.fill_(key), k_compressed.fill_(key), v.fill_(1), v_compressed.fill_(1)

        def both(v, v_compressed):
            inputs = q, k, v, k_compressed, v_compressed, gates, cu_seqlens
            return torch.stack(
                (
                    selected_attention(q, k, v, listed, 64, cu_seqlens, scale, schedule=schedule),
                    native_sparse_attention(
                        *inputs, **options, softmax_scale=scale, schedule=schedule
                    ),
                )
            )

        return oracle.with_gradients(both, [v, v_compressed])

    got = results(query, key)
    assert_ones(got[0][0])
    for large, small in zip(got, results(0, 0), strict=True):
        assert (large - small).float().norm() <= BF16_EPS * small.float().norm()


def with_first_element(x, value):
    return torch.cat((torch.zeros_like(x[..., :1]) + value, x[..., 1:]), -1)


def shifts_like(q):
    """Each adds 0 or ±2**22 to a row's scores. Those of small integers then stay exact in FP32."""
    rng = torch.Generator().manual_seed(0)
    return 2048 * torch.randint(-1, 2, (*q.shape[:-1], 1), generator=rng).to(q)


@both_schedules
@pytest.mark.parametrize("build", [DEFAULT, SMALL], ids=str)
def test_a_large_shift_of_a_rows_logits_changes_nothing_in_nsa(device, schedule, build):
    cu_seqlens, options = offsets([330, 70], device), settings_of(build)
    inputs = [x.round() for x in make_inputs(build, 400, device)]

    def shifted(by, q, k, v, k_compressed, *rest):
        k, k_compressed = (with_first_element(x, 2048) for x in (k, k_compressed))
        return with_first_element(q, by), k, v, k_compressed, *rest

    shifts = shifts_like(inputs[0])
    picks = picks_of(shifted(shifts, *inputs), cu_seqlens, options)
    q, _, _, entries, *_ = shifted(0, *inputs)
    oracle.assert_best_blocks(picks, q, entries, cu_seqlens, options)
    oracle.assert_matches(
        lambda *x: native_sparse_attention(
            *shifted(shifts, *x), cu_seqlens, **options, schedule=schedule
        ),
        lambda *x: oracle.native(*shifted(0, *x), cu_seqlens, picks, options),
        inputs,
        "q k v k_compressed v_compressed gates",
    )


@both_schedules
def test_one_large_logit_in_any_block_takes_all(device, schedule):
    """Rows pass from small logits to large ones, and partial rows of both kinds are merged."""
    cu_seqlens, (q, k, v, *_) = offsets([400], device), make_inputs(SMALL, 400, device)
    k[..., 0] = 0
    k[[70, 200, 290], :, 0] = torch.tensor([[-1024], [1024], [2048]]).to(k)
    rest = random_blocks(SMALL, 400, cu_seqlens), 32, cu_seqlens
    q = with_first_element(q, shifts_like(q) / 128)
    oracle.assert_matches(
        lambda v: selected_attention(q, k, v, *rest, schedule=schedule),
        lambda v: oracle.selected(q.to(v), k.to(v), v, *rest),
        [v],
        "v",
    )


@extremes
@pytest.mark.parametrize("tokens", [8, 400])
def test_equal_logits_in_xattention(device, tokens, query, key, scale):
    q, k, v = (x.bfloat16() for x in states(device, tokens, tokens, dim=128))
    q.fill_(query), k.fill_(key), v.fill_(1)
    mask = torch.ones_like(random_mask(q, k))
    assert_ones(block_sparse_attention(q, k, v, mask, softmax_scale=scale))
    assert_ones(xattention_prefill(q, k, v, softmax_scale=scale))


@pytest.mark.parametrize("value", [3000, 1e5, 1e15])
def test_the_estimates_rows_add_up(device, value):
    q, k, _ = (x.bfloat16().fill_(value) for x in states(device, 512, 512, dim=128))
    totals = xattn_estimate(q, k)[0].sum(3)
    torch.testing.assert_close(totals, torch.full_like(totals, 128 // 8))


def test_a_large_shift_of_a_rows_logits_changes_nothing_in_xattention(device):
    q, k, v = (x.round() for x in states(device, 700, 700, dim=128))
    k, mask = with_first_element(k, 2048), random_mask(q, k)
    got, expected = (
        block_sparse_attention(with_first_element(q, by), k, v, mask) for by in (shifts_like(q), 0)
    )
    assert (got - expected).float().norm() <= BF16_EPS * expected.float().norm()
