"""`NativeSparseAttention` and its cache."""

import contextlib
import copy
import importlib
import math

import pytest
import torch

from cann_ops_tilelang.attention.nsa import NativeSparseAttention
from cann_ops_tilelang.attention.nsa.ops import positions
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import DEFAULT, SCHEDULES, SMALL, normal, offsets, qkv
from tests.attention.nsa.test_native import settings_of

HIDDEN = 48
OPTIONS = settings_of(SMALL)
KERNEL = {name: OPTIONS[name] for name in ("kernel_size", "kernel_stride")}


def make_layer(device, dtype=None, **options):
    """On the CPU it is FP32, which makes those tests strict.

    Its weights and `tokens` have so few bits that the matmuls' sums are exact in any order. So a
    token has the same projections in a call of any size, and chooses the same blocks.
    """
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    dtype = dtype or (torch.float32 if device == "cpu" else SMALL.dtype)
    heads = SMALL.kv_heads * SMALL.group, SMALL.kv_heads, SMALL.dim
    layer = NativeSparseAttention(HIDDEN, *heads, **OPTIONS | {"rope_theta": 1e4} | options)
    with torch.no_grad():
        for seed, parameter in enumerate(layer.parameters()):
            noise = normal(*parameter.shape, like=(torch.float32, "cpu"), seed=seed)
            parameter.copy_((64 * noise / parameter.shape[1] ** 0.5).round() / 64)
    return layer.to(device, dtype)


def tokens(count, layer, seed=0):
    weight = layer.q_proj.weight
    return normal(count, HIDDEN, like=(weight.dtype, weight.device), seed=seed).mul(4).round() / 4


def rope(x, position, theta):
    if theta is None:
        return x
    half = x.shape[2] // 2
    frequency = theta ** -(torch.arange(half, dtype=torch.float64, device=x.device) / half)
    turn = torch.polar(torch.ones_like(frequency), position[:, None, None] * frequency)
    turned = torch.complex(*x.double().split(half, 2)) * turn
    return torch.cat((turned.real, turned.imag), 2).to(x.dtype)


def definition(x, weights, cu_seqlens, theta):
    """For sequences short enough to keep every block."""
    q, k, v = (
        (x @ weights[f"{name}_proj.weight"].T).unflatten(1, (-1, SMALL.dim)) for name in "qkv"
    )
    gates = (x @ weights["gate_proj.weight"].T).sigmoid().unflatten(1, (-1, 3))
    key_map = weights["k_compress_weight"], weights["k_compress_position"]
    k_compressed = oracle.compress(k, cu_seqlens, *key_map, **KERNEL)
    v_compressed = oracle.compress(v, cu_seqlens, weights["v_compress_weight"], **KERNEL)
    position, entry_position = (
        torch.zeros(len(each), device=x.device) for each in (k, k_compressed)
    )
    for rows, keys, places in oracle.spans(cu_seqlens):
        position[rows] = places[:, 0]
        entries, mask = oracle.visible_entries(keys, places, OPTIONS)
        entry_position[entries] = (
            torch.arange(mask.shape[1], device=x.device) * KERNEL["kernel_stride"]
        )
    rotated = rope(q, position, theta), rope(k, position, theta)
    entries = rope(k_compressed, entry_position, theta), v_compressed
    picks = torch.arange(SMALL.topk, device=x.device).expand(SMALL.kv_heads, len(x), -1)
    out = oracle.native(*rotated, v, *entries, gates, cu_seqlens, picks, OPTIONS)
    return out.flatten(1) @ weights["o_proj.weight"].T


@pytest.mark.parametrize("theta", [None, 1e4])
def test_output_and_every_gradient(device, theta):
    layer, cu_seqlens = make_layer(device, rope_theta=theta), offsets([70, 0, 3, 150], device)
    names, parameters = zip(*layer.named_parameters(), strict=True)

    def named(values):
        return dict(zip(names, values, strict=True))

    oracle.assert_matches(
        lambda x, *values: torch.func.functional_call(layer, named(values), (x, cu_seqlens)),
        lambda x, *values: definition(x, named(values), cu_seqlens, theta),
        [tokens(223, layer), *parameters],
        " ".join(["x", *names]),
    )


