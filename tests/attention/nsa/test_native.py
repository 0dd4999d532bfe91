"""`compress` and `native_sparse_attention` against their definitions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang.attention.nsa import compress, native_sparse_attention
from cann_ops_tilelang.attention.nsa.cuda import selected_launcher
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import (
    BUILDS,
    DEFAULT,
    RAGGED,
    SCHEDULES,
    SMALL,
    normal,
    offsets,
    qkv,
)

NAMES = "q k v k_compressed v_compressed gates"
# For each build: kernel size and stride, initial and local blocks, and the window.
_VARIED = [(32, 16, 1, 2, 512), (12, 4, 1, 1, 37), (128, 128, 0, 0, 0), (128, 8, 2, 1, 64)]
_VARIED += [(32, 16, 1, 2, 512), (64, 32, 0, 1, 2**24), (128, 4, 3, 30, 1)]


def settings_of(build):
    names = "kernel_size", "kernel_stride", "init_blocks", "local_blocks", "window_size"
    varied = dict(zip(names, _VARIED[BUILDS.index(build)], strict=True))
    return varied | {"block_size": build.block_size, "topk": build.topk}


def make_inputs(build, tokens, device, keys=None):
    q, k, v = qkv(build, tokens, device, keys)
    _, *entries = qkv(build, 0, device, len(k) // settings_of(build)["kernel_stride"], seed=5)
    return [q, k, v, *entries, normal(*q.shape[:2], 3, like=(build.dtype, device), seed=9)]


def picks_of(inputs, cu_seqlens, options, cu_seqlens_k=None):
    """The blocks that the op chooses. A rounded tie would otherwise look like a wrong output."""
    order = "kernel_size kernel_stride block_size topk init_blocks local_blocks window_size"
    values = [options[name] for name in order.split()]
    op = torch.ops.cann_ops_tilelang._nsa_attention
    return op(
        *inputs, cu_seqlens, cu_seqlens_k, None, values, options.get("softmax_scale"), "auto"
    )[3]


def check(inputs, cu_seqlens, options, schedule="auto"):
    picks = picks_of(inputs, cu_seqlens, options)
    oracle.assert_best_blocks(picks, inputs[0], inputs[3], cu_seqlens, options)
    oracle.assert_matches(
        lambda *x: native_sparse_attention(*x, cu_seqlens, **options, schedule=schedule),
        lambda *x: oracle.native(*x, cu_seqlens, picks, options),
        inputs,
        NAMES,
    )


def check_cached(inputs, cu_seqlens, cu_seqlens_k, options, schedule):
    picks = picks_of(inputs, cu_seqlens, options, cu_seqlens_k)
    oracle.assert_best_blocks(picks, inputs[0], inputs[3], cu_seqlens, options, cu_seqlens_k)
    oracle.assert_as_exact(
        native_sparse_attention(
            *inputs, cu_seqlens, **options, schedule=schedule, cu_seqlens_k=cu_seqlens_k
        ),
        oracle.native(*(x.double() for x in inputs), cu_seqlens, picks, options, cu_seqlens_k),
        oracle.native(*inputs, cu_seqlens, picks, options, cu_seqlens_k),
    )


@pytest.mark.parametrize("build", BUILDS, ids=str)
def test_ragged_batch(device, build):
    check(make_inputs(build, sum(RAGGED), device), offsets(RAGGED, device), settings_of(build))


@pytest.mark.large
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("build", BUILDS, ids=str)
def test_long_ragged_batch(device, build, schedule):
    options = settings_of(build) | {"softmax_scale": 0.2}
    check(make_inputs(build, 2203, device), offsets((1500, 3, 700), device), options, schedule)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_four_sequences_of_507_with_large_scores(device, schedule):
    inputs = make_inputs(SMALL, 4 * 507, device)
    inputs[0] *= 4
    check(inputs, offsets([507] * 4, device), settings_of(SMALL), schedule)


_GATES = {
    "positive": torch.sigmoid,
    "some zero": torch.relu,
    "window closed": lambda gates: gates * gates.new_tensor([1, 1, 0]),
    "selected closed": lambda gates: gates * gates.new_tensor([1, 0, 1]),
    "cancelling": lambda gates: gates[..., [0, 1, 1]] * gates.new_tensor([0, 1, -1]),
    "tiny": lambda gates: gates / 2**12,
    "large": lambda gates: gates * 2**7,
}


@pytest.mark.cuda
@pytest.mark.parametrize("gates", _GATES)
@pytest.mark.parametrize("schedule", ["nsa", "fsa"])
@pytest.mark.parametrize("build", BUILDS[:3], ids=str)
def test_any_gates(device, build, schedule, gates):
    """The backward pass folds them into the probabilities, and joins those of two branches."""
    inputs = make_inputs(build, 1100, device)
    inputs[5] = _GATES[gates](inputs[5])
    check(inputs, offsets([1100], device), settings_of(build) | {"window_size": 300}, schedule)


@pytest.mark.cuda
@pytest.mark.parametrize("window", [0, 62, 63, 64, 127, 128, 1983, 1984, 2**24])
def test_selected_blocks_on_either_side_of_the_windows_edge(device, window):
    options = settings_of(DEFAULT) | {"window_size": window}
    check(make_inputs(DEFAULT, 2203, device), offsets([2203], device), options, "fsa")


@pytest.mark.cuda
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("schedule", ["nsa", "fsa"])
@pytest.mark.parametrize("build", BUILDS[:3], ids=str)
def test_many_chunks(device, build, schedule):
    options = settings_of(build) | {"window_size": 200}
    check(make_inputs(build, 1500, device), offsets((1200, 1, 299), device), options, schedule)


@pytest.mark.cuda
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("build", BUILDS[:3], ids=str)
def test_the_schedule_changes_within_a_sequence(device, monkeypatch, build):
    monkeypatch.setattr(selected_launcher, "first_key_major_position", lambda _: 333)
    inputs = make_inputs(build, 2203, device)
    check(inputs, offsets((1500, 3, 700), device), settings_of(build))
    inputs, key_offsets = make_inputs(build, 300, device, 1900), offsets((400, 1500), device)
    check_cached(inputs, offsets((200, 100), device), key_offsets, settings_of(build), "auto")


@pytest.mark.parametrize("tokens", [0, 1, 3, 11, 12])
def test_too_short_to_compress(device, tokens):
    check(make_inputs(SMALL, tokens, device), offsets([tokens], device), settings_of(SMALL))


def test_tokens_in_no_sequence(device):
    cu_seqlens = torch.tensor([70, 101, 230], dtype=torch.int32, device=device)
    check(make_inputs(SMALL, 400, device), cu_seqlens, settings_of(SMALL))


@settings(max_examples=10)
@given(lengths=st.lists(st.integers(0, 300), min_size=1, max_size=4), window=st.integers(0, 200))
def test_property_any_lengths_and_window(device, lengths, window):
    options = settings_of(SMALL) | {"window_size": window}
    check(make_inputs(SMALL, sum(lengths), device), offsets(lengths, device), options)


def test_every_head_of_a_group_has_a_say(device):
    """Head `h` looks for dimension `h`, which only block `2 + 2 * h` has."""
    inputs = make_inputs(SMALL, 400, device)
    q, entries = inputs[0].zero_(), inputs[3].zero_()
    for head in (1, 2, 3):
        q[:, 3 + head, head], entries[8 * (2 + 2 * head) + 3, 0, head] = 16, 16
    picks = picks_of(inputs, offsets([400], device), settings_of(SMALL))
    assert picks[0, -1].tolist() == [0, 4, 6, 8, 12]


def test_ties_go_to_the_lower_block(device):
    inputs = make_inputs(SMALL, 1000, device)
    inputs[0].zero_()
    picks = picks_of(inputs, offsets([1000], device), settings_of(SMALL))
    assert picks[:, -1].tolist() == [[0, 1, 2, 3, 31]] * 2


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_future_does_not_leak(device, schedule):
    cu_seqlens, options = offsets([300], device), settings_of(SMALL)
    kernel = {name: options[name] for name in ("kernel_size", "kernel_stride")}
    gates = make_inputs(SMALL, 300, device)[5]

    def run(q, k, v):
        entries = compress(k, cu_seqlens, **kernel), compress(v, cu_seqlens, **kernel)
        return native_sparse_attention(
            q, k, v, *entries, gates, cu_seqlens, **options, schedule=schedule
        )

    before, other = qkv(SMALL, 300, device), qkv(SMALL, 300, device, seed=7)
    after = [torch.cat((a[:101], 9 * b[101:])) for a, b in zip(before, other, strict=True)]
    assert torch.equal(run(*before)[:101], run(*after)[:101])
    assert not torch.equal(run(*before)[101], run(*after)[101])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("build", [DEFAULT, SMALL], ids=str)
@pytest.mark.parametrize(
    ("lengths", "key_lengths"), [([1], [257]), ([1], [512]), ([1, 0, 70], [1500, 9, 333])]
)
def test_cached_keys(device, schedule, build, lengths, key_lengths):
    cu_seqlens, cu_seqlens_k = offsets(lengths, device), offsets(key_lengths, device)
    inputs, options = make_inputs(build, sum(lengths), device, sum(key_lengths)), settings_of(build)
    check_cached(inputs, cu_seqlens, cu_seqlens_k, options, schedule)


@pytest.mark.parametrize(
    ("build", "size", "stride"),
    [(DEFAULT, 32, 16), (SMALL, 12, 4), (SMALL, 16, 16), (SMALL, 128, 8)],
    ids=str,
)
@pytest.mark.parametrize("learned", ["", "weight", "position", "weight position"])
def test_compress(device, build, size, stride, learned):
    lengths = (size - 1, 0, size, 3 * size + 5, size + stride - 1)
    cu_seqlens, like = offsets(lengths, device), (build.dtype, device)
    parameters = {
        "weight": normal(build.kv_heads, size * build.dim, build.dim, like=like, seed=3) / 64,
        "position": normal(build.kv_heads, size, build.dim, like=like, seed=4),
    }
    names = learned.split()

    def bind(function):
        kernel = {"kernel_size": size, "kernel_stride": stride}
        return lambda x, *rest: function(
            x, cu_seqlens, **dict(zip(names, rest, strict=True)), **kernel
        )

    inputs = [qkv(build, sum(lengths), device)[1], *map(parameters.get, names)]
    oracle.assert_matches(bind(compress), bind(oracle.compress), inputs, f"x {learned}")
    used = bind(oracle.compress)(*inputs).flatten(1).any(1)
    assert torch.equal(bind(compress)(*inputs).flatten(1).any(1), used)
