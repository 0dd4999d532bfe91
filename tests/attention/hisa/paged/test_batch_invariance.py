"""Whatever the batch, the pages' order and the steps, a row's picks are its request's alone."""

import itertools
import random

import pytest
import torch

from cann_ops_tilelang import hisa_indexer, hisa_indexer_paged, quantize_fp8, store_index_keys
from tests.attention.hisa.inputs import FP8
from tests.attention.hisa.paged import oracle
from tests.attention.hisa.paged.engine import (
    EVERY_CANDIDATE_SETTING,
    EVERY_SETTING_WRITTEN,
    LAYOUTS,
    ODD_CANDIDATES,
    SETTINGS,
    SMALL_PAGES,
    Cache,
    cases,
    int32,
)
from tests.levels import level

# A step lists the rows of each request in it. The CUDA schedule changes at 128 rows, at 8 rows for
# each request, at 64 rows in one request, and past 512 and 16,384 rows.
STEPS = {
    "by_rows": [[127], [128], [129], [1], [64, 63], [64, 64], [511, 1], [512, 1]],
    "by_share": [[8] * 16, [9] + [8] * 15, [8] * 70, [9] * 70, [200] + [1] * 40],
    "by_request": [[63, 64, 65, 1, 0, 2], [1, 300, 1, 5, 63], [63] * 9, [0, 0, 640, 0]],
    "many_requests": [[1] * 512, [1] * 513, [2] * 600, [1] * 599 + [5000]],
    "many_rows": [[16_384], [1, 9000, 63, 7400, 2], [3] * 5],
}
# With `candidate_topk` it changes past 132 rows, and at about 600 long rows in one request.
CANDIDATE_STEPS = {
    "one_request": [[1], [132], [133], [511], [590], [610], [641], [1100], [2]],
    "mixed": [[700, 1, 3, 900], [1, 1100, 5, 63], [400, 400, 400], [0, 0, 640, 0], [2] * 6],
    "many_rows": STEPS["many_rows"],
}


class Request:
    """Random normal tokens, of which the last `rows` ask."""

    def __init__(self, setting, history, rows, free_pages, rng):
        def draw(*shape):
            return torch.randn(shape, generator=rng, device=rng.device)

        self.history = self.written = history
        self.k = (draw(history + rows, setting.dim) * draw(history + rows, 1).exp()).bfloat16()
        self.q = draw(rows, setting.heads, setting.dim).to(FP8).view(torch.uint8)
        self.weights = draw(rows, setting.heads).to(setting.weights)
        pages = [free_pages.pop() for _ in range(-(-len(self.k) // setting.page))]
        self.table = int32(pages, rng.device)
        positions = torch.arange(len(self.k), device=rng.device)
        self.slots = oracle.slots_of(positions, self.table, setting.page)
        self.lengths = positions[history:].int() + 1

    def index_alone(self, setting, power_of_two):
        keys, starts = quantize_fp8(self.k, power_of_two=power_of_two), 0 * self.lengths
        q = self.q.view(FP8)
        self.picks = hisa_indexer(q, *keys, self.weights, starts, self.lengths, **setting.flat)
        if setting.slots:
            self.picks = oracle.slots_of(self.picks, self.table, setting.page).int()

    def advance(self, rows):
        """Its next tokens' keys, slots, queries, weights, lengths and picks."""
        tokens = slice(self.written, self.written + rows)
        asking = slice(tokens.start - self.history, tokens.stop - self.history)
        self.written += rows
        per_row = self.q, self.weights, self.lengths, self.picks
        return self.k[tokens], self.slots[tokens], *(tensor[asking] for tensor in per_row)


def serve(setting, backend, steps, seed):
    device = backend.device
    rng, values = random.Random(seed), torch.Generator(device).manual_seed(seed)
    count, power_of_two = max(map(len, steps)), seed % 2 == 0
    steps = [[*zip(rng.sample(range(count), len(step)), step, strict=True)] for step in steps]
    rows = [sum(dict(step).get(request, 0) for step in steps) for request in range(count)]
    longest = 3 * setting.reach + (30_000 if backend.large else 0)
    # Candidates matter only to long rows. Some requests become long within a step.
    shortest = setting.reach - 300 if setting.candidate_topk else 0
    shares = [1, *(rng.random() ** 2 for _ in range(count - 1))]
    histories = [shortest + int((longest - shortest) * share) for share in shares]

    pages = (sum(histories) + sum(rows)) // setting.page + count
    free_pages = rng.sample(range(pages), pages)
    cache = Cache(LAYOUTS[seed % 4], pages, setting.page, setting.dim, device)
    requests = [
        Request(setting, *each, free_pages, values) for each in zip(histories, rows, strict=True)
    ]

    def store(k, slots):
        kwargs = {"k_scale": cache.k_scale, "power_of_two": power_of_two}
        store_index_keys(k, cache.cache, slots, cache.page_means, **kwargs)

    for request in requests:
        request.index_alone(setting, power_of_two)
        store(request.k, request.slots[: request.history])
    for step in steps:
        parts = [requests[request].advance(rows) for request, rows in step]
        k, slots, q, weights, lengths, expected = map(torch.cat, zip(*parts, strict=True))
        store(-3 * k, slots)  # draft tokens, which were then rejected
        store(k, slots)
        tables = [requests[request].table for request, _ in step]
        table = torch.nn.utils.rnn.pad_sequence(tables, batch_first=True)
        edges = int32([0, *itertools.accumulate(rows for _, rows in step)], device)
        batch = q.view(FP8), cache.cache, weights, table, edges, lengths, cache.page_means
        out = hisa_indexer_paged(*batch, k_scale=cache.k_scale, **setting.paged)
        assert not (out != expected).any(1).nonzero().flatten().tolist(), step


@EVERY_SETTING_WRITTEN
@pytest.mark.parametrize("seed", range((1, 2, 8)[level()]))
def test_property_any_steps_give_the_picks_of_each_request_alone(backend, setting, seed):
    rng, large = random.Random(seed), backend.large
    sizes = [0, 1, 1, 1, 2, 3, 5, *([63, 64, 130, 700] if large else [9])]
    steps = [
        rng.choices(sizes, k=rng.randint(1, 12 if large else 4)) for _ in range(8 if large else 4)
    ]
    serve(setting, backend, steps, seed)


@pytest.mark.large
@pytest.mark.parametrize("setting", cases([*SETTINGS, SMALL_PAGES, ODD_CANDIDATES]), ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_steps_on_both_sides_of_each_change_of_schedule(backend, setting, name):
    serve(setting, backend, STEPS[name], seed=list(STEPS).index(name))


@pytest.mark.large
@EVERY_CANDIDATE_SETTING
@pytest.mark.parametrize("name", CANDIDATE_STEPS)
def test_steps_on_both_routes_to_the_candidates(backend, setting, name):
    serve(setting, backend, CANDIDATE_STEPS[name], seed=list(CANDIDATE_STEPS).index(name))