@pytest.mark.parametrize("build", [DEFAULT, SMALL], ids=str)
def test_rope_is_exact_at_any_position(device, build):
    position = torch.tensor([0, 1, 77, 131_071, 2**24 - 1], dtype=torch.int32, device=device)
    oracle.assert_matches(
        lambda x: positions.rotate(x, position, 5e5),
        lambda x: rope(x, position, 5e5),
        qkv(build, 5, device)[:1],
        "x",
    )


def assert_same_rows(got, expected):
    error = (got - expected).float().norm(dim=1) / expected.float().norm(dim=1)
    assert error.max() < (1e-4 if got.dtype == torch.float32 else 4 * torch.finfo(got.dtype).eps)


def feed(layer, cache, sequences, steps, padding=0):
    """Each sequence's outputs, when it arrives `steps[i][sequence]` tokens at a time."""
    outputs, done = [[] for _ in sequences], [0] * len(sequences)
    for counts in steps:
        parts = [x[at : at + n] for x, at, n in zip(sequences, done, counts, strict=True)]
        x = torch.cat([*parts, sequences[0][:padding]])
        *results, padded = layer(x, offsets(counts, x.device), cache).split([*counts, padding])
        assert not padded.any()
        for i, result in enumerate(results):
            outputs[i].append(result)
            done[i] += counts[i]
    return torch.cat([result for each in outputs for result in each])


def dirty_cache(layer, sequences, max_length):
    """One whose every row holds NaN from an earlier use."""
    cache = layer.new_cache(sequences, max_length)
    x = tokens(sequences * max_length, layer).fill_(math.nan)
    layer(x, offsets([max_length] * sequences, x.device), cache)
    cache.reset()
    return cache


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("steps", "padding"),
    [
        pytest.param([(1, 1)] * 230, 0, id="token by token"),
        pytest.param(
            [(200, 0), (1, 3), (0, 0), (11, 12), (4, 177), (90, 1), (1, 1)], 2, id="chunks"
        ),
    ],
)
def test_decoding_matches_prefill(device, schedule, steps, padding):
    layer, lengths = make_layer(device, schedule=schedule), list(map(sum, zip(*steps, strict=True)))
    sequences = [tokens(length, layer, seed) for seed, length in enumerate(lengths)]
    cache = dirty_cache(layer, 2, max(lengths))
    decoded = feed(layer, cache, sequences, steps, padding)
    assert_same_rows(decoded, layer(torch.cat(sequences), offsets(lengths, device)))
    assert cache.lengths.tolist() == lengths
    assert not decoded.requires_grad


def test_a_full_sequence_gives_nan_until_it_is_reset_and_harms_no_other(device):
    layer = make_layer(device)
    cache, a, b = layer.new_cache(2, 50), tokens(60, layer), tokens(40, layer, seed=1)
    out = feed(layer, cache, [a, b], [(50, 30), (1, 5), (9, 5)])
    assert out[50:60].isnan().all()
    assert_same_rows(
        torch.cat((out[:50], out[60:])), layer(torch.cat((a[:50], b)), offsets([50, 40], device))
    )
    cache.reset([0])
    assert cache.lengths.tolist() == [0, 40]
    assert_same_rows(feed(layer, cache, [b, a], [(40, 0)]), out[60:])


@torch.library.custom_op("nsa_tests::may_fail", mutates_args=())
def may_fail(x: torch.Tensor, fails: torch.Tensor) -> torch.Tensor:
    """An op, so that it raises when a compiled graph runs."""
    if fails:
        raise torch.OutOfMemoryError("out of memory")
    return x.clone()


