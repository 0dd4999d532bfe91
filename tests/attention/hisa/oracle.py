"""The indexer's definition, one row at a time in NumPy. It shares no code with the package."""

import functools

import ml_dtypes
import numpy as np
import torch


class Oracle:
    def __init__(
        self, inputs, k_block_size=128, block_topk=64, topk_tokens=2048, candidate_topk=None
    ):
        q, k, k_scale, weights, starts, ends = (tensor.cpu() for tensor in inputs)
        self.q = q.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
        self.k = k.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
        self.k_scale = k_scale.numpy().reshape(-1)
        self.weights = weights.float().numpy()
        self.windows = [
            (min(max(start, 0), len(k)), min(max(end, 0), len(k)))
            for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        ]
        self.block_size, self.topk = k_block_size, topk_tokens
        self.block_topk = len(k) if block_topk is None else block_topk
        self.candidate_topk = candidate_topk
        self.pooled = {}

    def pool(self, block):
        if block not in self.pooled:
            keys = slice(block * self.block_size, (block + 1) * self.block_size)
            values = self.k[keys].astype(np.float32) * self.k_scale[keys, None]
            mean = values.mean(axis=0, dtype=np.float64).astype(np.float32)
            factor = max(np.abs(mean).max() / np.float32(448), np.float32(1e-10))
            self.pooled[block] = (mean / factor).astype(ml_dtypes.float8_e4m3fn), factor
        return self.pooled[block]

    @np.errstate(invalid="ignore", over="ignore")
    def scores(self, row, keys, factors):
        dots = keys.astype(np.float64) @ self.q[row].astype(np.float64).T
        return (factors * (np.maximum(dots, 0) @ self.weights[row])).astype(np.float32)

    def token_scores(self, row, tokens):
        return self.scores(row, self.k[tokens], self.k_scale[tokens])

    def block_scores(self, row, blocks):
        keys, factors = zip(*map(self.pool, blocks), strict=True)
        scores = self.scores(row, np.stack(keys), np.array(factors))
        return scores.astype(ml_dtypes.bfloat16).astype(np.float32)

    def visible_blocks(self, row):
        start, end = self.windows[row]
        if end <= start:
            return []
        return list(range(start // self.block_size, (end - 1) // self.block_size + 1))

    def kept_blocks(self, row):
        visible = self.visible_blocks(row)
        if len(visible) <= self.block_topk:
            return visible
        first, *inner, last = visible
        return [first, *best(inner, self.block_scores(row, inner), self.block_topk - 2), last]

    def candidates(self, row, blocks):
        start, end = self.windows[row]
        size = self.block_size
        return [n for b in blocks for n in range(max(b * size, start), min(b * size + size, end))]

    def has_estimates(self, row):
        start, end = self.windows[row]
        return self.candidate_topk is not None and end - start > 4 * self.candidate_topk

    @functools.cached_property
    def wide_k(self):
        return self.k.astype(np.float32)

    @np.errstate(invalid="ignore")
    def summed_query(self, row):
        """Divided by its scale but not yet rounded, and how far FP32 sums may be from that."""
        terms = self.q[row].astype(np.float64) * self.weights[row, :, None]
        total = terms.sum(0).astype(np.float32)
        scale = np.maximum(np.abs(total).max(), np.float32(1e-4)) / np.float32(448)
        summed, error = total / scale, 2.0**-18 * np.abs(terms).sum(0) / scale
        return summed, error + np.abs(summed) * error.max() / 448  # the second is the scale's

    @np.errstate(invalid="ignore", over="ignore")
    def estimates(self, row):
        """Of the row's whole window."""
        window = slice(*self.windows[row])
        dots = self.wide_k[window] @ e4m3(self.summed_query(row)[0])
        return (dots * self.k_scale[window]).astype(ml_dtypes.bfloat16).astype(np.float32)

    def row(self, row):
        if self.has_estimates(row):
            tokens = best(range(*self.windows[row]), self.estimates(row), self.candidate_topk)
        else:
            tokens = self.candidates(row, self.kept_blocks(row))
        if len(tokens) > self.topk:
            tokens = best(tokens, self.token_scores(row, tokens), self.topk)
        return [n - self.windows[row][0] for n in tokens] + [-1] * (self.topk - len(tokens))

    def assert_equal(self, out, rows=None):
        """For inputs whose scores are exact."""
        for row, got in self._rows(out, rows):
            np.testing.assert_array_equal(got, self.row(row), f"row {row}, {self.windows[row]}")

    def assert_well_formed(self, out, rows=None):
        """The right number of distinct, visible, ascending positions, whatever the scores."""
        for row, got in self._rows(out, rows):
            self._tokens(row, got)

    def assert_close(self, out, rows=None):
        """For random inputs, where rounding may swap blocks, candidates and tokens near a cut."""
        for row, got in self._rows(out, rows):
            tokens = self._tokens(row, got)
            if self.has_estimates(row):
                self._judge_by_estimates(row, tokens)
            elif len(tokens):
                self._judge(row, tokens)

    def _rows(self, out, rows):
        assert out.dtype == torch.int32
        assert out.shape == (len(self.windows), self.topk)
        rows = list(range(len(out)) if rows is None else rows)
        return zip(rows, out[rows].cpu().numpy(), strict=True)

    def _tokens(self, row, got):
        start, end = self.windows[row]
        visible = self.visible_blocks(row)
        dropped = max(0, len(visible) - self.block_topk)
        count = min(self.topk, max(0, end - start) - dropped * self.block_size)
        tokens = got[:count] + start
        assert (got[count:] == -1).all(), f"row {row} has more than {count} positions"
        assert ((start <= tokens) & (tokens < end)).all(), f"row {row} leaves its window"
        assert (np.diff(tokens) > 0).all(), f"row {row} does not ascend"
        used = {*(tokens // self.block_size).tolist(), *visible[:1], *visible[-1:]}
        assert len(used) <= self.block_topk, f"row {row} uses {len(used)} blocks"
        return tokens

    def _judge(self, row, tokens):
        # Step 1: a block may differ from the oracle's only if its score is near the threshold.
        visible = self.visible_blocks(row)
        used = set((tokens // self.block_size).tolist())
        sure, doubtful = set(self.kept_blocks(row)), set()
        if len(visible) > self.block_topk > 2:
            inner = np.array(visible[1:-1])
            scores = self.block_scores(row, inner.tolist())
            threshold = np.sort(scores)[-(self.block_topk - 2)]
            near = np.abs(scores - threshold) <= 0.02 * scores.std() + np.abs(scores) / 128
            doubtful = set(inner[near].tolist())
            sure -= doubtful
        assert used <= sure | doubtful, f"row {row} uses blocks {used - sure - doubtful}"
        kept = sure | used
        assert len(kept) <= self.block_topk, (
            f"row {row} dropped a block that is well above the threshold"
        )

        # Step 2: in the kept blocks, no token left out may clearly beat a chosen one.
        candidates = np.array(self.candidates(row, sorted(kept)))
        scores = self.token_scores(row, candidates)
        chosen = np.isin(candidates, tokens)
        bar = bar_of(scores, chosen)
        assert (scores[~chosen] <= bar).all(), f"row {row} left out a better token"

        # A kept block that gave no token does not show in the output. Enough must be able to hide.
        hidden = sum(
            self.token_scores(row, self.candidates(row, [block])).max() <= bar
            for block in doubtful - used
        )
        assert len(kept) + hidden >= min(len(visible), self.block_topk), f"row {row} lost a block"

    def _slack(self, row, estimates):
        """How far from the oracle's a back end's estimates may be."""
        window, (summed, error) = slice(*self.windows[row]), self.summed_query(row)
        # An element at the border of two E4M3 values may take either, tensor cores drop the low
        # bits of their terms, and two values that are rounded to BF16 may end a step apart.
        steps = e4m3(summed + error) - e4m3(summed - error)
        dots = np.abs(self.wide_k[window]) @ (steps + 2.0**-9 * np.abs(summed))
        return dots * np.abs(self.k_scale[window]) + np.abs(estimates) / 128

    def _judge_by_estimates(self, row, tokens):
        # Step 1: a candidate may differ from the oracle's only if its estimate is near the cut.
        window, count = np.arange(*self.windows[row]), self.candidate_topk
        estimates = self.estimates(row)
        slack = self._slack(row, estimates)
        low, high = estimates - slack, estimates + slack
        possible = high >= np.sort(low)[-count]
        assert possible[tokens - window[0]].all(), f"row {row} picks a key that is no candidate"
        window, sure = window[possible], (low > np.sort(high)[-count])[possible]
        chosen = np.isin(window, tokens)
        kept = sure | chosen
        assert kept.sum() <= count, f"row {row} has too many candidates"

        # Step 2: no candidate left out may clearly beat a chosen one, and enough must not.
        scores = self.token_scores(row, window)
        worse = scores <= bar_of(scores, chosen)
        assert worse[sure & ~chosen].all(), f"row {row} left out a better token"
        assert (kept | worse).sum() >= count, f"row {row} lost a candidate"


def e4m3(values):
    return np.clip(values, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)


def bar_of(scores, chosen):
    """The highest score that rounding could put below every chosen one."""
    return scores[chosen].min() + 3e-3 * (scores.std() + abs(scores.mean()))


def best(items, scores, count):
    """The `count` items of highest score, ascending. Ties go to the earlier; NaN sorts last."""
    return sorted(items[i] for i in np.argsort(-scores, kind="stable")[:count])
