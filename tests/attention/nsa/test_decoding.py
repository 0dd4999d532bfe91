"""The op behind the layer's cache, on every build and against the definition."""

import itertools
import math

import pytest
import torch

from cann_ops_tilelang.attention.nsa.contract import NOTES, Contents, Settings
from cann_ops_tilelang.attention.nsa.cuda.plan import Heads
from cann_ops_tilelang.attention.nsa.cuda.step_plan import MAX_SPLITS, make_step_plan
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import BUILDS, DEFAULT, SMALL, normal, offsets, qkv
from tests.attention.nsa.test_module import rope
from tests.attention.nsa.test_native import settings_of

EXTEND = torch.ops.cann_ops_tilelang._nsa_extend
COMMIT = torch.ops.cann_ops_tilelang._nsa_commit
each_build = pytest.mark.parametrize("build", BUILDS, ids=str)


class Cache:
    """Sequences of some lengths with random contents, and NaN in every row that none has."""

    def __init__(self, build, lengths, max_length, device, theta=None, scale=None):
        self.build, self.max_length, self.theta, self.scale = build, max_length, theta, scale
        self.options, self.like = settings_of(build), (build.dtype, device)
        size, stride = self.options["kernel_size"], self.options["kernel_stride"]
        entries, row = -(-max_length // stride), (build.kv_heads, build.dim)
        counts = entries * stride, entries * stride, entries, entries, size
        self.contents = Contents(
            *(self.normal(len(lengths), count, *row, seed=i) for i, count in enumerate(counts)),
            torch.tensor(lengths, dtype=torch.int32, device=device),
        )
        for sequence, length in enumerate(lengths):
            known = max((length - size) // stride + 1, 0)
            for rows, end in zip(self.contents, (length, length, known, known), strict=False):
                rows[sequence, end:] = math.nan
        maps = self.normal(2, build.kv_heads, size * build.dim, build.dim, seed=7)
        position = self.normal(build.kv_heads, size, build.dim, seed=8)
        self.compression = *(maps / (size * build.dim) ** 0.5), position

    def normal(self, *shape, seed):
        return normal(*shape, like=self.like, seed=seed)

    def arguments(self, q, k, v, counts):
        gates = self.normal(*q.shape[:2], 3, seed=9)
        results = torch.empty_like(q), q.new_empty(len(q), NOTES, dtype=torch.int32)
        return (
            *(*results, q, k, v, gates, offsets(counts, q.device), *self.compression),
            *(*self.contents, self.max_length, list(Settings(**self.options))),
            *(self.theta, self.scale, "auto"),
        )

    def commit_arguments(self, out, notes, _, k, *others):
        return out.flatten(1), notes, k, *self.contents[-2:], self.max_length

    def extend(self, arguments):
        EXTEND(*arguments)
        COMMIT(*self.commit_arguments(*arguments))

    def check_step(self, q, k, v, counts):
        """Against attention to whatever the cache then holds."""
        lengths = [a + b for a, b in zip(self.contents.lengths.tolist(), counts, strict=True)]
        out, _, _, _, _, gates, *_ = arguments = self.arguments(q, k, v, counts)
        self.extend(arguments)
        assert self.contents.lengths.tolist() == lengths
        assert not out[sum(counts) :].any()
        options, stride = (
            self.options | {"softmax_scale": self.scale},
            self.options["kernel_stride"],
        )
        for sequence, (first, end) in enumerate(
            itertools.pairwise(offsets(counts, "cpu").tolist())
        ):
            if first == end:
                continue
            length, new = lengths[sequence], slice(first, end)
            ends = length, length, length // stride, length // stride
            held = [rows[sequence, :n] for rows, n in zip(self.contents, ends, strict=False)]
            bounds = offsets([end - first], q.device), offsets([length], q.device)
            ((_, keys, position),) = oracle.spans(*bounds)
            scores = oracle.block_scores(q[new], held[2], keys, position, options)
            picks = scores.argsort(dim=2, descending=True, stable=True)[..., : self.build.topk]
            truth, plain = (
                oracle.native(
                    *(x.to(dtype) for x in (q[new], *held, gates[new])),
                    *(bounds[0], picks, options, bounds[1]),
                )
                for dtype in (torch.float64, q.dtype)
            )
            oracle.assert_as_exact(out[new], truth, plain)


@each_build
def test_a_step_attends_to_the_best_blocks(device, build):
    lengths, counts = (0, 1, 126, 4100, 9, 767, 63), (1, 1, 3, 2, 0, 1, 2)
    cache = Cache(build, lengths, 4102, device, scale=0.2)
    cache.check_step(*qkv(build, sum(counts) + 2, device, seed=20), counts)


@pytest.mark.large
@each_build
def test_one_long_sequence(device, build):
    length = 131_072 if build == DEFAULT else 40_000
    Cache(build, [length - 1], length, device).check_step(*qkv(build, 1, device, seed=20), [1])


@pytest.mark.large
@pytest.mark.parametrize("counts", [[1] * 70, [0] * 69 + [204], [3] * 69 + [0]], ids=sum)
def test_many_sequences_on_both_sides_of_what_counts_as_a_step(device, counts):
    cache = Cache(DEFAULT, range(5, 2100, 30), 2400, device)
    cache.check_step(*qkv(DEFAULT, sum(counts), device, seed=20), counts)


@pytest.mark.parametrize("factor", [0, 2000], ids=["ties", "large logits"])
def test_hard_scores(device, factor):
    q, k, v = qkv(SMALL, 2, device, seed=20)
    cache = Cache(SMALL, [3000, 100], 3001, device)
    if factor:  # equal keys, so that the truth doesn't hang on rounding
        for rows in (cache.contents.k, cache.contents.k_compressed, k):
            rows.copy_(rows.where(rows.isnan(), 1))
        cache.contents.lengths.copy_(torch.tensor([2996, 96]))  # no entry is completed
    cache.check_step(q.round() * factor, k, v, [1, 1])


@each_build
@pytest.mark.parametrize("theta", [None, 1e4])
def test_the_contents_do_not_depend_on_the_chunks(device, build, theta):
    steps = [(1, 140), (0, 0), (126, 1), (1, 0), (2, 115), (270, 1), (1, 1), (3, 127)]
    lengths = list(map(sum, zip(*steps, strict=True)))
    cache = Cache(build, [0, 0], max(lengths), device, theta)
    sequences = [qkv(build, length, device, seed=20 + length) for length in lengths]
    for counts in steps:
        spans = zip(sequences, cache.contents.lengths.tolist(), counts, strict=True)
        parts = [[x[at : at + count] for x in each] for each, at, count in spans]
        cache.extend(cache.arguments(*map(torch.cat, zip(*parts, strict=True)), counts))

    kernel = {name: cache.options[name] for name in ("kernel_size", "kernel_stride")}
    for sequence, (_, k, v) in enumerate(sequences):
        count = (len(k) - kernel["kernel_size"]) // kernel["kernel_stride"] + 1
        position, bounds = torch.arange(len(k), device=device), offsets([len(k)], device)

        def contents(
            k, v, k_weight, v_weight, shift, position=position, bounds=bounds, count=count
        ):
            k_entries = oracle.compress(k, bounds, k_weight, shift, **kernel)[:count]
            v_entries = oracle.compress(v, bounds, v_weight, **kernel)[:count]
            starts = position[:: kernel["kernel_stride"]][:count]
            return rope(k, position, theta), v, rope(k_entries, starts, theta), v_entries

        inputs = k, v, *cache.compression
        expected = zip(contents(*(x.double() for x in inputs)), contents(*inputs), strict=True)
        for rows, (truth, plain) in zip(cache.contents, expected, strict=False):
            oracle.assert_as_exact(rows[sequence, : len(truth)], truth, plain)


def test_lengths_that_were_written_to_reach_no_other_sequence(device):
    cache = Cache(SMALL, [50, 50, 50, 50], 64, device)
    cache.contents.lengths.copy_(torch.tensor([2**31 - 1, 50, -(2**31), 64]))
    before = cache.contents.k.clone()
    arguments = cache.arguments(*qkv(SMALL, 3, device), [1, 0, 1, 1])
    cache.extend(arguments)
    assert arguments[0].isnan().flatten(1).all(1).tolist() == [True, False, True]
    assert cache.contents.lengths.tolist() == [65, 50, 1, 65]
    before[2, 0] = arguments[3][1]
    torch.testing.assert_close(cache.contents.k, before, rtol=0, atol=0, equal_nan=True)


def test_nsa_compile_opcheck(device):
    cache = Cache(SMALL, [40, 40], 44, device)
    for rows in cache.contents[:4]:
        rows.nan_to_num_()  # opcheck takes NaN for a difference
    arguments = cache.arguments(*qkv(SMALL, 5, device), [4, 1])
    for result in arguments[:2]:
        result.zero_()
    assert set(torch.library.opcheck(EXTEND.default, arguments).values()) == {"SUCCESS"}
    EXTEND(*arguments)
    arguments = cache.commit_arguments(arguments[0].clone(), *arguments[1:])
    assert set(torch.library.opcheck(COMMIT.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("tokens", "sequences", "capacity", "decodes"),
    [
        (1, 1, 2**24, True),
        (64, 64, 8192, True),
        (4096, 1, 8192, False),
        (60, 1, 2**24, False),
        (70_000, 70_000, 16, False),
    ],
)
def test_which_calls_are_decoded(tokens, sequences, capacity, decodes):
    plan = make_step_plan(
        Heads(8, 4, 128, "bfloat16"), Settings(), tokens, sequences, capacity, 132
    )
    assert (plan.splits is not None) == decodes
    assert all(1 <= count <= MAX_SPLITS for count in plan.splits or ())
