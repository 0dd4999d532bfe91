"""Counters between an AI core's cube core and its two vector cores."""

from dataclasses import dataclass

import tilelang.ascend.language as T

_WITHIN_AI_CORE = 4  # the mode of a cross-core flag
_VECTOR_CORES = (0, 16)  # what the cube core adds to a number, for each vector core
_CUBE_PIPES = ("MTE1", "M", "FIX")


@dataclass(frozen=True)
class Semaphore:
    """A producer's pipe on one kind of core posts, and a consumer's pipe on the other waits.

    The cube core posts to both vector cores, and waits for both. The count must be back at zero
    when the kernel ends.
    """

    number: int
    poster: str
    waiter: str

    def post(self) -> None:
        for number in self._numbers(self.poster):
            T.evaluate(T.ascend_cross_core_set_flag(_WITHIN_AI_CORE, f"PIPE_{self.poster}", number))

    def wait(self) -> None:
        for number in self._numbers(self.waiter):
            T.evaluate(
                T.ascend_cross_core_wait_flag(_WITHIN_AI_CORE, f"PIPE_{self.waiter}", number)
            )

    def _numbers(self, pipe: str) -> list[int]:
        return [self.number + core for core in (_VECTOR_CORES if pipe in _CUBE_PIPES else [0])]
