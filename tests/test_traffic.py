"""The planner against published figures, and against schedules that are walked tile by tile."""

import dataclasses
import functools
import itertools
import math
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

from cann_ops_tilelang import traffic
from cann_ops_tilelang.traffic import ASCEND_950PR, plan_matmul


@pytest.mark.parametrize(
    ("sizes", "megabytes"),
    [
        ((32, 8192, 4096, 7168), 5637),
        ((16, 32768, 8192, 7168), 9395),
        ((128, 8192, 8192, 7168), 30_065),
    ],
)
def test_the_published_cases_that_keep_an_operand_in_l2(sizes, megabytes):
    plan = plan_matmul(*sizes)
    assert (plan.scene, plan.reads, plan.split_resident) == ("S_B", (1, 1), None)
    assert round(plan.gm_bytes / 1e6) == megabytes
    assert plan.gm_bytes == plan.input_bytes


def test_the_published_times():
    plan = plan_matmul(128, 8192, 8192, 7168, chip=dataclasses.replace(ASCEND_950PR, cube_cores=36))
    assert round(plan.l2_bytes / 1e12, 2) == 1.38
    assert (round(plan.load_seconds * 1e3), round(plan.cube_seconds * 1e3)) == (295, 253)
    assert plan.bound == "loads"


def test_the_published_case_in_groups_is_no_lower_bound():
    plan = plan_matmul(8, 131_072, 8192, 8192)
    assert (plan.scene, plan.group, plan.reads) == ("S_C", (22, 24), (2, 34))
    assert round(plan.gm_bytes / plan.input_bytes, 2) == 3.88
    split = plan.split_resident
    assert (split.operand, split.parts, split.group) == ("B", 2, (2, 24))
    assert round(split.gm_bytes / plan.input_bytes, 2) == 1.94


@pytest.mark.parametrize(("element_bytes", "tflops"), [(1, 864), (2, 432), (4, 27)])
def test_the_cubes_rate_depends_on_the_element(element_bytes, tflops):
    plan = plan_matmul(3, 1000, 2000, 500, element_bytes=element_bytes)
    assert plan.cube_seconds == pytest.approx(6e9 / (tflops * 1e12), rel=1e-12, abs=0)


def test_a_larger_tile_moves_the_bound_to_the_cube():
    assert plan_matmul(128, 8192, 8192, 7168).bound == "loads"
    assert plan_matmul(128, 8192, 8192, 7168, tile=(256, 256)).bound == "cube"


@pytest.mark.parametrize(
    ("l2_bytes", "scene", "group"),
    [
        (3 * 170, "S_A", (10, 7)),
        (3 * 170 - 1, "S_B", (10, 7)),
        (170, "S_B", (10, 7)),
        (169, "S_B", (2, 7)),
        (90, "S_B", (2, 7)),
        (89, "S_C", (4, 4)),
        (20, "S_C", (1, 1)),
    ],
)
def test_a_scene_ends_at_its_last_byte(l2_bytes, scene, group):
    plan = Case(3, 100, 70, 1, 1, (10, 10), l2_bytes).plan()
    assert (plan.scene, plan.group) == (scene, group)


def test_panels_that_do_not_fit_are_an_error():
    assert plan_matmul(1, 8192, 8192, 190_650).group == (1, 1)
    with pytest.raises(ValueError, match=r"one panel of each .* 134,218,304 bytes.* 134,217,728"):
        plan_matmul(1, 8192, 8192, 190_651)


def test_an_operand_shorter_than_a_tile_is_not_padded():
    assert plan_matmul(1, 1, 1, 2**24).scene == "S_A"