may_fail.register_fake(lambda x, fails: torch.empty_like(x))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("counts", [(1, 1), (150, 30)], ids=["step", "chunk"])
@pytest.mark.parametrize("place", ["attention", "o_proj", "compiled o_proj"])
def test_a_call_that_raises_leaves_the_cache_as_it_was(device, monkeypatch, counts, place):
    layer, fails = make_layer(device), torch.tensor(False)
    layer.o_proj.register_forward_hook(lambda _, __, out: may_fail(out, fails))
    back_end = importlib.import_module(
        f"cann_ops_tilelang.attention.nsa.{'cuda.launcher' if device == 'cuda' else 'reference'}"
    )
    owner = back_end.step_launcher if device == "cuda" and counts == (1, 1) else back_end
    name = "nsa_attention" if owner is back_end else "decode"
    if place == "attention":
        attend = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (may_fail(fails, fails), attend(*args)))
    call = torch.compile(layer, fullgraph=True) if place.startswith("compiled") else layer

    sequences = [tokens(47 + count + 40, layer, seed) for seed, count in enumerate(counts)]
    steps = [(47, 47), counts, (40, 40)]
    expected = feed(layer, layer.new_cache(2, 300), sequences, steps)
    cache = layer.new_cache(2, 300)

    def twice(x, cu_seqlens, cache):
        if len(x) != sum(counts):
            return layer(x, cu_seqlens, cache)
        fails.fill_(True)
        with pytest.raises(torch.OutOfMemoryError):
            call(-x, cu_seqlens, cache)
        fails.fill_(False)
        assert cache.lengths.tolist() == [47, 47]
        return call(x, cu_seqlens, cache)

    assert_same_rows(feed(twice, cache, sequences, steps), expected)
    assert cache.lengths.tolist() == list(map(len, sequences))


@pytest.mark.cuda
def test_a_long_chunk_can_be_repeated_after_the_gpu_ran_out_of_memory(device):
    layer, count = make_layer(device), 32_768
    x, cu_seqlens = tokens(count, layer), offsets([count], device)
    cache, total = layer.new_cache(1, 2 * count), torch.cuda.mem_get_info()[1]
    expected, failures = layer(x, cu_seqlens, cache), 0
    cache.reset()
    try:
        for mib in range(8, 2048, 16):
            torch.cuda.empty_cache()
            allowed = torch.cuda.memory_reserved() + mib * 2**20
            torch.cuda.set_per_process_memory_fraction(allowed / total)
            with contextlib.suppress(torch.OutOfMemoryError):
                got = layer(x, cu_seqlens, cache)
                break
            failures += 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert failures > 3
    assert cache.lengths.tolist() == [count]
    assert torch.equal(got, expected)


def test_reset_takes_indices_or_a_mask(device):
    layer = make_layer(device)
    cache = layer.new_cache(4, 9)
    layer(tokens(10, layer), offsets([1, 2, 3, 4], device), cache)
    for sequences, lengths in [
        ([], [1, 2, 3, 4]),
        (cache.lengths == 2, [1, 0, 3, 4]),
        ((0, 3), [0, 0, 3, 0]),
        (None, [0, 0, 0, 0]),
    ]:
        cache.reset(sequences)
        assert cache.lengths.tolist() == lengths


def test_a_cache_from_inference_mode_works_outside_it(device):
    layer = make_layer(device)
    x, cu_seqlens = tokens(40, layer), offsets([40], device)
    with torch.inference_mode():
        cache = layer.new_cache(1, 64)
        expected = layer(x, cu_seqlens, cache)
    cache.reset()
    assert torch.equal(layer(x, cu_seqlens, cache), expected)


@pytest.mark.cuda
def test_a_step_allocates_little_beside_a_long_cache(device):
    layer = make_layer(device)
    step = tokens(2, layer), offsets([1, 1], device), layer.new_cache(2, 500_000)
    layer(*step)
    torch.cuda.reset_peak_memory_stats()
    layer(*step)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert scratch < sum(rows.nbytes for rows in step[2]._rows) / 32


def test_compression_starts_as_the_mean():
    layer = NativeSparseAttention(8, 2, 2, 64)
    x, cu_seqlens = normal(70, 2, 64, like=(torch.float32, "cpu"), seed=0), offsets([70], "cpu")
    learned = oracle.compress(x, cu_seqlens, layer.k_compress_weight, layer.k_compress_position)
    torch.testing.assert_close(learned, oracle.compress(x, cu_seqlens))
    assert torch.equal(layer.k_compress_weight, layer.v_compress_weight)


def test_it_can_be_copied_and_made_on_the_meta_device():
    layer = NativeSparseAttention(8, 4, 2, 64, device="meta", dtype=torch.bfloat16)
    x = torch.empty(40, 8, device="meta", dtype=torch.bfloat16)
    assert copy.deepcopy(layer)(x, offsets([40], "meta")).shape == (40, 8)
