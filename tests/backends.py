"""The back ends that the contract tests run on: every one that this machine has."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch


@dataclass(frozen=True)
class Backend:
    device: str
    # Tests of many rows cut M down to this.
    max_rows: int
    # Whether the back end is quick enough for tests whose point is their size.
    large: bool
    # Entered around each test.
    context: Callable = contextlib.nullcontext

    def rows(self, wanted):
        return min(wanted, self.max_rows)


def backends():
    found = [pytest.param(Backend("cpu", max_rows=48, large=False), id="cpu")]
    if torch.cuda.is_available():
        found.append(pytest.param(Backend("cuda", max_rows=2**31, large=True), id="cuda"))
    return found