class Case(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    element_bytes: int
    tile: tuple[int, int]
    l2_bytes: int

    def plan(self):
        chip = dataclasses.replace(ASCEND_950PR, l2_bytes=self.l2_bytes)
        return plan_matmul(*self[:4], element_bytes=self.element_bytes, tile=self.tile, chip=chip)

    def panels(self):
        """The bytes of each panel of A, and of B."""
        row_bytes = self.k * self.element_bytes
        return [
            [len(range(rows)[at : at + step]) * row_bytes for at in range(0, rows, step)]
            for rows, step in zip((self.m, self.n), self.tile, strict=True)
        ]

    def footprint(self, group):
        rows = map(min, (self.m, self.n), (group[0] * self.tile[0], group[1] * self.tile[1]))
        return sum(rows) * self.k * self.element_bytes


def test_no_plan_exceeds_l2_or_reads_less_than_its_inputs():
    rng, scenes = random.Random(0), Counter()
    while scenes.total() - scenes["refused"] < 10_000:
        sizes = [round(2 ** rng.uniform(*bits)) for bits in ((0, 8), (0, 22), (0, 22), (4, 19))]
        tile = rng.choice([(176, 176), (256, 128), (16, 512), (1, 1)])
        case = Case(*sizes, rng.choice([1, 2, 4]), tile, rng.choice([128, 128, 96, 16]) << 20)
        if case.footprint((1, 1)) > case.l2_bytes:
            with pytest.raises(ValueError, match="not even one panel"):
                case.plan()
            scenes["refused"] += 1
            continue
        plan = case.plan()
        scenes[plan.scene] += 1
        a, b = (case.batch * rows * case.k * case.element_bytes for rows in (case.m, case.n))
        loads = math.ceil(case.n / tile[1]) * a + math.ceil(case.m / tile[0]) * b
        assert plan.input_bytes == a + b, case
        assert (plan.gm_bytes == a + b) == (plan.scene != "S_C"), case
        for schedule in filter(None, (plan, plan.split_resident)):
            assert case.footprint(schedule.group) <= case.l2_bytes, case
            assert a + b <= schedule.gm_bytes <= loads, case
            assert schedule.gm_bytes + schedule.l2_bytes == loads, case
    assert min(scenes[scene] for scene in ("S_A", "S_B", "S_C", "refused")) > 500


@functools.cache
def small_cases():
    """From an L2 of one panel each to one that holds everything, most of them near the first."""
    rng, cases = random.Random(1), []
    for _ in range(1500):
        sizes = [rng.randint(1, most) for most in (3, 40, 40, 3)]
        case = Case(*sizes, rng.choice([1, 2, 4]), (rng.randint(2, 6), rng.randint(2, 6)), 0)
        least, most = case.footprint((1, 1)), 2 * case.batch * case.footprint((40, 40))
        case = case._replace(l2_bytes=round(least * (most / least) ** rng.random() ** 2))
        cases.append((case, case.plan()))
    return cases


def test_the_scene_and_the_group_match_a_brute_force_search():
    scenes = Counter()
    for case, plan in small_cases():
        a, b = case.panels()
        scenes[plan.scene] += 1
        if case.batch * sum(a + b) <= case.l2_bytes:
            assert plan.scene == "S_A", case
        elif min(sum(a + b), sum(a + b[:2]), sum(a[:2] + b)) <= case.l2_bytes:
            assert plan.scene == "S_B", case
        else:
            gm_bytes, _, group = min(
                (math.ceil(len(b) / ng) * sum(a) + math.ceil(len(a) / mg) * sum(b), held, (mg, ng))
                for mg, ng in itertools.product(range(1, len(a) + 1), range(1, len(b) + 1))
                if (held := sum(a[:mg] + b[:ng])) <= case.l2_bytes
            )
            assert (plan.scene, plan.group) == ("S_C", group), case
            assert plan.gm_bytes == case.batch * gm_bytes, case
    assert min(scenes[scene] for scene in ("S_A", "S_B", "S_C")) > 100


def test_the_split_matches_a_brute_force_search():
    outcomes = Counter()
    for case, plan in small_cases():
        a, b = case.panels()
        options = [
            case.batch * (sum(kept) + math.ceil(len(kept) / part) * sum(streamed))
            for kept, streamed in ((a, b), (b, a))
            for part in range(1, len(kept) + 1)
            if sum(kept[:part] + streamed[:2]) <= case.l2_bytes
        ]
        if plan.scene == "S_C" and options:
            assert plan.split_resident.gm_bytes == min(options), case
            outcomes[plan.split_resident.operand, min(options) < plan.gm_bytes] += 1
        else:
            assert plan.split_resident is None, case
    assert set(outcomes) == set(itertools.product("AB", (True, False)))


class Replay:
    """An L2 that holds each panel from its first load until the schedule lets it go."""

    def __init__(self, case):
        self.panels = dict(zip("AB", case.panels(), strict=True))
        self.held, self.reads, self.tiles = {}, Counter(), Counter()
        self.gm_bytes = self.l2_bytes = self.peak = 0
        self.case = case

    def runs(self, operand, length):
        every = range(len(self.panels[operand]))
        return [every[start : start + length] for start in every[::length]]

    def compute(self, batch, **tile):
        self.tiles[batch, tile["A"], tile["B"]] += 1
        for operand, index in tile.items():
            size = self.panels[operand][index]
            if (operand, index) in self.held:
                self.l2_bytes += size
            else:
                self.gm_bytes += size
                self.reads[batch, operand, index] += 1
                self.held[operand, index] = size
        self.peak = max(self.peak, sum(self.held.values()))

    def in_groups(self, group):
        runs = self.runs("A", group[0]), self.runs("B", group[1])
        for batch, rows, columns in itertools.product(range(self.case.batch), *runs):
            self.held.clear()
            for row, column in itertools.product(rows, columns):
                self.compute(batch, A=row, B=column)

    def keeping(self, kept, group):
        streamed = "B" if kept == "A" else "A"
        parts = self.runs(kept, group["AB".index(kept)])
        for batch, part in itertools.product(range(self.case.batch), parts):
            self.held.clear()
            for passing in range(len(self.panels[streamed])):
                self.held.pop((streamed, passing - 2), None)
                for resident in part:
                    self.compute(batch, **{kept: resident, streamed: passing})

    def check(self, schedule, reads):
        case, (a, b) = self.case, self.panels.values()
        assert list(self.tiles.values()) == [1] * (case.batch * len(a) * len(b)), case
        assert (self.gm_bytes, self.l2_bytes) == (schedule.gm_bytes, schedule.l2_bytes), case
        assert self.peak == case.footprint(schedule.group) <= case.l2_bytes, case
        counts = {(operand, count) for (_, operand, _), count in self.reads.items()}
        assert counts == set(zip("AB", reads, strict=True)), case
        output_bytes = case.batch * case.m * case.n * case.element_bytes
        seconds = self.l2_bytes / 5.2e12 + (self.gm_bytes + output_bytes) / 1.6e12
        assert schedule.load_seconds == pytest.approx(seconds, rel=1e-12, abs=0), case


def test_a_replay_of_each_schedule_loads_what_the_plan_counts():
    published = [(1, 8192, 4096, 7168), (1, 131_072, 8192, 8192)]
    large = [Case(*sizes, 2, (176, 176), 128 << 20) for sizes in published]
    for case, plan in [*small_cases(), *((case, case.plan()) for case in large)]:
        replay = Replay(case)
        whole = [len(panels) for panels in case.panels()]
        if plan.scene == "S_C" or list(plan.group) == whole:
            replay.in_groups(plan.group)
        else:
            replay.keeping("A" if plan.group[0] == whole[0] else "B", plan.group)
        replay.check(plan, plan.reads)

        if split := plan.split_resident:
            replay = Replay(case)
            replay.keeping(split.operand, split.group)
            replay.check(split, (1, split.parts) if split.operand == "A" else (split.parts, 1))


def test_numpy_sizes_do_not_overflow():
    sizes = 128, 2**20, 2**20, 7168
    chip = dataclasses.replace(ASCEND_950PR, l2_bytes=np.int32(128 << 20))
    plan = plan_matmul(*np.int32(sizes), tile=list(np.int16([176, 176])), chip=chip)
    assert plan == plan_matmul(*sizes)
    assert {type(size) for size in (plan.gm_bytes, *plan.group)} == {int}


def test_the_largest_search_ends():
    plan = Case(2**32, 2**32, 2**32, 1, 1, (1, 1), 2**32).plan()
    assert (plan.group, plan.reads) == ((2**31, 2**31), (2, 2))


BAD_ARGUMENTS = [
    ({"batch": 0}, ValueError, "batch must be from 1 to 4294967296, got 0"),
    ({"m": -1}, ValueError, "m must be from 1 to 4294967296, got -1"),
    ({"n": 2**32 + 1}, ValueError, "n must be from 1 to 4294967296, got 4294967297"),
    ({"k": 64.0}, TypeError, "k must be an int, got float"),
    ({"batch": True}, TypeError, "batch must be an int, got bool"),
    ({"element_bytes": 3}, ValueError, "element_bytes must be 1, 2 or 4, got 3"),
    ({"element_bytes": 2.0}, TypeError, "element_bytes must be an int, got float"),
    ({"tile": 176}, TypeError, "tile must be a pair of ints, got int"),
    ({"tile": (1, 2, 3)}, ValueError, "tile must hold 2 sizes, along m and n, got 3"),
    ({"tile": (16, 0)}, ValueError, "tile[1] must be from 1 to 4294967296, got 0"),
    ({"chip": "950PR"}, TypeError, "chip must be a traffic.Chip, got str"),
]
BAD_FIGURES = [
    ({"name": None}, TypeError, "name must be str, got NoneType"),
    ({"l2_bytes": 128e6}, TypeError, "l2_bytes must be an int, got float"),
    ({"cube_cores": 0}, ValueError, "cube_cores must be from 1 to 4294967296, got 0"),
    ({"flops_per_core": "1"}, TypeError, "flops_per_core must be int or float, got str"),
    ({"gm_bytes_per_second": 0}, ValueError, "gm_bytes_per_second must be positive and finite"),
    ({"l2_bytes_per_second": math.nan}, ValueError, "must be positive and finite, got nan"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_ARGUMENTS)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        plan_matmul(**{"batch": 1, "m": 64, "n": 64, "k": 64, **change})


@pytest.mark.parametrize(("change", "error", "message"), BAD_FIGURES)
def test_a_bad_figure_of_a_chip_is_named(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        dataclasses.replace(ASCEND_950PR, **change)


def test_chips_and_plans_are_frozen():
    plan = plan_matmul(8, 131_072, 8192, 8192)
    for value in (ASCEND_950PR, plan, plan.split_resident):
        with pytest.raises(dataclasses.FrozenInstanceError):
            value.l2_bytes = 1


def test_a_copy_runs_with_the_standard_library_alone(tmp_path):
    shutil.copy(traffic.__file__, tmp_path)
    script = "import traffic; print(traffic.plan_matmul(1, 2, 3, 4).gm_bytes)"
    command = [sys.executable, "-E", "-S", "-c", script]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "40\n"
