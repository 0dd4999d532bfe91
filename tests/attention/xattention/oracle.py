"""XAttention from its definition, in FP64, and inputs to try it on."""

import math
from fractions import Fraction

import torch

# FP32 scores of up to a few thousand carry errors of 1e-3, which are 1e-5 in a logit.
SUM_TOLERANCE = 1e-4

# The same values, laid out otherwise.
LAYOUTS = {
    "tokens before heads": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "a slice amid NaN": lambda x: torch.nn.functional.pad(x, (8, 8, 5, 20), value=math.nan)[
        :, :, 5:-20, 8:-8
    ],
    "unaligned": lambda x: torch.nn.functional.pad(x, (1, 0))[..., 1:],
    "transposed": lambda x: x.mT.contiguous().mT,
    "an odd stride on an axis of one": lambda x: x.as_strided(x.shape, (3, *x.stride()[1:])),
}


def states(device, q_length, k_length=None, heads=(4, 2), dim=64, dtype=torch.bfloat16, **options):
    """Q, K and V. Passages share a few topics, so that some blocks weigh far more than others."""
    batch, k_length = options.get("batch", 1), q_length if k_length is None else k_length
    rng = torch.Generator(device).manual_seed(options.get("seed", 0))

    def normal(*shape):
        return torch.randn(shape, generator=rng, device=device)

    topics = normal(5, dim) * options.get("contrast", 0.6)

    def draw(count, length):
        passages = normal(batch, count, length // 50 + 1, 5).argmax(-1)
        meaning = topics[passages.repeat_interleave(50, -1)[..., :length]]
        return normal(batch, count, length, dim).add_(meaning).to(dtype)

    q, k, v = draw(heads[0], q_length), draw(heads[1], k_length), draw(heads[1], k_length)
    return q, k, v[..., : options.get("value_dim")]


def strided_scores(q, k, stride):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    rows, columns = (math.ceil(x.shape[2] / stride) for x in (q, k))
    scores = q.new_zeros(*q.shape[:2], rows, columns, dtype=torch.float64)
    for s in range(stride):
        queries, keys = q[:, :, stride - 1 - s :: stride].double(), k[:, :, s::stride].double()
        scores[:, :, : queries.shape[2], : keys.shape[2]] += queries @ keys.mT
    return scores


def future(matrix, first_row, first_column=0):
    rows, columns = (torch.arange(size, device=matrix.device) for size in matrix.shape[-2:])
    return first_row + rows[:, None] < first_column + columns


def tile_sums(matrix, size):
    for axis in (2, 3):
        index = torch.arange(matrix.shape[axis], device=matrix.device) // size
        shape = list(matrix.shape)
        shape[axis] = math.ceil(shape[axis] / size)
        matrix = matrix.new_zeros(shape).index_add_(axis, index, matrix)
    return matrix


def capped(logits, softcap):
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def block_sums(q, k, block_size=128, stride=8, norm=1, causal=True, softcap=None):
    logits = capped(strided_scores(q, k, stride) / (math.sqrt(q.shape[3]) * stride * norm), softcap)
    if causal:
        logits.masked_fill_(future(logits, (k.shape[2] - q.shape[2]) // stride), -math.inf)
    return tile_sums(logits.softmax(-1), block_size // stride)


def chosen(row, diagonal, threshold=None, count=None):
    """One row's blocks, with exact sums. `diagonal` is None if the row is not causal."""
    visible = range(len(row) if diagonal is None else min(diagonal + 1, len(row)))
    if threshold == 1 and count is None:
        return list(visible)
    kept = [] if diagonal is None else [block for block in visible if block in (0, diagonal)]
    taken = sum(Fraction(row[block]) for block in kept)
    target = None if threshold is None else threshold * math.fsum(row)
    for block in sorted(set(visible) - set(kept), key=lambda block: (-row[block], block)):
        if taken >= target if count is None else len(kept) >= count:
            break
        kept.append(block)
        taken += Fraction(row[block])
    return sorted(kept)


def assert_sums(got, expected):
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.double(), expected, rtol=SUM_TOLERANCE, atol=1e-30)


def diagonal_of(q, k, block_size):
    """The blocks in which some query meets its own key."""
    query = torch.arange(q.shape[2], device=q.device)
    own_key = query + k.shape[2] - q.shape[2]
    shape = [math.ceil(x.shape[2] / block_size) for x in (q, k)]
    diagonal = q.new_zeros(shape, dtype=torch.bool)
    diagonal[query // block_size, own_key // block_size] = True
    return diagonal


def up_to(diagonal):
    return diagonal.flip(1).cumsum(1).flip(1) > 0


def assert_mask(mask, sums, threshold, causal=True, diagonal=None):
    """The mask is the definition's, for some sums within the tolerance of these."""
    assert mask.dtype == torch.bool
    assert mask.shape == sums.shape
    free = torch.ones_like(mask)
    if causal:
        if diagonal is None:
            first = sums.shape[3] - sums.shape[2]
            diagonal = future(sums, first - 1) & ~future(sums, first)
        hidden, forced = ~up_to(diagonal), diagonal.clone()
        forced[:, 0] = True
        assert not (mask & hidden).any()
        assert (mask | ~forced).all()
        free = free & ~hidden & ~forced

    low, high = 1 - 2 * SUM_TOLERANCE, 1 + 2 * SUM_TOLERANCE
    threshold = torch.as_tensor(threshold, dtype=torch.float64, device=sums.device).view(-1, 1)
    target, taken = threshold * sums.sum(-1), (sums * mask).sum(-1)
    lightest_kept = sums.masked_fill(~(mask & free), math.inf).amin(-1)
    heaviest_dropped = sums.masked_fill(mask | ~free, 0).amax(-1)
    assert (heaviest_dropped <= lightest_kept * high).all(), "a heavier block was passed over"
    assert (taken >= target * low).all(), "the target is not covered"
    assert (taken - lightest_kept < target * high).all(), "a block too many was taken"


def assert_estimate(
    result, q, k, block_size=128, stride=8, norm=1, threshold=0.9, causal=True, softcap=None
):
    expected = block_sums(q, k, block_size, stride, norm, causal, softcap)
    assert_sums(result[0], expected)
    assert_mask(
        result[1], expected, threshold, causal, diagonal_of(q, k, block_size) if causal else None
    )


def attention(
    q, k, v, mask, block_size=128, causal=True, softmax_scale=None, softcap=None, sinks=None
):
    """The output, and the same mean of the values' magnitudes, which bounds its rounding."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).double() for x in (k, v))
    scores = capped(q.double() @ k.mT * (softmax_scale or 1 / math.sqrt(q.shape[3])), softcap)
    seen = mask.repeat_interleave(block_size, 2).repeat_interleave(block_size, 3)
    seen = seen[:, :, : q.shape[2], : k.shape[2]]
    if causal:
        seen = seen & ~future(scores, k.shape[2] - q.shape[2])
    scores = scores.masked_fill(~seen, -math.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.double().view(-1, 1, 1).expand(*q.shape[:3], 1)), -1)
    weights = scores.softmax(-1)[..., : k.shape[2]].masked_fill(~seen, 0)
    return weights @ v, weights @ v.abs()


def assert_attention(out, q, *arguments, **options):
    """Weights and output are each rounded once to the dtype: by half an epsilon at most."""
    expected, magnitude = attention(q, *arguments, **options)
    assert (out.shape, out.dtype) == (expected.shape, q.dtype)
    bound = (torch.finfo(q.dtype).eps + 1e-4) * magnitude + 2**-24 * (magnitude > 0)
    assert ((out - expected).abs() <= bound).all()


def random_mask(q, k, block_size=128, density=0.5, seed=0):
    shape = *q.shape[:2], *(math.ceil(x.shape[2] / block_size) for x in (q, k))
    rng = torch.Generator(q.device).manual_seed(seed)
    return torch.rand(shape, generator=rng, device=q.device) < density
