"""Barriers for some of a CTA's warps."""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Expr, materialize

# A CTA has 16 barriers. `T.sync_threads()` uses number 0, and a kernel names the others itself.
FIRST_FREE_BARRIER = 1


@dataclass(frozen=True)
class NamedBarrier:
    """Opens when `threads` threads, in whole warps, have called `sync` or `arrive`."""

    number: Expr
    threads: Expr

    def sync(self) -> Expr:
        return T.sync_threads(self.number, self.threads)

    def arrive(self) -> Expr:
        """Count towards opening it, and go on without waiting."""
        return T.named_barrier_arrive(self.number, self.threads)


@dataclass(frozen=True)
class Team:
    """Consecutive warps that work by themselves. A CTA has `count` teams, each with a barrier."""

    threads: int
    count: int
    index: Expr

    @property
    def thread(self) -> Expr:
        return T.get_thread_binding() % self.threads

    def sync(self) -> Expr:
        return NamedBarrier(FIRST_FREE_BARRIER + self.index, self.threads).sync()


@T.macro
def join_team(threads: int, count: int) -> Team:
    # The shuffle tells the compiler that the index is uniform, and can live in a uniform register.
    index = materialize(T.shfl_sync(T.get_thread_binding() // threads, 0)) if count > 1 else 0
    return Team(threads, count, index)
